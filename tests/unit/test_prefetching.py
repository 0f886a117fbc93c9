"""How much a worker holds beyond what it is handling."""

import asyncio

import pytest

from guildry.agents.loading import start_handler
from guildry.runs.client import GuildClient
from guildry.stores.memory.virtual_time import VirtualLoop
from guildry.worker.loop import Worker
from tests.unit.test_sleeping_runs import provisioned


@pytest.mark.parametrize(("handler_s", "inputs", "most_held"), [(5, 64, 16), (0.01, 800, 16 + 256)])
def test_only_a_fast_worker_takes_more_than_it_has_slots_for(handler_s, inputs, most_held):
    async def main():
        store, guild = await provisioned(f"await asyncio.sleep({handler_s})")
        client = await GuildClient.open(store)
        for _ in range(inputs):
            await client.submit({})
        worker = await Worker.create(store, await start_handler(guild.worker_config(guild.spec.agents[0])))
        await worker.start()
        heartbeats, held = asyncio.create_task(worker.send_heartbeats()), []
        while worker.pulls[0].answered < inputs:
            await asyncio.sleep(0.01)
            held.append(len(worker.pulls[0].held))
        assert max(held) == most_held
        heartbeats.cancel()
        await worker.close()

    VirtualLoop().run(main())
