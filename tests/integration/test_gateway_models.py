"""The gateway in front of agents that ask models and people."""

import threading

import openai

from tests.support.gateway import OWNER_TOKEN, bearer, gateway_of, token_spec
from tests.support.guild import eventually
from tests.support.model_server import ModelServer, Reply, asking, calls

REFUND = "def handle(payload):\n    return {'refunded': payload['amount']}"
TOKENS = [token_spec("shop", "run", "read"), token_spec("lead", "approve")]


async def waiting(http):
    async def listed():
        return (await http.get("/v1/approvals")).json()["items"]

    return (await eventually(listed))[0]


async def test_the_submitter_cannot_approve_and_the_timeline_names_who_did(start_guild):
    till = {"name": "till", "subscribe": ["unused"], "python_script": REFUND}
    tools = [{"name": "refund", "agent": "till", "approval": True}]
    with ModelServer(
        calls("refund", {"amount": 5}), "Refunded.", calls("refund", {"amount": 9}), "No."
    ) as model:
        guild = await start_guild(asking(model, till, tools=tools, guild={"gateway": {"tokens": TOKENS}}))
        async with gateway_of(guild) as gateway:
            http, ticket = gateway.http, {"payload": {"q": "Refund me"}}
            run = (await http.post("/v1/runs", json=ticket, headers=bearer("shop"))).headers["location"]
            approval = await waiting(http)
            assert (approval["tool"], approval["arguments"]) == ("refund", {"amount": 5})
            approve = f"/v1/approvals/{approval['id']}/approve"
            statuses = [
                (await http.post(approve, headers=bearer(n))).status_code for n in ("shop", "lead", "lead")
            ]
            assert statuses == [403, 200, 404]
            assert (await http.get(f"{run}/result?wait=60")).json()["output"]["result"] == "Refunded."
            story = {
                each["kind"]: each["data"] for each in (await http.get(f"{run}/timeline")).json()["items"]
            }
            assert story["approval_decided"]["by"] == "lead"
            assert (
                story["model_call"]["answer"] == "Refunded."
                and "refunded" in story["tool_completed"]["result"]
            )

            run = (await http.post("/v1/runs", json=ticket)).headers["location"]
            await http.post(
                f"/v1/approvals/{(await waiting(http))['id']}/reject", json={"reason": "too much"}
            )
            await http.get(f"{run}/result?wait=60")
            assert "too much" in model.said()[-1]


async def test_a_question_is_answered_and_its_prompt_previewed(start_guild):
    schema = {"type": "object", "required": ["grade"]}
    prompt = "Grade {{ payload.essay }} from {{ event.sender }}"
    agent = {"name": "judge", "role": "human", "publish": ["out"], "prompt": prompt, "json_schema": schema}
    guild = await start_guild({"exit": ["out"], "agents": [agent], "gateway": {"tokens": TOKENS}})
    async with gateway_of(guild) as gateway:
        http = gateway.http
        run = (await http.post("/v1/runs", json={"payload": {"essay": "{{ 7 }}"}})).headers["location"]
        answer = f"/v1/approvals/{(await waiting(http))['id']}/answer"
        assert "grade" in (await http.post(answer, json={"value": {}})).json()["error"]["message"]
        assert (await http.post(answer, json={"value": {"grade": "A"}})).status_code == 200
        assert (await http.get(f"{run}/result?wait=60")).json()["output"]["grade"] == "A"

        async def preview(token="shop", **body):
            return (await http.post("/v1/agents/judge/preview", json=body, headers=bearer(token))).json()

        (past,) = (await http.get("/v1/agents/judge/inputs")).json()["items"]
        assert (await preview(position=past["position"]))["prompt"] == "Grade {{ 7 }} from client"
        assert "essay" in (await preview(payload={"esay": 1}))["error"]["message"]
        assert (await preview(prompt="{{ 6 * 7 }}"))["error"]["type"] == "Forbidden"
        assert (await preview("owner", prompt="{{ 6 * 7 }}"))["prompt"] == "42"
        assert (await preview(position=999))["error"]["type"] == "NotFound"


async def test_stream_from_passes_words_on_before_the_run_ends(start_guild):
    """The second agent holds the run open until the first one's words have arrived."""
    release = threading.Event()
    checker = {"name": "check", "subscribe": ["draft"], "publish": ["out"], "llm": "local/small"}
    checker |= {"prompt": "Fine?", "output_field": "verdict"}
    chat = {"stream_from": "ask", "input": '{"q": text}'}
    with ModelServer("one two three", Reply("private", after=release)) as model:
        guild = await start_guild(
            asking(model, checker, publish=["draft"], guild={"gateway": {"chat": chat}})
        )
        async with (
            gateway_of(guild) as gateway,
            openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=OWNER_TOKEN) as client,
        ):
            request = {"model": guild.store.name, "messages": [{"role": "user", "content": "Count"}]}
            words = []
            async for chunk in await client.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            ):
                words += [each.delta.content for each in chunk.choices if each.delta.content]
                if len(words) == 3:
                    release.set()
            assert words == ["one", " two", " three"]
            assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (20, 10)
