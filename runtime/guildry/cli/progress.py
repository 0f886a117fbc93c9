"""The progress bar of a batch. It shows only on a terminal."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from guildry.cli.terminal import note, print_json
from guildry.core.codec import to_json

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class Display:
    """Prints results and notes, above the bar if there is one."""

    def __init__(self, bar: "tuple[Progress, TaskID] | None" = None) -> None:
        self._bar = bar

    def output(self, *values: Any) -> None:
        if self._bar is not None and sys.stdout.isatty():
            self.note("\n".join(to_json(each).decode() for each in values))
        else:
            print_json(*values)

    def note(self, text: str) -> None:
        if self._bar is None:
            note(text)
        else:
            self._bar[0].console.out(text, highlight=False)

    def advance(self, failed_so_far: int) -> None:
        if self._bar is not None:
            failures = f"{failed_so_far} failed" if failed_so_far else ""
            self._bar[0].update(self._bar[1], advance=1, description=failures)


@contextlib.contextmanager
def open_display(count: Callable[[], int | None]) -> Iterator[Display]:
    if not sys.stderr.isatty():
        yield Display()
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", style="red"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=None)
    threading.Thread(target=lambda: bar.update(task, total=count()), name="count", daemon=True).start()
    with bar:
        yield Display((bar, task))
