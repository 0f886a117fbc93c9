"""Writes that go in a batch have the same results, in the same order, as they have one by one."""

import asyncio
import base64
import math
import secrets
import time
from types import SimpleNamespace

import pytest

from guildry.durable.errors import Interrupted
from guildry.durable.names import GuildNames
from guildry.durable.store import EVERYTHING, Entry
from guildry.stores.nats import wire
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.store import NatsStore
from guildry.stores.nats.streams import update_stream
from guildry.stores.nats.sync_probe import SyncProbe
from tests.support.guild import eventually


@pytest.fixture
async def store(nats_url):
    bus = await Bus.connect(nats_url, "batches")
    store = NatsStore(bus, GuildNames("default", f"t{secrets.token_hex(4)}"))
    await store.create(1, after_loss=False)
    await store.open()
    for stream in (store.messages, store.records):
        stream.commits._probe.syncs_each = True
    yield store
    await store.delete()
    await bus.close()


def send(store, guard, topic="a"):
    subject, guard_filter = store.names.subjects("run", str(guard), f"n.0.*.*.{topic}")
    return store.messages.put(subject, str(guard).encode(), guard=guard_filter)


async def stored(store):
    return [int(entry.body) async for entry in store.messages.walk(EVERYTHING)]


async def was_batched(store, sequence):
    found = await store.bus.stored_message(store.messages.name, {"seq": sequence})
    return b"Nats-Batch-Id" in base64.b64decode(found.get("hdrs", ""))


async def test_many_writes_go_in_batches_and_few_go_singly(store):
    assert await asyncio.gather(*(send(store, n) for n in range(700))) == list(range(1, 701))
    assert await asyncio.gather(*(send(store, n) for n in range(700, 705))) == list(range(701, 706))

    assert await stored(store) == list(range(705))
    assert [await was_batched(store, each) for each in (1, 700, 701)] == [True, True, False]


async def test_a_write_that_is_refused_takes_no_other_with_it(store):
    await send(store, 30, "b")
    sequences = await asyncio.gather(*(send(store, n) for n in range(600)))

    assert [n for n, sequence in enumerate(sequences) if sequence is None] == [30]
    assert await stored(store) == [30, *range(30), *range(31, 600)]


@pytest.mark.parametrize("place", [3, 50])
async def test_two_writes_with_one_guard_never_share_a_batch(store, place):
    writes = [send(store, n) for n in range(100)]
    writes.insert(place, send(store, 1, "b"))

    assert (await asyncio.gather(*writes))[place] is None
    assert await stored(store) == list(range(100))


async def test_batched_records_keep_their_revisions_and_send_their_notices(store):
    keys, heard = [f"{store.names.records_prefix}kind.run.{n}" for n in range(40)], []
    await store.listen(f"{store.names.notices}.kind.>", lambda subject, _: heard.append(subject))
    first = await asyncio.gather(*(store.records.put(key, b"1", expected=0) for key in keys))
    changes = (store.records.put(key, b"2", expected=at) for key, at in zip(keys * 2, first * 2, strict=True))

    assert await asyncio.gather(*changes) == [*range(41, 81), *[None] * 40]
    await eventually(lambda: len(heard) == 80)


async def test_a_stream_that_takes_no_batches_gets_its_writes_singly_until_it_is_provisioned(store):
    await update_stream(store.bus, store.messages.name, allow_atomic=False)
    assert await asyncio.gather(*(send(store, n) for n in range(50))) == list(range(1, 51))

    await store.create(1, after_loss=False)
    assert (await store.messages.info())["config"]["allow_atomic"]


async def test_a_write_whose_fence_ends_while_it_waits_is_not_sent(store):
    answers = []
    for n in range(50):
        subject = f"{store.names.root}.n.0.run.{n}.a"
        store.messages.commits.write(subject, b"%d" % n, "", subject, n != 25 and math.inf, answers.append)
    await eventually(lambda: len(answers) == 50)

    assert sum(isinstance(each, Interrupted) for each in answers) == 1
    assert await stored(store) == [*range(25), *range(26, 50)]


@pytest.mark.parametrize(("gap_s", "syncs_each"), [(15e-6, False), (400e-6, True)])
async def test_the_times_of_neighbouring_writes_tell_whether_each_is_synced(gap_s, syncs_each):
    async def read(sequence):
        return Entry("", sequence, b"", sequence * gap_s + (sequence > 3))  # with one stall

    probe = SyncProbe(read)
    for sequence in range(1, 10):
        probe.note(sequence)

    await eventually(lambda: probe.syncs_each is not None)
    assert probe.syncs_each is syncs_each


@pytest.mark.parametrize(("syncs_each", "count"), [(False, 1), (None, 1), (True, 1), (True, 30)])
async def test_a_write_is_not_sent_if_its_fence_passes_while_it_is_buffered(
    store, monkeypatch, syncs_each, count
):
    """As when the process is paused before the turn of the loop that would send it."""
    store.messages.commits._probe.syncs_each = syncs_each
    answers, until = [], time.time() + 60
    with monkeypatch.context() as paused:
        paused.setattr(wire, "time", SimpleNamespace(time=lambda: until + 1))
        for n in range(count):
            subject, guard = store.names.subjects("run", str(n), "n.0.*.*.a")
            assert store.messages.offer(subject, b"%d" % n, guard, until, answers.append)
        await eventually(lambda: len(answers) == count)

    await send(store, 99)
    assert (answers, await stored(store)) == ([False] * count, [99])
