"""What the handlers of a busy state key read is stored in one record, and each run still has its own step."""

import asyncio

import pytest

from guildry.core.effects import Outbox, RecordStep
from guildry.core.message import CLIENT, Message, RunInfo
from guildry.core.records import LastStep, RunRecord, StepRecord
from guildry.durable import clock, trimming
from guildry.durable.fence import Fence
from guildry.durable.run_records import run_key
from guildry.stores.memory.virtual_time import VirtualLoop
from tests.support.compaction import compact, kinds_in_bucket
from tests.unit.test_sleeping_runs import provisioned

RUNS = ["a", "b", "c", "not a.token", "a"]
STEPS = {"a": {"step0": 0, "step4": 4}, "b": {"step1": 1}, "c": {"step2": 2}, "not a.token": {"step3": 3}}


async def committed(times=1):
    store, _ = await provisioned("return {}")
    steps = [RecordStep(LastStep(f"step{n}", StepRecord(n)), may_share=True) for n in range(len(RUNS))]
    group = [Outbox(f"commit{n}", run, n, [steps[n]]) for n, run in enumerate(RUNS)]
    for _ in range(times):
        await store.outboxes.finish_all(group, Fence(clock.now(), 600, None))
    return store


async def steps_in(store):
    found = {run: await store.history.steps(run) for run in RUNS}
    return {run: {name: step.value for name, step in steps.items()} for run, steps in found.items() if steps}


@pytest.mark.parametrize("times", [1, 2])
def test_each_run_has_its_steps_before_and_after_packing(times):
    async def main():
        store = await committed(times)
        assert await store.records.keys("steps.>") == ["steps.=.commit0"]
        assert await store.records.keys("journal.>") == ["journal.a.step4"]
        assert await steps_in(store) == STEPS

        await compact(store)
        assert "steps" not in await kinds_in_bucket(store)
        assert await steps_in(store) == STEPS

    VirtualLoop().run(main())


def test_a_step_that_was_never_packed_is_trimmed_with_its_own_run():
    async def main():
        store = await committed()
        open_run = RunRecord(Message(sender=CLIENT, topics="in", payload={}, run=RunInfo("b", 1)), 0, 1, 1)
        await store.records.create(run_key("run", "b"), open_run)
        await asyncio.sleep(1)
        await trimming.trim_runs(store, keep_s=0)
        assert await steps_in(store) == {"b": STEPS["b"]}

        await store.records.delete(run_key("run", "b"))
        await asyncio.sleep(1)
        await trimming.trim_runs(store, keep_s=0)
        assert await steps_in(store) == {}

    VirtualLoop().run(main())


def test_a_damaged_record_stops_neither_packing_nor_reading():
    async def main():
        store = await committed()
        await store.records.stream.put(store.records.prefix + "steps.=.damaged", b'{"v":1,"steps":[')
        assert await steps_in(store) == STEPS
        await compact(store)
        assert await steps_in(store) == STEPS

    VirtualLoop().run(main())
