"""Ids for the messages that a test makes by hand, under Rustic AI's names."""

import itertools

from guildry.core.message import Priority


class GemstoneID(str):
    """A message id that also sets the priority, when it is given to `Message` as `id_obj`."""

    priority = Priority.NORMAL


class GemstoneGenerator:
    def __init__(self, machine_id: int = 0) -> None:
        self._machine_id = machine_id
        self._numbers = itertools.count(1)

    def get_id(self, priority: Priority = Priority.NORMAL) -> GemstoneID:
        made = GemstoneID(f"{self._machine_id}-{next(self._numbers):012d}")
        made.priority = Priority(priority)
        return made
