"""Batches of histories, the input of batched replay and of simulation.

Shapes: B histories, T ratings, S steps, M candidates at a step, P distinct items in a history, d features.
Residuals may have a leading axis, (K, B, …). Means then have it too, at the cost of one factorisation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.linalg import augment_points, to_dual_form
from explorank.models.window import compute_window_starts, label_points

SEGMENT_LENGTH = 512  # ratings that share one factorisation; earlier ones are aggregated by point
BLOCK_SIZE = 1 << 19  # kernel values in memory at a time

_KERNEL_COST = 200  # of one kernel value, in multiply-adds


class PointTable:
    """Points (rows, d) from `Model.scale_features`, centred and augmented once for any number of replays.

    With `allows_float32`, a replay may have errors of up to 1e-4 of a rating's prior sd.
    """

    def __init__(self, points: Floats, *, allows_float32: bool = False) -> None:
        self.points = points
        self.allows_float32 = allows_float32
        self.centre = points.mean(axis=0)
        self.augmented = self.augment_centred(points)
        self.max_squared_norm = float(-2 * self.augmented[:, -2].min())

    @cached_property
    def augmented_float32(self) -> Floats:
        """`augmented`, in float32."""
        return self.augmented.astype(np.float32)

    def augment_centred(self, points: Floats) -> Floats:
        """Return the augmented form of `points` (..., d), relative to the table's centre."""
        return augment_points(points - self.centre)


@dataclass(frozen=True)
class PointHistories:
    """Rated points in the order in which the ratings became known, and the candidates at each step.

    A history with fewer than T ratings is padded at its end with any finite numbers.
    """

    points: Floats  # (B, T, d), from `Model.scale_features`
    residuals: Floats  # (B, T): y − m₀
    known: Ints  # (B, S): the number of ratings known at each step; non-decreasing
    table: PointTable
    offered: Ints  # (B, S, M) rows of `table`; B or S is 1 if all histories or steps share them

    @cached_property
    def step_exponents(self) -> list[Floats]:
        """For each step, −‖x − z‖²/2 (B, known ratings, M). All length scales of a search share them."""
        rated = to_dual_form(self.augmented_points)
        return [
            rated[:, :count] @ self.table.augmented.take(self.offered[:, step], axis=0).mT
            for step, count in enumerate(self.known.max(axis=0))
        ]

    @cached_property
    def augmented_points(self) -> Floats:
        """`points` in the augmented form of `table`."""
        return self.table.augment_centred(self.points)

    @cached_property
    def run_index(self) -> Ints:
        """(B or 1, S): numbers each history's runs of steps with the same candidates."""
        is_changed: Mask = (self.offered[:, 1:] != self.offered[:, :-1]).any(axis=2)
        return np.pad(is_changed.cumsum(axis=1), ((0, 0), (1, 0)))

    @cached_property
    def recurring_candidates(self) -> RecurringCandidates | None:
        """The distinct candidates of each history, if replaying those is faster than replaying each step."""
        history_count, step_count = self.known.shape
        offered: Ints = self.offered.reshape(len(self.offered), -1)
        ordered: Ints = np.sort(offered.astype(np.int32), axis=1)
        is_new: Mask = ordered[:, 1:] != ordered[:, :-1]
        width = 1 + int(np.count_nonzero(is_new, axis=1).max())
        counts: Ints = self.known.max(axis=0)
        stepwise_cost = self.offered.shape[2] * float(counts @ (_KERNEL_COST + counts))
        if width * float(counts[-1]) * (_KERNEL_COST + counts[-1] + 2 * step_count) >= stepwise_cost:
            return None
        order: Ints = offered.argsort(axis=1)
        ranks: Ints = np.zeros(offered.shape, np.intp)
        np.cumsum(is_new, axis=1, out=ranks[:, 1:])
        rows: Ints = np.zeros((len(offered), width), np.intp)
        np.put_along_axis(rows, ranks, ordered, axis=1)
        columns: Ints = np.empty_like(ranks)
        np.put_along_axis(columns, order, ranks, axis=1)
        step_offsets: Ints = width * np.arange(history_count * step_count).reshape(-1, step_count, 1)
        return RecurringCandidates(rows, step_offsets + columns.reshape(self.offered.shape))

    @cached_property
    def segments(self) -> list[list[Segment]]:
        """For each history, its runs of steps that can share a factorisation."""
        return [list(self._split_history(history)) for history in range(len(self.known))]

    def _split_history(self, history: int) -> Iterator[Segment]:
        known = self.known[history]
        points = self.points[history, : known[-1]]
        residuals = self.residuals[..., history, :]
        offered = self.offered[history % len(self.offered)]
        labels = label_points(points)
        starts = compute_window_starts(labels)[known]
        boundaries = np.flatnonzero(np.diff(starts) | np.diff(known // SEGMENT_LENGTH)) + 1
        for begin, end in pairwise([0, *boundaries, len(known)]):
            old = slice(starts[begin], known[begin])
            new = slice(known[begin], known[end - 1])
            _, first, group, counts = np.unique(
                labels[old], return_index=True, return_inverse=True, return_counts=True
            )
            sums = np.zeros((*residuals.shape[:-1], len(first)))
            np.add.at(sums.T, group, residuals[..., old].T)
            histories = PointHistories(
                points=np.concatenate([points[old][first], points[new]])[None],
                residuals=np.concatenate([sums / counts, residuals[..., new]], axis=-1)[..., None, :],
                known=known[None, begin:end] - known[begin] + len(first),
                table=self.table,
                offered=offered[None, begin:end] if len(offered) > 1 else offered[None],
            )
            weights = np.append(counts, np.ones(new.stop - new.start))
            yield Segment(slice(begin, end), histories, weights.astype(np.float64, copy=False))


class RecurringCandidates(NamedTuple):
    """The U distinct candidates of each history."""

    rows: Ints  # (B or 1, U)
    indices: Ints  # (B, S, M): each offered candidate's index into a flattened (B, S, U) array


class Segment(NamedTuple):
    """Consecutive steps of one long history, with the ratings before them aggregated by point."""

    steps: slice
    histories: PointHistories
    rating_counts: Floats  # the number of ratings at each point


class ItemHistories(NamedTuple):
    """Rated items in the order in which the ratings became known, padded like `PointHistories`."""

    rated_items: Ints  # (B, T)
    residuals: Floats  # (B, T): y − m₀
    known: Ints  # (B, S): the number of ratings known at each step
    items: Ints  # (B or 1, P): the item of each column of `HistoryBatch.item_totals`


class ChoiceHistory(Protocol):
    """How each candidate relates to the earlier choices, rated or not. All is 0 before the first choice."""

    def mark_last_choice(self) -> Floats:
        """Return 1 for the item that was chosen last, and 0 for the others."""

    def measure_distances(self) -> Floats:
        """Return the distance from the last choice, in features divided by `feature_scale`."""

    def count_choices(self) -> Floats:
        """Return how often each candidate has been chosen."""


class HistoryBatch(Protocol):
    """Histories in the forms that learners read. An implementation computes each on first access."""

    @property
    def point_histories(self) -> PointHistories:
        """The form for learners that use features."""

    @property
    def item_histories(self) -> ItemHistories:
        """The form for learners that identify items and depend on the order of the ratings."""

    @property
    def item_totals(self) -> tuple[Floats, Floats]:
        """The rating count and the sum of residuals of each item before each step, each (B, S, P)."""

    def scatter_items(self, values: Floats, fill: Floats | float, /) -> Floats:
        """Map `values` (B, S, P) to the candidates (B, S, M), with `fill` for items not in the history."""


class ItemPool:
    """The items that simulated users choose from.

    `points` (rows, d) are scaled features, or None for a learner that uses none. `prior_means` is m₀, one
    number or (rows,). `item_index` (rows,) identifies versions of the same item; by default all rows differ.
    """

    def __init__(
        self, points: Floats | None, prior_means: Floats | float = 0.0, item_index: Ints | None = None
    ) -> None:
        self.points = np.zeros((1, 1)) if points is None else points
        self.table = PointTable(self.points)
        self._prior_means = prior_means
        self._item_index = item_index

    def get_prior_means(self, rows: Ints) -> Floats | float:
        """Return m₀ of `rows`, or the one number that all rows share."""
        return self._prior_means[rows] if isinstance(self._prior_means, np.ndarray) else self._prior_means

    def get_item_indices(self, rows: Ints) -> Ints:
        """Return the item of each of `rows`."""
        return rows if self._item_index is None else self._item_index[rows]


class NextStepBatch:
    """The `HistoryBatch` and the `ChoiceHistory` of one step.

    It follows `chosen` (B, T) and offers `offered` (B or 1, M). `pool` is scaled by `length_scale`.
    """

    def __init__(
        self, pool: ItemPool, *, chosen: Ints, ratings: Floats, offered: Ints, length_scale: float
    ) -> None:
        self._pool = pool
        self._chosen = chosen
        self._offered = offered
        self._length_scale = length_scale
        self._rated = np.isfinite(ratings)
        self._residuals = np.where(self._rated, ratings - pool.get_prior_means(chosen), 0)

    @property
    def point_histories(self) -> PointHistories:
        rows, residuals, known = self._sort_rated_first()
        return PointHistories(
            points=self._pool.points[rows],
            residuals=residuals,
            known=known,
            table=self._pool.table,
            offered=self._offered[:, None],
        )

    @property
    def item_histories(self) -> ItemHistories:
        rows, residuals, known = self._sort_rated_first()
        rated_items, items = map(self._pool.get_item_indices, (rows, self._offered))
        return ItemHistories(rated_items=rated_items, residuals=residuals, known=known, items=items)

    @property
    def item_totals(self) -> tuple[Floats, Floats]:
        return self._rated[:, None] * 1.0 @ self._is_same_item, self._residuals[:, None] @ self._is_same_item

    def scatter_items(self, values: Floats, fill: Floats | float, /) -> Floats:
        return values  # `item_totals` already has one column for each candidate

    def mark_last_choice(self) -> Floats:
        return np.asarray(self._is_same_item[:, -1:].sum(axis=1, keepdims=True), np.float64)

    def measure_distances(self) -> Floats:
        if not self._chosen.shape[1]:
            return np.zeros((len(self._chosen), 1, self._offered.shape[1]))
        last_points = self._pool.points[self._chosen[:, -1:]]
        return compute_distances(last_points, self._pool.table, self._offered[:, None]) * self._length_scale

    def count_choices(self) -> Floats:
        return np.asarray(self._is_same_item.sum(axis=1, keepdims=True), np.float64)

    @cached_property
    def _is_same_item(self) -> Mask:
        """(B, T, M): whether each choice is of each candidate's item."""
        chosen, offered = map(self._pool.get_item_indices, (self._chosen, self._offered))
        return np.asarray(chosen[:, :, None] == offered[:, None])

    def _sort_rated_first(self) -> tuple[Ints, Floats, Ints]:
        """Return the chosen rows and the residuals (B, T) with unrated choices last, and the rated count."""
        order = np.argsort(~self._rated, axis=1, kind="stable")
        rows = np.take_along_axis(self._chosen, order, axis=1)
        return (
            rows,
            np.take_along_axis(self._residuals, order, axis=1),
            self._rated.sum(axis=1, keepdims=True),
        )


def compute_distances(points: Floats, table: PointTable, offered: Ints) -> Floats:
    """Return the distances (B, S, M) from each step's point (B, S, d) to its `offered` rows of `table`."""
    dual = to_dual_form(table.augment_centred(points))
    exponents = np.empty((*points.shape[:2], offered.shape[2]))
    if offered.shape[1] == 1:
        np.matmul(dual, table.augmented[offered[:, 0]].mT, out=exponents)
    else:
        step_count = max(BLOCK_SIZE // (offered[:, 0].size * dual.shape[2]), 1)
        for start in range(0, offered.shape[1], step_count):
            steps = np.s_[:, start : start + step_count]
            exponents[steps] = (table.augmented.take(offered[steps], axis=0) @ dual[steps][..., None])[..., 0]
    exponents[exponents > -1e-12] = 0  # equal points must have distance 0 despite rounding
    return np.asarray(np.sqrt(-2 * exponents))
