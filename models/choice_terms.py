"""The terms that a model can add to the logits of the UCB softmax, and the choice rule that serves them.

To add a term, give `Model` and the model file a field for its weight, and list its column in `CHOICE_TERMS`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from explorank.models.arrays import Floats, Ints
from explorank.models.batches import ChoiceHistory
from explorank.models.candidates import Candidates, History
from explorank.models.choice import ChoiceProbabilities, RankingInputs, add_lapses, log_softmax
from explorank.models.keys import find_key_indices
from explorank.models.model import Model

# By the `Model` field of its weight, the column that a term adds to the logits.
CHOICE_TERMS: dict[str, Callable[[ChoiceHistory], Floats]] = {
    "stickiness": lambda history: history.mark_last_choice(),
    "distance_cost": lambda history: -history.measure_distances(),
    "novelty_bonus": lambda history: 1 / np.sqrt(1 + history.count_choices()),
}


def list_choice_terms(model: Model) -> list[str]:
    """List the terms for which `model` has a weight, which may be 0."""
    return [name for name in CHOICE_TERMS if getattr(model, name) is not None]


def compute_term_columns(history: ChoiceHistory, names: Iterable[str]) -> dict[str, Floats]:
    """Return the column of each of the terms `names`."""
    return {name: CHOICE_TERMS[name](history) for name in names}


class PastChoiceCounts(NamedTuple):
    """The `RuleState` of `TermSoftmax`, for a history with at least one choice."""

    sorted_keys: NDArray[Any]  # (P,): the distinct chosen items
    counts: Floats  # (P + 1,): how often each was chosen, and then 0
    last_key: NDArray[Any]  # (1,)
    last_point: Floats | None  # (1, d), if the model has a `distance_cost`
    class_probabilities: None = None

    @property
    def nbytes(self) -> int:
        return 2 * self.counts.nbytes + (0 if self.last_point is None else self.last_point.nbytes)


class TermSoftmax:
    """The `ChoiceRule` p = (1 − ε) · softmax((mean + β · sd) / τ + Σ weight · column) + ε / N."""

    cost_factor: ClassVar[int] = 1
    preserves_ucb_order: ClassVar[bool] = False

    def __init__(self, model: Model) -> None:
        self._model = model
        self._weights: dict[str, float] = {name: getattr(model, name) for name in list_choice_terms(model)}

    @staticmethod
    def applies_to(model: Model) -> bool:
        return bool(model.lapse_rate or list_choice_terms(model))

    def build_state(
        self, history: History, earlier: PastChoiceCounts | None = None
    ) -> PastChoiceCounts | None:
        if not (self._weights and len(history.choices)):
            return earlier
        keys = history.choices.keys
        weights: Floats = np.ones(len(keys))
        if earlier:
            keys = np.concatenate([earlier.sorted_keys, keys])
            weights = np.concatenate([earlier.counts[:-1], weights])
        sorted_keys, entries = np.unique(keys, return_inverse=True)
        counts = np.bincount(entries, weights, len(sorted_keys) + 1).astype(np.float64)
        last = history.choices.take(slice(-1, None))
        last_point = last.points if "distance_cost" in self._weights else None
        return PastChoiceCounts(sorted_keys, counts, last.keys, last_point)

    def compute_probabilities(
        self, state: PastChoiceCounts | None, inputs: RankingInputs
    ) -> ChoiceProbabilities:
        if not len(inputs.candidates):
            return ChoiceProbabilities(inputs.scores.ucb)
        terms = self._compute_terms(state, inputs)
        first, *others = terms.values()
        logits: Floats = sum(others, first)
        lapse_rate = self._model.lapse_rate
        weights = inputs.candidates.weights
        explain_terms = partial(_explain_terms, terms, weights)
        if lapse_rate:
            log_probability = add_lapses(logits, lapse_rate, sample=inputs.candidates.sample_weights)
            return ChoiceProbabilities(log_probability, explain_terms, logits=logits)
        return ChoiceProbabilities(log_softmax(logits, 1.0, weights), explain_terms)

    def _compute_terms(self, state: PastChoiceCounts | None, inputs: RankingInputs) -> dict[str, Floats]:
        """Return each term's contribution (N,) to the logits."""
        terms: dict[str, Floats] = {"score": inputs.scores.ucb / self._model.tau}
        for name, weight in self._weights.items():
            terms[name] = weight * CHOICE_TERMS[name](_ServedHistory(state, inputs.candidates))
        return terms


class _ServedHistory(NamedTuple):
    """The `ChoiceHistory` of one ranking. Each result has the shape (N,)."""

    past: PastChoiceCounts | None
    candidates: Candidates

    def mark_last_choice(self) -> Floats:
        if self.past is None:
            return np.zeros(len(self.candidates))
        return np.asarray(self.candidates.keys == self.past.last_key, np.float64)

    def measure_distances(self) -> Floats:
        if self.past is None or self.past.last_point is None:
            return np.zeros(len(self.candidates))
        blocks = [
            scipy.spatial.distance.cdist(self.past.last_point, block.points)[0]
            for block in self.candidates.split_blocks()
        ]
        return np.concatenate(blocks) * self.candidates.cache.model.length_scale

    def count_choices(self) -> Floats:
        if self.past is None:
            return np.zeros(len(self.candidates))
        return self.past.counts[find_key_indices(self.past.sorted_keys, self.candidates.keys)]


def _explain_terms(terms: dict[str, Floats], weights: Floats | None, indices: Ints) -> list[dict[str, float]]:
    columns = [values[indices] - np.average(values, weights=weights) for values in terms.values()]
    centred = np.column_stack(columns)
    return [dict(zip(terms, row, strict=True)) for row in centred.tolist()]
