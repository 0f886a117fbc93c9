"""Removes the files that nothing refers to.

A reference is found by its digest's text in any stored body, so no kind of record needs to be known here.
"""

import asyncio
import re

from guildry.durable import clock
from guildry.durable.store import DIGEST, EVERYTHING, Store
from guildry.spec.delivery import Retention

_REFERENCE = re.compile(DIGEST.encode())
_HOUR_S = 3600.0
_PASSES = 3
_LAG_S = 1.0  # a scan may miss the newest entries


def grace_s(retention: Retention) -> float:
    """How long a file is kept after it was stored, for its first reference to be."""
    return min(max(retention.runs_s, _HOUR_S), 24 * _HOUR_S)


class FileTrimmer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._due = 0.0

    async def run_if_due(self, retention: Retention) -> None:
        if (began := clock.now()) >= self._due:
            await trim_files(self._store, began - grace_s(retention))
            # It may read all that the guild stores, so a large guild does it less often.
            self._due = began + max(_HOUR_S, 100 * (clock.now() - began))


async def trim_files(store: Store, stored_before: float) -> None:
    await store.files.drop_unfinished(stored_before)
    unused = {each.digest: each async for each in store.files.list() if each.at < stored_before}
    # A reference moves by being written to its new place before it leaves the old one. So if it moves from
    # a place not yet read to one that was, the next pass finds it among the newer entries.
    logs = store.records, store.state, store.messages
    read_through = [0] * len(logs)
    for number in range(_PASSES):
        if not unused:
            return
        await asyncio.sleep(_LAG_S if number else 0)
        for index, log in enumerate(logs):
            async for entry in log.scan(EVERYTHING, read_through[index]):
                read_through[index] = entry.sequence
                for digest in _REFERENCE.findall(entry.body):
                    unused.pop(digest.decode().removeprefix("sha256:"), None)
                if not unused:
                    return
    for file in unused.values():
        await store.files.remove(file)
