import asyncio
import threading

import pytest

from guildry.agents.loading import start_handler
from guildry.core.codec import from_json
from guildry.core.effects import Outbox, StateRecord, UpdateGuildState
from guildry.core.updates import StateUpdate, StateUpdateFormat
from guildry.durable.ledger import Job
from guildry.durable.storage import state_key
from guildry.runs.admin import GuildAdmin
from guildry.worker.loop import Worker
from tests.support.guild import eventually
from tests.support.probe import probe, script

COUNT = """
def handle(payload, state):
    state["n"] = state.get("n", 0) + 1
    if payload.get("fail"):
        raise ValueError("after the change")
    return {"n": state["n"]}
"""


def counter(**fields):
    agent = {"name": "count", "subscribe": ["in"], "publish": ["out"], "python_script": COUNT, **fields}
    return {"entry": "in", "exit": ["out"], "agents": [agent]}


async def test_three_replicas_count_one_hot_key_exactly_and_in_groups(start_guild):
    guild = await start_guild(counter(replicas_min=3))
    results = await guild.run_all({} for _ in range(300))
    assert sorted(result.output["n"] for result in results) == list(range(1, 301))
    assert await guild.state("count") == {"n": 300}
    await guild.client.until_idle()
    record = await guild.store.state.bucket.get(state_key("count"), StateRecord)
    assert record.commits < 300
    assert record.outboxes == []


async def test_any_text_is_a_key_of_its_own(start_guild):
    keys = ["a b", "a:b", "a..b", "a.b", "*", ">", "=", "_", "日本語", "x" * 5000, "x" * 5001, "A", "a", "\n"]
    guild = await start_guild(counter(state_key="payload.key"))
    await guild.run_all({"key": key} for times, key in enumerate(keys, 1) for _ in range(times))
    assert [await guild.state("count", key) for key in keys] == [{"n": n} for n in range(1, len(keys) + 1)]
    assert sorted([each["key"] async for each in GuildAdmin(guild.store).states()]) == sorted(keys)


async def test_a_key_that_yields_nothing_is_an_error_and_a_failure_changes_no_state(start_guild):
    guild = await start_guild(counter(state_key="payload.key"))
    assert (await guild.run({})).error.type == "StateKeyError"
    assert (await guild.run({"key": 7, "fail": True})).error.message == "after the change"
    assert (await guild.run({"key": 7})).output["n"] == 1
    assert [each["key"] async for each in GuildAdmin(guild.store).states()] == ["7"]


async def test_state_expires_and_can_be_deleted(start_guild):
    guild = await start_guild(counter(state_key="payload.key", state_ttl_s=1))
    await guild.run({"key": "a"})

    async def expired():
        return await guild.state("count", "a") == {}

    await eventually(expired)
    assert (await guild.run({"key": "a"})).output["n"] == 1

    guild = await start_guild(counter())
    await guild.run({})
    assert await GuildAdmin(guild.store).delete_state("count")
    assert (await guild.run({})).output["n"] == 1


async def test_an_ordered_agent_keeps_order_through_retries(start_guild):
    calls = probe(seen=[], failed=set())
    body = """
        if payload["n"] % 7 == 0 and payload["n"] not in p.failed:
            p.failed.add(payload["n"])
            raise ValueError
        p.seen.append(payload["n"])
    """
    agent = {"name": "a", "ordered": True, "max_retries": 1, "retry_backoff_s": 0.01}
    guild = await start_guild({"agents": [agent | {"python_script": script(calls, body)}]}, workers=False)
    for n in range(40):
        await guild.client.submit({"n": n})
    await guild.start_workers()
    await guild.client.until_idle()
    assert calls.seen == list(range(40))


async def test_a_slow_key_does_not_hold_up_another(start_guild):
    calls = probe(go=threading.Event())
    body = "if payload['key'] == 'slow': p.go.wait(60)\nreturn {}"
    guild = await start_guild(
        counter(state_key="payload.key", python_script=script(calls, body, "payload, state"))
    )
    slow = asyncio.create_task(guild.run({"key": "slow"}))
    assert (await guild.run({"key": "quick"})).status == "completed"
    assert not slow.done()
    calls.go.set()
    assert (await slow).status == "completed"


async def test_only_small_messages_wait_for_their_key_in_parsed_form(start_guild):
    stuck = "import asyncio\nasync def handle(payload, state):\n    await asyncio.Event().wait()"
    guild = await start_guild(counter(state_key="'all'", python_script=stuck), workers=False)
    handler = await start_handler(guild.guild.worker_config(guild.guild.spec.agents[0]))
    worker = await Worker.create(guild.store, handler)
    await worker.start()
    for size in (0, 10, 10_000, 1_000_000):  # the last is delivered as a short pointer
        await guild.client.submit({"text": "x" * size})
    order = worker._keys._order

    async def all_wait():
        return order.held == 4

    await eventually(all_wait)
    assert [turn.unread is not None for turn in order.queues["all"][1:]] == [True, False, False]
    await worker.close()


async def test_guild_state_updates_apply_once_however_often_their_outbox_is_finished(start_guild):
    store = (await start_guild(counter(), workers=False)).store
    add_one = StateUpdate(StateUpdateFormat.JSON_MERGE_PATCH, expression='{"n": (guild_state.n ?? 0) + 1}')
    outboxes = [Outbox(f"c{n}", "run", n + 1, [UpdateGuildState(add_one)]) for n in range(20)]
    for _ in range(2):
        await asyncio.gather(*(store.outboxes.commit(outbox, None) for outbox in outboxes * 2))
    assert from_json(await store.state.read(store.GUILD_STATE)) == {"n": 20}


async def test_a_job_that_raises_leaves_its_neighbours_committed(start_guild):
    store = (await start_guild(counter(), workers=False)).store

    async def append(job, state):
        return b'{"n":%d}' % (from_json(state).get("n", 0) + 1), []

    async def broken(job, state):
        raise LookupError

    runs = [append, broken, append]
    done = [
        store.state.submit("k", "", Job(f"c{n}", "r", n + 1, False, None, run)) for n, run in enumerate(runs)
    ]
    await asyncio.gather(done[0], done[2])
    with pytest.raises(LookupError):
        await done[1]
    assert await store.state.read("k") == b'{"n":2}'


async def test_a_guild_state_update_that_does_not_fit_is_a_dead_letter_to_replay(start_guild):
    guild = await start_guild(counter(), workers=False)
    append = StateUpdate(StateUpdateFormat.JSON_PATCH, [{"op": "add", "path": "/list/-", "value": 1}])
    mend = StateUpdate(StateUpdateFormat.MERGE_DICT, {"list": []})
    for n, update in enumerate((append, mend), 1):
        await guild.store.outboxes.commit(Outbox(f"c{n}", "run", n, [UpdateGuildState(update)]), None)
    admin = GuildAdmin(guild.store)
    (letter,) = [each async for each in admin.dead_letters()]
    await admin.replay(letter["id"])
    assert (await admin.state(None), await guild.held()) == ({"list": [1]}, [])


async def test_an_ordered_agents_line_outlasts_its_worker(start_guild):
    p = probe(order=[])
    body = "if payload['n'] == 0: await ctx.wait_for('go', 'k')\np.order.append(payload['n'])"
    source = script(p, body, "payload, ctx", is_async=True)
    guild = await start_guild({"agents": [{"name": "a", "ordered": True, "python_script": source}]})
    await guild.client.submit({"n": 0})
    await eventually(lambda: guild.held("waits"))
    await guild.stop_workers()
    await guild.start_workers()
    await guild.client.submit({"n": 1})
    await eventually(lambda: guild.held("turn"), 15)
    await guild.client.signal("go", "k", {})
    await eventually(lambda: len(p.order) == 2)
    assert p.order == [0, 1]
