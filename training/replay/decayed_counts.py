"""Each item's exponentially decayed number of choices, at any rank of a `ChoiceSample`."""

from itertools import pairwise

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.training.replay.choice_sample import RANK_BITS, ChoiceSample

_MAX_EXPONENT = 40.0  # an older choice is negligible
_MAX_QUERY_EXPONENT = 80.0  # avoids slow subnormal numbers
_BLOCK_CHOICES = 1 << 21
_SPARSE_STRIDE = 8


class DecayedCountIndex:
    """Counts the choices of `sample.choice_keys` from the rank `first_rank` on.

    A choice halves after each of `half_lives` later choices. `positions` gives, for each rank, how many of
    the earlier sampled events cause decay. The counts after a choice are stored for every `stride`th choice,
    and a query adds the choices since that one.
    """

    def __init__(
        self, sample: ChoiceSample, half_lives: Floats, positions: Ints, first_rank: int = 0
    ) -> None:
        self._keys = sample.choice_keys
        self._positions = positions
        self._first_rank = first_rank
        self._stride = _SPARSE_STRIDE if sample.weight > 1 else 1
        rates: Floats = np.log(2) / half_lives
        self._rates: Floats = rates * sample.weight  # for each position
        # The choices of one position are consecutive, and have decayed among themselves.
        mean_decay: Floats = np.expm1(-self._rates) / np.expm1(-rates) / sample.weight
        self._weights: Floats = mean_decay * sample.count_weight
        self._counts = np.zeros((len(half_lives), -(-len(self._keys) // self._stride)), np.float32)
        item_keys: Ints = self._keys[1::_BLOCK_CHOICES] >> RANK_BITS << RANK_BITS
        bounds: Ints = np.append(self._keys.searchsorted(item_keys), len(self._keys))
        for begin, end in pairwise(np.unique(bounds).tolist()):
            self._accumulate_counts(begin, end)

    def compute_counts(self, items: Ints, ranks: Ints) -> Floats:
        """Return the counts (half-lives, ...) of the sample's `items` before `ranks`, which broadcast."""
        item_keys: Ints = items.astype(np.int64) << RANK_BITS
        latest: Ints = self._keys.searchsorted(item_keys + ranks) - 1
        stored: Ints = latest // self._stride
        last_positions: Ints = self._positions[ranks] - 1

        def compute_decay(entries: Ints, is_counted: Mask | bool = True) -> Floats:
            entry_ranks: Ints = self._keys.take(entries, mode="clip") - item_keys  # negative for another item
            elapsed: Ints = last_positions - self._positions.take(entry_ranks, mode="clip")
            decay: Floats = np.multiply.outer(-self._rates, elapsed.clip(0))
            np.maximum(decay, -_MAX_QUERY_EXPONENT, out=decay)
            np.exp(decay, out=decay)
            decay *= (entry_ranks >= self._first_rank) & is_counted
            return decay

        counts: Floats = compute_decay(stored * self._stride)
        counts *= self._counts.take(stored, axis=1)
        for offset in range(1, self._stride):
            entries: Ints = stored * self._stride + offset
            counts += compute_decay(entries, entries <= latest)
        counts *= self._weights.reshape(-1, *[1] * latest.ndim)
        return counts

    def _accumulate_counts(self, begin: int, end: int) -> None:
        """Store the counts of the entries from `begin` to `end`, which are those of whole items."""
        items, ranks = np.divmod(self._keys[begin:end], 1 << RANK_BITS)
        gaps: Floats = np.diff(self._positions[ranks], prepend=0.0)
        gaps[1:][(items[1:] > items[:-1]) | (ranks[:-1] < self._first_rank)] = np.inf  # a count restarts
        stored = slice(-begin % self._stride, None, self._stride)
        columns = slice(-(-begin // self._stride), -(-end // self._stride))
        for row, rate in enumerate(self._rates):
            # With x the decay exponent since the start, a count is Σ exp(xⱼ − x) over the earlier entries j.
            exponents: Floats = np.minimum(gaps * rate, _MAX_EXPONENT).cumsum()
            log_sums: Floats = np.logaddexp.accumulate(exponents)
            self._counts[row, columns] = np.exp(log_sums[stored] - exponents[stored])
