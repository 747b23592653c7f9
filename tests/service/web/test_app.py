import gc
import inspect
import json
import re
import tracemalloc

import pytest
from marshmallow import missing

from explorank.service import limits
from explorank.service.web import metrics, openapi, schemas
from tests.servers import ROOT
from tests.service.web.openapi_examples import run_openapi_examples

pytestmark = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)

JSON_HEADERS = {"content-type": "application/json"}
RATING = {"user_id": "u", "item_id": "a", "rating": 5}


def test_the_committed_openapi_document_is_current(store_settings):
    assert (ROOT / "openapi.yaml").read_text() == openapi.render_yaml(), "run `make openapi`"


def test_every_example_in_the_openapi_document_succeeds_in_order(api, compaction_job):
    run_openapi_examples(api)


def test_the_docs_page_loads_only_local_assets(api):
    links = re.findall(r'(?:src|href)="([^"]+)"', api.get("/docs").text)
    assert len(links) > 2
    assert all(link.startswith("/docs/") and api.get(link).is_success for link in links)
    assert "/v1/rank" in api.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("content", "headers", "status", "expected_detail"),
    [
        ('{"user_id": "u"}', {}, 415, "Content-Type"),
        ('{"user_id": ', JSON_HEADERS, 400, "truncated"),
        (b'{"user_id": "\xff"}', JSON_HEADERS, 400, "not valid JSON"),
        ('{"user_id": "\\ud800"}', JSON_HEADERS, 400, "not valid JSON"),
        ("[" * 400_000 + "]" * 400_000, JSON_HEADERS, 400, "nested too deeply"),
        ('{"user_id": "u", "top_k": NaN}', JSON_HEADERS, 400, "not valid JSON"),
        ("[]", JSON_HEADERS, 422, "JSON object"),
        ("", JSON_HEADERS, 422, "user_id: is required"),
        ('{"user_id": "u", "top_k": 0}', JSON_HEADERS, 422, "top_k"),
        ('{"user_id": "u", "explain": "yes"}', JSON_HEADERS, 422, "true or false"),
    ],
    ids=range(10),
)
def test_an_invalid_body_gets_problem_details(api, content, headers, status, expected_detail):
    response = api.post("/v1/rank", content=content, headers=headers)
    assert (response.status_code, response.json()["status"]) == (status, status)
    assert expected_detail in response.json()["detail"]


@pytest.mark.parametrize(
    ("fields", "field", "message"),
    [
        ({"top_k": 0}, "top_k", "expected an integer between 1 and 2147483648, got 0"),
        ({"top_k": 10**30}, "top_k", f"expected an integer between 1 and 2147483648, got {10**30}"),
        ({"policy": "best"}, "policy", 'expected one of softmax, thompson, ucb, got "best"'),
        ({"exclude": "a"}, "exclude", 'expected an array of at most 100000 elements, got "a"'),
        ({"exclude": ["a", "b" * 513]}, "exclude[1]", "1 to 512 characters, got a string of length 513"),
        ({"candidates": ["a", {}]}, "candidates[1]", "the field `item_id` is required"),
        ({"candidates": [{"item_id": "a", "price": 1}]}, "candidates[0]", 'unknown field "price"'),
        ({"candidates": [{"item_id": "a", "features": [1, None]}]}, "candidates[0].features[1]", "got null"),
        ({"candidates": [{"item_id": "a", "features": {"x": [1]}}]}, "candidates[0].features", 'for "x"'),
        ({"candidates": [{"item_id": "a", "features": {"": 1}}]}, "candidates[0].features", "invalid key"),
    ],
)
def test_a_validation_error_has_the_path_and_cause_of_the_invalid_value(api, fields, field, message):
    problem = api.request_error("POST", "/v1/rank", {"user_id": "u", **fields})
    assert problem["field"] == field
    assert message in problem["detail"]


def test_flat_schemas_use_no_feature_that_direct_loading_would_ignore(store_settings):
    for _, schema in inspect.getmembers(schemas, inspect.isclass):
        if issubclass(schema, schemas.FlatSchema):
            functions = [name for name, value in vars(schema).items() if inspect.isfunction(value)]
            assert [name for name in functions if not name.startswith("__")] == []
            assert {(field.load_default, field.data_key) for field in schema().fields.values()} <= {
                (missing, None)
            }


@pytest.mark.parametrize(
    ("path", "valid_body"),
    [
        ("/v1/rank", {"user_id": "u", "explain": True}),
        ("/v1/ratings", {"user_id": "u", "item_id": "a", "rating": 5, "event_id": "e"}),
    ],
)
def test_the_fast_path_matches_the_flask_view(line_api, start_worker, monkeypatch, path, valid_body):
    def send_requests():
        responses = [
            api.post(path, json=body, headers={"Authorization": f"Bearer {key}", "X-Request-ID": "id"})
            for key in ("client", "wrong")
            for body in (valid_body, {"user_id": "u", "top_k": 0})
        ]
        return [(response.status_code, response.headers, response.content) for response in responses]

    line_api.post_rating("a", 5, event_id="e")
    api = start_worker(client_keys=("client",))
    observed = []
    monkeypatch.setattr(metrics, "observe_request", lambda seconds, **labels: observed.append(labels))
    fast_path_responses = send_requests()
    api.app.wsgi_app = api.app.wsgi_app.wsgi_app
    assert send_requests() == fast_path_responses
    assert [status for status, _, _ in fast_path_responses] == [200, 422, 401, 401]
    assert observed == [{"method": "POST", "route": path, "status": n} for n in (200, 422, 401, 401)] * 2


def test_null_and_empty_values_are_encoded_where_the_api_has_them(line_api):
    assert line_api.post_rating("a", None).keys() == {"event_id", "version"}
    assert line_api.post_rating("a", None, explain=True)["prediction_error"] is None
    assert line_api.request_json("GET", "/healthz") == {"status": "ok", "demo": False}
    assert line_api.request_json("GET", "/readyz") == {"status": "ok", "warnings": []}


def test_unknown_paths_and_methods_get_problem_details(api):
    api.request_error("GET", "/v2/rank", status=404)
    api.request_error("GET", "/v1/rank", status=405)
    assert "POST" in api.get("/v1/rank").headers["Allow"]


@pytest.mark.parametrize(
    ("path", "build_body", "limit"),
    [
        ("/v1/rank", lambda n: {"user_id": "u" * n}, limits.MAX_ID_LENGTH),
        ("/v1/rank", lambda n: {"user_id": "u", "exclude": ["a"] * n}, limits.MAX_CANDIDATES),
        ("/v1/ratings", lambda n: RATING | {"text": "x" * n}, limits.MAX_TEXT_LENGTH),
        ("/v1/ratings/batch", lambda n: {"ratings": [RATING] * n}, limits.MAX_BATCH_SIZE),
    ],
)
def test_a_limit_is_enforced_at_its_exact_value(line_api, path, build_body, limit):
    line_api.request_json("POST", path, build_body(limit))
    assert str(limit) in line_api.request_error("POST", path, build_body(limit + 1))["detail"]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"user_id": "u", "exclude": ["a", *map(str, range(4500)), "e"], "top_k": 4}),
        json.dumps({"user_id": "u", "exclude": ["a"] * 4500 + [1]}),
        '{"user_id": "u", "exclude": [1e999]}',
        '{"user_id": "u", "exclude": ["a",]}',
        '{"user_id": "u", "exclude": ' + "[" * 100_000 + "]" * 100_000 + "}",
        "[]",
    ],
    ids=range(6),
)
def test_a_large_body_gets_the_same_response_as_a_small_one(line_api, content):
    small, large = (
        line_api.post("/v1/rank", content=content + padding, headers=JSON_HEADERS)
        for padding in ("", " " * (1 << 20))
    )
    assert (large.status_code, large.json()) == (small.status_code, small.json())


def test_an_internal_error_leaks_no_request_data(line_api, monkeypatch, caplog, capfd):
    monkeypatch.setattr(line_api.service.store, "append_events", lambda requests: int(str(requests)))
    problem = line_api.request_error("POST", "/v1/ratings", RATING | {"user_id": "private"}, status=500)
    assert "ValueError" in caplog.text
    assert "private" not in json.dumps(problem) + caplog.text + capfd.readouterr().err


@pytest.mark.parametrize(("path", "field"), [("/v1/rank", "candidates"), ("/v1/ratings/batch", "ratings")])
def test_a_rejected_body_is_freed_without_garbage_collection(line_api, path, field):
    body = json.dumps({field: ["ab"] * 300_000})
    gc.disable()
    tracemalloc.start()
    try:
        assert line_api.post(path, content=body, headers=JSON_HEADERS).status_code == 422
        retained, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert retained < peak / 2
