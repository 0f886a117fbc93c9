"""Moving to TLS and renewing certificates under load, through the runbooks in operations.md."""

import contextlib
import itertools
import json
import os
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

from guildry_operator.certificates import issue
from tests.e2e.cluster import SYSTEM, eventually, install, kubectl, release_values, system, upgraded
from tests.e2e.guilds import COUNTING, agent, guild, pods, script, secret, wait_for_reason
from tests.e2e.manual_lines import example, follow
from tests.e2e.releases import CREDENTIALS, count, counter, secret_values, takes_plaintext, uninstall

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SERVED = "guildry-nats-served"
ISSUED = "guildry-nats-certificate"
NATS_PODS = "app.kubernetes.io/component=nats"
BATCH = 30
ROTATION_S = 420
HOLDING = """
import os, socket, time

def handle(payload):
    open("/tmp/started", "w").close()
    while not os.path.exists("/tmp/go"):
        time.sleep(0.1)
    return {"pod": socket.gethostname()}
"""


def team(*others, **fields):
    slowly = "import time\n" + script("time.sleep(0.2)", "return {}")
    relay = agent("relay", python_script=slowly, publish=["mid"], concurrency=1)
    counting = agent("count", python_script=COUNTING, subscribe=["mid"])
    return guild("team", relay, counting, *others, run_timeout_s=900, **fields)


@contextlib.contextmanager
def under_load(namespace):
    """Input is under way all the while, and at the end each has been counted once."""
    results, stop, numbers = [], threading.Event(), itertools.count()

    def feed():
        while not stop.is_set():
            batch = [{"i": next(numbers)} for _ in range(BATCH)]
            results.extend(namespace.send("team", *batch, flags=["--id-field", "i"]))

    with ThreadPoolExecutor() as pool:
        feeders = [pool.submit(feed) for _ in range(2)]
        try:
            eventually(lambda: namespace.get("guild", "team")["status"]["backlog"], "input to be under way")
            yield
        finally:
            stop.set()
        for feeder in feeders:
            feeder.result()

    sent = next(numbers)
    assert {each["status"] for each in results} == {"completed"}
    assert sorted(each["output"]["i"] for each in results) == list(range(sent))
    assert sorted(each["output"]["count"] for each in results) == list(range(1, sent + 1))
    assert namespace.send("team", {})[0]["output"] == {"count": sent + 1}
    print(f"{sent} inputs were counted once each")


def status():
    return follow(example("operations.md", "dev/status"), system)


def processes(namespace, selector=""):
    listed = namespace.list("pods", selector)
    return {(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in listed}


def wait_until_served(namespace, chain):
    """By every server, to a client that trusts what the namespace does."""

    def presented(pod):
        tls = ssl.create_default_context(cadata=secret_values(namespace, CREDENTIALS)["ca.crt"])
        with (
            system.port_forward(pod, 4222) as port,
            socket.create_connection(("127.0.0.1", port), 30) as plain,
        ):
            plain.recv(65536)
            with tls.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
                return secured.getpeercert(binary_form=True)

    eventually(lambda: secret_values(system, SERVED)["tls.crt"] == chain, "the operator", ROTATION_S)
    # A change to a pod has the kubelet update its volumes now, and not within a minute and a half.
    system.kubectl("annotate", "pods", "--selector", NATS_PODS, "--overwrite", f"test={hash(chain)}")
    for pod in system.kubectl("get", "pods", "--selector", NATS_PODS, "-o", "name").split():
        eventually(lambda pod=pod: presented(pod) == ssl.PEM_cert_to_DER_cert(chain), f"{pod} to reload")


@contextlib.contextmanager
def anew(namespace):
    """Without the release or its certificates. Yields its values, and afterwards installs it again."""

    def remove():
        uninstall()
        system.kubectl("delete", "secrets", SERVED, ISSUED, "--ignore-not-found")

    values = release_values()
    try:
        remove()
        yield values
    finally:
        # A new pod may have got the held message while NATS restarted. It would drain for 15 minutes, and
        # the next test's operator would wait for it.
        for pod in pods(namespace):
            namespace.kubectl("exec", pod, "--", "touch", "/tmp/go", check=False)
        namespace.kubectl("delete", "guilds", "--all", "--cascade=foreground")
        remove()
        system.kubectl(
            "delete", "pvc", *(f"replica-guildry-nats-{n}" for n in range(3)), "--ignore-not-found"
        )
        install(values)


@pytest.mark.parametrize(("servers", "had_tls"), [(1, False), (3, False), (3, True)])
def test_upgrading_from_the_last_release_loses_and_repeats_nothing(namespace, servers, had_tls):
    chart = Path(os.environ["GUILDRY_LAST_RELEASE"])
    assert chart.exists(), "run `hack/cluster last-release` first"
    repository, tag = (chart / "image").read_text().strip().rsplit(":", 1)
    upgrade, wait = example("operations.md", "nats.tls.enabled=true").split("\n", 1)

    with anew(namespace) as values, ThreadPoolExecutor() as pool:
        earlier = values | {"image": {"repository": repository, "tag": tag}}
        install(
            earlier, f"--set=nats.replicas={servers},nats.tls.enabled={str(had_tls).lower()}", chart=chart
        )
        namespace.apply(team(agent("hold", python_script=HOLDING, subscribe=["held"]), gateway={}))
        namespace.wait_ready("guild/team")
        assert takes_plaintext(namespace) != had_tls
        (old_pod,) = [name for name, its_agent in pods(namespace).items() if its_agent == "hold"]
        held = pool.submit(namespace.send, "team", {}, flags=["--topic", "held"])
        eventually(lambda: namespace.kubectl("exec", old_pod, "--", "ls", "/tmp/started"), "the handler")

        with under_load(namespace):
            try:
                image = " --set-string image.repository={repository},image.tag={tag}".format(
                    **values["image"]
                )
                follow(upgrade + image, namespace)
                only_it = f"Waiting for Pod {namespace.name}/{old_pod} to "
                eventually(lambda: status().startswith(only_it), "all other pods to be replaced")
                assert takes_plaintext(namespace) != had_tls
            finally:
                namespace.kubectl("exec", old_pod, "--", "touch", "/tmp/go", check=False)
            assert held.result()[0]["output"] == {"pod": old_pod}, "the handler ran again in a new pod"
            follow(wait, namespace)
            eventually(
                lambda: system.get("statefulset", "guildry-nats")["status"]["readyReplicas"] == servers
            )
            eventually(lambda: not takes_plaintext(namespace), "plaintext to be refused")
            wait_until_served(namespace, secret_values(system, ISSUED)["tls.crt"])

        for pod in system.list("pods", NATS_PODS) if servers > 1 else []:
            with (
                system.port_forward(pod["metadata"]["name"], 6222) as port,
                socket.create_connection(("127.0.0.1", port), 30) as route,
            ):
                route.sendall(b"PING\r\n")
                assert not route.recv(100).startswith(b"INFO"), "a route in plaintext"


def test_turning_tls_on_moves_a_sleeping_old_revision_too(namespace):
    def version(number):
        lines = "await ctx.wait_for('go', key='k')", f"return {{'version': {number}}}"
        code = "async " + script(*lines, parameters="payload, ctx")
        namespace.apply(guild("team", agent("work", python_script=code)))
        wait_for_reason(namespace, "guild", "team", "Available")

    with upgraded("nats.tls.enabled=false"):
        eventually(lambda: system.get("secret", SERVED) is None)
        version(1)
        assert takes_plaintext(namespace)
        sending = "guildry", "send", "team", "--input", '{"id": 1}', "--id-field", "id", "-n", namespace.name
        with subprocess.Popen(sending) as sender:
            try:
                eventually(lambda: '"signal"' in namespace.guildry("runs", "list").stdout, "the run to park")
            finally:
                sender.kill()
        version(2)
        eventually(lambda: namespace.get("guild", "team")["status"]["oldRevisions"], "an old revision")
        follow(example("operations.md", "nats.tls.enabled=true"), namespace)
        namespace.guildry("signal", "go", "--key", "k")
        assert namespace.send("team", {"id": 1}, flags=["--id-field", "id"])[0]["output"]["version"] == 1
        assert not takes_plaintext(namespace)


@pytest.fixture
def busy(namespace):
    namespace.apply(team())
    namespace.wait_ready("guild/team")
    eventually(lambda: status() == "Up to date", timeout=ROTATION_S)
    with under_load(namespace):
        yield namespace


def issued_after(command):
    before = secret_values(system, ISSUED)
    follow(example("operations.md", command), system)
    eventually(lambda: system.get("secret", ISSUED) and secret_values(system, ISSUED) != before, "a new one")
    return secret_values(system, ISSUED)


def test_a_renewal_under_load_restarts_nothing(busy):
    workers, servers = processes(busy), processes(system)
    wait_until_served(busy, issued_after("guildry.dev/renew")["tls.crt"])
    assert processes(system) == servers
    system.kubectl("delete", "pod", "guildry-nats-0")  # so that every client has to verify the new one
    counted = busy.guildry("state", "get", "count").stdout
    eventually(lambda: busy.guildry("state", "get", "count").stdout != counted, "work to go on")
    assert processes(busy) == workers


def test_the_authority_is_replaced_under_load(busy):
    servers, new = processes(system), issued_after(f"delete secret {ISSUED}")
    wait_until_served(busy, new["tls.crt"])
    eventually(lambda: secret_values(busy, CREDENTIALS)["ca.crt"] == new["ca.crt"], timeout=ROTATION_S)
    assert (status(), processes(system)) == ("Up to date", servers)


def test_a_render_applies_with_kubectl_and_follows_a_given_certificate(namespace, tmp_path):
    hosts, command = [f"guildry-nats.{SYSTEM}.svc", "127.0.0.1"], example("kubernetes.md", "helm template")
    first, file = issue(hosts, datetime.now(UTC)), {"values.yaml": str(tmp_path / "values.yaml")}

    def kubectl_it(verb):
        return follow(command, namespace, file | {"kubectl apply -f -": verb})

    with anew(namespace) as values:
        nats = values.get("nats", {}) | {"tls": {"secretName": "given"}}
        own = {"nats": nats, "namespaces": [namespace.name]}
        (tmp_path / "values.yaml").write_text(json.dumps(values | own))
        system.apply(secret("given", **first))
        try:
            follow(command, namespace, file)
            namespace.apply(counter())
            namespace.wait_ready("guild/counter")
            assert count(namespace) == 1 and not takes_plaintext(namespace)
            assert kubectl_it("kubectl diff -f -") == ""

            system.apply(secret("given", **issue(["other"], datetime.now(UTC), first)))
            eventually(lambda: "Secret given can't be used: Hostname mismatch" in status())
            system.apply(secret("given", **(renewed := issue(hosts, datetime.now(UTC), first))))
            wait_until_served(namespace, renewed["tls.crt"])
            assert count(namespace) == 2
        finally:
            listed = kubectl_it("kubectl get --ignore-not-found -o json -f -")
            items = [
                each for each in json.loads(listed)["items"] if each["kind"] != "CustomResourceDefinition"
            ]
            kubectl(
                "delete",
                "--cascade=foreground",
                "-f",
                "-",
                stdin=json.dumps(json.loads(listed) | {"items": items}),
            )
            system.kubectl("delete", "secret", "given")
