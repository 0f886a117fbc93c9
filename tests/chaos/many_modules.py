"""`make test-modules`: 40 processes are too dear for `make test`."""

from guildry.modules import Orchestrator, load_snapshot
from tests.support import modules as kit


def test_40_modules_on_600_channels_miss_repeat_and_reorder_nothing(tmp_path):
    ids = kit.chatter_ids(copies=5)
    orchestrator = Orchestrator(tmp_path, step_frequency=0.1, exec_duration=10)
    orchestrator.add_agent(
        "all", **{field: list(map(kit.CHATTERS[field], each)) for field, each in ids.items()}
    )
    orchestrator.run()
    states = {
        each: load_snapshot(tmp_path / f"all/out/all.{each}.json") for group in ids.values() for each in group
    }
    channels, messages = kit.check_chatter(states)
    steps = sorted(state["sent"] for state in states.values())
    print(f"\n{messages} messages; each module made {steps[0]} to {steps[-1]} of 100 steps")
    assert channels == 600 and steps[0] > 0
    assert len({state["pid"] for state in states.values()}) == 40
