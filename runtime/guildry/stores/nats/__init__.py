"""The store on NATS JetStream. No other package imports nats."""

from guildry.util.imports import import_without

# aiohttp, for WebSockets, adds a fifth to a process's memory and start-up. A ws:// connection supplies it.
import_without("nats", "aiohttp")
