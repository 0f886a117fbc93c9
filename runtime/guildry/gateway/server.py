"""Serves a gateway on a socket."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import structlog
import uvicorn

from guildry.gateway.app import create_app
from guildry.gateway.service import Gateway

log = structlog.get_logger()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # whoever runs the gateway decides what a signal stops, and in which order


@contextlib.asynccontextmanager
async def serving(gateway: Gateway, listener: socket.socket, grace_s: int) -> AsyncIterator[None]:
    """On leaving, event streams end at once, since they resume. Other requests get `grace_s` to finish."""
    for reference in gateway.spec.secret_keys:
        if not gateway.access.secret(reference):
            missing = {"secret": reference.name, "key": reference.key}
            log.warning("a token or webhook is refused until its Secret exists", **missing)
    # Connections inherit this. Without it, each small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        create_app(gateway),
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        lifespan="on",
        timeout_keep_alive=75,  # longer than proxies keep an idle connection, so that they close first
        timeout_graceful_shutdown=grace_s,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started:
            if (await asyncio.wait([task], timeout=0.01))[0]:
                raise RuntimeError("the gateway did not start")
        yield
    finally:
        gateway.stopping.set()
        server.should_exit = True
        await task
        await gateway.close()
