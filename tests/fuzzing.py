"""Runs schemathesis against a real server: no response may be a 5xx or violate the OpenAPI document."""

import re
import subprocess
import sys
from pathlib import Path

from explorank.service.web.openapi import list_operations
from tests.servers import ROOT, ExplorankServer

# A request may match its schema and still name an unknown item, so a 4xx response is not a failure.
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def run_fuzzer(directory, max_examples, *options):
    """Return the number of generated cases, about `max_examples` for each operation. Fail with the report."""
    server_options = ("--admin-key", "key", "--no-access-log", "--store-timeout", 10)
    with ExplorankServer(directory, *server_options, workers=1) as server:
        server.http.headers["Authorization"] = "Bearer key"
        (put_items,) = (operation for operation in list_operations() if operation.operation_id == "put_items")
        for body in put_items.spec.request_examples.values():
            server.http.put("/v1/items", json=body).raise_for_status()
        command = [Path(sys.executable).with_name("schemathesis"), "run", ROOT / "openapi.yaml"]
        command += ["--url", server.url, "-H", "Authorization: Bearer key", "--checks", CHECKS]
        command += ["--seed", 0, "--max-examples", max_examples, "--generation-database", "none"]
        command += ["--suppress-health-check", "all", "--no-color", *options]
        result = subprocess.run([*map(str, command)], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr + server.log_path.read_text()
    return int(re.search(r"(\d+) generated", result.stdout)[1])
