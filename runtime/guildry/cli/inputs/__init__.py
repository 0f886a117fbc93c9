"""Reads inputs from a file or a pipe, one at a time."""

import io
import itertools
from collections.abc import Iterator
from pathlib import PurePath

import webencodings

from guildry.cli.inputs.csv_rows import read_csv
from guildry.cli.inputs.json_values import read_json, without_comment
from guildry.cli.inputs.records import MARK_UNDECODED, BadInput, FileInput, Input, Note, UnreadableFile

__all__ = ["BadInput", "FileInput", "Input", "UnreadableFile", "read_inputs"]

_OTHER_FORMS = (".yaml", ".yml", ".xml", ".toml", ".xls", ".pdf", ".gz", ".parquet")
_FORMS = "Give JSON Lines, a JSON array, CSV or .xlsx. To send files as they are, give their folder."


def read_inputs(
    stream: io.BufferedReader,
    name: str = "",
    note: Note = lambda line, text: None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Iterator[Input | BadInput]:
    """The content decides the form, and the extension of `name` where that leaves a doubt."""
    suffix = PurePath(name).suffix.lower()
    if stream.peek(4).startswith(b"PK\x03\x04"):
        if encoding is not None:
            raise UnreadableFile(1, "--encoding is for text, and this is a workbook. Leave it out.")
        from guildry.cli.inputs.workbooks import read_workbook

        yield from read_workbook(stream.read(), sheet, note)
        return
    if sheet is not None:
        raise UnreadableFile(1, "--sheet is for .xlsx workbooks, and this is none. Leave it out.")
    if suffix in _OTHER_FORMS:
        raise UnreadableFile(1, f"inputs can't be read from a {suffix} file. {_FORMS}")
    if suffix == ".xlsx":
        raise UnreadableFile(1, "this workbook is empty or damaged, or has a password. Save it again.")
    ahead, lines = itertools.tee(_lines(stream, encoding or "utf-8"))
    filled = filter(None, (without_comment(line).strip() for line in ahead))
    first = next(filled, "")
    if "\0" in first or first.startswith("%PDF"):
        problem = "this is not text in the expected encoding. Name its encoding, such as --encoding utf-16le."
        raise UnreadableFile(1, f"{problem} {_FORMS}")
    if first.startswith("```"):
        raise UnreadableFile(1, "this begins with a Markdown fence. Delete the lines that start with ```.")
    if suffix in (".csv", ".tsv"):
        is_json = first.startswith(('{"', "[{")) or first in ("{", "[")
    else:
        is_json = suffix in (".json", ".jsonl", ".ndjson") or first.startswith(("{", "["))
        is_json = is_json or next(filled, "").startswith('{"')  # the first JSON line may be the bad one
    del ahead, filled  # or `tee` would keep every line for them
    yield from read_json(lines) if is_json else read_csv(lines, note)


def _lines(stream: io.BufferedReader, encoding: str) -> Iterator[str]:
    """Each keeps its ending, which may be part of a cell."""
    chunks, _ = webencodings.iter_decode(iter(stream.read1, b""), encoding, MARK_UNDECODED)
    unfinished: list[str] = []
    for chunk in chunks:
        unfinished.append(chunk)
        if "\n" in chunk or "\r" in chunk:
            lines = io.StringIO("".join(unfinished), newline="").readlines()
            unfinished = [] if lines[-1].endswith("\n") else [lines.pop()]
            yield from lines
    yield from io.StringIO("".join(unfinished).removesuffix("\x1a"), newline="")  # DOS's end of file
