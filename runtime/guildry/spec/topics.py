"""Topics are dot-separated. In a pattern, `*` is one segment and a final `#` is any number of them."""

from functools import lru_cache

DEFAULT_TOPIC = "default_topic"
ERROR_TOPIC = "error_topic"
INBOX_PREFIX = "agent_inbox:"
MAX_TOPIC_BYTES = 255


@lru_cache(maxsize=4096)
def matches(pattern: str, topic: str) -> bool:
    if pattern == topic:
        return True
    if topic.startswith(INBOX_PREFIX):
        return False  # a wildcard doesn't open other agents' mail
    wanted, given = pattern.split("."), topic.split(".")
    if wanted[-1] == "#":
        wanted.pop()
        given = given[: len(wanted)]
    return len(wanted) == len(given) and all(w in ("*", g) for w, g in zip(wanted, given, strict=True))


def check_pattern(pattern: str) -> str:
    segments = _segments(pattern)
    if "#" in segments[:-1]:
        raise ValueError(f"{pattern!r} has '#' before its end. Use '*' for one segment, or move '#' last")
    return pattern


def check_topic(topic: str) -> str:
    segments = _segments(topic)
    if "*" in segments or "#" in segments:
        raise ValueError(
            f"{topic!r} has a wildcard, and a message goes to one topic. Name that topic in full"
        )
    return topic


def _segments(text: str) -> list[str]:
    if not isinstance(text, str):
        raise ValueError(f"a topic is text, not {type(text).__name__}")
    if len(text.encode()) > MAX_TOPIC_BYTES:
        raise ValueError(f"topic {text[:40]!r}... is over {MAX_TOPIC_BYTES} bytes long. Shorten it")
    segments = text.split(".")
    if "" in segments:
        raise ValueError(f"topic {text!r} has an empty segment. Write it like 'ticket.new'")
    return segments
