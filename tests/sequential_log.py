"""A log that a trained model predicts well and the cold-start model does not: each item leads to the next."""

import numpy as np

ITEM_COUNT = 60
START_TIME = 1_700_000_000


def make_items(has_features=True):
    features = np.random.default_rng(0).normal(size=(ITEM_COUNT, 2)).round(3).tolist()
    return [
        {"item_id": f"i{index}"} | ({"features": {"x": x, "y": y}} if has_features else {})
        for index, (x, y) in enumerate(features)
    ]


def make_ratings(user_count=100, is_rated=True):
    """Return 8 choices for each user. The successor of item i is item i + 1, with probability 0.9."""
    rng = np.random.default_rng(1)
    steps = np.where(rng.random((user_count, 8)) < 0.9, 1, rng.integers(ITEM_COUNT, size=(user_count, 8)))
    items = (rng.integers(ITEM_COUNT, size=(user_count, 1)) + steps.cumsum(axis=1)) % ITEM_COUNT
    return [
        {
            "user_id": f"u{user}",
            "item_id": f"i{item}",
            "rating": int(rng.integers(1, 6)) if is_rated else None,
            "timestamp": START_TIME + 100 * user + 251 * step,
        }
        for (user, step), item in np.ndenumerate(items)
    ]


def load_log(http, items=None, ratings=None):
    """Send the items and the ratings through an `httpx.Client`."""
    http.put("/v1/items", json={"items": items or make_items()}).raise_for_status()
    assert http.post("/v1/ratings/batch", json={"ratings": ratings or make_ratings()}).json()["refused"] == 0
