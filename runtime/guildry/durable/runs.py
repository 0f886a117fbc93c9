"""A run's life in the runs bucket: accepted, launched, ended once, and perhaps retried."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection

import msgspec
from msgspec.structs import replace

from guildry.core.codec import encode
from guildry.core.effects import EndRun, StateRecord
from guildry.core.joins import JoinState
from guildry.core.message import JsonDict, Message, Priority
from guildry.core.records import (
    ASIDE,
    DEAD,
    DEADLINE,
    DEADLINE_EXCEEDED,
    JOIN,
    LONG_WAITS,
    Completion,
    Definition,
    Held,
    LastStep,
    Note,
    Outcome,
    RunError,
    RunEvent,
    RunRecord,
)
from guildry.durable import clock
from guildry.durable.bucket import key_of
from guildry.durable.errors import Superseded
from guildry.durable.fence import Fence
from guildry.durable.holds import Holds, held_key
from guildry.durable.names import address, token
from guildry.durable.remote_tasks import RemoteTasks
from guildry.durable.run_history import RunHistory
from guildry.durable.run_records import RunRecords, run_key
from guildry.durable.run_waits import RunWaits
from guildry.durable.signals import Signals
from guildry.durable.storage import Storage, agent_key

_REMEMBERED_CAUSES = 100
_REMEMBERED_ENDINGS = 64
_CANCELLED = RunError("Cancelled", "the run was cancelled")


class Runs(RunRecords):
    def __init__(self, store: Storage, holds: Holds, history: RunHistory, signals: Signals) -> None:
        super().__init__(store)
        self._holds = holds
        self._history = history
        self._signals = signals
        self._store = store
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_ENDINGS)  # by this process, more than once

    async def usage(self, run_id: str, outcome: Outcome | None) -> JsonDict:
        """So far, which may be more than it was at the run's ending."""
        return await self._history.usage(run_id, outcome.last_step if outcome else None)

    async def recount(self, run_id: str) -> None:
        """Adds to a stopped run's usage what its calls in flight went on to spend."""
        usage = await self._history.usage(run_id, None)

        def count(outcome: Outcome | None) -> Outcome | None:
            # Watchers would get a last step's events again if its record were rewritten.
            if outcome is None or outcome.status == "open" or outcome.last_step is not None:
                return None
            is_newer = usage.get("calls", 0) > outcome.usage.get("calls", 0)
            return replace(outcome, usage=usage) if is_newer else None

        await self._records.update(run_key("outcome", run_id), Outcome, count)

    async def record_event(self, run_id: str, event_id: str, event: RunEvent) -> None:
        """Written at once, and once per id. Following `key_of("*", run_id)` gives a run's whole story."""
        await self._records.create(key_of("event", run_id, event_id), event)

    async def record_step(self, run_id: str, step: LastStep) -> None:
        await self._history.add_step(run_id, step.id, step.record)

    def offer_step(self, run_id: str, step: LastStep, until: float, done: Callable[[bool], None]) -> bool:
        return self._history.offer_step(run_id, step, until, done)

    async def start(self, record: RunRecord, fence: Fence | None = None) -> bool:
        """False if the run exists. The janitor launches a run whose starter died between the two writes."""
        run_id = record.input.run_id
        created = await self._records.create(run_key("run", run_id), record, fence)
        stored = record if created else await self.record(run_id)

        async def too_late() -> bool:
            return False

        if stored is not None:
            # Later than this the input's guard may be gone, and launching is left to the janitor.
            with contextlib.suppress(Superseded):
                await self.launch(stored.input, Fence(stored.started_at, self._store.min_age_s, too_late))
        return created

    async def launch(self, message: Message, fence: Fence | None = None) -> None:
        target = address(message.topic_published_to, message.priority < Priority.NORMAL)
        await self._store.messages.publish(message.run_id, token(message.id), target, encode(message), fence)

    async def end(self, run_id: str, ending: EndRun, cause: str) -> Outcome:
        """The first ending of an attempt stands. `cause` identifies this one, in case it is repeated."""
        key, failing = run_key("outcome", run_id), ending.status == "failed"
        # Adding up costs more the larger the run, and a large run may reach an exit thousands of times.
        earlier = await self.outcome(run_id) if run_id in self._ended else None
        is_over = earlier is not None and earlier.status != "open"
        mine = Outcome(
            ending.status,
            clock.now(),
            output=ending.output,
            error=ending.error,
            usage={} if is_over else await self._history.usage(run_id, ending.last_step),
            causes=[cause] if failing else [],
            last_step=ending.last_step,
            revisions=ending.revisions,
        )

        def settle(current: Outcome | None) -> Outcome | None:
            if current is None:
                return mine
            if cause in current.causes:
                return None
            if current.status == "open":
                causes = current.causes[-_REMEMBERED_CAUSES // 2 :] + mine.causes
                return replace(mine, attempt=current.attempt, causes=causes)
            if current.status == "failed" and ending.status == "completed" and current.late is None:
                return replace(current, late=Completion(ending.output))
            if current.status == "failed" and failing and len(current.causes) < _REMEMBERED_CAUSES:
                return replace(current, causes=[*current.causes, cause])
            return None

        outcome = mine if not is_over and await self._records.create(key, mine) else None
        if outcome is None:
            outcome = await self._records.update(key, Outcome, settle)
            assert outcome is not None
            if run_id not in self._ended:
                self._ended.append(run_id)
        if (step := ending.last_step) and not (outcome.last_step and outcome.last_step.id == step.id):
            await self._history.add_step(run_id, step.id, step.record)
        await self._announce(run_id, outcome, ending)
        if is_over and outcome.at == mine.at:  # a retry reopened it meanwhile
            await self.recount(run_id)
        return outcome

    async def _announce(self, run_id: str, outcome: Outcome, ending: EndRun) -> None:
        if outcome.status in ("failed", "cancelled"):
            await self._records.put(run_key("halt", run_id), Note(outcome.status, clock.now()))
        if ending.caller is not None and outcome.status != "open":
            answer = {
                "run_id": run_id,
                "status": outcome.status,
                "output": outcome.output,
                "error": msgspec.to_builtins(outcome.error),
            }
            await self._holds.release(ending.caller.run_id, ending.caller.held_id, answer)

    async def cancel(self, run_id: str) -> Outcome | None:
        """The run's ending, which is an earlier one if it had ended; None if there is no such run."""
        if (record := await self.record(run_id)) is None:
            return None
        if record.input.run.caller is not None:
            await self._count_waits(run_id)
        outcome = await self.end(
            run_id, EndRun("cancelled", error=_CANCELLED, caller=record.input.run.caller), ""
        )
        if await self.is_cancelled(run_id):
            has_remote_tasks = bool(await RemoteTasks(self._store).of(run_id))
            async for held in self._holds.list(run_id):
                if held.child_run_id is not None:
                    await self.cancel(held.child_run_id)
                await self._holds.cancel(held, has_remote_tasks)
            await self.record_event(run_id, "cancelled", RunEvent("run_cancelled", clock.now()))
        return outcome

    async def cancel_event(self, record: RunRecord) -> None:
        """A plain event has no records of a run until this, so that no other event pays for them."""
        run_id = record.input.run_id
        await self.end(run_id, EndRun("cancelled", error=_CANCELLED), "")  # first, or it would stay open
        await self._records.create(run_key("run", run_id), replace(record, launched=True))
        await self.cancel(run_id)

    async def cancel_rest(self, run_id: str) -> None:
        """Stops the work that a completed or failed run has left. Its ending stands."""
        for kind in ("cancel", "halt"):
            await self._records.put(run_key(kind, run_id), Note("cancelled", clock.now()))
        await self.cancel(run_id)

    async def _count_waits(self, run_id: str) -> None:
        """A child's waits that are cut short have stopped its callers' deadlines all the same."""
        async for held in self._holds.list(run_id):
            if held.pauses_deadline:
                await self.extend_deadline(held)
            elif held.child_run_id is not None:
                await self._count_waits(held.child_run_id)

    async def retry(self, run_id: str, letter_id: str | None = None) -> Outcome | None:
        """Opens a failed run's next attempt and requeues its work. Safe to repeat if it was cut short.

        With `letter_id`, that is the only message to be requeued of those that failed.
        """
        key = run_key("outcome", run_id)
        outcome = await self.outcome(run_id)
        if outcome is None or outcome.status == "completed" or await self.is_cancelled(run_id):
            return outcome

        def renew(record: RunRecord | None) -> RunRecord | None:
            return record and replace(record, deadline=clock.now() + record.timeout_s, launched=True)

        def reopen(current: Outcome | None) -> Outcome | None:
            if current is None or current.status != "failed":
                return None
            attempt = current.attempt + 1
            return Outcome("open", clock.now(), attempt, causes=current.causes, late=current.late)

        if (error := outcome.error) is not None:
            data = {"attempt": outcome.attempt + 1, "error": f"{error.type}: {error.message}"}
            told = RunEvent("run_retried", clock.now(), data=data)
            await self.record_event(run_id, f"retried-{outcome.attempt}", told)
        record = await self._records.update(run_key("run", run_id), RunRecord, renew)
        outcome = await self._records.update(key, Outcome, reopen)
        # Again, since the janitor may have looked at the first write while the run had still failed.
        await self._records.update(run_key("run", run_id), RunRecord, renew)
        # Listed first: a dead letter that fails again at once must not be replayed in a loop.
        for held in [held async for held in self._holds.list(run_id) if held.kind in (DEAD, ASIDE)]:
            if letter_id in (None, held.id) or (held.kind == ASIDE and held.error is None):
                await self._holds.release(run_id, held.id)
        await self._offer_signals(run_id)
        if outcome is not None and outcome.late is not None:
            caller = record.input.run.caller if record else None
            return await self.end(run_id, EndRun("completed", outcome.late.output, caller=caller), "late")
        return outcome

    async def _offer_signals(self, run_id: str) -> None:
        """Those that came while the run had failed."""
        for held in [held async for held in self._holds.list(run_id)]:
            if held.child_run_id is not None:
                await self._offer_signals(held.child_run_id)
            elif held.branch and held.branch.address and (settings := await self._store.settings()):
                await self._signals.match(held.branch.address, settings.retention.runs_s)

    async def open_joins(self, run_id: object) -> list[JoinState]:
        stored = self._records.scan(key_of("join", run_id), StateRecord, consistent=True)
        buckets = [msgspec.json.decode(each.value.state, type=JoinState) async for each in stored]
        return [bucket for bucket in buckets if bucket.opened_at is not None]

    async def paused_by(self, run_id: str) -> Held | None:
        """A wait, of the run or of a child run, that has stopped its deadline."""
        async for held in self._holds.list(run_id):
            if held.pauses_deadline:
                return held
            if held.child_run_id and (within := await self.paused_by(held.child_run_id)):
                return within
        return None

    async def is_resting(self, run_id: str, woken: Collection[str]) -> bool:
        """Whether it needs no timer for its deadline. The end of the rest rewrites the run's record, at which
        the janitor looks again. `woken` are the holds that have done that already."""
        async for held in self._holds.list(run_id):
            if held.kind in LONG_WAITS and held.id not in woken:
                return True
            if held.child_run_id and await self.is_resting(held.child_run_id, woken):
                return True
        return False

    async def enforce_deadline(self, run_id: str) -> float | None:
        """Fails the run if its time is up. Returns when to look again, or None if the run is over."""
        # Holds first: a release extends the deadline before it deletes its hold.
        paused = await self.paused_by(run_id) is not None
        if (record := await self.record(run_id)) is None:
            return None
        caller, now = record.input.run.caller, clock.now()
        outcome = await self.outcome(run_id)
        if outcome is not None and outcome.status != "open":
            await self._announce(run_id, outcome, EndRun(outcome.status, caller=caller))
            return None
        if paused:
            return max(record.deadline, now + min(record.timeout_s, 60))
        if now < record.deadline:
            return record.deadline
        if now < (renewed := await self.clock_restarted_at(run_id) + record.timeout_s):
            return renewed
        error = await self._overdue(run_id, record.timeout_s)
        await self.end(run_id, EndRun("failed", error=error, caller=caller), f"deadline {record.deadline}")
        return None

    async def _overdue(self, run_id: str, timeout_s: float) -> RunError:
        waits = await RunWaits(self._store).of(run_id, only_live=True)
        joins = [str(wait) for wait in waits if wait.kind == JOIN]
        causes = [f"the run did not end within {timeout_s:g} s"]
        for told in ([str(wait) for wait in waits if wait.kind != JOIN], joins):
            causes += list(dict.fromkeys(told))[:3]
        # An error names an agent as its manifest does.
        wiring = await self._records.get(agent_key(waits[0].agent), Definition) if waits else None
        return RunError(DEADLINE_EXCEEDED, "; ".join(causes), wiring.spec["name"] if wiring else None)

    async def fire_timer(self, key: str) -> None:
        """Acts on a hold whose time has come. Any number of processes may."""
        if not key.endswith(f".{DEADLINE}"):
            await self._holds.fire(key)
            return
        held, revision = await self._records.read(key, Held)
        if held is not None:
            await self.watch_deadline(held.message.run_id)
            await self._records.stream.delete(revision)

    async def watch_deadline(self, run_id: str) -> None:
        """Leaves a timer for the next look at an open run's deadline."""
        due = await self.enforce_deadline(run_id)
        record = None if due is None else await self.record(run_id)
        if record is not None and not await self.is_resting(run_id, record.extended_by):
            stub = replace(record.input, payload=None)
            timer = Held(id=DEADLINE, kind=DEADLINE, agent="", message=stub, since=clock.now(), due=due)
            await self._records.put(held_key(run_id, DEADLINE), timer)
