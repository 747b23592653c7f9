"""NDCG@10 of the default model through a live service: `python -m benchmarks.live_quality [DATA_SET ...]`.

The first 80% of the events by time are imported, and `explorank serve` trains its default model. The other
events then arrive over HTTP, and 2,000 evenly spaced ones are each ranked just before they arrive, over the
whole catalogue. The exclusions are those of `evaluate --split time`. Without `--pause`, the stream is so fast
that the population statistics lag hundreds of events behind it.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measurement import DATA_DIRECTORY, has_public_data, measure_command, print_table
from explorank.service.client import Client, Rating
from explorank.service.web.resources import compute_default_worker_count
from explorank.training.bootstrap import compute_percentile_interval, resample_totals
from tests.servers import ExplorankServer, wait_until

TRAINING_TIMEOUT_SECONDS = 1800


def read_events(directory: Path, max_count: int | None) -> pd.DataFrame:
    """Return the events in time order, with ties as in the file and `timestamp` in seconds."""
    events = pd.read_csv(directory / "events.csv", dtype={"user_id": str, "item_id": str})
    if not pd.api.types.is_numeric_dtype(events["timestamp"]):
        elapsed = pd.to_datetime(events["timestamp"], utc=True) - pd.Timestamp(0, tz="UTC")
        events["timestamp"] = elapsed.dt.total_seconds()
    return events.sort_values("timestamp", kind="stable", ignore_index=True).iloc[:max_count]


def wait_for_training(server: ExplorankServer) -> None:
    def find_finished_run():
        time.sleep(1)
        status = server.http.get("/v1/training").raise_for_status().json()
        return status["state"] != "running" and status["runs"] and status["runs"][0]

    run = wait_until(find_finished_run, TRAINING_TIMEOUT_SECONDS)
    if run["outcome"] != "promoted":
        raise SystemExit(f"the first training run was {run['outcome']}: {run.get('reason')}")


def stream_events(
    client: Client, events: pd.DataFrame, split_index: int, options: argparse.Namespace
) -> pd.DataFrame:
    """Send the events after `split_index`. Return the user, NDCG@10 and model version of each scored one."""
    has_repeats = events.iloc[:split_index].duplicated(["user_id", "item_id"]).mean() > 0.05
    scored_indices = set(np.linspace(split_index, len(events) - 1, options.choices).astype(int).tolist())
    baskets = defaultdict(list)
    unsent = []
    rows = []
    for index, event in enumerate(events.itertuples()):
        timestamp = float(event.timestamp)
        basket = baskets[event.user_id, timestamp]
        if index in scored_indices:
            client.rate_many(unsent)
            unsent.clear()
            time.sleep(options.pause)
            ranking = client.rank(
                event.user_id, top_k=10, timestamp=timestamp, exclude=basket, exclude_tried=not has_repeats
            )
            item_ids = [option.item_id for option in ranking.options]
            ndcg = 1 / np.log2(item_ids.index(event.item_id) + 2) if event.item_id in item_ids else 0.0
            rows.append((event.user_id, ndcg, ranking.model.version))
        basket.append(event.item_id)
        if index >= split_index:
            rating = getattr(event, "rating", np.nan)
            rating = None if np.isnan(rating) else float(rating)
            unsent.append(Rating(event.user_id, event.item_id, rating, timestamp=timestamp))
    return pd.DataFrame(rows, columns=["user_id", "ndcg", "model_version"])


def measure_data_set(name: str, options: argparse.Namespace) -> list[object]:
    events = read_events(DATA_DIRECTORY / name, options.events)
    split_index = len(events) * 8 // 10
    with tempfile.TemporaryDirectory() as directory:
        events_path = Path(directory, "events.csv")
        events.iloc[:split_index].to_csv(events_path, index=False)
        store_options = ["--data-dir", Path(directory, "store")]
        measure_command("import", events_path, "--items", DATA_DIRECTORY / name / "items.csv", *store_options)
        started_at = time.perf_counter()
        server = ExplorankServer(
            directory, *store_options, workers=compute_default_worker_count(), train=True
        )
        with server, Client(server.url) as client:
            wait_for_training(server)
            trained_at = time.perf_counter()
            scores = stream_events(client, events, split_index, options)
            stream_seconds = time.perf_counter() - trained_at
    totals = resample_totals(scores.groupby("user_id")["ndcg"].agg(["sum", "size"]).to_numpy(), seed=0)
    low, high = compute_percentile_interval(totals[:, 0] / totals[:, 1])
    return [
        name,
        float(scores["ndcg"].mean()),
        f"{low:.3f} to {high:.3f}",
        scores["model_version"].nunique(),
        f"{trained_at - started_at:.0f} s",
        f"{stream_seconds:.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_sets", nargs="*", default=["movies", "grocery"])
    parser.add_argument("--events", type=int, help="use only the first EVENTS events")
    parser.add_argument("--choices", type=int, default=2000, help="the number of scored events")
    parser.add_argument("--pause", type=float, default=0, help="seconds to wait before each ranking")
    options = parser.parse_args()
    if has_public_data("live_quality"):
        header = ["data set", "NDCG@10", "95% interval", "model versions", "until trained", "streaming"]
        print_table(header, (measure_data_set(name, options) for name in options.data_sets))


if __name__ == "__main__":
    main()
