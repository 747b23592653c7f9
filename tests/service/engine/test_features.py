"""Feature names and values cost only what exists, and only an admin adds names."""

import tracemalloc
from contextlib import contextmanager
from math import nan

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from explorank.data.export.log_files import RareFeaturesOmitted
from explorank.data.records import ITEM_PREFIX, Event, Item, encode_event_id, encode_record, pack_features
from explorank.evaluation.decisions import replay_decisions
from explorank.service.engine.features import register_features
from explorank.service.errors import UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.stores.interface import AppendRequest
from explorank.service.transfer.export import export_store
from explorank.service.transfer.log_import import import_log
from explorank.service.transfer.restore import restore_export
from tests.reference import textbook

UNIT_PARAMETERS = {"prior_mean": 3, "prior_variance": 1, "noise_variance": 1, "length_scale": 1, "tau": 1}
WIDE_NAMES = [f"w{index}" for index in range(4000)]
ITEM_COUNT = 5000  # a float64 array of these items and `WIDE_NAMES` has 160 MB

sqlite_only = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


@contextmanager
def assert_peak_memory_below(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


def put_narrow_items(api):
    api.put_items({f"i{index}": {"x": index} for index in range(ITEM_COUNT)})
    api.post_rating("i1", 5)


@sqlite_only
def test_wide_items_do_not_cost_items_times_names(api, start_worker):
    put_narrow_items(api)
    wide_items = {f"wide{value}": {"x": 0} | dict.fromkeys(WIDE_NAMES, value) for value in (1, 2)}
    with assert_peak_memory_below(20):
        api.put_items(wide_items)
        api.post_rating("wide1", 4, features={"w3999": 7})
        for worker in (api, start_worker()):
            assert worker.post_rank(top_k=3)["ratings_used"] == 2
    assert api.request_json("GET", "/v1/models/default")["features"] == ["x"]
    assert api.request_json("GET", "/v1/items/wide2")["features"] == wide_items["wide2"]

    api.put_model("wide", features=["x", *WIDE_NAMES])
    with assert_peak_memory_below(75):  # the float32 points of all items have 80 MB
        assert api.post_rank(model="wide", top_k=3)["ratings_used"] == 2


@sqlite_only
def test_item_with_only_rare_features_is_ranked_and_one_with_none_is_rejected(api):
    api.put_model(learner="bmt")
    put_narrow_items(api)
    api.put_items({"rare": dict.fromkeys(WIDE_NAMES, 1)})
    assert api.post_rank(model="gp-ucb", top_k=1)["options"]
    api.put_items({"empty": None})
    problem = api.request_error("POST", "/v1/rank", {"user_id": "u", "model": "gp-ucb"})
    assert "'empty' has none of the model's features" in problem["detail"]


@sqlite_only
def test_wide_model_and_padded_records_of_the_first_release_open(api, start_worker):
    api.put_items({"wide": dict.fromkeys(["x", *WIDE_NAMES], 1)})
    shared_state = api.service.get_shared_state()
    assert len(shared_state.get_model().model.features) == 4001
    items = [Item(f"i{index}", pack_features([index])) for index in range(ITEM_COUNT)]
    items.append(Item("padded", pack_features([5, *[nan] * 3999, 6])))
    shared_state.publish_documents({ITEM_PREFIX + item.item_id: encode_record(item) for item in items})
    event = Event(encode_event_id("e"), "i1", 0, 5, features=pack_features([1, *[nan] * 3999, 6]))
    api.service.store.append_events([AppendRequest("u", [encode_record(event)])])

    worker = start_worker()
    with assert_peak_memory_below(20):
        assert worker.post_rank(top_k=1)["ratings_used"] == 1
    assert worker.request_json("GET", "/v1/items/padded")["features"] == {"x": 5, "w3999": 6}
    assert worker.post_rating("i1", 5, event_id="e", features={"x": 1, "w3999": 6})["version"] == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/items", {"items": [{"item_id": "new", "features": {"x": 1, "y": 2}}]}),
        ("/v1/models/other", {"features": ["x", "y"], "feature_scale": 1, **UNIT_PARAMETERS}),
    ],
)
def test_failed_write_adds_no_feature_name(line_api, monkeypatch, path, body):
    store = line_api.service.store
    put_documents = store.put_documents

    def fail_on_item_or_model(documents, *arguments):
        if any(":" in document.name for document in documents):
            raise UnavailableError("the store is full")
        return put_documents(documents, *arguments)

    monkeypatch.setattr(store, "put_documents", fail_on_item_or_model)
    head = store.get_head()
    line_api.request_error("PUT", path, body, status=503)
    assert store.get_head() == head


def test_request_over_the_name_limit_stores_nothing(line_api):
    line_api.put_items({"wide": dict.fromkeys(["x", *WIDE_NAMES], 1)})
    head = line_api.service.store.get_head()
    items = [{"item_id": "new", "features": {"x": 1} | {f"v{index}": 1 for index in range(96)}}]
    assert "at most 4096" in line_api.request_error("PUT", "/v1/items", {"items": items})["detail"]
    assert line_api.service.store.get_head() == head


def test_concurrent_new_names_keep_their_own_values(line_api, start_worker, monkeypatch):
    other_api = start_worker()
    put_documents = line_api.service.store.put_documents

    def put_after_other_worker(*arguments):
        monkeypatch.undo()
        other_api.put_items({"f": {"x": 1, "theirs": 2}})
        return put_documents(*arguments)

    monkeypatch.setattr(line_api.service.store, "put_documents", put_after_other_worker)
    line_api.put_items({"g": {"x": 1, "ours": 3}})
    assert other_api.request_json("GET", "/v1/items/g")["features"] == {"x": 1, "ours": 3}


def test_inline_names_change_nothing_shared_and_count_once_a_model_has_them(line_api):
    head = line_api.service.store.get_head()
    features = {"x": 0, "y": 2} | dict.fromkeys(WIDE_NAMES, 1)
    line_api.post_rating("a", 5, event_id="e", features=features)
    line_api.post_rank(candidates=[{"item_id": "new", "features": features}], log=True)
    assert line_api.service.store.get_head() == head
    assert line_api.request_json("GET", "/v1/users/u")["ratings"][0]["features"] == features

    line_api.put_model(features=["x", "y"], feature_scale=1, **UNIT_PARAMETERS)
    expected, _ = textbook.predict_gp([[0, 2]], [5], [[1, 1]], prior_mean=3, length_scale=1)
    means = line_api.get_option_values("mean", candidates=[{"item_id": "new", "features": [1, 1]}])
    assert means["new"] == approx(expected[0])
    retry = {"user_id": "u", "item_id": "a", "rating": 5, "event_id": "e", "features": features}
    assert line_api.post("/v1/ratings", json=retry).status_code == 200
    assert line_api.post("/v1/ratings", json=retry | {"features": features | {"w0": 2}}).status_code == 409


@sqlite_only
def test_sparse_and_named_values_survive_import_export_and_restore(api, start_worker, tmp_path):
    register_features(api.service.get_shared_state(), ["x", *WIDE_NAMES[:100]])
    items = pd.DataFrame({"item_id": ["a", "b"], "x": [0.0, 1.0], "late": [2.0, 4.0]})
    events = pd.DataFrame({"user_id": ["u"], "item_id": ["a"], "rating": [5], "timestamp": [9], "late": [3]})
    import_log(api.service, events, items)
    candidates = ["a", {"item_id": "inline", "features": {"x": 2, "late": 5, "it's": 6}}]
    decision_id = api.post_rank(candidates=candidates, log=True)["decision_id"]
    api.post_rating("inline", 2, features=candidates[1]["features"], decision_id=decision_id)
    api.post_rating("b", 4, timestamp=5, features={"x": 7})
    assert max(map(len, api.service.store.read_logs(["u"])[0].records)) < 100

    export_store(api.service, tmp_path / "export")
    assert replay_decisions(tmp_path / "export").compute_summary()["agree"] == 1
    exported = pd.read_parquet(tmp_path / "export/events.parquet")[["x", "late", "it's"]]
    np.testing.assert_array_equal(exported, [[7, nan, nan], [0, 3, nan], [2, 5, 6]])
    exported = pd.read_parquet(tmp_path / "export/items.parquet")[["x", "late", "it's"]]
    np.testing.assert_array_equal(exported, [[0, 2, nan], [1, 4, nan], [2, 5, 6]])
    restored = start_worker(StoreSettings(data_dir=tmp_path / "restored", timeout=10))
    restore_export(restored.service, tmp_path / "export")
    for path in ("/v1/users/u", "/v1/items"):
        assert restored.request_json("GET", path) == api.request_json("GET", path)
    assert restored.service.store.read_decisions(["u"]) == api.service.store.read_decisions(["u"])


@sqlite_only
def test_export_has_columns_only_for_features_that_are_frequent_or_in_a_model(api, tmp_path):
    put_narrow_items(api)
    api.put_items({"wide": dict.fromkeys(["x", *WIDE_NAMES], 1)})
    api.put_model("named", features=["x", "w7"])
    warnings = export_store(api.service, tmp_path / "export").warnings
    assert warnings == [RareFeaturesOmitted(3999, "items.parquet")]
    assert list(pd.read_parquet(tmp_path / "export/items.parquet"))[-3:] == ["valid_to", "x", "w7"]
    assert len(pd.read_parquet(tmp_path / "export/store/items")["features"].iloc[-1]) == 4001
