"""Throughput with 1 and 2 workers, on one Redis and on a Cluster of three shards, and Redis's CPU time."""

from dataclasses import replace
from statistics import median

from benchmarks.load_test import RANK_WORKLOADS, ROUND_COUNT, WARM_USER_COUNT, start_load_test
from benchmarks.measurement import print_table
from tests.servers import run_redis_cluster

CONNECTION_COUNT = 32


def read_cpu_seconds(nodes):
    infos = [node.client.info("cpu") for node in nodes]
    return sum(info["used_cpu_sys"] + info["used_cpu_user"] for info in infos)


def measure_round(test, server, nodes, requests, user_count):
    """Requests a second, and Redis's CPU microseconds for each."""
    start_seconds = read_cpu_seconds(nodes)
    result = test.run_wrk(
        server, requests, user_count=user_count, connection_count=CONNECTION_COUNT, seconds=1
    )
    rate = result.requests_per_second
    return rate, 1e6 * (read_cpu_seconds(nodes) - start_seconds) / rate


def measure_deployments(test):
    cluster = test.stack.enter_context(run_redis_cluster(test.directory / "cluster"))
    ranks, mixed = test.build_rank_requests(), test.build_mixed_requests()
    deployments = {
        (label, worker_count): (
            test.start_explorank("--redis-url", nodes[0].url, workers=worker_count),
            nodes,
        )
        for label, nodes in (("one Redis", [test.redis]), ("three shards", cluster))
        for worker_count in (1, 2)
    }
    test.upload_data(deployments["three shards", 1][0])
    rows = {key: [*key] for key in deployments}
    for requests, user_count in ((ranks, WARM_USER_COUNT), (mixed, test.workload.user_count)):
        rounds = [
            [measure_round(test, *deployment, requests, user_count) for deployment in deployments.values()]
            for _ in range(1 + ROUND_COUNT)
        ]
        for row, results in zip(
            rows.values(), zip(*rounds[1:], strict=True), strict=True
        ):  # the first warms up
            row += [f"{median(values):,.0f}" for values in zip(*results, strict=True)]
    return rows.values()


if __name__ == "__main__":
    with start_load_test(replace(RANK_WORKLOADS[1], user_count=1000)) as load_test:
        columns = ("store", "workers", "warm ranks a second", "Redis µs", "mixed a second", "Redis µs")
        print_table(columns, measure_deployments(load_test))
