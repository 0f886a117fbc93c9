"""What handling one input changes outside its own state. Applying any effect twice changes nothing."""

from typing import Any

from msgspec import Raw, Struct

from guildry.core.codec import check_size, encode
from guildry.core.deltas import Piece
from guildry.core.message import Caller, Message, Priority
from guildry.core.records import Held, LastStep, RunError, RunEvent, RunRecord, RunStatus
from guildry.core.updates import StateUpdate

_NORMAL = Priority.NORMAL  # reading an enum's member is slow, and every hop does


class Publish(Struct, tag="publish", omit_defaults=True):
    topic: str
    body: Raw
    urgent: bool = False

    @classmethod
    def of(cls, message: Message, topic: str | None = None) -> "Publish":
        """Encodes at once, so that later changes to the payload don't leak into the message."""
        body = check_size(encode(message), "the message")
        return cls(topic or message.topic_published_to, Raw(body), message.priority < _NORMAL)


class UpdateGuildState(Struct, tag="update_guild_state"):
    update: StateUpdate


class EndRun(Struct, tag="end_run", omit_defaults=True):
    status: RunStatus
    output: Any = None
    error: RunError | None = None
    caller: Caller | None = None
    last_step: LastStep | None = None
    revisions: dict[str, str] = {}


class Hold(Struct, tag="hold"):
    held: Held


class DropHold(Struct, tag="drop_hold"):
    held_id: str


class StartRun(Struct, tag="start_run"):
    record: RunRecord


class RecordEvent(Struct, tag="record_event"):
    event_id: str
    event: RunEvent


class RecordStep(Struct, tag="record_step", omit_defaults=True):
    step: LastStep
    may_share: bool = False  # It is small and nothing reads it by its id, so it needs no record of its own.


class Release(Struct, tag="release"):
    """Wakes a hold of any run."""

    run_id: str
    held_id: str


class SendSignal(Struct, tag="send_signal"):
    address: str  # a hash of its name and key
    payload: Any
    keep_s: float


class Transaction(Struct, tag="transaction", omit_defaults=True):
    """All the effects of an execution that updates the guild's state. They apply together, or not at all."""

    id: str
    updates: list[StateUpdate]
    effects: list["Effect"]
    read: str | None = None  # the digest of the guild's state, if the handler read it


class Refusal(Struct, tag="refusal"):
    """Stands in for the effects of a transaction that came too late."""


Effect = (
    Publish
    | UpdateGuildState
    | EndRun
    | Hold
    | DropHold
    | Release
    | StartRun
    | RecordEvent
    | RecordStep
    | SendSignal
    | Transaction
    | Refusal
)


def transaction_in(effects: list[Effect]) -> Transaction | None:
    return effects[0] if effects and isinstance(effects[0], Transaction) else None


class Outbox(Struct):
    """The effects of one input, in the order in which they are applied."""

    commit_id: str
    run_id: str
    sequence: int  # of the input, in the guild's stream
    effects: list[Effect]


class Place(Struct, array_like=True):
    """A held message in the line for a state key."""

    run_id: str
    held_id: str
    kind: str  # of the hold


class Undo(Struct):
    """What a state record goes back to if the transaction of its last outbox is refused."""

    state: Raw
    line: list[Place]


class Trail(Struct, array_like=True):
    """How a large state follows from the one that a run has recorded. See worker/reads.py."""

    base: tuple[str, str]  # that run, and its step
    pieces: list[Piece]
    digest: str  # of the state that they give
    size: int  # of all the changes since a whole copy was recorded
    began_at: float  # when that was


class StateRecord(Struct, kw_only=True, omit_defaults=True):
    """One key of state, or one join: the unit of a commit."""

    key: str
    commits: int
    # No input past this stream sequence has been applied. For one at or before it, its guard tells.
    horizon: int
    state: Raw = Raw(b"{}")
    expires_at: float | None = None
    outboxes: list[Outbox] = []
    line: list[Place] = []  # the parked message whose turn it is, and those that wait behind it
    undo: Undo | None = None
    trail: Trail | None = None
