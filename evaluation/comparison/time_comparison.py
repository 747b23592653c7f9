"""`evaluate(split="time")`: presents a holdout comparison as an `Evaluation`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from explorank.evaluation.comparison.cross_validation import build_trial_frame, build_trial_table
from explorank.evaluation.comparison.metrics import (
    MetricAccumulator,
    add_user_statistics,
    bootstrap_scores,
    compute_calibration,
    compute_calibration_sums,
    compute_trial_sums,
)
from explorank.evaluation.comparison.model_specs import ModelSpec
from explorank.evaluation.comparison.results import (
    Difference,
    Evaluation,
    Group,
    ModelResult,
    Score,
    TimeSplitSummary,
)
from explorank.evaluation.comparison.splits import Grouping
from explorank.models.arrays import Mask
from explorank.training.holdout import Holdout, Order
from explorank.training.ranking_metrics import RankingMetrics


def summarize_holdout(
    holdout: Holdout,
    specs: Sequence[ModelSpec],
    *,
    order_by: Order,
    grouping: Grouping | None,
    keep_trials: bool,
) -> Evaluation:
    """Return the metrics of `specs`, whose names are those of the holdout's models, without the notes."""
    trials = holdout.split.held_out.trials
    log = trials.log
    outcomes = list(holdout.outcomes.values())
    overall = _summarize_choices(holdout, np.ones(holdout.choice_count, bool), "")
    calibration_sums = compute_calibration_sums(log, holdout.events, outcomes)
    models = []
    for spec, score, sums in zip(specs, overall.models, calibration_sums, strict=True):
        calibration_error, calibration_bins = compute_calibration(sums)
        parameters = holdout.parameters[spec.name]
        models.append(
            ModelResult(
                **vars(score),
                held_out=None if spec.in_sample is None else True,
                fit=spec.fit,
                parameters=[parameters] if parameters else [],
                explore_calibration_error=calibration_error,
                explore_calibration=calibration_bins,
            )
        )
    groups = []
    if grouping:
        group_indices = grouping.assign_events(trials)[holdout.events]
        groups = [
            _summarize_choices(holdout, group_indices == index, grouping.names[index])
            for index in np.unique(group_indices)
        ]
    trial_table = None
    if keep_trials:
        frame = build_trial_frame(holdout.events, holdout.option_counts, outcomes)
        trial_table = build_trial_table(log, list(holdout.outcomes), [frame])
    summary = holdout.split.partitions.summary
    training_count = holdout.split.training_partitions.summary.event_count
    return Evaluation(
        users=summary.user_count,
        choices=overall.choices,
        alternatives=trials.alternatives,
        models=models,
        differences=overall.differences,
        events=summary.event_count,
        scored_users=overall.users,
        unscored={
            "training": training_count,
            "not_selected": summary.event_count - training_count - len(holdout.split.held_out.events),
        },
        features=log.items.feature_names,
        folds=1,
        notes=(),
        by=grouping.column if grouping else None,
        groups=groups,
        trials=trial_table,
        time_split=TimeSplitSummary(
            training_events=training_count,
            exclusion=holdout.split.held_out.exclusion,
            excluded_choices=int(holdout.is_excluded.sum()),
            order_by=order_by,
            liked_threshold=holdout.split.liked_threshold,
        ),
    )


def _summarize_choices(holdout: Holdout, mask: Mask, value: str) -> Group:
    trials = holdout.split.held_out.trials
    events = holdout.events[mask]
    outcomes = [each.select_choices(mask) for each in holdout.outcomes.values()]
    trial_sums = compute_trial_sums(trials.log, events, holdout.option_counts[mask], outcomes)
    by_user = MetricAccumulator.from_rows(trials.log.user[events], trial_sums)
    scores, differences = bootstrap_scores(
        list(holdout.outcomes), add_user_statistics(by_user.sums), trials.seed
    )
    metrics = holdout.measure_choices(mask)
    return Group(
        value=value,
        users=len(by_user.keys),
        choices=len(events),
        models=[_add_ranking_metrics(score, metrics[score.name]) for score in scores],
        differences=[_add_ndcg_difference(difference, metrics) for difference in differences],
    )


def _add_ranking_metrics(score: Score, metrics: RankingMetrics) -> Score:
    estimates = metrics.estimates
    liked = estimates.get("liked_ndcg_10")
    intervals = {name: estimate.interval for name, estimate in estimates.items() if estimate.interval}
    return replace(
        score,
        ndcg_10=estimates["ndcg_10"].value,
        hit_rate_10=estimates["hit_rate_10"].value,
        mrr=estimates["mrr"].value,
        coverage=estimates["coverage"].value,
        liked_ndcg_10=liked.value if liked else None,
        intervals={**intervals, **score.intervals},
    )


def _add_ndcg_difference(pair: Difference, metrics: Mapping[str, RankingMetrics]) -> Difference:
    estimate = metrics[pair.model].compute_difference(metrics[pair.other], "ndcg_10")
    return replace(pair, ndcg_10_difference=estimate.value, ndcg_10_interval=estimate.interval)
