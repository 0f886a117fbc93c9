"""Reads and conditional writes on one stream, repeated through outages, for bodies of any size."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from functools import partial
from typing import TypeVar

from guildry.core.codec import from_json, to_json
from guildry.core.message import JsonDict
from guildry.durable.clock import format_time
from guildry.durable.errors import BlobMissing, Interrupted
from guildry.durable.fence import Fence
from guildry.durable.store import PAGE, POINTER, Entry, Extent, Log
from guildry.stores.nats import errors
from guildry.stores.nats.blobs import Blobs
from guildry.stores.nats.connection import REQUEST_TIMEOUT_S, Bus, answer_to
from guildry.stores.nats.errors import JetStreamError
from guildry.stores.nats.gaps import Gaps
from guildry.stores.nats.group_commit import GroupCommit
from guildry.stores.nats.streams import stream_info
from guildry.stores.nats.sync_probe import SyncProbe
from guildry.stores.nats.wire import Received
from guildry.util.logs import log
from guildry.util.tasks import back_off

_EXPECTED = "Nats-Expected-Last-Subject-Sequence"
_ONLY_FIRST = f"{_EXPECTED}: 0\r\n{_EXPECTED}-Subject: "
# Trimming removes an object that nothing points at after this long, so a delayed write uploads again.
UPLOAD_LIFE_S = 120.0
_PAGE_BYTES = 2**22

T = TypeVar("T")


def parse_time(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def entry_of(message: Received) -> Entry:
    headers = message.headers or {}
    at = parse_time(headers["Nats-Time-Stamp"])
    return Entry(headers["Nats-Subject"], int(headers["Nats-Sequence"]), message.data, at)


class Stream(Log):
    def __init__(self, bus: Bus, name: str, blobs: Blobs) -> None:
        self.bus = bus
        self.name = name
        self.blobs = blobs
        self.commits = GroupCommit(bus, SyncProbe(lambda sequence: self._get({"seq": sequence}, False)))
        self._gaps = Gaps(bus, name)

    async def put(
        self,
        subject: str,
        body: bytes,
        *,
        expected: int | None = None,
        guard: str | None = None,
        fence: Fence | None = None,
        ttl_s: float | None = None,
    ) -> int | None:
        headers = "" if expected is None else f"{_EXPECTED}: {expected}\r\n"
        if guard is not None:
            headers += f"{_ONLY_FIRST}{guard}\r\n"
        if ttl_s is not None:
            headers += f"Nats-TTL: {max(1, math.ceil(ttl_s))}s\r\n"
        bus, stored, uploaded_at = self.bus, body, 0.0
        large = len(body) > 4096 and len(body) > self.blobs.inline_limit
        tries = 0
        while True:
            if not bus.client.is_connected:
                await bus.connected()
            if large and time.time() - uploaded_at > UPLOAD_LIFE_S / 2:
                stored, uploaded_at = await self.blobs.put(body, self.name, subject, fence), time.time()
            if bus.pauses:
                await bus.pauses.wait(self.name)
            if fence is not None and time.time() > fence.until:
                await fence.check()
            try:
                answer = from_json(await self._try(subject, stored, headers, guard or subject, fence))
            except Interrupted as interruption:
                problem = str(interruption)
            else:
                if "error" not in answer:
                    sequence: int = answer["seq"]
                    if large:
                        await self.blobs.release_replaced(subject, stored)
                    return sequence
                if answer["error"].get("err_code") == errors.WRONG_LAST_SEQUENCE:
                    # An earlier try may have been stored although its answer was lost.
                    last = await self.last(subject, resolve=False) if tries else None
                    return last.sequence if last and last.body == stored else None
                problem = answer["error"].get("description")  # a race on three servers, or a full quota
            if tries % 30 == 8:
                log.warning("waiting to store a message", stream=self.name, cause=problem)
            await back_off(tries)
            tries += 1

    async def _try(
        self, subject: str, body: bytes, headers: str, condition: str, fence: Fence | None
    ) -> bytes:
        until = math.inf if fence is None else fence.until
        return await answer_to(partial(self.commits.write, subject, body, headers, condition, until))

    def offer(
        self, subject: str, body: bytes, guard: str, until: float, done: Callable[[bool], None]
    ) -> bool:
        def on_answer(answer: bytes | Interrupted) -> None:
            done(type(answer) is bytes and answer[:10] == b'{"stream":' and answer.find(b'"error":') < 0)

        if time.time() > until or (len(body) > 4096 and len(body) > self.blobs.inline_limit):
            return False
        if self.name in self.bus.pauses:
            return False
        self.commits.write(subject, body, f"{_ONLY_FIRST}{guard}\r\n", guard, until, on_answer)
        return True

    async def last(self, subject: str, resolve: bool = True) -> Entry | None:
        return await self._get({"last_by_subj": subject}, resolve)

    async def last_of(self, subjects: list[str]) -> list[Entry]:
        if subjects:
            with contextlib.suppress(Interrupted, TimeoutError):
                return (await self._try_page({"multi_last": subjects, "max_bytes": _PAGE_BYTES}, entry_of))[0]
        return []

    async def at(self, sequence: int) -> Entry | None:
        return await self._get({"seq": sequence}, resolve=True)

    async def first_since(self, at: float) -> Entry | None:
        return await self._get({"start_time": format_time(at)}, resolve=False)

    async def next(self, subject: str, after: int, resolve: bool = False) -> Entry | None:
        return await self._get({"seq": after + 1, "next_by_subj": subject}, resolve)

    async def _get(self, request: JsonDict, resolve: bool) -> Entry | None:
        missing = b""
        while True:
            if (found := await self.bus.stored_message(self.name, request)) is None:
                return None
            body = found["data"]
            try:
                whole = await self.blobs.resolve(body) if resolve else body
            except BlobMissing:
                if body == missing:
                    raise
                missing = body  # replaced and trimmed between the two reads, unless it recurs
            else:
                return Entry(found["subject"], found["seq"], whole, parse_time(found["time"]))

    async def scan(
        self, subject: str, after: int = 0, since: float | None = None, resolve: bool = True, page: int = PAGE
    ) -> AsyncIterator[Entry]:
        """A follower may answer.

        For each page the server visits every stored subject that matches, except for EVERYTHING in a
        stream with no gaps.
        """
        while True:
            start = {"start_time": format_time(since)} if since and not after else {"seq": after + 1}
            request = {"next_by_subj": subject, "batch": page, "max_bytes": _PAGE_BYTES}
            entries, left = await self.read_page(await self._gaps.skip(subject, start) | request, entry_of)
            more = bool(entries and left)
            if not entries:
                self._gaps.note_nothing_found(subject, start)
            for entry in entries:
                after = entry.sequence
                if resolve and entry.body.startswith(POINTER):
                    try:
                        entry = entry._replace(body=await self.blobs.resolve(entry.body))
                    except BlobMissing:
                        more = True  # trimmed meanwhile, or replaced by a message further on
                        continue
                yield entry
            if not more:
                return
            entries.clear()  # before the next page comes

    async def read_page(self, request: JsonDict, keep: Callable[[Received], T]) -> tuple[list[T], int]:
        """What `keep` makes of each message as it comes, and how many more match."""
        for tries in itertools.count():
            try:
                return await self._try_page(request, keep)
            except (Interrupted, TimeoutError):
                await self.info()  # raises if the stream is gone
                await back_off(tries)
        raise AssertionError

    async def _try_page(self, request: JsonDict, keep: Callable[[Received], T]) -> tuple[list[T], int]:
        kept: list[T] = []
        last = "0"
        end: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()

        def receive(message: Received) -> None:
            nonlocal last
            headers = message.headers or {}
            if "Status" not in headers:
                # A route between servers may lose part of a page, and compaction purges all that it has read.
                if headers["Nats-Last-Sequence"] != last and not end.done():
                    end.set_result({"Status": "part of a page was lost"})
                last = headers["Nats-Sequence"]
                try:
                    kept.append(keep(message))
                except Exception as error:
                    if not end.done():
                        end.set_exception(error)
            elif not end.done():
                end.set_result(headers)

        inbox = self.bus.new_inbox()
        subscription = await self.bus.subscribe(inbox, receive)
        try:
            self.bus.send(f"$JS.API.DIRECT.GET.{self.name}", to_json(request), inbox)
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                status = await end
        finally:
            await self.bus.unsubscribe(subscription)
        if status["Status"] not in ("204", "404"):
            raise Interrupted(status.get("Description", status["Status"]))
        return kept, int(status.get("Nats-Num-Pending", "0"))

    async def info(self) -> JsonDict:
        return await stream_info(self.bus, self.name)

    async def extent(self) -> Extent:
        state = (await self.info())["state"]
        return Extent(state["first_seq"], state["last_seq"], state["messages"])

    async def subjects(self, subject: str) -> list[str]:
        found: list[str] = []
        while True:
            request = {"subjects_filter": subject, "offset": len(found)}
            page = await self.bus.api(f"STREAM.INFO.{self.name}", request)
            names = page["state"].get("subjects") or {}
            found += names
            if not names or len(found) >= page.get("total", 0):
                return found

    async def delete(self, sequence: int) -> None:
        """Removes that one message, so a newer value of the same key is safe."""
        await self.bus.pauses.wait(self.name)
        try:
            await self.bus.api(f"STREAM.MSG.DELETE.{self.name}", {"seq": sequence, "no_erase": True})
        except JetStreamError as error:
            if error.code not in (errors.NO_MESSAGE_FOUND, errors.SEQUENCE_NOT_FOUND, errors.DELETE_FAILED):
                raise

    async def purge(self, subject: str | None = None, through: int | None = None) -> None:
        request: JsonDict = {"filter": subject} if subject else {}
        if through is not None:
            # The server takes a purge below sequence 1 for a purge of everything.
            if through < 1:
                return
            request["seq"] = through + 1
        await self.bus.pauses.wait(self.name)
        await self.bus.api(f"STREAM.PURGE.{self.name}", request)
