"""`fit_hierarchical`: the population distribution of a model's parameters, and its relation to covariates."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from explorank.data.diagnostics import Diagnostic, render_warnings
from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Mask
from explorank.models.errors import InputError
from explorank.models.random_effects import Population
from explorank.training.covariates import encode_column, list_levels, resolve_names
from explorank.training.estimators.constraints import FixedValues
from explorank.training.estimators.population import Link, NormalScale, UserLikelihoods
from explorank.training.estimators.standard_errors import MIN_CLUSTERS, Estimate
from explorank.training.estimators.ucb import NoBetterThanRandomWarning
from explorank.training.fit import diagnose_log, prepare_user_fit
from explorank.training.registry import ModelLike
from explorank.training.replay.partitions import require_log
from explorank.training.replay.trials import Alternatives
from explorank.training.replay.workers import Workers

MAX_TERMS = 20  # numeric covariates and contrasts

_SAMPLE_BUDGET = 1e7  # (choice, candidate) pairs
_MIN_USERS_PER_TERM = 3


@dataclass(frozen=True)
class Effect(Estimate):
    """An `Estimate` of a covariate's coefficient, with the two-sided `p` against 0."""

    p: float


@dataclass(frozen=True)
class PopulationParameter:
    """The distribution of one parameter over users.

    Attributes
    ----------
    scale : {"linear", "log", "logit"}
        The scale on which the parameter is normal. `spread` and `effects` are on this scale.
    mean : Estimate
        The mean on `scale` at the average covariates, converted to the parameter's own units.
    spread : Estimate
        The standard deviation between users who have equal covariates. It has no standard error.
    effects : dict of str to Effect
        The change for one unit of a numeric covariate, or for "column = level" against its reference level.
    """

    scale: Link
    mean: Estimate
    spread: Estimate
    effects: dict[str, Effect]


@dataclass(frozen=True)
class HierarchicalFit:
    """The result of `fit_hierarchical`.

    Attributes
    ----------
    parameters : dict of str to PopulationParameter
        Each fitted parameter. β is given as `exploration_bonus`, and the noise variance as `noise_ratio`.
    reference_levels : dict of str to str
        The most frequent level of each categorical covariate.
    users : int
        The number of users in the fit.
    choices : int
        The number of their scored choices.
    alternatives : str or int
        The candidates that each choice was scored against.
    converged : bool
        Whether EM converged.
    notes : list of Diagnostic
        Warnings about the log and the fit. `str(warning)` is the message.
    """

    parameters: dict[str, PopulationParameter]
    reference_levels: dict[str, str]
    users: int
    choices: int
    alternatives: Alternatives
    converged: bool
    notes: list[Diagnostic]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `explorank fit --hierarchical --json` prints."""
        return asdict(replace(self, notes=[])) | {"notes": render_warnings(self.notes)}


@dataclass(frozen=True)
class MissingCovariatesWarning(Diagnostic):
    """`count` users lack a value of some covariate."""

    count: int

    def __str__(self) -> str:
        return f"{self.count:,} users lack a value of a covariate, and are not in the fit."


class SampledPopulationWarning(Diagnostic):
    """The log exceeds the size that EM can process."""

    def __str__(self) -> str:
        return "The log is large, so the fit uses a random sample of its alternatives, users or choices."


class NotConvergedWarning(Diagnostic):
    """EM reached its iteration limit."""

    def __str__(self) -> str:
        return "The fit did not converge; hold a parameter that has a wide interval with --fix."


def fit_hierarchical(
    log: EventLog,
    model: ModelLike = "gp-ucb",
    *,
    covariates: Sequence[str] = (),
    fix: FixedValues | None = None,
    free: Collection[str] = (),
    alternatives: Alternatives | None = None,
    seed: int = 0,
    workers: Workers | None = None,
) -> HierarchicalFit:
    """Estimate the mean and the spread over users of each parameter, and the effects of covariates on it.

    Parameters
    ----------
    log : EventLog
        The result of `read_log`, with a users table if there are `covariates`.
    model : str, path, dict or Model
        As in `fit_users`.
    covariates : sequence of str
        Columns of the users. Each is a predictor of every parameter.
    fix : mapping of str to float or None, optional
        As in `fit_model`.
    free : collection of str
        As in `fit_model`.
    alternatives : {"all", "unrated", "logged", "average"} or int, optional
        As in `fit_model`.
    seed : int
        The seed of all sampling.
    workers : Workers, optional
        The threads to use. By default, one for each CPU.

    Returns
    -------
    HierarchicalFit
        Estimates with 95% intervals.

    Raises
    ------
    InputError
        For the reasons of `fit_users`; if a covariate is unknown, constant or collinear with the others; or
        if there are fewer than 10 users, or fewer than 3 for each coefficient.
    """
    require_log(log)
    workers = workers or Workers()
    terms, reference_levels = _encode_covariates(log, covariates)
    estimator, partitions, training = prepare_user_fit(
        log, model, fix=fix, free=free, preset=None, alternatives=alternatives, seed=seed, workers=workers
    )
    columns: Floats = np.column_stack([np.ones(len(log.users)), *terms.values()])
    is_complete: Mask = np.isfinite(columns).all(axis=1)
    _require_users(int(is_complete.sum()), columns.shape[1])
    optimizer = estimator.build_optimizer(training)
    if not optimizer.space.parameters:
        raise InputError("--hierarchical needs a free parameter, but --fix holds all of them")
    training = replace(training, users=is_complete)
    batches = [
        batch.select_histories(histories)
        for batch in optimizer.sample_batches(training, _SAMPLE_BUDGET, is_pooled=False)
        if len(histories := np.flatnonzero(batch.scored.any(axis=1)))
    ]
    if not batches:
        raise partitions.trials.build_all_skipped_error()
    likelihoods = UserLikelihoods(optimizer, batches, workers)
    design, term_sds = _standardise_design(columns[likelihoods.users], list(terms))
    population, converged = likelihoods.fit_population(design)

    df = design.shape[0] - design.shape[1]
    choice_count = sum(int(batch.scored.sum()) for batch in batches)
    notes = diagnose_log(partitions, choice_count)
    if likelihoods.is_like_random:
        notes.append(NoBetterThanRandomWarning())
    if not is_complete.all():
        notes.append(MissingCovariatesWarning(int((~is_complete).sum())))
    if not training.fits_budget(_SAMPLE_BUDGET):
        notes.append(SampledPopulationWarning())
    if not converged:
        notes.append(NotConvergedWarning())
    return HierarchicalFit(
        parameters={
            scale.report_name: _summarise_parameter(population, index, scale=scale, term_sds=term_sds, df=df)
            for index, scale in enumerate(likelihoods.scales)
        },
        reference_levels=reference_levels,
        users=len(design),
        choices=choice_count,
        alternatives=partitions.trials.alternatives,
        converged=converged,
        notes=notes,
    )


def _encode_covariates(log: EventLog, covariates: Sequence[str]) -> tuple[dict[str, Floats], dict[str, str]]:
    """Return each term's value for each user, and the reference level of each categorical covariate."""
    requested = [covariates] if isinstance(covariates, str) else covariates
    if requested and log.traits.columns.empty:
        raise InputError(f"the covariate {requested[0]!r} must be a column of a users table; pass --users")
    terms: dict[str, Floats] = {}
    reference_levels = {}
    for name in dict.fromkeys(resolve_names(requested, log.traits.columns, "column of the users")):
        column = log.traits[name]
        if column.nunique() < 2:
            raise InputError(f"the covariate {name!r} must vary between users, got {column.nunique()} values")
        levels = list_levels(column)
        if (term_count := len(terms) + max(len(levels) - 1, 1)) > MAX_TERMS:
            raise InputError(
                f"covariates must have at most {MAX_TERMS} numeric columns and contrasts, got {term_count:,} "
                f"up to {name!r}"
            )
        if levels:
            reference_levels[name] = levels[0]
        terms |= encode_column(column)
    return terms, reference_levels


def _require_users(user_count: int, coefficient_count: int) -> None:
    if user_count < (minimum := max(MIN_CLUSTERS, _MIN_USERS_PER_TERM * coefficient_count)):
        raise InputError(
            f"--hierarchical needs at least {minimum} users with a scored choice and a value of every "
            f"covariate, got {user_count}"
        )


def _standardise_design(columns: Floats, names: Sequence[str]) -> tuple[Floats, dict[str, float]]:
    """Scale each column after the first to mean 0 and sd 1, and also return each term's original sd."""
    _require_users(*columns.shape)
    design = columns.copy()
    sds = {}
    for index, name in enumerate(names, 1):
        sds[name] = float(columns[:, index].std())
        design[:, index] = (columns[:, index] - columns[:, index].mean()) / (sds[name] or 1)
        if np.linalg.matrix_rank(design[:, : index + 1], rtol=1e-6) <= index:
            raise InputError(
                f"the covariate {name!r} is constant or determined by the earlier covariates among the "
                "fitted users; remove it"
            )
    return design, sds


def _summarise_parameter(
    population: Population, index: int, *, scale: NormalScale, term_sds: Mapping[str, float], df: int
) -> PopulationParameter:
    """Convert the estimates of the parameter `index` from standardised units."""
    critical_value = float(stdtrit(df, 0.975))
    intercept, *slopes = population.coefficients[:, index].tolist()
    intercept_error, *slope_errors = population.standard_errors[:, index].tolist()
    offsets: Floats = intercept_error * np.array([0, -critical_value, critical_value, 1e-6])
    mean, low, high, moved = (scale.report_factor * scale.to_value(intercept + offsets)).tolist()
    unit = scale.unit * (scale.report_factor if scale.link == "linear" else 1)
    effects = {}
    for (name, sd), slope, error in zip(term_sds.items(), slopes, slope_errors, strict=True):
        value = slope * unit / sd
        standard_error = error * unit / sd
        margin = critical_value * standard_error
        p = float(2 * stdtr(df, -abs(slope) / error))
        effects[name] = Effect(value, standard_error, (value - margin, value + margin), p)
    sd_low, sd_high = population.sd_interval[:, index].tolist()
    return PopulationParameter(
        scale=scale.link,
        mean=Estimate(mean, (moved - mean) / 1e-6, (low, high)),
        spread=Estimate(unit * float(population.sd[index]), None, (unit * sd_low, unit * sd_high)),
        effects=effects,
    )
