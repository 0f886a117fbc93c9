from guildry_operator import health
from guildry_operator.scaling import Load, replicas_wanted
from tests.unit.operator.objects import built

MODULES = {"memory": [{"module_id": "m", "class_name": "a.B"}]}


def test_a_modular_agent_has_one_pod_until_it_completes():
    objects = built(agent={"python_script": None, "modules": MODULES})
    deployment = objects["Deployment"]
    assert set(objects) - {"Agent"} == {"ConfigMap", "Deployment"}
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}

    def wanted(current, load, suspended=False):
        return replicas_wanted(deployment | {"spec": {"replicas": current}}, load, suspended)

    done, running = Load(0, 0, completed=True), Load(0, 9999)
    assert [wanted(1, done), wanted(0, done), wanted(1, running, suspended=True)] == [0, 0, 0]
    assert [wanted(0, running), wanted(3, running)] == [1, 1]
    assert [wanted(0, None), wanted(1, None)] == [0, 1]  # an outage of NATS wakes no finished agent


def test_a_guild_is_completed_only_when_all_its_agents_are():
    done, running = health.completed("done"), health.Health(health.State.READY, "Running", "")
    assert health.overall({"a": done, "b": done}).reason == "Completed"
    assert health.overall({"a": done, "b": running}).reason == "Available"
