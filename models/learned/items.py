"""The values of an item that do not depend on the user."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.linalg import augment_float32
from explorank.models.model import Model

MAX_SALIENT_FEATURES = 4  # features that have terms of their own

# The columns of `EncodedItems.descriptors`: the eccentricity, the salient features' values, their ranks.
ECCENTRICITY_COLUMN = 0
VALUE_COLUMN = 1
RANK_COLUMN = 1 + MAX_SALIENT_FEATURES


class EncodedItems(NamedTuple):
    """The values of items that do not depend on the user. `Chooser.encode_items` returns them.

    Attributes
    ----------
    keys, categories : ndarray of uint64, shape (...,)
        The hash of each id and of each category. An item without a category has 0.
    prior_means : ndarray of shape (...,)
        m₀ under the perceived GP, in rating units.
    points : ndarray of shape (..., d + 2)
        The perceived GP's scaled features z, augmented to [z, −‖z‖²/2, 1].
    descriptors : ndarray of shape (..., 9)
        The eccentricity, then the values and the quantile ranks of the four salient features.
    popularity : ndarray of shape (..., 3)
        Log choice counts from `learned.popularity`, from the shortest half-life to the longest.
    embeddings : ndarray of shape (..., k)
        Collaborative factors.
    slots : ndarray of int, shape (...,)
        Each item's index in the model's population snapshot, or 0.
    """

    keys: Ints
    categories: Ints
    prior_means: Floats
    points: Floats
    descriptors: Floats
    popularity: Floats
    embeddings: Floats
    slots: Ints

    def take(self, rows: Ints | slice) -> EncodedItems:
        """Return the items at `rows`, which may have any shape."""
        if isinstance(rows, slice):
            return EncodedItems._make([column[rows] for column in self])
        return EncodedItems._make([column.take(rows, axis=0) for column in self])

    def as_batch(self) -> EncodedItems:
        """Return the same items with a leading axis of length 1."""
        return EncodedItems._make([column[None] for column in self])

    @property
    def nbytes(self) -> int:
        """The memory use of the arrays, in bytes."""
        return sum(column.nbytes for column in self)


class FeatureSpace:
    """The units of features and ratings, from the `space` entry of a model file.

    `perceived` is the papers' GP fitted to choices. It describes how users act as if ratings generalised,
    which may differ from how ratings do generalise. A *neighbour unit* is the typical distance between an
    item and its nearest neighbours.
    """

    def __init__(self, model: Model, space: Mapping[str, Any]) -> None:
        self.perceived = Model(features=model.features, feature_mean=model.feature_mean, **space["perceived"])
        # Converts a squared distance between `EncodedItems.points` to squared neighbour units.
        self.distance_factor: float = (self.perceived.length_scale / space["neighbour_distance"]) ** 2
        self.median_squared_distance: float = (space["median_distance"] / space["neighbour_distance"]) ** 2
        self.max_squared_distance = 100 * self.median_squared_distance  # distances are clipped at ten medians
        self.rating_mean: float = space["rating_mean"]
        self.rating_sd: float = space["rating_sd"]
        self.salient_names = [entry["feature"] for entry in space["salient"]]
        self._salient = [
            (
                list(model.features).index(entry["feature"]),
                np.array(entry["values"]),
                np.array(entry["ranks"]),
            )
            for entry in space["salient"]
        ]

    def compute_inverse_norms(self, points: Floats) -> Floats:
        """Return 1 / ‖z‖ of `EncodedItems.points`, with ‖z‖ at least 1% of the median distance."""
        min_squared_norm = 1e-4 * self.median_squared_distance / self.distance_factor
        squared_norms: Floats = -2 * points[..., -2]
        np.maximum(squared_norms, min_squared_norm, out=squared_norms)
        inverse_norms: Floats = 1 / np.sqrt(squared_norms)
        return inverse_norms

    def encode_features(self, features: Floats) -> tuple[Floats, Floats]:
        """Return `EncodedItems.points` and `descriptors` of `features` (N, d). NaN counts as the mean."""
        points = augment_float32(self.perceived.scale_features(features))
        descriptors = np.zeros((len(points), 1 + 2 * MAX_SALIENT_FEATURES), np.float32)
        squared_norms = -2 * self.distance_factor * points[:, -2].astype(np.float64)
        squared_norms = np.minimum(squared_norms, self.max_squared_distance)
        descriptors[:, ECCENTRICITY_COLUMN] = np.log1p(squared_norms / self.median_squared_distance)
        for slot, (column, knots, ranks) in enumerate(self._salient):
            values = features[:, column]
            values = np.where(np.isnan(values), self.perceived.feature_mean[column], values)
            descriptors[:, VALUE_COLUMN + slot] = np.interp(values, (knots[0], knots[-1]), (-1, 1))
            descriptors[:, RANK_COLUMN + slot] = np.interp(values, knots, ranks)
        return points, descriptors
