"""An agent's spec as its class sees it: with `properties` read into the class's props model."""

from typing import Any, Generic, cast

from pydantic import BaseModel, ConfigDict, PrivateAttr
from typing_extensions import TypeVar

from guildry import spec
from guildry.agents.naming import import_named


class BaseAgentProps(BaseModel):
    """The base of an agent's settings. A property that the model doesn't have is an error."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


Props = TypeVar("Props", bound=BaseModel, default=BaseAgentProps, covariant=True)


class AgentSpec(spec.AgentSpec, Generic[Props]):
    # The class itself, for a spec that never left this process: a test's class may not be importable.
    _definition: Any = PrivateAttr(default=None)
    _props: Any = PrivateAttr(default=None)

    def __class_getitem__(cls, props: Any) -> Any:
        return cls  # the parameter is for type checkers, and pydantic would build a model for each

    def __eq__(self, other: object) -> bool:
        return isinstance(other, spec.AgentSpec) and vars(self) == vars(other)

    @property
    def props(self) -> Props:
        private = cast(dict[str, Any], self.__pydantic_private__)  # directly, since handlers read it often
        if private["_props"] is None:
            definition = self._definition or (self.class_name and import_named(self.class_name))
            model = getattr(definition, "_props_model", BaseAgentProps)
            private["_props"] = model.model_validate(self.properties, by_name=True)
        return cast(Props, private["_props"])


def written(agent: spec.AgentSpec | None) -> dict[str, Any]:
    """The fields that were set, without copying them."""
    if agent is None:
        return {}
    return {
        name: getattr(agent, name) for name in agent.model_fields_set if name in spec.AgentSpec.model_fields
    }
