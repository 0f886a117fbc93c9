import json

import pytest

from guildry import AgentBuilder, AgentTag, Message
from guildry.cli.batch import message_line
from guildry.spec.loading import load_manifests
from guildry.testing import wrap_agent_for_testing
from tests.support.conformance import assert_expected, cases, manifest_of, run_with_the_command
from tests.support.relay import Relay


@pytest.mark.parametrize("case", cases("routing.jsonl"))
def test_through_the_test_kit(case):
    specs = [AgentBuilder(Relay, **fields).build_spec() for fields in case["agents"]]
    agents = [(spec, *wrap_agent_for_testing(spec, routes=case["routes"])) for spec in specs]
    given = case["input"]
    messages = [
        Message(
            id="input",
            sender=AgentTag(id="client", name="client"),
            topics=given["topic"],
            topic_published_to=given["topic"],
            payload=given["payload"],
            format=given["format"],
            recipient_list=[AgentTag(name=name) for name in given["recipient_list"]],
        )
    ]
    for message in messages:  # grows as the agents answer
        assert len(messages) < 100
        for spec, agent, sent in agents:
            if message.topic_published_to in spec.topics_heard:
                before = len(sent)
                agent._on_message(message)
                messages += sent[before:]
    assert_expected(case, map(message_line, messages[1:]))


@pytest.mark.parametrize("case", cases("routing.jsonl", slice(10, None, 25)))
def test_a_sample_through_guildry_run(case, tmp_path):
    assert_expected(case, run_with_the_command(case, tmp_path))


@pytest.mark.parametrize("case", cases("real-routes.jsonl"))
def test_published_routes_are_valid_unchanged(case, tmp_path):
    (tmp_path / "guild.json").write_text(json.dumps(manifest_of(case)))
    assert load_manifests([tmp_path]).guild.spec.routes.to_dict() == case["routes"]
