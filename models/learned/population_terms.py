"""Terms of the population statistics that follow the event stream. Shapes are those of `terms.py`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.learned.behaviour import WINDOW_SIZE
from explorank.models.learned.items import RANK_COLUMN
from explorank.models.learned.term_inputs import Term, TermInputs
from explorank.models.population.snapshot import AGE_ROW, HALF_LIFE_COUNT, LONGEST_COUNT_ROW, REPEAT_RATE_ROW
from explorank.models.population.transitions import (
    TRANSITION_WINDOW,
    score_sparse_transitions,
    score_transitions,
)

TREND_ROW = 2  # the count under the medium half-life

_MAX_SPARSE_CANDIDATES = 512
# The limits of one call of `score_sparse_transitions`, within which its arrays stay in the CPU cache.
_MAX_BLOCK_SOURCES = 512
_MAX_BLOCK_SLOTS = 1 << 21


class TransitionTerm(NamedTuple):
    """A weighted sum of the transition rows of the user's latest choices."""

    is_near: bool  # whether transitions count in both directions
    decay: float  # of a source's weight, for each later choice
    source_count: int
    uses_ratings: bool = False


TRANSITION_TERMS = {
    "follows_last": TransitionTerm(is_near=False, decay=1.0, source_count=1),
    "follows_recent": TransitionTerm(is_near=False, decay=0.7, source_count=8),
    "follows_history": TransitionTerm(is_near=False, decay=0.95, source_count=WINDOW_SIZE),
    "accompanies_recent": TransitionTerm(is_near=True, decay=0.5, source_count=5),
    "accompanies_history": TransitionTerm(is_near=True, decay=0.9, source_count=TRANSITION_WINDOW),
    "accompanies_window": TransitionTerm(is_near=True, decay=1.0, source_count=WINDOW_SIZE),
    "accompanies_liked": TransitionTerm(
        is_near=True, decay=0.9, source_count=TRANSITION_WINDOW, uses_ratings=True
    ),
}


def compute_transition_terms(inputs: TermInputs, names: Sequence[str]) -> Floats:
    """Return the transition terms with these `names`, shape (B, len(names), N). They share their rows."""
    history = inputs.history
    terms = [TRANSITION_TERMS[name] for name in names]
    source_weights = []
    for term in terms:
        weights = history.get_decayed_weights(term.decay, term.source_count)
        if term.uses_ratings:
            weights = weights * (1 + np.tanh(history.scores[:, 0, : term.source_count]))
        source_weights.append(weights)
    source_counts = np.minimum(history.position, max(term.source_count for term in terms))
    slots = inputs.candidate_slots
    values = np.zeros((len(source_counts), len(terms), slots.shape[1]), np.float32)
    if len(source_counts) > 1 and slots.shape[1] <= _MAX_SPARSE_CANDIDATES:
        slot_count = inputs.population.slot_count
        is_source: Mask = np.arange(max(int(source_counts.max()), 1)) < source_counts[:, None]
        targets: Ints = np.broadcast_to(slots, (len(values), slots.shape[1]))
        block_size = max(min(_MAX_BLOCK_SOURCES // is_source.shape[1], _MAX_BLOCK_SLOTS // slot_count), 1)
        for start in range(0, len(values), block_size):
            block = slice(start, start + block_size)
            choices, ages = is_source[block].nonzero()
            choices += start
            values[block] = score_sparse_transitions(
                inputs.population.list_transition_rows(choices, inputs.recent_slots[choices, ages]),
                [(term.is_near, weights[block]) for term, weights in zip(terms, source_weights, strict=True)],
                is_source=is_source[block],
                targets=targets[block],
                slot_count=slot_count,
            )
        return values
    for choice in source_counts.nonzero()[0].tolist():
        sources = inputs.recent_slots[choice, : source_counts[choice]]
        values[choice] = score_transitions(
            inputs.population.list_transition_rows(choice, sources),
            [(term.is_near, weights[choice]) for term, weights in zip(terms, source_weights, strict=True)],
            targets=slots[choice % len(slots)],
            slot_count=inputs.population.slot_count,
        )
    return values


def _get_statistic(row: int, inputs: TermInputs) -> Floats:
    return np.asarray(inputs.item_statistics[row])


def _compute_statistic_gap(row: int, decay: float, inputs: TermInputs) -> Floats:
    """Return the distance of a statistic from its decayed mean over the user's recent items."""
    means: Floats = inputs.compute_recent_mean(row, decay)[:, None]
    gaps: Floats = _get_statistic(row, inputs) - means
    return np.abs(gaps)


def _compute_large_count(inputs: TermInputs) -> Floats:
    """Return the log of a large count, and nearly 0 for a count of 0 or 1."""
    counts: Floats = np.expm1(_get_statistic(3, inputs))
    squares: Floats = np.square(counts / 10)
    return np.log1p(squares)


ITEM_STATISTIC_TERMS: dict[str, Term] = {
    **{f"count_{row}": partial(_get_statistic, row) for row in range(HALF_LIFE_COUNT)},
    "count_squared": lambda inputs: _get_statistic(LONGEST_COUNT_ROW, inputs) ** 2,
    "count_trend_squared": lambda inputs: _get_statistic(TREND_ROW, inputs) ** 2,
    "count_if_large": _compute_large_count,
    "never_chosen": lambda inputs: inputs.item_statistics[AGE_ROW] == 0,
    "age": partial(_get_statistic, AGE_ROW),
    "repeat_rate": partial(_get_statistic, REPEAT_RATE_ROW),
    "repeat_rate_if_tried": lambda inputs: _get_statistic(REPEAT_RATE_ROW, inputs) * inputs.tried,
    "count_if_tried": lambda inputs: _get_statistic(LONGEST_COUNT_ROW, inputs) * inputs.tried,
    "rank_times_count:0": lambda inputs: (
        inputs.items.descriptors[..., RANK_COLUMN] * _get_statistic(TREND_ROW, inputs)
    ),
}

# These are 0 until the episode has a choice.
RECENT_STATISTIC_TERMS: dict[str, Term] = {
    "count_gap_recent": partial(_compute_statistic_gap, LONGEST_COUNT_ROW, 0.5),
    "count_gap_history": partial(_compute_statistic_gap, LONGEST_COUNT_ROW, 0.95),
    "age_gap_recent": partial(_compute_statistic_gap, AGE_ROW, 0.5),
    "age_gap_history": partial(_compute_statistic_gap, AGE_ROW, 0.95),
    "taste_times_count": lambda inputs: (
        inputs.recent_embedding_similarity * _get_statistic(LONGEST_COUNT_ROW, inputs)
    ),
}
