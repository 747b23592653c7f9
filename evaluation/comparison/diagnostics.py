"""Warnings that qualify the results of a model comparison."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from explorank.data.diagnostics import Diagnostic
from explorank.data.logs.event_log import EventLog
from explorank.evaluation.comparison.results import Evaluation
from explorank.models.window import MAX_POINTS, RETAINED_POINTS
from explorank.training.replay.partitions import Partitions

_MIN_BOOTSTRAP_USERS = 10
_MAX_NAMES_SHOWN = 5


class NoRatings(Diagnostic):
    def __str__(self) -> str:
        return "The events have no ratings, so a GP or a BMT has nothing to learn from."


class ConstantRatings(Diagnostic):
    def __str__(self) -> str:
        return "The ratings are all the same, so derived priors assume a scale of 1 to 5."


class NoFeatures(Diagnostic):
    def __str__(self) -> str:
        return "The items have no features, so the models that require features are omitted."


@dataclass(frozen=True)
class SampledPopulation(Diagnostic):
    sampled_fraction: float
    counted_fraction: float

    def __str__(self) -> str:
        return (
            f"On a cluster, models that follow other users take popularity from {self.counted_fraction:.1%} "
            f"of the choices, and co-occurrences from {self.sampled_fraction:.1%}."
        )


class ItemsWithoutMarkets(Diagnostic):
    def __str__(self) -> str:
        return "The events have markets and the items have none, so every item is a candidate in each."


@dataclass(frozen=True)
class EventOnlyFeatures(Diagnostic):
    names: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"Only the events give {', '.join(self.names[:_MAX_NAMES_SHOWN])}: each candidate has the values "
            "of the latest event that chose it."
        )


@dataclass(frozen=True)
class InconsistentFeatures(Diagnostic):
    names: tuple[str, ...]

    def __str__(self) -> str:
        names = ", ".join(self.names[:_MAX_NAMES_SHOWN])
        return (
            f"Some events give features that differ from the items file ({names}). "
            "A rating is learned with its event's features. All candidates, including the chosen one, are "
            "scored with those of the items file."
        )


class HistoryTruncated(Diagnostic):
    def __str__(self) -> str:
        return (
            f"Above {MAX_POINTS:,} distinct rated points, a GP uses the latest {RETAINED_POINTS:,} or more."
        )


@dataclass(frozen=True)
class FewBootstrapUsers(Diagnostic):
    user_count: int

    def __str__(self) -> str:
        return (
            f"The intervals come from resampling only {self.user_count} users. With fewer than "
            f"{_MIN_BOOTSTRAP_USERS} they are too narrow."
        )


class PossiblyInSample(Diagnostic):
    def __str__(self) -> str:
        return (
            "If a fitted model file was fitted to this log, or its popularity counts include these choices, "
            "its metrics are in sample."
        )


class AverageItemBias(Diagnostic):
    def __str__(self) -> str:
        return (
            "Scoring against the average item inflates the pseudo-R² of a model that favours unusual items. "
            "Only the part that exceeds the same model's score on random choices is meaningful."
        )


def diagnose_comparison(
    partitions: Partitions, result: Evaluation, *, uses_default_models: bool
) -> Iterator[Diagnostic]:
    """Yield each warning that applies to `result`."""
    trials = partitions.trials
    log = trials.log
    items = trials.original_items
    if not np.isfinite(log.rating).any():
        yield NoRatings()
    elif np.nanmin(log.rating) == np.nanmax(log.rating):
        yield ConstantRatings()
    if uses_default_models and not items.feature_names:
        yield NoFeatures()
    if partitions.is_distributed and 0 < len((sample := trials.choice_sample).user) < sample.event_count:
        yield SampledPopulation(1 / sample.weight, 1 / sample.count_weight)
    if len(log.markets) and not len(items.markets.values) and trials.alternatives != "logged":
        yield ItemsWithoutMarkets()
    if items.event_only_features:
        yield EventOnlyFeatures(items.event_only_features)
    if names := _find_inconsistent_features(log, items.event_only_features):
        yield InconsistentFeatures(names)
    if _has_truncated_history(log):
        yield HistoryTruncated()
    if 1 < result.scored_users < _MIN_BOOTSTRAP_USERS:
        yield FewBootstrapUsers(result.scored_users)
    if any(model.held_out is None for model in result.models):
        yield PossiblyInSample()
    if trials.alternatives == "average":
        yield AverageItemBias()


def _find_inconsistent_features(log: EventLog, event_only_features: tuple[str, ...]) -> tuple[str, ...]:
    columns = {
        name: column for column, name in enumerate(log.items.feature_names) if name not in event_only_features
    }
    return tuple(
        name
        for name, values in zip(log.inline_feature_names, log.inline_features.T, strict=True)
        if name in columns
        and (np.abs(values - log.items.features[log.item_row, columns[name]]) > 1e-6 * np.abs(values)).any()
    )


def _has_truncated_history(log: EventLog) -> bool:
    starts = log.history_starts
    for history in np.flatnonzero(np.diff(starts) > MAX_POINTS):
        events = np.arange(starts[history], starts[history + 1])
        if len(np.unique(log.get_features(events[np.isfinite(log.rating[events])]), axis=0)) > MAX_POINTS:
            return True
    return False
