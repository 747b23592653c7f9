"""Keys: 64-bit hashes of ids, which arrays compare faster than strings."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from explorank.models.arrays import Ints, Mask

NO_CATEGORY = 0

_MAX_SEARCHED_KEYS = 200  # up to this, building a filter costs more than it saves
_MIN_HASHED_KEYS = 4000
_MIN_FILTER_SIZE = 8192
_FILTER_ENTRIES_PER_KEY = 64


def hash_id(name: str) -> int:
    """Return the key of an item id, user id or category. It is the same in every process."""
    return xxh3_64_intdigest(name.encode())


def hash_ids(names: Sequence[str | None]) -> Ints:
    """Return the key of each name, and `NO_CATEGORY` for None or an empty string."""
    return np.array([hash_id(name) if name else NO_CATEGORY for name in names], np.uint64)


def find_key_indices(sorted_keys: NDArray[Any], keys: NDArray[Any]) -> Ints:
    """Return the index of each of `keys` in `sorted_keys`, or `len(sorted_keys)` if it is absent."""
    absent = len(sorted_keys)
    if not absent:
        return np.zeros(keys.shape, np.intp)
    is_many = keys.ndim == 1 and len(keys) > max(_MIN_HASHED_KEYS, absent)
    if not (is_many and keys.dtype == sorted_keys.dtype == np.uint64):
        nearest: Ints = sorted_keys.searchsorted(keys)
        return np.where(sorted_keys.take(nearest, mode="clip") == keys, nearest, absent)
    # A table by the low bits is much faster than a binary search, which only its collisions (−1) need.
    bit_mask = _compute_bit_mask(absent, 2 * len(keys))
    buckets: Ints = sorted_keys.view(np.int64) & bit_mask
    table: Ints = np.full(bit_mask + 1, absent, np.int32)
    table[buckets] = positions = np.arange(absent)
    table[buckets[table[buckets] != positions]] = -1
    indices: Ints = table.take(keys.view(np.int64) & bit_mask)
    (hits,) = (indices != absent).nonzero()
    nearest = indices[hits]
    hit_keys = keys[hits]
    (collisions,) = (nearest < 0).nonzero()
    nearest[collisions] = sorted_keys.searchsorted(hit_keys[collisions])
    indices[hits] = np.where(sorted_keys.take(nearest, mode="clip") == hit_keys, nearest, absent)
    return indices


def _compute_bit_mask(key_count: int, max_size: int) -> int:
    """Return the low bits that index a table in which `key_count` keys rarely collide."""
    min_size = max(min(_FILTER_ENTRIES_PER_KEY * key_count, max_size), _MIN_FILTER_SIZE)
    return (1 << (min_size - 1).bit_length()) - 1


class KeySet:
    """A set of keys, or of any sortable values, with a vectorised membership test."""

    def __init__(self, keys: NDArray[Any]) -> None:
        self._keys = keys

    @cached_property
    def _sorted_keys(self) -> NDArray[Any]:
        keys = self._keys.copy()
        keys.sort()
        return keys

    def union(self, other: KeySet) -> KeySet:
        """Return the set that has the keys of both."""
        keys = np.concatenate([self._sorted_keys, other._sorted_keys])
        keys.sort(kind="stable")  # merges the two sorted runs in linear time
        union = KeySet(np.concatenate([keys[:1], keys[1:].compress(keys[1:] != keys[:-1])]))
        union._sorted_keys = union._keys
        return union

    def find_members(self, keys: NDArray[Any]) -> Mask:
        """Return whether each of `keys` (N,) is in the set."""
        if not (len(self._keys) and len(keys)):
            return np.zeros(len(keys), bool)
        is_few = len(keys) <= max(_MAX_SEARCHED_KEYS, len(self._keys) // 16)
        if is_few or not keys.dtype == self._keys.dtype == np.uint64:
            return self._search_keys(keys)
        # A filter on the low bits excludes most keys faster than a binary search for each.
        bit_mask = _compute_bit_mask(len(self._keys), 2 * len(keys))
        low_bits = np.zeros(bit_mask + 1, bool)
        low_bits[self._keys.view(np.int64) & bit_mask] = True
        members: Mask = low_bits.take(keys.view(np.int64) & bit_mask)
        if len(possible_members := members.nonzero()[0]):
            members[possible_members] = self._search_keys(keys[possible_members])
        return members

    def _search_keys(self, keys: NDArray[Any]) -> Mask:
        found: Mask = self._sorted_keys.take(self._sorted_keys.searchsorted(keys), mode="clip") == keys
        return found
