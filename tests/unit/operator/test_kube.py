import asyncio
import copy

from guildry_operator.kube import queue as queue_module
from guildry_operator.kube.cache import Cache
from guildry_operator.kube.client import WRITE_TIMEOUT_S, ApiError
from guildry_operator.kube.kinds import AGENT, GUILD, SECRET
from guildry_operator.kube.leader import Election
from guildry_operator.kube.queue import WorkQueue
from guildry_operator.names import GuildKey, guild_of
from guildry_operator.writer import contains, is_ours
from tests.unit.operator.objects import built, resource


def test_the_cache_keeps_the_newest_version_whatever_the_order():
    cache = Cache(guild_of)
    cache.put(GUILD, resource("Guild", "g", {"v": 2}, version=20))
    cache.put(GUILD, resource("Guild", "g", {"v": 1}, version=3))
    cache.drop(GUILD, ("shop", "g"), 10)
    assert cache.get(GUILD, "shop", "g")["spec"] == {"v": 2}
    cache.drop(GUILD, ("shop", "g"), 30)
    cache.put(GUILD, resource("Guild", "g", version=25))
    assert (cache.all(GUILD), cache.groups()) == ([], [])


def test_an_agent_that_changes_guild_is_reported_to_both():
    cache, told = Cache(guild_of), []
    cache.put(AGENT, resource("Agent", "a", {"guild": "old"}))
    cache.on_change = lambda kind, body: told.append(guild_of(kind, body).name)
    cache.put(AGENT, resource("Agent", "a", {"guild": "new"}, version=2))
    assert (told, cache.groups()) == (["old", "new"], [GuildKey("shop", "new")])


def test_the_cache_holds_no_secret():
    applied = {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"}
    kept = Cache(guild_of).put(
        SECRET, resource("Secret", "s", annotations=applied) | {"data": {"key": "hunter2"}}
    )
    assert "hunter2" not in str(kept) and "key" in kept["data"]


async def test_an_audit_finds_what_the_watches_missed():
    changed = resource("Guild", "changed", {"v": 2}, version=7)

    class Listing:
        async def pages(self, kind, namespace, metadata_only):
            yield {
                "metadata": {"resourceVersion": "9"},
                "items": [changed | {"spec": {}}] if kind is GUILD else None,
            }

        async def get(self, kind, namespace, name):
            return changed

    cache = Cache(guild_of)
    for name, version in (("changed", 1), ("deleted", 2), ("made-after-the-list", 10)):
        cache.put(GUILD, resource("Guild", name, version=version))
    await cache.audit(Listing(), [])
    specs = {each["metadata"]["name"]: each["spec"] for each in cache.all(GUILD)}
    assert specs == {"changed": {"v": 2}, "made-after-the-list": {}}


async def test_the_queue_merges_repeats_serialises_a_key_and_retries(monkeypatch):
    monkeypatch.setattr(queue_module, "FIRST_RETRY_S", 0.001)
    queue, steps, done = WorkQueue(), [], asyncio.Event()

    async def handle(key):
        steps.append("begin")
        if len(steps) == 1:
            queue.add(key)
            queue.add(key)
        await asyncio.sleep(0)
        steps.append("end")
        if len(steps) == 4:
            raise RuntimeError
        if len(steps) == 6:
            done.set()

    queue.add("key")
    queue.add("key")
    workers = [asyncio.create_task(queue.work(handle)) for _ in range(3)]
    await done.wait()
    for worker in workers:
        worker.cancel()
    assert (steps, queue.finished, queue.failed, len(queue)) == (["begin", "end"] * 3, 2, 1, 0)


class LeaseServer:
    """One Lease, with the API server's compare-and-set."""

    lease, version = None, 0

    async def get(self, *_):
        return copy.deepcopy(self.lease)

    async def request(self, method, path, body):
        if body["metadata"].get("resourceVersion") != (self.lease and self.version):
            raise ApiError(409, "conflict")
        self.version += 1
        self.lease = body | {"metadata": {"resourceVersion": self.version}}
        return copy.deepcopy(self.lease)


async def test_a_rival_leads_only_after_the_last_write_of_a_silent_leader():
    server, now = LeaseServer(), [0.0]
    first, second = (Election(server, "ns", name, lambda: now[0]) for name in ("first", "second"))
    assert await first.try_to_hold()
    last_write = 0.0
    while not await second.try_to_hold():
        now[0] += 0.5
        last_write = now[0] if first.is_leader() else last_write
    assert now[0] > last_write + WRITE_TIMEOUT_S
    assert not await first.try_to_hold()

    await second.resign()
    assert await first.try_to_hold() and not second.is_leader()


def test_defaults_and_omitted_empties_are_no_difference():
    wanted = {"env": [{"name": "A", "value": ""}], "envFrom": [], "limit": 0}
    assert contains({"env": [{"name": "A"}], "policy": "Always"}, wanted)
    assert not contains({"env": [{"name": "A"}, {"name": "B"}]}, wanted)
    assert not contains({"env": [{"name": "A"}], "limit": 1}, wanted)


def test_whose_an_object_is():
    wanted = built()["Deployment"]
    (owner,) = wanted["metadata"]["ownerReferences"]

    def ours(**metadata):
        return is_ours(wanted | {"metadata": wanted["metadata"] | metadata}, wanted)

    assert ours(labels={}, annotations={})
    assert ours(ownerReferences=[]) and ours(ownerReferences=[owner | {"uid": "earlier"}])
    assert not ours(ownerReferences=[], labels={})
    assert not ours(ownerReferences=[owner | {"uid": "x", "apiVersion": "example.com/v1"}])
    assert not ours(ownerReferences=[owner | {"uid": "x"}], annotations={"guildry.dev/guild": "other"})
