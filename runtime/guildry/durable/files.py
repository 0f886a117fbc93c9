"""Files: bytes that are stored once, under their digest, and references to them that travel as JSON."""

from __future__ import annotations

import hashlib
import mimetypes
import re
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic_core import CoreSchema, core_schema

from guildry.core.signals import Fatal
from guildry.durable.errors import BlobMissing, NotStoring
from guildry.durable.journal import current_host
from guildry.durable.store import DIGEST, LARGEST_INLINE_BYTES, USABLE_QUOTA, Store

MAX_FILE_BYTES = 100 * 2**20
UNKNOWN_TYPE = "application/octet-stream"

_FIELDS = {"name": str, "media_type": str, "size": int, "digest": str}
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")
_LONGEST_NAME = 1024
# The types that models take. Their content decides, since a PNG named photo.jpg is common.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"(\xef\xbb\xbf)?\s*%PDF-",
}
# Python knows these only where the system has a table of its own, and a slim image has none.
_BY_SUFFIX = {
    ".md": "text/markdown",
    ".log": "text/plain",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".jsonl": "application/jsonl",
}


class InvalidFile(Fatal, ValueError):
    pass


class FileTooLarge(InvalidFile):
    pass


class FileMissing(Fatal, LookupError):
    pass


class File(dict[str, Any]):
    """A reference to stored bytes. It is a dict, so it goes into payloads and state as it is, and
    `File(payload["file"])` makes one again from what comes back."""

    def __init__(self, reference: Mapping[str, Any]) -> None:
        if not is_file(reference):
            raise InvalidFile(
                f"a file is an object of name, media_type, size and digest, not {repr(reference)[:100]}"
            )
        super().__init__((name, reference[name]) for name in _FIELDS)

    @property
    def name(self) -> str:
        return str(self["name"])

    @property
    def media_type(self) -> str:
        return str(self["media_type"])

    @property
    def size(self) -> int:
        return int(self["size"])

    @property
    def digest(self) -> str:
        return str(self["digest"])

    async def read(self) -> bytes:
        return await read_file(store_of_handler(), self)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        types = {str: core_schema.str_schema(), int: core_schema.int_schema()}
        fields = {name: core_schema.typed_dict_field(types[kind]) for name, kind in _FIELDS.items()}
        return core_schema.no_info_after_validator_function(cls, core_schema.typed_dict_schema(fields))


def is_file(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and all(isinstance(value.get(name), kind) for name, kind in _FIELDS.items())
        and re.fullmatch(DIGEST, value["digest"]) is not None
    )


def files_in(value: Any) -> Iterator[File]:
    """At any depth, in their order."""
    if isinstance(value, dict) and "digest" in value and is_file(value):
        yield File(value)
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            if isinstance(each, dict | list):
                yield from files_in(each)


def store_of_handler() -> Store:
    if (host := current_host.get()) is None or host.store is None:
        raise Fatal("files are stored in a guild, so only a handler, or code that it awaits, can use them")
    return host.store.backend


def type_of_content(head: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


async def put_file(
    store: Store,
    content: bytes | Path | AsyncIterable[bytes],
    name: str,
    media_type: str | None = None,
    limit: int = MAX_FILE_BYTES,
) -> File:
    """Raises NotStoring if there is no room. Only `bytes` are ever in memory whole."""
    if not isinstance(name, str) or not 0 < len(name.strip()) <= _LONGEST_NAME:
        raise InvalidFile(f"a file's name is text of 1 to {_LONGEST_NAME:,} characters")
    if media_type is not None:
        media_type = media_type.partition(";")[0].strip().lower()
        if not _MEDIA_TYPE.fullmatch(media_type):
            raise InvalidFile(f"{media_type[:100]!r} is not a media type, such as text/csv")
    head, size, digest = b"", 0, hashlib.sha256()

    def check(size: int) -> int:
        if size > limit:
            raise FileTooLarge(f"the file {name!r} is over the limit of {limit:,} bytes")
        return size

    async def measured() -> AsyncIterator[bytes]:
        nonlocal head, size
        async for piece in _pieces(content):
            head, size = head + piece[: 64 - len(head)], check(size + len(piece))
            digest.update(piece)
            yield piece

    known = check(
        len(content)
        if isinstance(content, bytes)
        else content.stat().st_size
        if isinstance(content, Path)
        else 0
    )
    # A replayed handler stores the same bytes again.
    if isinstance(content, bytes) and await store.files.renew(hashlib.sha256(content).hexdigest()):
        head, size, digest = content[:64], known, hashlib.sha256(content)
    else:
        used, quota = await store.quota()
        if quota is not None and used + known > quota * USABLE_QUOTA:
            raise NotStoring(f"the NATS account is nearly full: it holds {used:,} of {quota:,} bytes")
        await store.files.put(measured())
    media_type = type_of_content(head) or media_type or _type_of_name(name)
    return File(
        {"name": name, "media_type": media_type, "size": size, "digest": f"sha256:{digest.hexdigest()}"}
    )


async def put_paths(store: Store, value: Any) -> Any:
    """`value`, with each Path in it stored, and replaced by its file."""
    if isinstance(value, Path):
        return await put_file(store, value, value.name)
    if type(value) is dict:
        return {key: await put_paths(store, each) for key, each in value.items()}
    return [await put_paths(store, each) for each in value] if type(value) is list else value


async def stream_file(store: Store, digest: str, name: str) -> AsyncIterator[bytes]:
    try:
        async for piece in store.files.read(digest.removeprefix("sha256:")):
            yield piece
    except BlobMissing:
        raise FileMissing(
            f"the file {name!r} is not in this guild. It was stored in another, or removed when nothing "
            "referred to it. Send it again"
        ) from None


async def read_file(store: Store, file: File) -> bytes:
    pieces, size = [], 0
    async for piece in stream_file(store, file.digest, file.name):
        pieces.append(piece)
        if (size := size + len(piece)) > file.size:  # callers have held that size against their limits
            break
    if size != file.size:
        raise InvalidFile(f"the file {file.name!r} doesn't have the size that its reference gives")
    return b"".join(pieces)


def _type_of_name(name: str) -> str:
    suffix = PurePosixPath(name).suffix.lower()
    return _BY_SUFFIX.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0] or UNKNOWN_TYPE


async def _pieces(content: bytes | Path | AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    if isinstance(content, bytes):
        for start in range(0, len(content), LARGEST_INLINE_BYTES):
            yield content[start : start + LARGEST_INLINE_BYTES]
    elif isinstance(content, Path):
        with content.open("rb") as stream:
            while piece := stream.read(LARGEST_INLINE_BYTES):
                yield piece
    else:
        async for piece in content:
            yield piece
