"""Messages that share a task behave as if each had its own."""

import asyncio
from collections import deque
from contextvars import ContextVar

import pytest

from guildry.worker.shared_task import SharedTask

user = ContextVar("user", default=None)


async def serve_all(actions):
    """Returns what each found in the context before and after its action, in the order of their endings."""
    seen, tasks = [], []

    async def serve(number):
        before = user.get()
        user.set(number)
        await actions[number]()
        seen.append((before, user.get()))

    def start_alone(number):
        tasks.append(asyncio.create_task(serve(number)))

    shared = asyncio.create_task(SharedTask(deque(range(len(actions))), serve, start_alone))
    await asyncio.wait([shared])
    await asyncio.gather(*tasks)
    return seen, len(tasks)


async def nothing():
    pass


async def test_those_that_do_not_wait_need_no_task_and_share_no_context():
    assert await serve_all([nothing] * 3) == ([(None, 0), (None, 1), (None, 2)], 0)


async def test_one_that_waits_keeps_its_context_and_holds_up_nobody():
    go = asyncio.Event()

    async def release():
        go.set()

    assert await serve_all([nothing, go.wait, release]) == ([(None, 0), (None, 2), (None, 1)], 1)


async def test_a_time_limit_reaches_the_one_that_waits():
    async def time_out():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()

    seen, _ = await serve_all([time_out, nothing])
    assert sorted(seen, key=str) == [(None, 0), (None, 1)]


async def test_one_that_cancels_its_task_harms_no_other():
    async def cancel():
        asyncio.current_task().cancel()

    assert await serve_all([cancel, lambda: asyncio.sleep(0)]) == ([(None, 0), (None, 1)], 1)
