"""Using Guildry in a program changes nothing that belongs to another package."""

import json
import subprocess
import sys

from guildry.local.server import NatsServer
from tests.support.commands import environment

IMPORT_EVERYTHING_TWICE = """
import importlib, logging, os, pkgutil, signal, sys, warnings

def import_everything():
    import guildry
    for module in pkgutil.walk_packages(guildry.__path__, "guildry."):
        if module.name != "guildry.__main__":
            importlib.import_module(module.name)

def others():
    found = {
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": [logging.root.level, *logging.root.handlers],
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
        "imports": [*sys.path, *sys.meta_path],
    }
    for name, module in list(sys.modules.items()):
        if not name.startswith(("guildry", "__main__")):
            for member, value in list(getattr(module, "__dict__", {}).items()):
                if callable(value) or isinstance(value, type(sys)):
                    found[name, member] = id(value)
                if isinstance(value, type):
                    found[name, member, "methods"] = [id(v) for v in vars(value).values() if callable(v)]
    return found

variables = dict(os.environ)
import_everything()  # loads the other packages, which may do as they like
assert dict(os.environ) == variables
for name in [name for name in sys.modules if name.startswith("guildry")]:
    del sys.modules[name]
before = others()
import_everything()
print([key for key, value in others().items() if before.get(key, value) != value])
"""

OWN_WEBSOCKET = """
import asyncio, sys
import guildry.stores.nats.connection
import nats

async def main():
    client = await nats.connect(sys.argv[1], allow_reconnect=False)
    print(client.is_connected)
    await client.close()

asyncio.run(main())
"""

LAUNCH = """
import structlog
from opentelemetry import trace
from guildry import GuildBuilder
from guildry.util.logs import log
from guildry.spec import AgentSpec

with GuildBuilder("own").add_agent_spec(AgentSpec(name="a")).launch() as guild:
    guild.run({})
log.debug("too fine to show")
log.warning("worth showing")
print(structlog.is_configured(), type(trace.get_tracer_provider()).__name__)
"""


def python(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(variables))
    assert done.returncode == 0, done.stderr
    return done


def test_importing_patches_nothing():
    assert python(IMPORT_EVERYTHING_TWICE).stdout == "[]\n"


def test_a_program_can_use_nats_over_a_websocket_itself(tmp_path):
    with NatsServer(tmp_path, config="websocket {host: 127.0.0.1, port: -1, no_tls: true}") as server:
        (url,) = json.loads(next(server.store_dir.glob("*.ports")).read_text())["websocket"]
        assert python(OWN_WEBSOCKET, url).stdout == "True\n"


def test_launching_logs_and_traces_and_leaves_the_global_settings_to_the_program():
    done = python(LAUNCH, OTEL_TRACES_EXPORTER="console")
    assert done.stdout == "False ProxyTracerProvider\n"
    assert '"name": "send ' in done.stderr
    assert "worth showing" in done.stderr
    assert "too fine" not in done.stderr
