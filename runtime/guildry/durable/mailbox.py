"""A module's queue, which it reads in the stream's order even across crashes.

A queue redelivers out of order, so it is trusted only while its `Pull` has had every delivery.
Otherwise the stream itself is read, from the last message taken up to the one that was delivered.
"""

from collections import deque
from collections.abc import Callable

from guildry.durable.errors import Superseded
from guildry.durable.guild_store import GuildStore
from guildry.durable.module_ledger import ModuleRecord, module_key
from guildry.durable.names import NORMAL, URGENT, token
from guildry.durable.pull import Delivery, Pull
from guildry.durable.queues import ACK_WAIT_S, queue_of
from guildry.durable.store import Entry, QueueConfig
from guildry.spec import AgentSpec
from guildry.spec.topics import INBOX_PREFIX

ENVIRONMENT = ""  # in place of a module id: an environment is its agent's only part
WINDOW = 128
_MOST_BYTES_TAKEN = 2**23


def module_topic(agent_id: str, module_id: str) -> str:
    return f"{INBOX_PREFIX}{agent_id}/{module_id}"


def role_topic(agent_id: str, role: str) -> str:
    """Reaches all of an agent's modules in that role with one stored message."""
    return f"{INBOX_PREFIX}{agent_id}//{role}"


def _lane(module_id: str) -> str:
    return f"m={token(module_id)}"


def _filters(store: GuildStore, agent: AgentSpec) -> dict[str, list[str]]:
    if agent.modules is None:
        return {ENVIRONMENT: store.names.filters([module_topic(agent.id, ENVIRONMENT)], NORMAL)}
    filters = {}
    for role, module in agent.modules.by_role():
        topics = [module_topic(agent.id, module.module_id), role_topic(agent.id, role)]
        filters[module.module_id] = store.names.filters(topics, NORMAL)
        if role == "Perceptor":
            for lane in (NORMAL, URGENT):
                filters[module.module_id] += store.names.filters([INBOX_PREFIX + agent.id], lane)
    return filters


async def _mailboxes(store: GuildStore, agent_id: str) -> dict[str, QueueConfig]:
    configs = (queue.config for queue in await store.backend.queues())
    return {each.module: each for each in configs if each.agent == agent_id and each.module is not None}


async def ensure_mailboxes(store: GuildStore, agent: AgentSpec) -> None:
    assert agent.modular is not None
    existing = await _mailboxes(store, agent.id)
    ack_wait_s = round(ACK_WAIT_S + (agent.modular.snapshot_interval_s or 0), 3)
    for module_id, filters in _filters(store, agent).items():
        current = existing.pop(module_id, None)
        start = current.start if current else await _first_unread(store, agent, module_id)
        name = store.names.consumer(agent.id, _lane(module_id))
        config = QueueConfig(name, agent.id, sorted(filters), ack_wait_s, module=module_id, start=start)
        if config != current:
            await store.backend.put_queue(config)
    for config in existing.values():
        await store.backend.delete_queue(config.name)


async def _first_unread(store: GuildStore, agent: AgentSpec, module_id: str) -> int:
    """A module that was removed midway gets its queue back, as far as that hasn't been trimmed."""
    assert agent.modular is not None
    record = await store.state.bucket.get(module_key(agent.id, module_id), ModuleRecord)
    if record is not None and record.execution == agent.modular.execution:
        return record.horizon + 1
    return await store.messages.stream.last_sequence() + 1


async def is_provisioned(store: GuildStore, agent: AgentSpec) -> bool:
    return _filters(store, agent).keys() <= (await _mailboxes(store, agent.id)).keys()


async def remove_mailboxes(store: GuildStore, agent_id: str) -> None:
    for config in (await _mailboxes(store, agent_id)).values():
        await store.backend.delete_queue(config.name)


class Mailbox:
    def __init__(
        self, store: GuildStore, agent_id: str, module_id: str, on_arrival: Callable[[], None]
    ) -> None:
        self._store = store
        self._address = agent_id, _lane(module_id)
        self._on_arrival = on_arrival
        self._pull = Pull(store, *self._address, self._receive, WINDOW)
        self._subjects: list[str] = []
        self._arrived: deque[tuple[Delivery, bool]] = deque()  # each with whether it is known to be next
        self._unacknowledged: dict[int, Delivery] = {}
        self._ahead: dict[str, Entry | None] = {}  # each subject's next stored message, while catching up
        self._taken = self._owed = self._settled = 0
        self._trusted_lease: int | None = None  # the pull's, for as long as its deliveries are in order
        self._sealed = False

    async def open(self, after: int) -> int:
        """Returns where it starts, which is later than `after` if the queue itself is newer."""
        if (info := await queue_of(self._store, *self._address)) is None:
            raise Superseded("the module is no longer part of the guild")
        self._subjects = info.config.filters
        after = after or info.floor  # a state that was deleted took its place with it
        self._taken = self._settled = max(after, (info.config.start or 1) - 1)
        self._owed = info.delivered
        await self._pull.start()
        return self._taken

    async def close(self) -> None:
        await self._pull.stop()

    async def seal(self, through: int) -> None:
        """From now on `take` yields what is left up to that sequence, and then nothing."""
        await self._pull.stop()
        self._sealed, self._owed = True, through
        self._ahead.clear()

    async def take(self) -> list[tuple[int, bytes]]:
        """The next messages, each with its sequence. It doesn't wait for any to arrive."""
        taken: list[tuple[int, bytes]] = []
        size = 0
        while len(taken) < WINDOW and size < _MOST_BYTES_TAKEN:
            if self._taken < self._owed:
                found = await self._next_stored()
            elif self._arrived and not self._sealed:
                found = await self._next_delivered()
            else:
                break
            if found is not None:
                self._taken = found[0]
                size += len(found[1])
                taken.append(found)
        return taken

    def settle(self, through: int) -> None:
        self._settled = max(self._settled, through)
        if done := [sequence for sequence in self._unacknowledged if sequence <= self._settled]:
            self._unacknowledged[max(done)].ack()  # which covers all the messages before it
            for sequence in done:
                del self._unacknowledged[sequence]

    def _receive(self, delivery: Delivery) -> None:
        pull, is_first = self._pull, delivery.count == 1
        is_trusted = pull.has_had_all and self._trusted_lease == pull.lease
        # First deliveries come in the stream's order, so reading the stream up to one restores the trust.
        pull.has_had_all, self._trusted_lease = True, pull.lease if is_trusted or is_first else None
        self._arrived.append((delivery, is_trusted and is_first))
        self._on_arrival()

    async def _next_delivered(self) -> tuple[int, bytes] | None:
        delivery, is_next = self._arrived.popleft()
        if delivery.sequence <= self._settled:  # delivered again, or late, after its commit
            delivery.ack()
            return None
        delivery.forget()
        self._unacknowledged[delivery.sequence] = delivery
        if delivery.sequence <= self._taken:
            return None
        if is_next:
            return delivery.sequence, await self._store.backend.resolve(delivery.body)
        self._owed = delivery.sequence
        self._ahead.clear()
        return None

    async def _next_stored(self) -> tuple[int, bytes] | None:
        for subject in self._subjects:
            if subject not in self._ahead:
                self._ahead[subject] = await self._store.messages.stream.next(
                    subject, self._taken, resolve=True
                )
        due = [
            (entry, subject)
            for subject, entry in self._ahead.items()
            if entry and entry.sequence <= self._owed
        ]
        if not due:
            self._taken = self._owed
            self._ahead.clear()
            return None
        entry, subject = min(due, key=lambda each: each[0].sequence)
        del self._ahead[subject]
        return entry.sequence, entry.body
