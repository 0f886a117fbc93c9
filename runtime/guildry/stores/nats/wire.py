"""nats-py's client, with shorter paths for the frames of every hop.

This file alone touches nats-py's private members, and is why pyproject.toml holds it to one minor version.
"""

import asyncio
import math
import re
import time
from collections.abc import Callable

from msgspec import Struct
from nats import errors
from nats.aio.client import Client
from nats.protocol.parser import Parser

from guildry.util.logs import log

_HEADER_FRAMING = len("NATS/1.0\r\n\r\n")
_CONNECTED = Client.CONNECTED
_NO_STATUS = b"NATS/1.0\r\n"
_HEADER = re.compile(r"\n([^:\r]+): *([^\r]*)")
_GRACE_S = 0.5  # past a fence, for the turn of the loop between a write and its sending


class Received(Struct, gc=False):
    subject: str
    reply: str
    data: bytes
    headers: dict[str, str] | None  # not read for a message with a reply subject, such as a delivery


Listener = Callable[[Received], None]


class Wire(Client):
    def __init__(self, on_dropped: Callable[[], None]) -> None:
        """`on_dropped` is told when unsent publishes are dropped because one of them has passed its fence."""
        super().__init__()
        self._on_dropped = on_dropped
        self._send_by = math.inf  # the earliest fence of what is unsent
        self._listeners: dict[str, Listener] = {}
        self._frames = bytearray()
        self._ps = _Reader(self)

    async def _process_connect_init(self) -> None:
        await super()._process_connect_init()
        # nats-py doesn't tell its protocol of TLS, and asyncio then logs a warning at each close.
        if self._transport_encrypted and (writer := getattr(self._transport, "_io_writer", None)):
            writer.transport.get_protocol()._over_ssl = True
        assert self._transport is not None
        send = self._transport.writelines
        self._transport.writelines = lambda payload: send(self._in_time(payload))  # type: ignore[method-assign]

    def _in_time(self, unsent: list[bytes]) -> list[bytes]:
        """The last look at fences, since a process may be paused between a write and its sending."""
        send_by, self._send_by = self._send_by, math.inf
        if time.time() <= send_by + _GRACE_S:
            return unsent
        asyncio.get_running_loop().call_soon(self._on_dropped)
        return [each for each in unsent if not isinstance(each, bytearray)]  # the client's own commands

    def write(
        self, subject: str, body: bytes, reply: str = "", headers: str = "", until: float = math.inf
    ) -> None:
        """Publishes without checking the text. `headers` is whole lines, each ending in CRLF."""
        if self._status != _CONNECTED:
            raise errors.ConnectionClosedError
        if (size := len(body)) > self._max_payload:
            raise errors.MaxPayloadError
        if headers:
            skip = len(headers.encode()) + _HEADER_FRAMING
            head = f"HPUB {subject} {reply} {skip} {skip + size}\r\nNATS/1.0\r\n{headers}\r\n"
        else:
            head = f"PUB {subject} {reply} {size}\r\n"
        if not self._pending or self._pending[-1] is not self._frames:
            self._start_frames()
        frames = self._frames
        frames += head.encode()
        frames += body
        frames += b"\r\n"
        if until < self._send_by:
            self._send_by = until

    def acknowledge(self, receipt: str) -> None:
        """Does nothing without a connection."""
        if not self._pending or self._pending[-1] is not self._frames:
            if self._status != _CONNECTED:
                return
            self._start_frames()
        self._frames += f"PUB {receipt} 0\r\n\r\n".encode()

    def _start_frames(self) -> None:
        """One buffer for all that a turn of the loop publishes, in line with the client's own commands."""
        self._frames = bytearray()
        self._pending.append(self._frames)  # type: ignore[arg-type]
        self._pending_data_size += 1  # with no limit set, nats-py only asks whether it is zero
        if self._flush_queue is not None and self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.get_running_loop().create_future())

    def discard_unsent(self) -> None:
        self._pending, self._pending_data_size = [], 0

    async def listen(self, subject: str, listener: Listener) -> str:
        """The listener is called as each message is read, with no queue in between."""
        self._sid += 1
        self._listeners[sid := str(self._sid)] = listener
        await self._command(f"SUB {subject} {sid}")
        return sid

    async def stop_listening(self, sid: str, drain: bool) -> None:
        try:
            await self._command(f"UNSUB {sid}")
            for _ in range(2 * drain):  # the first PING overtakes the UNSUB, which waits for the flusher
                await self.flush()
        finally:
            self._listeners.pop(sid, None)

    async def _command(self, line: str) -> None:
        if self._status != _CONNECTED:
            raise errors.ConnectionClosedError
        await self._send_command(f"{line}\r\n".encode())
        await self._flush_pending()


class _Reader(Parser):
    """Cuts messages straight out of what was read, and leaves the other frames to nats-py."""

    nc: Wire

    def reset(self) -> None:
        super().reset()
        self._unfinished = bytearray()
        self._needed = 0

    async def parse(self, data: bytes = b"") -> None:
        if self._unfinished:
            self._unfinished += data
            if len(self._unfinished) < self._needed:
                return
            data = bytes(self._unfinished)
        wire, listeners, at, needed, size = self.nc, self.nc._listeners, 0, 0, len(data)
        while (line_end := data.find(b"\r\n", at)) >= 0:
            start = body = line_end + 2
            match data[at:line_end].decode("utf-8", "replace").split(" "):
                case "MSG", subject, sid, length:
                    reply = ""
                case "HMSG", subject, sid, reply, skip, length:
                    body += int(skip)
                case "MSG", subject, sid, reply, length:
                    pass
                case "HMSG", subject, sid, skip, length:
                    body, reply = body + int(skip), ""
                case _:
                    await super().parse(data[at:start])
                    at = start
                    continue
            if (end := start + int(length)) + 2 > size:
                needed = end + 2 - at
                break
            at = end + 2
            if sid not in listeners:
                await wire._process_msg(
                    int(sid), subject.encode(), reply.encode(), data[body:end], data[start:body]
                )
                continue
            try:
                if reply or body == start:
                    headers = None
                elif data.startswith(_NO_STATUS, start):  # as on each entry of a page
                    headers = dict(_HEADER.findall(data[start:body].decode("utf-8", "replace")))
                else:
                    headers = await wire._process_headers(data[start:body])
                listeners[sid](Received(subject, reply, data[body:end], headers))
            except Exception:  # it would end the client's read loop
                log.exception("a message from NATS can't be read")
        self._unfinished, self._needed = bytearray(data[at:]), needed
