"""Rules that say where an agent's output goes. The names are Rustic AI's, so its routes work unchanged."""

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from guildry.spec.base import Expression, FieldError, SpecModel, Topic, cel

if TYPE_CHECKING:
    from guildry.spec.agent import AgentSpec

PRIORITIES = ("URGENT", "IMPORTANT", "HIGH", "ABOVE_NORMAL", "NORMAL", "LOW", "VERY_LOW", "LOWEST")
KEEP_FORMAT = "unchanged"
MAX_RULES = 1000
UNLIMITED = -1
_PLAIN_AGENT_TYPE = "guildry.Agent"

ProcessStatus = Literal["running", "error", "completed"]


def priority_number(priority: Any) -> int:
    if priority in PRIORITIES:
        return PRIORITIES.index(priority)
    if isinstance(priority, bool) or priority not in range(len(PRIORITIES)):
        raise ValueError(f"{priority!r} is no priority. Use 0 to 7, or one of {', '.join(PRIORITIES)}")
    return int(priority)


def _check_priority(priority: int | str) -> int | str:
    priority_number(priority)
    return priority


def _optional(description: str) -> Any:
    """Rustic AI writes a null for each unset field, and the API server must keep what it was given."""
    return Field(default=None, description=description, json_schema_extra={"nullable": True})


class AgentRef(SpecModel):
    model_config = ConfigDict(from_attributes=True)  # so an AgentTag or an AgentSpec serves as one

    id: str | None = _optional("The agent's id.")
    name: str | None = _optional("The agent's name.")

    def names(self, agent_id: str | None, name: str | None) -> bool:
        return self.id in (None, agent_id) and self.name in (None, name)


class RoutingOrigin(SpecModel):
    origin_sender: AgentRef | None = _optional("Who sent the incoming message.")
    origin_topic: str | None = _optional("The topic that it was delivered on.")
    origin_message_format: str | None = _optional("Its format.")


class RoutingDestination(SpecModel):
    topics: Topic | list[Topic] | None = _optional("A topic, or a list of them.")
    recipient_list: list[AgentRef] | None = _optional("Agents to tag, for `act_only_when_tagged`.")
    priority: Annotated[int | str, AfterValidator(_check_priority)] | None = _optional(
        "From 0 (`URGENT`) to 7 (`LOWEST`), as a number or a name."
    )


class _WithExpression(SpecModel):
    expression_type: Literal["jsonata"] | None = _optional("The language: only `jsonata`.")

    @model_validator(mode="before")
    @classmethod
    def _only_jsonata(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and str(fields.get("expression_type")).lower() == "cel":
            raise FieldError("CEL expressions are not supported. Rewrite it in JSONata", "expression_type")
        return fields


class Transformer(_WithExpression):
    style: Literal["simple", "content_based_router"] | None = _optional(
        "`simple` uses `expression`, and `content_based_router` uses `handler`. Inferred if unset."
    )
    expression: Expression | None = _optional("JSONata over the payload that yields the new payload.")
    output_format: str | None = _optional(
        f"The format after a `simple` transformer: `generic_json` if unset, or `{KEEP_FORMAT}` to keep it."
    )
    handler: Expression | None = _optional(
        "JSONata over the outgoing message that yields the fields to replace."
    )

    @property
    def is_router(self) -> bool:
        """Published guilds have routers that are marked `simple`, and Rustic AI goes by their `handler`."""
        return self.style == "content_based_router" or (self.handler is not None and self.expression is None)

    @model_validator(mode="after")
    def _router_has_a_handler(self) -> Self:
        if self.is_router and self.handler is None:
            raise FieldError("a content_based_router has no `handler`. Put its JSONata there")
        return self


class StateTransformer(_WithExpression):
    update_format: Literal["json-merge-patch", "json-patch"] = Field(
        default="json-merge-patch", description="How the update is applied."
    )
    state_update: Expression = Field(description="JSONata over the outgoing message that yields the update.")


class RoutingRule(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=cel("has(self.agent) || has(self.agent_type)", "a rule needs agent or agent_type")
    )

    description: str | None = _optional("What the rule does, for readers.")
    reason: str | None = _optional("Why the rule exists, for readers.")
    agent: AgentRef | None = _optional("The sending agent.")
    agent_type: str | None = _optional("A glob on the sending agent's `class_name`.")
    method_name: str | None = _optional("The sending handler.")
    message_format: str | None = _optional("The format that the handler sent.")
    origin_filter: RoutingOrigin | None = _optional("Conditions on the message that is being handled.")
    when: Expression | None = _optional("JSONata test on the outgoing message.")
    route_times: int = Field(
        default=1, ge=UNLIMITED, description="How often it fires along one message's ancestry. -1: no limit."
    )
    destination: RoutingDestination | None = _optional("Where the message goes.")
    mark_forwarded: bool = Field(default=False, description="Mark it as sent on the origin's behalf.")
    process_status: ProcessStatus | None = _optional("`running`, `error`, or `completed` to end the run.")
    transformer: Transformer | None = _optional("Rewrites the message, or drops it by yielding nothing.")
    agent_state_update: StateTransformer | None = _optional("Changes the sending agent's state.")
    guild_state_update: StateTransformer | None = _optional("Changes the guild's state.")

    @model_validator(mode="after")
    def _names_a_sender(self) -> Self:
        if self.agent is None and self.agent_type is None:
            raise FieldError("the rule names no sender. Add `agent: {name: ...}` or `agent_type`")
        return self

    def is_for(self, agent: "AgentSpec") -> bool:
        agent_type = getattr(agent, "class_name", None) or _PLAIN_AGENT_TYPE
        return (self.agent is None or self.agent.names(agent.id, agent.name)) and (
            self.agent_type is None or fnmatchcase(agent_type, self.agent_type)
        )


class RoutingSlip(SpecModel):
    steps: list[RoutingRule] = Field(
        default=[], max_length=MAX_RULES, description="The rules. Every one that matches fires, in order."
    )


class RouteFields(SpecModel):
    routes: RoutingSlip = Field(default_factory=RoutingSlip, description="Rules for the agents' output.")
