"""Which Redis process is the primary of a key, and which replicas could replace it."""

from typing import NamedTuple, Protocol

from explorank.service.stores.redis_node import RedisNode

# The maximum age of what Sentinel or Cluster reported. It is shorter than a failover takes to begin and end.
REPORT_TTL_SECONDS = 0.25
# The time without any response after which a replica counts as down. A restart takes less.
REPLICA_DOWN_SECONDS = 5.0


class ReplicaCounts(NamedTuple):
    """A primary's replicas, as Sentinel or Cluster knows them, connected to it or not."""

    total: int = 0
    down: int = 0


class Topology(Protocol):
    """A standalone server, a Sentinel deployment or a Cluster. Methods raise redis-py's errors."""

    def get_primary(self, key: str) -> RedisNode:
        """Returns the primary of `key`."""

    def list_primaries(self) -> list[RedisNode]:
        """Returns every primary."""

    def refresh_routes(self, failed_node: RedisNode | None = None) -> None:
        """Looks up the primaries again, after an error on `failed_node` or unconditionally."""

    def count_replicas(self, primary: RedisNode) -> ReplicaCounts:
        """Returns the primary's replica counts. Raises `ReadOnlyError` if it has been replaced."""

    def has_majority(self, primary: RedisNode) -> bool:
        """Returns whether a majority of the failover's voters sees `primary` as the healthy primary."""

    def read_key_ownership(self) -> object:
        """Returns a value that changes whenever keys move between primaries, or None while they may."""

    def close(self) -> None:
        """Closes the connections that only the topology uses."""


class StandaloneTopology:
    """One address. Nothing reports its replicas, and a failover shows as a change of its DNS record."""

    def __init__(self, node: RedisNode) -> None:
        self._node = node

    def get_primary(self, key: str) -> RedisNode:
        return self._node

    def list_primaries(self) -> list[RedisNode]:
        return [self._node]

    def refresh_routes(self, failed_node: RedisNode | None = None) -> None:
        if failed_node:
            failed_node.close()  # a new connection resolves the host name again

    def count_replicas(self, primary: RedisNode) -> ReplicaCounts:
        return ReplicaCounts()

    def has_majority(self, primary: RedisNode) -> bool:
        return True

    def read_key_ownership(self) -> object:
        return self._node.address

    def close(self) -> None:
        pass
