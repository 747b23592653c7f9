"""Throughput of `/v1/rank` and `/v1/ratings` against the stock service: one worker each, the same Redis.

`python -m benchmarks.serving [INDEX...]` runs all workloads, or those at these indices, from 0.
With `BENCH_PLOT=FILE` it also plots the ratios.
"""

import os
import sys

import numpy as np
from matplotlib.figure import Figure

from benchmarks.load_test import (
    RANK_WORKLOADS,
    WARM_USER_COUNT,
    StockServer,
    start_load_test,
)
from benchmarks.measurement import print_header, print_row, print_table

FLOOR_REQUESTS = [("/floor", {"any": 1})]


def measure_workload(workload):
    """A table row, its ratios and, for the smallest workload, the rows that compare with the floor."""
    with start_load_test(workload) as test:
        ranks = test.build_rank_requests()
        mixed = test.build_mixed_requests()
        # 1 MB caches under a twentieth of the users of every workload.
        no_cache, small_cache = (
            test.start_explorank("--redis-url", test.redis.url, "--cache-mb", size) for size in (0, 1)
        )
        for server in (test.explorank, no_cache, small_cache):
            test.warm_up(server, ranks)
        stock, warm, cold = test.measure_throughput(
            (test.stock, ranks), (test.explorank, ranks), (no_cache, ranks), user_count=WARM_USER_COUNT
        )
        stock_mixed_rate, mixed_rate = test.measure_throughput((test.stock, mixed), (small_cache, mixed))
        row = (
            workload,
            f"{stock:,.0f}",
            f"{warm:,.0f} ({warm / stock:.1f}×)",
            f"{cold:,.0f} ({cold / stock:.1f}×)",
            f"{stock_mixed_rate:,.0f}",
            f"{mixed_rate:,.0f} ({mixed_rate / stock_mixed_rate:.1f}×)",
        )
        ratios = warm / stock, cold / stock, mixed_rate / stock_mixed_rate
        is_smallest = workload == RANK_WORKLOADS[0]
        return row, ratios, compare_with_floor(test, ranks, (small_cache, mixed)) if is_smallest else []


def compare_with_floor(test, ranks, mixed_case):
    gevent_stock = test.stack.enter_context(StockServer(test.directory, test.redis.url, "-k", "gevent"))
    floors = (test.stock, FLOOR_REQUESTS), (gevent_stock, FLOOR_REQUESTS)
    logged_ranks = test.build_rank_requests(log=True)
    *rank_floors, rank, logged = test.measure_throughput(
        *floors, (test.explorank, ranks), (test.explorank, logged_ranks), user_count=WARM_USER_COUNT
    )
    *rating_floors, mixed, rating = test.measure_throughput(
        *floors, mixed_case, (test.explorank, test.build_rating_requests())
    )
    rates = {  # each with the floors that were measured in the same rounds
        "rank, warm": (rank, *rank_floors),
        f"rank, warm, with `log` ({1 - logged / rank:.0%} slower)": (logged, *rank_floors),
        "ranks and ratings, mixed": (mixed, *rating_floors),
        "one rating": (rating, *rating_floors),
    }
    return [
        (label, f"{rate:,.0f}", f"{rate / floor:.0%}", f"{rate / gevent_floor:.0%}")
        for label, (rate, floor, gevent_floor) in rates.items()
    ]


def plot_ratios(ratios, path):
    """`ratios` maps each workload to its (warm, cold, mixed) ratios."""
    axes = Figure(figsize=(8, 3.6), layout="constrained").subplots()
    positions = np.arange(len(ratios))
    colours = {"warm": "#0b4f6c", "cold": "#4f9bbf", "mixed": "#e08e45"}
    for index, (label, colour) in enumerate(colours.items()):
        heights = [values[index] for values in ratios.values()]
        bars = axes.bar(positions + 0.27 * (index - 1), heights, 0.25, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f×")
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="the stock service")
    axes.set_xticks(positions, [*map(str, ratios)])
    axes.set(xlabel="ratings × candidates × features", ylabel="throughput relative to the stock service")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(frameon=False, ncols=4, loc="outside upper center")
    axes.figure.savefig(path, dpi=110)


def main(workloads):
    columns = ("stock", "warm", "cold", "stock, mixed", "mixed")
    print_header("ratings × candidates × features", *columns)
    floor_rows, ratios = [], {}
    for workload in workloads:
        row, ratios[workload], new_floor_rows = measure_workload(workload)
        print_row(*row)
        floor_rows += new_floor_rows
    if floor_rows:
        columns = (f"request at {RANK_WORKLOADS[0]}", "a second", "of the floor", "of the floor under gevent")
        print_table(columns, floor_rows)
    if path := os.environ.get("BENCH_PLOT"):
        plot_ratios(ratios, path)


if __name__ == "__main__":
    main([RANK_WORKLOADS[int(index)] for index in sys.argv[1:]] or RANK_WORKLOADS)
