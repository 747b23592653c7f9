import time
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from tests.reference import textbook

X = np.arange(5.0)[:, None]
EVENT = {"user_id": "u", "item_id": "a", "rating": 5, "event_id": "e"}


def get_means(api):
    return [mean for _, mean in sorted(api.get_option_values("mean").items())]


def compute_expected_means(rated, ratings, options=X):
    return approx(textbook.predict_gp(rated, ratings, options, prior_mean=3, length_scale=1)[0])


@pytest.mark.parametrize(
    "event_id", ["e", "550e8400-e29b-41d4-a716-446655440000", "0" * 32, "auto-" + "f" * 16, "é" * 512]
)
def test_repeated_event_is_counted_once(line_api, event_id):
    responses = [line_api.post("/v1/ratings", json=EVENT | {"event_id": event_id}) for _ in range(2)]
    assert [response.status_code for response in responses] == [201, 200]
    assert [response.json() for response in responses] == [{"event_id": event_id, "version": 1}] * 2
    assert get_means(line_api) == compute_expected_means(X[:1], [5])
    assert (
        line_api.post("/v1/ratings", json=EVENT | {"event_id": event_id, "user_id": "v"}).status_code == 201
    )


def test_write_retried_by_the_store_is_counted_once(line_api, monkeypatch):
    append = line_api.service.store.append_events
    monkeypatch.setattr(
        line_api.service.store, "append_events", lambda writes: append(writes) and append(writes)
    )
    response = line_api.post("/v1/ratings", json={"user_id": "u", "item_id": "a", "rating": 5})
    assert (response.status_code, line_api.post_rank()["version"]) == (201, 1)


@pytest.mark.parametrize("change", [{"rating": 4}, {"item_id": "b"}, {"timestamp": 5}, {"features": [9]}])
def test_event_id_with_other_content_returns_409(line_api, change):
    line_api.request_json("POST", "/v1/ratings", EVENT)
    assert line_api.request_error("POST", "/v1/ratings", EVENT | change, status=409)["field"] == "event_id"
    assert get_means(line_api) == compute_expected_means(X[:1], [5])


@pytest.mark.parametrize("rating", ["NaN", "1e999", "true", '"five"', '"5"', "[5]", "1e31"])
def test_invalid_rating_value_stores_nothing(line_api, rating):
    body = f'{{"user_id": "u", "item_id": "a", "rating": {rating}}}'
    response = line_api.post("/v1/ratings", content=body, headers={"content-type": "application/json"})
    assert response.status_code in (400, 422)
    assert line_api.post_rank()["version"] == 0


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"item_id": "nope"}, "item_id"),
        ({"item_id": "nope", "features": {"y": 1}}, "features"),
        ({"features": {"X": 1}}, "features"),
        ({"user_id": 7}, "user_id"),
        ({"user_id": ""}, "user_id"),
        ({"timestamp": "yesterday"}, "timestamp"),
        ({"timestamp": 1_700_000_000_000}, "timestamp"),
        ({"timestamp": 10, "rated_at": 5}, "rated_at"),
        ({"raiting": 5}, "raiting"),
    ],
)
def test_invalid_field_is_named_and_nothing_is_stored(line_api, change, field):
    assert line_api.request_error("POST", "/v1/ratings", EVENT | change)["field"] == field
    assert list(line_api.service.store.scan_users()) == []
    assert list(line_api.service.get_shared_state().feature_columns) == ["x"]


def test_default_rating_range_is_enforced_with_a_hint(start_worker):
    api = start_worker()
    api.put_items({"a": [0], "b": [1]})
    assert "--rating-range" in api.request_error("POST", "/v1/ratings", EVENT | {"rating": 80})["detail"]
    assert start_worker(rating_range=(0, 100)).post_rating("a", 80)["version"] == 1


def test_explicit_rating_range_applies_under_any_model(line_api, start_worker):
    line_api.put_model(rating_range=[0, 10])
    line_api.put_model(beta=2)
    line_api.post_rating("a", 9)
    api = start_worker(rating_range=(-10, 10))
    api.put_model(prior_mean=0, prior_variance=1, noise_variance=1, tau=1)
    api.post_rating("a", -9)
    assert (
        "between -10 and 10" in api.request_error("POST", "/v1/ratings", EVENT | {"rating": 5000})["detail"]
    )


def test_unrated_choice_after_its_rating_is_a_repeat(line_api):
    assert [line_api.post("/v1/ratings", json=EVENT | {"rating": y}).status_code for y in (5, None)] == [
        201,
        200,
    ]
    assert get_means(line_api) == compute_expected_means(X[:1], [5])


def test_history_is_sorted_by_timestamp(line_api):
    line_api.post_rating("b", 1, timestamp="2026-01-02T00:30:00+01:00")
    line_api.post_rating("a", 5, timestamp="2026-01-01")
    line_api.post_rating("c", 2, timestamp="2026-01-01T23:30:00Z")
    history = line_api.request_json("GET", "/v1/users/u")["ratings"]
    assert [(choice["item_id"], choice["timestamp"]) for choice in history] == [
        ("a", "2026-01-01T00:00:00Z"),
        ("b", "2026-01-01T23:30:00Z"),
        ("c", "2026-01-01T23:30:00Z"),
    ]
    assert get_means(line_api) == compute_expected_means(X[:3], [5, 1, 2])


def test_late_rating_merges_into_one_choice_with_both_times(line_api):
    unrated_choice = EVENT | {"rating": None, "timestamp": 100, "item_id": "new", "features": [0.5]}
    line_api.request_json("POST", "/v1/ratings", unrated_choice)
    assert get_means(line_api) == [3] * 5
    line_api.post_rating("b", 2, timestamp=200)
    rating = {"user_id": "u", "item_id": "new", "rating": 5, "event_id": "e", "timestamp": 300}
    assert [
        line_api.post("/v1/ratings", json=body).status_code for body in (rating, rating, unrated_choice)
    ] == [
        201,
        200,
        200,
    ]
    line_api.request_error("POST", "/v1/ratings", rating | {"rating": 1}, status=409)
    first, _ = line_api.request_json("GET", "/v1/users/u")["ratings"]
    assert (first["rating"], first["timestamp"][11:], first["rated_at"][11:]) == (5, "00:01:40Z", "00:05:00Z")
    assert get_means(line_api) == compute_expected_means([[0.5], [1]], [5, 2])


def test_batch_returns_a_status_for_each_rating(line_api):
    unrated_choice = EVENT | {"item_id": "b", "event_id": "o", "rating": None}
    batch = [
        EVENT,
        EVENT,
        EVENT | {"rating": 1},
        {"user_id": "u"},
        "junk",
        unrated_choice,
        unrated_choice | {"rating": 2},
    ]
    response = line_api.request_json(
        "POST", "/v1/ratings/batch", {"ratings": [*batch, EVENT | {"user_id": "v"}]}
    )
    assert [result["status"] for result in response["results"]] == [201, 200, 409, 422, 422, 201, 201, 201]
    assert (response["refused"], response["results"][3]["error"]["field"]) == (3, "ratings[3].item_id")
    assert get_means(line_api) == compute_expected_means(X[:2], [5, 2])


def test_batch_may_give_an_inline_item_and_then_rate_it(line_api):
    unrated_choice = EVENT | {"item_id": "new", "rating": None, "features": [1]}
    late = EVENT | {"item_id": "new"}
    response = line_api.request_json(
        "POST", "/v1/ratings/batch", {"ratings": [late, unrated_choice, late, late | {"event_id": "other"}]}
    )
    assert [result["status"] for result in response["results"]] == [422, 201, 201, 422]
    assert get_means(line_api) == compute_expected_means([[1]], [5])


def test_explain_returns_the_posterior_before_and_after(line_api):
    first = line_api.post_rating("a", 5, explain=True, event_id="e")
    line_api.post_rating("b", 1)
    assert first["before"] == approx({"mean": 3, "sd": 1})
    assert first["after"] == approx({"mean": 4, "sd": 0.5**0.5})
    assert first["prediction_error"] == approx(2)
    assert line_api.post_rating("a", 5, explain=True, event_id="e") == first | {"version": 2}


def test_rating_keeps_its_item_snapshot(line_api, start_worker):
    line_api.post_rating("a", 5, event_id="e")
    line_api.post_rating("b", 1)
    line_api.put_items({"a": [9]})
    line_api.request_json("DELETE", "/v1/items/b")
    for api in (line_api, start_worker()):  # a new worker never cached the old versions
        assert get_means(api) == compute_expected_means(X[:2], [5, 1], [[9], [2], [3], [4]])
    line_api.request_json("DELETE", "/v1/items/a")
    assert line_api.post("/v1/ratings", json=EVENT).status_code == 200


def test_correction_and_deletion_reach_every_worker(line_api, start_worker):
    other_api = start_worker()
    line_api.post_rating("a", 5, event_id="e")
    line_api.post_rating("b", None, event_id="late")
    line_api.post_rating("b", 1, event_id="late")
    assert get_means(other_api) == compute_expected_means(X[:2], [5, 1])
    assert (
        line_api.request_json("PATCH", "/v1/ratings", {"user_id": "u", "event_id": "late", "rating": 2})[
            "version"
        ]
        == 4
    )
    assert get_means(other_api) == compute_expected_means(X[:2], [5, 2])
    for _ in range(2):
        assert line_api.request_json("DELETE", "/v1/ratings?user_id=u&event_id=late")["version"] == 5
    assert get_means(other_api) == compute_expected_means(X[:1], [5])
    assert not other_api.get_option_values("tried")["b"]
    assert (
        "deleted"
        in line_api.request_error("POST", "/v1/ratings", EVENT | {"event_id": "late"}, status=409)["detail"]
    )
    line_api.request_error("DELETE", "/v1/ratings?user_id=u&event_id=other", status=404)


def test_decision_expires_unless_cited(line_api, start_worker, store_settings):
    api = start_worker(replace(store_settings, decision_days=0.5 / 86_400))
    cited, uncited = (api.post_rank(log=True, top_k=2)["decision_id"] for _ in range(2))
    assert api.post_rating("a", None, decision_id=cited, event_id="e")["decision_found"]
    time.sleep(0.6)
    assert api.post_rating("a", 5, decision_id=cited, event_id="e")["decision_found"]
    for decision_id in (uncited, "never made"):
        assert not api.post_rating("b", 1, decision_id=decision_id)["decision_found"]
    assert len(api.service.store.read_decisions(["u"])[0]) == 1
    assert api.post_rank()["ratings_used"] == 3


@pytest.mark.parametrize("field", ["timestamp", "rated_at"])
def test_time_may_be_at_most_a_day_ahead(line_api, field):
    problem = line_api.request_error("POST", "/v1/ratings", EVENT | {field: time.time() + 25 * 3600})
    assert (problem["field"], "one day ahead" in problem["detail"]) == (field, True)
    assert line_api.post_rating("a", 5, **{field: time.time() + 23 * 3600})["version"] == 1
