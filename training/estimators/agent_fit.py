"""Fits an `Agent` by maximum likelihood, to all users or to each, with numerical gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq, minimize
from scipy.special import chdtri

from explorank.models.arrays import Floats, Ints, Mask
from explorank.training.estimators.agent import Agent, AgentSpace, HistoryReplay
from explorank.training.estimators.interface import Forecast, Scorer, Training
from explorank.training.estimators.per_user import Folds, assign_event_folds
from explorank.training.replay.batch import Batch
from explorank.training.replay.trials import Trials

type _Loss = Callable[[Floats], float]  # the negative log-likelihood at a point of the unit cube

_POOLED_BUDGET = 5e5  # (choice, candidate) pairs; smaller than usual, because an agent is not vectorised
_STARTS_PER_PARAMETER = 8
_LOCAL_SEARCH_COUNT = 2
_INTERVAL_DROP = float(chdtri(1, 0.05)) / 2
_LABEL = "Fitting each user"


@dataclass(frozen=True)
class AgentEstimator:
    """Fits one set of parameters to the training users or, with `folds`, to a tested user's other folds."""

    space: AgentSpace
    folds: Folds | None = None
    requires_features = False

    def fit(self, training: Training) -> Scorer:
        """Return the scorer of the fitted agent."""
        if self.folds is not None:
            return self._fit_tested_users(self.folds, training)
        loss = _build_loss(self.space, _split_histories(training.sample(_POOLED_BUDGET)))
        parameters = self.space.to_parameters(_search_minimum(loss, len(self.space.free_names)))
        return _build_pooled_scorer(self.space.agent_type, parameters, training)

    def fit_user_table(self, training: Training) -> pd.DataFrame:
        """Return the table of `fit_users`."""
        trials = training.trials
        names = self.space.free_names

        def fit_user(events: Ints) -> dict[str, Any]:
            batches = _build_batches(trials, events)
            option_counts = np.concatenate([[], *(batch.option_count[batch.scored] for batch in batches)])
            if not len(option_counts):
                return {"choices": 0}
            loss = _build_loss(self.space, _split_histories(batches))
            point = _search_minimum(loss, len(names))
            row: dict[str, Any] = self.space.to_parameters(point)
            lows, highs = map(self.space.to_parameters, _compute_profile_intervals(loss, point))
            for name in lows:
                row |= {f"{name}_low": lows[name], f"{name}_high": highs[name]}
            return row | {
                "log_likelihood": -loss(point),
                "pseudo_r2": 1 - loss(point) / np.log(option_counts).sum(),
                "choices": len(option_counts),
                "at_bound": " ".join(
                    name for name, value in zip(names, point, strict=True) if value in (0, 1)
                ),
            }

        rows = replace(training.workers, jobs=1).map(fit_user, _list_user_events(trials), _LABEL)
        table = pd.DataFrame(list(rows))
        table.insert(0, "user_id", trials.log.users)
        return table

    def _fit_tested_users(self, folds: Folds, training: Training) -> Scorer:
        trials = training.trials
        event_folds = assign_event_folds(trials, folds)
        user_events = _list_user_events(trials)

        def fit_user(user: int) -> dict[int, dict[str, float]]:
            histories = _split_histories(_build_batches(trials, user_events[user]))
            parameters = {}
            for fold in np.unique(event_folds[user_events[user]]).tolist():
                masks = [(event_folds[history.events] != fold) | (folds == 1) for history in histories]
                point = _search_minimum(_build_loss(self.space, histories, masks), len(self.space.free_names))
                parameters[fold] = self.space.to_parameters(point)
            return parameters

        users: list[int] = np.flatnonzero(training.tested).tolist()
        fits = dict(zip(users, replace(training.workers, jobs=1).map(fit_user, users, _LABEL), strict=True))

        def forecast_batch(batch: Batch) -> Forecast:
            logits = np.zeros(batch.shape)
            for index, user in enumerate(batch.user.tolist()):
                history = HistoryReplay(batch, index)
                for fold in np.unique(event_folds[history.events]).tolist():
                    in_fold: Mask = event_folds[history.events] == fold
                    replayed = history.compute_logits(self.space.agent_type, fits[user][fold])
                    logits[index, history.steps[in_fold]] = replayed[in_fold]
            return Forecast(logits)

        return Scorer(forecast_batch, again=partial(self._fit_tested_users, folds))


def _build_pooled_scorer(agent_type: type[Agent], parameters: Mapping[str, float], _: Training) -> Scorer:
    def forecast_batch(batch: Batch) -> Forecast:
        logits = np.zeros(batch.shape)
        for index in range(len(logits)):
            history = HistoryReplay(batch, index)
            logits[index, history.steps] = history.compute_logits(agent_type, parameters)
        return Forecast(logits)

    return Scorer(forecast_batch, parameters, partial(_build_pooled_scorer, agent_type, parameters))


def _list_user_events(trials: Trials) -> list[Ints]:
    """List the eligible events of each user."""
    (events,) = trials.eligible.nonzero()
    return np.split(events, trials.log.user[events].searchsorted(np.arange(1, len(trials.log.users))))


def _build_batches(trials: Trials, events: Ints) -> list[Batch]:
    return [trials.build_batch(plan) for plan in trials.plan_batches(events)]


def _split_histories(batches: Iterable[Batch]) -> list[HistoryReplay]:
    return [HistoryReplay(batch, index) for batch in batches for index in range(batch.shape[0])]


def _build_loss(space: AgentSpace, histories: Sequence[HistoryReplay], masks: Sequence[Mask] = ()) -> _Loss:
    """Return the loss of the scored steps that `masks` select in each history, by default all."""
    masks = masks or [np.ones(len(history.steps), bool) for history in histories]
    used = [(history, mask) for history, mask in zip(histories, masks, strict=True) if mask.any()]

    def compute_loss(point: Floats) -> float:
        parameters = space.to_parameters(point)
        loss = 0.0
        for history, mask in used:
            logits = history.compute_logits(space.agent_type, parameters)
            loss -= float(history.compute_log_probabilities(logits) @ mask)
        return loss

    return compute_loss


def _search_minimum(loss: _Loss, dimension_count: int) -> Floats:
    """Return the best of the local minima near the best points of a Latin hypercube and its centre."""
    count = _STARTS_PER_PARAMETER * dimension_count
    levels: Floats = (np.indices((count, dimension_count))[0] + 0.5) / max(count, 1)
    starts = [np.full(dimension_count, 0.5), *np.random.default_rng(0).permuted(levels, axis=0)]
    minima = [_minimise_locally(loss, start) for start in sorted(starts, key=loss)[:_LOCAL_SEARCH_COUNT]]
    return min(minima, key=lambda minimum: minimum[1])[0]


def _minimise_locally(loss: _Loss, start: Floats, tolerance: float = 1e-7) -> tuple[Floats, float]:
    if not len(start):
        return start, loss(start)
    result = minimize(
        loss, start, method="L-BFGS-B", bounds=[(0, 1)] * len(start), options={"ftol": tolerance}
    )
    return result.x, float(result.fun)


def _compute_profile_intervals(loss: _Loss, point: Floats) -> Floats:
    """Return the lower and the upper ends (2, parameters) of the 95% profile-likelihood intervals."""
    minimum = loss(point)
    ends = np.empty((2, len(point)))
    for index, side in np.ndindex(len(point), 2):

        def compute_excess(value: float, index: int = index) -> float:
            """Return the root of the profile's rise, which is nearly linear, relative to that at an end."""
            if value == point[index]:
                return -1.0
            _, profile = _minimise_locally(
                lambda others: loss(np.insert(others, index, value)), np.delete(point, index), 1e-5
            )
            return float((max(profile - minimum, 0) / _INTERVAL_DROP) ** 0.5 - 1)

        is_bounded = compute_excess(side) > 0
        ends[side, index] = brentq(compute_excess, point[index], side, xtol=1e-3) if is_bounded else side
    return ends
