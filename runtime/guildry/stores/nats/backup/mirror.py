"""A copy of one log on disk, which follows the log until the two are the same."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator

from guildry.durable.errors import BlobMissing, StoreError
from guildry.durable.store import EVERYTHING, POINTER, Entry, Extent
from guildry.stores.nats.backup.archive import LogName, Stored
from guildry.stores.nats.stream import Stream, entry_of
from guildry.stores.nats.wire import Received

_PAGE = 4096
_PAGE_BYTES = 2**22
_FEW = 256  # entries, which are quicker to compare than to halve again


class Mirror:
    def __init__(
        self,
        disk: sqlite3.Connection,
        log: LogName,
        stream: Stream,
        prefix: str,
        on_copied: Callable[[int], None],
    ) -> None:
        self.log = log
        self.stream = stream
        self._disk = disk
        self._prefix = prefix
        self._on_copied = on_copied
        self._through = 0
        replaces = "" if log == "messages" else "UNIQUE"  # a bucket keeps the last of each subject
        disk.execute(f"CREATE TABLE {log} (sequence UNIQUE, subject {replaces}, at, expires_at, body)")

    async def copy_through(self, last: int) -> int:
        """Returns how many entries were new."""
        copied = 0
        while self._through < last:
            page, _ = await self._page(self._through + 1, _PAGE)
            for message in page:
                await self._keep(message)
            copied += len(page)
            if not page:  # a follower may have answered, and the leader has the last word
                if await self.stream.next(EVERYTHING, self._through) is None:
                    self._through = last
                else:
                    await asyncio.sleep(0.01)
        return copied

    async def match(self, extent: Extent) -> bool:
        """Whether the copy now holds just the log's entries, provided that the log still has this extent."""
        await self.copy_through(extent.last)
        self._disk.execute(f"DELETE FROM {self.log} WHERE sequence < ?", (extent.first,))
        # The copy lacks nothing, so it is the same as the log once it has as many entries.
        if (held := self._count(extent.first, extent.last)) > extent.entries:
            await self._drop_deleted(extent.first, extent.last, held, extent.entries, 0)
            held = self._count(extent.first, extent.last)
        return held == extent.entries and self._through == extent.last

    def entries(self) -> Iterator[tuple[Stored, bytes]]:
        for sequence, subject, at, expires_at, body in self._disk.execute(
            f"SELECT * FROM {self.log} ORDER BY sequence"
        ):
            yield Stored(self.log, subject, sequence, at, expires_at), body

    async def _drop_deleted(self, low: int, high: int, held: int, live: int, live_above: int) -> None:
        """A deletion leaves no trace to read. So this halves each range whose counts differ."""
        if held <= live:
            return
        if held <= _FEW:
            await self._compare(low, high)
            return
        middle = (low + high) // 2
        page, left = await self._page(middle + 1, 1)
        held_upper, live_upper = self._count(middle + 1, high), len(page) + left - live_above
        await self._drop_deleted(middle + 1, high, held_upper, live_upper, live_above)
        await self._drop_deleted(low, middle, held - held_upper, live - live_upper, live_above + live_upper)

    async def _compare(self, low: int, high: int) -> None:
        query = f"SELECT sequence FROM {self.log} WHERE sequence BETWEEN ? AND ?"
        unseen = {row[0] for row in self._disk.execute(query, (low, high))}
        while low <= high and (page := (await self._page(low, _FEW))[0]):
            unseen.difference_update(entry_of(each).sequence for each in page)
            low = entry_of(page[-1]).sequence + 1
        if low <= high and (later := await self.stream.next(EVERYTHING, low - 1)):  # a follower was behind
            unseen = {each for each in unseen if each < later.sequence}
        self._disk.executemany(f"DELETE FROM {self.log} WHERE sequence = ?", [(each,) for each in unseen])

    def _count(self, low: int, high: int) -> int:
        query = f"SELECT count(*) FROM {self.log} WHERE sequence BETWEEN ? AND ?"
        return int(self._disk.execute(query, (low, high)).fetchone()[0])

    async def _page(self, first: int, size: int) -> tuple[list[Received], int]:
        request = {"seq": first, "next_by_subj": EVERYTHING, "batch": size, "max_bytes": _PAGE_BYTES}
        return await self.stream.read_page(request, lambda message: message)

    async def _keep(self, message: Received) -> None:
        entry, life = entry_of(message), (message.headers or {}).get("Nats-TTL", "").removesuffix("s")
        if (body := await self._body_of(entry) if entry.body.startswith(POINTER) else entry.body) is not None:
            expires_at = entry.at + int(life) if life.isdigit() else None
            row = entry.sequence, entry.subject.removeprefix(self._prefix), entry.at, expires_at, body
            self._disk.execute(f"INSERT OR REPLACE INTO {self.log} VALUES (?, ?, ?, ?, ?)", row)
            self._on_copied(len(body))
        self._through = entry.sequence

    async def _body_of(self, entry: Entry) -> bytes | None:
        """None if the entry has gone since it was read."""
        try:
            return await self.stream.blobs.resolve(entry.body)
        except BlobMissing as error:
            if await self.stream.bus.stored_message(self.stream.name, {"seq": entry.sequence}):
                raise StoreError(f"{entry.subject} can't be read: {error}") from None
            return None
