"""The delivery loop: pull, filter, join, load state, handle, commit, acknowledge."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any, Self

import structlog

from guildry.agents.invocation import Handler
from guildry.core.effects import Effect, Hold, Outbox, Transaction
from guildry.core.ids import derive_id
from guildry.core.message import Message
from guildry.core.signals import StateNeeded
from guildry.core.state_keys import state_key_of
from guildry.durable import clock
from guildry.durable.errors import Conflict
from guildry.durable.guild_store import GuildStore
from guildry.durable.janitor import Janitor
from guildry.durable.ledger import EMPTY
from guildry.durable.losses import fail_when_lost, wait_for_streams
from guildry.durable.names import LANES, covers, lanes_of
from guildry.durable.pull import Delivery, Pull
from guildry.durable.queue_reader import lane_of
from guildry.durable.queues import HEARTBEAT_S, filters_of, queue_of
from guildry.durable.revision_work import send_back
from guildry.durable.roster import join_roster, settle_other_versions
from guildry.durable.storage import state_key
from guildry.util.tasks import stop_tasks
from guildry.worker import failures
from guildry.worker.execution import Executor
from guildry.worker.handler_coroutine import HandlerCoroutine
from guildry.worker.joining import Joiner
from guildry.worker.key_order import Turn
from guildry.worker.key_queues import KeyQueues
from guildry.worker.run_gate import RunGate

# A fast worker holds as many messages as it finished in the last span, up to a limit beyond its slots.
# The short one reacts soon. The long one, for a deep pipeline, bridges the gaps between bursts.
_SHORT_SPAN_S, _LONG_SPAN_S = 0.05, 0.2
_MOST_PREFETCHED = 512
_DRAIN_POLL_S = 0.01

log = structlog.get_logger()


class Worker:
    """One replica of one agent."""

    def __init__(self, store: GuildStore, handler: Handler) -> None:
        self._store = store
        self._handler = handler
        self._agent = agent = handler.config.agent
        store.min_age_s = handler.config.settings.retention.min_age_s
        self._gate = RunGate(store, handler.config.settings)
        self.executor = Executor(store, handler, self._gate)
        self._joiner = Joiner(store, agent, self.executor) if agent.aggregate else None
        handler.stateful |= agent.state_key is not None
        self._is_ordered, self._ids = agent.ordered, agent.ids
        self._retired: dict[str, int] = {}
        self._subscribed = [each for lane in LANES for each in filters_of(store, agent, lane)]
        self._lanes = lanes_of(handler.config.revision if handler.config.aside else None)
        self.pulls = [Pull(store, agent.id, lane, self._receive, agent.concurrency) for lane in self._lanes]
        self._keys = KeyQueues(store, handler, self.executor, self.pulls, self._turn_of, self._start)
        # Each stays until it is answered, which may be after its task has ended.
        self._work: dict[Delivery, asyncio.Task[None]] = {}
        self._create_task = asyncio.get_running_loop().create_task
        self._chores: list[asyncio.Task[None]] = []
        self._busy = asyncio.Event()
        self._is_idle = True  # spares most messages a call to `_busy`

    @classmethod
    async def create(cls, store: GuildStore, handler: Handler) -> Self:
        """Waits until the guild and the agent are provisioned."""
        await wait_for_streams(store)
        await join_roster(store, handler.config.agent, handler.config.aside)
        await store.origins.read()
        return cls(store, handler)

    async def start(self) -> None:
        await self._keys.peers.listen()
        for lane, pull in zip(self._lanes, self.pulls, strict=True):
            while (consumer := await queue_of(self._store, self._agent.id, lane)) is None:
                log.warning("waiting for the guild to be provisioned", agent=self._agent.id)
                await asyncio.sleep(1)
            self._retired |= consumer.config.retired
            pull.last_number = consumer.deliveries
            pull.has_had_all = not consumer.unacknowledged
        if not self._handler.stateful and self._agent.stateful is None:
            self._handler.stateful = await self._store.state.read(state_key(self._agent.state_name)) != EMPTY
        await self.executor.resume()
        await self._gate.load()
        await self.executor.handover.load()
        chores: list[Coroutine[Any, Any, None]] = [
            self._gate.follow(),
            self._pace(),
            self._keys.run(),
            self.executor.running.watch(),
            self.executor.recent.report(),
            Janitor(self._store).run(),
            fail_when_lost(self._store),
        ]
        if self._handler.config.revision is not None:
            chores.append(self.executor.handover.follow())
        self._chores = [asyncio.create_task(chore) for chore in chores]
        for pull in self.pulls:
            await pull.start()

    async def send_heartbeats(self) -> None:
        """For a worker that shares its process. One with a process of its own leaves this to its sidecar."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for pull in self.pulls:
                pull.heartbeat(self._store.backend.keep)

    async def failure(self) -> None:
        """Raises when a background task dies: the store was lost, or there is a bug."""
        for ended in (await asyncio.wait(self._chores, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()

    async def drain(self) -> None:
        """Takes no more, finishes what has started, and hands back the rest."""
        self.executor.slots.close()
        for pull in self.pulls:
            await pull.stop()
        self._keys.drain()
        while self._work or self._keys.is_busy:
            await asyncio.sleep(_DRAIN_POLL_S)
        await self.executor.handover.leave_credit()

    async def close(self) -> None:
        for pull in self.pulls:
            await pull.stop()
        tasks, self._work = [*self._chores, *self._work.values()], {}
        await stop_tasks(tasks)
        self.executor.finished.tell()
        await self._keys.peers.close()

    def _receive(self, delivery: Delivery) -> None:
        if self._handler.stateful:
            self._keys.receive(delivery)
        else:
            self._start(delivery)
        if self._is_idle:
            self._is_idle = False
            self._busy.set()

    def _start(self, delivery: Delivery) -> None:
        self._work[delivery] = self._create_task(HandlerCoroutine(self._serve(delivery)))

    async def _pace(self) -> None:
        """Fast handlers get a pipeline. Slow ones take only what they can start, so replicas share."""
        slots, span_s = self._agent.concurrency, _SHORT_SPAN_S
        while True:
            await self._busy.wait()
            self._busy.clear()
            self._is_idle = True
            before, began = [pull.answered for pull in self.pulls], clock.monotonic()
            await asyncio.sleep(span_s)
            scale, span_s = span_s / (clock.monotonic() - began), _SHORT_SPAN_S
            # These wait for the server. If they took up room, a slow disk would never get a full batch.
            committing = max(len(self._work) - self.executor.slots.demand, 0)
            for pull, earlier in zip(self.pulls, before, strict=True):
                # Less one for each slot, since slow handlers that began together also end together.
                ahead = max(round((pull.answered - earlier) * scale) - slots, 0)
                ahead = min(ahead + min(committing, len(pull.held)), _MOST_PREFETCHED)
                pull.resize(slots + (ahead if ahead > 8 else 0))
                if ahead > 8:
                    self._busy.set()
                if ahead > _MOST_PREFETCHED // 8:
                    span_s = _LONG_SPAN_S

    async def _serve(self, delivery: Delivery, refused: Outbox | None = None) -> None:
        """`refused` is a commit whose offer wasn't stored, or got no answer."""
        outboxes, offered = self._store.outboxes, False
        try:
            if (outbox := refused or await self._process(delivery)) is not None:
                on_answer = partial(self._on_answer, delivery, outbox)
                if refused is None and outboxes.offer(outbox, delivery.arrival.may_commit_until, on_answer):
                    offered = True
                    return
                await outboxes.commit(outbox, delivery.fence)
        except StateNeeded:
            self._handler.stateful = True
            self._keys.peers.suspect()  # messages that were taken before are in no queue yet
            self._keys.receive(delivery)
        except Exception as error:
            failures.hand_back(delivery, error)
        else:
            delivery.ack()
        finally:
            self.executor.guild_state_lock.release()
            if not offered:
                self._work.pop(delivery, None)

    def _on_answer(self, delivery: Delivery, outbox: Outbox, was_stored: bool) -> None:
        if self._work.pop(delivery, None) is None:
            return  # the worker has been closed
        if was_stored:
            delivery.ack()
        else:
            self._work[delivery] = self._create_task(self._serve(delivery, outbox))

    async def _process(self, delivery: Delivery) -> Outbox | None:
        """Commits a delivery that uses no state, except that it leaves the commonest commit to its caller."""
        store = self._store
        if self._retired and self._came_after_unsubscribing(delivery.subject, delivery.sequence):
            return None
        message = await delivery.read()
        if message.resume is not None:
            # Its releaser may have died before deleting it, and a hold must not outlast its guard.
            await store.holds.drop(message.run_id, message.resume.held_id)
            if await self.executor.handover.is_withdrawn(message.resume):
                await send_back(store, self._agent.id, delivery, message)
                return None
            if message.resume.handed and not self._handler.config.aside:
                delivery.count = max(delivery.count, 2)  # another revision may have had it
        if not self._is_wanted(message):
            return None
        commit_id = derive_id(message.delivery_id, self._ids[0])
        if self._joiner is not None and (bucket_id := self._joiner.join.bucket_of(message)) is not None:
            await self._joiner.arrive(delivery, message, commit_id, bucket_id)
            return None
        if (is_doubtful := delivery.count > 1) or message.resume is not None:
            await settle_other_versions(store, self._agent, message, is_doubtful, stateful=False)
        while True:
            if is_doubtful:
                unused = await store.outboxes.next_commit_id(message.run_id, commit_id, delivery.fence)
                if unused is None:
                    return None
                commit_id = unused
            if self._handler.stateful or self._is_ordered or message.resume is not None:
                effects = await self._effects_unless_in_turn(delivery, message, commit_id)
            else:
                _, effects = await self.executor.step(delivery, message, commit_id)
            outbox = Outbox(commit_id, message.run.id, delivery.sequence, effects)
            if not effects or type(effects[0]) is not Transaction:
                return outbox
            try:
                await store.outboxes.commit(outbox, delivery.fence)
                return None
            except Conflict:
                message, is_doubtful = await delivery.read(), True
            finally:
                self.executor.guild_state_lock.release()

    async def _effects_unless_in_turn(
        self, delivery: Delivery, message: Message, commit_id: str
    ) -> list[Effect]:
        """Raises StateNeeded if the message has to take its turn at a state key."""
        if (resume := message.resume) is not None:
            if resume.revision is not None and self.executor.handover.is_anothers(resume):
                return await self.executor.handover.pass_on(message, commit_id)
            # Another revision may have put it in a line, which only a commit with state moves on.
            if resume.place and await self._store.state.has_line(state_key(self._agent.state_name)):
                self._handler.stateful = True
        if self._handler.stateful and self._handler.may_use_state(message):
            try:
                state_key_of(self._agent.state_key, message)
            except Exception as error:
                effects = await self.executor.divert(delivery, message, commit_id)
                return await self.executor.fail(message, commit_id, error) if effects is None else effects
            raise StateNeeded
        # An ordered agent pays for the ledger's writes only once it has a line. Any process may start one.
        may_line_up = self._agent.ordered and self._handler.may_use_state(message)
        if may_line_up and await self._store.state.has_line(state_key(self._agent.state_name)):
            raise StateNeeded
        effects = (await self.executor.step(delivery, message, commit_id))[1]
        if may_line_up and any(isinstance(each, Hold) and each.held.in_line for each in effects):
            raise StateNeeded
        return effects

    def _is_wanted(self, message: Message) -> bool:
        if (resume := message.resume) and (resume.handed or self.executor.handover.is_anothers(resume)):
            return True  # one revision doesn't judge for another
        return (message.echo or message.sender.id not in self._ids) and self._handler.accepts(message)

    def _turn_of(self, subject: str, sequence: int, message: Message) -> Turn | None:
        """None for a message that `_process` deals with."""
        if self._retired and self._came_after_unsubscribing(subject, sequence):
            return None
        if message.resume is not None and self.executor.handover.is_anothers(message.resume):
            return None
        if not (self._is_wanted(message) and self._handler.may_use_state(message)):
            return None
        if self._joiner is not None and self._joiner.join.bucket_of(message) is not None:
            return None
        try:
            key = state_key_of(self._agent.state_key, message)
        except Exception:
            return None
        commit_id = derive_id(message.delivery_id, self._agent.first_id)
        is_handed = message.resume is not None and message.resume.handed
        return Turn(sequence, lane_of(subject), key, message.run_id, commit_id, is_handed=is_handed)

    def _came_after_unsubscribing(self, subject: str, sequence: int) -> bool:
        matches = partial(covers, narrow=subject)
        cutoffs = [cutoff for old, cutoff in self._retired.items() if matches(old)]
        return bool(cutoffs) and sequence > max(cutoffs) and not any(map(matches, self._subscribed))
