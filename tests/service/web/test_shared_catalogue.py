"""Real gunicorn workers, which share one copy of the catalogue."""

import os
import signal
import sys

import pytest

from tests.process_memory import connect_to_worker, measure_shared_bytes
from tests.servers import ExplorankServer, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory is shared only on Linux")

ITEM_COUNT = 2000
FEATURE_COUNT = 100
FEATURE_BYTES = 8 * ITEM_COUNT * FEATURE_COUNT


def upload_items(client, offset):
    """Item n has the value (n + `offset`) mod `ITEM_COUNT` for every feature."""
    items = [
        {"item_id": f"i{n}", "features": [(n + offset) % ITEM_COUNT] * FEATURE_COUNT}
        for n in range(ITEM_COUNT)
    ]
    client.put("/v1/items", json={"items": items}).raise_for_status()


def find_best_item(server, pid):
    with connect_to_worker(server, pid) as client:
        return client.post("/v1/rank", json={"user_id": "u", "top_k": 1}).json()["options"][0]["item_id"]


def test_workers_share_the_catalogue_through_changes_and_a_kill(tmp_path):
    with ExplorankServer(tmp_path, "--store-timeout", 30) as server:
        server.http.put("/v1/models/default", json={"feature_scale": 1, "length_scale": 20, "beta": 0})
        upload_items(server.http, 0)
        server.http.post("/v1/ratings", json={"user_id": "u", "item_id": "i500", "rating": 5})
        wait_until(lambda: len(server.list_worker_pids()) == 2)
        for offset in range(1, 6):
            upload_items(server.http, offset)
            assert {find_best_item(server, pid) for pid in server.list_worker_pids()} == {f"i{500 - offset}"}
        old_pids = server.list_worker_pids()
        for pid in old_pids:
            os.kill(pid, signal.SIGKILL)
        new_pids = wait_until(lambda: set(server.list_worker_pids()) - set(old_pids))
        assert find_best_item(server, new_pids.pop()) == "i495"
        # At most two versions of each item remain, with their float32 points.
        wait_until(lambda: FEATURE_BYTES < measure_shared_bytes(server.process.pid) < 3.5 * FEATURE_BYTES)
