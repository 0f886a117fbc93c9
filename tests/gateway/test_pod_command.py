"""`guildry gateway` as a process of its own, killed and drained as a pod is."""

import asyncio
import contextlib
import os
import signal
import socket

import httpx2
import pytest

from tests.support.commands import started
from tests.support.gateway import OWNER_TOKEN, bearer, events_of
from tests.support.guild import eventually
from tests.support.probe import probe, script


async def test_a_killed_gateway_loses_no_event_and_a_drained_one_finishes_its_chats(start_guild, tmp_path):
    p = probe(gate=asyncio.Event(), waiting=0)
    slow = script(p, "p.waiting += 1\nawait p.gate.wait()\nreturn {'result': 'done'}", is_async=True)
    agents = [
        {"name": "first", "publish": ["middle"]},
        {"name": "slow", "subscribe": ["middle"], "publish": ["out"], "python_script": slow},
    ]
    guild = await start_guild({"exit": ["out"], "agents": agents})
    (config := tmp_path / "gateway.json").write_text(guild.guild.model_dump_json(exclude_unset=True))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"GUILDRY_TOKEN": OWNER_TOKEN, "GUILDRY_NATS_URL": guild.url}
    command = ("gateway", "--config", config, "--host", "127.0.0.1", "--port", port)
    options = {"base_url": f"http://127.0.0.1:{port}", "timeout": 120, "trust_env": False}

    async with httpx2.AsyncClient(headers=bearer("owner"), **options) as http:

        async def is_ready():
            with contextlib.suppress(httpx2.TransportError):
                return (await http.get("/readyz")).is_success

        async def is_closed():
            return not await is_ready()

        seen = []
        with started(*command, env=environment) as process:
            await eventually(is_ready)
            run = (await http.post("/v1/runs", json={"payload": {}})).headers["location"]
            with pytest.raises(httpx2.TransportError):
                async with http.stream("GET", f"{run}/events") as response:
                    async for entry in events_of(response):
                        seen.append(entry)
                        if len(seen) == 2:
                            process.kill()

        with started(*command, env=environment) as process:
            await eventually(is_ready)
            async with http.stream(
                "GET", f"{run}/events", headers={"Last-Event-ID": seen[-1]["id"]}
            ) as response:
                p.gate.set()
                seen += [entry async for entry in events_of(response)]
            assert [each["data"].get("topic") for each in seen] == ["default_topic", "middle", "out", None]

            p.gate.clear()
            chat = {"model": guild.store.name, "messages": [{"role": "user", "content": "hi"}]}
            asking = asyncio.create_task(http.post("/v1/chat/completions", json=chat))
            await eventually(lambda: p.waiting == 2)
            process.send_signal(signal.SIGTERM)
            await eventually(is_closed)
            p.gate.set()
            assert (await asking).json()["choices"][0]["message"]["content"] == "done"
            assert await asyncio.to_thread(process.wait, 60) == 0
