"""Why an agent can't start."""

import traceback
from pathlib import Path

_OUR_FOLDER = f"{Path(__file__).parents[1]}/"


class StartupError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason  # one CamelCase word, which becomes the reason of the Agent's condition

    @classmethod
    def caused_by(cls, error: BaseException, reason: str) -> "StartupError":
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith((_OUR_FOLDER, "<frozen"))]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        reason = "ImportFailed" if isinstance(error, ImportError) else reason
        return cls(reason, f"{type(error).__name__}: {error}{place}")
