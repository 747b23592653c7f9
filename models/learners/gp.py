"""The Gaussian process (GP): a rating updates the posterior of every item with similar features."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, cast

import numpy as np

from explorank.models.arrays import Floats
from explorank.models.batches import HistoryBatch
from explorank.models.interfaces import CandidateInputs, Hyperparameters, Moments, Observations, Overrides
from explorank.models.kernels import KERNELS, StationaryKernel
from explorank.models.learners.banded_triangle import BandedTriangle
from explorank.models.learners.gp_replay import replay_gp
from explorank.models.linalg import MIN_RELATIVE_NOISE, compute_cholesky, find_max, invert_lower
from explorank.models.window import SMALL_POINT_COUNT, RatingWindow, build_window, extend_window

_BLOCK_SIZE = 1 << 18  # kernel values at a time, so that they stay in the CPU cache
_MIN_FLOAT32_SIZE = 10_000  # kernel values; float32 is no faster for fewer
_FLOAT32_TOLERANCE = 3e-5
_MIN_MIXED_POINTS = 250
_MAX_MIXED_SD = 0.2  # in units of s; if float32 needs a larger sd, too many candidates are computed twice
_MIN_COVARIANCE = 1e-12  # smaller values would have subnormal products in float32, which are slow
_MIN_NOISE_TO_EXTEND = 1e-4  # σ²/ns²; extending L⁻¹ has a rounding error of about 1e-16 divided by this


class GaussianProcess:
    """The `Learner` that generalises over features with the model's kernel."""

    uses_features: ClassVar[bool] = True
    parameters: ClassVar[tuple[str, ...]] = ("length_scale", "noise_variance")
    supports_offset: ClassVar[bool] = True
    samples_jointly: ClassVar[bool] = True

    def __init__(self, model: Hyperparameters) -> None:
        self._model = model

    def compute_posterior(
        self, history: Observations, previous: GaussianProcessPosterior | None = None
    ) -> GaussianProcessPosterior:
        return GaussianProcessPosterior(self._model, history.rated_points, history.residuals, previous)

    def replay_batch(self, batch: HistoryBatch, overrides: Overrides) -> Moments:
        return replay_gp(self._model, batch.point_histories, overrides)


class GaussianProcessPosterior:
    """The `Posterior` given scaled `points` (T, d) and `residuals` y − m₀ (T,), oldest first.

    Covariances are in units of s². L is the Cholesky factor of K + σ²/n over the rows of a `RatingWindow`,
    where n is a row's rating count. The factor of the leading rows shared with `previous` is reused.
    `earlier` has the ratings that precede `points`, if there are any.
    """

    def __init__(
        self,
        model: Hyperparameters,
        points: Floats,
        residuals: Floats,
        previous: GaussianProcessPosterior | None = None,
        *,
        earlier: RatingWindow | None = None,
    ) -> None:
        self._model = model
        self._kernel = KERNELS[model.kernel]
        window = extend_window(earlier, points, residuals) if earlier else build_window(points, residuals)
        self._window = window
        self.first_rating_index = window.first_rating_index
        self._points = window.points
        self._offset = model.offset_variance / model.prior_variance
        self._noise = max(model.noise_variance / model.prior_variance, MIN_RELATIVE_NOISE)
        self._diagonal: Floats | float = self._compute_prior_variance(self._points) + (
            self._noise if len(window.rows) == len(window.points) else self._noise / window.counts
        )
        self._inverse_factor = self._compute_inverse_factor(previous)  # L⁻¹
        self._weights = self._inverse_factor.multiply(window.mean_residuals)  # a = L⁻¹(y − m₀)

    @property
    def prediction_cost(self) -> int:
        point_count, feature_count = self._points.shape
        return int(point_count * (point_count + feature_count))

    @property
    def nbytes(self) -> int:
        with_float32_copy = (self._inverse_factor.nbytes + self._points.nbytes) * 3 // 2
        return with_float32_copy + 2 * self._window.residuals.nbytes

    def extend(self, history: Observations) -> GaussianProcessPosterior:
        return self.extend_points(history.rated_points, history.residuals)

    def extend_points(self, points: Floats, residuals: Floats) -> GaussianProcessPosterior:
        """Like `extend`, for scaled `points` (T, d) and their `residuals` (T,)."""
        if not len(points):
            return self
        return GaussianProcessPosterior(self._model, points, residuals, self, earlier=self._window)

    def predict(self, candidates: CandidateInputs) -> Moments:
        """Use the faster float32 as far as it is accurate, if the candidates allow it."""
        if len(candidates) * len(self._points) >= _MIN_FLOAT32_SIZE:
            if self._is_float32_accurate:
                if (augmented := candidates.augmented_points) is not None:
                    return self._predict_in_blocks(self._project_float32, augmented)
            elif self._min_mixed_variance < math.inf and candidates.allow_float32:
                return self._predict_in_blocks(self._project_mixed, candidates.points)
        return self._predict_in_blocks(self._project_float64, candidates.points)

    def predict_points(self, points: Floats) -> Moments:
        """Like `predict`, for scaled `points` (N, d), in float64."""
        return self._predict_in_blocks(self._project_float64, points)

    @property
    def points(self) -> Floats:
        """The scaled points (P, d) of the ratings in use."""
        return self._points

    def predict_augmented(self, augmented: Floats) -> Moments:
        """Like `predict`, for points that exist only as `augment_float32(points)`."""
        if self._is_float32_accurate:
            return self._predict_in_blocks(self._project_float32, augmented)
        return self.predict_points(augmented[:, :-2].astype(np.float64))

    def compute_influence(self, candidates: CandidateInputs) -> Floats:
        whitened = self._inverse_factor.multiply(self._compute_cross_covariance(candidates.points))
        by_row = self._inverse_factor.multiply_left(whitened.T) / self._window.counts  # k*ᵀ(K + σ²I)⁻¹
        influence: Floats = by_row[:, self._window.rows] * self._window.residuals
        return influence

    def compute_covariance(self, points: Floats) -> Floats:
        """Return the joint posterior covariance (N, N) of scaled `points` (N, d)."""
        whitened = self._inverse_factor.multiply(self._compute_cross_covariance(points))
        covariance = self._kernel.compute_matrix(points, points)
        covariance += self._offset
        covariance -= whitened.T @ whitened
        covariance *= self._model.prior_variance
        return covariance

    def sample_deviations(self, candidates: CandidateInputs, sd: Floats, rng: np.random.Generator) -> Floats:
        covariance = self.compute_covariance(candidates.points)
        scale = covariance.diagonal().max(initial=np.finfo(float).tiny)
        # Close points make the covariance singular. A relative jitter of 1e-9 is negligible in a sample.
        covariance /= scale
        covariance.flat[:: len(sd) + 1] += 1e-9
        factor = compute_cholesky(covariance)
        return math.sqrt(scale) * np.asarray(factor @ rng.standard_normal(len(sd)))

    @cached_property
    def _is_float32_accurate(self) -> bool:
        """Whether float32 keeps means, sds and log-probabilities well within 1e-4."""
        if not (len(self._points) and isinstance(self._kernel, StationaryKernel)):
            return False
        model = self._model
        # An exponent has an error of about ε(2 + ‖x‖²), which the kernel's slope multiplies. It reaches the
        # mean through (K + σ²I)⁻¹(y − m₀), and the sd through 1/sd. The sd is smallest if all ratings are of
        # one point.
        slope = max(self._kernel.max_slope, 1)
        dual_weights = self._dual_weights
        min_sd = (1 + len(self._window.residuals) / self._noise) ** -0.5
        mean_gain = math.sqrt(dual_weights.dot(dual_weights))
        sd_gain = max(abs(model.beta), 1) * model.prior_variance**0.5 / min_sd
        # The offset is added after the kernel, so it amplifies only its own rounding error.
        kernel_error = slope * (2 + self._max_squared_norm) * (mean_gain + sd_gain)
        offset_error = self._offset * (mean_gain + sd_gain * (1 + self._offset) ** 1.5)
        error = 6e-8 * (kernel_error + offset_error)
        return bool(error < self._tolerance)

    @cached_property
    def _min_mixed_variance(self) -> float:
        """The variance down to which float32 is accurate for V, or infinity if it would not be faster."""
        if len(self._points) < _MIN_MIXED_POINTS or not isinstance(self._kernel, StationaryKernel):
            return math.inf
        # ‖V‖² has an error of a few ε times a row norm of L⁻¹, which reaches the sd through 1/sd.
        max_row_norm = math.sqrt(self._window.counts.max() / self._noise)
        variance_error = 4 * 6e-8 * (1 + self._offset) * (1 + max_row_norm)
        sd_scale = max(abs(self._model.beta), 1) * math.sqrt(self._model.prior_variance)
        min_sd = min(variance_error * sd_scale / self._tolerance, 1.0)
        return min_sd**2 if min_sd < _MAX_MIXED_SD else math.inf

    @property
    def _tolerance(self) -> float:
        return _FLOAT32_TOLERANCE * min(self._model.prior_sd, 4 * self._model.tau, 1)

    @cached_property
    def _dual_weights(self) -> Floats:
        """(K + σ²I)⁻¹(y − m₀)."""
        return self._inverse_factor.multiply_left(self._weights)

    @cached_property
    def _float32_arrays(self) -> tuple[Floats, Floats]:
        """The points' dual form as columns, and a."""
        dual = np.empty((len(self._points), self._points.shape[1] + 2), np.float32)
        dual[:, :-2] = self._points
        dual[:, -2] = 1
        dual[:, -1] = self._squared_norms / -2
        return dual.T, self._weights.astype(np.float32)

    @cached_property
    def _squared_norms(self) -> Floats:
        return np.asarray(np.vecdot(self._points, self._points))

    @cached_property
    def _max_squared_norm(self) -> float:
        return find_max(self._squared_norms)

    def _compute_inverse_factor(self, previous: GaussianProcessPosterior | None) -> BandedTriangle:
        """Return L⁻¹. Given A⁻¹ for the leading points, L = [A 0; B C] has L⁻¹ = [A⁻¹ 0; −C⁻¹BA⁻¹ C⁻¹]."""
        shared = self._count_reusable_points(previous) if previous else 0
        if not (previous and shared):
            gram = self._compute_cross_covariance(self._points)
            gram.flat[:: len(gram) + 1] = self._diagonal
            return BandedTriangle(invert_lower(compute_cholesky(gram)))
        gram = self._compute_cross_covariance(self._points[shared:])
        new_block = gram[shared:]
        new_block.flat[:: len(new_block) + 1] = np.broadcast_to(self._diagonal, len(gram))[shared:]
        top = previous._inverse_factor  # its leading block is A⁻¹
        cross = top.multiply(gram[:shared]).T  # B
        bottom = invert_lower(compute_cholesky(new_block - cross @ cross.T))  # C⁻¹
        left: Floats = -bottom @ top.multiply_left(cross)
        return top.replace_last_rows(np.concatenate([left, bottom], axis=1))

    def _count_reusable_points(self, previous: GaussianProcessPosterior) -> int:
        """Count the leading points with equal coordinates and noise; 0 if reuse would be slow or inexact."""
        if len(self._points) <= SMALL_POINT_COUNT:
            return 0
        noise: Floats = self._noise / self._window.counts
        if np.any(noise < _MIN_NOISE_TO_EXTEND * self._kernel.compute_diagonal(self._points)):
            return 0
        count = min(len(self._points), len(previous._points))
        equal = (self._points[:count] == previous._points[:count]).all(axis=1)
        equal &= self._window.counts[:count] == previous._window.counts[:count]
        shared = int(np.append(equal, False).argmin())
        return shared if 2 * shared > len(self._points) else 0

    def _compute_prior_variance(self, points: Floats) -> Floats | float:
        return self._kernel.compute_diagonal(points) + self._offset

    def _compute_cross_covariance(self, points: Floats) -> Floats:
        covariance = self._kernel.compute_matrix(self._points, points)
        return covariance + self._offset if self._offset else covariance

    def _project_float64(self, points: Floats) -> tuple[Floats, Floats]:
        """Return aᵀV and ‖V‖² for each point, where V = L⁻¹k*."""
        whitened = self._inverse_factor.multiply_in_place(self._compute_cross_covariance(points))
        return self._weights.dot(whitened), np.einsum("ij,ij->j", whitened, whitened)

    def _project_mixed(self, points: Floats) -> tuple[Floats, Floats]:
        """Like `_project_float64`, with float32 for V, whose product dominates the cost of a long history."""
        covariance = self._compute_cross_covariance(points)
        rounded: Floats = covariance.astype(np.float32)
        whitened = self._inverse_factor.multiply_in_place(np.maximum(rounded, _MIN_COVARIANCE, out=rounded))
        explained: Floats = np.einsum("ij,ij->j", whitened, whitened, dtype=np.float64)
        (inexact,) = (1 + self._offset - explained < self._min_mixed_variance).nonzero()
        if len(inexact):
            explained[inexact] = self._project_float64(points[inexact])[1]
        return self._dual_weights @ covariance, explained

    def _project_float32(self, augmented: Floats) -> tuple[Floats, Floats]:
        """Like `_project_float64`, for `augment_float32(points)`."""
        dual, weights = self._float32_arrays
        lower_bound = 2 * augmented.item(augmented[:, -2].argmin(), -2) - self._max_squared_norm
        covariance = cast(StationaryKernel, self._kernel).transform_exponents(augmented @ dual, lower_bound)
        if self._offset:
            covariance += self._offset
        whitened = self._inverse_factor.multiply_in_place(covariance.T)
        return weights.dot(whitened).astype(np.float64), np.vecdot(whitened.T, whitened.T)

    def _predict_in_blocks(self, project: Callable[[Floats], tuple[Floats, Floats]], rows: Floats) -> Moments:
        # Only a stationary kernel gets augmented `rows`, and its diagonal does not depend on them.
        prior_variance = self._compute_prior_variance(rows)
        if not (len(self._points) and len(rows)):
            prior_sd = np.sqrt(prior_variance * self._model.prior_variance)
            return Moments(np.zeros(len(rows)), np.full(len(rows), prior_sd))
        row_count = max(_BLOCK_SIZE // len(self._points), 512)
        if len(rows) > row_count:
            blocks = [project(rows[start : start + row_count]) for start in range(0, len(rows), row_count)]
            mean, explained = map(np.concatenate, zip(*blocks, strict=True))
        else:
            mean, explained = project(rows)
        variance = np.subtract(prior_variance, explained, dtype=np.float64)  # k(x, x) − ‖V‖²
        np.maximum(variance, 0.0, out=variance)
        variance *= self._model.prior_variance
        return Moments(mean, np.sqrt(variance, out=variance))
