"""Agents written in Python, on a real server."""

import asyncio
import json
import textwrap

import pytest
from pydantic import BaseModel

from guildry import Agent, AgentError, Event, JsonDict, agent
from guildry.agents.agent import spec_of
from tests.support.commands import guildry, write_guild
from tests.support.model_server import ModelServer


class Booking(BaseModel):
    room: str
    nights: int


class FullyBooked(AgentError):
    room: str


BOOKING = f"{__name__}.Booking"


class Reception(Agent):
    subscribe = ["book"]
    state_key = "payload.room"

    @agent.processor(Booking)
    async def book(self, ctx):
        before = self._state.get("nights", 0)
        await asyncio.sleep(0)  # lets the other rooms' messages in
        self._state["nights"] = before + ctx.payload.nights
        self.update_guild_state(ctx, "MERGE_DICT", {ctx.payload.room: self._state["nights"]})
        if self._state["nights"] > 10:
            raise FullyBooked("no room left", room=ctx.payload.room)
        ctx.send({"nights": self._state["nights"]}, topic="done")


class Concierge(Agent):
    subscribe = ["book"]

    @agent.processor(FullyBooked)
    def apologise(self, ctx):
        ctx.send({"sorry": ctx.payload.room}, topic="done")


def guild_of(*agents, entry="book", **fields):
    return {
        "entry": entry,
        "exit": ["done"],
        "agents": [spec_of(each).to_dict() for each in agents],
        **fields,
    }


async def test_typed_handlers_keep_state_by_key_and_fail_in_the_right_ways(start_guild):
    guild = await start_guild(guild_of(Reception))
    bookings = [{"room": room, "nights": 1} for _ in range(10) for room in "abc"]
    results = await asyncio.gather(*(guild.run(each, format=BOOKING) for each in bookings))
    assert sorted(result.output["nights"] for result in results) == sorted([*range(1, 11)] * 3)

    unheard = await guild.run({"room": "a", "nights": 1}, format=BOOKING)
    assert (unheard.status, unheard.error.type, unheard.error.message) == (
        "failed",
        "FullyBooked",
        "no room left",
    )
    assert (await guild.state("reception", "a"), await guild.held("dead")) == ({"nights": 10}, [])
    assert json.loads(await guild.store.state.read(guild.store.GUILD_STATE)) == {"a": 10, "b": 10, "c": 10}

    invalid = await guild.run({"room": "d", "nights": "many"}, format=BOOKING)
    (dead,) = await guild.held("dead")
    assert (invalid.error, dead.message.payload["nights"]) == (dead.error, "many")
    assert "not a valid Booking: nights: Input should be a valid integer" in dead.error.message

    await guild.apply(guild_of(Reception, Concierge))
    await guild.start_workers("concierge")
    heard = await guild.run({"room": "a", "nights": 1}, format=BOOKING)
    assert (heard.status, heard.output) == ("completed", {"sorry": "a"})

    await guild.client.submit({}, "guild_status_topic", "guildry.Heartbeat", as_event=True)
    answers = [
        m for m in await guild.messages("guild_status_topic") if m.format == "guildry.HeartbeatResponse"
    ]
    assert sorted((m.sender.id, m.payload["status"]) for m in answers) == [
        ("concierge", "OK"),
        ("reception", "OK"),
    ]


async def test_an_error_at_an_exit_that_nobody_hears_fails_the_run(start_guild):
    script = "from guildry import AgentError\ndef handle(payload):\n    raise AgentError('refused', code=7)"
    guild = await start_guild(
        guild_of(Agent(name="a", subscribe=["book"], publish=["done"], python_script=script))
    )
    result = await guild.run({})
    assert (result.status, result.error.type, result.error.agent) == ("failed", "AgentError", "a")
    assert [m.payload["code"] for m in await guild.messages("done")] == [7]


@agent(subscribe=["book"])
def dispatcher(ctx, event):
    return [
        Event("clean", {"room": event.payload["room"]}, to_tags={"floor": "2"}),
        Event("bill", {"sum": 80}),
    ]


class Housekeeping(Agent):
    subscribe = ["clean"]
    publish = ["cleaned"]

    @agent.processor(JsonDict)
    def clean(self, ctx):
        ctx.send({"cleaner": self.name})


class Checkout(Agent):
    role = "aggregator"
    subscribe = ["cleaned", "bill", "minibar"]
    publish = ["done"]
    aggregate = {"threshold": 2, "required": ["cleaned"]}


async def test_tags_pick_the_agent_and_a_class_may_join(start_guild):
    floors = [Housekeeping(name=f"floor {n}", tags={"floor": n}) for n in "12"]
    guild = await start_guild(guild_of(dispatcher, *floors, Checkout))
    output = (await guild.run({"room": "21"})).output
    assert (output["cleaner"], output["sum"], len(await guild.messages("cleaned"))) == ("floor 2", 80, 1)


class Summariser(Agent):
    subscribe = ["text"]
    publish = ["summary"]
    llm = "local/small"
    prompt = (
        "Shorten: {{ payload.text }}{% if payload.hint %} ({{ payload.hint }}){% endif %} from {{ topic }}"
    )
    output_field = "short"
    guardrail = {"max_tokens_per_call": 400, "max_cycles": 3}


class NameFinder(Agent):
    subscribe = ["summary"]
    publish = ["names"]
    llm = "local/small"
    prompt = "Names in: {{ payload.short }}"
    json_output = True
    json_schema = {"type": "object", "properties": {"cities": {"type": "array", "items": {"type": "string"}}}}
    json_unwrap = True


class Reviewer(Agent):
    subscribe = ["names"]
    llm = "local/small"

    async def handle(self, ctx, event):
        verdict = await ctx.llm.chat(f"Check {event.payload['cities']}")
        ctx.logger.info("reviewed", length=len(verdict))
        await ctx.publish(Event("audit", {"run": ctx.run_id}))
        return [Event("done", {**event.payload, "verdict": verdict})]


async def test_classes_prompt_models_and_call_them_from_handle(start_guild):
    with ModelServer("Rain in Oslo", '{"cities": ["Oslo"]}', "fine") as server:
        providers = {"local": {"base_url": server.url}}
        guild = await start_guild(
            guild_of(Summariser, NameFinder, Reviewer, entry="text", providers=providers)
        )
        result = await guild.run({"text": "It rains"})
    assert result.output == {
        "text": "It rains",
        "short": "Rain in Oslo",
        "cities": ["Oslo"],
        "verdict": "fine",
    }
    assert (server.said(0, "user"), server.said(2, "user")) == (
        ["Shorten: It rains from text"],
        ["Check ['Oslo']"],
    )
    assert [m.payload for m in await guild.messages("audit")] == [{"run": result.run_id}]


SHOP = """
    import pathlib
    from pydantic import BaseModel
    from guildry import Agent, BaseAgentProps, agent

    class Order(BaseModel):
        count: int

    class Props(BaseAgentProps):
        price: int = 1

    class Till:
        def __init__(self, pin):
            self.pin = pin

        def resolve(self, guild_id, agent_id=None):
            yield self.pin
            pathlib.Path(__file__).with_name("closed").write_text(agent_id)

    class Shop(Agent[Props]):
        @agent.processor(Order, depends_on=["till"])
        def sell(self, ctx, till):
            ctx.send({"total": ctx.payload.count * self.get_spec().props.price, "pin": till})
"""
SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "till"}, "stringData": {"pin": "4711"}}


def write_shop(folder, **changes):
    (folder / "shop.py").write_text(textwrap.dedent(SHOP))
    till = {"class_name": "shop.Till", "properties_from_env": {"pin": "PIN"}}
    shop = {"name": "Corner Shop", "class_name": "shop.Shop", "publish": ["done"], "properties": {"price": 3}}
    shop["env"] = [{"name": "PIN", "valueFrom": {"secretKeyRef": {"name": "till", "key": "pin"}}}]
    spec = {"exit": ["done"], "agents": [{**shop, "dependency_map": {"till": till}, **changes}]}
    return write_guild(
        folder / "guild.yaml", spec, SECRET, name=folder.name.replace("_", "-").lower()[-20:].strip("-")
    )


def test_the_fixture_runs_a_manifest_whose_dependency_reads_a_secret(tmp_path, launch_guild):
    guild = launch_guild(write_shop(tmp_path))
    assert guild.run({"count": 2}, format="shop.Order").output == {"total": 6, "pin": "4711"}
    assert [message.sender.name for message in guild.probe.get_messages("done")] == ["Corner Shop"]
    guild.shutdown()
    assert (tmp_path / "closed").read_text() == "corner-shop"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"class_name": "shpo.Shop"}, "there is no module 'shpo'"),
        ({"properties": {"price": "low"}}, "properties.price: Input should be a valid integer"),
        ({"predicates": {"buy": {"expression": "true"}}}, "'buy', which is not one of its handlers"),
        ({"predicates": {"sell": {"expression": "count >"}}}, "is not valid JSONata"),
        ({"dependency_map": {}}, "sell depends on 'till'"),
    ],
)
def test_run_stops_before_taking_input_and_names_the_agent_and_cause(tmp_path, nats_url, changes, cause):
    manifest = write_shop(tmp_path, **changes)
    done = guildry(
        "run", manifest, "--input", '{"count": 1}', "--format", "shop.Order", "--nats-url", nats_url
    )
    assert (done.status, done.stdout) == (2, "")
    said = " ".join(done.stderr.split())
    assert "Corner Shop" in said and cause in said and "Traceback" not in said
