"""Start-up, many model calls at once, and what ten times the inputs, keys or agents cost."""

import asyncio
import contextlib
import json
import operator
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import systems
from benchmarks.driver import ROUNDS, SYNCING, TEXT, under_load
from guildry.local.server import NatsServer
from guildry.runs.client import GuildClient

MODEL_CALLS = 1000
_COUNT = "async def handle(payload, state):\n    state['n'] = state.get('n', 0) + 1\n    return {}"
_ANSWER = {
    "id": "1",
    "object": "chat.completion",
    "created": 1,
    "model": "slow",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "yes"}}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
}


async def start_up(url: str) -> None:
    seconds, megabytes = [], []
    async with systems.provisioned(url, systems.chain(systems.SYNC_SCRIPT, 1)) as (_, commands):
        for _ in range(5):
            began = time.perf_counter()
            async with systems.processes(commands) as (pids, _):
                seconds.append(time.perf_counter() - began)
                megabytes.append(psutil.Process(pids[0]).memory_info().rss / 1e6)
    print(f"A script worker is ready in {statistics.median(seconds):.2f} s, in {max(megabytes):.0f} MB")


async def _answer_in_a_second(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    body = json.dumps(_ANSWER).encode()
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            await asyncio.sleep(1)
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
                + body
            )


async def model_calls(url: str) -> None:
    async with await asyncio.start_server(_answer_in_a_second, "127.0.0.1", backlog=2 * MODEL_CALLS) as model:
        base_url = f"http://127.0.0.1:{model.sockets[0].getsockname()[1]}/v1"
        spec = systems.chain(
            {"llm": "local/slow", "prompt": "{{ payload.n }}", "concurrency": MODEL_CALLS}, 1
        )
        spec |= {"exit": ["t1"], "providers": {"local": {"base_url": base_url}}}
        async with systems.provisioned(url, spec) as (store, commands), systems.processes(commands):
            client = await GuildClient.open(store)

            async def run(n: int) -> str:
                return (await client.result(await client.submit({"n": n}))).status

            await run(-1)
            began = time.perf_counter()
            assert set(await asyncio.gather(*map(run, range(MODEL_CALLS)))) == {"completed"}
            seconds = time.perf_counter() - began
            print(f"{MODEL_CALLS:,} runs of a 1 s model call on one replica take {seconds:.1f} s")
            await client.close()


class Batch(NamedTuple):
    seconds: float
    client_mb: float
    worker_mb: float
    workers_us: list[float]  # each one's CPU for an input, without its start-up; the cheapest first


async def _through_the_command(
    folder: Path, spec: dict[str, Any], inputs: int, keys: int = 1, flags: Sequence[str] = ()
) -> Batch:
    manifest = {"apiVersion": "guildry.dev/v1alpha1", "kind": "Guild", "metadata": {"name": "scale"}}
    spec = spec | {"exit": [f"t{len(spec['agents'])}"]}
    (folder / "guild.json").write_text(json.dumps(manifest | {"spec": spec}))
    lines = (json.dumps({"n": n, "key": n % keys, "text": TEXT}) + "\n" for n in range(inputs))
    (folder / "inputs.jsonl").write_text("".join(lines))
    arguments = ["-m", "guildry", "run", "guild.json", "--input-file", "inputs.jsonl", *flags]
    command = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, cwd=folder, stdout=asyncio.subprocess.PIPE
    )
    assert command.stdout is not None
    client, began = psutil.Process(command.pid), time.perf_counter()
    client_mb = worker_mb = seconds = 0.0
    done = 0
    used: list[tuple[int, list[float]]] = []
    async for line in command.stdout:
        assert b'"completed"' in line
        done += 1
        if done % 500 == 0 and done < inputs:
            with contextlib.suppress(psutil.Error, ValueError):
                workers = [each for each in client.children(recursive=True) if "worker" in each.cmdline()]
                client_mb = max(client_mb, client.memory_info().rss / 1e6)
                worker_mb = max(worker_mb, max(each.memory_info().rss for each in workers) / 1e6)
                used.append((done, [sum(each.cpu_times()[:2]) for each in workers]))
        seconds = time.perf_counter() - began
    assert (await command.wait(), done) == (0, inputs)
    (first, before), (last, after) = used[0], used[-1]
    workers_us = sorted(each / (last - first) * 1e6 for each in map(operator.sub, after, before))
    return Batch(seconds, client_mb, worker_mb, workers_us)


async def growth(folder: Path) -> None:
    print("\n| `guildry run` | Seconds, with start-up | Runs/s | Client, MB | Largest worker, MB |")
    print("|---|---|---|---|---|")

    async def row(label: str, spec: dict[str, Any], inputs: int, keys: int = 1) -> None:
        seconds, client_mb, worker_mb, _ = await _through_the_command(folder, spec, inputs, keys)
        figures = f"{seconds:.1f} | {inputs / seconds:,.0f} | {client_mb:.0f} | {worker_mb:.0f}"
        print(f"| {inputs:,} inputs{label} | {figures} |", flush=True)

    for inputs in (10_000, 100_000):
        await row(", 3 agents", systems.chain(systems.ASYNC_SCRIPT), inputs)
    keyed = systems.chain({"python_script": _COUNT, "state_key": "payload.key"}, 1)
    for keys in (1_000, 10_000):
        await row(f" over {keys:,} state keys", keyed, 10_000, keys)
    for agents in (2, 20):
        await row(f", {agents} agents", systems.chain(systems.ASYNC_SCRIPT, agents), 2_000)


async def hop_against_the_floor(folder: Path, syncing: bool) -> None:
    """They take turns. Each side counts the cheapest of its three processes, since one of Guildry's also
    ends the runs and one is the janitor."""
    rounds = []
    with NatsServer(folder / f"floor-{syncing}", config=SYNCING if syncing else "") as server:
        for number in range(ROUNDS):
            async with systems.floor(server.url) as pipeline:
                floors_us, _ = await under_load(server.url, pipeline, 5_000 if syncing else 30_000)
            flags = ["--data-dir", f"data-{number}"] if syncing else []
            batch = await _through_the_command(folder, systems.chain(systems.ASYNC_SCRIPT), 10_000, 1, flags)
            rounds.append((min(floors_us), batch.workers_us[0], batch.workers_us[-1]))
    floor_us, hop_us, dearest_us = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(hop / floor for floor, hop, _ in rounds)
    figures = f"{floor_us:.0f} | {hop_us:.0f} | {hop_us / floor_us:.2f} | {ratios[0]:.1f} to {ratios[-1]:.1f}"
    print(f"| {'Syncing' if syncing else 'Not syncing'} | {figures} | {dearest_us:.0f} |", flush=True)


async def measure_all(folder: Path) -> None:
    with NatsServer(folder / "scale") as server:
        await start_up(server.url)
        await model_calls(server.url)
    await growth(folder)
    print("\n| CPU | Floor, µs | Hop in `guildry run`, µs | Ratio | In each round | Busiest worker, µs |")
    print("|---|---|---|---|---|---|")
    for syncing in (True, False):
        await hop_against_the_floor(folder, syncing)
