"""A log as partitions that each hold whole users: one partition in memory, or many on a cluster."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import pandas as pd

from explorank.data.diagnostics import Diagnostic, merge_warnings
from explorank.data.logs.diagnostics import collect_log_warnings
from explorank.data.logs.event_log import EventLog
from explorank.models.errors import InputError
from explorank.training.replay.skipped import Skipped, merge_skipped
from explorank.training.replay.trials import Alternatives, Trials
from explorank.training.replay.workers import Workers

LARGE_USER_COUNT = 2000  # above this, a user's fold and bootstrap unit are hashes of the user id

type LogFunction = Callable[[EventLog], EventLog]  # must treat each user separately


@dataclass(frozen=True)
class LogSummary:
    """The size of a log, its ineligible choices by reason, and the warnings from reading it."""

    user_count: int
    event_count: int
    unscored: Mapping[str, int]
    warnings: Sequence[Diagnostic]

    @classmethod
    def from_trials(cls, trials: Trials) -> Self:
        """Summarise one partition."""
        return cls(
            user_count=len(trials.log.users),
            event_count=len(trials.log),
            unscored=trials.unscored,
            warnings=collect_log_warnings(trials.log),
        )

    @classmethod
    def from_partitions(cls, summaries: Sequence[LogSummary]) -> Self:
        """Combine the summaries of disjoint sets of users."""
        unscored: Counter[str] = Counter()
        for summary in summaries:
            unscored.update(summary.unscored)
        return cls(
            user_count=sum(summary.user_count for summary in summaries),
            event_count=sum(summary.event_count for summary in summaries),
            unscored=dict(unscored),
            warnings=merge_warnings(warning for summary in summaries for warning in summary.warnings),
        )

    @property
    def has_many_users(self) -> bool:
        """Whether there are enough users for hashing to give balanced folds."""
        return self.user_count > LARGE_USER_COUNT


class Partitions(Protocol):
    """The trials of a log, in this process or on a cluster."""

    @property
    def trials(self) -> Trials:
        """The local trials: all of them, or at least those of the users in any training sample."""

    @property
    def summary(self) -> LogSummary:
        """The summary of the whole log."""

    @property
    def is_distributed(self) -> bool:
        """Whether `map_partitions` runs in other processes."""

    def map_partitions[Result](
        self, function: Callable[[Trials, Workers], Result], label: str
    ) -> list[Result]:
        """Return the result of `function` for each partition, in a fixed order."""

    def transform_logs(self, function: LogFunction) -> Partitions:
        """Return the partitions of the log that results from applying `function` to each."""

    def randomize_choices(self) -> Partitions:
        """Apply `Trials.randomize_choices` to each partition."""


class DistributedLog(Protocol):
    """A log that is stored on a cluster, as `explorank.evaluation.cluster.read_log_on` returns it."""

    def build_partitions(
        self,
        alternatives: Alternatives | None,
        seed: int,
        workers: Workers,
        *,
        detect_avoided_repeats: bool,
        uses_population: bool = True,
    ) -> Partitions:
        """Build the trials of each partition. Without `uses_population`, `choice_sample` has only totals."""


@dataclass(frozen=True)
class LocalPartitions:
    """A log in memory, as a single partition."""

    trials: Trials
    workers: Workers
    is_distributed = False

    @cached_property
    def summary(self) -> LogSummary:
        return LogSummary.from_trials(self.trials)

    def map_partitions[Result](
        self, function: Callable[[Trials, Workers], Result], label: str
    ) -> list[Result]:
        return [function(self.trials, self.workers)]

    def transform_logs(self, function: LogFunction) -> LocalPartitions:
        return LocalPartitions(self.trials.transform_log(function), self.workers)

    def randomize_choices(self) -> LocalPartitions:
        return LocalPartitions(self.trials.randomize_choices(), self.workers)


def partition_log(
    log: EventLog | DistributedLog,
    alternatives: Alternatives | None,
    seed: int,
    workers: Workers,
    *,
    detect_avoided_repeats: bool = True,
    require_choices: bool = True,
    uses_population: bool = True,
) -> Partitions:
    """Return the partitions of `log`. With `require_choices`, raise `InputError` if none can be scored."""
    require_log(log)
    if isinstance(log, EventLog):
        trials = Trials(log, alternatives, seed, detect_avoided_repeats=detect_avoided_repeats)
        partitions: Partitions = LocalPartitions(trials, workers)
    else:
        partitions = log.build_partitions(
            alternatives,
            seed,
            workers,
            detect_avoided_repeats=detect_avoided_repeats,
            uses_population=uses_population,
        )
    if require_choices:
        partitions.trials.require_choices()
    return partitions


def require_log(log: object) -> None:
    """Raise `InputError` if `log` is a data frame or a path."""
    if isinstance(log, pd.DataFrame | str | os.PathLike):
        raise InputError(
            f"log must be an event log, got a {type(log).__name__}; call read_log(events, items) first"
        )


def compute_rating_range(partitions: Partitions) -> tuple[float, float] | None:
    """Return the lowest and the highest rating, or None if the log has no ratings."""
    extremes = np.array(
        partitions.map_partitions(
            lambda trials, _: (np.fmin.reduce(trials.log.rating), np.fmax.reduce(trials.log.rating)),
            "Counting",
        )
    )
    return None if np.isnan(extremes).all() else (float(np.nanmin(extremes)), float(np.nanmax(extremes)))


def count_skipped_choices(partitions: Partitions, scored_count: int) -> dict[str, Skipped]:
    """Count the skipped choices by reason. The log is scanned only if `scored_count` shows any."""
    summary = partitions.summary
    if scored_count == summary.event_count - sum(summary.unscored.values()):
        return {}
    return merge_skipped(partitions.map_partitions(lambda trials, _: trials.count_skipped(), "Counting"))
