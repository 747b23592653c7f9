"""Fits `learned.space` of a model file: the perceived GP, the units of distance, and the salient features."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import pdist, squareform

from explorank.models.arrays import Floats, Ints
from explorank.models.learned.items import MAX_SALIENT_FEATURES
from explorank.models.model import Model
from explorank.training.estimators.interface import Training
from explorank.training.estimators.ucb import UcbEstimator
from explorank.training.learned.sampling import has_large_sets, sample_batches
from explorank.training.replay.batch import Batch
from explorank.training.replay.moments import find_feature_columns

_PERCEIVED_KEYS = ("feature_scale", "prior_mean", "prior_variance", "noise_variance", "length_scale")
# Choices and (choice, candidate) pairs, by whether the sets are large. Few large ones keep a perceived term.
_SAMPLE_LIMITS = {False: (3_000, 2.5e5), True: (1_000, 1e5)}
_MAX_POSITION = 20  # a later choice is slower to replay
_NOISE_RATIOS = (1.0, 0.1, 0.005, 10.0)  # σ²/s²
_TOLERANCE = 0.1  # in log-likelihood
_MIN_EXPLORATORY_CHOICES = 200
_MAX_NEIGHBOUR_ITEMS = 500
_MAX_SAMPLE_SIZE = 20_000
_QUANTILES = np.linspace(0.002, 0.998, 41)
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
_MIN_NEIGHBOUR_DISTANCE = 0.02  # as a fraction of the median distance


def sample_space_batches(training: Training) -> list[Batch]:
    """Sample the choices to which the perceived GP is fitted. Each is replayed 50 to 100 times."""
    trials = copy(training.trials)
    if (is_early := trials.eligible & (trials.log.position < _MAX_POSITION))[training.events].any():
        trials.eligible = is_early
    return sample_batches(
        replace(training, trials=trials.share_samples()), *_SAMPLE_LIMITS[has_large_sets(training)]
    )


def fit_space(training: Training, base_model: Model, batches: Sequence[Batch]) -> dict[str, Any]:
    """Return `learned.space`. The length scale of `base_model` must be derived: half the median distance."""
    perceived = base_model
    neighbour_fraction = 1.0
    salient = []
    if base_model.features:
        columns = find_feature_columns(base_model, training.log)
        items = training.trials.original_items
        catalogue = items.features[items.first_row[_sample_indices(len(items.ids), _MAX_SAMPLE_SIZE)]][
            :, columns
        ]
        if batches and training.census.rating_summary:
            perceived = _fit_perceived_model(training, base_model, batches)
        points = base_model.scale_features(catalogue[_sample_indices(len(catalogue), _MAX_NEIGHBOUR_ITEMS)])
        neighbour_fraction = _compute_neighbour_distance(points / 2)
        salient = _select_salient_features(training, base_model, columns=columns, catalogue=catalogue)
    perceived_file = {key: value for key, value in perceived.to_file().items() if key in _PERCEIVED_KEYS}
    return {
        "perceived": {"feature_scale": []} | perceived_file,
        "median_distance": 2 * base_model.length_scale,
        "neighbour_distance": 2 * base_model.length_scale * neighbour_fraction,
        "rating_mean": base_model.get_market_mean(),
        "rating_sd": (base_model.prior_variance + base_model.noise_variance) ** 0.5,
        "salient": salient,
    }


def _fit_perceived_model(training: Training, base_model: Model, batches: Sequence[Batch]) -> Model:
    """The papers' GP-UCB, with the length scale and the noise variance that best explain the choices.

    Only choices among untried items are used if there are enough, because a tendency to repeat choices would
    otherwise be fitted as a length scale near 0.
    """
    exploratory = [replace(batch, untried_only=True) for batch in batches]
    exploratory = [batch for batch in exploratory if batch.scored.any()]
    if sum(batch.scored.sum() for batch in exploratory) >= _MIN_EXPLORATORY_CHOICES:
        batches = exploratory
    fits = []
    for ratio in _NOISE_RATIOS:
        file = replace(base_model, noise_variance=ratio * base_model.prior_variance).to_file()
        optimizer = UcbEstimator(file).build_optimizer(training)
        if has_large_sets(training):  # few such logs keep a perceived term, so a coarse search suffices
            likelihood = optimizer.build_likelihood(batches)
            start = optimizer.scan_grids(likelihood)
            optimum = optimizer.refine_optimum(likelihood.approximate_jointly, start, _TOLERANCE)
        else:
            optimum = optimizer.fit_pooled(batches)
        fits.append((optimum.value[0], optimizer.space.build_model(optimizer.get_values(optimum))))
    return max(fits, key=lambda fit: fit[0])[1]


def _sample_indices(count: int, max_count: int) -> Ints:
    if count <= max_count:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).permutation(count)[:max_count])


def _compute_neighbour_distance(points: Floats) -> float:
    """The median distance from a point to the nearest distinct point, at most 1."""
    distances = squareform(pdist(points))
    nearest = distances.min(axis=1, where=distances > 0, initial=1)
    return float(np.clip(np.median(nearest), _MIN_NEIGHBOUR_DISTANCE, 1))


def _select_salient_features(
    training: Training, model: Model, *, columns: Ints, catalogue: Floats
) -> list[dict[str, Any]]:
    """The features with the largest mean shift from the catalogue plus autocorrelation between choices."""
    log = training.log
    (events,) = (training.events & (log.position > 0)).nonzero()
    events = events[_sample_indices(len(events), _MAX_SAMPLE_SIZE)]
    if not len(events):
        return []
    chosen = log.get_features(events)[:, columns]
    current = model.scale_features(chosen)
    previous = model.scale_features(log.get_features(events - 1)[:, columns])
    mean = current.mean(axis=0)
    shift = np.abs(mean - model.scale_features(catalogue).mean(axis=0)) * model.length_scale
    autocovariance = np.mean((current - mean) * (previous - mean), axis=0)
    salience = shift + np.abs(autocovariance / np.maximum(current.var(axis=0), 1e-12))
    salient = []
    for column in np.argsort(-salience.round(9), kind="stable")[: 2 * MAX_SALIENT_FEATURES]:
        samples = [
            np.sort(values[np.isfinite(values)]) for values in (chosen[:, column], catalogue[:, column])
        ]
        samples = [sample for sample in samples if len(sample)]
        values = np.unique([np.quantile(sample, _QUANTILES, method="nearest") for sample in samples])
        if len(values) > 1 and model.feature_scale[column] is not None:
            # A value's rank is its mid-rank percentile, averaged over the chosen items and the catalogue.
            shares = [
                sample.searchsorted(values, side) / len(sample) for sample in samples for side in _SIDES
            ]
            ranks = np.mean(shares, axis=0).tolist()
            salient.append({"feature": model.features[column], "values": values.tolist(), "ranks": ranks})
    return salient[:MAX_SALIENT_FEATURES]
