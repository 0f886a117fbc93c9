"""Which handlers a message reaches, what they can send, and the fixtures around them."""

import asyncio
import datetime
import threading
from unittest.mock import patch

import pytest
from pydantic import BaseModel, ConfigDict, Field

from guildry import (
    Agent,
    AgentBuilder,
    AgentError,
    AgentFixtures,
    AgentTag,
    ErrorMessage,
    Event,
    GuildTopics,
    Heartbeat,
    HeartbeatResponse,
    JsonDict,
    Message,
    Priority,
    RoutingRule,
    agent,
    get_qualified_class_name,
)
from guildry.testing import GemstoneGenerator, wrap_agent_for_testing
from tests.support.messages import TESTER, deliver, payloads


class Loan(BaseModel):
    title: str
    days: int = 7


class Receipt(BaseModel):
    model_config = ConfigDict(strict=True)
    due: datetime.date = Field(alias="dueOn")


class LibraryError(AgentError):
    pass


class OutOnLoan(LibraryError):
    title: str
    back: datetime.date

    def __init__(self, title, back):
        super().__init__(f"{title} is out")
        self.title, self.back = title, back


def catalogue(title):
    raise ConnectionError("the real catalogue is out of reach")


class Desk(Agent):
    @agent.processor(Loan)
    def lend(self, ctx):
        ctx.send({"lent": ctx.payload.title, "days": ctx.payload.days})

    @agent.processor(clz=JsonDict)
    async def note(self, ctx):
        await asyncio.sleep(0)
        ctx.send_dict({"noted": ctx.message.format}, "desk.Note")

    @agent.processor(str)
    def chat(self, ctx):
        ctx.send(ctx.payload.upper())


def test_the_format_picks_the_handlers():
    desk, results = wrap_agent_for_testing(Desk)
    deliver(desk, Loan(title="Emma"))
    deliver(desk, {"title": "Emma"}, format="other.Loan")
    deliver(desk, "hush", format="str")
    assert [(m.format, m.payload) for m in results] == [
        ("generic_json", {"lent": "Emma", "days": 7}),
        ("desk.Note", {"noted": f"{__name__}.Loan"}),
        ("desk.Note", {"noted": "other.Loan"}),
        ("str", "HUSH"),
    ]


async def test_an_async_test_needs_no_sleep_and_may_make_ids():
    ids = GemstoneGenerator(1)
    desk, results = wrap_agent_for_testing(AgentBuilder(Desk).set_name("Front Desk").build_spec(), ids)
    message = Message(id_obj=ids.get_id(Priority.HIGH), topics=["a", "b"], sender=TESTER, payload={})
    desk._on_message(message)
    assert [(m.topic_published_to, m.in_response_to, m.priority) for m in results] == [
        ("a", message.id, Priority.HIGH),
        ("b", message.id, Priority.HIGH),
    ]
    assert results[0].sender == AgentTag(id="front-desk", name="Front Desk")


def test_a_bad_payload_fails_with_its_field_errors_and_is_not_retried():
    desk, results = wrap_agent_for_testing(Desk(max_retries=3))
    deliver(desk, {"days": "secret"}, format=get_qualified_class_name(Loan))
    (sent,) = results
    report = ErrorMessage.model_validate(sent.payload)
    assert (sent.topic_published_to, sent.format) == ("error_topic", get_qualified_class_name(ErrorMessage))
    assert (report.error_type, report.agent_type, len(results.errors)) == (
        "InvalidPayload",
        f"{__name__}.Desk",
        1,
    )
    assert "title: Field required; days: Input should be a valid integer" in report.error_message
    assert "secret" not in report.error_message


def test_a_strict_model_with_an_alias_reads_what_it_wrote():
    class Stamp(Agent):
        @agent.processor(Receipt)
        def extend(self, ctx):
            ctx.send_dict(Receipt(dueOn=ctx.payload.due + datetime.timedelta(1)))

    stamp, results = wrap_agent_for_testing(Stamp)
    deliver(stamp, Receipt(dueOn=datetime.date(2030, 1, 1)))
    deliver(stamp, results[0].payload, format=results[0].format)
    assert payloads(results) == [{"dueOn": "2030-01-02"}, {"dueOn": "2030-01-03"}]


def test_the_context_describes_the_message_and_shapes_what_is_sent():
    seen = {}

    class Clerk(Agent):
        @agent.processor(JsonDict)
        def file(self, ctx):
            seen.update(agent=ctx.agent, thread=threading.current_thread().name, ctx=ctx)
            seen["ids"] = ctx.send({"n": 1})
            ctx.update_context({"shelf": ctx.get_context()["floor"] + 1})
            ctx.send({"n": 2}, new_thread=True)
            ctx.send({"n": 3}, forwarding=True, topic="archive")
            ctx.add_routing_step(RoutingRule(agent={"name": "clerk"}, destination={"topics": "basement"}))
            ctx.send_error(Loan(title="torn"))
            ctx.logger.info("filed", count=4)
            return Event("done", {"n": 5})

    clerk, results = wrap_agent_for_testing(Clerk, guild_id="library")
    trace = f"00-{'ab' * 16}-{'cd' * 8}-01"
    incoming = deliver(clerk, {}, "inbox", session_state={"floor": 2}, thread=["t0"], traceparent=trace)
    ctx, (plain, threaded, forwarded, error, returned) = seen["ctx"], results
    assert (seen["agent"], seen["ids"], seen["thread"]) == (clerk, [plain.id], "handler")
    assert (ctx.agent_id, ctx.template_key, ctx.workflow_id, ctx.method_name) == (
        "clerk",
        "clerk",
        "library",
        "file",
    )
    assert (ctx.run_id, ctx.trace_id, plain.trace_id) == (plain.run_id, "ab" * 16, "ab" * 16)
    assert (plain.session_state, threaded.session_state) == ({"floor": 2}, {"floor": 2, "shelf": 3})
    assert (plain.thread, threaded.thread) == (["t0"], ["t0", threaded.id])
    assert (forwarded.forward_header.origin_message_id, forwarded.forward_header.on_behalf_of) == (
        incoming.id,
        TESTER,
    )
    assert [m.topic_published_to for m in results] == ["inbox", "inbox", "archive", "basement", "done"]
    assert (error.is_error_message, returned.payload) == (True, {"n": 5})
    with pytest.raises(RuntimeError, match="file has returned"):
        ctx.send({"late": True})


def test_a_script_gets_the_same_context():
    script = (
        "from guildry import Event\n"
        "def handle(payload, ctx):\n"
        "    ctx.publish(Event('side', {'by': ctx.agent_id}, to_tags={'zone': 'eu'}))\n"
        "    ctx.state['calls'] = ctx.state.get('calls', 0) + 1\n"
        "    return dict(ctx.state)"
    )
    wrapped, results = wrap_agent_for_testing(Agent(name="s", python_script=script))
    deliver(wrapped, {})
    deliver(wrapped, {})
    assert payloads(results) == [{"by": "s"}, {"calls": 1}, {"by": "s"}, {"calls": 2}]
    assert results[0].to_tags == {"zone": "eu"}


class Traced(Agent):
    def __init__(self, agent_spec):
        super().__init__(agent_spec)
        self.calls = []

    @agent.processor(Loan)
    def lend(self, ctx):
        self.calls.append("handler")
        ctx.send({"shelf": catalogue(ctx.payload.title)})

    @AgentFixtures.before_process
    async def before(self, ctx):
        self.calls.append(f"before {ctx.method_name} {ctx.payload.title}")

    @AgentFixtures.after_process
    def after(self, ctx):
        self.calls.append("after")

    @AgentFixtures.on_send
    def sending(self, ctx):
        self.calls.append("send")

    @AgentFixtures.on_send_error
    def sending_error(self, ctx):
        self.calls.append(f"error in {ctx.method_name} {ctx.payload.title}")

    @AgentFixtures.outgoing_message_modifier
    def sign(self, ctx, message):
        message.payload["signed"] = self.name


def test_fixtures_surround_a_handler_and_its_sends():
    traced, results = wrap_agent_for_testing(Traced)
    with patch(f"{__name__}.catalogue", return_value="B4") as mock:
        deliver(traced, Loan(title="Emma"))
    mock.assert_called_once_with("Emma")
    assert traced.calls == ["before lend Emma", "handler", "send", "after"]
    assert payloads(results) == [{"shelf": "B4", "signed": "traced"}]


def test_an_unhandled_exception_is_reported_through_the_error_fixtures():
    traced, results = wrap_agent_for_testing(Traced)
    deliver(traced, Loan(title="Emma"))
    assert traced.calls == ["before lend Emma", "handler", "after", "error in lend Emma"]
    assert [(m.payload["error_type"], m.payload["signed"]) for m in results] == [
        ("ConnectionError", "traced")
    ]
    assert [type(error) for error in results.errors] == [ConnectionError]


def test_a_modifier_that_spoils_the_message_fails_the_handler():
    class Spoiler(Desk):
        @AgentFixtures.outgoing_message_modifier
        def spoil(self, ctx, message):
            message.priority = "soon"

    spoiler, results = wrap_agent_for_testing(Spoiler)
    deliver(spoiler, {})
    (report,) = payloads(results)
    assert "priority" in report["error_message"]


def test_an_agent_error_replaces_the_handlers_effects_and_reaches_typed_handlers():
    class Lender(Agent):
        @agent.processor(Loan)
        def lend(self, ctx):
            self._state["lent"] = 1
            ctx.send({"lent": True})
            raise OutOnLoan(ctx.payload.title, datetime.date(2030, 5, 1))

    class Apologist(Agent):
        @agent.processor(OutOnLoan)
        def exact(self, ctx):
            ctx.send({"exact": [str(ctx.payload), ctx.payload.back.month]})

        @agent.processor(LibraryError)
        def family(self, ctx):
            ctx.send({"family": type(ctx.payload).__name__})

        @agent.processor(AgentError)
        def any_error(self, ctx):
            ctx.send({"any": ctx.payload.title})

    lender, sent = wrap_agent_for_testing(Lender(max_retries=2))
    deliver(lender, Loan(title="Emma"))
    (error,) = sent
    assert (error.format, error.is_error_message, lender._state, sent.errors) == (
        f"{__name__}.OutOnLoan",
        True,
        {},
        [],
    )
    assert error.payload == {
        "error_type": "OutOnLoan",
        "message": "Emma is out",
        "title": "Emma",
        "back": "2030-05-01",
    }
    apologist, results = wrap_agent_for_testing(Apologist)
    apologist._on_message(error)
    deliver(apologist, {"title": "Dune"}, format="elsewhere.Unknown", is_error_message=True)
    assert payloads(results) == [
        {"exact": ["Emma is out", 5]},
        {"family": "OutOnLoan"},
        {"any": "Emma"},
        {"any": "Dune"},
    ]


def test_tags_and_recipients_gate_an_agent():
    wrapped, results = wrap_agent_for_testing(Agent(name="Eu Desk", tags={"zone": "eu", "tier": "1"}))
    for n, to_tags in enumerate([{}, {"zone": "eu"}, {"zone": "us"}, {"zone": "eu", "lang": "fr"}]):
        deliver(wrapped, {"n": n}, to_tags=to_tags)
    assert payloads(results) == [{"n": 0}, {"n": 1}]

    wrapped, results = wrap_agent_for_testing(Agent(name="Eu Desk", act_only_when_tagged=True))
    for n, tags in enumerate(
        [[], [AgentTag(name="Other")], [AgentTag(name="Eu Desk")], [AgentTag(id="eu-desk")]]
    ):
        deliver(wrapped, {"n": n}, recipient_list=tags)
    deliver(wrapped, {"n": 4}, "agent_inbox:eu-desk")
    assert payloads(results) == [{"n": 2}, {"n": 3}, {"n": 4}]


def test_predicates_see_the_message_and_both_states():
    class Triage(Agent):
        predicates = {
            "urgent": {"expression": "message.priority < 4 and agent_state.free and guild_state.open"}
        }

        @agent.processor(JsonDict)
        def urgent(self, ctx):
            ctx.send({"urgent": ctx.payload["n"]})

        @agent.processor(JsonDict, predicate=lambda self, message: message.payload["n"] == len(self.name))
        def lucky(self, ctx):
            ctx.send({"lucky": ctx.payload["n"]})

    triage, results = wrap_agent_for_testing(Triage)
    deliver(triage, {"n": 1}, priority=Priority.HIGH)
    triage._state, triage._guild_state = {"free": True}, {"open": True}
    deliver(triage, {"n": 2}, priority=Priority.HIGH)
    deliver(triage, {"n": 6})
    assert payloads(results) == [{"urgent": 2}, {"lucky": 6}]


def test_only_essential_handlers_act_on_essential_topics():
    class Watcher(Desk):
        act_only_when_tagged = True

        @agent.processor(Loan, handle_essential=True)
        def recall(self, ctx):
            ctx.send({"recalled": ctx.payload.title})

    watcher, results = wrap_agent_for_testing(Watcher)
    deliver(watcher, Loan(title="untagged"))
    deliver(watcher, Loan(title="Emma"), GuildTopics.SYSTEM_TOPIC)
    assert payloads(results) == [{"recalled": "Emma"}]


def test_a_heartbeat_is_answered_where_it_was_asked():
    class Ailing(Traced):
        async def healthcheck(self):
            return HeartbeatResponse(status="DEGRADED", details={"catalogue": "down"})

    for cls, status in ((Desk, "OK"), (Ailing, "DEGRADED")):
        wrapped, results = wrap_agent_for_testing(AgentBuilder(cls, publish=["work"]))
        deliver(wrapped, Heartbeat(), GuildTopics.GUILD_STATUS_TOPIC)
        assert [(m.topic_published_to, m.format, m.payload["status"]) for m in results] == [
            ("guild_status_topic", "guildry.HeartbeatResponse", status)
        ]


def test_a_mixin_brings_its_handlers_and_fixtures():
    class Versioned:
        @agent.processor(str)
        def version(self, ctx):
            ctx.send({"version": 1})

        @AgentFixtures.outgoing_message_modifier
        def hurry(self, ctx, message):
            message.priority = Priority.URGENT

    class Branch(Versioned, Agent):
        def version(self, ctx):
            ctx.send({"version": 2})

        def handle(self, ctx, event):
            return {"other": event.payload}

    branch, results = wrap_agent_for_testing(Branch)
    deliver(branch, "?", format="str")
    deliver(branch, {"n": 1})
    assert [(m.payload, m.priority) for m in results] == [({"version": 2}, 0), ({"other": {"n": 1}}, 0)]


def test_the_kit_applies_retries_timeouts_and_the_fallback():
    class Slow(Agent):
        max_retries = 1
        timeout_s = 0.01
        fallback_response = {"answer": "later"}

        async def handle(self, ctx, event):
            await asyncio.Event().wait()

    slow, results = wrap_agent_for_testing(Slow)
    deliver(slow, {"q": 1})
    assert payloads(results) == [{"q": 1, "answer": "later"}]
    assert [type(error).__name__ for error in results.errors] == ["HandlerTimeout"] * 2
