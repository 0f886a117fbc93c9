"""A worker process from start to exit."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable

import structlog
import uvloop

from guildry.agents.loading import StartupError, start_handler
from guildry.durable.errors import StoreError, StoreLost
from guildry.durable.roster import ChangeRefused
from guildry.spec import WorkerConfig
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.store import open_guild
from guildry.util.collector import collect_less_often
from guildry.util.tasks import stop_tasks
from guildry.worker.logs import configure_logging, is_in_a_pod
from guildry.worker.loop import Worker
from guildry.worker.sidecar import Sidecar
from guildry.worker.telemetry import add_metrics, add_spans

_TERMINATION_LOG = "/dev/termination-log"
_STALL_MARGIN_S = 30

log = structlog.get_logger()


def run_worker(
    config: WorkerConfig,
    nats_url: str,
    health_port: int | None = None,
    on_ready: Callable[[], None] | None = None,
) -> int:
    configure_logging()

    def ready() -> None:
        collect_less_often()
        if on_ready is not None:
            on_ready()

    async def until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve(config, nats_url, stop, health_port, ready)

    try:
        uvloop.run(until_signalled())
    except (StartupError, StoreError) as error:
        reason = error.reason if isinstance(error, StartupError | ChangeRefused) else "NatsUnusable"
        outcome = "can't run" if config.agent.modular or isinstance(error, StoreLost) else "can't start"
        text = f"{reason}: agent {config.agent.name!r} {outcome}: {error}"
        print(text, file=sys.stderr)
        with contextlib.suppress(OSError), open(_TERMINATION_LOG, "r+") as status:
            status.write(text[:4000])
        return 2
    return 0


async def serve(
    config: WorkerConfig,
    nats_url: str,
    stop: asyncio.Event,
    health_port: int | None = None,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Works until `stop` is set, and then drains."""
    name = f"{config.namespace}/{config.guild}/{config.agent.id}"
    async with contextlib.AsyncExitStack() as cleanup:
        sidecar = Sidecar(
            nats_url, name, (config.agent.timeout_s or config.settings.run_timeout_s) + _STALL_MARGIN_S
        )
        sidecar.pages["/readyz"] = lambda: (503, "starting")
        await sidecar.start(health_port)
        cleanup.push_async_callback(sidecar.stop)
        if config.agent.modular is not None:
            from guildry.worker.modular.host import serve_modular

            await serve_modular(config, nats_url, stop, sidecar, on_ready)
            return

        async def start() -> Worker:
            handler = await start_handler(config)
            cleanup.push_async_callback(handler.close)
            bus = await Bus.connect(nats_url, name)
            cleanup.push_async_callback(bus.close)
            store = open_guild(bus, config.namespace, config.guild)
            cleanup.push_async_callback(store.close)
            worker = await Worker.create(store, handler)
            cleanup.push_async_callback(worker.close)
            sidecar.pulls = worker.pulls
            add_spans(worker, config)
            if health_port is not None:
                sidecar.pages["/metrics"] = add_metrics(worker, config, bus)
            if stop.is_set():  # the NATS client may have swallowed the cancellation
                raise asyncio.CancelledError
            await worker.start()
            sidecar.pages["/readyz"] = lambda: _readiness(worker, bus, stop)
            return worker

        stopping, starting = asyncio.create_task(stop.wait()), asyncio.create_task(start())
        cleanup.callback(stopping.cancel)
        try:
            await asyncio.wait([stopping, starting], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop_tasks([starting])
        if starting.cancelled():
            return
        worker = starting.result()
        # A pod's empty log looks like a fault, but on a laptop the line would be noise.
        (log.info if is_in_a_pod() else log.debug)("ready", agent=config.agent.id)
        if on_ready is not None:
            on_ready()
        failing = asyncio.create_task(worker.failure())
        cleanup.callback(failing.cancel)
        await asyncio.wait([stopping, failing], return_when=asyncio.FIRST_COMPLETED)
        if failing.done():
            failing.result()
        await worker.drain()


def _readiness(worker: Worker, bus: Bus, stop: asyncio.Event) -> tuple[int, str]:
    if stop.is_set():
        return 503, "draining"
    if not bus.is_connected:
        return 503, "not connected to NATS"
    return (503, paused) if (paused := worker.executor.paused) else (200, "ok")
