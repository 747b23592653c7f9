"""Fits a learner and the UCB softmax, with its terms and lapses, to all users by maximum likelihood."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from explorank.data.diagnostics import Diagnostic
from explorank.data.logs.diagnostics import format_rating_hint
from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Mask
from explorank.models.defaults import needs_ratings
from explorank.models.errors import InputError
from explorank.models.model import CHOICE_RULE_PARAMETERS, Model, needs_features
from explorank.models.model_file import NAMED_MODELS, ModelFile
from explorank.models.newton import QuadraticApproximation
from explorank.training.estimators.constraints import (
    BETA_BOUNDS,
    Constraints,
    FixedValues,
    build_parameter_space,
)
from explorank.training.estimators.interface import Forecast, Scorer, Training
from explorank.training.estimators.parameters import get_value
from explorank.training.estimators.standard_errors import MIN_CLUSTERS, Estimate, compute_estimates
from explorank.training.estimators.ucb_likelihood import (
    LogLikelihood,
    compute_log_likelihood,
    sum_random_log_likelihoods,
)
from explorank.training.estimators.ucb_optimizer import UcbOptimizer
from explorank.training.replay.batch import Batch
from explorank.training.replay.moments import MomentReplay
from explorank.training.replay.partitions import Partitions

_WHOLE_LOG_TOLERANCE = 0.02  # in log-likelihood: a fifth of a standard error


@dataclass(frozen=True)
class AtBoundWarning(Diagnostic):
    """The optimum of each of `parameters` is on a bound of the search."""

    parameters: tuple[str, ...]

    def __str__(self) -> str:
        return f"At a bound: {', '.join(self.parameters)}."


class NoBetterThanRandomWarning(Diagnostic):
    """A likelihood-ratio test at 5% does not reject random choice."""

    def __str__(self) -> str:
        return (
            "Over all users, this model explains the choices no better than random choice, so the "
            "exploration bonus and the learner's parameters are not identified; `explorank evaluate` "
            "compares other models."
        )


class UnclusteredErrorsWarning(Diagnostic):
    """There are too few users for clustered standard errors."""

    def __str__(self) -> str:
        return (
            f"With fewer than {MIN_CLUSTERS} users, the standard errors are not clustered: they assume that "
            "all users have the same parameters."
        )


class PooledFit(NamedTuple):
    """The result of a fit to every choice of a log."""

    model: Model
    estimates: dict[str, Estimate]
    warnings: Sequence[Diagnostic]


@dataclass(frozen=True)
class UcbEstimator:
    """Fits one set of parameters to all training users.

    ℓ, β and τ are fitted, and so are the prior mean, the noise ratio and the drift unless `file` gives them.
    `constraints` change that. `beta`, `length_scale` and `tau` are (lower, upper) bounds. By default, ℓ is
    within e⁻⁵ to e⁵ times its derived value, and τ within e⁻⁶ to e⁸ times its derived value.
    """

    file: ModelFile
    beta: tuple[float, float] = BETA_BOUNDS
    length_scale: tuple[float, float] | None = None
    tau: tuple[float, float] | None = None
    constraints: Constraints = field(default_factory=Constraints)

    @classmethod
    def from_model(cls, model: str | ModelFile) -> Self:
        """Return the estimator of a model file or a built-in name. The mean-greedy names fix β at 0."""
        if not isinstance(model, str):
            return cls(model)
        file = NAMED_MODELS[model]
        return cls(file, beta=(0.0, 0.0)) if "beta" in file else cls(file)

    @property
    def requires_features(self) -> bool:
        """Whether the model reads item features."""
        return needs_features(self.constraints.apply_to_file(self.file))

    def constrain(self, fix: FixedValues | None, free: Collection[str] = ()) -> Self:
        """Return the estimator with more parameters fixed or freed. Raises `InputError` if one is invalid."""
        constraints = Constraints.from_arguments(fix, free)
        constraints.require_applicable([self.file])
        return self.add_constraints(constraints)

    def add_constraints(self, constraints: Constraints) -> Self:
        """Return the estimator with those of `constraints` that apply to its model, in place of its own."""
        return replace(self, constraints=constraints.select_applicable(self.file)) if constraints else self

    def build_optimizer(self, training: Training) -> UcbOptimizer:
        """Decide which parameters are free, and bind them to `training.log`."""
        pairs = {"beta": self.beta, "length_scale": self.length_scale, "tau": self.tau}
        bounds = {name: pair for name, pair in pairs.items() if pair}
        space = build_parameter_space(self.file, training, constraints=self.constraints, bounds=bounds)
        trials = training.trials
        is_sampled: Mask = trials.eligible & (trials.option_counts < trials.set_sizes)
        if space.list_names("lapse") and is_sampled.any():
            raise InputError(
                "a fit with a lapse_rate is biased by sampled alternatives, got --alternatives "
                f"{trials.alternatives}; pass --alternatives {'unrated' if trials.untried_only else 'all'}"
            )
        return UcbOptimizer(space, training)

    def fit(self, training: Training) -> Scorer:
        """Fit to a sample of the training users."""
        optimizer = self.build_optimizer(training)
        batches = optimizer.sample_batches(training)
        optimum = optimizer.fit_approximately(batches, is_sample=not training.fits_budget())
        if optimizer.is_like_random(optimum.value[0] - sum_random_log_likelihoods(batches)):
            optimum = optimizer.fit_choice_rule(batches)
        return build_ucb_scorer(optimizer.space.build_model(optimizer.get_values(optimum)), training)

    def diagnose_random_choice(self, training: Training) -> list[Diagnostic]:
        """Return a warning if a pooled fit to a sample of the training users is no better than random."""
        optimizer = self.build_optimizer(training)
        batches = optimizer.sample_batches(training)
        gain = optimizer.fit_pooled(batches).value[0] - sum_random_log_likelihoods(batches)
        return [NoBetterThanRandomWarning()] if optimizer.is_like_random(gain) else []

    def fit_model(self, training: Training, partitions: Partitions) -> tuple[Model, Sequence[Diagnostic]]:
        """Return the model and the warnings of `fit_log`."""
        fit = self.fit_log(training, partitions)
        return fit.model, fit.warnings

    def fit_log(self, training: Training, partitions: Partitions) -> PooledFit:
        """Fit to a sample of the users, refine the optimum on every choice, and compute standard errors."""
        self.validate_ratings(training.log)
        optimizer = self.build_optimizer(training)
        space = optimizer.space
        evaluated: dict[bytes, LogLikelihood] = {}

        def approximate_log(point: Floats, _: Mask | None = None) -> QuadraticApproximation:
            if point.tobytes() not in evaluated:
                evaluated[point.tobytes()] = compute_log_likelihood(space, point, partitions)
            return evaluated[point.tobytes()].approximation

        batches = optimizer.sample_batches(training)
        optimum = optimizer.fit_pooled(batches)
        if not training.fits_budget():
            optimum = optimizer.refine_optimum(approximate_log, optimum, _WHOLE_LOG_TOLERANCE)
        value = approximate_log(optimum.point).value[0]
        is_like_random = optimizer.is_like_random(value - evaluated[optimum.point.tobytes()].random_value)
        if is_like_random:
            optimum = optimizer.fit_choice_rule(batches)
            approximate_log(optimum.point)
        likelihood = evaluated[optimum.point.tobytes()]
        values = optimizer.get_values(optimum)
        warnings: list[Diagnostic] = []
        if is_like_random:
            warnings.append(NoBetterThanRandomWarning())
        elif bounded := tuple(name for name, mask in space.find_active_bounds(values).items() if mask[0]):
            warnings.append(AtBoundWarning(bounded))
        if values and likelihood.user_count < MIN_CLUSTERS:
            warnings.append(UnclusteredErrorsWarning())
        estimates = (
            compute_estimates(space, likelihood, values, is_like_random=is_like_random) if values else {}
        )
        return PooledFit(space.build_model(values), estimates, warnings)

    def validate_ratings(self, log: EventLog) -> None:
        """Raise `InputError` if the log has no ratings, or if a prior cannot be derived from them."""
        if not np.isfinite(log.rating).any():
            raise InputError(
                f"the events have no ratings, which a GP or a BMT learns from; {format_rating_hint(log)}"
            )
        if needs_ratings({"tau": 1, **self.constraints.apply_to_file(self.file)}) and np.nanmin(
            log.rating
        ) == np.nanmax(log.rating):
            raise InputError(
                f"the ratings are all the same ({np.nanmin(log.rating):g}), so no prior can be derived; give "
                "prior_mean, prior_variance and noise_variance in a model file"
            )


def build_ucb_scorer(model: Model, training: Training) -> Scorer:
    """Return the scorer of a complete model with the UCB-softmax choice rule."""
    names = [
        *["length_scale"] * model.has_length_scale,
        *("beta", "tau", "exploration_bonus", "prior_mean", "noise_ratio"),
        *(
            name
            for name in ("drift_variance", "mean_reversion", *CHOICE_RULE_PARAMETERS)
            if getattr(model, name) is not None
        ),
    ]
    return Scorer(
        partial(_forecast_batch, MomentReplay(model, training.log)),
        {name: get_value(model, name) for name in names},
        partial(build_ucb_scorer, model),
    )


def _forecast_batch(replay: MomentReplay, batch: Batch) -> Forecast:
    moments = replay.compute_moments(batch)
    rating, rating_sd = replay.predict_chosen_rating(batch, moments)
    return Forecast(replay.compute_logits(batch, moments), rating, rating_sd)
