"""The store on NATS JetStream. No other package imports nats."""

import sys

from guildry.util.imports import LazyModule, import_without

# aiohttp, for WebSockets, adds a fifth to a process's memory and start-up. So nats-py gets it at the first
# connection to a ws:// URL, which may be one of the user's own.
import_without("nats", "aiohttp")
if (_transport := vars(sys.modules["nats.aio.transport"]))["aiohttp"] is None:
    _transport.update(aiohttp=LazyModule("aiohttp"), multidict=LazyModule("multidict"))
