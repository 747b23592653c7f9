"""CPU time and peak memory of `explorank train`: `python -m benchmarks.training_cost [EVENT_COUNT ...]`.

Each store is a SQLite file of simulated ratings. The events are appended to it directly, which is several
times faster than an import.
"""

import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measurement import measure_command, print_table
from explorank.data.records import Event, encode_event_id, encode_record
from explorank.service.settings import StoreSettings
from explorank.service.stores.interface import AppendRequest
from tests.service.conftest import ApiClient

ITEM_COUNT = 20_000
FEATURE_COUNT = 20
MEAN_HISTORY_LENGTH = 40
USERS_PER_WRITE = 2000
START_TIME = 1_600_000_000_000_000
DURATION = 365 * 86_400_000_000


def simulate_history(rng, item_versions):
    """One user's records: Zipf-distributed items, half of them near a favourite that is the user's own."""
    length = rng.geometric(1 / MEAN_HISTORY_LENGTH)
    offsets = rng.integers(ITEM_COUNT) * (rng.random(length) < 0.5)
    items = (rng.zipf(1.2, length) + offsets) % ITEM_COUNT
    times = START_TIME + np.sort(rng.integers(DURATION, size=length))
    rows = zip(items.tolist(), times.tolist(), rng.integers(1, 6, length).tolist(), strict=True)
    return [
        encode_record(Event(encode_event_id(str(index)), f"i{item}", time, rating, item_versions[item]))
        for index, (item, time, rating) in enumerate(rows)
    ]


def write_store(directory, event_count):
    rng = np.random.default_rng(0)
    api = ApiClient(StoreSettings(data_dir=directory, timeout=600))
    features = rng.normal(size=(ITEM_COUNT, FEATURE_COUNT)).round(3).tolist()
    item_ids = [f"i{item}" for item in range(ITEM_COUNT)]
    for start in range(0, ITEM_COUNT, 5000):
        api.put_items(dict(zip(item_ids[start : start + 5000], features[start:], strict=False)))
    item_versions = api.service.get_shared_state().catalogue.get_versions(item_ids).tolist()
    user_count = event_count // MEAN_HISTORY_LENGTH
    with closing(api.service.store) as store:
        for start in range(0, user_count, USERS_PER_WRITE):
            users = range(start, min(start + USERS_PER_WRITE, user_count))
            store.append_events(
                [AppendRequest(f"u{user:08}", simulate_history(rng, item_versions)) for user in users]
            )


def measure_training(event_count):
    with TemporaryDirectory() as directory:
        write_store(Path(directory), event_count)
        usage = measure_command("train", "--data-dir", directory)
    return f"{event_count:,}", f"{usage.cpu_seconds:.0f} s", f"{usage.peak_megabytes:.0f} MB"


if __name__ == "__main__":
    event_counts = list(map(int, sys.argv[1:])) or [100_000]
    print_table(["events", "CPU time", "peak memory"], map(measure_training, event_counts))
