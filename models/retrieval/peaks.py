"""The narrow peaks of the score around a user's own items, which a uniform sample cannot show.

An *anchor* is a vector whose dot product with an augmented point is positive for an outlier.
Shapes: P peaks, n sampled candidates, d features.
"""

import numpy as np

from explorank.models.arrays import Floats
from explorank.models.candidates import Candidates, ItemArrays, ItemCache
from explorank.models.choice_terms import PastChoiceCounts
from explorank.models.learned.chooser import ChooserState
from explorank.models.learners.gp import GaussianProcessPosterior
from explorank.models.linalg import augment_float32, to_dual_form
from explorank.models.model import Model
from explorank.models.predictor import UserState

_TAIL_COUNT = 8  # sampled candidates beyond an outlier threshold
_PROBE_STEP = 0.3  # of the distance from a peak to the reference


def list_peaks(state: UserState) -> Floats:
    """Return the features (P, d) near which the score may be higher than anywhere in a sample."""
    model = state.predictor.model
    peaks: list[Floats] = [np.empty((0, len(model.features)))]
    if isinstance(state.posterior, GaussianProcessPosterior):
        peaks.append(_restore_features(model, state.posterior.points))
    if isinstance(state.rule_state, PastChoiceCounts) and state.rule_state.last_point is not None:
        peaks.append(_restore_features(model, state.rule_state.last_point))
    if isinstance(state.rule_state, ChooserState) and not state.rule_state.history.any_empty:
        history = state.rule_state.history
        peaks.append(_restore_features(history.space.perceived, history.recent.points[0, :, :-2]))
    features: Floats = np.concatenate(peaks)
    # A projection identifies a point. The rounding absorbs the difference between two of its scalings.
    projections: Floats = model.scale_features(features) @ np.cos(np.arange(features.shape[1]))
    return features[np.unique(projections.round(5), return_index=True)[1]]


def build_probes(reference: Candidates, peaks: Floats) -> Candidates:
    """Return 2P + 1 copies of the one `reference`: at each peak, beside each peak, and unchanged."""
    model = reference.cache.model
    own = _restore_features(model, reference.points)
    features: Floats = np.concatenate([peaks, peaks + _PROBE_STEP * (own - peaks), own])
    table = ItemArrays(
        ids=reference.ids.repeat(len(features)),
        keys=reference.keys.repeat(len(features)),
        features=features,
        prior_means=reference.prior_means.repeat(len(features)),
        categories=np.array(reference.categories * len(features), object),
    )
    return Candidates(ItemCache(model, table), None, allow_float32=True)


def build_peak_anchors(points: Floats, sampled_points: Floats) -> Floats:
    """Return anchors (P, d + 2) for the candidates that are unusually close to the scaled `points` (P, d)."""
    return _shift_anchors(to_dual_form(augment_float32(points)), sampled_points)


def build_far_anchor(sampled_points: Floats) -> Floats:
    """Return an anchor (1, d + 2) for the candidates that are unusually far from the centre."""
    centre: Floats = np.median(sampled_points[::32, :-2], axis=0, keepdims=True)
    return _shift_anchors(-to_dual_form(augment_float32(centre)), sampled_points)


def compute_upper_threshold(values: Floats) -> float:
    """Return the value above which a candidate is an outlier, given the `values` (n,) of a sample."""
    return float(np.partition(values, -_TAIL_COUNT)[-_TAIL_COUNT])


def _shift_anchors(anchors: Floats, sampled_points: Floats) -> Floats:
    if len(anchors):
        products: Floats = anchors @ sampled_points.T
        anchors[:, -1] -= compute_upper_threshold(products.max(axis=0))
    return anchors


def _restore_features(model: Model, points: Floats) -> Floats:
    """Invert `Model.scale_features`. A feature that the model ignores gets its mean."""
    scales: Floats = np.array([scale or 0.0 for scale in model.feature_scale] or [1.0]) * model.length_scale
    features: Floats = points.reshape(-1, len(model.features)) * scales
    return features + np.array([*model.feature_mean] or [0.0])
