"""The entry points that apply one model to a whole log: `fit_model`, `fit_users` and `replay_log`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd

from explorank.data.diagnostics import Diagnostic, render_warnings
from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Mask
from explorank.models.errors import InputError
from explorank.models.model import Model
from explorank.training.diagnostics import diagnose_candidate_sets
from explorank.training.estimators.agent_fit import AgentEstimator
from explorank.training.estimators.constraints import Constraints, FixedValues
from explorank.training.estimators.interface import ModelEstimator, Training, compute_sample_priorities
from explorank.training.estimators.per_user import build_gong_estimators, estimate_shrinkage, fit_user_table
from explorank.training.estimators.standard_errors import Estimate
from explorank.training.estimators.ucb import UcbEstimator
from explorank.training.metrics import compute_chosen_log_probabilities
from explorank.training.registry import (
    ESTIMATORS,
    FixedEstimator,
    ModelLike,
    build_scorer,
    find_ucb_estimator,
    resolve_estimator,
)
from explorank.training.replay.partitions import (
    DistributedLog,
    LocalPartitions,
    Partitions,
    compute_rating_range,
    count_skipped_choices,
    partition_log,
    require_log,
)
from explorank.training.replay.trials import Alternatives, BatchPlan, Trials
from explorank.training.replay.workers import Workers

_MAX_LEARNED_REPLAY_CHOICES = 20_000  # replaying 100,000 would take as long as the fit


@dataclass(frozen=True)
class Fit:
    """A fitted model, with its in-sample metrics.

    Attributes
    ----------
    model : Model
        The fitted model. `model.to_file()` returns the content of its model file.
    alternatives : str or int
        The candidates that each choice was scored against.
    choices : int
        The number of scored choices. A learned model scores a sample of users with about 20,000 at most.
    log_likelihood : float
        The sum of their log-probabilities, in nats.
    pseudo_r2 : float
        McFadden's pseudo-R²: 1 − `log_likelihood` / the log-likelihood of random choice.
    notes : list of Diagnostic
        Warnings about the log and the fit. `str(warning)` is the message.
    rating_range : tuple of (float, float) or None
        The lowest and the highest rating in the log.
    estimates : dict of str to Estimate
        Each fitted parameter of a GP, a BMT or a Kalman filter, with its `value`, and its `standard_error`
        and 95% `interval`, which are clustered by user. `exploration_bonus` is β · √`prior_variance`, in
        rating units, and `noise_ratio` is `noise_variance` / `prior_variance`.
    """

    model: Model
    alternatives: Alternatives
    choices: int
    log_likelihood: float
    pseudo_r2: float
    notes: list[Diagnostic]
    rating_range: tuple[float, float] | None
    estimates: dict[str, Estimate] = field(default_factory=dict)


def fit_model(
    log: EventLog | DistributedLog,
    model: ModelLike = "gp-ucb",
    *,
    fix: FixedValues | None = None,
    free: Collection[str] = (),
    alternatives: Alternatives | None = None,
    seed: int = 0,
    workers: Workers | None = None,
) -> Fit:
    """Fit one model to all users of a log.

    Parameters
    ----------
    log : EventLog or DistributedLog
        The result of `read_log` or of `read_log_on`.
    model : str, path, dict or Model
        "gp-ucb", "gp-mean", "bmt-ucb" or "bmt-mean" fits the length scale, β, τ, the prior mean and the
        noise ratio by maximum likelihood. A model file or a `Model` keeps the values that it gives, except
        the first three. "learned" fits all the values of the learned model.
    fix : mapping of str to float or None, optional
        Parameters to hold, such as ``{"beta": 0}``. None holds one at the file's or the derived value.
    free : collection of str
        Parameters to fit although the file gives them or the model lacks them, such as "stickiness".
    alternatives : {"all", "unrated", "logged", "average"} or int, optional
        The candidates that each choice is scored against; an integer samples that many. By default, the
        log's choice sets, unless they are the slates of an export; otherwise all items, or 99 samples
        for a very large log. If users avoid repeats, items that they have chosen are excluded, except for
        "learned", which models that itself.
    seed : int
        The seed of all sampling.
    workers : Workers, optional
        The threads to use. By default, one for each CPU.

    Returns
    -------
    Fit
        The model and its in-sample metrics.

    Raises
    ------
    InputError
        If `model` is unknown or has nothing to fit; if the log lacks the ratings or features that it needs;
        or if no choice can be scored.
    """
    workers = workers or Workers()
    estimator = _resolve_model_estimator(model, fix=fix, free=free)
    is_ucb = isinstance(estimator, UcbEstimator)
    partitions = partition_log(
        log, alternatives, seed, workers, detect_avoided_repeats=is_ucb, uses_population=not is_ucb
    )
    training = Training.from_partitions(partitions, workers)
    estimates: dict[str, Estimate] = {}
    if isinstance(estimator, UcbEstimator):
        fitted, estimates, fit_warnings = estimator.fit_log(training, partitions)
    else:
        fitted, fit_warnings = estimator.fit_model(training, partitions)
    max_choices = _MAX_LEARNED_REPLAY_CHOICES if fitted.learned else np.inf
    # The users that a learned model scores are among the local ones.
    scored = LocalPartitions(partitions.trials, workers) if fitted.learned else partitions
    totals = scored.map_partitions(partial(_sum_log_likelihoods, fitted, max_choices), "Replaying")
    choice_count, log_likelihood, random_log_likelihood = np.sum(totals, axis=0).tolist()
    if not choice_count:
        raise partitions.trials.build_all_skipped_error()
    return Fit(
        model=fitted,
        alternatives=partitions.trials.alternatives,
        choices=int(choice_count),
        log_likelihood=log_likelihood,
        pseudo_r2=1 - log_likelihood / random_log_likelihood,
        notes=[*diagnose_log(partitions, int(choice_count)), *fit_warnings],
        rating_range=compute_rating_range(partitions),
        estimates=estimates,
    )


def fit_users(
    log: EventLog | DistributedLog,
    model: ModelLike = "gp-ucb",
    *,
    fix: FixedValues | None = None,
    free: Collection[str] = (),
    preset: str | None = None,
    alternatives: Alternatives | None = None,
    shrink: bool = False,
    seed: int = 0,
    workers: Workers | None = None,
) -> pd.DataFrame:
    """Fit the parameters that `fit_model` fits, separately to each user.

    Parameters
    ----------
    log : EventLog or DistributedLog
        The result of `read_log` or of `read_log_on`.
    model : str, path, dict or Model
        "gp-ucb", "gp-mean", "bmt-ucb", "bmt-mean", or a model file or `Model` without a learned choice rule.
        A subclass of `Agent` has its own parameters fitted instead.
    fix : mapping of str to float or None, optional
        As in `fit_model`.
    free : collection of str
        As in `fit_model`.
    preset : {"gong2024"}, optional
        Use the priors and bounds of Gong and Huskey (2024). Requires "gp-ucb" or "gp-mean", and a log in
        memory.
    alternatives : {"all", "unrated", "logged", "average"} or int, optional
        As in `fit_model`.
    shrink : bool
        Whether to give posterior medians and credible intervals under the population of `fit_hierarchical`.
        Short histories shrink most. β is negative for a user who avoids uncertainty.
    seed : int
        The seed of all sampling.
    workers : Workers, optional
        The threads to use. By default, one for each CPU.

    Returns
    -------
    pandas.DataFrame
        One row for each user, sorted by `user_id`. It has `length_scale`, `beta`, `tau`, `exploration_bonus`
        and each other fitted parameter, with a 95% profile-likelihood interval (`_low`, `_high`); the
        in-sample `log_likelihood` and `pseudo_r2`; the number of scored `choices`; and `at_bound`, the names
        of the parameters that are on a bound. A user with no scored choice has NaN. `attrs` holds
        `alternatives`, `rating_range`, and the warning messages as `notes`.

    Raises
    ------
    InputError
        If `model` has no length scale, β or τ; if `preset` does not apply to it; if the log lacks the
        ratings or features that it needs; or if no choice can be scored.
    """
    workers = workers or Workers()
    if isinstance(agent_estimator := resolve_estimator(model), AgentEstimator):
        if fix or free or preset or shrink:
            raise InputError("fix, free, preset and shrink do not apply to a custom model; set its `bounds`")
        return _collect_user_fits(
            partition_log(log, alternatives, seed, workers, uses_population=False),
            lambda trials, local_workers: agent_estimator.fit_user_table(
                Training.from_all_users(trials, local_workers)
            ),
        )
    estimator, partitions, training = prepare_user_fit(
        log, model, fix=fix, free=free, preset=preset, alternatives=alternatives, seed=seed, workers=workers
    )
    shrinkage = estimate_shrinkage(estimator, training) if shrink else None
    statistics = training.census  # the closure is sent to cluster workers, so it must not hold `training`

    def fit_partition(trials: Trials, local_workers: Workers) -> pd.DataFrame:
        return fit_user_table(
            estimator, shrinkage, Training.from_all_users(trials, local_workers, statistics)
        )

    table = _collect_user_fits(partitions, fit_partition)
    # Overfitting gains about 1/2 for each parameter of each user, so a larger gain needs no pooled test.
    gains = table["log_likelihood"] * table["pseudo_r2"] / (table["pseudo_r2"] - 1)
    if gains.mean() < len(estimator.build_optimizer(training).space.parameters):
        table.attrs["notes"] += render_warnings(estimator.diagnose_random_choice(training))
    return table


def _collect_user_fits(
    partitions: Partitions, fit_partition: Callable[[Trials, Workers], pd.DataFrame]
) -> pd.DataFrame:
    tables = partitions.map_partitions(fit_partition, "Fitting each user")
    table = pd.concat(tables).sort_values("user_id", ignore_index=True)
    if not table["choices"].any():
        raise partitions.trials.build_all_skipped_error()
    warnings = diagnose_log(partitions, int(table["choices"].sum()))
    table.attrs = {
        "alternatives": partitions.trials.alternatives,
        "notes": render_warnings(warnings),  # as text, because `to_parquet` writes `attrs` as JSON
        "rating_range": compute_rating_range(partitions),
    }
    return table


def prepare_user_fit(
    log: EventLog | DistributedLog,
    model: ModelLike,
    *,
    fix: FixedValues | None,
    free: Collection[str],
    preset: str | None,
    alternatives: Alternatives | None,
    seed: int,
    workers: Workers,
) -> tuple[UcbEstimator, Partitions, Training]:
    """Validate the arguments of a fit in which users have their own parameters, as in `fit_users`."""
    partitions = partition_log(
        log, alternatives, seed, workers, detect_avoided_repeats=preset is None, uses_population=False
    )
    local_log = partitions.trials.log
    estimator = _resolve_model_estimator(model, fix=fix, free=free)
    if not isinstance(estimator, UcbEstimator):
        raise InputError(
            f"the model {model} cannot be fitted to each user; drop --per-user or --hierarchical"
        )
    estimator.validate_ratings(local_log)
    if preset is not None:
        if preset != "gong2024" or model not in ("gp-mean", "gp-ucb") or partitions.is_distributed:
            raise InputError(
                "a per-user preset must be gong2024, with the model gp-mean or gp-ucb and no --scheduler, "
                f"got preset {preset!r} and model {model!r}"
            )
        estimator = build_gong_estimators(local_log)[str(model)].add_constraints(estimator.constraints)
    return estimator, partitions, Training.from_partitions(partitions, workers)


def replay_log(
    log: EventLog, model: Model, *, alternatives: Alternatives | None = None, workers: Workers | None = None
) -> Floats:
    """Compute the log-probability that a model gives each choice, from the events before it.

    Parameters
    ----------
    log : EventLog
        The result of `read_log`.
    model : Model
        A complete model. Nothing is fitted or derived.
    alternatives : {"all", "unrated", "logged", "average"} or int, optional
        As in `fit_model`, except that the default never excludes the items that a user has chosen.
    workers : Workers, optional
        The threads to use. By default, one for each CPU.

    Returns
    -------
    ndarray of shape (len(log),)
        log p(chosen item) in nats, or NaN for an event that is not scored. The order is that of the log;
        `log.row` gives each event's row in the input.

    Raises
    ------
    InputError
        If `log` is not an event log, `alternatives` is invalid, or the log lacks a feature of the model.
    """
    require_log(log)
    return _replay_choices(model, Trials(log, alternatives), workers or Workers())[0]


def _resolve_model_estimator(
    model: ModelLike, *, fix: FixedValues | None, free: Collection[str]
) -> ModelEstimator:
    estimator = resolve_estimator(model)
    if ucb_estimator := find_ucb_estimator(estimator):
        return ucb_estimator.constrain(fix, free)
    Constraints.from_arguments(fix, free).require_applicable([])
    if isinstance(estimator, ModelEstimator):
        return estimator
    if isinstance(estimator, FixedEstimator):
        raise InputError("a learned model file cannot be refitted in part; fit anew with --model learned")
    names = ", ".join(name for name, entry in ESTIMATORS.items() if isinstance(entry, ModelEstimator))
    raise InputError(f"{model} has no length scale, β or τ; fit a model file or one of {names}")


def diagnose_log(partitions: Partitions, scored_count: int) -> list[Diagnostic]:
    """Return the warnings about the log and about the choices that could not be scored."""
    skipped = count_skipped_choices(partitions, scored_count)
    return [*partitions.summary.warnings, *diagnose_candidate_sets(partitions, skipped)]


def _replay_choices(
    model: Model, trials: Trials, workers: Workers, is_sampled: Mask | bool = True
) -> tuple[Floats, Floats]:
    """The log-probability of each event under `model` and under random choice; NaN if it is not scored."""
    scorer = build_scorer(model, Training.from_all_users(trials, workers))
    log_probabilities = np.full(len(trials.log), np.nan)
    random_log_probabilities = np.full(len(trials.log), np.nan)

    def replay_batch(plan: BatchPlan) -> None:
        batch = trials.build_batch(plan)
        events = batch.trials[batch.scored]
        logits = scorer.forecast(batch).logits
        log_probabilities[events] = compute_chosen_log_probabilities(batch, logits)[batch.scored]
        random_log_probabilities[events] = -np.log(batch.option_count[batch.scored])

    list(
        workers.map(
            replay_batch, trials.plan_batches(np.flatnonzero(trials.eligible & is_sampled)), "Replaying"
        )
    )
    return log_probabilities, random_log_probabilities


def _sum_log_likelihoods(
    model: Model, max_choices: float, trials: Trials, workers: Workers
) -> tuple[int, float, float]:
    """The number of scored choices, and their log-likelihood under `model` and under random choice.

    Above `max_choices` eligible choices, only a seeded sample of users is scored.
    """
    log = trials.log
    order = np.argsort(compute_sample_priorities(log.user_keys, trials.seed))
    counts = np.bincount(log.user, trials.eligible, len(log.users))[order]
    is_sampled = np.isin(log.user, order[counts.cumsum() - counts < max_choices])
    fitted, random = _replay_choices(model, trials, workers, is_sampled)
    return int(np.isfinite(fitted).sum()), float(np.nansum(fitted)), float(np.nansum(random))
