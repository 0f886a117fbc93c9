"""A batch's window refills by halves, never leaves a place unused for long, and widens for quick runs."""

import asyncio

import pytest

from guildry.cli.window import Window
from guildry.durable import clock
from guildry.stores.memory.virtual_time import VirtualLoop


@pytest.mark.parametrize(
    ("ends_after_s", "later_starts"),
    [
        ([0.01, 0.02, 30, 40], [0.02, 0.02, 0.02, 0.02]),
        ([10, 10, 30, 30], [10, 10, 30, 30]),
        ([10, 20, 30, 40], [10.25, 20.25, 30.25, 40.25]),
    ],
)
def test_when_the_inputs_past_a_full_window_start(ends_after_s, later_starts):
    async def main():
        places, began, starts = Window(4, while_quick=6), clock.monotonic(), []
        for seconds in [*ends_after_s, *[1000] * 4]:
            await places.enter()
            starts.append(clock.monotonic() - began)
            asyncio.get_running_loop().call_later(seconds, places.leave)
        assert starts == pytest.approx([0, 0, 0, 0, *later_starts], abs=0.001)

    VirtualLoop().run(main())
