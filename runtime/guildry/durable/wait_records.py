"""The stored side of one execution's waits: it reads, opens and withdraws them. `waits.py` decides when."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from msgspec.structs import replace

from guildry.core.effects import Outbox
from guildry.core.ids import derive_id
from guildry.core.message import Message
from guildry.core.records import APPROVAL, CALL, HUMAN, SIGNAL, Branch, Held, Origin, Wait
from guildry.core.signals import Outdated, Park
from guildry.durable import clock
from guildry.durable.branches import key_of_branch, record_of, wait_key
from guildry.durable.errors import Superseded
from guildry.durable.fence import Fence
from guildry.durable.guild_store import GuildStore
from guildry.durable.playback import current_playback
from guildry.spec import WorkerConfig

Ask = Callable[[str], Awaitable[Park]]  # is given the id of the hold

TIME = "time"
_BEFORE_ANY_ATTEMPT = (-1, 0)


class Host(Protocol):
    config: WorkerConfig
    message: Message
    commit_id: str
    task: asyncio.Task[Any] | None
    has_returned: bool

    @property
    def origin(self) -> Origin | None: ...


class WaitRecords:
    def __init__(self, host: Host, store: GuildStore, journal_id: str, tries: int) -> None:
        self._host, self._store, self.journal_id = host, store, journal_id
        resume, self._run_id = host.message.resume, host.message.run_id
        self._keep_s = host.config.settings.retention.runs_s
        self.attempt = resume.revivals if resume else 0, tries
        self.known: dict[str, Wait] = {}  # by name, in the order of their answers
        self.revisions: dict[str, int] = {}  # of those
        self.unsaved: dict[str, Wait] = {}  # the answers that came with the message
        for name, answer in resume.answers.items() if resume else ():
            attempt = _BEFORE_ANY_ATTEMPT if resume and name in resume.before_retry else self.attempt
            self.unsaved[name] = Wait(name, "", attempt, "answered", answer)
        self._new_times: list[Wait] = []
        self._saving = asyncio.Lock()
        self.read_through = 0
        self.has_read = False

    async def refresh(self) -> None:
        async for stored in self._store.holds.branches.read(self._run_id, self.journal_id, self.read_through):
            self.read_through = stored.revision
            self.known.pop(stored.value.name, None)
            self.known[stored.value.name] = stored.value
            self.revisions[stored.value.name] = stored.revision
        self.has_read = True

    def get(self, name: str) -> Wait | None:
        return self.unsaved.get(name) or self.known.get(name)

    def has_answer(self, question: str) -> bool:
        return (wait := self.get(question)) is not None and wait.state == "answered"

    def wait_id(self, name: str) -> str:
        return derive_id(self.journal_id, name)

    def time(self, name: str) -> float:
        """It is stored only once something that lasts may depend on it, so it needs no `await`."""
        if name not in self.known:
            now = playback.time(name) if (playback := current_playback.get()) else clock.now()
            self.known[name] = Wait(name, TIME, self.attempt, "answered", now, origin=self._host.origin)
            self._new_times.append(self.known[name])
        return float(self.known[name].answer)

    def unsaved_times(self) -> dict[str, float]:
        return {wait.name: wait.answer for wait in self._new_times}

    async def save_times(self) -> None:
        if not self._new_times:
            return
        async with self._saving:
            while self._new_times:
                records, key = self._store.records, self._key((wait := self._new_times[0]).name)
                if not await records.create(key, wait) and await records.get(key, Wait) != wait:
                    raise Outdated
                del self._new_times[0]

    async def with_answers_saved(self, park: Park) -> Park:
        """Or each hold of a chain of waits would carry all the answers before it."""
        await self.save_times()
        for name, wait in self.unsaved.items():
            await self._store.records.create(self._key(name), wait)
        park.drops_answers = True
        return park

    async def open(self, name: str, ask: Ask) -> None:
        """Safe to repeat. The record comes last, and says that the rest is done."""
        store, message = self._store, self._host.message
        park = await ask(wait_id := self.wait_id(name))
        held = Held(
            id=wait_id,
            kind=park.kind,
            agent=self._host.config.agent.id,
            message=replace(message, payload=None, session_state={}, resume=None, id_obj=None),
            since=clock.now(),
            due=park.due,
            question=name,
            answer_when_due=park.answer_when_due,
            pauses_deadline=park.pauses_deadline,
            child_run_id=park.child_run_id,
            detail=park.detail,
            branch=Branch(self.journal_id, self.attempt, park.address),
            revision=self._host.config.revision,
        )

        async def is_unopened() -> bool:
            return await store.records.get(key_of_branch(held), Wait) is None

        fence = Fence(clock.now(), store.min_age_s, is_unopened)
        if await store.holds.put_branch(held):
            with contextlib.suppress(Superseded):
                await store.outboxes.apply(Outbox(wait_id, self._run_id, 0, list(park.effects)), fence)
            if park.address is not None:
                await store.signals.listen(held, self._keep_s)
            if await store.records.create(key_of_branch(held), record_of(held)):
                store.holds.set_timer(held)  # only now, so that a signal that was there comes first
            else:
                await store.holds.branches.clear_if_over(held)

    async def withdraw(self, names: list[str], even_if_answered: bool) -> None:
        """A child run goes on, and a signal that was not read goes to the next wait for it."""
        store = self._store
        # Another execution may have begun to open one of these, or may still do so.
        if unknown := [name for name in names if self.get(name) is None]:
            for name in unknown:
                await store.records.create(self._key(name), Wait(name, "", self.attempt, "withdrawn"))
            await self.refresh()
        for name in names:
            if (wait := self.known.get(name)) is None or wait.kind == CALL:
                continue
            if wait.state != "answered" and (held := await store.holds.get(self._run_id, self.wait_id(name))):
                await store.holds.branches.settle(held, withdraw=True)
            if wait.kind == SIGNAL and even_if_answered:
                ended = await store.records.update(self._key(name), Wait, _withdrawn)
                if ended is not None and ended.answer is not None:
                    await store.signals.give_back(ended, self.wait_id(name), self._keep_s)

    async def clear_answered(self) -> None:
        """Whoever gave an answer may have died and left its hold or signal. Timers and children retry."""
        for wait in self.known.values():
            if wait.kind in (SIGNAL, APPROVAL, HUMAN) and (
                held := await self._store.holds.get(self._run_id, self.wait_id(wait.name))
            ):
                await self._store.holds.branches.clear_if_over(held)
            if wait.address is not None and wait.answer is not None:
                await self._store.signals.drop_if_taken(wait.address, wait.answer["id"])

    def _key(self, name: str) -> str:
        return wait_key(self._run_id, self.journal_id, self.wait_id(name))


def _withdrawn(wait: Wait | None) -> Wait | None:
    return replace(wait, state="withdrawn") if wait and wait.state != "withdrawn" else None
