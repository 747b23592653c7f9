from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from explorank.data.logs.reader import read_log
from explorank.evaluation import evaluate
from explorank.models import Model
from explorank.models.candidates import Candidates, History, ItemArrays
from explorank.models.keys import hash_ids
from explorank.models.model_file import COLD_START_MODEL, validate_model_file
from explorank.models.population import encode_delta
from explorank.models.predictor import Predictor
from explorank.training.fit import replay_log
from explorank.training.learned.population import PopulationReplay
from explorank.training.replay.trials import Trials
from tests import learned_fixtures
from tests.learned_fixtures import rebuild_popularity

ITEMS = learned_fixtures.make_catalogue()
ITEM_TABLE = ItemArrays(
    ids=ITEMS["item_id"].to_numpy(object),
    keys=hash_ids(list(ITEMS["item_id"])),
    features=ITEMS[learned_fixtures.FEATURES].to_numpy(float),
    prior_means=ITEMS["prior_mean"].to_numpy(float),
    categories=ITEMS["category"].to_numpy(object, na_value=None),
)


def compute_served_log_probability(model, events, event):
    """log p(chosen) in a service, which rebuilds popularity every period from earlier events only."""
    earlier = events[events["timestamp"] < event.timestamp]
    for hour in range(int(learned_fixtures.START_TIME // 3600), int(event.timestamp // 3600) + 1, 3):
        model = rebuild_popularity(model, list(earlier["item_id"]), earlier["timestamp"], hour * 3600 + 1)
    model = rebuild_popularity(model, list(earlier["item_id"]), earlier["timestamp"], event.timestamp)
    past = events[(events["user_id"] == event.user_id) & (events.index < event.Index)]
    ratings = past["rating"].mask(past["rated_at"] >= event.timestamp).to_numpy()
    rows = pd.Index(ITEMS["item_id"]).get_indexer(past["item_id"])
    predictor = Predictor(model)
    candidates = Candidates.from_table(model, ITEM_TABLE)
    state = predictor.build_user_state(History(candidates.take(rows), ratings))
    return predictor.predict(state, candidates).log_probability[int(event.item_id[1:])]


def test_replay_matches_serving():
    events = learned_fixtures.make_events(ITEMS, [1, 2, 7, 7, 40, 200])
    model = learned_fixtures.make_model()
    replayed = replay_log(read_log(events, ITEMS), model)
    checked = events[np.isfinite(replayed) & ((events.index < 57) | (events.index % 5 == 0))]
    expected = [compute_served_log_probability(model, events, event) for event in checked.itertuples()]
    assert len(expected) > 80
    assert np.std(expected) > 0.5
    np.testing.assert_allclose(replayed[checked.index], expected, atol=5e-5)


@pytest.mark.parametrize("seed", range(3))
def test_changing_later_events_never_changes_an_earlier_prediction(seed):
    events = learned_fixtures.make_events(ITEMS, [30, 30, 12], seed)
    model = learned_fixtures.make_model()
    events["episode"] = np.where(
        events["timestamp"] < learned_fixtures.START_TIME + 15_000, "9", "10"
    )  # "10" sorts first
    later = events["timestamp"] > learned_fixtures.START_TIME + 9000 * (seed + 1)
    changed = events.assign(
        item_id=events["item_id"].mask(later, "i007"), rating=events["rating"].mask(later, 1.0)
    )
    log = read_log(events, ITEMS)
    before = replay_log(log, model)
    after = replay_log(read_log(changed, ITEMS), model)
    same = ~later.to_numpy()[log.row]
    np.testing.assert_allclose(before[same], after[same], atol=1e-6)
    assert np.nanmax(np.abs(before - after)[~same]) > 0.1


def test_behaviour_statistics_span_episodes_and_the_window_does_not():
    events = learned_fixtures.make_events(ITEMS, [40]).assign(
        episode=np.repeat(["a", "b"], 20), rated_at=np.nan
    )
    without_repeats = events.assign(
        item_id=events["item_id"].mask(events["episode"] == "a", ITEMS["item_id"])
    )

    def replay_second_episode(log, contexts):
        model = learned_fixtures.make_model(terms=["tried", "distance_from_last"], contexts=contexts)
        return replay_log(read_log(log, ITEMS), model)[21:]

    window = ["constant", "mean_rating"]
    behaviour = ["constant", "staying"]
    np.testing.assert_allclose(
        replay_second_episode(events, window), replay_second_episode(without_repeats, window)
    )
    assert not np.allclose(
        replay_second_episode(events, behaviour), replay_second_episode(without_repeats, behaviour)
    )


def make_cold_start_file():
    file = learned_fixtures.make_model_file()
    del file["learned"]
    return file | COLD_START_MODEL


@pytest.mark.parametrize("make_file", [learned_fixtures.make_streaming_model_file, make_cold_start_file])
def test_replay_matches_serving_with_streamed_statistics(make_file):
    events = learned_fixtures.make_events(ITEMS, [1, 2, 7, 40, 500]).drop(columns="rated_at")
    events["timestamp"] = events["timestamp"] // 200 * 200 + 200  # forms baskets
    model = Model(**validate_model_file(make_file()))
    replayed = replay_log(read_log(events, ITEMS), model)
    predictor = Predictor(model)
    candidates = Candidates.from_table(model, ITEM_TABLE)
    population = predictor.population
    served = {}
    for event in events.sort_values("timestamp", kind="stable").itertuples():
        past = events[: event.Index]
        past = past[past["user_id"] == event.user_id]
        if len(past) and (event.Index < 60 or event.Index % 10 == 0):
            rows = past["item_id"].str[1:].to_numpy(int)
            history = History(
                candidates.take(rows), past["rating"].to_numpy(), times=past["timestamp"].to_numpy()
            )
            prediction = predictor.predict(
                predictor.build_user_state(history), candidates, time=event.timestamp, population=population
            )
            served[event.Index] = prediction.log_probability[int(event.item_id[1:])]
        population = population.apply_delta(encode_delta(event.item_id, list(past["item_id"])))
    assert np.std(list(served.values())) > 0.3
    np.testing.assert_allclose(replayed[list(served)], list(served.values()), atol=5e-5)


def test_population_statistics_of_a_fit_use_only_earlier_choices():
    log = read_log(learned_fixtures.make_events(ITEMS, [40] * 60), ITEMS)
    cutoff = learned_fixtures.START_TIME + 28_000
    changed = replace(log, item=np.where(log.time >= cutoff, 0, log.item))
    items = np.arange(len(ITEMS))

    def read_statistics(source, events):
        replay = PopulationReplay.from_trials(Trials(source))
        view = replay.select_events(events)
        slots = replay.item_slots[items]
        rows = [np.concatenate(view.list_transition_rows(index, slots)) for index in range(len(events))]
        return view.get_embeddings(items[None]), view.get_item_statistics(slots[None]), np.concatenate(rows)

    earlier = np.flatnonzero(log.time < cutoff)[::20]
    for first, second in zip(read_statistics(log, earlier), read_statistics(changed, earlier), strict=True):
        assert first.any()
        np.testing.assert_allclose(first, second, rtol=1e-6)
    last = log.time.argmax(keepdims=True)
    assert read_statistics(changed, last)[1][2, 0, 0] > read_statistics(log, last)[1][2, 0, 0] + 1


@pytest.mark.parametrize("alternatives", ["all", "unrated", "average", 5])
def test_a_model_file_is_scored_under_all_alternatives(alternatives):
    log = read_log(learned_fixtures.make_events(ITEMS, [12, 9, 3]), ITEMS)
    zero_weights = learned_fixtures.make_model_file(types=1)
    for name in ("weights", "type_weights"):
        zero_weights["learned"][name] = (0 * np.array(zero_weights["learned"][name])).tolist()
    result = evaluate(
        log,
        {"uniform": zero_weights, "random weights": learned_fixtures.make_model_file()},
        alternatives=alternatives,
    )
    assert result["uniform"].pseudo_r2 == pytest.approx(0, abs=1e-12)
    assert 1e-3 < abs(result["random weights"].pseudo_r2) < 10
