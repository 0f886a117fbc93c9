import asyncio
import uuid

import pytest
from pydantic import BaseModel

import guildry
from guildry import (
    AgentObserver,
    Complete,
    ExecutionContext,
    Failed,
    Progress,
    Runnable,
    Runner,
    Started,
    StreamMode,
)
from guildry.llm.approvers import Decision, ExecutionMode
from guildry.llm.handle import LLM
from guildry.llm.overrides import RequestOverrides, RunOverrides
from guildry.runs import approvals
from tests.support.guild import eventually
from tests.support.model_server import ModelServer, asking, calls

REFUNDS, SEEN = [], []


def refund(amount: int) -> str:
    """Pays money back."""
    REFUNDS.append(amount)
    return "paid"


def runner_of(inner, name="job"):
    return Runner.builder().with_name(name).with_runnable(inner)


def kinds(events):
    return [event.kind if isinstance(event, Progress) else type(event).__name__ for event in events]


class Ask(Runnable[str]):
    def __init__(self, url):
        self.llm = LLM.standalone("local/small", {"local": {"base_url": url}}, tools=[refund])

    async def invoke(self, input, ctx=None):
        return await self.llm.chat(input)


class Deciding:
    def __init__(self, decision):
        self.decision, self.asked = decision, []

    def decide(self, request):
        self.asked.append((request.tool, request.arguments))
        return self.decision


@pytest.fixture(autouse=True)
def nothing_has_happened():
    REFUNDS.clear()
    SEEN.clear()


def test_the_builder_refuses_an_empty_name_and_the_runner_describes_itself():
    with pytest.raises(ValueError, match="needs a name"):
        runner_of(abs, name=" ").build()
    approver = Deciding(Decision.approve())
    builder = runner_of(abs).with_execution_mode(ExecutionMode.SUPERVISED).with_approver(approver)
    runner = builder.with_observer(AgentObserver()).build()
    assert (runner.name(), runner.inner().name(), runner.observer_count()) == ("job", "abs", 1)
    assert (runner.execution_mode(), runner.approver()) == (ExecutionMode.SUPERVISED, approver)


async def test_the_run_id_is_inherited_or_a_uuid_v7_and_runners_nest():
    inner_events = []
    inner = runner_of(lambda n, ctx: (n + 1, ctx.run_id), "inner").with_sink(inner_events.append).build()
    outer = runner_of(inner).build()
    result = await outer.execute(1)
    assert uuid.UUID(result.run_id).version == 7
    assert result.state == (2, result.run_id)
    assert [(type(event), event.run_id) for event in inner_events] == [
        (Started, result.run_id),
        (Complete, result.run_id),
    ]
    assert await outer.batch([1, 2], ExecutionContext("mine")) == [(2, "mine"), (3, "mine")]


@pytest.mark.parametrize("failing", [None, "before", "inner", "complete"])
async def test_a_run_has_one_ending_which_the_stream_and_the_sinks_both_see(failing):
    steps, sunk = [], []

    def step(name):
        steps.append(name)
        if name == failing:
            raise PermissionError(name)

    class Observer(AgentObserver):
        def before(self, state, ctx):
            step("before")

        async def complete(self, state, ctx):
            step("complete")

        def error(self, error, ctx):
            steps.append(f"error in {error}")
            raise RuntimeError("which changes nothing")

    builder = runner_of(lambda state: step("inner") or state).with_observer(Observer())
    runner = builder.with_sink(lambda event: 1 / 0).with_sink(sunk.append).build()
    stream = runner.execute_stream("state")
    await asyncio.sleep(0)
    assert steps == sunk == []
    assert [event async for event in stream] == sunk
    assert kinds(sunk) == ["Started", "Failed" if failing else "Complete"]
    order = ["before", "inner", "complete"]
    assert steps == ([*order[: order.index(failing) + 1], f"error in {failing}"] if failing else order)
    if failing:
        with pytest.raises(PermissionError):
            await runner.execute("state")


async def test_closing_a_stream_cancels_its_run_which_still_ends():
    sunk = []

    async def never(state):
        await asyncio.Future()

    stream = runner_of(never).with_sink(sunk.append).build().execute_stream(1)
    assert isinstance(await anext(stream), Started)
    await stream.aclose()
    assert isinstance(sunk[-1], Failed)
    assert isinstance(sunk[-1].error, asyncio.CancelledError)


async def test_each_stream_mode():
    with ModelServer("two words") as server:
        runner = runner_of(Ask(server.url)).build()
        got = {mode: [chunk.value async for chunk in runner.stream("q", mode)] for mode in StreamMode}
    assert got[StreamMode.VALUES] == ["two words"]
    assert got[StreamMode.UPDATES] == [{"job": "two words"}]
    assert "".join(got[StreamMode.MESSAGES]) == "two words"
    assert kinds(got[StreamMode.EVENTS]) == ["Started", "model_call", "Complete"]
    assert len(got[StreamMode.DEBUG]) == 5 + len(got[StreamMode.MESSAGES])


async def test_overrides_approvals_and_usage_reach_the_calls_beneath():
    events, approver = [], Deciding(Decision.reject("too much"))
    with ModelServer(calls("refund", {"amount": 9}), "sorry") as server:
        builder = runner_of(Ask(server.url)).with_execution_mode(ExecutionMode.SUPERVISED)
        runner = builder.with_approver(approver).with_sink(events.append).build()
        ctx = ExecutionContext().add_extension(RequestOverrides(temperature=0.25))
        result = await runner.execute_with(
            "q", RunOverrides(model="local/big", system_prompt="Be brief"), ctx
        )
    assert (result.state, result.usage.calls, REFUNDS) == ("sorry", 2, [])
    assert approver.asked == [("refund", {"amount": 9})]
    assert "too much" in server.said(role="tool")[0]
    request = server.requests[0]
    assert (request["model"], request["temperature"], server.said(0)[0]) == ("big", 0.25, "Be brief")
    assert kinds(events)[0] == "Started" and kinds(events)[-1] == "Complete"
    assert "approval_decided" in kinds(events)


class Ticket(BaseModel):
    url: str
    answer: str = ""


async def answer_ticket(ticket):
    return ticket.model_copy(update={"answer": await Ask(ticket.url).invoke("q")})


deployed = (
    Runner.builder(Ticket)
    .with_name("desk")
    .with_runnable(answer_ticket)
    .with_execution_mode(ExecutionMode.SUPERVISED)
    .with_sink(SEEN.append)
    .build()
)


async def test_a_deployed_runner_parks_for_a_person_and_pays_once(start_guild):
    agent = {"name": "desk", "subscribe": ["in"], "publish": ["out"], "class_name": f"{__name__}.deployed"}
    guild = await start_guild({"entry": "in", "exit": ["out"], "agents": [agent]})
    with ModelServer(calls("refund", {"amount": 9}), "done") as server:
        run_id = await guild.client.submit({"url": server.url})
        (waiting,) = await eventually(lambda: approvals.pending(guild.store))
        await approvals.decide(guild.store, waiting.id, Decision.approve("test"))
        result = await guild.client.result(run_id)
    assert (result.output["answer"], result.usage["calls"], server.count, REFUNDS) == ("done", 2, 2, [9])
    assert [kind for kind in kinds(SEEN) if kind[0].isupper()] == ["Started", "Complete"]
    assert {event.run_id for event in SEEN} == {run_id}


async def test_connect_gives_the_same_interface_over_a_guild(start_guild):
    approver = Deciding(Decision.approve())
    with ModelServer(calls("refund", {"amount": 9}), "all done") as server:
        guild = await start_guild(
            asking(server, tools=[{"name": "refund", "function": f"{__name__}.refund"}])
        )
        options = {"nats_url": guild.url, "execution_mode": ExecutionMode.SUPERVISED, "approver": approver}
        async with guildry.connect(guild.store.name, **options) as runner:
            ctx = ExecutionContext().add_extension(RequestOverrides(temperature=0.25))
            events = [event async for event in runner.execute_stream({"q": "hi"}, ctx)]
            assert (events[-1].state["result"], events[-1].usage.calls, REFUNDS) == ("all done", 2, [9])
            assert kinds(events) == [
                *("Started", "model_call", "approval_requested", "approval_decided"),
                *("tool_started", "tool_completed", "model_call", "Complete"),
            ]
            assert server.requests[-1]["temperature"] == 0.25

            again = await runner.execute({"q": "hi"}, ExecutionContext(events[0].run_id))
            assert (again.state["result"], server.count) == ("all done", 2)
            both = await runner.batch([{"q": "a"}, {"q": "b"}], ExecutionContext("batch"))
            assert [state["q"] for state in both] == ["a", "b"]
            words = [chunk.value async for chunk in runner.stream({"q": "hi"}, StreamMode.MESSAGES)]
            assert "".join(words) == "all done"
            with pytest.raises(guildry.RunFailed, match="failed in agent 'ask'"):
                await runner.execute({})
    with pytest.raises(guildry.GuildNotFound):
        async with guildry.connect("absent", nats_url=guild.url):
            pass
