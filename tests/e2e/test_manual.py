"""The manual's examples that need a cluster, unless the test of a feature follows them."""

import json

import pytest

from tests.e2e.cluster import SYSTEM, eventually, install, kubectl, release_values, run, system
from tests.e2e.guilds import agent, guild, outputs, pods
from tests.e2e.manual_lines import example, follow
from tests.e2e.releases import count, counter
from tests.support import manual


def test_the_tutorial(namespace, tmp_path):
    run("guildry", "init", cwd=tmp_path)
    (tmp_path / "guild.yaml").write_text(manual.manifests("tutorial.md")[0])
    *_, sent, total = [
        follow(line, namespace, cwd=tmp_path) for line in example("tutorial.md", "state get").splitlines()
    ]
    notes = [json.loads(line) for line in (tmp_path / "input.jsonl").read_text().splitlines()]
    assert [json.loads(line)["status"] for line in sent.splitlines()] == ["completed"] * len(notes)
    words = sum(len(note["text"].split()) for note in notes if note["author"] == "ops")
    assert words and f'"words":{words}' in total.replace(" ", "")

    manifest, (policy,) = tmp_path / "guild.yaml", manual.blocks("tutorial.md", "yaml")[1:]
    edited = manifest.read_text().replace(".split()", '.replace("-", " ").split()')
    manifest.write_text(edited.replace("  agents:", f"{policy}  agents:"))
    replayed, *_, ended = [
        follow(line, namespace, cwd=tmp_path)
        for line in example("tutorial.md", "rollout status").splitlines()
    ]
    assert [json.loads(line)["passed"] for line in replayed.splitlines()] == [True] * len(notes)
    assert json.loads(ended)["phase"] == "Promoted"


@pytest.mark.slow
def test_the_operator_page(namespace):
    namespace.apply(*manual.manifests("operator.md"))
    namespace.wait_ready("guild/shout")
    assert outputs(namespace, "shout", {"text": "hi"}) == [{"text": "HI"}]
    namespace.wait_ready("pod", "--all")  # a pod can answer before its node has reported its start
    logs = follow(example("operator.md", "kubectl logs"), namespace)
    assert "[pod/shout-upper-" in logs and '"event": "ready"' in logs


@pytest.mark.slow
def test_embedding_code(namespace, tmp_path):
    doubler = agent("double", "{'n': __import__('helpers').double(payload['n'])}")
    (tmp_path / "guild.yaml").write_text(json.dumps(guild("embedded", doubler)))
    (tmp_path / "helpers.py").write_text("def double(n):\n    return 2 * n\n")
    follow(example("shipping-code.md", "--server-side"), namespace, cwd=tmp_path)
    namespace.wait_ready("guild/embedded")
    assert outputs(namespace, "embedded", {"n": 4}) == [{"n": 8}]


def test_letting_a_group_connect(namespace):
    asking = ("auth", "can-i", "create", "pods/guildry-nats-0", "--subresource=portforward")
    asking += ("--as=member", f"--as-group={namespace.name}")
    assert system.kubectl(*asking, check=False).strip() == "no"
    follow(example("tenancy.md", "rolebinding"), namespace, {"team-a": namespace.name})
    try:
        eventually(lambda: system.kubectl(*asking, check=False).strip() == "yes", "the role to apply")
    finally:
        system.kubectl("delete", "rolebinding", namespace.name)


@pytest.mark.slow
def test_upgrading_removing_everything_and_installing(namespace, tmp_path):
    values, labels = release_values(), system.get("namespace", SYSTEM)["metadata"]["labels"]
    namespace.apply(counter())
    namespace.wait_ready("guild/counter")
    assert count(namespace) == 1
    follow(example("kubernetes.md", "helm upgrade"), namespace)
    assert (release_values(), count(namespace)) == (values, 2)

    # The image is on the node already, so the lines that build and push it are left out.
    _, command, rest = example("kubernetes.md", "helm install").partition("helm install")
    (tmp_path / "values.json").write_text(json.dumps(values))
    own_image = {"--set image.repository=registry.example.com/guildry": f"--values {tmp_path}/values.json"}
    try:
        follow(example("kubernetes.md", "delete crd"), namespace)
        eventually(lambda: not pods(namespace), "the guild's pods to go")
        kinds = "crds,apiservices,clusterroles,clusterrolebindings,rolebindings,secrets,namespaces,pvc"
        assert "guildry" not in kubectl("get", kinds, "--all-namespaces", "-o", "name")
        printed = follow(command + rest, namespace, own_image)
    finally:
        install(values, "--create-namespace")
        kubectl("label", "--overwrite", "namespace", SYSTEM, *map("=".join, labels.items()))
    results = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert {each["status"] for each in results} == {"completed"}
    namespace.apply(counter())
    namespace.wait_ready("guild/counter")
    assert count(namespace) == 1, "the old state went with the rest"
