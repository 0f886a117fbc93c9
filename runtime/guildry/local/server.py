"""A nats-server with JetStream, on loopback."""

import contextlib
import os
import secrets
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from guildry.local.binary import find_nats_server
from guildry.local.children import Child
from guildry.local.errors import LocalError

__all__ = ["NatsServer", "find_nats_server"]

START_TIMEOUT_S = 300  # a large store is checked before the server listens
STOP_TIMEOUT_S = 15
# Below the ports that systems give to outgoing connections, one of which could take ours during a restart.
_PORTS = range(15000, 30000)


class NatsServer:
    """Picks a free port unless given one, and keeps it through restarts. It dies with this process."""

    def __init__(
        self,
        store_dir: str | os.PathLike[str],
        port: int | None = None,
        extra_args: Sequence[str] = (),
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.store_dir = Path(store_dir).absolute()
        self.port = port
        self.extra_args = tuple(extra_args)
        self.log_file = self.store_dir / "nats-server.log"
        self._pass_fds = tuple(pass_fds)
        self._child: Child | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        if self.port is None:
            raise LocalError("nats-server has not been started")
        return f"nats://127.0.0.1:{self.port}"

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
        self.store_dir.mkdir(parents=True, exist_ok=True)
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
            last_words = "".join(self.log_file.read_text(errors="replace").splitlines(True)[-3:])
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

    def _listens(self, program: Path, port: int) -> bool:
        # The server writes a ports file once it listens. A test connection might reach someone else's.
        for stale in self.store_dir.glob("*.ports"):
            stale.unlink()
        folder = str(self.store_dir)
        command = [str(program), "--jetstream", "--addr", "127.0.0.1", "--port", str(port)]
        command += ["--store_dir", folder, "--ports_file_dir", folder, *self.extra_args]
        with open(self.log_file, "wb") as log:
            self._child = Child(command, stdout=log, stderr=log, pass_fds=self._pass_fds)
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.is_running and time.monotonic() < deadline:
            if any(self.store_dir.glob("*.ports")):
                return True
            time.sleep(0.005)
        return False
