"""The fields of modular agents and environments."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, model_validator

from guildry.spec.base import FieldError, SpecModel
from guildry.spec.free_values import ExactList, ExactObject

# Each field of `modules`, with the role of the modules that it lists.
ROLE_OF_FIELD = {
    "perceptors": "Perceptor",
    "actuators": "Actuator",
    "ll_reasoners": "LLReasoner",
    "knowledge": "Knowledge",
    "hl_reasoners": "HLReasoner",
    "goal_graphs": "GoalGraph",
    "memory": "Memory",
    "learners": "Learner",
}
MAX_MODULES = 256


class Constructor(SpecModel):
    args: ExactList = Field(default=[], description="Positional arguments.")
    kwargs: ExactObject = Field(default={}, description="Keyword arguments.")


class BehaviourFields(SpecModel):
    class_name: str = Field(
        pattern=r"^[^.]+(\.[^.]+)+$", description="The behaviour, as `package.module.Class`."
    )
    constructor: Constructor | None = Field(
        default=None, description="Arguments for a class whose `__init__` differs from its base's."
    )


class ModuleSpec(BehaviourFields):
    module_id: str = Field(
        min_length=1, max_length=100, pattern=r"^[^/\\\x00-\x1f]+$", description="Unique within the agent."
    )
    initial_state: ExactObject = Field(default={}, description="The state's fields and their first values.")
    init_kwargs: ExactObject = Field(default={}, description="Keyword arguments of `on_init`.")
    tags: list[str] = Field(default=[], description="Tags of the module's card in the directory.")
    process: str | None = Field(
        default=None, min_length=1, description="Modules that name the same process share it."
    )


class ExecutionFields(SpecModel):
    tags: list[str] = Field(default=[], description="Tags of its card in the external directory.")
    exec_duration: float | None = Field(
        default=None, gt=0, description="Seconds of running after which it finishes. No limit if unset."
    )
    status_frequency: float = Field(
        default=5, gt=0, description="Seconds between status lines in the debug log."
    )
    module_term_timeout: float = Field(
        default=60, gt=0, description="Seconds that each stage of finishing may take."
    )
    snapshot_interval_s: float | None = Field(
        default=None,
        gt=0,
        description="Store state this often instead of after each hook. A kill repeats work.",
    )
    save_format: Literal["json", "dill"] = Field(
        default="json", description="`dill` pickles what JSON can't hold. Reading a pickle runs its code."
    )
    execution: int = Field(default=1, ge=1, description="Raise it to run again, from the stored state.")


class RoleFields(SpecModel):
    perceptors: list[ModuleSpec] = Field(default=[], description="Subclasses of `PerceptorBase`.")
    actuators: list[ModuleSpec] = Field(default=[], description="Subclasses of `ActuatorBase`.")
    ll_reasoners: list[ModuleSpec] = Field(default=[], description="Subclasses of `LLReasonerBase`.")
    knowledge: list[ModuleSpec] = Field(default=[], description="Subclasses of `KnowledgeBase`.")
    hl_reasoners: list[ModuleSpec] = Field(default=[], description="Subclasses of `HLReasonerBase`.")
    goal_graphs: list[ModuleSpec] = Field(default=[], description="Subclasses of `GoalGraphBase`.")
    memory: list[ModuleSpec] = Field(default=[], description="Subclasses of `MemoryBase`.")
    learners: list[ModuleSpec] = Field(default=[], description="Subclasses of `LearnerBase`.")


class Modules(ExecutionFields, RoleFields):
    step_frequency: float = Field(default=1, ge=0, description="Seconds between a periodic module's steps.")
    control_frequency: float = Field(
        default=-1, description="If positive, the most seconds that an idle module sleeps at a time."
    )
    exec_start_time: float | None = Field(default=None, gt=0, description="Unix time before which it waits.")
    start_delay: float = Field(
        default=0, ge=0, description="Seconds to wait after `exec_start_time`, or else after its launch."
    )

    def by_role(self) -> Iterator[tuple[str, ModuleSpec]]:
        return ((role, module) for field, role in ROLE_OF_FIELD.items() for module in getattr(self, field))

    @model_validator(mode="after")
    def _some_distinct_modules(self) -> Self:
        seen: dict[str, str] = {}
        for field in ROLE_OF_FIELD:
            for index, module in enumerate(getattr(self, field)):
                if module.module_id in seen:
                    problem = (
                        f"the module id {module.module_id!r} is already used in {seen[module.module_id]}"
                    )
                    raise FieldError(f"{problem}. Give each module its own", field, index, "module_id")
                seen[module.module_id] = field
        if not seen:
            raise FieldError(f"the agent has no module. Add at least one, to {', '.join(ROLE_OF_FIELD)}")
        if len(seen) > MAX_MODULES:
            raise FieldError(f"the agent has {len(seen)} modules, and the limit is {MAX_MODULES}. Split it")
        return self


class Environment(ExecutionFields, BehaviourFields):
    init_state: ExactObject = Field(default={}, description="The environment's first state.")
    stop_on_agents_term: bool = Field(
        default=False, description="Finish once all the guild's modular agents have."
    )


class ModularFields(SpecModel):
    modules: Modules | None = Field(default=None, description="Makes this a modular agent.")
    environment: Environment | None = Field(
        default=None, description="Makes this an environment that modular agents observe and act on."
    )

    @property
    def modular(self) -> Modules | Environment | None:
        return self.modules or self.environment

    def refuse_fields_beside_modules(self, shared: set[str]) -> None:
        """The delivery loop's fields mean nothing to modules, so only the `shared` ones may be set."""
        if self.modular is None:
            return
        own = "modules" if self.modules else "environment"
        for name in sorted(self.model_fields_set - shared - {own}):
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                raise FieldError(f"it doesn't apply to an agent with `{own}`. Remove one of the two", name)
