import json
from unittest import mock

import pytest

from guildry.core.codec import FORMAT_VERSION, UnreadableRecord, decode
from guildry.core.records import Outcome
from guildry.durable.compaction import Compactor
from guildry.durable.members import completions
from guildry.llm.approvers import Decision
from guildry.modules import load_snapshot
from guildry.runs import approvals
from guildry.runs.admin import GuildAdmin
from tests.integration.compatibility import sample
from tests.support.compaction import compact, kinds_in_bucket
from tests.support.guild import eventually
from tests.support.manual import ROOT
from tests.support.model_server import ModelServer


async def pack_halfway(store):
    """The janitor dies with its pages written, and none of them indexed."""
    dying = mock.patch.object(Compactor, "_extend", side_effect=ConnectionAbortedError)
    with dying, pytest.raises(ConnectionAbortedError):
        await compact(store)
    assert {"page", "run"} <= await kinds_in_bucket(store)


@pytest.mark.parametrize("packing", [[], [compact], [pack_halfway], [pack_halfway, compact]])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_a_guild_stored_in_each_format_goes_on_where_it_stopped(start_guild, version, packing):
    with ModelServer("refunded") as model:
        guild = await start_guild(
            sample.spec(model.url, fixed=True), name=sample.NAME, workers=False, code_dirs=[ROOT]
        )
        await guild.store.backend.blobs.put(b"", "makes", "the-object-store")
        for line in (sample.HERE / f"format-{version}.jsonl").read_text().splitlines():
            entry = json.loads(line)
            await sample.streams(guild.store)[entry["stream"]].put(entry["subject"], entry["body"].encode())
        assert 0 < await sample.steps_made(guild) < sample.STEPS
        for pack in packing:
            await pack(guild.store)
        await guild.start_workers()
        await guild.client.until_idle()
        result = guild.client.result

        assert (await result("counted")).output["n"] == 1
        assert (await result("large")).output["text"] == sample.LARGE
        assert (await guild.run({"key": "日本 a.b"})).output["n"] == 2
        assert sorted((await result("joining")).output["_inputs"]) == ["left", "right"]
        assert (await result("calling")).output["n"] == 1

        assert (await result("failed")).error.type == "AssertionError"
        await GuildAdmin(guild.store).retry("failed")
        assert (await result("failed")).output == {"_items": [{"item": 1}, {"item": 2}]}

        (waiting,) = await approvals.pending(guild.store)
        await approvals.decide(guild.store, waiting.id, Decision.approve("test"))
        parked = await result("parked")
        assert (parked.output["result"], parked.usage["calls"]) == ("refunded", 2)
        assert (model.count, model.said(role="tool")) == (1, ["paid 9"])

        await eventually(lambda: completions(guild.store))
        assert await sample.steps_made(guild) == sample.STEPS


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_snapshot_files_open(version):
    fields = load_snapshot(sample.HERE / f"snapshot-{version}.json")
    weights = fields.pop("weights")
    assert (weights.tolist(), weights.dtype) == ([[1, 0], [0, 1]], "float32")
    assert fields == load_snapshot(sample.HERE / f"snapshot-{version}.sav") == sample.SNAPSHOT


def test_a_later_format_is_refused_by_name():
    with pytest.raises(UnreadableRecord, match="newer Guildry"):
        decode(b'{"v":%d,"status":"open","at":0}' % (FORMAT_VERSION + 1), Outcome)
