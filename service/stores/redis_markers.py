"""Marker keys: each primary holds one with a random value, and every group of writes ends by rewriting it.

A changed value shows that Redis has lost its data. The rewrite also gives `WAIT` and `WAITAOF` something to
wait for: they cover only what their own connection wrote, which is nothing after a retry of an applied write.
"""

import logging
import secrets
from collections.abc import Sequence
from itertools import islice
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from explorank.service.stores.redis_commands import Command, load_script
from explorank.service.stores.redis_errors import DataLossError
from explorank.service.stores.redis_node import RedisNode
from explorank.service.stores.redis_topology import Topology

_WRITE_MARKER = load_script("write_marker")
_DATA_LOSS_MESSAGE = (
    "Redis has lost its data: it was flushed, replaced or restarted empty; writes resume only when "
    "explorank is restarted, so first restore the data if it is still missing"
)

_logger = logging.getLogger("explorank")


class Markers:
    """Compares markers with `known_values`, to which it adds those that are stored durably."""

    def __init__(self, known_values: dict[str, bytes], *, detects_loss: bool) -> None:
        self._known_values = known_values
        self._detects_loss = detects_loss
        self._has_lost_data = False

    def list_known_keys(self, topology: Topology, primary: RedisNode) -> list[str]:
        """Returns the known markers of `primary`. Markers move with their Cluster slots."""
        return [key for key in list(self._known_values) if topology.get_primary(key) is primary]

    def find_new_key(self, topology: Topology, primary: RedisNode) -> list[str]:
        """Returns the first unknown marker key that belongs to `primary`, or no key if it has no slots."""
        keys = (f"xr:marker:{{{tag}}}" for tag in range(8 * REDIS_CLUSTER_HASH_SLOTS))
        new_keys = (key for key in keys if key not in self._known_values)
        return list(islice((key for key in new_keys if topology.get_primary(key) is primary), 1))

    def compare_values(self, keys: Sequence[str], replies: Sequence[Any]) -> dict[str, bytes]:
        """Returns the markers that were written, or raises `DataLossError` if one has changed."""
        values = {key: reply for key, reply in zip(keys, replies, strict=True) if isinstance(reply, bytes)}
        has_changed = any(self._known_values.get(key, value) != value for key, value in values.items())
        if has_changed and self._detects_loss and not self._has_lost_data:
            self._has_lost_data = True
            _logger.error(_DATA_LOSS_MESSAGE)
        self.require_data()
        return values

    def remember_values(self, values: dict[str, bytes]) -> None:
        """Records markers whose write is confirmed, so that a failover cannot lose them."""
        self._known_values.update(values)

    def require_data(self) -> None:
        """Raises `DataLossError` if a marker has ever changed."""
        if self._has_lost_data:
            raise DataLossError(_DATA_LOSS_MESSAGE)


def build_marker_commands(keys: Sequence[str]) -> list[Command]:
    """Returns a write of each marker. It uses `EVAL`, which cannot fail for a missing script."""
    return [Command("EVAL", (), (_WRITE_MARKER.source, 1, key, secrets.token_hex(8))) for key in keys]
