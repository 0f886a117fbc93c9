"""Values too large for one message. Each object belongs to the one stored message that points at it."""

import itertools
import secrets
from base64 import urlsafe_b64encode
from hashlib import sha256

import structlog
from nats import errors as nats_errors
from nats.js import errors as js_errors
from nats.js.api import ObjectMeta, ObjectMetaOptions
from nats.js.object_store import ObjectStore

from guildry.bus import errors
from guildry.bus.connection import LARGEST_INLINE_BYTES, Bus, back_off
from guildry.bus.errors import BlobMissing, BusError, JetStreamError
from guildry.bus.names import GuildNames
from guildry.core.codec import from_json
from guildry.core.message import JsonDict

POINTER = b'{"v":1,"object":"'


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
        return min(self._bus.client.max_payload // 2, LARGEST_INLINE_BYTES)

    async def put(self, body: bytes, stream: str, subject: str) -> bytes:
        """Stores `body` for the message that is about to be published, and returns that message's body."""
        name = secrets.token_hex(16)
        options = ObjectMetaOptions(max_chunk_size=self.inline_limit)
        meta = ObjectMeta(name=name, description=f"{stream} {subject}", options=options)
        for tries in itertools.count():
            try:
                await (await self._bucket()).put(name, body, meta=meta)
            except (nats_errors.Error, OSError) as error:
                log.warning("waiting for the Object Store", cause=str(error))
                await back_off(tries + 3)
            else:
                return pointer_to(name)
        raise AssertionError

    async def resolve(self, body: bytes) -> bytes:
        """Asks for each chunk in turn. nats-py's `get` has them all pushed at once, which makes the server
        drop a busy client, and then returns what it has got as if that were all."""
        if not body.startswith(POINTER):
            return body
        prefix, name = f"$O.{self._names.object_bucket}", body[len(POINTER) : -2]
        _, described = await self._read({"last_by_subj": f"{prefix}.M.{urlsafe_b64encode(name).decode()}"})
        meta, chunks, digest, sequence = from_json(described), [], sha256(), 0
        for _ in range(meta["chunks"]):
            request = {"seq": sequence + 1, "next_by_subj": f"{prefix}.C.{meta['nuid']}"}
            sequence, chunk = await self._read(request)
            chunks.append(chunk)
            digest.update(chunk)
        if meta.get("digest") != f"SHA-256={urlsafe_b64encode(digest.digest()).decode()}":
            raise BusError("a large value in the Object Store is damaged or has been deleted")
        return b"".join(chunks)

    async def _read(self, request: JsonDict) -> tuple[int, bytes]:
        try:
            found = await self._bus.stored_message(self.stream, request)
        except JetStreamError as error:
            if error.code != errors.STREAM_NOT_FOUND:
                raise
            found = None
        if found is None:
            raise BlobMissing("a large value is missing from the Object Store")
        return found["seq"], found["data"]

    async def _bucket(self) -> ObjectStore:
        """Made on first use: most guilds never need it, and each stream costs the server memory."""
        jetstream, name = (await self._bus.connected()).jetstream(), self._names.object_bucket
        try:
            return await jetstream.object_store(name)
        except js_errors.BucketNotFoundError:
            config = (await self._bus.api(f"STREAM.INFO.{self._names.stream}"))["config"]
            return await jetstream.create_object_store(name, replicas=config["num_replicas"])
