"""Compares models on the latest choices of a log, for `evaluate --split time` and for model promotion."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.errors import InputError
from explorank.models.model import Model
from explorank.training.estimators.interface import Estimator, Forecast, Scorer, Training
from explorank.training.estimators.ucb import build_ucb_scorer
from explorank.training.metrics import Outcomes, score_forecast
from explorank.training.ranking_metrics import Estimate, RankingMetrics, select_top_items
from explorank.training.registry import (
    ModelLike,
    fit_scorer_builder,
    resolve_estimator,
)
from explorank.training.replay.hashed_random import hash_to_uniform
from explorank.training.replay.skipped import (
    Skipped,
    count_skipped_in_batch,
    list_skipped_warnings,
    merge_skipped,
)
from explorank.training.replay.trials import BatchPlan
from explorank.training.replay.workers import Workers
from explorank.training.time_split import HoldoutBatch, TimeSplit

type Order = Literal["probability", "value", "score"]


class _FittedModel(NamedTuple):
    scorer: Scorer  # of the whole log
    model: Model | None = None
    ucb_scorer: Scorer | None = None  # for the order "score" of a model with a learned choice rule


class _BatchResult(NamedTuple):
    events: Ints
    option_counts: Ints
    is_excluded: Mask
    outcomes: list[Outcomes]
    top_items: list[Ints]
    skipped: dict[str, Skipped]


@dataclass(frozen=True, kw_only=True)
class Holdout:
    """The result of `compare_on_holdout`. Its arrays have one entry for each scored choice.

    Attributes
    ----------
    split : TimeSplit
    events : ndarray of int
        The scored choices, as indices into the whole log.
    option_counts : ndarray of int
        Their numbers of candidates.
    is_excluded : ndarray of bool
        Whether the exclusion removed the chosen item. Every model then has a miss, and a uniform probability.
    outcomes : mapping of str to Outcomes
        Each model's log-probabilities, and its ranks under the requested order.
    top_items : mapping of str to ndarray of shape (choices, 10)
        Each model's best items, padded with −1.
    catalogue_size : int
        The number of items that were a candidate of any scored choice.
    skipped : mapping of str to Skipped
        The held-out choices that could not be scored, by reason.
    parameters : mapping of str to mapping
        Each model's `Scorer.parameters`.
    fitted_models : mapping of str to Model
        The complete model of each model file, and of each model with a learned choice rule.
    """

    split: TimeSplit
    events: Ints
    option_counts: Ints
    is_excluded: Mask
    outcomes: Mapping[str, Outcomes]
    top_items: Mapping[str, Ints]
    catalogue_size: int
    skipped: Mapping[str, Skipped]
    parameters: Mapping[str, Mapping[str, object]]
    fitted_models: Mapping[str, Model]

    @property
    def choice_count(self) -> int:
        """The number of scored choices."""
        return len(self.events)

    @property
    def user_count(self) -> int:
        """The number of users who made them."""
        return len(np.unique(self.split.held_out.trials.log.user[self.events]))

    @cached_property
    def metrics(self) -> dict[str, dict[str, Estimate]]:
        """Each model's `RankingMetrics.estimates`."""
        return {name: metrics.estimates for name, metrics in self._all_choices.items()}

    def compute_difference(self, model: str, other: str, metric: str) -> Estimate:
        """Return `metric` of `model` minus that of `other`, with a paired interval."""
        return self._all_choices[model].compute_difference(self._all_choices[other], metric)

    def measure_choices(self, mask: Mask) -> dict[str, RankingMetrics]:
        """Return each model's metrics on the scored choices in `mask`."""
        trials = self.split.held_out.trials
        events = self.events[mask]
        threshold = self.split.liked_threshold
        return {
            name: RankingMetrics.from_outcomes(
                outcomes.select_choices(mask),
                users=trials.log.user[events],
                option_counts=self.option_counts[mask],
                is_liked=trials.log.rating[events] >= (np.inf if threshold is None else threshold),
                top_items=self.top_items[name][mask],
                catalogue_size=self.catalogue_size,
                seed=trials.seed,
            )
            for name, outcomes in self.outcomes.items()
        }

    @cached_property
    def _all_choices(self) -> dict[str, RankingMetrics]:
        return self.measure_choices(np.ones(self.choice_count, bool))


def compare_on_holdout(
    split: TimeSplit,
    models: Mapping[str, ModelLike],
    *,
    order_by: Order = "probability",
    workers: Workers | None = None,
) -> Holdout:
    """Fit each model to the earlier events of `split`, and score it on the held-out choices.

    Each choice is predicted from all events before it, as the service would, but nothing is refitted.

    Parameters
    ----------
    split : TimeSplit
    models : mapping of str to ModelLike
        By display name. A model file or a `Model` is scored as written.
    order_by : {"probability", "value", "score"}
        The order of the rankings, as in `/v1/rank`. The orders differ only for a learned choice rule.
    workers : Workers, optional
        The threads to use; one for each core by default. The results do not depend on it.

    Returns
    -------
    Holdout

    Raises
    ------
    InputError
        If `order_by` or a model is invalid, or no held-out choice can be scored.
    """
    if order_by not in get_args(Order.__value__):
        raise InputError(f"order_by must be probability, value or score, got {order_by!r}")
    workers = workers or Workers()
    trials = split.held_out.trials
    estimators = {name: resolve_estimator(model) for name, model in models.items()}
    earlier = Training.from_partitions(split.training_partitions, Workers(jobs=1))
    earlier = replace(earlier, exclusion=split.held_out.exclusion)
    whole = Training.from_all_users(trials, workers, earlier.census)
    fit_estimator = partial(_fit_estimator, split=split, earlier=earlier, whole=whole, order_by=order_by)
    # In reverse, because the slowest of the default models is the last.
    fits = list(workers.map(lambda entry: fit_estimator(*entry), list(estimators.items())[::-1], "Fitting"))[
        ::-1
    ]

    is_candidate = np.zeros(len(trials.log.items.ids), bool)
    tie_breaks = hash_to_uniform(np.arange(len(is_candidate), dtype=np.uint64), trials.seed)

    def score_batch(plan: BatchPlan) -> _BatchResult:
        batch = split.held_out.build_batch(plan)
        rows = batch.candidates.rows
        is_candidate[trials.log.items.item[rows[rows >= 0]]] = True
        results = [_score_model(fit, batch, order_by, tie_breaks) for fit in fits if batch.scored.any()]
        return _BatchResult(
            events=batch.trials[batch.scored],
            option_counts=batch.option_count[batch.scored],
            is_excluded=batch.is_chosen_excluded[batch.scored],
            outcomes=[outcomes for outcomes, _ in results],
            top_items=[top_items for _, top_items in results],
            skipped=count_skipped_in_batch(batch),
        )

    results = list(workers.map(score_batch, split.held_out.plan_batches(), "Scoring"))
    skipped = merge_skipped(result.skipped for result in results)
    if not (results := [result for result in results if len(result.events)]):
        warnings = list_skipped_warnings(skipped, is_logged=trials.alternatives == "logged")
        raise InputError(f"none of the held-out choices can be scored: {' '.join(map(str, warnings))}")
    return Holdout(
        split=split,
        events=np.concatenate([result.events for result in results]),
        option_counts=np.concatenate([result.option_counts for result in results]),
        is_excluded=np.concatenate([result.is_excluded for result in results]),
        outcomes={
            name: Outcomes.from_parts([result.outcomes[index] for result in results])
            for index, name in enumerate(models)
        },
        top_items={
            name: np.concatenate([result.top_items[index] for result in results])
            for index, name in enumerate(models)
        },
        catalogue_size=int(is_candidate.sum()),
        skipped=skipped,
        parameters={name: fit.scorer.parameters for name, fit in zip(models, fits, strict=True)},
        fitted_models={name: fit.model for name, fit in zip(models, fits, strict=True) if fit.model},
    )


def _fit_estimator(
    name: str, estimator: Estimator, *, split: TimeSplit, earlier: Training, whole: Training, order_by: Order
) -> _FittedModel:
    """Fit to `earlier`, a log that holds no later event, and bind the result to the log `whole`."""
    model, scorer_builder = fit_scorer_builder(estimator, earlier, split.training_partitions)
    if scorer_builder is None:
        raise InputError(f"the model {name} does not support --split time, which requires Scorer.again")
    ucb_scorer = build_ucb_scorer(model, whole) if order_by == "score" and model and model.learned else None
    return _FittedModel(scorer_builder(whole), model, ucb_scorer)


def _score_model(
    fit: _FittedModel, batch: HoldoutBatch, order_by: Order, tie_breaks: Floats
) -> tuple[Outcomes, Ints]:
    forecast = fit.scorer.forecast(batch)
    sort_keys = None
    if fit.ucb_scorer:
        sort_keys = fit.ucb_scorer.forecast(batch).logits
    elif order_by == "value" and forecast.log_like_probability is not None:
        sort_keys = forecast.logits + forecast.log_like_probability
    top_items = select_top_items(batch, forecast.logits if sort_keys is None else sort_keys, tie_breaks)
    outcomes = score_forecast(batch, forecast)
    ranked = outcomes if sort_keys is None else score_forecast(batch, Forecast(sort_keys))
    is_excluded = batch.is_chosen_excluded[batch.scored]
    is_missed = is_excluded | np.isnan(ranked.log_probability)
    top_items[is_missed] = -1
    uniform = -np.log(batch.option_count[batch.scored])
    outcomes = replace(
        outcomes,
        log_probability=np.where(is_excluded, uniform, outcomes.log_probability),
        higher_count=np.where(is_missed, np.inf, ranked.higher_count),
        tied_count=np.where(is_missed, 1, ranked.tied_count),
    )
    return outcomes, top_items
