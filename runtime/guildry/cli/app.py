"""The table of commands. Only the one that is called is imported, so that a worker starts quickly."""

import importlib
import os
import signal
import sys
from typing import Annotated

import typer

from guildry.util.imports import import_plain_structlog

# Each is a function or a group of commands, as "module:name" within guildry.cli.
COMMANDS = {
    "init": "manifests:init",
    "validate": "manifests:validate",
    "render": "manifests:render",
    "import": "importing:import_file",
    "build": "build:build",
    "run": "run:run",
    "up": "gateway:up",
    "send": "send:send",
    "runs": "runs:app",
    "rollout": "rollout:app",
    "revisions": "revisions:revisions",
    "replay": "replay:replay",
    "state": "state:app",
    "dlq": "dlq:app",
    "tail": "tail:tail",
    "approvals": "approvals:app",
    "signal": "signal:signal",
    "backup": "backups:backup",
    "restore": "backups:restore",
    "archives": "backups:archives",
    "console": "gateway:console",
    "graph": "gateway:graph",
    "worker": "worker:worker",
    "gateway": "gateway:gateway",
    "backup-job": "backups:backup_job",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"guildry {version('guildry')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Durable teams of AI agents from one manifest, on a laptop and on Kubernetes."""


def build_app(only: str | None = None) -> typer.Typer:
    # Typer's own tracebacks would print local variables, and with them secrets.
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [only] if only in COMMANDS else COMMANDS:
        module, _, attribute = COMMANDS[name].partition(":")
        command = getattr(importlib.import_module(f"guildry.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    if os.getpid() == 1:  # the kernel drops a signal that a container's first process has no handler for
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    command = sys.argv[1] if len(sys.argv) > 1 else None
    try:
        if command in ("run", "up", "send", "gateway"):  # which run for long, and run no handler themselves
            import_plain_structlog()
        app = build_app(command)
    except KeyboardInterrupt:  # the imports take long enough for that
        sys.exit(128 + signal.SIGINT)
    app(prog_name="guildry")
