"""A regression of exact scores on the candidates' inputs, which is much cheaper to evaluate than the model.

Shapes: N candidates, n sampled candidates, d features, E covariates, L landmarks, A anchors, Y targets.
Points are in the augmented form of `linalg.py`.
"""

from collections.abc import Iterator

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.linalg import to_dual_form
from explorank.models.retrieval.covariates import Covariates, Factor
from explorank.models.retrieval.peaks import compute_upper_threshold

_BLOCK_VALUES = 1 << 19  # of a block's points and products, so that they stay in the CPU cache
_MIN_BLOCK_ROWS = 256
_WORD_BYTES = 8
_RIDGE = 1e-6
_MEDIAN_EXPONENT = -1.0  # of the landmarks' kernel
_MIN_EXPONENT = -30.0
_MAX_RARE_COUNT = 3  # sampled candidates; the estimate of a level with so few is raised by its uncertainty
_RARE_LEVEL_SIGMAS = 3
_MAX_VARIANCE_RATIO = 0.7  # an optional factor must reduce the residual variance to this


class Surrogate:
    """Y targets as linear functions of the points, the covariates, the landmarks' kernels and the factors.

    It is fitted to the `targets` (Y, n) of the candidates `sample`, which are rows of `points` (·, d + 2).
    A candidate that the sample does not represent gets the estimate +inf.
    """

    def __init__(
        self,
        points: Floats,
        rows: Ints,
        covariates: Covariates,
        *,
        sample: Ints,
        targets: Floats,
        landmark_count: int = 0,
    ) -> None:
        self._points = points
        self._rows = rows
        self._covariates = covariates.values
        sampled_points: Floats = points.take(rows[sample], axis=0)
        landmark_indices: Ints = np.linspace(0, len(sample) - 1, landmark_count).astype(np.intp)
        self._landmarks = to_dual_form(sampled_points[landmark_indices])  # divided by a squared length scale
        exponents: Floats = self._landmarks @ sampled_points.T
        if landmark_count:
            factor = _MEDIAN_EXPONENT / min(float(np.median(exponents[:, ::16])), -1e-20)
            self._landmarks *= factor
            exponents *= factor
        sampled_covariates: Floats = self._covariates[:, sample]
        parts = [sampled_points.T[:-1], sampled_covariates, _compute_kernels(exponents)]
        weights, intercepts, residuals = _fit_linear(np.concatenate(parts, dtype=np.float64), targets)
        ends = np.cumsum([len(part) for part in parts[:2]])
        point_weights, self._covariate_weights, self._landmark_weights = np.split(weights, ends, axis=1)
        self._point_weights: Floats = np.column_stack([point_weights, intercepts])
        self._covariate_ranges = [
            (-compute_upper_threshold(-values), compute_upper_threshold(values))
            for values in sampled_covariates
        ]
        self._offsets: list[tuple[Factor, Floats]] = []
        self.max_required_offset = 0.0  # of the first target, relative to the average candidate
        for each in covariates.factors:
            self._fit_offsets(each, each.find_levels(sample), residuals)

    def estimate_targets(self, indices: Ints | slice, anchors: Floats | None = None) -> Floats:
        """Return the estimates (Y, ·) of the ascending `indices`, in one pass over their points.

        A point that has a positive dot product with any of `anchors` (A, d + 2) gets the estimate +inf.
        """
        rows = self._rows[indices]
        target_count = len(self._point_weights)
        matrix: Floats = np.concatenate([self._point_weights, self._landmarks], dtype=np.float32)
        estimates: Floats = np.empty((target_count, len(rows)), np.float32)
        for block, products, outliers in _iter_products(self._points, rows, matrix, anchors):
            estimates[:, block] = products[:, :target_count].T
            if len(self._landmarks):
                kernels = _compute_kernels(products[:, target_count:].copy())
                estimates[:, block] += self._landmark_weights @ kernels.T
            estimates[0, block][outliers] = np.inf
        for weights, covariate, (low, high) in zip(
            self._covariate_weights.T, self._covariates, self._covariate_ranges, strict=True
        ):
            values: Floats = covariate[indices]
            estimates += weights[:, None] * values
            estimates[0, (values < low) | (values > high)] = np.inf
        for factor, offsets in self._offsets:
            levels = factor.find_levels(indices)
            for target_estimates, target_offsets in zip(estimates, offsets, strict=True):
                target_estimates += target_offsets.take(levels)
        return estimates

    def _fit_offsets(self, factor: Factor, levels: Ints, residuals: Floats) -> None:
        """Add the mean of each level's `residuals` (Y, n) if that is useful, and subtract it from them."""
        counts: Ints = np.bincount(levels, minlength=factor.level_count)
        sums: Floats = np.array([np.bincount(levels, values, factor.level_count) for values in residuals])
        means: Floats = sums / counts.clip(1)
        remainders: Floats = residuals - means[:, levels]
        free_share = 1 - np.count_nonzero(counts) / len(levels)  # of the degrees of freedom
        is_useful = remainders[0].var() < _MAX_VARIANCE_RATIO * free_share * residuals[0].var()
        if is_useful or factor.is_required:
            residuals[...] = remainders
            if factor.is_required:
                self.max_required_offset += float(means[0].max())
            standard_errors: Floats = remainders[0].std() / np.sqrt(counts.clip(1))
            means[0] += _RARE_LEVEL_SIGMAS * standard_errors * (counts <= _MAX_RARE_COUNT)
            means[0, counts == 0] = np.inf
            self._offsets.append((factor, means.astype(np.float32)))


def find_outliers(points: Floats, rows: Ints, anchors: Floats) -> Ints:
    """Return the indices of the ascending `rows` whose points have a positive product with an anchor."""
    blocks = _iter_products(points, rows, anchors[:0], anchors)
    return np.unique(np.concatenate([block.start + outliers for block, _, outliers in blocks]))


def _fit_linear(design: Floats, targets: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the least-squares weights (Y, ·), intercepts (Y,) and residuals (Y, n). Overwrites `design`."""
    means: Floats = design.mean(axis=1)
    design -= means[:, None]
    gram: Floats = design @ design.T
    # A row whose spread is a rounding error of its mean is constant, and gets the weight 0.
    is_constant = gram.diagonal() <= design.shape[1] * (1e-6 * means) ** 2
    scales: Floats = np.sqrt(np.where(is_constant, np.inf, gram.diagonal()))
    correlations: Floats = gram / scales / scales[:, None] + _RIDGE * np.eye(len(gram))
    target_means: Floats = targets.mean(axis=1)
    centred: Floats = targets - target_means[:, None]
    products: Floats = design @ centred.T / scales[:, None]
    weights: Floats = np.linalg.solve(correlations, products).T / scales
    intercepts: Floats = target_means - weights @ means
    return weights.astype(np.float32), intercepts.astype(np.float32), centred - weights @ design


def _compute_kernels(exponents: Floats) -> Floats:
    exponents.clip(_MIN_EXPONENT, 0, out=exponents)
    return np.exp(exponents, out=exponents)


def _iter_products(
    points: Floats, rows: Ints, matrix: Floats, anchors: Floats | None
) -> Iterator[tuple[slice, Floats, Ints]]:
    """Yield slices of the ascending `rows`, with their points times `matrix`ᵀ, and their outliers."""
    column_count = len(matrix)
    outliers: Ints = np.empty(0, np.intp)
    if anchors is not None:
        padding: Floats = np.zeros(
            (-(column_count + len(anchors)) % _WORD_BYTES, matrix.shape[1]), np.float32
        )
        matrix = np.concatenate([matrix, anchors, padding])
        is_anchor: Mask = np.arange(len(matrix)) >= column_count
    block_rows = max(_BLOCK_VALUES // sum(matrix.shape), _MIN_BLOCK_ROWS)
    for start in range(0, len(rows), block_rows):
        block = slice(start, start + block_rows)
        selected = rows[block]
        first = selected[0]
        is_contiguous = selected[-1] - first == len(selected) - 1
        inputs = points[first : first + len(selected)] if is_contiguous else points.take(selected, axis=0)
        products: Floats = inputs @ matrix.T
        if anchors is not None:
            # Testing eight signs as one word is four times as fast as `any` along such short rows.
            words: Ints = (products > 0).view(np.uint64)
            if column_count:
                words &= is_anchor.view(np.uint64)
            outliers = np.flatnonzero(words != 0) // words.shape[1]
        yield block, products[:, :column_count], outliers
