"""The transition entries of a stream of choices, indexed so that any stream position can be read."""

import numpy as np
from scipy.sparse import coo_array

from explorank.data.logs.ragged import concatenate_ranges
from explorank.models.arrays import Ints
from explorank.models.population.schema import MAX_ROW_ENTRIES
from explorank.models.population.snapshot import TransitionTable
from explorank.models.population.transitions import (
    MAX_RECENT_ENTRIES,
    TRANSITION_WINDOW,
    build_entries,
    get_targets,
    get_weights,
    pack_entries,
)
from explorank.training.replay.choice_sample import ChoiceSample, compute_stream_priorities

MAX_INDEXED_CHOICES = 500_000  # a longer stream is represented by a sample of its users

_MAX_TABLE_ENTRIES = 1_000_000
_BLOCK_CHOICES = 10_000
_BLOCK_ENTRIES = 1 << 19
_INDEX_BITS = 32


class TransitionIndex:
    """The entries of the events `stream`, in the order in which `PopulationStatistics` appends them."""

    def __init__(self, sample: ChoiceSample, stream: Ints, item_slots: Ints) -> None:
        self._slot_count = int(item_slots.max(initial=0)) + 1
        priorities = compute_stream_priorities(sample.user_keys)
        is_sampled = priorities * (len(stream) * sample.weight) < MAX_INDEXED_CHOICES
        (self._positions,) = is_sampled[sample.user[stream]].nonzero()
        self._positions = self._positions[-2 * MAX_INDEXED_CHOICES :]
        events = stream[self._positions]
        pair_counts = np.minimum(sample.position[events], TRANSITION_WINDOW)
        self._offsets = 2 * np.append(0, pair_counts.cumsum())  # the number of entries before each event
        self._keys = np.empty(self._offsets[-1], np.int64)  # the source slot, then the entry's index
        entries = np.empty(self._offsets[-1], np.uint32)
        for start in range(0, len(events), _BLOCK_CHOICES):
            counts = pair_counts[start : start + _BLOCK_CHOICES]
            later = events[start : start + _BLOCK_CHOICES].repeat(counts)
            lags = concatenate_ranges(np.zeros_like(counts), counts)
            slots = item_slots[sample.item[np.array([later, later - 1 - lags])]]
            sources, block_entries = build_entries(slots[0], slots[1], lags)
            sources = sources.astype(np.int64) * slots.all(axis=0)[:, None]  # row 0 is never read
            indices = np.arange(self._offsets[start], self._offsets[start + len(counts)])
            self._keys[indices] = sources.ravel() << _INDEX_BITS | indices
            entries[indices] = block_entries.ravel()
        self._keys.sort()
        self._entries = entries[self._keys.astype(np.uint32)]

    def list_recent_rows(self, sources: Ints, start: Ints, end: Ints) -> list[Ints]:
        """Return each source's latest entries from its stream position `start` to its `end`."""
        offsets: Ints = self._offsets[self._positions.searchsorted((start, end))]
        keys: Ints = (sources << _INDEX_BITS) + offsets
        begins, ends = self._keys.searchsorted(keys)
        begins = np.where(sources, np.maximum(begins, ends - MAX_RECENT_ENTRIES), ends)
        return [self._entries[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]

    def build_table(self, end: int) -> TransitionTable:
        """Sum the entries before stream position `end`, and keep the largest sums of each source."""
        offset = self._offsets[self._positions.searchsorted(end)]
        row_starts = self._keys.searchsorted(np.arange(1, self._slot_count + 1) << _INDEX_BITS)
        block_indices = row_starts.searchsorted(np.arange(row_starts[0], row_starts[-1], _BLOCK_ENTRIES))
        bounds = np.unique(np.append(row_starts[block_indices], row_starts[-1]))
        blocks = [
            self._sum_rows(slice(*bounds[index : index + 2]), offset) for index in range(len(bounds) - 1)
        ]
        sources, entries = np.concatenate([np.empty((2, 0), np.uint32), *blocks], axis=1)
        if len(entries) > _MAX_TABLE_ENTRIES:
            weights = get_weights(entries, is_near=True) + get_weights(entries, is_near=False)
            kept = weights > np.partition(weights, -_MAX_TABLE_ENTRIES - 1)[-_MAX_TABLE_ENTRIES - 1]
            sources, entries = sources[kept], entries[kept]
        return TransitionTable(sources.searchsorted(np.arange(self._slot_count + 1)), entries)

    def _sum_rows(self, block: slice, offset: int) -> Ints:
        """The sources and the summed entries (2, ·) of whole rows, from the entries before `offset`."""
        is_earlier = self._keys[block].astype(np.uint32) < offset
        entries = self._entries[block][is_earlier]
        # A complex number carries both weights through one sparse sum.
        weights = np.empty(len(entries), np.complex64)
        weights.real = get_weights(entries, is_near=False)
        weights.imag = get_weights(entries, is_near=True)
        coordinates = self._keys[block][is_earlier] >> _INDEX_BITS, get_targets(entries)
        sums = coo_array((weights, coordinates), (self._slot_count, self._slot_count)).tocsr()
        sources = np.arange(self._slot_count).repeat(np.diff(sums.indptr))
        order = np.argsort(sources + 1 / (1.0 + sums.data.real + sums.data.imag), kind="stable")
        kept = order[np.arange(len(order)) - sums.indptr[sources] < MAX_ROW_ENTRIES]
        packed = pack_entries(sums.indices[kept], sums.data.real[kept], sums.data.imag[kept])
        return np.array([sources[kept], packed], np.uint32)
