"""Bounds how many of a batch's runs are open at once."""

import asyncio
import contextlib

_LONGEST_GATHERING_S = 0.25


class Window:
    """For one sender. Once full, it opens again when half is free: inputs that go together cost each process,
    and the disk, far less than a trickle."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._open = 0
        self._has_room = asyncio.Event()
        self._is_half_free = asyncio.Event()

    async def enter(self) -> None:
        if self._open == self._size:
            self._has_room.clear()
            self._is_half_free.clear()
            await self._has_room.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GATHERING_S):
                    await self._is_half_free.wait()
        self._open += 1

    def leave(self) -> None:
        self._open -= 1
        self._has_room.set()
        if self._open <= self._size // 2:
            self._is_half_free.set()
