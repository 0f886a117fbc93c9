"""Applies a commit's effects, each at most once however many workers try."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from guildry.core.codec import decode, encode
from guildry.core.effects import (
    DropHold,
    Effect,
    EndRun,
    Hold,
    Outbox,
    Publish,
    RecordEvent,
    RecordStep,
    Refusal,
    Release,
    SendSignal,
    StartRun,
    Transaction,
    UpdateGuildState,
    transaction_in,
)
from guildry.core.guild_state import digest_of, state_after
from guildry.core.ids import derive_id
from guildry.core.message import CLIENT, Message, RunInfo
from guildry.core.records import DEAD, GUILD_STATE_AGENT, Held, RunError
from guildry.durable import clock
from guildry.durable.bucket import Bucket
from guildry.durable.errors import Conflict, Superseded
from guildry.durable.fence import Fence
from guildry.durable.holds import Holds
from guildry.durable.ledger import Job, Ledger, Step
from guildry.durable.names import MARKER, address
from guildry.durable.offers import Offers
from guildry.durable.runs import Runs
from guildry.durable.shared_steps import shared_key, split_off_step, take_steps
from guildry.durable.signals import Signals
from guildry.durable.storage import Storage
from guildry.util.logs import log

_MARKER_BODY = b'{"v":1}'
_REFUSAL_BODY = b'{"v":1,"refused":true}'
_PIPELINE = 256


class Outboxes:
    """Each input leaves one message whose guard is the commit's id: its first output, or else a marker."""

    def __init__(self, store: Storage, holds: Holds, runs: Runs, signals: Signals) -> None:
        self._signals = signals
        self._holds = holds
        self._runs = runs
        # Its commits hold outboxes, and an outbox may update the guild's state through it.
        self.state = Ledger(store, Bucket(store.backend, store.backend.state, store.names.state_prefix), self)
        self._store = store
        self._publish = store.messages.publish

    async def commit(self, outbox: Outbox, fence: Fence | None) -> None:
        """A stateless commit: its first message carries the other effects, and the first stored wins.

        Raises Conflict if the winner's transaction is refused. The input then needs another execution.
        """
        target, body, done = _head(outbox)
        unfinished = len(outbox.effects) > done
        if unfinished:
            rest = Outbox(outbox.commit_id, outbox.run_id, outbox.sequence, outbox.effects[done:])
            body += b"\n" + encode(rest)
        if not await self._publish(outbox.run_id, outbox.commit_id, target, body, fence):
            await self.recover(outbox.run_id, outbox.commit_id, fence)
        elif unfinished:
            await self._apply(outbox, outbox.effects[done:], fence)

    def offer(self, outbox: Outbox, until: float, done: Callable[[bool], None]) -> bool:
        """Tries the commonest commit, of one message, without a task that waits. False if it wasn't tried.
        Whatever the answer, `commit` can follow: the guard tells whether this try was stored."""
        if not outbox.effects:
            target, body = MARKER, _MARKER_BODY
        elif len(outbox.effects) == 1 and type(only := outbox.effects[0]) is Publish:
            target, body = address(only.topic, only.urgent), bytes(only.body)
        else:
            return False
        subject, guard = self._store.names.subjects(outbox.run_id, outbox.commit_id, target)
        return self._store.messages.stream.offer(subject, body, guard, until, done)

    async def recover(self, run_id: str, commit_id: str, fence: Fence | None) -> bool:
        """Whether the input was committed. If it was, what its first message carries is finished."""
        entry = await self._store.messages.guarded(run_id, commit_id, resolve=True)
        if entry is None:
            return False
        if carried := entry.body.partition(b"\n")[2]:
            rest = decode(carried, Outbox)
            await self._apply(rest, rest.effects, fence)
        return True

    async def next_commit_id(self, run_id: str, commit_id: str, fence: Fence | None) -> str | None:
        """The id under which an input has yet to commit, or None. A refused stateless commit uses one up."""
        while True:
            try:
                return None if await self.recover(run_id, commit_id, fence) else commit_id
            except Conflict:
                commit_id = derive_id(commit_id, "again")

    async def finish(self, outbox: Outbox, fence: Fence | None) -> None:
        """Applies an outbox that a state record holds. After a Conflict, the input has no guard."""
        if transaction := transaction_in(outbox.effects):
            await self._transact(outbox, transaction, fence)
            await self._publish(outbox.run_id, outbox.commit_id, MARKER, _MARKER_BODY, fence)
            return
        target, body, done = _head(outbox)
        await self._publish(outbox.run_id, outbox.commit_id, target, body, fence)
        if len(outbox.effects) > done:
            await self._apply(outbox, outbox.effects[done:], fence)

    async def finish_all(self, outboxes: list[Outbox], fence: Fence) -> None:
        """Applies them concurrently. Their first messages are still stored in order."""
        shared, outboxes = take_steps(outboxes)
        if shared is None:
            await self._finish_all(outboxes, fence)
        else:
            storing = self._store.records.create(shared_key(outboxes[0].commit_id), shared, fence)
            await asyncio.gather(storing, self._finish_all(outboxes, fence))

    async def _finish_all(self, outboxes: list[Outbox], fence: Fence) -> None:
        left = await self._offer_all(outboxes, fence.until)
        if len(left) == 1:
            await self.finish(left[0], fence)
        elif left:
            await asyncio.gather(*(self.finish(outbox, fence) for outbox in left))

    async def _offer_all(self, outboxes: list[Outbox], until: float) -> list[Outbox]:
        """Sends them with no task each, until one has more than a message and a step. Returns the rest."""
        offers, offered, offer_step = Offers(), 0, self._runs.offer_step
        for outbox in outboxes:
            last, effects = split_off_step(outbox.effects)
            if last is not None:
                outbox = replace(outbox, effects=effects)
            if not offers.add(self.offer(outbox, until, offers.on_answer)):
                break
            if last and not offers.add(offer_step(outbox.run_id, last.step, until, offers.on_answer)):
                break
            offered += 1
        return outboxes[offered:] if await offers.were_stored() else outboxes

    async def apply(self, outbox: Outbox, fence: Fence) -> None:
        """For effects that belong to no commit."""
        await self._apply(outbox, outbox.effects, fence)

    async def _apply(self, outbox: Outbox, effects: list[Effect], fence: Fence | None) -> None:
        """In order, except that publishes in a row don't wait for each other's answers."""
        row: list[tuple[str, Publish]] = []
        for position, effect in enumerate(effects, 1):
            effect_id = f"{outbox.commit_id}-{position}"
            if isinstance(effect, Publish):
                row.append((effect_id, effect))
                if len(row) == _PIPELINE:
                    await self._publish_row(outbox.run_id, row, fence)
            else:
                await self._publish_row(outbox.run_id, row, fence)
                await self._apply_one(outbox, effect_id, effect, fence)
        await self._publish_row(outbox.run_id, row, fence)

    async def _publish_row(self, run_id: str, row: list[tuple[str, Publish]], fence: Fence | None) -> None:
        publishes = [
            self._publish(run_id, effect_id, address(each.topic, each.urgent), bytes(each.body), fence)
            for effect_id, each in row
        ]
        row.clear()
        if len(publishes) == 1:
            await publishes[0]
        elif publishes:
            await asyncio.gather(*publishes)

    async def _apply_one(self, outbox: Outbox, effect_id: str, effect: Effect, fence: Fence | None) -> None:
        if fence is not None:
            await fence.check()
        match effect:
            case EndRun():
                await self._runs.end(outbox.run_id, effect, effect_id)
            case Hold():
                await self._holds.put(effect.held, fence)
            case DropHold():
                await self._holds.drop(outbox.run_id, effect.held_id)
            case Release():
                await self._holds.release(effect.run_id, effect.held_id)
            case Transaction():
                await self._transact(outbox, effect, fence)
            case StartRun():
                await self._runs.start(effect.record, fence)
            case RecordEvent():
                await self._runs.record_event(outbox.run_id, effect.event_id, effect.event)
            case RecordStep():
                await self._runs.record_step(outbox.run_id, effect.step)
            case SendSignal():
                await self._signals.send(effect, effect_id)
            case UpdateGuildState():
                await self._update_guild_state(outbox, effect_id, effect, fence)

    async def _transact(self, outbox: Outbox, transaction: Transaction, fence: Fence | None) -> None:
        """A transaction is one more input, of the guild's own key. Its guard keeps the verdict."""

        async def run(_: Job, state: bytes) -> Step:
            if transaction.read in (None, digest_of(state)):
                # The next execution meets the same fault before it commits, and reports it as its own.
                with contextlib.suppress(Exception):
                    return state_after(state, transaction.updates), transaction.effects
            return state, [Refusal()]

        store = self._store
        job = Job(transaction.id, outbox.run_id, outbox.sequence, False, fence, run)
        await self.state.submit(store.GUILD_STATE, "", job)
        if (verdict := await store.messages.guarded(outbox.run_id, transaction.id)) is None:
            raise Superseded("the work was finished elsewhere")
        if verdict.body == _REFUSAL_BODY:
            raise Conflict

    async def _update_guild_state(
        self, outbox: Outbox, effect_id: str, effect: UpdateGuildState, fence: Fence | None
    ) -> None:
        """An update by itself, as outboxes stored without a transaction hold it."""

        async def run(_: Job, state: bytes) -> Step:
            try:
                return state_after(state, [effect.update]), []
            except Exception as error:
                return state, await self._dead_update(outbox.run_id, effect_id, effect, error)

        job = Job(effect_id, outbox.run_id, outbox.sequence, False, fence, run)
        await self.state.submit(self._store.GUILD_STATE, "", job)

    async def _dead_update(
        self, run_id: str, effect_id: str, effect: UpdateGuildState, error: Exception
    ) -> list[Effect]:
        """Its sender has committed and can't be run again, so the update itself is the dead letter."""
        log.error("a guild state update can't be applied", run_id=run_id, cause=str(error), id=effect_id)
        failure = RunError(type(error).__name__, f"updating the guild's state: {error}")
        update = Message(sender=CLIENT, topics="", payload=effect.update, run=RunInfo(run_id))
        held = Held(
            id=effect_id, kind=DEAD, agent=GUILD_STATE_AGENT, message=update, since=clock.now(), error=failure
        )
        if (record := await self._runs.record(run_id)) is None:
            return [Hold(held)]
        return [Hold(held), EndRun("failed", error=failure, caller=record.input.run.caller)]


def _head(outbox: Outbox) -> tuple[str, bytes, int]:
    """The address and body of the commit's own message, and how many effects that message accounts for."""
    if outbox.effects and isinstance(first := outbox.effects[0], Publish):
        return address(first.topic, first.urgent), bytes(first.body), 1
    if outbox.effects == [Refusal()]:
        return MARKER, _REFUSAL_BODY, 1
    return MARKER, _MARKER_BODY, 0
