"""The examples that use models, with a scripted one."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from guildry import Decision
from guildry.runs import approvals
from guildry.spec.loading import load_manifests
from guildry.testing import ScriptedModel, tool_call
from tests.support.guild import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def start_example(start_guild):
    async def start(name):
        manifests = load_manifests([EXAMPLES / name / "guild.yaml"])
        assert not manifests.warnings
        return await start_guild(manifests.guild.spec, code_dirs=manifests.folders)

    return start


def inputs(path):
    return [json.loads(line) for line in (EXAMPLES / path).read_text().splitlines()]


async def test_refunds(start_example, tmp_path, monkeypatch):
    monkeypatch.setenv("REFUNDS_DB", str(tmp_path / "refunds.db"))

    def clerk(request):
        results = [turn.content for turn in request.turns if turn.role == "tool"]
        if not request.tools:
            return {"topic": "refund", "urgent": False}
        if not results:
            return tool_call("list_orders")
        [order] = json.loads(results[0])
        return results[1] if results[1:] else tool_call("refund", order=order["order"], amount=order["total"])

    def paid():
        with closing(sqlite3.connect(tmp_path / "refunds.db")) as ledger:
            return ledger.execute("SELECT order_id, amount FROM refunds ORDER BY order_id").fetchall()

    small, large = inputs("refunds/tickets.jsonl")
    with ScriptedModel(clerk):
        guild = await start_example("refunds")
        assert (await guild.run(small)).output["reply"] == "refunded 24.00 on A-17"
        run_id = await guild.client.submit(large)
        [waiting] = await eventually(lambda: approvals.pending(guild.store))
        assert paid() == [("A-17", 24)]
        await approvals.decide(guild.store, waiting.id, Decision.approve("lead"))
        result = await guild.client.result(run_id)
        assert "add up to 24.00 at most" in (await guild.run(small)).output["reply"]

    assert result.output == large | {"topic": "refund", "urgent": False, "reply": "refunded 129.00 on B-52"}
    assert paid() == [("A-17", 24), ("B-52", 129)]


async def test_summaries(start_example):
    def summarise(request):
        _, text = request.turns[-1].content.split("\n\n", 1)
        return text if text.startswith("- ") else " ".join(text.split()[:2])

    [document] = inputs("summaries/documents.jsonl")
    with ScriptedModel(summarise):
        result = await (await start_example("summaries")).run(document)

    assert result.output == {"summary": "- On Tuesday\n- The alert\n- Certificates are"}
    assert result.usage["calls"] == 4
    assert 0 < result.usage["cost"] < 0.10


async def test_writer(start_example):
    no, yes = {"approved": False, "criticism": "shorter"}, {"approved": True, "criticism": "fine"}
    with ScriptedModel("long", no, "short", yes, "one", no, "two", no, "three", no) as model:
        guild = await start_example("writer")
        approved, exhausted = await guild.run({"brief": "first"}), await guild.run({"brief": "second"})

    assert (approved.output["draft"], approved.output["approved"]) == ("short", True)
    assert (exhausted.output["draft"], exhausted.output["approved"]) == ("three", False)
    said = [[turn.content for turn in request.turns[1:]] for request in model.requests]
    assert said[2] == ["first", "long", "Revise your draft: shorter"]
    assert said[3][::2] == ["long", "short"]
    assert said[4] == ["second"]
