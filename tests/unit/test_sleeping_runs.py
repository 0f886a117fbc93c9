"""The janitor keeps nothing in memory for a run that sleeps, and still wakes it on time."""

import asyncio

import pytest

from guildry.agents.loading import start_handler
from guildry.core.message import CLIENT, Message, RunInfo
from guildry.core.records import SLEEP, Held
from guildry.durable import clock, timers, trimming
from guildry.durable.guild_store import GuildStore
from guildry.durable.janitor import Janitor
from guildry.durable.provision import provision
from guildry.runs.client import GuildClient
from guildry.spec import Guild, GuildSpec
from guildry.stores.memory.server import MemoryServer
from guildry.stores.memory.store import MemoryStore
from guildry.stores.memory.virtual_time import VirtualLoop
from guildry.worker.loop import Worker
from tests.unit.test_waits import ECHO, agent


async def provisioned(body):
    spec = GuildSpec.model_validate({"entry": "in", "exit": ["out"], "agents": [agent("main", body), ECHO]})
    await provision(store := GuildStore(MemoryStore(MemoryServer())), spec)
    return store, Guild(name="guild", spec=spec)


def test_timers_are_filed_and_another_janitor_fires_them_on_time(monkeypatch):
    monkeypatch.setattr(timers, "MOST_IN_MEMORY", 16)
    monkeypatch.setattr(timers, "_PAGE", 8)

    async def main():
        store, _ = await provisioned("pass")
        dues = {f"run{n}": clock.now() + 100 + n * 37 % 100 for n in range(100)}
        for run_id, due in dues.items():
            message = Message(sender=CLIENT, topics="in", payload={}, run=RunInfo(run_id))
            await store.holds.put(Held(id="h", kind=SLEEP, agent="main", message=message, since=0, due=due))
        for seconds in (150, 52):
            kept = timers.Timers(store, lambda _: None)
            await kept.read()
            assert len(kept._timers) + len(kept._pages) < 20
            for _ in range(2 * seconds):
                await asyncio.sleep(0.5)
                await kept.fire()
        for run_id, due in dues.items():
            assert 0 <= (await store.messages.guarded(run_id, "h-w")).at - due <= 0.5
        assert await store.records.keys("timers.>") == []

    VirtualLoop().run(main())


def test_a_sleeping_run_is_not_watched_and_leaves_nothing_behind():
    body = """
        await asyncio.sleep(5)
        await asyncio.gather(ctx.wait_for("go"), ctx.call("echo", {"s": 20}))
        return {}
    """

    async def main():
        store, guild = await provisioned(body)
        handlers = [await start_handler(guild.worker_config(each)) for each in guild.spec.agents]
        workers = [await Worker.create(store, each) for each in handlers]
        janitor, client = Janitor(store), await GuildClient.open(store)
        chores = [asyncio.create_task(each.send_heartbeats()) for each in workers]
        for worker in workers:
            await worker.start()
        run_id, watched = await client.submit({}), []
        for _ in range(80):
            await asyncio.sleep(0.5)
            await janitor.run_once()
            watched.append(run_id in janitor._stalls._ids)
        assert (any(watched), watched[-1]) == (True, False)
        assert await store.holds.get(run_id, "deadline") is None

        await client.signal("go", run_id, {})
        assert (await client.result(run_id)).status == "completed"
        await asyncio.sleep(10)
        await trimming.trim_runs(store, 5)
        assert await store.records.keys(f"*.{run_id}.>") == []
        for worker, chore in zip(workers, chores, strict=True):
            chore.cancel()
            await worker.close()

    VirtualLoop().run(main())


def test_trimming_looks_at_old_sleepers_once_and_removes_them_when_they_have_ended(monkeypatch):
    monkeypatch.setattr(trimming, "_S_BETWEEN_LOOKS_PER_KEPT_RUN", 1000)
    is_forgettable, looks = trimming._is_forgettable, []
    monkeypatch.setattr(trimming, "_is_forgettable", lambda *given: looks.append(1) or is_forgettable(*given))

    async def main():
        store, _ = await provisioned("pass")
        client, trimmer = await GuildClient.open(store), trimming.RunTrimmer(store)
        run_ids = [await client.submit({}) for _ in range(3)]
        for _ in range(3):
            await asyncio.sleep(10)
            await trimmer.run(5)
        assert len(looks) == 3
        await store.runs.cancel(run_ids[0])
        await asyncio.sleep(10)
        await trimmer.run(5)
        assert [await store.runs.record(each) is None for each in run_ids] == [True, False, False]

    VirtualLoop().run(main())


def test_the_caller_of_a_child_that_is_cancelled_in_its_sleep_has_time_to_go_on():
    async def main():
        store, guild = await provisioned("await ctx.call('echo', {'s': 10**6})")
        handlers = [await start_handler(guild.worker_config(each)) for each in guild.spec.agents]
        workers = [await Worker.create(store, each) for each in handlers]
        for worker in workers:
            await worker.start()
        client = await GuildClient.open(store)
        run_id = await client.submit({}, timeout_s=5)
        await asyncio.sleep(20)
        [call] = [held async for held in store.holds.list(run_id)]
        await store.runs.cancel(call.child_run_id)
        assert (await client.result(run_id)).error.type == "CallFailed"
        for worker in workers:
            await worker.close()

    VirtualLoop().run(main())


def test_a_task_that_outlives_its_handler_cannot_begin_a_wait(monkeypatch):
    monkeypatch.setattr(asyncio, "left_behind", tasks := [], raising=False)

    async def main():
        store, guild = await provisioned(
            "asyncio.left_behind.append(asyncio.create_task(ctx.sleep(60))); return {}"
        )
        worker = await Worker.create(store, await start_handler(guild.worker_config(guild.spec.agents[0])))
        await worker.start()
        client = await GuildClient.open(store)
        assert (await client.result(await client.submit({}))).status == "completed"
        with pytest.raises(RuntimeError, match="the handler has returned"):
            await tasks[0]
        assert [held async for held in store.holds.list()] == []
        await worker.close()

    VirtualLoop().run(main())
