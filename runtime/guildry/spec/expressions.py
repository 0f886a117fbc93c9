"""JSONata, the manifest's one expression language."""

import re
import threading
from typing import Any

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
        return _cache.get(expression).evaluate(data, timeout=TIME_LIMIT_MS)
    except ExpressionError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        cause = str(error)
    # Raised out here, so that no traceback carries the compiled expression to another thread.
    raise ExpressionError(f"JSONata {_short(expression)} failed: {cause}")


def lacks_a_path(expression: str, data: Any) -> bool:
    """Whether it names a member of `arguments`, `payload` or `context` that isn't there, and doesn't test
    for that with `$exists`. JSONata takes nearly any comparison with such a member for false."""
    code = _TEXT_OR_COMMENT.sub("", expression)
    needed = set(re.findall(_PATH, code)) - set(re.findall(rf"\$exists\(\s*({_PATH})\s*\)", code))
    return not all(evaluate(f"$exists({path})", data) for path in needed)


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
