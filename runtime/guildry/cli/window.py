"""Bounds how many of a batch's runs are open at once."""

import asyncio
import contextlib

from guildry.durable import clock

_LONGEST_GATHERING_S = 0.25


class Window:
    """For one sender. Once full, it opens again when half is free: inputs that go together cost each process,
    and the disk, far less than a trickle."""

    def __init__(self, size: int, while_quick: int = 0) -> None:
        """Runs that end within a moment lose none of their time by waiting behind more."""
        self._size = self._least = size
        self.most = max(size, while_quick)
        self._open = 0
        self._has_room = asyncio.Event()
        self._is_half_free = asyncio.Event()

    async def enter(self) -> None:
        while self._open >= self._size:
            self._has_room.clear()
            self._is_half_free.clear()
            full_at = clock.monotonic()
            await self._has_room.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GATHERING_S):
                    await self._is_half_free.wait()
            is_quick = self._is_half_free.is_set() and clock.monotonic() < full_at + _LONGEST_GATHERING_S
            self._size = self.most if is_quick else self._least
        self._open += 1

    def leave(self) -> None:
        self._open -= 1
        self._has_room.set()
        if self._open <= self._size // 2:
            self._is_half_free.set()
