"""Detects and removes the selection bias of a catalogue that was built from its own log.

If the catalogue holds only items that were chosen, an item that has not been chosen yet is certain to be
chosen later, which says nothing about the users. The bias is the same for all such items, so it cancels when
an item's first occurrence is compared only with other unchosen items, and any other choice with chosen ones.
"""

import numpy as np

from explorank.models.arrays import Ints, Mask
from explorank.training.diagnostics import lacks_unchosen_items
from explorank.training.replay.choice_sample import TimeKeys, get_time_keys
from explorank.training.replay.trials import Trials

_MIN_DISPERSION = 2.0  # the variance-to-mean ratio of the item counts, which is at most 1 for random choices


class FirstOccurrenceBias:
    """When each item of a log was first chosen by any user."""

    def __init__(self, trials: Trials) -> None:
        sample = trials.choice_sample
        self._log = trials.log
        self._first_keys: TimeKeys = np.append(sample.first_keys, np.inf)[sample.find_items(trials.log)]

    def was_chosen_before(self, items: Ints, events: Ints) -> Mask:
        """Return whether any user chose `items` before `events`. The arguments broadcast."""
        return np.asarray(self._first_keys[items] < get_time_keys(self._log, events))

    def find_comparable(self, items: Ints, events: Ints) -> Mask:
        """Return which `items` (B, N) have the same `was_chosen_before` as the choices at `events` (B,)."""
        is_repeat = self.was_chosen_before(self._log.item[events], events)
        return np.asarray(self.was_chosen_before(items, events[:, None]) == is_repeat[:, None])

    def exceeds_random_rate(self, items: Ints, events: Ints) -> bool:
        """Return whether more `events` are first occurrences than uniform draws from `items` would be."""
        keys = get_time_keys(self._log, events)
        chosen_fraction = np.sort(self._first_keys[items]).searchsorted(keys) / len(items)
        return bool(self.was_chosen_before(self._log.item[events], events).sum() < chosen_fraction.sum())


def detect_first_occurrence_bias(trials: Trials) -> FirstOccurrenceBias | None:
    """Return the bias if the catalogue makes previously chosen items look less likely, and otherwise None."""
    log = trials.log
    if trials.alternatives in ("logged", "average") or not lacks_unchosen_items(trials):
        return None
    listed_items = np.unique(log.items.item[log.items.listed])
    (events,) = (log.explored & log.items.listed[log.item_row]).nonzero()
    bias = FirstOccurrenceBias(trials)
    return bias if bias.exceeds_random_rate(listed_items, events) else None


def has_overdispersed_counts(trials: Trials) -> bool:
    """Return whether some items are clearly more popular than random choice would make them."""
    counts = trials.choice_sample.history_counts
    return bool(counts.var() > _MIN_DISPERSION * counts.mean())
