"""What modules and environments have in common."""

import functools
from typing import Any, Self

from guildry.modules.context import Context
from guildry.modules.errors import ModuleError


class Behaviour:
    """An instance made in a script is a recipe: its worker makes another from the same arguments."""

    _context: Context | None = None
    _made_with: tuple[tuple[Any, ...], dict[str, Any]]
    _as_made: dict[str, Any] | None = None  # its attributes, when its constructor had returned

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (construct := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(construct)
        def remembering(self: Behaviour, /, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            if type(self).__init__ is remembering:
                self._as_made = dict(vars(self))

        cls.__init__ = remembering  # type: ignore[method-assign, assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        behaviour = super().__new__(cls)
        behaviour._made_with = args, kwargs
        return behaviour

    def log(self, level: int, message: str) -> None:
        self._attached("log").log(level, message)

    def _attached(self, use: str) -> Context:
        if self._context is None:
            raise ModuleError(f"{type(self).__name__} can't use {use} before it runs. Move that to a hook")
        return self._context
