import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guildry.spec import AgentSpec, Guild, GuildSpec, WorkerConfig
from guildry.spec.expressions import ExpressionError, evaluate
from guildry.spec.reading import read_documents
from guildry.spec.scalars import plain_value
from guildry.spec.topics import matches
from guildry.spec.writing import to_yaml

# What `kubectl label --local -o json` makes of each.
KUBECTL = {
    "on": True,
    "No": False,
    "y": True,
    "oN": "oN",
    "~": None,
    "1.10": 1.1,
    "010": 8,
    "08": 8,
    "0x1F": 31,
    "0o17": 15,
    "1_000": 1000,
    "1e3": 1000,
    "2.0": 2,
    ".5": 0.5,
    "+1": 1,
    "1e999": "1e999",
    "-": "-",
    "12:30": "12:30",
    "2024-01-31": "2024-01-31",
    "1.2.3": "1.2.3",
    "=": "=",
    "0b11": 3,
}


def test_plain_values_are_read_as_kubectl_reads_them():
    assert {text: repr(plain_value(text)) for text in KUBECTL} == {k: repr(v) for k, v in KUBECTL.items()}


TEXT = st.text() | st.text(" \n\t#:-'\"a{\x85\u2028") | st.sampled_from([*KUBECTL, "<<", "-.5", ".inf"])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(TEXT, TEXT | st.lists(TEXT, max_size=2), max_size=3))
def test_written_text_reads_back_unchanged(value):
    documents = read_documents("f", to_yaml([value, value]).encode())
    assert [document.root.value for document in documents] == [value, value]


@pytest.mark.parametrize(
    ("pattern", "topic", "expected"),
    [
        ("a.*", "a.b", True),
        ("a.*", "a", False),
        ("a.*", "a.b.c", False),
        ("a.#", "a", True),
        ("a.#", "a.b.c", True),
        ("a.#", "ab", False),
        ("a", "A", False),
        ("#", "agent_inbox:x", False),
    ],
)
def test_patterns(pattern, topic, expected):
    assert matches(pattern, topic) is expected


def test_different_names_get_different_usable_ids():
    names = ["Order Desk", "order_desk", "受付", "会計", "受付 1", "会計 1", "!", "x" * 99, "x" * 100]
    ids = [AgentSpec(name=name).id for name in names]
    assert ids[:2] == ["order-desk", "order_desk"]
    assert len({AgentSpec(id=each).id for each in ids}) == len(names)


def test_subscribing_leaves_the_default_topic():
    assert AgentSpec(name="a", additional_topics=["x"]).topics_heard == ["x", "default_topic"]
    assert AgentSpec(name="a", subscribe=["x"]).topics_heard == ["x"]
    assert AgentSpec(name="a", listen_to_default_topic=False).topics_heard == []


def test_a_worker_is_told_only_what_was_set_and_what_it_reads():
    agent = AgentSpec(name="a", max_retries=0, replicas_max=3, image="i")
    guild = Guild(name="g", spec=GuildSpec(agents=[agent], exit=[], image="j"))
    config = WorkerConfig.from_json(guild.worker_config(agent).to_json())
    assert config.agent.to_dict() == {"name": "a", "id": "a", "max_retries": 0}
    assert config.settings.to_dict() == {"exit": []}


def test_expressions():
    assert evaluate("a.b + 1", {"a": {"b": 1}}) == 2
    assert evaluate("a.c", {"a": {}}) is None
    with pytest.raises(ExpressionError, match="a \\+ 1"):
        evaluate("a + 1", {"a": "text"})


@pytest.mark.parametrize("written", ["Split It", "s1"])
def test_gather_takes_a_name_or_an_id(written):
    agents = [{"name": "Split It", "id": "s1"}, {"name": "b", "aggregate": {"gather": written}}]
    assert GuildSpec(agents=agents).agents[1].aggregate.gather == "s1"
