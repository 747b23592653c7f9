from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from explorank.models import Model
from explorank.models.learned import popularity
from explorank.models.model_file import validate_model_file
from tests import learned_fixtures
from tests.learned_fixtures import rebuild_popularity

HALF_LIVES = [2, 10, 100]
CHOICES = st.lists(st.tuples(st.sampled_from(["a", "b", "007", "7"]), st.floats(0, 99)), max_size=40)


def make_counting_model(**entry):
    start = {"period": 10, "half_lives": HALF_LIVES, "until": 0, "items": ["a"], "counts": [[1, 2, 3]]}
    model = learned_fixtures.make_model()
    return replace(model, learned={**model.learned, "popularity": start | entry})


def get_counts_by_id(model):
    entry = model.learned["popularity"]
    return dict(zip(entry["items"], entry["counts"], strict=True))


def compute_expected_counts(choices, item, now):
    counted = [(name, time // 10) for name, time in choices if time // 10 < now // 10]
    later = [sum(other > period for _, other in counted) for name, period in counted if name == item]
    return [
        start * (item == "a") * 0.5 ** (len(counted) / half_life)
        + sum(0.5 ** (age / half_life) for age in later)
        for start, half_life in zip([1, 2, 3], HALF_LIVES, strict=True)
    ]


@given(CHOICES, st.lists(st.floats(0, 120), min_size=1, max_size=5))
def test_counts_match_the_definition_after_any_rebuilds(choices, rebuild_times):
    model = make_counting_model()
    for now in sorted(rebuild_times):
        model = rebuild_popularity(model, [name for name, _ in choices], [time for _, time in choices], now)
    for item in ("a", "b", "007", "7"):
        expected = compute_expected_counts(choices, item, max(rebuild_times))
        np.testing.assert_allclose(get_counts_by_id(model).get(item, [0, 0, 0]), expected, atol=1e-8)


@given(st.lists(CHOICES, min_size=1, max_size=4))
def test_updates_match_the_definition_after_late_and_deleted_choices(logs):
    model, updates = make_counting_model(), []
    for choices in logs:
        new = rebuild_popularity(
            make_counting_model(), [name for name, _ in choices], [time for _, time in choices], 100
        )
        entries = model.learned["popularity"], new.learned["popularity"]
        if update := popularity.compute_popularity_update(*entries, 1e-6):
            updates.append(update)
            model = Model(**popularity.apply_popularity_updates(make_counting_model().to_file(), updates))
        for item in ("a", "b", "007", "7"):
            expected = compute_expected_counts(choices, item, 100)
            np.testing.assert_allclose(get_counts_by_id(model).get(item, [0, 0, 0]), expected, 1e-5, 1e-6)


def test_weighted_sample_matches_the_full_stream():
    whole = rebuild_popularity(make_counting_model(), ["a", "b", "b"] * 4, [1, 2, 15] * 4, 20)
    sampled = rebuild_popularity(make_counting_model(), ["a", "b", "b"], [1, 2, 15], 20, weight=4)
    assert get_counts_by_id(sampled) == get_counts_by_id(whole)


def test_no_update_without_new_choices():
    model = make_counting_model(until=20)
    entries = (
        version.learned["popularity"]
        for version in (model, rebuild_popularity(model, ["b", "b"], [19, 31], 39))
    )
    assert popularity.compute_popularity_update(*entries, 1e-6) is None


def test_a_rebuilt_model_is_a_valid_file_with_the_most_chosen_items(monkeypatch):
    monkeypatch.setattr(popularity, "MAX_COUNTED_ITEMS", 2)
    model = rebuild_popularity(make_counting_model(items=[], counts=[]), list("abbbcc"), [1] * 6, 10)
    assert validate_model_file(model.to_file())["learned"]["popularity"]["items"] == ["b", "c"]
