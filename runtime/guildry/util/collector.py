"""Python's garbage collector, in the processes that are Guildry's own."""

import gc


def collect_less_often() -> None:
    """For a process that has started up, and now passes many messages."""
    gc.freeze()  # what was imported stays, so the collector needn't keep visiting it
    gc.set_threshold(20_000)  # a pipeline of messages is thousands of objects that are about to die
