"""The manual's guilds, at work. A scripted model stands in for the providers."""

import asyncio
import sys
from types import SimpleNamespace
from unittest.mock import ANY

import openai
import pytest
from ruamel.yaml import YAML

from guildry import Decision
from guildry.runs import approvals
from guildry.testing import ScriptedModel, tool_call
from tests.support.gateway import OWNER_TOKEN, gateway_of
from tests.support.guild import eventually
from tests.support.manual import blocks, manifests
from tests.support.mcp_process import http_mcp_server
from tests.support.ports import free_port


def spec_in(page):
    return YAML(typ="safe").load(manifests(page)[0])["spec"]


@pytest.fixture
def shop(monkeypatch):
    def refund(amount: int, customer: str = "") -> str:
        return f"paid {amount} {customer}".strip()

    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(refund=refund))


async def approve_next(guild):
    (waiting,) = await eventually(lambda: approvals.pending(guild.store))
    await approvals.decide(guild.store, waiting.id, Decision.approve("test"))
    return waiting


@pytest.mark.parametrize(
    ("page", "payload", "expected"),
    [
        ("README.md", {"text": "Charged twice", "customer": "c"}, {"team": "billing", "tickets": 1}),
        ("models.md", {"text": "Charged twice"}, {"team": "billing"}),
        ("operator.md", {"text": "hi"}, {"text": "HI"}),
        ("routes.md", {"amount": 5}, {"risky": False}),
        ("routes.md", {"amount": 500}, {"question": "Refund 500?"}),
    ],
)
async def test_a_run_gives_the_output_that_its_page_describes(start_guild, page, payload, expected):
    with ScriptedModel("billing"):
        guild = await start_guild(spec_in(page))
        assert (await guild.run(payload)).output.items() >= expected.items()


async def test_the_budgets_page(start_guild):
    with ScriptedModel("Hello") as model:
        guild = await start_guild(spec_in("budgets.md"))
        await guild.client.submit({"text": "Hi"})
        assert (await guild.messages())[-1].payload["result"] == "Hello"
    assert model.requests[0].settings["max_tokens"] == 1000


async def test_the_approvals_page(start_guild, shop):
    with ScriptedModel(tool_call("refund", amount=80), "Refunded.") as model:
        guild = await start_guild(spec_in("approvals.md"))
        run_id = await guild.client.submit({"text": "Money back, please"})
        assert [(await approve_next(guild)).agent for _ in range(2)] == ["support", "editor"]
        assert (await guild.client.result(run_id)).output["result"] == "Refunded."
    assert model.prompts[-1] == "paid 80"

    exec(blocks("approvals.md", "python")[0], names := {})
    verdicts = [names["policy"](SimpleNamespace(arguments={"amount": n})) for n in (100, 101, 1001)]
    assert verdicts[:2] == [Decision.approve(), Decision.wait()]
    assert verdicts[2] == Decision.reject("refunds over 1000 go through the finance team")


async def test_the_tools_page(start_guild, shop, monkeypatch):
    monkeypatch.setenv("DOCS_TOKEN", "t")
    spec, port = spec_in("tools.md"), free_port()
    spec["agents"][0]["tools"][-1]["mcp"]["url"] = f"http://127.0.0.1:{port}/mcp"
    asking = tool_call("lawyer", input="May I?"), "You may.", tool_call("search", text="returns")
    with ScriptedModel(*asking, tool_call("refund", amount=20), "Done.") as model:
        async with http_mcp_server(port):
            guild = await start_guild(spec)
            await guild.client.submit({"text": "Money back, please", "customer": "c1"})
            await eventually(lambda: len(model.prompts) == 5)
    assert model.prompts[1:] == ["May I?", ANY, "a page on returns", "paid 20 c1"]


async def test_the_script_of_the_models_page(start_guild):
    script = "def post(title, key):\n    return f'posted {title}'\n" + blocks("models.md", "python")[0]
    writer = {"name": "writer", "publish": ["out"], "llm": "openai/gpt-4.1", "python_script": script}
    reviewer = {"name": "reviewer", "subscribe": ["none"], "python_script": "def handle(p): return {'ok': 1}"}
    with ScriptedModel(["one"], "Title"):
        guild = await start_guild({"exit": ["out"], "agents": [writer, reviewer]})
        output = (await guild.run({"text": "Plan it"})).output
    assert (output["receipt"], output["review"]["ok"]) == ("posted Title", 1)


async def test_the_gateway_page(start_guild):
    spec = YAML(typ="safe").load(blocks("gateway.md", "yaml")[0])["spec"]
    answering = {
        "name": "answer",
        "publish": ["out"],
        "llm": "openai/gpt-4.1",
        "prompt": "{{ payload.text }}",
    }
    spec["gateway"]["tokens"][0]["secretKeyRef"]["name"] = "tokens"
    with ScriptedModel("On its way.") as model:
        guild = await start_guild(spec | {"exit": ["out"], "agents": [answering]}, name="support")
        async with gateway_of(guild) as gateway:
            program = blocks("gateway.md", "python")[0].replace("http://127.0.0.1:8080", gateway.url)
            await asyncio.to_thread(exec, program, {"OpenAI": openai.OpenAI, "token": OWNER_TOKEN})
    assert model.prompts == ["Where is my order?"]
