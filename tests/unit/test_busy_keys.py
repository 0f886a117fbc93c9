"""On a busy state key, each commit clears the one before it, and each handler still has its own context."""

import contextvars

import numpy
import pytest
from msgspec import Raw

from guildry.core.codec import from_json
from guildry.core.effects import Publish, StateRecord
from guildry.durable.ledger import Job, Ledger
from guildry.stores.memory.virtual_time import VirtualLoop
from guildry.worker import key_order
from guildry.worker.key_queues import KeyQueues
from tests.support.probe import probe
from tests.unit.test_sleeping_runs import provisioned
from tests.unit.test_waits import agent, run

COUNT = """
    ctx.state["n"] = ctx.state.get("n", 0) + 1
    return {"n": ctx.state["n"]}
"""


async def count(job, state):
    return b'{"n":%d}' % (from_json(state).get("n", 0) + 1), [Publish("out", Raw(b'{"v":1}'))]


async def broken(job, state):
    raise LookupError


def job(n, run=count, redelivered=False):
    return Job(f"commit{n}", "run", n, redelivered, None, run)


@pytest.mark.parametrize(
    ("following", "total"),
    [([], 1), ([job(2)], 2), ([job(2, broken)], 1), ([job(1, redelivered=True)], 1)],
    ids=["nothing", "a commit", "a fault", "a repeat"],
)
def test_a_chained_input_may_be_acknowledged_once_its_outbox_is_out_and_gone(following, total):
    async def main():
        store, _ = await provisioned("pass")
        loaded, done = await store.state.commit("k", "", [first := job(1)], may_chain=True)
        assert done == []

        _, done = await store.state.commit("k", "", following, loaded, may_chain=True)
        record = await store.state.bucket.get("k", StateRecord)
        assert done == [first]
        assert await store.messages.guarded("run", first.commit_id) is not None
        assert first.commit_id not in [each.commit_id for each in record.outboxes]
        assert from_json(record.state) == {"n": total}

    VirtualLoop().run(main())


def test_a_chain_ends_at_anothers_write():
    async def main():
        store, _ = await provisioned("pass")
        loaded, _ = await store.state.commit("k", "", [first := job(1)], may_chain=True)
        assert await store.state.erase("k")
        assert await store.state.commit("k", "", [job(2)], loaded, may_chain=True) == (None, [first])
        assert await store.state.read("k") == b"{}"

    VirtualLoop().run(main())


@pytest.fixture
def cleared(monkeypatch):
    """The number of each commit that had a second write."""
    commits, clear = [], Ledger._clear

    async def counted(self, key, loaded):
        commits.append(loaded.record.commits)
        return await clear(self, key, loaded)

    monkeypatch.setattr(Ledger, "_clear", counted)
    monkeypatch.setattr(key_order, "GROUP_SIZE", 1)
    return commits


def count_to(total, pause_s):
    main = agent("main", f"\n    await asyncio.sleep({pause_s})" + COUNT, state_key="'all'")
    assert [each.output["n"] for each in run(main, inputs=[{}] * total)] == list(range(1, total + 1))


def test_quick_handlers_on_a_busy_key_write_its_state_once_for_each_commit(cleared):
    count_to(20, pause_s=0.01)
    assert cleared in ([1], [1, 20])  # the guild may stop before the last


def test_a_slow_handler_does_not_hold_up_the_acknowledgement_before_it(cleared):
    count_to(20, pause_s=1)
    assert cleared[:19] == list(range(1, 20))


def test_a_chain_ends_at_a_message_that_a_dead_replica_offered(cleared, monkeypatch):
    commit, offered = KeyQueues._commit, []

    async def offer_the_next(self, key, group, loaded, may_chain):
        if may_chain and not offered:
            offered.append(turn := self._order.queues[key][1])
            self._order.let_go(turn).nak(delay_s=5)
            self._order.offered.add(turn.sequence)
        return await commit(self, key, group, loaded, may_chain)

    monkeypatch.setattr(KeyQueues, "_commit", offer_the_next)
    count_to(6, pause_s=0.01)
    assert cleared[:2] == [1, 2]


@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0.001)", "await asyncio.sleep(1)"])
def test_a_handler_does_not_see_the_context_variables_of_the_one_before(pause):
    p = probe(user=contextvars.ContextVar("user", default=None))
    body = f"""
        found = p.user.get()
        p.user.set(payload["user"])
        {pause}
        return {{"found": found, "own": p.user.get()}}
    """
    results = run(agent("main", body, p, state_key="'all'"), inputs=[{"user": n} for n in range(10)])
    assert [each.output for each in results] == [{"found": None, "own": n} for n in range(10)]


def test_a_context_variable_may_hold_what_cannot_be_compared():
    weights = contextvars.ContextVar("weights")
    weights.set(first := numpy.zeros(2))
    body = """
        is_first = p.weights.get() is p.first
        p.weights.set(p.first.copy())
        return {"is_first": is_first}
    """
    results = run(
        agent("main", body, probe(weights=weights, first=first), state_key="'all'"), inputs=[{}] * 5
    )
    assert [each.output for each in results] == [{"is_first": True}] * 5
