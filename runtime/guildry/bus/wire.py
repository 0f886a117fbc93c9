"""nats-py's client, with shorter paths for the frames of every hop.

This file alone touches nats-py's private members, and is why pyproject.toml holds it to one minor version.
"""

import asyncio
from collections.abc import Callable

import structlog
from msgspec import Struct
from nats import errors
from nats.aio.client import Client
from nats.aio.subscription import Subscription

log = structlog.get_logger()


class Received(Struct, gc=False):
    subject: str
    reply: str
    data: bytes
    headers: dict[str, str] | None  # not read for a message with a reply subject, such as a delivery


Listener = Callable[[Received], None]


class Wire(Client):
    def __init__(self) -> None:
        super().__init__()
        self._listeners: dict[int, Listener] = {}
        self._frames = bytearray()

    def write(self, subject: str, body: bytes, reply: str = "", headers: str = "") -> None:
        """Publishes without checking the text. `headers` is whole lines, each ending in CRLF."""
        if self._status != Client.CONNECTED:
            raise errors.ConnectionClosedError
        if (size := len(body)) > self._max_payload:
            raise errors.MaxPayloadError
        if headers:
            skip = len(headers.encode()) + len("NATS/1.0\r\n\r\n")
            head = f"HPUB {subject} {reply} {skip} {skip + size}\r\nNATS/1.0\r\n{headers}\r\n"
        else:
            head = f"PUB {subject} {reply} {size}\r\n"
        # One buffer for all that a turn of the loop publishes, in line with the client's own commands.
        if not self._pending or self._pending[-1] is not self._frames:
            self._frames = bytearray()
            self._pending.append(self._frames)  # type: ignore[arg-type]
            if self._flush_queue is not None and self._flush_queue.empty():
                self._flush_queue.put_nowait(asyncio.get_running_loop().create_future())
        frame = b"%b%b\r\n" % (head.encode(), body)
        self._frames += frame
        self._pending_data_size += len(frame)

    def discard_unsent(self) -> None:
        self._pending, self._pending_data_size = [], 0

    async def listen(self, subject: str, listener: Listener) -> Subscription:
        """The listener is called as each message is read, with no queue in between."""
        self._listeners[self._sid + 1] = listener
        return await self.subscribe(subject)

    async def stop_listening(self, subscription: Subscription, drain: bool) -> None:
        try:
            await subscription.unsubscribe()
            for _ in range(2 * drain):  # the first PING overtakes the UNSUB, which waits for the flusher
                await self.flush()
        finally:
            self._listeners.pop(subscription._id, None)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if (listener := self._listeners.get(sid)) is None:
            await super()._process_msg(sid, subject, reply, data, headers)
            return
        try:
            fields = await self._process_headers(headers) if headers and not reply else None
            listener(Received(subject.decode(), reply.decode(), data, fields))
        except Exception:  # it would end the client's read loop
            log.exception("a message from NATS can't be read")
