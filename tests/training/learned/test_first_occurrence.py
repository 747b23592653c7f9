import numpy as np
import pandas as pd
import pytest

from explorank.evaluation import evaluate, fit_model, read_log
from explorank.training.learned.first_occurrence import FirstOccurrenceBias, detect_first_occurrence_bias
from explorank.training.replay.trials import Trials
from tests.learned_fixtures import START_TIME

ITEMS = pd.DataFrame({"item_id": np.arange(1500), "a": np.random.default_rng(1).normal(size=1500)})


def simulate_choices(user_count, choices_per_user, probabilities=None):
    """Independent draws from `ITEMS`."""
    rng = np.random.default_rng(0)
    count = user_count * choices_per_user
    events = {
        "user_id": np.repeat(np.arange(user_count), choices_per_user),
        "item_id": rng.choice(1500, count, p=probabilities),
    }
    events |= {"rating": rng.integers(0, 6, count), "timestamp": START_TIME + rng.uniform(0, 8e6, count)}
    return pd.DataFrame(events)


def select_chosen_items(events):
    return ITEMS[ITEMS["item_id"].isin(events["item_id"])]


EVENTS = simulate_choices(40, 20)


@pytest.mark.parametrize(
    ("events", "items"),
    [
        pytest.param(EVENTS, None, id="no items"),
        pytest.param(EVENTS, select_chosen_items(EVENTS), id="the chosen items"),
        pytest.param(EVENTS.drop(columns="timestamp"), None, id="no times"),
        pytest.param(simulate_choices(2, 300), None, id="so few users that untried means unchosen"),
    ],
)
def test_random_choices_score_zero_in_a_catalogue_built_from_the_log(events, items):
    result = evaluate(read_log(events, items), ["learned"], folds=2)
    assert result["learned"].pseudo_r2 == pytest.approx(0, abs=0.01)


def test_a_model_fitted_to_random_choices_does_not_favour_unchosen_items():
    model = fit_model(read_log(EVENTS), "learned").model
    assert evaluate(read_log(EVENTS, ITEMS), [model]).models[0].pseudo_r2 == pytest.approx(0, abs=0.003)


def test_repeat_choices_are_still_learned_under_the_correction():
    repeats = (EVENTS.index % 20 > 0) & (EVENTS.index % 3 == 0)
    events = EVENTS.assign(
        timestamp=EVENTS.index % 20, item_id=EVENTS["item_id"].mask(repeats).ffill().astype(int)
    )
    log = read_log(events)
    assert detect_first_occurrence_bias(Trials(log))
    assert evaluate(log, ["learned"], folds=2)["learned"].pseudo_r2 > 0.15


def test_strong_popularity_is_still_learned_under_the_correction():
    weights = np.where(ITEMS["item_id"] < 5, 300, 1)
    events = simulate_choices(40, 20, weights / weights.sum())
    log = read_log(events)
    assert detect_first_occurrence_bias(Trials(log))
    later = read_log(events.assign(timestamp=events["timestamp"] + 1e7), ITEMS)
    model = fit_model(log, "learned").model
    assert model.population
    assert evaluate(later, [model]).models[0].pseudo_r2 > 0.15


def test_bias_is_detected_only_if_the_catalogue_lacks_unchosen_items():
    padded = pd.concat([select_chosen_items(EVENTS), ITEMS[:200]]).drop_duplicates()
    assert detect_first_occurrence_bias(Trials(read_log(EVENTS, padded)))
    assert not detect_first_occurrence_bias(Trials(read_log(EVENTS, ITEMS)))
    assert not detect_first_occurrence_bias(Trials(read_log(simulate_choices(600, 20))))


def test_first_occurrences_are_compared_with_unchosen_items_and_others_with_chosen_items():
    events = pd.DataFrame({"user_id": list("uuvv"), "item_id": list("bcab"), "timestamp": [2, 4, 1, 3]})
    comparable = FirstOccurrenceBias(Trials(read_log(events))).find_comparable(
        np.tile([0, 1, 2], (4, 1)), np.arange(4)
    )
    assert comparable.tolist() == [[0, 1, 1], [0, 0, 1], [1, 1, 1], [1, 1, 0]]
