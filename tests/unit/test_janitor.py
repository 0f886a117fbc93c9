"""The janitor's look at new runs."""

import asyncio
from unittest import mock

import pytest

from guildry.core.effects import EndRun
from guildry.core.message import CLIENT, Caller, Message, RunInfo
from guildry.core.records import RunRecord
from guildry.durable import clock
from guildry.durable.janitor import YOUNG_RUN_S, Janitor
from guildry.durable.run_records import run_key
from guildry.spec.delivery import Retention
from guildry.stores.memory.virtual_time import VirtualLoop
from guildry.util.tasks import stop_tasks
from tests.unit.test_sleeping_runs import provisioned


def test_only_a_run_that_is_surely_over_is_spared_a_read_of_its_own():
    async def main():
        store, _ = await provisioned("pass")

        async def record(run_id, caller=None):
            run = RunInfo(run_id, clock.now() + 60, caller)
            message = Message(id="in", sender=CLIENT, topics="a", topic_published_to="a", payload={}, run=run)
            await store.records.put(run_key("run", run_id), RunRecord(message, clock.now(), run.deadline, 60))

        for run_id in ("completed", "failed", "open"):
            await record(run_id)
        await record("child", Caller("open", "held", "main"))
        for run_id in ("completed", "failed", "child", "rewritten"):
            await store.runs.end(run_id, EndRun("failed" if run_id == "failed" else "completed"), "cause")
        await record("rewritten")
        await asyncio.sleep(YOUNG_RUN_S + 1)
        with mock.patch.object(Janitor, "_watch_run") as watch_run:
            await Janitor(store).run_once()
        looked_at = [call.args[0].subject.split(".")[3] for call in watch_run.call_args_list]
        assert looked_at == ["failed", "open", "child", "rewritten"]

    VirtualLoop().run(main())


@pytest.mark.parametrize(("retention", "kept_s"), [({}, 600), ({"min_age_s": 120}, 120)])
def test_beside_an_older_release_guards_are_kept_for_its_default(retention, kept_s):
    async def main():
        store, _ = await provisioned("pass")
        running = asyncio.create_task((janitor := Janitor(store)).run())
        await asyncio.sleep(1)
        assert janitor._min_age_s(Retention(**retention)) == 120
        store.backend.notify(f"{store.names.notices}.janitor", b"older")
        await asyncio.sleep(590)
        assert janitor._min_age_s(Retention(**retention)) == kept_s
        await asyncio.sleep(20)
        assert janitor._min_age_s(Retention(**retention)) == 120
        await stop_tasks([running])

    VirtualLoop().run(main())
