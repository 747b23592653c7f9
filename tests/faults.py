"""Sends ratings, some twice, through a scenario's faults, and counts the lost and the duplicated ones.

Items are stored, the store is compacted and exports are taken meanwhile.
"""

import json
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

from explorank.data.export.reader import ExportReader
from explorank.data.records import decode_event_id
from explorank.service.engine.service import Service
from explorank.service.errors import UnavailableError
from explorank.service.settings import Settings, StoreSettings
from explorank.service.transfer.export import export_store
from tests.reference import textbook
from tests.servers import ExplorankServer, wait_until

WRITER_COUNT = 32
ITEM_COUNT = 40
RATINGS_PER_USER = 50
GP_PARAMETERS = {"prior_mean": 3, "prior_variance": 1, "noise_variance": 1, "length_scale": 1.5}
RETRY_SECONDS = 0.2
TIMEOUT_SECONDS = 120


class FaultInjectionResult(NamedTuple):
    ratings: int
    retries: int
    faults: int
    exports: int  # that succeeded
    failed_exports: int
    compactions: int
    lost: int  # acknowledged ratings and items that the store lacks, and ratings that an export lacks
    duplicated: int
    max_error: float  # of any served mean or sd, against the reference GP on the ratings that were sent


class RatingWriters:
    """Posts ratings on concurrent connections, and retries each until it is acknowledged."""

    def __init__(self, port):
        self.port = port
        self.acknowledged_ids = []
        self.failed_ids = []

    def submit_ratings(self, executor, bodies):
        return [
            executor.submit(self.post_ratings, bodies[index::WRITER_COUNT]) for index in range(WRITER_COUNT)
        ]

    def post_ratings(self, bodies):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            for body in bodies:
                wait_until(partial(self.try_post_rating, connection, body), TIMEOUT_SECONDS)
                self.acknowledged_ids.append(body["event_id"])

    def try_post_rating(self, connection, body):
        try:
            content = json.dumps(body).encode()
            connection.request("POST", "/v1/ratings", content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read()
            assert response.status in (200, 201, 503), content
            if response.status != 503:
                return True
        except OSError, HTTPException:
            connection.close()
        self.failed_ids.append(body["event_id"])
        time.sleep(RETRY_SECONDS)
        return False


class Maintenance:
    """What an operator does while ratings arrive."""

    def __init__(self, server, store_settings):
        self.server = server
        self.store_settings = store_settings
        self.stop = threading.Event()
        self.item_ids = []  # those that were acknowledged
        self.counts = Counter()

    def update_items(self):
        """Adds items, and supersedes a version of another, so that compaction has something to remove."""
        while not self.stop.wait(0.5):
            index = len(self.item_ids)
            items = [{"item_id": name, "features": [index] * 4} for name in (f"new{index}", "updated")]
            request_json(self.server, "PUT", "/v1/items", {"items": items})
            self.item_ids.append(f"new{index}")

    def run_compactions(self):
        while not (self.counts["compactions"] and self.stop.wait(3)):
            request_json(self.server, "POST", "/v1/compaction", {"older_than_seconds": 0})
            self.counts["compactions"] += 1

    def verify_export(self, acknowledged_ids):
        """Exports until it succeeds, and counts the ratings acknowledged earlier that the export lacks."""
        directory = self.store_settings.data_dir.with_name("export")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            expected_ids = set(acknowledged_ids)
            service = Service(Settings(self.store_settings))
            with closing(service.store), suppress(UnavailableError):
                export_store(service, directory)
                break
            self.counts["failed_exports"] += 1
            assert time.monotonic() < deadline
            time.sleep(1)
        logs = ExportReader(directory).iter_logs()
        exported_ids = [decode_event_id(event.key) for _, events in logs for event in events]
        shutil.rmtree(directory)
        self.counts["exports"] += 1
        self.counts["lost"] += len(expected_ids.difference(exported_ids))
        self.counts["duplicated"] += len(exported_ids) - len(set(exported_ids))


class Workload:
    """Random ratings of a small catalogue."""

    def __init__(self, rating_count):
        rng = np.random.default_rng(0)
        self.user_count = rating_count // RATINGS_PER_USER
        self.features = rng.normal(size=(ITEM_COUNT, 4))
        self.items = rng.integers(ITEM_COUNT, size=rating_count)
        self.ratings = rng.integers(1, 6, rating_count)
        self.users = rng.permutation(rating_count) % self.user_count
        # A tenth of the events are sent twice, adjacently, and therefore by two writers at once.
        events = np.sort(np.r_[np.arange(rating_count), rng.choice(rating_count, rating_count // 10)])
        self.bodies = [
            {
                "user_id": f"u{self.users[event]}",
                "item_id": str(self.items[event]),
                "rating": int(self.ratings[event]),
                "event_id": f"e{event}",
            }
            for event in events
        ]

    def upload_catalogue(self, server):
        model = {"features": list("abcd"), "feature_scale": 1, "tau": 1, **GP_PARAMETERS}
        items = [{"item_id": str(item), "features": row} for item, row in enumerate(self.features.tolist())]
        request_json(server, "PUT", "/v1/models/default", model)
        request_json(server, "PUT", "/v1/items", {"items": items})

    def count_stored_events(self, server):
        users = (request_json(server, "GET", f"/v1/users/u{user}") for user in range(self.user_count))
        return Counter(event["event_id"] for user in users for event in user["ratings"])

    def compute_max_error(self, server):
        max_error = 0.0
        for user in range(self.user_count):
            body = {"user_id": f"u{user}", "candidates": [*map(str, range(ITEM_COUNT))]}
            options = request_json(server, "POST", "/v1/rank", body)["options"]
            options.sort(key=lambda option: int(option["item_id"]))
            served = np.array([(option["mean"], option["sd"]) for option in options]).T
            is_own = self.users == user
            expected = textbook.predict_gp(
                self.features[self.items[is_own]], self.ratings[is_own], self.features, **GP_PARAMETERS
            )
            max_error = np.maximum(max_error, np.abs(served - expected).max())  # propagates NaN
        return float(max_error)


def run_fault_injection(directory, scenario, rating_count):
    """Runs a service with default settings. Each fault begins early in its own share of the ratings."""
    workload = Workload(rating_count)
    store_settings = StoreSettings(scenario.redis_url, Path(directory, "store"))
    options = ("--redis-url", scenario.redis_url) if scenario.redis_url else ()
    with (
        ExplorankServer(
            directory, "--no-access-log", "--data-dir", store_settings.data_dir, *options
        ) as server,
        ThreadPoolExecutor(WRITER_COUNT + 3) as executor,
    ):
        workload.upload_catalogue(server)
        writers = RatingWriters(server.port)
        maintenance = Maintenance(server, store_settings)
        loops = [executor.submit(maintenance.update_items), executor.submit(maintenance.run_compactions)]
        try:
            bounds = np.linspace(0, len(workload.bodies), len(scenario.faults) + 1, dtype=int)
            for fault, start, end in zip(scenario.faults, bounds, bounds[1:], strict=False):
                futures = writers.submit_ratings(executor, workload.bodies[start:end])
                threshold = start + (end - start) // 4
                while len(writers.acknowledged_ids) < threshold and not all(each.done() for each in futures):
                    time.sleep(0.002)
                futures.append(executor.submit(maintenance.verify_export, writers.acknowledged_ids))
                fault(server)
                for future in futures:
                    future.result()
        finally:
            maintenance.stop.set()
        for future in loops:
            future.result()

        stored_counts = workload.count_stored_events(server)
        ranking = request_json(server, "POST", "/v1/rank", {"user_id": "u0"})
        lost_item_ids = set(maintenance.item_ids) - {option["item_id"] for option in ranking["options"]}
        lost_event_ids = set(writers.acknowledged_ids) - stored_counts.keys()
        counts = maintenance.counts
        return FaultInjectionResult(
            ratings=len(set(writers.acknowledged_ids)),
            retries=len(writers.failed_ids),
            faults=len(scenario.faults),
            exports=counts["exports"],
            failed_exports=counts["failed_exports"],
            compactions=counts["compactions"],
            lost=len(lost_event_ids) + len(lost_item_ids) + counts["lost"],
            duplicated=stored_counts.total() - len(stored_counts) + counts["duplicated"],
            max_error=workload.compute_max_error(server),
        )


def request_json(server, method, path, body=None):
    """Returns the JSON of a successful response, retrying on 503 and on connection errors."""

    def try_request():
        with suppress(httpx.TransportError):
            response = server.http.request(method, path, json=body)
            if response.status_code != 503:
                assert response.is_success, response.text
                return [response.json()]
        time.sleep(RETRY_SECONDS)
        return None

    return wait_until(try_request, TIMEOUT_SECONDS)[0]
