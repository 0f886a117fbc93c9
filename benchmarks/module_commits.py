"""What a commit after each hook costs a module, against a snapshot each second."""

import tempfile

import numpy

from guildry.modules import ActionStatus, ActuatorBase, LLReasonerBase, Orchestrator, load_snapshot

SECONDS = 3


class Stepper(LLReasonerBase):
    def on_init(self, kib):
        self.state.load(count=0, weights=numpy.zeros(kib * 128))

    def step(self, state):
        state.count += 1
        return state


class Asker(LLReasonerBase):
    def on_first(self, state):
        state.outbox.request_action("hand")
        return state

    def on_action_status(self, state, sender, action_status):
        state.count += 1
        return self.on_first(state)


class Hand(ActuatorBase):
    def on_request(self, state, sender):
        state.outbox.send_status(sender, ActionStatus("done"))
        return state


def rate(interval_s, reasoner, *actuators):
    with tempfile.TemporaryDirectory() as folder:
        options = {"snapshot_interval_s": interval_s, "log_level": Orchestrator.WARNING}
        orchestrator = Orchestrator(folder, step_frequency=0, exec_duration=SECONDS, **options)
        orchestrator.add_agent("a", actuators=actuators, ll_reasoners=reasoner)
        orchestrator.run()
        return load_snapshot(f"{folder}/a/out/a.m.json")["count"] / SECONDS


if __name__ == "__main__":
    cases = {
        "Steps, small state": [Stepper("m", init_kwargs={"kib": 0})],
        "Steps, 1 MiB array in the state": [Stepper("m", init_kwargs={"kib": 1024})],
        "Requests and replies between two processes": [Asker("m", {"count": 0}), Hand("hand")],
    }
    print("| Each second | Commit after each hook | `snapshot_interval_s: 1` |\n|---|---|---|")
    for name, modules in cases.items():
        print(f"| {name} | {rate(None, *modules):,.0f} | {rate(1, *modules):,.0f} |", flush=True)
