"""An agent's recent conversation, kept in its state so that it commits with the answer."""

from guildry.core.message import JsonDict
from guildry.llm.exchange import Turn
from guildry.spec.models import Memory

STATE_FIELD = "_memory"


def recall(state: JsonDict, limits: Memory) -> list[Turn]:
    return [Turn(each["role"], each["content"]) for each in _trimmed(state.get(STATE_FIELD, []), limits)]


def remember(state: JsonDict, limits: Memory, question: str, answer: str) -> None:
    exchange = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    state[STATE_FIELD] = _trimmed(state.get(STATE_FIELD, []) + exchange, limits)


def _trimmed(history: list[JsonDict], limits: Memory) -> list[JsonDict]:
    """By whole exchanges, since providers want a conversation to begin with the user."""
    while (
        len(history) > limits.max_messages or sum(len(each["content"]) for each in history) > limits.max_chars
    ):
        history = history[2:]
    return history
