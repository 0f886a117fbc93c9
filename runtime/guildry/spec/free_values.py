"""Users' own values in a manifest, and how it spells those that `kubectl apply` would change.

kubectl removes a member that is null. It also writes 1.0 as 1 and sorts keys, which matters in the Python
values of modules.
"""

import json
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, SerializationInfo, SerializerFunctionWrapHandler, WrapSerializer

from guildry.spec.base import JsonObject, SpecModel
from guildry.spec.problems import FieldPath, Problem

_SPELLED = {"$null": True}
_AS_TEXT = "$json"
_FOR_APPLY = "for kubectl apply"


def _read(value: Any) -> Any:
    """What holds nothing spelled stays the same object, which a test may be watching."""
    if type(value) is dict:
        if value.keys() == _SPELLED.keys() and value["$null"] is True:
            return None
        if value.keys() == {_AS_TEXT} and isinstance(value[_AS_TEXT], str):
            return json.loads(value[_AS_TEXT])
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


def _spell_exactly(values: Any) -> Any:
    def kept(value: Any) -> Any:
        return value if _is_canonical(value) else {_AS_TEXT: json.dumps(value, ensure_ascii=False)}

    if isinstance(values, list):
        return _spell([kept(each) for each in values])
    return _spell({key: kept(each) for key, each in values.items()})


def _is_canonical(value: Any) -> bool:
    if isinstance(value, dict):
        return list(value) == sorted(value) and all(map(_is_canonical, value.values()))
    if isinstance(value, list):
        return all(map(_is_canonical, value))
    return not (isinstance(value, float) and value.is_integer())


def _written_by(spell: Callable[[Any], Any]) -> WrapSerializer:
    def write(value: Any, plain: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        return spell(plain(value)) if info.context == _FOR_APPLY else plain(value)

    return WrapSerializer(write)


FreeObject = Annotated[JsonObject, AfterValidator(_read_members), _written_by(_spell)]
ExactObject = Annotated[JsonObject, AfterValidator(_read_members), _written_by(_spell_exactly)]
ExactList = Annotated[list[Any], AfterValidator(_read), _written_by(_spell_exactly)]


def spelled_for_apply(spec: SpecModel) -> JsonObject:
    """Like `to_dict`, for a manifest."""
    return spec.model_dump(mode="json", exclude_unset=True, by_alias=True, context=_FOR_APPLY)


def values_at_risk(written: JsonObject, spec: SpecModel) -> Iterator[Problem]:
    """Only warnings, since the difference may not matter, and server-side apply keeps nulls."""
    return _unspelled(written, spelled_for_apply(spec), ())


def _unspelled(written: Any, spelled: Any, path: FieldPath) -> Iterator[Problem]:
    remedy = "apply what `guildry render` prints"
    if written is None and spelled == _SPELLED:
        text = f"`kubectl apply` removes a null. Write `{{$null: true}}`, or {remedy}"
        yield Problem(path, text, warning=True)
    elif isinstance(spelled, dict) and _AS_TEXT in spelled:
        if not (isinstance(written, dict) and _AS_TEXT in written):
            yield Problem(
                path, f"kubectl writes 1.0 as 1 and sorts keys. To keep them, {remedy}", warning=True
            )
    elif isinstance(written, dict) and isinstance(spelled, dict):
        for key, each in written.items():
            yield from _unspelled(each, spelled.get(key), (*path, key))
    elif isinstance(written, list) and isinstance(spelled, list):
        for index, pair in enumerate(zip(written, spelled, strict=False)):
            yield from _unspelled(*pair, (*path, index))
