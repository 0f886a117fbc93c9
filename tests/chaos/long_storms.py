"""Run by `make chaos`. CHAOS_SEED chooses another schedule."""

import pytest

from tests.chaos.storm import Plan, Storm

pytestmark = pytest.mark.timeout(1800)


async def test_one_server(tmp_path):
    plan = Plan(inputs=10_000, worker_kills=100, server_kills=10, pauses=8, outage_s=8)
    assert await Storm(plan, tmp_path).run() == []


async def test_three_servers_that_lose_their_leaders(tmp_path):
    plan = Plan(inputs=10_000, worker_kills=100, server_kills=10, pauses=8, outage_s=8, servers=3)
    assert await Storm(plan, tmp_path).run() == []


async def test_workers_that_wake_after_their_guards_were_trimmed(tmp_path):
    plan = Plan(inputs=3000, worker_kills=20, server_kills=2, pauses=8, pause_s=25, trim_after_s=4)
    storm = Storm(plan, tmp_path)
    assert await storm.run() == []
    assert storm.first_retained > 1


async def test_workers_resume_unaided_after_150_seconds_without_nats(tmp_path):
    """No worker is restarted here, and the duplicate window keeps its default of two minutes."""
    storm = Storm(Plan(inputs=500, outage_s=150), tmp_path)
    assert await storm.run() == []
    assert storm.faults_under_load == {"outage": 1}
