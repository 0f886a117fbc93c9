"""Behaviours for the tests of modular agents. Module processes import them from here."""

import os
import signal
import sys
import time
from fractions import Fraction
from pathlib import Path

from guildry.modules import (
    ActionStatus,
    ActuatorBase,
    Belief,
    Goal,
    GoalGraphBase,
    HLReasonerBase,
    KnowledgeBase,
    LearnerBase,
    LLReasonerBase,
    MemoryBase,
    MHAEnvBase,
    Observation,
    Orchestrator,
    PerceptorBase,
    ReceiverBase,
    SenderBase,
)

BELIEFS = [Belief("on", ("cup", 1), {"sure": True})]
GOALS = [Goal(BELIEFS)]
SEEN = Observation({"cell": (1, 2)}, "sight", 0.5)
# Written out apart from the runtime's own table: sender, recipient, method, hook, and the hook's arguments.
ROUTES = [
    ("Perceptor", "LLReasoner", "send_observation", "on_observation", {"observation": SEEN}),
    ("Actuator", "LLReasoner", "send_status", "on_action_status", {"action_status": ActionStatus("ok")}),
    ("LLReasoner", "Perceptor", "request_observation", "on_request", {}),
    ("LLReasoner", "Actuator", "request_action", "on_request", {}),
    ("HLReasoner", "Actuator", "request_action", "on_request", {}),
    (
        "LLReasoner",
        "Knowledge",
        "send_beliefs",
        "on_observed_beliefs",
        {"observation": SEEN, "beliefs": BELIEFS},
    ),
    ("LLReasoner", "GoalGraph", "request_goals", "on_goal_request", {}),
    ("LLReasoner", "GoalGraph", "send_goal_update", "on_goal_update", {"goals": GOALS}),
    ("LLReasoner", "Learner", "request_model", "on_model_request", {}),
    ("HLReasoner", "Learner", "request_model", "on_model_request", {}),
    ("LLReasoner", "Learner", "send_learner_task", "on_task", {"task": "fit"}),
    ("HLReasoner", "Learner", "send_learner_task", "on_task", {"task": "fit"}),
    ("Knowledge", "HLReasoner", "send_beliefs", "on_belief_update", {"beliefs": BELIEFS}),
    ("Knowledge", "Memory", "send_observations", "on_observation_update", {"observations": [SEEN]}),
    ("Knowledge", "Memory", "send_belief_memories", "on_belief_update", {"beliefs": BELIEFS}),
    ("HLReasoner", "Knowledge", "request_beliefs", "on_belief_request", {}),
    ("HLReasoner", "Knowledge", "send_beliefs", "on_belief_update", {"beliefs": BELIEFS}),
    ("HLReasoner", "GoalGraph", "send_goals", "on_goal_update", {"goals": GOALS}),
    ("GoalGraph", "LLReasoner", "send_goals", "on_goal_update", {"goals": GOALS}),
    ("GoalGraph", "HLReasoner", "send_goals", "on_goal_update", {"goals": GOALS}),
    ("Memory", "Learner", "send_memories", "on_memories", {"memories": [1, 2]}),
    ("Learner", "Memory", "request_memories", "on_memory_request", {}),
    ("Learner", "LLReasoner", "send_model", "on_model", {"model": b"weights"}),
    ("Learner", "HLReasoner", "send_model", "on_model", {"model": b"weights"}),
]


class Chatter:
    """Each step sends a numbered message on every channel. `heard` counts those that came in order."""

    def on_init(self, steps=None):
        self.steps = steps
        modules = self.state.directory.internal
        self.channels = [
            (method, card.module_id, list(arguments.values()))
            for sender, recipient, method, _, arguments in ROUTES
            for card in modules
            if (sender, recipient) == (modules[self.module_id].module_type, card.module_type)
        ]
        self.state.load(sent=0, heard={}, faults=[], pid=0)

    def step(self, state):
        state.pid = os.getpid()
        if state.sent != self.steps:
            state.sent += 1
            for method, recipient, arguments in self.channels:
                getattr(state.outbox, method)(recipient, *arguments, number=state.sent)
        return state

    def hear(self, hook, state, sender, number, arguments):
        modules = state.directory.internal
        route = modules[sender].module_type, modules[state.module_id].module_type, hook, arguments
        channel = f"{sender} {hook}"
        if number != state.heard.get(channel, 0) + 1 or route not in _EXPECTED:
            state.faults.append([channel, number])
        state.heard[channel] = number
        return state


_EXPECTED = [(sender, recipient, hook, arguments) for sender, recipient, _, hook, arguments in ROUTES]
for _hook in {route[3] for route in ROUTES}:

    def _hear(self, state, sender, number, _hook=_hook, **arguments):
        return self.hear(_hook, state, sender, number, arguments)

    setattr(Chatter, _hook, _hear)


class ChattyPerceptor(Chatter, PerceptorBase): ...


class ChattyActuator(Chatter, ActuatorBase): ...


class ChattyLLReasoner(Chatter, LLReasonerBase): ...


class ChattyKnowledge(Chatter, KnowledgeBase): ...


class ChattyHLReasoner(Chatter, HLReasonerBase): ...


class ChattyGoalGraph(Chatter, GoalGraphBase): ...


class ChattyMemory(Chatter, MemoryBase): ...


class ChattyLearner(Chatter, LearnerBase): ...


CHATTERS = {
    "perceptors": ChattyPerceptor,
    "actuators": ChattyActuator,
    "ll_reasoners": ChattyLLReasoner,
    "knowledge": ChattyKnowledge,
    "hl_reasoners": ChattyHLReasoner,
    "goal_graphs": ChattyGoalGraph,
    "memory": ChattyMemory,
    "learners": ChattyLearner,
}


def chatter_ids(copies):
    return {
        field: [f"{kind.__name__[6:]}-{number}" for number in range(copies)]
        for field, kind in CHATTERS.items()
    }


def check_chatter(states):
    """Every channel carried each of its sender's messages once, in order. Returns the counts of both."""
    channels = messages = 0
    for module_id, state in states.items():
        expected = {
            f"{other} {hook}": states[other]["sent"]
            for sender, recipient, _, hook, _ in ROUTES
            for other in states
            if (sender, recipient) == (other.split("-")[0], module_id.split("-")[0])
        }
        assert state["faults"] == []
        assert state["heard"] == expected
        channels, messages = channels + len(expected), messages + sum(expected.values())
    return channels, messages


class Counter(LLReasonerBase):
    def on_init(self, limit):
        self.limit = limit

    def step(self, state):
        state.count += 1
        self.log(Orchestrator.INFO, f"Count: {state.count}")
        if state.count >= self.limit:
            state.outbox.terminate_agent("Counter completed")
        return state


class Diarist(LLReasonerBase):
    """Notes its lifecycle. While the file `fuse` exists, its third step does what the file says."""

    def __init__(self, module_id, fuse=None, steps=5):
        super().__init__(module_id, {"notes": [], "times": []})
        self.fuse, self.steps = fuse and Path(fuse), steps

    def on_init(self):
        self.state.notes.append(f"init at {self.state.time}")
        self.state.scratch = "not registered"

    def on_first(self, state):
        state.notes.append("first")
        state.load(started_at=time.time())
        return state

    def step(self, state):
        state.times.append(state.time)
        if len(state.times) == 3 and self.fuse and self.fuse.exists():
            self.blow(self.fuse.read_text())
        if len(state.times) == self.steps:
            state.outbox.terminate_agent("enough")
        return state

    def blow(self, how):
        if how == "kill":
            self.fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "hang":
            self.state.outbox.terminate_agent("lost with the step")
            time.sleep(600)
        if how == "exit":
            sys.exit(3)
        raise ZeroDivisionError("the fuse blew")

    def on_last(self, state):
        state.notes.append("last")
        return state


class World(MHAEnvBase):
    def on_observe(self, state, sender_id, **kwargs):
        return state, {"value": state["value"], "asker": sender_id, **kwargs}

    def on_action(self, state, sender_id, quietly=False, **kwargs):
        state["value"] += kwargs.get("increment", 1)
        return state if quietly else (state, {})


class Looker(PerceptorBase):
    def on_first(self, state):
        self.observe(token=self.module_id)
        external = state.directory.external
        state.load(
            answers=[], ids=[card.id for card in external], red=[c.id for c in external.search(["red"])]
        )
        return state

    def on_observation(self, state, env_id, **kwargs):
        state.answers.append([env_id, kwargs["asker"], kwargs["token"]])
        state.outbox.send_observation("boss", Observation("done"))
        return state


class Pusher(ActuatorBase):
    def on_first(self, state):
        self.act("world", increment=10, quietly=True)
        self.act("world")
        state.load(statuses=[])
        return state

    def on_status(self, state, env_id, **kwargs):
        state.statuses.append([env_id, kwargs])
        state.outbox.send_status("boss", ActionStatus("done"))
        return state


class Greeter(SenderBase):
    def on_first(self, state):
        import numpy

        for card in state.directory.external.agents:
            if card.id != self.agent_id:
                self.send(card.id, {"n": 1})
                self.send(card.id, {"n": 2, "weights": numpy.arange(200_000.0).reshape(400, 500)})
        return state


class Listener(ReceiverBase):
    def on_message(self, state, sender, msg):
        if "weights" in msg:
            state.load(weights=msg.pop("weights"))
            state.outbox.send_observation("boss", Observation("done"))
        state.got.append([sender, msg])
        return state


class Boss(LLReasonerBase):
    def on_observation(self, state, sender, **kwargs):
        state.awaited -= 1
        if not state.awaited:
            state.outbox.terminate_agent("all have reported")
        return state

    on_action_status = on_observation


class Halver(LLReasonerBase):
    def on_first(self, state):
        state.share *= Fraction(1, 2)
        state.outbox.terminate_agent("halved")
        return state


class Forgetful(LLReasonerBase):
    def step(self, state):
        state.load(count=1)


class Hoarder(LLReasonerBase):
    def step(self, state):
        state.load(things={"files": [sys.stdin]})
        return state


class Impatient(LLReasonerBase):
    async def step(self, state):
        return state


class Mute(MHAEnvBase):
    def on_observe(self, state, sender_id, **kwargs):
        return state


class Mine(MHAEnvBase):
    def on_action(self, state, sender_id, **kwargs):
        state["taken"] += state.pop("coin", 0)
        return state


class Digger(ActuatorBase):
    def on_first(self, state):
        self.act()
        state.outbox.terminate_agent("dug")
        return state
