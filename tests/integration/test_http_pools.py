import asyncio
import threading

from guildry.llm.http_pools import PooledClient
from tests.support.guild import eventually
from tests.support.model_server import ModelServer, Reply


async def test_a_burst_is_spread_over_pools_that_close_after_it():
    answer = threading.Event()
    with ModelServer(Reply("yes", after=answer)) as server:
        async with PooledClient(timeout_s=60) as client:

            async def call():
                async with client.one_call():
                    return await client.post(f"{server.url}/chat/completions", json={"messages": []})

            calls = asyncio.gather(*(call() for _ in range(120)))  # httpx's own limit is 100
            await eventually(lambda: server.count == 120)
            pools = dict(client._calls)
            assert list(pools.values()) == [16] * 7 + [8]
            answer.set()
            assert {each.status_code for each in await calls} == {200}
            assert [pool for pool in pools if not pool.is_closed] == [client]
            assert (await call()).status_code == 200
