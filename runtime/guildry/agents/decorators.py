"""The marks that make methods into handlers and fixtures, and the table of a class's marked methods."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from guildry.agents.payloads import check_payload_type
from guildry.core.message import Message

F = TypeVar("F", bound=Callable[..., Any])

_PROCESSORS = "__guildry_processors__"
_FIXTURES = "__guildry_fixtures__"


@dataclass(frozen=True)
class AgentDependency:
    """An entry of `depends_on`. With `guild_level`, the resolver is given no agent id."""

    dependency_key: str
    guild_level: bool = False
    variable_name: str | None = None

    @property
    def parameter(self) -> str:
        return self.variable_name or self.dependency_key


@dataclass(frozen=True)
class Processor:
    clz: Any
    predicate: Callable[[Any, Message], object] | None = None
    depends_on: tuple[AgentDependency, ...] = ()
    handle_essential: bool = False


def processor(
    clz: Any,
    predicate: Callable[[Any, Message], object] | None = None,
    depends_on: Sequence[str | AgentDependency] = (),
    handle_essential: bool = False,
) -> Callable[[F], F]:
    """Makes a method, sync or async, the handler of the messages whose format is `clz`'s."""
    check_payload_type(clz)
    if inspect.iscoroutinefunction(predicate):
        raise TypeError("a processor's `predicate` can't be async")
    keys = [depends_on] if isinstance(depends_on, str) else depends_on or ()
    needs = tuple(AgentDependency(key) if isinstance(key, str) else key for key in keys)
    return lambda method: _mark(method, _PROCESSORS, Processor(clz, predicate, needs, handle_essential))


class AgentFixtures:
    """Methods that run around each handler, and around each thing that a handler sends."""

    @staticmethod
    def before_process(method: F) -> F:
        return _mark(method, _FIXTURES, "before_process")

    @staticmethod
    def after_process(method: F) -> F:
        return _mark(method, _FIXTURES, "after_process")

    @staticmethod
    def on_send(method: F) -> F:
        return _mark(_sync(method), _FIXTURES, "on_send")

    @staticmethod
    def on_send_error(method: F) -> F:
        return _mark(_sync(method), _FIXTURES, "on_send_error")

    @staticmethod
    def outgoing_message_modifier(method: F) -> F:
        return _mark(_sync(method), _FIXTURES, "outgoing_message_modifier")


def _sync(method: F) -> F:
    if inspect.iscoroutinefunction(method):
        raise TypeError(f"{method.__qualname__} runs inside ctx.send, so it can't be async")
    return method


def _mark(method: F, kind: str, mark: object) -> F:
    check_not_a_generator(method)
    setattr(method, kind, (mark, *getattr(method, kind, ())))
    return method


def check_not_a_generator(function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"{function.__qualname__} yields, so its body would never run; use ctx.send or ctx.publish"
        )


@dataclass
class Fixtures:
    """One agent's fixtures, as bound methods."""

    before_process: list[Callable[..., Any]] = field(default_factory=list)
    after_process: list[Callable[..., Any]] = field(default_factory=list)
    on_send: list[Callable[..., Any]] = field(default_factory=list)
    on_send_error: list[Callable[..., Any]] = field(default_factory=list)
    outgoing_message_modifier: list[Callable[..., Any]] = field(default_factory=list)


def processors_of(cls: type) -> list[tuple[str, Processor]]:
    return _marked(cls, _PROCESSORS)


def fixtures_of(agent: object) -> Fixtures:
    fixtures = Fixtures()
    for name, kind in _marked(type(agent), _FIXTURES):
        getattr(fixtures, kind).append(getattr(agent, name))
    return fixtures


def _marked(cls: type, kind: str) -> list[tuple[str, Any]]:
    """Bases first, in the order written. An override keeps its base's marks unless it has its own."""
    marks: dict[str, tuple[Any, ...]] = {}
    for base in reversed(cls.__mro__):
        for name, value in vars(base).items():
            if not callable(value):
                marks.pop(name, None)
            elif isinstance(own := getattr(value, kind, None), tuple):
                marks[name] = own
    return [(name, mark) for name, own in marks.items() for mark in own]
