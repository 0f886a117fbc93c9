"""Lets the messages of a burst share one task for as long as none of them has to wait."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, copy_context
from typing import Any, Generic, TypeVar

from guildry.worker.handler_coroutine import HandlerCoroutine

T = TypeVar("T")


class SharedTask(Coroutine[Any, Any, None], Generic[T]):
    """The coroutine of such a task. It serves what is in `queue`, each in a context of its own.

    The first that waits keeps the task, and those after it go to `start_alone`.
    """

    cr_await: HandlerCoroutine | None = None  # the one that waited
    _context: Context

    def __init__(
        self,
        queue: deque[T],
        serve: Callable[[T], Coroutine[Any, Any, None]],
        start_alone: Callable[[T], None],
    ) -> None:
        self._queue = queue
        self._serve = serve
        self._start_alone = start_alone

    def send(self, value: Any) -> Any:
        if self.cr_await is not None:
            return self._context.run(self.cr_await.send, value)
        queue = self._queue
        task: Any = asyncio.current_task()
        try:
            while queue and not task._must_cancel:  # or a handler that cancels its task would hit the next
                context, serving = copy_context(), self._serve(queue.popleft())
                try:
                    awaited = context.run(serving.send, None)
                except StopIteration:
                    continue
                self._context, self.cr_await = context, HandlerCoroutine(serving)
                return awaited
        finally:
            while queue:
                self._start_alone(queue.popleft())
        raise StopIteration

    def throw(self, error: Any, *rest: Any) -> Any:
        if self.cr_await is None:
            raise error
        return self._context.run(self.cr_await.throw, error, *rest)

    def close(self) -> None:
        if self.cr_await is not None:
            self.cr_await.close()

    def __await__(self) -> Generator[Any, Any, None]:
        raise TypeError("only a task can run this")
