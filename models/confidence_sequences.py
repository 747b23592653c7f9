"""Intervals and a test for an A/B experiment that stay valid however often they are computed.

A metric is a ratio Σy / Σx of sums over users, who are the independent units. Its variance is that of the
delta method. The boundary is the normal mixture of Waudby-Smith et al., "Time-uniform central limit theory
and asymptotic confidence sequences" (2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import lgamma, log, log1p, sqrt

type Interval = list[float]  # the low and the high end

ERROR_RATE = 0.05
MIN_USERS = 30  # with fewer, the normal approximation is poor

_MIXTURE_PRECISION = 250  # the boundary is tightest at about eight times this many observations
_PSEUDO_OUTCOMES = 4  # added to a rate's squared residuals, so that a count near 0 has a wide interval
_PSEUDO_USERS = 5  # inflates a variance about as Student's t would widen the interval
_SHARE_CONCENTRATION = 100  # of the Dirichlet prior on the arms' true shares
_MISMATCH_ERROR_RATE = 0.001


@dataclass(slots=True)
class ClusteredRatio:
    """The sufficient statistics of Σy / Σx. `is_rate` says that y counts successes among x trials."""

    is_rate: bool
    user_count: int = 0
    sum_y: float = 0.0
    sum_x: float = 0.0
    sum_yy: float = 0.0
    sum_xy: float = 0.0
    sum_xx: float = 0.0

    def add_user(self, y: float, x: float) -> None:
        """Add one user's numerator and denominator."""
        self.user_count += x > 0
        self.sum_y += y
        self.sum_x += x
        self.sum_yy += y * y
        self.sum_xy += x * y
        self.sum_xx += x * x

    @property
    def value(self) -> float:
        """Σy / Σx."""
        return self.sum_y / self.sum_x

    def sum_squared_residuals(self) -> float:
        """Return Σ(y − value · x)², with corrections for few users and for few outcomes."""
        value = self.value
        total = max(self.sum_yy - 2 * value * self.sum_xy + value**2 * self.sum_xx, 0)
        return total * (1 + _PSEUDO_USERS / self.user_count) + self.is_rate * _PSEUDO_OUTCOMES

    def compute_variance(self) -> float:
        """Return the variance of `value`."""
        return self.sum_squared_residuals() / self.sum_x**2


def compute_interval(ratio: ClusteredRatio) -> Interval | None:
    """Return the current interval of a 95% confidence sequence, or None if there are too few users."""
    if ratio.user_count < MIN_USERS:
        return None
    half_width = _compute_boundary(ratio.sum_x, ERROR_RATE) * sqrt(ratio.compute_variance())
    low = ratio.value - half_width
    high = ratio.value + half_width
    return [max(low, 0.0), min(high, 1.0)] if ratio.is_rate else [low, high]


def compute_difference_interval(
    arm: ClusteredRatio, baseline: ClusteredRatio, comparison_count: int
) -> Interval | None:
    """Like `compute_interval`, for arm − baseline. It holds jointly for `comparison_count` differences."""
    if min(arm.user_count, baseline.user_count) < MIN_USERS:
        return None
    # A small arm that has missed a skewed metric's tail underestimates its variance, unlike the pooled arms.
    total_x = arm.sum_x + baseline.sum_x
    pooled_residuals = arm.sum_squared_residuals() + baseline.sum_squared_residuals()
    pooled_variance = pooled_residuals / total_x * (1 / arm.sum_x + 1 / baseline.sum_x)
    variance = max(arm.compute_variance() + baseline.compute_variance(), pooled_variance)
    boundary = _compute_boundary(min(arm.sum_x, baseline.sum_x), ERROR_RATE / comparison_count)
    half_width = boundary * sqrt(variance) + 1e-12 * abs(arm.value)  # the second term covers rounding
    difference = arm.value - baseline.value
    low, high = difference - half_width, difference + half_width
    return [max(low, -1.0), min(high, 1.0)] if arm.is_rate else [low, high]


def has_sample_ratio_mismatch(user_counts: Sequence[int], shares: Sequence[float]) -> bool:
    """Return whether the arms' `user_counts` contradict their assigned `shares`, which sum to 1.

    The Dirichlet-multinomial Bayes factor is a martingale under those shares. By Ville's inequality it ever
    exceeds the threshold with a probability of at most 0.001.
    """
    log_bayes_factor = lgamma(_SHARE_CONCENTRATION) - lgamma(_SHARE_CONCENTRATION + sum(user_counts))
    for count, share in zip(user_counts, shares, strict=True):
        prior_count = _SHARE_CONCENTRATION * share
        log_bayes_factor += lgamma(prior_count + count) - lgamma(prior_count) - count * log(share)
    return log_bayes_factor > -log(_MISMATCH_ERROR_RATE)


def _compute_boundary(observation_count: float, error_rate: float) -> float:
    """Return the half-width in standard errors."""
    information = observation_count / _MIXTURE_PRECISION
    return sqrt((1 + 1 / information) * (log1p(information) - 2 * log(error_rate)))
