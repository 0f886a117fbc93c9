"""One execution's waits: replays those that are answered, opens the others, and parks when nothing can go on.

A handler that does one thing at a time parks in its wait's own hold, and is woken with the answer. Waits
that stand beside other work are opened at once as branches (`branches.py`), and may be answered while the
handler still runs.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from guildry.core.records import APPROVAL, CALL, LONG_WAITS, WAITS, Branch, Wait
from guildry.core.signals import GuardrailExceeded, Interruption, Outdated, Park
from guildry.durable import clock
from guildry.durable.guild_store import GuildStore
from guildry.durable.step_records import StepRecords
from guildry.durable.wait_records import Ask, Host, WaitRecords
from guildry.util.task_tree import Survey, refers_to_tasks, survey

_TICKS = 12  # of the event loop, for news of a task's end to reach those who await it
_LONGEST_NAP_S = 0.1
_PATIENCE_S = 2.0  # with a task that may never go on
_RETRY_BLOCKED_S = 5.0, 900.0  # the shortest and longest time for which such a task is left parked
# Answers and steps' results are given one by one, in their stored order, so each replay of a race ends alike.
# A replay lets its branches catch up before each, until one takes this long and so must be doing new work.
_ORDERING_S = 0.5
_MOST_ORDERED = 32
_AT_ONCE = 64


class _Journal(Protocol):
    """What waits need of the Journal that owns them."""

    leaving: Interruption | None
    tasks: dict[asyncio.Task[Any], None]
    is_busy: Callable[[], bool] | None
    records: StepRecords

    @property
    def host(self) -> Host: ...

    async def check_run(self) -> None: ...

    def has_step_at_work(self, waits: Iterable[contextvars.Context]) -> bool: ...


@dataclass(eq=False)
class _Pending:
    question: str
    ask: Ask
    is_failure: Callable[[Any], bool]
    future: asyncio.Future[Any]
    context: contextvars.Context
    repeats: int = 0

    @property
    def name(self) -> str:
        """Each repeat is a wait of its own, so an answer is never replaced."""
        return f"{self.question}#{self.repeats}" if self.repeats else self.question


class Waits:
    def __init__(self, journal: _Journal, store: GuildStore, journal_id: str, tries: int) -> None:
        self._journal, self._host, self._store = journal, journal.host, store
        self.stored = WaitRecords(journal.host, store, journal_id, tries)
        self._turns: dict[asyncio.Future[None], float] = {}  # steps' results, each with its revision
        self._pending: dict[_Pending, None] = {}
        self._abandoned: list[_Pending] = []
        self._read: set[str] = set()
        self._changes = 0
        self._watcher: asyncio.Task[None] | None = None
        self._nudged = asyncio.Event()
        self._is_closed = journal.host.has_returned
        self._is_replaying = journal.host.message.resume is not None or tries > 0
        self._has_replayed_a_step = False
        self.parked: Park | None = None
        self.has_cancelled = False  # it has cancelled the handler's task, and not yet called `uncancel`
        self.earlier_cancels = 0  # before Python 3.13, a TaskGroup that fails leaves one counted

    @property
    def are_open(self) -> bool:
        return bool(self._pending)

    async def answer(self, question: str, ask: Ask, is_failure: Callable[[Any], bool], alone: bool) -> Any:
        """See `Journal.wait`."""
        journal, future = self._journal, asyncio.get_running_loop().create_future()
        pending = _Pending(question, ask, is_failure, future, contextvars.copy_context())
        wait = self._find(pending)
        is_alone = asyncio.current_task() is self._host.task and not self._pending
        if wait is not None and wait.state == "answered" and is_alone:
            return self._take(wait)
        if journal.leaving is not None:
            raise journal.leaving
        if self._is_closed:
            raise RuntimeError("the handler has returned, so nothing can wait for this; await it there")
        if alone and is_alone and wait is None and not (journal.tasks or refers_to_tasks()):
            if not (self.stored.has_read or journal.records.is_first_try):
                await self.stored.refresh()  # a worker that died may have opened it as a branch
                return await self.answer(question, ask, is_failure, alone)
            await journal.check_run()
            self._check_for_progress([pending])
            park = await ask(self._host.commit_id)
            park.question = pending.name
            self.parked = journal.leaving = await self.stored.with_answers_saved(park)
            raise park
        self._pending[pending] = None
        self._serve_soon()
        try:
            return await future
        finally:
            del self._pending[pending]
            self._changes += 1
            if future.cancelled():
                self._abandoned.append(pending)

    async def in_turn(self, revision: float, is_replay: bool = False) -> None:
        """Returns when the branches have had the answers and results that were stored before `revision`."""
        if self._is_closed or self._journal.leaving is not None:
            return
        if is_replay and not self._has_replayed_a_step:  # as after a crash, of which the message says nothing
            self._is_replaying = self._has_replayed_a_step = True
        self._turns[turn := asyncio.get_running_loop().create_future()] = revision
        self._serve_soon()
        try:
            await turn
        finally:
            del self._turns[turn]
            self._changes += 1

    def _serve_soon(self) -> None:
        self._changes += 1
        self._nudged.set()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())

    def _give_all_turns(self) -> None:
        for turn in self._turns:
            if not turn.done():
                turn.set_result(None)

    def interrupt(self, error: BaseException) -> None:
        self._give_all_turns()
        for pending in self._waiting():
            pending.future.set_exception(error)

    async def close(self, succeeded: bool, is_last_try: bool, timed_out: Collection[str | None]) -> None:
        """Withdraws the waits that nobody is left to read. `timed_out` are those that failed this try."""
        left = self._waiting()
        self._stop()
        if self._watcher is not None:
            await self._watcher  # it may be halfway through opening a wait
        if not succeeded:
            with contextlib.suppress(Outdated):
                await self.stored.save_times()
        if succeeded or is_last_try:
            await self.stored.withdraw(
                [each.name for each in self.stored.known.values() if each.state == "open"], False
            )
        if succeeded:
            await self.stored.withdraw([each.name for each in (*self._abandoned, *left)], True)
            await self.stored.clear_answered()
        else:  # so that a retry waits again
            await self.stored.withdraw(
                sorted(each for each in self._read if each.partition("#")[0] in timed_out), True
            )

    def abort(self) -> None:
        """For a worker that is closing."""
        self._stop()
        if self._watcher is not None:
            self._watcher.cancel()

    def _stop(self) -> None:
        self._is_closed = True
        self._nudged.set()
        self._give_all_turns()
        for pending in self._waiting():
            pending.future.cancel()

    def _waiting(self) -> list[_Pending]:
        return [pending for pending in self._pending if not pending.future.done()]

    def _find(self, pending: _Pending) -> Wait | None:
        """Passes over failures from before a retry, and withdrawn waits that were then opened again."""
        while (wait := self.stored.get(pending.name)) is not None:
            if wait.state == "withdrawn":
                is_over = self.stored.get(f"{pending.question}#{pending.repeats + 1}") is not None
            else:
                is_over = (
                    wait.state == "answered"
                    and wait.attempt < self.stored.attempt
                    and pending.is_failure(wait.answer)
                )
            if not is_over:
                break
            self._read.add(wait.name)
            pending.repeats += 1
        return wait

    def _take(self, wait: Wait) -> Any:
        self._read.add(wait.name)
        return copy.deepcopy(wait.answer)

    async def _watch(self) -> None:
        try:
            await self._serve()
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self.interrupt(error)

    async def _serve(self) -> None:
        nap_s, changes, since = 0.0, -1, 0.0
        patience_s = min(_PATIENCE_S, (self._host.config.agent.timeout_s or math.inf) / 4)
        if not self.stored.read_through:
            await self.stored.refresh()
        while (self._waiting() or self._turns) and not self._is_closed:
            found = await self._survey()
            if changes != self._changes:
                nap_s, changes, since = 0.001, self._changes, clock.monotonic()
            still_s = clock.monotonic() - since
            waits = {pending: self._find(pending) for pending in self._waiting()}
            answered = self._ready(waits)
            if found.is_unsure and self._journal.has_step_at_work(each.context for each in waits):
                found.is_busy = not answered  # parking would cut it off, and leave no record of its effect
            is_at_rest = not found.is_busy and (not found.is_unsure or still_s > patience_s)
            self._is_replaying &= still_s < _ORDERING_S or not found.is_busy
            if answered and not (found.is_busy and self._is_replaying):
                all_at_once = len(waits) + len(self._turns) > _MOST_ORDERED or answered[0][0] == math.inf
                for _, future, wait in answered if all_at_once else answered[:1]:
                    future.set_result(wait and self._take(wait))
            elif not answered and (new := [each for each, wait in waits.items() if wait is None]):
                if is_at_rest:
                    self._check_for_progress(new)
                await self._open_all(new)
            elif not answered and is_at_rest and waits:
                # One that an earlier execution gave up on is wanted after all, unless a cancel withdrew it.
                revived = [each for each, wait in waits.items() if wait and wait.state != "open"]
                if revived and not await self._store.runs.is_cancelled(self._host.message.run_id):
                    for pending in revived:
                        pending.repeats += 1
                else:
                    await self._park(list(waits), found, changes)
            elif waits or answered:
                self._nudged.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(nap_s := min(2 * nap_s, _LONGEST_NAP_S)):
                        await self._nudged.wait()
                if nap_s == _LONGEST_NAP_S:
                    await self.stored.refresh()

    def _ready(
        self, waits: dict[_Pending, Wait | None]
    ) -> list[tuple[float, asyncio.Future[Any], Wait | None]]:
        """The answers and steps' results that can be given, oldest first."""
        ready: list[tuple[float, asyncio.Future[Any], Wait | None]] = [
            (self.stored.revisions.get(wait.name, self.stored.read_through), each.future, wait)
            for each, wait in waits.items()
            if wait and wait.state == "answered"
        ]
        ready += [(revision, turn, None) for turn, revision in self._turns.items() if not turn.done()]
        return sorted(ready, key=lambda each: each[0])

    async def _survey(self) -> Survey:
        """Whether the handler does nothing but wait. That counts only if two looks in a row agree."""
        looks: list[tuple[Survey, int]] = []
        while len(looks) < 2:
            for _ in range(_TICKS):
                await asyncio.sleep(0)
            roots = filter(None, [self._host.task, *self._journal.tasks])
            if (is_busy := self._journal.is_busy) is not None:
                found = Survey(is_busy(), needs_all=False)
            else:
                found = survey(roots, {*self._turns, *(pending.future for pending in self._pending)})
            if found.is_busy:
                return found
            looks.append((found, self._changes))
        found.is_busy = looks[0] != looks[1]
        return found

    async def _open_all(self, new: list[_Pending]) -> None:
        await self._journal.check_run()
        await self._withdraw_abandoned()  # first, or one of those could take a new wait's signal
        for start in range(0, len(new), _AT_ONCE):
            batch = [each for each in new[start : start + _AT_ONCE] if not each.future.done()]
            tasks = [
                asyncio.create_task(self.stored.open(each.name, each.ask), context=each.context.copy())
                for each in batch
            ]
            for pending, error in zip(
                batch, await asyncio.gather(*tasks, return_exceptions=True), strict=True
            ):
                if error is not None and not pending.future.done():
                    pending.future.set_exception(error)
        await self.stored.refresh()

    async def _park(self, waiting: list[_Pending], found: Survey, changes: int) -> None:
        await self._withdraw_abandoned()
        park = await self.stored.with_answers_saved(Park(WAITS))
        is_busy = self._journal.is_busy
        if changes != self._changes or self._is_closed or (is_busy is not None and is_busy()):
            return
        # Calls last: see `Branches._wake_if_ready`.
        waits = sorted((self.stored.known[each.name] for each in waiting), key=lambda wait: wait.kind == CALL)
        park.kind = CALL if waits[-1].kind == CALL else WAITS
        park.has_long_wait = any(wait.kind in LONG_WAITS for wait in waits)
        park.has_approval = any(wait.kind == APPROVAL for wait in waits)
        park.awaits = [self.stored.wait_id(wait.name) for wait in waits]
        park.branch = Branch(self.stored.journal_id, self.stored.attempt, needs_all=found.needs_all)
        if found.is_blocked:  # what it waits for may be another message's to give, so it needs another try
            age_s = clock.now() - (self._host.message.first_stored_at or clock.now())
            park.due = clock.now() + min(max(age_s, _RETRY_BLOCKED_S[0]), _RETRY_BLOCKED_S[1])
        self.parked = self._journal.leaving = park
        # `asyncio.wait` and `return_exceptions` would take an exception in each branch for its result.
        assert self._host.task is not None
        self.earlier_cancels = self._host.task.cancelling()
        self.has_cancelled = self._host.task.cancel()
        self._stop()

    async def _withdraw_abandoned(self) -> None:
        abandoned, self._abandoned = self._abandoned, []
        await self.stored.withdraw([each.name for each in abandoned], True)

    def _check_for_progress(self, new: list[_Pending]) -> None:
        """A replay that never repeats its request never finds the answer, and would wait for ever."""
        waiting = {each.name for each in self._pending}

        def is_wasted(wait: Wait) -> bool:
            return (
                wait.name not in self._read
                and wait.name not in waiting
                and wait.attempt >= self.stored.attempt
            )

        for scope in sorted({each.question.rpartition("-")[0] for each in new} - {""}):
            newest_first = reversed({**self.stored.known, **self.stored.unsaved}.values())
            in_scope = (wait for wait in newest_first if wait.name.startswith(scope))
            wasted = len(list(itertools.takewhile(is_wasted, in_scope)))
            if wasted >= self._host.config.settings.guardrail.max_cycles:
                cause = (
                    f"{wasted} {scope.rpartition('-')[2]}s went to waste, as each execution asks for another"
                )
                remedy = "Make the part that changes in `ctx.once`, and read the time from `ctx.now`"
                raise GuardrailExceeded("MaxCyclesExceeded", f"{cause}. {remedy}")
