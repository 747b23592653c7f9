"""Maximum-likelihood fits of a `ParameterSpace` to groups of histories, and their forecasts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.interfaces import Moments
from explorank.models.likelihood_intervals import compute_profile_intervals
from explorank.models.newton import Likelihood, QuadraticApproximation, maximise_likelihood
from explorank.models.profile_likelihood import Optimum, maximise_jointly, scan_profile, search_profile
from explorank.training.estimators.interface import SAMPLE_BUDGET, Forecast, Training
from explorank.training.estimators.parameters import ParameterSpace, Values
from explorank.training.estimators.ucb_likelihood import GroupedLikelihood, sum_random_log_likelihoods
from explorank.training.replay.batch import Batch
from explorank.training.replay.moments import MomentReplay, PreparedBatch

# The grids of x, within each parameter's bounds. They are densest where predictions change most.
_LENGTH_SCALE_GRID = np.concatenate([[-4.2], np.linspace(-3.5, 1.75, 16), [2.4, 3.2, 4.1]])
_VARIANCE_GRID = np.array([-7, -4.5, -3, -1.5, 0, 1.5, 3])

JOINT_TOLERANCE = 2e-3  # in log-likelihood

# With several axes, the grids of a pooled fit are searched on about this many (choice, candidate) pairs, if
# the model beats random choice there by `_MIN_SUBSET_GAIN` in log-likelihood.
_SUBSET_PAIRS = 200_000
_MIN_SUBSET_GAIN = 100.0
_PLATEAU_PENALTY = 0.5  # in log-likelihood for each unit of x

# The limits of `fit_approximately`.
_MIN_APPROXIMATE_SUBSET_GAIN = 20.0  # in log-likelihood
_SAMPLE_TOLERANCE = 2e-4  # in pseudo-R²
_SUBSET_TOLERANCE = 5e-5  # in pseudo-R²


class UcbOptimizer:
    """A `ParameterSpace` bound to a log."""

    def __init__(self, space: ParameterSpace, training: Training) -> None:
        self.space = space
        self.replay = MomentReplay(space.base_model, training.log)
        self._grids = [
            _build_grid(each.name, lower, upper)
            for each, lower, upper in zip(
                space.coordinates, space.bounds.lower, space.bounds.upper, strict=True
            )
            if each.role == "learner"
        ]

    def sample_batches(
        self, training: Training, budget: float = SAMPLE_BUDGET, *, is_pooled: bool = True
    ) -> list[Batch]:
        """Return `training.sample(budget)`. Sampling the alternatives would bias a mixture with lapses."""
        has_lapses = bool(self.space.list_names("lapse"))
        batches = training.sample(budget, keep_candidates=has_lapses, share_candidates=is_pooled)
        if training.exclusion == "history":  # avoiding repeats would otherwise be fitted as exploration
            return [replace(batch, untried_only=True) for batch in batches]
        return batches

    def build_likelihood(
        self, batches: Sequence[Batch], groups: Sequence[Ints] | None = None
    ) -> GroupedLikelihood:
        """Return the likelihood of each group. `groups` labels each batch's histories; the default is one."""
        if groups is None:
            groups = [np.zeros(len(batch.events), np.intp) for batch in batches]
        return GroupedLikelihood(self.space, self.replay, batches, groups)

    def fit(self, likelihood: GroupedLikelihood) -> Optimum:
        """Return the global optimum of each group."""
        optimum = self._search_grids(likelihood)
        return (
            self.refine_optimum(likelihood.approximate_jointly, optimum) if len(self._grids) > 1 else optimum
        )

    def fit_pooled(self, batches: Sequence[Batch]) -> Optimum:
        """Return the global optimum of all histories as one group."""
        likelihood = self.build_likelihood(batches)
        stride = _compute_subset_stride(batches)
        if len(self._grids) > 1 and stride > 1:
            subset = _thin_batches(batches, stride)
            optimum = self._search_grids(self.build_likelihood(subset))
            if optimum.value[0] - sum_random_log_likelihoods(subset) > _MIN_SUBSET_GAIN:
                return self.refine_optimum(likelihood.approximate_jointly, _avoid_plateaus(optimum))
        return self.fit(likelihood)

    def fit_approximately(self, batches: Sequence[Batch], *, is_sample: bool) -> Optimum:
        """Like `fit_pooled`, with coarser grids. On a sample of a log, it also ignores small gains."""
        stride = _compute_subset_stride(batches)
        if not self._grids or stride < 2:
            return self.fit_pooled(batches)
        subset = _thin_batches(batches, stride)
        subset_likelihood = self.build_likelihood(subset)
        optimum = self.scan_grids(subset_likelihood)
        random_value = sum_random_log_likelihoods(subset)
        values = [each.approximation.value[0] for scan in optimum.scans for each in scan]
        is_flat = np.ptp(values) < JOINT_TOLERANCE  # as for a BMT whose candidates are all untried
        likelihood = self.build_likelihood(batches)
        if not is_flat and optimum.value[0] - random_value < _MIN_APPROXIMATE_SUBSET_GAIN:
            return self.fit(likelihood)
        start = _avoid_plateaus(optimum)
        optimum = self.refine_optimum(
            subset_likelihood.approximate_jointly, start, -_SUBSET_TOLERANCE * random_value
        )
        tolerance = -_SAMPLE_TOLERANCE * sum_random_log_likelihoods(batches) if is_sample else JOINT_TOLERANCE
        return self.refine_optimum(likelihood.approximate_jointly, optimum, tolerance)

    def scan_grids(self, likelihood: GroupedLikelihood) -> Optimum:
        """Return a starting point for `refine_optimum`. The learner must have a free parameter."""
        start: Floats = np.tile(self.space.build_start(), (likelihood.group_count, 1))
        return scan_profile(likelihood.condition_on, start, self._grids, self.space.theta_bounds)

    def is_like_random(self, gain: float) -> bool:
        """Whether τ is free, and a pooled `gain` in log-likelihood over random choice is insignificant."""
        parameters = self.space.parameters
        return self.space.coordinates[0] in parameters and bool(2 * gain < chdtri(len(parameters), 0.05))

    def fit_choice_rule(self, batches: Sequence[Batch]) -> Optimum:
        """Return the pooled optimum with β, the prior mean and the learner at their initial values.

        Under random choice, 1/τ is 0 and the other estimates are arbitrary, as are their predicted ratings.
        """
        space = self.space
        start: Floats = space.build_start()[None]
        bounds = space.theta_bounds
        lower, upper = bounds.lower.copy(), bounds.upper.copy()
        lower[bounds.ratios] = upper[bounds.ratios] = bounds.to_bounded(start)[0, bounds.ratios]
        x: Floats = np.clip(0.0, space.bounds.lower, space.bounds.upper)[None, len(lower) :]
        likelihood = self.build_likelihood(batches).condition_on(x, np.ones(1, bool))
        best = maximise_likelihood(
            likelihood, start, replace(bounds, lower=lower, upper=upper), JOINT_TOLERANCE
        )
        return Optimum(np.hstack([best.theta, x]), best.value)

    def refine_optimum(
        self, likelihood: Likelihood, optimum: Optimum, tolerance: float = JOINT_TOLERANCE
    ) -> Optimum:
        """Search from `optimum` to the nearest maximum of a `likelihood` of (θ, x)."""
        return maximise_jointly(
            likelihood, optimum, self.space.bounds, axis_count=len(self._grids), tolerance=tolerance
        )

    def get_values(self, optimum: Optimum) -> Values:
        """Return the free parameters' values at `optimum`."""
        return self.space.to_values(self.space.bounds.to_bounded(optimum.point))

    def compute_intervals(self, likelihood: GroupedLikelihood, optimum: Optimum) -> Values:
        """Return the 95% profile-likelihood intervals (2, G) of the reported values."""
        ends = compute_profile_intervals(
            optimum, likelihood.approximate_jointly, self.space.bounds, likelihood.choice_counts
        )
        return self.space.report_intervals(ends, self.get_values(optimum))

    def build_value_likelihood(self, batches: Sequence[Batch], groups: Sequence[Ints]) -> Likelihood:
        """Return each group's likelihood of φ = `space.encode_values(values)`, with Fisher's curvature."""
        likelihood = self.build_likelihood(batches, groups)

        def approximate_values(phi: Floats, is_active: Mask) -> QuadraticApproximation:
            point, jacobian = self.space.locate_values(self.space.decode_values(phi))
            joint = likelihood.approximate_jointly(point, is_active)
            return QuadraticApproximation(
                theta=phi,
                value=joint.value,
                gradient=np.vecmat(joint.gradient, jacobian),
                curvature=jacobian.mT @ joint.curvature @ jacobian,
            )

        return approximate_values

    def forecast(self, batch: Batch, values: Values) -> Forecast:
        """Predict each history with its own `values`, each (B,), of the free parameters."""
        model = self.space.base_model
        prepared = PreparedBatch(self.replay, batch)
        if "prior_mean" in values:
            mean, sd, prior_weight = prepared.compute_shiftable_moments(values)
            mean += (values["prior_mean"] - model.get_market_mean())[:, None, None] * prior_weight
        else:
            mean, sd = prepared.compute_moments(values)
        noise: Floats = np.reshape(values.get("noise_variance", model.noise_variance), (-1, 1))
        variance: Floats = batch.select_chosen(sd) ** 2 + noise
        if self.space.keeps_noise:
            variance *= model.noise_variance / noise
        rating = batch.select_chosen(mean)
        return Forecast(
            self.replay.compute_logits(batch, Moments(mean, sd), values), rating, np.sqrt(variance)
        )

    def _search_grids(self, likelihood: GroupedLikelihood) -> Optimum:
        start: Floats = np.tile(self.space.build_start(), (likelihood.group_count, 1))
        return search_profile(likelihood.condition_on, start, self._grids, self.space.theta_bounds)


def _build_grid(name: str, lower: float, upper: float) -> Floats:
    grid = _LENGTH_SCALE_GRID if name == "length_scale" else _VARIANCE_GRID
    return np.union1d(grid[(grid > lower + 0.1) & (grid < upper - 0.1)], [lower, upper])


def _compute_subset_stride(batches: Sequence[Batch]) -> int:
    return sum(math.prod(batch.shape) for batch in batches) // _SUBSET_PAIRS


def _thin_batches(batches: Sequence[Batch], stride: int) -> list[Batch]:
    """Return every `stride`-th history."""
    subset = []
    offset = 0
    for batch in batches:
        histories = np.arange(-offset % stride, len(batch.events), stride)
        offset += len(batch.events)
        if len(histories):
            subset.append(batch.select_histories(histories))
    return subset


def _avoid_plateaus(optimum: Optimum) -> Optimum:
    """Return a nearly optimal point with x close to 0. At extreme x, a local search finds no gradient."""
    evaluations = [each for scan in optimum.scans for each in scan]
    x, best = max(
        evaluations, key=lambda each: each.approximation.value[0] - _PLATEAU_PENALTY * np.abs(each.x).sum()
    )
    return replace(optimum, point=np.hstack([best.theta, x]), value=best.value, scans=())
