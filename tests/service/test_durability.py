"""What `--durability full` promises, on real processes."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress

import pytest
from redis.crc import key_slot

from explorank.data.records import Document, Event, encode_event_id, encode_record
from explorank.service.errors import UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.stores import load_missing_markers, open_store, validate_store_settings
from explorank.service.stores.interface import AppendRequest
from tests import fault_scenarios
from tests.faults import run_fault_injection
from tests.servers import (
    ExplorankServer,
    RedisServer,
    find_free_port,
    run_redis_cluster,
    run_redis_sentinel,
    wait_until,
)

RATING = {"user_id": "u", "item_id": "a", "rating": 5}
ITEMS = {"items": [{"item_id": "a", "features": [0]}]}
NO_CONFIG = ("--rename-command", "CONFIG", "")


def append_event(store, event_id, user_id="u"):
    record = encode_record(Event(encode_event_id(str(event_id)), "item", 0, 5))
    return store.append_events([AppendRequest(user_id, [record])])[0]


def try_append_event(store, event_id, user_id="u"):
    with suppress(UnavailableError):
        return append_event(store, event_id, user_id)
    return None


def run_explorank(*arguments):
    command = [sys.executable, "-m", "explorank.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@contextmanager
def connect_store(url, **settings):
    with closing(open_store(StoreSettings(url, **settings))) as store:
        yield store


@contextmanager
def run_replica(directory, primary):
    primary.client.config_set("repl-diskless-sync-delay", 0)
    with RedisServer(directory, "--replicaof", "127.0.0.1", primary.port) as replica:
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        yield replica


@pytest.mark.parametrize(
    "run_scenario",
    [fault_scenarios.run_standalone_scenario, fault_scenarios.run_sqlite_scenario],
    ids=["redis", "sqlite"],
)
def test_killing_workers_and_the_store_loses_and_duplicates_no_rating(tmp_path, run_scenario):
    with run_scenario(tmp_path / "redis", kill_count=4) as scenario:
        result = run_fault_injection(tmp_path, scenario, rating_count=3000)
    assert result.retries > 0
    assert (result.ratings, result.lost, result.duplicated) == (3000, 0, 0)
    assert result.max_error < 1e-6


@pytest.mark.parametrize("replica_count", [1, 2])
def test_planned_sentinel_failover_loses_no_event_or_document(tmp_path, replica_count):
    with (
        run_redis_sentinel(tmp_path, replica_count=replica_count) as (url, primary, replicas, [sentinel]),
        connect_store(url) as store,
        ThreadPoolExecutor(1) as executor,
    ):
        # Sentinel then demotes the old primary after about 2 s instead of 10.
        sentinel.client.execute_command("SENTINEL", "DEBUG", "PUBLISH-PERIOD", 400, "INFO-PERIOD", 500)
        acknowledged = []
        stop = threading.Event()

        def write_until_stopped():
            for index in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                with suppress(UnavailableError):
                    append_event(store, index, user_id=str(index))
                    store.put_documents([Document(str(index), b"body", 0)])
                    acknowledged.append(str(index))

        future = executor.submit(write_until_stopped)
        try:
            wait_until(lambda: len(acknowledged) > 10)
            sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
            wait_until(lambda: not primary.is_primary())
            count_at_demotion = len(acknowledged)
            wait_until(lambda: len(acknowledged) > count_at_demotion + 10)
        finally:
            stop.set()
        future.result()
        assert all(log.records for log in store.read_logs(acknowledged))
        assert set(acknowledged) <= {document.name for document in store.read_changes(0, 10**6)}
        assert any(replica.is_primary() for replica in replicas)


def test_new_client_does_not_write_to_a_primary_whose_replica_was_promoted(tmp_path):
    with run_redis_sentinel(tmp_path, replica_count=2) as (url, _, replicas, _), connect_store(url) as store:
        replicas[0].client.replicaof("no", "one")  # the other replica still confirms writes
        with pytest.raises(UnavailableError, match="1 of 2 Redis replicas"):
            append_event(store, 0)
        with pytest.raises(UnavailableError, match="1 of 2 Redis replicas"):
            append_event(store, 1, user_id="not stored")
        assert not store.read_logs(["not stored"])[0].records


def test_writes_resume_without_a_dead_replica_unless_sentinel_is_unreachable(tmp_path, monkeypatch):
    with run_redis_sentinel(tmp_path, replica_count=1) as deployment, connect_store(deployment.url) as store:
        append_event(store, 0)
        deployment.replicas[0].kill()
        assert not try_append_event(store, 1)
        monkeypatch.setattr("explorank.service.stores.redis_topology.REPLICA_DOWN_SECONDS", 1)
        wait_until(lambda: try_append_event(store, 1))
        with connect_store(deployment.url) as new_store:
            wait_until(lambda: try_append_event(new_store, 2))
        deployment.sentinels[0].kill()  # the replica may now have been promoted
        wait_until(lambda: not try_append_event(store, 3))


def test_retry_and_empty_erasure_wait_for_a_hung_replica(tmp_path):
    with (
        RedisServer(tmp_path) as primary,
        run_replica(tmp_path / "replica", primary) as replica,
        connect_store(primary.url) as first_store,
        connect_store(primary.url, timeout=0.5) as second_store,
    ):
        for write in (
            lambda store: store.put_documents([Document("name", b"body", 0)]),
            lambda store: store.erase_user("u"),
        ):
            for store in (first_store, second_store):
                wait_until(lambda store=store: try_append_event(store, 0))
            with fault_scenarios.keep_hung(replica):
                for store in (first_store, second_store):  # the second finds the write applied
                    with pytest.raises(UnavailableError, match="0 of 1 Redis replicas"):
                        write(store)


def test_writes_resume_without_an_overdue_replica_but_still_wait_for_the_other(tmp_path, monkeypatch):
    monkeypatch.setattr("explorank.service.stores.redis_replicas.REPLICA_OVERDUE_SECONDS", 0.7)
    with (
        RedisServer(tmp_path) as primary,
        run_replica(tmp_path / "first", primary) as first_replica,
        run_replica(tmp_path / "second", primary) as second_replica,
        connect_store(primary.url, timeout=0.5) as store,
    ):
        wait_until(lambda: try_append_event(store, 0))
        first_replica.kill()
        wait_until(lambda: try_append_event(store, 1))
        with fault_scenarios.keep_hung(second_replica):
            assert not any(try_append_event(store, 2) for _ in range(3))


def test_cluster_routes_around_a_hung_primary_and_an_unreachable_seed(tmp_path):
    with run_redis_cluster(tmp_path, "--cluster-node-timeout", 1500, replica_count=1) as nodes:
        url = f"redis://127.0.0.1:{find_free_port()},127.0.0.1:{nodes[2].port},127.0.0.1:{nodes[0].port}"
        assert key_slot(b"u") > 2 * 16384 // 3  # so it is on the third primary
        with connect_store(url) as store:
            wait_until(lambda: try_append_event(store, 0))
            with fault_scenarios.keep_hung(nodes[2]), connect_store(url) as new_store:
                assert wait_until(lambda: try_append_event(store, 1)).version == 2
                assert wait_until(lambda: try_append_event(new_store, 2)).version == 3


@pytest.mark.parametrize("options", [(), NO_CONFIG], ids=["with CONFIG", "without CONFIG"])
def test_redis_without_an_append_only_file_is_rejected(tmp_path, options):
    with RedisServer(tmp_path, "--appendonly", "no", *options) as redis:
        with pytest.raises(UnavailableError, match=r"appendonly.*appendfsync.*--durability none"):
            validate_store_settings(StoreSettings(redis.url))
        with connect_store(redis.url) as store, pytest.raises(UnavailableError, match="appendonly is no"):
            append_event(store, 0)  # as if Redis had been unreachable at start-up


def test_redis_that_never_syncs_is_rejected(tmp_path):
    with (
        RedisServer(tmp_path, "--appendfsync", "no") as redis,
        pytest.raises(UnavailableError, match="is no"),
    ):
        validate_store_settings(StoreSettings(redis.url))


def test_redis_that_syncs_each_second_is_accepted_only_with_waitaof(tmp_path):
    with RedisServer(tmp_path, "--appendfsync", "everysec") as redis:
        has_waitaof = not redis.client.info()["redis_version"].startswith("7.0.")
        with nullcontext() if has_waitaof else pytest.raises(UnavailableError, match="everysec"):
            validate_store_settings(StoreSettings(redis.url, timeout=10))


@pytest.mark.parametrize("policy", ["always", "everysec"])
def test_redis_without_config_is_accepted_and_keeps_writes_when_killed(tmp_path, policy):
    with RedisServer(tmp_path, "--appendfsync", policy, *NO_CONFIG) as redis:
        validate_store_settings(StoreSettings(redis.url, timeout=10))
        with connect_store(redis.url, timeout=10) as store:
            assert store.check_health().errors == []
            append_event(store, 0)
            fault_scenarios.restart_process(redis)
            assert append_event(store, 1).version == 2


def test_serve_and_import_need_persistence_or_durability_none_but_export_does_not(tmp_path):
    (tmp_path / "items.csv").write_text("item_id,x\na,1\nb,2\n")
    with RedisServer(tmp_path, "--appendonly", "no") as redis:
        import_command = ("import", "--items", tmp_path / "items.csv", "--redis-url", redis.url)
        for command in (("serve", "--port", find_free_port(), "--redis-url", redis.url), import_command):
            result = run_explorank(*command)
            assert result.returncode
            assert "--durability none" in result.stderr
            assert "Traceback" not in result.stderr
        assert redis.client.dbsize() == 0
        assert run_explorank(*import_command, "--durability", "none").returncode == 0
        result = run_explorank("export", "-o", tmp_path / "export", "--redis-url", redis.url)
        assert result.returncode == 0, result.stderr


def test_markers_are_loaded_once_redis_is_reachable(tmp_path):
    redis = RedisServer(tmp_path)
    settings = StoreSettings(redis.url, timeout=0.2)
    validate_store_settings(settings)
    with redis:
        wait_until(lambda: load_missing_markers(settings) or settings.redis_markers)
        redis.client.flushall()
        with closing(open_store(settings)) as store, pytest.raises(UnavailableError, match="lost its data"):
            store.check_health()


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)  # unused
def test_retry_of_an_applied_request_is_not_acknowledged_before_it_is_replicated(tmp_path, start_worker):
    requests = [
        ("PUT", "/v1/models/other", {"learner": "bmt"}),
        ("DELETE", "/v1/models/other", None),
        ("PATCH", "/v1/ratings", {"user_id": "u", "event_id": "e", "rating": 1}),
        ("DELETE", "/v1/items/a", None),
    ]
    with RedisServer(tmp_path) as redis:
        unreplicated_api = start_worker(StoreSettings(redis.url, timeout=10))
        unreplicated_api.put_items({"a": [0], "b": [1]})
        unreplicated_api.post_rating("a", 5, event_id="e")
        api = start_worker(StoreSettings(redis.url, wait_replicas=1, timeout=0.5))
        for method, path, body in requests:
            unreplicated_api.request_json(method, path, body)
            assert api.request(method, path, json=body).status_code == 503
        assert api.post_rank()["version"] == 2


def test_emptied_redis_fails_readiness_and_writes_until_the_service_restarts(tmp_path):
    with (
        RedisServer(tmp_path) as redis,
        ExplorankServer(tmp_path, "--redis-url", redis.url, "--store-timeout", 10, workers=1) as server,
    ):
        server.http.put("/v1/items", json=ITEMS).raise_for_status()
        redis.client.flushall()
        for _ in range(2):  # the second time, in a new worker
            assert "lost its data" in wait_until(lambda: server.http.get("/readyz")).json()["detail"]
            assert server.http.put("/v1/items", json=ITEMS).status_code == 503
            for pid in server.list_worker_pids():
                subprocess.run(["kill", "-9", str(pid)], check=True)
        assert any(
            "lost its data" in line and '"error"' in line.lower() and "request_id" not in line
            for line in server.log_path.read_text().splitlines()
        )
        fault_scenarios.restart_process(server)
        server.http.put("/v1/items", json=ITEMS).raise_for_status()
        assert server.http.post("/v1/ratings", json=RATING).status_code == 201


def test_scan_fails_if_redis_restarts_during_it(tmp_path):
    with RedisServer(tmp_path) as redis, connect_store(redis.url, timeout=10) as store:
        append_event(store, 0)
        pages = store.scan_users()
        next(pages)
        fault_scenarios.restart_process(redis)
        with pytest.raises(UnavailableError, match="incomplete"):
            list(pages)
        assert list(store.scan_users()) == [["u"]]
