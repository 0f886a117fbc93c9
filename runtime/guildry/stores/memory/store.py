"""One process's connection to a `MemoryServer`."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from guildry.durable import clock
from guildry.durable.errors import Interrupted, StoreError
from guildry.durable.fence import Fence
from guildry.durable.names import GuildNames, covers
from guildry.durable.store import EVERYTHING, PAGE, Entry, Extent, Log, OnDelivery, Queue, QueueConfig, Quota
from guildry.stores.memory.files import MemoryFiles
from guildry.stores.memory.server import MemoryServer, OpenPull, StoredLog, StoredQueue
from guildry.util.tasks import back_off

T = TypeVar("T")

_listener_numbers = itertools.count()


class Link:
    """The way between a process and the server. A subclass may delay what it carries, but keeps its order."""

    def to_server(self, arrive: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(arrive)

    def to_client(self, arrive: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(arrive)

    def heard_until(self) -> float:
        """All that the server sent before this time has arrived."""
        return clock.now()


class MemoryStore:
    """A `Store`."""

    def __init__(self, server: MemoryServer, link: Link | None = None) -> None:
        self.server = server
        self.names = GuildNames(server.names.namespace, server.names.name)
        self.messages, self.state, self.records = (_Log(self, each) for each in ("messages", "state", "runs"))
        self.files = MemoryFiles(server, self.call)
        self.generation = 1
        self._link = link or Link()
        self._connected = asyncio.Event()
        self._connected.set()
        self._unanswered: dict[Callable[[Any], None], None] = {}

    def disconnect(self) -> None:
        """What is on its way to this process is lost. What it has sent may still arrive."""
        self._connected.clear()
        self.generation += 1
        self.interrupt()

    def interrupt(self) -> None:
        """The requests that are under way get no answer, as when the server changes its leader."""
        unanswered, self._unanswered = self._unanswered, {}
        for on_answer in unanswered:
            on_answer(Interrupted("no answer came"))

    def reconnect(self) -> None:
        self.generation += 1
        self._connected.set()

    @property
    def epoch(self) -> int:
        return self.generation

    @property
    def is_connected(self) -> bool:
        return self._connected.is_set()

    @property
    def heard_until(self) -> float:
        return self._link.heard_until()

    def send(self, act: Callable[[], Any]) -> bool:
        if self.is_connected:
            self._link.to_server(act)
        return self.is_connected

    def answering(self, receive: Callable[..., None]) -> Callable[..., None]:
        """For the server to call. `receive` gets the arguments, unless this connection has ended by then."""
        generation = self.generation

        def arrive(*arguments: Any) -> None:
            if generation == self.generation and self.is_connected:
                receive(*arguments)

        return lambda *arguments: self._link.to_client(partial(arrive, *arguments))

    def ask(self, act: Callable[[], Any], on_answer: Callable[[Any], None]) -> None:
        """One try. `on_answer` gets the result, or a StoreError."""

        def receive(answer: Any) -> None:
            if on_answer in self._unanswered:
                del self._unanswered[on_answer]
                on_answer(answer)

        def serve(reply: Callable[[Any], None]) -> None:
            try:
                reply(act())
            except StoreError as error:
                reply(error)

        if self.send(partial(serve, self.answering(receive))):
            self._unanswered[on_answer] = None
        else:
            on_answer(Interrupted("there is no connection"))

    async def try_once(self, act: Callable[[], T], fence: Fence | None = None) -> T:
        while not self.is_connected:
            await self._connected.wait()
        if fence is not None:
            await fence.check()
        answered: asyncio.Future[T | StoreError] = asyncio.get_running_loop().create_future()
        self.ask(act, lambda answer: None if answered.done() else answered.set_result(answer))
        if isinstance(answer := await answered, StoreError):
            raise answer
        return answer

    async def call(self, act: Callable[[], T]) -> T:
        while True:
            try:
                return await self.try_once(act)
            except Interrupted:
                await back_off(0)

    async def shared(self) -> Log:
        return _Log(self, "shared")

    async def resolve(self, body: bytes) -> bytes:
        return body

    async def queues(self) -> list[Queue]:
        def states() -> list[Queue]:
            self.server.log("messages")
            return [queue.state() for queue in self.server.queues.values()]

        return await self.call(states)

    async def queue(self, name: str) -> Queue | None:
        return await self.call(lambda: queue.state() if (queue := self.server.queues.get(name)) else None)

    async def put_queue(self, config: QueueConfig) -> None:
        await self.call(lambda: self.server.put_queue(config))

    async def delete_queue(self, name: str) -> None:
        await self.call(lambda: self.server.queues.pop(name, None))

    async def open_feed(self, queue: str, on_delivery: OnDelivery, on_expiry: Callable[[], None]) -> "_Feed":
        return _Feed(self, queue, on_delivery, on_expiry)

    def on_queue(self, name: str, act: Callable[[StoredQueue], None]) -> bool:
        return self.send(lambda: act(queue) if (queue := self.server.queues.get(name)) else None)

    def acknowledge(self, receipt: str) -> None:
        name, sequence = receipt.split()
        self.on_queue(name, lambda queue: queue.acknowledge(int(sequence)))

    def hand_back(self, receipt: str, delay_s: float = 0) -> None:
        name, sequence = receipt.split()
        self.on_queue(name, lambda queue: queue.deliver_again(int(sequence), delay_s))

    def keep(self, receipt: str) -> None:
        name, sequence = receipt.split()
        self.on_queue(name, lambda queue: queue.deliver_again(int(sequence), queue.config.ack_wait_s))

    async def open_cursor(self, filters: list[str], after: int) -> "_Cursor":
        return _Cursor(self.messages, filters, after)

    def notify(self, subject: str, body: bytes = b"") -> None:
        self.send(lambda: self.server.notify(subject, body))

    async def listen(self, subject: str, on_notice: Callable[[str, bytes], None]) -> int:
        number = next(_listener_numbers)

        def receive(*notice: Any) -> None:
            if number in self.server.listeners:
                on_notice(*notice)

        self.server.listeners[number] = subject, lambda *notice: self.answering(receive)(*notice)
        return number

    async def stop_listening(self, listener: int) -> None:
        self.server.listeners.pop(listener, None)

    async def stored_bytes(self, exact_above: int = 0) -> int:
        return await self.messages.read(lambda log: sum(len(each.body) for each in log.entries.values()))

    async def quota(self) -> Quota:
        return Quota(await self.stored_bytes(), None)

    async def trim_blobs(self) -> None:
        """Every body is in its log."""

    async def create(self, replicas: int, after_loss: bool) -> bool:
        return await self.call(lambda: self.server.create(after_loss))

    async def open(self) -> None:
        await self.call(lambda: setattr(self.server, "is_open", True))

    async def stamps(self) -> dict[str, str]:
        return await self.call(lambda: dict(self.server.stamps))

    async def delete(self) -> None:
        await self.call(self.server.delete)


class _Log(Log):
    def __init__(self, store: MemoryStore, content: str) -> None:
        self._store = store
        self._stored = partial(store.server.log, content)

    async def read(self, act: Callable[[StoredLog], T]) -> T:
        return await self._store.call(lambda: act(self._stored()))

    async def put(
        self,
        subject: str,
        body: bytes,
        *,
        expected: int | None = None,
        guard: str | None = None,
        fence: Fence | None = None,
        ttl_s: float | None = None,
    ) -> int | None:
        for tries in itertools.count():
            try:
                sequence = await self._store.try_once(
                    lambda: self._stored().append(subject, body, expected, guard, ttl_s), fence
                )
            except Interrupted:
                await back_off(tries)
                continue
            # An earlier try may have been stored although its answer was lost.
            if sequence is None and tries and (last := await self.last(subject)) and last.body == body:
                return last.sequence
            return sequence
        raise AssertionError

    def offer(
        self, subject: str, body: bytes, guard: str, until: float, done: Callable[[bool], None]
    ) -> bool:
        if clock.now() > until:
            return False
        self._store.ask(
            lambda: self._stored().append(subject, body, None, guard, None),
            lambda answer: done(isinstance(answer, int)),
        )
        return True

    async def last(self, subject: str, resolve: bool = True) -> Entry | None:
        return await self.read(lambda log: log.last(subject))

    async def last_of(self, subjects: list[str]) -> list[Entry]:
        def visible(log: StoredLog) -> list[Entry]:
            latest = clock.now() - self._store.server.scan_lag_s
            return [entry for entry in map(log.last, subjects) if entry and entry.at <= latest]

        return await self.read(visible)

    async def next(self, subject: str, after: int, resolve: bool = False) -> Entry | None:
        return await self.read(lambda log: next(iter(log.after(subject, after)), None))

    async def at(self, sequence: int) -> Entry | None:
        return await self.read(lambda log: log.entries.get(sequence))

    async def first_since(self, at: float) -> Entry | None:
        return await self.read(
            lambda log: next((each for each in log.entries.values() if each.at >= at), None)
        )

    async def scan(
        self, subject: str, after: int = 0, since: float | None = None, resolve: bool = True, page: int = PAGE
    ) -> AsyncIterator[Entry]:
        earliest = since if since and not after else 0

        def visible(log: StoredLog) -> list[Entry]:
            latest = clock.now() - self._store.server.scan_lag_s
            return [each for each in log.after(subject, after) if earliest <= each.at <= latest][: page + 1]

        while True:
            entries = await self.read(visible)
            for entry in entries[:page]:
                yield entry
            if len(entries) <= page:
                return
            after = entries[page - 1].sequence

    async def subjects(self, subject: str) -> list[str]:
        return await self.read(
            lambda log: list(dict.fromkeys(each.subject for each in log.after(subject, 0)))
        )

    async def extent(self) -> Extent:
        return await self.read(StoredLog.extent)

    async def delete(self, sequence: int) -> None:
        await self.read(lambda log: log.delete(sequence))

    async def purge(self, subject: str | None = None, through: int | None = None) -> None:
        def remove(log: StoredLog) -> None:
            for entry in log.after(subject or EVERYTHING, 0):
                if through is None or entry.sequence <= through:
                    log.delete(entry.sequence)
            for queue in self._store.server.queues.values():
                queue.refresh()

        await self.read(remove)


class _Feed:
    def __init__(
        self, store: MemoryStore, queue: str, on_delivery: OnDelivery, on_expiry: Callable[[], None]
    ) -> None:
        self._store = store
        self._queue = queue
        self._callbacks = on_delivery, on_expiry
        self._is_open = True

    def ask(self, count: int) -> bool:
        store, generation = self._store, self._store.generation
        on_delivery, on_expiry = (store.answering(each) for each in self._callbacks)
        pull = OpenPull(
            count, on_delivery, on_expiry, lambda: self._is_open and generation == store.generation
        )
        return store.on_queue(self._queue, lambda queue: queue.pull(pull))

    async def close(self) -> None:
        self._is_open = False
        if self._store.is_connected:
            await self._store.call(lambda: None)  # its answer comes after every delivery


class _Cursor:
    def __init__(self, log: _Log, filters: list[str], after: int) -> None:
        self._log = log
        self._filters = filters
        self._after = after

    async def read(self) -> list[Entry]:
        entries = await self._log.read(lambda log: log.after(EVERYTHING, self._after))
        found = [entry for entry in entries if any(covers(each, entry.subject) for each in self._filters)][
            :PAGE
        ]
        self._after = found[-1].sequence if found else self._after
        return found
