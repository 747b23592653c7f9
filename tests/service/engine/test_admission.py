import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from explorank.service import limits
from explorank.service.engine import admission
from explorank.service.engine.admission import MemoryBudget
from explorank.service.errors import UnavailableError
from tests.servers import wait_until

with_sqlite = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


def is_admitted(budget, size):
    try:
        with budget.reserve(size):
            return True
    except UnavailableError:
        return False


def store_history(api, item_count, rating_count):
    features = np.random.default_rng(0).normal(size=(item_count, 4)).tolist()
    api.put_items({str(index): values for index, values in enumerate(features)})
    ratings = [{"user_id": "u", "item_id": str(index), "rating": 4} for index in range(rating_count)]
    api.request_json("POST", "/v1/ratings/batch", {"ratings": ratings})


def replace_budgets(monkeypatch, budget):
    monkeypatch.setattr(admission, "_medium_budget", budget)
    monkeypatch.setattr(admission, "_large_budget", budget)


def test_a_budget_bounds_the_total_size_and_the_request_count():
    budget = MemoryBudget(100, max_active=4, max_queued=1, timeout=0)
    with budget.reserve(60):
        assert (is_admitted(budget, 40), is_admitted(budget, 41)) == (True, False)
    with budget.reserve(1000):  # an oversized request runs alone
        assert not is_admitted(budget, 1)
    with budget.reserve(1), budget.reserve(1), budget.reserve(1), budget.reserve(1):
        assert not is_admitted(budget, 1)
    with pytest.raises(ZeroDivisionError), budget.reserve(100):
        raise ZeroDivisionError
    assert is_admitted(budget, 100)


def test_a_queued_request_is_not_overtaken_and_runs_after_a_release():
    budget = MemoryBudget(100, max_active=4, max_queued=1, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        with budget.reserve(50):
            queued = pool.submit(is_admitted, budget, 100)
            wait_until(lambda: not is_admitted(budget, 1))
        assert queued.result()


@with_sqlite
def test_heavy_requests_get_503_and_store_nothing_while_the_budget_is_in_use(api, monkeypatch):
    store_history(api, 1000, 600)
    budget = MemoryBudget(1, max_active=1, max_queued=1, timeout=0)
    replace_budgets(monkeypatch, budget)
    rating = {"user_id": "u", "item_id": "1", "rating": 5, "explain": True}
    heavy_requests = [
        ("POST", "/v1/rank", {"user_id": "new", "policy": "thompson"}),
        ("POST", "/v1/rank", {"user_id": "u", "candidates": ["1"]}),
        ("GET", "/v1/users/u", None),
        ("POST", "/v1/ratings", rating),
        ("POST", "/v1/ratings/batch", {"ratings": [rating]}),
    ]
    with budget.reserve(1):
        for request in heavy_requests:
            api.request_error(*request, status=503)
        api.post_rating("1", 5, user_id="new", explain=True)
        api.post_rank("new", top_k=3)
    assert [api.request_json(*request).get("version") for request in heavy_requests] == [
        1,
        600,
        600,
        601,
        None,
    ]


@with_sqlite
def test_the_explanations_of_a_batch_share_the_cost_limit(api):
    store_history(api, 2500, 2500)
    rating = {"user_id": "u", "item_id": "1", "rating": 5}
    ratings = [rating | {"explain": True}] * limits.MAX_EXPLAINED_RATINGS
    problem = api.request_error("POST", "/v1/ratings/batch", {"ratings": ratings})
    assert "`explain` on 100 ratings" in problem["detail"]
    assert api.post_rating("1", 5)["version"] == 2501


@with_sqlite
@pytest.mark.parametrize(
    ("rating_count", "fields"), [(1500, {"top_k": 1}), (10, {"policy": "thompson"}), (600, {"explain": True})]
)
def test_the_estimates_cover_the_measured_memory(api, monkeypatch, rating_count, fields):
    class MeasuringBudget:
        @contextmanager
        def reserve(self, estimated_bytes):
            tracemalloc.start()
            try:
                yield
                ratios.append(tracemalloc.get_traced_memory()[1] / estimated_bytes)
            finally:
                tracemalloc.stop()

    ratios = []
    store_history(api, 2000, rating_count)
    replace_budgets(monkeypatch, MeasuringBudget())
    api.post_rank(**fields)
    assert 0.2 < max(ratios) <= 1
