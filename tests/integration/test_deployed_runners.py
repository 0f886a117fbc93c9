"""A Runner as an agent, and the ids of the runs that a Runner starts in a guild."""

import asyncio

import pytest
from pydantic import BaseModel

import guildry
from guildry import LLM, Decision, ExecutionContext, Heartbeat, Runner, get_qualified_class_name
from guildry.agents.startup import StartupError
from guildry.runs import approvals
from guildry.testing import ScriptedModel, tool_call
from tests.support.guild import eventually

SEEN, EVENTS = [], []


@pytest.fixture(autouse=True)
def nothing_has_happened():
    SEEN.clear()
    EVENTS.clear()


def runner_of(inner, state_type=None):
    return Runner.builder(state_type).with_name("job").with_runnable(inner).with_sink(EVENTS.append).build()


def guild_of(runner, **fields):
    agent = {"name": "job", "subscribe": ["in"], "publish": ["out"], "class_name": f"{__name__}.{runner}"}
    return {"entry": "in", "exit": ["out"], "agents": [agent | fields]}


class Count(BaseModel):
    n: int


def doubled(count):
    SEEN.append(count.n)
    return Count(n=count.n * 2)


def refund(amount: int) -> str:
    return "paid"


def policy(request):
    return Decision.reject("too much") if request.arguments["amount"] > 100 else Decision.wait()


async def in_a_task_group(state):
    llm = LLM.standalone("openai/gpt-4o", tools=[{"function": refund, "approval": True}])
    async with asyncio.TaskGroup() as group:
        asking = group.create_task(llm.chat("go"))
    return {"said": asking.result()}


async def through_another_guild(state):
    async with guildry.connect(state["guild"], nats_url=state["url"]) as other:
        answer = await other.invoke({"n": state["n"]})
    if state["n"] not in EVENTS:
        EVENTS.append(state["n"])
        raise ConnectionError("just once")
    return answer


doubler, refunder, relay = (
    runner_of(doubled, Count),
    runner_of(in_a_task_group),
    runner_of(through_another_guild),
)


@pytest.mark.parametrize(
    "fields",
    [{"system_prompt": "Be brief"}, {"max_iterations": 3}, {"properties": {"a": 1}}, {"role": "human"}],
)
async def test_fields_that_a_runner_would_ignore_are_refused(start_guild, fields):
    with pytest.raises(StartupError, match=f"is a Runner, which would ignore `{next(iter(fields))}"):
        await start_guild(guild_of("doubler", **fields))


async def test_only_its_input_starts_a_run_and_a_bad_one_is_not_retried(start_guild):
    guild = await start_guild(guild_of("doubler", max_retries=3, retry_backoff_s=600))
    await guild.client.submit({"n": 1}, "system_topic", as_event=True)
    await guild.client.submit({}, "guild_status_topic", get_qualified_class_name(Heartbeat), as_event=True)
    assert (await guild.messages("guild_status_topic"))[-1].payload["status"] == "OK"
    assert SEEN == []

    error = (await guild.run({"n": "private"})).error
    assert error.type == "InvalidPayload"
    assert "n: Input should be" in error.message and "private" not in error.message


async def test_the_manifests_approver_and_waiting_apply_and_a_wait_is_no_ending(start_guild):
    with ScriptedModel(tool_call("refund", amount=500), tool_call("refund", amount=5), "done") as model:
        fields = {"approver": f"{__name__}.policy", "approval": {"timeout_s": 900}}
        guild = await start_guild(guild_of("refunder", **fields))
        run_id = await guild.client.submit({})
        (waiting,) = await eventually(lambda: approvals.pending(guild.store))
        assert waiting.detail["arguments"] == {"amount": 5}
        assert waiting.expires_at - waiting.requested_at <= 900
        await approvals.decide(guild.store, waiting.id, Decision.approve("test"))
        assert (await guild.client.result(run_id)).output == {"said": "done"}

    assert "too much" in model.prompts[1]
    names = [type(event).__name__ for event in EVENTS]
    assert [name for name in names if name != "Progress"] == ["Started", "Complete"]


async def test_a_function_approves_for_a_connected_guild(start_guild):
    with ScriptedModel(tool_call("refund", amount=500), "sorry"):
        guild = await start_guild(guild_of("refunder"))
        events = []
        options = {"nats_url": guild.url, "approver": policy, "sinks": [events.append]}
        async with guildry.connect(guild.store.name, **options) as runner:
            assert await runner.invoke({}) == {"said": "sorry"}

    (decided,) = [event.data for event in events if getattr(event, "kind", "") == "approval_decided"]
    assert (decided["verdict"], decided["by"]) == ("reject", "policy")


async def test_each_call_gets_its_own_guild_run_and_a_repeat_finds_it_again(start_guild):
    guild = await start_guild(guild_of("doubler"))
    async with guildry.connect(guild.store.name, nats_url=guild.url) as remote:

        async def twice(state):
            return await remote.invoke(await remote.invoke(state))

        one, batch, nested = ExecutionContext("one"), ExecutionContext("batch"), ExecutionContext("nested")
        for _ in range(2):
            assert await remote.invoke({"n": 1}, one) == {"n": 2}
            assert await remote.invoke({"n": 2}, one) == {"n": 4}
            assert await remote.batch([{"n": 3}, {"n": 3}], batch) == [{"n": 6}, {"n": 6}]
            assert await runner_of(twice).invoke({"n": 5}, nested) == {"n": 20}
            assert SEEN == [1, 2, 3, 3, 5, 10]


async def test_two_messages_of_one_run_get_their_own_runs_in_another_guild(start_guild):
    other = await start_guild(guild_of("doubler"))
    spec = guild_of("relay", subscribe=["part"], max_retries=1, retry_backoff_s=0)
    spec["agents"].append({"name": "split", "subscribe": ["in"], "publish": ["part"], "for_each": "parts"})
    guild = await start_guild(spec)
    await guild.run({"parts": [{"guild": other.store.name, "url": other.url, "n": n} for n in (1, 2)]})

    assert sorted(message.payload["n"] for message in await guild.messages("out")) == [2, 4]
    assert sorted(SEEN) == [1, 2]
