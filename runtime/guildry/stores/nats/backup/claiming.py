"""Keeps everyone else out of a guild while it is restored.

Its streams carry a mark, at which workers, janitors, clients and the operator stop. They also give up their
subjects, so only the restore can write. The marks outlast a restore that is killed.
"""

import asyncio
import contextlib
import secrets
import time

from guildry.core.message import JsonDict
from guildry.durable.errors import GuildMissing, StoreError
from guildry.durable.losses import RESTORED, RESTORING, WORKERS_LOOK_S
from guildry.stores.nats.backup.archive import LogName
from guildry.stores.nats.backup.loading import Loader
from guildry.stores.nats.backup.saving import bytes_in, logs_of
from guildry.stores.nats.store import NatsStore
from guildry.stores.nats.streams import RESTORE_MARK, STAMP, lift_consumer_limit, stream_configs
from guildry.stores.nats.wire import Received

_CLOSED = "closed"  # the mark of a stream that still holds the guild's own data
_HEARING_S = 0.25


class GuildHasData(StoreError):
    pass


class Claim:
    def __init__(self, store: NatsStore) -> None:
        self._store = store
        self._bus = store.bus
        self._id = secrets.token_hex(8)
        self._logs = logs_of(store)
        self._usual = {each["name"]: each for each in stream_configs(store.names)}
        self._usual[store.names.stream]["subjects"] = [f"{store.names.root}.>"]
        self._found: dict[LogName, JsonDict] = {}

    async def take(self, replace: bool, needed_bytes: int = 0) -> None:
        """Removes nothing yet."""
        await self._look(replace)
        used, limit = await self._store.quota()  # which count every replica
        if limit is not None:
            room = (limit - used) // self._replicas + await bytes_in(self._store)
            if needed_bytes > room:
                raise StoreError(
                    f"the backup holds {needed_bytes:,} bytes, and the NATS account has room for {room:,}"
                )
        closed = [log for log, info in self._found.items() if _mark_of(info) is None]
        for log in closed:
            config = self._found[log]["config"]
            metadata = config.get("metadata", {}) | {RESTORE_MARK: _CLOSED}
            await self._update(config | {"subjects": [config["name"]], "metadata": metadata})
        try:
            await self._look(replace)  # input may have come in between
        except GuildHasData:
            for log in closed:
                await self._reopen(self._found[log]["config"])
            raise
        await self._send_workers_away()

    async def replace_streams(self, first_message: int, last_revision: int) -> dict[LogName, Loader]:
        """One at a time, so that some stream always has the mark."""
        # Whoever remembers a revision of the old buckets finds all the restored records after it. Packed
        # records keep the backup's, which a faster clock may have given them.
        revisions = [each["state"]["last_seq"] + 1 for each in self._found.values()]
        first_revision, loaders = max([time.time_ns() // 1000, last_revision + 1, *revisions]), {}
        for log, (stream, prefix) in self._logs.items():
            first = first_message if log == "messages" else first_revision
            entrance = f"guildry-restore.{self._id}.{log}."
            config = self._usual[stream.name] | {
                "subjects": [f"{entrance}>"],
                "subject_transform": {"src": f"{entrance}>", "dest": f"{prefix}>"},
                "first_seq": first,
                "storage": "file",
                "num_replicas": self._replicas,
                "allow_atomic": True,
                "metadata": {STAMP: str(time.time()), RESTORE_MARK: self._id},
            }
            await self._delete(stream.name)
            made = await self._bus.api(f"STREAM.CREATE.{stream.name}", config)
            if log == "messages":
                await lift_consumer_limit(self._bus, made["config"])
            loaders[log] = Loader(self._store, stream, entrance, prefix, first - 1)
        for stream in (self._store.objects, self._store.files.stream):
            await self._delete(stream.name)
        return loaders

    async def release(self) -> None:
        """Messages last, since new input is refused until then."""
        # A gateway outlives a restore, and what it knows of the packed runs decides whether an id is new.
        self._store.announce_replacement()
        await asyncio.sleep(_HEARING_S)
        for stream, _ in reversed(self._logs.values()):
            info = await self._bus.api(f"STREAM.INFO.{stream.name}")
            if _mark_of(info) != self._id:
                raise StoreError("another restore has taken over the guild")
            await self._reopen(info["config"])
        self._store.notify(f"{self._store.names.notices}.{RESTORED}")
        await self._store.stamps()  # its answer shows that the notice was sent

    async def abandon(self) -> None:
        """Leaves no guild, unless another restore has taken it over."""
        await self._look(replace=True)
        if {_mark_of(each) for each in self._found.values()} <= {self._id, _CLOSED, None}:
            await self._store.delete()

    @property
    def _replicas(self) -> int:
        return max((each["config"]["num_replicas"] for each in self._found.values()), default=1)

    async def _look(self, replace: bool) -> None:
        self._found = {}
        for log, (stream, _) in self._logs.items():
            with contextlib.suppress(GuildMissing):
                self._found[log] = await self._bus.api(f"STREAM.INFO.{stream.name}")
        is_unfinished = any(_mark_of(each) not in (None, _CLOSED) for each in self._found.values())
        if not (replace or is_unfinished) and (kinds := await self._kinds_of_data()):
            names = self._store.names
            raise GuildHasData(
                f"guild {names.name!r} in namespace {names.namespace!r} already has data ({', '.join(kinds)})"
            )

    async def _kinds_of_data(self) -> list[str]:
        """A guild that was only provisioned has nothing but records that belong to no run."""
        kinds: list[str] = [
            log for log, info in self._found.items() if log != "runs" and info["state"]["messages"]
        ]
        if "runs" in self._found:
            records, prefix = self._logs["runs"]
            async for entry in records.scan(f"{prefix}>", resolve=False):
                kind, run, *_ = entry.subject.removeprefix(prefix).split(".")
                if run != "=" or kind == "signal":
                    kinds.append("signals" if run == "=" else "runs")
                    break
        return kinds + (["files"] if await anext(self._store.files.list(), None) else [])

    async def _send_workers_away(self) -> None:
        """What they hold in memory is the old guild's. Each listens until it has seen the mark and ended."""
        nobody_listens = asyncio.Event()

        def on_answer(answer: Received) -> None:
            if (answer.headers or {}).get("Status") == "503":
                nobody_listens.set()

        subscription = await self._bus.subscribe(inbox := self._bus.new_inbox(), on_answer)
        until = time.monotonic() + WORKERS_LOOK_S + 5  # a worker that missed the notice has polled by then
        while not nobody_listens.is_set() and time.monotonic() < until:
            self._bus.send(f"{self._store.names.notices}.{RESTORING}", reply=inbox)
            await asyncio.sleep(0.05)
        await self._bus.unsubscribe(subscription)

    async def _reopen(self, config: JsonDict) -> None:
        metadata = {key: text for key, text in config["metadata"].items() if key != RESTORE_MARK}
        subjects = self._usual[config["name"]]["subjects"]
        await self._update(config | {"subjects": subjects, "subject_transform": None, "metadata": metadata})

    async def _update(self, config: JsonDict) -> None:
        await self._bus.api(f"STREAM.UPDATE.{config['name']}", config)

    async def _delete(self, stream: str) -> None:
        with contextlib.suppress(GuildMissing):
            await self._bus.api(f"STREAM.DELETE.{stream}")


def _mark_of(info: JsonDict) -> str | None:
    mark: str | None = info["config"].get("metadata", {}).get(RESTORE_MARK)
    return mark
