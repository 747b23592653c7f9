import pytest

from explorank.service.engine.registry import store_model
from tests.sequential_log import load_log, make_items


def get_top_item(api, user_id="u"):
    api.service.choice_buffer.flush_choices()
    api.service.refresh_population()
    return api.post_rank(user_id, top_k=1)["options"][0]["item_id"]


@pytest.mark.parametrize("has_features", [True, False])
def test_new_user_sees_popular_items_and_one_rating_moves_the_ranking(api, has_features):
    choices = ["i3"] * 5 + ["i4"] * 4 + ["i5"]
    ratings = [{"user_id": f"u{n}", "item_id": item, "rating": None} for n, item in enumerate(choices)]
    load_log(api, make_items(has_features), ratings)
    assert get_top_item(api) == "i3"
    api.post_rating("i3", 1)
    assert get_top_item(api) != "i3"
    assert get_top_item(api, "other") == "i3"


def test_auto_uses_features_once_most_items_have_them(api):
    api.put_items(dict.fromkeys("abc"))
    api.put_items({"a": {"x": 0}})
    assert api.request_json("GET", "/v1/models/default")["learner"] == "bmt"
    api.put_items({"b": {"x": 1}})
    assert api.request_json("GET", "/v1/models/default")["features"] == ["x"]
    assert api.get_option_values("score").keys() == set("abc")


@pytest.mark.parametrize(
    ("method", "path"), [("DELETE", "/v1/models/default"), ("POST", "/v1/models/default/rollback")]
)
def test_stored_default_replaces_auto_until_it_is_removed(api, method, path):
    api.put_items({"a": [0], "b": [1]})
    api.post_rating("a", 5)
    for _ in range(2):
        assert api.post_rank()["model"]["name"] == "auto"
        api.put_model(learner="gp")
        assert api.post_rank()["options"] == api.post_rank(model="gp-ucb")["options"]
        api.request_json(method, path)
        api.put_items({"c": {"f0": 2, "new": 1}})
    assert api.post_rank() == api.post_rank(model="auto")


def test_auto_cannot_be_stored_or_deleted(api):
    api.request_error("PUT", "/v1/models/auto", {"beta": 2}, status=409)
    api.request_error("DELETE", "/v1/models/auto", status=409)


def test_users_model_named_auto_from_an_earlier_release_is_kept(api, start_worker):
    api.put_items({"a": [0], "b": [1]})
    store_model(api.service.get_shared_state(), "auto", {"beta": 7.0})
    restarted = start_worker()
    assert restarted.request_json("GET", "/v1/models/auto")["beta"] == 7
    assert restarted.put_model("auto", beta=8)["beta"] == 8
    assert restarted.post_rank()["model"]["name"] == "gp-ucb"
    restarted.request_json("DELETE", "/v1/models/auto")
    assert restarted.post_rank()["model"]["name"] == "auto"
    assert restarted.request_json("GET", "/v1/models/auto")["beta"] == 1
