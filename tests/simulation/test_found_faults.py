"""Faults that a seed once found. Each is staged, since a seed's story changes with the code."""

import asyncio

import pytest

from guildry.core.records import Note
from guildry.durable import clock
from guildry.durable.guild_store import GuildStore
from guildry.stores.memory.server import MemoryServer
from guildry.stores.memory.store import MemoryStore
from guildry.stores.memory.virtual_time import VirtualLoop
from tests.simulation.world import World


@pytest.mark.parametrize("ticket", [None, "split"])
def test_a_gather_waits_for_the_items_that_a_killed_splitter_had_yet_to_send(ticket):
    class KilledSplitter(World):
        def note_write(self, log, entry):
            super().note_write(log, entry)
            if ".ng." in entry.subject:  # the payload that was split, which goes before its items
                self.inflict(self.sender, "kill")

    world = KilledSplitter(0, workload="gather", faults=0)
    world.inputs = [world.inputs[0] | {"ticket": ticket, "fails": 0, "drops": False, "cancel_after": None}]
    history = world.run()
    assert history.violations == []
    assert len(history.results[0].output["gathered"]) == 3


def test_nobody_is_asked_about_a_run_that_was_cancelled_just_before_it_parked():
    world = World(0, workload="human", faults=0)
    world.server.scan_lag_s = 1.0  # so the workers hear of the cancel late
    world.inputs = [world.inputs[0] | {"cancel_after": 0.1}]
    history = world.run()
    assert any(b'"kind":"human"' in body for *_, body in history.trace)
    assert (history.results[0].status, history.violations) == ("cancelled", [])


def test_a_cancelled_run_does_not_open_its_waits_again_and_again():
    world = World(2, workload="waits", faults=0)
    world.server.scan_lag_s = 3.0  # so the workers hear of the cancel late
    world.inputs = [world.inputs[0] | {"cancel_after": 0.12, "sleep_s": 0, "signal_after": 0}]
    history = world.run()
    assert (history.results[0].status, history.violations) == ("cancelled", [])
    assert any(b'"withdrawn"' in body for *_, body in history.trace)
    assert not any(b'#1"' in body for *_, body in history.trace)


def test_a_follower_whose_scan_lags_behind_a_notice_does_not_wait_for_its_next_poll():
    async def seconds_until_heard():
        server = MemoryServer()
        server.create()
        server.scan_lag_s = 0.15
        records = GuildStore(MemoryStore(server)).records
        heard = asyncio.ensure_future(anext(records.follow("halt.*._", poll_s=5)))
        await asyncio.sleep(1)
        await records.put("halt.run._", Note("cancelled", 0))
        entry = await heard
        return clock.now() - entry.at

    assert VirtualLoop().run(seconds_until_heard()) < 0.5


def test_a_retried_run_is_watched_although_its_client_paused_before_it_reopened_the_run():
    class PausedRetry(World):
        def note_write(self, log, entry):
            super().note_write(log, entry)
            if self.sender.name == "client" and b'"launched":true' in entry.body and not self._had_faults:
                self.inflict(self.sender, "long pause")

    world = PausedRetry(4131, faults=0)
    wishes = {"fails": 3, "drops": True, "is_retried": True, "ticket": None, "cancel_after": None}
    world.inputs = [world.inputs[0] | wishes]
    history = world.run()
    assert any(fault == "long pause" for _, _, fault, _ in history.trace)
    assert history.violations == []
