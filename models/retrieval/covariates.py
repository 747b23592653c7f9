"""The inputs of a candidate's score other than its point.

Shapes: N candidates, E covariates.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.candidates import Candidates
from explorank.models.keys import NO_CATEGORY, KeySet, find_key_indices
from explorank.models.learned.chooser import ChooserState
from explorank.models.learned.rule import LearnedRule
from explorank.models.popular_ucb import compute_popularity_logits, find_slots
from explorank.models.population import PopulationStatistics
from explorank.models.population.transitions import get_targets
from explorank.models.predictor import UserState
from explorank.models.retrieval.cells import CELL_COUNT, find_cells

_MAX_COUNTED_INDIVIDUALS = 15_000  # with more counted items, their statistics become covariates


class Factor(NamedTuple):
    """A categorical input. `find_levels` maps indices of candidates, or a slice, to their levels."""

    level_count: int
    find_levels: Callable[[Ints | slice], Ints]
    is_required: bool  # whether the model reads it, so that even a rare level may have a large effect


class Covariates(NamedTuple):
    """What distinguishes candidates that have the same point."""

    individual: Ints  # the candidates whose score depends on their id
    values: Floats  # (E, N)
    factors: list[Factor]


def compute_covariates(
    state: UserState, candidates: Candidates, population: PopulationStatistics | None
) -> Covariates:
    """Describe `candidates`, whose rows must ascend."""
    model = state.predictor.model
    rule = state.predictor.choice_rule
    individual_keys = state.tried_keys
    columns = [candidates.prior_means]
    factors = [Factor(CELL_COUNT, partial(find_cells, candidates), is_required=False)]
    if isinstance(rule, LearnedRule) and isinstance(state.rule_state, ChooserState):
        individual_keys = individual_keys.union(rule.listed_keys)
        if rule.reads_categories:
            factors.append(_build_category_factor(state.rule_state, candidates))
    if population and (model.learned or model.popularity_weight):
        keys: Ints = np.concatenate([population.snapshot.slot_index.keys, population.new_items.keys])
        if len(keys) > _MAX_COUNTED_INDIVIDUALS:
            slots = find_slots(population, candidates)[None]
            if isinstance(state.rule_state, ChooserState):
                columns.extend(population.get_item_statistics(slots)[:, 0])
                keys = keys[_list_transition_targets(state.rule_state, population) - 1]
            else:
                columns.extend(compute_popularity_logits(model, population, slots))
                keys = keys[:0]
        individual_keys = individual_keys.union(KeySet(keys))
    varying = [column for column in columns if column.min() < column.max()]
    values: Floats = np.empty((len(varying), len(candidates)), np.float32)
    for row, column in zip(values, varying, strict=True):
        np.subtract(column, column[0], out=row)
    return Covariates(candidates.find_members(individual_keys), values, factors)


def _list_transition_targets(state: ChooserState, population: PopulationStatistics) -> Ints:
    """Return the slots that any user chose near one of this user's recent choices."""
    recent = state.history.recent
    sources = population.resolve_slots(recent.slots, recent.keys)[0]
    targets = get_targets(np.concatenate(population.list_transition_rows(0, sources)))
    return np.unique(targets[targets > 0])


def _build_category_factor(state: ChooserState, candidates: Candidates) -> Factor:
    """Return a level for each category that the user has chosen, and a last one for all others."""
    chosen: Ints = np.union1d(state.history.past.categories, state.history.recent.categories)
    is_category: Mask = chosen != NO_CATEGORY
    levels = find_key_indices(chosen[is_category], candidates.category_keys)
    return Factor(int(is_category.sum()) + 1, levels.__getitem__, is_required=True)
