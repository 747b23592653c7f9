"""The Redis store in each deployment mode, and under failures."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest
from redis.crc import key_slot

from explorank.data.records import Event, encode_event_id, encode_record
from explorank.models.errors import ExplorankError, InputError
from explorank.service.engine.shared_state import LEASE_SECONDS
from explorank.service.errors import UnavailableError
from explorank.service.jobs.compaction import run_requested_compactions
from explorank.service.settings import StoreSettings
from explorank.service.stores import open_store
from explorank.service.stores.interface import AppendRequest
from explorank.service.stores.redis_node import MAX_CONNECTIONS
from tests.faults import request_json
from tests.servers import (
    ROOT,
    ExplorankServer,
    RedisServer,
    find_free_port,
    migrate_slot,
    run_redis_cluster,
    run_redis_sentinel,
    wait_until,
)
from tests.traffic import open_service

RATING = {"user_id": "u", "item_id": "a", "rating": 5, "event_id": "e"}

pytestmark = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)  # each test names its Redis


def encode_event(event_id):
    return encode_record(Event(encode_event_id(str(event_id)), "item", 0, 5))


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def api(start_worker, server):
    api = start_worker(StoreSettings(server.url, timeout=0.5))
    api.put_items({"a": [0], "b": [1]})
    return api


def assert_unavailable(api, expected_detail, path="/v1/ratings", body=RATING):
    response = api.post(path, json=body)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert expected_detail in response.json()["detail"]
    assert (api.get("/readyz").status_code, api.get("/healthz").status_code) == (503, 200)


def assert_recovers(api):
    wait_until(lambda: api.get("/readyz").is_success)
    assert api.post("/v1/ratings", json=RATING).is_success
    assert api.post_rank("u")["version"] == 1


def test_unreachable_redis_returns_503_and_no_cached_response(api, server):
    api.post_rating("b", 1, user_id="cached")
    before = api.post_rank("cached")
    server.kill()
    assert_unavailable(api, "cannot be reached")
    assert_unavailable(api, "cannot be reached", "/v1/rank", {"user_id": "cached"})
    server.start()
    assert_recovers(api)
    assert api.post_rank("cached") == before


def test_stalled_redis_returns_503_until_it_resumes(api, server):
    os.kill(server.process.pid, signal.SIGSTOP)
    assert_unavailable(api, "in time")
    os.kill(server.process.pid, signal.SIGCONT)
    assert_recovers(api)


def test_concurrent_requests_share_one_poll_of_stalled_redis(api, server, monkeypatch):
    calls, get_head = [], api.service.store.get_head
    monkeypatch.setattr(api.service.store, "get_head", lambda: calls.append(1) or get_head())
    os.kill(server.process.pid, signal.SIGSTOP)
    time.sleep(LEASE_SECONDS)
    with ThreadPoolExecutor(10) as executor:
        assert {*executor.map(lambda _: api.post("/v1/ratings", json=RATING).status_code, range(10))} == {503}
    assert len(calls) < 4


def test_read_only_redis_returns_503_for_writes(api, server, tmp_path):
    with RedisServer(
        tmp_path / "other", "--repl-diskless-sync-delay", 1000
    ) as other:  # it never sends its data
        server.client.replicaof("127.0.0.1", other.port)
        assert_unavailable(api, "read-only")
        server.client.replicaof("no", "one")
    assert_recovers(api)


def test_full_redis_rejects_ratings_but_is_ready_and_ranks_and_erases(api, server, start_worker):
    server.client.config_set("maxmemory", 1)
    assert "full" in api.request_error("POST", "/v1/ratings", RATING, status=503)["detail"]
    assert "full" in api.request_json("GET", "/readyz")["warnings"][0]
    assert start_worker(StoreSettings(server.url)).post_rank()["version"] == 0
    assert api.post_rank()["version"] == 0
    assert api.delete("/v1/users/u").status_code == 204
    server.client.config_set("maxmemory", 0)
    assert_recovers(api)


def test_full_redis_can_be_compacted(api, server):
    api.put_items({"a": [9]})
    server.client.config_set("maxmemory", 1)
    with ThreadPoolExecutor(1) as executor:
        response = executor.submit(api.request_json, "POST", "/v1/compaction", {"older_than_seconds": 0})
        with open_service(StoreSettings(server.url, timeout=10)) as service:
            wait_until(lambda: run_requested_compactions(service) and response.done())
    assert response.result()["item_versions_removed"] == 1


def test_eviction_policy_fails_readiness(api, server):
    assert api.request_json("GET", "/readyz") == {"status": "ok", "warnings": []}
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    assert "noeviction" in api.request_error("GET", "/readyz", status=503)["detail"]


def test_rating_and_warm_rank_each_run_one_script_on_user_keys(api, server, monkeypatch):
    monkeypatch.setattr("explorank.service.engine.shared_state.LEASE_SECONDS", 60)
    api.post_rating("a", 5)
    api.post_rank()
    api.post_rank()
    api.service.get_shared_state().refresh_state(force=True)
    with server.client.monitor() as monitor:
        api.post_rating("b", 1, user_id="v")
        api.post_rank()
        server.client.echo("end")
        commands = list(
            iter(lambda: (command := monitor.next_command())["command"] != "ECHO end" and command, False)
        )
    sent = [command["command"].split()[0] for command in commands if command["client_type"] != "lua"]
    confirmation = ("CLIENT", "INFO", "WAITAOF")
    assert [name for name in sent if name not in confirmation] == [
        "EVALSHA",
        "EVAL",
        "EVALSHA",
    ]  # EVAL: marker
    assert not any("{%}" in command["command"] for command in commands)


def test_later_format_is_rejected(api, server):
    server.client.hset("xr:{%}:meta", "format", 99)
    with pytest.raises(ExplorankError, match="upgrade"):
        api.service.store.get_head()


def test_tls_connects_and_errors_omit_password(tmp_path, store_settings):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", find_free_port()
    openssl_command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*openssl_command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = (
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    )
    with RedisServer(tmp_path, *tls, "--requirepass", "s3cret/!"):
        url = f"rediss://:s3cret%2F!@127.0.0.1:{port}?ssl_ca_certs={certificate}"
        with ExplorankServer(tmp_path, "--redis-url", url, workers=1) as service:
            assert service.http.get("/readyz").status_code == 200
        assert "s3cret" not in service.log_path.read_text()
        for invalid_url, expected_detail in (
            (url.replace("%2F", ""), "password"),
            (url.partition("?")[0], "TLS certificate that failed verification"),
            (url.replace("127.0.0.1", "localhost"), "Hostname mismatch"),
        ):
            with pytest.raises(UnavailableError, match=expected_detail) as raised:
                open_store(StoreSettings(invalid_url, timeout=0.5)).get_head()
            assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "url", ["localhost:6379", "redis://:s3cret/x@127.0.0.1", "redis://127.0.0.1?s3cret=1"]
)
def test_invalid_url_is_rejected_without_being_echoed(url, store_settings):
    with pytest.raises(InputError, match="Redis URL") as raised:
        open_store(StoreSettings(url))
    assert "s3cret" not in str(raised.value)


def test_service_runs_on_cluster(cluster, tmp_path, store_settings):
    with ExplorankServer(tmp_path, "--redis-url", cluster[1].url, "--store-timeout", 10) as service:
        items = [{"item_id": item, "features": [x]} for x, item in enumerate("ab")]
        assert service.http.put("/v1/items", json={"items": items}).is_success
        users = [f"u{n}" for n in range(30)]
        service.http.post(
            "/v1/ratings/batch", json={"ratings": [RATING | {"user_id": user} for user in users]}
        )
        for user in users:
            best = service.http.post("/v1/rank", json={"user_id": user, "log": True}).json()["options"][0]
            assert (best["item_id"], best["mean"]) == ("a", pytest.approx(4))
    assert all(node.client.keys("xr:{u*") for node in cluster)


def test_user_in_migrating_slot_is_readable_and_never_partly_written(cluster, store_settings):
    with closing(open_store(StoreSettings(cluster[0].url, timeout=0.3))) as store:
        stored = [*map(encode_event, range(70))]
        wait_until(lambda: store.append_events([AppendRequest("u", stored)]))

        def assert_readable_and_not_writable():
            assert list(store.read_logs(["u"])[0].records) == stored
            with pytest.raises(UnavailableError):
                store.append_events([AppendRequest("u", [encode_event("new")])])

        migrate_slot(cluster, key_slot(b"u"), assert_readable_and_not_writable)
        assert store.append_events([AppendRequest("u", [encode_event(0), encode_event("new")])])[
            0
        ].positions == [1, 71]


def test_sentinel_failover_loses_no_confirmed_write(tmp_path, store_settings):
    with run_redis_sentinel(tmp_path) as (url, primary, replicas, _):
        store, failure_count = open_store(StoreSettings(url, wait_replicas=1)), 0

        def try_append(n):
            nonlocal failure_count
            with suppress(UnavailableError):
                return store.append_events([AppendRequest("u", [encode_event(n)])])
            failure_count += 1
            return None

        for n in range(200):
            if n == 100:
                primary.kill()
            wait_until(lambda n=n: try_append(n))
        assert failure_count
        assert list(store.read_logs(["u"])[0].records) == [*map(encode_event, range(200))]
        next(node for node in replicas if node.client.role()[0] == b"slave").kill()
        with pytest.raises(UnavailableError, match="0 of 1 Redis replicas"):
            store.append_events([AppendRequest("u", [encode_event("unconfirmed")])])


def test_closed_connections_and_flushed_scripts_cause_no_error(server, store_settings):
    with closing(open_store(StoreSettings(server.url, timeout=10))) as store:
        for index in range(3):
            (result,) = store.append_events([AppendRequest("u", [encode_event(index)])])
            assert result.existing_records == [None]
            server.client.script_flush()
            batch = [AppendRequest(user_id, [encode_event(index)]) for user_id in "vw"]
            assert [result.version for result in store.append_events(batch)] == [index + 1] * 2
            assert len(store.read_log_if_changed("u", b"").records) == index + 1
            assert server.client.client_kill_filter(_type="normal", skipme=True)


def test_concurrent_writes_share_syncs_and_reads_wait_for_a_connection(tmp_path, server, store_settings):
    options = ("--redis-url", server.url, "--store-timeout", 30)
    with ExplorankServer(tmp_path, *options, workers=1) as service, ThreadPoolExecutor(150) as executor:
        service.http.put("/v1/items", json={"items": [{"item_id": "a", "features": [0]}]}).raise_for_status()

        def post_while_paused(path, body):
            """Returns the statuses of 150 requests that all arrive while Redis is paused."""
            connections = [HTTPConnection("127.0.0.1", service.port, timeout=60) for _ in range(150)]
            server.client.client_pause(1000)
            for user, connection in enumerate(connections):
                content = json.dumps({"user_id": str(user), **body})
                connection.request("POST", path, content, {"Content-Type": "application/json"})
            statuses = set(executor.map(lambda connection: connection.getresponse().status, connections))
            for connection in connections:
                connection.close()
            return statuses

        server.client.config_resetstat()
        assert post_while_paused("/v1/ratings", {"item_id": "a", "rating": 5}) == {201}
        assert server.client.info("commandstats")["cmdstat_eval"]["calls"] < 50  # one for each group
        assert post_while_paused("/v1/rank", {}) == {200}
        assert server.client.info("clients")["connected_clients"] <= MAX_CONNECTIONS + 5


def test_concurrent_rankings_share_round_trips_and_each_gets_its_users_log(tmp_path, server, store_settings):
    user_count = 40
    ratings = [
        RATING | {"user_id": str(user), "event_id": str(n)} for user in range(user_count) for n in range(user)
    ]
    with ExplorankServer(tmp_path, "--redis-url", server.url, workers=1) as service, ExitStack() as stack:
        request_json(service, "PUT", "/v1/items", {"items": [{"item_id": "a", "features": [0]}]})
        request_json(service, "POST", "/v1/ratings/batch", {"ratings": ratings})
        connections = [
            stack.enter_context(closing(HTTPConnection("127.0.0.1", service.port, timeout=60)))
            for _ in range(user_count)
        ]
        for connection in connections:  # the worker accepts it
            connection.request("GET", "/healthz")
            connection.getresponse().read()
        (worker_pid,) = service.list_worker_pids()
        os.kill(worker_pid, signal.SIGSTOP)
        for user, connection in enumerate(connections):
            body = json.dumps({"user_id": str(user)})
            connection.request("POST", "/v1/rank", body, {"Content-Type": "application/json"})
        server.client.config_resetstat()
        os.kill(worker_pid, signal.SIGCONT)
        versions = [json.load(connection.getresponse())["version"] for connection in connections]
        assert server.client.info("stats")["total_reads_processed"] < user_count
    assert versions == list(range(user_count))


def test_cluster_write_waits_for_replica_of_primary_that_it_was_redirected_to(tmp_path, store_settings):
    with run_redis_cluster(tmp_path, replica_count=1) as nodes:
        store = open_store(StoreSettings(nodes[0].url, wait_replicas=1, timeout=2))
        assert store.append_events([AppendRequest("u", [encode_event(0)])])[0].version == 1
        migrate_slot(nodes[:3], key_slot(b"u"))
        (new_primary_index,) = (index for index in range(3) if nodes[index].client.keys("xr:{u}"))
        nodes[3 + new_primary_index].kill()
        with pytest.raises(UnavailableError, match="0 of 1 Redis replicas"):
            store.append_events([AppendRequest("u", [encode_event(1)])])


def test_scan_fails_if_a_slot_moves_during_it(cluster, store_settings):
    with closing(open_store(StoreSettings(cluster[0].url, timeout=10))) as store:
        store.append_events([AppendRequest(str(user), [encode_event(0)]) for user in range(30)])
        pages = store.scan_users()
        next(pages)
        for _ in cluster:  # back to its first primary
            migrate_slot(cluster, key_slot(b"0"))
        with pytest.raises(UnavailableError, match="incomplete"):
            list(pages)
        assert sum(map(len, store.scan_users())) == 30


def test_one_emptied_shard_is_detected(cluster, store_settings):
    with closing(open_store(StoreSettings(cluster[0].url, timeout=10))) as store:
        assert store.check_health().errors == []
        cluster[1].client.flushall()
        with pytest.raises(UnavailableError, match="lost its data"):
            store.check_health()


def test_url_options_cannot_change_the_protocol(start_worker, server):
    api = start_worker(StoreSettings(f"{server.url}?protocol=3&decode_responses=true", timeout=10))
    api.put_items({"a": [0], "b": [1]})
    api.post_rating("a", 5)
    assert api.post_rank(log=True)["version"] == 1


def test_unix_socket_url(tmp_path_factory, store_settings):
    directory = tmp_path_factory.mktemp("unix")  # a socket's path must be short
    with RedisServer(directory, "--unixsocket", directory / "socket"):
        store = open_store(StoreSettings(f"unix://{directory}/socket", timeout=10))
        assert store.append_events([AppendRequest("u", [encode_event(0)])])[0].version == 1


def create_documented_user(server):
    """Creates the user that docs/deployment.md describes, and returns its URL."""
    (command,) = re.findall(
        r"^ACL SETUSER .*?(?=\n```)", (ROOT / "docs/deployment.md").read_text(), re.M | re.S
    )
    server.client.execute_command(*command.split())
    return server.url.replace("//", "//explorank:PASSWORD@")


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
def test_service_runs_under_the_documented_acl(kind, tmp_path, request, store_settings):
    nodes = request.getfixturevalue("cluster") if kind == "cluster" else [request.getfixturevalue("server")]
    url, *_ = map(create_documented_user, nodes)
    options = ("--redis-url", url, "--store-timeout", 10, "--retention-days", 1)
    with ExplorankServer(tmp_path, *options, workers=1) as service:
        for price in range(2):
            request_json(service, "PUT", "/v1/items", {"items": [{"item_id": "a", "features": [price]}]})
        decision_id = request_json(service, "POST", "/v1/rank", {"user_id": "u", "log": True})["decision_id"]
        ratings = [RATING | {"event_id": str(index), "decision_id": decision_id} for index in range(70)]
        request_json(service, "POST", "/v1/ratings/batch", {"ratings": ratings})
        request_json(service, "PATCH", "/v1/ratings", {"user_id": "u", "event_id": "0", "rating": 1})
        assert request_json(service, "GET", "/v1/users")["user_ids"] == ["u"]
        assert request_json(service, "GET", "/readyz")["warnings"] == []
        assert service.http.delete("/v1/users/u").status_code == 204
        assert request_json(service, "POST", "/v1/compaction", {"older_than_seconds": 0})["warnings"] == []
    assert [entry for node in nodes for entry in node.client.acl_log()] == []


@pytest.mark.parametrize(
    ("rule", "expected_detail"),
    [("-evalsha", "ACL permission for the command evalsha"), ("-rpush", "ACL"), ("resetkeys", "ACL")],
)
def test_missing_acl_permission_is_named(server, store_settings, rule, expected_detail):
    store = open_store(StoreSettings(create_documented_user(server), timeout=10))
    server.client.execute_command("ACL", "SETUSER", "explorank", rule)
    with pytest.raises(UnavailableError, match=expected_detail):
        store.append_events([AppendRequest("u", [encode_event(0)])])


def test_wrong_sentinel_password_is_named(tmp_path, store_settings):
    (tmp_path / "sentinel.conf").write_text("requirepass s3cret\n")
    with RedisServer(tmp_path, sentinel_config=tmp_path / "sentinel.conf") as sentinel:
        url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main?sentinel_password="
        for password, expected_detail in (
            ("wrong", "Sentinel rejected .* password"),
            ("s3cret", "named 'main'"),
        ):
            with pytest.raises(UnavailableError, match=expected_detail):
                open_store(StoreSettings(url + password, timeout=10)).get_head()


def test_reclaim_space_removes_an_erased_user_from_the_files_or_warns(server, tmp_path, store_settings):
    def list_files_with_user():
        paths = (path for path in tmp_path.rglob("*") if path.suffix in (".aof", ".rdb"))
        return {path.suffix for path in paths if b"erased-user" in path.read_bytes()}

    store = open_store(StoreSettings(create_documented_user(server), timeout=10))
    store.append_events([AppendRequest("erased-user", [encode_event(0)])])
    server.client.save()
    store.erase_user("erased-user")
    assert list_files_with_user() == {".aof", ".rdb"}
    assert store.reclaim_space() == []
    wait_until(lambda: not list_files_with_user())  # Redis deletes the old files in the background
    server.client.execute_command("ACL", "SETUSER", "explorank", "-bgrewriteaof")
    (warning,) = store.reclaim_space()
    assert "ACL permission for the command bgrewriteaof" in warning
