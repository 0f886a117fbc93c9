"""When the writes that wait for a syncing stream are sent."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from guildry.durable import clock
from guildry.stores.memory.virtual_time import VirtualLoop
from guildry.stores.nats import group_commit


@pytest.mark.parametrize(
    ("size", "took_s", "next_size", "waits_s"),
    [
        (100, 0.015, 100, 0.01),  # as long as the last batch waited at the server
        (100, 5, 100, 0.03),
        (100, 0.005, 100, 0),  # the server keeps up
        (30, 0.015, 100, 0),
        (100, 0.015, 200, 0),
    ],
)
def test_a_batch_waits_to_grow_only_while_the_server_is_behind(monkeypatch, size, took_s, next_size, waits_s):
    monkeypatch.setattr(group_commit, "time", SimpleNamespace(time=clock.now, monotonic=clock.monotonic))

    async def main():
        asked, answers = asyncio.Queue(), []
        bus = SimpleNamespace(send=lambda *_, **__: None, ask=lambda *request: asked.put_nowait(request[3]))
        commits = group_commit.GroupCommit(bus, SimpleNamespace(syncs_each=True))

        async def commit(count, seconds):
            began = clock.monotonic()
            for number in range(count):
                commits.write("subject", b"", "", str(number), math.inf, answers.append)
            on_answer = await asked.get()
            waited_s = clock.monotonic() - began
            await asyncio.sleep(seconds)
            on_answer(b'{"seq":1000}')
            return waited_s

        await asyncio.sleep(1)  # at time 0 it would take a refusal for recent
        await commit(size, 0.005)
        await commit(size, took_s)
        assert await commit(next_size, 0) == pytest.approx(waits_s, abs=0.001)
        assert len(answers) == 2 * size + next_size

    VirtualLoop().run(main())
