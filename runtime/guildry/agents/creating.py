"""Makes the object that serves a deployed agent."""

import copy
import inspect
from typing import Any

from guildry import spec
from guildry.agents.agent import Agent, class_spec
from guildry.agents.typed_spec import AgentSpec, Props, written


def create(
    definition: type[Agent[Props]] | Agent[Props], deployed: spec.AgentSpec, guild: str = ""
) -> Agent[Props]:
    """What `deployed` sets overrides the class's attributes and its constructor's arguments."""
    if isinstance(definition, Agent):
        made = copy.copy(definition)  # several agents of one process may be made from the same object
        made.guild_id = guild
        made._bind(class_spec(type(made), written(made.get_spec()) | written(deployed)))
        return made
    made = definition.__new__(definition)
    made.guild_id, made._deployed = guild, deployed
    if definition is Agent and not deployed.properties:
        # Nothing to merge or to check, and building a second validator would slow every script's start.
        made._bind(AgentSpec.model_construct(**written(deployed)))
        return made
    agent_spec = class_spec(definition, written(deployed))
    if getattr(deployed, "_definition", None) is definition:
        agent_spec._props = getattr(deployed, "_props", None)
    made._bind(agent_spec)  # so that an `__init__` which takes nothing needn't call its base's
    constructor: Any = made.__init__  # type: ignore[misc]
    constructor(*[agent_spec] * _takes_a_spec(constructor))
    made._spec._props = agent_spec._props if made._spec.properties == agent_spec.properties else None
    return made


def _takes_a_spec(constructor: Any) -> bool:
    first = next(iter(inspect.signature(constructor).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    return first.default is first.empty or first.name in ("agent_spec", "spec")
