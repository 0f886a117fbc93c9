"""Keeps a library from loading optional packages that this process has no use for."""

import importlib
import sys
from typing import Any


class LazyModule:
    """Stands in for a module, and imports it when a member is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> Any:
        return getattr(importlib.import_module(self._name), member)


def import_without(name: str, *optional: str) -> None:
    """The library takes those packages for missing. Other code can still import them afterwards."""
    hidden: dict[str, Any] = {each: None for each in optional if each not in sys.modules}
    sys.modules.update(hidden)
    try:
        importlib.import_module(name)
    finally:
        for each in hidden:
            del sys.modules[each]


def import_plain_structlog() -> None:
    """It saves 6 MB, for features that we don't use, such as Rich's tracebacks. Not for a process that
    loads a user's modules, whose logging may ask for them."""
    import_without("structlog", "rich", "greenlet")
