"""One guild's streams, consumers and Object Store."""

import contextlib
import time
from collections.abc import Callable

from guildry.core.codec import from_json
from guildry.core.message import JsonDict
from guildry.durable.errors import GuildMissing
from guildry.durable.guild_store import GuildStore
from guildry.durable.names import GuildNames
from guildry.durable.store import OnDelivery, Queue, QueueConfig, Quota
from guildry.stores.nats import errors
from guildry.stores.nats.blobs import Blobs, pointer_to
from guildry.stores.nats.connection import REPLACED, Bus
from guildry.stores.nats.errors import JetStreamError
from guildry.stores.nats.files import NatsFiles
from guildry.stores.nats.queues import (
    ConsumerCursor,
    ConsumerFeed,
    consumer_config,
    consumers_of,
    keep,
    queue_from,
)
from guildry.stores.nats.stream import UPLOAD_LIFE_S, Stream
from guildry.stores.nats.streams import (
    STAMP,
    create_shared_bucket,
    create_streams,
    update_stream,
    upgrade_stream,
)


def open_guild(bus: Bus, namespace: str, name: str) -> GuildStore:
    return GuildStore(NatsStore(bus, GuildNames(namespace, name)))


class NatsStore:
    """A `Store`. Many may share one connection."""

    def __init__(self, bus: Bus, names: GuildNames) -> None:
        self.bus = bus
        self.names = names
        self.blobs = blobs = Blobs(bus, names)
        self.objects = Stream(bus, blobs.stream, blobs)
        self.messages = Stream(bus, names.stream, blobs)
        self.state = Stream(bus, f"KV_{names.state_bucket}", blobs)
        self.records = Stream(bus, f"KV_{names.runs_bucket}", blobs)
        self.files: NatsFiles = NatsFiles(self, bus, blobs)
        self._shared = Stream(bus, f"KV_{names.shared_bucket}", blobs)
        self._shared_seen_on = -1  # a connection

    @property
    def streams(self) -> list[Stream]:
        return [self.messages, self.state, self.records, self.objects, self.files.stream, self._shared]

    async def shared(self) -> Stream:
        """Made on first use."""
        if self._shared_seen_on != (generation := self.generation):
            await create_shared_bucket(self.bus, self.names)
            self._shared_seen_on = generation
        return self._shared

    async def resolve(self, body: bytes) -> bytes:
        return await self.blobs.resolve(body)

    @property
    def is_connected(self) -> bool:
        return self.bus.is_connected

    @property
    def generation(self) -> int:
        return self.bus.generation

    @property
    def epoch(self) -> int:
        return self.bus.epoch

    def announce_replacement(self) -> None:
        self.notify(f"{self.names.notices}.{REPLACED}")

    @property
    def heard_until(self) -> float:
        return self.bus.heard_until

    async def queues(self) -> list[Queue]:
        return list(map(queue_from, await self.consumers()))

    async def consumers(self) -> list[JsonDict]:
        return await consumers_of(self.bus, self.names.stream)

    async def queue(self, name: str) -> Queue | None:
        consumer = await self._unless_gone(f"CONSUMER.INFO.{self.names.stream}.{name}")
        return None if consumer is None else queue_from(consumer)

    async def put_queue(self, config: QueueConfig) -> None:
        request = {"stream_name": self.names.stream, "config": consumer_config(config)}
        await self.bus.api(f"CONSUMER.CREATE.{self.names.stream}.{config.name}", request)

    async def delete_queue(self, name: str) -> None:
        await self._unless_gone(f"CONSUMER.DELETE.{self.names.stream}.{name}")

    async def _unless_gone(self, operation: str) -> JsonDict | None:
        try:
            return await self.bus.api(operation)
        except JetStreamError as error:
            if error.code in (errors.CONSUMER_NOT_FOUND, errors.STREAM_NOT_FOUND):
                return None
            raise

    async def open_feed(
        self, queue: str, on_delivery: OnDelivery, on_expiry: Callable[[], None]
    ) -> ConsumerFeed:
        feed = ConsumerFeed(self.bus, f"{self.names.stream}.{queue}", on_delivery, on_expiry)
        await feed.open()
        return feed

    def acknowledge(self, receipt: str) -> None:
        self.bus.client.acknowledge(receipt)

    def hand_back(self, receipt: str, delay_s: float = 0) -> None:
        self.bus.send(receipt, b'-NAK {"delay":%d}' % (delay_s * 1e9) if delay_s else b"-NAK")

    def keep(self, receipt: str) -> None:
        keep(self.bus, receipt)

    async def open_cursor(self, filters: list[str], after: int) -> ConsumerCursor:
        cursor = ConsumerCursor(self.bus, self.names.stream)
        await cursor.open(filters, after)
        return cursor

    def notify(self, subject: str, body: bytes = b"") -> None:
        self.bus.send(subject, body)

    async def listen(self, subject: str, on_notice: Callable[[str, bytes], None]) -> int:
        return await self.bus.subscribe(subject, lambda received: on_notice(received.subject, received.data))

    async def stop_listening(self, listener: int) -> None:
        await self.bus.unsubscribe(listener)

    async def stored_bytes(self, exact_above: int = 0) -> int:
        total: int = (await self.messages.info())["state"]["bytes"]
        try:
            objects: int = (await self.objects.info())["state"]["bytes"]
        except GuildMissing:
            return total
        if total + objects <= exact_above:  # with those of runs and state, which saves reading whose each is
            return total + objects
        async for entry in self.objects.walk(f"$O.{self.names.object_bucket}.M.*"):
            meta = from_json(entry.body)
            total += meta["size"] if meta["description"].startswith(f"{self.names.stream} ") else 0
        return total

    async def quota(self) -> Quota:
        account = await self.bus.api("INFO")
        limit = account["limits"]["max_storage"]
        return Quota(account["storage"], limit if limit > 0 else None)

    async def trim_blobs(self, older_than_s: float = UPLOAD_LIFE_S) -> None:
        objects, cutoff = self.objects, time.time() - older_than_s
        prefix = f"$O.{self.names.object_bucket}"
        try:
            # Chunks whose upload was killed have no description, so all are suspect until one claims them.
            unclaimed = set(await objects.subjects(f"{prefix}.C.*"))
        except GuildMissing:
            return
        async for entry in objects.walk(f"{prefix}.M.*"):
            meta = from_json(entry.body)
            stream, subject = meta["description"].split(" ")
            owner = await Stream(self.bus, stream, self.blobs).last(subject, resolve=False)
            if entry.at > cutoff or (owner is not None and owner.body == pointer_to(meta["name"])):
                unclaimed.discard(f"{prefix}.C.{meta['nuid']}")
            else:
                await objects.purge(entry.subject)
        for subject in unclaimed:
            last_chunk = await objects.last(subject, resolve=False)
            if last_chunk is not None and last_chunk.at <= cutoff:
                await objects.purge(subject)

    async def create(self, replicas: int, after_loss: bool) -> bool:
        is_closed = await create_streams(self.bus, self.names, replicas, after_loss)
        if replicas > 1:
            for stream in (self.objects, self.files.stream, self._shared):  # each is made on first use
                await upgrade_stream(self.bus, stream.name, replicas)
        return is_closed

    async def open(self) -> None:
        await update_stream(self.bus, self.names.stream, subjects=[f"{self.names.root}.>"])

    async def stamps(self) -> dict[str, str]:
        stamps = {}
        for content, stream in {"messages": self.messages, "state": self.state, "runs": self.records}.items():
            with contextlib.suppress(GuildMissing):
                stamps[content] = (await stream.info())["config"].get("metadata", {}).get(STAMP, "")
        return stamps

    async def delete(self) -> None:
        for stream in (self.records, self.messages, self.state, self.objects, self.files.stream):
            await self._unless_gone(f"STREAM.DELETE.{stream.name}")
            if stream is self.records:
                self.announce_replacement()
