"""What every part of the manifest is built from."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from guildry.spec.expressions import check_expression
from guildry.spec.topics import MAX_TOPIC_BYTES, check_pattern, check_topic

GROUP = "guildry.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

JsonObject = dict[str, Any]
Topic = Annotated[str, Field(min_length=1, max_length=MAX_TOPIC_BYTES), AfterValidator(check_topic)]
Pattern = Annotated[str, Field(min_length=1, max_length=MAX_TOPIC_BYTES), AfterValidator(check_pattern)]
Expression = Annotated[str, AfterValidator(check_expression)]


class SpecModel(BaseModel):
    # Field groups are never validated by themselves, so building on first use shortens a worker's start.
    model_config = ConfigDict(extra="forbid", defer_build=True, allow_inf_nan=False)

    def to_dict(self) -> JsonObject:
        """Only the fields that were set, as they are written in a manifest."""
        return self.model_dump(mode="json", exclude_unset=True, by_alias=True)


class FieldError(ValueError):
    """Lets a validator point below the value it was given: at a field, or at a line of a text."""

    def __init__(self, problem: str, *path: str | int, line: int | None = None) -> None:
        super().__init__(problem)
        self.path = path
        self.line = line


def cel(rule: str, message: str) -> JsonObject:
    """For `json_schema_extra`: has the API server enforce a rule that a validator enforces here."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message}]}
