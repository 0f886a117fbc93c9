"""Between what handlers send and receive, and a message's payload and format."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from inspect import getattr_static
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from guildry.agents.errors import AgentError, InvalidPayload, field_errors
from guildry.agents.naming import get_qualified_class_name
from guildry.core.codec import to_json
from guildry.core.message import ERROR_FORMAT, RAW_JSON_FORMAT, JsonDict
from guildry.core.values import dumped

Parser = Callable[[Any], Any]

_JSON_CONTAINERS = dict, list
_TEXT_FORMATS = ("str", "builtins.str")


class MessageConstants:
    RAW_JSON_FORMAT = RAW_JSON_FORMAT


def dump(value: Any) -> tuple[Any, str]:
    """The payload and the format of something that a handler sends."""
    if isinstance(value, _JSON_CONTAINERS):
        return value, RAW_JSON_FORMAT
    if (dumper := _model_dumper(type(value))) is not None:  # type: ignore[arg-type]
        return dumped(partial(dumper.dump, value, by_alias=True), by_fields=dumper.by_fields), dumper.format
    if isinstance(value, AgentError):
        return value.to_payload(), get_qualified_class_name(type(value))
    if isinstance(value, str):
        return value, "str"
    raise TypeError(f"a payload is a pydantic model, a dict, a list or a str, not {type(value).__name__}")


class _Dumper(NamedTuple):
    dump: Callable[..., Any]
    format: str
    by_fields: bool


@lru_cache(maxsize=1024)
def _model_dumper(clz: type) -> _Dumper | None:
    """Where `model_dump` is pydantic's own, it is skipped: it costs more than its work."""
    if not issubclass(clz, BaseModel):
        return None
    if clz.model_dump is not BaseModel.model_dump:
        return _Dumper(clz.model_dump, get_qualified_class_name(clz), False)
    by_fields = not (clz.__pydantic_root_model__ or clz.__pydantic_decorators__.model_serializers)
    return _Dumper(clz.__pydantic_serializer__.to_python, get_qualified_class_name(clz), by_fields)


def check_payload_type(clz: Any) -> None:
    if clz in (JsonDict, dict, str) or (isinstance(clz, type) and issubclass(clz, BaseModel | AgentError)):
        return
    raise TypeError(
        f"@processor takes a pydantic model, a subclass of guildry.AgentError, str or JsonDict, not {clz!r}"
    )


def parser_for(clz: Any, format: str, is_error: bool) -> Parser | None:
    """What reads a message of this format for a handler of `clz`, or None if it isn't for that handler."""
    if clz is str:
        return _text if format in _TEXT_FORMATS else None
    if clz in (JsonDict, dict):
        return None if format in _TEXT_FORMATS else _as_is
    if issubclass(clz, BaseModel):
        return _model_parser(clz) if format == get_qualified_class_name(clz) else None
    for kind in _family(clz):
        if format == get_qualified_class_name(kind):
            return kind.from_payload
    # The receiver needn't have the sender's class to handle every AgentError.
    return clz.from_payload if clz is AgentError and is_error and format != ERROR_FORMAT else None


def _family(clz: type[AgentError]) -> Iterator[type[AgentError]]:
    yield clz
    for subclass in clz.__subclasses__():
        yield from _family(subclass)


def _as_is(payload: Any) -> Any:
    return payload


def _text(payload: Any) -> str:
    if not isinstance(payload, str):
        raise InvalidPayload(
            f"a message of format 'str' needs text as its payload, not {type(payload).__name__}"
        )
    return payload


def _model_parser(clz: type[BaseModel]) -> Parser:
    """Like `model_dump`, pydantic's own `model_validate_json` is skipped."""
    is_overridden = getattr_static(clz, "model_validate_json") is not vars(BaseModel)["model_validate_json"]
    is_direct = clz.__pydantic_complete__ and not is_overridden
    validate = clz.__pydantic_validator__.validate_json if is_direct else clz.model_validate_json

    def parse(payload: Any) -> Any:
        try:
            # As JSON, so that a strict model accepts the dates and enums that it wrote itself.
            return validate(to_json(payload), by_name=True)
        except ValidationError as error:
            problem = f"the payload is not a valid {clz.__name__}: {field_errors(error)}"
            raise InvalidPayload(problem) from None

    return parse
