"""Drives the test cluster as a user would: through kubectl, helm and the guildry command."""

import contextlib
import io
import json
import re
import secrets
import subprocess
import time
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/guildry"
RELEASE = "guildry"
SYSTEM = "guildry-system"
PATIENCE_S = 180


def run(*command, stdin=None, check=True, timeout=PATIENCE_S + 150, cwd=None):
    words = [str(each) for each in command]
    done = subprocess.run(words, input=stdin or "", capture_output=True, text=True, timeout=timeout, cwd=cwd)
    assert done.returncode == 0 or not check, f"{' '.join(words)}\n{done.stdout}{done.stderr}"
    return done


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options).stdout


def eventually(condition, what="the condition", timeout=PATIENCE_S):
    """Returns the first true result. A failed assertion or lookup means "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if seen := condition():
                return seen
        except (AssertionError, LookupError) as error:
            seen = error
        assert time.monotonic() < deadline, f"gave up waiting for {what}; last saw {seen!r}"
        time.sleep(0.5)


class Namespace:
    def __init__(self, name):
        self.name = name

    @classmethod
    def create(cls, name=None):
        """Pod Security refuses any pod in it that isn't `restricted`."""
        name = name or f"e2e-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        kubectl("apply", "-f", "-", stdin=json.dumps(manifest))
        return cls(name)

    def kubectl(self, *arguments, **options):
        return kubectl("--namespace", self.name, *arguments, **options)

    def apply(self, *manifests):
        """Each one is a Path, YAML text or a dict."""
        for manifest in manifests:
            if isinstance(manifest, Path):
                manifest = manifest.read_text()
            self.kubectl(
                "apply", "-f", "-", stdin=manifest if isinstance(manifest, str) else json.dumps(manifest)
            )

    def get(self, kind, name):
        """None if it doesn't exist."""
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-o", "json") or "null")

    def list(self, kind, selector=""):
        return json.loads(self.kubectl("get", kind, "--selector", selector, "-o", "json"))["items"]

    def wait_ready(self, *resources):
        """Such as "guild/triage"."""
        self.kubectl("wait", "--for=condition=Ready", f"--timeout={PATIENCE_S}s", *resources)

    def guildry(self, *arguments, **options):
        return run("guildry", *arguments, "-n", self.name, **options)

    def send(self, guild, *inputs, flags=()):
        """The result lines, parsed, of failed runs too."""
        lines = "".join(json.dumps(each) + "\n" for each in inputs)
        done = self.guildry("send", guild, "--input-file", "-", *flags, stdin=lines, check=False)
        assert done.returncode in (0, 1) and done.stdout, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    @contextlib.contextmanager
    def port_forward(self, resource, port):
        """Yields the loopback port."""
        command = ["kubectl", "--namespace", self.name, "port-forward", resource, f":{port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                line = process.stdout.readline()
                found = re.search(r":(\d+) ->", line)
                assert found, f"port-forward printed {line!r}"
                yield int(found[1])
            finally:
                process.kill()

    def describe(self):
        report = io.StringIO()
        report.write(self.kubectl("get", "guilds,agents,deployments,pods,hpa,events", check=False))
        for resource in json.loads(self.kubectl("get", "guilds,agents", "-o", "json"))["items"]:
            YAML().dump({resource["metadata"]["name"]: resource.get("status")}, report)
        for pod in self.kubectl("get", "pods", "-o", "name", check=False).split():
            report.write(self.kubectl("logs", pod, "--prefix", "--tail", 30, check=False))
        return report.getvalue()

    def delete(self, wait=False):
        kubectl("delete", "namespace", self.name, "--ignore-not-found", f"--wait={wait}")


system = Namespace(SYSTEM)


def release_values():
    return json.loads(run("helm", "get", "values", RELEASE, "-n", SYSTEM, "-o", "json").stdout)


def install(values, *flags, chart=CHART, **options):
    command = ("helm", "upgrade", "--install", RELEASE, chart, "-n", SYSTEM, "--values", "-")
    return run(*command, "--wait", "--timeout=5m", *flags, stdin=json.dumps(values), **options)


@contextlib.contextmanager
def upgraded(*settings, chart=CHART):
    """The release with some `--set` values changed, and afterwards as it was."""
    before = release_values()
    try:
        install(before, *(f"--set={each}" for each in settings), chart=chart)
        yield
    finally:
        install(before)
