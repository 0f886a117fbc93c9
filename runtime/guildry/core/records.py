"""What the runs bucket holds. docs/internals/storage.md lists the keys."""

from typing import Any, Literal

from msgspec import Struct

from guildry.core.deltas import Piece
from guildry.core.message import JsonDict, Message

RunStatus = Literal["open", "completed", "failed", "cancelled"]

# The kinds of hold.
DEAD = "dead"
ASIDE = "aside"  # queued for a run that had failed
ORPHANED = "orphaned"  # queued for an agent that was removed
RETRY = "retry"
JOIN_TIMEOUT = "join_timeout"
DEADLINE = "deadline"
APPROVAL = "approval"  # of a tool call
HUMAN = "human"
CALL = "call"  # for a child run
SLEEP = "sleep"
DELAY = "delay"  # an agent's `delay_s`
SIGNAL = "signal"
REMOTE_TASK = "remote_task"  # until the next look at an A2A task
WAITS = "waits"  # for branches, none of which is a call
RATE_LIMIT = "rate_limit"
BUDGET = "budget"
TURN = "turn"  # behind a parked message of the same state key
STRANDED = "stranded"  # parked by a revision whose code is gone
HANDOVER = "handover"  # no hold, but a place in a line: its message is queued for a canary
# The waits that are no holds.
QUEUE, HANDLER, JOIN = "queue", "handler", "join"
RETRIES = (RETRY, DEAD, ASIDE)  # those that follow a failure
# Those that may last for months, during which nothing watches the run.
LONG_WAITS = (SLEEP, DELAY, SIGNAL, REMOTE_TASK)

DEADLINE_EXCEEDED = "DeadlineExceeded"

# The question of a join's timer that can only fail its run. The janitor answers it early with true.
NOTHING_LEFT = "nothing_left"

# In place of an agent, on the dead letter of a guild state update.
GUILD_STATE_AGENT = "(guild state)"


class RunError(Struct, frozen=True):
    type: str
    message: str
    agent: str | None = None


class RunRecord(Struct, omit_defaults=True):
    """Written before the input is published, so that an accepted run can always be launched and ended."""

    input: Message
    started_at: float
    deadline: float
    timeout_s: float
    launched: bool = False  # set with any later write, by when the input's guard may be gone
    extended_by: list[str] = []  # the holds whose wait has been added to the deadline


class RunEvent(Struct, omit_defaults=True):
    kind: str
    at: float
    agent: str | None = None
    data: JsonDict = {}
    revision: str | None = None
    request: Any = None  # of a model call that has no step to hold it; see llm/sent.py


class Origin(Struct, frozen=True, array_like=True):
    """Which handling of a message made a record. A replay's messages may have other ids."""

    journal_id: str
    agent: str  # its first id
    input: str  # a digest of the payload
    place: str  # a digest of the topic, the agent's visits and the splits
    has_state: bool


class Version(Struct, array_like=True):
    """A state as JSON: whole, or as changes to the one in the record that `base` names by run and step."""

    pieces: list[Piece]
    base: tuple[str, str] | None = None


class Reads(Struct, omit_defaults=True):
    """What a handler read outside any step."""

    state: Version | None = None
    key: str | None = None
    state_version: int = 1
    left: str | None = None  # a digest of the state that it left
    guild_state: Version | None = None
    updates: str | None = None  # a digest of those that it made to the guild's state
    times: dict[str, float] = {}  # each `now` that has no record of its own


class StepRecord(Struct, omit_defaults=True):
    """A finished step in the journal."""

    value: Any
    events: list[RunEvent] = []
    usage: JsonDict = {}  # unless the call was charged to the run's account
    commit_id: str | None = None  # if a commit carried this record
    origin: Origin | None = None
    request: str | None = None  # a digest by which a replay finds it, if it isn't within another step
    reads: Reads | None = None


class LastStep(Struct):
    """A step after which the handler only committed the run's ending. It is stored with that."""

    id: str
    record: StepRecord


class Completion(Struct):
    output: Any


class Outcome(Struct, omit_defaults=True):
    """A run's ending. A run that has none, or whose retry set it to `open`, is under way."""

    status: RunStatus
    at: float
    attempt: int = 1
    output: Any = None
    error: RunError | None = None
    usage: JsonDict = {}
    causes: list[str] = []  # the failures that were applied, so that a repeat can't fail a later attempt
    late: Completion | None = None  # reached an exit after the failure; a retry completes with it
    last_step: LastStep | None = None
    revisions: dict[
        str, str
    ] = {}  # by the first id of each agent that led to it; empty for its first revision


class Branch(Struct, omit_defaults=True):
    """Ties a wait's own hold, or the hold that awaits it, to the records of their message's waits."""

    journal_id: str
    attempt: tuple[int, int]  # the message's revivals and tries
    address: str | None = None  # of the signal that is awaited
    needs_all: bool = False  # the handler can do nothing until all of its calls have ended


class Wait(Struct, omit_defaults=True):
    """What a replay gets in place of a wait."""

    name: str
    kind: str
    attempt: tuple[int, int]
    state: Literal["open", "answered", "withdrawn"] = "open"
    answer: Any = None
    address: str | None = None
    waited_s: float = 0
    origin: Origin | None = None  # of a time


class Held(Struct, kw_only=True, omit_defaults=True):
    """A message that waits outside the queue: for a time, an answer or a person."""

    id: str
    kind: str
    agent: str
    message: Message
    since: float
    tries: int = 0
    due: float | None = None
    question: str | None = None  # the key of the answer in `resume.answers`
    answer_when_due: Any = None
    pauses_deadline: bool = False
    child_run_id: str | None = None
    in_line: bool = False  # later messages of its state key wait for it, so it is released and never dropped
    branch: Branch | None = None
    awaits: list[str] = []  # the holds of the branches that wake this message
    detail: JsonDict = {}
    error: RunError | None = None
    traceback: str | None = None
    continued: bool = False  # a dead letter that its run or event goes on without
    revision: str | None = None  # that held it
    pinned: bool = False  # to that revision
    approved: bool = False  # it waits for an approval, or has waited

    @property
    def is_branch(self) -> bool:
        """One of several waits of a message, which itself is in another hold or in its handler."""
        return self.branch is not None and not self.awaits

    @property
    def is_waiting(self) -> bool:
        """It goes on by itself or with an answer, even after its run has ended."""
        return self.kind not in (DEAD, ASIDE, JOIN_TIMEOUT, DEADLINE)


class Usage(Struct):
    """The totals of a run's account."""

    totals: JsonDict


class Counter(Struct):
    count: int


class Note(Struct):
    text: str
    at: float


class Definition(Struct):
    """A guild's settings or an agent's wiring, for clients that have no manifest."""

    spec: JsonDict
