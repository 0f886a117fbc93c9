"""JSONata, the manifest's one expression language."""

import re
import threading
from functools import lru_cache
from typing import Any

from guildry.spec.large_numbers import keeping_large_integers

TIME_LIMIT_MS = 10_000
_CACHE_SIZE = 1024
_TEXT_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|/\*.*?\*/""", re.DOTALL)
_PATH = r"(?<![\w.$`])(?:arguments|payload|context)(?:\.(?:\w+|`[^`]+`))+"


class ExpressionError(ValueError):
    pass


class _Cache(threading.local):
    """A compiled expression may only be used, and freed, by the thread that compiled it."""

    def __init__(self) -> None:
        self.compiled: dict[str, Any] = {}
        # What a daemon thread still holds at exit is freed by the main thread.
        self.enabled = not threading.current_thread().daemon

    def get(self, expression: str) -> Any:
        compiled = self.compiled.get(expression)
        if compiled is None:
            compiled = _compile(expression)
            if len(self.compiled) >= _CACHE_SIZE:
                self.compiled.clear()
            if self.enabled:
                self.compiled[expression] = compiled
        return compiled


_cache = _Cache()


def evaluate(expression: str, data: Any) -> Any:
    """None when the expression yields nothing."""
    try:
        return keeping_large_integers(
            lambda exact: _cache.get(expression).evaluate(exact, timeout=TIME_LIMIT_MS), data
        )
    except ExpressionError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = str(error)
    # Raised out here, so that no traceback carries the compiled expression to another thread.
    raise ExpressionError(f"JSONata {_short(expression)} failed: {cause}")


def missing_path(expression: str, data: Any) -> str | None:
    """A member of `arguments`, `payload` or `context` that it relies on, and that isn't there. JSONata
    leaves such a member out of a text or a list, and takes nearly any comparison with it for false."""
    return next((path for path in _paths_in(expression) if not evaluate(f"$exists({path})", data)), None)


@lru_cache(maxsize=_CACHE_SIZE)
def _paths_in(expression: str) -> list[str]:
    """But for those that it allows to be absent, with `$exists`."""
    code = _TEXT_OR_COMMENT.sub("", expression)
    tested = re.findall(rf"\$exists\(\s*({_PATH})\s*\)", code)
    return sorted(set(re.findall(_PATH, code)) - set(tested))


def check_expression(text: str) -> str:
    _compile(text)
    return text


def _compile(text: str) -> Any:
    import jsonatapy

    try:
        return jsonatapy.compile(text)
    except ValueError as error:
        raise ExpressionError(
            f"{_short(text)} is not valid JSONata ({error}). Write an expression such as payload.customer"
        ) from None


def _short(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= 80 else text[:77] + "...")
