"""Comparison metrics, computed from sums that add up across batches, folds and partitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import combinations
from typing import Self

import numpy as np
from scipy.special import ndtri

from explorank.data.logs.event_log import EventLog
from explorank.evaluation.comparison.results import CalibrationBin, Difference, Score
from explorank.models.arrays import Floats, Ints
from explorank.training.bootstrap import compute_percentile_interval, resample_totals
from explorank.training.metrics import Outcomes

_CALIBRATION_BIN_COUNT = 10
_MIN_PROBABILITY = 1e-12
_Z_90 = float(ndtri(0.95))


class Sum(IntEnum):
    """The index of each additive statistic on the last axis of `MetricAccumulator.sums`."""

    CHOICES = 0
    RANDOM_LOG_LIKELIHOOD = 1
    LOG_LIKELIHOOD = 2
    TOP_1 = 3
    TOP_10 = 4
    EXPLORE_LOSS = 5
    RATINGS = 6
    SQUARED_ERROR = 7
    RATING_INTERVALS = 8
    COVERED_RATINGS = 9
    USERS = 10  # this and the next are set by `add_user_statistics`
    USER_PSEUDO_R2 = 11


@dataclass(frozen=True)
class MetricAccumulator:
    """`sums`, of shape (keys, models, len(Sum)), for the sorted, distinct integer `keys`."""

    keys: Ints
    sums: Floats

    @classmethod
    def from_rows(cls, keys: Ints, sums: Floats) -> Self:
        """Add up the rows of `sums` that share a key."""
        if (np.diff(keys) < 0).any():
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            sums = sums[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        return cls(keys[starts], np.add.reduceat(sums, starts) if len(starts) < len(keys) else sums)

    @classmethod
    def from_parts(cls, parts: Sequence[MetricAccumulator]) -> Self:
        """Add up several accumulators."""
        return cls.from_rows(
            np.concatenate([part.keys for part in parts]), np.concatenate([part.sums for part in parts])
        )


def add_user_statistics(sums: Floats) -> Floats:
    """Return a copy of `sums`, whose rows are each one whole user, with the per-user statistics set."""
    sums = sums.copy()
    sums[..., Sum.USERS] = 1
    sums[..., Sum.USER_PSEUDO_R2] = _compute_pseudo_r2(sums)
    return sums


def compute_trial_sums(
    log: EventLog, events: Ints, option_counts: Ints, outcomes: Sequence[Outcomes]
) -> Floats:
    """Return the statistics of each scored event, shape (events, models, len(Sum))."""
    rating = log.rating[events]
    explored = log.explored[events]
    all_sums = np.zeros((len(outcomes), len(Sum), len(events)))
    all_sums[:, Sum.CHOICES] = 1
    all_sums[:, Sum.RANDOM_LOG_LIKELIHOOD] = -np.log(option_counts)
    for sums, outcome in zip(all_sums, outcomes, strict=True):
        likelihood = np.where(explored, outcome.explore_probability, 1 - outcome.explore_probability)
        error = np.abs(rating - outcome.rating)
        sums[Sum.LOG_LIKELIHOOD] = outcome.log_probability
        sums[Sum.TOP_1] = outcome.compute_hit_rate(1)
        sums[Sum.TOP_10] = outcome.compute_hit_rate(10)
        sums[Sum.EXPLORE_LOSS] = -np.log(likelihood.clip(_MIN_PROBABILITY))
        sums[Sum.RATINGS] = np.isfinite(error)
        sums[Sum.SQUARED_ERROR] = np.nan_to_num(error**2)
        sums[Sum.RATING_INTERVALS] = np.isfinite(error + outcome.rating_sd)
        sums[Sum.COVERED_RATINGS] = error <= _Z_90 * outcome.rating_sd
    return all_sums.transpose(2, 0, 1)


def compute_calibration_sums(log: EventLog, events: Ints, outcomes: Sequence[Outcomes]) -> Floats:
    """Return each bin's choices, predicted explorations and observed ones, shape (models, 3, bins)."""
    explored = log.explored[events]
    sums = []
    for outcome in outcomes:
        probability = outcome.explore_probability
        # The offset keeps rounding error from changing the bin of a boundary value such as 0.9.
        bins = (probability * _CALIBRATION_BIN_COUNT + 1e-9).astype(np.intp)
        bins = bins.clip(max=_CALIBRATION_BIN_COUNT - 1)
        sums.append(
            [np.bincount(bins, weights, _CALIBRATION_BIN_COUNT) for weights in (None, probability, explored)]
        )
    return np.array(sums, np.float64)


def compute_calibration(sums: Floats) -> tuple[float, list[CalibrationBin]]:
    """Return the expected calibration error and the non-empty bins, from one model's (3, bins) sums."""
    counts, predicted, observed = sums
    bins = [CalibrationBin(int(n), float(p / n), float(o / n)) for n, p, o in sums.T if n]
    return float(np.abs(predicted - observed).sum() / counts.sum()), bins


def bootstrap_scores(names: Sequence[str], sums: Floats, seed: int) -> tuple[list[Score], list[Difference]]:
    """Return each model's metrics and each pair's difference, with 95% percentile bootstrap intervals.

    `sums` has shape (units, models, len(Sum)). A unit is one user, or a hash bucket of users.
    """
    metrics = _compute_metrics(sums.sum(axis=0))
    resampled = _compute_metrics(resample_totals(sums, seed))
    scores = []
    for index, name in enumerate(names):
        values = {metric: float(by_model[index]) for metric, by_model in metrics.items()}
        intervals = {
            metric: interval
            for metric in metrics
            if (interval := compute_percentile_interval(resampled[metric][:, index]))
        }
        rmse = values.pop("rating_rmse")
        coverage = values.pop("rating_coverage")
        scores.append(
            Score(
                name=name,
                interval=intervals.get("pseudo_r2"),
                intervals=intervals,
                rating_rmse=None if np.isnan(rmse) else rmse,
                rating_coverage=None if np.isnan(coverage) else coverage,
                **values,
            )
        )
    r2 = metrics["pseudo_r2"]
    resampled_r2 = resampled["pseudo_r2"]
    differences = [
        Difference(
            model=names[better],
            other=names[worse],
            difference=float(r2[better] - r2[worse]),
            interval=compute_percentile_interval(resampled_r2[:, better] - resampled_r2[:, worse]),
        )
        for better, worse in combinations(np.argsort(-r2.round(9), kind="stable"), 2)
    ]
    return scores, differences


def _compute_pseudo_r2(sums: Floats) -> Floats:
    return 1 - sums[..., Sum.LOG_LIKELIHOOD] / sums[..., Sum.RANDOM_LOG_LIKELIHOOD]


def _compute_metrics(totals: Floats) -> dict[str, Floats]:
    total = np.moveaxis(totals, -1, 0)
    with np.errstate(invalid="ignore"):  # the rating metrics are 0 / 0 without ratings
        return {
            "log_likelihood": total[Sum.LOG_LIKELIHOOD],
            "pseudo_r2": _compute_pseudo_r2(totals),
            "mean_user_pseudo_r2": total[Sum.USER_PSEUDO_R2] / total[Sum.USERS],
            "top_1": total[Sum.TOP_1] / total[Sum.CHOICES],
            "top_10": total[Sum.TOP_10] / total[Sum.CHOICES],
            "explore_log_loss": total[Sum.EXPLORE_LOSS] / total[Sum.CHOICES],
            "rating_rmse": np.sqrt(total[Sum.SQUARED_ERROR] / total[Sum.RATINGS]),
            "rating_coverage": total[Sum.COVERED_RATINGS] / total[Sum.RATING_INTERVALS],
        }
