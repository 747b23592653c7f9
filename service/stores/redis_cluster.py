"""The topology of a Redis Cluster. redis-py maintains the slot map."""

import time
from contextlib import suppress
from typing import NamedTuple

from redis import exceptions
from redis.cluster import ClusterNode, NodesManager
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from explorank.service.stores import redis_topology
from explorank.service.stores.redis_errors import REDIS_ERRORS
from explorank.service.stores.redis_node import NodeRegistry, RedisNode
from explorank.service.stores.redis_topology import REPORT_TTL_SECONDS, ReplicaCounts
from explorank.service.stores.redis_url import Address, RedisUrl

_MIN_REFRESH_INTERVAL_SECONDS = 0.1  # a refresh takes milliseconds of CPU, and every failed call asks for one


class _Member(NamedTuple):
    """A line of `CLUSTER NODES`."""

    id: str
    flags: list[str]
    primary_id: str
    ping_sent_ms: int  # of the ping that it has not answered, or 0
    pong_received_ms: int
    config_epoch: int
    slot_ranges: list[str]  # a migrating or importing slot is in brackets


class ClusterTopology:
    """Routes by slot. Any reachable seed or known node can supply the slot map."""

    def __init__(self, url: RedisUrl, nodes: NodeRegistry, reachable_seed: Address) -> None:
        self._seeds = url.addresses
        self._nodes = nodes
        self._manager = NodesManager(
            [ClusterNode(*reachable_seed)],
            from_url=True,
            require_full_coverage=False,
            **url.options,
        )
        self._next_refresh_time = 0.0
        self._replica_counts: dict[RedisNode, tuple[float, ReplicaCounts]] = {}  # with their expiry time

    def get_primary(self, key: str) -> RedisNode:
        node = self._manager.get_node_from_slot(key_slot(key.encode()))
        return self._nodes[node.host, node.port]

    def list_primaries(self) -> list[RedisNode]:
        addresses = sorted(
            (node.host, node.port) for node in self._manager.get_nodes_by_server_type("primary")
        )
        return [self._nodes[address] for address in addresses]

    def refresh_routes(self, failed_node: RedisNode | None = None) -> None:
        if failed_node and time.monotonic() < self._next_refresh_time:
            return
        self._next_refresh_time = time.monotonic() + _MIN_REFRESH_INTERVAL_SECONDS
        self._manager.initialize(
            additional_startup_nodes_info=self._seeds,
            disconnect_startup_nodes_pools=False,
            last_failed_node_name=ClusterNode(*failed_node.address).name if failed_node else None,
        )

    def count_replicas(self, primary: RedisNode) -> ReplicaCounts:
        expiry_time, counts = self._replica_counts.get(primary, (0.0, ReplicaCounts()))
        if time.monotonic() < expiry_time:
            return counts
        members = _read_members(primary)
        myself = _find_myself(members)
        if "master" not in myself.flags:
            raise exceptions.ReadOnlyError("the Cluster has promoted another node")
        # The latest pong stands for the node's clock, which may differ from this machine's.
        now_ms = max(member.pong_received_ms for member in members)
        cutoff_ms = now_ms - 1000 * redis_topology.REPLICA_DOWN_SECONDS
        replicas = [member for member in members if member.primary_id == myself.id]
        counts = ReplicaCounts(len(replicas), sum(0 < each.ping_sent_ms < cutoff_ms for each in replicas))
        self._replica_counts[primary] = time.monotonic() + REPORT_TTL_SECONDS, counts
        return counts

    def has_majority(self, primary: RedisNode) -> bool:
        primary_id = _find_myself(_read_members(primary)).id
        voters = self.list_primaries()
        vote_count = 0
        for voter in voters:
            with suppress(*REDIS_ERRORS):
                vote_count += any(
                    member.id == primary_id and member.slot_ranges and not member.ping_sent_ms
                    for member in _read_members(voter)
                )
            if vote_count > len(voters) / 2:
                return True
        return False

    def read_key_ownership(self) -> object:
        # A slot that moves away and back again raises its owner's epoch.
        owners = [_find_myself(_read_members(primary)) for primary in self.list_primaries()]
        slot_ranges = [slot_range for owner in owners for slot_range in owner.slot_ranges]
        if any(slot_range.startswith("[") for slot_range in slot_ranges):
            return None
        bounds = [[*map(int, slot_range.split("-"))] for slot_range in slot_ranges]
        if sum(each[-1] - each[0] + 1 for each in bounds) != REDIS_CLUSTER_HASH_SLOTS:
            return None
        return [(owner.id, owner.config_epoch, owner.slot_ranges) for owner in owners]

    def close(self) -> None:
        self._manager.close()


def _read_members(node: RedisNode) -> list[_Member]:
    members = []
    for line in node.execute_command("CLUSTER", "NODES").decode().splitlines():
        node_id, _, flags, primary_id, ping_sent, pong_received, config_epoch, _, *slot_ranges = line.split()
        members.append(
            _Member(
                id=node_id,
                flags=flags.split(","),
                primary_id=primary_id,
                ping_sent_ms=0 if "myself" in flags else int(ping_sent),
                pong_received_ms=int(pong_received),
                config_epoch=int(config_epoch),
                slot_ranges=slot_ranges,
            )
        )
    return members


def _find_myself(members: list[_Member]) -> _Member:
    return next(member for member in members if "myself" in member.flags)
