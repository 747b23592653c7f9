"""Retrieval against the exact ranking of the same candidates."""

from functools import cache, partial

import numpy as np
import pytest
from pytest import approx

from explorank.models.defaults import complete
from explorank.models.model import Model
from explorank.models.model_file import validate_model_file
from explorank.models.policies import POLICIES, compute_exploration_log_weights, draw_slate
from explorank.models.population.statistics import encode_delta
from explorank.models.retrieval import RetrievalQuery, predict_shortlist
from tests.large_catalogues import build_state, make_features, make_ratings, make_table
from tests.learned_fixtures import make_streaming_model_file

ITEM_COUNT = 60_000
NAMES = [f"x{index}" for index in range(24)]


@cache
def get_base_table():
    return make_table(np.zeros((ITEM_COUNT, 0)), np.random.default_rng(0))


def build_case(layout, file, *, rating_count=40, prior_sd=0, seed=0, **signals):
    rng = np.random.default_rng(seed)
    features = make_features(layout, ITEM_COUNT, len(NAMES), rng)
    prior_means = 3 + prior_sd * rng.normal(size=ITEM_COUNT) if prior_sd else None
    table = get_base_table()._replace(features=features, prior_means=prior_means)
    model = complete(file, NAMES, features[:1000])
    return build_state(model, table, *make_ratings(features, rating_count, rng), **signals)


def predict_both(state, candidates, *, population=None, is_softmax=False, **options):
    """Returns the prediction of the shortlist, and that of all candidates."""
    predict = partial(state.predictor.predict, state, population=population)
    query = RetrievalQuery(
        state=state,
        population=population or state.predictor.population,
        predict=predict,
        options={"size": 10, "user_key": 1, **options},
        is_softmax=is_softmax,
        max_scored_count=len(candidates) // 2,
    )
    return predict_shortlist(query, candidates), predict(candidates)


def assert_same_slate(approximate, exact, **options):
    """Returns the slate's indices into each prediction."""
    indices, exact_indices = (
        POLICIES["ucb"].select_slate(prediction, size=10, user_key=1, **options).indices
        for prediction in (approximate, exact)
    )
    assert set(approximate.candidates.rows[indices]) == set(exact.candidates.rows[exact_indices])
    assert approximate.probability[indices] == approx(exact.probability[exact_indices], rel=0.02, abs=0)
    assert approximate.explore_probability == approx(exact.explore_probability, abs=0.002)
    return indices, exact_indices


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("uniform", {}),
        ("clustered", {"beta": 0}),
        ("normal", {"beta": 4, "length_scale": 8}),  # favours the items farthest from all ratings
        ("normal", {"tau": 0.001}),
        ("variants", {"kernel": "matern12", "beta": -1}),
        ("variants", {"lapse_rate": 0.3, "distance_cost": 1.0, "stickiness": 2.0}),
    ],
)
def test_slate_and_probabilities_match_the_exact_ones(layout, file):
    assert_same_slate(*predict_both(*build_case(layout, file)))


def test_near_duplicates_of_rated_items_are_found_although_no_sample_shows_their_peaks():
    state, candidates = build_case("variants", {"length_scale": 1.5, "beta": 0}, prior_sd=0.1)
    untried = candidates.take((~state.find_tried(candidates.keys)).nonzero()[0])
    approximate, exact = predict_both(state, untried)
    _, indices = assert_same_slate(approximate, exact)
    assert (exact.mean - untried.prior_means)[indices].min() > 0.2


def test_concentrated_probabilities_widen_the_margin():
    """With the ordinary margin, this user's normaliser misses one candidate and is wrong by 4%."""
    features = make_features("variants", 500_000, 32, np.random.default_rng(0))
    model = complete({"tau": 0.03}, [f"x{index}" for index in range(32)], features[:1000])
    rng = np.random.default_rng(1)
    *_, history = (make_ratings(features, 50, rng) for _ in range(11))
    assert_same_slate(*predict_both(*build_state(model, make_table(features, rng), *history)))


def test_rare_high_prior_mean_is_found():
    state, candidates = build_case("uniform", {})
    prior_means = np.full(ITEM_COUNT, np.nan)
    prior_means[12_345] = 6
    table = candidates.cache.table._replace(prior_means=prior_means)
    state, candidates = build_state(state.predictor.model, table, np.arange(40), np.arange(40.0) % 5 + 1)
    approximate, exact = predict_both(state, candidates)
    assert assert_same_slate(approximate, exact)[1][0] == 12_345


def test_category_cap_and_dislikes():
    state, candidates = build_case("uniform", {}, disliked_rows=np.arange(5))
    assert_same_slate(*predict_both(state, candidates, max_per_category=1), max_per_category=1)


def test_cold_start_model_finds_popular_items():
    state, candidates = build_case("uniform", {"popularity_weight": 1.0})
    rows = np.random.default_rng(0).zipf(1.3, 3000) * 7919 % ITEM_COUNT
    delta = b"".join(encode_delta(item_id, []) for item_id in candidates.ids[rows])
    population = state.predictor.population.apply_delta(delta)
    _, indices = assert_same_slate(*predict_both(state, candidates, population=population))
    assert indices[0] == 7919


@pytest.mark.parametrize("rating_count", [0, 5])
def test_learned_model_with_latent_classes(rating_count):
    rng = np.random.default_rng(0)
    terms = ("tried", "mean", "value:0", "value:1", "count_4", "follows_last", "category_frequency")
    model = Model(**validate_model_file(make_streaming_model_file(terms)))
    features = make_features("uniform", ITEM_COUNT, 4, rng) + model.feature_mean
    table = get_base_table()._replace(features=features)
    state, candidates = build_state(
        model, table, np.arange(rating_count), rng.integers(1, 6, rating_count) * 1.0
    )
    population = state.predictor.population.apply_delta(encode_delta("i54321", ["i029"]) * 50)
    approximate, exact = predict_both(state, candidates, population=population)
    indices, exact_indices = assert_same_slate(approximate, exact)
    assert 54_321 in approximate.candidates.rows
    terms = approximate.compute_term_contributions(indices[:1])[0]
    assert terms == approx(exact.compute_term_contributions(exact_indices[:1])[0], abs=0.05)


@pytest.mark.parametrize("is_learned", [False, True])
def test_statistics_of_many_items_need_no_exact_score_for_each(is_learned):
    rng = np.random.default_rng(0)
    terms = ("mean", "value:0", "count_4", "follows_last", "category_frequency")
    file = make_streaming_model_file(terms) if is_learned else {"popularity_weight": 1.0}
    features = make_features("uniform", ITEM_COUNT, 4, rng) + file.get("feature_mean", 0)
    model = complete(validate_model_file(file), file.get("features", NAMES[:4]), features[:1000])
    table = get_base_table()._replace(features=features)
    history = make_ratings(features, 30, rng)
    state, candidates = build_state(model, table, *history)
    rows = np.r_[0:45_000, rng.zipf(1.3, 5000) * 7919 % ITEM_COUNT]
    delta = b"".join(encode_delta(item_id, []) for item_id in table.ids[rows])
    delta += encode_delta("i54321", table.ids[history[0]].tolist()) * 3
    population = state.predictor.population.apply_delta(delta)
    assert_same_slate(*predict_both(state, candidates, population=population))


def test_rare_category_of_the_user_is_found():
    rng = np.random.default_rng(0)
    file = make_streaming_model_file(("value:0", "category_frequency"))
    learned = file["learned"]
    learned["weights"] = np.zeros_like(learned["weights"]).tolist()
    learned["type_weights"] = [[0.3, 8.0]] * len(learned["type_weights"])
    learned.pop("hidden", None)
    model = Model(**validate_model_file(file))
    table = get_base_table()
    categories = table.categories.copy()
    categories[50_000:50_004] = "rare"
    features = make_features("uniform", ITEM_COUNT, 4, rng) + model.feature_mean
    table = table._replace(features=features, categories=categories)
    state, candidates = build_state(model, table, np.array([50_000]), np.array([4.0]))
    _, indices = assert_same_slate(*predict_both(state, candidates))
    assert set(indices[:4]) == {*range(50_000, 50_004)}


def test_long_history_gets_rounds_with_landmarks():
    rng = np.random.default_rng(0)
    features = make_features("uniform", ITEM_COUNT, 3, rng)
    model = complete({"length_scale": 0.7}, NAMES[:3], features[:1000])
    table = get_base_table()._replace(features=features)
    state, candidates = build_state(model, table, np.arange(300), rng.integers(1, 6, 300) * 1.0)
    assert_same_slate(*predict_both(state, candidates))


@pytest.mark.parametrize("policy", ["softmax", "ucb"])
def test_propensities_are_those_of_the_exact_policy(policy):
    state, candidates = build_case("uniform", {})
    options = {"explore_slots": 3} if policy == "ucb" else {}
    sampled_rows = []
    for seed in range(2):
        approximate, exact = predict_both(state, candidates, is_softmax=not options, seed=seed, **options)
        slate = POLICIES[policy].select_slate(approximate, size=10, seed=seed, **options)
        rows = approximate.candidates.rows[slate.indices]
        masses = np.exp(compute_exploration_log_weights(exact)) if options else exact.probability
        expected = masses[rows] / (masses.sum() - masses[rows].cumsum() + masses[rows])
        expected[: 10 - slate.draw_count] = 1
        assert slate.propensities == approx(expected, rel=0.02)
        sampled_rows.append(set(approximate.candidates.rows))
    assert len(sampled_rows[0] - sampled_rows[1]) > 2000


def test_draws_reach_the_unscored_candidates_at_their_exact_rate():
    approximate, exact = predict_both(*build_case("uniform", {}), is_softmax=True, seed=0)
    slate = draw_slate(approximate.log_probability, approximate.candidates, {"size": 1, "seed": 0})
    probabilities = slate.estimate_inclusion_probabilities(len(approximate.mean))
    median_score = np.median(exact.score)
    expected = exact.probability[exact.score < median_score].sum()
    assert probabilities[approximate.score < median_score].sum() == approx(expected, abs=0.025)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ({"length_scale": 0.01}, {}),  # all unrated items tie
        ({"tau": 1e-60}, {}),
        ({}, {"size": 500, "max_per_category": 1}),  # needs the best item of every category
    ],
)
def test_retrieval_declines_if_it_cannot_bound_the_error(file, options):
    assert predict_both(*build_case("uniform", file, rating_count=5), **options)[0] is None


def test_identical_items_are_declined_and_huge_features_are_outliers():
    state, candidates = build_case("uniform", {})
    table = candidates.cache.table
    history = np.arange(1, 41), np.arange(40.0) % 5 + 1
    identical = table._replace(features=np.full_like(table.features, 0.3))
    assert predict_both(*build_state(state.predictor.model, identical, *history))[0] is None
    table.features[::1000] *= 1e20
    assert_same_slate(*predict_both(*build_state(state.predictor.model, table, *history)))
