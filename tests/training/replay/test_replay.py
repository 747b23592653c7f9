from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorank.evaluation import evaluate, read_log, replay_log
from explorank.models import Model, predict
from explorank.training.replay import candidate_sets, trials
from explorank.training.replay.skipped import SkippedChoicesWarning
from tests.reference import naive_replay as plain_replay
from tests.reference.naive_replay import make_irregular_log

MODEL_FILE = {
    "learner": "gp",
    "features": ["a", "b"],
    "feature_scale": [1.0, 2.0],
    "feature_mean": [0.1, -0.2],
    "prior_mean": {"north": 3.0, "south": 3.5},
    "item_means": {"i1": 2.5, "i3": 1.0},
    "prior_variance": 1.5,
    "noise_variance": 0.5,
    "length_scale": 0.8,
    "beta": 0.7,
    "tau": 0.6,
}
RULES = {"stickiness": 0.9, "distance_cost": 0.6, "novelty_bonus": -1.3, "lapse_rate": 0.15}
SEEDS = st.integers(0, 10**6)
LINE_ITEMS = pd.DataFrame({"item_id": list("abcd"), "x": [0.0, 1, 2, 3]})


def sort_by_input_row(log, values):
    return values[np.argsort(log.row)]


@pytest.mark.parametrize(
    "values",
    [
        {"learner": "gp"},
        {"learner": "bmt"},
        {"learner": "kalman", "drift_variance": 0.4, "mean_reversion": 0.2} | RULES,
    ],
    ids=["gp", "bmt", "kalman with every rule"],
)
@pytest.mark.parametrize("alternatives", ["all", "unrated", "logged"])
@settings(max_examples=6)
@given(seed=SEEDS)
def test_replay_matches_the_naive_replay_on_an_irregular_log(values, alternatives, seed):
    events, items = make_irregular_log(seed, users=8)
    file = MODEL_FILE | values
    expected = plain_replay.replay_events(events, items, file, alternatives)
    result = evaluate(read_log(events, items), [file], alternatives=alternatives, trials=True)
    table = result.trials.set_index(result.trials["row"] - 1)
    assert sorted(table.index) == sorted(expected)
    actual = table.loc[
        list(expected), ["log_probability", "options", "explore_probability", "predicted_rating"]
    ]
    np.testing.assert_allclose(actual, list(expected.values()), atol=1e-9)
    assert result.choices + sum(result.unscored.values()) == len(events)


@pytest.mark.parametrize("alternatives", ["all", "unrated", "logged", "average", 2])
@settings(max_examples=8)
@given(seed=SEEDS, cutoff=st.integers(2, 10), learner=st.sampled_from(["gp", "bmt"]))
def test_changing_a_later_event_never_changes_an_earlier_prediction(alternatives, seed, cutoff, learner):
    events, items = make_irregular_log(seed, users=8)
    rng = np.random.default_rng(seed)
    model = Model(**MODEL_FILE | {"learner": learner})
    later = events["timestamp"] > cutoff
    changed = events.copy()
    for column in ("item_id", "a", "forced", "choice_set", "prior_mean"):
        changed.loc[later, column] = rng.permutation(events[column])[later]
    changed.loc[(events["timestamp"] > cutoff) | (events["rated_at"] > cutoff), "rating"] = 100.0
    changed = changed[~later | (rng.random(len(events)) < 0.7)]

    def replay_until_cutoff(frame):
        log = read_log(frame, items)
        return sort_by_input_row(log, replay_log(log, model, alternatives=alternatives))[
            frame["timestamp"] <= cutoff
        ]

    np.testing.assert_allclose(replay_until_cutoff(changed), replay_until_cutoff(events), atol=1e-12)


@pytest.mark.parametrize("alternatives", ["all", "unrated", "logged", "average", 2])
def test_replay_does_not_depend_on_batch_and_table_sizes(monkeypatch, alternatives):
    log = read_log(*make_irregular_log(1, users=12, longest=30))
    expected = replay_log(log, Model(**MODEL_FILE), alternatives=alternatives)
    monkeypatch.setattr(trials, "_BATCH_PAIRS", 3)
    monkeypatch.setattr(candidate_sets, "_MAX_TABLE_ENTRIES", 0)
    monkeypatch.setattr(candidate_sets, "_BLOCK_ENTRIES", 10)
    np.testing.assert_allclose(
        replay_log(log, Model(**MODEL_FILE), alternatives=alternatives), expected, atol=1e-12
    )
    assert np.isfinite(expected).sum() > 20


def test_an_unsorted_log_gives_the_result_of_the_sorted_one():
    events, items = make_irregular_log(2, users=10)
    events["timestamp"] += np.linspace(0, 0.5, len(events))
    events["rated_at"] += 0.6
    results = [
        evaluate(read_log(frame, catalogue), [MODEL_FILE, "gp-ucb"], alternatives=3)
        for frame, catalogue in ((events, items), (events.sample(frac=1, random_state=0), items[::-1]))
    ]
    for index, result in enumerate(results):  # `first_row` refers to the row order of each input
        notes = [
            replace(note, first_row=0) if isinstance(note, SkippedChoicesWarning) else note
            for note in result.notes
        ]
        results[index] = replace(result, notes=notes).to_json()
    assert results[0] == results[1]


def test_replay_matches_predict_with_an_offset_variance():
    model = Model(features=["x"], prior_mean=3, offset_variance=0.8, tau=0.5)
    events = pd.DataFrame({"user_id": "u", "item_id": list("abad"), "rating": [5, None, 4, 1]})
    served = predict(model, [[0], [1], [0]], [5, np.nan, 4], LINE_ITEMS[["x"]].to_numpy())
    assert replay_log(read_log(events, LINE_ITEMS), model)[3] == pytest.approx(np.log(served.probability[3]))


def test_a_very_unlikely_choice_has_a_finite_log_probability():
    items = pd.DataFrame({"item_id": ["low", "high"], "prior_mean": [1, 5]})
    log = read_log(pd.DataFrame({"user_id": "u", "item_id": ["high", "low"]}), items)
    assert replay_log(log, Model(learner="bmt", tau=0.001))[1] == pytest.approx(-4000)


def test_a_late_rating_does_not_affect_earlier_choices():
    model = Model(features=["x"], prior_mean=3)
    two_rows = pd.DataFrame(
        {
            "user_id": "u",
            "event_id": ["first", "second", "first", "third"],
            "item_id": list("abac"),
            "rating": [None, None, 5, None],
            "timestamp": [1, 2, 3, 4],
        }
    )
    one_row = two_rows.drop(index=2).assign(rating=[5, None, None], rated_at=[3, None, None])
    informed = predict(model, [[0]], [5], LINE_ITEMS[["x"]].to_numpy()).probability[2]
    for events in (one_row, two_rows):
        np.testing.assert_allclose(
            replay_log(read_log(events, LINE_ITEMS), model), np.log([np.nan, 0.25, informed])
        )


def test_an_event_only_feature_has_its_last_observed_value():
    events = pd.DataFrame(
        [
            ("v", "a", 3, 1, 0.0),
            ("v", "b", 3, 2, 1.0),
            ("u", "a", 5, 3, 0.2),
            ("v", "b", 3, 4, 2.0),
            ("u", "b", 3, 5, 9.0),
        ],
        columns=["user_id", "item_id", "rating", "timestamp", "price"],
    )
    model = Model(features=["price"], prior_mean=3)
    log = read_log(events, features=["price"])
    expected = predict(model, [[0.2]], [5], [[0.2], [2.0]]).probability[1]
    assert sort_by_input_row(log, replay_log(log, model))[4] == pytest.approx(np.log(expected))


def test_the_average_item_has_the_mean_features_and_the_prior():
    log = read_log(pd.DataFrame({"user_id": "u", "item_id": list("aa"), "rating": [5, 5]}), LINE_ITEMS)
    gp = Model(features=["x"], prior_mean=3)
    bmt = Model(learner="bmt", prior_mean=3)
    expected = predict(gp, [[0]], [5], [[0], [1.5]]), predict(bmt, ["a"], [5], ["a", "other"])
    for model, prediction in zip((gp, bmt), expected, strict=True):
        assert replay_log(log, model, alternatives="average")[1] == pytest.approx(
            np.log(prediction.probability[0])
        )


def test_items_of_an_episode_are_candidates_only_in_that_episode():
    items = pd.DataFrame({"item_id": list("ababc"), "x": [0, 1, 0, 3, 4], "episode": [1, 1, 2, 2, 2]})
    events = pd.DataFrame({"user_id": "u", "item_id": list("abab"), "rating": 5, "episode": [1, 1, 2, 2]})
    model = Model(features=["x"])
    expected = [
        predict(model, [[0]], [5], options).probability[1] for options in ([[0], [1]], [[0], [3], [4]])
    ]
    np.testing.assert_allclose(replay_log(read_log(events, items), model)[[1, 3]], np.log(expected))


@pytest.mark.parametrize("is_stable", [False, True])
@pytest.mark.parametrize("set_size", [3, 8, 40])
def test_sampled_alternatives_are_uniform_and_distinct(set_size, is_stable):
    row_count = 20_000
    count = 4
    seeds = np.random.default_rng(0).integers(1 << 63, size=row_count, dtype=np.uint64)
    columns = candidate_sets.sample_columns(
        np.full(row_count, set_size), np.full(row_count, 2), count=count, seeds=seeds, is_stable=is_stable
    )
    assert ((np.diff(columns) > 0) | (columns[:, 1:] < 0)).all()
    shares = np.bincount(columns[columns >= 0]) / row_count
    assert shares[2] == 1
    np.testing.assert_allclose(np.delete(shares, 2), min(count / (set_size - 1), 1), atol=0.012)
