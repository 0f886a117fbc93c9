"""One seed: real workers, janitors and a client on the memory store, and the faults that they meet."""

import asyncio
import json
import random
from functools import partial
from unittest import mock

from structlog.testing import capture_logs

from guildry.agents.loading import start_handler
from guildry.durable import archive, compaction, janitor, paging
from guildry.durable.guild_store import GuildStore
from guildry.durable.provision import provision
from guildry.stores.memory.server import MemoryServer
from guildry.stores.memory.store import MemoryStore
from guildry.worker.loop import Worker
from tests.simulation import workloads
from tests.simulation.client import send_inputs
from tests.simulation.history import History
from tests.simulation.processes import Process, Scheduler, SlowLink
from tests.simulation.workloads import START_S

FAULTS = ("kill", "pause", "long pause", "disconnect", "outage", "no answer", "redeliver", "drain")
# Long enough for another replica to get the work and finish it, and for its guards to be trimmed.
LONG_PAUSE_S = 18
PATIENCE_S = 240
# Holds that may outlast their run. A join's timer does nothing once the join has fired.
_AT_REST = ("deadline", "dead", "aside", "join_timeout")


def simulate(seed):
    """The seed's history. The same seed gives the same one."""
    from tests.simulation.bursts import BurstWorld
    from tests.simulation.upgrades import ChangingWorld

    return (ChangingWorld if seed % 6 == 5 else BurstWorld if seed % 11 == 3 else World)(seed).run()


class Node:
    """A process and its connection. `main` is given the node."""

    def __init__(self, world, name, main):
        self.name, self.main = name, main
        self.process = Process(world.scheduler, name)
        self.process.context.run(workloads.simulation.set, world)
        self.process.context.run(workloads.node.set, self)
        self.link = SlowLink(self.process, world.host, world.delay, partial(world.serve, self))
        self.backend = MemoryStore(world.server, self.link)
        self.store = GuildStore(self.backend)
        self.stopping = asyncio.Event()
        self.is_troubled = False
        self.busy_until = 0.0
        self.has_offered = False
        self._offer, self.backend.messages.offer = self.backend.messages.offer, self._note_offer
        world.nodes[name] = self
        self.process.spawn(main(self)).add_done_callback(world.note_exit)

    def _note_offer(self, *arguments):
        self.has_offered = True
        return self._offer(*arguments)


class World:
    work_s = (0, 0, 0.004, 0.1)  # how long a handler's own work may take

    def __init__(self, seed, workload=None, faults=None):
        self.rng = rng = random.Random(seed)
        self.history = History()
        self.scheduler = Scheduler()
        self.host = Process(self.scheduler, "server")
        self.server = MemoryServer()
        workload = workload or ("waits" if seed % 5 == 4 else None)
        self.workload = workload or rng.choice(
            ["join", "join", "keys", "keys", "keys", "gather", "gather", "human"]
        )
        self.guild = workloads.draw_guild(self.workload, rng)
        self.inputs = workloads.draw_inputs(self.workload, rng)
        # Each seed has only some kinds of fault, so that a rare kind gets whole runs to itself.
        self._faults = rng.sample(FAULTS, rng.randint(1, 3))
        self._faults_left = rng.choice([0, 1, 2, 3, 4, 6]) if faults is None else faults
        self._fault_rate = rng.choice([0.01, 0.03, 0.08])
        self._latency_s = rng.choice([0.0005, 0.003, 0.02])
        self.server.scan_lag_s = rng.choice([0, 0, 0.05, 1.0])
        # In a third of the seeds, records are packed and purged within seconds, even those of open runs.
        self._fewest_revisions = 6 if seed % 3 == 0 else compaction.FEWEST_REVISIONS
        self._had_faults = self._had_pauses = False
        self._troubles = 0
        self._last_written = {}
        self.nodes = {}
        self.sender = None

    def run(self):
        with (
            mock.patch("secrets.token_hex", lambda size: self.rng.randbytes(size).hex()),
            mock.patch("random.uniform", self.rng.uniform),
            mock.patch.object(compaction, "FEWEST_REVISIONS", self._fewest_revisions),
            mock.patch.object(paging, "_PAGE_BYTES", 4000),
            mock.patch.object(archive, "OVERLAP_S", 1.0),
            mock.patch.object(janitor, "_OLDER_SILENCE_S", 0),
            capture_logs() as logs,
        ):
            return self._run(logs)

    def _run(self, logs):
        history, main = self.history, self.host.spawn(self._main())
        main.add_done_callback(self.note_exit)
        if not self.scheduler.run(lambda: main.done() or history.violations or self.scheduler.errors):
            history.violation("the processes are busy without end")
        history.violations += self.scheduler.errors
        history.violations += [
            f"logged: {each}"
            for each in logs
            if each["log_level"] == "error" and each["event"] != "dead letter"
        ]
        self._faults_left, self.history = 0, History()
        self.scheduler.close()
        return history

    def note_exit(self, task):
        if not task.cancelled() and (error := task.exception()):
            self.history.violation(f"{task.get_loop().name} crashed: {error!r}")

    async def _main(self):
        await provision(store := GuildStore(MemoryStore(self.server)), self.guild.spec)
        await self._start_workers(store)
        for name, log in self.server.logs.items():
            log.watchers.append(partial(self.note_write, name))
        Node(self, "client", partial(send_inputs, self.inputs, self.history))
        await asyncio.sleep(START_S)
        quiet = 0
        while quiet < 3:
            await asyncio.sleep(0.25)
            quiet = 0 if (unfinished := self._unfinished()) else quiet + 1
            if self.scheduler.now > PATIENCE_S:
                return self.history.violation(f"stuck: {unfinished}")
        stored = self.server.logs["runs"].entries.values()
        self.history.kept_signals = [
            json.loads(each.body)["payload"] for each in stored if ".signal." in each.subject
        ]
        await self._check_the_archive()
        return self._check()

    def _check(self):
        self.history.check(self.workload, self.inputs, self._had_faults)

    async def _start_workers(self, store):
        for agent in self.guild.spec.agents:
            for replica in range(agent.replicas_min):
                Node(self, f"{agent.id}{replica}", partial(self._worker, self.guild.worker_config(agent)))

    def _watch(self, worker, config):
        pass

    async def _check_the_archive(self):
        """Each record of a packed kind reads as it was last written, and can't be created again."""
        log, written = GuildStore(MemoryStore(self.server)).records.stream, self._last_written
        for subject in [each for each in written if each.split(".")[2] in archive.PACKED_KINDS]:
            self.history.expect(f"the record {subject}", await log.last(subject), written[subject])
            again = await log.put(subject, written[subject].body + b" ", expected=0)
            self.history.expect(f"a second creation of {subject}", again, None)

    def _unfinished(self):
        if self._troubles:
            return "a fault"
        if runs := [each["n"] for each in self.inputs if each["n"] not in self.history.results]:
            return f"the runs {runs}"
        if queues := [name for name, queue in self.server.queues.items() if queue.state().backlog]:
            return f"the queues {queues}"
        for entry in (
            *self.server.logs["state"].entries.values(),
            *self.server.logs["runs"].entries.values(),
        ):
            record = json.loads(entry.body)
            is_waiting = ".held." in entry.subject and record["kind"] not in _AT_REST
            # A paused process may write a branch's hold late, and die before it looks. Trimming removes that.
            is_waiting &= not (self._had_pauses and "branch" in record and "awaits" not in record)
            if is_waiting or ".listener." in entry.subject or record.get("outboxes") or record.get("line"):
                return f"the record {entry.subject}"
        return None

    async def _worker(self, config, node):
        worker = await Worker.create(node.store, await start_handler(config))
        self._watch(worker, config)
        await worker.start()
        for chore in (worker.send_heartbeats(), worker.failure()):
            asyncio.ensure_future(chore).add_done_callback(self.note_exit)
        await node.stopping.wait()
        await worker.drain()
        self._kill(node)

    def delay(self):
        draw = self.rng.random()
        return self._latency_s * draw if draw < 0.99 else self.rng.uniform(0, 0.3)

    async def work(self):
        """Stands for a handler's own work."""
        if fault := self._draw_fault(node := workloads.node.get(), 2):
            self.inflict(node, fault)
        await asyncio.sleep(self.rng.choice(self.work_s))

    def serve(self, node, request):
        """A fault comes before the reply, and may take the request too. Most meet a process in mid-work."""
        self.sender = node
        weight = 1 if self.scheduler.now < node.busy_until else 0.1
        if node.has_offered:  # the commonest commit in production, and a rare one here
            weight, node.has_offered = 6, False
        fault = self._draw_fault(node, weight)
        if fault not in ("kill", "disconnect", "no answer") or self.rng.random() < 0.5:
            request()
        if fault:
            self.inflict(node, fault)

    def note_write(self, log, entry):
        self.history.trace.append((self.scheduler.now, self.sender.name, entry.subject, entry.body))
        self.history.note_write(log, entry)
        if log == "runs":
            self._last_written[entry.subject] = entry
        self.sender.busy_until = self.scheduler.now + 4 * self._latency_s

    def _draw_fault(self, node, weight):
        may_come = self._faults_left and not node.is_troubled and self.scheduler.now >= START_S
        if not may_come or self.rng.random() >= self._fault_rate * weight:
            return None
        fault = self.rng.choice(self._faults)
        self._faults_left = max(self._faults_left - (0.25 if fault == "no answer" else 1), 0)
        return fault

    def inflict(self, node, fault):
        rng, self._had_faults = self.rng, True
        self.history.trace.append((self.scheduler.now, node.name, fault, b""))
        if fault == "no answer":
            node.process.call_soon(node.backend.interrupt, context=node.process.context)
            return
        if fault == "redeliver":  # as a queue's new leader may, though only after ACK_WAIT_S
            self.history.redelivered_at = self.scheduler.now
            for queue in self.server.queues.values():
                for sequence in range(queue.state().floor + 1, queue.state().delivered + 1):
                    self.host.call_soon(queue.deliver_again, sequence, 0, context=self.host.context)
            return
        if fault == "outage":
            for each in [each for each in self.nodes.values() if not each.is_troubled]:
                self.inflict(each, "disconnect")
            return
        node.is_troubled = True
        self._troubles += 1
        if fault == "drain" and node.name not in ("client", "operator"):
            node.stopping.set()
        elif fault in ("kill", "drain"):
            self._kill(node)
        elif fault == "disconnect":
            node.process.call_soon(self._disconnect, node, context=node.process.context)
            self._recover(node, rng.choice([0.001, 0.001, 1, 6, LONG_PAUSE_S]), node.backend.reconnect)
        else:
            node.process.is_frozen = self._had_pauses = True
            seconds = LONG_PAUSE_S if fault == "long pause" else rng.uniform(0.05, 7)
            self._recover(node, seconds, node.process.thaw)

    def _disconnect(self, node):
        if self.rng.random() < 0.5:
            node.link.lose_requests()
        node.backend.disconnect()

    def _kill(self, node):
        node.process.is_frozen = True
        self._disconnect(node)
        self._recover(node, self.rng.uniform(0.1, 2), partial(Node, self, node.name, node.main), False)

    def _recover(self, node, after_s, recover, survives=True):
        def end():
            recover()
            node.is_troubled = not survives
            self._troubles -= 1

        self.host.call_later(after_s, end, context=self.host.context)
