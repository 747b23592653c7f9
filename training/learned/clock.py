"""Decides whether a log's times measure durations, and estimates their scales."""

import numpy as np

from explorank.data.logs.event_log import EventLog
from explorank.models.learned.past import Clock
from explorank.training.estimators.interface import Training

_UNIX_TIME_RANGE = (1e8, 1e11)  # times in this range are read as Unix seconds: the years 1973 to 5138
_MIN_BASKET_SHARE = 0.05
_MAX_RESOLUTION_SECONDS = 60.0


def has_dates(log: EventLog) -> bool:
    """Return whether `log.time` is in seconds since 1970."""
    lower, upper = _UNIX_TIME_RANGE
    return log.time_kind == "dates" or bool(lower < log.time.min() <= log.time.max() < upper)


def fit_clock(training: Training) -> Clock | None:
    """Return the scales of the training users' gaps, or None if the times only order the choices.

    Numbers that are not dates, such as trial numbers, are durations only if they group choices into baskets.
    """
    log = training.log
    gaps = np.diff(log.time)[(training.events & (log.position > 0))[1:]]
    positive = gaps[gaps > 0]
    if not len(positive) or not (has_dates(log) or 1 - len(positive) / len(gaps) > _MIN_BASKET_SHARE):
        return None
    shortest, typical, longest = np.quantile(positive, [0.01, 0.5, 0.99]).tolist()
    return Clock(resolution=min(shortest / 2, _MAX_RESOLUTION_SECONDS), typical_gap=typical, max_gap=longest)
