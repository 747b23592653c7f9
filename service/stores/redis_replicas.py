"""Decides which replicas must confirm a write.

A failover may promote any replica, so all must confirm. To its primary, a promoted replica looks like a dead
one: it has disconnected. Writes therefore continue without a replica only once it is down or overdue, and
only while a majority of the Sentinels or Cluster primaries sees no failover.
"""

import time

from explorank.service.stores import redis_topology
from explorank.service.stores.redis_commands import parse_replicas
from explorank.service.stores.redis_node import RedisNode
from explorank.service.stores.redis_topology import REPORT_TTL_SECONDS, Topology

# How long writes wait for a replica that is not known to be down. Sentinel takes about 10 s to reconfigure a
# demoted primary, and Redis then delays the full synchronization by 5 s.
REPLICA_OVERDUE_SECONDS = 20.0


def list_replica_offsets(info: dict[str, str]) -> list[int]:
    """Returns the acknowledged offset of each replica that `INFO` shows as synchronized and responding."""
    return [
        int(replica["offset"])
        for replica in parse_replicas(info)
        if replica["state"] == "online" and int(replica["lag"]) <= redis_topology.REPLICA_DOWN_SECONDS
    ]


class ReplicaQuorum:
    """The number of replicas that must confirm a write to one primary: `fixed_count`, or else all."""

    def __init__(self, topology: Topology, primary: RedisNode, fixed_count: int | None) -> None:
        self._topology = topology
        self._primary = primary
        self._fixed_count = fixed_count
        self._connected_count = 0
        self._known_count = 0  # the most replicas that were connected at once
        self._overdue_count = 0
        self._shortfall_start_time: float | None = None
        self._majority_expiry_time = 0.0
        self.required_count = fixed_count or 0
        self.confirmed_count = 0

    def is_satisfied(self, offsets: list[int], write_offset: int) -> bool:
        """Updates `required_count`, and returns whether a write that ends at `write_offset` is replicated."""
        total_count, down_count = self._topology.count_replicas(self._primary)
        self.confirmed_count = sum(offset >= write_offset for offset in offsets)
        if self._fixed_count is not None:
            return self.confirmed_count >= self._fixed_count
        if len(offsets) > self._connected_count:
            self._overdue_count = 0  # a replica has returned
        self._connected_count = len(offsets)
        self._known_count = max(self._known_count, len(offsets))
        total_count = max(total_count, self._known_count)
        live_count = max(total_count - down_count, len(offsets))
        # A replica reports offset 0 until it has loaded its data. No other connected one is ever left out.
        streaming_count = sum(offset >= min(write_offset, 1) for offset in offsets)
        self._update_overdue_count(missing_count=live_count - streaming_count)
        self.required_count = live_count - self._overdue_count
        if self.confirmed_count < self.required_count:
            return False
        if self.confirmed_count < total_count and not self._has_majority():
            self.required_count = total_count
            return False
        return True

    def _update_overdue_count(self, missing_count: int) -> None:
        now = time.monotonic()
        if missing_count > self._overdue_count:
            self._shortfall_start_time = self._shortfall_start_time or now
            if now < self._shortfall_start_time + REPLICA_OVERDUE_SECONDS:
                return
        self._shortfall_start_time = None
        self._overdue_count = missing_count

    def _has_majority(self) -> bool:
        now = time.monotonic()
        if now > self._majority_expiry_time and self._topology.has_majority(self._primary):
            self._majority_expiry_time = now + REPORT_TTL_SECONDS
        return now <= self._majority_expiry_time
