"""An agent's handlers, worked out once so that a message only has to look them up."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import BaseModel

from guildry.agents.agent import Agent, own_classes
from guildry.agents.context import ProcessContext
from guildry.agents.decorators import AgentDependency, Processor, processors_of
from guildry.agents.dependencies import Dependencies
from guildry.agents.event import Event
from guildry.agents.startup import StartupError
from guildry.agents.threads import run_sync

HANDLE = "handle"

AsyncCall = Callable[..., Awaitable[Any]]


@dataclass(slots=True)
class Method:
    name: str
    function: Callable[..., Any]
    marks: Processor
    takes_event: bool = False
    expression: str | None = None
    call: AsyncCall = field(init=False)

    async def prepare(self, dependencies: Dependencies) -> None:
        needs = self.marks.depends_on
        parameters = [need.parameter for need in needs]
        expected = ["ctx", "event"] if self.takes_event else ["ctx"]
        try:
            inspect.signature(self.function).bind(*expected, **dict.fromkeys(parameters))
        except TypeError as error:
            wanted = ", ".join([*expected, *parameters])
            problem = f"{self.name} can't be called with ({wanted}): {error}"
            raise StartupError(
                "HandlerInvalid", f"{problem}; its parameters must match `depends_on`"
            ) from None
        values = {need.parameter: await dependencies.get(need, self.name) for need in needs}
        call = as_async(partial(self.function, **values) if values else self.function)
        self.call = partial(_handle_event, call) if self.takes_event else call


def as_async(function: Callable[..., Any]) -> AsyncCall:
    if inspect.iscoroutinefunction(function):
        return function

    async def off_the_loop(*arguments: Any) -> Any:
        result = await run_sync(function, *arguments)
        # A plain decorator around an async function hides that it is one.
        return await result if inspect.iscoroutine(result) else result

    return off_the_loop


def processors(agent: Agent[Any]) -> list[Method]:
    return [Method(name, getattr(agent, name), marks) for name, marks in processors_of(type(agent))]


def catch_all(agent: Agent[Any], typed: list[Method]) -> Method | None:
    """What gets the messages that no processor is for: `handle`, or the script, prompt or pass-through."""
    if any(method.name == HANDLE for method in typed):
        return None
    if type(agent).handle is not Agent.handle:
        extra = list(inspect.signature(agent.handle).parameters.values())[2:]
        needs = tuple(AgentDependency(each.name) for each in extra if _is_required(each))
        return Method(HANDLE, agent.handle, Processor(None, depends_on=needs), takes_event=True)
    if typed and agent._default_step.passes_through:
        return None
    return Method(HANDLE, agent._default_step.__call__, Processor(None))


def may_reach_default(agent: Agent[Any]) -> bool:
    """An overridden `handle` ignores the script and the prompt, unless it calls its base's."""
    overrides = [vars(base)[HANDLE] for base in own_classes(type(agent)) if HANDLE in vars(base)]
    codes = [getattr(inspect.unwrap(each), "__code__", None) for each in overrides]
    return all(code is None or HANDLE in code.co_names for code in codes)


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


async def _handle_event(handle: AsyncCall, ctx: ProcessContext[Any]) -> None:
    result = await handle(ctx, Event.of(ctx.message))
    for output in result if isinstance(result, list | tuple) else () if result is None else (result,):
        if isinstance(output, Event):
            ctx.publish(output)
        elif isinstance(output, dict | BaseModel):
            ctx.send(output)
        else:
            raise TypeError(f"`handle` returns Events, dicts, models or None, not {type(output).__name__}")


def publish_returned(ctx: ProcessContext[Any], result: Any) -> None:
    """A processor's result is ignored, since it is often what ctx.send returned, unless it is Events."""
    for output in result if isinstance(result, list | tuple) else (result,):
        if isinstance(output, Event):
            ctx.publish(output)
