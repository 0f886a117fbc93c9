"""Old records of runs, many to a page, and the index that finds a run's pages.

The server keeps every subject in memory, and a page is one subject. A record keeps its revision and its time.
"""

import asyncio
import math
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import Raw, Struct

from guildry.core.codec import decode, to_json
from guildry.core.ids import derive_id, is_new_run_id
from guildry.durable import clock
from guildry.durable.bucket import ANY, GUILD_WIDE, Bucket, key_of
from guildry.durable.pages import Page, decode_packed
from guildry.durable.store import Entry, Store

# The kinds that are read run by run, have no time to live, and are deleted only with their whole run.
PACKED_KINDS = (
    *("run", "outcome", "cancel", "journal", "event", "usage", "loops"),
    *("wait", "parked", "join", "part"),
)
HEAD_KEY = key_of("guild", GUILD_WIDE, "archive")
PAGES_PER_SEGMENT = 1024  # of the index, so that adding to it costs the same however large it is
OVERLAP_S = 70.0

# The share of the overlap for which a process trusts what it has read. The rest is for a write on its way.
_TRUSTED = 1 / 7
_CACHE_LIFE_S = 3600.0
_CACHED_PAGES = 32
_CACHED_BYTES = 2**24
_CACHED_RUNS = 1024

K = TypeVar("K")
V = TypeVar("V")


class Head(Struct, omit_defaults=True):
    through: int = 0  # every record of a packed kind, up to this revision, is in an indexed page
    pages: int = 0  # the numbers that are taken
    newest_id: str = ""  # of the ids that sort by time, so that a later one needs no look in the index
    writer: str = ""  # or a janitor whose answer was lost could take another's same write for its own


class Summary(Struct, omit_defaults=True):
    """Lets listing and trimming pass over a page. It is not updated when runs leave the page."""

    number: int
    first: int
    last: int
    oldest_at: float
    statuses: list[str] = []  # of the runs whose record and last outcome are both here
    unsettled: list[str] = []  # the other runs whose record is here
    endings: list[str] = []  # the runs whose outcome is here without their record
    gathering: list[str] = []  # the runs that had a gather open, which a new janitor must find
    joining: list[str] = []  # those that had any join open, which count as waiting


class Segment(Struct):
    places: str  # ` <run's hash>:<page>` for each


def page_key(number: int) -> str:
    return key_of("page", GUILD_WIDE, number)


def summary_key(number: object = ANY) -> str:
    return key_of("summary", GUILD_WIDE, number)


def segment_key(shard: str, segment: int | str) -> str:
    return f"index.=.{shard}.{segment}"


def place_of(run: str) -> tuple[str, str]:
    """The run's shard of the index, and the text that precedes each of its page numbers there."""
    digest = derive_id(run)
    return digest[:2], f" {digest[2:10]}:"


@dataclass
class _Shard:
    through: int = 0
    revision: int = 0
    segments: dict[str, str] = field(default_factory=dict)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _Places:
    """Where a run's records were packed. Trimming may have removed them since."""

    through: int = 0
    pages: set[int] = field(default_factory=set)
    by_subject: dict[str, tuple[int, int]] = field(default_factory=dict)  # revision and page
    in_order: list[tuple[int, int, str]] = field(default_factory=list)  # the same, with the subject


@dataclass
class OpenPage:
    prefix: str
    revision: int
    size: int
    runs: dict[str, Raw]
    _decoded: dict[str, dict[str, Entry]] = field(default_factory=dict)

    def entries(self, run: str) -> dict[str, Entry]:
        if run not in self._decoded and run in self.runs:
            found = (
                Entry(
                    f"{self.prefix}{each.kind}.{run}.{each.name}", each.revision, each.body.encode(), each.at
                )
                for each in decode_packed(self.runs[run])
            )
            self._decoded[run] = {entry.subject: entry for entry in found}
        return self._decoded.get(run, {})


class Archive:
    """A packed record also stays in the bucket for `OVERLAP_S`. So what a process has read of the index is
    sure to cover all that has left the bucket, since it reads again well within that time.

    A run is named as in keys.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.live = Bucket(store, store.records, store.names.records_prefix)
        self.head = Head()
        self._fresh_until, self._epoch = 0.0, -1
        self.overlap_s = OVERLAP_S
        # Held to pack and to trim, or a page could bring back records that were trimmed after they were read.
        self.changing = asyncio.Lock()
        self._reading_head = asyncio.Lock()
        self._loading = asyncio.Lock()
        self._cached_until = 0.0
        self._shards: dict[str, _Shard] = {}
        self._places: dict[str, _Places] = {}
        self._pages: dict[int, OpenPage] = {}

    @property
    def fresh_until(self) -> float:
        return self._fresh_until if self._epoch == self.store.epoch else -math.inf

    async def fresh_head(self) -> Head:
        while clock.now() > self.fresh_until:
            async with self._reading_head:
                if clock.now() > self.fresh_until:
                    await self.read_head()
        return self.head

    async def read_head(self) -> Head:
        began, epoch = clock.now(), self.store.epoch
        head = await self.live.get(HEAD_KEY, Head) or Head()
        if began > self._cached_until or epoch != self._epoch or head.through < self.head.through:
            self._shards, self._places, self._pages = {}, {}, {}
            self._cached_until = began + _CACHE_LIFE_S
        self.head, self._fresh_until, self._epoch = head, began + self.overlap_s * _TRUSTED, epoch
        return head

    def surely_lacks(self, run: str) -> bool:
        """With no request."""
        head = self.head
        is_absent = not head.through or (run > head.newest_id and is_new_run_id(run))
        return is_absent and clock.now() <= self.fresh_until

    async def last(self, run: str, subject: str) -> Entry | None:
        place = (await self._places_of(run)).by_subject.get(subject)
        return (await self.page(place[1])).entries(run).get(subject) if place else None

    async def entries(
        self, run: str, wanted: Callable[[str], bool], after: int = 0, before: float = math.inf
    ) -> AsyncIterator[Entry]:
        """Between two revisions, in order. `wanted` is given the subject."""
        found, opened, entries = (await self._places_of(run)).in_order, None, {}
        for _, number, subject in found[bisect_left(found, (after + 1,)) : bisect_left(found, (before,))]:
            if not wanted(subject):
                continue
            if number != opened:
                opened, entries = number, (await self.page(number)).entries(run)
            if subject in entries:
                yield entries[subject]

    async def summaries(self) -> list[Summary]:
        found = self.live.stream.catch_up(self.live.prefix + summary_key())
        return [decode(entry.body, Summary) async for entry in found]

    async def page(self, number: int) -> OpenPage:
        """As it is now. One that is gone is empty."""
        if number not in self._pages:
            async with self._loading:  # or each of a batch's runs would fetch the same page
                if number not in self._pages:
                    return await self._read_page(number)
        return await self._read_page(number)

    async def _read_page(self, number: int) -> OpenPage:
        cached, subject = self._pages.get(number), self.live.prefix + page_key(number)
        log = self.live.stream
        entry = await (log.next(subject, cached.revision, resolve=True) if cached else log.last(subject))
        if entry is not None:
            runs = decode(entry.body, Page).opened()
            page = OpenPage(self.live.prefix, entry.sequence, sum(map(len, runs.values())), runs)
        elif cached is not None:
            page = cached
        else:
            return OpenPage(self.live.prefix, 0, 0, {})
        _remember(self._pages, number, page, _CACHED_PAGES)
        while len(self._pages) > 1 and sum(each.size for each in self._pages.values()) > _CACHED_BYTES:
            del self._pages[next(iter(self._pages))]
        return page

    async def forget(self, runs: Collection[str], unindexed: int | None = None) -> None:
        """`unindexed` is a page that may hold them although the index doesn't say so."""
        pages = {run: (await self._places_of(run)).pages for run in runs}
        numbers = sorted(set[int]().union(*pages.values(), () if unindexed is None else [unindexed]))
        # A run's own record goes first: without its outcome it would look open.
        spread = [run for run in runs if len(pages[run]) > 1]
        for number in sorted({number for run in spread for number in pages[run]}):
            await self._remove(number, spread, only_kind="run")
        for number in numbers:
            await self._remove(number, runs)

    async def trim_index(self) -> None:
        """Removes the segments whose pages are all gone."""
        live, through = self.live, await self.live.stream.last_sequence()
        segments = {int(key.rpartition(".")[2]) for key in await live.keys(segment_key("*", "*"))}
        pages = [int(key.rpartition(".")[2]) for key in await live.keys(summary_key())]
        for segment in sorted(segments - {number // PAGES_PER_SEGMENT for number in pages}):
            await live.stream.purge(live.prefix + segment_key("*", segment), through)

    async def _remove(self, number: int, runs: Iterable[str], only_kind: str | None = None) -> None:
        while True:
            page = await self.page(number)
            left = dict(page.runs)
            for run in (run for run in runs if run in page.runs):
                stored = decode_packed(left[run]) if only_kind else []
                if kept := [each for each in stored if each.kind != only_kind]:
                    left[run] = Raw(to_json(kept))
                else:
                    del left[run]
            # An empty page outlasts the caches, whose owners would take a deleted one for unchanged.
            ttl_s = None if left else 2 * _CACHE_LIFE_S
            if left == page.runs or await self.live.put(
                page_key(number), Page.of(left), page.revision, None, ttl_s
            ):
                break
        summary = None if left else await self.live.stream.last(self.live.prefix + summary_key(number))
        # A page that was never written may be about to be.
        if summary and (page.revision or summary.at < clock.now() - _CACHE_LIFE_S):
            await self.live.stream.delete(summary.sequence)

    async def _places_of(self, run: str) -> _Places:
        head = await self.fresh_head()
        if self.surely_lacks(run):
            return _Places()
        places = self._places.get(run) or _Places()
        if places.through < head.through:
            for number in sorted(await self._pages_of(run, head.through) - places.pages):
                for subject, entry in (await self.page(number)).entries(run).items():
                    place = entry.sequence, number
                    places.by_subject[subject] = max(places.by_subject.get(subject, place), place)
                places.pages.add(number)
            places.in_order = sorted((*place, subject) for subject, place in places.by_subject.items())
            places.through = max(places.through, head.through)
        _remember(self._places, run, places, _CACHED_RUNS)
        return places

    async def _pages_of(self, run: str, through: int) -> set[int]:
        """Another run may have the same hash."""
        name, mark = place_of(run)
        shard = self._shards.get(name) or self._shards.setdefault(name, _Shard())
        async with shard.reading:
            if shard.through < through:
                pattern = self.live.prefix + segment_key(name, "*")
                while entry := await self.live.stream.next(pattern, shard.revision, resolve=True):
                    shard.segments[entry.subject] = decode(entry.body, Segment).places
                    shard.revision = entry.sequence
                shard.through = through
        found = (each for text in shard.segments.values() for each in text.split(mark)[1:])
        return {int(each.partition(" ")[0]) for each in found}


def _remember(recent: dict[K, V], key: K, value: V, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
