"""The top 10 of a large catalogue: the first rank after a rating, in CPU time of one worker on SQLite.

Each round times scikit-learn's `predict` for a new user and then, for each case, that user's first ranking
after a rating and the same ranking with `exact`. Recall and errors are against the ranking with `exact`.
"""

import argparse
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import numpy as np
import pandas as pd
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from benchmarks.measurement import print_header, print_row
from explorank.data.item_filter import Operators
from explorank.evaluation import fit_model, read_log
from explorank.service.engine.features import ItemInput
from explorank.service.engine.items import put_items
from explorank.service.engine.models import put_model
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.ratings import RatingRequest, record_ratings
from explorank.service.engine.service import Service
from explorank.service.settings import Settings, StoreSettings
from tests.large_catalogues import make_features, make_ratings

FEATURE_NAMES = [f"x{index}" for index in range(32)]
CATEGORY_COUNT = 200
RATING_COUNT = 50
LONG_RATING_COUNT = 1500
PAPERS_MODEL = {
    "features": FEATURE_NAMES,
    "feature_scale": 1,
    "length_scale": len(FEATURE_NAMES) ** 0.5,
    "prior_mean": 3,
    "prior_variance": 1,
    "noise_variance": 1,
    "tau": 1,
}
CASES = {
    "GP, length scale √32": {"model": "gp"},
    "GP, with a filter and exclusions": {
        "model": "gp",
        "filter": {"x0": Operators(gt=-0.5)},
        "exclude": [f"i{row}" for row in range(0, 50_000, 500)],
        "exclude_tried": True,
    },
    "the default": {"model": "default"},
    "`learned`": {"model": "learned"},
    "mean tracker": {"model": "bmt"},
    "Kalman filter": {"model": "kalman"},
}


def fit_learned_model(features, rng, *, user_count=300, choice_count=15, item_count=3000):
    """Fits `learned` to users who choose among the first items by popularity, taste and their last choice."""
    features = features[:item_count]
    categories = np.arange(item_count) % CATEGORY_COUNT
    tastes = rng.normal(0, 0.15, (user_count, features.shape[1])) @ features.T
    utilities = tastes + rng.normal(size=item_count)
    chosen = rng.integers(item_count, size=user_count)
    steps = []
    for step in range(choice_count):
        by_last = 0.1 * features[chosen] @ features.T + 2 * (categories[chosen, None] == categories)
        chosen = (utilities + by_last + rng.gumbel(size=utilities.shape)).argmax(axis=1)
        utilities[np.arange(user_count), chosen] = -np.inf
        ratings = 2.5 + tastes[np.arange(user_count), chosen] + rng.normal(0, 0.5, user_count)
        columns = {"user_id": range(user_count), "item_id": [f"i{row}" for row in chosen]}
        steps.append(
            pd.DataFrame(columns | {"rating": ratings.round().clip(1, 5), "timestamp": step * 86_400})
        )
    items = pd.DataFrame(features, columns=FEATURE_NAMES)
    items["item_id"] = [f"i{row}" for row in range(item_count)]
    items["category"] = [f"c{category}" for category in categories]
    log = read_log(pd.concat(steps, ignore_index=True), items, features=FEATURE_NAMES)
    return fit_model(log, "learned").model.to_file()


@contextmanager
def open_service(features, learned_model):
    """Yields a worker with these items, its own default model, and the other models of `CASES`."""
    with tempfile.TemporaryDirectory() as directory:
        service = Service(Settings(StoreSettings(data_dir=Path(directory), durability="none", timeout=60)))
        with closing(service.store):
            put_model(service, "gp", PAPERS_MODEL)
            for start in range(0, len(features), 100_000):
                rows = enumerate(features[start : start + 100_000].tolist(), start)
                items = [
                    ItemInput(f"i{row}", values, category=f"c{row % CATEGORY_COUNT}") for row, values in rows
                ]
                put_items(service, items)
            put_model(service, "learned", learned_model)
            for learner in "bmt", "kalman":
                put_model(service, learner, {"learner": learner})
            yield service


def measure_call(function, *arguments, **keywords):
    """Returns the result and the CPU milliseconds."""
    start = time.process_time()
    result = function(*arguments, **keywords)
    return result, 1000 * (time.process_time() - start)


def rank_after_rating(service, request, rows, ratings):
    """Stores all but the last rating and ranks, then stores the last, and measures the next ranking."""
    events = [
        RatingRequest(request.user_id, ItemInput(f"i{row}"), rating)
        for row, rating in zip(rows.tolist(), ratings.tolist(), strict=True)
    ]
    record_ratings(service, events[:-1])
    rank_candidates(service, replace(request, candidates=["i0"]))
    record_ratings(service, events[-1:])
    return measure_call(rank_candidates, service, request)


def measure_round(service, features, user, rng):
    """Yields for each case whether it was approximate, its recall and error, three times and the ratio."""
    rows, ratings = make_ratings(features, RATING_COUNT, rng)
    regressor = GaussianProcessRegressor(RBF(PAPERS_MODEL["length_scale"]), alpha=1, optimizer=None)
    regressor.fit(features[rows], ratings - 3)
    _, baseline_time = measure_call(regressor.predict, features, return_std=True)
    for name, fields in CASES.items():
        request = RankRequest(f"{name} {user}", top_k=10, **fields)
        ranking, rank_time = rank_after_rating(service, request, rows, ratings)
        exact, exact_time = measure_call(rank_candidates, service, replace(request, exact=True))
        expected = {option.item_id: option.probability for option in exact.options}
        errors = [
            abs(option.probability / expected[option.item_id] - 1)
            for option in ranking.options
            if option.item_id in expected
        ]
        times = rank_time, exact_time, baseline_time
        yield ranking.approximate, len(errors) / 10, max(errors), *times, baseline_time / rank_time


def measure_layout(layout, *, item_count, user_count):
    rng = np.random.default_rng(0)
    features = make_features(layout, item_count, len(FEATURE_NAMES), rng)
    with open_service(features, fit_learned_model(features, rng)) as service:
        # The first round is not reported. It derives each model's values of every item.
        _, *rounds = ([*measure_round(service, features, user, rng)] for user in range(user_count + 1))
        for name, results in zip(CASES, zip(*rounds, strict=True), strict=True):
            is_approximate, recalls, errors, *times, ratios = zip(*results, strict=True)
            accuracy = f"{sum(is_approximate)} of {user_count}", f"{mean(recalls):.2f}", f"{max(errors):.1%}"
            medians = (f"{median(values):,.0f}" for values in times)
            print_row(layout, name, *accuracy, *medians, f"{median(ratios):.0f}×")
        history = make_ratings(features, LONG_RATING_COUNT, rng)
        ranking, rank_time = rank_after_rating(service, RankRequest("long", top_k=10), *history)
        name = f"the default, {LONG_RATING_COUNT:,} ratings"
        print_row(layout, name, f"{ranking.approximate:d} of 1", "", "", f"{rank_time:,.0f}", "", "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument("--users", type=int, default=5)
    parser.add_argument("--layouts", nargs="+", default=["uniform", "clustered"])
    options = parser.parse_args()
    accuracy_columns = "approximate", "recall", "largest error"
    print_header("features", "model", *accuracy_columns, "ms", "`exact` ms", "scikit-learn ms", "ratio")
    for layout in options.layouts:
        measure_layout(layout, item_count=options.items, user_count=options.users)


if __name__ == "__main__":
    main()
