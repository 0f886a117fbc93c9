"""The stored form of every message and record: a JSON object whose first member is the format version."""

import sys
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


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")  # no value can be NumPy's unless something has imported it
    # By default, since another thread may be halfway through that import.
    return isinstance(value, (getattr(numpy, "ndarray", ()), getattr(numpy, "generic", ())))


def from_numpy(value: Any) -> Any:
    """The Python values that a scalar or an array holds."""
    kind = value.dtype.kind
    if kind in "cm":  # `tolist` would drop a duration's unit
        raise TypeError(f"a value of type {value.dtype} can't be stored as JSON")
    # Left alone, a date in nanoseconds would become a count, and a long double would stay NumPy's.
    return (value.astype(str) if kind == "M" else value.astype(float) if kind == "f" else value).tolist()


def to_plain(value: Any) -> Any:
    if is_numpy(value):
        return from_numpy(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a value of type {type(value).__name__} can't be stored as JSON")


to_json = msgspec.json.Encoder(enc_hook=to_plain).encode
from_json = msgspec.json.Decoder().decode


def check_size(data: bytes, what: str) -> bytes:
    if len(data) > MAX_VALUE_BYTES:
        raise ValueTooLarge(
            f"{what} is {len(data) / 2**20:.1f} MiB as JSON, and the limit is {MAX_VALUE_BYTES >> 20} MiB; "
            "keep the data elsewhere and pass a reference"
        )
    return data


def encode(record: msgspec.Struct | dict[str, Any]) -> bytes:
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
