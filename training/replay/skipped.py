"""Eligible choices that cannot be scored against their candidate set, counted by reason."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from explorank.data.diagnostics import Diagnostic
from explorank.training.replay.batch import Batch

_CAUSES = {
    "not_among_options": "the item was not available in that market at that time; check the items' market, "
    "valid_from and valid_to against the events",
    "repeat": "the user had chosen the item before; --alternatives all scores repeats",
    "only_option": "no other item was a candidate; check the items and their markets",
}
_LOGGED_CAUSES = {
    "not_among_options": "the item is not in its own choice_set; add it there",
    "only_option": "the choice_set holds only the chosen item; list every item that was available",
}


@dataclass(frozen=True)
class Skipped:
    """The choices that were skipped for one reason."""

    count: int
    first_row: int  # the zero-based index among the data rows


@dataclass(frozen=True)
class SkippedChoicesWarning(Diagnostic):
    """`count` choices are not scored."""

    reason: str
    count: int
    first_row: int
    is_logged: bool  # whether the candidates are the logged choice sets

    def __str__(self) -> str:
        cause = (_LOGGED_CAUSES if self.is_logged else _CAUSES)[self.reason]
        return (
            f"{self.count:,} choices (first: data row {self.first_row + 1}) are not scored, because {cause}."
        )


def count_skipped_in_batch(batch: Batch) -> dict[str, Skipped]:
    """Count the batch's requested steps that are not scored, by reason."""
    is_skipped = batch.wanted & ~batch.scored
    is_absent = is_skipped & (batch.chosen < 0)
    is_repeat = is_skipped & ~is_absent & ~batch.log.explored[batch.trials] & batch.untried_only
    masks = {
        "not_among_options": is_absent,
        "repeat": is_repeat,
        "only_option": is_skipped & ~is_absent & ~is_repeat,
    }
    return {
        reason: Skipped(int(mask.sum()), int(batch.log.row[batch.trials[mask]].min()))
        for reason, mask in masks.items()
        if mask.any()
    }


def merge_skipped(counts: Iterable[Mapping[str, Skipped]]) -> dict[str, Skipped]:
    """Sum the counts of several batches or partitions."""
    all_counts = list(counts)
    return {
        reason: Skipped(sum(entry.count for entry in entries), min(entry.first_row for entry in entries))
        for reason in _CAUSES
        if (entries := [by_reason[reason] for by_reason in all_counts if reason in by_reason])
    }


def list_skipped_warnings(skipped: Mapping[str, Skipped], *, is_logged: bool) -> list[Diagnostic]:
    """Return one warning for each reason."""
    return [
        SkippedChoicesWarning(reason, entry.count, first_row=entry.first_row, is_logged=is_logged)
        for reason, entry in skipped.items()
    ]
