"""The Kalman filter: a mean tracker for item values that drift.

Time advances by one step with each rating, of any item. At each step, every item's value − m₀ is multiplied
by λ = 1 − `mean_reversion`, and receives independent noise with the variance q = `drift_variance`.

Shapes: B histories, T ratings, S steps, P distinct items in a history.
"""

from functools import partial
from typing import ClassVar

import numpy as np
import scipy

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.batches import HistoryBatch
from explorank.models.interfaces import (
    NO_OVERRIDES,
    Hyperparameters,
    Moments,
    Observations,
    Overrides,
    get_parameter,
)
from explorank.models.learners.item_posterior import Dynamics, ItemPosterior


class KalmanFilter:
    """The `Learner` with an independent normal distribution for each item, which widens between ratings."""

    uses_features: ClassVar[bool] = False
    parameters: ClassVar[tuple[str, ...]] = ("noise_variance", "drift_variance", "mean_reversion")
    supports_offset: ClassVar[bool] = False
    samples_jointly: ClassVar[bool] = False

    def __init__(self, model: Hyperparameters) -> None:
        self._model = model

    def compute_posterior(self, history: Observations, previous: object = None) -> ItemPosterior:
        keys = history.rated_keys
        sorted_keys, items, counts = np.unique(keys, return_inverse=True, return_counts=True)
        run = _FilterRun(self._model, NO_OVERRIDES, items[None], history.residuals[None])
        latest: Ints = np.append(counts.cumsum() - 1, -1)
        mean, sd = run.predict_moments(latest[None, None], np.full((1, 1, 1), len(keys)))
        get_value = partial(get_parameter, self._model, NO_OVERRIDES)
        return ItemPosterior(
            Dynamics(
                self._model.noise_variance,
                decay=1 - get_value("mean_reversion").item(),
                drift_variance=get_value("drift_variance").item(),
            ),
            sorted_keys=sorted_keys,
            moments=Moments(mean[0, 0], sd[0, 0]),
            rated_keys=keys,
            contributions=run.compute_contributions()[0],
        )

    def replay_batch(self, batch: HistoryBatch, overrides: Overrides) -> Moments:
        histories = batch.item_histories
        run = _FilterRun(self._model, overrides, histories.rated_items, histories.residuals)
        counts: Ints = batch.item_totals[0].astype(np.intp)
        first = run.find_first_ratings(histories.items)
        latest: Ints = np.where(counts > 0, first[:, None] + counts - 1, -1)
        times = histories.known[..., None]
        mean, sd = run.predict_moments(latest, times)
        unrated_sd = run.predict_moments(np.full(times.shape, -1), times).sd
        return Moments(batch.scatter_items(mean, 0.0), batch.scatter_items(sd, unrated_sd))


class _FilterRun:
    """The posterior of the rated item after each rating of `items` (B, T), with `residuals` y − m₀ (B, T).

    Each history's ratings are sorted by item and then by time. A *rating index* refers to that order, over
    the concatenated histories. The filter's recursions are banded systems, which LAPACK solves in one pass.
    """

    def __init__(self, model: Hyperparameters, overrides: Overrides, items: Ints, residuals: Floats) -> None:
        self._drift_variance = get_parameter(model, overrides, "drift_variance", ndim=3)
        reversion = get_parameter(model, overrides, "mean_reversion", ndim=3)
        self._log_decay: Floats = np.log1p(-reversion.clip(1e-200, 1 - 1e-15))  # finite and below 0
        self._prior_variance = model.prior_variance
        noise = get_parameter(model, overrides, "noise_variance", ndim=3)

        self._times: Ints = items.argsort(axis=1, kind="stable")
        self._items: Ints = np.take_along_axis(items, self._times, axis=1)
        self._residuals: Floats = residuals[..., np.arange(len(items))[:, None], self._times]
        is_first: Mask = np.diff(self._items, axis=1, prepend=self._items[:, :1] - 1) > 0
        gaps: Ints = np.where(is_first, self._times, np.diff(self._times, axis=1, prepend=0))
        decay, added_variance = self._advance(is_first[:, None] * model.prior_variance, gaps[:, None])
        self._is_last: Mask = np.roll(is_first, -1, axis=1)

        # With a = λ^gap, the differences yₜ − a·yₜ₋₁ of an item's ratings have a tridiagonal covariance.
        # The pivots of its LDLᵀ factorisation are the variances of the prediction errors, in units of σ².
        carried: Floats = (decay[:, 0] * ~is_first).ravel()
        diagonal: Floats = (added_variance / noise).ravel() + 1 + carried**2
        pivots: Floats = (
            diagonal if len(diagonal) < 2 else scipy.linalg.lapack.dpttrf(diagonal, -carried[1:])[0]
        )
        self._gain: Floats = (1 - 1 / pivots).clip(0)
        # mₜ = a(1 − G)·mₜ₋₁ + G·yₜ and vₜ = G·σ². The last entry, at index −1, is the prior.
        self._retention: Floats = carried * (1 - self._gain)
        leading_shape = residuals.shape[:-2]
        means = _solve_recurrence(
            self._retention, self._gain * self._residuals.reshape(*leading_shape, items.size)
        )
        self._means: Floats = np.append(means, np.zeros((*leading_shape, 1)), axis=-1)
        self._variances: Floats = np.append(
            self._gain.reshape(items.shape) * noise[:, 0], model.prior_variance
        )

    def find_first_ratings(self, items: Ints) -> Ints:
        """Return the rating index (B, P) of the first rating of `items` (B or 1, P); arbitrary if none."""
        stride = max(int(self._items.max(initial=0)), int(items.max())) + 2
        offsets: Ints = stride * np.arange(len(self._items))[:, None]
        return np.searchsorted((self._items + offsets).ravel(), items + offsets)

    def predict_moments(self, latest: Ints, times: Ints) -> Moments:
        """Return the moments at `times` (B, S, 1) of items with the `latest` rating indices (B, S, P)."""
        gaps: Ints = times - np.append(self._times, 0)[latest]
        decay, variance = self._advance(self._variances[latest], gaps)
        return Moments(decay * self._means[..., latest], np.sqrt(variance))

    def compute_contributions(self) -> Floats:
        """Return each rating's share (B, T) in its item's mean − m₀ at time T, in the order of the input."""
        gaps: Ints = self._times.shape[1] - self._times
        final_decay: Floats = np.exp(self._log_decay[:, 0] * gaps) * self._is_last
        next_retention: Floats = np.roll(self._retention, -1)
        weights = _solve_recurrence(next_retention[::-1], final_decay.ravel()[::-1])[::-1] * self._gain
        contributions = np.empty(self._residuals.shape)
        np.put_along_axis(contributions, self._times, weights.reshape(gaps.shape) * self._residuals, axis=1)
        return contributions

    def _advance(self, variance: Floats, gaps: Ints) -> tuple[Floats, Floats]:
        """Return λ^gap, and the variance after `gaps` steps: λ^(2·gap)·v + q·(1 − λ^(2·gap))/(1 − λ²)."""
        exponent: Floats = self._log_decay * gaps
        decay: Floats = np.exp(exponent)
        step_count: Floats = np.expm1(2 * exponent) / np.expm1(2 * self._log_decay)
        return decay, decay**2 * variance + self._drift_variance * step_count


def _solve_recurrence(factors: Floats, terms: Floats) -> Floats:
    """Return x with xₜ = factorsₜ · xₜ₋₁ + termsₜ and x₀ = terms₀, along the last axis of `terms`."""
    if not len(factors):
        return terms
    bands = np.ones((2, len(factors)), order="F")
    bands[1, :-1] = -factors[1:]
    solution: Floats = scipy.linalg.lapack.dtbtrs(bands, np.atleast_2d(terms).T, uplo="L", diag="U")[0]
    return solution.T.reshape(terms.shape)
