"""Replay against the textbook implementation, how its cost scales, and the commands' peak memory."""

import tempfile
import time
import timeit
from dataclasses import replace
from itertools import pairwise

import numpy as np

from benchmarks.measurement import DATA_DIRECTORY, has_public_data, measure_command, print_header, print_row
from explorank.evaluation import CitySettings, Workers, read_log, replay_log, simulate_city
from explorank.models import Model
from tests.reference import textbook

TEXTBOOK_HISTORY_COUNT = 40  # the textbook implementation is timed on this many histories, and extrapolated
GRID_MODEL = Model(prior_mean=50, prior_variance=400, noise_variance=10, length_scale=2, beta=0.5, tau=5)


def time_replay(log, model, *, jobs=None, repeat=3):
    """The shortest of `repeat` runs, in seconds, each on a copy of the log that has nothing cached."""
    return min(
        timeit.repeat(lambda: replay_log(replace(log), model, workers=Workers(jobs)), number=1, repeat=repeat)
    )


def compare_with_textbook(name, log, model):
    """Prints one row. The textbook implementation needs items whose features never change."""
    log_probabilities = replay_log(log, model)
    features = log.items.features / np.array(model.feature_scale or 1)
    parameters = {
        name: getattr(model, name)
        for name in ("length_scale", "beta", "tau", "prior_variance", "noise_variance")
    }
    elapsed = step_count = max_error = 0
    for begin, end in list(pairwise(log.history_starts))[:TEXTBOOK_HISTORY_COUNT]:
        market = log.market[begin]
        candidates = (
            np.arange(len(features)) if market < 0 else np.flatnonzero(log.items.markets.values == market)
        )
        prior_mean = model.get_market_mean(None if market < 0 else log.markets[market])
        chosen = candidates.searchsorted(log.item[begin:end])
        start = time.perf_counter()
        expected = textbook.replay_history(
            chosen, log.rating[begin:end], features[candidates], prior_mean=prior_mean, **parameters
        )
        elapsed += time.perf_counter() - start
        step_count += end - begin - 1
        max_error = max(max_error, abs(np.nansum(log_probabilities[begin:end]) - expected))
    choice_count = np.isfinite(log_probabilities).sum()
    textbook_seconds = elapsed / step_count * choice_count
    times = (time_replay(log, model, jobs=jobs) for jobs in (1, None))
    cells = (f"{seconds:.3f} s, {textbook_seconds / seconds:.0f}×" for seconds in times)
    print_row(name, f"{choice_count:,}", f"{textbook_seconds:.1f} s", *cells, f"{max_error:.0e}")


def measure_scaling():
    print_header("ten times the", "before", "after", "time ratio")
    base = CitySettings(users=4000)
    for name, *settings in (
        ("users, and so events", base, replace(base, users=40_000)),
        ("items", base, replace(base, items=1000)),
        ("events of each user", replace(base, users=1000), replace(base, users=1000, orders=80)),
    ):
        cities = map(simulate_city, settings)
        before, after = (time_replay(city.log(), city.model, jobs=1, repeat=2) for city in cities)
        print_row(name, f"{before:.2f} s", f"{after:.2f} s", f"{after / before:.1f}×")


def measure_commands():
    print_header("command", "time", "peak memory")
    with tempfile.TemporaryDirectory() as city:
        commands = {
            "`simulate city`, 1.6 million orders": ("simulate", "city", "-o", city, "--users", 200_000),
            "`evaluate` of its CSV with its model file": ("evaluate", city, "--model", f"{city}/model.json"),
        }
        for label, arguments in commands.items():
            usage = measure_command(*arguments)
            print_row(label, f"{usage.wall_seconds:.1f} s", f"{usage.peak_megabytes / 1000:.2f} GB")


def main():
    measure_commands()  # first, because a child's peak memory starts from its parent's
    print_header("log", "choices", "textbook", "one thread", "every core", "largest difference")
    city = simulate_city(CitySettings(users=20_000, change_every=0))
    compare_with_textbook("simulated city", city.log(), city.model)
    if has_public_data("grid_search"):
        compare_with_textbook("grid_search", read_log(DATA_DIRECTORY / "grid_search"), GRID_MODEL)
    measure_scaling()


if __name__ == "__main__":
    main()
