"""Feeds a guild its inputs and prints what comes of them: the part that `run` and `send` share."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from guildry.cli.inputs import BadInput, FileInput, Input
from guildry.cli.output_dir import prepare_folder, save_file
from guildry.cli.progress import Display, open_display
from guildry.cli.source import Source
from guildry.cli.standstill import explain_standstill
from guildry.cli.terminal import BAD_USAGE, SOME_FAILED, UsageError
from guildry.cli.window import Window
from guildry.core.message import JsonDict, Message
from guildry.core.records import RunError
from guildry.durable.errors import NotStoring
from guildry.durable.files import FileMissing, InvalidFile, files_in, is_file, put_file
from guildry.durable.store import LARGEST_INLINE_BYTES
from guildry.runs.client import GuildClient, GuildFull, InputRefused, KeyReused, RunResult
from guildry.spec.topics import check_topic
from guildry.util.collector import collect_less_often

_SUBMITTING_AT_ONCE = 256
# Results that may wait behind a slow one, for each run that may be open.
_HELD_BACK = 8
_QUIET_S = 5.0
_POLL_S = 0.1


@dataclass(frozen=True)
class BatchOptions:
    id_field: str | None
    topic: str | None
    format: str
    to: Sequence[str]
    messages: bool
    timeout_s: float | None
    output_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.timeout_s is not None and not 0 < self.timeout_s < float("inf"):
            raise UsageError("--timeout must be a number of seconds above 0")
        if not self.format.strip():
            raise UsageError("--format is empty. Name a format, or leave the flag out.")
        try:
            if self.topic is not None:
                check_topic(self.topic)
        except ValueError as error:
            raise UsageError(f"--topic: {error}") from None
        if self.output_dir is not None:
            if self.messages:
                raise UsageError("--output-dir saves the files of results, and --messages waits for none")
            prepare_folder(self.output_dir)


class _NoRoom(BadInput):
    """A good file, which the guild could not store."""


def message_line(message: Message) -> JsonDict:
    return {
        "id": message.id,
        "run_id": message.run_id,
        "sender": message.sender.name,
        "topic": message.topic_published_to,
        "format": message.format,
        "payload": message.payload,
        "recipient_list": [tag.name or tag.id for tag in message.recipient_list],
        "priority": message.priority.name,
        "process_status": message.process_status,
        "forwarded": message.forward_header is not None,
    }


class Batch:
    """`window` bounds the open runs, so memory stays flat and later deadlines start later.
    `own_since` is for a caller that runs the guild itself: the position at which it started."""

    def __init__(
        self,
        client: GuildClient,
        source: Source,
        options: BatchOptions,
        window: Window,
        own_since: int | None = None,
    ) -> None:
        self._client = client
        self._source = source
        self._options = options
        self._own_since = own_since
        self._window = window
        self._submitting = asyncio.Semaphore(_SUBMITTING_AT_ONCE)
        self._is_ordered = False
        self._in_order: asyncio.Queue[asyncio.Task[JsonDict] | None] = asyncio.Queue(window.most * _HELD_BACK)
        self._display = Display()
        self._recipients: list[str] = []
        self._run_ids: set[str] = set()  # only with --messages
        self._waiting: Counter[str] = Counter()  # for their results; two inputs may have one run
        self._done = self._failed = self._status = 0

    async def run(self) -> int:
        """Returns the exit status."""
        await self._check_destination()
        queues = await self._client.store.backend.queues()
        self._is_ordered = any(queue.config.one_at_a_time for queue in queues)
        since = await self._client.position() if self._own_since is None else self._own_since
        finished = asyncio.Event()
        collect_less_often()
        with open_display(self._source.count) as self._display:
            async with asyncio.TaskGroup() as tasks:
                if self._options.messages:
                    tasks.create_task(self._print_messages(since, finished))
                tasks.create_task(self._feed(tasks))
                watching = tasks.create_task(self._explain_a_standstill())
                await self._print_results()
                watching.cancel()
                if self._options.messages or self._own_since is not None:
                    await self._until_idle()
                finished.set()
            for run_id in self._run_ids:
                outcome = await self._client.store.runs.outcome(run_id)
                self._failed += outcome is not None and outcome.status in ("failed", "cancelled")
        if self._failed:
            self._display.note(f"{self._failed} of {self._done} failed")
        elif not (self._done or self._status or self._source.is_absent):
            self._display.note(f"{self._source.name} holds no inputs")
        return max(self._status, SOME_FAILED if self._failed else 0)

    async def _print_results(self) -> None:
        """Those that are ready go out in one write, before any wait."""
        ready: list[JsonDict] = []
        folder = self._options.output_dir
        try:
            while (following := await self._in_order.get()) is not None:
                if not following.done():
                    self._print(ready)
                line = await following
                if folder is not None:
                    line["files"] = await self._save_files(line, folder)
                ready.append(line)
                if self._in_order.empty() or folder is not None:
                    self._print(ready)
        finally:
            self._print(ready)

    def _print(self, results: list[JsonDict]) -> None:
        lines, results[:] = [*results], []
        if lines and not self._options.messages:
            self._display.output(*lines)

    async def _check_destination(self) -> None:
        store, options = self._client.store, self._options
        if options.output_dir is not None and self._client.settings.exit is None:
            raise UsageError("--output-dir saves the files of results, and a guild without `exit` has none")
        agents = await store.agents()
        names = {agent.id: agent.name for agent in agents} | {agent.name: agent.name for agent in agents}
        for wanted in options.to:
            if wanted not in names:
                known = ", ".join(sorted(agent.name for agent in agents))
                raise UsageError(f"--to: the guild has no agent {wanted!r}. It has: {known}.")
            self._recipients.append(names[wanted])
        topic = options.topic or self._client.settings.entry
        if not (options.messages or self._source.is_absent or await store.listeners(topic)):
            heard = ", ".join(sorted({each for agent in agents for each in agent.topics_heard})) or "nothing"
            if options.topic is not None:
                raise UsageError(f"--topic: no agent hears {topic!r}. They hear: {heard}.")
            raise UsageError(
                f"no agent hears the entry, {topic!r}. Set `entry` or --topic. They hear: {heard}."
            )

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        try:
            async for read in self._source:
                await self._window.enter()
                item = await self._upload(read) if isinstance(read, FileInput) else read
                places = _SUBMITTING_AT_ONCE if self._goes_alone(item) else 1
                for _ in range(places):
                    await self._submitting.acquire()
                await self._in_order.put(tasks.create_task(self._follow([item], places)))
        except UsageError as error:  # what was sent before it still gets its result
            self._display.note(f"error: {error}")
            self._status = BAD_USAGE
        await self._in_order.put(None)

    async def _upload(self, item: FileInput) -> Input | BadInput:
        try:
            return Input(
                item.line, {"file": await put_file(self._client.store.backend, item.path, item.name)}
            )
        except InvalidFile as error:
            return BadInput(item.line, str(error))
        except OSError as error:
            return BadInput(item.line, f"can't read {item.name!r}: {error.strerror}")
        except NotStoring as error:
            return _NoRoom(item.line, f"{item.name!r} was not sent: {error}")

    async def _save_files(self, line: JsonDict, folder: Path) -> list[str]:
        paths = []
        for file in files_in(line["output"]):
            try:
                paths.append(str(await save_file(self._client.store.backend, file, folder)))
            except (FileMissing, OSError) as error:
                self._display.note(f"error: run {line['run_id']}: can't save {file.name!r}: {error}")
                self._status = max(self._status, SOME_FAILED)
        return list(dict.fromkeys(paths))

    def _goes_alone(self, item: Input | BadInput) -> bool:
        """Inputs are stored in their order. A large one takes more steps, so later ones would pass it."""
        return self._is_ordered or (isinstance(item, Input) and item.size > LARGEST_INLINE_BYTES // 2)

    async def _follow(self, unsent: list[Input | BadInput], places: int) -> JsonDict:
        """The input comes in a list so that its payload can be let go once it is stored."""
        number = unsent[0].line
        try:
            run_id = await self._submit(unsent.pop(), places)
        except InputRefused as refusal:
            line = self._refused(number, refusal)
        else:
            line = (await self._result(run_id)).to_dict()
        self._window.leave()
        self._done += 1
        self._failed += line["status"] in ("failed", "cancelled")
        self._display.advance(self._failed)
        return line

    async def _submit(self, item: Input | BadInput, places: int) -> str:
        options = self._options
        try:
            if isinstance(item, BadInput):
                raise (GuildFull if isinstance(item, _NoRoom) else InputRefused)(item.problem)
            key = None if options.id_field is None else _key_of(item.payload, options.id_field)
            return await self._client.submit(
                item.payload, options.topic, options.format, self._recipients, key, options.timeout_s
            )
        except KeyReused as reused:
            if reused.differing == [f"payload.{options.id_field}"]:  # 7 and "7"
                return reused.run_id
            raise
        finally:
            for _ in range(places):
                self._submitting.release()

    async def _result(self, run_id: str) -> RunResult:
        if self._options.messages:
            self._run_ids.add(run_id)
            return RunResult(run_id, "accepted")
        self._waiting[run_id] += 1
        result = await self._client.result(run_id)
        self._waiting[run_id] -= 1
        if not self._waiting[run_id]:
            del self._waiting[run_id]
        return result

    def _refused(self, number: int, refusal: InputRefused) -> JsonDict:
        """It gets a line too, so that the nth result is always that of the nth input."""
        text, full = self._source.locate(number, str(refusal)), isinstance(refusal, GuildFull)
        self._display.note(f"error: {text}")
        self._status = max(self._status, SOME_FAILED if full else BAD_USAGE)
        kind = "GuildFull" if full else "KeyReused" if isinstance(refusal, KeyReused) else "InvalidInput"
        error = RunError(kind, text)
        return RunResult("", "failed", error=error).to_dict() | {"run_id": None}

    async def _until_idle(self) -> None:
        """Plain events and the side branches of completed runs are still being handled."""
        client, position = self._client, -1
        patience_s = self._options.timeout_s or client.settings.run_timeout_s
        # --timeout is a limit. Without it, the wait goes on while there is progress.
        while position != (position := await client.position()):
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(client.until_idle(), patience_s)
            if self._options.timeout_s:
                break
        self._display.note(f"the guild is still busy after {patience_s:g} s; not waiting any longer")
        self._status = max(self._status, SOME_FAILED)
        return None

    async def _print_messages(self, after: int, finished: asyncio.Event) -> None:
        """As they come, since a long batch may outlast their retention."""
        while True:
            last_round = finished.is_set()
            if self._own_since is not None or last_round:  # in a shared guild, all our runs must be known
                async for entry, message in self._client.store.messages.scan(after):
                    after = entry.sequence
                    if message is not None and self._is_ours(message):
                        self._display.output(message_line(message))
            if last_round:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), _POLL_S)

    def _is_ours(self, message: Message) -> bool:
        return self._own_since is not None or (message.run.root_id or message.run_id) in self._run_ids

    async def _explain_a_standstill(self) -> None:
        while True:
            done, waiting = self._done, bool(self._waiting)
            await asyncio.sleep(_QUIET_S)
            if waiting and done == self._done:
                await self._client.until_idle()
                await asyncio.sleep(1)
                if done == self._done:
                    break
        limit_s = self._options.timeout_s or self._client.settings.run_timeout_s
        for note in await explain_standstill(self._client.store, list(self._waiting), limit_s):
            self._display.note(note)


def _key_of(payload: JsonDict, field: str) -> str:
    """A number and its text are the same id, so JSON and CSV agree."""
    if field not in payload:
        fields = ", ".join(list(payload)[:20]) or "none"
        raise InputRefused(f"--id-field {field!r} is not among this input's fields: {fields}")
    if is_file(value := payload[field]):
        return f"{value['name']} {value['digest']}"
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise InputRefused(f"--id-field {field!r} must be text or a number, and not empty")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
