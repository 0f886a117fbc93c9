"""The handler of every Agent: picks the methods that a message is for, and runs them with their fixtures."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import structlog

from guildry.agents import filters, methods
from guildry.agents.agent import Agent, misspelled_fields, own_classes
from guildry.agents.context import ProcessContext
from guildry.agents.decorators import fixtures_of
from guildry.agents.default import DefaultStep
from guildry.agents.dependencies import Dependencies
from guildry.agents.errors import AgentError
from guildry.agents.health import Heartbeat
from guildry.agents.invocation import Handler, Invocation
from guildry.agents.methods import HANDLE, Method, as_async
from guildry.agents.naming import get_qualified_class_name
from guildry.agents.payloads import Parser, dump, parser_for
from guildry.agents.startup import StartupError
from guildry.agents.state_declarations import source_of, states_named_in
from guildry.core.codec import from_json, to_json
from guildry.core.message import CLIENT, ERROR_FORMAT, RAW_JSON_FORMAT, JsonDict, Message
from guildry.core.records import RunError
from guildry.core.signals import Fatal
from guildry.core.values import UnstorableValue, state_json
from guildry.durable.journal import current_host
from guildry.spec import WorkerConfig
from guildry.spec.topics import ERROR_TOPIC, matches

_HEARTBEAT_FORMAT = get_qualified_class_name(Heartbeat)
_MOST_FORMATS = 1024


class NoHandler(Fatal):
    pass


class _Match(NamedTuple):
    method: Method
    parse: Parser | None


class AgentHandler(Handler):
    def __init__(
        self, config: WorkerConfig, agent: Agent[Any], given: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(config.model_copy(update={"agent": agent.get_spec()}))
        self.agent = agent
        self._spec = spec = self.config.agent
        self._dependencies = Dependencies(self.config, given or {})
        self._default = agent._default_step = DefaultStep(self.config, methods.may_reach_default(agent))
        self._typed = methods.processors(agent)
        self._catch_all = methods.catch_all(agent, self._typed)
        self._methods = [*self._typed, *filter(None, [self._catch_all])]
        self._fixtures = fixtures = fixtures_of(agent)
        self._before = [as_async(fixture) for fixture in fixtures.before_process]
        self._after = [as_async(fixture) for fixture in fixtures.after_process]
        self._found = lru_cache(_MOST_FORMATS)(self._find)
        self._essential = frozenset(spec.essential_topics)
        self._overheard = {t for t in self._essential if not any(matches(p, t) for p in spec.topics_heard)}
        self._only_when_tagged = spec.act_only_when_tagged
        is_choosy = self._typed or self._overheard or self._only_when_tagged
        self._for_everything = [] if is_choosy else self._find(RAW_JSON_FORMAT, is_error=False, for_all=True)
        self._unhandled: set[str] = set()
        try:
            self._first_state = state_json(agent._resting_state) if agent._resting_state else None
        except UnstorableValue as error:
            raise StartupError("ClassInvalid", f"as `__init__` sets it, {error}") from None
        self._attach_predicates()
        self._warn_of_what_is_ignored()
        self._find_declared_state()

    def _attach_predicates(self) -> None:
        names = list(dict.fromkeys(method.name for method in self._methods))
        for name in self._spec.predicates.keys() - names:
            problem = f"`predicates` names {name!r}, which is not one of its handlers"
            raise StartupError("PredicateInvalid", f"{problem}; they are {', '.join(names)}")
        for method in self._methods:
            if predicate := self._spec.predicates.get(method.name):
                method.expression = predicate.expression

    def _warn_of_what_is_ignored(self) -> None:
        log, cls = structlog.get_logger().bind(agent=self._spec.id), type(self.agent)
        if self._spec.role == "human" and (self._typed or not methods.may_reach_default(self.agent)):
            log.warning("`role: human` asks nobody about the messages that the class's own handlers take")
        if self._spec.wait_for and (self._typed or not methods.may_reach_default(self.agent)):
            log.warning("`wait_for` doesn't apply to the messages that the class's own handlers take")
        for name, field in misspelled_fields(cls).items():
            log.warning(f"the attribute `{name}` of {cls.__name__} is no field. Did you mean `{field}`?")

    def _find_declared_state(self) -> None:
        spec = self._spec
        members = [member for base in own_classes(type(self.agent)) for member in vars(base).values()]
        own, shared = states_named_in([*map(source_of, members), self._default.source])
        own = own or self._default.stateful or bool(spec.memory) or self._first_state is not None
        tests = " ".join(predicate.expression for predicate in spec.predicates.values())
        self.stateful |= (own if spec.stateful is None else spec.stateful) or "agent_state" in tests
        self.stateful |= spec.state_key is not None
        self.reads_guild_state |= shared or "guild_state" in tests

    async def start(self) -> None:
        try:
            for method in self._methods:
                await method.prepare(self._dependencies)
        except BaseException:
            await self._dependencies.close()
            raise

    async def close(self) -> None:
        try:
            await self.close_toolbox()
        finally:
            await self._dependencies.close()

    def accepts(self, message: Message) -> bool:
        if message.to_tags and not filters.has_tags(self._spec, message):
            return False
        if self._for_everything or self._matching(message) or self._is_pinged(message):
            return True
        if not self._is_for_all_handlers(message):
            return False
        if self._spec.aggregate is not None or message.run.caller is not None:
            return True  # a join counts its inputs whatever their format, and a caller must get an answer
        if message.sender == CLIENT and message.format not in self._unhandled:
            self._warn_of_format(message.format)
        return False

    def may_use_state(self, message: Message) -> bool:
        return not self._is_pinged(message)

    def _warn_of_format(self, format: str) -> None:
        if len(self._unhandled) < _MOST_FORMATS:
            self._unhandled.add(format)
            handled = self._formats_handled()
            structlog.get_logger().warning(
                "no handler takes the input's format", agent=self._spec.id, format=format, handled=handled
            )

    def _is_pinged(self, message: Message) -> bool:
        if message.format != _HEARTBEAT_FORMAT or not self._essential:
            return False
        return not any(method.marks.clz is Heartbeat for method in self._typed)

    def _is_for_all_handlers(self, message: Message) -> bool:
        if message.topic_published_to in self._overheard:
            return False
        return not self._only_when_tagged or filters.is_addressed(self._spec, message)

    def _matching(self, message: Message) -> list[_Match]:
        is_plain = not self._only_when_tagged and message.topic_published_to not in self._overheard
        if is_plain or self._is_for_all_handlers(message):
            return self._found(message.format, message.is_error_message, True)
        is_essential = message.topic_published_to in self._essential
        return self._found(message.format, message.is_error_message, False) if is_essential else []

    def _find(self, format: str, is_error: bool, for_all: bool) -> list[_Match]:
        found: dict[str, _Match] = {}
        for method in self._typed:
            parse = parser_for(method.marks.clz, format, is_error)
            if parse is not None and (for_all or method.marks.handle_essential):
                found.setdefault(method.name, _Match(method, parse))
        if not found and for_all and self._catch_all is not None:
            return [_Match(self._catch_all, None)]
        return list(found.values())

    def _for_a_caller(self, invocation: Invocation) -> list[_Match]:
        """A tool's arguments are plain JSON, which is for the agent's processor if it has only one."""
        if not invocation.answers_a_call():
            return []
        message, handled = invocation.message, self._formats_handled()
        if message.format == RAW_JSON_FORMAT and len(set(handled)) == 1:
            return self._find(handled[0], is_error=False, for_all=True)
        raise NoHandler(f"no handler takes the format {message.format!r}; they take {', '.join(handled)}")

    def _formats_handled(self) -> list[str]:
        return [get_qualified_class_name(method.marks.clz) for method in self._typed]

    async def handle(self, invocation: Invocation) -> None:
        message, agent, saved = invocation.message, self.agent, None
        if message.format == _HEARTBEAT_FORMAT and self._is_pinged(message):
            await self._answer_ping(invocation)
            return
        if self.stateful:
            if self._first_state is not None and not invocation.state:
                invocation.state = from_json(self._first_state)
            saved = to_json(invocation.state)
        ctx: ProcessContext[Any] | None = None
        try:
            found = self._for_everything or self._matching(message) or self._for_a_caller(invocation)
            for method, parse in found:
                if method.expression is not None and not filters.passes(method.expression, invocation):
                    continue
                if method.marks.predicate is not None and not method.marks.predicate(agent, message):
                    continue
                payload = message.payload if parse is None else parse(message.payload)
                ctx = ProcessContext(invocation, agent, self._fixtures, method.name, payload)
                if self._before or self._after:
                    await self._call_between_fixtures(method, ctx)
                elif (result := await method.call(ctx)) is not None:
                    methods.publish_returned(ctx, result)
                ctx._finished = True
        except AgentError as error:
            invocation.discard()
            if saved is not None:
                invocation.state = from_json(saved)
            await self._send_outcome(self._context_after(invocation, ctx), error)
        finally:
            if ctx is not None:
                ctx._finished = True

    async def _call_between_fixtures(self, method: Method, ctx: ProcessContext[Any]) -> None:
        for fixture in self._before:
            await fixture(ctx)
        try:
            methods.publish_returned(ctx, await method.call(ctx))
        except Exception:  # but not a wait or a cancellation, after which the handler runs again
            await self._run_after(ctx)
            raise
        await self._run_after(ctx)

    async def _run_after(self, ctx: ProcessContext[Any]) -> None:
        for fixture in self._after:
            await fixture(ctx)

    async def _answer_ping(self, invocation: Invocation) -> None:
        payload, format = dump(await as_async(self.agent.healthcheck)())
        invocation.emit(payload, format=format, topic=invocation.message.topic_published_to)

    def _context_after(self, invocation: Invocation, ctx: ProcessContext[Any] | None) -> ProcessContext[Any]:
        name, payload = (ctx.method_name, ctx.payload) if ctx else (HANDLE, invocation.message.payload)
        return ProcessContext(invocation, self.agent, self._fixtures, name, payload)

    async def _send_outcome(self, ctx: ProcessContext[Any], error: AgentError) -> None:
        invocation, (payload, format) = ctx._invocation, dump(error)
        sent = ctx._emit(payload, format, error=True)
        if self._spec.on_failure == "continue":
            return
        for message in sent:
            listeners = await invocation.store.listeners(message.topic_published_to)
            if any(message.echo or listener.id != self._spec.id for listener in listeners):
                return
        invocation.logger.warning("no agent hears this error", error=type(error).__name__, cause=str(error))
        invocation.fail_run(RunError(type(error).__name__, str(error), self._spec.name))

    async def report_failure(self, invocation: Invocation, payload: JsonDict) -> None:
        message = invocation.message
        payload["agent_type"] = self._spec.class_name or payload["agent_type"]
        if not (self._fixtures.on_send_error or self._fixtures.outgoing_message_modifier):
            await super().report_failure(invocation, payload)
            return
        name, parse = next(
            ((each.method.name, each.parse) for each in self._matching(message)), (HANDLE, None)
        )
        ctx = ProcessContext(invocation, self.agent, self._fixtures, name, _parsed(parse, message.payload))
        token = current_host.set(invocation)
        try:
            ctx._emit(payload, ERROR_FORMAT, ERROR_TOPIC, error=True)
        except Exception as error:
            invocation.logger.error("a fixture failed while a failure was announced", cause=repr(error))
            invocation.discard()
            await super().report_failure(invocation, payload)
        finally:
            current_host.reset(token)


def _parsed(parse: Parser | None, payload: Any) -> Any:
    """The payload as it came, if reading it is what failed."""
    try:
        return payload if parse is None else parse(payload)
    except Exception:
        return payload
