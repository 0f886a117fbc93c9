"""`ctx.llm`: an agent's model, with its tools, memory and limits."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import structlog

from guildry.core.ids import new_run_id
from guildry.core.message import CLIENT, JsonDict, Message, RunInfo
from guildry.core.records import RunEvent
from guildry.durable.guild_store import GuildStore
from guildry.durable.journal import Host, Journal, current_host
from guildry.llm import memory as memories
from guildry.llm.attachments import as_files
from guildry.llm.conversation import Completion, Conversation
from guildry.llm.errors import ModelNotConfigured
from guildry.llm.exchange import OnText, Request, Turn
from guildry.llm.json_output import JsonFormat
from guildry.llm.overrides import Overrides, RequestOverrides
from guildry.llm.scope import current_scope, overrides_of, tell_the_runner
from guildry.llm.templates import render_aside
from guildry.llm.tool_calls import ToolCaller
from guildry.llm.toolbox import Toolbox, ToolChoice
from guildry.spec import AgentSpec, GuildSettings, WorkerConfig
from guildry.spec.models import LLMBinding, Memory

Prompt = str | Sequence[Mapping[str, str]]

_FIELDS_OF_A_MODEL = {
    *("system_prompt", "json_output", "json_schema", "json_unwrap", "memory", "guardrail"),
    *("max_iterations", "execution_mode", "approver", "approval"),
}


@dataclass
class Question:
    prompt: Prompt
    system: str | None = None
    model: str | None = None
    tools: Sequence[ToolChoice] | None = None
    json: JsonFormat | None = None
    json_as_agent: bool = True  # where `json` is None
    memory: bool = True
    settings: JsonDict = field(default_factory=dict)
    files: Sequence[JsonDict] = ()
    is_only_one: bool = False  # of its message, as a prompt agent's is
    precedes_commit: bool = False  # no code of the user's runs between its answer and the commit
    sees_finish_reason: bool = False  # so a cut text can't pass for a whole one

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        *,
        system: str | None = None,
        model: str | None = None,
        tools: Sequence[ToolChoice] | None = None,
        json_output: bool | None = None,
        json_schema: JsonDict | None = None,
        memory: bool = True,
        attachments: Sequence[JsonDict] | JsonDict = (),
        **settings: Any,
    ) -> Question:
        json = JsonFormat(json_schema) if json_output or json_schema is not None else None
        return cls(
            prompt,
            system,
            model,
            tools,
            json,
            json_output is None,
            memory,
            RequestOverrides(**settings).to_dict(),
            as_files(attachments),
        )


class LLM:
    """Each method takes a text or a list of `{role, content}`, and the options of `Question.of`."""

    def __init__(
        self, toolbox: Toolbox, host: Host | None, variables: Mapping[str, Any] | None = None
    ) -> None:
        self._toolbox = toolbox
        self._agent = toolbox.config.agent
        self._host = host
        self._variables = variables
        self._default_tools: Sequence[ToolChoice] | None = None

    @classmethod
    def standalone(
        cls,
        llm: str | JsonDict,
        providers: JsonDict | None = None,
        tools: Sequence[ToolChoice] = (),
        **fields: Any,
    ) -> LLM:
        """A model that belongs to no agent. Beneath a handler, its calls count as that handler's."""
        if ignored := sorted(fields.keys() - _FIELDS_OF_A_MODEL):
            taken = ", ".join(sorted(_FIELDS_OF_A_MODEL))
            raise TypeError(f"a standalone model has no use for {', '.join(ignored)}; it takes {taken}")
        agent = AgentSpec.model_validate({"name": "model", "llm": llm, **fields})
        settings = GuildSettings.model_validate({"providers": providers or {}})
        made = cls(Toolbox(WorkerConfig(namespace="", guild="", settings=settings, agent=agent)), None)
        made._default_tools = tools
        return made

    async def close(self) -> None:
        await self._toolbox.close()

    async def chat(self, prompt: Prompt, **options: Any) -> str:
        """The answer's text."""
        return (await self.ask(Question.of(prompt, **options))).text

    async def complete(self, prompt: Prompt, **options: Any) -> Completion:
        """The answer with its JSON and usage. Its text may be cut off, as `finish_reason` then says."""
        return await self.ask(replace(Question.of(prompt, **options), sees_finish_reason=True))

    async def stream(self, prompt: Prompt, **options: Any) -> AsyncIterator[str]:
        """The answer piece by piece. A replayed one comes whole."""
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        asking = asyncio.create_task(
            self.ask(Question.of(prompt, **options), pieces.put, asyncio.current_task())
        )
        asking.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            asking.result()
        finally:
            asking.cancel()
            await asyncio.wait([asking])  # which charges what it has read

    async def ask(
        self, question: Question, on_text: OnText | None = None, asker: asyncio.Task[Any] | None = None
    ) -> Completion:
        host = self._host or current_host.get() or _Alone(self._toolbox.config)
        journal, agent, scope = Journal.of(host), self._agent, current_scope.get()
        overrides = overrides_of(host.message)
        # Concurrent tasks may ask in any order, so only the handler's own loops have a place.
        has_place = question.is_only_one or (asker or asyncio.current_task()) is host.task
        async with journal.finishing_steps():
            chosen = self._default_tools if question.tools is None else question.tools
            tools = await self._toolbox.tools(chosen, host.store)
            settings = self._settings(question, overrides, host)
            if settings.get("tool_choice") not in (None, "auto", "none", "required", *tools):
                if overrides.request.tool_choice is None:
                    raise ModelNotConfigured(
                        f"`tool_choice` is {settings['tool_choice']!r}, which is not among this call's tools"
                    )
                del settings["tool_choice"]  # meant for another agent of the run
            json = question.json or (self._own_json() if question.json_as_agent else None)
            json = json or _json_format_of(settings.get("response_format"))
            memory = Memory.of(agent.memory) if question.memory and host.loaded_state is not None else None
            recalled = memories.recall(host.loaded_state or {}, memory) if memory else []
            history = [turn for each in recalled for turn in each]
            async with journal.rendering:
                turns = await self._turns(question, overrides, json, history)
            model = overrides.run.model or question.model or self._binding().name
            supervised = "supervised" in (agent.execution_mode, host.config.agent.execution_mode)
            named = agent.approver or host.config.agent.approver
            approver = (scope and scope.approver) or self._toolbox.approver(named)
            schemas = [tool.schema() for tool in tools.values()]
            conversation = Conversation(
                journal,
                self._toolbox.backends.within(host.config.settings),
                ToolCaller(journal, tools, agent, supervised or bool(overrides.supervised), approver),
                Request(model, turns, schemas, settings, wants_object=json is not None and json.is_object),
                json,
                max_iterations=overrides.run.max_iterations or agent.max_iterations,
                overridden=overrides.run.model is not None,
                reader=on_text,
                watcher=scope.on_token if scope else None,
                streams=bool(overrides.stream or (agent.llm and self._binding().stream)),
                place=journal.next_id("loop") if has_place and (tools or question.is_only_one) else None,
                depends_on_state=host.loaded_state is not None and not question.is_only_one,
                is_only_one=question.is_only_one,
                precedes_commit=question.precedes_commit and host.loaded_state is None,
                remembered=len(recalled),
                allows_truncated=question.sees_finish_reason
                or bool(agent.llm and self._binding().allow_truncated),
                limit_name=self._limit_name(settings, host),
            )
            completion = await conversation.run()
        if memory is not None and host.loaded_state is not None:
            asked = Turn("user", turns[-1].content, files=list(map(dict, question.files)))
            exchange = [asked, *conversation.tool_turns, Turn("assistant", completion.text)]
            memories.remember(host.loaded_state, memory, exchange, conversation.shed)
        return completion

    def _own_json(self) -> JsonFormat | None:
        agent = self._agent
        if agent.json_output or agent.json_schema is not None:
            return JsonFormat(agent.json_schema, must_be_object=agent.json_unwrap)
        return None

    def _binding(self) -> LLMBinding:
        if self._agent.llm is None:
            raise ModelNotConfigured(
                f"agent {self._agent.name!r} has no model; give it `llm: provider/model`"
            )
        return LLMBinding.of(self._agent.llm)

    def _settings(self, question: Question, overrides: Overrides, host: Host) -> JsonDict:
        own = self._binding().request_settings() if self._agent.llm else {}
        settings = own | question.settings | overrides.request.to_dict()
        if cap := self._cap(host):
            settings["max_tokens"] = min(cap, settings.get("max_tokens", cap))
        return settings

    def _cap(self, host: Host) -> int | None:
        guardrails = (self._agent.guardrail, host.config.agent.guardrail, host.config.settings.guardrail)
        caps = [each.max_tokens_per_call for each in guardrails if each and each.max_tokens_per_call]
        return min(caps, default=None)

    def _limit_name(self, settings: JsonDict, host: Host) -> str:
        is_capped = (cap := self._cap(host)) is not None and settings["max_tokens"] == cap
        return "guardrail.max_tokens_per_call" if is_capped else "max_tokens"

    async def _turns(
        self, question: Question, overrides: Overrides, json: JsonFormat | None, history: list[Turn]
    ) -> list[Turn]:
        prompt = question.prompt
        given = [Turn("user", prompt)] if isinstance(prompt, str) else _turns_of(prompt)
        asking = next(turn for turn in reversed(given) if turn.role == "user")
        asking.files, asking.needs_files = list(map(dict, question.files)), bool(question.files)
        system = overrides.run.system_prompt
        if system is None:
            system = "\n\n".join(turn.content for turn in given if turn.role == "system") or question.system
        if system is None and (system := self._agent.system_prompt) and self._variables is not None:
            system = await render_aside(system, self._variables, "system_prompt")
        system = "\n\n".join(filter(None, [system, json.instruction() if json else None]))
        return (
            [Turn("system", system)] * bool(system)
            + history
            + [turn for turn in given if turn.role != "system"]
        )


def _turns_of(messages: Any) -> list[Turn]:
    try:
        turns = [Turn(each["role"], each["content"]) for each in messages]
    except (TypeError, KeyError):
        turns = []
    roles = {turn.role for turn in turns}
    if (
        "user" not in roles
        or roles - {"system", "user", "assistant"}
        or not all(isinstance(turn.content, str) for turn in turns)
    ):
        raise TypeError(
            "a prompt is a text, or a list of {role, content} with the roles system, user and assistant"
        )
    return turns


def _json_format_of(response_format: JsonDict | None) -> JsonFormat | None:
    """Checked here as well, since not every provider can enforce it."""
    if response_format is None or response_format["type"] == "text":
        return None
    schema = response_format.get("json_schema", {}).get("schema")
    return JsonFormat(schema, must_be_object=schema is None)


class _Alone:
    """The host of a question that is asked outside any worker."""

    def __init__(self, config: WorkerConfig) -> None:
        run_id = ((scope := current_scope.get()) and scope.run_id) or new_run_id()
        self.config = config
        self.message = Message(id=new_run_id(), sender=CLIENT, topics="", payload={}, run=RunInfo(run_id))
        self.commit_id = self.message.id
        self.store: GuildStore | None = None
        self.journal: Journal | None = None
        self.task: asyncio.Task[Any] | None = None
        self.time_limit: asyncio.Timeout | None = None
        self.has_returned = False
        self.is_run_stopped: Any = None
        self.is_first_try: Any = None
        self.loaded_state: JsonDict | None = None
        self.origin = None
        self.logger: structlog.stdlib.BoundLogger = structlog.get_logger().bind(run_id=run_id)

    async def run_sync(self, function: Callable[[], Any]) -> Any:
        return await asyncio.to_thread(function)

    async def on_event(self, event: RunEvent) -> None:
        await tell_the_runner(event)
