"""One execution of a handler, and the contract between handlers and the delivery loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import structlog
from msgspec.structs import replace

from guildry.agents.threads import run_sync
from guildry.core.changes import UNCHANGED
from guildry.core.codec import from_json, to_json
from guildry.core.effects import Effect, EndRun, Publish, SendSignal, UpdateGuildState
from guildry.core.guild_state import digest_of
from guildry.core.ids import derive_id
from guildry.core.joins import without_outdated
from guildry.core.lineage import Ancestor
from guildry.core.message import (
    EMPTY_SPLIT_PREFIX,
    ERROR_FORMAT,
    RAW_JSON_FORMAT,
    AgentTag,
    ForwardHeader,
    JsonDict,
    Message,
    Split,
)
from guildry.core.records import Origin, RunError, RunEvent
from guildry.core.routing import AGENT_STATE, GUILD_STATE, Router, forward_header_of
from guildry.core.signals import Fatal, GuildStateNeeded, Interruption, StateNeeded
from guildry.core.updates import StateUpdate, apply_update
from guildry.core.values import as_output, as_state, output_and_json
from guildry.durable.journal import journal_id
from guildry.spec import WorkerConfig
from guildry.spec.expressions import evaluate
from guildry.spec.routes import RoutingRule
from guildry.spec.topics import ERROR_TOPIC, INBOX_PREFIX, check_topic, matches

if TYPE_CHECKING:
    from guildry.durable.guild_store import GuildStore
    from guildry.durable.journal import Journal
    from guildry.llm.toolbox import Toolbox

Modifier = Callable[[Message], None]


class StateNotLoaded(Fatal):
    pass


class Handler:
    """What each style of agent comes down to. `config` is the manifest's, with a class's attributes."""

    # Each is true if it is declared, or once a handler has been seen to need it.
    stateful = False
    reads_guild_state = False

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.revisions: dict[str, str] = {}  # those of `config.agent`, which is slower to reach
        self.tag = AgentTag(id=config.agent.id, name=config.agent.name)
        self.router = Router(config.settings.routes.steps, config.agent)
        # Each output reads these, and a pydantic model's attributes are slow to read.
        self.first_id, self.splits = config.agent.first_id, bool(config.agent.for_each)
        publish = config.agent.publish
        self.topics = publish[0] if len(publish) == 1 else publish
        exits = config.settings.exit or ()
        self.is_exit = lru_cache(1024)(lambda topic: any(matches(pattern, topic) for pattern in exits))
        self.stateful |= self.router.needs(AGENT_STATE)
        self.reads_guild_state |= self.router.needs(GUILD_STATE)

    async def start(self) -> None:
        """Raises if the agent can't work, before any input is taken."""

    async def close(self) -> None:
        pass

    @cached_property
    def toolbox(self) -> Toolbox:
        from guildry.llm.toolbox import Toolbox

        return Toolbox(self.config)

    async def close_toolbox(self) -> None:
        if "toolbox" in vars(self):
            await self.toolbox.close()

    def accepts(self, message: Message) -> bool:
        """False acknowledges the message untouched, so it must depend on the message alone."""
        return True

    def may_use_state(self, message: Message) -> bool:
        """False spares this message the state and `state_key`. It too must depend on the message alone."""
        return True

    async def handle(self, invocation: Invocation) -> None:
        raise NotImplementedError

    async def report_failure(self, invocation: Invocation, payload: JsonDict) -> None:
        """Announces a dead letter, through an invocation that holds none of the failed one's effects."""
        invocation.emit(payload, format=ERROR_FORMAT, topic=ERROR_TOPIC, error=True)


class Invocation:
    """Collects a handler's effects. None of them happens unless the handler returns."""

    journal: Journal | None = None
    has_read_guild_state = False
    has_returned = False
    task: asyncio.Task[Any] | None = None
    time_limit: asyncio.Timeout | None = None
    is_run_stopped: Callable[[Message], Awaitable[bool]] | None = None
    is_first_try: Callable[[], bool] | None = None
    _origin: Origin | None = None

    def __init__(
        self,
        handler: Handler,
        message: Message,
        commit_id: str,
        store: GuildStore,
        state: JsonDict | None = None,
        guild_state: JsonDict | None = None,
    ) -> None:
        self.handler = handler
        self.config = handler.config
        self.sender = handler.tag
        self.message = message
        self.commit_id = commit_id
        self.store = store
        self._state = state
        self._given_guild_state = guild_state
        self._ids = 0
        self._received = Ancestor(message)
        self.discard()

    def discard(self) -> None:
        """Forgets every effect so far, except changes to the agent's own state."""
        self.context = dict(self.message.session_state)
        self.sent: list[Message] = []
        self._guild_state = self._given_guild_state
        self._added_steps = self.message.added_steps
        self.guild_updates: list[Effect] = []
        self._publishes: list[Effect] = []
        self._ending: EndRun | None = None

    @cached_property
    def logger(self) -> structlog.stdlib.BoundLogger:
        message = self.message
        logger: structlog.stdlib.BoundLogger = structlog.get_logger().bind(
            agent=self.sender.id, run_id=message.run_id, trace_id=message.trace_id, message_id=message.id
        )
        return logger

    @property
    def origin(self) -> Origin:
        if self._origin is None:  # cached_property would take a lock
            message, agent = self.message, self.handler.first_id
            splits = [each.index for each in message.splits] if message.splits else ()
            place = _place(message.topic_published_to, message.visits.get(agent), *splits)
            given = digest_of(self._received.payload_json)[:16]
            self._origin = Origin(journal_id(self), agent, given, place, self._state is not None)
        return self._origin

    def load_guild_state(self, state: JsonDict | None) -> None:
        self._guild_state = self._given_guild_state = state

    async def run_sync(self, function: Callable[[], Any]) -> Any:
        return await run_sync(function)

    async def on_event(self, event: RunEvent) -> None:
        from guildry.llm.scope import tell_the_runner

        await tell_the_runner(event)

    @property
    def loaded_state(self) -> JsonDict | None:
        return self._state

    @property
    def state(self) -> JsonDict:
        if self._state is None:
            raise self._not_loaded("its state", StateNeeded)
        return self._state

    @state.setter
    def state(self, value: JsonDict) -> None:
        state, value = self.state, dict(value)
        state.clear()
        state.update(value)

    @property
    def guild_state(self) -> JsonDict:
        """A copy from just before the handler began. Only `update_guild_state` changes what is stored."""
        if self._guild_state is None:
            raise self._not_loaded("the guild's state", GuildStateNeeded)
        self.has_read_guild_state = True
        return self._guild_state

    def _not_loaded(self, what: str, signal: type[Interruption]) -> BaseException:
        name = self.sender.name
        if self.task is None:
            return StateNotLoaded(f"agent {name!r} used {what} outside its handler")
        if signal is StateNeeded and self.config.agent.stateful is False:
            return StateNotLoaded(f"agent {name!r} used {what}, but has `stateful: false`")
        return signal()

    def update_state(self, update: StateUpdate) -> None:
        self.state = apply_update(self.state, update)

    def update_guild_state(self, update: StateUpdate) -> None:
        change = as_state(update.update, "the update of the guild's state")
        update = replace(update, update=_snapshot(change), scope=_snapshot(update.scope))
        if self._guild_state is not None:
            self._guild_state = apply_update(self._guild_state, update)
        self.guild_updates.append(UpdateGuildState(update))

    def add_routing_step(self, rule: RoutingRule) -> None:
        """The rule applies to what is sent from now on, and travels with it."""
        self._added_steps = [*self._added_steps, RoutingRule.model_validate(rule).to_dict()]

    def signal(self, signal: SendSignal) -> None:
        self._publishes.append(signal)

    def fail_run(self, error: RunError) -> None:
        run = self.message.run
        if run.deadline is not None and (self._ending is None or self._ending.status == "completed"):
            self._ending = EndRun("failed", error=error, caller=run.caller, revisions=self.revisions())

    def emit(
        self,
        payload: Any,
        *,
        format: str = RAW_JSON_FORMAT,
        topic: str | None = None,
        error: bool = False,
        new_thread: bool = False,
        forwarding: bool = False,
        to_tags: dict[str, str] | None = None,
        method_name: str | None = None,
        modify: Modifier | None = None,
    ) -> list[Message]:
        """Sends `payload` where the guild's rules say. `modify` may change each message before it goes."""
        first = len(self.sent)
        draft = self._draft(payload, format, error, forwarding)
        if to_tags:
            draft.to_tags = to_tags
        if draft.run.caller is not None and self.answers_a_call():
            self._answer(draft)
            return []
        handler = self.handler
        if topic is not None:
            check_topic(topic)
            draft.topics, draft.echo = topic, True
        elif handler.topics:
            draft.topics, draft.echo = handler.topics, True
        is_routed = topic is None and (handler.router.routes or draft.added_steps)
        if not (is_routed or modify or handler.splits):
            self._send(draft, new_thread, None)
            return self.sent[first:]
        splits = handler.splits and not error and topic not in self.config.agent.essential_topics
        for item in self._items(draft) if splits else (draft,):
            unrouted = Ancestor(item) if modify or is_routed else None
            for routed in self._route(item, method_name) if is_routed else (item,):
                if routed.payload is not draft.payload:  # an expression made it, and 1/0 is infinite there
                    routed.payload = as_output(routed.payload)
                self._send(routed, new_thread, modify, unrouted)
        return self.sent[first:]

    def forward(self, topic: str) -> None:
        """Hands the incoming message on as it is."""
        draft = self._draft(self.message.payload, self.message.format, False, forwarding=True)
        draft.topics, draft.echo = topic, True
        self._send(draft, new_thread=False, modify=None)

    def effects(self) -> list[Effect]:
        """Guild state changes first, and the run's ending last."""
        if self.journal is not None and self.journal.exceeded is not None:
            raise self.journal.exceeded
        if self.message.run.caller is not None and self._ending is None and self.answers_a_call():
            self._complete(None)
        effects = self.guild_updates + self._publishes
        if self._ending is not None:
            effects.append(self._ending)
        return effects

    def _draft(self, payload: Any, format: str, error: bool, forwarding: bool) -> Message:
        incoming, agent_id = self.message, self.handler.first_id
        visits = incoming.visits.copy()
        visits[agent_id] = visits.get(agent_id, 0) + 1
        if incoming.outdated_inputs:
            payload = without_outdated(payload, incoming.outdated_inputs)
        payload, payload_json = output_and_json(payload)
        draft = Message(
            sender=self.sender,
            topics=incoming.topics,
            payload=payload,
            format=format,
            priority=incoming.priority,
            thread=incoming.thread,
            in_response_to=incoming.id,
            process_status=incoming.process_status,
            is_error_message=error,
            traceparent=incoming.traceparent,
            run=incoming.run,
            visits=visits,
            route_counts=incoming.route_counts,
            splits=incoming.splits,
            is_report=incoming.is_report,
        )  # with more than 15 keywords, Python would build a dict for the call
        draft.added_steps = self._added_steps
        draft.session_state = self.context and as_state(self.context, "the context")
        if incoming.revisions or self.handler.revisions:
            draft.revisions = incoming.revisions | self.handler.revisions
        if forwarding:
            draft.forward_header = self.forward_header()
        self._received.stamp(draft, payload_json, agent_id)
        return draft

    def forward_header(self) -> ForwardHeader:
        return forward_header_of(self.message)

    def _items(self, draft: Message) -> list[Message]:
        agent = self.config.agent
        assert agent.for_each is not None
        output = _snapshot(draft.payload)
        found = evaluate(
            agent.for_each, {**output, "payload": output} if isinstance(output, dict) else output
        )
        # JSONata yields nothing for no items and the item itself for one.
        items = [] if found is None else found if isinstance(found, list) else [found]
        split_id = self._next_id()

        def part(payload: Any, index: int) -> Message:
            split = Split(agent.first_id, split_id, index, len(items), sends_whole=True)
            return replace(draft, payload=payload, splits=[*draft.splits, split], changes=UNCHANGED)

        whole = replace(part(output, len(items)), id=split_id, changes=draft.changes, echo=True, to_tags={})
        whole.topic_published_to = EMPTY_SPLIT_PREFIX + agent.first_id
        self._publishes.append(Publish.of(whole))
        return [part(item if isinstance(item, dict) else {"item": item}, i) for i, item in enumerate(items)]

    def _route(self, draft: Message, method_name: str | None) -> list[Message]:
        if (routed := self.handler.router.route(draft, self.message, method_name, self._state_named)) is None:
            return [draft]
        for each in routed:
            if each.agent_update is not None:
                self.update_state(each.agent_update)
            if each.guild_update is not None:
                self.update_guild_state(each.guild_update)
        return [each.message for each in routed]

    def _state_named(self, name: str) -> JsonDict:
        return self.state if name == AGENT_STATE else self.guild_state

    def _send(
        self, routed: Message, new_thread: bool, modify: Modifier | None, unrouted: Ancestor | None = None
    ) -> None:
        topics = routed.topics
        for topic in (topics,) if isinstance(topics, str) else dict.fromkeys(topics):
            message = routed if topic is topics else replace(routed)
            message.id, message.topic_published_to = self._next_id(), topic
            if new_thread:
                message.thread = [*message.thread, message.id]
            if modify is not None:
                message.payload = _snapshot(message.payload)
                message.session_state = _snapshot(message.session_state)
                modify(message)
                message.payload = as_output(message.payload)
                message.session_state = as_state(message.session_state, "the context")
            if unrouted is not None:
                unrouted.stamp(message, to_json(message.payload), self.handler.first_id, rewriting=True)
            self._publishes.append(Publish.of(message))
            self.sent.append(message)
            if message.run.deadline is not None and self._completes_the_run(message):
                self._complete(message.payload)

    def _next_id(self) -> str:
        self._ids += 1
        return f"{self.commit_id}-{self._ids}"

    def _completes_the_run(self, message: Message) -> bool:
        if message.is_report or message.run.caller or self._ending:
            return False
        return message.process_status == "completed" or self.handler.is_exit(message.topic_published_to)

    def _complete(self, output: Any) -> None:
        caller = self.message.run.caller
        self._ending = EndRun("completed", _snapshot(output), caller=caller, revisions=self.revisions())

    def revisions(self) -> dict[str, str]:
        """For a run's ending: those of this agent and the ones before it."""
        if (own := self.config.revision) is None:
            return {}
        return {
            **dict.fromkeys(self.message.visits, ""),
            **self.message.revisions,
            self.config.agent.first_id: own,
        }

    def answers_a_call(self) -> bool:
        caller = self.message.run.caller
        return caller is not None and caller.callee == self.sender.id and not self.message.is_report

    def _answer(self, draft: Message) -> None:
        """A called agent's first output is the child run's result, and starts nothing downstream."""
        if draft.is_error_message:
            self.fail_run(RunError(draft.format, to_json(draft.payload).decode(), self.sender.name))
        elif self._ending is None:
            self._complete(draft.payload)


@lru_cache(1024)
def _place(topic: str, *visits_and_splits: int | None) -> str:
    return derive_id("" if topic.startswith(INBOX_PREFIX) else topic, str(list(visits_and_splits)))[:8]


def _snapshot(value: Any) -> Any:
    return from_json(to_json(value))
