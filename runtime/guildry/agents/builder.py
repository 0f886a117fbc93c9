"""Builds the spec of an Agent class, one setting at a time."""

from collections.abc import Mapping
from typing import Any, Generic, Self

from guildry.agents.agent import Agent, class_spec
from guildry.agents.creating import create
from guildry.agents.typed_spec import AgentSpec, Props
from guildry.core.message import JsonDict
from guildry.spec.classes import DependencySpec, SimpleRuntimePredicate


class AgentBuilder(Generic[Props]):
    """Keyword arguments set any field of the spec."""

    def __init__(self, agent_class: type[Agent[Props]], **fields: Any) -> None:
        if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
            raise TypeError(f"AgentBuilder takes a subclass of Agent, not {agent_class!r}")
        self._class = agent_class
        self._fields = fields

    def set_id(self, id: str) -> Self:
        return self._set(id=id)

    def set_name(self, name: str) -> Self:
        return self._set(name=name)

    def set_description(self, description: str) -> Self:
        return self._set(description=description)

    def set_properties(self, properties: Props | JsonDict) -> Self:
        return self._set(properties=properties)

    def add_additional_topic(self, topic: str) -> Self:
        return self._set(additional_topics=[*self._get("additional_topics", []), topic])

    def listen_to_default_topic(self, listen: bool = True) -> Self:
        return self._set(listen_to_default_topic=listen)

    def act_only_when_tagged(self, only: bool = True) -> Self:
        return self._set(act_only_when_tagged=only)

    def set_dependency_map(self, dependency_map: Mapping[str, DependencySpec]) -> Self:
        return self._set(dependency_map=dict(dependency_map))

    def add_dependency_resolver(self, key: str, resolver: DependencySpec) -> Self:
        return self._set(dependency_map={**self._get("dependency_map", {}), key: resolver})

    def add_predicate(self, method_name: str, predicate: SimpleRuntimePredicate | str) -> Self:
        if isinstance(predicate, str):
            predicate = SimpleRuntimePredicate(expression=predicate)
        return self._set(predicates={**self._get("predicates", {}), method_name: predicate})

    def build_spec(self) -> AgentSpec[Props]:
        return class_spec(self._class, self._fields)

    def build(self) -> Agent[Props]:
        return create(self._class, self.build_spec())

    def _get(self, name: str, default: Any) -> Any:
        return self._fields.get(name, getattr(self._class, name, default))

    def _set(self, **fields: Any) -> Self:
        self._fields |= fields
        return self
