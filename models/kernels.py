"""The GP's kernels. To add one, subclass `StationaryKernel` or `Kernel` here and list it in `KERNELS`."""

import math
from abc import ABC, abstractmethod

import numpy as np

from explorank.models.arrays import Floats
from explorank.models.linalg import compute_exponents


class Kernel(ABC):
    """A covariance function, in units of s², of points that are scaled by `Model.scale_features`."""

    @abstractmethod
    def compute_matrix(self, a: Floats, b: Floats) -> Floats:
        """Return k(aᵢ, bⱼ), shape (n, m), for `a` (n, d) and `b` (m, d), as a new array."""

    @abstractmethod
    def compute_diagonal(self, points: Floats) -> Floats | float:
        """Return k(x, x) for `points` (..., d), or the one number that all points share."""


class Linear(Kernel):
    """k = x · z: Bayesian linear regression on the centred features. `offset_variance` adds an intercept."""

    def compute_matrix(self, a: Floats, b: Floats) -> Floats:
        return np.asarray(a @ b.T)

    def compute_diagonal(self, points: Floats) -> Floats:
        return np.asarray(np.vecdot(points, points))


class StationaryKernel(Kernel):
    """A kernel k(x, z) = s² · c(r²), where r = ‖x − z‖ is in units of the length scale and c(0) = 1.

    A subclass defines `compute_correlation`, and the GP, its float32 path and batched replay all use it. The
    method `transform_exponents` exists so that a kernel can override it with faster in-place arithmetic.
    """

    # The maximum of 2 · |dc/dr²|, which bounds the float32 error. Infinity disables float32.
    max_slope: float = math.inf

    @abstractmethod
    def compute_correlation(self, squared_distances: Floats) -> Floats:
        """Return c(r²) elementwise."""

    def compute_matrix(self, a: Floats, b: Floats) -> Floats:
        """Return c(‖aᵢ − bⱼ‖²), shape (n, m), for scaled points `a` (n, d) and `b` (m, d)."""
        return self.transform_exponents(compute_exponents(a, b))

    def compute_diagonal(self, points: Floats) -> float:
        return 1.0

    def transform_exponents(self, exponents: Floats, lower_bound: float = 0.0) -> Floats:
        """Return c(r²) from `exponents` −r²/2, which may be overwritten.

        `lower_bound` is a bound on the exponents, if the caller has one. It is a hint for speed only.
        """
        return self.compute_correlation(np.maximum(-2 * exponents, 0))


class RadialBasisFunction(StationaryKernel):
    """c = exp(−r²/2).

    It clips negligible values, whose products would be subnormal numbers and therefore slow.
    """

    max_slope = 1.0

    def compute_correlation(self, squared_distances: Floats) -> Floats:
        return self.transform_exponents(squared_distances / -2)

    def transform_exponents(self, exponents: Floats, lower_bound: float = 0.0) -> Floats:
        if lower_bound < (limit := -28 if exponents.itemsize == 4 else -80):
            np.maximum(exponents, limit, out=exponents)
        return np.exp(exponents, out=exponents)


class Matern12(StationaryKernel):
    """c = exp(−r). Its slope in r² is unbounded at 0, so it always uses float64."""

    def compute_correlation(self, squared_distances: Floats) -> Floats:
        return np.exp(-_scale_distances(squared_distances, 1))

    def transform_exponents(self, exponents: Floats, lower_bound: float = 0.0) -> Floats:
        # The square root would amplify the rounding error in the distance of equal points to 1e-8 or more.
        exponents[exponents > min(-1e-13, 1e-15 * lower_bound)] = 0
        return super().transform_exponents(exponents)


class Matern32(StationaryKernel):
    """c = (1 + √3 r) · exp(−√3 r)."""

    max_slope = 3.0

    def compute_correlation(self, squared_distances: Floats) -> Floats:
        scaled = _scale_distances(squared_distances, 3)
        return (1 + scaled) * np.exp(-scaled)


class Matern52(StationaryKernel):
    """c = (1 + √5 r + 5r²/3) · exp(−√5 r)."""

    max_slope = 5 / 3

    def compute_correlation(self, squared_distances: Floats) -> Floats:
        scaled = _scale_distances(squared_distances, 5)
        polynomial: Floats = 1 + scaled + scaled**2 / 3
        return polynomial * np.exp(-scaled)


def _scale_distances(squared_distances: Floats, factor: int) -> Floats:
    """Return √(factor · r²), clipped where exp(−x) is negligible and its products would be subnormal."""
    limit = 30 if squared_distances.dtype == np.float32 else 80
    return np.sqrt(np.minimum(factor * squared_distances, limit**2))


RBF = RadialBasisFunction()

DEFAULT_KERNEL = "rbf"
KERNELS: dict[str, Kernel] = {
    "rbf": RBF,
    "matern12": Matern12(),
    "matern32": Matern32(),
    "matern52": Matern52(),
    "linear": Linear(),
}
