"""Runs commands on standalone Redis, a Sentinel's primary or a Cluster, within a deadline.

redis-py supplies the connections and the slot map. Its clients are not used: they retry a number of times
instead of until a deadline, and resend a failed write on another connection, which `WAIT` does not cover.
Every command must be idempotent, because it may be sent more than once.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from redis import exceptions

from explorank.service.errors import UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.stores.coalescing import CommandCoalescer
from explorank.service.stores.redis_cluster import ClusterTopology
from explorank.service.stores.redis_commands import (
    Command,
    build_command,
    parse_info,
    parse_replicas,
    require_success,
)
from explorank.service.stores.redis_errors import REDIS_ERRORS, convert_error, is_transient
from explorank.service.stores.redis_markers import Markers, build_marker_commands
from explorank.service.stores.redis_node import NodeRegistry, RedisNode
from explorank.service.stores.redis_sentinel import SentinelTopology
from explorank.service.stores.redis_topology import StandaloneTopology, Topology
from explorank.service.stores.redis_url import parse_redis_url
from explorank.service.stores.redis_writer import DurableWriter

type _PipelineSender = Callable[[RedisNode, Sequence[Command]], list[Any]]

_ASKING = Command("ASKING")
_MAX_BACKOFF_SECONDS = 0.1
# After these errors, the routes are still valid.
_LOCAL_ERRORS = (exceptions.AskError, exceptions.NoScriptError, exceptions.TryAgainError)
# These `INFO` fields change when a server restarts, changes its role or reloads its data.
_INCARNATION_FIELDS = ("run_id", "role", "second_repl_offset", "rdb_last_load_keys_loaded")


class RedisConnection:
    """The Redis deployment at a URL. It connects on the first command, and raises only `UnavailableError`."""

    def __init__(self, settings: StoreSettings) -> None:
        self._settings = settings
        self._url = parse_redis_url(settings.redis_url or "", settings.timeout)
        self._nodes = NodeRegistry(self._url.options)
        self._topology: Topology | None = None
        self._markers = Markers(settings.redis_markers, detects_loss=settings.durability == "full")
        self._readers: dict[RedisNode, CommandCoalescer[Command, Any]] = {}
        self._writers: dict[RedisNode, CommandCoalescer[Command, Any]] = {}

    def execute_command(self, command: Command) -> Any:
        """Returns the reply to one command, without waiting for the disk or for replicas."""
        return self._run_batch((command,), self._submit_reads)[0]

    def execute_batch(self, commands: Sequence[Command]) -> list[Any]:
        """Returns the replies to order-independent commands, without waiting for the disk or for replicas."""
        return self._run_batch(commands, self._submit_reads)

    def execute_writes(self, commands: Sequence[Command]) -> list[Any]:
        """Returns the replies to order-independent writes, once they are as durable as configured."""
        return self._run_batch(commands, self._commit_writes)

    def execute_on_primaries(self, name: str, *arguments: Any) -> list[Any]:
        """Returns every primary's reply to a command. An error reply is returned, not raised."""
        commands = [build_command(name, *arguments)]
        return self._run_on_primaries(lambda primary: primary.execute_pipeline(commands)[0])

    def read_server_info(self) -> list[dict[str, str]]:
        """Returns the `INFO` of every primary."""
        return self._run_on_primaries(lambda primary: parse_info(primary.execute_command("INFO")))

    def list_nodes(self) -> list[RedisNode]:
        """Returns every primary, each followed by its connected replicas."""

        def list_shard(primary: RedisNode) -> list[RedisNode]:
            replicas = parse_replicas(parse_info(primary.execute_command("INFO", "replication")))
            addresses = [(replica["ip"], int(replica["port"])) for replica in replicas]
            return [primary, *(self._nodes[address] for address in addresses if address[1])]

        return [node for shard in self._run_on_primaries(list_shard) for node in shard]

    def confirm_empty_write(self) -> None:
        """Raises unless every primary can make a write durable."""
        self._run_on_primaries(lambda primary: self._commit_writes(primary, ()))

    def verify_markers(self) -> None:
        """Raises `DataLossError` if a primary has lost its data. Only a new marker is waited for."""

        def verify_primary(primary: RedisNode) -> None:
            if keys := self._markers.list_known_keys(self._get_topology(), primary):
                self._markers.compare_values(keys, primary.execute_pipeline(build_marker_commands(keys)))
            else:
                self._commit_writes(primary, ())

        self._markers.require_data()
        self._run_on_primaries(verify_primary)

    def scan_keys(self, pattern: str) -> Iterator[list[bytes]]:
        """Yields pages of the matching keys of every primary. A key may occur more than once.

        `SCAN` misses keys if a server restarts or fails over, or if slots move. The iteration then ends with
        `UnavailableError`. That check follows the last page, so it also covers the caller's reads.
        """
        layout = primaries, key_ownership, _ = self._run_with_retries(self._read_layout)
        for primary in primaries:
            cursor = None
            while cursor != b"0":
                arguments = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                cursor, keys = self._run_with_retries(primary.execute_command, *arguments)
                yield keys
        if key_ownership is None or layout != self._run_with_retries(self._read_layout):
            raise UnavailableError(
                "Redis restarted, failed over or moved slots during the scan of its keys, so the scan may be "
                "incomplete; try again"
            )

    def close(self) -> None:
        """Closes every connection."""
        self._nodes.close()
        if self._topology:
            self._topology.close()

    def _get_topology(self) -> Topology:
        if self._topology is None:
            self._topology = self._discover_topology()
        return self._topology

    def _discover_topology(self) -> Topology:
        """A Cluster's URL looks like a standalone server's, so the first reachable host is asked."""
        if self._url.service_name:
            return SentinelTopology(self._url, self._nodes)
        addresses = self._url.addresses
        for index, address in enumerate(addresses):
            try:
                info = parse_info(self._nodes[address].execute_command("INFO", "cluster"))
            except exceptions.ConnectionError, exceptions.TimeoutError:
                if index == len(addresses) - 1:
                    raise
                continue
            if info.get("cluster_enabled") == "1":
                return ClusterTopology(self._url, self._nodes, reachable_seed=address)
            if len(addresses) > 1:
                raise UnavailableError("--redis-url has several hosts, but Redis is not a Cluster")
        return StandaloneTopology(self._nodes[addresses[0]])

    def _read_layout(self) -> tuple[list[RedisNode], object, list[list[str | None]]]:
        topology = self._get_topology()
        topology.refresh_routes()
        primaries = topology.list_primaries()
        infos = [parse_info(primary.execute_command("INFO")) for primary in primaries]
        incarnations = [[info.get(name) for name in _INCARNATION_FIELDS] for info in infos]
        return primaries, topology.read_key_ownership(), incarnations

    def _submit_reads(self, primary: RedisNode, commands: Sequence[Command]) -> list[Any]:
        if primary not in self._readers:
            self._readers.setdefault(primary, CommandCoalescer(primary.execute_pipeline, is_serial=False))
        return self._readers[primary].submit_commands(commands)

    def _commit_writes(self, primary: RedisNode, commands: Sequence[Command]) -> list[Any]:
        if primary not in self._writers:
            commit = primary.execute_pipeline
            if self._settings.durability == "full" or self._settings.wait_replicas:
                commit = DurableWriter(
                    primary, topology=self._get_topology(), markers=self._markers, settings=self._settings
                ).write_commands
            self._writers.setdefault(primary, CommandCoalescer(commit, is_serial=True))
        return self._writers[primary].submit_commands(commands)

    def _run_batch(self, commands: Sequence[Command], send_pipeline: _PipelineSender) -> list[Any]:
        if len(commands) == 1:  # a ranking or a rating, whose first attempt skips the bookkeeping of a batch
            primary = None
            try:
                primary = self._get_topology().get_primary(commands[0].keys[0])
                return [require_success(send_pipeline(primary, commands)[0])]
            except REDIS_ERRORS as error:
                self._refresh_routes(primary, error)
                if not is_transient(error):
                    raise convert_error(error) from None
        replies: list[Any] = [exceptions.RedisError("not sent")] * len(commands)
        self._run_with_retries(self._send_pending_commands, commands, replies, send_pipeline)
        return replies

    def _send_pending_commands(
        self, commands: Sequence[Command], replies: list[Any], send_pipeline: _PipelineSender
    ) -> None:
        """Sends each primary one pipeline of the commands whose reply is an error, and updates `replies`."""
        topology = self._get_topology()
        pipelines: dict[RedisNode, list[tuple[int | None, Command]]] = defaultdict(list)
        for index, (command, reply) in enumerate(zip(commands, replies, strict=True)):
            if type(reply) is exceptions.AskError:
                pipelines[self._nodes[reply.host, reply.port]] += (None, _ASKING), (index, command)
            elif isinstance(reply, Exception):
                pipelines[topology.get_primary(command.keys[0])].append((index, command))
        results = {}
        for primary, pipeline in pipelines.items():
            results[primary] = self._call_node(primary, send_pipeline, [command for _, command in pipeline])
            for (reply_index, _), reply in zip(pipeline, results[primary], strict=True):
                if reply_index is not None:
                    replies[reply_index] = reply
        for primary, primary_replies in results.items():
            self._call_node(primary, _require_replies, primary_replies)

    def _run_on_primaries[T](self, operation: Callable[[RedisNode], T]) -> list[T]:
        def run_on_each() -> list[T]:
            topology = self._get_topology()
            topology.refresh_routes()
            return [self._call_node(primary, operation) for primary in topology.list_primaries()]

        return self._run_with_retries(run_on_each)

    def _call_node[T](self, node: RedisNode, operation: Callable[..., T], *arguments: Any) -> T:
        """Calls `operation(node, *arguments)`, and refreshes the routes if it fails."""
        try:
            return operation(node, *arguments)
        except REDIS_ERRORS as error:
            self._refresh_routes(node, error)
            raise

    def _refresh_routes(self, failed_node: RedisNode | None, error: Exception) -> None:
        """Looks up the primaries again if `error`, which may be a timeout, suggests that they changed."""
        is_route_suspect = is_transient(error) or isinstance(error, exceptions.TimeoutError)
        if self._topology and is_route_suspect and type(error) not in _LOCAL_ERRORS:
            with suppress(*REDIS_ERRORS):
                self._topology.refresh_routes(failed_node)

    def _run_with_retries[T](self, operation: Callable[..., T], *arguments: Any) -> T:
        """Calls `operation` again after each transient error: at least once, and then until the deadline."""
        deadline = time.monotonic() + self._settings.timeout
        backoff_seconds = 0.0
        while True:
            try:
                return operation(*arguments)
            except REDIS_ERRORS as error:
                if not is_transient(error) or (backoff_seconds and time.monotonic() > deadline):
                    raise convert_error(error) from None
                if isinstance(error, exceptions.SlotNotCoveredError):
                    self._refresh_routes(None, error)
                last_error = error
            time.sleep(backoff_seconds)
            if backoff_seconds >= _MAX_BACKOFF_SECONDS and isinstance(last_error, exceptions.MovedError):
                # The slot may have moved again during the sleep, which would make every retry miss it.
                self._refresh_routes(None, last_error)
            backoff_seconds = min(2 * backoff_seconds + 0.001, _MAX_BACKOFF_SECONDS)


def _require_replies(node: RedisNode, replies: Sequence[Any]) -> None:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
