"""Fits a separate set of parameters to each user."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import ndtri

from explorank.data.logs.event_log import EventLog
from explorank.data.logs.ragged import RaggedArray
from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.errors import InputError
from explorank.models.model_file import ModelFile
from explorank.models.shrinkage import Shrinkage
from explorank.training.estimators.interface import Forecast, Scorer, Training
from explorank.training.estimators.parameters import Values
from explorank.training.estimators.population import UserLikelihoods, to_values
from explorank.training.estimators.ucb import UcbEstimator
from explorank.training.estimators.ucb_likelihood import compute_random_log_likelihoods
from explorank.training.estimators.ucb_optimizer import UcbOptimizer
from explorank.training.replay.batch import Batch
from explorank.training.replay.trials import Trials
from explorank.training.replay.workers import Workers

type Folds = int | Literal["episode"]

MAX_FOLDS = 100

_BLOCK_PAIRS = 400_000  # (choice, candidate) pairs in a block of users who are fitted together
_GONG_BOUNDS = float(np.exp(-5)), float(np.exp(5))
_LABEL = "Fitting each user"


@dataclass(frozen=True)
class _UserBlock:
    """Users who are fitted in one vectorised search, in ascending order, and the events to fit."""

    users: Ints
    events: Ints


@dataclass(frozen=True)
class _BlockFit:
    """The result for a block, with one entry for each user."""

    values: Values
    compute_intervals: Callable[[], Values]  # of the reported values, each (2, users)
    log_likelihood: Floats
    random_log_likelihood: Floats
    choice_count: Floats


@dataclass(frozen=True)
class PerUserEstimator:
    """Scores each fold of a tested user's choices with parameters fitted to that user's other folds.

    The priors and the shrinkage come from the training users. With `folds=1`, the fit is in sample.
    """

    pooled: UcbEstimator
    folds: Folds
    shrink: bool

    @property
    def requires_features(self) -> bool:
        """Whether the learner uses features."""
        return self.pooled.requires_features

    def fit(self, training: Training) -> Scorer:
        """Estimate the shrinkage from the training users, and fit each tested user."""
        return self._fit_tested_users(
            estimate_shrinkage(self.pooled, training) if self.shrink else None, training
        )

    def _fit_tested_users(self, shrinkage: Shrinkage | None, training: Training) -> Scorer:
        trials = training.trials
        log = training.log
        optimizer = self.pooled.build_optimizer(training)
        event_folds = assign_event_folds(trials, self.folds)
        is_scored = trials.eligible & training.tested[log.user]
        # A user with no choice to fit keeps the population's values, or else gets uniform probabilities.
        space = optimizer.space
        if shrinkage:
            initial = to_values(space, shrinkage.mean)
        else:
            initial = {
                each.name: np.array(each.upper if each.name == "tau" else each.initial)
                for each in space.parameters
            }
        fold_count = int(event_folds.max()) + 1
        values = {name: np.full((fold_count, len(log.users)), value) for name, value in initial.items()}
        tasks = []
        for fold in range(fold_count):
            has_fold = np.bincount(log.user[is_scored & (event_folds == fold)], minlength=len(log.users)) > 0
            is_fitted = (
                is_scored if self.folds == 1 else is_scored & (event_folds != fold) & has_fold[log.user]
            )
            tasks += [(fold, block) for block in _iter_user_blocks(trials, is_fitted)]
        fits = training.workers.map(
            lambda task: _fit_block(optimizer, trials, task[1], shrinkage).values, tasks, _LABEL
        )
        for fitted, (fold, block) in zip(fits, tasks, strict=True):
            for name, value in fitted.items():
                values[name][fold, block.users] = value
        return Scorer(
            partial(_forecast_by_fold, optimizer, event_folds, values),
            again=partial(self._fit_tested_users, shrinkage),
        )


def estimate_shrinkage(estimator: UcbEstimator, training: Training) -> Shrinkage | None:
    """Estimate the population from a sample of the training users, unless there is nothing to fit."""
    optimizer = estimator.build_optimizer(training)
    batches = optimizer.sample_batches(training, is_pooled=False)
    if not batches or not optimizer.space.parameters:
        return None
    return UserLikelihoods(optimizer, batches, training.workers).estimate_shrinkage()


def fit_user_table(estimator: UcbEstimator, shrinkage: Shrinkage | None, training: Training) -> pd.DataFrame:
    """Return each user's parameters, fitted to all of their choices. A user without choices gets NaN."""
    trials = training.trials
    optimizer = estimator.build_optimizer(training)

    def fit_rows(block: _UserBlock) -> pd.DataFrame:
        fit = _fit_block(optimizer, trials, block, shrinkage)
        return _tabulate_fit(optimizer, block, fit)[fit.choice_count > 0]

    tables = list(training.workers.map(fit_rows, list(_iter_user_blocks(trials, trials.eligible)), _LABEL))
    table = pd.concat(tables or [pd.DataFrame(columns=["choices"])]).reindex(range(len(trials.log.users)))
    table["choices"] = table["choices"].fillna(0).astype(int)
    table.insert(0, "user_id", trials.log.users)
    return table


def build_gong_estimators(log: EventLog) -> dict[str, UcbEstimator]:
    """Return the models of Gong and Huskey (2024).

    Features are unscaled, the prior mean is the midpoint of the rating scale, and the logarithm of each
    parameter is within [−5, 5].
    """
    file: ModelFile = {
        "feature_scale": 1.0,
        "prior_mean": float(np.nanmin(log.rating) + np.nanmax(log.rating)) / 2,
        "prior_variance": 1.0,
        "noise_variance": 1.0,
    }
    return {
        name: UcbEstimator(file, beta=beta_bounds, length_scale=_GONG_BOUNDS, tau=_GONG_BOUNDS)
        for name, beta_bounds in (("gp-mean", (0.0, 0.0)), ("gp-ucb", _GONG_BOUNDS))
    }


def _forecast_by_fold(optimizer: UcbOptimizer, event_folds: Ints, values: Values, batch: Batch) -> Forecast:
    """Predict each step with its fold's `values`, each (folds, users)."""
    outputs: list[Floats] = [np.zeros(batch.shape), np.zeros(batch.shape[:2]), np.zeros(batch.shape[:2])]
    for fold in np.unique(event_folds[batch.trials]):
        in_fold: Mask = event_folds[batch.trials] == fold
        histories = np.flatnonzero(in_fold.any(axis=1))
        forecast = optimizer.forecast(
            batch.select_histories(histories),
            {name: value[fold, batch.user[histories]] for name, value in values.items()},
        )
        for output, predicted in zip(
            outputs, (forecast.logits, forecast.rating, forecast.rating_sd), strict=True
        ):
            output[in_fold] = np.asarray(predicted)[in_fold[histories]]
    return Forecast(*outputs)


def assign_event_folds(trials: Trials, folds: Folds) -> Ints:
    """Each event's fold within its user: its episode, or one of `folds` equal runs of consecutive choices."""
    log = trials.log
    first_event = np.searchsorted(log.user, log.user)
    if folds == "episode":
        episode_index: Ints = log.history - log.history[first_event]
        if not episode_index.any():
            raise InputError("--folds is episode, but no user has two episodes; pass a number of folds")
        return episode_index % MAX_FOLDS
    earlier_count: Ints = np.cumsum(trials.eligible) - trials.eligible
    user_counts = np.bincount(log.user, trials.eligible).astype(np.intp).clip(1)
    choice_index = earlier_count - earlier_count[first_event]
    return np.asarray(choice_index * folds // user_counts[log.user]).clip(max=folds - 1)


def _iter_user_blocks(trials: Trials, is_fitted: Mask) -> Iterator[_UserBlock]:
    """Group users with similar numbers of choices, so that they can share batches."""
    log = trials.log
    events = np.flatnonzero(is_fitted)
    if not len(events):
        return
    user_events = RaggedArray.from_lengths(np.bincount(log.user[events], minlength=len(log.users)), events)
    pair_counts = np.bincount(log.user[events], trials.option_counts[events], len(log.users))
    order = np.argsort(user_events.lengths, kind="stable")[(user_events.lengths == 0).sum() :]
    block_count = -(-pair_counts.sum() // _BLOCK_PAIRS)
    earlier_pairs = np.cumsum(pair_counts[order]) - pair_counts[order]
    block_index = earlier_pairs * block_count // max(pair_counts.sum(), 1)
    for users in np.split(order, np.flatnonzero(np.diff(block_index)) + 1):
        users.sort()
        yield _UserBlock(users, user_events.select_lists(users).values)


def _fit_block(
    optimizer: UcbOptimizer, trials: Trials, block: _UserBlock, shrinkage: Shrinkage | None
) -> _BlockFit:
    requested = np.zeros(len(trials.log), bool)
    requested[block.events] = True
    batches = [trials.build_batch(plan, requested) for plan in trials.plan_batches(block.events)]
    groups = [block.users.searchsorted(batch.user) for batch in batches]
    choice_count = np.zeros(len(block.users))
    random_log_likelihood = np.zeros(len(block.users))
    for batch, group in zip(batches, groups, strict=True):
        np.add.at(choice_count, group, batch.scored.sum(axis=1))
        np.add.at(random_log_likelihood, group, compute_random_log_likelihoods(batch))
    build_fit = partial(_BlockFit, random_log_likelihood=random_log_likelihood, choice_count=choice_count)
    if shrinkage:
        return build_fit(*_fit_with_shrinkage(optimizer, batches, shrinkage))
    likelihood = optimizer.build_likelihood(batches, groups)
    optimum = optimizer.fit(likelihood)
    return build_fit(
        optimizer.get_values(optimum),
        partial(optimizer.compute_intervals, likelihood, optimum),
        optimum.value,
    )


def _fit_with_shrinkage(
    optimizer: UcbOptimizer, batches: Sequence[Batch], shrinkage: Shrinkage
) -> tuple[Values, Callable[[], Values], Floats]:
    """Return the posterior medians, a function for the credible intervals, and the log-likelihoods."""
    space = optimizer.space
    likelihoods = UserLikelihoods(optimizer, batches, Workers(jobs=1))
    mean, sd = shrinkage.infer_users(likelihoods.compute_derivatives, len(likelihoods.users))
    values = to_values(space, mean)

    def compute_intervals() -> Values:
        normal_ends: Floats = mean + ndtri([[[0.025]], [[0.975]]]) * sd
        ends = space.report_values(to_values(space, normal_ends), values)
        return {name: np.sort(end, axis=0) for name, end in ends.items()}

    return values, compute_intervals, likelihoods.compute_log_likelihoods(values)


def _tabulate_fit(optimizer: UcbOptimizer, block: _UserBlock, fit: _BlockFit) -> pd.DataFrame:
    missing = np.full((2, len(block.users)), np.nan)
    columns = {"length_scale": missing[0], **optimizer.space.report_values(fit.values)}
    for name, (low, high) in {"length_scale": missing, **fit.compute_intervals()}.items():
        columns[f"{name}_low"], columns[f"{name}_high"] = low, high
    table = pd.DataFrame(columns, block.users)
    table["log_likelihood"] = fit.log_likelihood
    table["pseudo_r2"] = 1 - fit.log_likelihood / fit.random_log_likelihood.clip(max=-1e-300)
    table["choices"] = fit.choice_count
    active = optimizer.space.find_active_bounds(fit.values)
    table["at_bound"] = [" ".join(name for name in active if active[name][row]) for row in range(len(table))]
    return table
