"""Lets the writes that wait for one stream share its syncs.

A single server that syncs does so for each message, but only six times for an atomic batch of any size. So
writes queue here while the server is behind, and a long queue goes as a batch. Their order is kept.
"""

import asyncio
import math
import secrets
import time
from collections import deque
from typing import NamedTuple

from guildry.core.codec import from_json
from guildry.durable.errors import Interrupted
from guildry.stores.nats import errors
from guildry.stores.nats.connection import Bus, OnAnswer
from guildry.stores.nats.sync_probe import SyncProbe

_SMALLEST_BATCH = 20  # on a fast disk, fewer cost less one by one
_LARGEST_BATCH = 500  # the server's limit is 1,000
_BUSY_BATCH, _AMPLE_BATCH = 65, 160  # after the first size, the next batch may wait to reach the second
_LONGEST_GATHERING_S = 0.03
_MOST_BYTES = 2**22
_BEHIND = 8  # unanswered writes
_AFTER_A_REFUSAL_S = 1.0  # one condition that fails refuses its whole batch, and they come in runs


class Write(NamedTuple):
    subject: str
    body: bytes
    headers: str
    condition: str  # what its condition is about: the server checks none against the batch itself
    until: float  # its fence
    on_answer: OnAnswer


class GroupCommit:
    def __init__(self, bus: Bus, probe: SyncProbe) -> None:
        self._probe = probe
        self._bus = bus
        self._queue: deque[Write] = deque()
        self._unanswered = 0
        self._is_batch_out = False
        self._is_due = False
        self._singly_until = 0.0
        self._quickest_s = math.inf  # of recent batches
        self._gathering: asyncio.TimerHandle | None = None

    def write(
        self, subject: str, body: bytes, headers: str, condition: str, until: float, on_answer: OnAnswer
    ) -> None:
        """One try. Like `Bus.ask`, it never waits for a connection."""
        if (syncs_each := self._probe.syncs_each) is False:  # a batch would only slow it
            self._bus.ask(subject, body, headers, on_answer, until)
        elif syncs_each is None:
            self._send_one(Write(subject, body, headers, condition, until, on_answer))
        else:
            self._queue.append(Write(subject, body, headers, condition, until, on_answer))
            self._send_soon()

    def _send_soon(self) -> None:
        if self._queue and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._is_due = False
        if self._is_batch_out or (self._gathering is not None and len(self._queue) < _AMPLE_BATCH):
            return
        if self._gathering is not None:
            self._gathering.cancel()
            self._gathering = None
        may_batch = time.monotonic() > self._singly_until
        if may_batch and len(self._queue) >= _SMALLEST_BATCH and (batch := self._next_batch()):
            self._send_batch(batch)
        elif not may_batch or self._unanswered < _BEHIND:
            writes, self._queue = self._queue, deque()
            self._send_singly(list(writes))

    def _next_batch(self) -> list[Write]:
        conditions, size, now = set[str](), 0, time.time()
        for write in self._queue:
            size += len(write.body)
            is_full = len(conditions) == _LARGEST_BATCH or size > _MOST_BYTES
            if is_full or write.condition in conditions or now > write.until:
                break
            conditions.add(write.condition)
        count = len(conditions) if len(conditions) >= _SMALLEST_BATCH else 0
        return [self._queue.popleft() for _ in range(count)]

    def _send_singly(self, writes: list[Write]) -> None:
        now = time.time()
        for write in writes:
            if now > write.until:
                write.on_answer(Interrupted("the write waited too long"))
            else:
                self._send_one(write)

    def _send_one(self, write: Write) -> None:
        def on_answer(answer: bytes | Interrupted) -> None:
            self._unanswered -= 1
            is_telling = self._probe.syncs_each is None and self._unanswered >= _BEHIND
            if is_telling and isinstance(answer, bytes):
                self._probe.note(from_json(answer).get("seq", 0))
            write.on_answer(answer)
            self._send_soon()

        self._unanswered += 1
        self._bus.ask(write.subject, write.body, write.headers, on_answer, write.until)

    def _send_batch(self, batch: list[Write]) -> None:
        def on_answer(answer: bytes | Interrupted) -> None:
            self._is_batch_out = False
            self._gather_after(len(batch), time.monotonic() - began)
            self._send_soon()
            self._settle(batch, answer)

        self._is_batch_out, began = True, time.monotonic()
        mark = f"Nats-Batch-Id: {secrets.token_hex(8)}\r\nNats-Batch-Sequence: "
        for number, write in enumerate(batch[:-1], 1):
            self._bus.send(write.subject, write.body, headers=f"{write.headers}{mark}{number}\r\n")
        last = batch[-1]
        headers = f"{last.headers}{mark}{len(batch)}\r\nNats-Batch-Commit: 1\r\n"
        self._bus.ask(last.subject, last.body, headers, on_answer, min(write.until for write in batch))

    def _gather_after(self, size: int, took_s: float) -> None:
        """A batch that waited behind others' shows that the server is the limit. The next would wait as long,
        so it does that here, where it can still grow."""

        def end() -> None:
            self._gathering = None
            self._send_soon()

        self._quickest_s = min(self._quickest_s * 1.01, took_s)
        if size >= _BUSY_BATCH:
            waited_s = min(took_s - self._quickest_s, _LONGEST_GATHERING_S)
            self._gathering = asyncio.get_running_loop().call_later(waited_s, end)

    def _settle(self, batch: list[Write], answer: bytes | Interrupted) -> None:
        if isinstance(answer, bytes):
            said = from_json(answer)
            if (error := said.get("error")) is None:
                for sequence, write in enumerate(batch, said["seq"] - len(batch) + 1):
                    write.on_answer(b'{"stream":"","seq":%d}' % sequence)
                return
            self._singly_until = time.monotonic() + _AFTER_A_REFUSAL_S
            cause = error.get("description", "")
            if error.get("err_code") == errors.WRONG_LAST_SEQUENCE or "atomic publish" in cause:
                self._send_singly(batch)  # none of it was stored
                return
            answer = Interrupted(cause)
        for write in batch:
            write.on_answer(answer)
