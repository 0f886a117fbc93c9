"""The only code that takes messages from a queue and acknowledges them. It asks for as many as have room."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from guildry.core.message import Message
from guildry.durable import clock
from guildry.durable.errors import StoreError
from guildry.durable.fence import Fence, lease_s
from guildry.durable.messages import read_message
from guildry.durable.queues import ACK_WAIT_S, HEARTBEAT_S
from guildry.durable.store import LARGEST_INLINE_BYTES, MOST_BYTES_ASKED, POINTER, PULL_LIFE_S, Feed
from guildry.util.tasks import stop_tasks

if TYPE_CHECKING:
    from guildry.durable.guild_store import GuildStore


# A queue's new leader may miss heartbeats, but it redelivers only ACK_WAIT_S after the delivery, give or take
# a second. A worker that is in touch got the message within half of ACK_WAIT_S.
_SOLE_HOLDER_S = ACK_WAIT_S / 2 - 1


class Input(Protocol):
    """A stored message that is to be handled."""

    count: int  # how often it has been delivered
    stored_at: float

    def first_try(self) -> Callable[[], bool] | None:
        """For the message's first execution, a test of whether it is still the only one. Else None."""

    async def read(self) -> Message: ...


class Arrival(Struct, frozen=True, gc=False):
    """How the process stood when a burst of messages came. Noting that once for all of them is cheaper."""

    at: float  # on the monotonic clock
    lease: int
    heard_until: float
    may_commit_until: float  # without a look at the queue: see `Fence`
    counts_truly_after: float  # the sequence above which a delivery that is numbered 1 is the first


class Delivery(Struct, eq=False):
    """A message that this process holds until it calls `ack` or `nak`."""

    _pull: Pull
    subject: str
    body: bytes
    receipt: str
    count: int
    sequence: int
    stored_at: float
    arrival: Arrival
    lease: int
    _is_untried: bool
    is_repeated: bool = False  # delivered again while this process held it
    _fence: Fence | None = None

    @property
    def fence(self) -> Fence:
        if self._fence is None:
            pull = self._pull
            # Not a method of its own: that cycle would leave each delivery to the garbage collector.
            is_unfinished = partial(pull.is_unacknowledged, self.sequence)
            self._fence = Fence(self.arrival.heard_until, pull.store.min_age_s, is_unfinished)
        return self._fence

    async def read(self) -> Message:
        body = self.body
        return read_message(
            await self._pull.store.backend.resolve(body) if body.startswith(POINTER) else body
        )

    def first_try(self) -> Callable[[], bool] | None:
        was_untried, self._is_untried = self._is_untried, False
        return self._is_ours_alone if was_untried else None

    def _is_ours_alone(self) -> bool:
        is_fresh = clock.monotonic() - self.arrival.at < _SOLE_HOLDER_S
        return is_fresh and not (self.is_repeated or self.has_lapsed)

    def ack(self) -> None:
        """Unconfirmed: if it is lost, the redelivery finds the commit and acknowledges again."""
        pull = self._pull
        pull.store.backend.acknowledge(self.receipt)
        pull.answered += 1
        pull.forget(self)

    @property
    def has_lapsed(self) -> bool:
        """Whether its heartbeats have had a gap, so that another replica may hold it too."""
        return self.lease != self._pull.lease

    def forget(self) -> None:
        """Leaves it to time out. A `nak` would also take it from a replica that has it by now."""
        self._pull.forget(self)

    def nak(self, delay_s: float = 0) -> None:
        self._pull.store.backend.hand_back(self.receipt, delay_s)
        self._pull.answered += 1
        self._pull.forget(self)


class Pull:
    def __init__(
        self, store: GuildStore, agent_id: str, lane: str, receive: Callable[[Delivery], None], window: int
    ) -> None:
        self.store = store
        self.queue = store.names.consumer(agent_id, lane)
        self.window = window  # the most messages to hold or have on order
        self.waiting = 0  # of those held, how many the window doesn't count
        self.held: dict[int, Delivery] = {}
        # False once a delivery is lost, or goes to another replica. Whoever relies on it resets it.
        self.has_had_all = True
        self.last_number = 0
        self.answered = 0
        self._pauses = 0  # of this process, long enough for what it holds to time out
        self._beat_at = clock.monotonic()
        self._receive = receive
        self._backend = store.backend
        self._orders: deque[list[float]] = deque()  # open requests: messages still due, and expiry
        self._on_order = 0
        self._largest = LARGEST_INLINE_BYTES  # of recent bodies: it shrinks with each filled request
        self._generation = 0
        self._connected_at = -1, 0  # a connection's generation, and the last sequence stored before it
        self._arrival: Arrival | None = None
        self._wanted = asyncio.Event()
        self._feed: Feed | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def lease(self) -> int:
        """A number that changes at each reconnection or long pause, when held messages may time out."""
        return self._backend.generation + self._pauses

    def _note_arrival(self) -> Arrival:
        """It stands for one turn of the loop. A pause in that turn only makes its messages seem older."""
        backend, now = self._backend, clock.monotonic()
        generation, last_stored = self._connected_at
        # A server that restarts may forget its deliveries, and a message that lay unread through a pause
        # may have gone to another replica since.
        is_in_touch = max(clock.now() - backend.heard_until, now - self._beat_at) < ACK_WAIT_S / 2
        counts_truly_after = last_stored if is_in_touch and generation == backend.generation else math.inf
        until = backend.heard_until + lease_s(self.store.min_age_s)
        self._arrival = Arrival(now, self.lease, backend.heard_until, until, counts_truly_after)
        asyncio.get_running_loop().call_soon(setattr, self, "_arrival", None)
        return self._arrival

    async def _note_connection(self) -> None:
        generation = self._backend.generation
        self._connected_at = generation, await self._backend.messages.last_sequence()

    async def start(self) -> None:
        await self._note_connection()
        self._feed = await self._backend.open_feed(self.queue, self._on_delivery, self._on_expiry)
        self._top_up()
        self._task = asyncio.create_task(self._keep_standing())

    async def stop(self) -> None:
        """Nothing is received after this returns. What is held can still be answered."""
        await stop_tasks([self._task])
        if self._feed is not None:
            await self._feed.close()

    def resize(self, window: int) -> None:
        grew, self.window = window > self.window, window
        if grew:
            self._wanted.set()

    def exempt(self, waiting: int) -> None:
        grew, self.waiting = waiting > self.waiting, waiting
        if grew:
            self._wanted.set()

    def forget(self, delivery: Delivery) -> None:
        """Makes room for another. The message gets no more heartbeats."""
        self.held.pop(delivery.sequence, None)
        self._wanted.set()

    def heartbeat(self, keep: Callable[[str], None]) -> None:
        """Call it every `HEARTBEAT_S`, from any thread."""
        last_beat, self._beat_at = self._beat_at, clock.monotonic()
        self._pauses += self._beat_at - last_beat > ACK_WAIT_S - HEARTBEAT_S
        for delivery in self.held.copy().values():
            keep(delivery.receipt)

    async def is_unacknowledged(self, sequence: int) -> bool:
        queue = await self._backend.queue(self.queue)
        return queue is not None and queue.floor < sequence

    def _on_expiry(self) -> None:
        if self._orders:
            self._on_order -= int(self._orders.popleft()[0])
            self._wanted.set()

    def _on_delivery(
        self, subject: str, body: bytes, receipt: str, count: int, sequence: int, number: int, at: float
    ) -> None:
        if self._orders:
            self._on_order -= 1
            order = self._orders[0]
            order[0] = still_due = order[0] - 1
            if not still_due:
                self._orders.popleft()
                self._largest -= self._largest // 4
                self._wanted.set()
        if len(body) > self._largest:
            self._largest = len(body)
        if number != self.last_number + 1:
            self.has_had_all = False
        self.last_number = number
        if sequence in self.held:  # redelivered after a restart or a stall, and already under way
            earlier = self.held[sequence]
            earlier.receipt, earlier.lease = receipt, self.lease
            earlier.is_repeated = True
            self._wanted.set()
            return
        arrival = self._arrival or self._note_arrival()
        is_untried = count == 1 and sequence > arrival.counts_truly_after
        delivery = self.held[sequence] = Delivery(
            self, subject, body, receipt, count, sequence, at, arrival, arrival.lease, is_untried
        )
        self._receive(delivery)

    async def _keep_standing(self) -> None:
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer
            self._wanted.set()
            timer = loop.call_later(0.25, tick)

        timer = loop.call_later(0.25, tick)
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                self._top_up()
                if self._connected_at[0] != self._backend.generation:
                    with contextlib.suppress(StoreError):
                        await self._note_connection()
        finally:
            timer.cancel()

    def _top_up(self) -> None:
        orders, now = self._orders, clock.monotonic()
        if self._generation != self._backend.generation:
            self._generation, self._on_order = self._backend.generation, 0
            orders.clear()
        while orders and orders[0][1] < now:
            self._on_order -= int(orders.popleft()[0])
        busy = max(len(self.held) - self.waiting, 0)
        room = min(self.window - busy, MOST_BYTES_ASKED // self._largest + 1) - self._on_order
        # While plenty is on order, waiting for more room saves requests.
        if room <= 0 or room < self._on_order:
            return
        if self._feed is not None and self._feed.ask(room):
            orders.append([room, now + PULL_LIFE_S + 0.5])
            self._on_order += room
