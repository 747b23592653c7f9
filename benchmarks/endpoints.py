"""Latency of the service's other endpoints, one request at a time, each against a baseline."""

import itertools
import json
import subprocess
import sys
import timeit
from functools import partial
from http.client import HTTPConnection
from statistics import median

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

from benchmarks.load_test import Workload, start_load_test
from benchmarks.measurement import print_header, print_row

DURABLE_REDIS = ("--appendonly", "yes", "--appendfsync", "always")


def prepare_request(server, endpoint, *bodies):
    """A function that sends the next of `bodies`, which are encoded beforehand, to "METHOD /path"."""
    connection = HTTPConnection(server.url.removeprefix("http://"))
    encoded_bodies = itertools.cycle([json.dumps(body).encode() for body in bodies])
    headers = {"Content-Type": "application/json", "Authorization": "Bearer benchmark"}

    def send_request():
        connection.request(*endpoint.split(), next(encoded_bodies), headers)
        response = connection.getresponse()
        content = response.read()
        assert response.status < 300, content

    return send_request


def chain_calls(*functions):
    return lambda: [function() for function in functions]


def compare_latency(label, baseline_label, functions, round_count=15):
    """Prints the median times of `functions`, the baseline's and then explorank's, after a warm-up round."""
    rounds = [[timeit.timeit(function, number=1) for function in functions] for _ in range(round_count + 1)]
    baseline_ms, explorank_ms = (1000 * median(times) for times in zip(*rounds[1:], strict=True))
    ratio = baseline_ms / explorank_ms
    print_row(label, baseline_label, f"{baseline_ms:,.1f}", f"{explorank_ms:,.1f}", f"{ratio:.1f}×")


def start_both_stores(test):
    """A loaded explorank server by store name."""
    sqlite_server = test.start_explorank()
    test.upload_data(sqlite_server)
    return {"Redis": test.explorank, "SQLite": sqlite_server}


def compare_ranks(test, sqlite_server):
    requests = test.build_rank_requests()[:16]
    bodies = [{"user_id": f"u{user}", **body} for user, (_, body) in enumerate(requests)]
    stock_rank = prepare_request(test.stock, "POST /v1/rank", *bodies)
    inline_items = [item | {"item_id": f"new-{item['item_id']}"} for item in test.build_items()[:1000]]
    stock_upload = prepare_request(test.stock, "PUT /v1/items", {"items": inline_items})
    inline_rank = prepare_request(
        test.explorank, "POST /v1/rank", {"user_id": "u0", "top_k": 10, "candidates": inline_items}
    )
    explained_rank = prepare_request(
        test.explorank, "POST /v1/rank", *(body | {"explain": True} for body in bodies)
    )
    sqlite_rank = prepare_request(sqlite_server, "POST /v1/rank", *bodies)
    stock_inline_rank = chain_calls(stock_upload, stock_rank)
    compare_latency("rank 1,000 × 32 inline", "stock: upload, then rank", (stock_inline_rank, inline_rank))
    compare_latency("rank 1,000 × 32 with `explain`", "stock, unexplained", (stock_rank, explained_rank))
    compare_latency("rank 1,000 × 32 on SQLite", "stock on Redis", (stock_rank, sqlite_rank))


def compare_batches(test, servers):
    ratings = [{"user_id": f"new{item % 100}", "item_id": f"i{item}", "rating": 4} for item in range(1000)]
    single_requests = chain_calls(*[prepare_request(test.stock, "POST /v1/ratings", *ratings)] * 1000)
    for store_name, server in servers.items():
        batch = prepare_request(server, "POST /v1/ratings/batch", {"ratings": ratings})
        label = f"a batch of 1,000 ratings on {store_name}"
        compare_latency(label, "stock, one by one", (single_requests, batch), round_count=1)


def compare_uploads(test):
    items, servers = test.build_items(), (test.stock, test.explorank)
    changes = [
        {"items": [item | {"features": np.roll(item["features"], shift).tolist()} for item in items]}
        for shift in (1, 2)
    ]
    uploads = [prepare_request(server, "PUT /v1/items", *changes) for server in servers]
    compare_latency("upload 5,000 × 32 changed items", "stock", uploads, round_count=5)
    batches = [[item | {"item_id": f"{index}-{item['item_id']}"} for item in items] for index in range(6)]
    rank_bodies = [
        {"user_id": "u0", "top_k": 10, "candidates": [item["item_id"] for item in batch]} for batch in batches
    ]
    uploads_and_ranks = [
        chain_calls(
            prepare_request(server, "PUT /v1/items", *({"items": batch} for batch in batches)),
            prepare_request(server, "POST /v1/rank", *rank_bodies),
        )
        for server in servers
    ]
    compare_latency("upload 5,000 × 32 new items, and rank them", "stock", uploads_and_ranks, round_count=5)


def compare_durable_ratings():
    with start_load_test(Workload(10, 100, 4, user_count=20), DURABLE_REDIS) as test:
        rating = {"user_id": "u0", "item_id": "i0", "rating": 4}
        for store_name, server in start_both_stores(test).items():
            requests = [prepare_request(each, "POST /v1/ratings", rating) for each in (test.stock, server)]
            label = f"a rating, synced to disk, on {store_name}"
            compare_latency(label, "stock, `appendfsync always`", requests, round_count=200)


def compare_long_history():
    with start_load_test(Workload(2000, 1000, 32, user_count=1)) as test:
        servers = test.stock, test.explorank
        rank_body = {"user_id": "u0", **test.build_rank_requests()[0][1]}
        rating_body = {"user_id": "u0", "item_id": "i0", "rating": 4}
        ranks = [prepare_request(server, "POST /v1/rank", rank_body) for server in servers]
        ratings = [prepare_request(server, "POST /v1/ratings", rating_body) for server in servers]
        compare_latency("rank 1,000 × 32 for 2,000 ratings", "stock", ranks, round_count=3)
        ratings_and_ranks = list(map(chain_calls, ratings, ranks, strict=True))
        compare_latency("a rating, then the same", "stock", ratings_and_ranks, round_count=3)


def compare_whole_catalogue(item_count):
    with start_load_test(Workload(50, item_count, 32, user_count=1, item_count=item_count)) as test:
        chosen = test.features[[int(rating["item_id"][1:]) for rating in test.histories[0]]]
        ratings = np.array([rating["rating"] for rating in test.histories[0]])
        kernel = ConstantKernel(1) * RBF(test.model["length_scale"])
        regressor = GaussianProcessRegressor(kernel, alpha=1, optimizer=None).fit(chosen, ratings - 3)
        baseline = partial(regressor.predict, test.features, return_std=True)
        rank = prepare_request(test.explorank, "POST /v1/rank", {"user_id": "u0", "top_k": 10})
        compare_latency(
            f"rank all of {item_count:,} × 32 over HTTP", "scikit-learn's `predict`", (baseline, rank)
        )


def main():
    print_header("operation", "baseline", "baseline ms", "explorank ms", "ratio")
    with start_load_test(Workload(50, 1000, 32, user_count=20)) as test:
        servers = start_both_stores(test)
        compare_ranks(test, servers["SQLite"])
        compare_batches(test, servers)
        compare_uploads(test)
    compare_durable_ratings()
    compare_long_history()
    for item_count in 10_000, 100_000:
        compare_whole_catalogue(item_count)
    commands = [sys.executable, "-c", "import numpy"], [sys.executable, "-m", "explorank.cli", "--help"]
    launches = [partial(subprocess.check_output, command) for command in commands]
    compare_latency("`explorank --help`", '`python -c "import numpy"`', launches, round_count=7)


if __name__ == "__main__":
    main()
