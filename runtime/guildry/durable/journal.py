"""The two primitives of a durable handler, and the record that lets it run again from the start.

`step` does something once and records the result, which a replay gets in its place. `wait` parks the message
until an answer comes, and a replay gets that answer.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

import msgspec
from structlog.stdlib import BoundLogger

from guildry.core.codec import check_size, from_json, to_json
from guildry.core.effects import RecordEvent
from guildry.core.ids import derive_id
from guildry.core.message import JsonDict, Message
from guildry.core.records import Origin, RunEvent, StepRecord
from guildry.core.signals import Fatal, GuardrailExceeded, Interruption, Park, RunStopped
from guildry.core.values import as_output
from guildry.durable import clock
from guildry.durable.bucket import key_of
from guildry.durable.guild_store import GuildStore
from guildry.durable.once import OnceIds, label_of
from guildry.durable.playback import current_playback
from guildry.durable.rests import note_rest
from guildry.durable.step_records import StepRecords
from guildry.durable.wait_records import Ask
from guildry.durable.waits import Waits
from guildry.spec import WorkerConfig

T = TypeVar("T")

_LONGEST_EVENT_TEXT = 16_000

# The id of the outside call that is under way, within which other calls are numbered.
_within: ContextVar[str] = ContextVar("guildry_outside_call", default="")
# The ends of that call, and of those around it.
_around: ContextVar[tuple[asyncio.Future[None], ...]] = ContextVar("guildry_outside_calls", default=())
_locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class Host(Protocol):
    """What steps and waits need of the execution that makes them. An Invocation is one."""

    config: WorkerConfig
    message: Message
    commit_id: str
    journal: Journal | None
    task: asyncio.Task[Any] | None  # the one that runs the handler
    has_returned: bool  # the handler, whose task may since have gone on to another message
    time_limit: asyncio.Timeout | None
    is_run_stopped: Callable[[Message], Awaitable[bool]] | None  # None outside a worker
    is_first_try: Callable[[], bool] | None  # whether no other execution can have handled the message

    @property
    def store(self) -> GuildStore | None:
        """None outside a guild, where nothing outlasts the process."""

    @property
    def logger(self) -> BoundLogger: ...

    @property
    def loaded_state(self) -> JsonDict | None: ...

    @property
    def origin(self) -> Origin | None: ...

    async def run_sync(self, function: Callable[[], Any]) -> Any: ...

    async def on_event(self, event: RunEvent) -> None: ...


# Lets a model that wasn't got from `ctx` be journalled and budgeted like one that was.
current_host: ContextVar[Host | None] = ContextVar("guildry_host", default=None)


class Report(NamedTuple):
    """What a finished step adds to its run's timeline and usage."""

    kind: str
    data: JsonDict
    usage: JsonDict | None = None
    is_last: bool = False  # nothing but the commit follows
    request_bytes: int = 0  # of the result, those that only record what was asked


class ResultNotStorable(Fatal):
    pass


def lock_of(*name: object) -> asyncio.Lock:
    """One lock for each name in this event loop, for as long as anyone holds or awaits it."""
    return _locks.setdefault((asyncio.get_running_loop(), *name), asyncio.Lock())


def shortened(text: str) -> str:
    half = _LONGEST_EVENT_TEXT // 2
    return text if len(text) <= _LONGEST_EVENT_TEXT else f"{text[:half]} [...] {text[-half:]}"


def journal_id(host: Host) -> str:
    message, config, origin = host.message, host.config, host.store and host.store.origins.earlier
    guild = (origin.namespace, origin.name) if origin else (config.namespace, config.guild)
    # Not from the delivery's id, which changes with every retry and release.
    return derive_id(*guild, message.run_id, message.id, config.agent.first_id)


class Journal:
    def __init__(self, host: Host) -> None:
        self.host = host
        message = host.message
        self.playback = playback = current_playback.get()
        self._id = (playback and playback.journal_id) or journal_id(host)
        self._occurrences: Counter[str] = Counter()
        self.rendering = asyncio.Lock()  # so equal requests are numbered in the order they were made
        self.records = StepRecords(host.store, message.run_id, host.is_first_try)
        self._under_way: set[asyncio.Future[None]] = set()
        self.leaving: Interruption | None = None
        self._abandonable: set[asyncio.Timeout] = set()
        self.is_stopped = False  # set once its run is known to have been stopped
        self.was_cut_short = False  # a call was refused or abandoned for that, even if the handler hid it
        self.model_calls: set[str] = set()  # begun or replayed in this execution
        self.has_strayed = False  # it has made a call that the execution before the park didn't
        self.turn: Park | None = None  # its place at a rate limit, which all its calls share
        self.waits: Waits | None = None  # made at the first wait, or at once for a replay
        self.tasks: dict[asyncio.Task[Any], None] = {}  # besides the handler's, those that have used `ctx`
        self.is_busy: Callable[[], bool] | None = None  # asked when a framework hides the handler's tasks
        self.calls: Any = None  # those that other frameworks and SDKs make
        self.sent: Any = None  # the requests of its model calls
        self._firsts: dict[asyncio.Task[Any], tuple[str, str]] = {}  # each one's first request, and its id
        self._labels: dict[asyncio.Task[Any], str] = {}
        self._once_ids: OnceIds | None = None
        self._has_caught_up = False  # with what earlier executions recorded
        self.exceeded: GuardrailExceeded | None = None  # stops the run even if the handler catches it

    @classmethod
    def of(cls, host: Host) -> Journal:
        if host.journal is None:
            host.journal = cls(host)
        return host.journal

    @property
    def idempotency_key(self) -> str:
        return _within.get() or self._id

    @property
    def is_within_a_call(self) -> bool:
        return bool(_within.get())

    def next_id(self, *request: Any) -> str:
        """The same in every execution. Only equal requests are numbered, so concurrent calls may race."""
        digest = self._digest(*request)
        self._occurrences[digest] += 1
        entry_id = derive_id(digest, str(self._occurrences[digest]))
        if (task := self._branch()) is not None:
            self._firsts.setdefault(task, (digest, entry_id))
        return entry_id

    async def once_id(self, name: str, is_whole_task: bool) -> str:
        """Tasks that are nothing but a `once` begin in the order in which they were made."""
        ids = self._once_ids = self._once_ids or OnceIds(self.records)
        digest, task = self._digest("once", name), self._branch()
        if task is None or is_whole_task:
            return await ids.in_order(digest)
        if task not in self._labels:
            self._labels[task] = label_of(task, self._firsts[task][0] if task in self._firsts else digest)
        entry_id = await ids.for_branch(digest, self._labels[task], name)
        self._firsts.setdefault(task, (digest, entry_id))
        return entry_id

    def now(self) -> float:
        """Each branch has its own series of times."""
        task = self._branch()
        return self.begin_waits().stored.time(self.next_id("now", task and self._firsts.get(task, ("", ""))))

    def _digest(self, *request: Any) -> str:
        return derive_id(self.idempotency_key, json.dumps(msgspec.to_builtins(request), sort_keys=True))

    def _branch(self) -> asyncio.Task[Any] | None:
        """The running task, unless it is the handler's own."""
        try:
            task = asyncio.current_task()
        except RuntimeError:  # on the thread of a sync handler
            return None
        return None if task is self.host.task else task

    async def get(self, entry_id: str) -> StepRecord | None:
        return await self.records.get(entry_id)

    async def put(self, entry_id: str, value: Any) -> None:
        await self.records.put(entry_id, StepRecord(value))

    async def step(
        self,
        entry_id: str,
        produce: Callable[[], Awaitable[Any]],
        may_abandon: bool = False,
        report: Callable[[Any], Report] | None = None,
        request: str | None = None,
        what: str | None = "a step",
    ) -> tuple[Any, bool]:
        """The recorded value, or else what `produce` gives, as JSON; and whether it is new.

        With `may_abandon`, `produce` is cancelled if the run stops. That suits a call with no side effect.
        `report` is given what `produce` gave, and what it says is stored in the same record.

        `guildry replay` never calls `produce`. It finds the record by its id or by `request`, a digest, and
        else says that `what` has none. With `what=None` it does call `produce`, which must ask `playback`.
        """
        if is_played := self.playback is not None and what is not None:
            produce = partial(self.playback.step, entry_id, request, what)
        request = None if _within.get() else request
        # An earlier execution's call may still be under way here, in a task that the handler left behind.
        async with lock_of("journal", entry_id):
            if (entry := await self.get(entry_id)) is not None:
                if waits := self._ordering():
                    await waits.in_turn(self.records.revisions[entry_id], is_replay=True)
                return entry.value, False
            if not (self._has_caught_up or self.records.is_first_try) and (waits := self._ordering()):
                # A step that lost a race has no record, and must be cancelled again before it starts.
                await waits.in_turn(math.inf)
                self._has_caught_up = True
            if self.leaving is not None:
                raise self.leaving
            await self.check_run()
            done = asyncio.get_running_loop().create_future()
            self._under_way.add(done)
            outer, around = _within.set(entry_id), _around.set((*_around.get(), done))
            try:
                await self.records.store_last()
                result = await (self._until_stopped(produce) if may_abandon else produce())
                # Paid for by now, so a timeout must not keep it from being written.
                entry = await asyncio.shield(self._record(entry_id, result, report, request))
            finally:
                _within.reset(outer)
                _around.reset(around)
                self._under_way.discard(done)
                done.set_result(None)
            if self.waits is not None and self.waits.are_open and (waits := self._ordering()):
                # An answer that was stored before this record comes first in a replay, so it must here.
                await self.get(entry_id)
                await waits.stored.refresh()
                await waits.in_turn(self.records.revisions[entry_id])
            return entry.value, not is_played

    def _ordering(self) -> Waits | None:
        """What puts results in order, if this step has other branches beside it."""
        if not self.tasks or self.host.store is None or _within.get() or self.is_busy is not None:
            return None
        me = asyncio.current_task()
        has_others = me is not self.host.task or not all(task.done() for task in self.tasks)
        return self.begin_waits() if has_others else None

    def has_step_at_work(self, waits: Iterable[Context]) -> bool:
        """Whether a step is under way that contains none of these waits."""
        return bool(self._under_way.difference(*(context.get(_around, ()) for context in waits)))

    async def check_run(self) -> None:
        """Raises if nothing more may start for this run. It asks NATS only if there is cause for doubt."""
        if (is_stopped := self.host.is_run_stopped) is not None and await is_stopped(self.host.message):
            self.stop()
        if self.is_stopped:
            self.was_cut_short = True
            raise RunStopped

    def stop(self) -> None:
        """Refuses new calls, and cancels those that may be abandoned."""
        self.is_stopped = True
        while self._abandonable:
            self._abandonable.pop().reschedule(0)

    async def calls_ended(self) -> None:
        while self._under_way:
            await asyncio.wait(self._under_way)

    async def _until_stopped(self, produce: Callable[[], Awaitable[Any]]) -> Any:
        try:
            async with asyncio.timeout(None) as scope:
                self._abandonable.add(scope)
                try:
                    return await produce()
                finally:
                    self._abandonable.discard(scope)
        except TimeoutError:
            if scope.expired():
                self.was_cut_short = True
                raise RunStopped from None
            raise

    @contextlib.asynccontextmanager
    async def finishing_steps(self) -> AsyncIterator[None]:
        """Holds back an interruption until the calls beside this one are recorded."""
        if (task := asyncio.current_task()) is not self.host.task and task is not None:
            self.tasks[task] = None
        try:
            if self.waits is not None:
                await self.waits.stored.save_times()
            yield
        except GuardrailExceeded as error:
            self.exceeded = error
            raise
        except asyncio.CancelledError:
            waits = self.waits
            if waits and waits.parked and waits.has_cancelled and task and task is self.host.task:
                waits.has_cancelled = False
                if task.uncancel() == waits.earlier_cancels:
                    raise waits.parked from None
            raise
        except Interruption as signal:
            if not _within.get():
                self.leave(signal)
                await self.calls_ended()
            raise

    def leave(self, signal: Interruption) -> None:
        """Nothing more starts in this execution, and its waits end with `signal`."""
        self.leaving = self.leaving or signal
        if self.waits is not None:
            self.waits.interrupt(self.leaving)

    def begin_waits(self, tries: int = 0) -> Waits:
        assert self.host.store is not None
        self.waits = self.waits or Waits(self, self.host.store, self._id, tries)
        return self.waits

    def has_answer(self, question: str) -> bool:
        return self.waits is not None and self.waits.stored.has_answer(question)

    async def wait(
        self, question: str, park: Ask, is_failure: Callable[[Any], bool], alone: bool = True
    ) -> Any:
        """The answer to what `park` asks. The handler is parked for it once it has no other work.

        After a retry of the message, an answer that `is_failure` doesn't count, and it waits again.
        With `alone`, a wait that is the handler's only work parks it at once, with no record of a branch.
        """
        if (playback := self.playback) is not None:
            ask = park

            async def park(held_id: str, /) -> Park:
                made = await ask(held_id)
                made.question = question
                return playback.park(made)

        if self.host.store is None:
            raise await park("")
        return await self.begin_waits().answer(question, park, is_failure, alone)

    async def rest_until(self, due: float) -> None:
        """Waits in place, without using up the handler's `timeout_s`."""
        if (wait_s := due - clock.now()) > 0:
            limit = self.host.time_limit
            if limit is not None and not limit.expired() and (ends := limit.when()) is not None:
                limit.reschedule(ends + wait_s)
            await asyncio.sleep(wait_s)

    async def rest_for(self, park: Park) -> None:
        """Waits in place for what would have parked the message."""
        if self.host.store is not None:
            await note_rest(self.host.store, self.host.commit_id, park.kind, park.due or 0, park.detail)
        await self.rest_until(park.due or 0)

    async def call(self, function: Callable[[], Any]) -> Any:
        """Calls users' code, sync or async, off the event loop if need be."""
        result = function() if inspect.iscoroutinefunction(function) else await self.host.run_sync(function)
        return await result if inspect.isawaitable(result) else result

    async def event(self, kind: str, about: str, request: Any = None, /, **data: Any) -> None:
        """Stored once for each kind and subject, however often it is replayed."""
        made = self._event(kind, about, data)
        made.event.request = request
        await self.records.add_event(made)
        await self.host.on_event(made.event)

    async def opening_event(self, kind: str, entry_id: str, /, **data: Any) -> None:
        """An event of the step that is under way."""
        made = self._event(kind, entry_id, data)
        await self.records.add_opening(entry_id, made)
        await self.host.on_event(made.event)

    async def announce(self, entry_id: str) -> bool:
        """Tells the host what a finished step reported. False if its record has no report."""
        if (event := self.records.reports.pop(entry_id, None)) is None:
            return False
        await self.host.on_event(event)
        return True

    async def event_once_parked(self, kind: str, about: str, /, **data: Any) -> RecordEvent:
        """An effect for a Park, so that the event is stored only if the hold is, and after it."""
        made = self._event(kind, about, data)
        await self.host.on_event(made.event)
        return made

    def _event(self, kind: str, about: str, data: JsonDict) -> RecordEvent:
        data = {"message_id": self.host.message.id, **data}
        config = self.host.config
        return RecordEvent(
            f"{about}-{kind}", RunEvent(kind, clock.now(), config.agent.id, data, config.revision)
        )

    async def has_event(self, kind: str, about: str) -> bool:
        store, key = self.host.store, key_of("event", self.host.message.run_id, f"{about}-{kind}")
        return store is not None and await store.records.get(key, RunEvent) is not None

    def _record(
        self, entry_id: str, result: Any, report: Callable[[Any], Report] | None, request: str | None
    ) -> Awaitable[StepRecord]:
        record = StepRecord(_stored_form(result), origin=self.host.origin, request=request)
        if report is None:
            return self.records.create(entry_id, record)
        kind, data, usage, is_last, request_bytes = report(result)
        record.events, record.usage = [self._event(kind, entry_id, data).event], usage or {}
        return self.records.create(entry_id, record, is_last, request_bytes)


def _stored_form(value: Any) -> Any:
    try:
        return from_json(check_size(to_json(as_output(value, "it")), "it"))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ResultNotStorable(f"the call was made, but its result can't be recorded: {error}") from None
