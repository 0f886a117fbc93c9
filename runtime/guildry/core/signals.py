"""What a handler raises to tell the delivery loop something other than "try again"."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from guildry.core.effects import Effect
from guildry.core.message import JsonDict
from guildry.core.records import Branch

GUARDRAIL_ERRORS = ("BudgetExceeded", "MaxCyclesExceeded", "MaxLoopMessagesExceeded")


class Fatal(Exception):
    """A failure that another try can't fix, so it skips the retries."""


class GuardrailExceeded(Fatal):
    """Fails the run whatever the agent's fallback, and keeps the message for a retry under a higher limit."""

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.error_type = error_type


class Interruption(BaseException):
    """Ends an execution that hasn't failed. Like a cancellation, it passes through `except Exception`."""


class RunStopped(Interruption):
    """The message's run was cancelled or is past its deadline, so nothing more is started for it."""


class StateNeeded(Interruption):
    """The handler has used its agent's state, which nothing had declared. It runs again with that loaded."""


class GuildStateNeeded(Interruption):
    """The same, for the guild's state."""


class Outdated(Interruption):
    """What this execution assumed, such as its `now`, isn't what is recorded. The handler runs again."""


@dataclass(eq=False)
class Park(Interruption):
    """Drop this execution's effects, hold the message, and run the handler again when it is released.

    The replay finds the answer in `message.resume.answers[question]`. The hold's id is the invocation's
    `commit_id`. `effects` are committed with the hold and applied after it.
    """

    kind: str
    question: str | None = None
    due: float | None = None
    answer_when_due: Any = None
    pauses_deadline: bool = False
    child_run_id: str | None = None
    detail: JsonDict = field(default_factory=dict)
    effects: Sequence[Effect] = ()
    address: str | None = None  # of the signal that answers it
    drops_answers: bool = False  # those that came with the message are in records now
    has_long_wait: bool = False  # one of the branches that it awaits is of a kind in LONG_WAITS
    has_approval: bool = False  # or is an approval
    has_steps: bool = False  # the handler had finished some
    branch: Branch | None = None
    awaits: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Pause(Interruption):
    """No message can succeed now, so the agent stops taking work and tries this one again later."""

    reason: str  # one CamelCase word, for a condition
    message: str
    retry_in_s: float = 15.0
