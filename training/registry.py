"""Maps a model name, a model file or a custom model to its `Estimator`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

from explorank.models.errors import InputError
from explorank.models.model import Model, needs_features
from explorank.models.model_file import ModelFile, read_model_file, validate_model_file
from explorank.models.predictor import get_choice_rule_name
from explorank.training.estimators.agent import Agent, AgentSpace
from explorank.training.estimators.agent_fit import AgentEstimator
from explorank.training.estimators.baselines import fit_nearest_to_last, fit_popularity, fit_random
from explorank.training.estimators.constraints import Constraints
from explorank.training.estimators.interface import (
    Estimator,
    FitFunction,
    FunctionEstimator,
    ModelEstimator,
    Scorer,
    Training,
)
from explorank.training.estimators.ucb import UcbEstimator, build_ucb_scorer
from explorank.training.learned.estimator import LearnedEstimator
from explorank.training.learned.popular_ucb import build_popular_ucb_scorer
from explorank.training.learned.priors import fit_bias
from explorank.training.learned.replay import build_learned_scorer
from explorank.training.recommender_baselines import RECOMMENDER_BASELINES
from explorank.training.replay.partitions import LocalPartitions, Partitions

# A name in `ESTIMATORS`, the path or the content of a model file, a complete model, or a custom model.
type ModelLike = str | os.PathLike[str] | ModelFile | Model | Estimator | FitFunction | type[Agent]

# To add a model, add a line. `list_default_models` lists those that `evaluate` compares, in this order.
ESTIMATORS: dict[str, Estimator] = {
    "random": FunctionEstimator(fit_random),
    "bias": FunctionEstimator(fit_bias),
    "popularity": FunctionEstimator(fit_popularity),
    "nearest-to-last": FunctionEstimator(fit_nearest_to_last, requires_features=True),
    **RECOMMENDER_BASELINES,
    "bmt-mean": UcbEstimator.from_model("bmt-mean"),
    "bmt-ucb": UcbEstimator.from_model("bmt-ucb"),
    "gp-mean": UcbEstimator.from_model("gp-mean"),
    "gp-ucb": UcbEstimator.from_model("gp-ucb"),
    "learned": LearnedEstimator(),
    "kalman-mean": UcbEstimator.from_model("kalman-mean"),
    "kalman-ucb": UcbEstimator.from_model("kalman-ucb"),
}

# The batched form of each choice rule, by `get_choice_rule_name`.
_SCORER_BUILDERS: dict[str, Callable[[Model, Training], Scorer]] = {
    "ucb-softmax": build_ucb_scorer,
    "term-softmax": build_ucb_scorer,
    "learned": build_learned_scorer,
    "popular-ucb": build_popular_ucb_scorer,
}


@dataclass(frozen=True)
class FixedEstimator:
    """Scores a model file as written. Only the values that it omits are derived from the training users."""

    file: ModelFile
    constraints: Constraints = field(default_factory=Constraints)  # its fixed values replace the file's

    @property
    def requires_features(self) -> bool:
        """Whether the model uses features."""
        return needs_features(self.constraints.apply_to_file(self.file))

    def complete_model(self, training: Training) -> Model:
        """Return the file's model."""
        return self.constraints.complete_file(self.file, training)

    def fit(self, training: Training) -> Scorer:
        """Complete the file, and return its scorer."""
        return build_scorer(self.complete_model(training), training)


def build_scorer(model: Model, training: Training) -> Scorer:
    """Return the scorer of a complete model on `training.log`."""
    scorer = _SCORER_BUILDERS[get_choice_rule_name(model)](model, training)
    return replace(scorer, again=partial(build_scorer, model))


def fit_scorer_builder(
    estimator: Estimator, training: Training, partitions: Partitions | None = None
) -> tuple[Model | None, FitFunction | None]:
    """Fit to `training`. Return the model, if complete, and the function that binds the fit to another log.

    The function is None for a custom model without `Scorer.again`. `partitions` are those of the whole log,
    if `training` has only a sample of it.
    """
    if isinstance(estimator, FixedEstimator):
        model = estimator.complete_model(training)
    elif isinstance(estimator, ModelEstimator) and not find_ucb_estimator(estimator):
        partitions = partitions or LocalPartitions(training.trials, training.workers)
        model, _ = estimator.fit_model(training, partitions)
    else:
        return None, estimator.fit(training).again
    return model, partial(build_scorer, model)


def resolve_estimator(model: ModelLike) -> Estimator:
    """Return the estimator of `model`. Raises `InputError` for an unknown name or an invalid model file."""
    if isinstance(model, Model):
        return FixedEstimator(model.to_file())
    if isinstance(model, dict):
        return FixedEstimator(validate_model_file(model))
    if isinstance(model, type) and issubclass(model, Agent):
        return AgentEstimator(AgentSpace(model))
    if isinstance(model, Agent):
        raise InputError(f"model must be the class {type(model).__name__}, got an instance of it")
    if isinstance(model, Estimator):
        return model
    if callable(model):
        return FunctionEstimator(cast(Callable[[Training], Scorer], model))
    if isinstance(model, str) and model in ESTIMATORS:
        return ESTIMATORS[model]
    if not Path(model).exists():
        raise InputError(
            f"model {os.fspath(model)!r} is neither a model file nor one of {', '.join(ESTIMATORS)}"
        )
    return FixedEstimator(read_model_file(Path(model)))


def find_ucb_estimator(estimator: Estimator) -> UcbEstimator | None:
    """Return the estimator that fits this model's length scale, β and τ, or None if it has none to fit."""
    if isinstance(estimator, FixedEstimator) and _has_ucb_softmax(estimator.file):
        return UcbEstimator(estimator.file)
    return estimator if isinstance(estimator, UcbEstimator) else None


def _has_ucb_softmax(file: ModelFile) -> bool:
    return "learned" not in file and not file.get("popularity_weight")


def uses_population(model: ModelLike) -> bool:
    """Return whether `model` may read `Trials.choice_sample`, or fit to more than `Training.sample`."""
    estimator = resolve_estimator(model)
    if isinstance(estimator, FunctionEstimator):
        return estimator.function not in (fit_random, fit_popularity, fit_nearest_to_last)
    return not (isinstance(estimator, AgentEstimator) or find_ucb_estimator(estimator))


def list_model_features(models: Sequence[ModelLike]) -> list[str]:
    """List the features that the model files among `models` use, for `read_log(also_features=…)`."""
    return [
        name
        for estimator in map(resolve_estimator, models)
        if isinstance(estimator, FixedEstimator) and estimator.requires_features
        for name in estimator.file.get("features", ())
    ]


def list_default_models(has_features: bool) -> list[str]:
    """List the names in `ESTIMATORS` that such a log supports, for a split by users."""
    return [
        name
        for name, estimator in ESTIMATORS.items()
        if name not in RECOMMENDER_BASELINES  # they take a millisecond for each choice
        and not name.startswith("kalman-")  # few logs have values that drift
        and (has_features or not estimator.requires_features)
    ]


def list_time_split_models(has_features: bool) -> list[str]:
    """List the names that a split by time compares by default."""
    return [
        "random",
        "popularity",
        *RECOMMENDER_BASELINES,
        "gp-ucb" if has_features else "bmt-ucb",
        "learned",
    ]
