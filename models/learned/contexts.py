"""Contexts: values that describe the user at the time of a choice. The terms' weights are linear in them.

Model files refer to contexts by name, so the meaning of a name must never change. Add a new name instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explorank.models.arrays import Floats
from explorank.models.learned.behaviour import BEHAVIOUR_STATISTICS, BEHAVIOUR_WINDOW_SIZE
from explorank.models.learned.history import RecentHistory
from explorank.models.learned.items import RANK_COLUMN
from explorank.models.learned.population_terms import TREND_ROW
from explorank.models.learned.term_inputs import TermInputs
from explorank.models.population.snapshot import AGE_ROW, LONGEST_COUNT_ROW

type Context = Callable[[RecentHistory], NDArray[Any] | float]
type StreamContext = Callable[[TermInputs], NDArray[Any]]

_SESSION_SECONDS = 1800


def _compute_last_step(history: RecentHistory) -> Floats:
    points = history.reference_points[..., :-2]
    displacement = points[:, 0] - points[:, history.second_last]
    squared: Floats = np.vecdot(displacement, displacement) / (4 * history.space.distance_factor)
    return np.asarray(np.log(np.minimum(squared, history.space.max_squared_distance) + 0.25))


def _get_statistic(name: str, column: int, history: RecentHistory) -> Floats:
    return history.statistics[name][:, column]


def _compute_repeat_share(history: RecentHistory) -> Floats:
    past = history.past
    distinct_counts = np.bincount(past.by_item.rows, minlength=len(past.lengths))
    return np.asarray((past.lengths - distinct_counts) / (past.lengths + 2))


def _compute_open_basket_size(inputs: TermInputs) -> Floats:
    past = inputs.history.past
    return np.asarray(np.log1p(((past.basket_ages == 0) & past.valid).sum(axis=1) * inputs.is_basket_open))


_USER_CONTEXTS: dict[str, Context] = {
    "constant": lambda history: 1.0,
    "new": lambda history: history.is_empty,
    "novice": lambda history: 1 / (1 + history.position),
    "experience": lambda history: np.log1p(np.minimum(history.position, BEHAVIOUR_WINDOW_SIZE)),
    "seniority": lambda history: np.log1p(np.minimum(history.choice_count, 2 * BEHAVIOUR_WINDOW_SIZE)),
    "evidence": lambda history: history.evidence,
    **{name: partial(_get_statistic, name, 0) for name in BEHAVIOUR_STATISTICS},
    **{f"{name}_lately": partial(_get_statistic, name, 1) for name in BEHAVIOUR_STATISTICS},
}

# These are 0 until the episode has a choice.
_WINDOW_CONTEXTS: dict[str, Context] = {
    "last_unrated": lambda history: 1 - history.rated[:, 0, 0],
    "last_rating": lambda history: history.scores[:, 0, 0],
    "last_rating_squared": lambda history: history.scores[:, 0, 0] ** 2,
    "mean_rating": lambda history: history.mean_score,
    "best_rating": lambda history: history.scores[:, 0][history.best_index],
    "shortfall": lambda history: np.log1p(10 * history.gap_to_best),
    "rating_change": lambda history: history.score_change,
    "improved": lambda history: history.score_change > 0,
    "just_moved": lambda history: history.just_switched[:, 0],
    "last_step": _compute_last_step,
    "last_trend": lambda history: history.recent.popularity[:, 0, 1],
    "last_popularity": lambda history: history.recent.popularity[:, 0, 2],
    "following_trends": lambda history: history.compute_mean(history.recent.popularity[..., 1]),
    "following_popularity": lambda history: history.compute_mean(history.recent.popularity[..., 2]),
    "usual_rank:0": lambda history: history.compute_mean(history.recent.descriptors[..., RANK_COLUMN]),
    "usual_rank:1": lambda history: history.compute_mean(history.recent.descriptors[..., RANK_COLUMN + 1]),
    "repeat_share": _compute_repeat_share,
    "history_length": lambda history: np.log1p(history.past.lengths),
}

# These change between rankings for one history. All but `population_size` are 0 until it has a choice.
CLOCK_CONTEXTS: dict[str, StreamContext] = {
    "gap": lambda inputs: np.log1p(inputs.gaps / inputs.history.past.clock.resolution),
    "long_gap": lambda inputs: np.log1p(inputs.gaps / inputs.history.past.clock.typical_gap),
    "same_session": lambda inputs: 1 / (1 + inputs.gaps / _SESSION_SECONDS),
    "basket_open": lambda inputs: inputs.is_basket_open,
    "basket_size": _compute_open_basket_size,
}
STREAM_CONTEXTS: dict[str, StreamContext] = {
    "population_size": lambda inputs: np.log1p(inputs.population.choice_counts / 100),
    "recent_count": lambda inputs: inputs.compute_recent_mean(LONGEST_COUNT_ROW, 0.5),
    "usual_count": lambda inputs: inputs.compute_recent_mean(LONGEST_COUNT_ROW, 0.95),
    "usual_trend": lambda inputs: inputs.compute_recent_mean(TREND_ROW, 0.8),
    "usual_age": lambda inputs: inputs.compute_recent_mean(AGE_ROW, 0.8),
}

_HISTORY_CONTEXTS = _USER_CONTEXTS | _WINDOW_CONTEXTS
_RANKING_CONTEXTS = CLOCK_CONTEXTS | STREAM_CONTEXTS
CONTEXT_NAMES = (*_HISTORY_CONTEXTS, *_RANKING_CONTEXTS)
PAST_CONTEXTS = frozenset(["repeat_share", "history_length", "basket_size"])  # these read beyond the window
# The contexts that read `learned.popularity`. New fits do not use them.
POPULARITY_CONTEXTS = frozenset(
    ["evidence", "last_trend", "last_popularity", "following_trends", "following_popularity"]
)

# The contexts that describe stable properties of a user. Only these predict the latent class.
CLASS_CONTEXTS = frozenset(BEHAVIOUR_STATISTICS).union(
    ["constant", "new", "repeat_share", "usual_rank:0", "usual_rank:1"]
)


def list_required_statistics(names: Sequence[str]) -> list[str]:
    """Return the behaviour statistics that the contexts with these `names` read."""
    return [name for name in BEHAVIOUR_STATISTICS if name in names or f"{name}_lately" in names]


def compute_history_contexts(history: RecentHistory, names: Sequence[str]) -> Floats:
    """Return the contexts with these `names`, shape (B, len(names)), with 0 for those of a ranking."""
    values = np.zeros((len(history.position), len(names)))
    for column, name in enumerate(names):
        if name in _HISTORY_CONTEXTS:
            values[:, column] = _HISTORY_CONTEXTS[name](history)
    if history.any_empty:
        values[history.is_empty[:, None] & [name in _WINDOW_CONTEXTS for name in names]] = 0
    return values


def add_ranking_contexts(history_contexts: Floats, inputs: TermInputs, names: Sequence[str]) -> Floats:
    """Return a copy of `history_contexts` with the contexts that depend on the time or the population."""
    values = history_contexts.copy()
    for column, name in enumerate(names):
        if name in _RANKING_CONTEXTS:
            values[:, column] = _RANKING_CONTEXTS[name](inputs)
            if inputs.history.any_empty and name != "population_size":
                values[inputs.history.is_empty, column] = 0
    return values
