"""Runs the manual's shell examples as they are written, on the test cluster."""

import contextlib
import json
import tempfile

from tests.e2e.cluster import ROOT, kubectl, run
from tests.support import manual


def example(page, holding):
    (block,) = [each for each in manual.blocks(page, "sh") if holding in each]
    return block


def follow(lines, namespace, replacing=None, cwd=ROOT):
    """Returns what they print. `replacing` gives the placeholders their values."""
    for placeholder, value in (replacing or {}).items():
        assert placeholder in lines
        lines = lines.replace(placeholder, value)
    with _kubeconfig_in(namespace) as path:
        shell = ("bash", "-euo", "pipefail", "-c", lines)
        return run("env", f"KUBECONFIG={path}", *shell, cwd=cwd).stdout


@contextlib.contextmanager
def _kubeconfig_in(namespace):
    config = json.loads(kubectl("config", "view", "--raw", "--minify", "--flatten", "-o", "json"))
    config["contexts"][0]["context"]["namespace"] = namespace.name
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(config, file)
        file.flush()
        yield file.name
