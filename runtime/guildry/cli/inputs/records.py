"""What a reader of input yields."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from guildry.core.codec import to_json
from guildry.core.message import JsonDict

Note = Callable[[int, str], None]

# Stands for bytes that can't be decoded, so that only their line is refused. No valid text holds it.
UNDECODED = "\udcff"
MARK_UNDECODED = "guildry.mark"
codecs.register_error(MARK_UNDECODED, lambda error: (UNDECODED, error.end))

WRONG_ENCODING = (
    "the text is not in the expected encoding. Save the file as UTF-8, or name its encoding, "
    "such as --encoding windows-1252 for Excel's CSV."
)


@dataclass(frozen=True)
class Input:
    line: int
    payload: JsonDict

    @cached_property
    def size(self) -> int:
        """Of the payload, as JSON."""
        try:
            return len(to_json(self.payload))
        except (ValueError, TypeError, OverflowError, RecursionError):
            return 0  # the client refuses it


@dataclass(frozen=True, slots=True)
class FileInput:
    """A file that has yet to be stored."""

    line: int
    path: Path
    name: str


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
