"""The topology of a primary that Sentinels monitor.

redis-py's `Sentinel` is not used: it names the old primary until a failover has ended, and it reports a wrong
password or certificate as a missing primary.
"""

import time
from contextlib import suppress
from itertools import batched

from redis import exceptions

from explorank.service.errors import UnavailableError
from explorank.service.stores import redis_topology
from explorank.service.stores.redis_commands import build_command, require_success
from explorank.service.stores.redis_errors import REDIS_ERRORS, convert_error
from explorank.service.stores.redis_node import NodeRegistry, RedisNode
from explorank.service.stores.redis_topology import REPORT_TTL_SECONDS, ReplicaCounts
from explorank.service.stores.redis_url import Address, RedisUrl

_RETRY_SECONDS = 5.0  # after no Sentinel responded
_MAX_PING_AGE_MS = 2000  # a Sentinel pings each second


class SentinelTopology:
    """Polls a Sentinel, because a demoted primary keeps serving for about ten seconds."""

    def __init__(self, url: RedisUrl, nodes: NodeRegistry) -> None:
        self._service_name = url.service_name
        self._nodes = nodes
        self._sentinel_nodes = NodeRegistry(url.sentinel_options)
        self._sentinels = [self._sentinel_nodes[address] for address in url.addresses]
        self._primary: RedisNode | None = None
        self._replica_counts = ReplicaCounts()
        self._expiry_time = 0.0

    def get_primary(self, key: str) -> RedisNode:
        if self._primary and time.monotonic() < self._expiry_time:
            return self._primary
        return self._discover_primary()

    def list_primaries(self) -> list[RedisNode]:
        return [self.get_primary("")]

    def refresh_routes(self, failed_node: RedisNode | None = None) -> None:
        if not failed_node:  # otherwise the next poll is soon enough
            self._discover_primary()

    def count_replicas(self, primary: RedisNode) -> ReplicaCounts:
        if self.get_primary("") is not primary:
            raise exceptions.ReadOnlyError("Sentinel has promoted another node")
        return self._replica_counts

    def has_majority(self, primary: RedisNode) -> bool:
        try:
            reply = self._sentinels[0].execute_command("SENTINEL", "SENTINELS", self._service_name)
        except REDIS_ERRORS:
            return False
        peers = [*map(_parse_fields, reply)]
        voters = [self._sentinel_nodes[_get_address(peer)] for peer in peers if "s_down" not in peer["flags"]]
        vote_count = 0
        for sentinel in (self._sentinels[0], *voters):
            with suppress(*REDIS_ERRORS):
                state = _parse_fields(sentinel.execute_command("SENTINEL", "MASTER", self._service_name))
                # A planned failover needs only one Sentinel, so each has a veto.
                if _get_address(state) != primary.address or "failover_in_progress" in state["flags"]:
                    return False
                vote_count += int(state["last-ok-ping-reply"]) < _MAX_PING_AGE_MS
        return vote_count > (len(peers) + 1) / 2

    def read_key_ownership(self) -> object:
        return self.get_primary("").address

    def close(self) -> None:
        self._sentinel_nodes.close()

    def _discover_primary(self) -> RedisNode:
        """Asks each Sentinel until one responds. If none does, the last known primary stays in use."""
        self._expiry_time = time.monotonic() + _RETRY_SECONDS  # concurrent calls use the last report
        failure = UnavailableError(f"Sentinel monitors no primary named {self._service_name!r}")
        for sentinel in self._sentinels:
            try:
                address, replicas = sentinel.execute_pipeline(
                    [
                        build_command("SENTINEL", name, self._service_name)
                        for name in ("GET-MASTER-ADDR-BY-NAME", "REPLICAS")
                    ]
                )
                if not require_success(address):
                    continue
                ping_ages = [
                    int(_parse_fields(each)["last-ok-ping-reply"]) for each in require_success(replicas)
                ]
            except REDIS_ERRORS as error:
                failure = convert_error(error, "Sentinel")
                continue
            down_count = sum(age > 1000 * redis_topology.REPLICA_DOWN_SECONDS for age in ping_ages)
            self._replica_counts = ReplicaCounts(len(ping_ages), down_count)
            self._primary = self._nodes[address[0].decode(), int(address[1])]
            self._sentinels = [sentinel, *(other for other in self._sentinels if other is not sentinel)]
            self._expiry_time = time.monotonic() + REPORT_TTL_SECONDS
            break
        if not self._primary:
            raise failure
        return self._primary


def _parse_fields(reply: list[bytes]) -> dict[str, str]:
    return {name.decode(): value.decode() for name, value in batched(reply, 2, strict=True)}


def _get_address(fields: dict[str, str]) -> Address:
    return fields["ip"], int(fields["port"])
