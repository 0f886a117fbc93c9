"""The unhandled messages of each state key, in order, whichever replica holds them. It does no I/O.

A key's owner is the replica that holds its oldest message. So the delivery is the lease: heartbeats renew it,
and when its holder dies the server hands it to another.
"""

from bisect import insort
from itertools import takewhile

from msgspec import Struct

from guildry.core.effects import Place
from guildry.core.message import Message
from guildry.durable.ledger import GROUP_SIZE, Step
from guildry.durable.pull import Delivery
from guildry.durable.store import Entry

# What holding a delivery costs beside its body. It also limits the number of heartbeats.
_OVERHEAD_BYTES = 4096


class Turn(Struct, eq=False):
    """One message of one key."""

    sequence: int
    lane: str
    key: str | None
    run_id: str
    commit_id: str
    overtakes: bool = False
    is_handed: bool = False  # so another revision may have had it
    last_try: tuple[bytes, list[Place], Step] | None = None  # see `Lines`
    entry: Entry | None = None  # of a small message that was read from the log
    delivery: Delivery | None = None  # None while it is another replica's, or back in the queue
    unread: Message | None = None  # parsed already, and not yet given to a handler

    def __repr__(self) -> str:
        return f"Turn({self.sequence})"  # the rest is users' data


class KeyOrder:
    def __init__(self) -> None:
        self.queues: dict[str | None, list[Turn]] = {}
        self.turns: dict[int, Turn] = {}
        self.held_by_key: dict[str | None, int] = {}
        self.held = 0
        self.held_bytes = 0
        self.offered: set[int] = set()
        self.uncleared: set[int] = set()  # committed, and waiting only to be acknowledged

    def add(self, turn: Turn) -> Turn:
        """Returns the one that is there already, if any."""
        if (known := self.turns.setdefault(turn.sequence, turn)) is turn:
            queue = self.queues.setdefault(turn.key, [])
            if turn.overtakes or (queue and queue[-1].sequence > turn.sequence):
                insort(queue, turn, key=lambda each: (not each.overtakes, each.sequence))
            else:
                queue.append(turn)
        return known

    def hold(self, turn: Turn, delivery: Delivery) -> None:
        turn.delivery = delivery
        self._count(turn, delivery, 1)

    def let_go(self, turn: Turn) -> Delivery | None:
        """It keeps its place. Returns the delivery, for the caller to answer."""
        delivery, turn.delivery, turn.unread = turn.delivery, None, None
        if delivery is not None:
            self._count(turn, delivery, -1)
        return delivery

    def remove(self, turn: Turn) -> Delivery | None:
        self.offered.discard(turn.sequence)
        if self.turns.get(turn.sequence) is turn:
            del self.turns[turn.sequence]
            (queue := self.queues[turn.key]).remove(turn)
            if not queue:
                del self.queues[turn.key]
        return self.let_go(turn)

    def owns(self, key: str | None) -> bool:
        return key in self.queues and self.queues[key][0].delivery is not None

    def next_group(self, key: str | None) -> list[Turn]:
        """What this replica may commit now.

        That includes the messages that others hold and have offered. Their holders wait for the first one's
        commit, which is the whole group's, so they never start. A busy key would otherwise change hands,
        and pay for a commit, at every message.
        """
        if key not in self.queues or (first := self.queues[key][0].delivery) is None:
            return []
        # After a crash, one of the others may be the cause, and must be found by its own count.
        offered = self.offered if first.count == 1 else ()
        group: list[Turn] = []
        for turn in self.queues[key]:
            if len(group) == GROUP_SIZE or not (turn.delivery or turn.sequence in offered):
                break
            if turn.sequence not in self.uncleared:
                group.append(turn)
        return group

    def ahead_of_ours(self, key: str | None) -> list[Turn]:
        return list(takewhile(lambda turn: turn.delivery is None, self.queues.get(key, ())))

    def _count(self, turn: Turn, delivery: Delivery, change: int) -> None:
        self.held += change
        self.held_bytes += change * (len(delivery.body) + _OVERHEAD_BYTES)
        if count := self.held_by_key.get(turn.key, 0) + change:
            self.held_by_key[turn.key] = count
        else:
            del self.held_by_key[turn.key]
