"""explorank and the stock service on one Redis, with the same data, and wrk as the load generator."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import httpx
import numpy as np

from tests.servers import ROOT, ExplorankServer, ManagedProcess, RedisServer, find_free_port

ROUND_SECONDS = int(os.environ.get("BENCH_SECONDS", 1))
ROUND_COUNT = int(os.environ.get("BENCH_ROUNDS", 9))
CONNECTION_COUNT = 8
WARM_USER_COUNT = 200

_seeds = itertools.count()


@dataclass(frozen=True)
class Workload:
    rating_count: int
    candidate_count: int
    feature_count: int
    user_count: int = 200
    item_count: int = 5000

    def __str__(self):
        return f"{self.rating_count:,} × {self.candidate_count:,} × {self.feature_count}"


RANK_WORKLOADS = [
    Workload(10, 100, 4, user_count=10_000),
    Workload(50, 1000, 32, user_count=2000),
    Workload(200, 1000, 32, user_count=600),
    Workload(50, 1000, 384, user_count=1000),
]


class LoadResult(NamedTuple):
    requests_per_second: float
    p50_ms: float
    p99_ms: float


class StockServer(ManagedProcess):
    """The stock service under one gunicorn worker, of the default class unless `options` name another."""

    def __init__(self, directory, redis_url, *options):
        address = f"127.0.0.1:{find_free_port()}"
        self.url = f"http://{address}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        command = [sys.executable, "-m", "gunicorn", "--no-control-socket", "-b", address, *options]
        env = {"REDIS_URL": redis_url, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        super().__init__([*command, "benchmarks.stock_service:app"], Path(directory, "stock.log"), env)

    def is_up(self):
        return self.http.post("/floor", json={"user_id": "u0"}).is_success


class LoadTest:
    """Both services, loaded with one workload's data. explorank checks keys, and counts and logs requests."""

    def __init__(self, stack, workload, redis_options=()):
        self.workload = workload
        self.stack = stack
        self.rng = np.random.default_rng(0)
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.redis = stack.enter_context(RedisServer(self.directory, *redis_options))
        self.features = self.rng.normal(size=(workload.item_count, workload.feature_count)).round(6)
        self.model = {
            "learner": "gp",
            "features": [f"x{index}" for index in range(workload.feature_count)],
            "feature_scale": 1,
            "length_scale": workload.feature_count**0.5,
            "prior_mean": 3,
            "prior_variance": 1,
            "noise_variance": 1,
            "beta": 1,
            "tau": 1,
        }
        self.histories = [
            [
                {"user_id": f"u{user}", "item_id": f"i{item}", "rating": int(self.rng.integers(1, 6))}
                for item in self.rng.choice(workload.item_count, workload.rating_count, replace=False)
            ]
            for user in range(workload.user_count)
        ]
        self.stock = stack.enter_context(StockServer(self.directory, self.redis.url))
        self.upload_catalogue(self.stock)
        with self.redis.client.pipeline(transaction=False) as pipeline:
            for history in self.histories:
                pipeline.rpush(f"stock:user:{history[0]['user_id']}", *map(json.dumps, history))
            pipeline.execute()
        self.explorank = self.start_explorank("--redis-url", self.redis.url)
        self.upload_data(self.explorank)

    def start_explorank(self, *options, **server_options):
        directory = tempfile.mkdtemp(dir=self.directory)
        server_options.setdefault("workers", 1)
        server = ExplorankServer(directory, "--admin-key", "benchmark", *options, **server_options)
        server.http.headers["Authorization"] = "Bearer benchmark"
        return self.stack.enter_context(server)

    def build_items(self):
        return [{"item_id": f"i{index}", "features": row} for index, row in enumerate(self.features.tolist())]

    def upload_catalogue(self, server):
        server.http.put("/v1/models/default", json=self.model).raise_for_status()
        for items in itertools.batched(self.build_items(), 2500, strict=False):
            server.http.put("/v1/items", json={"items": items}).raise_for_status()

    def upload_data(self, server):
        self.upload_catalogue(server)
        for ratings in itertools.batched(itertools.chain(*self.histories), 10_000, strict=False):
            assert not server.http.post("/v1/ratings/batch", json={"ratings": ratings}).json()["refused"]

    def build_rank_requests(self, **fields):
        """Requests for the top 10 of varying candidates."""
        item_count, candidate_count = self.workload.item_count, self.workload.candidate_count
        samples = (self.rng.choice(item_count, candidate_count, replace=False) for _ in range(101))
        return [
            ("/v1/rank", {"candidates": [f"i{item}" for item in sample], "top_k": 10, **fields})
            for sample in samples
        ]

    def build_rating_requests(self):
        return [("/v1/ratings", {"item_id": f"i{item}", "rating": item % 5 + 1}) for item in range(101)]

    def build_mixed_requests(self):
        """Rankings and ratings in turn."""
        pairs = zip(self.build_rank_requests(), self.build_rating_requests(), strict=True)
        return list(itertools.chain(*pairs))

    def warm_up(self, server, requests):
        """Fills the server's caches, and checks its responses against the stock service's."""
        path, body = requests[0]
        item_ids = [f"i{item}" for item in range(self.workload.item_count)]
        server.http.post(path, json={"user_id": "u0", "candidates": item_ids, "top_k": 1})
        for user in range(min(self.workload.user_count, WARM_USER_COUNT)):
            ranking = server.http.post(path, json={"user_id": f"u{user}", **body}).raise_for_status().json()
            if user < 2:
                stock_body = {"user_id": f"u{user}", "candidates": body["candidates"]}
                stock_options = self.stock.http.post(path, json=stock_body).json()["options"]
                expected = {option["item_id"]: option for option in stock_options}
                for option, name in itertools.product(ranking["options"], ("mean", "sd", "probability")):
                    assert abs(option[name] - expected[option["item_id"]][name]) < 1e-4

    def run_wrk(
        self,
        server,
        requests,
        *,
        user_count=None,
        delay_ms=0.0,
        seconds=ROUND_SECONDS,
        connection_count=CONNECTION_COUNT,
    ):
        request_file = self.directory / "requests.txt"
        request_file.write_text(
            "".join(f"{path} {json.dumps(body, separators=(',', ':'))[1:]}\n" for path, body in requests)
        )
        command = ["wrk", "-t1", f"-c{connection_count}", f"-d{seconds}s", "--timeout=30s"]
        command += ["-s", ROOT / "benchmarks" / "load.lua", server.url, "--"]
        command += [request_file, user_count or self.workload.user_count, delay_ms, next(_seeds)]
        output = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout
        *result, error_count = map(float, output.rpartition("RESULT")[2].split())
        assert not error_count, output
        server.is_up()  # waits for the abandoned requests, which would slow the next round
        return LoadResult(*result)

    def measure_throughput(self, *cases, **options):
        """Requests a second of each (server, requests) case: the mean of interleaved rounds."""
        rounds = [
            [self.run_wrk(*case, **options).requests_per_second for case in cases] for _ in range(ROUND_COUNT)
        ]
        return [mean(rates) for rates in zip(*rounds, strict=True)]


@contextmanager
def start_load_test(workload, redis_options=()):
    with ExitStack() as stack:
        yield LoadTest(stack, workload, redis_options)
