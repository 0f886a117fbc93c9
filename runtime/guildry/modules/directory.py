"""Who is there: an agent's own modules, and the guild's modular agents and environments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar


@dataclass(frozen=True)
class ModuleCard:
    module_id: str
    module_type: str
    tags: list[str]

    @property
    def id(self) -> str:
        return self.module_id


@dataclass(frozen=True)
class AgentCard:
    """`address` holds the `namespace`, the `guild`, and the `agent_id` or `env_id`."""

    agent_id: str
    address: dict[str, str]
    tags: list[str]

    @property
    def id(self) -> str:
        return self.agent_id


Card = TypeVar("Card", ModuleCard, AgentCard)


class Cards(Generic[Card]):
    def __init__(self, cards: Iterable[Card]) -> None:
        self._cards: list[Card] = list(cards)
        self._by_id: dict[str, Card] = {card.id: card for card in self._cards}

    def __getitem__(self, key: str | int) -> Card:
        """By exact id, or by place in the order of registration."""
        if not isinstance(key, str):
            return self._cards[key]
        if key not in self._by_id:
            raise KeyError(f"the directory has no {key!r}; it has {', '.join(self._by_id) or 'no entries'}")
        return self._by_id[key]

    def __contains__(self, key: object) -> bool:
        return key in self._by_id if isinstance(key, str) else key in self._cards

    def __iter__(self) -> Iterator[Card]:
        return iter(self._cards)

    def __len__(self) -> int:
        return len(self._cards)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._cards})"

    def search(self, tags: Iterable[str]) -> list[Card]:
        """The cards that have all these tags."""
        wanted = {tags} if isinstance(tags, str) else set(tags)
        return [card for card in self._cards if wanted.issubset(card.tags)]


class InternalDirectory(Cards[ModuleCard]):
    def __init__(self, cards: Iterable[ModuleCard]) -> None:
        super().__init__(cards)
        self.perception = self._in_role("Perceptor")
        self.actuation = self._in_role("Actuator")
        self.ll_reasoning = self._in_role("LLReasoner")
        self.knowledge = self._in_role("Knowledge")
        self.hl_reasoning = self._in_role("HLReasoner")
        self.goals = self._in_role("GoalGraph")
        self.memory = self._in_role("Memory")
        self.learning = self._in_role("Learner")

    def _in_role(self, role: str) -> list[ModuleCard]:
        return [card for card in self if card.module_type == role]


class ExternalDirectory(Cards[AgentCard]):
    @cached_property
    def environments(self) -> list[AgentCard]:
        return [card for card in self if "env_id" in card.address]

    @cached_property
    def agents(self) -> list[AgentCard]:
        return [card for card in self if "agent_id" in card.address]

    @property
    def environment(self) -> AgentCard | None:
        return next(iter(self.environments), None)


@dataclass
class Directory:
    internal: InternalDirectory
    external: ExternalDirectory
