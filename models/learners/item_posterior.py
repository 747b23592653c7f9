"""The posterior of the learners that treat items as independent."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from explorank.models.arrays import Floats
from explorank.models.interfaces import CandidateInputs, Moments, Observations
from explorank.models.keys import find_key_indices


class Dynamics(NamedTuple):
    """The noise of a rating, and the change of every item's value − m₀ after each rating."""

    noise_variance: float
    decay: float = 1.0
    drift_variance: float = 0.0


class ItemPosterior:
    """The `Posterior` with one normal distribution for each item. Keys may have any sortable type.

    `moments` (P + 1,) has an entry for each of the `sorted_keys` (P,), and a last one for all unrated items.
    `contributions` (T,) is the share of each rating, of the item `rated_keys` (T,), in that item's mean − m₀.
    """

    first_rating_index = 0  # there is no window
    prediction_cost = 0

    def __init__(
        self,
        dynamics: Dynamics,
        *,
        sorted_keys: NDArray[Any],
        moments: Moments,
        rated_keys: NDArray[Any],
        contributions: Floats,
    ) -> None:
        self._dynamics = dynamics
        self._sorted_keys = sorted_keys
        self._moments = moments
        self._rated_keys = rated_keys
        self._contributions = contributions

    @property
    def nbytes(self) -> int:
        return 5 * self._contributions.nbytes

    def extend(self, history: Observations) -> ItemPosterior:
        """Apply G = v/(v + σ²), m ← m + G(y − m), v ← Gσ² and then the dynamics, for each rating."""
        noise, decay, drift = self._dynamics
        keys = history.rated_keys
        sorted_keys = self._sorted_keys
        mean = self._moments.mean.copy()
        variance: Floats = self._moments.sd**2
        rated_keys = np.concatenate([self._rated_keys, keys])
        contributions = np.concatenate([self._contributions, np.zeros(len(keys))])
        for index, residual in enumerate(history.residuals.tolist(), len(self._rated_keys)):
            key = rated_keys[index : index + 1]
            entry = int(sorted_keys.searchsorted(key)[0])
            if entry == len(sorted_keys) or sorted_keys[entry] != key[0]:
                sorted_keys = np.concatenate([sorted_keys[:entry], key, sorted_keys[entry:]])
                mean = np.concatenate([mean[:entry], mean[-1:], mean[entry:]])
                variance = np.concatenate([variance[:entry], variance[-1:], variance[entry:]])
            gain = variance[entry] / (variance[entry] + noise)
            mean[entry] += gain * (residual - mean[entry])
            variance[entry] = gain * noise
            contributions[rated_keys == key] *= 1 - gain
            contributions[index] = gain * residual
            mean *= decay
            contributions *= decay
            variance = decay**2 * variance + drift
        return ItemPosterior(
            self._dynamics,
            sorted_keys=sorted_keys,
            moments=Moments(mean, np.sqrt(variance)),
            rated_keys=rated_keys,
            contributions=contributions,
        )

    def predict(self, candidates: CandidateInputs) -> Moments:
        entries = find_key_indices(self._sorted_keys, candidates.keys)
        return Moments(self._moments.mean.take(entries), self._moments.sd.take(entries))

    def sample_deviations(self, candidates: CandidateInputs, sd: Floats, rng: np.random.Generator) -> Floats:
        return sd * rng.standard_normal(len(sd))

    def compute_influence(self, candidates: CandidateInputs) -> Floats:
        return np.where(candidates.keys[:, None] == self._rated_keys, self._contributions, 0.0)
