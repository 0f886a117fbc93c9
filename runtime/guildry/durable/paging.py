"""Sorts the records that compaction reads into pages, with their summaries and their places in the index."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from guildry.core.codec import UnreadableRecord, decode
from guildry.core.ids import is_new_run_id
from guildry.durable.archive import PAGES_PER_SEGMENT, Summary, place_of, segment_key
from guildry.durable.open_gathers import CLOSING
from guildry.durable.pages import Packed

_OPEN_JOIN = '"opened_at":'
_PAGE_BYTES = 2**18

Records = dict[str, list[Packed]]  # by run


class _Status(Struct):
    status: str


class _Launched(Struct):
    launched: bool = False


class Unpaged:
    """Runs that have ended leave as soon as they fill a page. Other records wait for an outcome, or
    for the end of the round, so that most runs are in one page."""

    def __init__(self) -> None:
        self.unended: Records = {}
        self.ended: Records = {}
        self._ended_bytes = 0

    def add(self, run: str, record: Packed) -> None:
        if record.kind == "outcome" and run not in self.ended:
            self.ended[run] = self.unended.pop(run, [])
            self._ended_bytes += _size(self.ended[run])
        if run in self.ended:
            self.ended[run].append(record)
            self._ended_bytes += len(record.body)
        else:
            self.unended.setdefault(run, []).append(record)

    def take_full_pages(self) -> list[Records]:
        if self._ended_bytes <= _PAGE_BYTES:
            return []
        *full, self.ended = in_pages(self.ended)
        self._ended_bytes = sum(map(_size, self.ended.values()))
        return full


class Additions:
    """What the index and the head gain by some pages."""

    def __init__(self) -> None:
        self.places: defaultdict[str, str] = defaultdict(str)  # by the key of their segment
        self.newest_id = ""

    def add(self, number: int, page: Records) -> None:
        for run in page:
            shard, mark = place_of(run)
            self.places[segment_key(shard, number // PAGES_PER_SEGMENT)] += f"{mark}{number}"
        self.newest_id = max([self.newest_id, *filter(is_new_run_id, page)])


def _size(records: list[Packed]) -> int:
    return sum(len(each.body) for each in records)


def in_pages(runs: Records) -> Iterator[Records]:
    """A run is split only if it is larger than a page."""
    page: Records = {}
    size = 0
    for run, records in runs.items():
        whole = _size(records)
        for position, each in enumerate(records):
            if page and size + (len(each.body) if position else whole) > _PAGE_BYTES:
                yield page
                page, size = {}, 0
            page.setdefault(run, []).append(each)
            size += len(each.body)
    if page:
        yield page


def summary_of(number: int, page: Records) -> Summary:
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
