"""The window of ratings that the GP uses in a long history. Serving and replay share this rule."""

from typing import NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints

MAX_POINTS = 2500
RETAINED_POINTS = 2000
SMALL_POINT_COUNT = 64  # up to this, neither aggregating nor extending a factor saves time

_MIN_DISTINCT_SHARE = 0.9  # of the rows; with fewer distinct points, aggregating saves time
_SMALL_COUNTS = np.ones(SMALL_POINT_COUNT, np.intp)
_SMALL_ROWS = np.arange(SMALL_POINT_COUNT)


class RatingWindow(NamedTuple):
    """The T ratings in use, grouped into R rows. Several rows may have the same point."""

    points: Floats  # (R, d)
    counts: Ints  # (R,): the number of ratings of each row
    mean_residuals: Floats  # (R,)
    rows: Ints  # (T,): the row of each rating
    residuals: Floats  # (T,)
    first_rating_index: int = 0  # the number of earlier ratings, which have left the window


def build_window(points: Floats, residuals: Floats) -> RatingWindow:
    """Return the window of a history's scaled `points` (T, d) and `residuals` (T,), oldest first."""
    count = len(points)
    if count <= SMALL_POINT_COUNT:
        return RatingWindow(points, _SMALL_COUNTS[:count], residuals, _SMALL_ROWS[:count], residuals)
    window = RatingWindow(points, np.ones(count, np.intp), residuals, np.arange(count), residuals)
    if count <= MAX_POINTS and len(set(points.sum(axis=1).tolist())) >= _MIN_DISTINCT_SHARE * count:
        return window
    return _aggregate_window(window, label_points(points))


def extend_window(window: RatingWindow, points: Floats, residuals: Floats) -> RatingWindow:
    """Return the window after more ratings.

    Each gets a new row, even if its point has one, because that leaves the factor of the existing rows valid.
    The rows are aggregated again once too many are repeats, or the window moves.
    """
    new_rows = np.arange(len(window.points), len(window.points) + len(points))
    extended = RatingWindow(
        points=np.concatenate([window.points, points]),
        counts=np.concatenate([window.counts, np.ones_like(new_rows)]),
        mean_residuals=np.concatenate([window.mean_residuals, residuals]),
        rows=np.concatenate([window.rows, new_rows]),
        residuals=np.concatenate([window.residuals, residuals]),
        first_rating_index=window.first_rating_index,
    )
    if len(extended.points) <= SMALL_POINT_COUNT:
        return extended
    labels = label_points(extended.points)
    if _MIN_DISTINCT_SHARE * len(labels) <= labels.max() + 1 <= MAX_POINTS:
        return extended
    return _aggregate_window(extended, labels)


def _aggregate_window(window: RatingWindow, row_labels: Ints) -> RatingWindow:
    """Drop the ratings that have left the window, and merge the rows that have the same label."""
    labels = row_labels[window.rows]
    start = int(compute_window_starts(labels)[-1])
    residuals = window.residuals[start:]
    first, rows, counts, means = aggregate_ratings(labels[start:], residuals)
    points = window.points[window.rows[start + first]]
    return RatingWindow(points, counts, means, rows, residuals, window.first_rating_index + start)


def label_points(points: Floats) -> Ints:
    """Return a label for each row of `points`. Equal rows share one, numbered by first occurrence."""
    labels: dict[bytes, int] = {}
    normalised = np.add(points, 0.0, order="C")  # −0.0 becomes 0.0
    rows = np.ndarray(len(points), (np.void, normalised.itemsize * points.shape[1]), normalised)
    return np.array([labels.setdefault(row, len(labels)) for row in rows.tolist()], np.intp)


def compute_window_starts(labels: Ints) -> Ints:
    """Return, for t = 0 … T, the index of the first rating in use once t ratings are known.

    All ratings are used up to `MAX_POINTS` distinct points. One more drops the oldest ratings until
    `RETAINED_POINTS` remain. Dropping in steps lets replay share one factorisation among hundreds of choices.
    """
    starts = np.zeros(len(labels) + 1, np.intp)
    if len(labels) <= MAX_POINTS or np.ptp(labels) < MAX_POINTS:
        return starts
    sequence = labels.tolist()
    last_index: dict[int, int] = {}
    start = 0
    for index, label in enumerate(sequence):
        last_index[label] = index
        if len(last_index) > MAX_POINTS:
            while len(last_index) > RETAINED_POINTS:
                if last_index[sequence[start]] == start:
                    del last_index[sequence[start]]
                start += 1
        starts[index + 1] = start
    return starts


def aggregate_ratings(labels: Ints, residuals: Floats) -> tuple[Ints, Ints, Ints, Floats]:
    """Group T ratings by their P distinct `labels`.

    Returns each group's first rating (P,), each rating's group (T,), and the groups' sizes and mean
    residuals (P,).
    """
    _, first, group, counts = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    return first, group, counts, np.bincount(group, residuals, len(first)) / counts
