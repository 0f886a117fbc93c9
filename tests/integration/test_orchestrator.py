"""Whole runs: a real server, and a process for each module."""

import json
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy
import pytest

from guildry.modules import ModuleError, Orchestrator, SnapshotError, load_snapshot
from guildry.spec.loading import load_manifests
from tests.support import modules as kit

EXAMPLE = Path(__file__).parents[2] / "examples/gridworld"


def snapshot(folder, agent_id, module_id=None):
    return load_snapshot(folder / agent_id / "out" / f"{agent_id}{f'.{module_id}' if module_id else ''}.json")


def alone(folder, module, **options):
    orchestrator = Orchestrator(folder, **{"step_frequency": 0.01, **options})
    orchestrator.add_agent(agent_id="demo", perceptors=[], actuators=[], ll_reasoners=module)
    return orchestrator


def test_the_counter_counts_to_three_and_its_snapshot_is_only_replaced_when_asked(tmp_path):
    def counter(limit, **options):
        return alone(
            tmp_path, kit.Counter("counter", {"count": 0, f"new{limit}": 1}, {"limit": limit}), **options
        )

    with pytest.raises(SnapshotError, match="neither the snapshot nor its backup"):
        counter(3, resume=True).run()
    counter(3).run()
    path, backup = tmp_path / "demo/out/demo.counter.json", tmp_path / "demo/out/demo.counter.json.backup"
    assert json.loads(path.read_text()) == {"count": 3, "new3": 1}
    assert "Count: 3" in (tmp_path / "demo.log").read_text()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["demo", "demo.log", "guild.yaml"]
    written = load_manifests([tmp_path / "guild.yaml"])
    assert written.guild.spec.agents[0].modules.ll_reasoners[0].init_kwargs == {"limit": 3}
    assert "class Counter" in written.guild.spec.code["tests/support/modules.py"]
    assert written.warnings == []

    with pytest.raises(SnapshotError, match=r"already a snapshot at .*demo\.counter\.json"):
        counter(5).run()
    assert json.loads(path.read_text())["count"] == 3
    (tmp_path / "guild.yaml").write_text("mine")
    counter(5, resume=True).run()
    assert (tmp_path / "guild.yaml").read_text() == "mine"
    assert json.loads(path.read_text()) == {"count": 5, "new3": 1, "new5": 1}
    counter(1).run(force_run=True)
    assert [json.loads(each.read_text())["count"] for each in (path, backup)] == [1, 5]


async def test_agents_share_a_world_and_talk_to_each_other(tmp_path):
    orchestrator = Orchestrator(tmp_path, stop_on_agents_term=True, exec_duration=None)
    orchestrator.add_environment(kit.World(init_state={"value": 0}), env_id="world", tags=["red"])
    orchestrator.add_agent(
        "twin",
        perceptors=[kit.Looker("left"), kit.Looker("right"), kit.Listener("ear", {"got": []})],
        actuators=[kit.Pusher("hand"), kit.Greeter("mouth")],
        ll_reasoners=kit.Boss("boss", {"awaited": 4}),
        num_copies=2,
        shared_process=True,
    )
    await orchestrator.arun()

    assert snapshot(tmp_path, "world") == {"value": 22}
    for own, other in (("twin_0", "twin_1"), ("twin_1", "twin_0")):
        for eye in ("left", "right"):
            seen = snapshot(tmp_path, own, eye)
            assert seen == {
                "answers": [["world", own, eye]],
                "ids": ["world", "twin_0", "twin_1"],
                "red": ["world"],
            }
        assert snapshot(tmp_path, own, "hand") == {"statuses": [["world", {}]]}
        ear = snapshot(tmp_path, own, "ear")
        assert ear["got"] == [[other, {"n": n, "sender": other}] for n in (1, 2)]
        assert numpy.array_equal(ear["weights"], numpy.arange(200_000.0).reshape(400, 500))


def test_all_24_routes_deliver_everything_sent_before_the_time_limit(tmp_path):
    ids = kit.chatter_ids(copies=1)
    orchestrator = Orchestrator(tmp_path, step_frequency=0.05, exec_duration=1)
    orchestrator.add_agent("all", **{field: kit.CHATTERS[field](*each) for field, each in ids.items()})
    orchestrator.run()
    states = {each: snapshot(tmp_path, "all", each) for (each,) in ids.values()}
    assert kit.check_chatter(states)[0] == 24
    assert len({state["pid"] for state in states.values()}) == 8


@pytest.mark.parametrize("snapshot_interval_s", [None, 60])
def test_a_killed_module_goes_on_from_its_last_commit_after_a_delayed_start(tmp_path, snapshot_interval_s):
    (fuse := tmp_path / "fuse").write_text("kill")
    not_before = time.time() + 1
    options = {
        "exec_start_time": not_before,
        "agent_start_delay": 1,
        "snapshot_interval_s": snapshot_interval_s,
    }
    alone(tmp_path, kit.Diarist("diary", str(fuse)), **options).run()
    diary = snapshot(tmp_path, "demo", "diary")
    assert not fuse.exists()
    assert diary["notes"] == ["init at None", "first", "last"]
    assert diary["started_at"] >= not_before + 0.99
    assert len(diary["times"]) == 5
    assert all(at >= 0.01 * number for number, at in enumerate(diary["times"]))
    assert diary["times"] == sorted(diary["times"])
    assert "scratch" not in diary


def test_a_failed_run_says_why_and_can_be_resumed(tmp_path):
    (fuse := tmp_path / "fuse").write_text("raise")
    diarist = kit.Diarist("diary", fuse=str(fuse))
    with pytest.raises(
        ModuleError, match=r"module 'diary', in step: ZeroDivisionError: the fuse blew .*line \d+"
    ):
        alone(tmp_path, diarist).run()
    assert len(snapshot(tmp_path, "demo", "diary")["times"]) == 2
    assert "Traceback" in (tmp_path / "demo.log").read_text()
    with pytest.raises(SnapshotError, match="a run that didn't finish"):
        alone(tmp_path, diarist).run()
    fuse.unlink()
    alone(tmp_path, diarist, resume=True).run()
    diary = snapshot(tmp_path, "demo", "diary")
    assert (diary["notes"], len(diary["times"])) == (["init at None", "first", "last"], 5)


@pytest.mark.parametrize(
    ("module", "problem"),
    [
        (
            kit.Forgetful("m"),
            r"module 'm', in step: Forgetful\.step returned nothing\. End it with `return state`",
        ),
        (
            kit.Hoarder("m"),
            r"state of module 'm' can't be serialized: field \"things\['files'\]\[0\]\" holds",
        ),
        (kit.Forgetful("m", init_kwargs={"a": 1}), "Forgetful has no on_init to take its `init_kwargs`"),
    ],
    ids=["nothing returned", "unserializable", "arguments for nothing"],
)
def test_a_wrong_hook_gets_a_clear_error(tmp_path, module, problem):
    with pytest.raises(ModuleError, match=problem):
        alone(tmp_path, module).run()


def test_a_module_that_hangs_is_killed_and_its_last_commit_stands(tmp_path):
    (fuse := tmp_path / "fuse").write_text("hang")
    alone(tmp_path, kit.Diarist("diary", str(fuse)), exec_duration=1, module_term_timeout=0.3).run()
    diary = snapshot(tmp_path, "demo", "diary")
    assert (
        "last" not in diary["notes"] or len(diary["times"]) < 3
    )  # a slow machine may not reach the third step
    assert len(diary["times"]) <= 2


def test_dill_carries_other_objects_through_a_resume(tmp_path):
    for resume in (False, True):
        alone(tmp_path, kit.Halver("m", {"share": Fraction(1)}), save_format="dill", resume=resume).run()
    assert load_snapshot(tmp_path / "demo/out/demo.m.sav") == {"share": Fraction(1, 4)}


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "bare.py").write_text(
        "from guildry.modules import *\n"
        "class Idle(MemoryBase): ...\n"
        "orchestrator = Orchestrator('out')\n"
        "orchestrator.add_agent('a', memory=Idle('m'))\n"
        "orchestrator.run()\n"
    )
    done = subprocess.run([sys.executable, "bare.py"], cwd=tmp_path, capture_output=True, text=True)
    assert 'if __name__ == "__main__":' in done.stderr.splitlines()[-1]
    assert not (tmp_path / "out/.guildry").exists()


def test_the_example_agent_learns_the_shortest_way(tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "gridworld.py", tmp_path], check=True)
    lengths = snapshot(tmp_path, "learner", "coach")["lengths"]
    assert min(lengths[:2]) >= 20
    assert lengths[-2:] == [6, 6]
    assert snapshot(tmp_path, "grid")["serials"] == list(range(1, sum(lengths) + 1))


def test_an_environment_waits_for_a_delayed_agent_and_resumes_as_its_snapshot_has_it(tmp_path):
    for options in ({"agent_start_delay": 6}, {"resume": True}):
        orchestrator = Orchestrator(tmp_path, stop_on_agents_term=True, **options)
        orchestrator.add_environment(kit.Mine(init_state={"coin": 1, "taken": 0}), "mine", exec_duration=3)
        orchestrator.add_agent("miner", actuators=kit.Digger("spade"))
        orchestrator.run()
        assert snapshot(tmp_path, "mine") == {"taken": 1}


def test_an_environment_resumes_from_an_empty_snapshot_and_not_from_its_first_state(tmp_path):
    (tmp_path / "mine/out").mkdir(parents=True)
    (tmp_path / "mine/out/mine.json").write_text("{}")
    orchestrator = Orchestrator(tmp_path, stop_on_agents_term=True, save_logs=False)
    orchestrator.add_environment(kit.Mine(init_state={"coin": 1}), "mine", resume=True)
    orchestrator.add_agent("demo", ll_reasoners=kit.Counter("counter", {"count": 0}, {"limit": 1}))
    orchestrator.run()
    assert snapshot(tmp_path, "mine") == {}
    assert not list(tmp_path.glob("*.log"))


def test_an_attribute_that_its_own_process_would_not_get_is_refused(tmp_path):
    diarist = kit.Diarist("diary", "one")
    diarist.fuse = "another"
    with pytest.raises(ModuleError, match="would lose its attribute 'fuse'"):
        alone(tmp_path, diarist)
