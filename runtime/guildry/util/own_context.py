"""Gives a coroutine context variables of its own, as a task would, for a fraction of a task's cost."""

from collections.abc import Awaitable, Generator
from contextvars import copy_context
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class OwnContext(Generic[T]):
    """Await it in the coroutine's place."""

    __slots__ = ("_run", "cr_await")

    def __init__(self, coroutine: Awaitable[T]) -> None:
        self.cr_await: Any = coroutine  # the name by which `task_tree` follows a chain of awaits
        self._run = copy_context().run

    def __await__(self) -> Generator[Any, Any, T]:
        return self  # type: ignore[return-value]

    def __next__(self) -> Any:
        return self._run(self.cr_await.send, None)

    def throw(self, *error: Any) -> Any:
        return self._run(self.cr_await.throw, *error)

    def close(self) -> None:
        self._run(self.cr_await.close)
