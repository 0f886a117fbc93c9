"""A stream of quick messages for one state key on one replica, whose commits then form a chain."""

from tests.simulation import workloads
from tests.simulation.world import World

_ONE_REPLICA = workloads.VARIANTS["keys"].index(("account", {"replicas_min": 1}))


class BurstWorld(World):
    work_s = (0,) * 20 + (0.004, 0.004, 0.1)

    def __init__(self, seed):
        super().__init__(seed, workload="keys")
        rng, self.guild = self.rng, workloads.guild_of("keys", _ONE_REPLICA)
        drawn = [each for _ in range(3) for each in workloads.draw_inputs("keys", rng)]
        spread_s = len(drawn) * self._latency_s * rng.uniform(0.5, 3)
        plain = {"once": False, "ticket": None, "calls": False}  # each of these may end a chain
        self.inputs = [
            each
            | {"n": n, "send_at": workloads.START_S + rng.uniform(0, spread_s)}
            | (plain if rng.random() < 0.9 else {})
            for n, each in enumerate(drawn)
        ]
