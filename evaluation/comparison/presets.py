"""The model comparisons of Schulz et al. (2019) and of Gong and Huskey (2024), as published."""

from dataclasses import dataclass

import numpy as np

from explorank.data.diagnostics import CountedDiagnostic, Diagnostic
from explorank.data.logs.event_log import EventLog
from explorank.evaluation.comparison.model_specs import ModelSpec
from explorank.models.errors import InputError
from explorank.models.model_file import ModelFile
from explorank.training.estimators.per_user import PerUserEstimator, build_gong_estimators
from explorank.training.replay.trials import Alternatives

_SCHULZ_GP: ModelFile = {"prior_variance": 1.0, "noise_variance": 1.0, "length_scale": 0.5**0.5, "tau": 1.0}
SCHULZ_MODELS: dict[str, ModelFile] = {
    "bmt-mean": {"learner": "bmt", "prior_variance": 5.0, "noise_variance": 0.2, "beta": 0.0, "tau": 1.0},
    "gp-mean": _SCHULZ_GP | {"beta": 0.0},
    "gp-ucb": _SCHULZ_GP | {"beta": 1.0},
}


@dataclass(frozen=True)
class GongAssumptions(Diagnostic):
    prior_mean: float

    def __str__(self) -> str:
        return (
            "gong2024: each user's parameters are fitted to the same choices that they are scored on. "
            f"The prior mean is {self.prior_mean:g}, midway between the extreme ratings."
        )


class SchulzAssumptions(Diagnostic):
    def __str__(self) -> str:
        return (
            "schulz2019: nothing is fitted, but each market's prior mean is that of the scored ratings. "
            "The paper gives no kernel width; this is its simulation's λ = 1 (length scale 0.707), on "
            "standardised features."
        )


class UsersWithUnratedOrders(CountedDiagnostic):
    def __str__(self) -> str:
        return f"As in the paper, {self.count:,} users who left an order unrated are excluded."


class ChoiceSetsAvailable(Diagnostic):
    def __str__(self) -> str:
        return "This log has choice sets, which --alternatives logged uses instead of the average item."


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The users and the models that a paper compares, and its candidate sets."""

    log: EventLog
    specs: list[ModelSpec]
    alternatives: Alternatives
    warnings: list[Diagnostic]


def build_preset(name: str, log: EventLog) -> Preset:
    """Apply the preset `name` to `log`."""
    if name not in _PRESET_BUILDERS:
        raise InputError(f"preset must be {' or '.join(_PRESET_BUILDERS)}, got {name!r}")
    if not np.isfinite(log.rating).any():
        raise InputError(f"the preset {name} requires ratings, and the events have none")
    return _PRESET_BUILDERS[name](log)


def _build_gong2024(log: EventLog) -> Preset:
    estimators = build_gong_estimators(log)
    specs = [
        ModelSpec(
            name,
            PerUserEstimator(estimator, folds=1, shrink=False),
            fit="per-user",
            uses_training_users=False,
            in_sample=True,
        )
        for name, estimator in estimators.items()
    ]
    warning = GongAssumptions(estimators["gp-ucb"].file["prior_mean"])
    return Preset(log=log, specs=specs, alternatives="all", warnings=[warning])


def _build_schulz2019(log: EventLog) -> Preset:
    has_unrated = np.bincount(log.user, np.isnan(log.rating), len(log.users)) > 0
    if has_unrated.all():
        raise InputError("the preset schulz2019 compares users who rated every order, and there are none")
    warnings: list[Diagnostic] = [SchulzAssumptions()]
    if has_unrated.any():
        warnings.append(UsersWithUnratedOrders(int(has_unrated.sum())))
    if log.choice_sets is not None:
        warnings.append(ChoiceSetsAvailable())
    specs = [ModelSpec.from_file(name, file, in_sample=True) for name, file in SCHULZ_MODELS.items()]
    return Preset(log=log.select_users(~has_unrated), specs=specs, alternatives="average", warnings=warnings)


_PRESET_BUILDERS = {"schulz2019": _build_schulz2019, "gong2024": _build_gong2024}
