"""A counter stays exact while the cluster is taken apart around it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.cluster import eventually, system
from tests.e2e.guilds import COUNTING, agent, guild, pods, restart_operator

BATCH = 40


def counting(version):
    relay = agent(
        "relay", python_script="import time\ndef handle(payload):\n    time.sleep(0.1)\n    return {}\n"
    )
    counter = agent(
        "count", python_script=f"{COUNTING}# version {version}\n", subscribe=["mid"], replicas_min=2
    )
    return guild("team", relay | {"publish": ["mid"], "concurrency": 1}, counter)


def test_a_counter_is_exact_through_deleted_pods_and_a_rollout(namespace):
    namespace.apply(counting(1))
    namespace.wait_ready("guild/team")
    results, stop, numbers = [], threading.Event(), itertools.count()

    def feed():
        while not stop.is_set():
            batch = [{"i": next(numbers)} for _ in range(BATCH)]
            results.extend(namespace.send("team", *batch, flags=["--id-field", "i"]))

    def delete_agents():
        namespace.kubectl("delete", "pods", *pods(namespace), "--grace-period=0", "--force")

    def delete_nats():
        system.kubectl("delete", "pod", "guildry-nats-0")
        assert namespace.guildry("state", "get", "count").stdout  # a command that starts now waits for NATS
        system.kubectl("rollout", "status", "statefulset/guildry-nats")

    def roll_out():
        before = pods(namespace)
        namespace.apply(counting(2))
        eventually(lambda: len(before.keys() & pods(namespace).keys()) == 1, "both counters to be replaced")

    with ThreadPoolExecutor() as pool:
        feeders = [pool.submit(feed) for _ in range(2)]  # two, so that one always has input under way

        def in_flight():
            return any(each.done() for each in feeders) or namespace.get("guild", "team")["status"]["backlog"]

        try:
            for disruption in (delete_agents, restart_operator, delete_nats, roll_out):
                eventually(in_flight, "input to be under way")
                done = len(results)
                disruption()
                eventually(lambda done=done: len(results) > done or feeders[0].done(), "results to go on")
        finally:
            stop.set()
        for feeder in feeders:
            feeder.result()

    sent = next(numbers)
    assert {each["status"] for each in results} == {"completed"}
    assert sorted(each["output"]["i"] for each in results) == list(range(sent))
    assert sorted(each["output"]["count"] for each in results) == list(range(1, sent + 1))
    assert namespace.send("team", {})[0]["output"] == {"count": sent + 1}
