"""Changes to one run's model calls. They travel with the run, and into its child runs."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from guildry.spec.models import ReasoningEffort, check_model_name


class _Overrides(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    def to_dict(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", exclude_none=True)
        return {name: value for name, value in fields.items() if value != {}}

    def over(self, base: Self | None) -> Self:
        """These, and `base` for the fields that these leave unset."""
        return self if base is None else self.model_validate(base.to_dict() | self.to_dict())


class RunOverrides(_Overrides):
    """What the tool loop owns."""

    model: Annotated[str, AfterValidator(check_model_name)] | None = None
    system_prompt: str | None = None  # text, not a template
    max_iterations: int | None = Field(default=None, ge=1)


class RequestOverrides(_Overrides):
    """What goes into each request to the model."""

    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[str] | None = None
    reasoning_effort: ReasoningEffort | None = None
    tool_choice: str | None = None  # auto, none, required, or a tool's name
    response_format: dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    @field_validator("response_format")
    @classmethod
    def _known_format(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value is None or value.get("type") in ("text", "json_object"):
            return value
        wrapper = value.get("json_schema")
        if value.get("type") != "json_schema" or not isinstance(wrapper, dict) or "schema" not in wrapper:
            raise ValueError(
                "give {type: text}, {type: json_object} or {type: json_schema, json_schema: {name, schema}}"
            )
        return value


class Overrides(_Overrides):
    """The form in which they are stored with a run."""

    run: RunOverrides = Field(default_factory=RunOverrides)
    request: RequestOverrides = Field(default_factory=RequestOverrides)
    stream: bool | None = None  # someone is following the run's tokens
    supervised: bool | None = None  # every tool call needs approval
