"""Store deployments and their faults. Each fault returns once the deployment has recovered from it."""

import os
import random
import signal
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from redis.crc import key_slot

from tests.servers import (
    RedisServer,
    is_sentinel_ready,
    migrate_slot,
    run_redis_cluster,
    run_redis_sentinel,
    wait_until,
)

RESHARDED_USER_COUNT = 30


class Scenario(NamedTuple):
    redis_url: str | None
    faults: list[Callable]  # each takes the `ExplorankServer`


def restart_process(process):
    process.kill()
    process.start()


def kill_worker(server):
    with suppress(ProcessLookupError):
        os.kill(random.choice(wait_until(server.list_worker_pids)), signal.SIGKILL)


@contextmanager
def keep_killed(node):
    node.kill()
    yield
    node.start()


@contextmanager
def keep_hung(node):
    os.kill(node.process.pid, signal.SIGSTOP)
    yield
    os.kill(node.process.pid, signal.SIGCONT)


def replace_primary(primary, replicas, keep_failed):
    """Keeps `primary` failed until one of `replicas` is promoted, and waits until it has become a replica."""
    with keep_failed(primary):
        wait_until(lambda: any(replica.is_primary() for replica in replicas))
    wait_until(lambda: primary.client.info("replication").get("master_link_status") == "up")


@contextmanager
def run_sqlite_scenario(directory, kill_count):
    """Alternately kills a worker and the whole service, in whose processes SQLite runs."""
    yield Scenario(None, [kill_worker, restart_process] * (kill_count // 2))


@contextmanager
def run_standalone_scenario(directory, kill_count, program=None):
    """Alternately kills a worker and Redis."""
    with RedisServer(directory, program=program) as redis:
        yield Scenario(redis.url, [kill_worker, lambda _: restart_process(redis)] * (kill_count // 2))


@contextmanager
def run_sentinel_scenario(directory, program=None):
    """A planned failover, a killed primary and a hung primary, with two replicas and three Sentinels."""
    with run_redis_sentinel(directory, sentinel_count=3, program=program) as deployment:
        nodes = [deployment.primary, *deployment.replicas]

        def find_settled_primary():
            primaries = [node for node in nodes if node.is_primary()]
            is_settled = len(primaries) == 1 and all(
                sentinel.client.sentinel_master("main")["flags"] == "master"
                and sentinel.client.sentinel_master("main")["port"] == primaries[0].port
                and is_sentinel_ready(sentinel, replica_count=2, sentinel_count=3)
                for sentinel in deployment.sentinels
            )
            return is_settled and primaries[0]

        @contextmanager
        def request_failover(_):
            deployment.sentinels[-1].client.execute_command("SENTINEL", "FAILOVER", "main")
            yield

        def fail_over(keep_failed, _):
            primary = wait_until(find_settled_primary)
            replace_primary(primary, [node for node in nodes if node is not primary], keep_failed)
            wait_until(find_settled_primary)

        failures = (request_failover, keep_killed, keep_hung)
        yield Scenario(deployment.url, [partial(fail_over, failure) for failure in failures])


@contextmanager
def run_cluster_scenario(directory, program=None):
    """A planned failover, a killed primary, a hung primary and a resharding, on three replicated shards."""
    options = ("--cluster-node-timeout", 2000)
    with run_redis_cluster(directory, *options, replica_count=1, program=program) as nodes:
        shards = list(zip(nodes[:3], nodes[3:], strict=True))

        def is_settled():
            return all(
                node.client.cluster("info")["cluster_state"] == "ok"
                and [replica["flags"].removeprefix("myself,") for replica in node.list_cluster_replicas()]
                == ["slave"] * 3
                for node in nodes
            )

        def fail_over(shard, keep_failed, _):
            replica, primary = sorted(shard, key=RedisServer.is_primary)

            @contextmanager
            def request_failover(_):
                replica.client.execute_command("CLUSTER", "FAILOVER")
                yield

            replace_primary(primary, [replica], keep_failed or request_failover)
            wait_until(is_settled)

        def reshard(_):
            """Moves the slots of the shared keys, of a marker and of some users."""
            primaries = [node for node in nodes if node.is_primary()]
            for tag in ("%", "0", *(f"u{user}" for user in range(RESHARDED_USER_COUNT))):
                migrate_slot(primaries, key_slot(tag.encode()))

        failures = zip(shards, (None, keep_killed, keep_hung), strict=True)
        url = "redis://" + ",".join(f"127.0.0.1:{node.port}" for node in nodes[:3])
        yield Scenario(url, [*(partial(fail_over, shard, failure) for shard, failure in failures), reshard])
