"""A loopback port that leads to a pod, through the API server."""

import asyncio
import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from kubernetes import client, stream
from kubernetes.client.exceptions import ApiException

from guildry.runs.client import GuildNotFound

RESTART_S = 120


class PodUnavailable(GuildNotFound):
    """It may be restarting."""


class PortForward:
    """Each connection looks for a pod anew, so a client that reconnects outlives a pod's restart."""

    def __init__(self, configuration: Any, namespace: str, find_pod: Callable[[], tuple[str, int]]) -> None:
        self._configuration = configuration
        self._namespace = namespace
        self._find_pod = find_pod
        self._relays: set[asyncio.Task[None]] = set()
        self._last_problem = ""

    async def __aenter__(self) -> int:
        # The first tunnel is opened now, so that a refusal is reported as what it is.
        self._spare: socket.socket | None = await self._first_tunnel()
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        return int(self._server.sockets[0].getsockname()[1])

    async def __aexit__(self, *exception: object) -> None:
        self._server.close()
        if self._spare is not None:
            self._spare.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _first_tunnel(self) -> socket.socket:
        deadline = time.monotonic() + RESTART_S
        while True:
            try:
                return await asyncio.to_thread(self._open_tunnel)
            except PodUnavailable as error:
                if time.monotonic() > deadline:
                    raise
                self._warn(f"{error}; waiting up to {RESTART_S} s")
            await asyncio.sleep(0.5)

    def _warn(self, problem: str) -> None:
        if self._last_problem != problem:
            self._last_problem = problem
            print(f"warning: {problem}", file=sys.stderr)

    def _open_tunnel(self) -> socket.socket:
        pod, port = self._find_pod()
        api = client.CoreV1Api(client.ApiClient(self._configuration))  # its own, as the call patches it
        try:
            tunnel = stream.portforward(
                api.connect_get_namespaced_pod_portforward, pod, self._namespace, ports=str(port)
            )
        except ApiException as error:
            cause = str(error.reason).partition(" -+-+- ")[0]
            problem = f"can't forward a port to pod {self._namespace}/{pod}: {cause}"
            if "403" in cause:
                raise GuildNotFound(
                    f"{problem}. You need `get` and `create` on pods/portforward there."
                ) from None
            raise PodUnavailable(problem) from None
        end = socket.socket(fileno=os.dup(tunnel.socket(port).fileno()))
        tunnel.close()
        return end

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            tunnel, self._spare = self._spare, None
            try:
                tunnel = tunnel or await asyncio.to_thread(self._open_tunnel)
            except GuildNotFound as error:
                self._warn(str(error))
                return
            from_pod, to_pod = await asyncio.open_connection(sock=tunnel)
            await asyncio.gather(_copy(reader, to_pod), _copy(from_pod, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (data := await reader.read(2**18)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
