"""On a busy state key, each commit clears the one before it, and each handler still has its own context."""

import contextvars

import pytest
from msgspec import Raw

from guildry.core.codec import from_json
from guildry.core.effects import Publish, StateRecord
from guildry.durable.ledger import Job, Ledger
from guildry.stores.memory.virtual_time import VirtualLoop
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


def test_a_busy_key_writes_its_state_once_for_each_commit(monkeypatch):
    clears, clear = [], Ledger._clear

    async def counted(self, key, loaded):
        clears.append(loaded.record.commits)
        return await clear(self, key, loaded)

    monkeypatch.setattr(Ledger, "_clear", counted)
    slow = "\n    await asyncio.sleep(0.03)" + COUNT  # so that each commit has one message
    results = run(agent("main", slow, state_key="'all'"), inputs=[{}] * 20)
    assert [each.output["n"] for each in results] == list(range(1, 21))
    assert clears[0] == 1
    assert clears[1:] in ([], [20])  # the guild may stop before the last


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
