"""The commit of a stateful input: one compare-and-set of the new state together with the outbox.

A record needs no list of applied inputs. Whoever loads it first finishes the outboxes it holds, so by
then every input applied so far has its guard in the stream, and the record's horizon says which inputs
can't have been applied and need no look.

A commit ends with a second write, which clears its outboxes. On a busy key with quick handlers, commits are
chained: the next one does the clearing, and its handlers run while those outboxes are being published.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import Raw
from msgspec.structs import replace

from guildry.core.effects import Effect, Outbox, Place, StateRecord, Trail, Undo, transaction_in
from guildry.durable import clock
from guildry.durable.bucket import Bucket
from guildry.durable.errors import Conflict
from guildry.durable.fence import Fence
from guildry.durable.storage import Storage
from guildry.util.own_context import OwnContext
from guildry.util.tasks import back_off, stop_tasks

EMPTY = b"{}"
GROUP_SIZE = 128
# A group closes early once its handlers have taken this long: its first outputs are waiting.
GROUP_TIME_S = 0.02

Step = tuple[bytes, list[Effect]]


@dataclass(slots=True, eq=False)
class Job:
    commit_id: str
    run_id: str
    sequence: int
    redelivered: bool
    fence: Fence | None
    run: Callable[["Job", bytes], Awaitable[Step]]  # from the state as JSON to the new state and the effects
    ttl_s: float | None = None
    line: list[Place] = field(init=False)  # the key's, as `run` finds it and leaves it
    trail: Trail | None = field(init=False)  # likewise
    done: asyncio.Future[None] = field(init=False)


@dataclass(slots=True)
class Loaded:
    record: StateRecord
    revision: int
    # The jobs of a chained commit. Their outboxes are still in the record, so they can't be acknowledged.
    uncleared: list[Job] = field(default_factory=list)
    publishing: asyncio.Task[Any] | None = None  # of those outboxes

    async def wait_until_published(self) -> None:
        if self.publishing is not None:
            await self.publishing


class Applier(Protocol):
    """What the ledger needs of `Outboxes`."""

    async def finish(self, outbox: Outbox, fence: Fence | None) -> None: ...

    async def finish_all(self, outboxes: list[Outbox], fence: Fence) -> None: ...

    async def next_commit_id(self, run_id: str, commit_id: str, fence: Fence | None) -> str | None: ...


def current_state(record: StateRecord | None) -> bytes:
    if record is None or (record.expires_at is not None and record.expires_at < clock.now()):
        return EMPTY
    return bytes(record.state)


class Ledger:
    """Runs the jobs of each key one at a time, and commits those that queued up as a group."""

    def __init__(self, store: Storage, bucket: Bucket, outboxes: Applier) -> None:
        self._outboxes = outboxes
        self._store = store
        self.bucket = bucket
        self._queues: dict[str, deque[Job]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def submit(self, key: str, label: str, job: Job) -> asyncio.Future[None]:
        """Resolves when the input may be acknowledged. `label` is the key as the user wrote it."""
        job.done = asyncio.get_running_loop().create_future()
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = deque()
            self._start(self._serve(key, label, queue))
        queue.append(job)
        return job.done

    async def read(self, key: str) -> bytes:
        return current_state(await self.bucket.get(key, StateRecord))

    async def has_line(self, key: str) -> bool:
        record = await self.bucket.get(key, StateRecord)
        return record is not None and bool(record.line)

    async def erase(self, key: str) -> bool:
        """Empties a state. Its record stays for a while, since inputs in flight rely on the horizon."""
        while True:
            loaded = await self._load(key, "")
            if current_state(loaded.record) == EMPTY:
                return False
            record = loaded.record
            emptied = StateRecord(
                key=record.key, commits=record.commits + 1, horizon=record.horizon, line=record.line
            )
            ttl_s = None if record.line else self._store.min_age_s
            if await self.bucket.put(key, emptied, loaded.revision, ttl_s=ttl_s):
                return True

    async def settle(self, key: str) -> StateRecord:
        """Finishes the last commit on a key, for when its worker will never be back."""
        await self._clear(key, loaded := await self._load(key, ""))
        return loaded.record

    async def close(self) -> None:
        await stop_tasks(self._tasks)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _serve(self, key: str, label: str, queue: deque[Job]) -> None:
        loaded: Loaded | None = None
        conflicts = 0
        try:
            while queue:
                group = [queue.popleft() for _ in range(min(len(queue), GROUP_SIZE))]
                try:
                    loaded, committed = await self.commit(key, label, group, loaded)
                    _resolve(committed)
                except Exception as error:
                    loaded = None
                    _fail(group[0], error)
                queue.extendleft(job for job in reversed(group) if not job.done.done())
                conflicts = 0 if loaded else conflicts + 1
                if conflicts > 2:
                    await back_off(min(conflicts - 3, 3))
        finally:
            del self._queues[key]

    async def commit(
        self, key: str, label: str, group: list[Job], loaded: Loaded | None = None, may_chain: bool = False
    ) -> tuple[Loaded | None, list[Job]]:
        """One try at the jobs, in order. It may commit only the first few, or none.

        Returns the record as it now stands, if that is known, and the jobs that may be acknowledged.
        With `may_chain` it may leave jobs `uncleared`. Another call must then follow, if only with no jobs.
        """
        loaded = loaded or await self._load(key, label)
        # A redelivery is looked up too: it may have been committed under another version of the agent.
        doubtful = [job for job in group if job.sequence <= loaded.record.horizon or job.redelivered]
        if (earlier := loaded.uncleared) and (doubtful or not group):
            return await self._clear(key, loaded), earlier
        if doubtful and (applied := await self._already_applied(doubtful)):
            # Their commit may be newer than `loaded`, and its worker may have died halfway through.
            return await self._clear(key, await self._load(key, label)), applied
        began = clock.monotonic()
        try:
            record, ran = await _run_group(loaded.record, group)
        except Exception:
            if not earlier:
                raise
            return await self._clear(key, loaded), earlier  # the next try meets the fault by itself
        # Slow handlers would gain nothing, and would hold up the end of the commit before them.
        may_chain = may_chain and clock.monotonic() - began <= GROUP_TIME_S
        await loaded.wait_until_published()
        written_at = clock.now()
        if (revision := await self._write(key, loaded, record)) is None:
            return None, earlier  # whoever wrote since has dropped their outboxes
        loaded = Loaded(record, revision)
        if may_chain and record.undo is None and not record.line:
            loaded.uncleared, loaded.publishing = ran, self._start(self._publish(key, loaded, written_at))
            return loaded, earlier
        if not await self._publish(key, loaded, written_at):
            ran.pop()
        return await self._clear(key, loaded), earlier + ran

    async def _load(self, key: str, label: str) -> Loaded:
        read_at = clock.now()
        record, revision = await self.bucket.read(key, StateRecord)
        loaded = Loaded(record or StateRecord(key=label, commits=0, horizon=0), revision)
        await self._publish(key, loaded, read_at)
        return loaded

    async def _already_applied(self, doubtful: list[Job]) -> list[Job]:
        async def applied(job: Job) -> bool:
            commit_id = await self._outboxes.next_commit_id(job.run_id, job.commit_id, job.fence)
            job.commit_id = commit_id or job.commit_id
            return commit_id is None

        answers = await asyncio.gather(*map(applied, doubtful))
        return [job for job, was_applied in zip(doubtful, answers, strict=True) if was_applied]

    async def _write(self, key: str, loaded: Loaded, committed: StateRecord) -> int | None:
        revision = await self.bucket.put(key, committed, loaded.revision)
        if revision is None and loaded.record.outboxes:
            # Another replica clearing its outbox changes the revision but not the state.
            current, revision = await self.bucket.read(key, StateRecord)
            if current is None or current.commits != loaded.record.commits:
                return None
            return await self.bucket.put(key, committed, revision)
        return revision

    async def _publish(self, key: str, loaded: Loaded, known_at: float) -> bool:
        """False if the last outbox was refused. Its changes are then taken out of `loaded`."""
        if not (outboxes := loaded.record.outboxes):
            return True

        # Inputs are acknowledged only after their outbox has left the record.
        async def still_in_the_record() -> bool:
            return (await self.bucket.read(key, StateRecord))[1] == loaded.revision

        fence, undo = Fence(known_at, self._store.min_age_s, still_in_the_record), loaded.record.undo
        await self._outboxes.finish_all(outboxes if undo is None else outboxes[:-1], fence)
        if undo is not None:
            try:
                await self._outboxes.finish(outboxes[-1], fence)
            except Conflict:
                loaded.record = replace(loaded.record, state=undo.state, line=undo.line, trail=None)
                return False
        return True

    async def _clear(self, key: str, loaded: Loaded) -> Loaded | None:
        """A conflict here is harmless: whoever wrote since has finished the outbox and dropped it."""
        if not loaded.record.outboxes:
            return loaded
        await loaded.wait_until_published()
        record, ttl_s = replace(loaded.record, outboxes=[], undo=None), None
        if record.expires_at is not None and not record.line:
            ttl_s = max(record.expires_at - clock.now(), 0) + self._store.min_age_s
        revision = await self.bucket.put(key, record, loaded.revision, ttl_s=ttl_s)
        return None if revision is None else Loaded(record, revision)


async def _run_group(record: StateRecord, group: list[Job]) -> tuple[StateRecord, list[Job]]:
    """The next record, and the jobs that it accounts for. It raises only what the first job raises."""
    state, line, undo = current_state(record), record.line, None
    trail = record.trail
    ran: dict[str, Job] = {}
    outboxes: list[Outbox] = []
    closes_at, jobs = clock.monotonic() + GROUP_TIME_S, iter(group)

    async def run_jobs() -> bool:
        """True if it stopped only because a handler left a context variable set. The next mustn't see it."""
        nonlocal state, line, trail, undo
        clean = [*copy_context().values()]
        clean_ids = [*map(id, clean)]  # by identity, since `==` would run users' code
        for job in jobs:
            if job.commit_id in ran:
                continue  # a second job with one id waits for the next group, which finds it applied
            job.line, job.trail = line, trail
            try:
                changed, effects = await job.run(job, state)
                if job.fence is not None:
                    await job.fence.check()
            except Exception:
                if not ran:
                    raise
                break
            ran[job.commit_id] = job
            outboxes.append(Outbox(job.commit_id, job.run_id, job.sequence, effects))
            if transaction_in(effects):
                undo = Undo(Raw(state), line)
            # The next job must find a transaction decided, and the holds that it may use stored.
            is_last = undo is not None or job.line[:2] != line[:2]
            state, line, trail = changed, job.line, job.trail
            if is_last or clock.monotonic() > closes_at:
                break
            if [*map(id, copy_context().values())] != clean_ids:
                return True
        return False

    while await OwnContext(run_jobs()):
        pass
    ttl_s = group[0].ttl_s
    return StateRecord(
        key=record.key,
        commits=record.commits + 1,
        horizon=max(record.horizon, *(outbox.sequence for outbox in outboxes)),
        state=Raw(state),
        expires_at=None if ttl_s is None else clock.now() + ttl_s,
        outboxes=outboxes,
        line=line,
        undo=undo,
        trail=trail,
    ), list(ran.values())


def _resolve(jobs: list[Job]) -> None:
    for job in jobs:
        if not job.done.done():
            job.done.set_result(None)


def _fail(job: Job, error: Exception) -> None:
    if not job.done.done():
        job.done.set_exception(error)
