"""Removes what a guild no longer needs: handled messages and old runs."""

from collections.abc import Iterable

from guildry.core.codec import decode
from guildry.core.records import ASIDE, DEADLINE, Held, Outcome, StepRecord
from guildry.durable import clock
from guildry.durable.guild_store import GuildStore
from guildry.durable.shared_steps import shared_key, steps_in
from guildry.durable.store import PAGE, Entry, Queue
from guildry.spec import GuildSettings

_S_BETWEEN_LOOKS_PER_KEPT_RUN = 1.0  # a look takes a few requests
_UNPACKED_S = 600.0  # by when a busy guild has packed and purged a record


async def handled_sequence(store: GuildStore, published_before: float) -> int:
    """The sequence through which every agent has acknowledged every message."""
    stream = store.messages.stream
    through = await stream.last_sequence()
    if newer := await stream.first_since(published_before):
        through = min(through, newer.sequence - 1)
    # An idle consumer's floor doesn't move, so only those with work limit the trimming.
    floors = [await _floor(store, each) for each in await store.backend.queues() if each.backlog]
    return min([through, *floors])


async def _floor(store: GuildStore, consumer: Queue) -> int:
    floor = consumer.floor
    if consumer.unacknowledged:
        return floor
    # No delivery is unacknowledged, so it needs nothing before its first queued message.
    queued = [await store.messages.stream.next(each, floor) for each in consumer.config.filters]
    return min((entry.sequence - 1 for entry in queued if entry), default=floor)


async def trim_messages(store: GuildStore, settings: GuildSettings, may_go_through: int) -> None:
    stream, retention = store.messages.stream, settings.retention
    extent = await stream.extent()
    if not extent.entries or may_go_through < extent.first:
        return
    recent = await stream.first_since(clock.now() - retention.messages_s)
    too_old = recent.sequence - 1 if recent else extent.last
    wanted = max(too_old, extent.last - retention.max_messages)
    half = retention.max_bytes // 2
    if await store.backend.stored_bytes(exact_above=half) > half:
        wanted = extent.last  # old messages go before new input is refused
    if (through := min(wanted, may_go_through)) >= extent.first:
        await stream.purge(through=through)


class RunTrimmer:
    """Goes on from where it stopped, since the oldest records belong to kept runs, such as sleepers."""

    def __init__(self, store: GuildStore) -> None:
        self._store = store
        self._through = 0
        self._kept = 0
        self._began_at = 0.0

    async def run(self, keep_s: float) -> None:
        # A run may also stop being kept without a new record, as when its dead letter is purged.
        if clock.now() >= self._began_at + self._kept * _S_BETWEEN_LOOKS_PER_KEPT_RUN:
            self._through, self._kept, self._began_at = 0, 0, clock.now()
        self._through, kept = await trim_runs(self._store, keep_s, self._through)
        self._kept += kept


async def trim_runs(store: GuildStore, keep_s: float, after: int = 0) -> tuple[int, int]:
    """Removes all the records of each run that is over and has been still for `keep_s`.

    Returns the revision that it has come to, and how many runs it has looked at and kept.
    """
    live, sweep = store.archive.live, _Sweep(store, clock.now() - keep_s)
    await sweep.begin()
    through, runs = after, dict[str, None]()
    async for entry in live.stream.scan(f"{live.prefix}>", after, resolve=False):
        if entry.at > sweep.cutoff:
            break
        through, runs[entry.subject.split(".")[3]] = entry.sequence, None
        if len(runs) == PAGE:
            await sweep.trim(runs)
            runs.clear()
    await sweep.trim(runs)
    through = max(through, await sweep.trim_archive(after))
    await _file_shared_steps(store, clock.now() - min(keep_s, _UNPACKED_S))
    return through, len(sweep.kept)


async def _file_shared_steps(store: GuildStore, stored_before: float) -> None:
    """In a guild too quiet to be packed, so that each step is trimmed with its own run."""
    async for entry in store.records.stream.scan(store.records.prefix + shared_key()):
        if entry.at > stored_before:
            return
        for run_id, step_id, body in steps_in(entry.body):
            if await store.runs.record(run_id) is not None:
                await store.history.add_step(run_id, step_id, decode(body, StepRecord))
        await store.records.stream.delete(entry.sequence)


class _Sweep:
    def __init__(self, store: GuildStore, cutoff: float) -> None:
        self._store = store
        self._archive = store.archive
        self._live = store.archive.live
        self._handled = 0
        self.cutoff = cutoff
        self.kept = set[str]()

    async def begin(self) -> None:
        self._handled = await handled_sequence(self._store, self.cutoff)

    async def trim_archive(self, after: int) -> int:
        """Returns the last revision that it has looked at."""
        archive, through = self._archive, after
        if not (await archive.read_head()).pages:
            return through
        for summary in await archive.summaries():
            if summary.oldest_at <= self.cutoff and summary.last > after:
                page = await archive.page(summary.number)
                last = {run: [*page.entries(run).values()][-1] for run in page.runs}
                old = {run: each.sequence for run, each in last.items() if each.at <= self.cutoff}
                await self.trim([run for run, revision in old.items() if revision > after], summary.number)
                through = max([through, *old.values()])
        await archive.trim_index()
        return through

    async def trim(self, runs: Iterable[str], page: int | None = None) -> None:
        """Many at once, so that a page is rewritten once for all of them."""
        wanted = [run for run in runs if run != "=" and run not in self.kept]
        if not wanted and page is None:
            return
        async with self._archive.changing:
            await self._trim(wanted, page)

    async def _trim(self, wanted: list[str], page: int | None) -> None:
        await self._archive.read_head()
        found = {run: entries for run in wanted if (entries := await self._if_forgettable(run)) is not None}
        entries = [each for run in found.values() for each in run]
        # The run's own record goes first: without its outcome it would look open.
        for each in (each for each in entries if _kind(each) == "run"):
            await self._live.stream.delete(each.sequence)
        await self._archive.forget(found, page)
        for each in (each for each in entries if _kind(each) != "run"):
            await self._live.stream.delete(each.sequence)

    async def _if_forgettable(self, run: str) -> list[Entry] | None:
        """The run's entries in the bucket, without their bodies."""
        live = {each.subject: each async for each in self._live.stream.walk(f"{self._live.prefix}*.{run}.>")}
        packed = self._archive.entries(run, lambda subject: subject not in live)
        entries = [*live.values(), *[each async for each in packed]]
        if entries and (
            not _is_forgettable(entries, self.cutoff)
            or await _is_at_work(self._store, run, entries, self._handled)
        ):
            self.kept.add(run)
            return None
        return [each._replace(body=b"") for each in live.values()]


async def _is_at_work(store: GuildStore, run: str, entries: list[Entry], handled: int) -> bool:
    """A plain event that has been woken from a long wait has no hold, and its replay needs its old steps."""
    if _is_run(entries):  # whose record a wake-up rewrites
        return False
    last = await store.messages.stream.last(store.names.of_token(run), resolve=False)
    return last is not None and last.sequence > handled


def _is_run(entries: list[Entry]) -> bool:
    """A plain event's record has another name than `_`, and no ending to wait for."""
    return any(_kind(entry) == "run" and entry.subject.endswith("._") and entry.body for entry in entries)


def _kind(entry: Entry) -> str:
    return entry.subject.split(".")[2]


def _is_forgettable(entries: list[Entry], cutoff: float) -> bool:
    by_kind = {_kind(entry): entry for entry in entries if entry.body}
    if _is_run(entries) and (
        "outcome" not in by_kind or decode(by_kind["outcome"].body, Outcome).status == "open"
    ):
        return False
    holds = (decode(entry.body, Held) for entry in entries if _kind(entry) == "held" and entry.body)
    return all(entry.at <= cutoff for entry in entries) and all(
        held.kind in (ASIDE, DEADLINE) or held.is_branch for held in holds
    )
