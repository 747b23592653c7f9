"""A cached user state that is extended by new events equals the state computed from the whole log."""

import numpy as np
import pytest
from pytest import approx

from explorank.data.records import Event, encode_event_id, encode_record
from explorank.models import window
from explorank.models.learned.signal_terms import list_signal_terms
from explorank.models.predictor import Predictor
from explorank.service.engine import user_state
from explorank.service.stores.interface import AppendRequest
from tests import learned_fixtures
from tests.learned_fixtures import FEATURES, START_TIME

ITEM_COUNT = 40
PAPERS_MODEL = {"features": FEATURES, "feature_scale": 1, "prior_mean": 3, "prior_variance": 1, "tau": 1}
PAPERS_MODEL |= {"noise_variance": 0.5, "length_scale": 2}
SIGNALS = {
    "target_event": "purchase",
    "event_types": ["view", "purchase"],
    "event_shares": [0.5, 0.5],
    "user": {
        "features": ["age"],
        "knots": [[0, 90]],
        "means": [0.5],
        "tables": {"repeats": {"weights": [[2]]}},
    },
}
OPERATION_WEIGHTS = {
    "rating": 12,
    "unrated choice": 3,
    "inline item": 2,
    "batch": 2,
    "late rating": 1,
    "earlier timestamp": 1,
    "future rating time": 0.3,
    "dislike": 1,
    "features": 1,
    "item change": 1,
    "correction": 0.5,
    "deletion": 0.5,
    "retry": 0.5,
}


def build_model_file(name):
    if name == "learned":
        terms = [*learned_fixtures.TERMS, *learned_fixtures.STREAMING_TERMS, *list_signal_terms(SIGNALS)]
        contexts = [*learned_fixtures.CONTEXTS, *learned_fixtures.STREAMING_CONTEXTS]
        file = learned_fixtures.make_streaming_model_file(terms, contexts)
        file["learned"]["signals"] = SIGNALS
        return file
    extra_fields = {
        "gp": {"offset_variance": 0.2},
        "bmt": {"learner": "bmt", "stickiness": 1, "novelty_bonus": 1, "distance_cost": 0.1},
        "kalman": {"learner": "kalman", "drift_variance": 0.05, "mean_reversion": 0.02},
    }
    return PAPERS_MODEL | extra_fields[name]


class RandomUser:
    """Sends a seeded sequence of every kind of request that changes the state of the user `u`."""

    def __init__(self, api, seed):
        self.api = api
        self.rng = np.random.default_rng(seed)
        self.time = START_TIME
        self.event_count = 0
        self.sent_bodies = []
        self.unrated_bodies = []
        self.put_items(range(ITEM_COUNT))

    def put_items(self, indices):
        features = {f"i{index:03}": self.draw_features() for index in indices}
        self.api.put_items(features, category=f"c{self.rng.integers(2)}")

    def draw_features(self):
        return (self.rng.uniform(0, 5, 4) + np.array([0, 0, 0, 100])).tolist()

    def build_body(self, **fields):
        self.time += int(self.rng.choice([0, 30, 900]))
        self.event_count += 1
        return {
            "user_id": "u",
            "event_id": f"e{self.event_count}",
            "item_id": f"i{self.rng.integers(ITEM_COUNT):03}",
            "rating": int(self.rng.integers(1, 6)),
            "timestamp": self.time,
            "event_type": str(self.rng.choice(["view", "purchase"])),
            **fields,
        }

    def post_events(self, *bodies):
        self.api.request_json("POST", "/v1/ratings/batch", {"ratings": bodies})

    def post_batch(self, size):
        bodies = [self.build_body() for _ in range(size)]
        self.sent_bodies += bodies
        self.post_events(*bodies)

    def send_request(self):
        weights = np.array([*OPERATION_WEIGHTS.values()])
        operation = self.rng.choice([*OPERATION_WEIGHTS], p=weights / weights.sum())
        match operation:
            case "unrated choice":
                self.unrated_bodies.append(self.build_body(rating=None))
                self.post_events(self.unrated_bodies[-1])
            case "inline item":
                features = dict(zip(FEATURES, self.draw_features(), strict=True))
                self.post_events(self.build_body(item_id=f"new{self.event_count}", features=features))
            case "batch":
                self.post_batch(int(self.rng.integers(2, 16)))
            case "late rating" if self.unrated_bodies:
                self.post_events(self.unrated_bodies.pop() | {"rating": 5, "rated_at": self.time})
            case "earlier timestamp":
                self.post_events(self.build_body(timestamp=self.time - 2000))
            case "future rating time":
                self.post_events(self.build_body(rated_at=self.time + 2000))
            case "dislike":
                self.post_events(self.build_body(event_type="dislike", rating=None))
            case "features":
                self.api.request_json("PUT", "/v1/users/u", {"features": {"age": self.rng.uniform(0, 90)}})
            case "item change":
                self.put_items([self.rng.integers(ITEM_COUNT)])
            case "correction" | "deletion" if self.sent_bodies:
                event = {"user_id": "u", "event_id": self.sent_bodies.pop()["event_id"]}
                if operation == "correction":
                    self.api.request_json("PATCH", "/v1/ratings", event | {"rating": 2.5})
                else:
                    assert self.api.delete("/v1/ratings", params=event).is_success
            case "retry" if self.sent_bodies:
                self.post_events(self.sent_bodies[-1])
            case _:
                self.post_batch(1)
        return operation


def summarise_ranking(api, time, **fields):
    """Return the exact values and the floats of an explained ranking."""
    ranking = api.post_rank(timestamp=time, explain=True, **fields)
    options = sorted(ranking["options"], key=lambda option: option["item_id"])
    exact = [ranking[name] for name in ("version", "ratings_used", "history_truncated")]
    exact += [(option["item_id"], option["tried"]) for option in options]
    floats = [option[name] for option in options for name in ("mean", "sd", "probability")]
    for option in options:
        contributions = option["explanation"]["ratings"]
        effects = [abs(contribution["effect"]) for contribution in contributions] + [0, 0]
        floats.append(effects[0])
        if effects[0] > effects[1] + 1e-4:  # rounding decides the order of tied contributions
            exact.append(contributions[0]["event_id"])
        floats += option["explanation"].get("terms", {}).values()
    return exact, floats


@pytest.fixture
def extension_calls(monkeypatch):
    """The arguments of each call of `Predictor.extend_user_state`."""
    calls = []
    extend_user_state = Predictor.extend_user_state
    monkeypatch.setattr(
        Predictor, "extend_user_state", lambda *args: calls.append(args) or extend_user_state(*args)
    )
    return calls


@pytest.mark.parametrize("model_name", ["gp", "bmt", "kalman", "learned"])
def test_extended_state_equals_the_full_computation(
    start_worker, store_settings, monkeypatch, extension_calls, model_name
):
    for name, value in {"MAX_POINTS": 30, "RETAINED_POINTS": 24, "SMALL_POINT_COUNT": 8}.items():
        monkeypatch.setattr(window, name, value)
    monkeypatch.setattr("explorank.models.learners.gp.SMALL_POINT_COUNT", 8)
    monkeypatch.setattr("explorank.models.learners.banded_triangle._BAND_ROWS", 7)
    monkeypatch.setattr("explorank.models.learned.chooser.MAX_PAST_CHOICES", 170)
    api, uncached_api = start_worker(), start_worker(cache_mb=0)
    api.put_model(**build_model_file(model_name))
    user = RandomUser(api, seed=[len(model_name), bool(store_settings.redis_url)])
    for step in range(60):
        if step == 25:
            user.post_batch(130)  # beyond the windows of `learned`
        if step == 54:
            api.request_json("DELETE", "/v1/users/u")
            user.sent_bodies = []
            user.unrated_bodies = []
        operation = user.send_request()
        uncached_api.service.get_shared_state().refresh_state(force=True)
        fields = {"exclude_tried": step % 5 == 0}
        exact, floats = summarise_ranking(api, user.time, **fields)
        expected_exact, expected_floats = summarise_ranking(uncached_api, user.time, **fields)
        assert exact == expected_exact, (step, operation)
        tolerance = 1e-5 if model_name == "learned" else 1e-9
        np.testing.assert_allclose(floats, expected_floats, atol=tolerance, err_msg=f"{step}: {operation}")
    assert not uncached_api.service.user_cache
    assert len(extension_calls) > 20


def record_decoded_counts(monkeypatch):
    """Returns a list that receives the number of records in each later call of `decode_events`."""
    record_counts = []
    decode_events = user_state.decode_events
    monkeypatch.setattr(
        user_state,
        "decode_events",
        lambda records: record_counts.append(len(records)) or decode_events(records),
    )
    return record_counts


def test_only_the_new_event_is_read_and_decoded(line_api, monkeypatch, extension_calls):
    line_api.request_json(
        "POST", "/v1/ratings/batch", {"ratings": [{"user_id": "u", "item_id": "a", "rating": 5}] * 600}
    )
    line_api.post_rank()
    record_counts = record_decoded_counts(monkeypatch)
    line_api.post_rating("a", 1)
    assert line_api.get_option_values("mean")["a"] == approx(3 + (600 * 2 - 2) / 602)
    assert (record_counts, len(extension_calls)) == ([1], 1)


def test_explained_ratings_extend_the_cached_state(line_api, monkeypatch):
    rating = {"user_id": "u", "item_id": "a", "rating": 5}
    line_api.request_json("POST", "/v1/ratings/batch", {"ratings": [rating] * 600})
    line_api.post_rank()
    record_counts = record_decoded_counts(monkeypatch)
    batch = {"ratings": [rating | {"rating": 1, "explain": True, "event_id": name} for name in "xyz"]}
    expected_means = [3 + (600 * 2 - 2 * count) / (601 + count) for count in range(4)]
    for _ in range(2):  # a retry explains versions that are older than the cached one
        results = line_api.request_json("POST", "/v1/ratings/batch", batch)["results"]
        assert [result["before"]["mean"] for result in results] == approx(expected_means[:-1])
        assert [result["after"]["mean"] for result in results] == approx(expected_means[1:])
    assert record_counts[:4] == [1, 1, 1, 600]
    assert line_api.get_option_values("mean")["a"] == approx(expected_means[-1])


def test_a_replaced_log_is_not_mistaken_for_an_extension(line_api):
    """As after a failover that lost writes: no erasure is published, and the cached last event recurs."""
    store = line_api.service.store
    version = line_api.service.get_shared_state().catalogue.get_version("a")

    def replace_log(ratings):
        events = [
            Event(encode_event_id(f"e{n}"), "a", n, rating, version) for n, rating in enumerate(ratings)
        ]
        store.erase_user("u")
        store.append_events([AppendRequest("u", [*map(encode_record, events)])])

    replace_log([5, 5])
    assert line_api.get_option_values("mean")["a"] == approx(3 + 4 / 3)
    replace_log([1, 5, 3])
    assert line_api.get_option_values("mean")["a"] == approx(3)
