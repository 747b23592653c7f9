"""The `Estimator` interface: the `Training` that a fit receives, and the `Scorer` that it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np

from explorank.data.diagnostics import Diagnostic
from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.defaults import complete, needs_ratings
from explorank.models.model import Model
from explorank.models.model_file import ModelFile
from explorank.training.estimators.statistics import TrainingStatistics
from explorank.training.replay.batch import Batch
from explorank.training.replay.hashed_random import hash_to_uniform
from explorank.training.replay.partitions import Partitions
from explorank.training.replay.trials import Trials
from explorank.training.replay.workers import Workers

SAMPLE_BUDGET = 2e6  # the size of a training sample, in (choice, candidate) pairs

_SAMPLED_ALTERNATIVES = 255
_MIN_PAIRS_PER_CHOICE = 32  # the fixed cost of a choice, however few candidates it has
_MIN_SAMPLED_USERS = 50

type FitFunction = Callable[[Training], Scorer]

# The items that are removed from a choice's candidates: all that the history has chosen, those that it has
# chosen at the same timestamp, or none.
type Exclusion = Literal["history", "basket", "none"]


@dataclass(frozen=True)
class Forecast:
    """A model's predictions for a batch. They must depend only on the events before each step.

    Attributes
    ----------
    logits : ndarray
        Finite log-probabilities up to a constant; broadcasts to (B, S, M). Scoring may overwrite it.
    rating : ndarray of shape (B, S), optional
        The predicted rating of the chosen item.
    rating_sd : ndarray of shape (B, S), optional
        The predictive sd of that rating, including noise, in rating units.
    log_like_probability : ndarray, optional
        The log-probability that the user likes each candidate; broadcasts to (B, S, M). Its sum with
        `logits` is the order `value`.
    """

    logits: Floats
    rating: Floats | None = None
    rating_sd: Floats | None = None
    log_like_probability: Floats | None = None


@dataclass(frozen=True)
class Scorer:
    """A fitted model that can score any user's batches.

    Attributes
    ----------
    forecast : callable
        Maps a `Batch` to a `Forecast`. Must be thread-safe.
    parameters : mapping
        The fitted values to show in the results.
    again : callable, optional
        Rebuilds this scorer from the `Training` of another partition, or of a longer log. Required on a
        cluster and for a time split.
    """

    forecast: Callable[[Batch], Forecast]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    again: FitFunction | None = None


@dataclass(frozen=True)
class Training:
    """The input of a fit: the trials of a whole log, of which it may use only those of `users`.

    Attributes
    ----------
    trials : Trials
        The choices and their candidate sets.
    users : ndarray of bool, shape (len(log.users),)
        The training users.
    tested : ndarray of bool, shape (len(log.users),)
        The users whom the fitted model will score.
    workers : Workers
        The threads that the fit may use.
    global_statistics : TrainingStatistics, optional
        The statistics of all training users, if `trials` holds only some of them. Read `census` instead.
    exclusion : {"none", "history", "basket"}
        The history's own items that will be removed from the candidates when the model is scored.
    """

    trials: Trials
    users: Mask
    tested: Mask
    workers: Workers = field(default_factory=lambda: Workers(jobs=1))
    global_statistics: TrainingStatistics | None = None
    exclusion: Exclusion = "none"

    @classmethod
    def from_all_users(
        cls, trials: Trials, workers: Workers, global_statistics: TrainingStatistics | None = None
    ) -> Self:
        """Return an in-sample split, in which every user is both a training user and a tested user."""
        users = np.ones(len(trials.log.users), bool)
        return cls(trials, users=users, tested=users, workers=workers, global_statistics=global_statistics)

    @classmethod
    def from_partitions(cls, partitions: Partitions, workers: Workers) -> Self:
        """Return the in-sample split of the local trials, with the statistics of all partitions."""
        statistics = partitions.map_partitions(
            lambda trials, local_workers: Training.from_all_users(trials, local_workers).census, "Counting"
        )
        return cls.from_all_users(partitions.trials, workers, TrainingStatistics.from_partitions(statistics))

    @property
    def log(self) -> EventLog:
        """The whole log, including the tested users."""
        return self.trials.log

    @property
    def events(self) -> Mask:
        """A mask over `log` of the training users' events."""
        return self.users[self.log.user]

    @cached_property
    def census(self) -> TrainingStatistics:
        """The training users' rating moments and choice counts, over all partitions."""
        return self.global_statistics or TrainingStatistics.from_trials(self.trials, self.users)

    def model(self, file: ModelFile) -> Model:
        """Complete a model file from the catalogue and the training users' ratings.

        Parameters
        ----------
        file : dict
            The content of a model file. Any key may be missing.

        Returns
        -------
        Model
            The model, with a derived value for each missing key.
        """
        items = self.trials.original_items
        ratings = self.census.rating_summary if needs_ratings(file) else None
        return complete(file, items.feature_names, items.features[items.listed], ratings)

    def fits_budget(self, budget: float = SAMPLE_BUDGET) -> bool:
        """Return whether `sample(budget)` holds every training choice with all of its candidates."""
        return bool(_compute_event_costs(self.trials)[self.events].sum() <= budget)

    def sample(
        self, budget: float = SAMPLE_BUDGET, *, keep_candidates: bool = False, share_candidates: bool = False
    ) -> list[Batch]:
        """Return the training choices, or a seeded sample of users and candidates if they exceed `budget`.

        Parameters
        ----------
        budget : float
            The approximate maximum size, in (choice, candidate) pairs. A pair in a long history counts
            as several.
        keep_candidates : bool
            Whether to sample only users. A sample of the candidates biases any model but a softmax.
        share_candidates : bool
            Whether consecutive choices sample the same candidates, which is faster for a GP. It suits a
            pooled fit, but would add correlated noise to each user's own likelihood.

        Returns
        -------
        list of Batch
        """
        if self.fits_budget(budget):
            return list(self.trials.iter_batches(self.events))
        subsampled = self.trials
        if not keep_candidates:
            subsampled = subsampled.subsample_alternatives(_SAMPLED_ALTERNATIVES)
        if share_candidates:
            subsampled = subsampled.share_samples()
        if _compute_event_costs(subsampled)[self.events].sum() <= budget:
            return list(subsampled.iter_batches(self.events))
        log = self.log
        min_user_count = min(int(self.users.sum()), _MIN_SAMPLED_USERS)
        costs = _truncate_costs(subsampled, budget / min_user_count) * self.events
        order = np.argsort(compute_sample_priorities(log.user_keys, self.trials.seed))
        user_costs = np.bincount(log.user, costs, len(log.users))[order]
        is_sampled = np.zeros(len(log.users), bool)
        is_sampled[order] = np.cumsum(user_costs) - user_costs < budget
        return list(subsampled.iter_batches((costs > 0) & is_sampled[log.user]))


@runtime_checkable
class Estimator(Protocol):
    """A method of fitting a model to a log. `training.registry.ESTIMATORS` maps each name to one."""

    @property
    def requires_features(self) -> bool:
        """Whether the items must have features."""

    def fit(self, training: Training) -> Scorer:
        """Fit to `training.users`, and return a scorer for `training.tested`."""


@runtime_checkable
class ModelEstimator(Estimator, Protocol):
    """An estimator whose result can also be written to a model file and served."""

    def fit_model(self, training: Training, partitions: Partitions) -> tuple[Model, Sequence[Diagnostic]]:
        """Return the model and the warnings of the fit. `partitions` hold all of the training users."""


@dataclass(frozen=True)
class FunctionEstimator:
    """Adapts a function from `Training` to `Scorer`, such as a baseline or a user's own model."""

    function: FitFunction
    requires_features: bool = False

    def fit(self, training: Training) -> Scorer:
        """Call the function."""
        return self.function(training)


def compute_sample_priorities(user_keys: Ints, seed: int) -> Floats:
    """Return a uniform value in [0, 1) for each user. A sample takes users in ascending order of it."""
    return hash_to_uniform(user_keys, seed + 1)


def compute_sample_costs(trials: Trials, budget: float) -> Floats:
    """Return each event's cost in a sample of size `budget` from a log of many users."""
    return _truncate_costs(trials.subsample_alternatives(_SAMPLED_ALTERNATIVES), budget / _MIN_SAMPLED_USERS)


def _truncate_costs(trials: Trials, user_budget: float) -> Floats:
    """Each event's cost, or 0 once its user has cost `user_budget`."""
    log = trials.log
    costs = _compute_event_costs(trials)
    earlier_costs = np.cumsum(costs) - costs
    earlier_costs -= earlier_costs[np.searchsorted(log.user, np.arange(len(log.users)))[log.user]]
    return np.where(earlier_costs < user_budget, costs, 0)


def _compute_event_costs(trials: Trials) -> Floats:
    """The (choice, candidate) pairs of each event, weighted by the length of the history before it."""
    pair_counts = trials.eligible * trials.option_counts.clip(_MIN_PAIRS_PER_CHOICE)
    return np.asarray(pair_counts * (1 + trials.log.position.clip(max=2560) / 64))
