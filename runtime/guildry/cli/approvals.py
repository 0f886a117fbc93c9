"""`guildry approvals`."""

import getpass
import json
from collections.abc import AsyncIterator, Awaitable
from datetime import UTC, datetime
from typing import Annotated

import typer

from guildry.cli import options
from guildry.cli.inspecting import Columns, Inspection, inspects, local_time
from guildry.cli.terminal import UsageError
from guildry.core.message import JsonDict
from guildry.llm.approvers import Decision
from guildry.llm.json_output import InvalidJson, strict_json
from guildry.runs import approvals
from guildry.runs.admin import NotFound, NotPossible

app = typer.Typer(help="List what waits for a person, and decide on it.", no_args_is_help=True)

Ids = Annotated[list[str], typer.Argument(metavar="ID...")]
By = Annotated[str | None, typer.Option("--by", metavar="NAME", help="Who decides. [default: your login]")]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why. The model is told this.")]


def _subject(waiting: JsonDict) -> str:
    if "tool" in waiting:
        return f"{waiting['tool']} {json.dumps(waiting['arguments'], ensure_ascii=False)}"
    return str(waiting["question"] or json.dumps(waiting["payload"], ensure_ascii=False))


_COLUMNS: Columns = {
    "id": lambda waiting: waiting["id"],
    "run": lambda waiting: waiting["root_run_id"],
    "agent": lambda waiting: waiting["agent"],
    "since": lambda waiting: local_time(datetime.fromtimestamp(waiting["requested_at"], UTC).isoformat()),
    "waits for": _subject,
}


@app.command("list")
@inspects
async def list_waiting(
    guild: Inspection,
    run: Annotated[str | None, typer.Option("--run", metavar="ID", help="Only this run's.")] = None,
    agent: options.OfAgent = None,
    limit: options.Limit = 0,
) -> None:
    """List the tool calls and questions that wait, the oldest first. --json shows them in full."""
    agent_id = None if agent is None else await guild.agent_id(agent)

    async def waiting() -> AsyncIterator[JsonDict]:
        for each in await approvals.pending(guild.store, run):
            if agent_id in (None, each.agent):
                yield each.to_dict()

    await guild.list(waiting(), "approvals", _COLUMNS, limit)


@app.command()
@inspects
async def approve(guild: Inspection, ids: Ids, by: By = None) -> int:
    """Let tool calls go ahead, with exactly the arguments that were listed."""
    decision = Decision.approve(by or _login())
    return await guild.for_each(
        ids,
        lambda each: _outcome(guild, approvals.decide(guild.store, each, decision), "approve", decision.by),
    )


@app.command()
@inspects
async def reject(guild: Inspection, ids: Ids, reason: Reason = "", by: By = None) -> int:
    """Refuse tool calls, which the model carries on without, or questions, which fail."""
    decision = Decision.reject(reason, by or _login())
    return await guild.for_each(
        ids,
        lambda each: _outcome(guild, approvals.decide(guild.store, each, decision), "reject", decision.by),
    )


@app.command()
@inspects
async def answer(
    guild: Inspection,
    approval_id: Annotated[str, typer.Argument(metavar="ID")],
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="Goes in output_field.")] = None,
    fields: Annotated[
        str | None, typer.Option("--input", metavar="JSON", help="An answer as JSON, instead of TEXT.")
    ] = None,
    by: By = None,
) -> int:
    """Answer for an agent with `role: human`."""
    if (text is None) == (fields is None):
        raise UsageError("give the answer as TEXT or with --input, but not both")
    try:
        value = text if fields is None else strict_json(fields)
    except InvalidJson as error:
        raise UsageError(f"--input is not JSON: {error}") from None
    who = by or _login()
    return await guild.for_each(
        [approval_id],
        lambda each: _outcome(guild, approvals.answer(guild.store, each, value, who), "answer", who),
    )


async def _outcome(
    guild: Inspection, deciding: Awaitable[approvals.Approval], verdict: str, by: str
) -> JsonDict:
    try:
        decided = await deciding
    except approvals.ApprovalNotFound as error:
        raise NotFound(str(error)) from None
    except approvals.AnswerRefused as error:
        raise NotPossible(str(error)) from None
    guild.note_if_stopped()
    return {"id": decided.id, "run_id": decided.run_id, "verdict": verdict, "by": by}


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
