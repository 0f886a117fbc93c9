"""Fan-in: which bucket a message belongs to, when the bucket is full, and what it then sends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from guildry.core.ids import derive_id
from guildry.core.message import EMPTY_SPLIT_PREFIX, JsonDict, Message, Split
from guildry.spec.topics import INBOX_PREFIX, matches

_MOST_LINKS = 128  # OpenTelemetry's own default for a span


class JoinState(Struct, omit_defaults=True):
    """A bucket. Once it has fired it holds nothing, and stays to turn stragglers away."""

    opened_at: float | None = None
    fired: bool = False
    agent: str = ""
    missing: list[str] = []
    timer: str | None = None  # the id of the hold that ends the wait
    by_topic: dict[str, Message] = {}
    # A gather's items are stored by themselves. This is the set of their indexes, as a hex bit mask.
    gathered: str = "0"
    gathered_bytes: int = 0


@dataclass(frozen=True)
class TopicJoin:
    agent: str
    patterns: Sequence[str]
    threshold: int | None = None
    required: Sequence[str] = ()
    # What the agent hears besides. Any other topic is one that an edit of `subscribe` is adding or removing.
    bypassing: Sequence[str] = ()

    def bucket_of(self, message: Message) -> str | None:
        """None for a message that goes straight to the handler."""
        topic = message.topic_published_to
        if message.joined or (self._rank(topic) == len(self.patterns) and self._bypasses(topic)):
            return None
        items = (f"{split.id}/{split.index}" for split in message.splits)
        return derive_id(self.agent, str(message.visits.get(self.agent, 0)), *items)

    def add(self, bucket: JoinState, message: Message) -> bool:
        """Records an arrival, of which a topic's first counts, and says whether the bucket is full."""
        bucket.by_topic.setdefault(message.topic_published_to, message)
        absent = self._absent(self.patterns, bucket)
        required = self._absent(self.required, bucket)
        if self.threshold is None or len(bucket.by_topic) < self.threshold:
            bucket.missing = list(dict.fromkeys([*required, *absent]))
            if self.threshold is not None and not bucket.missing:
                more = self.threshold - len(bucket.by_topic)
                bucket.missing = [f"{more} more of {', '.join(self.patterns)}"]
        else:
            bucket.missing = required
        return not bucket.missing

    def joined(self, bucket: JoinState, message_id: str) -> Message:
        topics = sorted(bucket.by_topic, key=lambda topic: (self._rank(topic), topic))
        parts = [bucket.by_topic[topic] for topic in topics]
        payload: JsonDict = {}
        for part in parts:
            if isinstance(part.payload, dict):
                payload.update(part.payload)
        payload["_inputs"] = {part.topic_published_to: _without_inputs(part.payload) for part in parts}
        return _combine(parts, message_id, payload, parts[0].splits)

    def _rank(self, topic: str) -> int:
        ranks = (rank for rank, pattern in enumerate(self.patterns) if matches(pattern, topic))
        return next(ranks, len(self.patterns))

    def _bypasses(self, topic: str) -> bool:
        return topic.startswith(INBOX_PREFIX) or any(matches(pattern, topic) for pattern in self.bypassing)

    @staticmethod
    def _absent(patterns: Sequence[str], bucket: JoinState) -> list[str]:
        return [p for p in patterns if not any(matches(p, topic) for topic in bucket.by_topic)]


@dataclass(frozen=True)
class Gather:
    agent: str
    splitter: str

    def split_of(self, message: Message) -> Split | None:
        return next((split for split in reversed(message.splits) if split.agent == self.splitter), None)

    def bucket_of(self, message: Message) -> str | None:
        split = None if message.joined else self.split_of(message)
        return derive_id(self.agent, split.id) if split else None

    def add(self, bucket: JoinState, message: Message) -> bool:
        split = self.split_of(message)
        assert split is not None
        gathered = int(bucket.gathered, 16) | (1 << split.index if split.count else 0)
        bucket.gathered = f"{gathered:x}"
        absent = ((1 << split.count) - 1) ^ gathered
        first = (absent & -absent).bit_length() - 1
        text = f"{absent.bit_count()} of {split.count} items of {self.splitter}, the first being item {first}"
        bucket.missing = [text] if absent else []
        return not absent

    def joined(self, parts: Sequence[Message], message_id: str) -> Message:
        """`parts` are the items' results in order, or the notice that there were no items."""
        first = parts[0]
        split = self.split_of(first)
        assert split is not None
        empty = first.topic_published_to.startswith(EMPTY_SPLIT_PREFIX)
        payload = {"_items": [] if empty else [part.payload for part in parts]}
        return _combine(parts, message_id, payload, first.splits[: first.splits.index(split)])


def _without_inputs(payload: Any) -> Any:
    """Those of an earlier join, which would double the payload in each round of a loop."""
    if not isinstance(payload, dict):
        return payload
    return {name: value for name, value in payload.items() if name != "_inputs"}


def _combine(parts: Sequence[Message], message_id: str, payload: JsonDict, splits: list[Split]) -> Message:
    context: JsonDict = {}
    visits: dict[str, int] = {}
    route_counts: dict[str, int] = {}
    added_steps: list[JsonDict] = []
    for part in parts:
        context.update(part.session_state)
        added_steps += [step for step in part.added_steps if step not in added_steps]
        for highest, counts in ((visits, part.visits), (route_counts, part.route_counts)):
            for key, count in counts.items():
                highest[key] = max(count, highest.get(key, 0))
    return replace(
        parts[0],
        id=message_id,
        payload=payload,
        priority=min(part.priority for part in parts),
        session_state=context,
        visits=visits,
        route_counts=route_counts,
        added_steps=added_steps,
        splits=splits,
        trace_links=[part.traceparent for part in parts[1:_MOST_LINKS] if part.traceparent],
        joined=True,
        echo=True,
        resume=None,
    )
