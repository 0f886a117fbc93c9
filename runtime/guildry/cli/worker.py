"""`guildry worker`: what a pod runs, and what local mode starts for each replica."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from guildry.spec import WorkerConfig
from guildry.spec.imports import imports_in, named_code
from guildry.util.imports import import_plain_structlog


def worker(
    config: Annotated[Path, typer.Option(metavar="FILE", help="The agent's configuration, as JSON.")],
    nats_url: Annotated[str, typer.Option(envvar="GUILDRY_NATS_URL", metavar="URL", help="Where NATS is.")],
    health_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="PORT", help="Serve /healthz and /readyz here.")
    ] = None,
    revision: Annotated[str | None, typer.Option(envvar="GUILDRY_REVISION", hidden=True)] = None,
    ready_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one replica of one agent. The operator and `guildry run` start these."""
    try:
        parsed = WorkerConfig.from_json(config.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        print(f"error: {config} is not a worker's configuration: {error}", file=sys.stderr)
        raise typer.Exit(2) from None

    parsed.revision = revision
    if not _loads_other_packages(parsed):
        import_plain_structlog()
    from guildry.worker.main import run_worker

    def tell_supervisor() -> None:
        if ready_fd is not None:
            os.write(ready_fd, b"\n")
            os.close(ready_fd)

    raise typer.Exit(run_worker(parsed, nats_url, health_port, tell_supervisor))


def _loads_other_packages(config: WorkerConfig) -> bool:
    """Whether the user's code reaches beyond the standard library."""
    imported = {name.partition(".")[0] for name in imports_in(config.agent.python_script or "", [])}
    is_named = any(named_code(config.agent)) or bool(config.settings.dependency_map)
    return is_named or not imported <= sys.stdlib_module_names
