"""Handles a stateful agent's messages: each key's in order on one replica at a time, and keys side by side.

Replicas share one consumer, so a key's messages are spread over them. Each replica therefore also reads what
the others were given, and starts a message only when the earlier ones of its key are committed. A replica
that has had every delivery itself reads nothing more. The ledger's compare-and-set remains as the fence.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial

import structlog

from guildry.agents.invocation import Handler
from guildry.core.codec import UnreadableRecord
from guildry.core.ids import derive_id
from guildry.core.message import Message
from guildry.durable import clock
from guildry.durable.errors import BlobMissing, StoreError, Superseded
from guildry.durable.guild_store import GuildStore
from guildry.durable.ledger import Job, Loaded, Step
from guildry.durable.messages import read_message
from guildry.durable.names import URGENT
from guildry.durable.pull import Delivery, Input, Pull
from guildry.durable.queue_reader import QueueReader
from guildry.durable.queues import ACK_WAIT_S
from guildry.durable.roster import settle_other_versions
from guildry.durable.storage import state_key
from guildry.durable.store import POINTER
from guildry.util.tasks import stop_tasks
from guildry.worker.execution import SUSPECT_DELIVERY, Executor
from guildry.worker.failures import hand_back
from guildry.worker.handler_coroutine import HandlerCoroutine
from guildry.worker.key_order import KeyOrder, Turn
from guildry.worker.lines import Lines
from guildry.worker.peers import Notice, Peers

# A replica looks this far past the messages that wait for their key, to find those of other keys.
MOST_WAITING_BYTES = 2**25
_POLL_S = 0.25
_LINGER_S = 0.002  # a busy key waits this long for a message whose commit would clear the last one
_LOOP_PASSES_TO_SEND = 4  # a commit's messages need this many to reach the socket
_MOST_REMEMBERED = 100_000
_SMALL_BYTES, _MOST_KEPT = 4096, 16_384
_MOST_PARSED = 512  # of the small messages that wait, so that they needn't be parsed twice

# From a message's subject, sequence and content to its turn, or None if it doesn't use state.
TurnOf = Callable[[str, int, Message], Turn | None]

log = structlog.get_logger()


class KeyQueues:
    def __init__(
        self,
        store: GuildStore,
        handler: Handler,
        executor: Executor,
        pulls: list[Pull],
        turn_of: TurnOf,
        serve_without_state: Callable[[Delivery], None],
    ) -> None:
        self._store = store
        self._handler = handler
        self._agent = agent = handler.config.agent
        self._state_ttl_s = agent.state_ttl_s
        self._executor = executor
        self._pulls = pulls
        self._turn_of = turn_of
        self._serve_without_state = serve_without_state
        self._lines = Lines(store, handler.config, executor)
        self._order = KeyOrder()
        aside = [handler.config.revision or ""] if handler.config.aside else []
        self._reader = QueueReader(store, agent.id, *aside)
        self.peers = Peers(store, derive_id(agent.state_name, *aside), self._on_notice)
        self._arrivals: deque[Delivery] = deque()
        self._arrived = asyncio.Event()
        self._serving: dict[str | None, asyncio.Task[None]] = {}
        self._lingering: dict[str | None, asyncio.Future[None]] = {}
        self._under_way: dict[str | None, Turn | None] = {}  # the first of what each key is committing
        self._done_ahead: set[int] = set()  # committed by others before the reader came to them
        self._most_bytes = MOST_WAITING_BYTES
        self._progress_at = clock.monotonic()
        self._is_draining = False
        self._lease = pulls[0].lease

    @property
    def is_busy(self) -> bool:
        return bool(self._arrivals or self._serving)

    def receive(self, delivery: Delivery) -> None:
        self._arrivals.append(delivery)
        self._arrived.set()

    async def run(self) -> None:
        """It rests until the agent is known to have state."""
        if not self._handler.stateful:
            await self._arrived.wait()
        chores = [
            asyncio.create_task(each) for each in (self.peers.announce(), self._poll(), self._admit_all())
        ]
        try:
            for ended in (await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        finally:
            await stop_tasks([*chores, *self._serving.values()])

    def drain(self) -> None:
        """Hands back every message that waits. Those of a key at work follow when its commit is done."""
        self._is_draining = True
        for key in self._waiting_keys():
            self._hand_back(key)

    def _waiting_keys(self) -> list[str | None]:
        return [key for key in self._order.held_by_key if key not in self._serving]

    async def _admit_all(self) -> None:
        """One at a time, since reading a large message must not let a later one get ahead."""
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._arrivals:
                delivery = self._arrivals[0]
                try:
                    await self._admit(delivery)
                except Exception as error:
                    hand_back(delivery, error)
                self._arrivals.popleft()
            self._widen_the_window()

    async def _admit(self, delivery: Delivery) -> None:
        if self._is_draining:
            delivery.nak()
            return
        message = await delivery.read()
        if (turn := self._turn_of(delivery.subject, delivery.sequence, message)) is None:
            self._serve_without_state(delivery)
            return
        if delivery.count > 1 or message.resume is not None:
            await settle_other_versions(self._store, self._agent, message, delivery.count > 1, stateful=True)
        for pull in self._pulls:
            if not pull.has_had_all:
                pull.has_had_all = True
                self.peers.suspect()
        if is_shared := self.peers.exist:
            await self._read_through(delivery.sequence)
        else:
            self._reader.restart()
            # Replicas can agree only on the order of the stream.
            turn.overtakes = turn.lane == URGENT
        turn = self._order.add(turn)
        self._order.hold(turn, delivery)
        if delivery.count > 1:
            self._make_room()
        is_first = self._order.queues[turn.key][0] is turn
        is_small = len(delivery.body) <= _SMALL_BYTES and not delivery.body.startswith(POINTER)
        if is_first or (is_small and self._order.held <= _MOST_PARSED):
            turn.unread = message
        if not is_first:
            # It has been waiting, so its earlier deliveries don't show that it kills its worker.
            delivery.count = min(delivery.count, SUSPECT_DELIVERY - 1)
            if is_shared:
                self.peers.notice().offered.append(turn.sequence)
        self._start(turn.key)

    async def _read_through(self, sequence: int) -> None:
        while self._reader.position < sequence:
            for queued in await self._reader.read_toward(sequence):
                if queued.sequence in self._done_ahead:
                    self._done_ahead.remove(queued.sequence)
                    continue
                # Its holder reports it.
                with contextlib.suppress(BlobMissing, UnreadableRecord):
                    message = read_message(await self._store.backend.resolve(queued.body))
                    if turn := self._turn_of(queued.subject, queued.sequence, message):
                        if len(queued.body) <= _SMALL_BYTES and len(self._order.turns) < _MOST_KEPT:
                            turn.entry = queued  # which saves a read if this replica comes to handle it
                        self._order.add(turn)

    def _on_notice(self, notice: Notice) -> None:
        if not self._handler.stateful:
            return
        order = self._order
        order.offered.update(notice.offered)
        order.offered.difference_update(notice.withdrawn, notice.done)
        if notice.withdrawn:
            self._make_room()
        self._done_ahead.update(each for each in notice.done if each > self._reader.position)
        self._finish([order.turns[each] for each in notice.done if each in order.turns])

    def _finish(self, turns: list[Turn]) -> None:
        for turn in turns:
            if (delivery := self._order.remove(turn)) is not None:
                delivery.ack()
        for key in dict.fromkeys(turn.key for turn in turns):
            self._progress_at = clock.monotonic()
            self._start(key)
        self._widen_the_window()

    def _start(self, key: str | None) -> None:
        if key in self._serving:
            if key in self._lingering:
                self._lingering.pop(key).set_result(None)
        elif self._is_draining:
            self._hand_back(key)
        elif self._order.owns(key):
            self._serving[key] = asyncio.create_task(HandlerCoroutine(self._serve(key)))

    async def _serve(self, key: str | None) -> None:
        loaded: Loaded | None = None
        has_committed = False
        try:
            while True:
                if loaded and loaded.uncleared:
                    group = await self._group_to_chain(key, loaded)
                elif not (group := self._next_group(key)):
                    break
                elif self._is_shared(group) or (loaded and loaded.record.line):
                    loaded = None
                loaded = await self._commit(key, group, loaded, has_committed and not self.peers.exist)
                has_committed = True
        finally:
            del self._serving[key]
        self._start(key)
        self._widen_the_window()

    def _next_group(self, key: str | None) -> list[Turn]:
        self._forget_lapsed()
        return [] if self._is_draining else self._order.next_group(key)

    def _is_shared(self, group: list[Turn]) -> bool:
        """Whether another replica may have had a turn since this one's last, or holds the next message."""
        return self.peers.exist or bool(group and (group[0].is_handed or group[0].delivery is None))

    async def _group_to_chain(self, key: str | None, loaded: Loaded) -> list[Turn]:
        """Empty if the last commit has to clear itself."""
        assert loaded.publishing is not None
        if len(self._order.queues.get(key, ())) > len(loaded.uncleared):
            for _ in range(_LOOP_PASSES_TO_SEND):
                await asyncio.sleep(0)
        else:
            arrived = self._lingering[key] = asyncio.get_running_loop().create_future()
            was_published = False
            while not (arrived.done() or was_published):
                was_published = loaded.publishing.done()
                await asyncio.wait([arrived], timeout=_LINGER_S)
            self._lingering.pop(key, None)
        return [] if self._is_shared(group := self._next_group(key)) else group

    async def _commit(
        self, key: str | None, group: list[Turn], loaded: Loaded | None, may_chain: bool
    ) -> Loaded | None:
        order, stored_key = self._order, state_key(self._agent.state_name, key)
        earlier = [job.sequence for job in loaded.uncleared] if loaded else []
        first = group[0] if group else order.turns.get(earlier[0])
        jobs = self._jobs(group) if group else []
        self._under_way[key] = first
        try:
            loaded, cleared = await self._store.state.commit(stored_key, key or "", jobs, loaded, may_chain)
        except Exception as error:
            if first is not None and (delivery := self._let_go(first)) is not None:
                hand_back(delivery, error)
            return None
        finally:
            del self._under_way[key]
            order.uncleared.difference_update(earlier)
            self._executor.guild_state_lock.release()
        if loaded:
            order.uncleared.update([job.sequence for job in loaded.uncleared])
        done = [job.sequence for job in cleared]
        if done and self.peers.exist:
            self.peers.notice().done += done
        self._finish([order.turns[each] for each in done if each in order.turns])
        return loaded

    def _jobs(self, group: list[Turn]) -> list[Job]:
        first = group[0].delivery
        assert first is not None
        jobs, shared, ttl_s, run = [], first.fence, self._state_ttl_s, self._run
        for turn in group:
            source: Input = turn.delivery or _Borrowed(self._store, turn)
            # While the group's first message is unacknowledged, no later one's guard is trimmed.
            fence = shared if turn.sequence >= first.sequence else (turn.delivery or first).fence
            is_doubtful, step = source.count > 1 or turn.is_handed, partial(run, turn, source)
            jobs.append(Job(turn.commit_id, turn.run_id, turn.sequence, is_doubtful, fence, step, ttl_s))
        return jobs

    async def _run(self, turn: Turn, source: Input, job: Job, state: bytes) -> Step:
        # A handler may change its message, so each execution gets a copy of its own.
        message, turn.unread = turn.unread or await source.read(), None
        if message.resume is not None:
            await self._store.holds.drop(message.run_id, message.resume.held_id)
        if job.line or turn.is_handed:
            step = await self._lines.step(job, turn, source, message, state)
        else:
            step = await self._executor.step(source, message, job.commit_id, state)
            self._lines.keep_or_pass(job, step[1])
        self._executor.reads.shorten(job, turn.key, state, step)
        return step

    def _let_go(self, turn: Turn) -> Delivery | None:
        self.peers.notice().withdrawn.append(turn.sequence)
        return self._order.let_go(turn)

    def _hand_back(self, key: str | None) -> None:
        for turn in self._order.queues.get(key, ()):
            if turn.delivery is not None and (delivery := self._let_go(turn)) is not None:
                delivery.nak()

    def _forget_lapsed(self) -> None:
        """After an outage or a pause, two replicas would otherwise hold, and run, each message that waits."""
        if self._lease == self._pulls[0].lease:
            return
        self._lease = self._pulls[0].lease
        if not self.peers.have_existed:
            return
        for turn in self._order.turns.values():
            if turn.delivery and turn.delivery.has_lapsed and turn is not self._under_way.get(turn.key):
                turn.delivery.forget()
                self._let_go(turn)

    def _make_room(self) -> None:
        """Even past the limit, since what is held may be waiting for messages that are back in the queue."""
        self._most_bytes = max(self._most_bytes, self._order.held_bytes)

    def _widen_the_window(self) -> None:
        """Messages that wait for their key take no room, so that a busy key doesn't keep others out."""
        order = self._order
        if order.held_bytes < MOST_WAITING_BYTES:
            self._most_bytes = MOST_WAITING_BYTES
        # With no other replica to look further, this one does so even while its slots are full.
        waiting = max(order.held - len(self._serving), 0) + bool(self._serving and not self.peers.exist)
        if order.held_bytes > self._most_bytes or (self._agent.state_key is None and self._serving):
            waiting = len(order.uncleared)
        for pull in self._pulls:
            pull.exempt(waiting)

    async def _poll(self) -> None:
        """Finds what no notice told of: one was lost, or came from before this replica, or was never sent."""
        while True:
            await asyncio.sleep(_POLL_S)
            self._forget_lapsed()
            order = self._order
            for remembered in (order.offered, self._done_ahead):
                if len(remembered) > _MOST_REMEMBERED:
                    remembered.clear()
            if len(order.turns) == order.held:
                continue
            try:
                await self._reader.read_floors()
                floors = self._reader.floors
                firsts = (turn for key in list(order.queues) for turn in order.ahead_of_ours(key))
                self._finish([turn for turn in firsts if turn.sequence <= floors[turn.lane]])
                await asyncio.gather(*map(self._look_ahead, self._waiting_keys()))
            except StoreError as error:
                log.warning("can't read what other replicas have handled", cause=str(error))
            if order.held and clock.monotonic() - self._progress_at > ACK_WAIT_S:
                self._progress_at = clock.monotonic()
                self._make_room()  # their holder may have died
                self._widen_the_window()

    async def _look_ahead(self, key: str | None) -> None:
        ahead = self._order.ahead_of_ours(key)
        if ahead and await self._store.messages.guarded(ahead[-1].run_id, ahead[-1].commit_id):
            self._finish([turn for turn in ahead if turn.delivery is None])


class _Borrowed:
    """A message that another replica holds."""

    count = 1
    stored_at = 0.0  # until it is read

    def __init__(self, store: GuildStore, turn: Turn) -> None:
        self._backend = store.backend
        self._turn = turn

    def first_try(self) -> None:
        return None

    async def read(self) -> Message:
        if (entry := self._turn.entry or await self._backend.messages.at(self._turn.sequence)) is None:
            raise Superseded("the work was finished elsewhere")
        self.stored_at = entry.at
        return read_message(await self._backend.resolve(entry.body))
