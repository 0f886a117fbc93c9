"""Modular agents from a manifest, under the faults that a cluster brings."""

import asyncio
import contextlib
import os
import signal
import time
import urllib.request
from pathlib import Path

import pytest
from msgspec import Raw
from msgspec.structs import replace

from guildry.agents.startup import StartupError
from guildry.durable import members
from guildry.durable.errors import Superseded
from guildry.durable.mailbox import Mailbox, module_topic
from guildry.durable.members import lives
from guildry.durable.module_ledger import ModuleLedger
from guildry.durable.provision import backlogs, retire_agents
from guildry.local.server import NatsServer
from guildry.modules.actors import ModuleActor
from guildry.modules.context import Context
from guildry.modules.directory import Directory, ExternalDirectory, InternalDirectory
from guildry.runs.admin import GuildAdmin
from guildry.worker.main import serve
from guildry.worker.modular.crew import Output
from guildry.worker.modular.host import Host
from guildry.worker.modular.runner import ModuleRunner
from tests.support import modules as kit
from tests.support.guild import eventually, launch
from tests.support.ports import free_port

CODE = [Path(__file__).parents[2]]


def one(field, class_name, module=None, **options):
    module = {"module_id": "m", "class_name": f"tests.support.modules.{class_name}", **(module or {})}
    return {"agents": [{"name": "a", "modules": {field: [module], "step_frequency": 0.01, **options}}]}


def counter(limit, **options):
    return one(
        "ll_reasoners", "Counter", {"initial_state": {"count": 0}, "init_kwargs": {"limit": limit}}, **options
    )


async def finished(guild, execution=1):
    async def life():
        found = (await lives(guild.store)).get("a")
        return found if found and found.finished and found.execution == execution else None

    return await eventually(life)


async def test_order_and_counts_hold_through_killed_modules_and_a_killed_server(tmp_path):
    ids, steps = kit.chatter_ids(copies=2), 60
    modules = {
        field: [
            {
                "module_id": each,
                "class_name": f"tests.support.modules.{kit.CHATTERS[field].__name__}",
                "init_kwargs": {"steps": steps},
                "process": each[-1],
            }
            for each in ids[field]
        ]
        for field in ids
    }
    spec = {"agents": [{"name": "a", "modules": {**modules, "step_frequency": 0.02}}]}
    with NatsServer(tmp_path) as server:
        async with launch(server.url, spec, workers=False) as guild:

            async def keep_running():
                while True:
                    with contextlib.suppress(StartupError):
                        await serve(
                            guild.guild.worker_config(guild.guild.spec.agents[0], CODE), server.url, stop
                        )
                        return

            async def has_sent(count, but_not_in=None):
                state = await guild.state("a", "LLReasoner-0")
                return state.get("sent", 0) >= count and state["pid"] != but_not_in and state["pid"]

            async def all_heard():
                states = {each["key"]: each["state"] async for each in GuildAdmin(guild.store).states("a")}
                counts = [n for state in states.values() for n in (state["sent"], *state["heard"].values())]
                return set(counts) == {steps} and states

            stop, pid = asyncio.Event(), None
            keeper = asyncio.create_task(keep_running())
            try:
                for count in (10, 20):
                    pid = await eventually(lambda count=count, pid=pid: has_sent(count, pid))
                    os.kill(pid, signal.SIGKILL)
                await eventually(lambda: has_sent(35, pid))
                server.kill()
                server.start()
                assert kit.check_chatter(await eventually(all_heard, 120)) == (96, 96 * steps)

                async def drained():
                    return await backlogs(guild.store) == {"a": 0}

                await eventually(drained)
            finally:
                stop.set()
                await keeper


async def test_a_mailbox_keeps_order_when_an_earlier_reader_took_messages_with_it(start_guild):
    guild = await start_guild(counter(1), workers=False)
    sender = ModuleLedger(guild.store, "a", "other", "holder")

    async def send(count):
        for _ in range(count):
            await sender.publish(sender.wrap({module_topic("a", "m"): {}}, 0))

    async def take(mailbox, count):
        taken = []

        async def enough():
            taken.extend(sequence for sequence, _ in await mailbox.take())
            return len(taken) >= count

        await eventually(enough)
        return taken

    first, second = (Mailbox(guild.store, "a", "m", lambda: None) for _ in range(2))
    await first.open(after=0)
    await send(5)
    assert await take(first, 5) == [1, 2, 3, 4, 5]
    await second.open(after=2)
    await send(300)  # the first reader's standing pull takes its share, and never answers
    assert await take(second, 303) == list(range(3, 306))
    await first.close()
    await second.close()


async def test_a_module_whose_record_is_gone_does_not_handle_old_messages_again(start_guild):
    guild = await start_guild(counter(1), workers=False)
    sender = ModuleLedger(guild.store, "a", "other", "holder")
    first, second = (Mailbox(guild.store, "a", "m", lambda: None) for _ in range(2))
    await first.open(after=0)
    await sender.publish(sender.wrap({module_topic("a", "m"): {}}, 0))

    async def settled():
        await first.take()
        first.settle(1)
        return await backlogs(guild.store) == {"a": 0}

    await eventually(settled)
    await first.close()
    assert (await second.open(after=0), await second.take()) == (1, [])
    await second.close()


async def test_the_first_environment_stays_first_when_it_is_changed(start_guild):
    def worlds(**fields):
        own = {"earth": fields, "aether": {}}
        return {"agents": [{"name": n, "environment": {"class_name": "a.B", **own[n]}} for n in own]}

    guild = await start_guild(worlds(), workers=False)
    await guild.apply(worlds(execution=2))
    listed = await members.members(guild.store)
    assert [(each.id, each.execution) for each in listed] == [("earth", 2), ("aether", 1)]


async def test_the_clock_stops_when_the_modules_are_halted(start_guild):
    guild = await start_guild(counter(1), workers=False)
    config = guild.guild.worker_config(guild.guild.spec.agents[0])
    host = Host(guild.store, config, guild.url, asyncio.Event(), Output())
    host._origin = 0.0
    await host._halt(0, pausing=True)
    at_the_halt = host._elapsed()
    await asyncio.sleep(0.002)
    assert host._elapsed() == at_the_halt


@pytest.mark.parametrize(("control_frequency", "longest_s"), [(-1, 3000), (7, 7)])
async def test_control_frequency_bounds_an_idle_sleep(start_guild, control_frequency, longest_s):
    spec = counter(9, step_frequency=3000, control_frequency=control_frequency)
    guild = await start_guild(spec, workers=False)
    modules = guild.guild.spec.agents[0].modules
    context = Context("a", "m", Directory(InternalDirectory([]), ExternalDirectory([])))
    runner = ModuleRunner(
        guild.store, ModuleActor(context, *next(modules.by_role())), modules, "h", asyncio.to_thread
    )
    await runner.open()
    context.origin, sleeps = time.monotonic(), []

    async def sleep(seconds):
        sleeps.append(seconds)
        runner.halt()

    runner._sleep = sleep
    await runner.run()
    await runner._mailbox.close()
    assert runner.steps == 1
    assert longest_s / 2 < sleeps[0] <= longest_s


async def test_a_commit_fails_once_another_holder_has_taken_over_and_its_outbox_is_finished(start_guild):
    guild = await start_guild(counter(1), workers=False)
    old, new = (ModuleLedger(guild.store, "a", "m", holder) for holder in ("old", "new"))
    record = await old.take_over(execution=1)
    outboxes = old.wrap({module_topic("a", "m"): {}}, 0)
    await old.commit(record, outboxes)
    assert await guild.store.messages.stream.last_sequence() == 0
    await new.take_over(execution=1)
    assert await guild.store.messages.stream.last_sequence() == 1
    await old.publish(outboxes)
    assert await guild.store.messages.stream.last_sequence() == 1
    with pytest.raises(Superseded):
        await old.commit(replace(record, horizon=9), [])


async def test_a_receiver_drops_a_late_repeat_and_gets_its_queue_back_after_a_removal(start_guild):
    guild = await start_guild(one("perceptors", "Listener", {"initial_state": {"got": []}}), code_dirs=CODE)
    sender = ModuleLedger(guild.store, "b", "mouth", "holder")
    first, second = (
        sender.wrap({"agent_inbox:a": {"/": [("on_message", Raw(b'{"msg":{"n":%d}}' % n))]}}, 0)
        for n in (1, 2)
    )

    async def got(count):
        found = (await guild.state("a", "m")).get("got", [])
        return len(found) >= count and found

    await sender.publish(first)
    await eventually(lambda: got(1))
    await guild.store.messages.stream.purge()
    await sender.publish(first)
    await sender.publish(second)
    await guild.client.submit({"from": "outside"}, topic="agent_inbox:a")
    assert await eventually(lambda: got(3)) == [
        ["b", {"n": 1}],
        ["b", {"n": 2}],
        ["client", {"from": "outside"}],
    ]

    await guild.stop_workers()
    await guild.client.submit({"while": "away"}, topic="agent_inbox:a")
    await retire_agents(guild.store, keep=[])
    await guild.apply(guild.guild.spec)
    await guild.start_workers()
    assert (await eventually(lambda: got(4)))[3:] == [["client", {"while": "away"}]]


async def test_a_lease_passes_on_only_when_released_or_stale(start_guild, monkeypatch):
    guild = await start_guild(counter(1), workers=False)
    first, second, third = (members.Lease(guild.store, "a", 1) for _ in range(3))
    monkeypatch.setattr(members, "LEASE_S", 600)
    assert await first.acquire() is None
    waiting = asyncio.create_task(second.acquire())
    for elapsed in range(20):
        await first.renew(elapsed)
    assert not waiting.done()
    await first.release(20)
    assert await waiting == 20
    monkeypatch.setattr(members, "LEASE_S", 0.1)
    await third.acquire()
    with pytest.raises(Superseded):
        await second.renew(21)


async def test_a_finished_agent_stays_finished_until_its_execution_is_raised(start_guild):
    guild = await start_guild(counter(3), code_dirs=CODE)
    assert (await finished(guild)).stop_reason == "Counter completed"
    await guild.stop_workers()
    await guild.apply(counter(5))
    await guild.start_workers()
    assert await GuildAdmin(guild.store).state("a", "m") == {"count": 3}
    assert await backlogs(guild.store) == {}
    await guild.stop_workers()
    await guild.apply(counter(5, execution=2))
    await guild.start_workers()
    await finished(guild, execution=2)
    assert await retire_agents(guild.store, keep=[]) == ["a"]
    assert await guild.state("a", "m") == {"count": 5}


async def test_a_stopped_worker_stores_what_it_had_between_snapshots_and_calls_no_on_last(start_guild):
    module = {"constructor": {"args": ["m"], "kwargs": {"steps": None}}}
    guild = await start_guild(one("ll_reasoners", "Diarist", module, snapshot_interval_s=0.2), code_dirs=CODE)

    async def steps():
        return len((await guild.state("a", "m")).get("times", []))

    before = await eventually(steps)
    await guild.stop_workers()
    state = await guild.state("a", "m")
    assert state["notes"] == ["init at None", "first"]
    assert len(state["times"]) >= before


async def test_a_hook_that_keeps_failing_keeps_the_next_worker_from_being_ready(start_guild, tmp_path):
    (fuse := tmp_path / "fuse").write_text("exit")
    module = {"constructor": {"args": ["m", str(fuse)]}}
    guild = await start_guild(one("ll_reasoners", "Diarist", module), workers=False)
    config, readies = guild.guild.worker_config(guild.guild.spec.agents[0], CODE), []
    for _ in range(2):
        with pytest.raises(StartupError, match="in step: SystemExit: 3") as failure:
            await serve(config, guild.url, asyncio.Event(), on_ready=lambda: readies.append(1))
        assert (failure.value.reason, readies) == ("HookFailed", [1])


async def test_a_worker_serves_the_metrics_of_its_modules(start_guild):
    guild = await start_guild(counter(10**9, status_frequency=0.02), workers=False)
    port = free_port()
    config = guild.guild.worker_config(guild.guild.spec.agents[0], CODE)
    stop, ready = asyncio.Event(), asyncio.Event()
    worker = asyncio.create_task(serve(config, guild.url, stop, port, ready.set))
    await eventually(ready.is_set)

    def after_a_step():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
            samples = dict(line.split() for line in answer.read().decode().splitlines() if line[0] != "#")
        return float(samples.get(f'guildry_module_steps_total{{{labels},module="m"}}', 0)) and samples

    labels = f'agent="a",guild="{config.guild}"'
    samples = await eventually(after_a_step)
    stop.set()
    await worker
    assert samples[f"guildry_worker_nats_connected{{{labels}}}"] == "1.0"
