"""Reads inputs from a file or a pipe, in whatever form they were saved, one at a time."""

import codecs
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

from guildry.cli.inputs.json_values import is_blank_or_comment, read_json
from guildry.cli.inputs.records import BadInput, Input, UnreadableFile
from guildry.cli.inputs.tables import read_table

__all__ = ["BadInput", "Input", "UnreadableFile", "read_inputs"]

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF document",
}
_FENCE = re.compile(r"```\w*\s*")  # around text that was copied from Markdown
_FORMS = "Give JSON Lines, a JSON array or CSV."


def read_inputs(
    stream: io.BufferedReader, name: str = "", note: Callable[[int, str], None] = lambda line, text: None
) -> Iterator[Input | BadInput]:
    """The content decides the form, and the extension of `name` where that leaves a doubt."""
    suffix, lines = PurePath(name).suffix.lower(), _lines(stream)
    head: list[str] = []
    for line in lines:
        head.append(line)
        if not is_blank_or_comment(line):
            break
    first = head[-1].lstrip() if head else ""
    lines = itertools.chain(head, lines)
    looks_like_json = first.startswith(('{"', "[{")) or first.rstrip() in ("{", "[")
    if suffix in (".csv", ".tsv") and not looks_like_json:
        yield from read_table(lines, note)
    elif suffix in (".json", ".jsonl", ".ndjson") or first.startswith(("{", "[")):
        yield from read_json(lines)
    elif suffix in (".yaml", ".yml", ".xml", ".toml"):
        raise UnreadableFile(1, f"inputs can't be read from a {suffix} file. {_FORMS}")
    else:
        second = list(itertools.islice(lines, len(head) + 1))  # a pipe's first JSON line may be the bad one
        lines = itertools.chain(second, lines)
        yield from read_json(lines) if second and second[-1].startswith('{"') else read_table(lines, note)


def _lines(stream: io.BufferedReader) -> Iterator[str]:
    encoding = _encoding_of(stream.peek(64)[:64])
    errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
    number, fenced = 0, False
    try:
        for line in io.TextIOWrapper(stream, encoding, errors, newline=""):
            number += 1
            if (fenced or number == 1) and _FENCE.fullmatch(line):
                fenced, line = True, "\n"
            if line := line.rstrip("\x1a"):  # the end-of-file mark of DOS
                yield line[:-2] + "\n" if line.endswith("\r\n") else line.replace("\r", "\n")
    except UnicodeError as error:
        raise UnreadableFile(
            number + 1, f"the text from here on is not valid {encoding.upper()}: {error}"
        ) from None


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for mark, kind in _NOT_TEXT.items():
        if start.startswith(mark):
            raise UnreadableFile(1, f"this is {kind}. {_FORMS}")
    if start.count(0) < max(2, len(start) // 8):  # a stray NUL doesn't make it UTF-16
        return "utf-8-sig"
    even, odd = start[::2].count(0), start[1::2].count(0)
    if min(even, odd) * 4 > max(even, odd):
        raise UnreadableFile(1, f"this is not text. {_FORMS}")
    return "utf-16-le" if odd > even else "utf-16-be"
