"""Finds rows by item id, in about 30 bytes for each row and without keeping the ids."""

from collections.abc import Hashable, Sequence

import numpy as np

from explorank.models.arrays import Ints, Mask

_NO_HASH = -1  # `hash` never returns it
_SLOTS_PER_ROW = 4


class IdIndex:
    """A hash table of up to `capacity` rows, which is a power of two.

    An id is identified by its 64-bit `hash`, whose key is secret and differs between processes. A row is in
    the slot of its hash's low bits or, if another id took that slot first, in a dictionary. An id never moves
    between the two, so a thread may read during a change.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._hashes: Ints = np.zeros(capacity + 1, np.int64)  # by row
        self._hashes[-1] = _NO_HASH
        self._slots = np.full(_SLOTS_PER_ROW * capacity, -1, np.int32)
        self._mask = len(self._slots) - 1
        self._overflow: dict[int, int] = {}

    def find_row(self, item_id: str) -> int:
        """Return the row of an id, or -1."""
        id_hash = hash(item_id)
        row: int = self._slots.item(id_hash & self._mask)
        return row if self._hashes.item(row) == id_hash else self._overflow.get(id_hash, -1)

    def find_rows(self, item_ids: Sequence[Hashable], *, strict: bool = False) -> Ints:
        """Return the row of each id. An absent id gives -1 or, with `strict`, raises KeyError."""
        hashes = _compute_hashes(item_ids)
        rows: Ints = self._slots.take(hashes & self._mask).astype(np.intp)
        (misses,) = (self._hashes[rows] != hashes).nonzero()
        if len(misses):
            overflow = self._overflow
            rows[misses] = [
                overflow[key] if strict else overflow.get(key, -1) for key in hashes[misses].tolist()
            ]
        return rows

    def add_rows(self, rows: Ints, item_ids: Sequence[str]) -> None:
        """Make `rows` the rows of distinct ids."""
        self._insert_hashes(rows, _compute_hashes(item_ids))

    def remove_rows(self, rows: Ints) -> None:
        """Remove the ids that still have one of `rows`."""
        hashes = self._hashes[rows]
        is_in_slot: Mask = self._slots[hashes & self._mask] == rows
        self._hashes[rows[is_in_slot]] = _NO_HASH
        if self._overflow:
            for row, id_hash in zip(rows[~is_in_slot].tolist(), hashes[~is_in_slot].tolist(), strict=True):
                if self._overflow.get(id_hash) == row:
                    del self._overflow[id_hash]

    def copy_rows(self, rows: Ints, capacity: int) -> IdIndex:
        """Return an index of `rows`, which must be current, with another capacity."""
        index = IdIndex(capacity)
        index._insert_hashes(rows, self._hashes[rows])
        return index

    def _insert_hashes(self, rows: Ints, hashes: Ints) -> None:
        self._hashes[rows] = hashes
        slots = hashes & self._mask
        occupants = self._slots[slots]
        is_usable: Mask = (occupants < 0) | (self._hashes[occupants] == hashes)
        self._slots[slots[is_usable]] = rows[is_usable]
        is_displaced: Mask = self._slots[slots] != rows
        self._overflow.update(zip(hashes[is_displaced].tolist(), rows[is_displaced].tolist(), strict=True))


def _compute_hashes(item_ids: Sequence[Hashable]) -> Ints:
    return np.fromiter(map(hash, item_ids), np.int64, len(item_ids))
