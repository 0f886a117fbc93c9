"""Rules of the architecture that are about calls. .importlinter has those about imports."""

import ast
from pathlib import Path

import guildry

RUNTIME = Path(guildry.__file__).parent


def files_that_use(attributes, within=""):
    """Each attribute is a name, or `owner.name`."""
    endings = tuple(f".{each}" for each in attributes)
    found = set()
    for path in (RUNTIME / within).rglob("*.py"):
        text = path.read_text()
        if any(each.rpartition(".")[2] in text for each in attributes):
            uses = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
            if any(f".{ast.unparse(use)}".endswith(endings) for use in uses):
                found.add(str(path.relative_to(RUNTIME)))
    return found


def test_one_module_takes_messages_from_the_store_and_answers_them():
    users = files_that_use(["open_feed", "acknowledge", "backend.hand_back", "_backend.hand_back"])
    assert {each for each in users if not each.startswith("stores/")} == {"durable/pull.py"}


def test_the_durable_core_reads_the_time_only_from_its_clock():
    readings = [
        "time.time",
        "time.time_ns",
        "time.monotonic",
        "time.perf_counter",
        "datetime.now",
        "loop.time",
    ]
    assert files_that_use(readings, "durable") <= {"durable/clock.py"}
    assert "durable/pull.py" in files_that_use(["clock.monotonic"], "durable")  # so the search works
