"""The grid world example, from its manifest."""

import json

import pytest

from tests.e2e.cluster import ROOT, eventually, run

EXAMPLE = ROOT / "examples/gridworld"
LEARNER = "guildry.dev/agent=learner"
LENGTHS = [20, 20, 20, 20, 20, 20, 6, 6, 6]  # of a run that nothing disturbs: its dice are seeded


@pytest.mark.slow
def test_the_agent_learns_through_the_loss_of_its_pod_and_completes(namespace):
    def state(*owner):
        return json.loads(namespace.guildry("state", "get", *owner, "--json").stdout)

    def reason(resource):
        conditions = resource["status"]["conditions"]
        return next((each["reason"], each["message"]) for each in conditions if each["type"] == "Ready")

    def pod_past(moves):
        """From the log, which is quicker to read than the state."""
        (pod,) = [
            each for each in namespace.list("pods", LEARNER) if "deletionTimestamp" not in each["metadata"]
        ] or [{}]
        name = pod["metadata"]["name"]
        return moves in namespace.kubectl("logs", name) and name

    manifest = run("guildry", "render", EXAMPLE / "guild.yaml", "--code", EXAMPLE).stdout
    namespace.apply(manifest.replace("step_frequency: 0.1", "step_frequency: 0.25"))
    namespace.kubectl("delete", "pod", first := eventually(lambda: pod_past("episode 1 "), "an episode"))
    # Without a grace period the old pod may overlap the new one, which only the lease keeps apart.
    second = eventually(lambda: pod_past("episode"), "an episode in the next pod")
    assert second != first
    namespace.kubectl("delete", "pod", second, "--grace-period=0", "--force")
    third = eventually(lambda: pod_past("resuming"), "the third pod to resume")
    assert third != second

    eventually(lambda: reason(namespace.get("guild", "gridworld"))[0] == "Completed", "the end", timeout=400)
    agents = {each["spec"]["id"]: reason(each) for each in namespace.list("agents.guildry.dev")}
    assert agents == {
        "learner": ("Completed", "all episodes are done"),
        "grid": ("Completed", "all agents have finished"),
    }
    eventually(lambda: not namespace.list("pods"), "the pods to go")
    specs = [each["spec"] for each in namespace.list("deployments")]
    assert [(each["replicas"], each["strategy"]) for each in specs] == [(0, {"type": "Recreate"})] * 2
    assert state("learner", "coach")["lengths"] == LENGTHS
    assert state("grid")["serials"] == list(range(1, sum(LENGTHS) + 1))
