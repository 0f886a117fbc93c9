"""What the durable core needs of a store. tests/contract holds every implementation to it.

A store has three logs, queues over the first of them, files and notices. Subjects are dot-separated. In a
filter, `*` is one part and a final `>` is the rest. Calls wait out an outage, unless they say otherwise.
"""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

from guildry.durable.fence import Fence
from guildry.durable.names import GuildNames

EVERYTHING = ">"
PAGE = 256
DIGEST = "sha256:[0-9a-f]{64}"  # by which a body refers to a file
POINTER = b'{"v":1,"object":"'  # begins what a log holds in place of a large body
LARGEST_INLINE_BYTES = 2**19
# A store may drop a client for which it has 64 MiB waiting, so reads, and each pull, ask for no more.
MOST_BYTES_ASKED = 2**24
# Short, because a pull dies silently with its server, and a paused worker's goes on taking messages.
PULL_LIFE_S = 3.0
# The rest of an account's quota is left for the work in flight to finish in.
USABLE_QUOTA = 0.75


class Entry(NamedTuple):
    subject: str
    sequence: int
    body: bytes
    at: float


class Extent(NamedTuple):
    first: int
    last: int
    entries: int


class Log(Protocol):
    """Entries in the order of their sequences. A bucket's log keeps only the last of each subject.

    Without `resolve`, a large body may come as a pointer.
    """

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
        """The new entry's sequence, or None if a condition didn't hold.

        `expected` is the sequence of the subject's last entry, or 0 for none. `guard` is a filter that no
        entry may match. `fence` is checked before each try.
        """

    def offer(
        self, subject: str, body: bytes, guard: str, until: float, done: Callable[[bool], None]
    ) -> bool:
        """One try at a `put`, for which nothing waits. False if it needs more than that, and wasn't made.

        It is not sent after the time `until`. `done` gets True if it was stored, and False if it wasn't or
        that is unknown.
        """

    async def last(self, subject: str, resolve: bool = True) -> Entry | None: ...

    async def last_of(self, subjects: list[str]) -> list[Entry]:
        """In one request, for up to `PAGE` subjects, unresolved. It may miss any, or give a replaced one."""

    async def next(self, subject: str, after: int, resolve: bool = False) -> Entry | None: ...

    async def at(self, sequence: int) -> Entry | None: ...

    async def first_since(self, at: float) -> Entry | None: ...

    def scan(
        self, subject: str, after: int = 0, since: float | None = None, resolve: bool = True, page: int = PAGE
    ) -> AsyncIterator[Entry]:
        """What matches, in order. Unlike the other reads, it may miss the newest entries."""

    async def subjects(self, subject: str) -> list[str]: ...

    async def extent(self) -> Extent: ...

    async def delete(self, sequence: int) -> None: ...

    async def purge(self, subject: str | None = None, through: int | None = None) -> None: ...

    async def walk(self, subject: str) -> AsyncIterator[Entry]:
        """Like `scan`, but slower and never behind."""
        after = 0
        while entry := await self.next(subject, after, resolve=True):
            yield entry
            after = entry.sequence

    async def catch_up(self, subject: str, after: int = 0) -> AsyncIterator[Entry]:
        """In pages, which a follower may answer, but the leader has the last word. No emptied entries."""
        while entry := await self.next(subject, after, resolve=True):
            after = entry.sequence
            if entry.body:
                yield entry
            async for entry in self.scan(subject, after):
                after = entry.sequence
                if entry.body:
                    yield entry

    async def last_sequence(self) -> int:
        return (await self.extent()).last


class QueueConfig(Struct, frozen=True):
    name: str
    agent: str
    filters: list[str]  # sorted
    ack_wait_s: float  # after which a message is delivered again, unless it is kept
    one_at_a_time: bool = False
    # Filters that the agent dropped, each with the last sequence that it still has to handle.
    retired: dict[str, int] = {}
    # A module's queue, in which an acknowledgement also covers the messages before it.
    module: str | None = None
    start: int | None = None  # the first sequence; None for whatever is stored from now on

    @property
    def revision(self) -> str | None:
        """Of a queue that belongs to a canary or an old revision."""
        return self.name.partition("@")[2] or None


class Queue(Struct, frozen=True):
    config: QueueConfig
    undelivered: int  # it may lag a moment behind the log
    unacknowledged: int
    delivered: int  # the highest sequence
    deliveries: int  # so far, repeats included
    floor: int  # every message through this sequence is acknowledged; it moves only with an acknowledgement
    pulls: int  # that are open
    at: float

    @property
    def backlog(self) -> int:
        return self.undelivered + self.unacknowledged


# The subject, the body, a receipt to answer with, how often the message was delivered, its sequence, the
# queue's count of deliveries, and when the message was stored.
OnDelivery = Callable[[str, bytes, str, int, int, int, float], None]


class Feed(Protocol):
    """Deliveries from one queue to one process."""

    def ask(self, count: int) -> bool:
        """Opens a pull for `PULL_LIFE_S`. False if it wasn't sent; it may also be lost."""

    async def close(self) -> None:
        """What was already sent is still delivered before this returns."""


class Cursor(Protocol):
    async def read(self) -> list[Entry]:
        """The next few, unresolved. After an empty list, more may be there but the cursor is spent."""


class StoredFile(NamedTuple):
    digest: str
    version: int
    at: float  # when it was last stored or renewed


class Files(Protocol):
    """Bytes by their SHA-256, in hex."""

    async def put(self, pieces: AsyncIterable[bytes]) -> None:
        """Bytes that are there already are renewed, and kept once. If `pieces` raises, nothing is stored."""

    async def renew(self, digest: str) -> bool:
        """Gives the file a new version and time. False if there is none."""

    def read(self, digest: str) -> AsyncIterator[bytes]:
        """Raises BlobMissing if there is none."""

    def list(self) -> AsyncIterator[StoredFile]:
        """It may miss the newest, or give a version that was just replaced."""

    async def remove(self, file: StoredFile) -> None:
        """Unless it has been renewed since it was listed."""

    async def drop_unfinished(self, before: float) -> None:
        """Frees what was left by uploads and removals that were cut short before that time."""


class Quota(NamedTuple):
    used: int
    limit: int | None


class Store(Protocol):
    """One guild's storage, as one process sees it. If there is no guild, calls raise GuildMissing."""

    @property
    def names(self) -> GuildNames: ...

    @property
    def messages(self) -> Log: ...

    @property
    def state(self) -> Log:
        """A bucket."""

    @property
    def records(self) -> Log:
        """A bucket. Each write to a key also sends an empty notice to `<names.notices>.<key>`."""

    @property
    def files(self) -> Files: ...

    async def shared(self) -> Log:
        """A bucket of small records for all the guilds of the namespace. It outlasts each of them."""

    async def resolve(self, body: bytes) -> bytes:
        """The large body that a pointer stands for. Any other is returned as it is."""

    # The connection.

    @property
    def is_connected(self) -> bool: ...

    @property
    def generation(self) -> int:
        """Counts connections. The pulls of an earlier one are gone."""

    @property
    def epoch(self) -> int:
        """Changes whenever the guild may have been deleted or restored, so that caches can be dropped."""

    @property
    def heard_until(self) -> float:
        """All that the store sent before this time has been received. A paused process falls behind."""

    # Queues. An answer to a delivery may be lost.

    async def queues(self) -> list[Queue]: ...

    async def queue(self, name: str) -> Queue | None: ...

    async def put_queue(self, config: QueueConfig) -> None: ...

    async def delete_queue(self, name: str) -> None: ...

    async def open_feed(self, queue: str, on_delivery: OnDelivery, on_expiry: Callable[[], None]) -> Feed:
        """`on_expiry` says that the oldest open pull has ended unfilled."""

    def acknowledge(self, receipt: str) -> None: ...

    def hand_back(self, receipt: str, delay_s: float = 0) -> None: ...

    def keep(self, receipt: str) -> None:
        """A heartbeat, which starts the queue's `ack_wait_s` again."""

    async def open_cursor(self, filters: list[str], after: int) -> Cursor:
        """Reads the messages that match any filter, in order, with none left out."""

    # Notices are not stored, and may be lost. The sender hears its own.

    def notify(self, subject: str, body: bytes = b"") -> None: ...

    async def listen(self, subject: str, on_notice: Callable[[str, bytes], None]) -> int: ...

    async def stop_listening(self, listener: int) -> None: ...

    # Space.

    async def stored_bytes(self, exact_above: int = 0) -> int:
        """Of messages, large ones included. Up to `exact_above` it may be too high."""

    async def quota(self) -> Quota:
        """In bytes, for this guild and those that share its account."""

    async def trim_blobs(self) -> None:
        """Removes the large bodies that no entry points at."""

    # The guild's life.

    async def create(self, replicas: int, after_loss: bool) -> bool:
        """Makes the logs that are missing. True while `messages` takes nothing, until `open` is called.

        With `after_loss`, a new log repeats no sequence of the one that it replaces.
        """

    async def open(self) -> None: ...

    async def stamps(self) -> dict[str, str]:
        """For each log that exists, by what it holds, text that tells it from an earlier one."""

    async def delete(self) -> None: ...
