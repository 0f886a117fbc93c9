"""What every command shares: its output, its errors, its signals and its exit status."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import typer
import uvloop

from guildry.cli.output import write_output
from guildry.core.codec import UnreadableRecord, to_json
from guildry.durable.errors import StoreError
from guildry.local.errors import LocalError
from guildry.runs.client import GuildNotFound, InputRefused, RunNotFound
from guildry.worker.logs import configure_logging

SOME_FAILED = 1
BAD_USAGE = 2


class UsageError(Exception):
    """The command can't do what was asked. The text says why, and what to do."""


_EXPECTED = (UsageError, LocalError, StoreError, GuildNotFound, RunNotFound, InputRefused, UnreadableRecord)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(*values: Any) -> None:
    """A line for each on standard output, in UTF-8 whatever the locale."""
    write_output(b"".join(to_json(each) + b"\n" for each in values))


def execute(main: Callable[[], Coroutine[Any, Any, int | None]]) -> NoReturn:
    """Runs a command and exits with the status that it returns. A signal cancels it, and a second one
    cancels its tidying up."""
    signals: list[int] = []

    async def until_signalled() -> int | None:
        task = asyncio.create_task(main())

        def on_signal(number: int) -> None:
            signals.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        return await task

    configure_logging()
    try:
        status = uvloop.run(until_signalled())
    except asyncio.CancelledError:
        if not signals:
            raise
        status = 128 + signals[0]
    except Exception as error:
        status = _report(error)
    raise typer.Exit(status or 0)


def _report(error: Exception) -> int:
    cause = error
    while isinstance(cause, ExceptionGroup):
        cause = cause.exceptions[0]
    if isinstance(cause, BrokenPipeError):  # as after `| head`; Python would try to flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    if not isinstance(cause, (*_EXPECTED, OSError)):
        raise error
    note(f"error: {str(cause) or type(cause).__name__}")
    return BAD_USAGE
