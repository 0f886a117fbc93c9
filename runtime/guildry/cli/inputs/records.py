"""What a reader of input yields."""

import re
from dataclasses import dataclass

from guildry.core.message import JsonDict

_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Input:
    line: int
    payload: JsonDict


@dataclass(frozen=True, slots=True)
class BadInput:
    """One input that can't be read. Those around it are unharmed."""

    line: int
    problem: str


class UnreadableFile(ValueError):
    """Nothing more can be read without guessing."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def encoding_problem(text: str) -> str | None:
    if text.isascii() or (found := _UNDECODED.search(text)) is None:
        return None
    if not "\udc80" <= found[0] <= "\udcff":
        return "it holds half of a character. Was the text cut in an emoji?"
    return f"byte 0x{ord(found[0]) - 0xDC00:02X} is not UTF-8. Save the file as UTF-8 (in Excel: CSV UTF-8)."
