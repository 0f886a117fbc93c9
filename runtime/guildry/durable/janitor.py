"""A guild's background work: timers, deadlines, stalls and trimming. It is safe to do twice at once."""

import asyncio
import contextlib
import math
import secrets

from msgspec import Struct

from guildry.core.codec import UnreadableRecord, decode
from guildry.core.records import RunRecord
from guildry.durable import clock, trimming
from guildry.durable.bucket import GUILD_WIDE, key_of
from guildry.durable.compaction import Compactor
from guildry.durable.errors import StoreError, Superseded
from guildry.durable.fence import Fence
from guildry.durable.file_trimming import FileTrimmer
from guildry.durable.guild_store import GuildStore
from guildry.durable.schedules import Scheduler
from guildry.durable.stalls import StallWatch
from guildry.durable.store import POINTER, Entry
from guildry.durable.timers import Timers
from guildry.spec import GuildSettings
from guildry.spec.delivery import Retention
from guildry.util.logs import log
from guildry.util.tasks import stop_tasks

PROGRESS_KEY = key_of("guild", GUILD_WIDE, "janitor")
# Most runs have ended by this age, and so never need a timer for their deadline.
YOUNG_RUN_S = 3.0
_SILENCE_S = 3.0
_OLDER_SILENCE_S = 2 * _SILENCE_S
_OLDER_MIN_AGE_S = 600.0
_AT_ONCE = 64
_COMPLETED = b'{"v":1,"status":"completed"'
# A busy guild is trimmed more often, since the server holds in memory all that one round reads or removes.
# But each purge also costs it a visit to every subject.
_REVISIONS_BETWEEN_TRIMS = 16_000
_LONGEST_LOOK_S = 5.0  # at new runs, after which the progress is stored and new timers are read
# A look for new runs costs the server a visit to every stored run, so a large bucket gets fewer looks.
_S_BETWEEN_LOOKS_PER_RECORD = 1.2e-5


class Progress(Struct, omit_defaults=True):
    launched_through: int = 0  # a revision of the runs bucket
    # Pairs of a time and the stream sequence through which everything had been handled by then.
    checkpoints: list[tuple[float, int]] = []


class Janitor:
    """Keep one instance for a guild: it remembers the timers that it has read."""

    def __init__(self, store: GuildStore) -> None:
        self._store = store
        self._quiet_at_revision = self._trimmed_at_revision = -1
        self._next_look = self._next_trim = self._next_sweep = self._next_object_sweep = 0.0
        self._sweep: asyncio.Task[None] | None = None
        self._runs = trimming.RunTrimmer(store)
        self._files = FileTrimmer(store.backend)
        self._scheduler = Scheduler(store)
        self._stalls = StallWatch(store)
        self._timers = Timers(store, self._stalls.watch_run)
        self._stall_check: asyncio.Task[None] | None = None
        self._compactor = Compactor(store, self._all_read_the_archive)
        self._compaction: asyncio.Task[None] | None = None
        self._listens_since, self._older_heard_at = math.inf, -math.inf  # for an older release's janitor

    async def run(self) -> None:
        """Works while no other process of the guild does. The election only saves effort."""
        backend, me = self._store.backend, secrets.token_hex(8).encode()
        subject = f"{self._store.names.notices}.janitors"
        heard_at, leading = clock.monotonic() - _SILENCE_S + 1.5, False

        def on_announcement(_: str, sender: bytes) -> None:
            nonlocal heard_at
            if sender != me and (not leading or sender < me):
                heard_at = clock.monotonic()

        def on_older_janitor(*_: object) -> None:
            """Processes that can't read the archive elect one among themselves, on a subject of their own."""
            self._older_heard_at = clock.monotonic()

        async def announce() -> None:
            nonlocal leading
            while True:
                if leading := clock.monotonic() - heard_at > _SILENCE_S:
                    backend.notify(subject, me)
                await asyncio.sleep(0.5)

        subscription = await backend.listen(subject, on_announcement)
        older = await backend.listen(f"{self._store.names.notices}.janitor", on_older_janitor)
        self._listens_since = clock.monotonic()
        announcing = asyncio.create_task(announce())
        try:
            while True:
                try:
                    if leading:
                        await self.run_once()
                except (StoreError, UnreadableRecord) as error:
                    log.warning("background work failed and will be tried again", cause=str(error))
                await asyncio.sleep(0.5)
        finally:
            await stop_tasks([announcing, self._sweep, self._stall_check, self._compaction])
            await backend.stop_listening(subscription)
            await backend.stop_listening(older)

    async def run_once(self) -> None:
        """Costs one request when nothing has changed, nothing is due and no run is open."""
        extent, now = await self._store.records.stream.extent(), clock.now()
        revision = extent.last
        await self._scheduler.run_once(revision)
        trimming_due = (
            now >= self._next_trim or revision > self._trimmed_at_revision + _REVISIONS_BETWEEN_TRIMS
        )
        if revision != self._quiet_at_revision or trimming_due:
            await self._timers.read()
            if now >= self._next_look and (settings := await self._store.settings()) is not None:
                self._next_look = now + extent.entries * _S_BETWEEN_LOOKS_PER_RECORD
                self._stalls.note_records(revision)
                if trimming_due:
                    self._trimmed_at_revision = revision
                if await self._advance(settings, trimming_due):
                    self._quiet_at_revision = revision
        await self._timers.fire()
        if self._stall_check is None or self._stall_check.done():
            self._stall_check = asyncio.create_task(self._check_for_stalls())

    async def _check_for_stalls(self) -> None:
        """Beside the main loop, since it may take long and timers can't wait."""
        try:
            await self._stalls.check()
        except (StoreError, UnreadableRecord) as error:
            log.warning("the check for stalled runs failed and will be tried again", cause=str(error))

    async def _advance(self, settings: GuildSettings, trim: bool) -> bool:
        """Whether every run has been looked at."""
        records, began = self._store.records, clock.now()
        stored, revision = await records.read(PROGRESS_KEY, Progress)
        before = stored or Progress()
        launched_through, caught_up = await self._watch_new_runs(before.launched_through, began)
        after = Progress(launched_through, before.checkpoints)
        ripe: list[tuple[float, int]] = []
        if trim:
            # A guard must outlive its input's acknowledgement by the minimum age, so the line up to which
            # messages may go is one that was drawn that long ago.
            min_age_s = self._min_age_s(settings.retention)
            ripe = [point for point in before.checkpoints if point[0] + min_age_s <= began][-1:]
            after.checkpoints = ripe + [point for point in before.checkpoints if point[0] + min_age_s > began]
            handled = await trimming.handled_sequence(self._store, began - YOUNG_RUN_S)
            if handled != (after.checkpoints[-1][1] if after.checkpoints else 0):
                after.checkpoints.append((clock.now(), handled))
            self._next_trim = began + min(min_age_s / 4, 60)
        if after != before and await records.put(PROGRESS_KEY, after, revision) is None:
            return False
        if trim:
            if ripe:
                lowest = min(sequence for _, sequence in after.checkpoints)
                await trimming.trim_messages(self._store, settings, lowest)
            if self._sweep is None or self._sweep.done():
                self._sweep = asyncio.create_task(self._sweep_old_records(settings))
            is_free = self._compaction is None or self._compaction.done()
            if is_free and self._listens_since < math.inf:
                self._compaction = asyncio.create_task(self._compact(settings, launched_through))
        return caught_up

    def _all_read_the_archive(self) -> bool:
        return clock.monotonic() > max(self._listens_since, self._older_heard_at) + _OLDER_SILENCE_S

    def _min_age_s(self, retention: Retention) -> float:
        """An older release's workers count on its longer default."""
        is_mixed = clock.monotonic() < self._older_heard_at + _OLDER_MIN_AGE_S
        is_default = "min_age_s" not in retention.model_fields_set
        return _OLDER_MIN_AGE_S if is_mixed and is_default else retention.min_age_s

    async def _compact(self, settings: GuildSettings, launched_through: int) -> None:
        try:
            with contextlib.suppress(Superseded):  # by another janitor
                await self._compactor.run_once(launched_through, settings.retention.runs_s)
        except (StoreError, UnreadableRecord) as error:
            log.warning("compaction failed and will be tried again", cause=str(error))

    async def _sweep_old_records(self, settings: GuildSettings) -> None:
        """Beside the main loop, since it may take long and timers can't wait."""
        now, retention = clock.now(), settings.retention
        try:
            if now >= self._next_sweep:
                self._next_sweep = now + min(retention.runs_s / 4, 3600)
                await self._runs.run(max(retention.runs_s, retention.min_age_s))
            if now >= self._next_object_sweep:
                self._next_object_sweep = now + 60
                await self._store.backend.trim_blobs()
            await self._files.run_if_due(retention)
        except (StoreError, UnreadableRecord) as error:
            log.warning("trimming failed and will be tried again", cause=str(error))

    async def _watch_new_runs(self, after: int, began: float) -> tuple[int, bool]:
        records, caught_up = self._store.records, True
        batch: list[Entry] = []
        async for entry in records.stream.scan(
            records.prefix + key_of("run"), after, resolve=False, page=1024
        ):
            if entry.at > began - YOUNG_RUN_S:
                caught_up = False
                break
            batch.append(entry)
            after = entry.sequence
            if len(batch) == _AT_ONCE:
                await self._watch_runs(batch, began)
                batch.clear()
                await self._timers.fire()  # which can't wait for the end of a burst of runs
                if clock.now() > began + _LONGEST_LOOK_S:
                    return after, False
        await self._watch_runs(batch, began)
        return after, caught_up

    async def _watch_runs(self, entries: list[Entry], progress_read_at: float) -> None:
        """One read rules out most: those that have completed since their record, and have no caller."""
        records = self._store.records
        runs, outcomes = f"{records.prefix}run.", f"{records.prefix}outcome."
        wanted = {outcomes + each.subject.removeprefix(runs): each for each in entries}
        for outcome in await records.stream.last_of(list(wanted)):
            run = wanted[outcome.subject]
            is_plain = not run.body.startswith(POINTER) and b'"caller":' not in run.body
            if is_plain and outcome.sequence > run.sequence and outcome.body.startswith(_COMPLETED):
                del wanted[outcome.subject]
        await asyncio.gather(*(self._watch_run(each, progress_read_at) for each in wanted.values()))

    async def _watch_run(self, entry: Entry, progress_read_at: float) -> None:
        store = self._store
        if not entry.body:
            return
        record = decode(await store.backend.resolve(entry.body), RunRecord)
        run = record.input.run
        outcome = await store.runs.outcome(run.id)

        # Trimming waits for the stored progress, so until that passes this run its input's guard is there.
        async def not_yet_passed() -> bool:
            progress = await store.records.get(PROGRESS_KEY, Progress)
            return progress is None or progress.launched_through < entry.sequence

        if not record.launched and (outcome is None or outcome.status == "failed"):
            with contextlib.suppress(Superseded):
                await store.runs.launch(
                    record.input, Fence(progress_read_at, store.min_age_s, not_yet_passed)
                )
        if run.deadline is None:  # a plain event with an id
            return
        if outcome is None or outcome.status == "open" or run.caller is not None:
            await store.runs.watch_deadline(run.id)
