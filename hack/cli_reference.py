"""The commands and their flags, read from the program itself."""

from collections.abc import Iterator
from typing import Any

from typer.main import get_command

from guildry.cli.app import build_app


def commands(command: Any = None, path: str = "guildry") -> Iterator[tuple[str, Any, list[Any]]]:
    """Each command that does something, with its full name and its visible parameters."""
    command = command or get_command(build_app())
    if children := getattr(command, "commands", None):
        for name, child in children.items():
            yield from commands(child, f"{path} {name}")
    elif not command.hidden:
        yield path, command, [each for each in command.params if not getattr(each, "hidden", False)]


def flags_of(parameter: Any) -> list[str]:
    return [*parameter.opts, *parameter.secondary_opts] if parameter.param_type_name == "option" else []


def cli_reference() -> str:
    page = "# Commands\n\n<!-- Made by `make generate` from runtime/guildry/cli/. Don't edit. -->\n"
    for path, command, parameters in commands():
        page += f"\n## {path}\n\n{' '.join((command.help or '').split())}\n"
        if parameters:
            page += "\n| Parameter | Meaning |\n|---|---|\n" + "".join(map(_row, parameters))
    return page


def _row(parameter: Any) -> str:
    value = "" if getattr(parameter, "is_flag", False) else parameter.metavar or parameter.name.upper()
    meaning = " ".join((parameter.help or "").split()).replace("|", "\\|")
    if isinstance(parameter.envvar, str):
        meaning += f" Also `{parameter.envvar}`."
    return f"| `{' '.join([', '.join(flags_of(parameter)), value]).strip()}` | {meaning} |\n"
