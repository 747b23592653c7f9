"""The cold-start choice rule: the papers' softmax over upper confidence bounds, plus decayed popularity."""

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.candidates import Candidates
from explorank.models.choice import RankingInputs
from explorank.models.choice_terms import PastChoiceCounts, TermSoftmax
from explorank.models.model import Model
from explorank.models.population.statistics import PopulationStatistics, PopulationView


def compute_popularity_logits(model: Model, population: PopulationView, slots: Ints) -> Floats:
    """Return weight · log(1 + count), shape (B, N). The count is the mean over two medium half-lives."""
    counts = population.get_counts(slots)
    return np.asarray((model.popularity_weight or 0.0) * np.log1p((counts[1] + counts[2]) / 2))


def find_slots(population: PopulationStatistics, candidates: Candidates) -> Ints:
    """Return each candidate's slot (N,) in `population`, which must continue the model's snapshot."""

    def find_snapshot_slots(items: Candidates) -> list[Ints]:
        return [population.snapshot.slot_index.find_slots(items.keys)]

    (snapshot_slots,) = candidates.derive_columns("snapshot_slots", find_snapshot_slots)
    return population.resolve_slots(snapshot_slots, candidates.keys)


class PopularUcb(TermSoftmax):
    """The `ChoiceRule` with the additional term popularity_weight · log(1 + count)."""

    @staticmethod
    def applies_to(model: Model) -> bool:
        return bool(model.popularity_weight)

    def _compute_terms(self, state: PastChoiceCounts | None, inputs: RankingInputs) -> dict[str, Floats]:
        slots = find_slots(inputs.population, inputs.candidates)
        terms = super()._compute_terms(state, inputs)
        terms["popularity"] = compute_popularity_logits(self._model, inputs.population, slots[None])[0]
        return terms
