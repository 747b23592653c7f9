"""The latency of one worker at half of its throughput, without and during a training run."""

from benchmarks.load_test import CONNECTION_COUNT, RANK_WORKLOADS, WARM_USER_COUNT, start_load_test
from benchmarks.measurement import print_table
from tests.servers import wait_until

SECONDS = 8


def measure_half_load(test, server, *, requests, user_count, full_rate):
    delay_ms = 1000 * (2 * CONNECTION_COUNT - 1) / full_rate
    result = test.run_wrk(server, requests, user_count=user_count, delay_ms=delay_ms, seconds=SECONDS)
    return (
        f"{result.requests_per_second / full_rate:.0%}",
        f"{result.p50_ms:.2f}",
        f"{result.p99_ms:.2f}",
        f"{result.p99_ms / result.p50_ms:.1f}×",
    )


def is_training(server):
    runs = server.http.get("/v1/training").raise_for_status().json()["runs"]
    return bool(runs) and runs[0]["outcome"] == "running"


def measure_latencies(test):
    ranks = test.build_rank_requests()
    test.warm_up(test.explorank, ranks)
    cases = {}
    for label, requests, user_count in (
        ("warm ranks", ranks, WARM_USER_COUNT),
        ("mixed", test.build_mixed_requests(), test.workload.user_count),
    ):
        (full_rate,) = test.measure_throughput((test.explorank, requests), user_count=user_count)
        cases[label] = {"requests": requests, "user_count": user_count, "full_rate": full_rate}
        yield label, "no", *measure_half_load(test, test.explorank, **cases[label])

    test.explorank.process.terminate()  # releases the lease of the jobs, which include the trainer
    test.explorank.process.wait()
    server = test.start_explorank("--redis-url", test.redis.url, train=True)
    test.run_wrk(server, ranks, user_count=WARM_USER_COUNT, seconds=2)  # fills its cache
    server.http.post("/v1/training").raise_for_status()
    wait_until(lambda: is_training(server))
    for label, options in cases.items():  # the first covers the reading of the store, and the second the fit
        row = measure_half_load(test, server, **options)
        if not is_training(server):
            raise SystemExit("the training run ended during the measurement")
        yield label, "yes", *row


if __name__ == "__main__":
    with start_load_test(RANK_WORKLOADS[1]) as load_test:
        columns = (f"requests at {load_test.workload}", "training", "load", "p50 ms", "p99 ms", "p99 / p50")
        print_table(columns, measure_latencies(load_test))
