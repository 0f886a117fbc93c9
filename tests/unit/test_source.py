import asyncio
import threading

import pytest

from guildry.cli.inputs import Input
from guildry.cli.source import Source


@pytest.mark.parametrize(("size", "most_ahead"), [(10, 256), (2**20, 15), (2**24, 2)])
async def test_inputs_come_in_order_and_fewer_large_ones_are_read_ahead(size, most_ahead):
    source, payload, count = Source(["{}"], []), {"text": "x" * size}, 3 * most_ahead
    is_full = threading.Event()

    def items():
        for line in range(count):
            if line == most_ahead:  # this one waits for room
                is_full.set()
            assert line - len(taken) <= most_ahead + 1
            yield Input(line, payload)

    source._items, taken = items(), []
    async for item in source:
        taken.append(item.line)
        if len(taken) == 1:
            assert await asyncio.to_thread(is_full.wait, 30)
    assert taken == list(range(count))
