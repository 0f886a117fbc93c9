"""The stored form of every message and record: a JSON object whose first member is the format version."""

from functools import cache
from typing import Any, TypeVar

import msgspec

FORMAT_VERSION = 1
MAX_VALUE_BYTES = 100 * 2**20

_PREFIX = b'{"v":%d,' % FORMAT_VERSION

T = TypeVar("T")


class ValueTooLarge(ValueError):
    pass


class UnreadableRecord(ValueError):
    pass


def _to_plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a value of type {type(value).__name__} can't be stored as JSON")


to_json = msgspec.json.Encoder(enc_hook=_to_plain).encode
from_json = msgspec.json.Decoder().decode


def check_size(data: bytes, what: str) -> bytes:
    if len(data) > MAX_VALUE_BYTES:
        raise ValueTooLarge(
            f"{what} is {len(data) / 2**20:.1f} MiB as JSON, and the limit is {MAX_VALUE_BYTES >> 20} MiB; "
            "keep the data elsewhere and pass a reference"
        )
    return data


def encode(record: msgspec.Struct) -> bytes:
    members = to_json(record)[1:]
    return _PREFIX + members if len(members) > 1 else _PREFIX + b'"_":0}'


@cache
def _decoder(kind: type[T]) -> "msgspec.json.Decoder[T]":
    return msgspec.json.Decoder(kind)


def decode(data: bytes, kind: type[T]) -> T:
    if not data.startswith(_PREFIX):
        raise UnreadableRecord(
            f"a stored {kind.__name__} begins {data[:16]!r}, which is not format {FORMAT_VERSION}; "
            "a newer Guildry or another program wrote it"
        )
    try:
        record: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    except (msgspec.DecodeError, RecursionError) as error:
        raise UnreadableRecord(f"a stored {kind.__name__} is damaged: {error}") from error
    return record
