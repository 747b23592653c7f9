"""Real processes on loopback for tests and benchmarks: Redis, Sentinel, Cluster and the service."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import redis

ROOT = Path(__file__).parents[1]
CLUSTER_SLOT_COUNT = 16384
JOBS_MODULE_NAME = "explorank.service.jobs"
DURABLE_OPTIONS = ("--appendonly", "yes", "--appendfsync", "always")
REDIS_PROGRAM = shutil.which("redis-server") or ROOT / ".tools" / "bin" / "redis-server"

_assigned_ports = set()


def find_free_port():
    """Returns a new port each time. The kernel alone may repeat one that no server has bound yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _assigned_ports:
            _assigned_ports.add(port)
            return port


def wait_until(condition, timeout=60):
    """Polls `condition`, ignoring connection errors, and returns its first truthy result."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError, httpx.TransportError, redis.RedisError):
            if result := condition():
                return result
        time.sleep(0.03)
    raise TimeoutError(f"{condition} was not true within {timeout} s")


class ManagedProcess:
    """A program in its own process group, killed at the end of the `with` block. It logs to `log_path`."""

    def __init__(self, command, log_path, env=None):
        self.command = [str(argument) for argument in command]
        self.log_path = Path(log_path)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("EXPLORANK_")}
        self.env |= env or {}
        self.log_path.parent.mkdir(parents=True, exist_ok=True)

    def is_up(self):
        return True

    def start(self):
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                self.command,
                stdout=log_file,
                stderr=log_file,
                env=self.env,
                cwd=self.log_path.parent,
                start_new_session=True,
            )
        try:
            wait_until(lambda: self.process.poll() is not None or self.is_up())
            assert self.process.poll() is None, self.log_path.read_text()
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        """Sends SIGKILL to the process group."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class RedisServer(ManagedProcess):
    """One redis-server that syncs every write, unless its command-line `options` say otherwise.

    With `sentinel_config`, it is a Sentinel. `program` defaults to `REDIS_PROGRAM`.
    """

    def __init__(self, directory, *options, sentinel_config=None, program=None):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", retry=None, socket_timeout=10, protocol=2)
        # Sentinel writes a server's role to its configuration file, where a restart finds it.
        config_path = Path(directory, "redis.conf")
        config_path.parent.mkdir(parents=True, exist_ok=True)
        config_path.touch()
        mode = (
            [sentinel_config, "--sentinel"]
            if sentinel_config
            else [config_path, "--save", "", *DURABLE_OPTIONS]
        )
        command = [program or REDIS_PROGRAM, *mode, "--port", self.port, "--bind", "127.0.0.1", *options]
        super().__init__(command, Path(directory, "redis.log"))

    def is_up(self):
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True

    def is_primary(self):
        return self.client.info("replication")["role"] == "master"

    def count_online_replicas(self):
        info = self.client.info("replication")
        return sum(info[f"slave{index}"]["state"] == "online" for index in range(info["connected_slaves"]))

    def list_cluster_replicas(self):
        return [node for node in self.client.cluster("nodes").values() if "slave" in node["flags"]]


@contextmanager
def run_redis_cluster(directory, *options, replica_count=0, program=None):
    """Yields three primaries that share the slots evenly, followed by `replica_count` replicas of each."""
    with ExitStack() as stack:
        bus_ports = [find_free_port() for _ in range(3 + 3 * replica_count)]
        options = ("--cluster-enabled", "yes", "--repl-diskless-sync-delay", 0, *options)
        nodes = [
            stack.enter_context(
                RedisServer(Path(directory, str(port)), *options, "--cluster-port", port, program=program)
            )
            for port in bus_ports
        ]
        for index, node in enumerate(nodes[:3]):
            slot_range = (CLUSTER_SLOT_COUNT * index // 3, CLUSTER_SLOT_COUNT * (index + 1) // 3 - 1)
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", *slot_range)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", index + 1)
        for node in nodes[1:]:
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        wait_until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
        for index, replica in enumerate(nodes[3:]):
            primary_id = nodes[index % 3].client.execute_command("CLUSTER", "MYID")
            replica.client.execute_command("CLUSTER", "REPLICATE", primary_id)
        wait_until(lambda: all(node.client.info()["master_link_status"] == "up" for node in nodes[3:]))
        wait_until(lambda: all(len(node.list_cluster_replicas()) == 3 * replica_count for node in nodes))
        yield nodes


class SentinelDeployment(NamedTuple):
    url: str
    primary: RedisServer  # the first one
    replicas: list[RedisServer]
    sentinels: list[RedisServer]


@contextmanager
def run_redis_sentinel(directory, *, replica_count=2, sentinel_count=1, program=None):
    """Yields a `SentinelDeployment` whose Sentinels know each other and every replica."""
    with ExitStack() as stack:

        def start_server(name, *options, **arguments):
            server = RedisServer(Path(directory, name), *options, program=program, **arguments)
            return stack.enter_context(server)

        options = ("--repl-diskless-sync-delay", 0)
        primary = start_server("primary", *options)
        replicas = [start_server(f"replica{index}", *options) for index in range(replica_count)]
        for replica in replicas:
            replica.client.replicaof("127.0.0.1", primary.port)
            replica.client.config_rewrite()
        wait_until(lambda: all(node.client.info()["master_link_status"] == "up" for node in replicas))
        sentinels = []
        for index in range(sentinel_count):
            config_path = Path(directory, f"sentinel{index}.conf")
            config_path.write_text(
                f"sentinel monitor main 127.0.0.1 {primary.port} {sentinel_count // 2 + 1}\n"
                "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 5000\n"
            )
            sentinels.append(start_server(f"sentinel{index}", sentinel_config=config_path))
        wait_until(lambda: all(is_sentinel_ready(each, replica_count, sentinel_count) for each in sentinels))
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in sentinels)
        yield SentinelDeployment(f"redis+sentinel://{hosts}/main", primary, replicas, sentinels)


def is_sentinel_ready(sentinel, replica_count, sentinel_count):
    """Whether `sentinel` knows all the other Sentinels, and sees every replica connected."""
    link_states = [state["master-link-status"] for state in sentinel.client.sentinel_slaves("main")]
    peer_count = len(sentinel.client.sentinel_sentinels("main"))
    return link_states == ["ok"] * replica_count and peer_count == sentinel_count - 1


class ExplorankServer(ManagedProcess):
    """`explorank serve` with `options`. Without a Redis URL, its SQLite file is under `directory`.

    It trains only with `train`, because a run uses a core and replaces the default model.
    """

    def __init__(
        self,
        directory,
        *options,
        workers=2,
        train=False,
        env=None,
        program=(sys.executable, "-m", "explorank.cli"),
    ):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        command = [*program, "serve", "--port", self.port, "--workers", workers, *options]
        env = {"TMPDIR": str(directory), **({} if train else {"EXPLORANK_TRAIN": "false"}), **(env or {})}
        super().__init__(command, Path(directory, "explorank.log"), env)

    def is_up(self):
        return self.http.get("/healthz").is_success

    def list_worker_pids(self):
        return [pid for pid, command in self._list_children() if JOBS_MODULE_NAME not in command]

    def list_job_pids(self):
        return [pid for pid, command in self._list_children() if JOBS_MODULE_NAME in command]

    def _list_children(self):
        result = subprocess.run(["ps", "-Awwo", "ppid=,pid=,args="], capture_output=True, text=True)
        rows = (line.split(maxsplit=2) for line in result.stdout.splitlines())
        return [(int(pid), command) for parent, pid, command in rows if int(parent) == self.process.pid]


def migrate_slot(nodes, slot, after_each_key=lambda: None):
    """Migrates a slot to the next of three primaries one key at a time, as resharding does."""
    ports = [node.port for node in nodes]
    slot_ranges = nodes[0].client.execute_command("CLUSTER", "SLOTS")
    source_index = next(
        ports.index(owner[1]) for first, last, owner, *_ in slot_ranges if first <= slot <= last
    )
    target_index = (source_index + 1) % len(nodes)
    source = nodes[source_index].client
    target = nodes[target_index].client
    source_id, target_id = (client.execute_command("CLUSTER", "MYID") for client in (source, target))
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    while keys := source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1):
        source.migrate("127.0.0.1", ports[target_index], keys, 0, 5000)
        after_each_key()
    for client in (target, source, nodes[source_index - 1].client):
        client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
