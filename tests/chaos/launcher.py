"""A real worker, for storms: `python -m tests.chaos.launcher CONFIG URL [--without-guard]`.

Each time the worker is killed another is forked, which spares a storm a hundred imports. It prints its
process id when it is ready.
"""

import os
import signal
import sys
from pathlib import Path

from guildry.spec import WorkerConfig
from guildry.stores.nats.connection import Bus
from guildry.worker.main import run_worker


def remove_the_guard():
    ask = Bus.ask

    def unguarded(self, subject, body, headers, *rest):
        ask(self, subject, body, "" if subject.startswith("guildry.") else headers, *rest)

    Bus.ask = unguarded


def main(config_file, url, *flags):
    config = WorkerConfig.from_json(Path(config_file).read_text())
    if "--without-guard" in flags:
        remove_the_guard()
    while True:
        if (worker := os.fork()) == 0:
            return run_worker(config, url, on_ready=lambda: os.write(1, b"%d\n" % os.getpid()))
        if os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) != -signal.SIGKILL:
            return "the worker ended by itself"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
