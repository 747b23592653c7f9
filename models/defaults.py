"""Derives a model file's missing values from data, so that predictions do not depend on units."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from explorank.models.arrays import Floats
from explorank.models.errors import InputError
from explorank.models.labels import is_embedding_feature, parse_label_feature
from explorank.models.model import ANY_MARKET, Model, needs_features
from explorank.models.model_file import ModelFile

DEFAULT_RATING_RANGE = (1.0, 5.0)
MIN_MARKET_RATINGS = 30

_DISTANCE_SAMPLE_SIZE = 500
_ROUNDING_TOLERANCE = 1e-13  # relative; about 500 units in the last place
_FLOAT32_TOLERANCE = 2.5e-7  # relative; 2 units in the last place
_MAX_FLOAT32_ERROR = 1e-3  # absolute, so that large values with a real spread, such as times, still vary
_MAX_RESIDUE = 1e-9
_RESIDUE_BITS = 8
_UNDERFLOW_MAGNITUDE = 1e-25
_MIN_LABEL_VARIANCE = 0.25  # so that a rare value is no outlier
_RATING_DERIVED_FIELDS = ("prior_mean", "prior_variance", "noise_variance", "tau")


@dataclass(frozen=True)
class RatingSummary:
    """The rating statistics from which `complete` derives priors."""

    mean: float
    variance: float
    market_means: Mapping[str, float] = field(default_factory=dict)


def summarise_ratings(ratings: ArrayLike, markets: ArrayLike | None = None) -> RatingSummary | None:
    """Compute the rating statistics that `complete` needs.

    Parameters
    ----------
    ratings : array_like of shape (T,)
        Ratings by any users, with NaN for an unrated choice.
    markets : array_like of str, shape (T,), optional
        The market of each rating, or an empty string for none.

    Returns
    -------
    RatingSummary or None
        The mean and variance, and the mean of each market with at least 30 ratings. None if there are no
        ratings or all are equal.
    """
    values = np.asarray(ratings, np.float64)
    rated = ~np.isnan(values)
    values = values[rated]
    if not len(values) or values.min() == values.max():
        return None
    market_means = {}
    if markets is not None:
        names, codes, counts = np.unique(np.asarray(markets)[rated], return_inverse=True, return_counts=True)
        means = np.bincount(codes, values) / counts
        market_means = {
            str(name): float(mean)
            for name, mean, count in zip(names, means, counts, strict=True)
            if name and count >= MIN_MARKET_RATINGS
        }
    return RatingSummary(float(values.mean()), float(values.var()), market_means)


def needs_ratings(file: ModelFile) -> bool:
    """Return whether `file` omits a value that is derived from ratings."""
    return any(name not in file for name in _RATING_DERIVED_FIELDS)


def omit_rating_values(file: ModelFile) -> ModelFile:
    """Return `file` without the rating range and the values that are derived from ratings."""
    return {
        name: value for name, value in file.items() if name not in (*_RATING_DERIVED_FIELDS, "rating_range")
    }


def complete(
    file: ModelFile,
    names: Sequence[str] = (),
    catalogue: ArrayLike = (),
    ratings: RatingSummary | None = None,
) -> Model:
    """Build a model from a model file, and derive the values that the file omits.

    Parameters
    ----------
    file : dict
        The content of a valid model file, such as the result of `read_model_file`.
    names : sequence of str, length d
        The feature name of each column of `catalogue`.
    catalogue : array_like of shape (items, d)
        Item features, with NaN for a missing value. The feature scales, the feature means and the length
        scale are derived from them.
    ratings : RatingSummary, optional
        The result of `summarise_ratings`. The prior mean, the variances and τ are derived from it, or else
        from the file's `rating_range`, or else from the range 1 to 5.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If `catalogue` does not match `names`, if `ratings` is not a summary, or if a scale must be derived
        for a feature that no item has.
    """
    if not isinstance(ratings, RatingSummary | None):
        raise InputError(
            f"must be the result of `summarise_ratings`, got {type(ratings).__name__}", "ratings"
        )
    values = _derive_from_ratings(file, ratings) | file
    if needs_features(file):
        table = np.asarray(catalogue, np.float64)
        if table.size and table.shape[1:] != (len(names),):
            raise InputError(
                f"must have one column for each of the {len(names)} names, got shape {table.shape}",
                "catalogue",
            )
        values |= _derive_from_catalogue(file, names, table if table.ndim == 2 else np.empty((0, len(names))))
    elif not isinstance(values.get("feature_scale", []), list):
        del values["feature_scale"]
    return Model(**values)


def _derive_from_ratings(file: ModelFile, ratings: RatingSummary | None) -> dict[str, Any]:
    if not needs_ratings(file):
        return {}
    values: dict[str, Any] = {}
    if ratings is None:
        values["rating_range"] = list(file.get("rating_range", DEFAULT_RATING_RANGE))
        low, high = values["rating_range"]
        ratings = RatingSummary((low + high) / 2, ((high - low) / 4) ** 2)
    by_market = {ANY_MARKET: ratings.mean, **ratings.market_means}
    return values | {
        "prior_mean": by_market if ratings.market_means else ratings.mean,
        "prior_variance": ratings.variance / 2,
        "noise_variance": ratings.variance / 2,
        "tau": ratings.variance**0.5 / 2,
    }


def _derive_from_catalogue(file: ModelFile, names: Sequence[str], catalogue: Floats) -> dict[str, Any]:
    features = list(file.get("features") or names)
    column_by_name = {name: column for column, name in enumerate(names)}
    table = np.full((len(catalogue), len(features)), np.nan, order="F")
    for column, name in enumerate(features):
        if name in column_by_name:
            table[:, column] = catalogue[:, column_by_name[name]]
        if "feature_scale" not in file and file.get("features") and np.isnan(table[:, column]).all():
            raise InputError(
                f"no item in the catalogue has the feature {name!r}, so its scale cannot be derived; "
                "set `feature_scale`, or add the items first",
                "feature_scale",
            )
    means, sds = compute_feature_scales(features, table)
    scale = file.get("feature_scale", sds)
    values: dict[str, Any] = {
        "features": features,
        "feature_scale": scale if isinstance(scale, list) else [scale] * len(features),
        "feature_mean": file.get("feature_mean") or means,
    }
    if "length_scale" in file:
        return values
    return values | {"length_scale": _estimate_median_distance(Model(**values).scale_features(table)) / 2}


def compute_feature_scales(names: Sequence[str], table: Floats) -> tuple[list[float], list[float | None]]:
    """Return the mean and the scale of each column of `table` (rows, d). A constant has the scale None.

    The scale is the standard deviation. The features of one label, or of the text embedding, share the root
    of their total variance, so that they weigh as much as one numeric feature however many they are.
    """
    means = [0.0] * len(names)
    scales: list[float | None] = [None] * len(names)
    variances_by_group: dict[str | None, dict[int, float]] = defaultdict(dict)  # None: the embedding
    for column, name in enumerate(names):
        values = table[:, column].compress(~np.isnan(table[:, column]))
        if len(values):
            means[column] = float(values.mean())
        if not is_varying(values):
            continue
        feature = parse_label_feature(name)
        if feature and (isinstance(feature.value, int) or np.isin(values, (0, 1)).all()):
            variances_by_group[feature.label][column] = float(values.var())
        elif is_embedding_feature(name):
            variances_by_group[None][column] = float(values.var())
        else:
            scales[column] = float(values.std())
    for label, variances in variances_by_group.items():
        variance = max(sum(variances.values()), 0 if label is None else _MIN_LABEL_VARIANCE)
        for column in variances:
            scales[column] = variance**0.5
    return means, scales


def is_varying(values: Floats) -> bool:
    """Return whether finite `values` differ by more than the rounding errors of float64 or float32."""
    if not len(values):
        return False
    spread = float(np.ptp(values))
    magnitude = float(np.abs(values).max())
    float32_error = min(_FLOAT32_TOLERANCE * magnitude, _MAX_FLOAT32_ERROR)
    if spread <= _ROUNDING_TOLERANCE * magnitude or magnitude < _UNDERFLOW_MAGNITUDE:
        return False
    if spread <= float32_error:  # such a spread holds at most three values of float32, and the exact one
        return len(np.unique(values)) > 4
    if magnitude < _MAX_RESIDUE:  # what cancellation leaves of 0, as in 0.1 + 0.2 - 0.3, has few bits
        mantissas: Floats = np.frexp(values)[0] * 2**_RESIDUE_BITS
        return bool((mantissas % 1).any())
    return True


def _estimate_median_distance(points: Floats) -> float:
    """Return the median distance between distinct points, from a sample that ignores their order."""
    if len(points) > _DISTANCE_SAMPLE_SIZE:
        direction = np.random.default_rng(0).normal(size=(points.shape[1],))
        ranks = np.linspace(0, len(points), _DISTANCE_SAMPLE_SIZE, endpoint=False)
        ranks += len(points) / _DISTANCE_SAMPLE_SIZE / 2
        points = points[np.argsort(points @ direction)[ranks.astype(int)]]
    distances = scipy.spatial.distance.pdist(points) if points.size else np.empty(0)
    distances = distances[distances > 0]
    # Without distinct points, use √(2d), the typical distance between points with d standardised features.
    return float(np.median(distances) if len(distances) else np.sqrt(2 * max(points.shape[1], 1)))
