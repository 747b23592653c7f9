"""The holdout protocol against a direct implementation on data frames."""

import tracemalloc
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from explorank.evaluation import read_log
from explorank.models import InputError
from explorank.training.estimators.interface import Forecast, Scorer
from explorank.training.estimators.recommenders import (
    ChoiceStream,
    score_item_knn,
    score_personal_frequency,
    score_recent_popularity,
)
from explorank.training.holdout import compare_on_holdout
from explorank.training.metrics import Outcomes
from explorank.training.recommender_baselines import RECOMMENDER_BASELINES
from explorank.training.replay.trials import Trials
from explorank.training.replay.workers import Workers
from explorank.training.time_split import TimeSplit, sort_by_time

ITEM_COUNT = 60
ITEMS = pd.DataFrame({"item_id": [f"i{n:02}" for n in range(ITEM_COUNT)], "x": np.arange(ITEM_COUNT)})
UTILITIES = np.random.default_rng(0).normal(size=ITEM_COUNT)


def make_events(exclusion, event_count=400, seed=0):
    """Shuffled events, in baskets that share a timestamp, whose repeats call for `exclusion`."""
    rng = np.random.default_rng(seed)
    weights = np.exp(2 * UTILITIES) / np.exp(2 * UTILITIES).sum()
    rows = [
        (f"u{user}", item, time, rng.integers(1, 6))
        for time, user in enumerate(rng.integers(25, size=event_count // 4))
        for item in rng.choice(ITEMS["item_id"], 4, replace=exclusion == "none", p=weights)
    ]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "rating"])
    if exclusion == "history":  # with a few late repeats, and a new user
        events = events.drop_duplicates(["user_id", "item_id"])
        events = pd.concat(
            [events, events[:3].assign(timestamp=1000), events[:1].assign(user_id="new", timestamp=999)]
        )
    return events.sample(frac=1, random_state=seed, ignore_index=True)


def make_fixed_model(logits, log_like_probability=None):
    def build_scorer(_):
        def forecast_batch(batch):
            items = batch.log.items.item[batch.options]
            likes = None if log_like_probability is None else log_like_probability[items]
            return Forecast(logits[items], log_like_probability=likes)

        return Scorer(forecast_batch, again=build_scorer)

    return build_scorer


def compute_expected_metrics(events, exclusion, choice_count):
    events = events.sort_values("timestamp", kind="stable", ignore_index=True)
    utilities = pd.Series(UTILITIES, ITEMS["item_id"]).sort_values(ascending=False)
    training_count = len(events) * 8 // 10
    threshold = np.quantile(events["rating"][:training_count], 0.75, method="lower")
    rows = []
    recommended = set()
    for index in np.linspace(training_count, len(events) - 1, choice_count).astype(int):
        event = events.iloc[index]
        past = events[:index][lambda frame, event=event: frame["user_id"] == event["user_id"]]
        if exclusion == "basket":
            past = past[past["timestamp"] == event["timestamp"]]
        ranking = utilities if exclusion == "none" else utilities.drop(past["item_id"])
        if event["item_id"] in ranking:
            rank = list(ranking.index).index(event["item_id"]) + 1
            loss = logsumexp(ranking) - ranking[event["item_id"]]
            rows.append((rank, loss, np.log(len(ranking)), event["rating"] >= threshold))
            recommended.update(ranking.index[:10])
        else:
            rows.append((np.inf, *[np.log(len(ranking) + 1)] * 2, event["rating"] >= threshold))
    rank, loss, random_loss, is_liked = map(np.array, zip(*rows, strict=True))
    gains = (rank <= 10) / np.log2(rank + 1)
    return {
        "ndcg_10": gains.mean(),
        "hit_rate_10": np.mean(rank <= 10),
        "mrr": np.mean(1 / rank),
        "pseudo_r2": 1 - loss.sum() / random_loss.sum(),
        "liked_ndcg_10": gains[is_liked].mean(),
        "coverage": len(recommended) / ITEM_COUNT,
    }


def get_values(holdout, name):
    return {metric: estimate.value for metric, estimate in holdout.metrics[name].items()}


@pytest.mark.parametrize("exclusion", ["history", "basket", "none"])
def test_metrics_match_a_direct_computation(exclusion):
    events = make_events(exclusion)
    split = TimeSplit.from_log(read_log(events, ITEMS), max_choices=45)
    holdout = compare_on_holdout(split, {"fixed": make_fixed_model(UTILITIES)})
    assert split.held_out.exclusion == exclusion
    assert holdout.is_excluded.any() == (exclusion == "history")
    assert get_values(holdout, "fixed") == pytest.approx(compute_expected_metrics(events, exclusion, 45))


@given(higher_count=st.integers(0, 12), tied_count=st.integers(1, 5))
def test_tied_metrics_are_means_over_every_order(higher_count, tied_count):
    ranks = np.array([higher_count + 1 + order.index(0) for order in permutations(range(tied_count))])
    outcomes = Outcomes(*np.array([[0.0], [higher_count], [tied_count], [0], [0], [0]]))
    assert outcomes.compute_ndcg(10) == pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)))
    assert outcomes.compute_reciprocal_rank() == pytest.approx(np.mean(1 / ranks))


def test_constant_and_nan_logits_gain_nothing():
    split = TimeSplit.from_log(read_log(make_events("none"), ITEMS))
    holdout = compare_on_holdout(split, {"random": "random", "nan": make_fixed_model(UTILITIES * np.nan)})
    random, nan = (get_values(holdout, name) for name in ("random", "nan"))
    assert (random["hit_rate_10"], random["coverage"]) == pytest.approx((10 / ITEM_COUNT, 10 / ITEM_COUNT))
    assert (nan["hit_rate_10"], nan["ndcg_10"], nan["mrr"], nan["coverage"]) == (0, 0, 0, 0)


def test_the_value_order_changes_ranks_and_not_probabilities():
    split = TimeSplit.from_log(read_log(make_events("basket"), ITEMS))
    likes = -np.arange(ITEM_COUNT) / 10
    models = {"both": make_fixed_model(UTILITIES, likes), "sum": make_fixed_model(UTILITIES + likes)}
    by_value = compare_on_holdout(split, models, order_by="value")
    by_probability = get_values(compare_on_holdout(split, models), "both")
    expected = get_values(by_value, "sum") | {"pseudo_r2": by_probability["pseudo_r2"]}
    assert get_values(by_value, "both") == pytest.approx(expected)
    assert expected["mrr"] != pytest.approx(by_probability["mrr"])


def test_intervals_are_clustered_by_user_and_differences_are_paired():
    # Each user repeats one item, so 40 users are 40 observations however many choices they make.
    users = np.tile(np.arange(40), 50)
    events = pd.DataFrame({"user_id": users, "item_id": ITEMS["item_id"].to_numpy()[users % 20]})
    split = TimeSplit.from_log(read_log(events, ITEMS), alternatives="all")
    logits = -np.arange(ITEM_COUNT, dtype=float)
    holdout = compare_on_holdout(split, {"a": make_fixed_model(logits), "b": make_fixed_model(2 * logits)})
    margin = 1.96 * np.sqrt(0.25 / 40)
    assert holdout.metrics["a"]["hit_rate_10"].interval == pytest.approx(
        (0.5 - margin, 0.5 + margin), abs=0.03
    )
    assert holdout.compute_difference("a", "b", "ndcg_10").interval == (0, 0)
    assert holdout.compute_difference("a", "b", "pseudo_r2").interval[0] > 0


def test_later_events_change_no_fit_and_no_earlier_prediction():
    events = make_events("basket", 240).sort_values("timestamp", kind="stable", ignore_index=True)
    # These ratings arrive after every choice.
    events["rated_at"] = np.where(events.index % 5 == 0, 5000, np.nan)
    changed = events.copy()
    changed.loc[220:, ["item_id", "rating"]] = "i07", 1
    changed.loc[changed["rated_at"].notna(), "rating"] = 5
    names = ["popularity", "nearest-to-last", *RECOMMENDER_BASELINES, "gp-ucb", "learned"]
    models = {name: name for name in names} | {"file": {"beta": 0.5}}
    logs = [read_log(frame, ITEMS) for frame in (events, changed)]
    first, second = (compare_on_holdout(TimeSplit.from_log(log), models) for log in logs)
    assert first.parameters == second.parameters
    is_earlier = logs[0].row[first.events] < 220
    assert is_earlier.sum() == 28
    for name in models:
        before, after = (holdout.outcomes[name].log_probability for holdout in (first, second))
        np.testing.assert_allclose(before[is_earlier], after[is_earlier], atol=1e-5, err_msg=name)
        assert not np.allclose(before, after)


def test_after_keeps_a_serving_models_training_events_out_of_the_holdout():
    log = read_log(make_events("basket"), ITEMS)
    split = TimeSplit.from_log(log, after=94)
    assert sorted(set(log.time[split.held_out.events])) == [95, 96, 97, 98, 99]
    with pytest.raises(InputError, match="400 earlier events and 0 later"):
        TimeSplit.from_log(log, after=99)


def test_recommender_scores_match_dense_matrices():
    events = make_events("basket", 200).sort_values("timestamp", kind="stable", ignore_index=True)
    log = read_log(events, ITEMS)
    order = sort_by_time(log)
    stream = ChoiceStream(Trials(log))
    items = np.arange(ITEM_COUNT)
    for rank in (0, 1, 57, 130, 199):
        event = order[rank]
        earlier = order[:rank]
        one_hot = np.eye(ITEM_COUNT)[log.item[earlier]]
        popularity = 0.5 ** (np.arange(rank)[::-1] / 30) @ one_hot
        own = one_hot[log.user[earlier] == log.user[event]]
        query = 0.9 ** np.arange(len(own))[::-1] @ own
        recency = np.zeros((len(log.users), ITEM_COUNT))
        for index in reversed(range(rank)):  # a user's first choice of an item is written last
            recency[log.user[earlier[index]], log.item[earlier[index]]] = 2 ** ((index - rank) / 50)
        degrees = (recency > 0).sum(axis=0)
        knn = query / np.sqrt(1 + degrees) @ (recency > 0).T @ recency / np.sqrt(3 + degrees)
        settings = {"half_life": 30, "decay": 0.9, "alpha": 0.5, "recency_rate": 1 / 50}
        assert score_recent_popularity(stream, event, items, settings) == pytest.approx(popularity)
        assert score_personal_frequency(stream, event, items, settings) == pytest.approx(query)
        assert score_item_knn(stream, event, items, settings) == pytest.approx(knn)


def test_a_large_catalogue_takes_bounded_memory_and_gives_calibrated_probabilities():
    item_count = 100_000
    rng = np.random.default_rng(0)
    events = pd.DataFrame({"user_id": np.arange(300) % 2, "item_id": rng.zipf(1.2, 300) % item_count})
    split = TimeSplit.from_log(read_log(events, pd.DataFrame({"item_id": np.arange(item_count)})))
    estimator = replace(
        RECOMMENDER_BASELINES["item-knn"],
        build_grid=lambda _: {"decay": [0.8], "alpha": [0.5], "recency_rate": [0]},
    )
    tracemalloc.start()
    try:
        holdout = compare_on_holdout(split, {"item-knn": estimator}, workers=Workers(jobs=1))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert holdout.catalogue_size == item_count
    assert holdout.metrics["item-knn"]["pseudo_r2"].value > 0.1
    assert peak_bytes < 8 * holdout.choice_count * item_count  # one dense array of all scores


def test_bias_predicts_the_ratings_of_a_time_split():
    events = make_events("basket")
    events["rating"] = events["user_id"].str[1:].astype(int) % 5 + events["rating"] / 10
    log = read_log(events, ITEMS)
    holdout = compare_on_holdout(TimeSplit.from_log(log), {"bias": "bias"})
    errors = holdout.outcomes["bias"].rating - log.rating[holdout.events]
    assert np.median(np.abs(errors)) < 0.3
