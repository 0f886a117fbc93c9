"""Turns a failed execution into effects: a retry, the fallback, or a dead letter."""

import random
import traceback
from typing import Any

import structlog
from msgspec.structs import replace

from guildry.agents.invocation import Handler, Invocation
from guildry.core.codec import from_json, to_json
from guildry.core.effects import Effect, EndRun, Hold, RecordEvent
from guildry.core.message import Message
from guildry.core.records import (
    APPROVAL,
    ASIDE,
    BUDGET,
    DEAD,
    DELAY,
    LONG_WAITS,
    RATE_LIMIT,
    RETRY,
    Held,
    RunError,
    RunEvent,
)
from guildry.core.signals import Fatal, Park
from guildry.durable import clock
from guildry.durable.errors import Conflict, Superseded
from guildry.durable.pull import Delivery
from guildry.spec import AgentSpec
from guildry.spec.topics import ERROR_TOPIC
from guildry.worker.handover import ForNewerWorker
from guildry.worker.slots import Draining

_LONGEST_BACKOFF_S = 300.0
_LONGEST_TEXT = 16_000


class ProcessKilled(Fatal):
    pass


class HandlerTimeout(Exception):
    pass


class JoinTimeout(Fatal):
    pass


def hand_back(delivery: Delivery, error: Exception) -> None:
    """For what is not the handler's fault, which is committed like any outcome. The message isn't lost."""
    if isinstance(error, Draining | Superseded | Conflict):
        delivery.nak()
    elif isinstance(error, ForNewerWorker):
        delivery.nak(delay_s=1)
    else:
        text = "a message can't be processed and goes back to the queue"
        structlog.get_logger().error(text, subject=delivery.subject, exc_info=error)
        delivery.nak(delay_s=10)


def tries_of(message: Message) -> int:
    return message.resume.tries if message.resume else 0


def backoff_s(agent: AgentSpec, error: BaseException, tries: int) -> float | None:
    """How long to wait after failure number `tries`, or None if there is to be no retry."""
    stated = "max_retries" in agent.model_fields_set
    retries = agent.max_retries if stated else getattr(error, "default_retries", agent.max_retries)
    if tries > retries or isinstance(error, Fatal):
        return None
    wait: float = min(agent.retry_backoff_s * 2 ** min(tries - 1, 30), _LONGEST_BACKOFF_S)
    # An error may say how long its cause will last, as a Retry-After header does.
    return max(wait * random.uniform(1, 1.2), getattr(error, "retry_after_s", None) or 0)


def describe(error: BaseException, agent: AgentSpec) -> RunError:
    return RunError(type(error).__name__, _storable(str(error)), agent.name)


def _storable(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} [...] {text[-_LONGEST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def hold(invocation: Invocation, kind: str, **fields: Any) -> Hold:
    message = invocation.message
    fields.setdefault("tries", tries_of(message))
    agent_id, revision, resume = invocation.config.agent.id, invocation.config.revision, message.resume
    if resume is not None and kind not in (DEAD, ASIDE):
        fields["approved"] = fields.get("approved") or resume.approved
        # A retry goes to the newest revision, which may have the fix, unless that would reuse an approval.
        fields["pinned"] = fields.get("pinned") or (
            bool(resume.revision) and (kind != RETRY or resume.approved)
        )
    fields |= {"revision": revision, "pinned": revision is not None and bool(fields.get("pinned"))}
    return Hold(
        Held(id=invocation.commit_id, kind=kind, agent=agent_id, message=message, since=clock.now(), **fields)
    )


def parked(invocation: Invocation, park: Park, tries: int) -> list[Effect]:
    if park.drops_answers and (resume := invocation.message.resume):
        invocation.message.resume = replace(resume, answers={}, before_retry=[])
    held = hold(
        invocation,
        park.kind,
        tries=tries,
        question=park.question,
        due=park.due,
        answer_when_due=park.answer_when_due,
        pauses_deadline=park.pauses_deadline,
        child_run_id=park.child_run_id,
        detail=park.detail,
        branch=park.branch,
        awaits=park.awaits,
        in_line=invocation.config.agent.ordered and (park.kind in LONG_WAITS or park.has_long_wait),
        # These three have run nothing, or else wait for a limit that no revision owns.
        pinned=park.kind not in (DELAY, BUDGET, RATE_LIMIT) or (park.kind == RATE_LIMIT and park.has_steps),
        approved=park.kind == APPROVAL or park.has_approval,
    )
    return [held, *park.effects]


def retried(invocation: Invocation, error: BaseException, tries: int, wait_s: float) -> list[Effect]:
    cause = describe(error, invocation.config.agent)
    held = hold(invocation, RETRY, due=clock.now() + wait_s, tries=tries, error=cause)
    return [held, retry_event(invocation, cause, tries, wait_s)]


def retry_event(invocation: Invocation, cause: RunError, tries: int, wait_s: float) -> RecordEvent:
    now, error = clock.now(), f"{cause.type}: {cause.message}"
    data = {"message_id": invocation.message.id, "tries": tries, "error": error, "due": now + wait_s}
    event = RunEvent("retry", now, invocation.config.agent.id, data, invocation.config.revision)
    return RecordEvent(f"{invocation.commit_id}-retry-{tries}", event)


def stopped(invocation: Invocation, error: RunError) -> list[Effect]:
    """A guardrail fails the run, and keeps the message for a retry under a higher limit."""
    invocation.logger.error("a guardrail stopped the run", cause=error.message)
    run = invocation.message.run
    if run.deadline is None:
        return [hold(invocation, DEAD, error=error)]
    ending = EndRun("failed", error=error, caller=run.caller, revisions=invocation.revisions())
    return [hold(invocation, ASIDE, error=error), ending]


async def given_up(
    handler: Handler, invocation: Invocation, error: BaseException, tries: int
) -> list[Effect]:
    """`invocation` is a fresh one: nothing that the failed execution sent may go out."""
    agent, message = handler.config.agent, invocation.message
    cause = describe(error, agent)
    if agent.fallback_response is not None and not isinstance(error, JoinTimeout):
        before = from_json(to_json(invocation.loaded_state))
        kept = message.payload if agent.preserve_input and isinstance(message.payload, dict) else {}
        try:
            invocation.emit({**kept, **agent.fallback_response})
        except Exception as second:
            invocation.logger.error("the fallback response can't be sent", cause=str(second))
            if before is not None:
                invocation.state = before
        else:
            invocation.logger.warning("sending the fallback response", error=cause.type, cause=cause.message)
            return invocation.effects()

    trace = _storable("".join(traceback.format_exception(error)))
    invocation.logger.error("dead letter", error=cause.type, cause=cause.message, id=invocation.commit_id)
    letter = hold(invocation, DEAD, tries=0, error=cause, traceback=trace, detail={"tries": tries})
    letter.held.continued = agent.on_failure == "continue" and message.run.caller is None
    effects: list[Effect] = [letter]
    run = message.run
    # A called agent's caller is waiting for it, whatever the agent's own policy.
    fails_run = run.deadline is not None and (agent.on_failure != "continue" or run.caller is not None)
    if fails_run:
        effects.append(EndRun("failed", error=cause, caller=run.caller, revisions=invocation.revisions()))
    if not (message.is_error_message and message.topic_published_to == ERROR_TOPIC):
        about = replace(message, is_report=fails_run or message.is_report)
        effects += await _report(
            handler, Invocation(handler, about, invocation.commit_id, invocation.store), cause
        )
    return effects


async def _report(handler: Handler, invocation: Invocation, cause: RunError) -> list[Effect]:
    message = invocation.message
    payload = {
        "agent_type": handler.config.agent.name,
        "agent": cause.agent,
        "error_type": cause.type,
        "error_message": cause.message,
        "message_id": message.id,
        "topic": message.topic_published_to,
        "dead_letter": invocation.commit_id,
    }
    try:
        await handler.report_failure(invocation, payload)
    except Exception as error:
        invocation.logger.error("the failure can't be announced", cause=str(error))
        return []
    return invocation.effects()
