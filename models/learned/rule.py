"""Adapts `Chooser` to the `ChoiceRule` interface."""

from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.candidates import Candidates, History
from explorank.models.choice import ChoiceProbabilities, RankingInputs, log_softmax
from explorank.models.keys import KeySet, hash_ids
from explorank.models.learned.attributes import ATTRIBUTE_SOURCES
from explorank.models.learned.chooser import Chooser, ChooserState, Ranking
from explorank.models.learned.items import EncodedItems
from explorank.models.model import Model


class LearnedRule:
    """The `ChoiceRule` that evaluates a `Chooser` on `Candidates`, and caches their encoding by row."""

    cost_factor: ClassVar[int] = 3
    preserves_ucb_order: ClassVar[bool] = False

    def __init__(self, model: Model) -> None:
        self._chooser = Chooser(model)
        self._model = model

    @cached_property
    def listed_keys(self) -> KeySet:
        """The items for which `learned` has a popularity count, an embedding or an attribute's weights."""
        learned = self._model.learned or {}
        id_lists = [learned[name]["items"] for name in ("tastes", "popularity") if name in learned]
        for source in ATTRIBUTE_SOURCES:
            if table := learned.get("signals", {}).get(source, {}).get("tables", {}).get("items"):
                id_lists.append(table["labels"])
        return KeySet(np.unique(hash_ids([item_id for ids in id_lists for item_id in ids])))

    @cached_property
    def reads_categories(self) -> bool:
        """Whether any term compares a candidate's category with those of the user's choices."""
        return any("category" in name for name in self._chooser.mixture.terms)

    @staticmethod
    def applies_to(model: Model) -> bool:
        return bool(model.learned)

    def build_state(self, history: History, earlier: ChooserState | None = None) -> ChooserState:
        return self._chooser.build_state(
            self._get_encoded_items(history.choices),
            history.ratings,
            history.times,
            event_types=history.event_types,
            user_features=history.user_features,
            earlier=earlier,
        )

    def compute_probabilities(self, state: ChooserState, inputs: RankingInputs) -> ChoiceProbabilities:
        candidates, scores, tried_keys, time, population, context, decrease = inputs
        ranking = self._chooser.rank_items(
            state,
            self._get_encoded_items(candidates),
            mean=scores.mean if decrease is None else scores.mean + decrease,
            sd=scores.sd,
            tried=tried_keys.find_members(candidates.keys),
            time=time,
            population=population,
            context=context,
            sample_weights=candidates.weights,
        )
        log_probability = ranking.log_probability
        joint = ranking.joint
        dislike_logits = None
        if decrease is not None:  # as under the UCB softmax, because the fitted weight of `mean` may be 0
            dislike_logits = (np.average(decrease, weights=candidates.weights) - decrease) / self._model.tau
            log_probability = log_softmax(log_probability + dislike_logits, 1.0, candidates.weights)
            joint = joint + (log_probability - ranking.log_probability)
        return ChoiceProbabilities(
            log_probability,
            partial(_explain_terms, ranking, dislike_logits),
            ranking.compute_log_like,
            joint=joint,
        )

    def _get_encoded_items(self, candidates: Candidates) -> EncodedItems:
        items = EncodedItems._make(candidates.derive_columns("encoded_items", self._encode_items))
        if candidates.market is None:
            return items
        return items._replace(prior_means=self._compute_prior_means(candidates))

    def _encode_items(self, candidates: Candidates) -> EncodedItems:
        return self._chooser.encode_items(
            item_ids=candidates.ids.tolist(),
            features=candidates.features,
            categories=candidates.categories,
            prior_means=self._compute_prior_means(candidates),
        )

    def _compute_prior_means(self, candidates: Candidates) -> Floats:
        return candidates.compute_prior_means("perceived_prior_means", self._chooser.perceived)


def _explain_terms(ranking: Ranking, dislike_logits: Floats | None, indices: Ints) -> list[dict[str, float]]:
    rows = ranking.compute_contributions(indices).tolist() if len(indices) else []
    explanations = [dict(zip(ranking.names, row, strict=True)) for row in rows]
    if dislike_logits is not None:
        for terms, logit in zip(explanations, dislike_logits[indices].tolist(), strict=True):
            terms["dislike"] = logit
    return explanations
