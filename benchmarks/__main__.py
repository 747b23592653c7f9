"""Runs the named benchmarks, or else those of docs/performance.md, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

BENCHMARK_NAMES = sorted(
    file.stem
    for file in Path(__file__).parent.glob("*.py")
    if not file.name.startswith(("_", "stock_")) and "__main__" in file.read_text()
)
PERFORMANCE_NAMES = (
    "serving",
    "latency",
    "scaling",
    "endpoints",
    "long_histories",
    "large_catalogue",
    "shared_catalogue",
    "shop",
    "array_predict",
    "transfer",
    "evaluation_cost",
    "training_cost",
    "cluster",
)


def main(names):
    if unknown_names := set(names) - set(BENCHMARK_NAMES):
        sys.exit(f"Unknown benchmark {min(unknown_names)}; expected one of {', '.join(BENCHMARK_NAMES)}.")
    failed_names = []
    for name in names or PERFORMANCE_NAMES:
        print(f"\n## {name}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if subprocess.run(command, env={"OPENBLAS_NUM_THREADS": "1", **os.environ}).returncode:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main(sys.argv[1:])
