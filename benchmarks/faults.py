"""Fault injection on each store, and what `--durability full` costs.

EXPLORANK_FAULT_RATINGS (default 100,000) is the number of ratings for SQLite and for each Redis version: the
one on PATH, and conda-forge's latest, which is installed into .tools-latest/ if it is missing.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from benchmarks.measurement import print_header, print_row, run_sections
from tests import fault_scenarios
from tests.faults import WRITER_COUNT, FaultInjectionResult, RatingWriters, Workload, run_fault_injection
from tests.servers import REDIS_PROGRAM, ROOT, ExplorankServer, RedisServer, run_redis_sentinel

RATING_COUNT = int(os.environ.get("EXPLORANK_FAULT_RATINGS", "100000"))
KILL_COUNT = max(2, min(20, RATING_COUNT // 5000))
# The share of the ratings that each Redis deployment receives.
REDIS_SCENARIOS = {
    "Sentinel": (fault_scenarios.run_sentinel_scenario, 0.3),
    "Cluster": (fault_scenarios.run_cluster_scenario, 0.3),
    "standalone": (partial(fault_scenarios.run_standalone_scenario, kill_count=KILL_COUNT), 0.4),
}


@cache
def find_redis_programs():
    """Returns the two redis-server programs by their version."""
    subprocess.run([ROOT / "scripts" / "install-programs", "--latest", "redis-server"], check=True)
    programs = (REDIS_PROGRAM, ROOT / ".tools-latest" / "bin" / "redis-server")
    outputs = [subprocess.check_output([program, "--version"], text=True) for program in programs]
    return {re.search(r"v=(\S+)", output)[1]: path for output, path in zip(outputs, programs, strict=True)}


def inject_faults(run_scenario, rating_count):
    with tempfile.TemporaryDirectory() as directory, run_scenario(Path(directory, "redis")) as scenario:
        return run_fault_injection(directory, scenario, rating_count)


def report_faults():
    runs = {"SQLite": (partial(fault_scenarios.run_sqlite_scenario, kill_count=KILL_COUNT), RATING_COUNT)}
    for version, program in find_redis_programs().items():
        for name, (run_scenario, share) in REDIS_SCENARIOS.items():
            runs[f"Redis {version}, {name}"] = (
                partial(run_scenario, program=program),
                int(share * RATING_COUNT),
            )
    print_header("store", *(name.replace("_", " ") for name in FaultInjectionResult._fields))
    has_failed = False
    # Two runs at a time, because a run spends much of its time waiting for failovers.
    with ProcessPoolExecutor(2) as executor:
        futures = {name: executor.submit(inject_faults, *arguments) for name, arguments in runs.items()}
        for name, future in futures.items():
            *counts, max_error = result = future.result()
            print_row(name, *(f"{count:,}" for count in counts), f"{max_error:.0e}")
            has_failed |= bool(result.lost or result.duplicated)
    if has_failed:
        sys.exit("Ratings were lost or duplicated.")


def run_volatile_redis(directory, program):
    return RedisServer(directory, "--appendonly", "no", program=program)


def measure_rating_rate(run_redis, durability):
    """Returns the ratings a second that one worker acknowledges."""
    workload = Workload(max(RATING_COUNT // 25, 500))
    with (
        tempfile.TemporaryDirectory() as directory,
        run_redis(directory) as redis,
        ExplorankServer(directory, "--redis-url", redis.url, "--durability", durability, workers=1) as server,
        ThreadPoolExecutor(WRITER_COUNT) as executor,
    ):
        workload.upload_catalogue(server)
        start_time = time.perf_counter()
        for future in RatingWriters(server.port).submit_ratings(executor, workload.bodies):
            future.result()
        return len(workload.bodies) / (time.perf_counter() - start_time)


def report_cost():
    print_header("ratings a second", "`none`, no persistence", "`full`", "`full`, two replicas")
    for version, program in find_redis_programs().items():
        rates = (
            measure_rating_rate(partial(run_volatile_redis, program=program), "none"),
            measure_rating_rate(partial(RedisServer, program=program), "full"),
            measure_rating_rate(partial(run_redis_sentinel, program=program), "full"),
        )
        print_row(f"Redis {version}", *(f"{rate:,.0f}" for rate in rates))


if __name__ == "__main__":
    run_sections({"faults": report_faults, "cost": report_cost})
