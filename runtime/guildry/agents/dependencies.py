"""Resolves an agent's dependencies once, when its worker starts, and closes them when it stops."""

import contextlib
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic

import structlog
from typing_extensions import TypeVar

from guildry.agents.decorators import AgentDependency
from guildry.agents.naming import import_named
from guildry.agents.startup import StartupError
from guildry.agents.threads import run_sync
from guildry.spec import WorkerConfig
from guildry.spec.classes import DependencySpec

T = TypeVar("T", default=Any)

_FAILED = "DependencyFailed"


class DependencyResolver(ABC, Generic[T]):
    """Made with its spec's properties as keyword arguments. Any class with a `resolve` method will do."""

    @abstractmethod
    def resolve(self, guild_id: str, agent_id: str | None = None) -> Any:
        """Returns the dependency, or yields it and cleans up afterwards. It may be async."""


class Dependencies:
    def __init__(self, config: WorkerConfig, given: Mapping[str, Any]) -> None:
        """`given` holds ready-made values, which stand in for resolvers and aren't closed."""
        self._config = config
        self._given = given
        self._specs = config.settings.dependency_map | config.agent.dependency_map
        self._values: dict[tuple[str, bool], Any] = {}
        self._closing = contextlib.AsyncExitStack()

    async def get(self, need: AgentDependency, method_name: str) -> Any:
        key = need.dependency_key
        if key in self._given:
            return self._given[key]
        if key not in self._specs:
            raise StartupError(
                "DependencyMissing",
                f"{method_name} depends on {key!r}, which no `dependency_map` of the agent or guild has",
            )
        if (key, need.guild_level) not in self._values:
            agent_id = None if need.guild_level else self._config.agent.id
            self._values[key, need.guild_level] = await self._resolve(key, self._specs[key], agent_id)
        return self._values[key, need.guild_level]

    async def close(self) -> None:
        await self._closing.aclose()

    async def _resolve(self, key: str, spec: DependencySpec, agent_id: str | None) -> Any:
        secrets: dict[str, str] = {}
        try:
            secrets = {name: _variable(variable, name) for name, variable in spec.properties_from_env.items()}
            resolver_class = import_named(spec.class_name)
            if not callable(getattr(resolver_class, "resolve", None)):
                raise StartupError(_FAILED, f"{spec.class_name} has no method `resolve`")
            return await self._open(key, resolver_class(**spec.properties | secrets), agent_id, secrets)
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, StartupError) else StartupError.caused_by(error, _FAILED)
            raise StartupError(cause.reason, f"dependency {key!r}: {_hide(str(cause), secrets)}") from None

    async def _open(self, key: str, resolver: Any, agent_id: str | None, secrets: dict[str, str]) -> Any:
        def on_close(close: Callable[[], Any]) -> None:
            self._closing.push_async_callback(_close, key, close, secrets)

        resolve = resolver.resolve
        known = {"guild_id": self._config.guild, "agent_id": agent_id}
        parameters = inspect.signature(resolve).parameters
        # By name where it uses these names, and otherwise in order, as many as it takes.
        named = {name: known[name] for name in parameters if name in known}
        positional = [] if named else list(known.values())[: len(parameters)]
        if (own_close := _closer(resolver)) is not None:
            on_close(own_close)
        if inspect.isasyncgenfunction(resolve):
            steps = resolve(*positional, **named)
            value = await anext(steps)
            on_close(lambda: anext(steps, None))
        elif inspect.isgeneratorfunction(resolve):
            steps = resolve(*positional, **named)
            value = await run_sync(next, steps, None)
            on_close(lambda: next(steps, None))
        else:
            value = await _call(lambda: resolve(*positional, **named), inspect.iscoroutinefunction(resolve))
            if own_close is None and (close := _closer(value)) is not None:
                on_close(close)
        return value


def _variable(variable: str, property_name: str) -> str:
    if variable not in os.environ:
        problem = (
            f"property {property_name!r} comes from the environment variable {variable}, which isn't set"
        )
        raise StartupError(_FAILED, f"{problem}; add it to `env` or `envFrom`")
    return os.environ[variable]


def _hide(text: str, secrets: dict[str, str]) -> str:
    for secret in sorted(filter(None, secrets.values()), key=len, reverse=True):
        text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
    return text


def _closer(thing: Any) -> Callable[[], Any] | None:
    close = getattr(thing, "aclose", None) or getattr(thing, "close", None)
    return close if callable(close) and not isinstance(thing, type) else None


async def _call(function: Callable[[], Any], is_async: bool) -> Any:
    result = function() if is_async else await run_sync(function)
    return await result if inspect.iscoroutine(result) else result


async def _close(key: str, close: Callable[[], Any], secrets: dict[str, str]) -> None:
    try:
        if inspect.isawaitable(result := await _call(close, inspect.iscoroutinefunction(close))):
            await result
    except Exception as error:  # the others must still be closed
        structlog.get_logger().error(
            "a dependency can't be closed", key=key, cause=_hide(repr(error), secrets)
        )
