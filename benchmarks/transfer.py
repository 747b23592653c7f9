"""Speed and peak memory of `explorank import` and `export`, and the size of the store.

    python -m benchmarks.transfer [CASE ...] [--events 20000000] [--steps import,export]

Users have 10 ratings each of 10,000 items with 4 features, and a user's rows are spread over the whole file.
Times are of the whole command, start-up included. Redis runs on the same machine, with `appendfsync always`.
The baseline, which neither skips duplicates nor keeps versions of items, is in `stock_transfer.py`.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import duckdb

from benchmarks.measurement import measure_command, print_header, print_row
from tests.servers import RedisServer

RATINGS_PER_USER, ITEM_COUNT = 10, 10_000
FEATURES = """round(5 + 30 * random(), 2) AS price, round(4 + random(), 2) AS stars,
    floor(2000 * random())::INT AS reviews, round(15 + 40 * random(), 1) AS minutes"""
FLOATS = "random() AS price, random() AS stars, random() AS reviews, random() AS minutes"
STEPS = ("import", "import again", "export", "restore", "stock")


class Case(NamedTuple):
    description: str
    extra_columns: str = ""
    is_redis: bool = True
    file_name: str = "events.csv"
    has_large_user: bool = False


CASES = {
    "catalogue": Case("CSV, Redis, features in the catalogue"),
    "events": Case("CSV, Redis, UUIDs and features in the events", f"uuid() AS event_id, {FEATURES}"),
    "floats": Case("CSV, Redis, UUIDs and 16-digit features in the events", f"uuid() AS event_id, {FLOATS}"),
    "sqlite": Case("CSV, SQLite, features in the catalogue", is_redis=False),
    "large-user": Case(
        "Parquet, SQLite, UUIDs, a quarter of the events from one user",
        "uuid() AS event_id",
        is_redis=False,
        file_name="events.parquet",
        has_large_user=True,
    ),
}


def write_log(directory, event_count, case):
    user = f"'user-' || range % {event_count // RATINGS_PER_USER}"
    if case.has_large_user:
        user = f"CASE WHEN range % 4 = 0 THEN 'large' ELSE {user} END"
    with duckdb.connect(config={"threads": 1}) as database:
        database.execute("SET enable_progress_bar = false; SELECT setseed(0)").fetchall()
        items = f"SELECT 'item-' || range AS item_id, {FEATURES} FROM range({ITEM_COUNT})"
        events = f"""SELECT {user} AS user_id, 'item-' || floor({ITEM_COUNT} * random())::INT AS item_id,
                1 + floor(5 * random())::INT AS rating,
                TIMESTAMP '2024-01-01' + to_seconds(range) AS timestamp, {case.extra_columns}
            FROM range({event_count})"""
        for query, file_name in ((items, "items.csv"), (events, case.file_name)):
            database.execute(f"COPY ({query}) TO ?", [str(directory / file_name)])


def measure_case(directory, event_count, case, steps):
    """Prints a row for each command."""

    def print_step(name, *arguments, **options):
        usage = measure_command(*arguments, **options)
        cells = (usage.wall_seconds, usage.cpu_seconds)
        rate = event_count / usage.wall_seconds
        print_row(
            name, *(f"{cell:.1f} s" for cell in cells), f"{rate:,.0f}", f"{usage.peak_megabytes:,.0f} MB"
        )
        return usage.wall_seconds

    write_log(directory, event_count, case)
    print_header(
        f"{event_count:,} events: {case.description}", "time", "CPU", "events a second", "peak memory"
    )
    durable_options = ("--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", 0)
    with RedisServer(directory / "redis", *durable_options) as redis:
        store = ("--redis-url", redis.url) if case.is_redis else ("--data-dir", directory / "sqlite")
        files = (directory / case.file_name, "--items", directory / "items.csv")
        seconds = {"import": print_step("import", "import", *files, *store)}
        size = (
            sum(path.stat().st_size for path in directory.glob("sqlite/*"))
            or redis.client.info()["used_memory"]
        )
        if "import again" in steps:
            print_step("import again", "import", *files, *store)
        if steps & {"export", "restore"}:
            seconds["export"] = print_step("export", "export", "-o", directory / "export", *store)
        redis.client.flushall(asynchronous=True)
        if "restore" in steps:
            empty_store = store if case.is_redis else ("--data-dir", directory / "new")
            print_step("restore", "import", directory / "export", *empty_store)
            redis.client.flushall(asynchronous=True)
        ratios = []
        if "stock" in steps and case.file_name.endswith(".csv"):
            stock = {"module": "benchmarks.stock_transfer", "env": os.environ | {"REDIS_URL": redis.url}}
            for name, own_seconds in seconds.items():
                path = directory / {"import": case.file_name, "export": "stock.parquet"}[name]
                ratios.append(f"{name} {print_step(f'stock {name}', name, path, **stock) / own_seconds:.1f}×")
    comparison = f" Against the stock one: {', '.join(ratios)}." if ratios else ""
    print(f"\nThe store takes {size / 1e6:,.0f} MB, {size / event_count:.0f} bytes an event.{comparison}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, help="by default, catalogue")
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--steps", default="import,export,restore,stock", help=f"of {', '.join(STEPS)}")
    options = parser.parse_args()
    steps = set(options.steps.split(","))
    if unknown_steps := steps.difference(STEPS):
        parser.error(f"--steps must be among {', '.join(STEPS)}, got {min(unknown_steps)!r}")
    for name in options.cases or ["catalogue"]:
        with tempfile.TemporaryDirectory() as directory:
            measure_case(Path(directory), options.events, CASES[name], steps)


if __name__ == "__main__":
    main()
