"""All that a replay needs of one ended run and its child runs, read from a guild without changing it."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from guildry.core.codec import from_json, to_json
from guildry.core.deltas import patched
from guildry.core.message import JsonDict, Message
from guildry.core.records import RunError, RunEvent, StepRecord, Version, Wait
from guildry.durable import clock
from guildry.durable.errors import BlobMissing
from guildry.durable.guild_store import GuildStore
from guildry.durable.origin import Origin
from guildry.durable.shared_steps import UnpackedSteps
from guildry.durable.store import DIGEST
from guildry.runs.admin import GuildAdmin, NotPossible
from guildry.runs.client import RunNotFound

_ENDED = ("completed", "failed")
# pydantic-ai's answers name their server, whose address may hold a password.
_LOGIN = re.compile(rb'("provider_url":"\w+://)[^"/\\]*@')


class Question(Struct, omit_defaults=True):
    """To a person or an approver."""

    agent: str
    detail: JsonDict
    ruling: JsonDict | None = None
    waited_s: float = 0


class Recording(Struct, kw_only=True):
    v: Literal[1] = 1
    run_id: str
    status: Literal["completed", "failed"]
    output: Any
    error: RunError | None
    usage: JsonDict
    input: Message
    went_to_entry: bool
    started_at: float
    timeout_s: float
    read_at: float
    namespace: str
    guild: str
    origin: Origin | None = None  # from which ids derive, if not from its name
    first_ids: dict[str, str]  # by each id that an agent has had
    child_run_ids: list[str]
    steps: list[tuple[str, StepRecord]]  # each state is whole, or has no pieces if it is no longer known
    waits: list[Wait]
    questions: list[Question]
    files: list[bytes]
    took_s: float = 0
    ended_by: list[str] = []  # the first ids of the agents that led to its ending, if they are known


async def read_recordings(
    store: GuildStore, run_ids: Sequence[str] = (), status: str | None = None, last: int | None = None
) -> list[Recording]:
    """The oldest first. Without `run_ids`, of the runs that have completed or failed."""
    reader = _Reader(store)
    if not run_ids:
        newest: dict[str, None] = {}
        async for _, record in GuildAdmin(store).records_before(None):
            run = record.input.run
            outcome = await store.runs.outcome(run.id) if run.caller is None else None
            if outcome is not None and outcome.status in ([status] if status else _ENDED):
                newest[run.id] = None
                if len(newest) == last:
                    break
        found = []
        for run_id in reversed(newest):
            with contextlib.suppress(RunNotFound, NotPossible):  # it was trimmed or retried meanwhile
                found.append(await reader.read(run_id))
        return sorted(found, key=lambda each: each.started_at)
    return choose([await reader.read(run_id) for run_id in dict.fromkeys(run_ids)], (), status, last)


def choose(
    recordings: list[Recording], run_ids: Sequence[str], status: str | None, last: int | None
) -> list[Recording]:
    if missing := set(run_ids) - {each.run_id for each in recordings}:
        raise RunNotFound(f"the export has no run {min(missing)!r}")
    chosen = [each for each in recordings if status in (None, each.status)]
    chosen = [each for each in chosen if not run_ids or each.run_id in run_ids]
    return sorted(chosen, key=lambda each: each.started_at)[-(last or 0) :]


class _Reader:
    def __init__(self, store: GuildStore) -> None:
        self._store = store
        self._unpacked = UnpackedSteps(store.records)
        self._texts: dict[tuple[str, str, str], str | None] = {}  # of the states that were put together
        self._guild: tuple[str | None, dict[str, str]] | None = None

    async def read(self, run_id: str) -> Recording:
        store = self._store
        record, outcome = await store.runs.record(run_id), await store.runs.outcome(run_id)
        if record is None:
            raise RunNotFound(f"there is no run {run_id!r}")
        if (root_id := record.input.run.root_id) is not None:
            raise NotPossible(f"run {run_id} is a child run, and is replayed as part of {root_id}")
        if outcome is None or outcome.status not in ("completed", "failed"):
            status = outcome.status if outcome else "open"
            raise NotPossible(f"run {run_id} is {status}; only a completed or failed run can be replayed")
        entry, first_ids = self._guild = self._guild or await self._entry_and_ids()
        await store.origins.read()
        recording = Recording(
            run_id=run_id,
            status="completed" if outcome.status == "completed" else "failed",
            output=outcome.output,
            error=outcome.error,
            usage=await store.runs.usage(run_id, outcome),
            input=replace(record.input, traceparent=None),
            went_to_entry=record.input.topic_published_to == entry,
            started_at=record.started_at,
            timeout_s=record.timeout_s,
            read_at=clock.now(),
            namespace=store.namespace,
            guild=store.name,
            origin=store.origins.earlier,
            first_ids=first_ids,
            child_run_ids=[],
            steps=[],
            waits=[],
            questions=[],
            files=[],
            took_s=outcome.at - record.started_at,
            ended_by=[*outcome.revisions],
        )
        await self._add(recording, run_id)
        if await store.runs.record(run_id) is None:  # trimming takes that first
            raise RunNotFound(f"run {run_id} was trimmed while it was read")
        for digest in dict.fromkeys(re.findall(DIGEST, to_json(recording).decode())):
            with contextlib.suppress(BlobMissing):  # a digest may be any user's text
                pieces = store.backend.files.read(digest.removeprefix("sha256:"))
                recording.files.append(b"".join([piece async for piece in pieces]))
        return recording

    async def _entry_and_ids(self) -> tuple[str | None, dict[str, str]]:
        settings, roster = await self._store.settings(), await self._store.read_roster()
        known = [*roster.agents, *roster.first_ids, *(agent.id for agent in await self._store.agents())]
        return settings.entry if settings else None, {each: roster.first_id(each) for each in known}

    async def _add(self, recording: Recording, run_id: str) -> None:
        history = self._store.history
        steps = await history.steps(run_id, self._unpacked)
        has_origins = any(step.origin for step in steps.values())
        for step_id, step in steps.items():
            if has_origins and step.origin is None and isinstance(step.value, str):
                continue  # a graph's checkpoint, which a replay makes anew
            for field in ("state", "guild_state") if step.reads else ():
                if (version := getattr(step.reads, field)) is not None:
                    text = self._texts[field, run_id, step_id] = await self._text_of(field, version)
                    setattr(step.reads, field, Version([] if text is None else [text]))
            value = from_json(_LOGIN.sub(rb"\1", to_json(step.value)))
            if is_answer(step):  # what was asked holds the manifest's prompts, and its digest is enough
                value = {name: each for name, each in value.items() if name not in ("sent", "opening")}
            recording.steps.append((step_id, replace(step, value=value, events=[], commit_id=None)))
        recording.waits += await history.waits(run_id)
        events = [event async for _, told in history.events(run_id) for event in told.events]
        recording.questions += _questions_in(events)
        for child_id in (each.data["child_run_id"] for each in events if each.kind == "call_started"):
            recording.child_run_ids.append(child_id)
            await self._add(recording, child_id)

    async def _text_of(self, field: str, version: Version) -> str | None:
        """None if a record that it builds on has been trimmed."""
        chain = [version]
        while (base := chain[-1].base) is not None and (field, *base) not in self._texts:
            step = await self._store.history.step(*base)
            if step is None or (earlier := getattr(step.reads, field, None)) is None:
                return None
            chain.append(earlier)
        if (text := "" if base is None else self._texts[field, *base]) is None:
            return None
        for each in reversed(chain):
            text = patched(text, each.pieces)
        return text


def is_answer(step: StepRecord) -> bool:
    """Of a model."""
    return isinstance(step.value, dict) and {"answer", "usage", "model", "started_at"} <= step.value.keys()


def _questions_in(events: list[RunEvent]) -> list[Question]:
    decided = {each.data["id"]: each for each in events if each.kind == "approval_decided"}
    questions = []
    for asked in (each for each in events if each.kind == "approval_requested"):
        names = ("tool", "arguments", "question", "payload")
        question = Question(
            asked.agent or "", {name: asked.data[name] for name in names if name in asked.data}
        )
        if (ruled := decided.get(asked.data["id"])) is not None:
            question.ruling = {name: ruled.data.get(name) for name in ("verdict", "by", "reason", "value")}
            # The event is from when a worker took the answer, which may be after the time limit.
            question.waited_s = max(min(ruled.at, asked.data.get("expires_at", ruled.at)) - asked.at, 0)
        questions.append(question)
    return questions
