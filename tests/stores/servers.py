"""Real Redis and Valkey servers on loopback, for tests and benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

# REHIT_TEST_SERVER=valkey-server runs every Redis test on Valkey.
PROGRAM = shutil.which(os.environ.get("REHIT_TEST_SERVER", "redis-server")) or shutil.which("valkey-server")


def wait_for(condition, seconds=30.0):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder: Path, *arguments, program=PROGRAM, password=None):
        self.folder, self.port = folder, free_port()
        folder.mkdir(parents=True, exist_ok=True)
        self._command = [program, "--bind", "127.0.0.1", "--port", self.port, "--save", "", *arguments]
        if password:
            self._command += ["--requirepass", password]
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 1)
        )
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(list(map(str, self._command)), cwd=self.folder, stdout=log)
        wait_for(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def dump(self):
        """Every key and value, as the server would save them."""
        self.client.config_set("rdbcompression", "no")
        self.client.save()
        return (self.folder / "dump.rdb").read_bytes()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(redis.ConnectionError):
            return self.client.ping()
        return False


class Cluster:
    """Three masters, each with a replica if asked."""

    def __init__(self, folder: Path, with_replicas=False, program=PROGRAM):
        self.nodes = []
        try:
            self._form(folder, 6 if with_replicas else 3, program)
        except BaseException:
            self.__exit__()
            raise
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes[:3])

    def _form(self, folder, count, program):
        buses = [free_port() for _ in range(count)]
        for index, bus in enumerate(buses):
            flags = ["--cluster-enabled", "yes", "--cluster-port", bus, "--repl-diskless-sync-delay", 0]
            flags += ["--cluster-require-full-coverage", "no", "--cluster-replica-validity-factor", 0]
            timeout = ["--cluster-node-timeout", 1000 if count > 3 else 60_000]
            self.nodes.append(Server(folder / str(index), *flags, *timeout, program=program))
        for index, node in enumerate(self.nodes[:3]):
            node.client.execute_command(
                "CLUSTER", "ADDSLOTSRANGE", 16384 * index // 3, 16384 * (index + 1) // 3 - 1
            )
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes):
            for other, bus in zip(self.nodes[:index], buses, strict=False):
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        self._wait_until_all(lambda text: "handshake" not in text and text.count("master") == count)
        for master, replica in zip(self.nodes, self.nodes[3:], strict=False):
            replica.client.execute_command(
                "CLUSTER", "REPLICATE", master.client.execute_command("CLUSTER", "MYID")
            )
        for replica in self.nodes[3:]:
            wait_for(lambda replica=replica: replica.client.info("replication")["master_link_status"] == "up")
        self._wait_until_all(
            lambda text: text.count("slave") == count - 3 and "cluster_slots_ok:16384" in text
        )
        self._wait_until_all(lambda text: "cluster_state:ok" in text)

    def _wait_until_all(self, condition):
        def view(node):
            return b"".join(
                node.client.execute_command("CLUSTER", part) for part in ("NODES", "INFO")
            ).decode()

        wait_for(lambda: all(condition(view(node)) for node in self.nodes), 60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
