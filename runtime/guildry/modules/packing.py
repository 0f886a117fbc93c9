"""Python values as JSON, and back without loss.

The JSON is what a reader would expect: a tuple is an array, a belief is an object. What that leaves out
is noted beside it, under `$types`, in a tree of `[kind, detail]` that has only the branches it needs.
"""

import base64
import io
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from guildry.core.codec import ValueTooLarge, check_size, to_json
from guildry.core.message import JsonDict
from guildry.modules.errors import SerializationError
from guildry.modules.pickling import dumps, load_dill
from guildry.modules.values import ActionStatus, Belief, Goal, Observation

TYPES = "$types"

Note = list[Any] | None

_PLAIN = {type(None), bool, int, str}
_SEQUENCES: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Callable[[Any], Any]] = {"OrderedDict": OrderedDict, "Counter": Counter}
_VALUES: dict[str, Any] = {kind.__name__: kind for kind in (Belief, Goal, Observation, ActionStatus)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}


class _Unpackable(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[Any] = []


def pack(fields: Mapping[str, Any], what: str, dill: bool = False) -> JsonDict:
    """`what` names the whole in an error, such as "the state of module 'eyes'"."""
    try:
        if TYPES in fields or not all(type(name) is str for name in fields):
            return {TYPES: list(_pack(dict(fields), dill))[::-1]}
        plain, notes = _pack_members(fields, dill)
    except _Unpackable as error:
        name, *below = error.path[::-1] or [""]
        place = f"{name}" + "".join(f"[{key!r}]" for key in below)
        raise SerializationError(f"{what} can't be serialized: field {place!r} {error}") from None
    except RecursionError:
        raise SerializationError(
            f"{what} can't be serialized: it contains itself, or is nested too deeply"
        ) from None
    return {**plain, TYPES: notes} if notes else plain


def pack_json(fields: Mapping[str, Any], what: str, dill: bool = False) -> bytes:
    try:
        return check_size(to_json(pack(fields, what, dill)), what)
    except ValueTooLarge as error:
        raise SerializationError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise SerializationError(f"{what} can't be serialized: {error}") from None


def unpack(packed: JsonDict, dill: bool = False) -> dict[str, Any]:
    notes = packed.get(TYPES)
    if notes is None:
        return packed
    try:
        if isinstance(notes, list):
            return dict(_unpack(notes[1], notes[0], dill))
        return {
            name: _unpack(value, notes.get(name), dill) for name, value in packed.items() if name != TYPES
        }
    except (ValueError, TypeError, LookupError, AttributeError, EOFError, ImportError) as error:
        raise SerializationError(f"a value doesn't fit its entry in {TYPES}: {error!r}") from error


def _pack(value: Any, dill: bool) -> tuple[Any, Note]:
    kind = type(value)
    if kind in _PLAIN:
        return value, None
    if kind is float:
        return (value, None) if math.isfinite(value) else (repr(value), ["float"])
    if kind is dict:
        return _pack_dict(value, dill)
    name = kind.__name__
    if kind in (list, tuple, set, frozenset):
        items, notes = _pack_items(value, dill)
        return items, [name, notes] if notes else None if kind is list else [name]
    if kind is _VALUES.get(name):
        members, notes = _pack_members(vars(value), dill)
        return members, [name, notes]
    if kind in (bytes, bytearray):
        return _text(value), [name]
    if kind is deque:
        items, notes = _pack_items(value, dill)
        return items, [name, notes, value.maxlen]
    if kind in (OrderedDict, Counter):
        plain, note = _pack_dict(value, dill)
        return plain, [name, note]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        plain, note = _pack_dict(value, dill)
        return plain, [name, note, value.default_factory.__name__]
    return _pack_numpy(value) or _pickle(value, dill)


def _pack_items(items: Iterable[Any], dill: bool) -> tuple[list[Any], JsonDict]:
    plain = list(items)
    kinds = set(map(type, plain))
    if kinds <= _PLAIN or (kinds == {float} and math.isfinite(sum(plain))):
        return plain, {}
    notes = {}
    for index, item in enumerate(plain):
        try:
            plain[index], note = _pack(item, dill)
        except _Unpackable as error:
            error.path.append(index)
            raise
        if note:
            notes[str(index)] = note
    return plain, notes


def _pack_members(members: Mapping[Any, Any], dill: bool) -> tuple[JsonDict, JsonDict]:
    plain, notes = {}, {}
    for key, member in members.items():
        try:
            plain[str(key)], note = _pack(member, dill)
        except _Unpackable as error:
            error.path.append(key)
            raise
        if note:
            notes[str(key)] = note
    return plain, notes


def _pack_dict(value: Mapping[Any, Any], dill: bool) -> tuple[Any, Note]:
    kinds = set(map(type, value))
    if not (kinds <= {str} or kinds == {int}):
        pairs, notes = _pack_items(map(list, value.items()), dill)
        return pairs, ["pairs", notes]
    members, notes = _pack_members(value, dill)
    return members, ["int_keys", notes] if kinds == {int} else ["dict", notes] if notes else None


def _pack_numpy(value: Any) -> tuple[Any, Note] | None:
    numpy = sys.modules.get("numpy")  # no value can be NumPy's unless something has imported it
    if numpy is None or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return None
    if value.dtype.hasobject:
        return None
    scalar = isinstance(value, numpy.generic)
    if scalar and type(item := value.item()) in (bool, int, float) and value.dtype.kind in "biuf":
        return item if math.isfinite(item) else repr(item), ["numpy_number", value.dtype.str]
    file = io.BytesIO()
    numpy.save(file, value, allow_pickle=False)
    return _text(file.getvalue()), ["numpy_scalar" if scalar else "ndarray"]


def _pickle(value: Any, allowed: bool) -> tuple[Any, Note]:
    kind = type(value).__name__
    if not allowed:
        raise _Unpackable(
            f"holds a value of type {kind}. Use JSON's types, tuples, sets, bytes or NumPy arrays, "
            "keep it on `self`, or set save_format to dill"
        )
    load_dill()
    try:
        return _text(dumps(value)), ["dill"]
    except Exception as error:
        raise _Unpackable(f"holds a value of type {kind}, which dill refuses: {error}") from None


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _unpack(plain: Any, note: Note, dill: bool) -> Any:
    if not note:
        return plain
    kind = note[0]
    detail: Any = note[1] if len(note) > 1 else {}
    if kind in _SEQUENCES or kind in ("deque", "pairs"):
        items = [_unpack(item, detail.get(str(i)), dill) for i, item in enumerate(plain)] if detail else plain
        return deque(items, note[2]) if kind == "deque" else _SEQUENCES.get(kind, dict)(items)
    if kind in _VALUES or kind in ("dict", "int_keys"):
        members = {key: _unpack(member, detail.get(key), dill) for key, member in plain.items()}
        if kind == "int_keys":
            return {int(key): member for key, member in members.items()}
        if kind == "dict":
            return members
        value = object.__new__(_VALUES[kind])
        vars(value).update(members)
        return value
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](_unpack(plain, detail, dill))
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[note[2]], _unpack(plain, detail, dill))
    return _unpack_leaf(plain, kind, detail, dill)


def _unpack_leaf(plain: Any, kind: str, detail: Any, dill: bool) -> Any:
    match kind:
        case "float":
            return float(plain)
        case "bytes":
            return base64.b64decode(plain)
        case "bytearray":
            return bytearray(base64.b64decode(plain))
        case "numpy_number" | "numpy_scalar" | "ndarray":
            import numpy

            if kind == "numpy_number":
                return numpy.dtype(detail).type(plain)
            array = numpy.load(io.BytesIO(base64.b64decode(plain)), allow_pickle=False)
            return array if kind == "ndarray" else array[()]
        case "dill" if dill:
            return load_dill().loads(base64.b64decode(plain))
        case "dill":
            raise SerializationError(
                "a pickled value was refused, because reading it would run code. "
                "If you trust its source, set save_format to dill here too"
            )
    raise ValueError(f"unknown kind {kind!r}")
