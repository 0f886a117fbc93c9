"""Runs one module: calls its hooks for messages and due steps, and chooses which of them share a commit."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
import structlog
from msgspec import Raw, Struct

from guildry.agents.startup import StartupError
from guildry.core.codec import decode, from_json
from guildry.core.message import AgentTag
from guildry.durable.guild_store import GuildStore
from guildry.durable.ledger import GROUP_TIME_S
from guildry.durable.mailbox import WINDOW, Mailbox, module_topic, role_topic
from guildry.durable.module_ledger import PARCEL_FORMAT, Letters, ModuleLedger, Parcel
from guildry.modules.actors import Actor
from guildry.modules.context import RECEIVERS, Letter
from guildry.spec.modules import Environment, Modules
from guildry.spec.topics import INBOX_PREFIX

HookThread = Callable[[Callable[[], Any]], Awaitable[Any]]

_SLOW_COMMIT_S = 0.004
_LONGEST_LINGER_S = 0.05
_STEP = 0, b""  # takes its place in the queue behind the messages that came before it was due

_read_parcel = msgspec.json.Decoder(Parcel).decode

log = structlog.get_logger()


class _Envelope(Struct):
    sender: AgentTag
    payload: Raw
    format: str = ""


class ModuleRunner:
    def __init__(
        self,
        store: GuildStore,
        actor: Actor,
        spec: Modules | Environment,
        holder: str,
        on_hook_thread: HookThread,
    ) -> None:
        self.actor = actor
        self.context = context = actor.context
        self._spec = spec
        self._on_hook_thread = on_hook_thread
        self._wake = asyncio.Event()
        self._ledger = ModuleLedger(store, context.agent_id, context.module_id, holder)
        self._mailbox = Mailbox(store, context.agent_id, context.module_id, self._wake.set)
        self._queue: deque[tuple[int, bytes]] = deque()
        self._step_queued = self._halted = False
        self._unstored = False  # hooks have run since the last snapshot
        self._outbox_stored = False
        self._snapshot_due = self._commit_s = 0.0
        self.steps = self.messages = 0

    async def open(self) -> None:
        self.record = record = await self._ledger.take_over(self._spec.execution)
        self.context.stop_reason = record.stop_reason

        def start() -> None:
            stored = from_json(record.state)
            self.actor.start(stored and self.actor.read(stored), record.begun)
            self.actor.dump()  # a field that can't be stored is better found before anything has run

        await self._guarded(start)
        record.horizon = await self._mailbox.open(record.horizon)

    def halt(self) -> None:
        self._halted = True
        self._wake.set()

    async def run(self) -> None:
        """Returns, with all stored, when it is halted, asks to stop, or has used up the agent's time."""
        while not self._halted and self._now() < 0:
            await self._sleep(-self._now())
        if not self._halted:
            await self._begin()
        limit = self._spec.exec_duration or math.inf
        while not self._halted and self.context.stop_reason is None and (now := self._now()) < limit:
            self._wake.clear()
            if len(self._queue) < WINDOW:
                self._queue += await self._mailbox.take()
            if self.actor.periodic and not self._step_queued and now >= self.record.due:
                self._queue.append(_STEP)
                self._step_queued = True
            if self._queue:
                await self._turn(self._work)
                await self._linger()
            elif self._unstored and time.monotonic() >= self._snapshot_due:
                await self._turn(_nothing, store=True)
            else:
                await self._sleep(min(limit, self._next_duty(now)) - self._now())
        if self._unstored or self._outbox_stored:
            await self._turn(_nothing, store=True)

    async def finish(self, through: int) -> None:
        await self._mailbox.seal(through)
        if self.record.ended:
            return
        await self._begin()
        self._queue = deque(each for each in self._queue if each is not _STEP)
        deadline = time.monotonic() + self._spec.module_term_timeout
        while True:
            self._queue += [] if self._queue else await self._mailbox.take()
            if not self._queue:
                break
            if time.monotonic() > deadline:
                log.warning("messages were left unhandled at module_term_timeout", of=self.context.name)
                break
            await self._turn(self._work)
        self.record.ended = True
        await self._turn(partial(self.actor.call, "on_last"), store=True)
        if self._outbox_stored:
            await self._turn(_nothing, store=True)

    def _now(self) -> float:
        now = self.context.time
        assert now is not None
        return now

    def _next_duty(self, now: float) -> float:
        times = [self.record.due] if self.actor.periodic else []
        if self._unstored:
            times.append(now + self._snapshot_due - time.monotonic())
        if isinstance(self._spec, Modules) and self._spec.control_frequency > 0:
            times.append(now + self._spec.control_frequency)
        return min(times, default=math.inf)

    async def _sleep(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(min(seconds, 3600), self._wake.set)
        await self._wake.wait()
        self._wake.clear()
        timer.cancel()

    async def _linger(self) -> None:
        """Slow commits mean a busy machine. Letting messages gather makes fewer of them."""
        took, self._commit_s = self._commit_s, 0.0
        if took > _SLOW_COMMIT_S and not self._queue:
            until_step = self.record.due - self._now() if self.actor.periodic else math.inf
            await asyncio.sleep(min(2 * took, _LONGEST_LINGER_S, until_step))

    async def _begin(self) -> None:
        if not self.record.begun:
            self.record.begun = True
            await self._turn(partial(self.actor.call, "on_first"), store=True)

    async def _turn(self, hooks: Callable[[], None], store: bool = False) -> None:
        record, context, interval = self.record, self.context, self._spec.snapshot_interval_s
        horizon = record.horizon

        def call_hooks() -> bytes | None:
            hooks()
            due = store or interval is None or context.stop_reason or time.monotonic() >= self._snapshot_due
            return self.actor.dump() if due else None

        state = await self._guarded(call_hooks)
        letters, context.letters = context.letters, []
        outboxes = self._ledger.wrap(self._sort(letters), record.horizon) if letters else []
        if state is None:
            self._unstored = True
            await self._ledger.publish(outboxes)
            return
        changed = record.horizon != horizon or record.stop_reason != context.stop_reason or self._unstored
        if store or outboxes or changed or state != memoryview(record.state):
            record.state, record.stop_reason, record.time = Raw(state), context.stop_reason, self._now()
            began = time.monotonic()
            await self._ledger.commit(record, outboxes)
            self._commit_s = time.monotonic() - began
            await self._ledger.publish(outboxes)
            self._mailbox.settle(record.horizon)
            self._unstored, self._outbox_stored = False, bool(outboxes)
        self._snapshot_due = time.monotonic() + (interval or 0)

    async def _guarded(self, hooks: Callable[[], Any]) -> Any:
        try:
            return await self._on_hook_thread(hooks)
        except Exception as raised:
            error = raised.__cause__ if isinstance(raised, Exited) and raised.__cause__ else raised
            where = f"{self.context.name}, in {self.actor.hook}"
            log.error("a hook failed", of=where, exc_info=error)
            reason = "StartFailed" if self.context.origin is None else "HookFailed"
            cause = error if isinstance(error, StartupError) else StartupError.caused_by(error, reason)
            text = str(cause).removeprefix("ModuleError: ")
            raise StartupError(cause.reason, f"{where}: {text}") from None

    def _work(self) -> None:
        """On the hooks' thread. What has queued up shares one commit, as far as it is quick."""
        closes_at, asked = time.monotonic() + GROUP_TIME_S, self.context.stop_reason
        while self._queue:
            item = self._queue.popleft()
            if item is _STEP:
                self._step()
            else:
                self._deliver(item[1])
                self.record.horizon = item[0]
            if self.context.stop_reason != asked or time.monotonic() > closes_at:
                return

    def _step(self) -> None:
        assert isinstance(self._spec, Modules)
        self.actor.call("step")
        self.steps += 1
        self._step_queued = False
        self.record.due = max(self.record.due + self._spec.step_frequency, self._now())

    def _deliver(self, body: bytes) -> None:
        actor, envelope = self.actor, decode(body.partition(b"\n")[0], _Envelope)
        agent_id = envelope.sender.id or ""
        if envelope.format != PARCEL_FORMAT:  # from an ordinary agent or a client, to the agent's inbox
            if actor.receives:
                self.messages += 1
                actor.deliver(agent_id, "", "on_message", {"msg": from_json(envelope.payload)})
            return
        parcel = _read_parcel(envelope.payload)
        sender = f"{agent_id}/{parcel.module}"
        letters = parcel.letters.get(self.context.module_id) or (
            actor.receives and parcel.letters.get(RECEIVERS)
        )
        # Receivers' letters travel in a parcel of their own, beside any other with the same stamp.
        channel = sender + RECEIVERS if RECEIVERS in parcel.letters else sender
        if not letters or parcel.stamp <= self.record.heard.get(channel, (0, 0)):
            return
        self.record.heard[channel] = parcel.stamp
        for hook, arguments in letters:
            self.messages += 1
            actor.hook = hook
            actor.deliver(agent_id, parcel.module, hook, actor.read(arguments))

    def _sort(self, letters: list[Letter]) -> dict[str, Letters]:
        """Letters for several modules in one role share a parcel, which saves the server most of its work."""
        own, modules = self.context.agent_id, self.context.directory.internal
        groups: dict[tuple[str, str, str], Letters] = {}
        for agent_id, module_id, hook, arguments in letters:
            within = agent_id == own and module_id != RECEIVERS
            group = (agent_id, modules[module_id].module_type, "") if within else (agent_id, "", module_id)
            groups.setdefault(group, {}).setdefault(module_id, []).append((hook, Raw(arguments)))
        by_topic = {}
        for (agent_id, role, _), parcel in groups.items():
            if RECEIVERS in parcel:
                by_topic[INBOX_PREFIX + agent_id] = parcel
            elif len(parcel) > 1 and _is_light(parcel):
                by_topic[role_topic(agent_id, role)] = parcel
            else:
                by_topic |= {module_topic(agent_id, each): {each: parcel[each]} for each in parcel}
        return by_topic


class Exited(Exception):
    """Stands for a hook's SystemExit or the like, which a future can't carry."""


def _is_light(parcel: Letters) -> bool:
    return sum(len(arguments) for letters in parcel.values() for _, arguments in letters) < 2**15


def _nothing() -> None:
    pass
