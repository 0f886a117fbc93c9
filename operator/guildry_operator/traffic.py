"""Tells NATS which revisions get a guild's new work, and reads how the sides fare."""

import asyncio
from datetime import datetime

from guildry.durable.errors import StoreError
from guildry.durable.finished_revisions import AgentRevision, FinishedRevisions
from guildry.durable.guild_store import GuildStore
from guildry.durable.revision_figures import SplitWatch
from guildry.durable.revision_work import recall_queued, retire_revision
from guildry.durable.revisions import adopt_revisions, roll_back, set_split
from guildry.spec.rollout import RolloutStatus, Side
from guildry_operator.monitor import Figures, Monitor

_TIMEOUT_S = 20.0
_RECALL_S = 5.0


class Traffic:
    """Each call may raise `StoreError` or `TimeoutError`, and is safe to repeat."""

    def __init__(self, store: GuildStore, monitor: Monitor) -> None:
        self._store = store
        self._monitor = monitor
        self._directed: object = None
        self._watch: tuple[tuple[str, str], SplitWatch] | None = None  # with the rollout's id and start
        self._finished: set[AgentRevision] = set()  # found to have no work, and not yet retired
        self._finishing = FinishedRevisions(store)

    def recheck(self) -> None:
        self._directed = None

    @property
    def figures(self) -> Figures:
        if self._monitor.figures is None:
            raise StoreError(self._monitor.problem)
        return self._monitor.figures

    async def direct(self, current: dict[str, str], rollout: RolloutStatus | None) -> None:
        running = rollout if rollout is not None and rollout.is_running else None
        if (
            wanted := (current, running and (running.id, running.startedAt, running.percent))
        ) == self._directed:
            return
        self._directed = None
        self._finished.clear()
        self._finishing = FinishedRevisions(self._store)
        async with asyncio.timeout(_TIMEOUT_S):
            await adopt_revisions(self._store, current)  # which ends a split whose canary is among them
            if running is None:
                await roll_back(self._store, rollout.message if rollout else "")
                self._watch = None
            else:
                split = await set_split(self._store, running.canary, running.percent)
                known = self._watch[1] if self._watch and self._watch[1].split_id == split.id else None
                self._watch = (running.id, running.startedAt), known or SplitWatch(self._store, split.id)
        await self._monitor.read(holds_too=True)
        self._directed = wanted

    async def sides(self, rollout: RolloutStatus) -> tuple[Side, Side] | None:
        """The stable one first. None until this rollout has been directed."""
        if self._watch is None or self._watch[0] != (rollout.id, rollout.startedAt):
            return None
        async with asyncio.timeout(_TIMEOUT_S):
            found = await self._watch[1].read(datetime.fromisoformat(rollout.startedAt).timestamp())
        stable, canary = (Side.model_validate(each, from_attributes=True) for each in found)
        return stable, canary

    async def recall(self) -> None:
        """Takes back what is queued for a former canary. A long queue takes several passes."""
        recalling = asyncio.timeout(_RECALL_S)
        try:
            async with recalling:
                await recall_queued(self._store)
        except TimeoutError:
            if not recalling.expired():
                raise

    async def retire(self, if_idle: set[AgentRevision], anyway: set[AgentRevision]) -> set[AgentRevision]:
        """Returns those that are gone."""
        async with asyncio.timeout(_TIMEOUT_S):
            self._finished |= await self._finishing.among(if_idle - self._finished)
            due = (if_idle & self._finished) | anyway
            gone = {each for each in due if await retire_revision(self._store, *each)}
        self._finished -= gone
        if gone:
            await self._monitor.read()
        return gone
