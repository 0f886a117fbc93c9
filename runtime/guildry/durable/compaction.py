"""Moves runs' old records into the archive. It is safe to do twice at once, and to stop at any point.

It takes all records of a kind up to a revision, those of open runs too, because only a purge of that shape
is cheap: a server that syncs takes a hundred times as long to delete them one by one.
"""

import asyncio
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from msgspec import Raw, Struct
from msgspec.structs import replace

from guildry.core.codec import UnreadableRecord, decode, to_json
from guildry.core.ids import is_new_run_id
from guildry.durable import clock, shared_steps
from guildry.durable.archive import (
    HEAD_KEY,
    PACKED_KINDS,
    PAGES_PER_SEGMENT,
    Head,
    Segment,
    Summary,
    page_key,
    place_of,
    segment_key,
    summary_key,
)
from guildry.durable.bucket import key_of
from guildry.durable.errors import BlobMissing
from guildry.durable.fence import Fence
from guildry.durable.names import token
from guildry.durable.open_gathers import CLOSING
from guildry.durable.pages import Packed, Page
from guildry.durable.storage import Storage
from guildry.durable.store import POINTER, USABLE_QUOTA, Entry

FEWEST_REVISIONS = 4096  # in a round; the records of fewer cost the server little
_LEAST_AGE = 2 / 7  # of a record that is packed, as a share of the overlap
_ROUND_BYTES = 12 * 2**20
_OPEN_JOIN = '"opened_at":'
_PAGE_BYTES = 2**18
_SCAN_PAGE = 4096

_Runs = dict[str, list[Packed]]


class _Status(Struct):
    status: str


class _Launched(Struct):
    launched: bool = False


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
        runs, through = await self._read(after, line)
        await self._drop_trimmed(runs, expired_at)
        pages = list(_in_pages(runs))
        head = await self._change_head(lambda head: replace(head, pages=head.pages + len(pages)))
        places: defaultdict[str, str] = defaultdict(str)
        for number, page in enumerate(pages, head.pages - len(pages)):
            # First, so that trimming finds a page that was never indexed.
            await self._live.put(summary_key(number), _summary(number, page), fence=fence)
            stored = Page.of({run: Raw(to_json(records)) for run, records in page.items()})
            await self._live.put(page_key(number), stored, fence=fence)
            for run in page:
                shard, mark = place_of(run)
                places[segment_key(shard, number // PAGES_PER_SEGMENT)] += f"{mark}{number}"
        await asyncio.gather(*(self._index(key, text) for key, text in places.items()))
        newest_id = max(filter(is_new_run_id, runs), default="")
        head = await self._change_head(
            lambda head: Head(max(head.through, through), head.pages, max(head.newest_id, newest_id))
        )
        return head.through

    async def _read(self, after: int, line: int) -> tuple[_Runs, int]:
        runs: _Runs = defaultdict(list)
        size, prefix = 0, self._live.prefix
        async for entry in self._live.stream.scan(f"{prefix}>", after, resolve=False, page=_SCAN_PAGE):
            if entry.sequence > line:
                return runs, line
            kind, _, rest = entry.subject.removeprefix(prefix).partition(".")
            if kind in PACKED_KINDS and (body := await self._whole(entry)):
                run, _, name = rest.partition(".")
                runs[run].append(Packed(kind, name, entry.sequence, entry.at, body.decode(errors="replace")))
                size += len(body)
            elif kind == shared_steps.KIND and (body := await self._whole(entry)):
                for run_id, step_id, step in shared_steps.steps_in(body):
                    packed = Packed("journal", token(step_id), entry.sequence, entry.at, step.decode())
                    runs[token(run_id)].append(packed)
                size += len(body)
            after = entry.sequence
            if size >= _ROUND_BYTES:
                break
        return runs, after

    async def _whole(self, entry: Entry) -> bytes:
        """A large body belongs to the record that points at it, and goes when that does."""
        if not entry.body.startswith(POINTER):
            return entry.body
        try:
            stored = await self._live.stream.at(entry.sequence)
        except BlobMissing:
            return entry.body
        return stored.body if stored else b""

    async def _drop_trimmed(self, runs: _Runs, expired_at: float) -> None:
        """If trimming took a run between the reading of its record and of its outcome, it would look open."""
        for run, records in list(runs.items()):
            if records[0].at <= expired_at and not any(each.kind == "outcome" for each in records):
                for each in [each for each in records if each.kind == "run"]:
                    if await self._live.stream.at(each.revision) is None:
                        records.remove(each)
                if not records:
                    del runs[run]

    async def _index(self, key: str, places: str) -> None:
        await self._live.update(key, Segment, lambda old: Segment((old.places if old else "") + places))

    async def _change_head(self, change: Callable[[Head], Head]) -> Head:
        while True:
            head, revision = await self._live.read(HEAD_KEY, Head)
            changed = replace(change(head or Head()), writer=secrets.token_hex(8))
            if await self._live.put(HEAD_KEY, changed, revision) is not None:
                return changed


def _in_pages(runs: _Runs) -> Iterator[_Runs]:
    """A run is split only if it is larger than a page."""
    page: _Runs = {}
    size = 0
    for run, records in runs.items():
        whole = sum(len(each.body) for each in records)
        for position, each in enumerate(records):
            if page and size + (len(each.body) if position else whole) > _PAGE_BYTES:
                yield page
                page, size = {}, 0
            page.setdefault(run, []).append(each)
            size += len(each.body)
    if page:
        yield page


def _summary(number: int, page: _Runs) -> Summary:
    first = min((records[0] for records in page.values()), key=lambda each: each.revision)
    last = max(records[-1].revision for records in page.values())
    summary = Summary(number, first.revision, last, first.at)
    for run, records in page.items():
        own = {each.kind: each.body for each in records if each.name == "_"}
        if any(each.kind == "join" and CLOSING in each.body for each in records):
            summary.gathering.append(run)
        if any(each.kind == "join" and _OPEN_JOIN in each.body for each in records):
            summary.joining.append(run)
        if "run" not in own:
            summary.endings += [run] if "outcome" in own else []
        elif (status := _lasting_status(own["run"], own.get("outcome"))) is None:
            summary.unsettled.append(run)
        elif status not in summary.statuses:
            summary.statuses.append(status)
    return summary


def _lasting_status(record: str, outcome: str | None) -> str | None:
    """One that can't change unless the run's record is written again, as a retry does first."""
    try:
        status = decode(outcome.encode(), _Status).status if outcome else "open"
        may_be_retried = status == "failed" and decode(record.encode(), _Launched).launched
    except UnreadableRecord:
        return None
    return None if status == "open" or may_be_retried else status
