"""Moves runs' old records into the archive. It is safe to do twice at once, and to stop at any point.

It takes all records of a kind up to a revision, those of open runs too, because only a purge of that shape
is cheap: a server that syncs takes a hundred times as long to delete them one by one.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from itertools import starmap

from msgspec import Raw
from msgspec.structs import replace

from guildry.core.codec import to_json
from guildry.durable import clock, shared_steps
from guildry.durable.archive import (
    HEAD_KEY,
    PACKED_KINDS,
    Head,
    Segment,
    page_key,
    summary_key,
)
from guildry.durable.bucket import key_of
from guildry.durable.errors import BlobMissing
from guildry.durable.fence import Fence
from guildry.durable.names import token
from guildry.durable.pages import Packed, Page
from guildry.durable.paging import Additions, Records, Unpaged, in_pages, summary_of
from guildry.durable.storage import Storage
from guildry.durable.store import POINTER, USABLE_QUOTA, Entry

FEWEST_REVISIONS = 4096  # in a round; the records of fewer cost the server little
_LEAST_AGE = 2 / 7  # of a record that is packed, as a share of the overlap
_ROUND_BYTES = 12 * 2**20
_SCAN_PAGE = 1024
_SEGMENTS_AT_ONCE = 32


class Compactor:
    def __init__(self, store: Storage, may_purge: Callable[[], bool] = lambda: True) -> None:
        self._store = store
        self._archive = store.archive
        self._live = store.archive.live
        self._may_purge = may_purge
        self._seen: deque[tuple[float, int]] = deque()  # when each line was known to be in the head
        self._noted = 0

    async def run_once(self, launched_through: int, keep_s: float) -> None:
        """The records of runs after `launched_through` stay, since the janitor has yet to look at them."""
        through = (await self._archive.read_head()).through
        await self._purge(through)
        line = await self._line(launched_through, through)
        while line - through >= FEWEST_REVISIONS and await self._has_room():
            async with self._archive.changing:
                before, through = through, await self._pack(through, line, clock.now() - keep_s)
            await self._purge(through)
            if through == before:
                return

    async def _line(self, launched_through: int, through: int) -> int:
        """Most runs have ended by the time that their records are old enough."""
        log = self._live.stream
        last = await log.last_sequence()
        if last - through < FEWEST_REVISIONS:
            return through
        young = await log.first_since(clock.now() - self._archive.overlap_s * _LEAST_AGE)
        unseen = await log.next(self._live.prefix + key_of("run"), launched_through)
        return min([last, *(each.sequence - 1 for each in (young, unseen) if each)])

    async def _has_room(self) -> bool:
        used, limit = await self._store.backend.quota()
        return limit is None or used < limit * USABLE_QUOTA

    async def _purge(self, packed_through: int) -> None:
        """Up to the line that every process has had the time to learn of."""
        now, through = clock.monotonic(), 0
        if packed_through > self._noted:
            self._noted = packed_through
            self._seen.append((now, packed_through))
        while self._seen and self._seen[0][0] + self._archive.overlap_s <= now and self._may_purge():
            through = self._seen.popleft()[1]
        for kind in (*PACKED_KINDS, shared_steps.KIND) if through else ():
            await self._live.stream.purge(f"{self._live.prefix}{kind}.>", through)

    async def _pack(self, after: int, line: int, expired_at: float) -> int:
        """One round. Returns the head's new line."""

        async def is_unpacked() -> bool:
            return (await self._archive.read_head()).through == after

        fence = Fence(clock.now(), self._archive.overlap_s, is_unpacked)
        held, index = Unpaged(), Additions()
        size, through = 0, after
        async for entry in self._live.stream.scan(
            f"{self._live.prefix}>", after, resolve=False, page=_SCAN_PAGE
        ):
            through = min(entry.sequence, line)
            if entry.sequence > line:
                break
            for run, record in await self._records_in(entry):
                held.add(run, record)
                size += len(record.body)
            if pages := held.take_full_pages():
                await self._write(pages, index, fence)
            if size >= _ROUND_BYTES:
                break
        await self._drop_trimmed(held.unended, expired_at)
        if pages := list(in_pages(held.ended | held.unended)):
            await self._write(pages, index, fence)
        segments = list(index.places.items())
        for start in range(0, len(segments), _SEGMENTS_AT_ONCE):
            await asyncio.gather(*starmap(self._extend, segments[start : start + _SEGMENTS_AT_ONCE]))
        head = await self._change_head(
            lambda head: Head(max(head.through, through), head.pages, max(head.newest_id, index.newest_id))
        )
        return head.through

    async def _write(self, pages: list[Records], index: Additions, fence: Fence) -> None:
        head = await self._change_head(lambda head: replace(head, pages=head.pages + len(pages)))
        for number, page in enumerate(pages, head.pages - len(pages)):
            # First, so that trimming finds a page that was never indexed.
            await self._live.put(summary_key(number), summary_of(number, page), fence=fence)
            stored = Page.of({run: Raw(to_json(records)) for run, records in page.items()})
            await self._live.put(page_key(number), stored, fence=fence)
            index.add(number, page)

    async def _records_in(self, entry: Entry) -> list[tuple[str, Packed]]:
        """Each with its run."""
        kind, _, rest = entry.subject.removeprefix(self._live.prefix).partition(".")
        if kind in PACKED_KINDS and (body := await self._whole(entry)):
            run, _, name = rest.partition(".")
            return [(run, Packed(kind, name, entry.sequence, entry.at, body.decode(errors="replace")))]
        if kind == shared_steps.KIND:
            return [
                (token(run_id), Packed("journal", token(step_id), entry.sequence, entry.at, step.decode()))
                for run_id, step_id, step in shared_steps.steps_in(await self._whole(entry))
            ]
        return []

    async def _whole(self, entry: Entry) -> bytes:
        """A large body belongs to the record that points at it, and goes when that does."""
        if not entry.body.startswith(POINTER):
            return entry.body
        try:
            stored = await self._live.stream.at(entry.sequence)
        except BlobMissing:
            return entry.body
        return stored.body if stored else b""

    async def _drop_trimmed(self, runs: Records, expired_at: float) -> None:
        """If trimming took a run between the reading of its record and of its outcome, it would look open."""
        for run, records in list(runs.items()):
            if records[0].at <= expired_at and not any(each.kind == "outcome" for each in records):
                for each in [each for each in records if each.kind == "run"]:
                    if await self._live.stream.at(each.revision) is None:
                        records.remove(each)
                if not records:
                    del runs[run]

    async def _extend(self, key: str, places: str) -> None:
        await self._live.update(key, Segment, lambda old: Segment((old.places if old else "") + places))

    async def _change_head(self, change: Callable[[Head], Head]) -> Head:
        while True:
            head, revision = await self._live.read(HEAD_KEY, Head)
            changed = replace(change(head or Head()), writer=secrets.token_hex(8))
            if await self._live.put(HEAD_KEY, changed, revision) is not None:
                return changed
