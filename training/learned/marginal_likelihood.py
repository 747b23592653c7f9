"""Fits the GP's hyperparameters to the ratings by maximum marginal likelihood."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from explorank.models.arrays import Floats
from explorank.models.linalg import compute_cholesky

_LOG_VARIANCE_BOUNDS = (np.log(1e-5), np.log(100.0))
_LOG_SCALE_BOUNDS = (-4.0, 4.0)
_SCALE_PRIOR_SD = 0.5  # of the logarithm of a feature's relative scale


class RatingSegments(NamedTuple):
    """B segments of T ratings, each from one history."""

    points: Floats  # (B, T, d)
    residuals: Floats  # (B, T), standardised to a variance near 1


class Hyperparameters(NamedTuple):
    """The variances are in units of the squared residuals, and the scales in units of the points."""

    prior_variance: float
    offset_variance: float
    noise_variance: float
    length_scale: float
    relative_scales: Floats  # (d,): each feature's length scale divided by `length_scale`


def maximise_marginal_likelihood(segments: Sequence[RatingSegments]) -> Hyperparameters:
    """Run L-BFGS from the best of three initial length scales."""
    feature_count = segments[0].points.shape[2]
    rating_count = sum(segment.residuals.size for segment in segments)

    def compute_loss(log_parameters: Floats) -> tuple[float, Floats]:
        """`log_parameters` are in the order of `Hyperparameters`."""
        log_relative = log_parameters[4:]
        log_scales = log_parameters[3] + log_relative
        values, gradients = zip(
            *(compute_negative_log_evidence(segment, log_parameters[:3], log_scales) for segment in segments),
            strict=True,
        )
        by_variance, by_scale = np.split(np.sum(gradients, axis=0), [3])
        value = sum(values) + 0.5 * np.sum(log_relative**2) / _SCALE_PRIOR_SD**2
        gradient = np.concatenate(
            [by_variance, [by_scale.sum()], by_scale + log_relative / _SCALE_PRIOR_SD**2]
        )
        return float(value / rating_count), gradient / rating_count

    starts = [np.append(np.log([0.4, 0.2, 0.4, scale]), np.zeros(feature_count)) for scale in (0.25, 1, 3)]
    result = minimize(
        compute_loss,
        min(starts, key=lambda start: compute_loss(start)[0]),
        jac=True,
        method="L-BFGS-B",
        bounds=[_LOG_VARIANCE_BOUNDS] * 3 + [_LOG_SCALE_BOUNDS] * (1 + feature_count),
        options={"maxfun": 40, "ftol": 1e-5},
    )
    optimum = np.exp(result.x)
    return Hyperparameters._make([*optimum[:4].tolist(), optimum[4:]])


def compute_negative_log_evidence(
    segments: RatingSegments, log_variances: Floats, log_scales: Floats
) -> tuple[float, Floats]:
    """Return −log p(y) up to a constant, and its gradient in log (s², offset, σ²) and `log_scales` (d,).

    With the covariance K and α = K⁻¹y, the derivative in any θ is Σ (K⁻¹ − ααᵀ) ∘ ∂K/∂θ / 2.
    """
    signal, offset, noise = np.exp(log_variances)
    points = (segments.points - segments.points[:, :1]) * np.exp(-log_scales)
    half_norms = 0.5 * np.vecdot(points, points)
    exponent = points @ points.copy().mT - half_norms[:, :, None] - half_norms[:, None]
    kernel = signal * np.exp(np.clip(exponent, -40, 0))
    covariance = kernel + offset + noise * np.eye(points.shape[1])
    log_determinant = 2 * np.log(np.einsum("bii->bi", compute_cholesky(covariance))).sum()
    inverse = np.linalg.inv(covariance)
    alpha = inverse @ segments.residuals[..., None]
    weights = inverse - alpha * alpha.mT
    kernel *= weights
    # Σᵢⱼ Mᵢⱼ(xᵢ − xⱼ)² = 2 Σᵢ xᵢ(xᵢ Σⱼ Mᵢⱼ − (Mx)ᵢ) for a symmetric M.
    by_scale = np.einsum("btd,btd->d", points, points * kernel.sum(axis=2)[..., None] - kernel @ points)
    by_variance = np.array([kernel.sum(), offset * weights.sum(), noise * np.einsum("bii->", weights)]) / 2
    value = 0.5 * float(np.sum(alpha[..., 0] * segments.residuals) + log_determinant)
    return value, np.append(by_variance, by_scale)
