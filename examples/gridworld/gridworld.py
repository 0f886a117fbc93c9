"""An agent with all eight roles learns its way across a grid. Run this file, or apply guild.yaml."""

import random
import sys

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
    load_snapshot,
)

MAP = [
    "S..#",
    ".#..",
    "...#",
    "#..G",
]  # fmt: skip
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
START = (0, 0)
MOST_MOVES = 20


class Grid(MHAEnvBase):
    def __init__(self, init_state=None):
        super().__init__({"cell": START, "moves": 0, "serials": []} | (init_state or {}))

    def on_observe(self, state, sender_id):
        return state, {"cell": state["cell"]}

    def on_action(self, state, sender_id, move, serial):
        state["serials"].append(serial)
        state["moves"] += 1
        row, column = (at + step for at, step in zip(state["cell"], MOVES[move], strict=True))
        if 0 <= row < len(MAP) and 0 <= column < len(MAP[0]) and MAP[row][column] != "#":
            state["cell"] = row, column
        row, column = cell = state["cell"]
        won = MAP[row][column] == "G"
        over = won or state["moves"] == MOST_MOVES
        if over:
            state.update(cell=START, moves=0)
        return state, {"cell": cell, "won": won, "over": over}


class Eyes(PerceptorBase):
    def on_request(self, state, sender):
        self.observe()
        return state

    def on_observation(self, state, env_id, cell):
        state.outbox.send_observation("walker", Observation(cell))
        return state


class Legs(ActuatorBase):
    def on_request(self, state, sender, move, serial):
        self.act(move=move, serial=serial)
        return state

    def on_status(self, state, env_id, **outcome):
        state.outbox.send_status("walker", ActionStatus(outcome))
        return state


class Walker(LLReasonerBase):
    """Makes one move a step, while it has a goal."""

    def on_first(self, state):
        state.load(may_move=False, curiosity=1.0, values={}, serial=0, last=None)
        return state

    def on_goal_update(self, state, sender, goals):
        state.may_move, state.curiosity = True, goals[0].extras["curiosity"]
        return state

    def on_model(self, state, sender, model):
        state.values = model
        return state

    def step(self, state):
        if state.may_move:
            state.may_move = False
            state.outbox.request_observation("eyes")
        return state

    def on_observation(self, state, sender, observation):
        state.serial += 1
        dice, cell = random.Random(state.serial), observation.content
        moves = dice.sample(list(MOVES), len(MOVES))
        if dice.random() >= state.curiosity:
            # An untried move counts as the best, which draws the walker into the unknown.
            moves.sort(key=lambda move: -state.values.get((cell, move), 0))
        state.last = cell, moves[0]
        state.outbox.request_action("legs", move=moves[0], serial=state.serial)
        return state

    def on_action_status(self, state, sender, action_status):
        outcome = action_status.status
        beliefs = [Belief("leads", (*state.last, outcome["cell"], outcome["won"]))]
        if outcome["over"]:
            beliefs.append(Belief("episode_over", ()))
        state.may_move = not outcome["over"]
        state.outbox.send_beliefs("facts", Observation(outcome["cell"]), beliefs)
        return state


class Facts(KnowledgeBase):
    def on_observed_beliefs(self, state, sender, observation, beliefs):
        state.outbox.send_belief_memories("diary", [each for each in beliefs if each.predicate == "leads"])
        return super().on_observed_beliefs(state, sender, observation, beliefs)


class Diary(MemoryBase):
    def on_belief_update(self, state, sender, beliefs):
        state.seen += [each.arguments for each in beliefs if each.arguments not in state.seen]
        return state

    def on_memory_request(self, state, sender):
        state.outbox.send_memories(sender, state.seen)
        return state


class Student(LearnerBase):
    def on_task(self, state, sender, task):
        state.outbox.request_memories("diary")
        return state

    def on_memories(self, state, sender, memories):
        """Q-learning by replay. Each move costs 1."""
        values = {}
        for _ in range(30):
            for cell, move, reached, won in memories:
                onward = 0 if won else max(values.get((reached, each), 0) for each in MOVES)
                values[cell, move] = -1 + 0.9 * onward
        for reasoner in ("walker", "coach"):
            state.outbox.send_model(reasoner, values)
        return state


class Coach(HLReasonerBase):
    """Scores each episode, has the student learn from it, and sets the next goal."""

    def on_init(self, episodes):
        self.episodes = episodes

    def on_first(self, state):
        state.load(lengths=[], moves=0)
        return self.set_goal(state)

    def on_belief_update(self, state, sender, beliefs):
        state.moves += 1
        if beliefs[-1].predicate == "episode_over":
            state.lengths.append(state.moves)
            self.log(Orchestrator.INFO, f"episode {len(state.lengths)} took {state.moves} moves")
            state.moves = 0
            if len(state.lengths) == self.episodes:
                state.outbox.terminate_agent("all episodes are done")
            else:
                state.outbox.send_learner_task("student", "replay")
        return state

    def on_model(self, state, sender, model):
        return self.set_goal(state)

    def set_goal(self, state):
        curiosity = max(1 - len(state.lengths) / 3, 0)
        state.outbox.send_goals("goals", [Goal([Belief("at", ("G",))], {"curiosity": curiosity})])
        return state


def main(save_dir="runs/gridworld"):
    orchestrator = Orchestrator(save_dir, step_frequency=0.05, exec_duration=None, stop_on_agents_term=True)
    orchestrator.add_environment(Grid(), "grid")
    orchestrator.add_agent(
        "learner",
        perceptors=Eyes("eyes"),
        actuators=Legs("legs"),
        ll_reasoners=Walker("walker"),
        knowledge=Facts("facts"),
        hl_reasoners=Coach("coach", init_kwargs={"episodes": 9}),
        goal_graphs=GoalGraphBase("goals"),
        memory=Diary("diary", {"seen": []}),
        learners=Student("student"),
    )
    orchestrator.run()
    print("Moves in each episode:", load_snapshot(f"{save_dir}/learner/out/learner.coach.json")["lengths"])


if __name__ == "__main__":
    main(*sys.argv[1:])
