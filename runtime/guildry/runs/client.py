"""Gives a running guild input, and waits for what comes of it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from guildry.core.codec import check_size, encode
from guildry.core.ids import derive_id, is_new_run_id, new_run_id
from guildry.core.message import (
    CLIENT,
    RAW_JSON_FORMAT,
    AgentTag,
    JsonDict,
    Message,
    Owner,
    Priority,
    RunInfo,
)
from guildry.core.records import (
    DELAY,
    JOIN_TIMEOUT,
    RATE_LIMIT,
    REMOTE_TASK,
    SLEEP,
    Held,
    Outcome,
    RunError,
    RunRecord,
)
from guildry.core.reserved import check_outside_input
from guildry.core.values import as_output
from guildry.durable import clock, keyed_events
from guildry.durable.errors import NotStoring
from guildry.durable.guild_store import GuildStore
from guildry.durable.patience import Patience
from guildry.durable.playback import refuse_in_replay
from guildry.durable.queues import handled_through
from guildry.durable.signals import signal_of
from guildry.durable.store import USABLE_QUOTA
from guildry.runs.endings import Endings
from guildry.runs.repeats import differences, listed
from guildry.spec import GuildSettings
from guildry.spec.topics import check_topic
from guildry.util import tracing

_EVENT = "input"  # with its run's id, gives a plain event its own
_POLL_S = 0.05
_SHORT_SLEEP_S = 60.0
_CAPACITY_CHECK_S = 1.0
_REFUSING_S = 10.0  # after NATS has stored nothing, input is refused without a try


class GuildNotFound(LookupError):
    pass


class RunNotFound(LookupError):
    pass


class InputRefused(ValueError):
    pass


class GuildFull(InputRefused):
    pass


class KeyReused(InputRefused):
    def __init__(self, key: str, run_id: str, differing: list[str]) -> None:
        super().__init__(
            f"the id {key!r} belongs to an earlier input (run {run_id}), which differs from this one in "
            f"{listed(differing)}. This one was not sent: give it an id of its own"
        )
        self.run_id = run_id
        self.differing = differing


@dataclass(frozen=True)
class RunResult:
    run_id: str
    status: str
    output: Any = None
    error: RunError | None = None
    usage: JsonDict = field(default_factory=dict)

    @classmethod
    def of(cls, run_id: str, outcome: Outcome) -> RunResult:
        return cls(run_id, outcome.status, outcome.output, outcome.error, outcome.usage)

    def to_dict(self) -> JsonDict:
        error = msgspec.to_builtins(self.error)
        return {
            "run_id": self.run_id,
            "status": self.status,
            "output": self.output,
            "error": error,
            "usage": self.usage,
        }


class GuildClient:
    def __init__(self, store: GuildStore, settings: GuildSettings) -> None:
        self.store = store
        self.settings = settings
        self._endings = Endings(store)
        self._room = 0
        self._room_until = 0.0
        self._measuring = asyncio.Lock()
        self._refusal = "", 0, 0.0  # why, on which connection, and until when

    @classmethod
    async def open(cls, store: GuildStore) -> GuildClient:
        if (settings := await store.settings()) is None:
            raise GuildNotFound(f"NATS holds no guild {store.name!r} in namespace {store.namespace!r}")
        return cls(store, settings)

    async def close(self) -> None:
        await self._endings.close()

    async def submit(
        self,
        payload: Any,
        topic: str | None = None,
        format: str = RAW_JSON_FORMAT,
        to: Sequence[str] = (),
        key: str | None = None,
        timeout_s: float | None = None,
        *,
        run_id: str | None = None,
        priority: Priority = Priority.NORMAL,
        context: JsonDict | None = None,
        overrides: JsonDict | None = None,
        traceparent: str | None = None,
        as_event: bool = False,
        owner: Owner | None = None,
    ) -> str:
        """Returns once the input is stored. The same `key` or `run_id` again starts nothing new, and a
        `key` that comes with another input raises `KeyReused`."""
        store, now = self.store, clock.now()
        if run_id is None and key is not None:
            run_id = await store.origins.run_id_of(key)
        elif run_id is None:
            self._endings.expect(run_id := new_run_id())
        topic = self.settings.entry if topic is None else topic
        timeout_s = timeout_s or self.settings.run_timeout_s
        deadline = None if as_event or self.settings.exit is None else now + timeout_s
        message = Message(
            # A run's record stops a repeat. Once that is trimmed, old guards must not stop a fresh start.
            id=derive_id(run_id, _EVENT if deadline is None else str(now)),
            sender=CLIENT,
            topics=topic,
            topic_published_to=topic,
            payload=payload,
            format=format,
            priority=priority,
            recipient_list=[AgentTag(name=name) for name in to],
            session_state=context or {},
            traceparent=traceparent,
            run=RunInfo(run_id, deadline, overrides=overrides, owner=owner),
            echo=True,
        )
        try:
            check_outside_input(format, check_topic(topic))
            message.payload = as_output(payload, "the input")
            size = len(check_size(encode(message), "the input"))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise InputRefused(str(error)) from error
        try:
            await self._reserve(size)
            is_new = await self._write(message, now, timeout_s)
        except GuildFull:
            if await self.input_of(run_id) is None:
                raise
            is_new = False  # the janitor publishes it, if its first sender didn't
        first = None if is_new or key is None else await self.input_of(run_id)
        if key is not None and first is not None and (differing := differences(first, message)):
            raise KeyReused(key, run_id, differing)
        return run_id

    async def signal(
        self, name: str, key: str | int, payload: Any, idempotency_key: str | None = None
    ) -> bool:
        """Returns once the signal is stored. False if that name and key have had this `idempotency_key`."""
        try:
            signal = signal_of(name, key, payload, self.settings.retention.runs_s)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise InputRefused(str(error)) from error
        await self._reserve(len(encode(signal)))
        return await self.store.signals.send(
            signal, new_run_id() if idempotency_key is None else idempotency_key
        )

    async def _write(self, message: Message, now: float, timeout_s: float) -> bool:
        """False if its id was taken."""
        store, spans = self.store, tracing.tracer()
        with tracing.sending(spans, message, store.name) if spans else contextlib.nullcontext():
            try:
                if (deadline := message.run.deadline) is not None:
                    record = RunRecord(message, now, deadline, timeout_s)
                    return await store.runs.start(record, Patience(store.backend, store.records.stream))
                if not is_new_run_id(message.run_id):
                    return await keyed_events.publish_once(
                        store, message, Patience(store.backend, store.records.stream)
                    )
                await store.runs.launch(message, Patience(store.backend, store.messages.stream))
                return True
            except NotStoring as error:
                cause = f"{error}; send again when it has room"
                self._refusal = cause, store.backend.generation, clock.monotonic() + _REFUSING_S
                raise GuildFull(cause) from None

    async def input_of(self, run_id: str) -> Message | None:
        """Of a run, or of a plain event that has an id, for as long as that is kept."""
        record = await self.store.runs.record(run_id)
        if record is not None and record.input.run.deadline is not None:
            return record.input
        return await keyed_events.remembered(self.store, run_id)

    async def result(self, run_id: str) -> RunResult:
        """Waits for the run's ending, and ends the run itself at its deadline if no worker does."""
        if self.settings.exit is None:
            return RunResult(run_id, "accepted")
        if (outcome := await self._endings.wait(run_id)) is None:
            raise RunNotFound(f"there is no run {run_id!r}")
        return RunResult.of(run_id, outcome)

    async def _reserve(self, size: int) -> None:
        refuse_in_replay(f"sending to the guild {self.store.name!r}")
        cause, generation, until = self._refusal
        if clock.monotonic() < until and generation == self.store.backend.generation:
            raise GuildFull(cause)
        async with self._measuring:  # even with room, so that no input passes one that waits here
            if clock.monotonic() > self._room_until or size > self._room:
                self._room = await self._measure_room(size)
                self._room_until = clock.monotonic() + _CAPACITY_CHECK_S
        self._room -= 2 * size + 1024  # a run stores its input twice: as a message and in its record

    async def _measure_room(self, needed: int) -> int:
        limit = self.settings.retention.max_bytes
        used = await self.store.backend.stored_bytes(exact_above=limit // 2 - needed)
        if used + needed > limit:
            raise GuildFull(
                f"the guild is full: it holds {used:,} bytes and retention.max_bytes is {limit:,}; "
                "send again when it has caught up, or raise the limit"
            )
        taken, quota = await self.store.backend.quota()
        if quota is None:
            return limit - used
        if (spare := int(quota * USABLE_QUOTA - taken)) < needed:
            raise GuildFull(f"the NATS account is nearly full: it holds {taken:,} of {quota:,} bytes")
        return min(limit - used, spare)

    async def position(self) -> int:
        return await self.store.messages.stream.last_sequence()

    async def messages(
        self, after: int = 0, follow: bool = False, run_id: str | None = None
    ) -> AsyncIterator[Message]:
        """The guild's retained messages past a `position`, one for each topic that they went to."""
        while True:
            async for entry, message in self.store.messages.scan(after, run_id):
                after = entry.sequence
                if message is not None:
                    yield message
            if not follow:
                return
            await asyncio.sleep(_POLL_S)

    async def until_idle(self) -> None:
        """Waits until nothing is queued, being handled, or about to be retried."""
        while True:
            position = await self.position()
            consumers = await self.store.backend.queues()
            busy = any(each.backlog for each in consumers) or not all(
                await asyncio.gather(*(handled_through(self.store, each, position) for each in consumers))
            )
            busy = busy or any([_wakes_by_itself(held) async for held in self.store.holds.list()])
            if not busy and position == await self.position():
                return
            await asyncio.sleep(_POLL_S)


def _wakes_by_itself(held: Held) -> bool:
    """False for a wait for a person or for a join's last input, even though it has a time limit."""
    if held.kind in (SLEEP, DELAY, REMOTE_TASK):  # a run's long sleep is for whoever awaits its result
        return held.message.run.deadline is None or (held.due or 0) < clock.now() + _SHORT_SLEEP_S
    return (
        held.due is not None
        and (not held.pauses_deadline or held.kind == RATE_LIMIT)
        and held.kind != JOIN_TIMEOUT
    )
