"""A module's state: its registered fields, which are saved, and what the runtime offers beside them."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from guildry.modules import outboxes
from guildry.modules.context import Context
from guildry.modules.directory import Directory
from guildry.modules.errors import ModuleError

Box = TypeVar("Box", bound=outboxes.Outbox)


def check_field_names(fields: dict[str, Any], owner: str) -> None:
    for name in fields:
        if not isinstance(name, str) or name in _OWN_NAMES:
            raise ModuleError(
                f"{owner} can't have a state field named {name!r}. Names are text, and not one of: "
                "agent_id, module_id, time, directory, outbox, load, dump"
            )


class State(Generic[Box]):
    """Fields are registered by `initial_state` and `load`. Other attributes are not saved."""

    def __init__(self, context: Context, outbox: Box) -> None:
        self.__context = context
        self.__outbox = outbox
        self.__registered: dict[str, None] = {}

    @property
    def agent_id(self) -> str:
        return self.__context.agent_id

    @property
    def module_id(self) -> str:
        return self.__context.module_id

    @property
    def time(self) -> float | None:
        """Seconds that the agent has run. None until its start is scheduled."""
        return self.__context.time

    @property
    def directory(self) -> Directory:
        return self.__context.directory

    @property
    def outbox(self) -> Box:
        return self.__outbox

    def load(self, /, **fields: Any) -> None:
        """Sets these fields, and registers them for saving."""
        check_field_names(fields, self.__context.name)
        vars(self).update(fields)
        self.__registered.update(dict.fromkeys(fields))

    def dump(self) -> dict[str, Any]:
        values = vars(self)
        return {name: values[name] for name in self.__registered if name in values}

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(self.__unregistered(name))
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: object) -> bool:
        return name in self.__registered and name in vars(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name if name.startswith("_") else self.__unregistered(name))

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __repr__(self) -> str:
        return f"State({self.module_id!r}, {self.dump()!r})"

    def __unregistered(self, name: str) -> str:
        return (
            f"{self.__context.name} has no state field {name!r}. Add it to initial_state, or with state.load"
        )


_OWN_NAMES = {*dir(State), "_State__context", "_State__outbox", "_State__registered"}

PerceptorState = State[outboxes.PerceptorOutbox]
ActuatorState = State[outboxes.ActuatorOutbox]
LLState = State[outboxes.LLOutbox]
KnowledgeState = State[outboxes.KnowledgeOutbox]
HLState = State[outboxes.HLOutbox]
GoalGraphState = State[outboxes.GoalGraphOutbox]
MemoryState = State[outboxes.MemoryOutbox]
LearnerState = State[outboxes.LearnerOutbox]
