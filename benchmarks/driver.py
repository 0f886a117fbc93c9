"""Feeds any system's pipeline in the same way, and measures it from outside."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import nats
import psutil
from nats.aio.msg import Msg

TEXT = "x" * 180  # with its number, a payload of 200 bytes
IN_FLIGHT = 512
ROUNDS = 5
SYNCING = "jetstream {sync_interval: always}"
_PATIENCE_S = 120

_numbers = itertools.count(1)


@dataclass
class Pipeline:
    pids: list[int]
    hops: int
    input: Callable[[int], tuple[str, bytes]]  # a subject and a body for each number
    output_subject: str
    send: Callable[[int], object] | None = None  # the system's own way to store an input, if it is to be used


@dataclass
class Figures:
    cpu_us: float  # of the workers, per hop
    hops_per_s: float
    p50_ms: float


def cpu_seconds(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


async def push(url: str, pipeline: Pipeline, count: int, in_flight: int) -> list[float]:
    """Sends `count` inputs, another each time an output comes, and returns when each output came."""
    client = await nats.connect(url)
    arrivals: list[float] = []
    finished, unsent = asyncio.Event(), count

    async def send() -> None:
        nonlocal unsent
        if unsent:
            unsent -= 1
            if pipeline.send is None:
                await client.publish(*pipeline.input(next(_numbers)))
            else:
                pipeline.send(next(_numbers))

    async def on_output(_: Msg) -> None:
        arrivals.append(time.perf_counter())
        if len(arrivals) == count:
            finished.set()
        await send()

    await client.subscribe(pipeline.output_subject, cb=on_output)
    for _ in range(in_flight):
        await send()
    await asyncio.wait_for(finished.wait(), _PATIENCE_S)
    await client.close()
    return arrivals


async def under_load(url: str, pipeline: Pipeline, count: int) -> tuple[list[float], float]:
    """After a warm-up: each process's µs of CPU for an input, and the inputs a second."""
    await push(url, pipeline, max(count // 10, 50), IN_FLIGHT)
    before, began = {pid: cpu_seconds([pid]) for pid in pipeline.pids}, time.perf_counter()
    ended = (await push(url, pipeline, count, IN_FLIGHT))[-1]
    return [(cpu_seconds([pid]) - cpu) / count * 1e6 for pid, cpu in before.items()], count / (ended - began)


async def measure(url: str, pipeline: Pipeline, count: int) -> Figures:
    cpu_us, rate = await under_load(url, pipeline, count)
    arrivals = await push(url, pipeline, 300, in_flight=1)
    p50 = statistics.median(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return Figures(sum(cpu_us) / pipeline.hops, rate * pipeline.hops, p50 * 1e3)
