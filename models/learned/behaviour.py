"""Behaviour statistics: averages over a user's transitions between choices, across episodes.

A model file calls them `habits`. Shapes: E transitions, H statistics, B choices, d features.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.learned.items import ECCENTRICITY_COLUMN, EncodedItems, FeatureSpace

WINDOW_SIZE = 32  # the number of an episode's latest choices that terms read
BEHAVIOUR_WINDOW_SIZE = 128  # the number of latest choices that statistics are averaged over

_PRIOR_TRANSITIONS = 2  # each statistic starts from this many pseudo-observations at the global mean
_AGE_WEIGHTS = np.array([[1.0], [0.6]]) ** np.arange(BEHAVIOUR_WINDOW_SIZE)  # uniform, and recency-weighted


class Transitions:
    """Each of `choices` (E,) paired with the previous one. `position` is its index within its episode."""

    def __init__(self, space: FeatureSpace, choices: EncodedItems, position: Ints) -> None:
        self.space = space
        self.choices = choices
        self.position = position
        self.index = np.arange(len(position))
        self.previous = np.maximum(self.index - 1, 0)
        self.repeated: Mask = choices.keys == choices.keys[self.previous]
        self.switched: Mask = (position > 0) & ~self.repeated

    @cached_property
    def displacement(self) -> Floats:
        """The vector from the previous choice to this one, shape (E, d)."""
        points = self.choices.points[:, :-2].astype(np.float64)
        return points - points[self.previous]

    @cached_property
    def squared_step(self) -> Floats:
        """The squared length of `displacement`, in neighbour units."""
        return self.compute_squared_lengths(self.displacement)

    def compute_squared_lengths(self, vectors: Floats) -> Floats:
        """Return the clipped squared length of each row, in neighbour units."""
        squared: Floats = np.einsum("ij,ij->i", vectors, vectors) * self.space.distance_factor
        return np.asarray(np.minimum(squared, self.space.max_squared_distance))


def _find_returns(transitions: Transitions) -> tuple[Mask, Mask]:
    lags = np.arange(1, min(WINDOW_SIZE, len(transitions.index)) + 1)
    keys = transitions.choices.keys
    same_item = keys.take(transitions.index[:, None] - lags, mode="clip") == keys[:, None]
    return (same_item & (lags <= transitions.position[:, None])).any(axis=1), transitions.switched


def _compute_direction_similarity(transitions: Transitions) -> tuple[Floats, Mask]:
    displacement = transitions.displacement
    change = transitions.compute_squared_lengths(displacement - displacement[transitions.previous])
    return np.exp(-2 * np.minimum(change, 15)), transitions.switched & (transitions.position > 1)


def _compute_unchanged_feature_share(transitions: Transitions) -> tuple[Floats, Mask]:
    displacement = transitions.displacement
    return (displacement == 0).sum(axis=1) / max(displacement.shape[1], 1), transitions.switched


def _find_category_repeats(transitions: Transitions) -> tuple[Mask, Mask]:
    categories = transitions.choices.categories
    return categories == categories[transitions.previous], transitions.switched


# Each function returns a value for every transition, and a mask of the transitions that are averaged.
BEHAVIOUR_STATISTICS: dict[str, Callable[[Transitions], tuple[Floats | Mask, Mask]]] = {
    "staying": lambda transitions: (transitions.repeated, transitions.position > 0),
    "returning": _find_returns,
    "step_length": lambda transitions: (np.log(transitions.squared_step + 0.25), transitions.switched),
    "short_steps": lambda transitions: (
        np.exp(np.minimum(transitions.squared_step, 90) / -3),
        transitions.switched,
    ),
    "keeping_features": _compute_unchanged_feature_share,
    "keeping_course": _compute_direction_similarity,
    "keeping_category": _find_category_repeats,
    "eccentricity": lambda transitions: (
        transitions.choices.descriptors[:, ECCENTRICITY_COLUMN],
        transitions.position >= 0,
    ),
}


def encode_transitions(transitions: Transitions, global_means: Mapping[str, float]) -> Floats:
    """Return (E, 2H): each statistic's deviation from its entry in `global_means`, then each one's mask."""
    table = np.empty((len(transitions.index), 2, len(global_means)), np.float32)
    for column, (name, mean) in enumerate(global_means.items()):
        values, included = BEHAVIOUR_STATISTICS[name](transitions)
        table[:, 0, column] = values - mean
        table[:, 1, column] = included
    table[:, 0] *= table[:, 1]
    return table.reshape(len(table), 2 * len(global_means))


def compute_behaviour_statistics(
    encoded: Floats, names: Collection[str], rows: Ints, choice_counts: Ints
) -> dict[str, Floats]:
    """Return each statistic's uniform and recency-weighted mean, shape (B, 2).

    The means are over the user's `choice_counts` (B,) rows of `encoded` that precede `rows` (B,).
    """
    age = np.arange(min(BEHAVIOUR_WINDOW_SIZE, int(choice_counts.max())))
    weights = _AGE_WEIGHTS[:, : len(age)] * (age < choice_counts[:, None, None])
    sums = weights @ encoded.take(rows[:, None] - 1 - age, axis=0, mode="clip")
    means = sums[..., : len(names)] / (sums[..., len(names) :] + _PRIOR_TRANSITIONS)
    return dict(zip(names, means.transpose(2, 0, 1), strict=True))
