"""A connection to NATS that outlives any outage."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import itertools
import math
import os
import secrets
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from nats import errors as nats_errors

from guildry.core.codec import from_json, to_json
from guildry.core.message import JsonDict
from guildry.durable.errors import Interrupted, StoreError
from guildry.durable.store import LARGEST_INLINE_BYTES, MOST_BYTES_ASKED
from guildry.stores.nats import errors, pauses
from guildry.stores.nats.errors import JetStreamError
from guildry.stores.nats.wire import Listener, Received, Wire
from guildry.util.logs import log
from guildry.util.tasks import back_off, stop_tasks

# Earlier 2.12 releases refuse overlapping subscriptions, deadlock under load, or lose consumers.
MINIMUM_SERVER = (2, 12, 6)
REPLACED = "replaced"  # a notice
REQUEST_TIMEOUT_S = 5.0
JWT_USER = "jwt"  # in a URL: the password is a bearer JWT

_PASSING = (errors.TEMPORARILY_UNAVAILABLE, errors.STREAM_OFFLINE, errors.CONSUMER_OFFLINE)

OnAnswer = Callable[[bytes | Interrupted], object]


def without_credentials(url: str) -> str:
    return ",".join(each.rpartition("@")[2] for each in url.split(","))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


class Bus:
    """Each outage gets a new client. nats-py's own reconnect would send what it buffered however late,
    behind the back of the fences, and it gives up for good after some errors."""

    def __init__(self, url: str, name: str, ca: str | None) -> None:
        self.url = url
        self.name = name
        self.ca = ca
        self.client = Wire(self._on_dropped)
        self.generation = 0  # counts connections: what the server held for an earlier one is gone
        # All that the server sent before this time has been read. A paused process falls behind.
        self.heard_until = 0.0
        self._connected = asyncio.Event()
        self._lost = asyncio.Event()
        self._reading = asyncio.Semaphore(MOST_BYTES_ASKED // LARGEST_INLINE_BYTES)
        self._inbox = f"_INBOX.{secrets.token_hex(8)}."
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[OnAnswer, float]] = {}
        self._listeners: dict[int, tuple[str, Listener]] = {0: (self._inbox + "*", self._on_reply)}
        self._subscriptions: dict[int, tuple[Wire, str]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._last_error: Exception | None = None
        next(self._numbers)
        self.pauses = pauses.Pauses()
        self._listeners[next(self._numbers)] = pauses.SUBJECT, self.pauses.on_notice
        self.replacements = 0  # of any guild's data, as far as this connection has heard
        self._listeners[next(self._numbers)] = f"guildry-notice.*.{REPLACED}", self._on_replacement

    def _on_replacement(self, _: Received) -> None:
        self.replacements += 1

    @classmethod
    async def connect(
        cls, url: str, name: str = "guildry", wait_s: float | None = None, ca: str | None = None
    ) -> Bus:
        """`url` may list servers with commas. `ca`, or GUILDRY_NATS_CA, is a PEM text to trust for TLS."""
        bus = cls(url, name, ca or os.environ.get("GUILDRY_NATS_CA") or None)
        try:
            async with asyncio.timeout(wait_s):
                await bus._dial()
        except TimeoutError:
            cause = bus._last_error or "no answer"
            raise StoreError(f"can't connect to NATS at {without_credentials(url)}: {cause}") from None
        said = bus.client.connected_server_version
        if (version := (said.major, said.minor, said.patch)) < MINIMUM_SERVER:
            await bus.close()
            raise StoreError(
                f"NATS at {without_credentials(url)} is version {dotted(version)}, with which guilds "
                f"fail. Upgrade it to {dotted(MINIMUM_SERVER)} or later"
            )
        bus._tasks = [asyncio.create_task(job()) for job in (bus._redial, bus._listen_for_life, bus._expire)]
        return bus

    @property
    def is_connected(self) -> bool:
        return self.client.is_connected

    @property
    def epoch(self) -> int:
        """It changes whenever a stream may have been replaced."""
        return self.generation + self.replacements  # a notice may be lost with a connection

    async def connected(self) -> Wire:
        while not self.client.is_connected:
            self._connected.clear()
            await self._connected.wait()
        return self.client

    async def close(self) -> None:
        await stop_tasks(self._tasks)
        await _hang_up(self.client)

    def new_inbox(self) -> str:
        return f"{self._inbox}s.{next(self._numbers)}"

    async def subscribe(self, subject: str, listener: Listener) -> int:
        """Lasts through reconnects, but misses what was sent meanwhile."""
        client = await self.connected()
        number = next(self._numbers)
        self._listeners[number] = subject, listener
        with contextlib.suppress(nats_errors.Error):
            self._subscriptions[number] = client, await client.listen(subject, listener)
        return number

    async def unsubscribe(self, number: int, drain: bool = False) -> None:
        """With `drain`, the listener first gets what the server has already sent."""
        self._listeners.pop(number, None)
        if number in self._subscriptions:
            client, subscription = self._subscriptions.pop(number)
            with contextlib.suppress(nats_errors.Error, TimeoutError):
                async with asyncio.timeout(2):
                    await client.stop_listening(subscription, drain)

    def send(self, subject: str, body: bytes = b"", reply: str = "", headers: str = "") -> bool:
        """At most once."""
        try:
            self.client.write(subject, body, reply, headers)
        except nats_errors.Error:
            return False
        return True

    def ask(
        self, subject: str, body: bytes, headers: str, on_answer: OnAnswer, until: float = math.inf
    ) -> None:
        """One try, now or not at all: it never waits for a connection. `until` is its fence."""
        reply = f"{self._inbox}{next(self._numbers)}"
        try:
            self.client.write(subject, body, reply, headers, until)
        except nats_errors.Error as error:
            on_answer(Interrupted(str(error)))
        else:
            self._waiting[reply] = on_answer, time.monotonic() + REQUEST_TIMEOUT_S

    async def request(self, subject: str, body: bytes = b"", headers: str = "") -> bytes:
        """Like `ask`."""
        return await answer_to(partial(self.ask, subject, body, headers))

    async def api(self, operation: str, request: JsonDict | None = None) -> JsonDict:
        """A JetStream API call, repeated until it is answered."""
        body = to_json(request) if request is not None else b""
        for tries in itertools.count():
            await self.connected()
            try:
                response: JsonDict = from_json(await self.request(f"$JS.API.{operation}", body))
            except Interrupted as interruption:
                problem = str(interruption)
            else:
                if (error := response.get("error")) is None:
                    return response
                problem = error.get("description", "")
                if error.get("err_code") not in _PASSING:
                    raise errors.refusal(error.get("err_code", 0), problem)
            if tries % 30 == 8:
                log.warning("waiting for JetStream", cause=problem)
            await back_off(tries)
        raise AssertionError

    async def stored_message(self, stream: str, request: JsonDict) -> JsonDict | None:
        """From the stream's leader, with its `data` as bytes."""
        try:
            async with self._reading:
                found: JsonDict = (await self.api(f"STREAM.MSG.GET.{stream}", request))["message"]
        except JetStreamError as error:
            if error.code == errors.NO_MESSAGE_FOUND:
                return None
            raise
        return found | {"data": base64.b64decode(found.get("data", ""))}

    def _on_reply(self, message: Received) -> None:
        if (waiting := self._waiting.pop(message.subject, None)) is None:
            return
        if message.headers and message.headers.get("Status") == "503":
            waiting[0](Interrupted("no stream answers: the guild is gone, or JetStream is off or starting"))
        else:
            waiting[0](message.data)

    def _on_dropped(self) -> None:
        self._interrupt("a write waited too long")

    def _interrupt(self, cause: str, due_by: float = float("inf")) -> None:
        for reply in [reply for reply, (_, due) in self._waiting.items() if due <= due_by]:
            self._waiting.pop(reply)[0](Interrupted(cause))

    async def _dial(self) -> None:
        servers = [
            each.strip() if "://" in each else f"nats://{each.strip()}" for each in self.url.split(",")
        ]
        try:
            if not all(urlsplit(each).hostname and urlsplit(each).port != 0 for each in servers):
                raise ValueError
        except ValueError:
            raise StoreError(
                f"{without_credentials(self.url)!r} is not a NATS URL like nats://host:4222"
            ) from None
        for tries in itertools.count():
            client, began = Wire(self._on_dropped), time.time()
            try:
                await self._open(client, servers[tries % len(servers)])
            except (nats_errors.Error, OSError) as error:
                self._last_error = error if str(error) else self._last_error
                await _hang_up(client)
                if tries % 30 == 8:
                    log.warning("waiting for NATS", url=without_credentials(self.url), cause=str(error))
                await back_off(tries)
            except BaseException:
                await _hang_up(client)
                raise
            else:
                self.client, self.heard_until = client, began
                self.generation += 1
                self._connected.set()
                return

    async def _open(self, client: Wire, server: str) -> None:
        async def on_closed() -> None:
            if client is self.client:
                self._lost.set()

        async def on_error(error: Exception) -> None:
            log.debug("NATS error", cause=str(error))
            if isinstance(error, OSError | nats_errors.UnexpectedEOF):
                # nats-py is about to close, and would fail halfway by writing this to the dead socket.
                client.discard_unsent()

        options: dict[str, Any] = {}
        if self.ca:
            options["tls"] = ssl.create_default_context(cadata=self.ca)
        if (login := urlsplit(server)).username == JWT_USER:
            options["user_jwt_cb"] = (login.password or "").encode
            options["signature_cb"] = lambda nonce: b""  # a bearer proves nothing more
        elif login.username and login.password is not None:  # nats-py would leave %40 as it is
            options |= {"user": unquote(login.username), "password": unquote(login.password)}
        await client.connect(
            server,
            name=self.name,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            connect_timeout=5,
            pending_size=0,
            skip_subject_validation=True,
            closed_cb=on_closed,
            error_cb=on_error,
            **options,
        )
        for number, (subject, listener) in list(self._listeners.items()):
            self._subscriptions[number] = client, await client.listen(subject, listener)

    async def _redial(self) -> None:
        while True:
            await self._lost.wait()
            self._interrupt("the connection to NATS was lost")
            await _hang_up(self.client)
            await self._dial()
            self._lost.clear()
            log.info("reconnected to NATS", client=self.name)

    async def _listen_for_life(self) -> None:
        """A round trip a second moves `heard_until`, and finds a server that vanished without a word."""
        silent = 0
        while True:
            client, began = await self.connected(), time.time()
            try:
                await client.flush(timeout=5)
            except (nats_errors.Error, OSError):
                silent += 1
                if silent >= 3 and client is self.client:
                    silent = 0
                    self._lost.set()
            else:
                silent = 0
                self.heard_until = began
            await asyncio.sleep(1)

    async def _expire(self) -> None:
        """One sweep for all requests, since a timer each would cost as much as the request."""
        while True:
            await asyncio.sleep(0.5)
            self._interrupt("NATS did not answer in time", time.monotonic())
            if not self.client.is_connected:  # in case nats-py closed without calling back
                self._lost.set()


async def answer_to(ask: Callable[[OnAnswer], None]) -> bytes:
    answered: asyncio.Future[bytes | Interrupted] = asyncio.get_running_loop().create_future()

    def settle(answer: bytes | Interrupted) -> None:
        if not answered.done():
            answered.set_result(answer)

    ask(settle)
    if isinstance(answer := await answered, Interrupted):
        raise answer
    return answer


async def _hang_up(client: Wire) -> None:
    with contextlib.suppress(nats_errors.Error, OSError, AssertionError, AttributeError):
        await asyncio.wait_for(client.close(), 2)
