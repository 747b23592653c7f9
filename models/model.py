"""`Model`: every value that a prediction depends on."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from explorank.models.arrays import Floats
from explorank.models.errors import InputError
from explorank.models.kernels import DEFAULT_KERNEL, KERNELS, StationaryKernel
from explorank.models.learners import DEFAULT_LEARNER, get_learner_type

ANY_MARKET = "*"

# The parameters that extend the UCB softmax. A model lacks those that are None.
CHOICE_RULE_PARAMETERS = ("stickiness", "distance_cost", "novelty_bonus", "lapse_rate")

DRIFT_PARAMETERS = ("drift_variance", "mean_reversion")


@dataclass(frozen=True)
class Model:
    """The parameters of a learner and a choice rule.

    The defaults are constants, for work with arrays. `complete` derives them from data instead.

    Parameters
    ----------
    learner : {"gp", "bmt", "kalman"}
        The Gaussian process; the Bayesian mean tracker, which uses no features; or the Kalman filter, a mean
        tracker for values that drift.
    features : sequence of str
        The names of the d features, in column order.
    feature_scale : sequence of float or None, length d
        The divisor of each feature. None ignores a feature, and an empty sequence leaves all unscaled.
    feature_mean : sequence of float, length d
        The value that replaces a missing feature. An empty sequence means 0.
    prior_mean : float or mapping of str to float
        m₀ in rating units: one number, or one for each market, with ``"*"`` for any other market.
    item_means : mapping of str to float
        m₀ by item id. It takes precedence over `prior_mean`.
    prior_variance : float
        s², the variance of an item's true value, in squared rating units.
    offset_variance : float
        The variance of an offset shared by all of one user's ratings (GP only), in squared rating units.
    noise_variance : float
        σ², the variance of a rating around the item's true value, in squared rating units.
    length_scale : float
        ℓ, in units of scaled features.
    beta : float
        β, the weight of the standard deviation in the score. 0 is mean-greedy.
    tau : float
        τ, the softmax temperature, in rating units.
    rating_range : (float, float), optional
        The lowest and highest valid rating.
    fitted : bool
        Whether the values were fitted to a log.
    learned : mapping, optional
        The parameters of a fitted choice rule, which `explorank.models.learned.Chooser` evaluates.
    kernel : {"rbf", "matern12", "matern32", "matern52", "linear"}
        The GP's kernel.
    popularity_weight : float, optional
        The weight of log(1 + an item's decayed choice count) in the logits.
    population : mapping, optional
        A snapshot of all users' choices: decayed counts, item ages and transitions.
    drift_variance : float, optional
        The variance that each item's value gains with each of the user's ratings (Kalman filter only), in
        squared rating units. The default is a tenth of `prior_variance`.
    mean_reversion : float, optional
        The fraction of its distance from m₀ that each item's value loses with each of the user's ratings
        (Kalman filter only), from 0 to 1.
    stickiness : float, optional
        Added to the logit of the item that was chosen last.
    distance_cost : float, optional
        Subtracted from the logit for each unit of distance from the last choice, in scaled features.
    novelty_bonus : float, optional
        The weight of 1/√(1 + the number of the user's choices of an item) in the logits.
    lapse_rate : float, optional
        ε, the probability of a uniformly random choice, at least 0 and below 1.

    Raises
    ------
    InputError
        If a name is unknown, a value is not finite, or a variance, `length_scale` or `tau` is not positive.
        Also if a value does not apply to the learner, or cannot be combined with `learned`.
    """

    learner: str = DEFAULT_LEARNER
    features: Sequence[str] = ()
    feature_scale: Sequence[float | None] = ()
    feature_mean: Sequence[float] = ()
    prior_mean: float | Mapping[str, float] = 0.0
    item_means: Mapping[str, float] = field(default_factory=dict)
    prior_variance: float = 1.0
    offset_variance: float = 0.0
    noise_variance: float = 1.0
    length_scale: float = 1.0
    beta: float = 1.0
    tau: float = 1.0
    rating_range: Sequence[float] | None = None
    fitted: bool = False
    learned: Mapping[str, Any] | None = None
    kernel: str = DEFAULT_KERNEL
    popularity_weight: float | None = None
    population: Mapping[str, Any] | None = None
    drift_variance: float | None = None
    mean_reversion: float | None = None
    stickiness: float | None = None
    distance_cost: float | None = None
    novelty_bonus: float | None = None
    lapse_rate: float | None = None

    def __post_init__(self) -> None:
        get_learner_type(str(self.learner))
        if self.kernel not in KERNELS:
            raise InputError(f"must be one of {', '.join(KERNELS)}, got {self.kernel!r}", "kernel")
        for name in ("prior_variance", "noise_variance", "length_scale", "tau"):
            if not getattr(self, name) > 0:
                raise InputError(f"must be above 0, got {getattr(self, name)}", name)
        means = self.prior_mean.values() if isinstance(self.prior_mean, Mapping) else [self.prior_mean]
        for name, values in (
            ("beta", [self.beta]),
            ("offset_variance", [self.offset_variance]),
            ("prior_mean", means),
        ):
            for value in values:
                if not math.isfinite(value):
                    raise InputError(f"must be finite, got {value}", name)
        if not isinstance(self.feature_scale, Sized):
            raise InputError(
                f"must be a list with a number for each feature, got {self.feature_scale!r}", "feature_scale"
            )
        validate_optional_parameters(vars(self))
        if self.drift_variance is None and "drift_variance" in self.learner_parameters:
            object.__setattr__(self, "drift_variance", self.prior_variance / 10)

    @property
    def uses_features(self) -> bool:
        """Whether the learner generalises over item features, or the choice rule measures distances."""
        return needs_features(vars(self))

    @property
    def learner_parameters(self) -> tuple[str, ...]:
        """The learner's parameters that a fit can vary."""
        names = get_learner_type(self.learner).parameters
        if not isinstance(KERNELS[self.kernel], StationaryKernel):  # ℓ would only rescale `prior_variance`
            return tuple(name for name in names if name != "length_scale")
        return names

    @property
    def has_length_scale(self) -> bool:
        """Whether `length_scale` is one of the `learner_parameters`."""
        return "length_scale" in self.learner_parameters

    @property
    def required_features(self) -> Sequence[str]:
        """The names of the features that the model reads."""
        return self.features if self.uses_features else ()

    @property
    def prior_sd(self) -> float:
        """The standard deviation of an item's value before any rating, in rating units."""
        return float((self.prior_variance + self.offset_variance) ** 0.5)

    def scale_features(self, features: ArrayLike) -> Floats:
        """Convert features to the points that the kernel compares.

        Parameters
        ----------
        features : array_like of shape (..., d)
            Feature values, with NaN where one is missing.

        Returns
        -------
        ndarray of shape (..., d)
            (features − feature_mean) / (feature_scale · length_scale), with 0 for a missing value.
        """
        centre, factor = self._feature_transform
        points: Floats = np.asarray(features, np.float64) - centre
        points *= factor
        if math.isnan(np.vdot(points, points)):  # a fifth of the cost of the next line
            np.copyto(points, 0.0, where=np.isnan(points))
        return points

    def get_market_mean(self, market: str | None = None) -> float:
        """Look up the prior mean of a market.

        Parameters
        ----------
        market : str, optional
            A market name.

        Returns
        -------
        float
            The market's entry in `prior_mean`, or else the entry ``"*"``, or else the mean of all entries.
        """
        means = self._market_means
        return means.get(market or ANY_MARKET, means[ANY_MARKET])

    def to_file(self) -> dict[str, Any]:
        """Convert the model to the content of a model file.

        Returns
        -------
        dict
            Every parameter in JSON-compatible form, except empty ones and the default kernel.
        """
        values = {parameter.name: getattr(self, parameter.name) for parameter in fields(self)}
        if self.kernel == DEFAULT_KERNEL:
            del values["kernel"]
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value not in (None, (), [], {})
        }

    @cached_property
    def _market_means(self) -> dict[str, float]:
        if isinstance(self.prior_mean, Mapping):
            return {ANY_MARKET: fmean(self.prior_mean.values()), **self.prior_mean}
        return {ANY_MARKET: float(self.prior_mean)}

    @cached_property
    def _feature_transform(self) -> tuple[Floats, Floats]:
        scales = self.feature_scale if len(self.feature_scale) else [1.0]
        factor = [0.0 if scale is None else 1 / (scale * self.length_scale) for scale in scales]
        return np.array(self.feature_mean if len(self.feature_mean) else [0.0], np.float64), np.array(factor)


def needs_features(file: Mapping[str, Any]) -> bool:
    """Return whether the model with the values in `file` reads item features."""
    return get_learner_type(file.get("learner")).uses_features or file.get("distance_cost") is not None


def validate_optional_parameters(file: Mapping[str, Any]) -> None:
    """Raise `InputError` if a drift or choice rule parameter in `file` is invalid or would be ignored."""
    learner = file.get("learner", DEFAULT_LEARNER)
    for name in (*DRIFT_PARAMETERS, *CHOICE_RULE_PARAMETERS):
        if (value := file.get(name)) is None:
            continue
        if not math.isfinite(value):
            raise InputError(f"must be finite, got {value}", name)
        if name == "drift_variance" and value < 0:
            raise InputError(f"must be at least 0, got {value}", name)
        if name == "mean_reversion" and not 0 <= value <= 1:
            raise InputError(f"must be between 0 and 1, got {value}", name)
        if name == "lapse_rate" and not 0 <= value < 1:
            raise InputError(f"must be at least 0 and below 1, got {value}", name)
        if name in DRIFT_PARAMETERS and name not in get_learner_type(learner).parameters:
            raise InputError(f"needs the learner 'kalman', got {learner!r}", name)
        if name in CHOICE_RULE_PARAMETERS and file.get("learned"):
            raise InputError(f"must be omitted with `learned`, which has its own terms, got {value}", name)
