"""Routing cases recorded from Rustic AI. They are under another licence, so they live outside the project."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from guildry.spec import API_VERSION

FOLDER = Path(os.environ.get("ROUTING_CASES") or Path(__file__).parents[3] / "shared/conformance")
COMPARED = (
    "sender",
    "topic",
    "format",
    "payload",
    "recipient_list",
    "priority",
    "process_status",
    "forwarded",
)


def cases(file, choose=slice(None)):
    """For `parametrize`."""
    if not (FOLDER / file).exists():
        return [
            pytest.param(None, marks=pytest.mark.skip(reason=f"{file} is not in the folder ROUTING_CASES"))
        ]
    found = [json.loads(line) for line in (FOLDER / file).read_text("utf-8").splitlines()]
    return [pytest.param(case, id=case.get("name") or Path(case["source"]).stem) for case in found[choose]]


def manifest_of(case, **agent_fields):
    spec = {"agents": [each | agent_fields for each in case["agents"]], "routes": case["routes"]}
    return {"apiVersion": API_VERSION, "kind": "Guild", "metadata": {"name": "case"}, "spec": spec}


def assert_expected(case, lines):
    left = [{name: line[name] for name in COMPARED} for line in lines]
    for expected in case["expected"]:
        assert expected in left
        left.remove(expected)
    assert left == []


def run_with_the_command(case, folder):
    shutil.copy(Path(__file__).with_name("relay.py"), folder)
    (folder / "guild.json").write_text(json.dumps(manifest_of(case, class_name="relay.Relay")))
    given = case["input"]
    command = [sys.executable, "-m", "guildry", "run", folder / "guild.json", "--messages"]
    command += [
        "--input",
        json.dumps(given["payload"]),
        "--topic",
        given["topic"],
        "--format",
        given["format"],
    ]
    command += [f"--to={name}" for name in given["recipient_list"]]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return [line for line in map(json.loads, done.stdout.splitlines()) if line["sender"] != "client"]
