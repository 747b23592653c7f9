"""Warnings that the candidate sets differ from those that the users actually had."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from explorank.data.diagnostics import Diagnostic
from explorank.models.arrays import Ints
from explorank.training.replay.partitions import Partitions
from explorank.training.replay.skipped import Skipped, list_skipped_warnings
from explorank.training.replay.trials import Trials

_MIN_CHOSEN_ONCE = 5
_UNCHOSEN_TOLERANCE_FACTOR = 1.5  # allows for sampling noise in the expected number of unchosen items
_NEGLIGIBLE_CATALOGUE_FRACTION = 0.05


@dataclass(frozen=True)
class IncompleteCatalogueWarning(Diagnostic):
    """The catalogue has far fewer unchosen items than its rarely chosen items imply."""

    chosen_once_count: int
    never_chosen_count: int

    def __str__(self) -> str:
        return (
            f"{self.chosen_once_count:,} items were chosen just once and {self.never_chosen_count:,} never, "
            "so more were probably available. Omitting them biases the results; list every available item "
            "in the items file."
        )


class RepeatsAvoidedWarning(Diagnostic):
    """The default alternatives exclude the items that a user has chosen."""

    def __str__(self) -> str:
        return (
            "Users never repeat a choice, or far less often than at random, so each choice is scored against "
            "unrated items only. With --alternatives all, avoiding repeats would be read as exploration."
        )


def diagnose_candidate_sets(partitions: Partitions, skipped: Mapping[str, Skipped]) -> list[Diagnostic]:
    """Return a warning for each reason in `skipped`, for avoided repeats and for an incomplete catalogue."""
    trials = partitions.trials
    is_logged = trials.alternatives == "logged"
    warnings = list_skipped_warnings(skipped, is_logged=is_logged)
    if trials.untried_only and trials.has_default_alternatives:
        warnings.insert(0, RepeatsAvoidedWarning())
    if is_logged:
        return warnings
    never_chosen_count, chosen_once_count, _, _ = _count_rare_items(trials)
    # `lacks_unchosen_items` has false positives on a short log, so the warning requires a clear margin.
    if chosen_once_count >= _MIN_CHOSEN_ONCE + 2 * never_chosen_count and lacks_unchosen_items(trials):
        warnings.append(IncompleteCatalogueWarning(chosen_once_count, never_chosen_count))
    return warnings


def lacks_unchosen_items(trials: Trials) -> bool:
    """Whether the catalogue has far fewer unchosen items than expected.

    With n₁ items chosen once and n₂ chosen twice, at least n₁² / 2n₂ are expected unchosen (Chao 1984).
    """
    never, once, twice, _ = item_counts = _count_rare_items(trials)
    expected = once * (once - 1) / (2 * (twice + 1))
    return expected > _UNCHOSEN_TOLERANCE_FACTOR * never + _NEGLIGIBLE_CATALOGUE_FRACTION * sum(item_counts)


def _count_rare_items(trials: Trials) -> list[int]:
    """The numbers of listed items that were chosen in zero, one, two and more histories."""
    sample = trials.choice_sample
    items = trials.log.items
    listed: Ints = sample.find_items(trials.log)[np.unique(items.item[items.listed])]
    history_counts: Ints = np.append(sample.history_counts, 0)[listed]
    return list(np.bincount(history_counts.clip(max=3), minlength=4).tolist())
