"""The memory of an instance whose workers share a large catalogue, and the time until a new worker ranks it.

The catalogue is uploaded while the workers run. Each worker then ranks all of it under each model, by default
and with `exact`, and searches it. Memory is read a few seconds later from Linux's /proc/PID/smaps_rollup.
"""

import argparse
import itertools
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack

import msgspec
import numpy as np

from benchmarks.measurement import print_header, print_row, print_table
from explorank.service.web.heap import TRIM_INTERVAL_SECONDS
from tests.large_catalogues import make_features, make_ratings
from tests.learned_fixtures import FEATURES, make_streaming_model_file
from tests.process_memory import connect_to_worker, measure_shared_bytes, read_memory_usage
from tests.servers import ExplorankServer, RedisServer, wait_until

FEATURE_COUNT = 32
RATING_COUNT = 50
FEATURE_NAMES = [*FEATURES, *(f"x{index}" for index in range(len(FEATURES), FEATURE_COUNT))]
PAPERS_MODEL = {"features": FEATURE_NAMES, "feature_scale": 1, "length_scale": FEATURE_COUNT**0.5}
MODEL_NAMES = ("papers", "default", "learned")
UPLOAD_SIZE = 20_000


def send_request(client, endpoint, body=None):
    content = None if body is None else msgspec.json.encode(body)
    response = client.request(
        *endpoint.split(), content=content, headers={"Content-Type": "application/json"}
    )
    assert response.is_success, response.text
    return response.json()


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def build_learned_file():
    """Random weights for all features. The memory of a ranking does not depend on them."""
    file = make_streaming_model_file()
    scales = {"feature_scale": [1.0] * FEATURE_COUNT, "length_scale": FEATURE_COUNT**0.5}
    file["learned"]["space"]["perceived"] |= scales
    return file | scales | {"features": FEATURE_NAMES, "feature_mean": [0.0] * FEATURE_COUNT}


def upload_data(client, item_count):
    rng = np.random.default_rng(0)
    features = make_features("uniform", item_count, FEATURE_COUNT, rng).round(4)
    first_item = {"item_id": "i0", "features": dict(zip(FEATURE_NAMES, features[0].tolist(), strict=True))}
    send_request(client, "PUT /v1/items", {"items": [first_item]})
    send_request(client, "PUT /v1/models/default", PAPERS_MODEL)
    for start in range(0, item_count, UPLOAD_SIZE):
        rows = enumerate(features[start : start + UPLOAD_SIZE].tolist(), start)
        items = [{"item_id": f"i{row}", "features": values} for row, values in rows]
        send_request(client, "PUT /v1/items", {"items": items})
    send_request(client, "PUT /v1/models/papers", PAPERS_MODEL)
    send_request(client, "PUT /v1/models/learned", build_learned_file())
    client.delete("/v1/models/default").raise_for_status()
    rows, ratings = make_ratings(features, RATING_COUNT, rng)
    events = [
        {"user_id": "u", "item_id": f"i{row}", "rating": rating}
        for row, rating in zip(rows.tolist(), ratings.tolist(), strict=True)
    ]
    send_request(client, "POST /v1/ratings/batch", {"ratings": events})


def rank_catalogue(client, model="papers", exact=False):
    return send_request(
        client, "POST /v1/rank", {"user_id": "u", "top_k": 10, "model": model, "exact": exact}
    )


def use_worker(server, pid):
    """Returns the seconds of the worker's first search."""
    with connect_to_worker(server, pid) as client:
        for model, exact in itertools.product(MODEL_NAMES, (False, True)):
            rank_catalogue(client, model, exact)
        return measure_seconds(send_request, client, "GET /v1/items?q=i12345&limit=10")


def replace_worker(server):
    """Kills a worker, and returns the id of its successor after that has ranked the whole catalogue."""
    old_pids = server.list_worker_pids()
    os.kill(old_pids[0], signal.SIGKILL)
    (pid,) = wait_until(lambda: set(server.list_worker_pids()) - set(old_pids))
    with connect_to_worker(server, pid) as client:
        rank_catalogue(client)
    return pid


def print_memory(pids_by_name):
    time.sleep(2 * TRIM_INTERVAL_SECONDS)
    for name, pid in pids_by_name.items():
        print_row(name, *(f"{size / 1e6:,.0f}" for size in read_memory_usage(pid)))


def restart_instance(server):
    server.kill()
    rank_catalogue(server.start().http)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--store", choices=["redis", "sqlite"], default="redis")
    options = parser.parse_args()
    if sys.platform != "linux":
        print("Skipped shared_catalogue: it needs Linux.")
        return
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        redis_url = stack.enter_context(RedisServer(directory)).url if options.store == "redis" else None
        server = stack.enter_context(
            ExplorankServer(directory, *(["--redis-url", redis_url] * bool(redis_url)))
        )
        wait_until(lambda: len(server.list_worker_pids()) == 2)
        first_pid, second_pid = server.list_worker_pids()
        with connect_to_worker(server, first_pid) as client:
            upload_seconds = measure_seconds(upload_data, client, options.items)
        search_seconds = [use_worker(server, pid) for pid in (first_pid, second_pid)]

        print_header(f"{options.items:,} × {FEATURE_COUNT}", "private MB", "proportional MB", "resident MB")
        print_memory(
            {
                "the first worker, which received the upload": first_pid,
                "a further worker": second_pid,
                "the background process": server.list_job_pids()[0],
            }
        )
        shared_megabytes = measure_shared_bytes(server.process.pid) / 1e6
        start = time.perf_counter()
        new_pid = replace_worker(server)
        ready_seconds = time.perf_counter() - start
        use_worker(server, new_pid)
        print_memory({"a worker that replaced a killed one": new_pid})
        restart_seconds = measure_seconds(restart_instance, server)
        rows = [
            ("the shared copy, with the values of three models", f"{shared_megabytes:,.0f} MB"),
            ("uploading the catalogue over HTTP", f"{upload_seconds:.1f} s"),
            ("from killing a worker to its successor's first ranking", f"{ready_seconds:.1f} s"),
            ("from starting an instance to its first ranking", f"{restart_seconds:.1f} s"),
            ("a worker's first search with `q`", f"{max(search_seconds):.1f} s"),
        ]
        print_table(("measure", "value"), rows)


if __name__ == "__main__":
    main()
