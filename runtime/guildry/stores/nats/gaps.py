"""Moves the start of a repeated search past the entries in which it has found nothing.

For a filter with a `*`, the server reads every entry from the start on, and keeps their blocks in memory
for 10 s. So a reader that polls for something rare would have it read, and hold, ever more of the stream.
"""

import time
from dataclasses import dataclass

from guildry.core.message import JsonDict
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.streams import STAMP, stream_info

_BETWEEN_CHECKS_S = 2.0
_MOST_SEARCHES = 4096


@dataclass(slots=True)
class _Gap:
    end: JsonDict  # as the start of a request
    checked_at: float
    stream: tuple[int, str] | None = None  # which connection and which stream's stamp it holds for
    last: int = 0  # the stream's last sequence at that check


class Gaps:
    """A start is a request's `seq` or its `start_time`."""

    def __init__(self, bus: Bus, stream: str) -> None:
        self._bus = bus
        self._stream = stream
        self._known: dict[tuple[object, ...], _Gap] = {}

    def note_nothing_found(self, subject: str, start: JsonDict) -> None:
        # From the stream's beginning, or for one subject, the server uses its index.
        if "*" in subject and start.get("seq") != 1:
            self._known.setdefault((subject, *start.values()), _Gap(start, time.monotonic()))
            if len(self._known) > _MOST_SEARCHES:
                del self._known[next(iter(self._known))]

    async def skip(self, subject: str, start: JsonDict) -> JsonDict:
        """A start from which the search finds the same."""
        if (gap := self._known.get((subject, *start.values()))) is None:
            return start
        if time.monotonic() > gap.checked_at + _BETWEEN_CHECKS_S:
            await self._extend(gap, subject, start)
        return gap.end if gap.stream and gap.stream[0] == self._bus.epoch else start

    async def _extend(self, gap: _Gap, subject: str, start: JsonDict) -> None:
        """It asks the leader, since a follower may lag. It goes only as far as the stream did at the check
        before, so that one answer from a deposed leader hides nothing."""
        epoch, info = self._bus.epoch, await stream_info(self._bus, self._stream)
        stream = epoch, info["config"].get("metadata", {}).get(STAMP, "")
        end, last = (gap.end, gap.last) if gap.stream == stream else (start, 0)
        if last and await self._bus.stored_message(self._stream, {**end, "next_by_subj": subject}) is None:
            end = {"seq": max(last + 1, end.get("seq", 0))}
        gap.end, gap.stream, gap.last = end, stream, info["state"]["last_seq"]
        gap.checked_at = time.monotonic()
