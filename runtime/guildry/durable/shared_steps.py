"""Steps of many runs in one record, so that a busy state key stores its handlers' reads once a commit.

Few such records are in the bucket at a time, since packing files each step under its own run.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from msgspec import Struct

from guildry.core.codec import decode, encode
from guildry.core.effects import Outbox, RecordStep
from guildry.core.records import StepRecord
from guildry.durable.bucket import ANY, GUILD_WIDE, Bucket, key_of
from guildry.durable.names import token
from guildry.durable.store import POINTER

KIND = "steps"
_FEWEST = 4  # for which one write is worth a search at replay


class SharedSteps(Struct):
    # By run, a step's id and its record. A run has only one, since a revision is a place among its records.
    steps: dict[str, tuple[str, Any]]


def shared_key(commit_id: object = ANY) -> str:
    return key_of(KIND, GUILD_WIDE, commit_id)


def take_steps(outboxes: list[Outbox]) -> tuple[SharedSteps | None, list[Outbox]]:
    """The steps that may share a record, and copies of the outboxes without them."""
    steps: dict[str, tuple[str, Any]] = {}
    rest = []
    for outbox in outboxes:
        effects = outbox.effects
        last = effects[-1] if effects else None
        if type(last) is RecordStep and last.may_share and outbox.run_id not in steps:
            steps[outbox.run_id] = last.step.id, last.step.record
            rest.append(Outbox(outbox.commit_id, outbox.run_id, outbox.sequence, effects[:-1]))
        else:
            rest.append(outbox)
    return (SharedSteps(steps), rest) if len(steps) >= _FEWEST else (None, outboxes)


def as_journal(body: bytes) -> Iterator[tuple[str, str, bytes]]:
    """The run and the name in each step's own key, and the body that it would have there."""
    if body and not body.startswith(POINTER):  # or it was deleted, or its large body is lost
        for run_id, (name, record) in decode(body, SharedSteps).steps.items():
            yield token(run_id), token(name), encode(record)


async def unpacked_steps(records: Bucket, run_id: str) -> AsyncIterator[tuple[int, str, StepRecord]]:
    """Each with its revision and its id."""
    async for entry in records.stream.catch_up(records.prefix + shared_key()):
        if step := decode(entry.body, SharedSteps).steps.get(run_id):
            yield entry.sequence, step[0], decode(encode(step[1]), StepRecord)
