"""What `durable/store.py` promises. Every test runs on every store."""

import asyncio

import pytest

from guildry.durable import clock
from guildry.durable.errors import GuildMissing, Superseded
from guildry.durable.fence import Fence
from guildry.durable.store import EVERYTHING, LARGEST_INLINE_BYTES, QueueConfig
from tests.support.guild import eventually


def subject(store, topic, run="r", guard="g"):
    return f"{store.names.root}.n.0.{run}.{guard}.{topic}"


def record(store, name):
    return f"{store.names.records_prefix}kind.run.{name}"


async def send(store, topics):
    """A message for each letter."""
    return [await store.messages.put(subject(store, topic), topic.encode()) for topic in topics]


async def sequences(entries):
    return [entry.sequence async for entry in entries]


async def never():
    return False


class Reader:
    """Takes from the queue `q`."""

    @classmethod
    async def open(cls, store, topics="a", ack_wait_s=30.0, **options):
        self = cls()
        self.store, self.deliveries = store, asyncio.Queue()
        self.config = QueueConfig(
            "q", "agent", [subject(store, each) for each in topics], ack_wait_s, **options
        )
        await store.put_queue(self.config)
        self.feed = await store.open_feed("q", lambda *each: self.deliveries.put_nowait(each), lambda: None)
        self.receipts = {}
        return self

    async def take(self, count):
        """Each delivery's sequence, how often it was delivered, and its number."""
        assert self.feed.ask(count)
        taken = [await asyncio.wait_for(self.deliveries.get(), 20) for _ in range(count)]
        self.receipts |= {each[4]: each[2] for each in taken}
        return [(sequence, times, number) for *_, times, sequence, number, _stored_at in taken]

    async def acknowledge(self, sequence, leaving):
        self.store.acknowledge(self.receipts[sequence])
        return await self.reaches(unacknowledged=leaving)

    async def reaches(self, **wanted):
        async def matching():
            queue = await self.store.queue("q")
            return all(getattr(queue, name) == value for name, value in wanted.items()) and queue

        return await eventually(matching, 20)


async def test_a_guild_is_created_opened_and_deleted(absent):
    assert (await absent.stamps(), await absent.queue("q")) == ({}, None)
    for read in (absent.messages.extent, absent.queues, lambda: absent.records.last(record(absent, "a"))):
        with pytest.raises(GuildMissing):
            await read()
    assert await absent.create(1, after_loss=False) and await absent.create(1, after_loss=False)
    await absent.open()
    assert not await absent.create(1, after_loss=False)
    assert set(await absent.stamps()) == {"messages", "state", "runs"}
    await absent.delete()
    assert await absent.stamps() == {}


async def test_a_log_that_replaces_a_lost_one_has_new_sequences_and_a_new_stamp(store):
    [before], stamps = await send(store, "a"), await store.stamps()
    await store.delete()
    await store.create(1, after_loss=True)
    await store.open()
    assert (await send(store, "a"))[0] > before
    assert (await store.stamps())["messages"] != stamps["messages"]


async def test_a_guard_admits_one_message_on_any_topic_until_it_is_trimmed(store):
    guard = store.names.of_run("r", "g")
    puts = [store.messages.put(subject(store, topic), topic.encode(), guard=guard) for topic in "abc"]
    assert sorted(await asyncio.gather(*puts), key=bool) == [None, None, 1]
    assert (
        await store.messages.put(subject(store, "a", run="s"), b"", guard=store.names.of_run("s", "g")) == 2
    )
    await store.messages.purge(through=1)
    assert await store.messages.put(subject(store, "b"), b"", guard=guard) == 3


async def test_an_offer_tells_whether_it_was_stored(store):
    answers, guard = asyncio.Queue(), store.names.of_run("r", "g")
    for until, is_tried in ((clock.now() + 300, True), (clock.now() + 300, True), (0, False)):
        assert store.messages.offer(subject(store, "a"), b"", guard, until, answers.put_nowait) == is_tried
    assert [await answers.get(), await answers.get()] == [True, False]


async def test_a_fence_stops_a_write(store):
    with pytest.raises(Superseded):
        await store.messages.put(subject(store, "a"), b"", fence=Fence(0, 4, never))
    assert await store.messages.last_sequence() == 0


async def test_a_bucket_keeps_the_last_value_and_compares_before_it_sets(store):
    log, key = store.records, record(store, "a")
    assert [await log.put(key, b"1", expected=0), await log.put(key, b"1", expected=0)] == [1, None]
    assert [await log.put(key, b"2", expected=1), await log.put(key, b"3", expected=1)] == [2, None]
    await log.delete(1)  # it has been replaced
    assert [(each.sequence, each.body) async for each in log.walk(key)] == [(2, b"2")]
    await log.delete(2)
    assert [await log.put(key, b"4", expected=2), await log.put(key, b"4", expected=0)] == [None, 3]


async def test_an_entry_expires_and_its_successor_does_not(store):
    await store.records.put(record(store, "kept"), b"1", ttl_s=1)
    await store.records.put(record(store, "kept"), b"2")
    await store.records.put(record(store, "gone"), b"1", ttl_s=1)

    async def has_expired():
        return await store.records.last(record(store, "gone")) is None

    await eventually(has_expired)
    assert await store.records.subjects(record(store, "*")) == [record(store, "kept")]


async def test_reads_follow_filters_and_order(store):
    log, a = store.messages, subject(store, "a", run="*")
    assert await log.extent() == (0, 0, 0)
    await send(store, "ababa")
    assert (await log.last(a)).sequence == 5 and (await log.next(a, 1)).sequence == 3
    assert (await log.at(2)).body == b"b"
    assert [await log.next(a, 5), await log.at(6), await log.last(subject(store, "c"))] == [None] * 3
    assert await sequences(log.scan(a, page=2)) == await sequences(log.walk(a)) == [1, 3, 5]
    assert await sequences(log.scan(EVERYTHING, after=3)) == [4, 5]
    assert sorted(await log.subjects(store.names.of_run("r"))) == [subject(store, "a"), subject(store, "b")]
    first, last = (await log.at(1)).at, (await log.at(5)).at
    assert (await log.first_since(first - 1)).sequence == 1 and await log.first_since(last + 1) is None
    assert await sequences(log.scan(a, since=first - 1)) == [1, 3, 5]
    assert await sequences(log.scan(a, since=last + 1)) == []


async def test_one_read_gives_the_last_entries_of_many_subjects(store):
    log, (a, b, c, absent) = store.records, [record(store, name) for name in "abcd"]
    for key, body in [(a, b"1"), (b, b"2"), (c, b"3"), (a, b"4")]:
        await log.put(key, body)
    assert set(await log.last_of([a, b, absent])) == {await log.last(a), await log.last(b)}
    assert await log.last_of([absent]) == await log.last_of([]) == []


async def test_a_purge_keeps_the_numbering(store):
    log = store.messages
    await send(store, "abab")
    await log.purge(through=0)
    assert await log.extent() == (1, 4, 4)
    await log.purge(subject(store, "a"))
    assert await log.extent() == (2, 4, 2)
    await log.purge(through=4)
    assert await log.extent() == (5, 4, 0)


async def test_a_large_body_comes_back_whole(store):
    body = b"x" * (LARGEST_INLINE_BYTES + 1)
    await store.messages.put(subject(store, "a"), body)
    await store.trim_blobs()
    assert await store.resolve((await store.messages.last(subject(store, "a"), resolve=False)).body) == body
    assert [each.body async for each in store.messages.scan(EVERYTHING)] == [body]
    assert await store.stored_bytes() >= len(body)


async def test_a_queue_takes_what_matches_from_its_creation_on(store):
    await send(store, "a")
    reader = await Reader.open(store, retired={"old": 1})
    await send(store, "baa")
    assert (await reader.reaches(undelivered=2)).config == reader.config
    assert await reader.take(2) == [(3, 1, 1), (4, 1, 2)]
    [queue] = await store.queues()
    assert (queue.undelivered, queue.unacknowledged, queue.delivered, queue.deliveries) == (0, 2, 4, 2)
    await store.delete_queue("q")
    await store.delete_queue("q")
    assert await store.queues() == []


async def test_the_floor_stays_below_the_oldest_unacknowledged_message(store):
    await send(store, "bb")
    reader = await Reader.open(store)
    await send(store, "ababa")
    assert (await store.queue("q")).floor < 3
    await reader.take(3)
    assert (await reader.acknowledge(5, leaving=2)).floor < 3
    assert 3 <= (await reader.acknowledge(3, leaving=1)).floor < 7
    assert (await reader.acknowledge(7, leaving=0)).floor == 7


async def test_a_message_comes_again_until_it_is_acknowledged(store):
    reader = await Reader.open(store, ack_wait_s=0.1)
    await send(store, "a")
    assert await reader.take(1) + await reader.take(1) == [(1, 1, 1), (1, 2, 2)]
    await reader.acknowledge(1, leaving=0)


async def test_a_message_that_is_handed_back_comes_again(store):
    reader = await Reader.open(store, ack_wait_s=600.0)
    await send(store, "a")
    await reader.take(1)
    first_receipt = reader.receipts[1]
    store.hand_back(first_receipt, 0.05)
    assert await reader.take(1) == [(1, 2, 2)]
    store.acknowledge(first_receipt)  # that of any delivery will do
    await reader.reaches(unacknowledged=0, floor=1)


async def test_an_ordered_queue_has_one_message_out(store):
    reader = await Reader.open(store, one_at_a_time=True)
    await send(store, "aa")
    await reader.take(1)
    reader.feed.ask(1)
    await reader.reaches(pulls=1, undelivered=1)
    store.acknowledge(reader.receipts[1])
    await reader.reaches(delivered=2, floor=1)


async def test_a_modules_queue_starts_where_it_is_told_and_acknowledges_in_bulk(store):
    await send(store, "aaaa")
    reader = await Reader.open(store, module="m", start=2)
    assert [sequence for sequence, *_ in await reader.take(3)] == [2, 3, 4]
    assert (await reader.acknowledge(3, leaving=1)).floor == 3


async def test_new_filters_apply_to_all_past_the_last_delivery(store):
    reader = await Reader.open(store, "ab")
    await send(store, "cabca")
    await reader.take(1)
    reader = await Reader.open(store, "ac")
    assert [sequence for sequence, *_ in await reader.take(2)] == [4, 5]


async def test_trimmed_messages_leave_their_queue(store):
    reader = await Reader.open(store)
    await send(store, "aaa")
    await reader.take(1)
    await store.messages.purge(through=2)
    await reader.reaches(undelivered=1, unacknowledged=0, floor=2)
    assert await reader.take(1) == [(3, 1, 2)]


async def test_a_closed_feed_takes_nothing(store):
    reader = await Reader.open(store)
    reader.feed.ask(5)
    await reader.reaches(pulls=1)
    await reader.feed.close()
    await send(store, "a")
    await reader.reaches(undelivered=1, unacknowledged=0)
    assert reader.deliveries.empty()


async def test_a_cursor_reads_in_order(store):
    await send(store, "abcab")
    cursor = await store.open_cursor([subject(store, "a"), subject(store, "b")], after=1)
    assert [(each.sequence, each.body) for each in await cursor.read()] == [(2, b"b"), (4, b"a"), (5, b"b")]
    assert await cursor.read() == []


async def test_notices_reach_their_sender_and_tell_of_records(store):
    heard, notices = asyncio.Queue(), store.names.notices
    listener = await store.listen(f"{notices}.>", lambda *notice: heard.put_nowait(notice))
    store.notify(f"{notices}.hello", b"there")
    assert await heard.get() == (f"{notices}.hello", b"there")
    await store.records.put(record(store, "a"), b"1")
    assert await heard.get() == (f"{notices}.kind.run.a", b"")
    await store.stop_listening(listener)
    store.notify(f"{notices}.hello")
    await store.messages.extent()
    assert heard.empty()
