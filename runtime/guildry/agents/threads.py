"""Runs sync code off the event loop."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_jobs: queue.SimpleQueue[Callable[[], Callable[[], None]]] = queue.SimpleQueue()
_idle = threading.Semaphore(0)


def _serve() -> None:
    while True:
        report = _jobs.get()()
        _idle.release()  # before the caller wakes, or its next call would start another thread
        report()
        del report


async def run_sync(function: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, but a call that timed out blocks neither later calls nor the exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
    context = contextvars.copy_context()

    def settle(outcome: tuple[Any, BaseException | None]) -> None:
        if not done.done():
            done.set_result(outcome)

    def job() -> Callable[[], None]:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = context.run(function, *args), None
        except BaseException as error:
            outcome = None, error

        def report() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(settle, outcome)

        return report

    if not _idle.acquire(blocking=False):
        threading.Thread(target=_serve, name="handler", daemon=True).start()
    _jobs.put(job)
    result: T
    result, error = await done
    if error is not None:
        raise error
    return result
