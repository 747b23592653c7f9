"""Histories of equal length with their candidates, as rectangular arrays that a model scores in one call.

Shapes: B histories, T events, S steps, M candidates (options), P distinct chosen items. Step s predicts the
event at position `steps[s]` of each history from the events before it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class CandidateSets:
    """K sets of catalogue rows, each sorted by item and padded with −1, and the set of each step."""

    log: EventLog
    rows: Ints  # (K, M)
    market: Ints  # (K,), −1 for none
    set_index: Ints  # (B, S), or (B, 1) or (1, 1) where steps or histories share a set
    chosen_first: bool = False  # whether column 0 of every set is the chosen item

    def find_columns(self, items: Ints) -> Ints:
        """Return the column of each of `items` (B, S or 1, n) in its step's set, or −1 if it is absent."""
        set_count, width = self.rows.shape
        stride = len(self.log.items.ids) + 2
        set_index = self.set_index[..., None]
        queries = set_index * stride + items
        if set_count * stride <= 4 * queries.size:  # a dense lookup table is cheaper than a binary search
            columns = np.full(set_count * stride, -1)
            columns[self._sorted_keys] = np.arange(len(self._sorted_keys)) % width
            return np.asarray(columns[queries])
        indices = self._sorted_keys.searchsorted(queries)
        is_present = self._sorted_keys.take(indices, mode="clip") == queries
        return np.asarray(np.where(is_present, indices - set_index * width, -1))

    @cached_property
    def _sorted_keys(self) -> Ints:
        """(K · M,): one ascending key for each (set, item) pair."""
        item_count = len(self.log.items.ids)
        items = np.where(self.rows < 0, item_count, self.log.items.item[self.rows])
        return np.asarray(np.arange(len(items))[:, None] * (item_count + 2) + items).ravel()


@dataclass(frozen=True)
class Batch:
    """B histories of T events, of which S steps are predicted among M candidates each.

    Only the steps where `scored` is true are used. A model must still return finite values for the others.

    Attributes
    ----------
    log : EventLog
        The log that `events` index.
    events : ndarray of shape (B, T)
        The event indices of each history, from its start to the last step.
    steps : ndarray of shape (S,)
        The positions to predict, in ascending order.
    known_from : ndarray of shape (B, T)
        The first position at which each event's rating is known; beyond T for an unrated event.
    wanted : ndarray of shape (B, S)
        The steps that the caller requested. `scored` is the subset that can be scored.
    candidates : CandidateSets
        The candidate set of each step. `options` is its array form.
    untried_only : bool
        Whether items that the history has already chosen are excluded from the candidates.
    """

    log: EventLog
    events: Ints
    steps: Ints
    known_from: Ints
    wanted: Mask
    candidates: CandidateSets
    untried_only: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """(B, S, M)."""
        return *self.wanted.shape, self.candidates.rows.shape[1]

    @property
    def user(self) -> Ints:
        """(B,): the user index of each history."""
        return self.log.user[self.events[:, 0]]

    @cached_property
    def trials(self) -> Ints:
        """(B, S): the index of the event that each step predicts."""
        return self.events[:, self.steps]

    @cached_property
    def options(self) -> Ints:
        """The candidates' catalogue rows; broadcasts to (B, S, M). `penalty` masks the padding, −1."""
        return self.candidates.rows[self.candidates.set_index]

    @cached_property
    def chosen(self) -> Ints:
        """(B, S): the column of the chosen item, or −1 if it is not a candidate."""
        if self.candidates.chosen_first:
            return np.zeros(self.wanted.shape, np.intp)
        return self.candidates.find_columns(self.log.item[self.trials][..., None])[..., 0]

    @cached_property
    def penalty(self) -> Floats | None:
        """An additive logit mask: 0 for a candidate, −inf otherwise. None if no column is masked."""
        is_padding = self.candidates.rows < 0
        penalty = None
        if is_padding.any():
            penalty = np.where(is_padding & ~is_padding[:, :1], -np.inf, 0.0)[self.candidates.set_index]
        if not self.untried_only:
            return penalty
        is_excluded = (self.tried > 0) & self.scored[..., None]
        tried_penalty = self.scatter_to_candidates(np.where(is_excluded, -np.inf, 0.0), 0.0)
        return tried_penalty if penalty is None else tried_penalty + penalty

    @cached_property
    def option_count(self) -> Ints:
        """(B, S): the number of candidates at each step."""
        set_sizes = (self.candidates.rows >= 0).sum(axis=1)
        counts = np.broadcast_to(set_sizes[self.candidates.set_index], self.wanted.shape)
        if not self.untried_only:
            return counts
        return np.asarray(counts - ((self.tried > 0) & (self.past_columns >= 0)).sum(axis=2))

    @cached_property
    def scored(self) -> Mask:
        """(B, S): the requested steps whose chosen item is one of at least two candidates."""
        scored: Mask = self.wanted & (self.chosen >= 0) & (self.option_count > 1)
        return scored & self.log.explored[self.trials] if self.untried_only else scored

    @cached_property
    def rating_order(self) -> Ints:
        """(B, T): `events` in the order in which their ratings became known, unrated events last."""
        if (self.known_from[:, 1:] > self.known_from[:, :-1]).all():
            return self.events
        arrival_times = np.fmax(self.log.time[self.events], self.log.rated_at[self.events])
        return np.take_along_axis(self.events, np.lexsort((arrival_times, self.known_from)), axis=1)

    @cached_property
    def known(self) -> Ints:
        """(B, S): the length of the prefix of `rating_order` that is known at each step."""
        return self._accumulate_by_step(self.known_from, 0, 1)[..., 0]

    @cached_property
    def tried(self) -> Ints:
        """(B, S, P): how often each of the history's distinct items was chosen before each step."""
        labels, items = self.distinct_items
        return self._accumulate_by_step(np.arange(1, labels.shape[1] + 1), labels, items.shape[1])

    @cached_property
    def past_columns(self) -> Ints:
        """(B, S or 1, P): the candidate column of each of the history's distinct items, or −1."""
        return self.candidates.find_columns(self.distinct_items[1][:, None])

    def select_histories(self, histories: Ints) -> Batch:
        """Return the batch of the histories with these indices."""
        candidates = self.candidates
        if len(candidates.set_index) > 1:
            used, set_index = np.unique(candidates.set_index[histories], return_inverse=True)
            candidates = replace(
                candidates, rows=candidates.rows[used], market=candidates.market[used], set_index=set_index
            )
        return replace(
            self,
            events=self.events[histories],
            known_from=self.known_from[histories],
            wanted=self.wanted[histories],
            candidates=candidates,
        )

    def sum_by_item(self, values: Floats) -> Floats:
        """Sum `values` (B, T) by item over the events whose rating is known at each step: (B, S, P)."""
        labels, items = self.distinct_items
        sums = self._accumulate_by_step(self.known_from, labels, items.shape[1], weights=values)
        return np.asarray(sums, np.float64)

    def scatter_to_candidates(self, values: Floats, fill: Floats | float) -> Floats:
        """Expand `values` (B, S, P) to (B, S, M), with `fill` for items that the history never chose."""
        scattered = np.full(self.shape, fill)
        candidate_indices, item_indices = self._past_indices
        scattered.ravel()[candidate_indices] = values.ravel()[item_indices]
        return scattered

    def sum_over_tried(self, values: Floats) -> Floats:
        """Sum `values` (B, S, M) over the candidates that were chosen before each step: (B, S)."""
        candidate_indices, item_indices = self._past_indices
        tried_values = values.ravel()[candidate_indices] * (self.tried.ravel()[item_indices] > 0)
        sums = np.bincount(candidate_indices // self.shape[2], tried_values, self.wanted.size)
        return np.asarray(sums, np.float64).reshape(self.wanted.shape)

    def select_chosen(self, values: Floats) -> Floats:
        """Return the chosen item's entry (B, S) of `values`, which broadcasts to (B, S, M)."""
        if values.shape != self.shape:
            values = np.broadcast_to(values, self.shape)
        return np.asarray(values[self._chosen_indices])

    @cached_property
    def _chosen_indices(self) -> tuple[Ints, ...]:
        return *np.indices(self.wanted.shape, sparse=True), self.chosen

    @cached_property
    def _past_indices(self) -> tuple[Ints, Ints]:
        """Flat indices into (B, S, M) and into (B, S, P) of the history's items that are candidates."""
        columns = np.broadcast_to(self.past_columns, self.tried.shape)
        item_indices = np.flatnonzero(columns >= 0)
        return item_indices // self.tried.shape[2] * self.shape[2] + columns.ravel()[
            item_indices
        ], item_indices

    @cached_property
    def distinct_items(self) -> tuple[Ints, Ints]:
        """Each event's index (B, T) among its history's distinct items, and those items (B, P), padded."""
        chosen = self.log.item[self.events]
        histories = np.arange(len(chosen))[:, None]
        order = chosen.argsort(axis=1)
        labels = np.empty(chosen.shape, np.intp)
        is_new_item = np.diff(chosen[histories, order], axis=1, prepend=-1) > 0
        labels[histories, order] = is_new_item.cumsum(axis=1) - 1
        items = np.full((len(chosen), labels.max() + 1), len(self.log.items.ids) + 1)
        items[histories, labels] = chosen
        return labels, items

    def _accumulate_by_step(
        self, first_position: Ints, labels: Ints | int, label_count: int, *, weights: Floats | None = None
    ) -> NDArray[Any]:
        """(B, S, `label_count`): the running count, or sum of `weights`, of the events with each label."""
        history_count, step_count = self.wanted.shape
        first_step = self.steps.searchsorted(first_position)
        bins = (np.arange(history_count)[:, None] * (step_count + 1) + first_step) * label_count + labels
        bin_count = history_count * (step_count + 1) * label_count
        sums = np.bincount(bins.ravel(), None if weights is None else weights.ravel(), bin_count)
        return sums.reshape(history_count, step_count + 1, label_count)[:, :-1].cumsum(axis=1)
