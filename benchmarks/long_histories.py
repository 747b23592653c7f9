"""A rating and then a rank, and `GET /v1/users/{id}`, in CPU time of one worker on SQLite."""

import argparse
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import mean, median

import msgspec
import numpy as np

from benchmarks.measurement import print_header, print_row
from benchmarks.shop import measure_milliseconds
from explorank.service.engine.features import ItemInput
from explorank.service.engine.items import put_items
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.ratings import RatingRequest, record_ratings
from explorank.service.engine.service import Service
from explorank.service.engine.users import get_user
from explorank.service.settings import Settings, StoreSettings
from explorank.service.web.app import create_app
from tests.learned_fixtures import make_streaming_model_file

FEATURE_NAMES = [f"f{index}" for index in range(32)]
PAPERS_MODEL = {"features": FEATURE_NAMES, "feature_scale": 1, "length_scale": 4, "prior_mean": 3}
PAPERS_MODEL |= {"prior_variance": 1, "noise_variance": 1, "tau": 1}
MODEL_FILES = {
    "GP": lambda: PAPERS_MODEL,
    "mean tracker": lambda: PAPERS_MODEL | {"learner": "bmt"},
    "Kalman filter": lambda: PAPERS_MODEL | {"learner": "kalman", "drift_variance": 0.01},
    "learned": make_streaming_model_file,  # 4 features, and random weights
}


def draw_rating(rng, item_count):
    return RatingRequest("u", ItemInput(f"i{rng.integers(item_count)}"), int(rng.integers(1, 6)))


@contextmanager
def open_worker(model_file, rating_count, item_count):
    """Yields a worker whose user `u` has rated random items."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        store_settings = StoreSettings(data_dir=Path(directory), durability="none", timeout=60)
        service = Service(Settings(store_settings, access_log=False))
        with closing(service.store):
            response = create_app(service).test_client().put("/v1/models/default", json=model_file)
            assert response.status_code < 300, response.text
            features = rng.normal(size=(item_count, len(model_file["features"])))
            features += model_file.get("feature_mean", 0)
            put_items(service, [ItemInput(f"i{index}", row) for index, row in enumerate(features.tolist())])
            record_ratings(service, [draw_rating(rng, item_count) for _ in range(rating_count)])
            yield service


def measure_ranks(service, *, item_count, candidate_count, round_count):
    """Returns the times of a warm rank, and of a rating followed by a rank."""
    rng = np.random.default_rng(1)
    request = RankRequest("u", candidates=[f"i{index}" for index in range(candidate_count)], top_k=10)
    rank_candidates(service, request)
    warm_times = []
    changed_times = []
    for _ in range(round_count):
        warm_times.append(measure_milliseconds(rank_candidates, service, request))
        rating_time = measure_milliseconds(record_ratings, service, [draw_rating(rng, item_count)])
        changed_times.append(rating_time + measure_milliseconds(rank_candidates, service, request))
    return warm_times, changed_times


def measure_user_endpoint(rating_count, item_count):
    def encode_user(**page):
        return msgspec.json.encode(get_user(service, "u", None, **page))

    with open_worker(PAPERS_MODEL, rating_count, item_count) as service:
        times = [measure_milliseconds(encode_user, **page) for page in ({}, {}, {"limit": 100})]
    print_row(f"{rating_count:,}", f"{item_count:,}", *(f"{value:,.0f}" for value in times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=int, nargs="+", default=[50, 25_000])
    parser.add_argument("--items", type=int, default=5000)
    parser.add_argument("--candidates", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--models", nargs="*", choices=MODEL_FILES, default=[*MODEL_FILES])
    options = parser.parse_args()
    print_header("model", "ratings", "warm rank, ms", "rating and rank, median", "mean", "median ratio")
    for name in options.models:
        for rating_count in options.ratings:
            with open_worker(MODEL_FILES[name](), rating_count, options.items) as service:
                warm_times, changed_times = measure_ranks(
                    service,
                    item_count=options.items,
                    candidate_count=options.candidates,
                    round_count=options.rounds,
                )
            times = median(warm_times), median(changed_times), mean(changed_times)
            cells = [f"{value:.2f}" for value in times]
            print_row(name, f"{rating_count:,}", *cells, f"{times[1] / times[0]:.1f}×")
    print_header("ratings", "items", "whole user, first request, ms", "later requests", "a page of 100")
    measure_user_endpoint(max(options.ratings), options.items)


if __name__ == "__main__":
    main()
