import time

import numpy as np
import pytest
from pytest import approx

from explorank.evaluation import fit_model, read_log, replay_log
from explorank.evaluation.simulation.city import CitySettings, simulate_city
from explorank.models import complete
from explorank.models.learned.popularity import recount_popularity
from explorank.service.compaction.compactor import compact_store
from explorank.service.engine import registry
from explorank.service.engine.models import iter_model_versions
from explorank.service.engine.statistics import update_popularity
from explorank.service.jobs.statistics import refresh_popularity
from tests import learned_fixtures


@pytest.fixture(scope="module")
def city():
    def compute_loyalty_effect(context):
        return 2.0 * (context.candidates % 7 == 0) + 1.5 * context.tried

    return simulate_city(
        CitySettings(users=300, markets=1, items=30, change_every=0, choice_effect=compute_loyalty_effect)
    )


@pytest.fixture(scope="module")
def model_file(city):
    return fit_model(city.log(), "learned").model.to_file()


@pytest.fixture
def learned_api(api, city, model_file):
    return deploy_model(api, city, model_file)


@pytest.fixture
def periodic_api(api, city, model_file):
    """A service whose model has the hourly `learned.popularity` of earlier releases."""
    return deploy_model(api, city, learned_fixtures.make_periodic_file(model_file, list(city.events.item_id)))


def deploy_model(api, city, model_file):
    api.put_model(**model_file)
    items = [
        {key: row[key] for key in ("item_id", "market", "category")}
        | {"features": [row[f] for f in model_file["features"]]}
        for row in city.items.to_dict("records")
    ]
    api.request_json("PUT", "/v1/items", {"items": items})
    return api


def test_served_probabilities_match_log_replay(learned_api, city, model_file):
    events = city.events[city.events.user_id.isin(city.events.user_id.unique()[:12])]
    log = read_log(events, city.items)
    replayed = np.empty(len(events))
    replayed[log.row] = replay_log(log, complete(model_file))
    probabilities = []
    for event in events.itertuples():
        probabilities.append(learned_api.get_option_values("probability", event.user_id)[event.item_id])
        learned_api.post_rating(
            event.item_id, event.rating, event.user_id, timestamp=event.timestamp.isoformat()
        )
    scored = ~np.isnan(replayed)
    assert scored.sum() > 50
    assert np.log(probabilities)[scored] == approx(replayed[scored], abs=1e-4)


def test_options_are_ordered_by_the_field_that_order_by_names(learned_api):
    learned_api.post_rating("r3", 2)
    learned_api.post_rating("r4", 5)
    for order_by, field in (("probability", "probability"), ("score", "score")):
        values = list(learned_api.get_option_values(field, order_by=order_by).values())
        assert values == sorted(values, reverse=True)
    assert list(learned_api.get_option_values("score")) != list(
        learned_api.get_option_values("score", order_by="score")
    )
    assert sum(learned_api.get_option_values("probability").values()) == approx(1, abs=1e-5)
    assert learned_api.post_rank(candidates=[])["options"] == []


def test_the_default_order_demotes_an_item_that_the_user_keeps_choosing_and_dislikes(api, city, model_file):
    """The choice rule is reduced to a preference for tried items, so only `value` can see the ratings."""
    learned = {name: entry for name, entry in model_file["learned"].items() if name != "hidden"}
    learned |= {
        "terms": ["tried"],
        "contexts": ["constant"],
        "context_range": [[1], [1]],
        "weights": [[1]],
        "type_weights": [[0]],
        "type_evidence": [[0]],
    }
    learned_api = deploy_model(api, city, model_file | {"learned": learned})
    for _ in range(6):
        learned_api.post_rating("r7", 1)
    by_value = list(learned_api.get_option_values("probability"))
    by_probability = list(learned_api.get_option_values("probability", order_by="probability"))
    assert by_probability[0] == "r7"
    assert by_value.index("r7") >= len(by_value) // 2


def test_responses_include_terms_and_class_probabilities(learned_api):
    learned_api.post_rating("r3", 5)
    best, *_, worst = (
        option["explanation"]["terms"] for option in learned_api.post_rank(explain=True)["options"]
    )
    assert sum(best.values()) > 0 > sum(worst.values())
    assert sum(learned_api.request_json("GET", "/v1/users/u")["types"]) == approx(1, abs=1e-5)


def test_popularity_update_creates_a_derived_version(periodic_api, start_worker):
    before = periodic_api.post_rank("newcomer")
    rare_option = before["options"][-1]
    earlier = time.time() - 7200
    batch = [
        {"user_id": f"v{n}", "item_id": rare_option["item_id"], "rating": None, "timestamp": earlier}
        for n in range(900)
    ]
    periodic_api.request_json("POST", "/v1/ratings/batch", {"ratings": batch})
    for _ in range(2):
        refresh_popularity(periodic_api.service)
    for api in (periodic_api, start_worker()):
        assert api.post_rank("newcomer")["model"]["version"] == before["model"]["version"] + 1
        assert (
            api.get_option_values("probability", "newcomer")[rare_option["item_id"]]
            > 2 * rare_option["probability"]
        )
    new, old = periodic_api.request_json("GET", "/v1/models/default/versions")["versions"]
    assert (new["derived"], new["fitted"], old["derived"]) == (True, True, False)
    periodic_api.request_json("POST", "/v1/models/default/rollback", {"version": old["version"]})
    assert periodic_api.post_rank("newcomer")["options"] == before["options"]


def test_popularity_update_accounts_for_late_and_erased_choices(periodic_api):
    def recount_probabilities():
        update_popularity(
            periodic_api.service,
            periodic_api.service.get_shared_state(),
            periodic_api.service.get_shared_state().get_model(),
        )
        return periodic_api.get_option_values("probability", "newcomer")

    def post_choices(user_id, item_id, hours_ago):
        for _ in range(30):
            periodic_api.post_rating(item_id, None, user_id, timestamp=start - 3600 * hours_ago)

    start = time.time()
    post_choices("prompt", "r3", 2)
    baseline = recount_probabilities()
    post_choices("late", "r4", 24)
    late = recount_probabilities()
    assert late["r4"] > 1.05 * baseline["r4"]
    periodic_api.request_json("POST", "/v1/models/default/rollback", {"version": 1})
    assert recount_probabilities() == approx(late, rel=1e-4)
    periodic_api.request_json("DELETE", "/v1/users/late")
    assert recount_probabilities() == approx(baseline, rel=1e-4)


def test_popularity_update_size_is_independent_of_catalogue_size(api, start_worker, monkeypatch):
    monkeypatch.setattr(registry, "_MAX_POPULARITY_UPDATES", 10)
    items = [f"i{n}" for n in range(2000)]
    model_file = learned_fixtures.make_model_file()
    start = {"period": 3600, "half_lives": [10, 100, 1000], "until": 0, "items": items}
    start["counts"] = [[1.0] * 3] * 2000
    api.put_model(**model_file | {"learned": model_file["learned"] | {"popularity": start}})
    shared_state = api.service.get_shared_state()
    chosen = []
    times = []
    for hour in range(25):
        chosen += ["i0", "i0", f"i{100 + hour}"]
        times += [3600 * hour, 3600 * hour, 3600 * max(hour - 2, 0)]  # the third arrives late
        counts = recount_popularity(start, chosen, np.array(times), 3600 * (hour + 1))
        registry.store_popularity(shared_state, shared_state.get_model(), counts, 1e-6)
    sizes = [
        len(document.body) for _, document in iter_model_versions(api.service.store, shared_state.get_model())
    ][::-1]
    assert [hour for hour, size in enumerate(sizes[1:]) if size > 400] == [10, 20]
    expected = 0.5 ** (75 / 1000) + sum(
        2 * 0.5 ** (sum(t > 3600 * h for t in times) / 1000) for h in range(25)
    )
    popularity = start_worker().request_json("GET", "/v1/models/default")["learned"]["popularity"]
    assert popularity["counts"][popularity["items"].index("i0")][2] == approx(expected)
    assert compact_store(api.service, None).model_versions_removed == 20  # those before the last full version
    assert start_worker().request_json("GET", "/v1/models/default")["learned"]["popularity"] == popularity
