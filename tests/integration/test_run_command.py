import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from guildry.durable.provision import provision
from guildry.local.data_dir import DataDir
from guildry.local.server import NatsServer
from guildry.runs.client import GuildClient
from guildry.spec import GuildSpec
from guildry.stores.nats.connection import Bus
from guildry.stores.nats.store import open_guild
from tests.support.commands import guildry, guildry_async, is_alive, started, write_guild
from tests.support.guild import eventually

TRIAGE = Path(__file__).parents[2] / "examples/triage"


def one_agent(script, **settings):
    agent = {"name": "only", "subscribe": ["in"], "publish": ["out"], "python_script": script, **settings}
    return {"entry": "in", "exit": ["out"], "agents": [agent]}


ECHO = one_agent("def handle(payload): return {}")


def test_the_demo():
    done = guildry("run", TRIAGE / "guild.yaml", "--input-file", TRIAGE / "tickets.jsonl")
    assert (done.status, done.stderr) == (0, "")
    assert list(done.lines[0]) == ["run_id", "status", "output", "error", "usage"]
    assert [(line["output"]["team"], line["output"]["priority"]) for line in done.lines] == [
        ("billing", "normal"),
        ("engineering", "high"),
        ("accounts", "normal"),
        ("security", "high"),
        ("general", "low"),
        ("billing", "normal"),
    ]
    assert done.lines[0]["output"]["summary"] == "My card [card] was charged twice. Please refund one."


def test_the_demo_says_that_a_ticket_has_no_text():
    done = guildry("run", TRIAGE / "guild.yaml", "--input", '[{"TEXT": "hi"}, {"text": null}, {"text": " "}]')
    causes = [line["error"]["message"] for line in done.lines]
    assert causes == [
        f"the ticket has no text in `text`. Its fields are: {name}" for name in ("TEXT", "text", "text")
    ]


def test_each_input_gets_its_line_in_order_whatever_befalls_it(tmp_path):
    script = """
import asyncio
last_came = asyncio.Event()
async def handle(payload):
    print("a user's print")
    if payload["n"] == 0:
        await last_came.wait()
    if payload["n"] == 599:
        last_came.set()
    return {"inverse": 1 / (payload["n"] - 1)}
"""
    lines = [json.dumps({"n": n}) for n in range(600)]
    lines[2], lines[3], lines[5] = '{"n": ', '{"m": 3}', lines[4]
    manifest = write_guild(tmp_path / "guild.yaml", one_agent(script))
    done = guildry("run", manifest, "--input-file", "-", "--id-field", "n", stdin="\n".join(lines).encode())
    assert done.status == 2
    assert [line["output"] and line["output"]["n"] for line in done.lines] == [
        0,
        None,
        None,
        None,
        4,
        4,
        *range(6, 600),
    ]
    assert done.lines[1]["error"] == {
        "type": "ZeroDivisionError",
        "message": "division by zero",
        "agent": "only",
    }
    assert done.lines[2]["error"]["message"].startswith("<stdin>:3: not valid JSON")
    assert done.lines[4] == done.lines[5]
    assert "<stdin>:4: --id-field 'n' is not among this input's fields: m" in done.stderr
    assert "a user's print" in done.stderr


def test_workers_get_the_manifests_code_and_environment(tmp_path):
    script = """
import os, beside, tools.inline
def handle(payload):
    return {"code": [beside.X, tools.inline.X], **{name: os.environ.get(name) for name in payload["read"]}}
"""
    (tmp_path / "beside.py").write_text("X = 'beside'")
    env = [
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "api"}}},
        {"name": "SHELLS", "valueFrom": {"secretKeyRef": {"name": "only-in-the-cluster", "key": "k"}}},
        {"name": "BOTH", "value": "$(CM_LEVEL)/$(KEY)/$$(KEY)/$(UNKNOWN)"},
    ]
    spec = one_agent(script, env=env, preserve_input=False) | {
        "code": {"tools/inline.py": "X = 'inline'"},
        "envFrom": [{"prefix": "CM_", "configMapRef": {"name": "settings"}}],
    }
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "data": {"api": "czNjcmV0"}}
    settings = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "settings"},
        "data": {"LEVEL": "3"},
    }
    manifest = write_guild(tmp_path / "guild.yaml", spec, secret, settings)
    arguments = "run", manifest, "--input", '{"read": ["KEY", "SHELLS", "BOTH"]}'
    assert guildry(*arguments, env={"SHELLS": "mine", "KEY": "shadowed"}).lines[0]["output"] == {
        "code": ["beside", "inline"],
        "KEY": "s3cret",
        "SHELLS": "mine",
        "BOTH": "3/s3cret/$(KEY)/$(UNKNOWN)",
    }
    refused = guildry(*arguments)
    assert refused.status == 2
    assert "set SHELLS in the shell" in refused.stderr


def test_messages_shows_a_run_that_never_reaches_its_exit(tmp_path):
    manifest = write_guild(
        tmp_path / "guild.yaml", one_agent("def handle(payload): return {'b': 2}", publish=["lost"])
    )
    done = guildry(
        "run", manifest, "--input", '{"a": 1}', "--messages", "--to", "only", "--format", "my.Format"
    )
    first, second = done.lines
    assert done.status == 0
    assert first == {
        "id": first["id"],
        "run_id": second["run_id"],
        "sender": "client",
        "topic": "in",
        "format": "my.Format",
        "payload": {"a": 1},
        "recipient_list": ["only"],
        "priority": "NORMAL",
        "process_status": None,
        "forwarded": False,
    }
    assert (second["sender"], second["topic"], second["payload"]) == ("only", "lost", {"a": 1, "b": 2})
    late = guildry("run", manifest, "--input", "{}", "--timeout", "0.5")
    assert (late.status, late.lines[0]["error"]["type"]) == (1, "DeadlineExceeded")


def test_plain_events_are_all_handled_in_order_before_run_ends(tmp_path):
    script = "def handle(payload, state): state.setdefault('seen', []).append(payload['n'])"
    manifest = write_guild(tmp_path / "guild.yaml", one_agent(script, ordered=True) | {"exit": None})
    (tmp_path / "in.csv").write_text("n\n" + "\n".join(map(str, range(50))))
    done = guildry("run", manifest, "--input-file", tmp_path / "in.csv", "--data-dir", tmp_path / "data")
    assert (done.status, [line["status"] for line in done.lines]) == (0, ["accepted"] * 50)
    state = guildry("state", "get", "only", "--data-dir", tmp_path / "data")
    assert state.lines == [{"seen": [str(n) for n in range(50)]}]


def test_large_rows_keep_their_place_among_those_of_their_key(tmp_path):
    script = "def handle(payload, state):\n    state['n'] = state.get('n', -1) + 1\n    return dict(state)"
    spec = one_agent(script, state_key="payload.key", preserve_input=False)
    rows = [{"key": "k", "text": "x" * (700_000 if n % 5 == 1 else 1)} for n in range(12)]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    done = guildry("run", write_guild(tmp_path / "guild.yaml", spec), "--input-file", tmp_path / "in.json")
    assert [line["output"]["n"] for line in done.lines] == list(range(12))


def test_a_plain_event_that_fails_sets_the_exit_status_of_that_command_only(tmp_path):
    def run(inputs, **settings):
        spec = one_agent("def handle(payload): return {'r': 1 / payload['n']}", max_retries=0, **settings)
        manifest = write_guild(tmp_path / "guild.yaml", spec | {"exit": None})
        return guildry("run", manifest, "--data-dir", tmp_path / "data", "--input", inputs)

    failed = run('[{"n": 0}, {"n": 1}]')
    assert (failed.status, [line["status"] for line in failed.lines]) == (1, ["accepted"] * 2)
    assert "1 message(s) failed and became dead letters" in failed.stderr
    assert run('{"n": 1}').status == 0
    assert run('{"n": 0}', on_failure="continue").status == 0


def test_a_plain_event_fails_only_where_a_run_would_have(tmp_path):
    def status(*agents):
        spec = {"entry": "in", "guardrail": {"max_cycles": 2}, "agents": list(agents)}
        return guildry("run", write_guild(tmp_path / "guild.yaml", spec), "--input", "{}").status

    catches = """
async def handle(payload, ctx):
    try:
        await ctx.call("broken", {})
    except Exception:
        pass
"""
    broken = {"name": "broken", "subscribe": ["unused"], "python_script": "def handle(payload): 1 / 0"}
    caller = {"name": "caller", "subscribe": ["in"], "python_script": catches}
    assert status(caller, broken | {"max_retries": 0}) == 0
    ping = {"name": "ping", "subscribe": ["in"], "publish": ["back"], "on_failure": "continue"}
    assert status(ping, ping | {"name": "pong", "subscribe": ["back"], "publish": ["in"]}) == 1


@pytest.mark.parametrize(
    ("spec", "arguments", "cause"),
    [
        (ECHO, [], "give either --input"),
        (ECHO, ["--input", "{oops}"], "--input: not valid JSON"),
        (ECHO, ["--input-file", "absent.csv"], "can't read absent.csv: No such file"),
        (ECHO, ["--input", "{}", "--topic", "a.*"], "--topic:"),
        (ECHO, ["--input", "{}", "--topic", "elsewhere"], "no agent hears 'elsewhere'. They hear: in."),
        (ECHO, ["--input", "{}", "--data-dir", "guild.yaml"], "can't keep data in guild.yaml"),
        ({"agents": ECHO["agents"]}, ["--input", "{}"], "no agent hears the entry, 'default_topic'"),
        (ECHO | {"entyr": "in"}, ["--input", "{}"], "guild.yaml:1:"),
        (one_agent("import absent\ndef handle(payload): ..."), ["--input", "{}"], "No module named 'absent'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_usage_names_its_cause(tmp_path, spec, arguments, cause):
    write_guild(tmp_path / "guild.yaml", spec)
    done = guildry("run", "guild.yaml", *arguments, cwd=tmp_path)
    assert (done.status, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "guildry/cli" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_no_process_or_folder_outlives_run(tmp_path, number):
    script = "import subprocess\nhelper = subprocess.Popen(['sleep', '600'])\ndef handle(payload): return {}"
    manifest, scratch = write_guild(tmp_path / "guild.yaml", one_agent(script)), tmp_path / "tmp"
    scratch.mkdir()
    environment = {"TMPDIR": str(scratch)}
    with started("run", manifest, "--input-file", "-", env=environment, stderr=subprocess.PIPE) as run:
        assert ask(run, {})["status"] == "completed"
        family = psutil.Process(run.pid).children(recursive=True)
        assert {"sleep", "nats-server"} <= {process.name() for process in family}
        os.killpg(run.pid, number) if number == signal.SIGINT else run.kill()
        assert run.wait() == (130 if number == signal.SIGINT else -9)
        await eventually(lambda: not any(map(is_alive, family)) and not any(scratch.iterdir()))
        assert run.stderr.read() == b""


def ask(run, payload):
    run.stdin.write(json.dumps(payload).encode() + b"\n")
    run.stdin.flush()
    return json.loads(run.stdout.readline())


def test_a_live_data_dir_is_locked_reachable_and_kept_alive(tmp_path):
    script = "def handle(payload, state):\n  state['n'] = state.get('n', 0) + 1\n  return state"
    manifest, data = write_guild(tmp_path / "guild.yaml", one_agent(script)), tmp_path / "data"
    with started("run", manifest, "--input-file", "-", "--data-dir", data) as run:
        assert ask(run, {})["output"] == {"n": 1}
        second = guildry("run", manifest, "--input", "{}", "--data-dir", data)
        assert second.status == 2
        assert f"is in use by process {run.pid}" in second.stderr
        assert guildry("send", "test", "--input", "{}", "--data-dir", data).lines[0]["output"] == {"n": 2}
        for child in psutil.Process(run.pid).children():
            if child.name() != "sh":
                child.kill()
        assert ask(run, {})["output"] == {"n": 3}
        run.stdin.close()
        assert run.wait() == 0
    assert "no guild is running" in guildry("send", "test", "--input", "{}", "--data-dir", data).stderr


async def test_send_prints_only_its_own_messages_and_shows_a_bar_on_a_terminal(start_guild, tmp_path):
    guild = await start_guild(ECHO)
    await guild.run({"from": "another client"})
    send = "send", guild.store.name, "--nats-url", guild.url
    done = await guildry_async(*send, "--input", '{"n": 1}', "--messages")
    assert [(line["topic"], line["payload"]) for line in done.lines] == [("in", {"n": 1}), ("out", {"n": 1})]

    (tmp_path / "in.json").write_text("[{}, {}, {}]")
    screen, terminal = pty.openpty()
    environment = {"TERM": "xterm"}
    with started(*send, "--input-file", tmp_path / "in.json", stderr=terminal, env=environment) as process:
        await eventually(lambda: process.poll() is not None)
        assert [json.loads(line)["status"] for line in process.stdout] == ["completed"] * 3
    assert b"3/3" in os.read(screen, 2**16)
    os.close(screen)
    os.close(terminal)


def test_a_nats_url_may_be_a_websocket_and_hold_any_password(tmp_path):
    (tmp_path / "nats.conf").write_text("websocket {host: 127.0.0.1, port: -1, no_tls: true}")
    flags = "--config", str(tmp_path / "nats.conf"), "--user", "me", "--pass", "p@ss/w,rd"
    with NatsServer(tmp_path, extra_args=flags):
        (url,) = json.loads(next(tmp_path.glob("*.ports")).read_text())["websocket"]
        done = guildry("runs", "list", "--nats-url", url.replace("://", "://me:p%40ss%2Fw%2Crd@"))
    assert (done.status, done.stderr) == (2, "error: there is no guild here.\n")


def test_send_without_a_kubeconfig_says_what_to_do(tmp_path):
    done = guildry("send", "triage", "--input", "{}", env={"KUBECONFIG": str(tmp_path / "absent")})
    assert done.status == 2
    assert "can't use the kubeconfig" in done.stderr


@pytest.mark.parametrize(
    ("fields", "has_rich"),
    [
        ({"python_script": "import json\ndef handle(payload): pass"}, False),
        ({"python_script": "import structlog\ndef handle(payload): pass"}, True),
        ({"class_name": "absent.Agent"}, True),
    ],
)
def test_a_worker_imports_nothing_that_only_other_commands_need(tmp_path, fields, has_rich):
    config = {"namespace": "n", "guild": "g", "settings": {}, "agent": {"name": "a", **fields}}
    (tmp_path / "config").write_text(json.dumps(config))
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
        "from guildry.cli.app import main; main()"
    )
    command = [sys.executable, "-c", code, "worker", "--config", tmp_path / "config", "--nats-url", ":0"]
    modules = subprocess.run(command, capture_output=True, text=True).stdout.split()
    assert "guildry.worker.main" in modules
    assert not {"kubernetes", "ruamel.yaml", "pydantic_ai", "guildry.local", "aiohttp"} & set(modules)
    assert ("rich" in modules) == has_rich


async def test_the_time_for_which_a_data_folder_was_stopped_does_not_fail_its_runs(tmp_path):
    spec = {
        "entry": "in",
        "exit": ["out"],
        "agents": [{"name": "a", "subscribe": ["in"], "publish": ["out"]}],
    }
    manifest, data = write_guild(tmp_path / "guild.yaml", spec), tmp_path / "data"
    async with DataDir(data).serve() as server:
        bus = await Bus.connect(server.url)
        store = open_guild(bus, "default", "test")
        await provision(store, GuildSpec.model_validate(spec))
        client = await GuildClient.open(store)
        yesterday = mock.Mock(time=lambda: time.time() - 86_400)
        with (
            mock.patch("guildry.durable.clock.now", yesterday.time),
            mock.patch("guildry.stores.nats.wire.time", yesterday),
        ):
            run_id = await client.submit({"id": 1}, key="1")
        await store.runs.launch((await store.runs.record(run_id)).input)
        await client.close()
        await bus.close()

    done = await guildry_async(
        "run", manifest, "--input", '{"id": 1}', "--id-field", "id", "--data-dir", data
    )
    assert [(line["run_id"], line["status"]) for line in done.lines] == [(run_id, "completed")]
