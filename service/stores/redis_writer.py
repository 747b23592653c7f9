"""Sends writes to one primary, and returns once they would survive a crash and a failover."""

import time
from collections.abc import Sequence
from typing import Any

from redis import exceptions
from redis.connection import Connection

from explorank.service.settings import StoreSettings
from explorank.service.stores.redis_commands import Command, build_command, parse_info, require_success
from explorank.service.stores.redis_errors import PersistenceError, ReplicationError
from explorank.service.stores.redis_markers import Markers, build_marker_commands
from explorank.service.stores.redis_node import RedisNode, send_pipeline
from explorank.service.stores.redis_replicas import ReplicaQuorum, list_replica_offsets
from explorank.service.stores.redis_topology import Topology

_INFO = build_command("INFO", "replication", "persistence")
_POLL_SECONDS = 0.1  # the longest WAIT or WAITAOF, after which the primary's role is checked again
_SYNC_PERIOD_SECONDS = 2.0  # `appendfsync everysec` may take this long


class DurableWriter:
    """The writes of one primary. Calls must not overlap."""

    def __init__(self, primary: RedisNode, *, topology: Topology, markers: Markers, settings: StoreSettings):
        self._primary = primary
        self._topology = topology
        self._markers = markers
        self._timeout = settings.timeout
        self._wait_ms = max(int(1000 * min(_POLL_SECONDS, settings.timeout / 2)), 1)
        self._requires_sync = settings.durability == "full"
        self._has_waitaof = True  # until the server rejects it; Redis 7.2 added it
        self._quorum = ReplicaQuorum(topology, primary, settings.wait_replicas)
        self._is_failing = False

    def write_commands(self, commands: Sequence[Command]) -> list[Any]:
        """Returns each command's reply or error reply, once the writes are durable."""
        if self._is_failing and commands:
            self.write_commands(())  # raises before anything is stored that cannot be acknowledged
        self._markers.require_data()
        return self._primary.call_with_connection(self._write_on_connection, commands)

    def _write_on_connection(self, connection: Connection, commands: Sequence[Command]) -> list[Any]:
        keys = self._markers.list_known_keys(self._topology, self._primary)
        replies = send_pipeline(connection, [*commands, _INFO, *build_marker_commands(keys)])
        info = _parse_primary_info(replies[len(commands)])
        marker_values = self._markers.compare_values(keys, replies[len(commands) + 1 :])
        if not marker_values:  # the first write, or the marker's slot has moved
            marker_values = self._create_marker(connection)
        self._is_failing = True
        self._wait_until_durable(connection, info)
        self._is_failing = False
        self._markers.remember_values(marker_values)
        return replies[: len(commands)]

    def _create_marker(self, connection: Connection) -> dict[str, bytes]:
        keys = self._markers.find_new_key(self._topology, self._primary)
        if not keys:
            raise exceptions.ClusterError("the primary has no slots")
        replies = [*map(require_success, send_pipeline(connection, build_marker_commands(keys)))]
        return self._markers.compare_values(keys, replies)

    def _wait_until_durable(self, connection: Connection, info: dict[str, str]) -> None:
        """Waits for the writes that precede `info`, and raises if the deadline passes first."""
        start_time = time.monotonic()
        write_offset = int(info.get("master_repl_offset", 0))
        is_synced = not self._requires_sync
        has_waited = False
        while True:
            if self._requires_sync and info.get("aof_enabled") == "0":
                raise PersistenceError("appendonly is no")
            if not (is_synced or self._has_waitaof):
                is_synced = _is_written_before_reply(info)
            is_replicated = self._quorum.is_satisfied(list_replica_offsets(info), write_offset)
            if is_synced and is_replicated:
                return

            elapsed_seconds = time.monotonic() - start_time
            if has_waited and not is_replicated and elapsed_seconds > self._timeout:
                raise ReplicationError(
                    f"{self._quorum.confirmed_count} of {self._quorum.required_count} Redis replicas "
                    "confirmed the write"
                )
            if has_waited and not is_synced and elapsed_seconds > self._timeout + _SYNC_PERIOD_SECONDS:
                raise PersistenceError("it did not sync its append-only file in time")
            commands = {}
            if not is_synced and self._has_waitaof:
                commands["sync"] = build_command("WAITAOF", 1, 0, self._wait_ms)
            if not is_replicated:
                commands["replicas"] = build_command("WAIT", self._quorum.required_count, self._wait_ms)
            if has_waited:
                time.sleep(0.002)  # neither command blocks while only INFO shows what is missing
            *replies, info_reply = send_pipeline(connection, [*commands.values(), _INFO])
            info = _parse_primary_info(info_reply)
            for name, reply in zip(commands, replies, strict=True):
                if name == "replicas":
                    require_success(reply)
                elif isinstance(reply, Exception) and str(reply).startswith("unknown command"):
                    self._has_waitaof = False
                else:
                    is_synced = require_success(reply)[0] == 1
            has_waited = True


def _parse_primary_info(reply: Any) -> dict[str, str]:
    info = parse_info(reply)
    if info.get("role") == "slave":
        raise exceptions.ReadOnlyError("the node is a replica")
    return info


def _is_written_before_reply(info: dict[str, str]) -> bool:
    """Returns whether the writes before `info` were in the append-only file when Redis sent `info`.

    Redis writes its buffer to the file before it sends replies (`flushAppendOnlyFile`), except that
    `appendfsync everysec` postpones the write during a background sync. Once written, it survives `kill -9`.
    """
    return "0" in (info.get("aof_pending_bio_fsync", "0"), info.get("aof_buffer_length"))
