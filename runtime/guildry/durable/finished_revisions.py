"""Tells when a revision can have no more work, so that retiring it strands nothing.

Work can be out of sight: in a commit whose worker died before it stored the hold, or on its way to a former
canary. Its input is then still in the agent's own queues. So a revision is finished only if it has no work
both before and after those are handled, and was given none in between.
"""

from collections import Counter
from typing import NamedTuple

from guildry.durable.guild_store import GuildStore
from guildry.durable.names import LANES
from guildry.durable.revision_work import is_handled, revisions_with_work

AgentRevision = tuple[str, str]  # an agent's id, and one of its revisions


class _Idle(NamedTuple):
    position: int  # of the stream, once the revision was seen to have no work
    deliveries: int  # from its queues, by then


class FinishedRevisions:
    def __init__(self, store: GuildStore) -> None:
        self._store = store
        self._idle: dict[AgentRevision, _Idle] = {}

    async def among(self, revisions: set[AgentRevision]) -> set[AgentRevision]:
        """None of them may be a running canary, or have a worker on its agent's own queues."""
        self._idle = {each: idle for each, idle in self._idle.items() if each in revisions}
        if new := revisions - self._idle.keys():
            deliveries = await self._deliveries()
            new -= await revisions_with_work(self._store)
            position = await self._store.messages.stream.last_sequence()
            self._idle |= {each: _Idle(position, deliveries[each]) for each in sorted(new)}
        ripe = {
            each: idle
            for each, idle in self._idle.items()
            if await is_handled(self._store, each[0], LANES, idle.position)
        }
        if not ripe:
            return set()
        with_work, deliveries = await revisions_with_work(self._store), await self._deliveries()
        finished = {each for each in ripe.keys() - with_work if deliveries[each] == ripe[each].deliveries}
        for each in ripe.keys() - finished:
            del self._idle[each]
        return finished

    async def _deliveries(self) -> Counter[AgentRevision]:
        counts = Counter[AgentRevision]()
        for queue in await self._store.backend.queues():
            counts[queue.config.agent, queue.config.revision or ""] += queue.deliveries
        return counts
