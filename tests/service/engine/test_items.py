import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import pytest
from pytest import approx

from tests.reference import textbook

UNIT_PARAMETERS = {"prior_mean": 3, "prior_variance": 1, "noise_variance": 1, "length_scale": 1, "tau": 1}


@pytest.mark.parametrize(
    "name", ["007", "NA", "a/b", "/a//b/", "{a}", "}", "%", "%7B", "用户", "a b?#\n\0", "*"]
)
def test_ids_are_opaque_text(line_api, name):
    item = {"item_id": name, "features": {"x": 1.5}, "market": name, "category": name, "text": name}
    line_api.request_json("PUT", "/v1/items", {"items": [item]})
    line_api.post_rating(name, 5, user_id=name, event_id=name)
    path = quote(name, safe="")
    assert line_api.get_option_values("mean", name)[name] == approx(4)
    assert list(line_api.service.store.scan_users()) == [[name]]
    # The test transport cannot encode such paths; the server tests cover them over a socket.
    client = line_api.app.test_client()
    assert client.get(f"/v1/items/{path}").json == item
    assert client.get(f"/v1/users/{path}").json["ratings"][0]["event_id"] == name
    assert client.delete(f"/v1/users/{path}").status_code == 204
    assert line_api.post_rank(name)["version"] == 0


@pytest.mark.parametrize("features", [[1, 2, 3], {"a": 1, "b": 2, "c": 3}])
def test_missing_feature_error_names_the_item_and_nothing_is_stored(api, features):
    api.put_model(features=list("abcd"), feature_scale=1)
    items = [{"item_id": "complete", "features": [1, 2, 3, 4]}, {"item_id": "short", "features": features}]
    problem = api.request_error("PUT", "/v1/items", {"items": items})
    assert "item 'short' lacks the feature 'd'" in problem["detail"]
    assert problem["field"] == "items[1].features"
    assert api.request_json("GET", "/v1/items")["items"] == []


def test_first_items_must_have_the_same_features(api):
    items = [{"item_id": "a", "features": {"price": 1}}, {"item_id": "b", "features": {"prise": 2}}]
    assert "lacks the feature 'prise'" in api.request_error("PUT", "/v1/items", {"items": items})["detail"]


def test_feature_list_uses_the_default_models_order(api):
    api.put_items({"p": {"x": 1, "y": 2}})
    api.put_model(features=["y", "x"], feature_scale=1)
    api.put_items({"q": [20, 10]})
    assert api.request_json("GET", "/v1/items/q")["features"] == {"x": 10, "y": 20}


def test_feature_added_later_is_filled_from_the_catalogue_or_its_mean(line_api, start_worker):
    line_api.post_rating("a", 5)
    line_api.post_rating("b", 1)
    line_api.request_json("DELETE", "/v1/items/b")
    line_api.put_model(features=["x", "y"], feature_scale=1, **UNIT_PARAMETERS)
    assert line_api.post_rank()["ratings_used"] == 2
    current_features = {"a": [0.5, 2], "c": [2, 0], "d": [3, 1], "e": [4, 3]}
    line_api.put_items(current_features)
    mean, _ = textbook.predict_gp(
        [[0, 2], [1, 1.5]], [5, 1], list(current_features.values()), prior_mean=3, length_scale=1
    )
    for api in (line_api, start_worker()):
        assert [value for _, value in sorted(api.get_option_values("mean").items())] == approx(mean)


def test_extra_feature_of_one_item_is_not_required_of_others(api):
    api.put_items({"a": {"price": 1}, "b": {"price": 2}})
    api.put_items({"hot": {"price": 3, "spice": 5}})
    api.put_items({"a": {"price": 4}, "c": [5]})
    api.request_error("PUT", "/v1/items", {"items": [{"item_id": "d", "features": {"spice": 1}}]})
    assert len(api.post_rank()["options"]) == 4


def test_pagination_lists_each_item_once(api):
    api.put_items({f"i{n}": [n] for n in range(25)})
    api.request_json("DELETE", "/v1/items/i3")
    api.request_error("GET", "/v1/items/i3", status=404)
    listed_ids = []
    page = {"next": 0}
    while page["next"] is not None:
        page = api.request_json("GET", f"/v1/items?limit=10&after={page['next']}")
        listed_ids += [item["item_id"] for item in page["items"]]
    assert listed_ids == [f"i{n}" for n in range(25) if n != 3]


def test_other_worker_reads_only_the_changed_item(api, start_worker, monkeypatch):
    api.put_items({f"i{n}": [n] for n in range(5000)})
    other_api = start_worker()
    documents_read = []
    assert other_api.post_rank(top_k=1)["options"]
    changes = other_api.service.store.read_changes
    monkeypatch.setattr(
        other_api.service.store,
        "read_changes",
        lambda *args: documents_read.extend(page := changes(*args)) or page,
    )
    api.put_items({"i7": [7], "i8": [-1]}, prior_mean=None)
    assert other_api.request_json("GET", "/v1/items/i8")["features"] == {"f0": -1}
    assert [document.name for document in documents_read] == ["item:i8"]


def test_writer_sees_a_concurrent_write(line_api, start_worker, monkeypatch):
    other_api = start_worker()
    put = line_api.service.store.put_documents

    def put_after_other_worker(*arguments):
        monkeypatch.undo()
        other_api.put_items({"f": [5]})
        return put(*arguments)

    monkeypatch.setattr(line_api.service.store, "put_documents", put_after_other_worker)
    line_api.put_items({"g": [6]})
    assert sorted(line_api.get_option_values("mean")) == list("abcdefg")


@pytest.mark.parametrize("store_settings", ["redis"], indirect=True)
def test_concurrent_request_does_not_read_the_workers_own_write_back(line_api, monkeypatch):
    shared_state = line_api.service.get_shared_state()
    store = line_api.service.store
    put_documents, get_head = store.put_documents, store.get_head
    has_read_head = threading.Event()
    refreshes = []

    def put_and_start_refresh(*arguments):
        versions = put_documents(*arguments)
        refreshes.append(executor.submit(shared_state.refresh_state, force=True))
        has_read_head.wait(30)
        return versions

    monkeypatch.setattr("explorank.service.engine.shared_state._WRITE_REPLY_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(store, "put_documents", put_and_start_refresh)
    monkeypatch.setattr(store, "get_head", lambda: has_read_head.set() or get_head())
    monkeypatch.setattr(store, "read_changes", None)
    with ThreadPoolExecutor(1) as executor:
        shared_state.publish_documents({"item:a": b""})
    refreshes[0].result()
    assert "a" not in shared_state.catalogue


def test_worker_drops_old_item_versions(line_api):
    line_api.post_rating("a", 5)
    for price in range(8):
        line_api.put_items({"a": [price + 1], **{f"i{n}": [price] for n in range(500)}})
    assert line_api.service.get_shared_state().catalogue.size < 2100
    assert line_api.get_option_values("mean", candidates=["b"])["b"] == approx(3 + np.exp(-0.5))


@pytest.mark.parametrize("store_settings", ["redis"], indirect=True)
def test_worker_detects_a_flushed_redis(line_api, start_worker, shared_redis, store_settings):
    line_api.post_rating("a", 5)
    shared_redis.client.flushall()
    start_worker(replace(store_settings)).put_items({f"new{n}": {"z": n} for n in range(40)})
    assert (len(line_api.post_rank()["options"]), line_api.post_rank()["version"]) == (40, 0)


def test_emptied_market_is_rejected_like_an_unknown_one_by_every_worker(api, start_worker):
    api.put_items({"n": [0]}, market="north")
    api.put_items({"s": [1]}, market="south")
    api.request_json("DELETE", "/v1/items/n")
    request = {"user_id": "u", "market": "north"}
    assert api.request_error("POST", "/v1/rank", request) == start_worker().request_error(
        "POST", "/v1/rank", request
    )
    api.request_json("DELETE", "/v1/items/s")
    assert (
        api.post_rank(market="north")["options"] == start_worker().post_rank(market="north")["options"] == []
    )


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_requests_see_the_old_catalogue_while_a_worker_reloads(line_api, monkeypatch):
    shared_state = line_api.service.get_shared_state()
    store = line_api.service.store
    read_changes = store.read_changes
    item_counts = []

    def record_item_count(*arguments):
        item_counts.append(len(shared_state.catalogue))
        return read_changes(*arguments)

    monkeypatch.setattr(store, "read_changes", record_item_count)
    # The worker's last version was compacted.
    monkeypatch.setattr(store, "read_documents", lambda versions: [None] * len(versions))
    shared_state.publish_documents({"item:a": b""})
    assert (item_counts, len(shared_state.catalogue)) == ([5], 4)


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_large_upload_is_validated_like_a_small_one(api, monkeypatch):
    valid_item = {"item_id": "a", "features": {"x": 1, "new": True, "tags": ["b"]}, "market": "north"}
    invalid_bodies = [
        {"items": [valid_item, {"item_id": "b", "features": [1e300]}]},
        {"items": [{"item_id": "b", "colour": "red"}]},
        {"items": [valid_item], "unknown": []},
        {"items": valid_item},
    ]
    expected = [api.request_error("PUT", "/v1/items", body) for body in invalid_bodies]
    monkeypatch.setattr("explorank.service.web.parsing._LARGE_BODY_BYTES", 1)
    assert [api.request_error("PUT", "/v1/items", body) for body in invalid_bodies] == expected
    api.request_json("PUT", "/v1/items", {"items": [valid_item]})
    assert valid_item.items() <= api.request_json("GET", "/v1/items/a").items()


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_upload_derives_the_values_that_each_model_omits(api):
    api.put_items({"a": [0], "b": [1]})
    api.put_model("scaled", feature_scale=10)
    api.put_model("smooth", length_scale=3)
    api.put_items({"a": [0], "b": [4]})
    models = {name: each.model for name, each in api.service.get_shared_state().models.items()}
    expected = {"gp-ucb": (2, 1), "gp-mean": (2, 1), "scaled": (10, 0.2), "smooth": (2, 3)}
    for name, values in expected.items():
        assert (*models[name].feature_scale, models[name].length_scale) == approx(values)
