from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from pytest import approx

from explorank.service.engine.maintenance import run_maintenance
from explorank.service.jobs.statistics import refresh_rating_summary

FEATURES = np.random.default_rng(0).normal(size=(1000, 4))


def load_items_and_ratings(api, features, history):
    api.put_items({f"i{n}": row for n, row in enumerate(features.tolist())})
    batch = [{"user_id": "u", "item_id": f"i{n}", "rating": rating} for n, rating in history]
    assert api.request_json("POST", "/v1/ratings/batch", {"ratings": batch})["refused"] == 0


def test_built_in_models_exist_and_default_is_auto(api):
    api.put_items({"a": [0], "b": [1]})
    names = [model["name"] for model in api.request_json("GET", "/v1/models")["models"]]
    assert names == ["auto", "bmt-mean", "bmt-ucb", "default", "gp-mean", "gp-ucb"]
    assert api.post_rank() == api.post_rank(model="auto")
    assert (
        api.get_option_values("score", model="gp-mean")
        == api.get_option_values("mean", model="gp-mean")
        == {"a": 3, "b": 3}
    )
    assert "bmt-ucb" in api.request_error("POST", "/v1/rank", {"user_id": "u", "model": "nope"})["detail"]


def test_probabilities_are_invariant_to_units(start_worker, store_settings, tmp_path):
    history = [(0, 5), (1, 2), (2, 4)]
    unscaled = start_worker()
    scaled = start_worker(
        replace(store_settings, redis_url=None, data_dir=tmp_path / "other"), rating_range=(20, 100)
    )
    load_items_and_ratings(unscaled, FEATURES[:700], history)
    load_items_and_ratings(
        scaled, FEATURES[:700] * [1, 1000, 1, 1], [(n, 20 * rating) for n, rating in history]
    )
    assert scaled.get_option_values("probability") == approx(
        unscaled.get_option_values("probability"), rel=1e-9
    )


def test_highly_rated_items_rank_above_distant_items(api):
    load_items_and_ratings(api, FEATURES, [(n, 5) for n in range(3)] * 5)
    score = api.get_option_values("score")
    distance = np.linalg.norm(FEATURES[:, None] - FEATURES[:3], axis=2).min(axis=1)
    assert min(score[f"i{n}"] for n in range(3)) > max(score[f"i{n}"] for n in np.flatnonzero(distance > 3))


def test_rating_generalises_to_similar_books_under_the_default_model(api, data_directory):
    embeddings = (
        pd.read_csv(data_directory / "books" / "items_embeddings.csv").drop(columns="item_id").to_numpy()
    )
    load_items_and_ratings(api, embeddings, [(0, 5)])
    mean = api.get_option_values("mean")
    by_distance = np.argsort(np.linalg.norm(embeddings - embeddings[0], axis=1))
    near, far = (np.mean([mean[f"i{n}"] - 3 for n in part]) for part in (by_distance[1:6], by_distance[-5:]))
    assert near > 0.15
    assert near > 2 * far > 0


def test_error_without_a_catalogue_names_feature_scale(api):
    assert "feature_scale" in api.request_error("PUT", "/v1/models/default", {"features": ["x"]})["detail"]
    body = {"user_id": "u", "candidates": [{"item_id": "a", "features": {"x": 1}}]}
    assert "feature_scale" in api.request_error("POST", "/v1/rank", body)["detail"]
    assert api.post_rank()["options"] == []


def test_model_whose_features_no_item_has_is_rejected(line_api):
    line_api.put_model(features=["typo"], feature_scale=1)
    for candidates in (None, ["b", {"item_id": "new", "features": [1]}]):
        assert (
            "'typo'"
            in line_api.request_error("POST", "/v1/rank", {"user_id": "u", "candidates": candidates})[
                "detail"
            ]
        )


def test_startup_model_waits_for_the_catalogue_and_keeps_a_later_default(start_worker):
    file = {"features": ["x"], "beta": 2.0}
    api = start_worker(model=file)
    api.put_items({"a": [0], "b": [4]})
    assert api.request_json("GET", "/v1/models/default")["feature_scale"] == [2]
    api.put_model(beta=3)
    assert start_worker(model=file).request_json("GET", "/v1/models/default")["beta"] == 3
    assert start_worker(model=file | {"beta": 4.0}).request_json("GET", "/v1/models/default")["beta"] == 4


def test_derived_values_get_a_new_version_as_ratings_grow(api):
    api.put_items({"a": [0]}, market="north")
    api.put_items({"b": [1]}, market="south")
    before = api.request_json("GET", "/v1/models/default")
    ratings = [("a", 5), ("a", 4), ("b", 1), ("b", 2)] * 30
    batch = [{"user_id": f"u{n % 12}", "item_id": item, "rating": y} for n, (item, y) in enumerate(ratings)]
    api.request_json("POST", "/v1/ratings/batch", {"ratings": batch})
    assert api.request_json("GET", "/v1/models/default") == before
    run_maintenance(api.service)
    refresh_rating_summary(api.service)
    after = api.request_json("GET", "/v1/models/default")
    assert (after["version"], after["noise_variance"]) == (before["version"] + 1, approx(1.25))
    assert after["rating_range"] == [1, 5]
    assert after["prior_mean"] == approx({"*": 3, "north": 4.5, "south": 1.5})
    assert api.request_json("GET", f"/v1/models/default?version={before['version']}") == before


def test_model_change_reaches_every_worker_and_rolls_back(line_api, start_worker):
    other_api = start_worker()
    line_api.post_rating("a", 5)
    first = line_api.request_json("GET", "/v1/models/default")
    before = other_api.post_rank()
    assert (
        line_api.request_json("PUT", "/v1/models/default", first | {"beta": 0, "fitted": True})["version"]
        == 2
    )
    assert other_api.post_rank()["model"] == {"name": "default", "version": 2, "fitted": True}
    assert other_api.get_option_values("score") == other_api.get_option_values("mean")
    assert line_api.request_json("POST", "/v1/models/default/rollback") == first | {"version": 3}
    assert other_api.post_rank()["options"] == before["options"]
    assert [
        past["version"] for past in line_api.request_json("GET", "/v1/models/default/versions")["versions"]
    ] == [
        3,
        2,
        1,
    ]
    line_api.request_error("POST", "/v1/models/default/rollback", {"version": 9}, status=404)


def test_deleted_model_keeps_its_version_numbering(line_api):
    line_api.put_model("trial", beta=2)
    line_api.request_json("DELETE", "/v1/models/trial")
    line_api.request_error("GET", "/v1/models/trial", status=404)
    line_api.request_error("DELETE", "/v1/models/gp-ucb", status=409)
    assert line_api.put_model("trial", beta=2)["version"] == 3


def test_split_is_stable_and_raising_a_weight_only_moves_users_to_it(line_api, start_worker):
    def get_assignments(api, weight):
        line_api.request_json("PUT", "/v1/split", {"weights": {"default": 3, "bmt-ucb": weight}})
        return [api.post_rank(f"u{n}", top_k=1)["model"]["name"] for n in range(400)]

    quarter = get_assignments(line_api, 1)
    half = get_assignments(start_worker(), 3)
    assert (Counter(quarter)["bmt-ucb"], Counter(half)["bmt-ucb"]) == approx((100, 200), abs=30)
    assert ("bmt-ucb", "default") not in zip(quarter, half, strict=True)
    assert line_api.request_error("PUT", "/v1/split", {"weights": {"nope": 1}})["field"] == "weights.nope"
