"""How much a worker holds beyond what it is handling."""

import asyncio

import pytest

from guildry.agents.loading import start_handler
from guildry.runs.client import GuildClient
from guildry.stores.memory.virtual_time import VirtualLoop
from guildry.worker.loop import Worker
from tests.unit.test_sleeping_runs import provisioned

PAUSED = """
    from guildry.core.signals import Pause
    raise Pause("KeyRefused", "no key")
"""


@pytest.mark.parametrize(
    ("body", "most_held"),
    [("await asyncio.sleep(1)", 16), (PAUSED, 16), ("await asyncio.sleep(0.004)", 16 + 512)],
)
def test_only_a_fast_worker_takes_more_than_it_has_slots_for(body, most_held):
    async def main():
        store, guild = await provisioned(body)
        client = await GuildClient.open(store)
        for _ in range(1600):
            await client.submit({})
        worker = await Worker.create(store, await start_handler(guild.worker_config(guild.spec.agents[0])))
        await worker.start()
        heartbeats, held = asyncio.create_task(worker.send_heartbeats()), []
        for _ in range(400):
            await asyncio.sleep(0.01)
            held.append(len(worker.pulls[0].held))
        assert max(held) == most_held
        heartbeats.cancel()
        await worker.close()

    VirtualLoop().run(main())
