"""Everything that talks to NATS."""

import sys

# nats-py imports aiohttp if it can, for WebSockets, and that is a quarter of a worker's start. It is hidden
# for this one import, and a connection to a ws:// URL supplies it.
if "aiohttp" not in sys.modules:
    sys.modules["aiohttp"] = None  # type: ignore[assignment]
    try:
        import nats  # noqa: F401
    finally:
        del sys.modules["aiohttp"]
