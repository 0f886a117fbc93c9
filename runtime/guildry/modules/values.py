"""What modules say to each other."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Belief:
    predicate: str
    arguments: Any
    extras: dict[str, Any] | None = None


@dataclass
class Goal:
    state: list[Belief]
    extras: dict[str, Any] | None = None


@dataclass
class Observation:
    content: Any
    observation_type: str = "Any"
    value: float | None = None


@dataclass
class ActionStatus:
    status: Any
