"""The GP posterior at every step of many histories, from one Cholesky factor for each history.

With V = L⁻¹K(rated, candidates) and a = L⁻¹(y − m₀), the first t rows of V and a depend only on the first t
ratings. So after t ratings, mean − m₀ = Σᵢ₍ᵢ≤ₜ₎ aᵢVᵢ and variance = k(x, x) − Σᵢ₍ᵢ≤ₜ₎ Vᵢ².

Shapes: B histories, T ratings, S steps, M candidates at a step, d features.
"""

from typing import cast

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.batches import BLOCK_SIZE, SEGMENT_LENGTH, PointHistories, RecurringCandidates
from explorank.models.interfaces import NO_OVERRIDES, Hyperparameters, Moments, Overrides, get_parameter
from explorank.models.kernels import KERNELS, StationaryKernel
from explorank.models.linalg import (
    MIN_RELATIVE_NOISE,
    compute_cholesky,
    invert_lower,
    to_dual_form,
)

_MAX_BATCHED_INVERSE = 48  # above this size, separate triangular inverses are faster than NumPy's batched one
# Within these two limits, caching `PointHistories.step_exponents` saves much time for little memory.
_MIN_FEATURES_TO_CACHE = 32
_MAX_RATINGS_TO_CACHE = 64
_MAX_SQUARED_NORM = 1e6  # above this, the rounding error of ‖a‖² + ‖b‖² − 2a·b is too large
_MIN_FLOAT32_RATINGS = 8  # float32 is no faster for fewer
_FLOAT32_TOLERANCE = 1e-4  # in prior sds of a rating


def replay_gp(
    model: Hyperparameters, histories: PointHistories, overrides: Overrides = NO_OVERRIDES
) -> Moments:
    """Return mean − m₀ and the sd, each (B, S, M). The points are scaled by the model's own length scale."""
    is_stationary = isinstance(KERNELS[model.kernel], StationaryKernel)
    length_scale = get_parameter(model, overrides if is_stationary else NO_OVERRIDES, "length_scale")
    noise_variance = get_parameter(model, overrides, "noise_variance")
    precision: Floats = np.broadcast_to((model.length_scale / length_scale) ** 2, len(histories.known))
    noise: Floats = np.broadcast_to(noise_variance / model.prior_variance, len(histories.known))
    noise = noise.clip(MIN_RELATIVE_NOISE)[:, None]
    shape = (*histories.known.shape, histories.offered.shape[2])
    mean = np.empty((*histories.residuals.shape[:-2], *shape))
    explained = np.empty(shape)
    if histories.known.max() <= SEGMENT_LENGTH:
        _BatchFactor(model, histories, precision=precision, noise=noise).fill_moments(mean, explained)
    else:
        for history, segments in enumerate(histories.segments):
            for segment in segments:
                cells = np.s_[..., history : history + 1, segment.steps, :]
                factor = _BatchFactor(
                    model,
                    segment.histories,
                    precision=precision[cells[1]],
                    noise=noise[cells[1]] / segment.rating_counts,
                )
                factor.fill_moments(mean[cells], explained[cells])
    prior_variance = model.prior_variance * _compute_candidate_diagonal(model, histories)
    variance = np.subtract(prior_variance + model.offset_variance, explained, out=explained)
    if variance.min() < 0:
        np.maximum(variance, 0, out=variance)
    return Moments(mean, np.sqrt(variance, out=variance))


def _compute_candidate_diagonal(model: Hyperparameters, histories: PointHistories) -> Floats | float:
    """Return k(x, x) of each step's candidates; broadcasts to (B, S, M)."""
    kernel = KERNELS[model.kernel]
    points = histories.table.points
    if isinstance(kernel, StationaryKernel):
        return 1.0
    if histories.offered.size < len(points):
        return kernel.compute_diagonal(points[histories.offered])
    return np.take(kernel.compute_diagonal(points), histories.offered)


class _BatchFactor:
    """L⁻¹ of each history's K + σ²/n, in units of s².

    `precision` (B,) multiplies squared distances. `noise` (B, T or 1) is σ²/n.
    """

    def __init__(
        self,
        model: Hyperparameters,
        histories: PointHistories,
        *,
        precision: Floats,
        noise: Floats,
    ) -> None:
        self.histories = histories
        self.table = histories.table
        self.precision = precision
        self.kernel = KERNELS[model.kernel]
        self.offset = model.offset_variance / model.prior_variance
        count = int(histories.known.max())
        self.points = histories.points[:, :count]
        augmented = histories.augmented_points[:, :count]
        max_rated_norm = float(-2 * augmented[..., -2].min(initial=0))
        self.max_squared_norm = max(max_rated_norm, self.table.max_squared_norm) * float(precision.max())
        self.uses_products = (
            isinstance(self.kernel, StationaryKernel) and self.max_squared_norm < _MAX_SQUARED_NORM
        )
        self.dual = to_dual_form(augmented) * precision[:, None, None]
        gram = self._compute_covariance(count, augmented if self.uses_products else self.points)
        diagonal = np.einsum("bii->bi", gram)
        if self.uses_products:
            diagonal[...] = 1 + self.offset  # without the products' rounding error
        diagonal += noise
        self.inverse_factor = _invert_factors(compute_cholesky(gram))
        weights = self.inverse_factor @ histories.residuals[..., :count, None]  # a
        is_known = np.arange(count) < histories.known[..., None]  # (B, S, T)
        self.mean_weights = is_known * weights.mT
        self.variance_weights = is_known * model.prior_variance
        self.rows = self.table.augmented if self.uses_products else self.table.points
        if self.table.allows_float32 and self.uses_products and count >= _MIN_FLOAT32_RATINGS:
            self._convert_to_float32(max_rated_norm * float(precision.max()), float(noise.min()))

    def _convert_to_float32(self, max_squared_norm: float, min_noise: float) -> None:
        """Use float32 for the candidates, at twice the speed, if its error is within the tolerance."""
        kernel = cast(StationaryKernel, self.kernel)
        # An exponent has an error of about ε(2 + ‖x‖²), and the posterior amplifies that of a kernel value.
        kernel_error = 6e-8 * (max(kernel.max_slope, 1) * (2 + max_squared_norm) + self.offset)
        gain = ((1 + self.offset) * (1 + self.points.shape[1] / min_noise)) ** 0.5
        if kernel_error * gain < _FLOAT32_TOLERANCE * (1 + self.offset + min_noise) ** 0.5:
            self.rows = self.table.augmented_float32
            self.dual = self.dual.astype(np.float32)
            self.inverse_factor[np.abs(self.inverse_factor) < 1e-12] = 0  # avoids slow subnormal products
            self.inverse_factor = self.inverse_factor.astype(np.float32)
            self.mean_weights = self.mean_weights.astype(np.float32)
            self.variance_weights = self.variance_weights.astype(np.float32)

    def fill_moments(self, mean: Floats, explained: Floats) -> None:
        """Write mean − m₀ and the explained variance of every step and candidate."""
        offered = self.histories.offered
        if offered.shape[1] == 1:
            return self._fill_shared(slice(None), offered[:, 0], mean, explained)
        run_count = int(self.histories.run_index.max()) + 1
        has_long_runs = 2 * run_count <= offered.shape[1]
        if not has_long_runs or self.points.shape[1] > _MAX_BATCHED_INVERSE:
            recurring = self.histories.recurring_candidates
            if recurring and recurring.rows.shape[1] < 0.7 * run_count * offered.shape[2]:
                return self._fill_recurring(recurring, mean, explained)
        if has_long_runs:
            return self._fill_runs(self.histories.run_index, mean, explained)
        return self._fill_steps(mean, explained)

    def _fill_recurring(self, recurring: RecurringCandidates, mean: Floats, explained: Floats) -> None:
        results = [np.empty((*output.shape[:-1], recurring.rows.shape[1])) for output in (mean, explained)]
        self._fill_shared(slice(None), recurring.rows, *results)
        for output, result in zip((mean, explained), results, strict=True):
            flattened: Floats = result.reshape(*result.shape[:-3], -1)
            flattened.take(recurring.indices, axis=-1, out=output, mode="clip")

    def _fill_runs(self, run_index: Ints, mean: Floats, explained: Floats) -> None:
        for run in range(run_index.max() + 1):
            in_run = run_index == run
            (spanned,) = in_run.any(axis=0).nonzero()
            steps = slice(spanned[0], spanned[-1] + 1)
            offered = self.histories.offered[np.arange(len(run_index)), in_run.argmax(axis=1)]
            results = [np.empty(output[..., steps, :].shape) for output in (mean, explained)]
            self._fill_shared(steps, offered, *results)
            for output, result in zip((mean, explained), results, strict=True):
                np.copyto(output[..., steps, :], result, where=in_run[:, steps, None])

    def _fill_steps(self, mean: Floats, explained: Floats) -> None:
        _, rating_count, feature_count = self.points.shape
        use_cache = (
            self.uses_products
            and not self.table.allows_float32
            and feature_count >= _MIN_FEATURES_TO_CACHE
            and rating_count <= _MAX_RATINGS_TO_CACHE
        )
        for step in range(explained.shape[1]):
            steps = slice(step, step + 1)
            if use_cache:
                exponents = self.histories.step_exponents[step] * self.precision[:, None, None]
                self._write_block(
                    steps, self._apply_kernel(exponents), mean[..., steps, :], explained[:, steps]
                )
            else:
                self._fill_shared(
                    steps, self.histories.offered[:, step], mean[..., steps, :], explained[:, steps]
                )

    def _fill_shared(self, steps: slice, offered: Ints, mean: Floats, explained: Floats) -> None:
        """Fill `steps`, which all have the candidates `offered` (B or 1, M)."""
        count = int(self.histories.known[:, steps].max())
        column_count = max(BLOCK_SIZE // (len(explained) * max(count, 1)), 256)
        for start in range(0, offered.shape[1], column_count):
            block = np.s_[..., start : start + column_count]
            covariance = self._compute_covariance(count, self.rows.take(offered[block], axis=0))
            self._write_block(steps, covariance, mean[block], explained[block])

    def _write_block(self, steps: slice, covariance: Floats, mean: Floats, explained: Floats) -> None:
        count = covariance.shape[1]
        whitened = self.inverse_factor[:, :count, :count] @ covariance  # V
        np.matmul(self.mean_weights[..., steps, :count], whitened, out=mean)
        whitened *= whitened
        np.matmul(self.variance_weights[:, steps, :count], whitened, out=explained)

    def _compute_covariance(self, count: int, others: Floats) -> Floats:
        """Return the prior covariance (B, count, n) of the first rated points with `others` (B or 1, n, ·).

        `others` are augmented if `uses_products`.
        """
        if self.uses_products:
            return self._apply_kernel(self.dual[:, :count] @ others.mT)
        scale: Floats = np.sqrt(self.precision)[:, None, None]
        matrices = map(
            self.kernel.compute_matrix, self.points[:, :count] * scale, others * scale, strict=True
        )
        stacked: Floats = np.stack(list(matrices))
        return np.asarray(stacked + self.offset)

    def _apply_kernel(self, exponents: Floats) -> Floats:
        covariance = cast(StationaryKernel, self.kernel).transform_exponents(
            exponents, -2 * self.max_squared_norm
        )
        if self.offset:
            covariance += self.offset
        return covariance


def _invert_factors(lower: Floats) -> Floats:
    if lower.shape[1] > _MAX_BATCHED_INVERSE:
        return np.stack(list(map(invert_lower, lower)))
    # An upper triangle needs no pivoting, so a later rating cannot change an earlier row, even by rounding.
    return np.ascontiguousarray(np.linalg.inv(lower.mT).mT)
