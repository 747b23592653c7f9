"""Fits a challenger to the earlier events of a log, and compares it with the serving model on the latest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from explorank.data.logs.event_log import EventLog
from explorank.models.defaults import omit_rating_values
from explorank.models.model_file import ModelFile
from explorank.models.population.snapshot import EMPTY_POPULATION
from explorank.service.responses import HoldoutMetrics, TrainingHoldout
from explorank.training.estimators.interface import Training
from explorank.training.holdout import compare_on_holdout
from explorank.training.learned.estimator import LearnedEstimator
from explorank.training.learned.population import build_population_entry
from explorank.training.recommender_baselines import RECOMMENDER_BASELINES, RecommenderEstimator
from explorank.training.replay.partitions import Partitions
from explorank.training.replay.workers import Workers
from explorank.training.time_split import MAX_CHOICES, TimeSplit, sort_by_time

_HOLDOUT_FRACTION = 0.1
_MIN_HOLDOUT_EVENTS = 100
_MAX_HOLDOUT_EVENTS = 20_000
_MAX_SCORED_PAIRS = 12_000_000  # choices × items


@dataclass(frozen=True, kw_only=True)
class Challenge:
    """The result of `run_challenge`."""

    file: ModelFile  # the challenger, as it was validated
    trained_until: float
    holdout: TrainingHoldout
    baselines: dict[str, HoldoutMetrics]

    @property
    def is_won(self) -> bool:
        """Whether the challenger predicts the choices better, and ranks them at least as well."""
        challenger = self.holdout.challenger
        serving = self.holdout.serving
        return challenger.pseudo_r2 > serving.pseudo_r2 and challenger.ndcg_10 >= serving.ndcg_10


def run_challenge(
    partitions: Partitions,
    serving_file: ModelFile,
    serving_trained_until: float,
    *,
    stale_features: Collection[str] = (),
) -> Challenge:
    """Fit `learned` once. The held-out events follow `serving_trained_until`, if there are enough of those.

    The challenger omits the log's `stale_features`. Raises InputError if no held-out choice can be scored.
    """
    log = partitions.trials.log  # on a cluster, that of a sample of the users
    (target_ranks,) = log.is_target[sort_by_time(log)].nonzero()
    holdout_count = np.clip(_HOLDOUT_FRACTION * len(target_ranks), _MIN_HOLDOUT_EVENTS, _MAX_HOLDOUT_EVENTS)
    training_count = target_ranks[int(len(target_ranks) - holdout_count + 1e-9)]
    is_in_sample = bool(
        serving_trained_until
        and (log.time[log.is_target] > serving_trained_until).sum() < _MIN_HOLDOUT_EVENTS
    )
    split = TimeSplit.from_partitions(
        partitions,
        training_fraction=float(training_count / len(log)),
        after=None if is_in_sample else serving_trained_until or None,
        max_choices=min(max(_MAX_SCORED_PAIRS // len(log.items.ids), _MIN_HOLDOUT_EVENTS), MAX_CHOICES),
    )
    fitted = split.training_partitions
    training_log = fitted.trials.log
    if stale_features:
        fitted = fitted.transform_logs(partial(_omit_features, names=stale_features))
    workers = Workers(jobs=1)
    training = replace(Training.from_partitions(fitted, workers), exclusion=split.held_out.exclusion)
    challenger, _ = LearnedEstimator().fit_model(training, fitted)
    files = {"challenger": challenger.to_file(), "serving": serving_file}
    models = {name: recount_population(file, split.training_partitions) for name, file in files.items()}
    baselines = {name: _disable_tuning(estimator) for name, estimator in RECOMMENDER_BASELINES.items()}
    result = compare_on_holdout(split, {**models, **baselines}, order_by="value", workers=workers)
    metrics = {
        name: HoldoutMetrics(**{key: float(estimates[key].value) for key in HoldoutMetrics.__struct_fields__})
        for name, estimates in result.metrics.items()
    }
    holdout = TrainingHoldout(
        choice_count=result.choice_count,
        user_count=result.user_count,
        challenger=metrics.pop("challenger"),
        serving=metrics.pop("serving"),
        serving_in_sample=is_in_sample,
    )
    # Without ratings, the fit assumed a scale that no weight depends on. The service derives the real one.
    is_unrated = np.isnan(training_log.rating).all()
    return Challenge(
        file=omit_rating_values(files["challenger"]) if is_unrated else files["challenger"],
        trained_until=float(training_log.time.max()),
        holdout=holdout,
        baselines=metrics,
    )


def recount_population(file: ModelFile, partitions: Partitions) -> ModelFile:
    """Return `file` with the popularity and transition counts of `partitions`, if it uses any."""
    if not (file.get("population") or file.get("popularity_weight")):
        return file
    old = file.get("population", EMPTY_POPULATION)
    population = build_population_entry(
        partitions,
        with_transitions=bool(old["transitions"]),
        half_lives=old["half_lives"],
    )
    return file | {"population": population}


def _omit_features(log: EventLog, names: Collection[str]) -> EventLog:
    """`names` must not be inline features of the events."""
    items = log.items
    is_kept = [name not in names for name in items.feature_names]
    kept_names = tuple(compress(items.feature_names, is_kept))
    return replace(log, items=replace(items, feature_names=kept_names, features=items.features[:, is_kept]))


def _disable_tuning(estimator: RecommenderEstimator) -> RecommenderEstimator:
    """Keep a baseline's default settings, because tuning them would delay every promotion."""

    def build_default_grid(event_count: int) -> dict[str, Sequence[float]]:
        return {name: values[:1] for name, values in estimator.build_grid(event_count).items()}

    return replace(estimator, build_grid=build_default_grid)
