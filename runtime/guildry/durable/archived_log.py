"""The runs bucket with its archive behind it, so that a run's readers and writers needn't know of pages.

A filter that names no run finds only what is still in the bucket.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from functools import partial

from guildry.durable import clock
from guildry.durable.archive import PACKED_KINDS, Archive
from guildry.durable.fence import Fence
from guildry.durable.names import covers
from guildry.durable.store import PAGE, Entry, Extent, Log

_KINDS = frozenset([*PACKED_KINDS, "*"])


class _Archived(Exception):
    def __init__(self, entry: Entry) -> None:
        self.entry = entry


class _Unless(Fence):
    """For a write to an empty subject, which stands only if the archive has `revision` there, or nothing."""

    __slots__ = ("_archive", "_epoch", "_other", "_revision", "_run", "_subject", "_until")

    def __init__(self, archive: Archive, run: str, subject: str, revision: int, other: Fence | None) -> None:
        self._archive, self._other = archive, other
        self._run, self._subject, self._revision = run, subject, revision
        self._until, self._epoch = 0.0, archive.store.epoch
        if not revision and archive.surely_lacks(run):
            self._hold_until(archive.fresh_until)

    @property
    def until(self) -> float:  # type: ignore[override]
        """A write may wait through a whole restore."""
        return self._until if self._epoch == self._archive.store.epoch else 0.0

    async def check(self) -> None:
        while clock.now() > self.until:
            if self._other is not None:
                await self._other.check()
            await self._archive.fresh_head()
            fresh_until, epoch = self._archive.fresh_until, self._archive.store.epoch
            entry = await self._archive.last(self._run, self._subject)
            if (entry.sequence if entry else 0) != self._revision:
                raise _Archived(entry or Entry(self._subject, 0, b"", 0))
            self._epoch = epoch
            self._hold_until(fresh_until)

    def _hold_until(self, until: float) -> None:
        self._until = until if self._other is None else min(until, self._other.until)


class ArchivedLog(Log):
    """Each read asks the bucket first, since a record is in the archive before it leaves the bucket."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._live = archive.live.stream
        self._runs = archive.live.prefix + "run."
        self._last_in_line: asyncio.Event | None = None

    def _run_in(self, subject: str) -> str | None:
        parts = subject.split(".", 4)
        return parts[3] if len(parts) == 5 and parts[2] in _KINDS and parts[3] != "*" else None

    def _may_be_packed(self, run: str) -> bool:
        return not self._archive.surely_lacks(run)

    async def put(
        self,
        subject: str,
        body: bytes,
        *,
        expected: int | None = None,
        guard: str | None = None,
        fence: Fence | None = None,
        ttl_s: float | None = None,
    ) -> int | None:
        put = self._live.put
        if expected is None or (run := self._run_in(subject)) is None:
            return await put(subject, body, expected=expected, guard=guard, fence=fence, ttl_s=ttl_s)
        if expected:
            sequence = await put(subject, body, expected=expected, guard=guard, fence=fence, ttl_s=ttl_s)
            if sequence is not None or not self._may_be_packed(run):
                return sequence
        unless, began = _Unless(self._archive, run, subject, expected, fence), clock.now()
        try:
            if (began > unless.until or self._last_in_line) and subject.startswith(self._runs):
                await self._check_in_turn(unless)
            return await put(subject, body, expected=0, guard=guard, fence=unless, ttl_s=ttl_s)
        except _Archived as found:
            # An earlier try may have been stored, and packed before its sender could ask again.
            entry = found.entry
            return entry.sequence if entry.body == body and entry.at >= began else None

    async def _check_in_turn(self, unless: _Unless) -> None:
        """Inputs that are sent side by side keep their order, although only some wait for the index."""
        ahead, mine = self._last_in_line, asyncio.Event()
        self._last_in_line = mine
        try:
            with contextlib.suppress(_Archived):  # the write checks again
                await unless.check()
            if ahead is not None:
                await ahead.wait()
        finally:
            mine.set()
            if self._last_in_line is mine:
                self._last_in_line = None

    def offer(
        self, subject: str, body: bytes, guard: str, until: float, done: Callable[[bool], None]
    ) -> bool:
        if (run := self._run_in(subject)) is not None:
            if self._may_be_packed(run):
                return False
            until = min(until, self._archive.fresh_until)
        return self._live.offer(subject, body, guard, until, done)

    async def last(self, subject: str, resolve: bool = True) -> Entry | None:
        entry = await self._live.last(subject, resolve)
        if entry is not None or (run := self._run_in(subject)) is None or not self._may_be_packed(run):
            return entry
        if "*" not in subject and ">" not in subject:
            return await self._archive.last(run, subject)
        found = [each async for each in self._packed(run, subject, 0)]
        return found[-1] if found else None

    async def next(self, subject: str, after: int, resolve: bool = False) -> Entry | None:
        entry = await self._live.next(subject, after, resolve)
        if (run := self._run_in(subject)) is not None and self._may_be_packed(run):
            async for packed in self._packed(run, subject, after, entry):
                return packed
        return entry

    def scan(
        self, subject: str, after: int = 0, since: float | None = None, resolve: bool = True, page: int = PAGE
    ) -> AsyncIterator[Entry]:
        live = self._live.scan(subject, after, since, resolve, page)
        if (run := self._run_in(subject)) is None:
            return live
        return self._merged(run, subject, after, since if since and not after else 0, live)

    async def _merged(
        self, run: str, subject: str, after: int, since: float, live: AsyncIterator[Entry]
    ) -> AsyncIterator[Entry]:
        while True:
            entry = await anext(live, None)
            if self._may_be_packed(run) and after < (await self._archive.fresh_head()).through:
                async for packed in self._packed(run, subject, after, entry):
                    if packed.at >= since:
                        yield packed
            if entry is None:
                return
            after = entry.sequence
            yield entry

    async def _packed(
        self, run: str, pattern: str, after: int, before: Entry | None = None
    ) -> AsyncIterator[Entry]:
        """Those that no newer record in the bucket has replaced."""
        end = before.sequence if before else math.inf
        async for entry in self._archive.entries(run, partial(covers, pattern), after, end):
            if before is None or await self._live.last(entry.subject, resolve=False) is None:
                yield entry

    async def subjects(self, subject: str) -> list[str]:
        found = await self._live.subjects(subject)
        if (run := self._run_in(subject)) is not None and self._may_be_packed(run):
            found += [entry.subject async for entry in self._packed(run, subject, 0)]
            return list(dict.fromkeys(found))
        return found

    async def last_of(self, subjects: list[str]) -> list[Entry]:
        return await self._live.last_of(subjects)

    async def at(self, sequence: int) -> Entry | None:
        return await self._live.at(sequence)

    async def first_since(self, at: float) -> Entry | None:
        return await self._live.first_since(at)

    async def extent(self) -> Extent:
        return await self._live.extent()

    async def delete(self, sequence: int) -> None:
        await self._live.delete(sequence)

    async def purge(self, subject: str | None = None, through: int | None = None) -> None:
        await self._live.purge(subject, through)
