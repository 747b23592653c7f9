"""`explorank evaluate` on `movies` with the default models, against another release.

    BENCH_RELEASE=/path/to/its/.venv/bin/python python -m benchmarks.evaluation_cost [--users N]

Each side runs once, as one process with a thread for each core.
"""

import argparse
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.measurement import DATA_DIRECTORY, has_public_data, measure_command, print_header, print_row


def write_events(path, user_count):
    """Copies the events of the first `user_count` users, or of all if it is None."""
    events = pd.read_csv(DATA_DIRECTORY / "movies" / "events.csv", dtype=str)
    events[events["user_id"].isin(events["user_id"].unique()[:user_count])].to_csv(path, index=False)


def compare_releases(user_count):
    pythons = {"this checkout": (sys.executable,)}
    if release_python := os.environ.get("BENCH_RELEASE"):
        pythons["release"] = (release_python, "-I")
    with TemporaryDirectory() as directory:
        events = Path(directory, "events.csv")
        write_events(events, user_count)
        arguments = ("evaluate", events, "--items", DATA_DIRECTORY / "movies" / "items.csv")
        usages = {name: measure_command(*arguments, python=python) for name, python in pythons.items()}
    print_header("`evaluate` on `movies`", "time", "CPU time", "peak memory")
    for name, (wall_seconds, cpu_seconds, megabytes) in usages.items():
        print_row(name, f"{wall_seconds:.0f} s", f"{cpu_seconds:.0f} s", f"{megabytes:,.0f} MB")
    if release_python:
        print_row(
            "ratio", *(f"{before / after:.1f}×" for after, before in zip(*usages.values(), strict=True))
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, help="the number of users to keep; all by default")
    user_count = parser.parse_args().users
    if has_public_data("evaluate"):
        compare_releases(user_count)
