"""JSON Lines, a JSON array, or indented objects one after another, read one input at a time."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from guildry.cli.inputs.records import BadInput, Input, encoding_problem
from guildry.core.message import JsonDict

MAX_DEPTH = 100

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(?P<comment>(?://|#).*)|[{}\[\],]|[^"{}\[\],/#]++|/', re.DOTALL)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def is_blank_or_comment(line: str) -> bool:
    return line.isspace() or not line or line.lstrip().startswith(("#", "//"))


def read_json(lines: Iterable[str]) -> Iterator[Input | BadInput]:
    splitter, first = _Splitter(), True
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff\x1e")  # files that were joined keep their byte-order marks
        if not is_blank_or_comment(line):
            yield from splitter.read(number, line, first)
            first = False
        else:
            splitter.skip_line()
    between_items = splitter.in_array and not splitter.in_value
    yield from splitter.abandon()
    if between_items:
        yield BadInput(number, "the array has no closing `]`. Was the file cut short?")


class _Splitter:
    """Finds where values that span lines end, without parsing them, so that a bad one spoils no other."""

    def __init__(self) -> None:
        self.in_array = self._saw_array = False
        self._brackets: list[str] = []
        self._pieces: list[str] = []
        self._last = ""  # character of the open value
        self._began = self._indent = 0
        # Lines that belong to the open value if it ever closes, and are inputs of their own if it doesn't.
        self._doubtful: list[tuple[int, str]] = []
        self._pieces_before_doubt = 0
        self._rereading = False

    def read(self, number: int, line: str, first: bool = False) -> Iterator[Input | BadInput]:
        text = line.strip()
        if self._pieces and text[0] == "{" and line.index("{") <= self._indent:
            if self._rereading or not self._expects_a_value:
                yield from self.abandon()
            elif not self._doubtful:
                self._pieces_before_doubt = len(self._pieces)
                self._doubtful.append((number, line))
        if self._doubtful and self._doubtful[-1][0] != number:
            self._doubtful.append((number, line))
        if self.in_array or self._pieces or (text[0] == "[" and (first or self._saw_array)):
            yield from self._feed(number, line)
        elif isinstance(whole := parse_object(number, text.removesuffix(",")), Input) or text[0] != "{":
            yield whole
        else:
            # The start of a longer object, several objects, or one with a comment. Else the line is bad.
            found = list(self._feed(number, line))
            goes_on = not self._pieces or self._last in ",[{:"
            if goes_on and not self.in_array and all(isinstance(each, Input) for each in found):
                yield from found
            else:
                self.in_array = False
                self._take()
                yield whole

    def skip_line(self) -> None:
        """Keeps the count of lines within the open value."""
        if self._pieces:
            self._pieces.append("\n")

    def abandon(self) -> Iterator[Input | BadInput]:
        """The open value was cut short."""
        lines = self._doubtful
        if lines:
            del self._pieces[self._pieces_before_doubt :]
        yield from self._flush()
        if lines:
            self._rereading = True
            for number, line in lines:
                yield from self.read(number, line)
            self._rereading = False
            yield from self._flush()

    @property
    def in_value(self) -> bool:
        return bool(self._brackets)

    @property
    def _expects_a_value(self) -> bool:
        return self._last in "[:" or (self._last == "," and self._brackets[-1:] == ["["])

    def _feed(self, number: int, line: str) -> Iterator[Input | BadInput]:
        indent = len(line) - len(line.lstrip())
        for match in _TOKEN.finditer(line):
            token = "\n" if match["comment"] else match[0]
            if not self._brackets:
                if token == "[" and not (self.in_array or self._pieces):
                    self.in_array = self._saw_array = True
                    continue
                if token == "," or (token == "]" and self.in_array):
                    self.in_array = self.in_array and token == ","
                    yield from self._flush()
                    continue
                if token.isspace():
                    continue
            if not self._pieces:
                self._began = number
                self._indent = max(indent, match.start()) if line[indent] == "[" else indent
            self._pieces.append(token)
            self._last = token.rstrip()[-1:] or self._last
            if token in "{[":
                self._brackets.append(token)
            elif token in "}]" and self._brackets:
                self._brackets.pop()
                if not self._brackets:
                    yield from self._flush()
            elif token[0] == '"' and token[-1] == "\n" and self._began == number:
                yield from self._flush()  # a missing quote hid the end of this one-line value

    def _flush(self) -> Iterator[Input | BadInput]:
        if text := self._take():
            yield parse_object(self._began, text)

    def _take(self) -> str:
        text = "".join(self._pieces).rstrip()
        self._pieces, self._brackets, self._doubtful = [], [], []
        return text


def parse_object(line: int, text: str) -> Input | BadInput:
    if problem := encoding_problem(text):
        return BadInput(line, problem)
    try:
        value = _decode(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        near = text[error.pos : error.pos + 20].partition("\n")[0]
        where = f"at {near!r}" if near else "at its end"
        return BadInput(line + error.lineno - 1, f"not valid JSON: {problem} {where}")
    except RecursionError:
        return BadInput(line, _TOO_DEEP)
    except ValueError as error:
        return BadInput(line, str(error))
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        return BadInput(line, f'an input is a JSON object, like {{"text": "..."}}, and this is {kind}')
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(value):
        return BadInput(line, _TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text) and encoding_problem(json.dumps(value, ensure_ascii=False)):
        return BadInput(line, "a \\u escape is half of a character. Was the text cut in an emoji?")
    return Input(line, value)


def _is_too_deep(value: JsonDict) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = (
            each for parent in level for each in (parent.values() if isinstance(parent, dict) else parent)
        )
        if not (level := [each for each in members if isinstance(each, dict | list)]):
            return False
    return True


def _object(pairs: list[tuple[str, Any]]) -> JsonDict:
    members = dict(pairs)
    if len(members) < len(pairs):
        for name, value in pairs:
            if members[name] != value:
                raise ValueError(f"the key {name!r} occurs twice, with different values. Keep one.")
    return members


def _float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text[:20]} is too large. Write it as a string.")
    return number


def _constant(name: str) -> NoReturn:
    raise ValueError(f"not valid JSON: it has no {name}. Write null or a string.")


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float, parse_constant=_constant).decode
