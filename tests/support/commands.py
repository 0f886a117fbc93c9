"""The guildry command, run as a user runs it."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import psutil
from ruamel.yaml import YAML

GUILDRY = [sys.executable, "-m", "guildry"]
NOT_INHERITED = {
    "PYTHONDONTWRITEBYTECODE",  # an installed package has bytecode, and compiling costs as much as the rest
    "KUBERNETES_SERVICE_HOST",  # if the tests run in a pod, its cluster is not theirs
}


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line]


def environment(more=None):
    return {name: value for name, value in os.environ.items() if name not in NOT_INHERITED} | (more or {})


def guildry(*arguments, stdin=b"", env=None, cwd=None):
    done = subprocess.run(
        [*GUILDRY, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=environment(env),
        cwd=cwd,
    )
    return Finished(done.returncode, done.stdout.decode(), done.stderr.decode())


async def guildry_async(*arguments, **options):
    """For tests whose own event loop runs the workers."""
    return await asyncio.to_thread(guildry, *arguments, **options)


@contextlib.contextmanager
def started(*arguments, env=None, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True} | options
    with subprocess.Popen([*GUILDRY, *map(str, arguments)], env=environment(env), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def write_guild(path, spec, *others, name="test"):
    """`spec` is YAML text or a dict."""
    yaml = YAML(typ="safe")
    spec = yaml.load(spec) if isinstance(spec, str) else spec
    guild = {"apiVersion": "guildry.dev/v1alpha1", "kind": "Guild", "metadata": {"name": name}, "spec": spec}
    path.write_text("\n---\n".join(json.dumps(document) for document in (guild, *others)))
    return path


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
