"""Three hops on Guildry and its peers: one server, one run, taking turns."""

import statistics
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import astuple
from pathlib import Path

from benchmarks import systems
from benchmarks.driver import ROUNDS, SYNCING, Figures, Pipeline, measure
from guildry.local.server import NatsServer

UNSYNCED, SYNCED = "Guildry, async script", "Guildry, async script, syncing"
SYNC_ROUNDS = 25  # over five, the ratio of those two rates varies by more than its margin

Contender = tuple[Callable[[], AbstractAsyncContextManager[Pipeline]], int]


async def compare(folder: Path, peers_python: str) -> None:
    syncing = NatsServer(folder / "syncing", config=SYNCING)
    with NatsServer(folder / "plain") as server, syncing:
        url = server.url
        contenders: dict[str, Contender] = {
            "Guildry, typed async": (lambda: systems.guildry(url, systems.TYPED), 10_000),
            UNSYNCED: (lambda: systems.guildry(url, systems.ASYNC_SCRIPT), 6_000),
            "Guildry, sync script": (lambda: systems.guildry(url, systems.SYNC_SCRIPT), 4_000),
            "Guildry, one hot state key (one hop)": (
                lambda: systems.guildry(url, systems.COUNTER, 1),
                10_000,
            ),
            SYNCED: (
                lambda: systems.guildry(syncing.url, systems.ASYNC_SCRIPT, own_client=True),
                6_000,
            ),
            "nats-py floor": (lambda: systems.floor(url), 10_000),
            "FastStream, batches of 64": (lambda: systems.faststream(url, peers_python, 64), 3_000),
            "FastStream, batches of 1": (lambda: systems.faststream(url, peers_python, 1), 1_000),
            "Rustic AI": (lambda: systems.rustic(url, peers_python), 600),
        }

        async def take_turns(names: Iterable[str], rounds: int) -> dict[str, Figures]:
            measured: dict[str, list[Figures]] = {name: [] for name in names}
            for _ in range(rounds):
                for name, figures in measured.items():
                    start, count = contenders[name]
                    async with start() as pipeline:
                        figures.append(await measure(syncing.url if name == SYNCED else url, pipeline, count))
            return {
                name: Figures(*map(statistics.median, zip(*map(astuple, each), strict=True)))
                for name, each in measured.items()
            }

        report(await take_turns(contenders, ROUNDS))
        unsynced, synced = (await take_turns([UNSYNCED, SYNCED], SYNC_ROUNDS)).values()
    print(f"Hop rate with syncing against without: {synced.hops_per_s / unsynced.hops_per_s:.2f}")


def report(figures: dict[str, Figures]) -> None:
    print("| System | Worker CPU per hop, µs | Hops/s | p50 with one in flight, ms |\n|---|---|---|---|")
    for name, each in figures.items():
        print(f"| {name} | {each.cpu_us:,.0f} | {each.hops_per_s:,.0f} | {each.p50_ms:.2f} |")
    ours, hot = figures["Guildry, typed async"], figures["Guildry, one hot state key (one hop)"]
    faststream = [each for name, each in figures.items() if name.startswith("FastStream")]
    print(f"\nCPU per hop against FastStream's best: {ours.cpu_us / min(f.cpu_us for f in faststream):.2f}")
    print(f"CPU per hop against Rustic AI's: {ours.cpu_us / figures['Rustic AI'].cpu_us:.3f}")
    print(f"CPU per hop against the floor's: {ours.cpu_us / figures['nats-py floor'].cpu_us:.1f}")
    print(f"p50 against FastStream's best: {ours.p50_ms / min(f.p50_ms for f in faststream):.2f}")
    best_rate = max(f.hops_per_s for f in faststream)
    print(f"Hot key against FastStream's best hop rate: {hot.hops_per_s / best_rate:.2f}")
