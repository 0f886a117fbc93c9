"""The commit of a stateful input: one compare-and-set of the new state together with the outbox.

A record needs no list of applied inputs. Whoever loads it first finishes the outboxes it holds, so by
then every input applied so far has its guard in the stream, and the record's horizon says which inputs
can't have been applied and need no look.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Raw
from msgspec.structs import replace

from guildry.bus.bucket import Bucket
from guildry.bus.connection import back_off
from guildry.bus.fence import Fence
from guildry.bus.tasks import stop_tasks
from guildry.core.effects import Effect, Outbox, StateRecord

if TYPE_CHECKING:
    from guildry.bus.store import GuildStore

EMPTY = b"{}"
GROUP_SIZE = 128
# A group closes early once its handlers have taken this long: a conflict would run them all again.
GROUP_TIME_S = 0.02

Step = tuple[bytes, list[Effect]]


@dataclass(slots=True, eq=False)
class Job:
    commit_id: str
    run_id: str
    sequence: int
    redelivered: bool
    fence: Fence | None
    run: Callable[[bytes], Awaitable[Step]]  # from the state as JSON to the new state and the effects
    ttl_s: float | None = None
    done: asyncio.Future[None] = field(init=False)


@dataclass(slots=True)
class _Loaded:
    record: StateRecord
    revision: int


def current_state(record: StateRecord | None) -> bytes:
    if record is None or (record.expires_at is not None and record.expires_at < time.time()):
        return EMPTY
    return bytes(record.state)


class Ledger:
    """Runs the jobs of each key one at a time, and commits those that queued up as a group."""

    def __init__(self, store: GuildStore, bucket: Bucket) -> None:
        self._store = store
        self.bucket = bucket
        self._queues: dict[str, deque[Job]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, key: str, label: str, job: Job, first: bool = False) -> asyncio.Future[None]:
        """Resolves when the input may be acknowledged. `label` is the key as the user wrote it."""
        job.done = asyncio.get_running_loop().create_future()
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = deque()
            task = asyncio.create_task(self._serve(key, label, queue))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        (queue.appendleft if first else queue.append)(job)
        return job.done

    async def read(self, key: str) -> bytes:
        return current_state(await self.bucket.get(key, StateRecord))

    async def erase(self, key: str) -> bool:
        """Empties a state. Its record stays for a while, since inputs in flight rely on the horizon."""
        while True:
            loaded = await self._load(key, "")
            if current_state(loaded.record) == EMPTY:
                return False
            record = loaded.record
            emptied = StateRecord(key=record.key, commits=record.commits + 1, horizon=record.horizon)
            if await self.bucket.put(key, emptied, loaded.revision, ttl_s=self._store.min_age_s):
                return True

    async def settle(self, key: str) -> None:
        """Finishes the last commit on a key, for when its worker will never be back."""
        await self._clear(key, await self._load(key, ""))

    async def close(self) -> None:
        await stop_tasks(self._tasks)

    async def _serve(self, key: str, label: str, queue: deque[Job]) -> None:
        loaded: _Loaded | None = None
        conflicts = 0
        try:
            while queue:
                group = [queue.popleft() for _ in range(min(len(queue), GROUP_SIZE))]
                try:
                    loaded = await self._commit_group(key, loaded or await self._load(key, label), group)
                except Exception as error:
                    loaded = None
                    for job in group:
                        _fail(job, error)
                queue.extendleft(job for job in reversed(group) if not job.done.done())
                conflicts = 0 if loaded else conflicts + 1
                if conflicts > 2:
                    await back_off(min(conflicts - 3, 3))
        finally:
            del self._queues[key]

    async def _load(self, key: str, label: str) -> _Loaded:
        read_at = time.time()
        record, revision = await self.bucket.read(key, StateRecord)
        loaded = _Loaded(record or StateRecord(key=label, commits=0, horizon=0), revision)
        await self._publish(key, loaded, read_at)
        return loaded

    async def _commit_group(self, key: str, loaded: _Loaded, group: list[Job]) -> _Loaded | None:
        """Resolves the jobs that it finishes. Returns the record as it now stands, if that is known."""
        record = loaded.record
        if applied := await self._already_applied(record, group):
            # Their commit may be newer than `record`, and its worker may have died halfway through.
            cleared = await self._clear(key, await self._load(key, record.key))
            _resolve(applied)
            return cleared
        state, outboxes, ttl_s = current_state(record), [], None
        taken: set[str] = set()
        closes_at = time.monotonic() + GROUP_TIME_S
        ran: list[Job] = []
        for job in group:
            if job.commit_id in taken or job.done.done():
                continue  # a second job with one id waits for the next group, which finds it applied
            try:
                changed, effects = await job.run(state)
                if job.fence is not None:
                    await job.fence.check()
            except Exception as error:
                _fail(job, error)
                continue
            state = changed
            taken.add(job.commit_id)
            ran.append(job)
            outboxes.append(Outbox(job.commit_id, job.run_id, job.sequence, effects))
            ttl_s = job.ttl_s
            if time.monotonic() > closes_at:
                break
        if outboxes:
            committed = StateRecord(
                key=record.key,
                commits=record.commits + 1,
                horizon=max(record.horizon, *(outbox.sequence for outbox in outboxes)),
                state=Raw(state),
                expires_at=None if ttl_s is None else time.time() + ttl_s,
                outboxes=outboxes,
            )
            written_at = time.time()
            if (revision := await self._write(key, loaded, committed)) is None:
                return None
            loaded = _Loaded(committed, revision)
            await self._publish(key, loaded, written_at)
        cleared = await self._clear(key, loaded)
        _resolve(ran)
        return cleared

    async def _already_applied(self, record: StateRecord, group: list[Job]) -> list[Job]:
        async def applied(job: Job) -> bool:
            return await self._store.outboxes.recover(job.run_id, job.commit_id, job.fence)

        # A redelivery is looked up too: it may have been committed under another version of the agent.
        doubtful = [job for job in group if job.sequence <= record.horizon or job.redelivered]
        if not doubtful:
            return []
        answers = await asyncio.gather(*map(applied, doubtful))
        return [job for job, was_applied in zip(doubtful, answers, strict=True) if was_applied]

    async def _write(self, key: str, loaded: _Loaded, committed: StateRecord) -> int | None:
        revision = await self.bucket.put(key, committed, loaded.revision)
        if revision is None and loaded.record.outboxes:
            # Another replica clearing its outbox changes the revision but not the state.
            current, revision = await self.bucket.read(key, StateRecord)
            if current is None or current.commits != loaded.record.commits:
                return None
            return await self.bucket.put(key, committed, revision)
        return revision

    async def _publish(self, key: str, loaded: _Loaded, known_at: float) -> None:
        if not (outboxes := loaded.record.outboxes):
            return

        # Inputs are acknowledged only after their outbox has left the record.
        async def still_in_the_record() -> bool:
            return (await self.bucket.read(key, StateRecord))[1] == loaded.revision

        fence = Fence(known_at, self._store.min_age_s, still_in_the_record)
        if len(outboxes) == 1:
            await self._store.outboxes.finish(outboxes[0], fence)
        else:
            await asyncio.gather(*(self._store.outboxes.finish(outbox, fence) for outbox in outboxes))

    async def _clear(self, key: str, loaded: _Loaded) -> _Loaded | None:
        """A conflict here is harmless: whoever wrote since has finished the outbox and dropped it."""
        if not loaded.record.outboxes:
            return loaded
        record, ttl_s = replace(loaded.record, outboxes=[]), None
        if record.expires_at is not None:
            ttl_s = max(record.expires_at - time.time(), 0) + self._store.min_age_s
        revision = await self.bucket.put(key, record, loaded.revision, ttl_s=ttl_s)
        return None if revision is None else _Loaded(record, revision)


def _resolve(jobs: list[Job]) -> None:
    for job in jobs:
        if not job.done.done():
            job.done.set_result(None)


def _fail(job: Job, error: Exception) -> None:
    if not job.done.done():
        job.done.set_exception(error)
