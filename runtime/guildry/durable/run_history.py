"""What a run has done and used. A step's record is also its event and its usage."""

import asyncio
from collections.abc import AsyncIterator, Callable
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from guildry.core import records
from guildry.core.codec import decode, encode
from guildry.core.message import JsonDict
from guildry.core.records import LastStep, Outcome, RunEvent, StepRecord, Wait
from guildry.durable.bucket import key_of
from guildry.durable.run_records import run_key
from guildry.durable.shared_steps import UnpackedSteps
from guildry.durable.storage import Storage
from guildry.durable.store import PAGE, Entry
from guildry.durable.usage import Usage

_REMEMBERED_STEPS = 20_000


def step_key(run_id: object, step_id: object) -> str:
    return key_of("journal", run_id, step_id)


class Told(NamedTuple):
    """The events in one stored record."""

    events: list[RunEvent]
    commit_id: str | None = None  # of the commit that carried them, and which they came before


class _Spent(Struct):
    usage: JsonDict = {}


class RunHistory:
    def __init__(self, store: Storage) -> None:
        self._records = store.records
        self._resolve = store.backend.resolve
        self._spent: dict[str, JsonDict] = {}  # by key, for recent steps, which never change

    async def add_step(self, run_id: str, step_id: str, record: StepRecord) -> bool:
        """False if the step has a record already."""
        if created := await self._records.create(key := step_key(run_id, step_id), record):
            self._remember(key, record.usage)
        return created

    def offer_step(self, run_id: str, step: LastStep, until: float, done: Callable[[bool], None]) -> bool:
        """See `Log.offer`."""
        subject = self._records.prefix + step_key(run_id, step.id)
        return self._records.stream.offer(subject, encode(step.record), subject, until, done)

    async def step(self, run_id: str, step_id: str) -> StepRecord | None:
        if (record := await self._records.get(step_key(run_id, step_id), StepRecord)) is not None:
            return record
        last = await self._last_step(run_id)
        return last.record if last and last.id == step_id else None

    async def steps(self, run_id: str, unpacked: UnpackedSteps | None = None) -> dict[str, StepRecord]:
        """By id, in the order in which they were stored. To read many runs, pass the same `unpacked`."""
        found = await (unpacked or UnpackedSteps(self._records)).of(run_id)  # first: the janitor moves them
        stored = self._records.scan(key_of("journal", run_id), StepRecord, consistent=True)
        found += [(each.revision, each.key.rpartition(".")[2], each.value) async for each in stored]
        steps = {step_id: record for _, step_id, record in sorted(found, key=itemgetter(0))}
        return steps | ({last.id: last.record} if (last := await self._last_step(run_id)) else {})

    async def waits(self, run_id: str) -> list[Wait]:
        stored = self._records.scan(f"{key_of('wait', run_id)}.*", Wait, consistent=True)
        return [each.value async for each in stored]

    async def _last_step(self, run_id: str) -> LastStep | None:
        outcome = await self._records.get(run_key("outcome", run_id), Outcome)
        return outcome.last_step if outcome else None

    async def usage(self, run_id: str, last_step: LastStep | None) -> JsonDict:
        """Of the run and its child runs so far. `last_step` is the one in its ending."""
        keys = await self._records.keys(key_of("*", run_id))
        total = await self._usage_of_steps(run_id, keys, last_step)
        if (account_key := run_key("usage", run_id)) in keys:
            account = await self._records.get(account_key, records.Usage)
            total += Usage.from_dict(account.totals if account else {})
        return total.to_dict() if total.calls else {}

    async def usage_of_steps(self, run_id: str) -> Usage:
        """Of the calls that were charged to no account."""
        return await self._usage_of_steps(run_id, await self._records.keys(key_of("journal", run_id)), None)

    async def _usage_of_steps(self, run_id: str, keys: list[str], last_step: LastStep | None) -> Usage:
        spent = {key: self._spent.get(key) for key in keys if key.startswith("journal.")}
        if last_step is not None:
            spent[step_key(run_id, last_step.id)] = last_step.record.usage
        unknown = [key for key, usage in spent.items() if usage is None]
        for start in range(0, len(unknown), PAGE):
            page = unknown[start : start + PAGE]
            found = await asyncio.gather(*(self._records.get(key, _Spent) for key in page))
            for key, each in zip(page, found, strict=True):
                spent[key] = self._remember(key, each.usage if each else {})
        return sum((Usage.from_dict(each) for each in spent.values() if each), Usage())

    def _remember(self, key: str, usage: JsonDict) -> JsonDict:
        if len(self._spent) >= _REMEMBERED_STEPS:
            self._spent = dict(list(self._spent.items())[_REMEMBERED_STEPS // 2 :])
        self._spent[key] = usage
        return usage

    async def events(self, run_id: str, after: int = 0) -> AsyncIterator[tuple[Entry, Told]]:
        """Each record past that revision that holds events."""
        everything = self._records.prefix + key_of("*", run_id)
        async for entry in self._records.stream.scan(everything, after, resolve=False):
            if (told := await self.told_in(entry)).events:
                yield entry, told

    async def told_in(self, entry: Entry) -> Told:
        kind = entry.subject.split(".")[2]
        if not entry.body or kind not in ("event", "journal", "outcome"):
            return Told([])
        body = await self._resolve(entry.body)
        if kind == "event":
            return Told([decode(body, RunEvent)])
        if kind == "journal":
            step = decode(body, StepRecord)
        elif (last := decode(body, Outcome).last_step) is not None:
            step = last.record
        else:
            return Told([])
        return Told(step.events, step.commit_id)
