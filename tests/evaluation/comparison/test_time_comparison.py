import json

import numpy as np
import pandas as pd
import pytest

from explorank.evaluation import CitySettings, evaluate, fit_model, read_log, simulate_city
from explorank.evaluation.fitting.training import Forecast, Scorer
from explorank.models import InputError
from tests.traffic import run_command

BASELINES = ["recent-popularity", "item-knn", "personal-frequency"]
EVENTS = pd.DataFrame({"user_id": list("uvuvuvuvuw"), "item_id": list("abbcadcabc")})


@pytest.fixture(scope="module")
def city():
    return simulate_city(CitySettings(users=40, items=15, markets=2, unrated=0.2))


def test_the_table_the_json_and_the_trials_agree(city, tmp_path):
    city.events.to_csv(tmp_path / "events.csv", index=False)
    city.items.to_csv(tmp_path / "items.csv", index=False)
    command = "evaluate", tmp_path, "--split=time", "--by=market", "--model=gp-ucb", "--model=item-knn"
    result = json.loads(run_command(*command, "--json", "--trials", tmp_path / "trials.csv"))
    output = run_command(*command)
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert result["time_split"]["training_events"] == len(city.events) * 8 // 10
    assert result["choices"] + sum(result["unscored"].values()) == len(city.events)
    assert result["choices"] == sum(group["choices"] for group in result["groups"])
    assert trials["options"].max() <= 15  # the items of one market
    for model in result["models"]:
        assert model["held_out"]
        assert model["hit_rate_10"] == pytest.approx(model["top_10"])
        for metric in ("ndcg_10", "hit_rate_10", "mrr", "coverage", "pseudo_r2", "liked_ndcg_10"):
            low, high = model["intervals"][metric]
            assert low <= model[metric] <= high
            assert f"{model[metric]:z.3f} ±{(high - low) / 2:.3f}" in output
        own_trials = trials[trials["model"] == model["name"]]
        assert own_trials["log_probability"].sum() == pytest.approx(model["log_likelihood"])
    (pair,) = result["differences"]
    ndcg = {model["name"]: model["ndcg_10"] for model in result["models"]}
    assert pair["ndcg_10_difference"] == pytest.approx(ndcg[pair["model"]] - ndcg[pair["other"]])


@pytest.mark.parametrize(
    "events",
    [
        EVENTS,
        EVENTS[:2],
        EVENTS.assign(user_id="u", rating=3, timestamp=0),
        EVENTS.assign(user_id=range(10), rating=range(10)),
        EVENTS.assign(episode=[1] * 6 + [2] * 4, timestamp=[1, 1, 2, 2, 3, 3, 1, 1, 2, 1]),
    ],
    ids=["no times or ratings", "two events", "one user and time", "first choices only", "episodes"],
)
def test_the_default_models_score_a_tiny_log(events):
    items = pd.DataFrame({"item_id": list("abcde"), "x": range(5)})
    result = evaluate(read_log(events, items), split="time")
    assert {*BASELINES, "learned"} < set(result.table.index)
    assert np.isfinite(result.table[["ndcg_10", "hit_rate_10", "mrr", "coverage", "pseudo_r2"]]).all(
        axis=None
    )


def test_each_baseline_wins_on_the_behaviour_that_it_models():
    rng = np.random.default_rng(0)
    user = np.tile(np.arange(40), 10)
    step = np.arange(400) // 40
    choices = {
        "recent-popularity": (np.arange(400), np.arange(400) // 25),  # new users follow a trend
        "item-knn": (user, 20 * (user % 5) + np.argsort(rng.random((40, 12)), axis=1)[user, step]),
        "personal-frequency": (user, rng.integers(100, size=(40, 2))[user, rng.integers(2, size=400)]),
    }
    for name, (user_ids, item_ids) in choices.items():
        events = pd.DataFrame({"user_id": user_ids, "item_id": item_ids})
        log = read_log(events, pd.DataFrame({"item_id": range(100)}))
        table = evaluate(log, BASELINES, split="time").table
        assert table["ndcg_10"].idxmax() == name
        assert table.loc[name, "pseudo_r2"] > 0.2


def test_the_baselines_also_support_a_split_by_users(city):
    result = evaluate(city.log(), ["personal-frequency"], folds=2)
    assert result["personal-frequency"].pseudo_r2 > 0
    assert "ndcg_10" not in result.table


def test_slates_are_not_the_default_alternatives_and_an_experiments_sets_are():
    events = EVENTS.assign(
        rating=range(10), choice_set=[json.dumps([item, "e"]) for item in EVENTS["item_id"]]
    )
    with_trial_ids = events.assign(decision_id=range(10))
    export = with_trial_ids.assign(propensity=1.0)
    for frame, expected in ((events, "logged"), (with_trial_ids, "logged"), (export, "all")):
        log = read_log(frame)
        assert fit_model(log, "bmt-ucb").alternatives == expected
        for split in ("users", "time"):
            assert evaluate(log, ["random"], split=split).alternatives == expected
    assert evaluate(read_log(export), ["random"], alternatives="logged").alternatives == "logged"


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (EVENTS, {"split": "date"}, "split must be users or time, got 'date'"),
        (EVENTS, {"folds": 2}, "remove --preset, --fit, --folds"),
        (EVENTS, {"alternatives": "average"}, "got average"),
        (EVENTS, {"order_by": "rating"}, "order_by must be .* got 'rating'"),
        (EVENTS, {"split": "users", "order_by": "value"}, "requires --split time"),
        (EVENTS, {"models": [lambda _: Scorer(lambda _: Forecast(np.zeros(1)))]}, "requires Scorer.again"),
        (EVENTS[:1], {}, "got 0 earlier events"),
        (EVENTS.assign(forced=EVENTS.index >= 8), {}, "none of the last 2 events"),
    ],
)
def test_invalid_arguments_are_rejected(events, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(read_log(events), **{"split": "time", "models": ["random"], **options})
