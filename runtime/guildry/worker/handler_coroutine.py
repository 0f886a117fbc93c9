"""Keeps a handler's GeneratorExit from closing the worker's own frames."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any


class HandlerCoroutine(Coroutine[Any, Any, None]):
    """Wraps the coroutine of each task that runs handlers.

    A task throws an awaited future's exception into its coroutine, and throwing GeneratorExit closes every
    frame, the worker's too. Resumed instead, the future raises it in the handler like any other exception.
    """

    __slots__ = ("_inner", "send")
    send: Callable[[Any], Any]  # the inner one's: as a method, it would cost each step a call

    def __init__(self, inner: Coroutine[Any, Any, None]) -> None:
        self._inner = inner
        self.send = inner.send

    @property
    def cr_await(self) -> Coroutine[Any, Any, None]:
        return self._inner

    def throw(self, error: Any, *rest: Any) -> Any:
        return self._inner.send(None) if isinstance(error, GeneratorExit) else self._inner.throw(error, *rest)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._inner.__await__()
