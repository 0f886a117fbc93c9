"""Waits for many of `Log.offer`'s answers at once."""

import asyncio


class Offers:
    """Give each offer `on_answer` as its callback, and `add` what it returns."""

    def __init__(self) -> None:
        self._made = 0
        self._answers: list[bool] = []
        self._answered = asyncio.Event()

    def add(self, was_made: bool) -> bool:
        self._made += was_made
        return was_made

    def on_answer(self, was_stored: bool) -> None:
        self._answers.append(was_stored)
        if len(self._answers) >= self._made:
            self._answered.set()

    async def were_stored(self) -> bool:
        """False if any wasn't, or may not have been."""
        while len(self._answers) < self._made:
            self._answered.clear()
            await self._answered.wait()
        return all(self._answers)
