"""Standard output, as bytes."""

import sys


def write_output(data: bytes) -> None:
    """Under PYTHONUNBUFFERED, as in the image, a signal can cut a write short."""
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[sys.stdout.buffer.write(unwritten) :]
    sys.stdout.buffer.flush()
