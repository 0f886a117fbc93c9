"""The routes between roles, and each role's methods for them."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from typing import TYPE_CHECKING, Any, ClassVar

from guildry.modules.context import Context
from guildry.modules.errors import RouteError
from guildry.modules.values import ActionStatus, Belief, Goal, Observation

# By sender and method: the roles that it reaches, and the hook that it calls there.
ROUTES: dict[tuple[str, str], tuple[tuple[str, ...], str]] = {
    ("Perceptor", "send_observation"): (("LLReasoner",), "on_observation"),
    ("Actuator", "send_status"): (("LLReasoner",), "on_action_status"),
    ("LLReasoner", "request_observation"): (("Perceptor",), "on_request"),
    ("LLReasoner", "request_action"): (("Actuator",), "on_request"),
    ("LLReasoner", "send_beliefs"): (("Knowledge",), "on_observed_beliefs"),
    ("LLReasoner", "request_goals"): (("GoalGraph",), "on_goal_request"),
    ("LLReasoner", "send_goal_update"): (("GoalGraph",), "on_goal_update"),
    ("LLReasoner", "request_model"): (("Learner",), "on_model_request"),
    ("LLReasoner", "send_learner_task"): (("Learner",), "on_task"),
    ("Knowledge", "send_beliefs"): (("HLReasoner",), "on_belief_update"),
    ("Knowledge", "send_observations"): (("Memory",), "on_observation_update"),
    ("Knowledge", "send_belief_memories"): (("Memory",), "on_belief_update"),
    ("HLReasoner", "request_action"): (("Actuator",), "on_request"),
    ("HLReasoner", "request_beliefs"): (("Knowledge",), "on_belief_request"),
    ("HLReasoner", "send_beliefs"): (("Knowledge",), "on_belief_update"),
    ("HLReasoner", "send_goals"): (("GoalGraph",), "on_goal_update"),
    ("HLReasoner", "request_model"): (("Learner",), "on_model_request"),
    ("HLReasoner", "send_learner_task"): (("Learner",), "on_task"),
    ("GoalGraph", "send_goals"): (("LLReasoner", "HLReasoner"), "on_goal_update"),
    ("Memory", "send_memories"): (("Learner",), "on_memories"),
    ("Learner", "request_memories"): (("Memory",), "on_memory_request"),
    ("Learner", "send_model"): (("LLReasoner", "HLReasoner"), "on_model"),
}


class _NoSuchRoute(RouteError, AttributeError):
    pass


def refuse_keywords(keywords: dict[str, Any], hook: str, *taken: str) -> None:
    for name in ("self", "state", *taken):
        if name in keywords:
            raise RouteError(
                f"a message can't have a field named {name!r}: {hook} has that parameter. Rename it"
            )


class Outbox:
    """Messages leave when the hook has returned and its state is committed."""

    role: ClassVar[str]

    def __init__(self, context: Context) -> None:
        self._context = context

    def terminate_agent(self, reason: str = "a module asked to stop") -> None:
        if self._context.stop_reason is None:
            self._context.stop_reason = str(reason)

    def _send(self, method: str, recipient: str, extra: dict[str, Any], **arguments: Any) -> None:
        context, (roles, hook) = self._context, ROUTES[self.role, method]
        modules = context.directory.internal
        if not isinstance(recipient, str) or recipient not in modules:
            fitting = ", ".join(repr(card.module_id) for card in modules if card.module_type in roles)
            raise RouteError(
                f"{method} from {self.role} {context.module_id!r}: the agent has no module {recipient!r}. "
                f"Its {' or '.join(roles)} modules are: {fitting or 'none'}"
            )
        if (role := modules[recipient].module_type) not in roles:
            raise RouteError(
                f"there is no route from {self.role} {context.module_id!r} to {role} {recipient!r} "
                f"by {method}, which reaches the role {' or '.join(roles)}. {self._advice((role,))}"
            )
        if extra:
            refuse_keywords(extra, hook, "sender", *arguments)
        context.post(context.agent_id, recipient, hook, arguments | extra)

    def _advice(self, roles: Iterable[str]) -> str:
        own = {method: reached for (sender, method), (reached, _) in ROUTES.items() if sender == self.role}
        if fitting := [method for method, reached in own.items() if set(reached) & set(roles)]:
            return f"Use {' or '.join(fitting)}"
        return f"{self.role} modules send to: {', '.join(sorted({r for each in own.values() for r in each}))}"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            roles = sorted(
                {role for (_, method), (reached, _) in ROUTES.items() if method == name for role in reached}
            )
            if not roles:
                raise AttributeError(f"the outbox of a {self.role} has no method {name!r}")
            raise _NoSuchRoute(
                f"there is no route from {self.role} {self._context.module_id!r} to {' or '.join(roles)} "
                f"by {name}. {self._advice(roles)}"
            )


class PerceptorOutbox(Outbox):
    role = "Perceptor"

    def send_observation(self, ll_reasoner_id: str, observation: Observation, **kwargs: Any) -> None:
        self._send("send_observation", ll_reasoner_id, kwargs, observation=observation)


class ActuatorOutbox(Outbox):
    role = "Actuator"

    def send_status(self, ll_reasoner_id: str, status: ActionStatus, **kwargs: Any) -> None:
        self._send("send_status", ll_reasoner_id, kwargs, action_status=status)


class _ReasonerOutbox(Outbox):
    def request_action(self, actuator_id: str, **kwargs: Any) -> None:
        self._send("request_action", actuator_id, kwargs)

    def request_model(self, learner_id: str, **kwargs: Any) -> None:
        self._send("request_model", learner_id, kwargs)

    def send_learner_task(self, learner_id: str, task: Any, **kwargs: Any) -> None:
        self._send("send_learner_task", learner_id, kwargs, task=task)


class LLOutbox(_ReasonerOutbox):
    role = "LLReasoner"

    def request_observation(self, perceptor_id: str, **kwargs: Any) -> None:
        self._send("request_observation", perceptor_id, kwargs)

    def send_beliefs(
        self, knowledge_id: str, observation: Observation, beliefs: Iterable[Belief], **kwargs: Any
    ) -> None:
        self._send("send_beliefs", knowledge_id, kwargs, observation=observation, beliefs=_whole(beliefs))

    def request_goals(self, goal_graph_id: str, **kwargs: Any) -> None:
        self._send("request_goals", goal_graph_id, kwargs)

    def send_goal_update(self, goal_graph_id: str, goals: Iterable[Goal], **kwargs: Any) -> None:
        self._send("send_goal_update", goal_graph_id, kwargs, goals=_whole(goals))


class KnowledgeOutbox(Outbox):
    role = "Knowledge"

    def send_beliefs(self, hl_reasoner_id: str, beliefs: Iterable[Belief], **kwargs: Any) -> None:
        self._send("send_beliefs", hl_reasoner_id, kwargs, beliefs=_whole(beliefs))

    def send_observations(self, memory_id: str, observations: Iterable[Observation], **kwargs: Any) -> None:
        self._send("send_observations", memory_id, kwargs, observations=_whole(observations))

    def send_belief_memories(self, memory_id: str, beliefs: Iterable[Belief], **kwargs: Any) -> None:
        self._send("send_belief_memories", memory_id, kwargs, beliefs=_whole(beliefs))


class HLOutbox(_ReasonerOutbox):
    role = "HLReasoner"

    def request_beliefs(self, knowledge_id: str, **kwargs: Any) -> None:
        self._send("request_beliefs", knowledge_id, kwargs)

    def send_beliefs(self, knowledge_id: str, beliefs: Iterable[Belief], **kwargs: Any) -> None:
        self._send("send_beliefs", knowledge_id, kwargs, beliefs=_whole(beliefs))

    def send_goals(self, goal_graph_id: str, goals: Iterable[Goal], **kwargs: Any) -> None:
        self._send("send_goals", goal_graph_id, kwargs, goals=_whole(goals))


class GoalGraphOutbox(Outbox):
    role = "GoalGraph"

    def send_goals(self, receiver_id: str, goals: Iterable[Goal], **kwargs: Any) -> None:
        self._send("send_goals", receiver_id, kwargs, goals=_whole(goals))


class MemoryOutbox(Outbox):
    role = "Memory"

    def send_memories(self, learner_id: str, memories: Iterable[Any], **kwargs: Any) -> None:
        self._send("send_memories", learner_id, kwargs, memories=_whole(memories))


class LearnerOutbox(Outbox):
    role = "Learner"

    def request_memories(self, memory_id: str, **kwargs: Any) -> None:
        self._send("request_memories", memory_id, kwargs)

    def send_model(self, reasoner_id: str, model: Any, **kwargs: Any) -> None:
        self._send("send_model", reasoner_id, kwargs, model=model)


def _whole(items: Any) -> Any:
    """A generator or a view becomes a list. Anything else, such as an array, travels as it is."""
    return list(items) if isinstance(items, Iterator | KeysView | ValuesView | ItemsView) else items
