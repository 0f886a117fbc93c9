"""`guildry validate`, `render` and `init`."""

import contextlib
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from guildry.cli.output import write_output

if TYPE_CHECKING:
    from guildry.spec import GuildSpec
    from guildry.spec.loading import Manifests

Files = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Manifests, folders of them, or - for standard input.")
]

_STARTER_GUILD = """\
apiVersion: guildry.dev/v1alpha1
kind: Guild
metadata:
  name: "NAME"
spec:
  entry: note.new      # input goes here
  exit: [note.done]    # the first message here is the result
  agents:
    - name: measure
      subscribe: [note.new]
      publish: [note.measured]
      python_script: |
        def handle(payload):
            return {"words": len(payload["text"].split())}

    - name: tally
      subscribe: [note.measured]
      publish: [note.done]
      state_key: payload.author    # one durable state for each author
      python_script: |
        def handle(payload, state):
            state["words"] = state.get("words", 0) + payload["words"]
            return {"author_total": state["words"]}
"""
_STARTER_INPUT = """\
{"author": "ops", "text": "The nightly backup finished on time"}
{"author": "billing", "text": "Two invoices are overdue"}
{"author": "ops", "text": "Disk usage is back to normal"}
"""


def validate(files: Files) -> None:
    """Check manifests, without running any of their code."""
    manifests = read_or_refuse(files)
    for guild in manifests.guilds:
        _warn([f"to run here, {problem}" for problem in _missing_sdks(guild.spec)])
        count = len(guild.spec.agents)
        print(f"Guild {guild.name} is valid, with {count} agent{'' if count == 1 else 's'}.")
    if not manifests.guilds:
        print("The files are valid. They hold no Guild.")


def _missing_sdks(spec: "GuildSpec") -> list[str]:
    """No error, since the guild may be meant for a cluster, whose image has every extra."""
    from guildry.core.extras import missing_extra, missing_sdk
    from guildry.spec.models import LLMBinding

    names = {LLMBinding.of(agent.llm).provider for agent in spec.agents if agent.llm is not None}
    problems = [missing_sdk(name, spec.provider(name).kind_under(name)) for name in sorted(names)]
    if any(tool.a2a for agent in spec.agents for tool in agent.tools):
        problems.append(missing_extra("a2a", "an `a2a` tool"))
    return [problem for problem in problems if problem]


def render(
    files: Files,
    code: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Embed this folder's files as the guild's `code`.")
    ] = None,
) -> None:
    """Print checked manifests for `kubectl apply -f -`. Imports agents' classes to read their topics."""
    from guildry.launchers.code import texts_in
    from guildry.launchers.rendering import embed, rendered

    manifests = read_or_refuse(files)
    with refusing():
        if code is not None:
            embed(manifests, texts := texts_in(code))
            print(f"Embedded {', '.join(texts) or 'no files'}", file=sys.stderr)
        bodies, warnings = rendered(manifests)
    _warn(warnings)
    print_manifests(bodies)


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write. Names the guild.")] = Path(),
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="MODULE.NAME",
            help="An agent of pydantic-ai, the OpenAI Agents SDK or LangGraph, imported from the folder.",
        ),
    ] = None,
) -> None:
    """Write a small guild and sample input to start from."""
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower())[:63].strip("-") or "notes"
    manifest, sample = folder / "guild.yaml", folder / "input.jsonl"
    texts, advice = (_STARTER_GUILD.replace("NAME", name), _STARTER_INPUT), "Try them"
    if source is not None:
        from guildry.cli.adopting import starter_for

        with refusing():
            texts, advice = starter_for(source, folder, name)
    files = dict(zip((manifest, sample), texts, strict=True))
    try:
        if taken := [path for path in files if path.exists()]:
            refuse(f"{taken[0]} already exists. Give `guildry init` another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        refuse(f"{error.filename}: can't be written: {error.strerror}. Give `guildry init` another folder")
    command = shlex.join(["guildry", "run", str(manifest), "--input-file", str(sample)])
    print(f"Wrote {manifest} and {sample}. {advice}:\n\n    {command}")


def print_manifests(bodies: Iterable[Any]) -> None:
    from guildry.spec.writing import to_yaml

    try:
        write_output(to_yaml(bodies).encode())
    except BrokenPipeError:
        raise  # Typer ends quietly
    except OSError as error:
        refuse(f"the output can't be written: {error.strerror}")


def read_or_refuse(files: list[str], one_guild: bool = False) -> "Manifests":
    from guildry.spec.loading import load_manifests, read_manifests

    with refusing():
        manifests = load_manifests(files) if one_guild else read_manifests(files)
    _warn(manifests.warnings)
    return manifests


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    from guildry.launchers.code import CodeError
    from guildry.spec.problems import ManifestError

    try:
        yield
    except (ManifestError, CodeError) as error:
        refuse(str(error))
    except OSError as error:
        refuse(f"{error.filename}: {error.strerror}. Check the path")


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def refuse(text: str) -> NoReturn:
    print(text, file=sys.stderr)
    raise typer.Exit(2)
