"""Pairwise distances as matrix products, and Cholesky factorisation.

An *exponent* is −‖x − z‖²/2. The *augmented* form of a point z is [z, −‖z‖²/2, 1], and the *dual* form of a
point x is [x, 1, −‖x‖²/2], so that their dot product is the exponent.

SciPy loads a subpackage on first access, so commands that compute nothing, such as `export`, start sooner.
"""

import numpy as np
import scipy

from explorank.models.arrays import Floats

# The lower bound of σ²/s²: float64 cannot distinguish a smaller noise variance from zero.
MIN_RELATIVE_NOISE = 1e-12

# ‖a‖² + ‖b‖² − 2a·b has a rounding error of about 1e-16 · ‖a‖². Both limits apply to ‖a‖²/2.
_RECENTRE_THRESHOLD = 10  # above this, the origin moves to one of the points
_DIRECT_DISTANCE_THRESHOLD = 1e5  # above this, coordinates are subtracted directly
_MAX_DIRECT_FEATURES = 8  # up to this feature count, direct subtraction is also faster
_MAX_LAPACK_SIZE = 256


def find_max(values: Floats) -> float:
    """Return the maximum of non-empty `values`, with a third of the call overhead of `max`."""
    return float(values.item(values.argmax()))


def compute_exponents(a: Floats, b: Floats) -> Floats:
    """Return −‖aᵢ − bⱼ‖²/2, shape (n, m), for `a` (n, d) and `b` (m, d). Rounding may exceed 0."""
    exponents: Floats
    if a.shape[1] > _MAX_DIRECT_FEATURES and len(a):
        left = a
        right = b
        half_norms = np.vecdot(a, a) / 2
        if (max_half_norm := find_max(half_norms)) > _RECENTRE_THRESHOLD:
            left = a - a[0]
            right = left if b is a else b - a[0]
            half_norms = np.vecdot(left, left) / 2
            max_half_norm = find_max(half_norms)
        if max_half_norm < _DIRECT_DISTANCE_THRESHOLD:
            exponents = left @ right.T
            exponents -= half_norms[:, None]
            exponents -= half_norms if b is a else np.vecdot(right, right) / 2
            return np.asarray(exponents)
    exponents = scipy.spatial.distance.cdist(a, b, "sqeuclidean")
    exponents *= -0.5
    return exponents


def augment_points(points: Floats, dtype: type[np.floating] = np.float64) -> Floats:
    """Return the augmented form (..., d + 2) of `points` (..., d)."""
    augmented = np.empty((*points.shape[:-1], points.shape[-1] + 2), dtype)
    augmented[..., -1] = 1
    augmented[..., :-2] = points
    augmented[..., -2] = -0.5 * np.einsum("...i,...i->...", points, points)
    return augmented


def augment_float32(points: Floats) -> Floats:
    """Return the augmented form in float32, with coordinates clipped so that the squared norm is finite."""
    is_small = np.vdot(points, points) < 1e30
    return augment_points(points if is_small else np.clip(points, -1e15, 1e15), np.float32)


def to_dual_form(augmented: Floats) -> Floats:
    """Return the dual form of augmented points, by swapping the last two columns."""
    return np.concatenate([augmented[..., :-2], augmented[..., :-3:-1]], axis=-1)


def compute_cholesky(matrix: Floats) -> Floats:
    """Return L with LLᵀ = `matrix` (..., n, n). If rounding requires jitter, it is added in place."""
    if matrix.ndim == 2 and len(matrix) <= _MAX_LAPACK_SIZE:
        lower: Floats
        # A third faster than NumPy, but it holds the GIL.
        lower, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=1)
        if not failed:
            return lower
    jitter = MIN_RELATIVE_NOISE
    while True:
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            if not np.isfinite(matrix).all():
                raise
            jitter *= 10
            np.einsum("...ii->...i", matrix)[...] += jitter


def invert_lower(lower: Floats) -> Floats:
    """Invert a lower triangular matrix in place.

    Block recursion uses only matrix products, which are three times as fast as LAPACK and release the GIL.
    """
    half = len(lower) // 2
    if half > 32:
        top = invert_lower(lower[:half, :half])
        bottom = invert_lower(lower[half:, half:])
        np.negative(bottom @ lower[half:, :half] @ top, out=lower[half:, :half])
    elif len(lower):
        inverse, _ = scipy.linalg.lapack.dtrtri(lower, lower=1, overwrite_c=1)
        if inverse is not lower:  # SciPy has copied a matrix that is not in Fortran order
            lower[...] = inverse
    return lower
