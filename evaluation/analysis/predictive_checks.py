"""Posterior predictive checks: each fitted model repeats the users' histories, making its own choices."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from explorank.data.logs.event_log import EventLog
from explorank.evaluation.analysis.errors import require_data
from explorank.evaluation.analysis.estimates import (
    MIN_USERS,
    Curve,
    Estimate,
    estimate_curve,
    estimate_mean,
    has_variation,
)
from explorank.evaluation.analysis.event_table import compute_step_distances
from explorank.evaluation.analysis.study import Study
from explorank.evaluation.comparison.model_specs import ModelSpec, build_model_specs
from explorank.evaluation.simulation.replication import LogReplicator
from explorank.models.arrays import Floats, Ints, Mask
from explorank.training.estimators.constraints import Constraints
from explorank.training.estimators.interface import Training
from explorank.training.registry import fit_scorer_builder, list_default_models
from explorank.training.replay.last_observed_features import fill_last_observed
from explorank.training.replay.trials import Trials
from explorank.training.replay.workers import Workers

MAX_POSITIONS = 25  # the choices of each history that are simulated

_SAMPLE_FRACTION = 0.015  # every model is replayed once for each position
_MAX_PAIRS = 30_000_000  # of a choice and a candidate


@dataclass(frozen=True)
class Replication:
    """One statistic in the simulation of one model."""

    curve: Curve
    mean: float
    difference: Estimate  # simulated − observed


@dataclass(frozen=True)
class PredictiveCheck:
    """One statistic of the free choices, by their position in the history and overall."""

    curve: Curve
    mean: float
    simulated: Mapping[str, Replication]  # by model


@dataclass(frozen=True)
class PredictiveChecks:
    """The result of the analysis `checks`."""

    users: int
    choices: int
    statistics: Mapping[str, PredictiveCheck]  # "rating", "repeat" and "distance", where the log has them


def compute_predictive_checks(study: Study) -> PredictiveChecks:
    """Do the fitted models reproduce users' learning curves, repeat rates and move distances?

    Returns
    -------
    PredictiveChecks

    Raises
    ------
    Unsupported
        If fewer than 10 users have a free choice, or the candidate sets are too large to simulate.
    """
    is_early: Mask = study.log.position < MAX_POSITIONS
    users = np.unique(study.log.user[study.table.free & is_early])
    require_data(len(users) >= 2 * MIN_USERS, f"{2 * MIN_USERS} users with more than one choice")
    is_early &= np.isin(study.log.user, users)
    log = study.log.select_events(np.flatnonzero(is_early))
    log = fill_last_observed(log.select_users(study.sample_users(is_early, _SAMPLE_FRACTION)))
    # A simulated choice has no inline values, so both sides use the catalogue's.
    log = replace(log, inline_feature_names=(), inline_features=log.inline_features[:, :0])
    alternatives = study.alternatives if study.alternatives in ("all", "unrated", "logged") else None
    trials = Trials(log, alternatives, study.seed, detect_avoided_repeats=True)
    require_data(trials.eligible.any(), "choices with a candidate set")
    require_data(
        trials.set_sizes[trials.eligible].sum() <= _MAX_PAIRS,
        f"at most {_MAX_PAIRS // int(trials.eligible.sum()):,} candidates for each choice",
        "--alternatives logged",
    )
    replicator = LogReplicator(Training.from_all_users(trials, study.workers))
    names = [name for name in list_default_models(bool(log.items.feature_names)) if name != "bias"]
    specs = build_model_specs(study.models or names, None, shrink=False, constraints=Constraints())

    def simulate_model(spec: ModelSpec) -> dict[str, Floats] | None:
        _, scorer_builder = fit_scorer_builder(
            spec.estimator, Training.from_all_users(trials, Workers(jobs=1))
        )
        if scorer_builder is None:
            return None
        return _measure_choices(replicator.simulate_log(scorer_builder, study.create_rng()), study)

    results = study.workers.map(simulate_model, specs, "Simulating each model")
    simulated = {spec.name: result for spec, result in zip(specs, results, strict=True) if result}
    require_data(simulated, "a model whose scorer has `Scorer.again`")
    is_free = trials.eligible
    statistics = {
        name: _compare_statistic(
            np.where(is_free, observed, np.nan),
            {model: values[name] for model, values in simulated.items()},
            position=log.position,
            user=log.user,
        )
        for name, observed in _measure_choices(log, study).items()
        if len(np.unique(log.user[is_free & np.isfinite(observed)])) >= MIN_USERS
        and (name == "repeat" or has_variation(observed))
    }
    require_data(statistics, f"{MIN_USERS} users with a candidate set")
    return PredictiveChecks(users=len(log.users), choices=int(is_free.sum()), statistics=statistics)


def _measure_choices(log: EventLog, study: Study) -> dict[str, Floats]:
    return {
        "rating": log.rating,
        "repeat": 1.0 - log.explored,
        "distance": compute_step_distances(log, study.feature_scales),
    }


def _compare_statistic(
    observed: Floats, simulated: Mapping[str, Floats], *, position: Ints, user: Ints
) -> PredictiveCheck:
    """`observed` is NaN for the events that are not compared."""

    def summarise_values(values: Floats) -> tuple[Curve, float]:
        compared: Floats = np.where(np.isnan(observed), np.nan, values)
        return estimate_curve(position + 1.0, compared, user), float(np.nanmean(compared))

    replications = {
        name: Replication(*summarise_values(values), estimate_mean(values - observed, user, 0.95))
        for name, values in simulated.items()
    }
    return PredictiveCheck(*summarise_values(observed), replications)
