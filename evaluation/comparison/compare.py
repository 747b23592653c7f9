"""`evaluate`: compares how well models predict the choices in a log."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from explorank.data.diagnostics import Diagnostic
from explorank.data.logs.event_log import EventLog
from explorank.evaluation.comparison.cross_validation import CrossValidation, ScoreSums, build_trial_table
from explorank.evaluation.comparison.diagnostics import diagnose_comparison
from explorank.evaluation.comparison.metrics import Sum, bootstrap_scores, compute_calibration
from explorank.evaluation.comparison.model_specs import Models, ModelSpec, build_model_specs, name_models
from explorank.evaluation.comparison.presets import build_preset
from explorank.evaluation.comparison.random_effects import compare_random_effects
from explorank.evaluation.comparison.results import Evaluation, Group, ModelResult
from explorank.evaluation.comparison.splits import Grouping, count_values
from explorank.evaluation.comparison.time_comparison import summarize_holdout
from explorank.models.arrays import Floats
from explorank.models.errors import InputError
from explorank.training.diagnostics import diagnose_candidate_sets
from explorank.training.estimators.constraints import Constraints, FixedValues
from explorank.training.estimators.per_user import MAX_FOLDS, Folds
from explorank.training.holdout import Order, compare_on_holdout
from explorank.training.registry import list_default_models, list_time_split_models, uses_population
from explorank.training.replay.partitions import (
    DistributedLog,
    Partitions,
    compute_rating_range,
    count_skipped_choices,
    partition_log,
    require_log,
)
from explorank.training.replay.skipped import Skipped
from explorank.training.replay.trials import Alternatives
from explorank.training.replay.workers import Workers
from explorank.training.time_split import TimeSplit

DEFAULT_FOLDS = 5


@dataclass(frozen=True)
class _Plan:
    specs: Sequence[ModelSpec]
    user_fold_count: int
    reported_folds: Folds  # with per-user fits, the folds of each user's choices

    @property
    def model_names(self) -> list[str]:
        return [spec.name for spec in self.specs]


def evaluate(
    log: EventLog | DistributedLog,
    models: Models = (),
    *,
    split: Literal["users", "time"] = "users",
    order_by: Order | None = None,
    preset: str | None = None,
    alternatives: Alternatives | None = None,
    fit: Literal["pooled", "per-user"] = "pooled",
    folds: Folds | None = None,
    shrink: bool = False,
    fix: FixedValues | None = None,
    free: Collection[str] = (),
    by: str | None = None,
    trials: bool = False,
    seed: int = 0,
    workers: Workers | None = None,
) -> Evaluation:
    """Compare how well models predict each choice in a log from that user's earlier events.

    Parameters
    ----------
    log : EventLog or DistributedLog
        The result of `read_log` or `read_log_on`.
    models : sequence or mapping
        The models, optionally keyed by display name. A registered name, an `Estimator` or a function from
        `Training` to `Scorer` is fitted to other users. A model file (a path, a dict or a `Model`) is
        scored as written. By default, the registered models that suit the log and `split`.
    split : {"users", "time"}
        "users" cross-validates over folds of users. "time" fits to the first 80% of the events, ranks the
        whole catalogue for 2,000 evenly spaced later choices, and adds the ranking metrics. It excludes
        `preset`, `fit`, `folds` and `shrink`.
    order_by : {"probability", "value", "score"}, optional
        With `split="time"`, the order of the rankings, as in `/v1/rank`; "probability" by default.
    preset : {"schulz2019", "gong2024"}, optional
        A published comparison. Excludes `models`, `fit`, `folds` and `shrink`.
    alternatives : {"all", "unrated", "logged", "average"} or int, optional
        The candidates that each choice is scored against; an integer samples that many other items. By
        default "logged" if the log has choice sets other than the slates of an export, and otherwise
        "all", or 99 for a very large log. The user's own items are removed where they are rarely chosen
        again. A time split never samples by default.
    fit : {"pooled", "per-user"}
        Whether the parameters of a GP or a BMT are shared, or fitted to each user.
    folds : int or "episode", optional
        The number of folds of users, from 1 (in sample) to 100; 5 by default. With `fit="per-user"`, the
        folds of each user's choices; "episode" by default if users have several episodes.
    shrink : bool
        Whether to shrink per-user fits toward the population.
    fix : mapping of str to float or None, optional
        Parameters to hold in each model that has them, as in `fit_model`.
    free : collection of str
        Additional parameters to fit in each model that has them. A model file that has one is then fitted
        to the training folds, as by `fit_model`.
    by : str, optional
        Also report the results by `market`, `episode`, a user trait or a column in `read_log`'s `keep`.
    trials : bool
        Whether to return one row for each choice and model in `Evaluation.trials`.
    seed : int
        Seeds the folds, the sampled candidates and the bootstrap.
    workers : Workers, optional
        The threads to use; one for each core by default. The results do not depend on it.

    Returns
    -------
    Evaluation
        Each model's metrics and each pair's difference, with 95% bootstrap intervals.

    Raises
    ------
    InputError
        If an argument is invalid, the log has no choice to score, or a model or an option is not supported
        on a cluster.
    """
    require_log(log)
    workers = workers or Workers()
    constraints = Constraints.from_arguments(fix, free)
    if split not in ("users", "time"):
        raise InputError(f"split must be users or time, got {split!r}")
    if split == "time":
        if preset or fit != "pooled" or folds or shrink:
            raise InputError("--split time has one pooled fit; remove --preset, --fit, --folds and --shrink")
        return _evaluate_by_time(
            TimeSplit.from_log(log, alternatives=alternatives, seed=seed, workers=workers),
            models,
            workers,
            constraints=constraints,
            order_by=order_by or "probability",
            by=by,
            keep_trials=trials,
        )
    if order_by is not None:
        raise InputError("--order-by requires --split time")
    published = None
    if preset is not None:
        if models or fit != "pooled" or folds or shrink or constraints:
            raise InputError(
                "a preset sets the models and their fit; remove --model, --fit, --folds, --shrink, --fix "
                "and --free"
            )
        if not isinstance(log, EventLog):
            raise InputError("--preset cannot run on a cluster; remove --scheduler")
        published = build_preset(preset, log)
        log = published.log
        alternatives = published.alternatives if alternatives is None else alternatives
    if trials and not isinstance(log, EventLog):
        raise InputError("--trials cannot run on a cluster; remove --scheduler")
    has_population = not models or any(map(uses_population, name_models(models).values()))
    partitions = partition_log(log, alternatives, seed, workers, uses_population=has_population)
    if published:
        plan = _Plan(published.specs, user_fold_count=1, reported_folds=1)
    else:
        plan = _build_plan(partitions, models, fit=fit, folds=folds, shrink=shrink, constraints=constraints)

    result = _compare_models(partitions, plan, workers, by=by, keep_trials=trials)
    if partitions.trials.alternatives == "average":
        control = _compare_models(partitions.randomize_choices(), plan, workers)
        controlled = [replace(model, random_control=control[model.name].pseudo_r2) for model in result.models]
        result = replace(result, models=controlled)

    return _add_diagnostics(
        result,
        partitions,
        skipped=count_skipped_choices(partitions, result.choices),
        preset_warnings=published.warnings if published else (),
        uses_default_models=not (models or published),
    )


def _evaluate_by_time(
    split: TimeSplit,
    models: Models,
    workers: Workers,
    *,
    constraints: Constraints,
    order_by: Order,
    by: str | None,
    keep_trials: bool,
) -> Evaluation:
    partitions = split.partitions
    has_features = bool(partitions.trials.log.items.feature_names)
    specs = build_model_specs(
        models or list_time_split_models(has_features), None, shrink=False, constraints=constraints
    )
    grouping = _build_grouping(partitions, by)
    estimators = {spec.name: spec.estimator for spec in specs}
    holdout = compare_on_holdout(split, estimators, order_by=order_by, workers=workers)
    result = summarize_holdout(holdout, specs, order_by=order_by, grouping=grouping, keep_trials=keep_trials)
    return _add_diagnostics(result, partitions, skipped=holdout.skipped, uses_default_models=not models)


def _add_diagnostics(
    result: Evaluation,
    partitions: Partitions,
    *,
    skipped: Mapping[str, Skipped],
    uses_default_models: bool,
    preset_warnings: Sequence[Diagnostic] = (),
) -> Evaluation:
    """Return `result` with its warnings, its skipped choices and the log's rating range."""
    warnings = [
        *partitions.summary.warnings,
        *diagnose_candidate_sets(partitions, skipped),
        *preset_warnings,
        *diagnose_comparison(partitions, result, uses_default_models=uses_default_models),
    ]
    unscored = {**result.unscored, **{reason: choices.count for reason, choices in skipped.items()}}
    return replace(result, notes=warnings, unscored=unscored, rating_range=compute_rating_range(partitions))


def _build_plan(
    partitions: Partitions,
    models: Models,
    *,
    fit: str,
    folds: Folds | None,
    shrink: bool,
    constraints: Constraints,
) -> _Plan:
    """Validate the arguments of `evaluate`, and apply their defaults."""
    if fit not in ("pooled", "per-user"):
        raise InputError(f"fit must be pooled or per-user, got {fit!r}")
    if folds not in (None, "episode", *range(1, MAX_FOLDS + 1)):
        raise InputError(f"folds must be episode or an integer from 1 to {MAX_FOLDS}, got {folds!r}")
    if fit == "pooled" and (shrink or folds == "episode"):
        raise InputError(f"{'--shrink' if shrink else '--folds episode'} requires --fit per-user")
    log = partitions.trials.log
    per_user_folds: Folds | None = None
    if fit == "per-user":
        has_several_episodes = len(log.history_starts) - 1 >= 2 * len(log.users)
        per_user_folds = folds or ("episode" if has_several_episodes else DEFAULT_FOLDS)
    models = models or list_default_models(bool(log.items.feature_names))
    specs = build_model_specs(models, per_user_folds, shrink=shrink, constraints=constraints)
    fold_count = 1
    if any(spec.uses_training_users for spec in specs):
        requested = folds if isinstance(folds, int) and (fit == "pooled" or folds == 1) else DEFAULT_FOLDS
        eligible_user_count = len(np.unique(log.user[partitions.trials.eligible]))
        fold_count = max(min(requested, eligible_user_count), 1)
    return _Plan(specs, user_fold_count=fold_count, reported_folds=per_user_folds or fold_count)


def _compare_models(
    partitions: Partitions, plan: _Plan, workers: Workers, *, by: str | None = None, keep_trials: bool = False
) -> Evaluation:
    trials = partitions.trials
    summary = partitions.summary
    grouping = _build_grouping(partitions, by)
    validation = CrossValidation(
        fold_count=plan.user_fold_count,
        has_many_users=summary.has_many_users,
        grouping=grouping,
        keep_trials=keep_trials,
    )
    sums, scorers = validation.fit_and_score(plan.specs, partitions, workers)
    scores, differences = bootstrap_scores(plan.model_names, sums.overall.sums, trials.seed)
    models = []
    for index, (spec, score) in enumerate(zip(plan.specs, scores, strict=True)):
        calibration_error, calibration_bins = compute_calibration(sums.calibration[index])
        models.append(
            ModelResult(
                **vars(score),
                held_out=spec.is_held_out(plan.user_fold_count),
                fit=spec.fit,
                parameters=[fold[index].parameters for fold in scorers if fold[index].parameters],
                explore_calibration_error=calibration_error,
                explore_calibration=calibration_bins,
            )
        )
    random_effects = None
    # In sample, a log-likelihood is no estimate of the evidence: it favours the model with more parameters.
    if len(models) > 1 and all(model.held_out is not False for model in models):
        random_effects = compare_random_effects(plan.model_names, sums.evidence.log_likelihoods, trials.seed)
    return Evaluation(
        random_effects=random_effects,
        users=summary.user_count,
        choices=_get_total(sums.overall.sums, Sum.CHOICES),
        alternatives=trials.alternatives,
        models=models,
        differences=differences,
        events=summary.event_count,
        scored_users=_get_total(sums.overall.sums, Sum.USERS),
        unscored={reason: count for reason, count in summary.unscored.items() if count},
        features=trials.log.items.feature_names,
        folds=plan.reported_folds,
        notes=(),
        by=by or None,
        groups=_summarize_groups(plan, sums, grouping, seed=trials.seed) if grouping else (),
        trials=build_trial_table(trials.log, plan.model_names, sums.trial_frames) if keep_trials else None,
    )


def _build_grouping(partitions: Partitions, by: str | None) -> Grouping | None:
    if not by:
        return None
    counts = partitions.map_partitions(lambda partition, _: count_values(partition, by), "Grouping")
    return Grouping.from_counts(by, counts)


def _summarize_groups(plan: _Plan, sums: ScoreSums, grouping: Grouping, *, seed: int) -> list[Group]:
    """Return the results of each group that has any choices."""
    groups = []
    for index, name in enumerate(grouping.names):
        group_sums = sums.grouped.sums[sums.grouped.keys % len(grouping.names) == index]
        if len(group_sums):
            scores, differences = bootstrap_scores(plan.model_names, group_sums, seed)
            groups.append(
                Group(
                    value=name,
                    users=_get_total(group_sums, Sum.USERS),
                    choices=_get_total(group_sums, Sum.CHOICES),
                    models=scores,
                    differences=differences,
                )
            )
    return groups


def _get_total(sums: Floats, count: Sum) -> int:
    """Return the total of a count, which is the same for every model."""
    return int(sums[:, 0, count].sum())
