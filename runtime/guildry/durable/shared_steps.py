"""Steps of many runs in one record, so that a busy state key stores its handlers' reads once a commit.

Such a record is temporary: packing, or else trimming, files each step under its own run.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from guildry.core.codec import UnreadableRecord, decode, encode
from guildry.core.effects import Effect, Outbox, RecordStep
from guildry.core.records import StepRecord
from guildry.durable.bucket import ANY, GUILD_WIDE, Bucket, key_of
from guildry.util.logs import log

KIND = "steps"
_FEWEST = 4  # for which one write is worth a search at replay


class SharedSteps(Struct):
    # By run, a step's id and its record. Only one each: a run's records are read by revision, and a second
    # with the same revision would be passed over.
    steps: dict[str, tuple[str, Any]]


def shared_key(commit_id: object = ANY) -> str:
    return key_of(KIND, GUILD_WIDE, commit_id)


def split_off_step(effects: list[Effect]) -> tuple[RecordStep | None, list[Effect]]:
    """The last effect if it records a step, and the others."""
    return (last, effects[:-1]) if effects and type(last := effects[-1]) is RecordStep else (None, effects)


def take_steps(outboxes: list[Outbox]) -> tuple[SharedSteps | None, list[Outbox]]:
    """The steps that may share a record, and copies of the outboxes without them."""
    if len(outboxes) < _FEWEST:
        return None, outboxes
    steps: dict[str, tuple[str, Any]] = {}
    rest = []
    for outbox in outboxes:
        last, effects = split_off_step(outbox.effects)
        if last is not None and last.may_share and outbox.run_id not in steps:
            steps[outbox.run_id] = last.step.id, last.step.record
            rest.append(Outbox(outbox.commit_id, outbox.run_id, outbox.sequence, effects))
        else:
            rest.append(outbox)
    return (SharedSteps(steps), rest) if len(steps) >= _FEWEST else (None, outboxes)


def steps_in(body: bytes) -> Iterator[tuple[str, str, bytes]]:
    """Each step's run and id, and the body that a record of its own would have."""
    try:
        steps = decode(body, SharedSteps).steps if body else {}
    except UnreadableRecord as error:  # which must not stop the packing and trimming of all others
        log.warning("some runs can't be replayed with the state that they read", cause=str(error))
        return
    for run_id, (step_id, record) in steps.items():
        yield run_id, step_id, encode(record)


class UnpackedSteps:
    """Reads each shared record once, however many runs it is asked about."""

    def __init__(self, records: Bucket) -> None:
        self._records = records
        self._read_through = 0
        self._by_run: defaultdict[str, list[tuple[int, str, bytes]]] = defaultdict(list)

    async def of(self, run_id: str) -> list[tuple[int, str, StepRecord]]:
        """Each with its revision and its id."""
        records = self._records
        async for entry in records.stream.catch_up(records.prefix + shared_key(), self._read_through):
            self._read_through = entry.sequence
            for run, step_id, body in steps_in(entry.body):
                self._by_run[run].append((entry.sequence, step_id, body))
        found = self._by_run.get(run_id, [])
        return [(revision, step_id, decode(body, StepRecord)) for revision, step_id, body in found]
