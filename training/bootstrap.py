"""Percentile bootstrap intervals of metrics that are functions of sums over users."""

import numpy as np

from explorank.models.arrays import Floats

type Interval = tuple[float, float]

_RESAMPLE_COUNT = 2000


def resample_totals(sums: Floats, seed: int) -> Floats:
    """Return the totals (resamples, …) of `sums` (units, …). One seed gives one set of resamples."""
    unit_count = len(sums)
    resample_count = _RESAMPLE_COUNT if unit_count > 1 else 0
    units = np.random.default_rng(seed).integers(unit_count, size=(resample_count, unit_count))
    units += unit_count * np.arange(resample_count)[:, None]
    counts = np.bincount(units.ravel(), minlength=units.size).reshape(units.shape)
    return np.tensordot(counts.astype(np.float64), sums, axes=1)


def compute_percentile_interval(samples: Floats) -> Interval | None:
    """Return the central 95% of the finite `samples`, or None if there are none."""
    samples = samples[np.isfinite(samples)]
    if not len(samples):
        return None
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(low), float(high)
