"""Exponentially decayed choice counts. Serving and replay both count here, one whole period at a time.

A choice's weight halves for every `half_life` choices in later periods, so counts do not depend on the unit
of time. A `popularity` argument is that entry of a model file's `learned`.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np

from explorank.models.arrays import Floats, Ints

MAX_COUNTED_ITEMS = 100_000
PSEUDO_COUNTS = np.array([0.05, 0.1, 0.3])  # from the shortest half-life to the longest

_DECIMALS = 9
_MIN_COUNT_FOR_DECAY = 0.01  # a smaller count has too few digits to estimate its decay from


def compute_log_counts(counts: Floats) -> Floats:
    """Return `EncodedItems.popularity` of `counts` (..., 3). It is 0 for an item that was never chosen."""
    return np.asarray(np.log1p(counts / PSEUDO_COUNTS), np.float32)


def compute_popularity_evidence(total: Floats | float) -> Floats:
    """Return the log sample size of the counts, given their `total` under the longest half-life."""
    return np.asarray(np.log1p(total / 100))


class DecayedCounts:
    """The counts of items 0 … n − 1 at any time, given `initial` (n, 3) and the choices since `until`.

    A *step* is a period with at least one choice. Each choice counts `weight` times.
    """

    def __init__(
        self, popularity: Mapping[str, Any], initial: Floats, items: Ints, times: Floats, weight: float = 1.0
    ) -> None:
        self.period: float = popularity["period"]
        self.rates = -np.log(2) / np.array(popularity["half_lives"])
        uncounted = times >= popularity["until"]
        self.periods, choice_steps, step_sizes = np.unique(
            times[uncounted] // self.period, return_inverse=True, return_counts=True
        )
        self.cumulative_choices = np.concatenate([[0], step_sizes.cumsum()]) * weight  # after each step
        step_count = len(self.cumulative_choices)
        self.totals = np.full(step_count, initial[:, -1].sum())

        # Each item has one initial entry, and one for each step in which it was chosen.
        item_count = len(initial)
        changed, increments = np.unique(
            (choice_steps + 1) * item_count + items[uncounted], return_counts=True
        )
        steps, entry_items = np.divmod(np.concatenate([np.arange(item_count), changed]), max(item_count, 1))
        values = np.concatenate(
            [initial, np.repeat(weight * increments[:, None], len(PSEUDO_COUNTS), axis=1)]
        )
        latest_entry = np.arange(item_count)
        for step, (begin, end) in enumerate(pairwise(steps.searchsorted(np.arange(step_count) + 1)), 1):
            previous = latest_entry[entry_items[begin:end]]
            values[begin:end] += values[previous] * self._compute_decay(steps[previous], step)
            latest_entry[entry_items[begin:end]] = np.arange(begin, end)
            decayed_total = self.totals[step - 1] * self._compute_decay(step - 1, step)[-1]
            self.totals[step] = decayed_total + weight * step_sizes[step - 1]
        keys = entry_items * step_count + steps
        order = keys.argsort()
        self._keys = keys[order]
        self._steps = steps[order]
        self._values = values[order]

    def find_steps(self, times: Floats) -> Ints:
        """Return the number of steps that had ended by each of `times`."""
        return np.asarray(self.periods.searchsorted(times // self.period))

    def get_counts(self, items: Ints, step: Ints | int) -> Floats:
        """Return the counts (..., 3) of `items` after `step`. The arguments broadcast."""
        entry = self._keys.searchsorted(items * len(self.cumulative_choices) + step, side="right") - 1
        return np.asarray(self._values.take(entry, axis=0) * self._compute_decay(self._steps[entry], step))

    def _compute_decay(self, start: Ints | int, end: Ints | int) -> Floats:
        elapsed = self.cumulative_choices[end] - self.cumulative_choices[start]
        return np.asarray(np.exp(elapsed[..., None] * self.rates))


def get_count_cutoff(popularity: Mapping[str, Any], now: float) -> float:
    """Return the start of the period that contains `now`, or the existing `until` if that is later."""
    return float(max(now // popularity["period"] * popularity["period"], popularity["until"]))


def recount_popularity(
    popularity: Mapping[str, Any], item_ids: Sequence[str], times: Floats, until: float, weight: float = 1.0
) -> dict[str, Any]:
    """Return `popularity` with the choices between its own `until` and this `until` added.

    `times` are Unix times in seconds, in any order. For a sample, `weight` is the inverse sampling rate.
    """
    row_by_id = _index_items(popularity["items"], item_ids)
    items = np.array([row_by_id[item_id] for item_id in item_ids], np.int64)
    included = times < until
    decayed = DecayedCounts(
        popularity, _read_counts(popularity, row_by_id), items[included], times[included], weight=weight
    )
    counts = decayed.get_counts(np.arange(len(row_by_id)), len(decayed.periods))
    return {**popularity, "until": until, **_serialise_counts(list(row_by_id), counts)}


def compute_popularity_update(
    old: Mapping[str, Any], new: Mapping[str, Any], tolerance: float
) -> dict[str, Any] | None:
    """Return the update that brings the log counts of `old` within `tolerance` of `new`, or None if they are.

    An update multiplies all counts by `decay`, then overwrites those of its `items`. An item that was not
    chosen in between has only decayed, so it is not listed.
    """
    row_by_id = _index_items(old["items"], new["items"])
    before = _read_counts(old, row_by_id)
    after = _read_counts(new, row_by_id)
    decay = np.ones(len(PSEUDO_COUNTS))
    for column, (old_counts, new_counts) in enumerate(zip(before.T, after.T, strict=True)):
        measurable = old_counts > _MIN_COUNT_FOR_DECAY
        if len(ratios := new_counts[measurable] / old_counts[measurable]):
            # New choices raise many ratios and erasures lower few, so a low quantile is the pure decay.
            decay[column] = np.quantile(ratios, 0.1, method="lower")
    listed = (abs(before * decay - after) > tolerance * (PSEUDO_COUNTS + after)).any(axis=1)
    listed |= ~after.any(axis=1)
    if not listed.any() and (abs(decay - 1) <= tolerance).all():
        return None
    items = list(compress(row_by_id, listed))
    return {"until": new["until"], "decay": decay.tolist(), "items": items, "counts": after[listed].tolist()}


def build_replacement_update(new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the update that turns any `popularity` into `new`."""
    return {
        "until": new["until"],
        "decay": [0.0] * len(PSEUDO_COUNTS),
        "items": new["items"],
        "counts": new["counts"],
    }


def apply_popularity_updates(file: Mapping[str, Any], updates: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the model `file` after `updates` of its popularity, oldest first."""
    popularity = file["learned"]["popularity"]
    row_by_id = _index_items(popularity["items"], *(update["items"] for update in updates))
    counts = _read_counts(popularity, row_by_id)
    for update in updates:
        counts *= update["decay"]
        _overwrite_counts(counts, update, row_by_id)
    popularity = {**popularity, "until": updates[-1]["until"], **_serialise_counts(list(row_by_id), counts)}
    return {**file, "learned": {**file["learned"], "popularity": popularity}}


def _index_items(*item_ids: Sequence[str]) -> dict[str, int]:
    return {item_id: row for row, item_id in enumerate(dict.fromkeys(chain(*item_ids)))}


def _read_counts(popularity: Mapping[str, Any], row_by_id: Mapping[str, int]) -> Floats:
    """Return counts (rows, 3), with 0 for the items that `popularity` does not list."""
    counts = np.zeros((len(row_by_id), len(PSEUDO_COUNTS)))
    _overwrite_counts(counts, popularity, row_by_id)
    return counts


def _overwrite_counts(counts: Floats, source: Mapping[str, Any], row_by_id: Mapping[str, int]) -> None:
    rows = [row_by_id[item_id] for item_id in source["items"]]
    counts[rows] = np.reshape(source["counts"], (-1, len(PSEUDO_COUNTS)))


def _serialise_counts(item_ids: Sequence[str], counts: Floats) -> dict[str, Any]:
    """Return the `items` and `counts` of a model file, by descending count."""
    counts = counts.round(_DECIMALS)
    rows = np.argsort(-counts.sum(axis=1), kind="stable")[: min(counts.any(axis=1).sum(), MAX_COUNTED_ITEMS)]
    return {"items": [item_ids[row] for row in rows], "counts": counts[rows].tolist()}
