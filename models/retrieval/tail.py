"""Samples the tail: the candidates outside the shortlist, whose total mass the normaliser needs."""

import numpy as np

from explorank.models.arrays import Floats, Ints

_UNIFORM_SHARE = 0.15  # of the sampling distribution, which bounds the weights
_GROUP_SIZE = 16  # a draw selects a group first, which avoids a cumulative sum over all candidates


class TailSampler:
    """Draws candidates outside `shortlist`, about in proportion to exp(`logits`), which it overwrites."""

    def __init__(self, logits: Floats, shortlist: Ints) -> None:
        self._groups: Floats = np.zeros((-(-len(logits) // _GROUP_SIZE), _GROUP_SIZE), np.float32)
        masses = self._groups.ravel()[: len(logits)]
        logits[shortlist] = -np.inf
        logits -= logits.max()
        np.exp(logits.clip(-30, 0, out=logits), out=masses)
        masses += masses.mean() * _UNIFORM_SHARE / (1 - _UNIFORM_SHARE)
        masses[shortlist] = 0
        group_masses: Floats = self._groups @ np.ones(_GROUP_SIZE, np.float32)
        self._bounds: Floats = np.append(0, group_masses.cumsum(dtype=np.float64))

    def draw_sample(self, size: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Return `size` stratified draws, and their weights.

        The weighted sum of any value over the draws is unbiased for its sum over the tail.
        """
        bounds = self._bounds
        stratum_mass = bounds[-1] / size
        positions: Floats = (np.arange(1, size + 1) - rng.random(size)) * stratum_mass
        positions = positions.clip(max=bounds[-1])
        groups: Ints = bounds.searchsorted(positions) - 1
        shares: Floats = (positions - bounds[groups]) / (bounds[groups + 1] - bounds[groups])
        distinct, inverse = np.unique(groups, return_inverse=True)
        ends: Floats = self._groups[distinct].cumsum(axis=1, dtype=np.float64)
        # Each group's ends become fractions, offset so that they ascend over all groups.
        ends /= ends[:, -1:].copy()
        ends += 2 * np.arange(len(distinct))[:, None]
        offsets: Ints = ends.ravel().searchsorted(2 * inverse + shares.clip(1e-9, 1)) % _GROUP_SIZE
        masses: Floats = self._groups[groups, offsets].astype(np.float64)
        return groups * _GROUP_SIZE + offsets, stratum_mass / masses
