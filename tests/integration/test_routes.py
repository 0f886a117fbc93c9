"""Routes on a real server."""

from guildry.core.codec import from_json
from tests.support.guild import eventually


async def test_route_state_updates_are_exact_across_replicas(start_guild):
    guild = await start_guild("""
        exit: [done]
        agents:
          - {name: count, replicas_min: 3}
        routes:
          steps:
            - agent: {name: count}
              destination: {topics: done}
              agent_state_update: {state_update: '{"runs": $sum([agent_state.runs, 1])}'}
              guild_state_update: {state_update: '{"total": $sum([guild_state.total, payload.add])}'}
    """)
    results = await guild.run_all([{"add": number} for number in range(60)])
    assert {result.status for result in results} == {"completed"}
    assert await guild.state("count") == {"runs": 60}
    assert from_json(await guild.store.state.read(guild.store.GUILD_STATE)) == {"total": sum(range(60))}


async def test_an_expression_that_raises_fails_the_run_and_sends_nothing(start_guild):
    guild = await start_guild("""
        exit: [done]
        agents: [{name: a}]
        routes:
          steps:
            - agent: {name: a}
              destination: {topics: done}
              guild_state_update: {state_update: '{"total": payload.add + 1}'}
    """)
    result = await guild.run({"add": "text"})
    assert (result.status, result.error.type, result.error.agent) == ("failed", "ExpressionError", "a")
    assert await guild.messages("done") == []


async def test_a_message_above_normal_priority_overtakes_a_backlog(start_guild):
    guild = await start_guild(
        """
        agents:
          - {name: front, publish: [work]}
          - {name: back, subscribe: [work], publish: [done], concurrency: 1}
        routes:
          steps:
            - {agent: {name: front}, when: payload.rush, destination: {priority: ABOVE_NORMAL}}
        """,
        workers=False,
    )
    await guild.start_workers("front")
    for number in range(200):
        await guild.client.submit({"number": number})
    await guild.client.submit({"rush": True})

    async def all_queued():
        return len([m async for m in guild.client.messages() if m.topic_published_to == "work"]) == 201

    await eventually(all_queued)
    await guild.start_workers("back")
    done = [message.payload for message in await guild.messages("done")]
    assert len(done) == 201
    assert done.index({"rush": True}) < 20
