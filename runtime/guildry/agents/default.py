"""What an agent does when it has no code of its own: its script, else its prompt, else pass-through."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from guildry.agents.context import ProcessContext
from guildry.agents.scripts import Script
from guildry.core.message import RAW_JSON_FORMAT, JsonDict
from guildry.spec import WorkerConfig

if TYPE_CHECKING:
    from guildry.agents.invocation import Invocation


class DefaultStep:
    def __init__(self, config: WorkerConfig, reachable: bool = True) -> None:
        agent = config.agent
        self._preserve_input = agent.preserve_input
        self._script: Script | None = None
        self._step: Callable[[Invocation], Awaitable[JsonDict]] | None = None
        if reachable and agent.python_script is not None:
            self._script = Script(agent.python_script, agent.id)
        elif reachable and agent.wait_for is not None:
            from guildry.agents import waiting

            self._step = waiting.WaitStep(agent.wait_for, agent.output_field)
        elif reachable and agent.role == "human":
            from guildry.agents import prompting

            self._step = prompting.HumanStep(config)
        elif reachable and agent.prompt is not None and agent.llm is not None:
            from guildry.agents import prompting

            self._step = prompting.PromptStep(config)
        chosen = self._script or self._step
        self.passes_through = chosen is None
        self.stateful = getattr(chosen, "stateful", False)
        self.source = self._script.source if self._script else ""

    def use(self, step: Callable[[Invocation], Awaitable[JsonDict]]) -> None:
        self._step, self.passes_through = step, False

    async def __call__(self, ctx: ProcessContext[Any]) -> None:
        message = ctx._invocation.message
        if self._script is not None:
            fields = await self._script.run(ctx)
        elif self._step is not None:
            fields = await self._step(ctx._invocation)
        else:
            ctx._emit(message.payload, message.format)
            return
        if fields is not None:
            keep = self._preserve_input and isinstance(message.payload, dict)
            ctx._emit(message.payload | fields if keep else fields, RAW_JSON_FORMAT)
