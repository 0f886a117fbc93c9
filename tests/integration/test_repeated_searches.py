"""A search that is repeated starts past what it has ruled out, and still finds all that comes later."""

import secrets
import time

import pytest

from guildry.durable.names import GuildNames
from guildry.stores.nats import gaps
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.store import NatsStore


@pytest.fixture
async def store(nats_url, monkeypatch):
    monkeypatch.setattr(gaps, "_BETWEEN_CHECKS_S", -1)
    bus = await Bus.connect(nats_url, "searches")
    store = NatsStore(bus, GuildNames("default", f"t{secrets.token_hex(4)}"))
    await store.create(1, after_loss=False)
    yield store
    await store.delete()
    await bus.close()


async def write(store, *keys):
    return [await store.records.put(store.names.records_prefix + key, key.encode()) for key in keys]


async def holds(store, **start):
    found = store.records.scan(f"{store.names.records_prefix}held.*", **start)
    return [entry.body.decode() async for entry in found]


@pytest.mark.parametrize("by_time", [False, True])
async def test_the_server_is_not_asked_for_what_was_ruled_out(store, monkeypatch, by_time):
    await write(store, "held.old")
    start = {"since": time.time()} if by_time else {"after": 1}
    requests, read_page = [], store.records.read_page
    monkeypatch.setattr(
        store.records, "read_page", lambda each, keep: requests.append(each) or read_page(each, keep)
    )

    for keys in (["run.a"], ["run.b"], ["run.c", "run.d"], []):
        await write(store, *keys)
        assert await holds(store, **start) == []
    await write(store, "run.e", "held.new", "run.f")

    assert await holds(store, **start) == await holds(store, **start) == ["held.new"]
    assert [each["seq"] for each in requests[2:]] == [4, 6, 6, 6]
    assert await holds(store) == ["held.old", "held.new"]


async def test_a_stream_that_was_replaced_is_searched_whole(store):
    await write(store, "held.old", "run.a", "run.b")
    assert [await holds(store, after=1) for _ in range(3)] == [[], [], []]

    await store.delete()
    await store.create(1, after_loss=False)
    await write(store, "held.old", "held.restored", "run.a", "run.b")

    assert await holds(store, after=1) == ["held.restored"]
