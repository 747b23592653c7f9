import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from explorank.service.engine.service import Service
from explorank.service.jobs.compaction import run_requested_compactions
from explorank.service.settings import Settings
from explorank.service.web.app import create_app


class ApiClient(httpx.Client):
    """A client of one in-process worker. Its methods assert the status, and return the JSON body."""

    def __init__(self, store, memory=None, **settings):
        self.service = Service(Settings(store, access_log=False, **settings), memory)
        self.app = create_app(self.service)
        super().__init__(transport=httpx.WSGITransport(self.app), base_url="http://localhost", verify=False)

    def request_json(self, method, path, body=None):
        response = self.request(method, path, json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def request_error(self, method, path, body=None, status=422):
        response = self.request(method, path, json=body)
        assert (response.status_code, response.headers["content-type"]) == (
            status,
            "application/problem+json",
        )
        return response.json()

    def put_model(self, name="default", **file):
        return self.request_json("PUT", f"/v1/models/{name}", file)

    def put_items(self, features, **fields):
        """`features` maps each item id to its features."""
        items = [{"item_id": item, "features": values, **fields} for item, values in features.items()]
        return self.request_json("PUT", "/v1/items", {"items": items})

    def post_rating(self, item_id, rating, user_id="u", **fields):
        return self.request_json(
            "POST", "/v1/ratings", {"user_id": user_id, "item_id": item_id, "rating": rating, **fields}
        )

    def post_rank(self, user_id="u", **fields):
        return self.request_json("POST", "/v1/rank", {"user_id": user_id, **fields})

    def get_option_values(self, name, user_id="u", **fields):
        """Return one field of the ranked options, by item id."""
        return {option["item_id"]: option[name] for option in self.post_rank(user_id, **fields)["options"]}


@pytest.fixture
def start_worker(store_settings):
    """A function that starts another worker on the test's store."""
    workers = []

    def start_client(store=store_settings, **settings):
        workers.append(ApiClient(store, **settings))
        return workers[-1]

    yield start_client
    for api in workers:
        api.service.store.close()


@pytest.fixture
def compaction_job(store_settings):
    """A thread that serves `POST /v1/compaction`, as a server's background process does."""
    stop_event = threading.Event()

    def serve_requests():
        service = Service(Settings(store_settings))
        with closing(service.store):
            while not stop_event.wait(0.05):
                run_requested_compactions(service)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(serve_requests)
        yield
        stop_event.set()
        future.result()


@pytest.fixture
def api(start_worker):
    return start_worker()


@pytest.fixture
def line_api(api):
    """Items a to e at x = 0 to 4, under a GP with prior mean 3 and every other parameter 1."""
    api.put_model(
        features=["x"],
        feature_scale=1,
        prior_mean=3,
        prior_variance=1,
        noise_variance=1,
        length_scale=1,
        tau=1,
    )
    api.put_items({item: [x] for x, item in enumerate("abcde")})
    return api
