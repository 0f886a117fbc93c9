"""Queues are JetStream's durable pull consumers."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Callable

from guildry.core.codec import from_json, to_json
from guildry.core.message import JsonDict
from guildry.durable.errors import Interrupted
from guildry.durable.store import MOST_BYTES_ASKED, PULL_LIFE_S, Entry, OnDelivery, Queue, QueueConfig
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.stream import parse_time
from guildry.stores.nats.wire import Received
from guildry.util.tasks import back_off

AGENT = "guildry.agent"  # in the metadata of each consumer that is a queue
CREATED = "guildry.created"  # there too, if it was copied from another server

_PULL = b'{"batch":%%d,"expires":%d}' % (PULL_LIFE_S * 1e9)
_BATCH = 256
_READ = to_json({"batch": _BATCH, "max_bytes": MOST_BYTES_ASKED // 2, "no_wait": True})
_ANSWER_S = 2.0
_UNUSED_S = 60


def consumer_config(queue: QueueConfig) -> JsonDict:
    config: JsonDict = {
        "durable_name": queue.name,
        "deliver_policy": "new" if queue.start is None else "by_start_sequence",
        "opt_start_seq": queue.start or 0,
        "ack_wait": round(queue.ack_wait_s * 1e9),
        "max_deliver": -1,
        "max_ack_pending": 1 if queue.one_at_a_time else -1,
        "filter_subjects": queue.filters,
    }
    if queue.module is not None:
        return config | {
            "ack_policy": "all",
            "metadata": {AGENT: queue.agent, "guildry.module": f"/{queue.module}"},
        }
    metadata = {AGENT: queue.agent, "guildry.retired": json.dumps(queue.retired, sort_keys=True)}
    return config | {"ack_policy": "explicit", "max_waiting": 4096, "metadata": metadata}


def queue_from(consumer: JsonDict) -> Queue:
    config, metadata = consumer["config"], consumer["config"]["metadata"]
    return Queue(
        QueueConfig(
            name=consumer["name"],
            agent=metadata[AGENT],
            filters=sorted(config.get("filter_subjects") or [config["filter_subject"]]),
            ack_wait_s=config["ack_wait"] / 1e9,
            one_at_a_time=config["max_ack_pending"] == 1,
            retired=json.loads(metadata.get("guildry.retired", "{}")),
            module=metadata["guildry.module"][1:] if "guildry.module" in metadata else None,
            start=config.get("opt_start_seq"),
        ),
        undelivered=consumer["num_pending"],
        unacknowledged=consumer["num_ack_pending"],
        delivered=consumer["delivered"]["stream_seq"],
        deliveries=consumer["delivered"]["consumer_seq"],
        floor=consumer["ack_floor"]["stream_seq"],
        pulls=consumer["num_waiting"],
        at=parse_time(consumer["ts"]),
    )


async def consumers_of(bus: Bus, stream: str) -> list[JsonDict]:
    """Other consumers of the stream, such as a user's own, are left out."""
    found: list[JsonDict] = []
    while True:
        page = await bus.api(f"CONSUMER.LIST.{stream}", {"offset": len(found)})
        if any(not name.startswith("cursor_") for name in page.get("missing") or ()):
            await back_off(5)  # a consumer between leaders: its backlog is unknown, not empty
            continue
        found += page["consumers"] or []
        if not page["consumers"] or len(found) + len(page.get("missing") or ()) >= page["total"]:
            return [each for each in found if AGENT in each["config"].get("metadata", {})]


def keep(bus: Bus, receipt: str) -> None:
    bus.send(receipt, b"+WPI")


def _numbers(reply: str) -> list[int]:
    """How often a message was delivered, its sequence, the consumer's count of deliveries, and its time."""
    parts = reply.split(".")
    # The long form starts with a domain and an account. As JSON, they parse faster than with four `int`s.
    numbers: list[int] = from_json(f"[{','.join(parts[4:8] if len(parts) == 9 else parts[6:10])}]")
    return numbers


class ConsumerFeed:
    def __init__(
        self, bus: Bus, consumer: str, on_delivery: OnDelivery, on_expiry: Callable[[], None]
    ) -> None:
        self._bus = bus
        self._requests = f"$JS.API.CONSUMER.MSG.NEXT.{consumer}"
        self._inbox = bus.new_inbox()
        self._on_delivery = on_delivery
        self._on_expiry = on_expiry

    async def open(self) -> None:
        self._subscription = await self._bus.subscribe(self._inbox, self._receive)

    def ask(self, count: int) -> bool:
        return self._bus.send(self._requests, _PULL % count, self._inbox)

    async def close(self) -> None:
        await self._bus.unsubscribe(self._subscription, drain=True)

    def _receive(self, message: Received) -> None:
        if reply := message.reply:
            count, sequence, number, at = _numbers(reply)
            self._on_delivery(message.subject, message.data, reply, count, sequence, number, at / 1e9)
        # After an error, such as a missing consumer, the pull's own life paces the next.
        elif (message.headers or {}).get("Status") == "408":
            self._on_expiry()


class ConsumerCursor:
    """A temporary consumer, which the server forgets when it is unused."""

    def __init__(self, bus: Bus, stream: str) -> None:
        self._bus = bus
        self._stream = stream
        self._name = f"cursor_{secrets.token_hex(8)}"
        self._number = 0

    async def open(self, filters: list[str], after: int) -> None:
        config = {
            "name": self._name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "filter_subjects": filters,
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": _UNUSED_S * 10**9,
        }
        request = {"stream_name": self._stream, "config": config}
        await self._bus.api(f"CONSUMER.CREATE.{self._stream}.{self._name}", request)

    async def read(self) -> list[Entry]:
        found = []
        for message in await self._fetch():
            _, sequence, number, stamp = _numbers(message.reply)
            if number != self._number + 1:  # one was lost on the way
                break
            self._number += 1
            found.append(Entry(message.subject, sequence, message.data, stamp / 1e9))
        if not found:
            with contextlib.suppress(Interrupted):
                await self._bus.request(f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._name}")
        return found

    async def _fetch(self) -> list[Received]:
        bus, received, ended = self._bus, list[Received](), asyncio.Event()

        def receive(message: Received) -> None:
            if message.reply:
                received.append(message)
            if not message.reply or len(received) == _BATCH:
                ended.set()

        inbox = bus.new_inbox()
        subscription = await bus.subscribe(inbox, receive)
        try:
            bus.send(f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}", _READ, inbox)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    await ended.wait()
        finally:
            await bus.unsubscribe(subscription)
        return received
