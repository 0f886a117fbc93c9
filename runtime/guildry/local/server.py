"""A nats-server with JetStream, on loopback."""

import asyncio
import contextlib
import os
import re
import secrets
import shutil
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

from guildry.local.binary import find_nats_server
from guildry.local.children import Child
from guildry.local.errors import LocalError
from guildry.util.logs import log

__all__ = ["NatsServer", "find_nats_server", "write_private"]

START_TIMEOUT_S = 300  # a large store is checked before the server listens
STOP_TIMEOUT_S = 15
# Below the ports that systems give to outgoing connections, one of which could take ours during a restart.
_PORTS = range(15000, 30000)
_USER = "guildry"
_HEAP_GROWTH_PERCENT = "50"  # between Go's collections, as in the chart. By default the heap doubles.
_WRITE_FAILED = re.compile(r"critical write error|no space left on device|disk quota exceeded", re.IGNORECASE)
_ROOM_BYTES = 2**26  # or a twentieth of a small disk
# Longer than a client takes to see that nothing is stored, for a disk that has room and still refuses.
_BETWEEN_RESTARTS_S = 15


def write_private(path: Path, text: str) -> None:
    """Never seen half written, and never readable by other users."""
    draft = path.with_suffix(".new")
    try:
        draft.unlink(missing_ok=True)
        with open(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "w") as file:
            file.write(text)
        draft.replace(path)
    except OSError as error:
        raise LocalError(f"can't keep data in {path.parent}: {error.strerror}") from None


class NatsServer:
    """Picks a free port unless given one, and keeps it through restarts. It dies with this process."""

    def __init__(
        self,
        store_dir: str | os.PathLike[str],
        port: int | None = None,
        extra_args: Sequence[str] = (),
        pass_fds: Sequence[int] = (),
        config: str = "",
        password: str | None = None,
    ) -> None:
        """`config` is in NATS's own format. A `password` must need no quoting in a URL."""
        self.store_dir = Path(store_dir).absolute()
        self.port = port
        self.extra_args = tuple(extra_args)
        self.log_file = self.store_dir / "nats-server.log"
        self._pass_fds = tuple(pass_fds)
        self._login = f"{_USER}:{password}@" if password else ""
        self._config = config
        if password:
            self._config += f'\nauthorization {{user: {_USER}, password: "{password}"}}\n'
        self._config_file = self.store_dir / "nats-server.conf"
        self._child: Child | None = None
        self._log_reader: threading.Thread | None = None
        self._last_lines: deque[str] = deque(maxlen=3)
        self._write_error: str | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        """It holds the password, so it belongs in no log or command line."""
        if self.port is None:
            raise LocalError("nats-server has not been started")
        return f"nats://{self._login}127.0.0.1:{self.port}"

    @property
    def pid(self) -> int:
        if self._child is None:
            raise LocalError("nats-server is not running")
        return self._child.pid

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.exit_status is None

    def start(self) -> Self:
        """Returns when the server takes connections."""
        if self.is_running:
            return self
        self.kill()
        program = find_nats_server()
        self.store_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A restart writes nothing, since the disk may be full.
        if self._config and not (
            self._config_file.exists() and self._config_file.read_text() == self._config
        ):
            write_private(self._config_file, self._config)
        for _ in range(1 if self.port else 20):
            port = self.port or secrets.choice(_PORTS)
            try:
                if self._listens(program, port):
                    self.port = port
                    return self
            except BaseException:
                self.kill()
                raise
            self.kill()
            last_words = "".join(self._last_lines)
            if "address already in use" not in last_words:
                break
        raise LocalError(f"nats-server did not start:\n{last_words.rstrip()}")

    def stop(self) -> None:
        if self._child is not None:
            self._child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.process.wait(STOP_TIMEOUT_S)
        self.kill()

    def kill(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None
        if self._log_reader is not None:
            self._log_reader.join()

    async def keep_running(self) -> None:
        """Starts the server again when it dies, and when a write has failed: from then on, NATS stores
        nothing in that stream until it is restarted, even if the disk has room again."""
        restarted_at = -float("inf")
        while True:
            await asyncio.sleep(0.1)
            if self._write_error is not None:
                log.error(
                    f"NATS can't write to {self.store_dir}. New input is refused, and accepted work waits, "
                    "until that disk has room",
                    cause=self._write_error,
                )
                await asyncio.sleep(restarted_at + _BETWEEN_RESTARTS_S - time.monotonic())
                while not self._has_room():
                    await asyncio.sleep(0.5)
                log.warning("the disk has room, so nats-server is started again")
                self.stop()
                self.start()
                restarted_at = time.monotonic()
            elif not self.is_running:
                log.warning("nats-server died and is started again")
                self.start()

    def _has_room(self) -> bool:
        try:
            disk = shutil.disk_usage(self.store_dir)
        except FileNotFoundError:
            return True  # the write failed because the folder was deleted
        return disk.free >= min(_ROOM_BYTES, disk.total // 20)

    def _read_log(self, lines: IO[bytes], copy: IO[bytes]) -> None:
        """Through a pipe, because a full disk takes no line that says so."""
        with lines, copy:
            for line in lines:
                self._last_lines.append(text := line.decode(errors="replace"))
                if self._write_error is None and _WRITE_FAILED.search(text):
                    self._write_error = text.rpartition(": ")[2].strip()
                with contextlib.suppress(OSError):
                    copy.write(line)

    def _listens(self, program: Path, port: int) -> bool:
        # The server writes a ports file once it listens. A test connection might reach someone else's.
        for stale in self.store_dir.glob("*.ports"):
            stale.unlink()
        folder = str(self.store_dir)
        command = [str(program), "--jetstream", "--addr", "127.0.0.1", "--port", str(port)]
        command += ["--store_dir", folder, "--ports_file_dir", folder, *self.extra_args]
        command += ["--config", str(self._config_file)] if self._config else []
        self._write_error = None
        self._last_lines.clear()
        self._child = Child(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=self._pass_fds,
            env={"GOGC": _HEAP_GROWTH_PERCENT, **os.environ},
        )
        files = self._child.process.stdout, open(self.log_file, "wb", buffering=0)  # noqa: SIM115
        self._log_reader = threading.Thread(target=self._read_log, args=files, name="nats log", daemon=True)
        self._log_reader.start()
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.is_running and time.monotonic() < deadline:
            if any(self.store_dir.glob("*.ports")):
                return True
            time.sleep(0.005)
        return False
