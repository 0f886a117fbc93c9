"""The eight roles. Hooks are synchronous, run one at a time, and return the state."""

from collections.abc import Iterable
from typing import Any, ClassVar, Generic

from guildry.modules import outboxes
from guildry.modules.behaviour import Behaviour
from guildry.modules.context import Context
from guildry.modules.errors import RouteError
from guildry.modules.states import (
    ActuatorState,
    Box,
    GoalGraphState,
    HLState,
    KnowledgeState,
    LearnerState,
    LLState,
    MemoryState,
    PerceptorState,
    State,
    check_field_names,
)
from guildry.modules.values import ActionStatus, Belief, Goal, Observation


class ModuleBase(Behaviour, Generic[Box]):
    _outbox_class: ClassVar[type[outboxes.Outbox]]
    _state: State[Box]

    def __init__(
        self,
        module_id: str,
        initial_state: dict[str, Any] | None = None,
        init_kwargs: dict[str, Any] | None = None,
        tags: Iterable[str] | None = None,
    ) -> None:
        self.module_id = module_id
        self.initial_state = dict(initial_state or {})
        self.init_kwargs = dict(init_kwargs or {})
        self.tags = [tags] if isinstance(tags, str) else list(tags or ())
        check_field_names(self.initial_state, f"module {module_id!r}")

    @property
    def agent_id(self) -> str | None:
        return self._context.agent_id if self._context else None

    @property
    def state(self) -> State[Box]:
        self._attached("self.state")
        return self._state

    @property
    def is_reactive(self) -> bool:
        return type(self).step is ModuleBase.step

    def on_init(self, *args: Any, **kwargs: Any) -> None:
        """Gets `init_kwargs` in each new process, so also after a restart. Make what lives on `self` here."""

    def on_first(self, state: State[Box]) -> State[Box]:
        """Once, at the start of the execution."""
        return state

    def step(self, state: State[Box]) -> State[Box]:
        """Every `step_frequency` seconds, if it is overridden."""
        return state

    def on_last(self, state: State[Box]) -> State[Box]:
        """Once, when the agent finishes."""
        return state


def _ask(context: Context, env_id: str | None, hook: str, fields: dict[str, Any]) -> None:
    known = [card.id for card in context.directory.external.environments]
    if env_id is None and known:
        env_id = known[0]
    if env_id not in known:
        wanted = "an environment" if env_id is None else f"the environment {env_id!r}"
        raise RouteError(f"{context.name} needs {wanted}, and the guild's are: {', '.join(known) or 'none'}")
    outboxes.refuse_keywords(fields, hook, "sender_id")
    context.post(env_id, "", hook, fields)


class PerceptorBase(ModuleBase[outboxes.PerceptorOutbox]):
    _outbox_class = outboxes.PerceptorOutbox

    def on_request(self, state: PerceptorState, sender: str, **kwargs: Any) -> PerceptorState:
        return state

    def observe(self, env_id: str | None = None, **kwargs: Any) -> None:
        """Asks that environment, or else the first. The answer comes to this module's `on_observation`."""
        _ask(self._attached("observe"), env_id, "on_observe", kwargs)

    def on_observation(self, state: PerceptorState, env_id: str, **kwargs: Any) -> PerceptorState:
        return state


class ActuatorBase(ModuleBase[outboxes.ActuatorOutbox]):
    _outbox_class = outboxes.ActuatorOutbox

    def on_request(self, state: ActuatorState, sender: str, **kwargs: Any) -> ActuatorState:
        return state

    def act(self, env_id: str | None = None, **kwargs: Any) -> None:
        """Acts on that environment, or else the first. Any status comes to this module's `on_status`."""
        _ask(self._attached("act"), env_id, "on_action", kwargs)

    def on_status(self, state: ActuatorState, env_id: str, **kwargs: Any) -> ActuatorState:
        return state


class LLReasonerBase(ModuleBase[outboxes.LLOutbox]):
    _outbox_class = outboxes.LLOutbox

    def on_observation(self, state: LLState, sender: str, observation: Observation, **kwargs: Any) -> LLState:
        return state

    def on_action_status(
        self, state: LLState, sender: str, action_status: ActionStatus, **kwargs: Any
    ) -> LLState:
        return state

    def on_goal_update(self, state: LLState, sender: str, goals: list[Goal], **kwargs: Any) -> LLState:
        return state

    def on_model(self, state: LLState, sender: str, model: Any, **kwargs: Any) -> LLState:
        return state


class KnowledgeBase(ModuleBase[outboxes.KnowledgeOutbox]):
    _outbox_class = outboxes.KnowledgeOutbox

    def on_observed_beliefs(
        self,
        state: KnowledgeState,
        sender: str,
        observation: Observation,
        beliefs: list[Belief],
        **kwargs: Any,
    ) -> KnowledgeState:
        """By default, passes the beliefs on to every high-level reasoner."""
        for card in state.directory.internal.hl_reasoning:
            state.outbox.send_beliefs(card.module_id, beliefs, **kwargs)
        return state

    def on_belief_update(
        self, state: KnowledgeState, sender: str, beliefs: list[Belief], **kwargs: Any
    ) -> KnowledgeState:
        return state

    def on_belief_request(self, state: KnowledgeState, sender: str, **kwargs: Any) -> KnowledgeState:
        return state


class HLReasonerBase(ModuleBase[outboxes.HLOutbox]):
    _outbox_class = outboxes.HLOutbox

    def on_belief_update(self, state: HLState, sender: str, beliefs: list[Belief], **kwargs: Any) -> HLState:
        return state

    def on_goal_update(self, state: HLState, sender: str, goals: list[Goal], **kwargs: Any) -> HLState:
        return state

    def on_model(self, state: HLState, sender: str, model: Any, **kwargs: Any) -> HLState:
        return state


class GoalGraphBase(ModuleBase[outboxes.GoalGraphOutbox]):
    _outbox_class = outboxes.GoalGraphOutbox

    def on_goal_request(self, state: GoalGraphState, sender: str, **kwargs: Any) -> GoalGraphState:
        return state

    def on_goal_update(
        self, state: GoalGraphState, sender: str, goals: list[Goal], **kwargs: Any
    ) -> GoalGraphState:
        """By default, passes the goals on to every reasoner of the other level."""
        modules = state.directory.internal
        from_below = modules[sender].module_type == "LLReasoner"
        for card in modules.hl_reasoning if from_below else modules.ll_reasoning:
            state.outbox.send_goals(card.module_id, goals, **kwargs)
        return state


class MemoryBase(ModuleBase[outboxes.MemoryOutbox]):
    _outbox_class = outboxes.MemoryOutbox

    def on_memory_request(self, state: MemoryState, sender: str, **kwargs: Any) -> MemoryState:
        return state

    def on_observation_update(
        self, state: MemoryState, sender: str, observations: list[Observation], **kwargs: Any
    ) -> MemoryState:
        return state

    def on_belief_update(
        self, state: MemoryState, sender: str, beliefs: list[Belief], **kwargs: Any
    ) -> MemoryState:
        return state


class LearnerBase(ModuleBase[outboxes.LearnerOutbox]):
    _outbox_class = outboxes.LearnerOutbox

    def on_task(self, state: LearnerState, sender: str, task: Any, **kwargs: Any) -> LearnerState:
        return state

    def on_memories(
        self, state: LearnerState, sender: str, memories: list[Any], **kwargs: Any
    ) -> LearnerState:
        return state

    def on_model_request(self, state: LearnerState, sender: str, **kwargs: Any) -> LearnerState:
        return state


BASE_OF_ROLE: dict[str, type[ModuleBase[Any]]] = {
    base._outbox_class.role: base for base in ModuleBase.__subclasses__()
}
