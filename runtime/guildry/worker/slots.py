"""Bounds how many handlers run at once."""

import asyncio
from collections import deque


class Draining(Exception):
    """The worker is stopping, so a message that hasn't started goes back to the queue."""


class Slots:
    """A semaphore in which urgent messages go first, and a suspect can take every slot."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = size
        self._waiting: tuple[deque[tuple[int, asyncio.Future[None]]], ...] = (deque(), deque())
        self._resting = 0
        self._closed = asyncio.Event()
        self._is_open_to_all = True  # nobody waits, and it isn't closed

    @property
    def demand(self) -> int:
        """How many slots are taken, waited for, or wanted again after a rest."""
        return self.size - self._free + sum(map(len, self._waiting)) + self._resting

    def try_acquire(self) -> bool:
        if not (self._free and self._is_open_to_all):
            return False
        self._free -= 1
        return True

    async def acquire(self, count: int, urgent: bool) -> None:
        if self._closed.is_set():
            raise Draining
        granted = asyncio.get_running_loop().create_future()
        self._waiting[0 if urgent else 1].append((count, granted))
        self._is_open_to_all = False
        self.release(0)
        await granted

    def release(self, count: int) -> None:
        self._free += count
        if self._is_open_to_all:
            return
        for waiting in self._waiting:
            while waiting:
                wanted, granted = waiting[0]
                if not granted.done():
                    if wanted > self._free:
                        return
                    self._free -= wanted
                    granted.set_result(None)
                waiting.popleft()
        self._is_open_to_all = not self._closed.is_set()

    async def rest(self, seconds: float) -> None:
        """Sleeps, unless the worker is told to stop."""
        self._resting += 1
        try:
            await asyncio.wait_for(self._closed.wait(), seconds)
        except TimeoutError:
            return
        finally:
            self._resting -= 1
        raise Draining

    def close(self) -> None:
        self._closed.set()
        self._is_open_to_all = False
        for waiting in self._waiting:
            while waiting:
                if not (granted := waiting.popleft()[1]).done():
                    granted.set_exception(Draining())
