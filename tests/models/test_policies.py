from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from explorank.models.candidates import Candidates, History, ItemArrays
from explorank.models.keys import hash_ids
from explorank.models.model import Model
from explorank.models.policies import POLICIES, select_top_k
from explorank.models.population.statistics import encode_delta
from explorank.models.predictor import Predictor

CATEGORIES = ["a", "a", "b", None, "a", "b", None, "c"]
PRIOR_MEANS = [4.0, 3.9, 3.5, 3.2, 3.1, 2.8, 2.0, 1.5]


def predict_items(categories=CATEGORIES, prior_means=PRIOR_MEANS, chosen_ids=(), **parameters):
    """Return the prediction for a new user, after other users have chosen `chosen_ids`."""
    model = Model("bmt", **{"tau": 1.0} | parameters)
    ids = np.array([str(index) for index in range(len(categories))], object)
    table = ItemArrays(
        ids, hash_ids(ids), np.empty((len(ids), 0)), np.array(prior_means), None, np.array(categories, object)
    )
    candidates = Candidates.from_table(model, table)
    predictor = Predictor(model)
    state = predictor.build_user_state(History(candidates.take(slice(0)), np.empty(0)))
    delta = b"".join(encode_delta(item_id, []) for item_id in chosen_ids)
    return predictor.predict(state, candidates, population=delta and predictor.population.apply_delta(delta))


def list_eligible(selected, categories, cap):
    counts = Counter(categories[index] for index in selected)
    return [
        index
        for index, category in enumerate(categories)
        if index not in selected and (category is None or cap is None or counts[category] < cap)
    ]


@given(
    categories=st.lists(st.sampled_from([None, *"aaaabc"]), max_size=60),
    size=st.none() | st.integers(1, 8),
    cap=st.none() | st.integers(1, 3),
    explore_slots=st.integers(0, 3),
    policy=st.sampled_from(list(POLICIES)),
)
def test_slate_matches_selection_one_position_at_a_time(categories, size, cap, explore_slots, policy):
    prediction = predict_items(categories, np.random.default_rng(0).normal(size=len(categories)))
    explore_slots = min(explore_slots, size or 0) if policy == "ucb" else 0
    slate = POLICIES[policy].select_slate(
        prediction, size=size, seed=1, max_per_category=cap, explore_slots=explore_slots
    )
    indices = slate.indices.tolist()
    assert len(indices) == size or not list_eligible(indices, categories, cap)
    length = size if size and len(indices) == len(categories) else len(indices)
    for position, index in enumerate(indices):
        eligible = list_eligible(indices[:position], categories, cap)
        assert index in eligible
        if policy == "ucb" and position < length - explore_slots:
            assert (index, slate.propensities[position]) == (max(eligible, key=prediction.score.item), 1)
        elif policy != "thompson":  # every sd and count is the same, so both draw by probability
            expected = prediction.probability[index] / prediction.probability[eligible].sum()
            assert slate.propensities[position] == approx(expected)


@pytest.mark.parametrize(("policy", "explore_slots"), [("softmax", 0), ("ucb", 2)])
def test_capped_slates_occur_as_often_as_their_propensities_say(policy, explore_slots):
    prediction = predict_items()
    slates = [
        POLICIES[policy].select_slate(
            prediction, size=3, seed=seed, max_per_category=1, explore_slots=explore_slots
        )
        for seed in range(3000)
    ]
    counts = Counter(tuple(slate.indices) for slate in slates)
    expected = {tuple(slate.indices): slate.propensities.prod() for slate in slates}
    assert {indices: count / 3000 for indices, count in counts.items()} == approx(expected, abs=0.02)
    inclusion = np.mean([slate.estimate_inclusion_probabilities(8) for slate in slates], axis=0)
    shown = np.concatenate([slate.indices for slate in slates])
    assert np.bincount(shown, minlength=8) / 3000 == approx(inclusion, abs=0.03)


def test_popularity_does_not_hide_a_new_item_from_the_explore_slot():
    prediction = predict_items([None] * 4, [3, 3, 3, 1], ["0"] * 60 + ["1"] * 40, popularity_weight=1.0)
    assert prediction.probability[2] < prediction.probability[1] / 20
    slate = POLICIES["ucb"].select_slate(prediction, size=2, seed=0, explore_slots=1)
    best, popular, new, poor = slate.estimate_inclusion_probabilities(4)
    assert best == 1
    assert new > 4 * popular > 0
    assert new > 5 * poor > 0


def test_explore_slot_is_drawn_where_the_probabilities_underflow():
    prediction = predict_items([None] * 3, [5, 1, 1], tau=1e-20)
    slates = [POLICIES["ucb"].select_slate(prediction, size=2, seed=n, explore_slots=1) for n in range(20)]
    assert {tuple(slate.indices) for slate in slates} == {(0, 1), (0, 2)}
    assert slates[0].propensities == approx([1, 0.5])


def test_a_slate_that_the_cap_shortens_keeps_its_explore_slot():
    prediction = predict_items([*"aaabbb"], np.zeros(6))
    slate = POLICIES["ucb"].select_slate(prediction, size=5, seed=0, max_per_category=1, explore_slots=1)
    assert slate.propensities == approx([1, 1 / 3])


@pytest.mark.parametrize("distinct_count", [1, 3, 3000, 10**9])
@pytest.mark.parametrize("user_key", [None, 7])
def test_top_k_of_many_values_is_the_prefix_of_the_full_order(distinct_count, user_key):
    rng = np.random.default_rng(0)
    values = rng.integers(distinct_count, size=30_000).astype(float)
    values[[5, 29_999]] += distinct_count
    keys = rng.integers(2**64, size=len(values), dtype=np.uint64)
    expected = select_top_k(values, keys, user_key)
    assert (np.diff(values[expected]) <= 0).all()
    for top_k in 1, 10, 100:
        assert select_top_k(values, keys, user_key, top_k).tolist() == expected[:top_k].tolist()
