"""A run whose records were packed into pages behaves as it did before."""

import asyncio
import contextlib
from unittest import mock

import pytest
from msgspec import Raw

from guildry.agents.loading import start_handler
from guildry.core.codec import to_json
from guildry.core.effects import StateRecord
from guildry.core.message import CLIENT, Message, RunInfo
from guildry.core.records import LastStep, RunEvent, StepRecord
from guildry.durable import archive, clock, compaction, paging, run_listing, trimming
from guildry.durable.bucket import key_of
from guildry.durable.census import Census
from guildry.durable.compaction import Compactor
from guildry.durable.file_trimming import trim_files
from guildry.durable.guild_store import GuildStore
from guildry.durable.janitor import Janitor
from guildry.durable.open_gathers import OpenGathers
from guildry.durable.pages import Page
from guildry.gateway import timeline
from guildry.runs.admin import GuildAdmin, NotPossible
from guildry.runs.client import GuildClient, KeyReused
from guildry.stores.memory.store import Link, MemoryStore
from guildry.stores.memory.virtual_time import VirtualLoop
from guildry.worker.loop import Worker
from tests.support.compaction import kinds_in_bucket
from tests.unit.test_sleeping_runs import provisioned

BODY = """
    from guildry.durable.clock import now
    async def take_stamp():
        return now()
    stamp = await ctx.once("stamp", take_stamp)
    if payload.get("waits"):
        await ctx.wait_for("go")
    if now() < payload.get("fails_until", 0):
        raise ValueError("not yet")
    return {"stamp": stamp}
"""
NEVER = 1e12


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(compaction, "FEWEST_REVISIONS", 1)
    monkeypatch.setattr(paging, "_PAGE_BYTES", 3000)
    monkeypatch.setattr(archive, "OVERLAP_S", 4)
    monkeypatch.setattr(run_listing, "_LOOKED_AT_FIRST", 1)


def in_a_guild(test):
    """No janitor runs, and the worker and the client each have a connection of their own."""

    async def main():
        store, guild = await provisioned(BODY)
        config = guild.worker_config(guild.spec.agents[0])
        worker = await Worker.create(connected(store), await start_handler(config))
        with mock.patch.object(Janitor, "run", lambda _: asyncio.Event().wait()):
            await worker.start()
        heartbeats = asyncio.create_task(worker.send_heartbeats())
        await test(await GuildClient.open(store), GuildAdmin(store))
        heartbeats.cancel()
        await worker.close()

    return lambda: VirtualLoop().run(main())


def connected(store, link=None):
    return GuildStore(MemoryStore(store.backend.server, link))


async def compact(store):
    compactor = Compactor(connected(store))
    for _ in range(2):
        await asyncio.sleep(archive.OVERLAP_S)
        await compactor.run_once(2**60, NEVER)
    assert await kinds_in_bucket(store) & set(archive.PACKED_KINDS) == set()


async def one_of_each(client):
    payloads = {
        "completed": {},
        "failed": {"fails_until": NEVER},
        "open": {"waits": 1},
        "cancelled": {"waits": 1},
    }
    ids = {status: await client.submit(payload, key=status) for status, payload in payloads.items()}
    ids["unkeyed"] = await client.submit({})
    await client.result(ids["failed"])
    await asyncio.sleep(1)
    await client.store.runs.cancel(ids["cancelled"])
    await asyncio.sleep(1)
    return ids


async def all_that_shows(store, ids):
    admin, statuses = GuildAdmin(store), [None, "open", "completed", "failed", "cancelled"]
    return (
        [await admin.run(each) for each in ids.values()],
        [[entry async for entry in timeline.entries(store, each)] for each in ids.values()],
        [
            [entry async for entry in store.records.stream.walk(f"{store.records.prefix}*.{each}.>")]
            for each in ids.values()
        ],
        {status: [each async for each in admin.runs_before(None, status)] for status in statuses},
    )


@in_a_guild
async def test_runs_show_as_before(client, admin):
    ids = await one_of_each(client)
    before = await all_that_shows(client.store, ids)
    assert [len(each) for each in before[3].values()] == [5, 1, 2, 1, 1]
    await compact(client.store)

    assert await all_that_shows(client.store, ids) == before
    assert await all_that_shows(connected(client.store), ids) == before
    with pytest.raises(NotPossible, match="had already completed"):
        await admin.cancel(ids["completed"])
    run_ids = await admin.run_ids_for("failed")
    assert [run["run_id"] async for run in admin.runs(None, run_ids)] == [ids["failed"]]
    assert [run async for run in admin.runs("open", run_ids)] == []


@in_a_guild
async def test_an_id_starts_one_run_and_new_inputs_keep_their_order(client, admin):
    first = await client.result(await client.submit({"n": 0}, key="0"))
    await client.submit({}, key="event", as_event=True)
    await compact(client.store)
    position = await client.position()

    assert await client.result(await client.submit({"n": 0}, key="0")) == first
    await client.submit({}, key="event", as_event=True)
    with pytest.raises(KeyReused):
        await client.submit({"n": 1}, key="0")
    assert await client.position() == position

    await client.input_of(await client.store.origins.run_id_of("7"))  # so one needn't wait for the index
    await asyncio.gather(*(client.submit({"n": n}, key=str(n) if n % 2 else None) for n in range(1, 12)))
    sent = [each.payload["n"] async for each in client.messages(position) if each.topic_published_to == "in"]
    assert sent == list(range(1, 12))


@in_a_guild
async def test_a_step_is_offered_only_if_the_archive_cannot_hold_it(client, admin):
    runs, step = client.store.runs, LastStep("step", StepRecord(1))
    packed = (await client.result(await client.submit({}))).run_id
    await compact(client.store)
    await client.store.archive.read_head()

    assert not runs.offer_step(packed, step, clock.now() + 60, print)
    assert runs.offer_step(await client.submit({}), step, clock.now() + 60, print)


@in_a_guild
async def test_packed_runs_go_on_and_repeat_no_step(client, admin):
    began = clock.now()
    waiting, failing = await client.submit({"waits": 1}), await client.submit({"fails_until": began + 60})
    assert (await client.result(failing)).status == "failed"
    await compact(client.store)

    await asyncio.sleep(60)
    await client.signal("go", waiting, {})
    await admin.retry(failing)
    for _ in range(2):  # with new records over the packed ones, and with both packed
        for run_id in (waiting, failing):
            assert (await client.result(run_id)).output["stamp"] < began + 1
        assert sorted([run["attempt"] async for run in admin.runs("completed")]) == [1, 2]
        assert [run for status in ("open", "failed") async for run in admin.runs(status)] == []
        await compact(client.store)


@in_a_guild
async def test_retention_removes_packed_runs_and_frees_their_ids_and_files(client, admin):
    store = client.store

    async def pieces():
        yield b"words"

    await store.backend.files.put(pieces())
    [file] = [each async for each in store.backend.files.list()]
    ids = await one_of_each(client)
    old = await client.result(await client.submit({"file": f"sha256:{file.digest}"}, key="file"))
    await asyncio.sleep(50)
    recent = (await client.result(await client.submit({}))).run_id
    await compact(store)
    await store.backend.messages.purge(through=await client.position())
    await trim_files(store.backend, NEVER)
    assert await client.result(old.run_id) == old
    assert [each async for each in store.backend.files.list()] == [file]

    await trimming.trim_runs(connected(store), keep_s=30)
    await trim_files(store.backend, NEVER)
    assert [run["run_id"] async for run in admin.runs()] == [recent, ids["open"], ids["failed"]]
    assert [each async for each in store.backend.files.list()] == []
    assert (await client.result(await client.submit({}, key="file"))).output["stamp"] > old.output["stamp"]

    await admin.cancel(ids["open"])
    await admin.purge((await anext(admin.dead_letters()))["id"])
    await asyncio.sleep(1)
    await trimming.trim_runs(connected(store), keep_s=0)
    assert await kinds_in_bucket(store) == {"guild", "agent", "page"}
    assert [each async for each in store.records.scan("page.>", Page) if each.value.opened()] == []


@in_a_guild
async def test_a_copy_with_later_revisions_reads_the_same(client, admin):
    """As a restored bucket has. Its records are packed, and not yet purged."""
    store, ids = client.store, await one_of_each(client)
    await store.runs.record_event(ids["open"], "e", RunEvent("noted", 0))
    await asyncio.sleep(archive.OVERLAP_S)
    await Compactor(connected(store)).run_once(2**60, NEVER)

    async def shown():
        store = connected(client.store)
        events = [[told async for _, told in store.history.events(each)] for each in ids.values()]
        return events, [run async for run in GuildAdmin(store).runs()]

    before, log = await shown(), store.backend.server.logs["runs"]
    log.last_sequence = 10**15
    for entry in list(log.entries.values()):
        log.append(entry.subject, entry.body, None, None, None)
    assert await shown() == before
    await compact(store)
    assert await shown() == before


@in_a_guild
async def test_a_janitor_finds_a_gather_that_another_packed(client, admin):
    earlier = OpenGathers(connected(client.store))
    earlier.note(await client.store.records.stream.last_sequence())
    assert [each async for each in earlier.found()] == []
    closing = Message(sender=CLIENT, topics="in", payload={}, run=RunInfo("a gather's run"))
    state = to_json({"agent": "main", "closing": closing})
    record = StateRecord(key="", commits=1, horizon=1, state=Raw(state))
    await client.store.records.put(key_of("join", closing.run_id, "items"), record)
    await compact(client.store)
    for gathers in (earlier, OpenGathers(connected(client.store))):
        gathers.note(await client.store.records.stream.last_sequence())
        assert [each async for each in gathers.found()] == [closing.run_id]
        assert [each async for each in gathers.found()] == []


class Slow(Link):
    def to_server(self, arrive):
        asyncio.get_running_loop().call_later(0.001, arrive)


@pytest.mark.parametrize("requests_later", range(0, 16, 2))
def test_a_run_that_is_trimmed_while_it_is_packed_stays_gone(requests_later):
    async def test(client, admin):
        run_id = (await client.result(await client.submit({}))).run_id
        await asyncio.sleep(50)
        janitors = connected(client.store, Slow())

        async def pack():
            await asyncio.sleep(requests_later * 0.001)
            await Compactor(janitors).run_once(2**60, 30)

        await asyncio.gather(pack(), trimming.trim_runs(janitors, keep_s=30))
        assert await connected(client.store).records.keys(key_of("*", run_id)) == []

    in_a_guild(test)()


@in_a_guild
async def test_a_packed_join_counts_as_waiting_until_it_fires(client, admin):
    async def store_join(**state):
        record = StateRecord(key="", commits=1, horizon=1, state=Raw(to_json(state)))
        await client.store.records.put(key_of("join", "a join's run", "inputs"), record)
        await compact(client.store)

    census = Census(connected(client.store))
    await store_join(agent="main", opened_at=1)
    assert (await census.count()).waiting == {("join", "main"): 1}
    await store_join(fired=True)
    assert (await census.count()).waiting == {}


class Dying(Link):
    def __init__(self, requests):
        self.left, self.died = requests, asyncio.Event()

    def to_server(self, arrive):
        self.left -= 1
        super().to_server(arrive) if self.left >= 0 else self.died.set()


@in_a_guild
async def test_janitors_that_die_at_any_request_or_work_side_by_side_lose_nothing(client, admin):
    store, ids = client.store, await one_of_each(client)
    await asyncio.sleep(archive.OVERLAP_S)
    before = await all_that_shows(store, ids)

    async def work(link):
        compactor = Compactor(connected(store, link))
        await compactor.run_once(2**60, NEVER)
        await asyncio.sleep(archive.OVERLAP_S)
        await compactor.run_once(2**60, NEVER)

    for requests in range(1, 100, 2):
        janitors = [asyncio.create_task(work(Dying(requests - lag))) for lag in (0, 1)]
        await asyncio.sleep(archive.OVERLAP_S + 1)
        for each in janitors:
            each.cancel()
        assert await all_that_shows(connected(store), ids) == before
        if not await kinds_in_bucket(store) & set(archive.PACKED_KINDS):
            break
    assert 15 < requests < 99

    await admin.cancel(ids["open"])
    await admin.purge((await anext(admin.dead_letters()))["id"])
    with mock.patch.object(archive, "_CACHE_LIFE_S", 1):
        await asyncio.sleep(2)
        await trimming.trim_runs(connected(store), keep_s=0)
    await asyncio.sleep(3)
    assert await kinds_in_bucket(store) == {"guild", "agent"}


@in_a_guild
async def test_nothing_is_purged_beside_a_worker_that_cannot_read_pages(client, admin):
    store = client.store
    await client.result(await client.submit({}))
    janitor = asyncio.create_task(Janitor(connected(store)).run())
    for _ in range(400):
        store.backend.notify(f"{store.names.notices}.janitor", b"older")
        await asyncio.sleep(0.5)
    assert {"run", "page"} <= await kinds_in_bucket(store)
    await asyncio.sleep(70)
    assert "run" not in await kinds_in_bucket(store)
    janitor.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await janitor


@pytest.mark.parametrize("most_read_singly", [0, 100])
def test_a_status_is_found_without_reading_the_other_runs(monkeypatch, most_read_singly):
    monkeypatch.setattr(run_listing, "_MOST_READ_SINGLY", most_read_singly)
    monkeypatch.setattr(run_listing, "_FIRST_WINDOW", 64)

    async def test(client, admin):
        wanted = []
        for is_packed in (True, False):
            wanted.insert(0, await client.submit({"fails_until": NEVER}))
            await asyncio.gather(*[client.result(await client.submit({})) for _ in range(60)])
            if is_packed:
                await compact(client.store)
        link = Dying(50)
        listing = GuildAdmin(connected(client.store, link))
        async with asyncio.timeout(10):
            found = [each async for each in listing.runs_before(None, "failed")]
        assert [run["run_id"] for _, run in found] == wanted
        assert [each async for each in admin.runs_before(found[0][0], "failed")] == found[1:]

    in_a_guild(test)()
