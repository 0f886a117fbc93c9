"""Who may let a tool call go ahead, and what they are asked."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal, Protocol

from guildry.core.signals import Fatal


class ExecutionMode(StrEnum):
    AUTO = "auto"  # only a tool that has `approval` asks
    SUPERVISED = "supervised"  # every tool call asks


@dataclass(frozen=True)
class ApprovalRequest:
    id: str  # of this one call
    run_id: str
    agent: str
    tool: str
    arguments: dict[str, Any]  # exactly what the tool will get, bound arguments included


@dataclass(frozen=True)
class Decision:
    verdict: Literal["approve", "reject", "wait"]
    reason: str = ""
    by: str = ""

    @classmethod
    def approve(cls, by: str = "") -> "Decision":
        return cls("approve", by=by)

    @classmethod
    def reject(cls, reason: str, by: str = "") -> "Decision":
        """The model is told the reason."""
        return cls("reject", reason, by)

    @classmethod
    def wait(cls) -> "Decision":
        """Leaves it to a person."""
        return cls("wait")


class Approver(Protocol):
    def decide(self, request: ApprovalRequest) -> Decision | Awaitable[Decision]: ...


async def consult(
    approver: Any, request: ApprovalRequest, call: Callable[[Callable[[], Any]], Awaitable[Any]]
) -> Decision:
    """`approver` is an Approver or a function, and `call` runs either kind, sync or async."""
    own_copy = ApprovalRequest(**asdict(request))
    decision = await call(functools.partial(getattr(approver, "decide", approver), own_copy))
    if not isinstance(decision, Decision):
        raise Fatal(f"an approver must return a Decision, not {type(decision).__name__}")
    name = getattr(approver, "__name__", type(approver).__name__)
    return Decision(decision.verdict, decision.reason, decision.by or name)
