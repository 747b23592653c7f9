"""Splits a log by time: the earlier events for training, and evenly spaced later choices for scoring."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.errors import InputError
from explorank.training.estimators.interface import Exclusion
from explorank.training.replay.batch import Batch
from explorank.training.replay.choice_sample import get_time_keys
from explorank.training.replay.partitions import DistributedLog, Partitions, partition_log
from explorank.training.replay.trials import Alternatives, BatchPlan, Trials
from explorank.training.replay.workers import Workers

TRAINING_FRACTION = 0.8
MAX_CHOICES = 2000

_MAX_EXCLUDED_RATE = 0.05  # an exclusion applies only if it removes fewer of the training choices than this
_BATCH_PAIRS = 1 << 19
_LIKED_QUANTILE = 0.75


@dataclass(frozen=True)
class HoldoutBatch(Batch):
    """A batch of one history, whose candidates omit the items of `exclusion`, except the chosen item."""

    exclusion: Exclusion = "none"

    @cached_property
    def is_chosen_excluded(self) -> Mask:
        """(1, S): whether `exclusion` covers the chosen item, which no ranking could then contain."""
        columns = zip(self._excluded_columns, self.chosen[0], strict=True)
        return np.array([[chosen in excluded for excluded, chosen in columns]])

    @cached_property
    def penalty(self) -> Floats | None:
        """As `Batch.penalty`, and −inf for an excluded item."""
        # super() would cache the inherited value.
        inherited: Floats | None = Batch.penalty.func(self)  # type: ignore[attr-defined]
        if self.exclusion == "none":
            return inherited
        penalty = np.zeros(self.shape)
        for step, columns in enumerate(self._excluded_columns):
            if self.scored[0, step]:
                penalty[0, step, columns[columns != self.chosen[0, step]]] = -np.inf
        return penalty if inherited is None else penalty + inherited

    @cached_property
    def option_count(self) -> Ints:
        """(1, S): the number of candidates at each step, after the exclusion."""
        excluded_counts = np.array([list(map(len, self._excluded_columns))])
        inherited = Batch.option_count.func(self)  # type: ignore[attr-defined]
        return np.asarray(inherited - excluded_counts + self.is_chosen_excluded)

    @cached_property
    def _excluded_columns(self) -> list[Ints]:
        """For each step, the distinct candidate columns that `exclusion` covers."""
        (events,) = self.events
        times = self.log.time[events]
        starts = {
            "history": np.zeros_like(self.steps),
            "basket": times.searchsorted(times[self.steps]),
            "none": self.steps,
        }[self.exclusion]
        set_indices = np.broadcast_to(self.candidates.set_index, self.wanted.shape)[0]
        excluded: list[Ints] = []
        for start, end, set_index in zip(starts, self.steps, set_indices, strict=True):
            rows = self.candidates.rows[set_index]
            candidate_items = self.log.items.item[rows[rows >= 0]]
            excluded.append(np.flatnonzero(np.isin(candidate_items, self.log.item[events[start:end]])))
        return excluded


@dataclass(frozen=True, kw_only=True)
class HoldoutChoices:
    """The choices `events` of `trials.log`, in log order, and the exclusion that applies to them."""

    trials: Trials
    events: Ints
    exclusion: Exclusion

    def plan_batches(self) -> list[BatchPlan]:
        """Group the events by history, into batches of a bounded size that have no other steps."""
        log = self.trials.log
        plans = []
        for events in np.split(self.events, np.flatnonzero(np.diff(log.history[self.events])) + 1):
            steps = log.position[events]
            width = max(self.trials.set_sizes[events].max(initial=1), steps.max(initial=1))
            stride = max(_BATCH_PAIRS // int(width), 1)
            plans += [
                BatchPlan(events[:1] - steps[:1], steps[offset : offset + stride])
                for offset in range(0, len(steps), stride)
            ]
        return plans

    def build_batch(self, plan: BatchPlan) -> HoldoutBatch:
        """Build one of the batches of `plan_batches`."""
        return HoldoutBatch(**vars(self.trials.build_batch(plan)), exclusion=self.exclusion)


@dataclass(frozen=True, kw_only=True)
class TimeSplit:
    """A log's earlier events, and the later choices on which a model fitted to them is scored.

    Attributes
    ----------
    partitions : Partitions
        The whole log.
    training_partitions : Partitions
        The earlier events as a log of their own, without the ratings that arrived after the last of them.
    held_out : HoldoutChoices
        The later choices, in the whole log. On a cluster they are those of the local sample of users.
    """

    partitions: Partitions
    training_partitions: Partitions
    held_out: HoldoutChoices

    @classmethod
    def from_log(
        cls,
        log: EventLog | DistributedLog,
        *,
        training_fraction: float = TRAINING_FRACTION,
        after: float | None = None,
        max_choices: int = MAX_CHOICES,
        alternatives: Alternatives | None = None,
        seed: int = 0,
        workers: Workers | None = None,
    ) -> Self:
        """Split `log` in time order, with ties in the order of the source rows.

        Parameters
        ----------
        log : EventLog or DistributedLog
        training_fraction : float
            The fraction of the events to train on.
        after : float, optional
            Events up to this time are training events, whatever their fraction.
        max_choices : int
            The number of later choices to hold out, evenly spaced. Forced choices are skipped.
        alternatives : {"all", "unrated", "logged"} or int, optional
            By default, the log's choice sets if they list the available items. Otherwise the whole
            catalogue, less the exclusion that `infer_exclusion` derives from the training events.
        seed : int
            The seed of all sampling.
        workers : Workers, optional
            Reports the progress of a cluster.

        Raises
        ------
        InputError
            If `alternatives` is invalid, or either side of the split would be empty.
        """
        if alternatives == "average":
            raise InputError("--split time requires --alternatives all, unrated, logged or N, got average")
        build_partitions = partial(
            partition_log, log, seed=seed, workers=workers or Workers(), require_choices=False
        )
        partitions = build_partitions("all" if alternatives is None else alternatives)
        if alternatives is None and partitions.trials.log.has_available_sets:
            partitions = build_partitions("logged")
        return cls.from_partitions(
            partitions,
            training_fraction=training_fraction,
            after=after,
            max_choices=max_choices,
            excludes_own_items=(alternatives, partitions.trials.alternatives) == (None, "all"),
        )

    @classmethod
    def from_partitions(
        cls,
        partitions: Partitions,
        *,
        training_fraction: float,
        after: float | None,
        max_choices: int,
        excludes_own_items: bool = True,
    ) -> Self:
        """As `from_log`. `excludes_own_items` is whether `infer_exclusion` applies."""
        trials = include_first_choices(partitions.trials)
        log = trials.log
        order = sort_by_time(log)
        training_count = int(len(log) * training_fraction + 1e-9)
        if after is not None:
            training_count = max(training_count, int((log.time <= after).sum()))
        if not 0 < training_count < len(log):
            raise InputError(
                f"a time split needs events on both sides, got {training_count:,} earlier events and "
                f"{len(log) - training_count:,} later ones"
            )
        later = order[training_count:]
        if not trials.eligible[later].any():
            raise InputError(
                f"none of the last {len(later):,} events can be scored: each is forced, or has no choice "
                "set or no other candidate"
            )
        last_key = complex(get_time_keys(log, order[training_count - 1]))
        training_partitions = partitions.transform_logs(partial(_truncate_log, last_key=last_key))
        return cls(
            partitions=partitions,
            training_partitions=training_partitions,
            held_out=HoldoutChoices(
                trials=trials,
                events=select_evenly(later[trials.eligible[later]], max_choices),
                exclusion=infer_exclusion(training_partitions.trials.log) if excludes_own_items else "none",
            ),
        )

    @cached_property
    def liked_threshold(self) -> float | None:
        """The lowest rating that counts as high: the upper quartile of the training ratings, if they vary."""
        ratings = self.training_partitions.trials.log.rating
        ratings = ratings[np.isfinite(ratings)]
        above_minimum = ratings[ratings > ratings.min(initial=np.inf)]
        if not len(above_minimum):
            return None
        return float(max(np.quantile(ratings, _LIKED_QUANTILE, method="lower"), above_minimum.min()))


def sort_by_time(log: EventLog) -> Ints:
    """Return the indices of all events in time order, with ties in the order of the source rows."""
    return np.lexsort((log.row, log.time))


def select_evenly(events: Ints, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced entries of `events`, sorted."""
    return np.sort(events[np.linspace(0, len(events) - 1, min(len(events), max_count)).astype(np.intp)])


def include_first_choices(trials: Trials) -> Trials:
    """Return `trials` with first choices eligible, since the service also ranks for new users."""
    log = trials.log
    extended = copy(trials)
    extended.eligible = trials.eligible | (
        (log.position == 0) & ~log.forced & log.is_predicted & (trials.set_sizes > 1)
    )
    return extended


def infer_exclusion(log: EventLog) -> Exclusion:
    """Return the widest exclusion that covers at most 5% of the log's choices."""
    targets = log.is_predicted if log.is_predicted.any() else slice(None)
    if np.mean(~log.explored[targets]) <= _MAX_EXCLUDED_RATE:
        return "history"
    basket = np.cumsum((log.position == 0) | (np.diff(log.time, prepend=-np.inf) != 0))
    is_repeat = np.ones(len(log), bool)
    is_repeat[np.unique(basket * len(log.items.ids) + log.item, return_index=True)[1]] = False
    return "basket" if is_repeat[targets].mean() <= _MAX_EXCLUDED_RATE else "none"


def _truncate_log(log: EventLog, last_key: complex) -> EventLog:
    """The log as it stood at the time key `last_key`: without later users, and without later ratings."""
    earlier = log.select_events(np.flatnonzero(get_time_keys(log) <= last_key))
    is_pending = earlier.rated_at > last_key.real
    earlier = replace(
        earlier,
        rating=np.where(is_pending, np.nan, earlier.rating),
        rated_at=np.where(is_pending, np.nan, earlier.rated_at),
    )
    return earlier.select_users(np.bincount(earlier.user, minlength=len(log.users)) > 0)
