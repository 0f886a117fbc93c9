"""The operator as a process beside the test, where it can be killed, paused and cut off at will."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import urllib.request

from tests.e2e.cluster import eventually, system
from tests.e2e.guilds import OPERATOR_PODS, parse_metrics

_ON_PORT = "import guildry_operator.main as operator; operator.HEALTH_PORT = {port}; operator.main()"


@contextlib.contextmanager
def installed_operator_stopped():
    count = system.get("deployment", "guildry-operator")["spec"]["replicas"]
    try:
        system.kubectl("scale", "deployment/guildry-operator", "--replicas=0")
        eventually(lambda: not system.list("pods", OPERATOR_PODS), "the operator to stop")
        yield
    finally:
        system.kubectl("scale", "deployment/guildry-operator", f"--replicas={count}")
        system.kubectl("rollout", "status", "deployment/guildry-operator")


class OperatorProcess:
    """It serves one namespace, and keeps its lease there."""

    def __init__(self, namespace, nats_url, name="first", **environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._environment = os.environ | environment
        self._environment |= {"GUILDRY_NATS_URL": nats_url, "GUILDRY_WORKER_IMAGE": "localhost:1/unused:1"}
        self._environment |= {
            "GUILDRY_NAMESPACES": namespace.name,
            "POD_NAMESPACE": namespace.name,
            "POD_NAME": name,
        }

    def __enter__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-c", _ON_PORT.format(port=self._port)], env=self._environment
        )
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.__exit__()
        self.__enter__()

    def metric(self, name):
        def read():
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics") as page,
            ):
                return parse_metrics(page.read().decode())

        return eventually(read, "the operator's metrics")[name]

    @property
    def writes(self):
        return self.metric("guildry_operator_writes_total")

    @property
    def passes(self):
        return self.metric('guildry_operator_reconciles_total{result="ok"}')

    @property
    def leads(self):
        return self.metric("guildry_operator_leader") == 1


class Switchboard:
    """Forwards TCP from loopback. After `silence`, earlier connections stay open and carry nothing."""

    def __init__(self, host, port):
        self._target = host, port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._silent = set()
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def silence(self):
        self._silent.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source not in self._silent:
                    sink.sendall(data)
            if source not in self._silent:
                sink.shutdown(socket.SHUT_WR)
