"""`explorank serve` as a process, with real gunicorn workers."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from email.utils import parsedate_to_datetime
from http.client import parse_headers
from urllib.parse import quote

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from explorank.service import limits
from tests.servers import ExplorankServer, wait_until

KEY = "k3y-of-the-admin"
ITEMS = {"items": [{"item_id": item, "features": [x]} for x, item in enumerate("abc")]}
CLOSE_HEADER = {"Connection": "close"}  # distributes requests among the workers


@pytest.fixture
def service(tmp_path):
    with ExplorankServer(
        tmp_path, "--store-timeout", 10, env={"EXPLORANK_ADMIN_KEY": f"other,{KEY}"}
    ) as service:
        service.http.headers["Authorization"] = f"Bearer {KEY}"
        assert service.http.put("/v1/items", json=ITEMS).is_success
        yield service


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    with ExplorankServer(tmp_path_factory.mktemp("service"), "--admin-key", KEY, workers=1) as service:
        assert service.http.put(
            "/v1/items", json=ITEMS, headers={"Authorization": f"Bearer {KEY}"}
        ).is_success
        yield service


def send_partial_request(service, body, length=None):
    """Send the headers and the first 5 body bytes of a rating, and return the open connection."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=30)
    head = (
        f"POST /v1/ratings HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length or len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body[:5])
    return connection


def scrape_metrics(service):
    families = text_string_to_metric_families(service.http.get("/metrics", headers=CLOSE_HEADER).text)
    return {
        (s.name.removeprefix("explorank_"), *sorted(s.labels.values())): s.value
        for f in families
        for s in f.samples
    }


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--host", "0.0.0.0"], "no API key"),
        (["--redis-url", "localhost"], "Redis URL"),
        (["--model", __file__], "not a valid model file"),
    ],
)
def test_a_startup_error_is_one_line(tmp_path, options, expected_message):
    command = [sys.executable, "-m", "explorank.cli", "serve", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert expected_message in result.stderr


def test_the_demo_curl_commands_succeed_and_the_configured_store_is_untouched(
    tmp_path, redis_url, shared_redis
):
    with ExplorankServer(tmp_path, "--demo", env={"EXPLORANK_REDIS_URL": redis_url}) as demo:
        lines = [
            shlex.split(line) for line in demo.log_path.read_text().splitlines() if line.startswith("  curl")
        ]
        before, rated, after = (
            demo.http.post(
                arguments[1], content=arguments[-1], headers={"Content-Type": "application/json"}
            ).json()
            for arguments in lines
        )
        demo.process.terminate()
        assert demo.process.wait(30) == 0
    assert before["version"] + 1 == rated["version"] == after["version"] > 1
    assert (shared_redis.client.dbsize(), list(tmp_path.iterdir())) == (0, [demo.log_path])


def test_an_acknowledged_change_reaches_every_worker_and_metrics_are_summed(service):
    wait_until(lambda: len(service.list_worker_pids()) == 2)
    for n in range(20):
        service.http.put("/v1/items", json={"items": [{"item_id": "a", "features": [0], "prior_mean": n}]})
        response = service.http.post(
            "/v1/rank", json={"user_id": "u", "candidates": ["a"]}, headers=CLOSE_HEADER
        )
        assert response.json()["options"][0]["mean"] == n
        if n == 10:
            os.kill(service.list_worker_pids()[0], signal.SIGKILL)
            wait_until(lambda: service.http.get("/healthz").is_success)
    assert scrape_metrics(service)["request_seconds_count", "/v1/rank", "200", "POST"] == 20


def test_model_quality_gauges_are_computed_from_referenced_decisions(service):
    def post_json(path, **body):
        return service.http.post(path, json={"user_id": "u", **body}, headers=CLOSE_HEADER).json()

    log_losses, errors, calibration_errors = [], [], {}
    for n, (item, rating) in enumerate([("a", 5), ("b", 2), ("a", 4), ("a", 5)]):
        response = post_json("/v1/rank", log=True, model="bmt-ucb")
        chosen = next(option for option in response["options"] if option["item_id"] == item)
        for value in (None, rating, rating):  # the choice, its late rating, and a duplicate
            post_json(
                "/v1/ratings",
                item_id=item,
                rating=value,
                event_id=str(n),
                decision_id=response["decision_id"],
            )
        log_losses.append(-np.log(chosen["probability"]))
        errors.append(rating - chosen["mean"])
        bin_index = min(int(response["explore_probability"] * 10), 9)
        calibration_errors[bin_index] = (
            calibration_errors.get(bin_index, 0) + response["explore_probability"] - (not chosen["tried"])
        )
    gauges = {
        name: value for (name, *labels), value in scrape_metrics(service).items() if labels == ["bmt-ucb"]
    }
    assert gauges["pseudo_r2"] == approx(1 - np.mean(log_losses) / np.log(3), abs=1e-5)
    assert gauges["rating_rmse"] == approx(np.sqrt(np.mean(np.square(errors))), abs=1e-5)
    assert gauges["explore_calibration_error"] == approx(
        sum(map(abs, calibration_errors.values())) / 4, abs=1e-5
    )
    assert (gauges["rating_mean"], gauges["choices_total"]) == (4, 4)


def test_logs_are_json_with_request_ids_and_no_private_data(service):
    user = "a/b 用户?"
    rating = {"user_id": user, "item_id": "a", "rating": 4.321}
    response = service.http.post("/v1/ratings", json=rating, headers={"X-Request-ID": "trace-1"})
    assert response.headers["X-Request-ID"] == "trace-1"
    assert service.http.get(f"/v1/users/{quote(user, safe='')}").json()["user_id"] == user
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(f"GET /healthz HTTP/1.1\r\nAuthorization Bearer {KEY}\r\n\r\n".encode())
        error_response = connection.makefile().read()
    log = service.log_path.read_text()
    lines = [json.loads(line) for line in log.splitlines()]
    assert [(line["route"], line["status"]) for line in lines if line.get("request_id") == "trace-1"] == [
        ("/v1/ratings", 201)
    ]
    assert error_response.startswith("HTTP/1.1 400")
    assert not any(secret in log + error_response for secret in (KEY, '"rating"', "a/b", "a%2Fb"))


def test_sighup_reads_the_key_file_again(tmp_path):
    def get_status(key):
        return service.http.get(
            "/v1/models", headers={"Authorization": f"Bearer {key}", **CLOSE_HEADER}
        ).status_code

    keys = tmp_path / "keys"
    keys.write_text("admin old")
    with ExplorankServer(tmp_path, "--key-file", keys, workers=1) as service:
        assert (get_status("old"), get_status("new")) == (200, 401)
        worker_pids = service.list_worker_pids()
        keys.write_text("admin new")
        service.process.send_signal(signal.SIGHUP)
        wait_until(lambda: (get_status("old"), get_status("new")) == (401, 200))
        keys.write_text("invalid line")
        service.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "keeping the previous API keys" in service.log_path.read_text())
        assert get_status("new") == 200
        assert set(worker_pids) <= set(service.list_worker_pids())  # so the catalogue is not loaded again


def test_metrics_survive_the_deletion_of_their_directory(service, tmp_path):
    def get_ranking_count():
        return scrape_metrics(service).get(("request_seconds_count", "/v1/rank", "200", "POST"))

    for expected_count in (10, 20, 30):
        for _ in range(10):
            assert service.http.post("/v1/rank", json={"user_id": "u"}, headers=CLOSE_HEADER).is_success
        (directory,) = {path.parent for path in tmp_path.glob("explorank-*/histogram_*.db")}
        shutil.rmtree(directory, ignore_errors=True)
        wait_until(lambda expected_count=expected_count: get_ranking_count() == expected_count)


def test_keep_alive_closes_an_idle_connection(tmp_path):
    with (
        ExplorankServer(tmp_path, "--keep-alive", 1, workers=1) as service,
        socket.create_connection(("127.0.0.1", service.port), timeout=30) as connection,
    ):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert "Connection: keep-alive" in connection.makefile().read()  # returns at the end of the stream


@pytest.mark.parametrize(
    ("version", "extra_header", "expected_statuses"),
    [
        ("1.1", "", [201, 401, 200]),
        ("1.1", "Expect: 100-continue\r\n", [100, 201, 100, 401, 100, 200]),
        ("1.1", "Accept: */*\r\nAccept: */*\r\n", [201, 401, 200]),
        ("1.1", "Authorization: Bearer second\r\n", [401, 401, 401]),
        ("1.0", "", [201]),
    ],
)
def test_pipelined_ratings_and_rankings_get_framed_responses(
    shared_service, version, extra_header, expected_statuses
):
    def encode_request(path, body, key, last_header=""):
        content = json.dumps(body)
        return (
            f"POST {path} HTTP/{version}\r\nHost: localhost\r\n{extra_header}Authorization: Bearer {key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n{last_header}\r\n{content}"
        )

    rating = {"user_id": "u", "item_id": "a", "rating": 5}
    requests = [
        encode_request("/v1/ratings", rating, KEY),
        encode_request("/v1/ratings", rating, "wrong"),  # its body is not read
        encode_request("/v1/rank?unused=1", {"user_id": "u"}, KEY, "Connection: close\r\n"),
    ]
    statuses = []
    with socket.create_connection(("127.0.0.1", shared_service.port), timeout=30) as connection:
        connection.sendall("".join(requests).encode())
        with connection.makefile("rb") as stream:
            while status_line := stream.readline():
                statuses.append(int(status_line.split()[1]))
                headers = parse_headers(stream)
                if statuses[-1] != 100:
                    assert json.loads(stream.read(int(headers["Content-Length"])))
                    assert parsedate_to_datetime(headers["Date"]).timestamp() == approx(time.time(), abs=60)
    assert statuses == expected_statuses
    assert headers["Connection"] == "close"


def test_the_open_file_limit_is_raised_and_idle_connections_do_not_exhaust_it(tmp_path):
    script = 'ulimit -Sn 64 && ulimit -Hn 300 && exec "$@"'
    program = ("sh", "-c", script, "sh", sys.executable, "-m", "explorank.cli")
    with ExplorankServer(tmp_path, workers=1, program=program) as service, ExitStack() as stack:
        connections = []
        for _ in range(350):
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", service.port), 30)))
            connections[-1].sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert connections[-1].recv(12) == b"HTTP/1.1 200"
        connections[-100].sendall(b"GET /unknown HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        assert "HTTP/1.1 404" in connections[-100].makefile().read()


def test_sigterm_finishes_the_requests_in_progress(service):
    body = json.dumps({"user_id": "u", "item_id": "a", "rating": 5}).encode()
    with send_partial_request(service, body) as connection:
        service.http.get("/healthz")  # leaves an idle keep-alive connection
        service.process.terminate()
        wait_until(lambda: "Handling signal" in service.log_path.read_text())
        connection.sendall(body[5:])
        assert connection.recv(12) == b"HTTP/1.1 201"
    assert service.process.wait(20) == 0
    assert "graceful timeout" not in service.log_path.read_text()


def test_sigint_to_the_process_group_logs_no_traceback(tmp_path):
    with ExplorankServer(tmp_path, workers=1) as service:
        wait_until(lambda: "runs this deployment's jobs" in service.log_path.read_text())
        os.killpg(service.process.pid, signal.SIGINT)  # as a terminal does on Ctrl-C
        assert service.process.wait(20) == 0
    assert "Traceback" not in service.log_path.read_text()


def test_slow_clients_and_a_long_history_do_not_block_other_requests(tmp_path):
    with ExplorankServer(tmp_path, "--admin-key", KEY, "--store-timeout", 10, workers=1) as service:
        http = service.http
        http.headers["Authorization"] = f"Bearer {KEY}"
        features = np.random.default_rng(0).normal(size=(12_000, 4)).tolist()
        http.put(
            "/v1/items", json={"items": [{"item_id": str(n), "features": x} for n, x in enumerate(features)]}
        )
        http.post(
            "/v1/ratings/batch",
            json={"ratings": [{"user_id": "big", "item_id": str(n), "rating": 4} for n in range(2500)]},
        )
        slow_connections = [send_partial_request(service, b'{"user_id": "u"}') for _ in range(100)]
        with ThreadPoolExecutor(1) as pool:
            large_ranking = pool.submit(http.post, "/v1/rank", json={"user_id": "big", "top_k": 1})
            concurrent_successes = 0
            while not large_ranking.done():
                concurrent_successes += http.post(
                    "/v1/rank", json={"user_id": "u", "candidates": ["1", "2"]}
                ).is_success
        assert large_ranking.result().json()["ratings_used"] == 2500
        assert concurrent_successes > 20
        for connection in slow_connections:
            connection.close()


def test_stalled_large_bodies_do_not_block_another_upload(tmp_path):
    with ExplorankServer(tmp_path, "--admin-key", KEY, workers=1) as service, ExitStack() as stack:
        for _ in range(8):  # together they fill the memory for bodies
            connection = stack.enter_context(send_partial_request(service, b"     ", limits.MAX_BODY_BYTES))
            connection.sendall(b" " * (limits.MAX_BUFFERED_BODY_BYTES // 8 - 5))
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        content = json.dumps(ITEMS) + " " * (2 << 20)
        # The timeout is shorter than that of the stalled bodies.
        wait_until(
            lambda: service.http.put("/v1/items", content=content, headers=headers, timeout=20).is_success, 20
        )


def test_excess_heavy_rankings_get_503_while_small_ones_succeed(tmp_path):
    def post_rank(**fields):
        return service.http.post("/v1/rank", json={"user_id": "u", "top_k": 1, **fields})

    with ExplorankServer(tmp_path, workers=1) as service, ThreadPoolExecutor(24) as pool:
        features = np.random.default_rng(0).normal(size=(3000, 4)).tolist()
        items = [{"item_id": str(n), "features": x} for n, x in enumerate(features)]
        assert service.http.put("/v1/items", json={"items": items}).is_success
        rankings = [pool.submit(post_rank, policy="thompson") for _ in range(24)]
        wait_until(lambda: any(ranking.done() for ranking in rankings))
        assert post_rank(candidates=["1", "2"]).is_success
        responses = [ranking.result() for ranking in rankings]
    outcomes = {(response.status_code, response.headers.get("Retry-After")) for response in responses}
    assert outcomes == {(200, None), (503, "1")}


def test_an_oversized_body_is_rejected_before_reading_or_parsing(service):
    with send_partial_request(service, b"12345", length=limits.MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    headers = {"Content-Type": "application/json"}
    chunks = (b" " * (1 << 20) for _ in range(33))
    for content in (chunks, b"[" + b"{}," * 10_000_000 + b"{}]", b"[" + b"1," * 10_000_000 + b"1]"):
        assert service.http.post("/v1/rank", content=content, headers=headers).status_code == 413
