"""The REST API: runs, their event streams, state and dead letters."""

import asyncio

import httpx2
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from guildry.core.records import RunEvent
from tests.support.gateway import bearer, events_of, gateway_of
from tests.support.guild import eventually
from tests.support.probe import probe, script


def chain(p):
    first = """
        if payload.get("fail") and not p.mended:
            raise ValueError("out of ink")
        state["seen"] = state.get("seen", 0) + 1
        return {"seen": state["seen"]}
    """
    second = """
        if payload.get("hold"):
            await p.gate.wait()
        return {"result": payload["seen"]}
    """
    return {
        "entry": "in",
        "exit": ["out"],
        "agents": [
            {
                "name": "first",
                "subscribe": ["in"],
                "publish": ["middle"],
                "state_key": "payload.who",
                "python_script": script(p, first, "payload, state"),
            },
            {
                "name": "second",
                "subscribe": ["middle"],
                "publish": ["late"],
                "python_script": script(p, second, is_async=True),
            },
            {"name": "third", "subscribe": ["late"], "publish": ["out"]},
        ],
    }


@pytest.fixture
def p():
    return probe(gate=asyncio.Event(), mended=False)


@pytest.fixture
async def guild(start_guild, p):
    return await start_guild(chain(p))


async def start(http, wait=0, headers=None, **payload):
    body = {"payload": {"who": "a", **payload}}
    return await http.post("/v1/runs", params={"wait": wait}, json=body, headers=headers)


async def test_a_run_starts_once_per_key_and_can_be_waited_for_or_cancelled(guild, p):
    async with gateway_of(guild) as gateway:
        http, key = gateway.http, {"Idempotency-Key": "order 7"}
        answers = await asyncio.gather(*(start(http, 60, key) for _ in range(5)))
        assert {each.status_code for each in answers} == {200}
        assert len({each.text for each in answers}) == 1
        assert answers[0].json()["output"] == {"who": "a", "seen": 1, "result": 1}
        reused = await start(http, 60, key, other=True)
        assert (reused.status_code, reused.json()["error"]["type"]) == (409, "KeyReused")

        held, doomed = await start(http, hold=True), await start(http, 0.05, hold=True)
        assert (doomed.status_code, doomed.json()["status"]) == (202, "open")
        cancelled = await http.post(doomed.headers["location"] + "/cancel")
        assert cancelled.json()["status"] == "cancelled"
        waiting = asyncio.create_task(http.get(held.headers["location"] + "/result?wait=60"))
        p.gate.set()
        assert (await waiting).json()["status"] == "completed"
        assert (await http.post(held.headers["location"] + "/cancel")).status_code == 409
        assert (await http.get("/v1/runs/nothing/result?wait=60")).status_code == 404

        page = (await http.get("/v1/runs?limit=2")).json()
        rest = (await http.get("/v1/runs", params={"cursor": page["next"]})).json()
        assert [run["status"] for run in page["items"] + rest["items"]] == ["cancelled", *["completed"] * 2]
        assert rest["next"] is None
        assert len((await http.get("/v1/runs?status=cancelled")).json()["items"]) == 1


async def test_events_state_load_and_trace_context(guild):
    async with gateway_of(guild) as gateway:
        http, parent = gateway.http, f"00-{'ab' * 16}-{'cd' * 8}-01"
        for _ in range(2):
            headers = {"Idempotency-Key": "k", "traceparent": parent}
            event = await http.post("/v1/events", json={"payload": {"who": "ü / b"}}, headers=headers)
        assert (event.status_code, event.json()["status"]) == (202, "accepted")
        await start(http, 60, {"traceparent": "nonsense"})
        assert [each.trace_id == "ab" * 16 for each in await guild.messages("in")] == [True, False]

        story = (await http.get(f"/v1/runs/{event.json()['run_id']}/timeline")).json()["items"]
        assert [entry["data"]["topic"] for entry in story] == ["in", "middle", "late", "out"]
        state = await http.get("/v1/state", params={"agent": "first", "key": "ü / b"})
        assert state.json()["state"] == {"seen": 1}
        assert (await http.get("/v1/state?agent=frist")).status_code == 404
        page = (await http.get("/v1/states?limit=1")).json()
        rest = (await http.get("/v1/states", params={"cursor": page["next"]})).json()
        assert {each["key"] for each in page["items"] + rest["items"]} == {"ü / b", "a"}

        shown = (await http.get("/v1/guild")).json()
        assert [(each["deliveries"], each["backlog"]) for each in shown["agents"]] == [(2, 0)] * 3
        assert [each["target"] for each in shown["edges"]] == ["first", "second", "third", ":output"]


async def test_a_dead_letter_is_shown_replayed_and_purged(guild, p):
    async with gateway_of(guild) as gateway:
        http = gateway.http
        for _ in range(2):
            assert (await start(http, 60, fail=True)).json()["error"]["message"] == "out of ink"
        kept, purged = (await http.get("/v1/dead-letters")).json()["items"]
        assert "out of ink" in (await http.get(f"/v1/dead-letters/{kept['id']}")).json()["traceback"]
        assert (await http.delete(f"/v1/dead-letters/{purged['id']}")).status_code == 204
        p.mended = True
        assert (await http.post(f"/v1/dead-letters/{kept['id']}/replay")).status_code == 200
        assert (await http.get(f"/v1/runs/{kept['run_id']}/result?wait=60")).json()["status"] == "completed"
        assert (await http.get("/v1/dead-letters")).json()["items"] == []


async def test_a_gateway_restart_in_mid_stream_loses_and_repeats_no_event(guild, p):
    seen = []

    async def listen(url, path, **headers):
        async with (
            httpx2.AsyncClient(headers=bearer("owner") | headers, timeout=60, trust_env=False) as http,
            http.stream("GET", f"{url}{path}/events") as response,
        ):
            async for entry in events_of(response):
                seen.append(entry)

    async with gateway_of(guild) as gateway:
        started = await start(gateway.http, hold=True)
        run_id, path = started.json()["run_id"], started.headers["location"]
        listening = asyncio.create_task(listen(gateway.url, path))
        await eventually(lambda: len(seen) == 2)
        await guild.store.runs.record_event(run_id, "before", RunEvent("progress", 0, "second"))
        await eventually(lambda: len(seen) == 3)
    await listening

    await guild.store.runs.record_event(run_id, "meanwhile", RunEvent("progress", 0, "second"))
    p.gate.set()
    await guild.client.result(run_id)
    async with gateway_of(guild, gateway.port) as gateway:
        await listen(gateway.url, path, **{"Last-Event-ID": seen[-1]["id"]})
        whole = (await gateway.http.get(f"{path}/timeline")).json()["items"]
    told = [entry["data"].get("topic", entry["kind"]) for entry in seen]
    assert told == ["in", "middle", "progress", "progress", "late", "out", "end"]
    assert seen[:-1] == whole
    assert seen[-1]["data"]["output"]["result"] == 1


async def test_a_guild_without_exit_accepts_input_and_gives_no_chat(start_guild):
    guild = await start_guild({"agents": [{"name": "sink", "publish": ["seen"]}]})
    async with gateway_of(guild) as gateway:
        answer = await start(gateway.http, 60)
        assert (answer.status_code, answer.json()["status"]) == (202, "accepted")
        chat = {"model": guild.store.name, "messages": [{"role": "user", "content": "hi"}]}
        assert (await gateway.http.post("/v1/chat/completions", json=chat)).json()["error"][
            "type"
        ] == "NoExit"
        assert len(await guild.messages("seen")) == 1


@pytest.mark.parametrize(
    ("path", "exit"), [("/v1/runs", ["out"]), ("/v1/runs", None), ("/v1/events", ["out"])]
)
async def test_a_key_that_comes_with_another_request_is_refused(start_guild, p, path, exit):
    guild = await start_guild(chain(p) | {"exit": exit}, workers=False)
    first = {"payload": {"n": 1}, "topic": "late"}
    bodies = first, first, first | {"payload": {"n": 2}}, first | {"topic": "in"}
    async with gateway_of(guild) as gateway:
        answers = [
            await gateway.http.post(path, json=each, headers={"Idempotency-Key": "k"}) for each in bodies
        ]
    assert [each.status_code for each in answers] == [202, 202, 409, 409]


async def test_a_misspelled_topic_or_agent_is_refused(guild):
    async with gateway_of(guild) as gateway:
        unheard = await gateway.http.post("/v1/runs", json={"payload": {}, "topic": "midle"})
        assert (unheard.status_code, "no agent hears 'midle'" in unheard.text) == (422, True)
        for path in ("/v1/states", "/v1/dead-letters"):
            answers = [await gateway.http.get(path, params={"agent": name}) for name in ("first", "frist")]
            assert [each.status_code for each in answers] == [200, 404]


async def test_each_webhook_has_its_own_ids(start_guild, p):
    hooks = [{"path": f"/hooks/{name}", "id_field": "id"} for name in "ab"]
    guild = await start_guild(chain(p) | {"gateway": {"webhooks": hooks}}, workers=False)
    async with gateway_of(guild) as gateway:
        answers = [await gateway.http.post(f"/hooks/{name}", json={"id": 1}) for name in "aab"]
        answers.append(await start(gateway.http, headers={"Idempotency-Key": "1"}))
    first, again, *others = (each.json()["run_id"] for each in answers)
    assert first == again and len({first, *others}) == 3


async def test_requests_make_no_spans_of_their_own(guild, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    async with gateway_of(guild) as gateway:
        assert (await gateway.http.get("/v1/state?agent=first&key=private")).status_code == 200
    assert exporter.get_finished_spans() == ()
