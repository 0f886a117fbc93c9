"""Small guilds for the operator's tests, and ways to look at them."""

import json

from tests.e2e.cluster import eventually, system

API_VERSION = "guildry.dev/v1alpha1"
OPERATOR_PODS = "app.kubernetes.io/component=operator"
COUNTING = """
def handle(payload, state):
    state["n"] = state.get("n", 0) + 1
    return {"count": state["n"]}
"""


def script(*lines, parameters="payload"):
    return f"def handle({parameters}):\n" + "".join(f"    {line}\n" for line in lines)


def agent(name, returns="{}", **fields):
    """Hears `in` and answers on `out`."""
    wiring = {"subscribe": ["in"], "publish": ["out"], "python_script": script(f"return {returns}")}
    return {"name": name, **wiring, **fields}


def guild(name, *agents, **fields):
    spec = {"entry": "in", "exit": ["out"], "agents": list(agents), **fields}
    return {"apiVersion": API_VERSION, "kind": "Guild", "metadata": {"name": name}, "spec": spec}


def standalone(name, guild_name, /, **fields):
    spec = {"guild": guild_name, **fields}
    return {"apiVersion": API_VERSION, "kind": "Agent", "metadata": {"name": name}, "spec": spec}


def secret(name, **values):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}


def condition(resource, kind="Ready"):
    """Fails unless the status is about the present spec."""
    (found,) = [each for each in resource["status"]["conditions"] if each["type"] == kind]
    assert found["observedGeneration"] == resource["metadata"]["generation"]
    assert resource["status"]["observedGeneration"] == resource["metadata"]["generation"]
    return found


def wait_for_reason(namespace, kind, name, reason):
    def seen():
        resource = namespace.get(kind, name) or {}
        assert condition(resource)["reason"] == reason, condition(resource)
        return resource

    return eventually(seen, f"{kind}/{name} to be {reason}")


def pods(namespace, selector="app.kubernetes.io/component=agent"):
    """The agent of each pod that isn't stopping, by the pod's name."""
    return {
        pod["metadata"]["name"]: pod["metadata"]["labels"].get("guildry.dev/agent")
        for pod in namespace.list("pods", selector)
        if "deletionTimestamp" not in pod["metadata"]
    }


def replicas(namespace, deployment):
    return namespace.get("deployment", deployment)["spec"]["replicas"]


def outputs(namespace, guild_name, *inputs):
    results = namespace.send(guild_name, *inputs)
    assert [each["status"] for each in results] == ["completed"] * len(inputs), results
    return [each["output"] for each in results]


def patch(namespace, resource, **spec):
    namespace.kubectl("patch", resource, "--type=merge", "-p", json.dumps({"spec": spec}))


def parse_metrics(page):
    samples = (line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in samples}


def operator_metrics():
    """The leader's /metrics, by sample."""

    def read():
        leader = system.get("lease", "guildry-operator")["spec"]["holderIdentity"]
        page = system.kubectl(
            "get", "--raw", f"/api/v1/namespaces/{system.name}/pods/{leader}:8080/proxy/metrics"
        )
        samples = parse_metrics(page)
        assert samples["guildry_operator_leader"] == 1
        return samples

    return eventually(read, "the leader's metrics")


def restart_operator():
    system.kubectl("delete", "pods", "--selector", OPERATOR_PODS)
    eventually(lambda: operator_metrics()['guildry_operator_reconciles_total{result="ok"}'], "a new leader")
