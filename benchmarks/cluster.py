"""Runs `learned` on a Dask scheduler with two worker processes.

By default it compares the cluster with one machine on `movies`. `python -m benchmarks.cluster N` instead fits
`learned` to N million simulated events, and scores the model that generated them on all of them.
"""

import logging
import resource
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
from distributed import Client, LocalCluster

from benchmarks.measurement import DATA_DIRECTORY, has_public_data, print_header, print_row
from explorank.data.logs.writer import write_table
from explorank.evaluation import CitySettings, evaluate, fit_model, read_log, simulate_city
from explorank.evaluation.cluster import read_log_on

MOVIES_EVENT_COUNT = 30_000  # the earliest
USERS_PER_COPY = 12_500  # with about 100,000 orders


def compare_with_one_machine(cluster, directory):
    files = directory / "events.parquet", DATA_DIRECTORY / "movies" / "items.csv"
    events = pd.read_csv(DATA_DIRECTORY / "movies" / "events.csv", dtype={"user_id": str, "item_id": str})
    events = events.sort_values("timestamp", kind="stable", ignore_index=True)[:MOVIES_EVENT_COUNT]
    events.to_parquet(files[0], row_group_size=7_500)
    logs = {
        "one machine": nullcontext(read_log(*files)),
        "two workers, four partitions": read_log_on(cluster.scheduler_address, *files, partition_size=7_500),
        "the same, with `sample_size` at half the events": read_log_on(
            cluster.scheduler_address, *files, partition_size=7_500, sample_size=len(events) // 2
        ),
    }
    print_header(
        f"`learned` on {len(events):,} events of `movies`, two folds", "pseudo-R²", "95% interval", "time"
    )
    for label, context in logs.items():
        start = time.perf_counter()
        with context as log:
            result = evaluate(log, ["learned"], folds=2)["learned"]
        interval = "{:.4f} to {:.4f}".format(*result.interval)
        print_row(label, result.pseudo_r2, interval, f"{time.perf_counter() - start:.0f} s")


def write_city_log(directory, copy_count):
    """Writes one city's orders `copy_count` times under different user ids, and returns its model."""
    city = simulate_city(CitySettings(users=USERS_PER_COPY))
    write_table(city.items, directory / "items.parquet")
    (directory / "orders").mkdir()
    for copy in range(copy_count):
        events = city.events.assign(user_id=city.events["user_id"] + f"-{copy}")
        write_table(events, directory / "orders" / f"{copy}.parquet")
    return city.model, copy_count * len(city.events)


def get_resource_usage():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def measure_large_log(cluster, directory, million_count):
    model, event_count = write_city_log(directory, round(10 * million_count))
    tasks = {
        "`evaluate` of a GP's model file": lambda log: evaluate(log, [model]),
        "`fit` of `learned`": lambda log: fit_model(log, "learned"),
    }
    print_header(
        f"{event_count:,} events", "time", "workers' CPU time", "peak memory: a worker", "the client"
    )
    with Client(cluster, set_as_default=False) as client:
        for label, task in tasks.items():
            before, start = client.run(get_resource_usage), time.perf_counter()
            with read_log_on(
                cluster.scheduler_address, directory / "orders", directory / "items.parquet"
            ) as log:
                task(log)
            elapsed, after = time.perf_counter() - start, client.run(get_resource_usage)
            if before.keys() != after.keys():
                raise SystemExit("a worker was restarted")
            print_row(
                label,
                f"{elapsed:.0f} s",
                f"{sum(after[worker][0] - before[worker][0] for worker in after):.0f} s",
                f"{max(usage[1] for usage in after.values()):.2f} GB",
                f"{get_resource_usage()[1]:.2f} GB",
            )


def main():
    options = {
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
        "silence_logs": logging.ERROR,
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="2GB", **options) as cluster,
        tempfile.TemporaryDirectory() as directory,
    ):
        if len(sys.argv) > 1:
            measure_large_log(cluster, Path(directory), float(sys.argv[1]))
        elif has_public_data("cluster"):
            compare_with_one_machine(cluster, Path(directory))


if __name__ == "__main__":
    main()
