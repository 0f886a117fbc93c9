"""The one work queue. It merges repeats, never works on a key twice at once, and retries with backoff."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import structlog

K = TypeVar("K", bound=Hashable)

FIRST_RETRY_S = 0.25
LAST_RETRY_S = 30.0

log = structlog.get_logger()


class WorkQueue(Generic[K]):
    def __init__(self) -> None:
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._active: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}
        self.finished = 0
        self.failed = 0

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._active:
                self._ready.put_nowait(key)

    def add_after(self, key: K, delay_s: float) -> None:
        """Of several delays for one key, the shortest holds."""
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(key):
            if timer.when() <= loop.time() + delay_s:
                return
            timer.cancel()
        self._timers[key] = loop.call_later(delay_s, self.add, key)

    async def work(self, handle: Callable[[K], Awaitable[None]]) -> None:
        """One worker, without end. Run several for concurrency."""
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._active.add(key)
            try:
                await handle(key)
            except Exception as error:
                failures = self._failures[key] = self._failures.get(key, 0) + 1
                self.failed += 1
                delay_s = min(FIRST_RETRY_S * 2 ** min(failures - 1, 16), LAST_RETRY_S)
                log.warning(
                    "will retry", key=str(key), cause=f"{type(error).__name__}: {error}", in_s=delay_s
                )
                self.add_after(key, delay_s)
            else:
                self._failures.pop(key, None)
                self.finished += 1
            finally:
                self._active.discard(key)
                if key in self._wanted:
                    self._ready.put_nowait(key)
