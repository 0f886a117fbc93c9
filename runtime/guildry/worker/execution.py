"""Takes one input through the run's limits, the handler and the failure policy. It commits nothing."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from guildry.agents.invocation import Handler, Invocation
from guildry.core.codec import from_json, to_json
from guildry.core.effects import Effect
from guildry.core.message import Message, Priority
from guildry.core.records import ASIDE, BUDGET, DELAY, RATE_LIMIT, RETRY, Counter, Note, RunError
from guildry.core.signals import (
    GuardrailExceeded,
    GuildStateNeeded,
    Interruption,
    Outdated,
    Park,
    Pause,
    RunStopped,
    StateNeeded,
)
from guildry.core.values import state_json
from guildry.durable import clock
from guildry.durable.bucket import key_of
from guildry.durable.guild_store import GuildStore
from guildry.durable.journal import Journal, current_host
from guildry.durable.ledger import Step
from guildry.durable.pull import Input
from guildry.durable.recent_failures import RecentFailures
from guildry.durable.rests import note_rest
from guildry.durable.storage import pause_key
from guildry.durable.throughput import FinishedCount
from guildry.durable.timed_waits import WaitTimeout
from guildry.worker import failures
from guildry.worker.guild_updates import GuildStateLock, as_transaction
from guildry.worker.handover import Handover
from guildry.worker.reads import ReadRecorder
from guildry.worker.run_gate import RunGate
from guildry.worker.running import Execution, Running
from guildry.worker.slots import Slots

# From this delivery on a message runs alone, so that if it kills the process it alone is blamed.
SUSPECT_DELIVERY = 3
# A kill from outside counts as a strike too. Of 100 such kills, two in a row can hit one harmless message.
FATAL_STRIKES = 3

NO_STATE = b""


class Executor:
    def __init__(self, store: GuildStore, handler: Handler, gate: RunGate) -> None:
        self._store = store
        self._handler = handler
        self._gate = gate
        self._loop = asyncio.get_running_loop()
        self._agent = agent = handler.config.agent
        # Each message reads these, and a pydantic model's attributes are slow to read.
        self._first_id, self._has_delay, self._timeout_s = (
            agent.first_id,
            bool(agent.delay_s),
            agent.timeout_s,
        )
        self.slots = Slots(agent.concurrency)
        self.guild_state_lock = GuildStateLock()
        self.reads = ReadRecorder(store, handler.config)
        self.paused: str | None = None
        # A canary's or an old revision's trouble is not the agent's.
        self._reported_as = f"{agent.id}@{handler.config.revision}" if handler.config.aside else agent.id
        self.recent = RecentFailures(store, self._reported_as)
        self.handover = Handover(store, handler)
        self.finished = FinishedCount(store.backend, agent.id)
        self.handle: Callable[[Invocation], Awaitable[None]] = handler.handle
        self.on_failure: Callable[[BaseException], None] = self.recent.failed
        own, shared = agent.guardrail, handler.config.settings.guardrail
        self._max_cycles = (own and own.max_cycles) or shared.max_cycles
        self._on_max_cycles = (own and own.on_max_cycles) or shared.on_max_cycles
        self._max_loop_messages = shared.max_loop_messages
        self.running = Running(gate, handler.config.settings.run_timeout_s, agent.timeout_s is not None)

    def invocation(self, message: Message, commit_id: str) -> Invocation:
        return Invocation(self._handler, message, commit_id, self._store)

    async def step(self, delivery: Input, message: Message, commit_id: str, state: bytes = NO_STATE) -> Step:
        tries = 0 if message.resume is None else message.resume.tries
        loops = self._first_id in message.visits
        while True:
            # On every pass, since a wait in place may outlast the run.
            if self._gate.in_doubt(message, delivery) and (
                (diverted := await self.divert(delivery, message, commit_id)) is not None
            ):
                return state, diverted
            if message.resume is not None and message.resume.handed and not self._handler.accepts(message):
                return state, []  # committed, so that its line moves on
            if self.handover.is_splitting and (
                handed := await self.handover.to_canary(delivery, message, commit_id, bool(state))
            ):
                return state, handed
            if self._has_delay and (delay := self._delay(delivery, message)):
                return state, failures.parked(self.invocation(message, commit_id), delay, tries)
            if loops and (limited := await self._limit_loop(message, commit_id)):
                return state, limited
            loops = False
            try:
                if delivery.count >= SUSPECT_DELIVERY:
                    step = await self._run_alone(delivery, message, commit_id, state, tries)
                else:
                    if not self.slots.try_acquire():
                        await self.slots.acquire(1, message.priority < Priority.NORMAL)
                    try:
                        step = await self._run(delivery, message, commit_id, state, tries)
                    finally:
                        self.slots.release(1)
            except _Failed as failed:
                error = failed.error
            else:
                self.finished.add()
                return step
            self.guild_state_lock.release()
            if isinstance(error, StateNeeded):
                raise error
            message = await _read_again(delivery, tries)
            invocation = self.invocation(message, commit_id)
            if isinstance(error, GuildStateNeeded):
                self._handler.reads_guild_state = True
                continue
            if isinstance(error, Outdated):
                continue
            if isinstance(error, RunStopped):
                await self._recount(message)
                continue
            if isinstance(error, Park):
                if not (self._agent.ordered and error.kind in (RATE_LIMIT, BUDGET)):
                    return state, failures.parked(invocation, error, tries)
                await note_rest(self._store, commit_id, error.kind, error.due or 0, error.detail)
                await self.slots.rest((error.due or 0) - clock.now())
                continue
            if isinstance(error, GuardrailExceeded):
                cause = RunError(error.error_type, str(error), self._agent.name)
                given = await self._guild_state() if self._handler.reads_guild_state else NO_STATE
                invocation = self._loaded(message, commit_id, state, given)
                step = state, failures.stopped(invocation, cause)
                return state, await self.reads.add(invocation, state, given, step)
            if isinstance(error, Pause):
                await self._pause(invocation, error)
                continue
            tries += 1
            self.on_failure(error)
            if (wait_s := failures.backoff_s(self._agent, error, tries)) is None:
                return await self._give_up(message, commit_id, state, error, tries)
            invocation.logger.warning("retrying", error=type(error).__name__, cause=str(error), tries=tries)
            if not self._agent.ordered:
                return state, failures.retried(invocation, error, tries, wait_s)
            await self._tell_of_retry(invocation, error, tries, wait_s)
            await self.slots.rest(wait_s)  # leaving the queue would let later messages overtake
            message = await _read_again(delivery, tries)

    async def _tell_of_retry(
        self, invocation: Invocation, error: BaseException, tries: int, wait_s: float
    ) -> None:
        cause = failures.describe(error, self._agent)
        told = failures.retry_event(invocation, cause, tries, wait_s)
        await self._store.runs.record_event(invocation.message.run_id, told.event_id, told.event)
        await note_rest(self._store, invocation.commit_id, RETRY, clock.now() + wait_s, {}, cause)

    def _delay(self, delivery: Input, message: Message) -> Park | None:
        """Counted from the message's arrival, so that those in one line don't add up their delays."""
        is_ping = not self._handler.may_use_state(message)
        if is_ping or (message.resume is not None and message.resume.reason == DELAY):
            return None
        message.first_stored_at = message.first_stored_at or delivery.stored_at
        due = message.first_stored_at + (self._agent.delay_s or 0)
        return Park(DELAY, due=due, pauses_deadline=True) if due > clock.now() else None

    async def divert(self, delivery: Input, message: Message, commit_id: str) -> list[Effect] | None:
        """The effects that stand in for handling a message whose run has failed or was cancelled."""
        if self._gate.in_doubt(message, delivery):
            status = await self._gate.status(message)
            if status == "cancelled":
                if delivery.count > 1:  # its last worker may have opened a branch just after the cancel
                    await self._store.runs.cancel(message.run_id)
                await self._cancel_remote_tasks(message.run_id)
                return []
            if status == "failed":
                return [failures.hold(self.invocation(message, commit_id), ASIDE)]
        return None

    async def _cancel_remote_tasks(self, run_id: str) -> None:
        for task in await self._store.remote_tasks.of(run_id):
            if task.agent == self._agent.first_id:
                await self._handler.toolbox.cancel_remote_task(task)
                await self._store.remote_tasks.forget(run_id, task)

    async def _recount(self, message: Message) -> None:
        for run_id in filter(None, dict.fromkeys([message.run_id, message.run.root_id])):
            await self._store.runs.recount(run_id)

    async def fail(self, message: Message, commit_id: str, error: Exception) -> list[Effect]:
        """For a fault that shows before the handler runs, and that a retry would only repeat."""
        self.on_failure(error)
        return (await self._give_up(message, commit_id, NO_STATE, error, 1))[1]

    async def _give_up(
        self, message: Message, commit_id: str, state: bytes, error: BaseException, tries: int
    ) -> Step:
        await self.handover.note_failure(message)
        guild_state = await self._guild_state()
        invocation = self._loaded(message, commit_id, state, guild_state)
        effects = await failures.given_up(self._handler, invocation, error, tries)
        changed = to_json(invocation.state) if state else state
        is_used = self._handler.reads_guild_state or bool(invocation.guild_updates)
        effects = await self.reads.add(
            invocation, state, guild_state if is_used else NO_STATE, (changed, effects)
        )
        return changed, as_transaction(effects, guild_state, invocation.has_read_guild_state)

    async def _guild_state(self) -> bytes:
        return await self._store.state.read(self._store.GUILD_STATE)

    def _loaded(self, message: Message, commit_id: str, state: bytes, guild_state: bytes) -> Invocation:
        own, shared = from_json(state) if state else None, from_json(guild_state) if guild_state else None
        invocation = Invocation(self._handler, message, commit_id, self._store, own, shared)
        self.reads.prepare(invocation, state)
        return invocation

    async def _run_alone(
        self, delivery: Input, message: Message, commit_id: str, state: bytes, tries: int
    ) -> Step:
        await self.slots.acquire(self.slots.size, message.priority < Priority.NORMAL)
        try:
            strikes = key_of("strikes", message.run_id, commit_id)
            await self._strike(strikes)
            try:
                return await self._run(delivery, message, commit_id, state, tries)
            finally:
                if not _cancelling():
                    await self._store.records.delete(strikes)
        finally:
            self.slots.release(self.slots.size)

    async def _strike(self, key: str) -> None:
        """Counted before the handler runs and erased after it, so only a death leaves it standing."""
        earlier = await self._store.records.get(key, Counter) or Counter(0)
        if earlier.count >= FATAL_STRIKES:
            cause = f"the process died {earlier.count} times while it handled this message and no other"
            raise _Failed(failures.ProcessKilled(cause))
        await self._store.records.put(key, Counter(earlier.count + 1))

    async def _run(self, delivery: Input, message: Message, commit_id: str, state: bytes, tries: int) -> Step:
        """Runs the handler, and again if it updated the guild's state from a read that has gone stale."""
        given = await self._guild_state() if self._handler.reads_guild_state else NO_STATE
        if state or given:
            invocation = self._loaded(message, commit_id, state, given)
        else:
            invocation = Invocation(self._handler, message, commit_id, self._store)
            self.reads.prepare(invocation, state)
        first_try = delivery.first_try()
        # The owner of a state key also handles messages that other replicas hold.
        if not state and message.resume is None:
            invocation.is_first_try = first_try
        try:
            changed, effects = await self._invoke(invocation, tries)
        except _Failed:
            if invocation.journal is not None:
                await invocation.journal.records.flush()
            raise
        if not invocation.guild_updates:
            if invocation.journal is not None:
                await invocation.journal.records.leave_last_to(effects, commit_id)
            elif not (state or given):
                return changed, effects
            given = given if invocation.has_read_guild_state else NO_STATE
            return changed, await self.reads.add(invocation, state, given, (changed, effects))
        if invocation.journal is not None:
            await invocation.journal.records.flush()
        if invocation.has_read_guild_state:
            await self.guild_state_lock.acquire()
        newest = await self._guild_state()
        if invocation.has_read_guild_state and newest != given:
            invocation = self._loaded(await _read_again(delivery, tries), commit_id, state, newest)
            changed, effects = await self._invoke(invocation, tries)
            if not invocation.guild_updates:
                # Its group may go on, and wait for a slot whose holder waits for this lock.
                self.guild_state_lock.release()
        effects = await self.reads.add(invocation, state, newest, (changed, effects))
        try:
            return changed, as_transaction(effects, newest, invocation.has_read_guild_state)
        except Exception as error:
            raise _Failed(error) from None

    async def _invoke(self, invocation: Invocation, tries: int) -> Step:
        message = invocation.message
        if message.resume is not None or message.first_stored_at is not None:
            await Journal.of(invocation).begin_waits(tries).stored.refresh()
        task = invocation.task = asyncio.current_task(self._loop)
        assert task is not None
        invocation.is_run_stopped = self._gate.is_stopped
        execution = Execution(invocation, task, clock.now())
        self.running.executions[execution] = None
        outer = current_host.set(invocation)
        failure: BaseException | None = None
        try:
            if self._timeout_s is None:
                await self.handle(invocation)
            else:
                await self._handle_within(invocation, self._timeout_s)
            if execution.is_cancelled or (
                invocation.journal is not None and invocation.journal.was_cut_short
            ):
                raise RunStopped
            state = invocation.loaded_state
            step = NO_STATE if state is None else state_json(state), invocation.effects()
        except BaseExceptionGroup as group:
            failure = _signal_in(group) or group
        except BaseException as error:  # a handler's KeyboardInterrupt too: signals don't raise here
            if asyncio.current_task(self._loop) is not task:
                raise  # the coroutine is being closed
            cause = execution.interrupted_by
            waits = invocation.journal and invocation.journal.waits
            if isinstance(error, asyncio.CancelledError) and self.running.is_closing and task.cancelling():
                if waits:
                    waits.abort()
                raise
            failure = RunStopped() if execution.is_cancelled else cause or error
        finally:
            invocation.has_returned = True
            del self.running.executions[execution]
            while task.cancelling() and not self.running.is_closing:
                task.uncancel()
            current_host.reset(outer)
        if invocation.journal is not None:
            failure = await self._end_waits(invocation.journal, failure, tries)
        if failure is not None:
            raise _Failed(failure)
        if self.paused is not None:
            await self.resume()
        self.recent.succeeded()
        return step

    async def _end_waits(
        self, journal: Journal, failure: BaseException | None, tries: int
    ) -> BaseException | None:
        """Returns how the execution ends. An interruption stands even if the handler hid it."""
        if not isinstance(failure, RunStopped | GuardrailExceeded):
            failure = journal.leaving or journal.exceeded or failure
        if isinstance(failure, Park):
            failure.has_steps = bool(journal.records.reports)
        if (waits := journal.waits) is None:
            return failure
        has_failed = failure is not None and not isinstance(failure, Interruption)
        is_last_try = (
            failure is not None and has_failed and failures.backoff_s(self._agent, failure, tries + 1) is None
        )
        await waits.close(failure is None, is_last_try, _timeouts_in(failure))
        return failure

    async def _handle_within(self, invocation: Invocation, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s) as limit:
                invocation.time_limit = limit
                await self.handle(invocation)
        except (TimeoutError, asyncio.CancelledError):
            if not limit.expired() or self.running.is_closing:
                raise
            raise failures.HandlerTimeout(f"the handler took longer than {timeout_s:g} s") from None

    async def _limit_loop(self, message: Message, commit_id: str) -> list[Effect] | None:
        agent, visits = self._agent, message.visits[self._agent.first_id]
        visited = (name for name, count in message.visits.items() if count >= max(1, visits - 1))
        looping = ", ".join(map(self._store.roster.current_id, visited))
        invocation = self.invocation(message, commit_id)
        if await self._gate.count_loop(message.run_id) > self._max_loop_messages:
            cause = f"the loop through {looping} has produced over {self._max_loop_messages} messages"
            return failures.stopped(invocation, RunError("MaxLoopMessagesExceeded", cause, agent.name))
        if visits < self._max_cycles:
            return None
        # Handing on counts as a visit, so a message that comes back even then ends its run.
        if self._on_max_cycles is not None and visits == self._max_cycles:
            invocation.forward(self._on_max_cycles.publish)
            return invocation.effects()
        cause = f"the loop through {looping} reached max_cycles, which is {self._max_cycles}"
        return failures.stopped(invocation, RunError("MaxCyclesExceeded", cause, agent.name))

    async def _pause(self, invocation: Invocation, pause: Pause) -> None:
        if self.paused != (text := f"{pause.reason}: {pause.message}"):
            self.paused = text
            invocation.logger.error("paused", reason=pause.reason, cause=pause.message)
            await self._store.records.put(pause_key(self._reported_as), Note(text, clock.now()))
        await self.slots.rest(pause.retry_in_s)

    async def resume(self) -> None:
        self.paused = None
        await self._store.records.delete(pause_key(self._reported_as))


class _Failed(Exception):
    """Tells what the handler raised from what the runtime around it did."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


async def _read_again(delivery: Input, tries: int) -> Message:
    """Handlers may change the payload and their calls' answers in place. A replay must get what was sent."""
    message = await delivery.read()
    message.first_stored_at = message.first_stored_at or delivery.stored_at
    if (resume := message.resume) and tries > resume.tries:  # retried in place since it was woken
        message.resume = replace(resume, before_retry=list(resume.answers))
    return message


def _signal_in(error: BaseException) -> BaseException | None:
    """A TaskGroup wraps what its tasks raise."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_signal_in, error.exceptions)), None)
    return error if isinstance(error, Interruption | GuardrailExceeded) else None


def _timeouts_in(error: BaseException | None) -> list[str | None]:
    if isinstance(error, BaseExceptionGroup):
        return [question for each in error.exceptions for question in _timeouts_in(each)]
    return [error.question] if isinstance(error, WaitTimeout) else []


def _cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
