"""Values too large for one message. Each object belongs to the one stored message that points at it."""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog
from nats import errors as nats_errors
from nats.js import errors as js_errors
from nats.js.api import ObjectMeta, ObjectMetaOptions
from nats.js.object_store import ObjectStore

from guildry.bus.connection import Bus, back_off
from guildry.bus.errors import BlobMissing
from guildry.bus.names import GuildNames

POINTER = b'{"v":1,"object":"'

T = TypeVar("T")

log = structlog.get_logger()


def pointer_to(name: str) -> bytes:
    return POINTER + name.encode() + b'"}'


class Blobs:
    def __init__(self, bus: Bus, names: GuildNames) -> None:
        self._bus = bus
        self._names = names
        self.stream = f"OBJ_{names.object_bucket}"

    @property
    def inline_limit(self) -> int:
        """Half the server's limit leaves room for headers, and for base64 when the API returns a message."""
        return min(self._bus.client.max_payload // 2, 2**19)

    async def put(self, body: bytes, stream: str, subject: str) -> bytes:
        """Stores `body` for the message that is about to be published, and returns that message's body."""
        name = secrets.token_hex(16)
        options = ObjectMetaOptions(max_chunk_size=self.inline_limit)
        meta = ObjectMeta(name=name, description=f"{stream} {subject}", options=options)
        await self._persist(lambda objects: objects.put(name, body, meta=meta), create=True)
        return pointer_to(name)

    async def resolve(self, body: bytes) -> bytes:
        if not body.startswith(POINTER):
            return body
        name = body[len(POINTER) : -2].decode()
        # nats-py waits for ever for chunks that a restart cut off.
        found = await self._persist(lambda objects: asyncio.wait_for(objects.get(name), 60), create=False)
        return found.data or b""

    async def _persist(self, action: Callable[[ObjectStore], Awaitable[T]], create: bool) -> T:
        for tries in itertools.count():
            jetstream = (await self._bus.connected()).jetstream()
            try:
                try:
                    return await action(await jetstream.object_store(self._names.object_bucket))
                except (js_errors.BucketNotFoundError, js_errors.ObjectNotFoundError) as error:
                    if not create:
                        raise BlobMissing("a large value is missing from the Object Store") from error
                # Made on first use: most guilds never need it, and each stream costs the server memory.
                config = (await self._bus.api(f"STREAM.INFO.{self._names.stream}"))["config"]
                await jetstream.create_object_store(
                    self._names.object_bucket, replicas=config["num_replicas"]
                )
            except (nats_errors.Error, OSError) as error:
                log.warning("waiting for the Object Store", cause=str(error))
                await back_off(tries + 3)
        raise AssertionError
