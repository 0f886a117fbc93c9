"""Keeps a library from loading an optional package that this process has no use for."""

import importlib
import sys


def import_without(name: str, optional: str) -> None:
    """The library takes `optional` for missing. Other code can still import it afterwards."""
    if optional in sys.modules:
        return
    sys.modules[optional] = None  # type: ignore[assignment]
    try:
        importlib.import_module(name)
    finally:
        del sys.modules[optional]


def import_plain_structlog() -> None:
    """Without Rich, which takes 5 MB for tracebacks that we never print. Not for a process with a user's
    own classes, whose logging may ask for them."""
    import_without("structlog", "rich")
