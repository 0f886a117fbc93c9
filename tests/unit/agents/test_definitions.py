"""The ways to define an agent, and the spec that each gives."""

import subprocess
import sys

import pytest
from pydantic import SecretStr, ValidationError

import guildry
from guildry import Agent, AgentBuilder, AgentMode, AgentType, BaseAgentProps, Event, JsonDict, agent
from guildry.agents.agent import spec_of
from guildry.agents.loading import StartupError, complete_spec, load_handler
from guildry.spec import AgentSpec, GuildSettings, WorkerConfig
from guildry.testing import ScriptedModel, tool_call, wrap_agent_for_testing
from tests.support.messages import deliver, payloads

WIRING = {"description": "Looks things up", "subscribe": ["ask"], "publish": ["found"], "max_retries": 2}


class WebScout(Agent):
    description = "Looks things up"
    subscribe = ["ask"]
    publish = ["found"]
    max_retries = 2


@agent(template_key="web_scout", **WIRING)
async def scout(ctx, event):
    return [Event("found", {"about": event.payload["q"], "by": ctx.agent_id})]


class SalutationProps(BaseAgentProps):
    word: str = "Hello"
    times: int = 1


class Saluter(Agent[SalutationProps]):
    def __init__(self, agent_spec: guildry.AgentSpec[SalutationProps]):
        super().__init__(agent_spec, agent_type=AgentType.HUMAN, agent_mode=AgentMode.REMOTE)
        self.word = self.get_spec().props.word

    @agent.processor(str)
    def salute(self, ctx: agent.ProcessContext[str]):
        ctx.send({"text": f"{self.word}, {ctx.payload}"})


class Merger(Agent):
    subscribe = ["left", "right"]
    aggregate = {"threshold": 2}
    replicas_max = 4
    max_retries = 3

    def handle(self, ctx, event):
        return event.payload


class OwnHandler:
    def as_handler(self, config):
        return "a handler for", config.agent.id


own_handler = OwnHandler()


def load(**fields):
    spec = AgentSpec(name="x", **fields)
    return load_handler(WorkerConfig(namespace="default", guild="g", settings=GuildSettings(), agent=spec))


def test_the_three_ways_give_the_same_spec():
    direct = spec_of(Agent(template_key="web_scout", **WIRING))
    assert direct.to_dict() == {"id": "web_scout", "name": "web_scout", "template_key": "web_scout", **WIRING}
    assert spec_of(WebScout()) == spec_of(WebScout) == direct
    # Only a definition with code has to be found again by the worker.
    assert spec_of(scout).to_dict() == {**direct.to_dict(), "class_name": f"{__name__}.scout"}


def test_arguments_override_attributes_and_the_manifest_overrides_both():
    assert (WebScout(max_retries=5).max_retries, WebScout().max_retries, WebScout().concurrency) == (5, 2, 16)
    deployed = load(class_name=f"{__name__}.scout", subscribe=["other"], max_retries=0)
    assert (deployed.agent.max_retries, deployed.agent.subscribe, deployed.agent.publish) == (
        0,
        ["other"],
        ["found"],
    )
    assert (deployed.agent.id, deployed.agent.guild_id, scout.max_retries) == ("x", "g", 2)


def test_a_decorated_function_handles_events():
    wrapped, results = wrap_agent_for_testing(scout)
    deliver(wrapped, {"q": "owls"}, "ask")
    assert [(m.topic_published_to, m.payload) for m in results] == [
        ("found", {"about": "owls", "by": "web_scout"})
    ]

    @agent
    def bare(ctx, event):
        return {"topic": event.topic, "key": ctx.template_key}

    wrapped, results = wrap_agent_for_testing(bare)
    deliver(wrapped, {}, "anything")
    assert payloads(results) == [{"topic": "anything", "key": "bare"}]


def test_mistakes_in_a_definition_are_named():
    with pytest.raises(TypeError, match="needs a `template_key` or a `name`"):
        Agent(subscribe=["a"])
    with pytest.raises(ValidationError, match="subscibe"):
        WebScout(subscibe=["a"])
    with pytest.raises(TypeError, match="takes a pydantic model"):
        agent.processor(ValueError)
    with pytest.raises(TypeError, match="yields"):
        agent.processor(JsonDict)(lambda self, ctx: (yield))

    class Tuned(Agent):
        def __init__(self, level):
            super().__init__()
            self.level = level

    with pytest.raises(TypeError, match="make them `properties`"):
        spec_of(Tuned(3))


def test_the_builder_sets_fields_and_typed_properties():
    builder = (
        AgentBuilder(Saluter, concurrency=2)
        .set_id("s1")
        .set_name("Door Keeper")
        .set_description("Greets")
        .set_properties(SalutationProps(word="Ahoy"))
        .add_additional_topic("door")
        .listen_to_default_topic(False)
        .add_predicate("salute", "message.payload != 'nobody'")
    )
    spec = builder.build_spec()
    assert spec.props == SalutationProps(word="Ahoy")
    assert (spec.id, spec.name, spec.topics_heard, spec.concurrency) == ("s1", "Door Keeper", ["door"], 2)
    assert (
        guildry.AgentSpec.model_validate_json(spec.model_dump_json(exclude_unset=True)).props.word == "Ahoy"
    )
    built = builder.build()
    assert (built.agent_type, built.agent_mode, built.name) == (
        AgentType.HUMAN,
        AgentMode.REMOTE,
        "Door Keeper",
    )
    wrapped, results = wrap_agent_for_testing(spec)
    for name in ("Ada", "nobody"):
        deliver(wrapped, name, format="str")
    assert payloads(results) == [{"text": "Ahoy, Ada"}]


def test_a_constructor_may_take_nothing_and_a_method_may_share_a_fields_name():
    class Plain(Agent[SalutationProps]):
        def __init__(self):
            self.seen = [self.get_spec().props.word]

        @agent.processor(JsonDict)
        def aggregate(self, ctx):
            self.seen.append(ctx.payload)

    wrapped, _ = wrap_agent_for_testing(AgentBuilder(Plain).set_properties({"word": "Hi"}))
    deliver(wrapped, {"n": 1})
    assert (wrapped.seen, Plain().seen) == (["Hi", {"n": 1}], ["Hello"])


def test_a_secret_is_refused_as_a_property_instead_of_becoming_asterisks():
    class Keys(BaseAgentProps):
        keys: list[SecretStr]

    with pytest.raises(ValidationError, match="a secret can't be a property"):
        Agent(name="a", properties=Keys(keys=["k"]))


def forecast(city: str) -> str:
    return f"rain in {city}"


def test_a_function_may_stand_for_a_tool():
    spec = spec_of(WebScout(llm="openai/any", prompt="Weather?", tools=[forecast]))
    assert spec.to_dict()["tools"] == [{"function": f"{__name__}.forecast"}]
    with ScriptedModel(tool_call("forecast", city="Oslo"), "wet") as model:
        wrapped, results = wrap_agent_for_testing(spec)
        deliver(wrapped, {})
    assert (model.prompts, payloads(results)) == (["Weather?", "rain in Oslo"], [{"result": "wet"}])


def test_a_class_without_handlers_runs_its_script_or_passes_on():
    class Doubler(Agent):
        publish = ["doubled"]
        python_script = (
            "def handle(payload, event=None):\n    return {'twice': payload['n'] * 2, 'on': event.topic}"
        )

    class Audited(Doubler):
        async def handle(self, ctx, event):
            await ctx.publish(Event("audit", {"n": event.payload["n"]}))
            return await super().handle(ctx, event)

    class Silent(Doubler):
        python_script = "raise RuntimeError('never loaded')\ndef handle(payload): ..."

        def handle(self, ctx, event):
            return None

    doubled = {"n": 4, "twice": 8, "on": "in"}
    for cls, expected in (
        (Doubler, [doubled]),
        (Audited, [{"n": 4}, doubled]),
        (Silent, []),
        (WebScout, [{"n": 4}]),
    ):
        wrapped, results = wrap_agent_for_testing(cls)
        deliver(wrapped, {"n": 4}, "in")
        assert payloads(results) == expected


def test_a_worker_refuses_wiring_that_the_manifest_lacks_and_render_can_copy_it():
    name = f"{__name__}.Merger"
    with pytest.raises(
        StartupError, match=r'`subscribe: \["left", "right"\]` and `aggregate: {"threshold": 2}`'
    ):
        load(class_name=name)
    completed = complete_spec(AgentSpec(name="x", class_name=name, replicas_max=2)).to_dict()
    wiring = {"subscribe": ["left", "right"], "aggregate": {"threshold": 2}, "replicas_max": 2}
    assert completed == {"id": "x", "name": "x", "class_name": name, **wiring}
    assert load(class_name=name, **wiring).config.agent.max_retries == 3


def test_an_object_may_supply_its_own_handler():
    assert load(class_name=f"{__name__}:own_handler") == ("a handler for", "x")


@pytest.mark.parametrize(
    ("fields", "reason", "text"),
    [
        ({"class_name": "no_such_module.A"}, "ImportFailed", "there is no module 'no_such_module'"),
        ({"class_name": f"{__name__}.Missing"}, "ImportFailed", "has no 'Missing'"),
        ({"class_name": f"{__name__}.SalutationProps"}, "ClassInvalid", "neither a subclass"),
        (
            {"class_name": f"{__name__}.Saluter", "properties": {"times": "x"}},
            "PropertiesInvalid",
            "properties.times",
        ),
        (
            {"class_name": f"{__name__}.Saluter", "properties": {"wrod": "x"}},
            "PropertiesInvalid",
            "properties.wrod",
        ),
        ({"properties": {"a": 1}}, "PropertiesInvalid", "properties.a"),
        ({"predicates": {"run": {"expression": "true"}}}, "PredicateInvalid", "'run', which is not one of"),
    ],
)
def test_startup_errors_name_their_cause(fields, reason, text):
    with pytest.raises(StartupError, match=text) as raised:
        load(**fields)
    assert raised.value.reason == reason


def test_every_public_name_exists_and_none_is_imported_early():
    assert all(getattr(guildry, name) is not None for name in guildry.__all__)
    assert sorted(name for names in guildry._EXPORTS.values() for name in names) == sorted(guildry.__all__)
    check = "import sys, guildry; assert not {'pydantic', 'nats', 'guildry.agents'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_an_error_names_the_users_line_whatever_their_folder_is_called():
    with pytest.raises(TypeError) as raised:
        exec(compile("import guildry\nguildry.agent.processor(3)", "/etc/guildry/code/shop.py", "exec"), {})
    assert str(StartupError.caused_by(raised.value, "Failed")).endswith("(/etc/guildry/code/shop.py, line 2)")
