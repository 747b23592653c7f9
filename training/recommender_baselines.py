"""The standard recommenders as estimators: settings tuned on the latest training choices, and a softmax."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from explorank.models.arrays import Floats
from explorank.models.logit import ChoiceData, fit_softmax
from explorank.training.estimators.interface import Forecast, Scorer, Training
from explorank.training.estimators.recommenders import (
    ChoiceStream,
    Recommender,
    Settings,
    score_item_knn,
    score_personal_frequency,
    score_recent_popularity,
)
from explorank.training.estimators.ucb_likelihood import build_choices
from explorank.training.metrics import score_forecast
from explorank.training.replay.batch import Batch
from explorank.training.time_split import (
    TRAINING_FRACTION,
    HoldoutChoices,
    include_first_choices,
    select_evenly,
    sort_by_time,
)

_VALIDATION_CHOICES = 500
_MAX_TUNING_ALTERNATIVES = 20_000
_LOGIT_CANDIDATES = 256  # the softmax is fitted to this many best candidates, and as many of the others

_SCORE_UNIT = 0.1  # the utility is log(1 + score / unit)
_TIE_HALF_LIFE = 3000.0
_TIE_WEIGHT = 1e-6
_TAU_BOUNDS = (0.2, 10.0)
_BETA_BOUNDS = (0.01, 100.0)  # above 0, so that popularity always breaks ties


@dataclass(frozen=True)
class RecommenderEstimator:
    """p ∝ exp((log(1 + score / 0.1) + β · tie-break) / τ), which ranks by score and then by popularity.

    `build_grid` maps the number of training events to the values of each setting, the default first.
    """

    recommender: Recommender
    build_grid: Callable[[int], Mapping[str, Sequence[float]]]
    requires_features = False

    def fit(self, training: Training) -> Scorer:
        """Tune the settings for NDCG, one at a time, and then β and τ for likelihood."""
        stream = ChoiceStream(training.trials)
        grid = self.build_grid(stream.sample.event_count)
        settings: Settings = {name: values[0] for name, values in grid.items()}
        validation = _select_validation_choices(training)
        sampled = replace(
            validation, trials=validation.trials.subsample_alternatives(_MAX_TUNING_ALTERNATIVES)
        )
        has_alternatives = any(len(values) > 1 for values in grid.values())
        best_ndcg = self._compute_ndcg(stream, sampled, settings) if has_alternatives else 0.0
        for name, values in grid.items():
            for value in values[1:]:
                trial = {**settings, name: value}
                if (ndcg := self._compute_ndcg(stream, sampled, trial)) > best_ndcg:
                    best_ndcg = ndcg
                    settings = trial
        return self._build_scorer(settings, *self._fit_beta_tau(stream, validation, settings), training)

    def _compute_ndcg(self, stream: ChoiceStream, validation: HoldoutChoices, settings: Settings) -> float:
        """The sum of NDCG@10 and NDCG@100, which is less noisy than the first alone."""
        total = 0.0
        for batch in map(validation.build_batch, validation.plan_batches()):
            utility, tie_break = self._compute_utilities(stream, batch, settings)
            outcomes = score_forecast(batch, Forecast(utility + tie_break))
            total += float((outcomes.compute_ndcg(10) + outcomes.compute_ndcg(100)).sum())
        return total

    def _fit_beta_tau(
        self, stream: ChoiceStream, validation: HoldoutChoices, settings: Settings
    ) -> tuple[float, float]:
        choices = [
            _build_reduced_choices(batch, *self._compute_utilities(stream, batch, settings))
            for batch in map(validation.build_batch, validation.plan_batches())
            if batch.scored.any()
        ]
        if not choices:
            return 1.0, 1.0
        tau, (beta,) = fit_softmax(choices, _TAU_BOUNDS, [_BETA_BOUNDS])
        return beta, tau

    def _build_scorer(self, settings: Settings, beta: float, tau: float, training: Training) -> Scorer:
        stream = ChoiceStream(training.trials)
        mean_rating = training.census.mean

        def forecast_batch(batch: Batch) -> Forecast:
            utility, tie_break = self._compute_utilities(stream, batch, settings)
            return Forecast((utility + beta * tie_break) / tau, np.full(batch.shape[:2], mean_rating))

        return Scorer(
            forecast_batch, {**settings, "tau": tau}, partial(self._build_scorer, settings, beta, tau)
        )

    def _compute_utilities(
        self, stream: ChoiceStream, batch: Batch, settings: Settings
    ) -> tuple[Floats, Floats]:
        """The utility and the tie-break (B, S, M), which is negative, and tiny where the score is above 0."""
        utility = np.zeros(batch.shape)
        tie_break = np.zeros(batch.shape)
        all_items = np.broadcast_to(batch.log.items.item[batch.options], batch.shape)
        for step in zip(*batch.scored.nonzero(), strict=True):
            event = int(batch.trials[step])
            scores = self.recommender(stream, event, all_items[step], settings)
            counts = stream.compute_decayed_counts(event, all_items[step], _TIE_HALF_LIFE) + _SCORE_UNIT
            utility[step] = np.log1p(scores / _SCORE_UNIT)
            tie_break[step] = np.log(counts / (2 * _TIE_HALF_LIFE)) * np.where(scores > 0, _TIE_WEIGHT, 1)
        return utility, tie_break


def _build_reduced_choices(batch: Batch, utility: Floats, tie_break: Floats) -> ChoiceData:
    """Keep the chosen and the best candidates, and a weighted, evenly spaced sample of the others.

    A uniform sample of a large catalogue would miss the best candidates, and give an overconfident fit.
    """
    choices = build_choices(batch, utility, tie_break)
    other_count = batch.shape[2] - _LOGIT_CANDIDATES
    if other_count <= _LOGIT_CANDIDATES:
        return choices
    penalty = np.zeros(choices.columns[0].shape) if choices.penalty is None else choices.penalty
    keys = sum(choices.columns, penalty)
    keys[np.arange(len(keys)), batch.chosen[batch.scored]] = np.inf
    others = np.linspace(0, other_count - 1, _LOGIT_CANDIDATES).astype(np.intp)
    kept = np.append(others, np.arange(other_count, batch.shape[2]))
    columns = keys.argpartition(other_count, axis=1)[:, kept]
    *reduced, penalty = (np.take_along_axis(each, columns, axis=1) for each in (*choices.columns, penalty))
    penalty[:, :_LOGIT_CANDIDATES] += np.log(other_count / _LOGIT_CANDIDATES)
    return ChoiceData(reduced, penalty, choices.group)


def _select_validation_choices(training: Training) -> HoldoutChoices:
    """Evenly spaced choices from the last fifth of the training users' events."""
    log = training.log
    trials = include_first_choices(training.trials)
    order = sort_by_time(log)
    order = order[(training.events & trials.eligible)[order]]
    return HoldoutChoices(
        trials=trials,
        events=select_evenly(order[int(len(order) * TRAINING_FRACTION) :], _VALIDATION_CHOICES),
        exclusion=training.exclusion,
    )


RECOMMENDER_BASELINES = {
    "recent-popularity": RecommenderEstimator(
        score_recent_popularity, lambda _: {"half_life": (3000, 30, 300, 30_000, 300_000)}
    ),
    "item-knn": RecommenderEstimator(
        score_item_knn,
        lambda event_count: {
            "recency_rate": (0, 24 / event_count),
            "alpha": (0, 0.5),
            "decay": (0.8, 0.5, 0.97),
        },
    ),
    "personal-frequency": RecommenderEstimator(
        score_personal_frequency, lambda _: {"decay": (0.995, 0.8, 0.98, 0.999, 1)}
    ),
}
