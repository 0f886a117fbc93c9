"""The short storms. `make chaos` runs those of long_storms.py."""

from tests.chaos.storm import Plan, Storm


async def test_effects_are_exact_through_kills_a_pause_and_an_outage(tmp_path):
    plan = Plan(inputs=500, worker_kills=6, server_kills=1, pauses=1, outage_s=2, join_replicas=1)
    assert await Storm(plan, tmp_path).run() == []


async def test_the_verifier_fails_without_the_guard(tmp_path):
    plan = Plan(inputs=200, worker_kills=1, keys=2, join_replicas=1, guard=False)
    problems = await Storm(plan, tmp_path).run()
    assert any(problem.startswith("repeated") for problem in problems)
