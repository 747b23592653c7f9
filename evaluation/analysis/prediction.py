"""The cross-validated comparison of choice models, on a sample of users."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from explorank.evaluation.analysis.errors import require_data
from explorank.evaluation.analysis.estimates import Curve, estimate_curve
from explorank.evaluation.analysis.study import Study
from explorank.evaluation.comparison.compare import evaluate
from explorank.evaluation.comparison.results import Evaluation

_SAMPLE_FRACTION = 0.5  # every model is fitted once for each fold
_MIN_USERS_FOR_TWO_FOLDS = 5000  # half of this many users is a sufficient training set


@dataclass(frozen=True)
class ModelComparison:
    """The result of the analysis `models`."""

    evaluation: Evaluation
    all_users: int  # the number of users before sampling
    repeats: bool  # whether the log has a repeat choice
    rating_calibration: Mapping[str, Curve]  # for each model, the observed rating by predicted rating


def model_comparison(study: Study) -> ModelComparison:
    """Which model best predicts the next choice of held-out users, and is it calibrated?

    Returns
    -------
    ModelComparison

    Raises
    ------
    Unsupported
        If no user has more than one choice.
    """
    require_data(study.table.free.any(), "users with more than one choice")
    log = study.log
    sampled_users = study.sample_users(np.ones(len(log), bool), _SAMPLE_FRACTION)
    sample = log if sampled_users.all() else log.select_users(sampled_users)
    evaluation = evaluate(
        sample,
        study.models,
        alternatives=study.alternatives,
        folds=2 if len(sample.users) >= _MIN_USERS_FOR_TWO_FOLDS else None,
        trials=True,
        seed=study.seed,
        workers=study.workers,
    )
    assert evaluation.trials is not None
    calibration = {
        str(name): estimate_curve(
            trials["predicted_rating"].to_numpy(),
            trials["rating"].to_numpy(),
            trials["user_id"].cat.codes.to_numpy(),
        )
        for name, trials in evaluation.trials.groupby("model", observed=True)
    }
    return ModelComparison(
        evaluation=replace(evaluation, trials=None),
        all_users=len(log.users),
        repeats=not log.explored.all(),
        rating_calibration=calibration,
    )
