"""What a fitted model recommends, on a simulated log with genres, sequels and ratings that ignore both."""

import numpy as np
import pandas as pd
import pytest

from explorank.evaluation import Workers, read_log
from explorank.models import Model, complete
from explorank.models.candidates import Candidates, History, ItemArrays
from explorank.models.keys import hash_ids
from explorank.models.model_file import COLD_START_MODEL, validate_model_file
from explorank.models.policies import POLICIES
from explorank.models.population import encode_delta
from explorank.models.predictor import Predictor
from explorank.training.estimators.interface import Training
from explorank.training.learned.estimator import LearnedEstimator
from explorank.training.replay.partitions import LocalPartitions
from explorank.training.replay.trials import Trials

ITEM_COUNT = 400
GENRES = np.arange(ITEM_COUNT) % 8
SEQUELS = np.random.default_rng(1).permutation(ITEM_COUNT)
FEATURE_NAMES = [f"genre_{genre}" for genre in range(8)]
ITEM_IDS = [str(item) for item in range(ITEM_COUNT)]
TABLE = ItemArrays(np.array(ITEM_IDS, object), hash_ids(ITEM_IDS), np.eye(8)[GENRES])


@pytest.fixture(scope="module")
def predictor():
    rng = np.random.default_rng(0)
    rows = []
    for user in range(300):
        weights = np.where(user % 8 == GENRES, 8, 1) / (np.arange(ITEM_COUNT) + 20)
        item = rng.integers(ITEM_COUNT)
        for step in range(8):
            item = SEQUELS[item] if rng.random() < 0.3 else rng.choice(ITEM_COUNT, p=weights / weights.sum())
            rows.append((user, item, rng.integers(4, 11), 1.7e9 + user * 1000 + step * 5000))
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "rating", "timestamp"])
    trials = Trials(
        read_log(events, pd.DataFrame(TABLE.features, columns=FEATURE_NAMES).assign(item_id=ITEM_IDS))
    )
    workers = Workers(jobs=1)
    model, _ = LearnedEstimator().fit_model(
        Training.from_all_users(trials, workers), LocalPartitions(trials, workers)
    )
    return Predictor(Model(**validate_model_file(model.to_file())))


def select_top_ten(predictor, chosen, rating=np.nan, *, population=None, order_by=None):
    candidates = Candidates.from_table(predictor.model, TABLE)
    history = History(candidates.take(np.array(chosen, int)), np.full(len(chosen), float(rating)))
    untried = np.setdiff1d(np.arange(ITEM_COUNT), chosen)
    prediction = predictor.predict(
        predictor.build_user_state(history), candidates.take(untried), population=population
    )
    return untried[POLICIES["ucb"].select_slate(prediction, size=10, order_by=order_by).indices]


def test_the_sequel_of_the_last_choice_is_recommended(predictor):
    assert np.mean([SEQUELS[item] in select_top_ten(predictor, [item]) for item in range(30)]) > 0.8


def test_a_transition_that_arrives_after_the_fit_is_recommended(predictor):
    population = predictor.population.apply_delta(encode_delta("399", ["398"]) * 5)
    assert 399 not in select_top_ten(predictor, [398])
    assert 399 in select_top_ten(predictor, [398], population=population)


@pytest.mark.parametrize("genre", range(3))
def test_a_genre_is_recommended_only_to_a_user_who_rates_it_highly(predictor, genre):
    def count_genre(rating, order_by=None):
        top_ten = select_top_ten(predictor, range(genre, 48, 8), rating, order_by=order_by)
        return np.sum(GENRES[top_ten] == genre)

    assert count_genre(10) >= 4
    assert count_genre(1) <= count_genre(10) / 3
    assert count_genre(1) < count_genre(1, "probability")


def test_the_cold_start_model_follows_popularity_and_one_rating():
    predictor = Predictor(complete(COLD_START_MODEL, FEATURE_NAMES, TABLE.features))
    delta = b"".join(encode_delta(str(item), []) * (20 - item) for item in range(16))
    population = predictor.population.apply_delta(delta)
    assert select_top_ten(predictor, [], population=population).tolist() == list(range(10))
    assert select_top_ten(predictor, [21], 5, population=population)[0] == 5
    assert 5 not in select_top_ten(predictor, [21], 1, population=population)
