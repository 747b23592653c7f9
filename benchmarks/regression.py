"""This checkout's speed against another release's, in interleaved rounds.

    BENCH_RELEASE=/path/to/its/.venv/bin/python python -m benchmarks.regression [serving] [offline]

Both versions are used through HTTP and the documented Python API only. A ratio above 1 favours this checkout.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from benchmarks.load_test import RANK_WORKLOADS, ROUND_COUNT, WARM_USER_COUNT, start_load_test
from benchmarks.measurement import DATA_DIRECTORY, has_public_data, print_header, print_row, run_sections

RELEASE_PYTHON = os.environ.get("BENCH_RELEASE")
# Evaluates each input line, and prints the CPU seconds that it took.
TIMER_SCRIPT = """
import sys, time
from dataclasses import replace
from explorank.evaluation import *
from explorank.models import Model

books, grid_search = (read_log(f"{sys.argv[1]}/{name}") for name in ("books", "grid_search"))
grid_model = Model(prior_mean=50, prior_variance=400, noise_variance=10, length_scale=2, beta=0.5, tau=5)
city = simulate_city(CitySettings(users=5000))
city_log, workers = city.log(), Workers(jobs=1)
for expression in sys.stdin:
    start = time.process_time()
    eval(expression)
    print(time.process_time() - start, flush=True)
"""
OFFLINE_CASES = {
    "replay of `grid_search`": "replay_log(replace(grid_search), grid_model, workers=workers)",
    "replay of a city of 5,000 users": "replay_log(replace(city_log), city.model, workers=workers)",
    "per-user fits of `books`": "fit_users(replace(books), preset='gong2024', workers=workers)",
    "pooled `gp-ucb` fit of `books`": "fit_model(replace(books), 'gp-ucb', workers=workers)",
    "`learned` fit of `books`": "fit_model(replace(books), 'learned', workers=workers)",
}


def compare_serving():
    print_header("requests a second", "release", "this checkout", "ratio")
    for workload in RANK_WORKLOADS:
        with start_load_test(replace(workload, user_count=WARM_USER_COUNT)) as test:
            release = test.start_explorank(
                "--redis-url", f"{test.redis.url}/1", program=(RELEASE_PYTHON, "-I", "-m", "explorank.cli")
            )
            test.upload_data(release)
            ranks = test.build_rank_requests()
            cases = {f"warm rank, {workload}": ranks}
            if workload == RANK_WORKLOADS[0]:
                cases["one rating"] = test.build_rating_requests()
            for server in (release, test.explorank):
                test.warm_up(server, ranks)
            for label, requests in cases.items():
                before, after = test.measure_throughput((release, requests), (test.explorank, requests))
                print_row(label, f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}")


def time_expression(timer, expression):
    print(expression, file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


def compare_offline():
    if not has_public_data("replay and fits"):
        return
    print_header("CPU seconds", "release", "this checkout", "ratio")
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        timers = [
            stack.enter_context(subprocess.Popen([*python, "-c", TIMER_SCRIPT, DATA_DIRECTORY], **pipes))
            for python in ((RELEASE_PYTHON, "-I"), (sys.executable,))
        ]
        for label, expression in OFFLINE_CASES.items():
            rounds = [[time_expression(timer, expression) for timer in timers] for _ in range(ROUND_COUNT)]
            before, after = map(median, zip(*rounds, strict=True))
            print_row(label, f"{before:.3f}", f"{after:.3f}", f"{before / after:.2f}")


if __name__ == "__main__":
    if RELEASE_PYTHON:
        run_sections({"serving": compare_serving, "offline": compare_offline})
    else:
        print("Skipped: BENCH_RELEASE must name the interpreter of another release's environment.")
