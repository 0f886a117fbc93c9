"""A message as a script, a prompt or a `handle` method sees it."""

from dataclasses import dataclass, field
from typing import Any

from guildry.core.message import Message


@dataclass
class Event:
    """To send one, give a topic and a payload. The other fields describe an event that was received."""

    topic: str
    payload: Any = field(default_factory=dict)
    to_tags: dict[str, str] = field(default_factory=dict)
    id: str = ""
    run_id: str = ""
    trace_id: str = ""
    sender: str = ""

    @classmethod
    def of(cls, message: Message) -> "Event":
        return cls(
            message.topic_published_to,
            message.payload,
            message.to_tags,
            message.id,
            message.run_id,
            message.trace_id,
            message.sender.name or "",
        )
