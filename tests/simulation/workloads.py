"""The guilds that are simulated. Each execution has a number of its own, which marks all of its effects."""

import asyncio
import contextlib
import functools
from contextvars import ContextVar

from guildry import WaitTimeout
from guildry.durable import clock
from guildry.spec import Guild, GuildSpec

simulation = ContextVar("simulation")
node = ContextVar("node")


def observed(handler):
    """The handler also gets its execution's number and the receipt for a recorded call."""

    async def handle(payload, ctx):
        world = simulation.get()
        history, label = world.history, f"{handler.__name__} {payload['n']} {payload.get('item')}"
        execution = next(history.executions)
        if payload["once"]:
            await world.work()
        was_recorded = label in history.recorded

        async def charge():
            # A first try reads no steps for as long as a real queue couldn't have redelivered its message.
            if was_recorded and world.scheduler.now > history.redelivered_at + 1.5:
                history.violation(f"the recorded call of {label} was repeated")
            await world.work()
            return {"call": label, "by": execution}

        if payload["once"] and (receipt := await ctx.once("charge", charge)) != history.recorded.get(label):
            history.violation(f"{label} went on with {receipt}, which is not what was recorded")
        await world.work()
        output = await handler(payload, ctx, execution)
        if output is not None and payload["ticket"] == handler.__name__:
            tickets = ctx.guild_state.get("tickets", [])
            ctx.update_guild_state({"tickets": [*tickets, execution]})
            output["tickets_before"] = len(tickets)
        elif payload["ticket"] != handler.__name__:  # a stale read of the guild's state does run it again
            history.finished[label] += 1
        return output and {**{name: payload[name] for name in INPUT_FIELDS}, "by": execution, **output}

    return handle


def fail_if_told(payload):
    """Either once, or until the whole run is retried."""
    history, n = simulation.get().history, payload["n"]
    if n not in history.retried and (
        payload["fails"] > RETRIES or (payload["fails"] and n not in history.failed)
    ):
        history.failed.add(n)
        raise RuntimeError("not this time")


@observed
async def fork(payload, ctx, execution):
    fail_if_told(payload)
    if payload["drops"]:
        ctx.send_dict({**payload, "by": execution}, topic="left")
        return None
    return {"forked": True}


@observed
async def join(payload, ctx, execution):
    return {"joined": [each["by"] for each in payload["_inputs"].values()]}


@observed
async def account(payload, ctx, execution):
    answer = (await ctx.call("clerk", payload))["by"] if payload["calls"] else None
    ctx.state["entries"] = [*ctx.state.get("entries", []), [payload["n"], execution]]
    return {"position": len(ctx.state["entries"]), "answer": answer}


@observed
async def clerk(payload, ctx, execution):
    await asyncio.sleep(0.3)  # so that turns line up behind the caller
    return {"served": True}


@observed
async def split(payload, ctx, execution):
    fields = {name: payload[name] for name in INPUT_FIELDS}
    return {"items": [{**fields, "item": item, "by": execution} for item in range(ITEMS)]}


@observed
async def measure(payload, ctx, execution):
    if payload["item"] == 0:
        fail_if_told(payload)
    if payload["item"] == 1 and payload["drops"]:
        return None
    return {"item": payload["item"], "split_by": payload["by"]}


@observed
async def gather(payload, ctx, execution):
    return {"gathered": [[each["item"], each["by"]] for each in payload["_items"]]}


@observed
async def desk(payload, ctx, execution):
    """Sleeps alone, then has two calls, a step, a sleep and a wait for a signal under way together."""
    world, n = simulation.get(), payload["n"]
    began = ctx.now().timestamp()
    await ctx.sleep(payload["sleep_s"])

    async def ask(item):
        await world.work()

        async def note():
            return {"call": f"note {n} {item}"}

        if await ctx.once("note", note) != await note():
            world.history.violation(f"a branch of desk {n} got another's result")
        return (await ctx.call("clerk", {**payload, "item": item, "ticket": None}))["by"]

    async def stamp():
        await world.work()
        return {"call": f"stamp {n}", "by": execution}

    async def payment():
        if not payload["races"]:
            with contextlib.suppress(WaitTimeout):
                return await ctx.wait_for("pay", payload["key"], payload["timeout_s"])
            return None
        paid = asyncio.create_task(ctx.wait_for("pay", payload["key"]))
        late = asyncio.create_task(ctx.sleep(payload["timeout_s"]))
        await asyncio.wait([paid, late], return_when=asyncio.FIRST_COMPLETED)
        late.cancel()
        return None if paid.cancel() else paid.result()

    *answers, stamped, _, paid = await asyncio.gather(
        ask(0), ask(1), ctx.once("stamp", stamp), ctx.sleep(0.4), payment()
    )
    await ctx.sleep(0.1)
    ctx.signal("receipt", payload["key"], ["receipt", n])
    return {"answers": answers, "stamp": stamped, "paid": paid, "began": began, "ended": clock.now()}


START_S = 2  # by when a janitor is at work
ITEMS = 3
RETRIES = 2
INPUT_FIELDS = ("n", "key", "once", "ticket", "fails", "drops", "calls")
_RETRYING = {"max_retries": RETRIES, "retry_backoff_s": 0.2}

# For each agent: its replicas, the topics that it hears and sends, and its other fields.
WORKLOADS = {
    "join": {
        "fork": (2, ["in"], ["left", "right"], _RETRYING),
        "join": (2, ["left", "right"], ["done"], {"aggregate": {}}),
    },
    "keys": {
        "account": (3, ["in"], ["audit", "done"], {"state_key": "payload.key"}),
        "clerk": (1, [], [], {}),
    },
    "gather": {
        "split": (1, ["in"], ["item"], {"for_each": "items"}),
        "measure": (2, ["item"], ["length"], _RETRYING),
        "gather": (2, ["length"], ["done"], {"aggregate": {"gather": "split"}}),
    },
    "waits": {"desk": (2, ["in"], ["done"], {}), "clerk": (2, [], [], {})},
    "human": {
        "clerk": (1, ["in"], ["draft"], {}),
        "editor": (2, ["draft"], ["done"], {"role": "human", "python_script": None, "preserve_input": True}),
    },
}


_KEYED = {"state_key": "payload.key"}

# A seed may give one agent more fields.
VARIANTS = {
    "join": [
        ("fork", _KEYED),
        ("fork", {"ordered": True, "replicas_min": 1}),
        ("join", _KEYED),
        ("join", {"aggregate": {"timeout_s": 300}}),
    ],
    "keys": [("clerk", _KEYED), ("clerk", {"replicas_min": 2}), ("account", {"replicas_min": 1})],
    "gather": [
        ("split", _KEYED),
        ("measure", _KEYED),
        ("gather", {"aggregate": {"gather": "split", "timeout_s": 300}}),
    ],
    "waits": [
        ("desk", _KEYED),
        ("desk", {"delay_s": 0.3}),
        ("clerk", _KEYED),
        ("desk", {"ordered": True, "replicas_min": 1}),
    ],
    "human": [("editor", _KEYED)],
}


def draw_guild(workload, rng):
    return guild_of(workload, rng.choice([None, *range(len(VARIANTS[workload]))]))


@functools.cache
def guild_of(workload, variant):
    varied, more = (None, {}) if variant is None else VARIANTS[workload][variant]
    agents = [
        {
            "name": name,
            "subscribe": subscribe,
            "publish": publish,
            "replicas_min": replicas,
            "concurrency": 3,
            "preserve_input": False,
            "python_script": f"from {__name__} import {name} as handle",
            **fields,
            **(more if name == varied else {}),
        }
        for name, (replicas, subscribe, publish, fields) in WORKLOADS[workload].items()
    ]
    retention = {"min_age_s": 4, "messages_s": 0.001}  # guards go as early as they may
    spec = {"entry": "in", "exit": ["done"], "run_timeout_s": 600, "retention": retention, "agents": agents}
    return Guild(name="guild", spec=GuildSpec.model_validate(spec))


def _draw_waits(rng):
    """A signal may come before its wait, just as its time runs out, or after that."""
    sleep_s, timeout_s = rng.choice([0, 0.2, 1]), rng.choice([0, 0.3, 1, 4])
    signal_after = rng.choice([0, sleep_s + timeout_s + rng.uniform(0, 0.3), rng.uniform(0, 3)])
    races = rng.random() < 0.5
    return {
        "sleep_s": sleep_s,
        # Each key gets as many signals as waits, so one without a timeout ends too.
        "timeout_s": None if not races and rng.random() < 0.3 else timeout_s,
        "signal_after": signal_after,
        "races": races,
    }


def draw_inputs(workload, rng):
    spread_s, may_fail = rng.choice([0.01, 0.3, 1.5]), workload in ("join", "gather")
    return [
        {
            "n": n,
            "key": rng.choice(["hot", "hot", "hot", "cold"]),
            "once": rng.random() < 0.4,
            "ticket": rng.choice([None, rng.choice([*WORKLOADS[workload]])]),
            "fails": rng.choices([0, 1, RETRIES + 1], [6, 3, 2])[0] if may_fail else 0,
            "drops": may_fail and rng.random() < 0.12,
            "calls": rng.random() < 0.25,
            "send_at": START_S + rng.uniform(0, spread_s),
            "cancel_after": rng.uniform(0, 0.6) if rng.random() < 0.1 else None,
            "is_retried": rng.random() < 0.7,
            "needs_answer": workload == "human",
        }
        | (_draw_waits(rng) if workload == "waits" else {})
        for n in range(rng.randint(*{"join": (2, 5), "keys": (4, 8)}.get(workload, (1, 3))))
    ]
