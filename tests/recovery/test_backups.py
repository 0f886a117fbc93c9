"""`guildry backup` and `guildry restore`, with real servers and workers."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
from collections import Counter

import pytest

from guildry.core.records import Note
from guildry.durable.errors import BeingRestored, StoreError
from guildry.durable.janitor import PROGRESS_KEY, Progress
from guildry.durable.provision import provision
from guildry.llm.approvers import Decision
from guildry.local.server import NatsServer
from guildry.local.supervisor import Supervisor
from guildry.runs import approvals
from guildry.runs.client import GuildClient
from guildry.spec.loading import load_manifests
from guildry.stores.nats.backup import restoring, saving
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.store import open_guild
from tests.chaos.processes import make_servers
from tests.integration.test_nats_accounts import Installation
from tests.support import backups
from tests.support.commands import guildry_async, started, write_guild
from tests.support.guild import eventually, launch

ORDERS = 500
ECHO = {"entry": "in", "exit": ["out"], "agents": [{"name": "echo", "subscribe": ["in"], "publish": ["out"]}]}


async def succeeds(*arguments):
    done = await guildry_async(*arguments)
    assert done.status == 0, done.stderr
    return done.lines


@contextlib.asynccontextmanager
async def opened(url, name, namespace="default"):
    bus = await Bus.connect(url)
    try:
        yield open_guild(bus, namespace, name)
    finally:
        await bus.close()


async def back_up(guild, path):
    await succeeds("backup", guild.store.name, "--to", path, "--nats-url", guild.url)
    return path


async def contents(store):
    """Without revisions, or what a restore adds."""
    backend, found = store.backend, {}
    for log, (stream, prefix) in saving.logs_of(backend).items():
        found[log] = [
            (each.subject.removeprefix(prefix), each.body, each.sequence if log == "messages" else None)
            async for each in stream.scan(">")
            if not each.subject.endswith((".restart", ".origin", ".janitor"))
        ]
    files = backend.files
    found["files"] = {each.digest: [p async for p in files.read(each.digest)] async for each in files.list()}
    return found


async def test_a_busy_guild_comes_back_exact_wherever_it_is_restored(tmp_path):
    archive, orders = tmp_path / "shop.backup", tmp_path / "orders.jsonl"
    orders.write_text(backups.orders(ORDERS))
    sending = "--input-file", orders, "--id-field", "id"

    def manifests(name, namespace):
        path = write_guild(tmp_path / "guild.yaml", backups.SPEC, name=name)
        written = json.loads(path.read_text())
        written["metadata"]["namespace"] = namespace
        path.write_text(json.dumps(written))
        return load_manifests([path])

    async def goes_on(guild):
        store, client = guild.store, await GuildClient.open(guild.store)
        where = "-n", store.namespace, "--nats-url", guild.url
        backups.assert_exact(await succeeds("send", store.name, *sending, *where), ORDERS)
        assert json.loads(await store.state.read("agent.total.=")) == {"orders": ORDERS}
        (waiting,) = await approvals.pending(store)
        await approvals.decide(store, waiting.id, Decision.approve("test"))
        await client.signal("paid", "A-17", {"amount": 5})
        assert (await client.result("asking")).status == "completed"
        assert (await client.result("napping")).output["slept"]
        assert (await client.result("joining")).output["_inputs"]["paid"]["paid"] == {"amount": 5}
        await client.close()

    with NatsServer(tmp_path / "nats") as server:
        async with Supervisor(manifests("shop", "default"), nats_url=server.url) as guild:
            store, client = guild.store, await GuildClient.open(guild.store)
            await client.submit({}, "ask", run_id="asking")
            await client.submit({}, "sale", run_id="joining")

            async def are_waiting(*wanted):
                kinds = {each.kind async for each in store.holds.list()}
                return kinds >= set(wanted)

            async def is_busy():
                return json.loads(await store.state.read("agent.total.=")).get("orders", 0) > 20

            await eventually(lambda: are_waiting("human", "signal", "join_timeout"))
            send = asyncio.create_task(succeeds("send", "shop", *sending, "--nats-url", server.url))
            await eventually(is_busy)
            await client.submit({"seconds": 15}, "nap", run_id="napping")
            await eventually(lambda: are_waiting("sleep"))
            # In this process, since the orders might all be done before a command had started.
            await saving.back_up(store.backend, archive, backups.no_progress)
            backups.assert_exact(await send, ORDERS)  # so none was refused
            await client.close()
        server.kill()
        shutil.rmtree(server.store_dir / "jetstream")
        server.start()

        await succeeds("restore", archive, "--nats-url", server.url)
        async with opened(server.url, "shop") as store:
            assert 20 < json.loads(await store.state.read("agent.total.="))["orders"] < ORDERS
            assert {each.kind async for each in store.holds.list()} >= {"human", "sleep", "join_timeout"}
        async with Supervisor(manifests("shop", "default"), nats_url=server.url) as guild:
            await goes_on(guild)

        # As on a cluster: the guild is empty, and its workers are running.
        async with Supervisor(manifests("store", "staging"), nats_url=server.url) as guild:
            guild._background.pop(0).cancel()  # it would report the empty guild as lost
            await succeeds("restore", archive, "-g", "store", "-n", "staging", "--nats-url", server.url)
            await goes_on(guild)

    await succeeds("restore", archive, "--data-dir", tmp_path / "data")
    async with Supervisor(manifests("shop", "default"), data_dir=tmp_path / "data") as guild:
        await goes_on(guild)


async def test_all_that_is_stored_comes_back_through_a_data_folder(start_guild, tmp_path):
    guild = await start_guild(ECHO)
    store, backend = guild.store, guild.store.backend
    await guild.run_all([{"n": n} for n in range(40)] + [{"text": secrets.token_hex(700_000)}])
    await guild.client.until_idle()
    await guild.stop_workers()

    async def pieces(size):
        yield os.urandom(size)

    for size in (0, 10, 1_300_000):
        await backend.files.put(pieces(size))
    await store.records.put("novel.=.kind", Note("of record", 0), ttl_s=3600)
    await store.messages.stream.purge(through=5)
    for sequence in (20, 21, await guild.client.position()):
        await store.messages.stream.delete(sequence)
    await guild.client.submit({"n": "queued"})
    await store.messages.stream.delete(await guild.client.position())
    (queue, *_) = await backend.consumers()
    config = queue["config"] | {"name": "novel", "durable_name": "novel"}
    config["metadata"] |= {"novel": f'["{store.names.root}.n.>"]'}
    await backend.bus.api(
        f"CONSUMER.CREATE.{store.names.stream}.novel", {"stream_name": store.names.stream, "config": config}
    )
    passed = (await store.records.stream.next(f"{store.records.prefix}run.>", 30)).sequence
    await store.records.put(PROGRESS_KEY, Progress(passed))

    await succeeds(
        "restore", await back_up(guild, tmp_path / "1"), "--data-dir", tmp_path / "data", "-g", "a"
    )
    await succeeds("backup", "a", "--to", tmp_path / "2", "--data-dir", tmp_path / "data")
    name = "Not plain " + store.name
    await succeeds("restore", tmp_path / "2", "--nats-url", guild.url, "-g", name)
    assert (tmp_path / "2").stat().st_mode & 0o077 == 0
    assert sorted(each.name for each in tmp_path.iterdir()) == ["1", "2", "data"]

    async with opened(guild.url, name) as copy:
        assert await contents(copy) == await contents(store)
        assert await copy.messages.stream.last_sequence() == await guild.client.position()
        assert await copy.origins.run_id_of("key") == await store.origins.run_id_of("key")
        copied = {each["name"]: each["config"] for each in await copy.backend.consumers()}
        assert copied["novel"]["metadata"]["novel"] == f'["{copy.names.root}.n.>"]'
        assert [each.backlog for each in await copy.backend.queues()] == [0, 0, 0]
        through = (await copy.records.get(PROGRESS_KEY, Progress)).launched_through
        assert (await copy.records.stream.at(through)).body == (await store.records.stream.at(passed)).body
        page, _ = await copy.backend.records.read_page(
            {"next_by_subj": f"{copy.records.prefix}novel.>", "batch": 1}, lambda message: message
        )
        assert 3500 < int(page[0].headers["Nats-TTL"].removesuffix("s")) <= 3600
        await provision(copy, guild.guild.spec)  # which must find the queues as it would have made them


@pytest.mark.parametrize("ordered", [False, True])
async def test_what_was_done_before_the_backup_is_not_done_again(start_guild, tmp_path, ordered):
    script = f"""
import asyncio, pathlib
def note(text):
    with open({str(tmp_path / "calls")!r}, "a") as file:
        file.write(text + "\\n")
async def handle(payload, ctx):
    await ctx.once("pay", lambda: note(f"paid {{payload['n']}}"))
    while payload["n"] == 0 and not pathlib.Path({str(tmp_path / "go")!r}).exists():
        await asyncio.sleep(0.05)
    note(f"handled {{payload['n']}}")
    return {{}}
"""
    spec = ECHO | {"agents": [ECHO["agents"][0] | {"python_script": script, "ordered": ordered}]}
    guild = await start_guild(spec)
    await guild.run({"n": -1})
    ids = [await guild.client.submit({"n": n}) for n in range(20)]  # the first holds the queue's floor
    await eventually(lambda: guild.store.records.keys(f"journal.{ids[0]}.>"))
    if not ordered:
        await asyncio.gather(*map(guild.client.result, ids[1:]))
    await back_up(guild, tmp_path / "backup")
    await guild.stop_workers(kill=True)

    guild = await start_guild(spec, workers=False)  # with another name
    await succeeds("restore", tmp_path / "backup", "--nats-url", guild.url, "-g", guild.store.name)
    (tmp_path / "go").touch()
    await guild.start_workers()
    assert {(await guild.client.result(each)).status for each in ids} == {"completed"}
    await guild.client.until_idle()
    calls = Counter((tmp_path / "calls").read_text().splitlines())
    assert calls == {f"{what} {n}": 1 for what in ("paid", "handled") for n in range(-1, 20)}


async def test_the_cut_is_one_moment_while_records_are_replaced_and_deleted(start_guild, tmp_path):
    """A token moves between the two buckets, and is written to its next place before it leaves the last."""
    guild = await start_guild(ECHO, workers=False)
    buckets = guild.store.records, guild.store.state.bucket
    await asyncio.gather(*(buckets[0].put(f"old.=.{n}", Note("", 0)) for n in range(3000)))
    steps = Counter()

    async def move(token):
        while True:
            step = steps[token] = steps[token] + 1
            await buckets[step % 2].put(f"token.{token}.{step}", Note("", 0))
            await buckets[1 - step % 2].delete(f"token.{token}.{step - 1}")
            await buckets[0].delete(f"old.=.{(step * 20 + token) * 7 % 3000}")

    moving = [asyncio.create_task(move(token)) for token in range(20)]
    await eventually(lambda: len(steps) == 20 and min(steps.values()) > 2)
    for attempt in range(3):
        name = f"{guild.store.name}-{attempt}"
        await succeeds("restore", await back_up(guild, tmp_path / name), "--nats-url", guild.url, "-g", name)
        async with opened(guild.url, name) as copy:
            for token in range(20):
                keys = [
                    key
                    for each in (copy.records, copy.state.bucket)
                    for key in await each.keys(f"token.{token}.*")
                ]
                places = sorted(int(key.rpartition(".")[2]) for key in keys)
                assert places in ([places[0]], [places[0], places[0] + 1])
    for each in moving:
        each.cancel()


async def test_a_backup_that_is_killed_leaves_nothing_paused(start_guild, tmp_path):
    guild = await start_guild(ECHO)
    store = guild.store

    async def keep_moving():
        """As a process that doesn't pause, so that the backup is still at it when it is killed."""
        while True:
            await store.backend.bus.request(f"{store.records.prefix}noise.=.x", b"{}")

    paused = asyncio.Event()  # a poll could miss a short pause
    await store.backend.bus.subscribe(f"{store.names.notices}.pause", lambda _: paused.set())
    moving = [asyncio.create_task(keep_moving()) for _ in range(8)]
    with started("backup", store.name, "--to", tmp_path / "backup", "--nats-url", guild.url) as backup:
        await asyncio.wait_for(paused.wait(), 60)
        backup.kill()
        assert (await guild.run({"n": 1})).status == "completed"
    for each in moving:
        each.cancel()
    assert not store.backend.bus.pauses and not (tmp_path / "backup").exists()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
async def test_a_restore_that_is_cut_short_lets_nobody_in_and_can_be_run_again(start_guild, tmp_path, how):
    guild = await start_guild(ECHO, workers=False)
    for _ in range(20):
        await asyncio.gather(*(guild.client.submit({"n": n}) for n in range(1000)))
    name = f"{guild.store.name}-copy"
    restore = "restore", await back_up(guild, tmp_path / "backup"), "--nats-url", guild.url, "-g", name

    async with opened(guild.url, name) as copy:

        async def has_begun():
            with contextlib.suppress(StoreError):
                return await copy.messages.stream.next(">", 0)

        with started(*restore, stderr=subprocess.DEVNULL) as process:
            await eventually(has_begun)
            process.send_signal(how)
            await asyncio.to_thread(process.wait)
        if how == signal.SIGINT:
            assert await copy.backend.stamps() == {}
        else:
            with pytest.raises(BeingRestored):
                await provision(copy, guild.guild.spec)
            refused = await guildry_async("send", name, "--input", "{}", "--nats-url", guild.url)
            assert refused.status == 2 and "run it again" in refused.stderr
        await succeeds(*restore)
        assert await contents(copy) == await contents(guild.store)


async def goes_through_a_backup(guild, path):
    """With a large input that is done, and some that a killed worker had."""
    await guild.start_workers()
    await guild.run({"text": secrets.token_hex(400_000)})
    await guild.client.until_idle()
    await guild.stop_workers()
    open_runs = [await guild.client.submit({"n": n}) for n in range(5)]
    taken = []
    (await guild.store.backend.open_feed("echo_n", lambda *each: taken.append(each), list)).ask(3)
    await eventually(lambda: len(taken) == 3)
    await saving.back_up(guild.store.backend, path, backups.no_progress)
    await restore_over(guild, path)
    queue = await guild.store.backend.queue("echo_n")
    assert (queue.unacknowledged, queue.undelivered) == (3, 2)
    await guild.start_workers()
    assert [(await guild.client.result(each)).output["n"] for each in open_runs] == list(range(5))


async def restore_over(guild, path):
    with path.open("rb") as file:
        archive = await restoring.check(file, backups.no_progress)
        await restoring.restore(guild.store.backend, archive, backups.no_progress, replace=True)


async def test_on_three_servers(tmp_path):
    with contextlib.ExitStack() as servers:
        url = ",".join(servers.enter_context(each).url for each in make_servers(tmp_path, 3).values())
        async with launch(url, ECHO, workers=False) as guild:

            async def has_three_replicas():
                with contextlib.suppress(StoreError):  # until all three have met
                    await provision(guild.store, guild.guild.spec, replicas=3)
                    return True

            await eventually(has_three_replicas)
            await goes_through_a_backup(guild, tmp_path / "backup")
            assert (await guild.store.backend.records.info())["config"]["num_replicas"] == 3


async def test_in_a_namespaces_account_and_not_in_one_that_is_too_small(tmp_path):
    (nats := Installation(tmp_path)).start_with_new_keys()
    with nats.server:
        async with launch(await nats.admit("a"), ECHO, workers=False) as guild:
            await goes_through_a_backup(guild, tmp_path / "backup")
            assert await (await guild.store.backend.shared()).put(f"{guild.store.names.shared_prefix}a", b"1")
        async with launch(await nats.admit("b", quota=2**20), ECHO) as small:
            await small.run({})
            with pytest.raises(StoreError, match="the NATS account has room for"):
                await restore_over(small, tmp_path / "backup")
            assert (await small.run({})).status == "completed"


async def test_refusals_change_nothing(start_guild, tmp_path):
    guild, empty = await start_guild(ECHO), await start_guild(ECHO, workers=False)
    await guild.run({"n": 1})
    whole = (await back_up(guild, archive := tmp_path / "backup")).read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-1])
    before, stamps = await contents(guild.store), await empty.store.backend.stamps()
    for arguments, cause in [
        (("restore", archive), "already has data (messages, runs)"),
        (("restore", tmp_path / "cut", "--replace"), "is cut short"),
        (("restore", tmp_path / "cut", "-g", empty.store.name), "is cut short"),
        (("restore", tmp_path / "absent"), "there is no"),
        (("backup", guild.store.name, "--to", archive), "overwrites nothing"),
        (("backup", "absent", "--to", tmp_path / "new"), "no guild 'absent'"),
    ]:
        done = await guildry_async(*arguments, "--nats-url", guild.url)
        assert done.status == 2 and cause in done.stderr, done.stderr
    assert (await contents(guild.store), await empty.store.backend.stamps()) == (before, stamps)
    assert archive.read_bytes() == whole and (await guild.run({"n": 2})).status == "completed"
