"""Lets a test share objects with the scripts of its in-process workers."""

import textwrap
from types import SimpleNamespace

PROBES = []


def probe(**fields):
    PROBES.append(SimpleNamespace(number=len(PROBES), **fields))
    return PROBES[-1]


def script(shared, body, parameters="payload", is_async=False):
    """A `python_script` whose body knows the probe as `p`."""
    return (
        f"import asyncio, time\nfrom tests.support.probe import PROBES\np = PROBES[{shared.number}]\n"
        f"{'async ' if is_async else ''}def handle({parameters}):\n"
        + textwrap.indent(textwrap.dedent(body), "    ")
    )
