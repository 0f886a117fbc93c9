"""A batch's window refills by halves, but never leaves a free place unused for long."""

import asyncio

import pytest

from guildry.cli.window import Window
from guildry.durable import clock
from guildry.stores.memory.virtual_time import VirtualLoop


@pytest.mark.parametrize(
    ("ends_after_s", "later_starts"),
    [
        ([0.01, 0.02, 0.03, 0.04], [0.02, 0.02, 0.04, 0.04]),
        ([10, 20, 30, 40], [10.25, 20.25, 30.25, 40.25]),
    ],
)
def test_when_the_inputs_past_a_full_window_start(ends_after_s, later_starts):
    async def main():
        window, began, starts = Window(4), clock.monotonic(), []
        for seconds in [*ends_after_s, *[1000] * 4]:
            await window.enter()
            starts.append(clock.monotonic() - began)
            asyncio.get_running_loop().call_later(seconds, window.leave)
        assert starts == pytest.approx([0, 0, 0, 0, *later_starts], abs=0.001)

    VirtualLoop().run(main())
