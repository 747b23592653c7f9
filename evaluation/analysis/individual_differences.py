"""G6 to G10: per-user model parameters, their relation to traits, and the reliability of trait scales."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from explorank.evaluation.analysis.errors import Unsupported, require_data
from explorank.evaluation.analysis.estimates import Histogram, compute_histogram, has_variation
from explorank.evaluation.analysis.regression import (
    Regression,
    find_complete_rows,
    fit_least_squares,
    fit_tobit,
    select_rows,
)
from explorank.evaluation.analysis.study import Study
from explorank.evaluation.analysis.supplements import PARAMETERS
from explorank.models.arrays import Floats

LOG_BETA = "log β"
LOG_TAU = "log τ"
CENSORING_BOUND = -4.99  # of log β, which is clipped below at −5
MAX_INTERVAL_RATIO = 10.0  # a parameter is well identified if high / low of its interval is smaller

_PLOTTED_USERS = 60
# Parameters are clipped below at these values, so that their logarithms are finite.
_MIN_VALUES = {"length_scale": 1e-30, "beta": float(np.exp(-5)), "tau": 1e-30}


@dataclass(frozen=True)
class TraitModels:
    """The result of G6, G7 and G8."""

    models: Mapping[str, Regression]  # by outcome: "log β" and "log τ"
    trait_sds: Mapping[str, float]
    correlations: Mapping[str, Mapping[str, float]]  # among the outcomes and the traits
    at_floor: int  # the number of users whose log β is at or below `CENSORING_BOUND`
    source: str  # "file" or "fitted here"


@dataclass(frozen=True)
class ParameterDistribution:
    """The distribution of one parameter over users. Except in `quartiles`, β is clipped below at e⁻⁵."""

    quartiles: tuple[float, float, float]
    log10: Histogram
    pinned: float  # the proportion of users whose 95% interval spans less than `MAX_INTERVAL_RATIO`
    people: list[tuple[float, float, float]]  # (estimate, low, high) of up to 60 users, evenly spaced in rank


@dataclass(frozen=True)
class FitStability:
    """The result of G9."""

    parameters: Mapping[str, ParameterDistribution]
    people: int
    eligible: int  # the number of users before sampling
    bonus: float | None  # the proportion of users whose interval of log β is above `CENSORING_BOUND`
    source: str  # "file" or "fitted here"
    alternatives: str | int | None  # the candidates that each choice was scored against, if fitted here


@dataclass(frozen=True)
class CronbachAlpha:
    """Cronbach's α, with Feldt's 95% interval."""

    alpha: float
    low: float
    high: float
    questions: int
    people: int


@dataclass(frozen=True)
class ScaleReliability:
    """The result of G10."""

    scales: Mapping[str, CronbachAlpha]


def parameters_on_traits(study: Study) -> TraitModels:
    """G6: Do traits predict users' exploration bonus β and temperature τ?

    Returns
    -------
    TraitModels
        Least-squares regressions of log β and log τ on the background variables and the traits.

    Raises
    ------
    Unsupported
        If too few users have both traits and fitted parameters.
    """
    outcomes, traits = _select_complete_users(study)
    return _build_trait_models(study, {name: fit_least_squares(y, traits) for name, y in outcomes.items()})


def significant_traits(study: Study) -> TraitModels:
    """G7: What are the coefficients of G6 when only its terms with p < 0.05 are kept?

    Returns
    -------
    TraitModels
        The reduced regressions. Selection on the same data biases their p-values downward.

    Raises
    ------
    Unsupported
        If too few users have both traits and fitted parameters.
    """
    outcomes, traits = _select_complete_users(study)
    models = {}
    for name, y in outcomes.items():
        full_model = fit_least_squares(y, traits)
        selected = {trait: traits[trait] for trait, term in full_model.terms.items() if term.p < 0.05}
        models[name] = fit_least_squares(y, selected)
    return _build_trait_models(study, models)


def censored_regression(study: Study) -> TraitModels:
    """G8: Do traits predict β, given that many users' estimates are at its lower bound?

    Returns
    -------
    TraitModels
        A Tobit regression of log β on the background variables and the traits.

    Raises
    ------
    Unsupported
        If too few users have traits and a β above the bound.
    NotConverged
        If the regression does not converge.
    """
    outcomes, traits = _select_complete_users(study)
    require_data(LOG_BETA in outcomes, "estimates of β that vary between users")
    return _build_trait_models(study, {LOG_BETA: fit_tobit(outcomes[LOG_BETA], traits, CENSORING_BOUND)})


def fit_stability(study: Study) -> FitStability:
    """G9: How much do parameters vary between users, and how precisely is each user's identified?

    Returns
    -------
    FitStability
        Precision is measured by profile-likelihood intervals, since refitting gives identical estimates.

    Raises
    ------
    Unsupported
        If `study.fits` has no intervals, and the log lacks ratings or ten users with over eight choices.
    """
    from_file = study.fits is not None and {"tau_low", "tau_high"} <= set(study.fits.columns)
    fits = (
        study.fits.reindex(study.log.users) if study.fits is not None and from_file else study.computed_fits
    )
    parameters = {}
    for name in PARAMETERS:
        intervals = fits.reindex(columns=[name, f"{name}_low", f"{name}_high"]).dropna().sort_values(name)
        if len(intervals):
            parameters[name] = _summarise_parameter(intervals.to_numpy(), _MIN_VALUES[name])
    require_data(parameters, "per-user fits with intervals")
    bonus = None
    if "beta" in parameters:
        bonus = float((fits["beta_low"].dropna() > np.exp(CENSORING_BOUND)).mean())
    user_count = int(fits["tau"].notna().sum())
    return FitStability(
        parameters=parameters,
        people=user_count,
        eligible=user_count if from_file else int(study.fittable_users.sum()),
        bonus=bonus,
        source="file" if from_file else "fitted here",
        alternatives=fits.attrs.get("alternatives"),
    )


def scale_reliability(study: Study) -> ScaleReliability:
    """G10: How internally consistent is each scale of the questionnaire?

    Returns
    -------
    ScaleReliability
        Cronbach's α over the log's users who answered every question of the scale.

    Raises
    ------
    Unsupported
        If `study.answers` is missing, or no scale has three complete responses with varying totals.
    """
    if study.answers is None:
        raise Unsupported("users' questionnaire responses", "--answers")
    scales = {}
    for name, answers in study.answers.items():
        responses = answers.reindex(study.log.users).dropna().to_numpy()
        if len(responses) > 2 and has_variation(responses.sum(axis=1)):
            scales[name] = _compute_cronbach_alpha(responses)
    require_data(scales, "three users who answered every question of a scale, with totals that vary")
    return ScaleReliability(scales)


def _select_complete_users(study: Study) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Return the outcomes and the predictors of the users with no missing value."""
    terms = study.background_values | study.trait_values
    require_data(terms, "user traits", "--users")
    fits = (study.computed_fits if study.fits is None else study.fits).reindex(study.log.users)
    outcomes = {}
    for name, column in ((LOG_BETA, "beta"), (LOG_TAU, "tau")):
        if column in fits:
            values = np.log(fits[column].to_numpy(np.float64).clip(_MIN_VALUES[column]))
            if has_variation(values):
                outcomes[name] = values
    require_data(outcomes, "fitted parameters that vary between users")
    rows = find_complete_rows(*outcomes.values(), *terms.values())
    return select_rows(outcomes, rows), select_rows(terms, rows)


def _build_trait_models(study: Study, models: Mapping[str, Regression]) -> TraitModels:
    outcomes, traits = _select_complete_users(study)
    matrix = pd.DataFrame(outcomes | traits).corr()
    return TraitModels(
        models=models,
        trait_sds={name: float(values.std()) for name, values in traits.items()},
        correlations={str(name): dict(zip(map(str, matrix), matrix[name], strict=True)) for name in matrix},
        at_floor=int(np.sum(outcomes.get(LOG_BETA, np.empty(0)) <= CENSORING_BOUND)),
        source="fitted here" if study.fits is None else "file",
    )


def _summarise_parameter(intervals: Floats, min_value: float) -> ParameterDistribution:
    """`intervals` has one row (estimate, low, high) for each user, sorted by estimate."""
    lower_quartile, median, upper_quartile = np.quantile(intervals[:, 0], [0.25, 0.5, 0.75]).tolist()
    intervals = intervals.clip(min_value)
    plotted = np.unique(np.linspace(0, len(intervals) - 1, _PLOTTED_USERS).round().astype(np.intp))
    return ParameterDistribution(
        quartiles=(lower_quartile, median, upper_quartile),
        log10=compute_histogram(np.log10(intervals[:, 0])),
        pinned=float(np.mean(intervals[:, 2] < MAX_INTERVAL_RATIO * intervals[:, 1])),
        people=[(estimate, low, high) for estimate, low, high in intervals[plotted].tolist()],
    )


def _compute_cronbach_alpha(responses: Floats) -> CronbachAlpha:
    user_count, question_count = responses.shape
    variance_ratio = responses.var(axis=0).sum() / responses.sum(axis=1).var()
    alpha = question_count / (question_count - 1) * (1 - variance_ratio)
    quantiles = stats.f.isf([0.025, 0.975], user_count - 1, (user_count - 1) * (question_count - 1))
    low, high = (1 - (1 - alpha) * quantiles).tolist()
    return CronbachAlpha(alpha=float(alpha), low=low, high=high, questions=question_count, people=user_count)
