"""An agent's `python_script`."""

import inspect
import linecache
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from guildry.agents.context import ProcessContext
from guildry.agents.event import Event
from guildry.agents.startup import StartupError
from guildry.agents.threads import run_sync
from guildry.core.message import JsonDict

_ARGUMENTS: dict[str, Callable[[ProcessContext[Any]], Any]] = {
    "event": lambda ctx: Event.of(ctx.message),
    "state": lambda ctx: ctx.state,
    "ctx": lambda ctx: ctx,
}


class Script:
    def __init__(self, source: str, agent_id: str) -> None:
        self._handle = _load(source, agent_id)
        self._is_async = inspect.iscoroutinefunction(self._handle)
        parameters = list(inspect.signature(self._handle).parameters.values())
        self._wanted = [each.name for each in parameters[1:] if each.name in _ARGUMENTS]
        try:
            inspect.signature(self._handle).bind({}, **dict.fromkeys(self._wanted))
        except TypeError as error:
            remedy = f"it takes the payload, then any of {', '.join(_ARGUMENTS)}"
            raise StartupError("ScriptFailed", f"`handle` can't be called ({error}); {remedy}") from None
        self.stateful = "state" in self._wanted
        self.source = source if "ctx" in self._wanted else ""  # which may reach state through ctx

    async def run(self, ctx: ProcessContext[Any]) -> JsonDict | None:
        handle = self._with_arguments(ctx) if self._wanted else self._handle
        result = await (handle(ctx.payload) if self._is_async else run_sync(handle, ctx.payload))
        if result is not None and not isinstance(result, dict):
            raise TypeError(
                f"`handle` must return a dict, or None to send nothing, not {type(result).__name__}"
            )
        return result

    def _with_arguments(self, ctx: ProcessContext[Any]) -> Callable[..., Any]:
        return partial(self._handle, **{name: _ARGUMENTS[name](ctx) for name in self._wanted})


def _load(source: str, agent_id: str) -> Callable[..., Any]:
    # A real module with readable source, so that dataclasses work and tracebacks show the script's lines.
    module, filename = ModuleType(f"guildry_script_{agent_id}"), f"python_script of {agent_id}"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        raise StartupError.caused_by(error, "ScriptFailed") from error
    handle: Callable[..., Any] | None = getattr(module, "handle", None)
    if not callable(handle):
        raise StartupError("ScriptFailed", "python_script defines no function named `handle`")
    return handle
