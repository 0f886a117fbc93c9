"""A worker dies at each write of a commit in turn, before it or after it, and another takes over."""

import asyncio
import itertools

import pytest

from guildry.agents.invocation import Handler
from guildry.core.codec import from_json
from guildry.core.updates import StateUpdate, StateUpdateFormat
from guildry.durable.errors import Interrupted
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.store import open_guild
from guildry.worker.loop import Worker

ADD_ONE = StateUpdate(StateUpdateFormat.MERGE_DICT, expression='{"n": (guild_state.n ?? 0) + 1}')


class Stamping(Handler):
    """Its outputs differ from one execution to the next, in content and in topic."""

    executions = itertools.count()
    touches_guild_state = False

    async def handle(self, invocation):
        execution = next(self.executions)
        if self.stateful:
            invocation.state["n"] = invocation.state.get("n", 0) + 1
        if self.touches_guild_state:
            invocation.update_guild_state(ADD_ONE)
        for topic in (f"first.{execution}", f"second.{execution}", "out"):
            invocation.emit({"execution": execution}, topic=topic)


class DyingBus(Bus):
    """Goes silent for good at its `fatal_write`th write, which is sent or not."""

    writes = 0
    acknowledged = None

    def arm(self, fatal_write, sent):
        self.fatal_write, self.sent, self.died = fatal_write, sent, asyncio.Event()
        self.client.acknowledge = self.acknowledge

    def ask(self, subject, body, headers, on_answer, *fence):
        if subject.startswith("$JS.API") or ".guild.=.janitor" in subject:
            return super().ask(subject, body, headers, on_answer)
        self.writes += 1
        if self.writes < self.fatal_write:
            super().ask(subject, body, headers, on_answer, *fence)
        elif self.writes == self.fatal_write and self.sent:
            super().ask(subject, body, headers, lambda _: self.died.set())
        elif self.writes == self.fatal_write:
            self.died.set()
        return None

    def acknowledge(self, receipt):
        self.acknowledged = receipt
        self.writes += 1
        if self.writes < self.fatal_write + self.sent:
            self.send(receipt, b"+ACK")
        if self.writes == self.fatal_write:
            self.died.set()


async def start_worker(guild, bus, stateful, touches_guild_state):
    handler = Stamping(guild.guild.worker_config(guild.guild.spec.agents[0]))
    handler.stateful, handler.touches_guild_state = stateful, touches_guild_state
    store = open_guild(bus, guild.store.namespace, guild.store.name)
    worker = Worker(store, handler)
    await worker.start()

    async def kill():
        await worker.close()
        await store.close()
        await bus.close()

    return worker, kill


@pytest.mark.parametrize("touches_guild_state", [False, True])
@pytest.mark.parametrize("stateful", [False, True])
async def test_every_crash_leaves_the_same_result(start_guild, stateful, touches_guild_state):
    spec = {"entry": "in", "exit": ["out"], "agents": [{"name": "a", "subscribe": ["in"]}]}
    for fatal_write in itertools.count(1):
        for sent in (False, True):
            guild = await start_guild(spec, workers=False)
            dying = await DyingBus.connect(guild.url)
            dying.arm(fatal_write, sent)
            worker, kill = await start_worker(guild, dying, stateful, touches_guild_state)
            run_id = await guild.client.submit({})
            await dying.died.wait()
            (reply,) = [each.receipt for each in worker.pulls[0].held.values()] or [dying.acknowledged]
            await kill()
            guild.store.backend.hand_back(reply)  # spares the test the ack wait

            _, kill = await start_worker(guild, await Bus.connect(guild.url), stateful, touches_guild_state)
            result = await guild.client.result(run_id)
            sent_by_agent = [(m.topic_published_to, m.payload) for m in (await guild.messages())[1:]]
            await kill()
            n = result.output["execution"]
            assert sorted(sent_by_agent) == [
                (topic, {"execution": n}) for topic in (f"first.{n}", "out", f"second.{n}")
            ]
            assert await guild.state("a") == ({"n": 1} if stateful else {})
            guild_state = from_json(await guild.store.state.read(guild.store.GUILD_STATE))
            assert guild_state == ({"n": 1} if touches_guild_state else {})
        if dying.acknowledged:
            break
    # Three outputs, the ending and the ack; a state's write and clearing; the marker and the guild's commit.
    assert fatal_write == 5 + 2 * stateful + 3 * touches_guild_state


class Once(Handler):
    """One output, whose commit is offered without a task that waits for it."""

    async def handle(self, invocation):
        invocation.emit({}, topic=f"out.{next(Stamping.executions)}")


@pytest.mark.parametrize("fate", ["not sent", "answer lost", "another was first"])
async def test_an_offer_that_fails_is_committed_once_and_a_drain_waits_for_it(start_guild, fate):
    guild = await start_guild({"entry": "in", "agents": [{"name": "a", "subscribe": ["in"]}]}, workers=False)
    offers = asyncio.Queue()

    class Withholding(Bus):
        withholds = True

        def ask(self, subject, *request):
            if self.withholds and subject.startswith("guildry."):
                self.withholds = False
                offers.put_nowait((subject, *request))
            else:
                super().ask(subject, *request)

    bus = await Withholding.connect(guild.url)
    store = open_guild(bus, guild.store.namespace, guild.store.name)
    worker = Worker(store, Once(guild.guild.worker_config(guild.guild.spec.agents[0])))
    await worker.start()
    await guild.client.submit({})
    subject, body, headers, on_answer, _ = await offers.get()
    draining = asyncio.create_task(worker.drain())
    if fate != "not sent":
        await bus.request(subject, body, headers)
    assert not draining.done()
    on_answer(await bus.request(subject, body, headers) if fate == "another was first" else Interrupted(fate))
    await draining

    assert worker.pulls[0].answered == 1
    assert [message.sender.name for message in await guild.messages()] == ["client", "a"]
    await worker.close()
    await bus.close()
