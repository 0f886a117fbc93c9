"""Where the inputs of `run` and `send` come from."""

import asyncio
import contextlib
import io
import itertools
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

import webencodings

from guildry.cli.inputs import BadInput, FileInput, Input, UnreadableFile, read_inputs
from guildry.cli.inputs.folders import list_folder
from guildry.cli.terminal import UsageError, note

_READ_AHEAD = 256  # places, of which an input takes one, and one more for each `_PLACE_BYTES`
_PLACE_BYTES = 2**16
_REFILL = _READ_AHEAD // 2  # waking the thread for each input would cost more than reading it

Item = Input | FileInput | BadInput


class Source:
    """Refuses at once what can be seen to be unusable, so that no guild is started for it."""

    def __init__(
        self,
        texts: Sequence[str],
        paths: Sequence[str],
        encoding: str | None = None,
        sheet: str | None = None,
        optional: bool = False,
    ) -> None:
        self.is_absent = not texts and not paths
        if self.is_absent and not optional:
            raise UsageError("""give either --input '{"text": "..."}' or --input-file FILE""")
        if len(texts) + len(paths) > 1:
            raise UsageError("give one --input or one --input-file. Either may hold a JSON array of inputs.")
        if not paths and (encoding, sheet) != (None, None):
            raise UsageError("--encoding and --sheet describe an --input-file, and none is given")
        if encoding is not None and webencodings.lookup(encoding) is None:
            known = "windows-1252, windows-1251, macintosh, shift_jis, gbk, euc-kr or utf-16le"
            raise UsageError(f"--encoding: {encoding!r} is unknown. Use a name such as {known}.")
        self._encoding, self._sheet = encoding, sheet
        text, path = next(iter(texts), None), next(iter(paths), None)
        self.name = "--input" if path is None else "<stdin>" if path == "-" else path
        self._path = path
        self._is_file = path is not None and path != "-" and os.path.isfile(path)
        self._items: Iterator[Item] = iter(())
        self._files: int | None = None  # how many, in a folder
        if text is not None:
            self._items = iter(self._parse_argument(text))
        elif path is not None and path != "-" and os.path.isdir(path):
            if (encoding, sheet) != (None, None):
                raise UsageError("--encoding and --sheet don't apply to a folder, whose files go as they are")
            listed = list_folder(Path(path))
            self._items, self._files = iter(listed), len(listed)
        elif path is not None:
            self._items = self._read(self._open())
            if self._is_file:
                self._items = itertools.chain(list(itertools.islice(self._items, 1)), self._items)

    def locate(self, line: int, text: str) -> str:
        has_lines = self._path is not None and self._files is None
        return f"{self.name}:{line}: {text}" if has_lines else f"{self.name}: {text}"

    def count(self) -> int | None:
        """Reads a file once more. None for what can't be read twice."""
        if self._is_file:
            with contextlib.suppress(UnreadableFile, UsageError, OSError), self._open() as stream:
                return sum(
                    1 for _ in read_inputs(stream, self.name, encoding=self._encoding, sheet=self._sheet)
                )
        return self._files

    async def __aiter__(self) -> AsyncIterator[Item]:
        # A pipe may block for ever, so a thread that nobody waits for reads it.
        loop, room = asyncio.get_running_loop(), threading.Semaphore(_READ_AHEAD)
        queue: deque[tuple[Item | Exception | None, int]] = deque()
        arrived = asyncio.Event()

        def hand_over(item: Item | Exception | None) -> None:
            size = item.size if isinstance(item, Input) else 0
            for _ in range(places := min(1 + size // _PLACE_BYTES, _REFILL)):
                room.acquire()
            queue.append((item, places))
            if len(queue) == 1:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(arrived.set)

        def read() -> None:
            try:
                for item in self._items:
                    hand_over(item)
            except Exception as error:
                hand_over(error)
            hand_over(None)

        threading.Thread(target=read, name="input", daemon=True).start()
        freed = 0
        while True:
            while not queue:
                await arrived.wait()
                arrived.clear()
            item, places = queue.popleft()
            if (freed := freed + places) >= _REFILL:
                room.release(freed)
                freed = 0
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item

    def _open(self) -> io.BufferedReader:
        try:
            return open(0, "rb", closefd=False) if self._path == "-" else open(self.name, "rb")
        except OSError as error:
            raise UsageError(f"can't read {self.name}: {error.strerror}") from None

    def _read(self, stream: io.BufferedReader, name: str = "") -> Iterator[Input | BadInput]:
        try:
            yield from read_inputs(
                stream,
                name or self.name,
                lambda line, text: note(self.locate(line, text)),
                self._encoding,
                self._sheet,
            )
        except UnreadableFile as error:
            raise UsageError(self.locate(error.line, str(error))) from None

    def _parse_argument(self, text: str) -> list[Input | BadInput]:
        items = list(self._read(io.BufferedReader(io.BytesIO(os.fsencode(text))), "argument.json"))
        for item in items or [BadInput(1, "it holds no JSON object")]:
            if isinstance(item, BadInput):
                hint = " (to read that file, use --input-file)" if os.path.isfile(text) else ""
                raise UsageError(self.locate(item.line, item.problem + hint))
        return items
