"""Child processes that can't outlive their parent, however it dies."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any


class Child:
    """Runs in a process group of its own, so Ctrl-C reaches only the parent, which decides the order of
    stopping. The group's leader is a shell that reads a pipe from the parent and kills the group when it
    closes. That also ends a child that is stuck or paused, and whatever the child started."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP; read line; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._watchdog.pid, **options
            )
        except BaseException:
            self._watchdog.communicate()
            raise

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def exit_status(self) -> int | None:
        return self.process.poll()

    def terminate(self) -> None:
        self.process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Ends the whole group and collects it. Also the way to tidy up after the child has exited."""
        if self._watchdog.returncode is None:  # until it is collected, its id can't be reused
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        self.process.kill()
        self.process.wait()
