"""A replayed run gets state as it first saw it, and recording that is cheap."""

import pytest

from guildry.core.codec import to_json
from guildry.stores.nats.backup.restoring import check, restore
from guildry.stores.nats.backup.saving import back_up
from guildry.stores.nats.stream import Stream
from guildry.testing.playback import PlayedRun
from guildry.worker.reads import ReadRecorder
from tests.support.backups import no_progress
from tests.support.compaction import compact
from tests.support.model_server import ModelServer
from tests.support.replays import line_of, prompt, script, verdicts


def counter(step=1, **fields):
    return script(f"state['n'] = state.get('n', 0) + {step}; return {{'n': state['n']}}", **fields)


DIARY = script("state.setdefault('log', []).append(payload['text']); return {'all': str(state)[::97]}")


def entry(n):
    return {"text": " ".join(f"é{n * word}" for word in range(60))}


async def test_a_conversation_is_replayed_turn_by_turn(start_guild, replayed):
    def spec(text):
        return line_of(prompt(text, memory={"max_messages": 8}, state_key="payload.who"), server=server)

    with ModelServer() as server:
        guild = await start_guild(spec("{{ payload.text }}"))
        for n in range(16):
            await guild.run({"who": n % 2} | entry(n))
        await guild.store.messages.stream.purge()
        assert (verdicts(await replayed(guild, spec("{{ payload.text }}"))), server.count) == (
            ["same"] * 16,
            16,
        )
        assert verdicts(await replayed(guild, spec("Now {{ payload.text }}"), last=1)) == ["changed"]
    assert server.said(-1)[:-1] == server.said(15)[:-1]
    assert len(server.said(-1)) == 9


async def test_runs_that_share_a_state_each_get_their_own_view(start_guild, replayed):
    def spec(step):
        return line_of(counter(step), script("return {}"))

    guild = await start_guild(spec(1))
    await guild.run_all([{}] * 20)
    assert await guild.store.records.keys("steps.>")
    assert verdicts(await replayed(guild, spec(1))) == ["same"] * 20
    await compact(guild.store)
    assert verdicts(await replayed(guild, spec(1))) == ["same"] * 20
    assert {each.after.output["n"] - each.before.output["n"] for each in await replayed(guild, spec(5))} == {
        4
    }


async def test_a_second_visit_sees_what_the_new_code_left(start_guild, replayed):
    def spec(step):
        visits = f"""
state['n'] = state.get('n', 0) + (1 if payload else {step})
ctx.send({{'n': state['n']}} if payload else {{'again': True}}, topic='out' if payload else 'in')
"""
        return line_of(script(visits))

    guild = await start_guild(spec(1))
    await guild.run_all([{}] * 6)
    assert verdicts(await replayed(guild, spec(1))) == ["same"] * 6
    assert verdicts(await replayed(guild, spec(100))) == ["changed"] * 6


def noting(text):
    return script(f"ctx.update_guild_state({{'last': {text}}}); return {{}}")


READER = script("return {'seen': str(ctx.guild_state)[::7]}")


async def test_the_guilds_state(start_guild, replayed):
    guild = await start_guild(spec := line_of(noting("payload['text']"), READER))
    await guild.run_all([{"text": f"{n}" * 9} for n in range(8)])
    stored = await guild.store.state.read("guild")
    assert verdicts(await replayed(guild, spec)) == ["same"] * 8
    edited = await replayed(guild, line_of(noting("'new'"), READER))
    assert {each.after.output["seen"] for each in edited} == {str({"last": "new"})[::7]}
    assert await guild.store.state.read("guild") == stored


async def test_a_new_agent_or_state_version_begins_empty(start_guild, replayed):
    guild = await start_guild(line_of(counter()))
    await guild.run_all([{}] * 3)
    for agent in (counter(state_version=2), counter(name="new")):
        assert [each.after.output for each in await replayed(guild, line_of(agent))] == [{"n": 1}] * 3


@pytest.mark.parametrize("agent", [counter(), READER])
async def test_state_that_was_not_recorded_is_said_to_be_unknown(start_guild, replayed, monkeypatch, agent):
    async def nothing(self, invocation, state, guild_state, step):
        return step[1]

    monkeypatch.setattr(ReadRecorder, "add", nothing)
    guild = await start_guild(line_of(agent))
    await guild.run({})
    (result,) = await replayed(guild, line_of(agent))
    assert result.verdict == "diverged"
    assert "state is unknown" in result.reason


async def test_state_whose_earlier_record_is_gone_is_unknown(start_guild, replayed, monkeypatch):
    async def trimmed(*_):
        return None

    guild = await start_guild(line_of(DIARY))
    for n in range(1, 8):
        await guild.run(entry(n))
    assert verdicts(await replayed(guild, line_of(DIARY), last=1)) == ["same"]
    monkeypatch.setattr(guild.store.history, "step", trimmed)
    assert "state is unknown" in verdicts(await replayed(guild, line_of(DIARY), last=1))[0]


@pytest.fixture
def writes(monkeypatch):
    seen, put = [], Stream.put

    async def counted(self, subject, body, **options):
        seen.append((subject, len(body)))
        return await put(self, subject, body, **options)

    monkeypatch.setattr(Stream, "put", counted)
    return seen


GUILD_DIARY = script("ctx.update_guild_state({f'{len(ctx.guild_state)}': payload['text']}); return {}")


@pytest.mark.parametrize("agents", [[DIARY], [GUILD_DIARY, READER]])
async def test_a_growing_state_is_recorded_in_linear_space(start_guild, replayed, writes, agents):
    guild, sizes = await start_guild(spec := line_of(*agents)), []
    for n in range(120):
        if n % 10 == 0 and agents == [DIARY]:  # as an agent that scales to zero does
            await guild.stop_workers()
            await guild.start_workers()
        run_id = (await guild.run(entry(1000 + n))).run_id
        steps = await guild.store.history.steps(run_id)
        sizes.append(sum(len(to_json(step.reads)) for step in steps.values()))
    whole_copies = len(agents) * sum(range(120)) * len(entry(1000)["text"])
    assert sum(sizes) < whole_copies / 8
    assert verdicts(await replayed(guild, spec)) == ["same"] * 120
    assert verdicts(await replayed(guild, spec, last=1)) == ["same"]


async def test_a_runs_ending_carries_the_state_so_that_it_costs_no_write(start_guild, writes):
    guild = await start_guild(line_of(counter()))
    run_id = (await guild.run({})).run_id
    assert [subject.split(".")[2] for subject, _ in writes if run_id in subject] == [
        "run",
        "n",
        "n",
        "outcome",
    ]


async def test_a_whole_copy_of_a_large_state_stays_out_of_the_outcome(start_guild, replayed):
    guild = await start_guild(spec := line_of(DIARY | {"preserve_input": False}))
    for text in ("long " * 200_000, "short", "short"):
        run_id = (await guild.run({"text": text})).run_id
        assert len(to_json((await guild.store.runs.outcome(run_id)).last_step)) < 1000
    assert verdicts(await replayed(guild, spec)) == ["same"] * 3


async def test_runs_are_replayed_after_a_restore_under_another_name(
    start_guild, replayed, tmp_path, monkeypatch
):
    """Their states are changes to packed records, and their ids derive from the first name."""
    drawing = (
        "import random\nasync def handle(payload, ctx): return {'n': await ctx.once('n', random.random)}"
    )
    spec = line_of(DIARY, {"python_script": drawing})
    guild, copy = await start_guild(spec), await start_guild(spec, workers=False)
    for n in range(5):
        await guild.run(entry(n))
    await compact(guild.store)
    await back_up(guild.store.backend, tmp_path / "backup", no_progress)
    with (tmp_path / "backup").open("rb") as file:
        await restore(copy.store.backend, await check(file, no_progress), no_progress)
    await copy.start_workers()
    await copy.run(entry(5))
    assert verdicts(await replayed(copy, spec)) == ["same"] * 6
    # As for an earlier release's steps, which only their ids identify.
    monkeypatch.setattr(PlayedRun, "pair", lambda run, own, _: run.origins.get(own.journal_id))
    assert verdicts(await replayed(copy, spec)) == ["same"] * 6
