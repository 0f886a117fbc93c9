"""Nulls in users' own values. `kubectl apply` removes a member that is null, so a manifest can spell it."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, SerializationInfo, SerializerFunctionWrapHandler, WrapSerializer

from guildry.spec.base import JsonObject, SpecModel
from guildry.spec.problems import FieldPath, Problem

_SPELLED = {"$null": True}
_FOR_APPLY = "for kubectl apply"


def _read(value: Any) -> Any:
    """What holds no spelled null stays the same object, which a test may be watching."""
    if type(value) is dict:
        if value.keys() == _SPELLED.keys() and value["$null"] is True:
            return None
        members = {key: _read(each) for key, each in value.items()}
        return value if all(members[key] is each for key, each in value.items()) else members
    if type(value) is list:
        items = [_read(each) for each in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value


def _read_members(value: JsonObject) -> JsonObject:
    return {key: _read(each) for key, each in value.items()}


def _spell(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: dict(_SPELLED) if each is None else _spell(each) for key, each in value.items()}
    return [_spell(each) for each in value] if isinstance(value, list) else value


def _write(value: Any, plain: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
    return _spell(plain(value)) if info.context == _FOR_APPLY else plain(value)


FreeObject = Annotated[JsonObject, AfterValidator(_read_members), WrapSerializer(_write)]
FreeList = Annotated[list[Any], AfterValidator(_read), WrapSerializer(_write)]


def with_nulls_spelled(spec: SpecModel) -> JsonObject:
    """Like `to_dict`, for a manifest."""
    return spec.model_dump(mode="json", exclude_unset=True, by_alias=True, context=_FOR_APPLY)


def nulls_at_risk(written: JsonObject, spec: SpecModel) -> Iterator[Problem]:
    """Only warnings, since `kubectl create` and server-side apply keep them."""
    for path in _unspelled(written, with_nulls_spelled(spec), ()):
        text = "`kubectl apply` removes a null. Write `{$null: true}`, or apply what `guildry render` prints"
        yield Problem(path, text, warning=True)


def _unspelled(written: Any, spelled: Any, path: FieldPath) -> Iterator[FieldPath]:
    if written is None and spelled == _SPELLED:
        yield path
    elif isinstance(written, dict) and isinstance(spelled, dict):
        for key, each in written.items():
            yield from _unspelled(each, spelled.get(key), (*path, key))
    elif isinstance(written, list) and isinstance(spelled, list):
        for index, pair in enumerate(zip(written, spelled, strict=False)):
            yield from _unspelled(*pair, (*path, index))
