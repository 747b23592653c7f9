"""What all benchmarks need: the public data sets, resource usage of a command, and Markdown tables."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

DATA_DIRECTORY = Path(os.environ.get("EXPLORANK_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def has_public_data(benchmark_name):
    """Whether the public data sets exist. If not, prints that `benchmark_name` is skipped."""
    if not DATA_DIRECTORY.is_dir():
        print(f"Skipped {benchmark_name}: the public data sets are absent.")
    return DATA_DIRECTORY.is_dir()


def measure_command(*arguments, module="explorank.cli", env=None, python=(sys.executable,)):
    """Runs `python -m MODULE ARGUMENTS`, with its output on standard error, and measures it."""
    start = time.perf_counter()
    process = subprocess.Popen([*python, "-m", module, *map(str, arguments)], stdout=sys.stderr, env=env)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{module} {arguments[0]} exited with {process.returncode}")
    return ResourceUsage(
        time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    )


def print_row(*cells):
    """Prints one row of a Markdown table. Floats get four decimals."""
    texts = (f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*column_names):
    """Starts a Markdown table."""
    print()
    print_row(*column_names)
    print("|" + "---|" * len(column_names))


def print_table(column_names, rows):
    """Prints a Markdown table, each row as soon as `rows` yields it."""
    print_header(*column_names)
    for row in rows:
        print_row(*row)


def run_sections(sections, default_names=None):
    """Calls the functions in `sections` that the command line names, or else those of `default_names`."""
    if unknown_names := set(sys.argv[1:]) - sections.keys():
        sys.exit(f"Unknown section {min(unknown_names)}; expected one of {', '.join(sections)}.")
    for name in sys.argv[1:] or default_names or sections:
        sections[name]()
