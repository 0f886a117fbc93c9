"""Messages that wait outside the queue: retries, timers, approvals, calls, dead letters."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from guildry.core.codec import encode
from guildry.core.effects import Outbox, UpdateGuildState
from guildry.core.message import Priority, Resume
from guildry.core.records import (
    APPROVAL,
    ASIDE,
    DEAD,
    DEADLINE,
    GUILD_STATE_AGENT,
    HUMAN,
    LONG_WAITS,
    ORPHANED,
    RETRIES,
    STRANDED,
    Held,
)
from guildry.core.updates import StateUpdate
from guildry.durable import clock
from guildry.durable.branches import Branches
from guildry.durable.branches import held_key as held_key
from guildry.durable.bucket import ANY
from guildry.durable.errors import Superseded
from guildry.durable.fence import Fence
from guildry.durable.names import address
from guildry.durable.remote_tasks import RemoteTasks
from guildry.durable.run_records import RunRecords
from guildry.durable.storage import Storage
from guildry.spec.topics import INBOX_PREFIX
from guildry.util.tasks import stop_tasks

# Later than this, the janitor's second of delay doesn't matter.
_NEAR_S = 60.0


def _wake_id(held_id: str) -> str:
    return f"{held_id}-w"


def _may_last(held: Held) -> bool:
    return held.kind in (APPROVAL, HUMAN, *LONG_WAITS) or bool(held.awaits)


class Holds:
    def __init__(self, store: Storage, commit: Callable[[Outbox, Fence], Awaitable[None]]) -> None:
        """`commit` replays a dead letter that is an update of the guild's state, and has no agent."""
        self._commit = commit
        self._runs = RunRecords(store)
        self._store = store
        self.branches = Branches(store, self.release)
        self._timers: dict[str, asyncio.Task[None]] = {}

    async def put(self, held: Held, fence: Fence | None = None) -> None:
        store, run_id = self._store, held.message.run_id
        key = held_key(run_id, held.id)
        await store.records.create(key, held, fence)
        if await store.messages.guarded(run_id, _wake_id(held.id)):
            await store.records.delete(key)  # a repeated outbox wrote it again after its release
        elif held.kind == ASIDE and held.error is None and not await self._runs.has_failed(run_id):
            await self.release(run_id, held.id)  # a retry came between the worker's look and this write
        elif (held.in_line or _may_last(held)) and await self._runs.is_cancelled(run_id):
            # The cancel came before this write, and so missed it.
            await self.cancel(held, bool(await RemoteTasks(store).of(run_id)))
        elif held.awaits:
            await self.branches.note_parked(held)
        else:
            self.set_timer(held)

    async def put_branch(self, held: Held) -> bool:
        """False if its wait is over already."""
        await self._store.records.create(held_key(held.message.run_id, held.id), held)
        if await self._runs.is_cancelled(held.message.run_id):
            await self.branches.settle(held, withdraw=True)
            return False
        return not await self.branches.clear_if_over(held)

    def set_timer(self, held: Held) -> None:
        key = held_key(held.message.run_id, held.id)
        if held.due is not None and held.due < clock.now() + _NEAR_S and key not in self._timers:
            self._timers[key] = asyncio.create_task(self._fire_on_time(key, held.due))

    async def get(self, run_id: str, held_id: str) -> Held | None:
        return await self._store.records.get(held_key(run_id, held_id), Held)

    async def wake_up_sequence(self, run_id: str, held_id: str) -> int | None:
        """Where in the stream a released hold's message is."""
        entry = await self._store.messages.guarded(run_id, _wake_id(held_id))
        return entry and entry.sequence

    async def list(self, run_id: str | None = None, kind: str | None = None) -> AsyncIterator[Held]:
        pattern = held_key(ANY if run_id is None else run_id)
        roster = None
        async for stored in self._store.records.scan(pattern, Held, consistent=run_id is not None):
            roster = roster or await self._store.read_roster()
            stored.value.agent = roster.current_id(stored.value.agent)
            if stored.value.kind == kind or (kind is None and stored.value.kind != DEADLINE):
                yield stored.value

    async def drop(self, run_id: str, held_id: str) -> bool:
        key = held_key(run_id, held_id)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return await self._store.records.delete(key)

    async def cancel(self, held: Held, has_remote_tasks: bool) -> None:
        """Ends a cancelled run's hold. A worker gets it, to pass on its turn or cancel a remote task."""
        if held.is_branch:
            await self.branches.settle(held, withdraw=True)
        elif held.in_line or (has_remote_tasks and held.is_waiting):
            await self.release(held.message.run_id, held.id)
        elif held.kind != DEAD:
            await self.drop(held.message.run_id, held.id)

    async def release(self, run_id: str, held_id: str, answer: Any = None) -> bool:
        """Queues the message again for its agent. Of all who release one hold, only the first gets True."""
        key, read_at = held_key(run_id, held_id), clock.now()
        held, revision = await self._store.records.read(key, Held)
        return held is not None and await self._wake(key, held, revision, read_at, answer)

    async def fire(self, key: str) -> None:
        """Releases a hold whose time has come."""
        read_at = clock.now()
        held, revision = await self._store.records.read(key, Held)
        if held is not None:
            await self._wake(key, held, revision, read_at, held.answer_when_due)

    async def close(self) -> None:
        await stop_tasks(self._timers.values())

    async def _fire_on_time(self, key: str, due: float) -> None:
        try:
            await asyncio.sleep(due - clock.now())
        finally:
            self._timers.pop(key, None)
        await self.fire(key)

    async def _wake(self, key: str, held: Held, revision: int, read_at: float, answer: Any) -> bool:
        store, message = self._store, held.message
        if held.is_branch:
            return (await self.branches.settle(held, answer))[1]
        if held.pauses_deadline:
            await self._runs.extend_deadline(held)
        answers = dict(message.resume.answers) if message.resume else {}
        earlier = answers if held.kind in RETRIES or not message.resume else message.resume.before_retry
        before_retry = [question for question in earlier if question != held.question]
        if held.question is not None:
            answers.pop(held.question, None)  # so that the newest is last
            answers[held.question] = answer
        revivals = (message.resume.revivals if message.resume else 0) + (held.kind in (DEAD, ASIDE))
        resume = Resume(_wake_id(held.id), held.id, held.kind, held.tries, answers, before_retry, revivals)
        if held.pinned:
            resume.revision = held.revision
        resume.approved = held.approved
        if held.kind in (STRANDED, ORPHANED) and (earlier_resume := message.resume):  # only a detour
            resume.approved, resume.place = earlier_resume.approved, earlier_resume.place
            if held.kind == STRANDED:
                resume.reason = earlier_resume.reason
        woken = replace(message, resume=resume)
        inbox = address(INBOX_PREFIX + held.agent, message.priority < Priority.NORMAL)

        # The worker that takes the wake-up deletes the hold before it acknowledges.
        async def still_held() -> bool:
            return (await store.records.read(key, Held))[1] == revision

        try:
            fence = Fence(read_at, store.min_age_s, still_held)
            if held.agent == GUILD_STATE_AGENT:
                update = UpdateGuildState(msgspec.convert(message.payload, StateUpdate))
                position = await store.messages.stream.last_sequence()
                await self._commit(Outbox(_wake_id(held.id), message.run_id, position, [update]), fence)
                first = True
            else:
                first = await store.messages.publish(
                    message.run_id, _wake_id(held.id), inbox, encode(woken), fence
                )
        except Superseded:
            return False
        await store.records.stream.delete(revision)
        return first
