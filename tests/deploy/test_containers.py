"""What can be checked of the container files with no container engine."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import yaml

from explorank.cli.serve import serve
from explorank.cli.train import train
from tests.servers import ROOT, ExplorankServer, RedisServer, find_free_port

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
POD = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_the_dockerfile_passes_hadolint():
    hadolint = Path(sysconfig.get_path("scripts"), "hadolint")
    result = subprocess.run([hadolint, ROOT / "Dockerfile"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_every_variable_is_one_that_serve_reads():
    texts = [(ROOT / name).read_text() for name in ("Dockerfile", "compose.yaml", "deploy/kubernetes.yaml")]
    assert set(re.findall(r"EXPLORANK_\w+", "".join(texts))) <= {option.envvar for option in serve.params}


def test_the_probes_pass_on_the_redis_that_compose_starts(tmp_path):
    def health_check(port):
        _, *arguments = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[1])
        environment = os.environ | {"EXPLORANK_PORT": str(port)}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True).returncode

    with RedisServer(tmp_path, *COMPOSE["redis"]["command"].split()[1:]) as redis:
        environment = {"EXPLORANK_REDIS_URL": redis.url, "EXPLORANK_ADMIN_KEY": "key"}
        with ExplorankServer(tmp_path, "--store-timeout", 10, workers=1, env=environment) as server:
            assert health_check(server.port) == 0
            assert server.http.get("/readyz").json()["warnings"] == []
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert server.http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
    assert health_check(find_free_port()) == 1


def test_compose_publishes_only_the_service_and_only_on_loopback():
    assert "ports" not in COMPOSE["redis"]
    assert [port.partition(":")[0] for port in COMPOSE["explorank"]["ports"]] == ["127.0.0.1"]


def test_the_pod_runs_as_the_images_user_and_keeps_its_port():
    assert f"USER {POD['securityContext']['runAsUser']}:" in DOCKERFILE
    assert f"EXPLORANK_PORT={CONTAINER['ports'][0]['containerPort']}" in DOCKERFILE
    assert POD["enableServiceLinks"] is False


def test_only_the_trainer_pod_trains():
    _, deployment, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    command_name, *arguments = container["args"]
    assert (command_name, train.make_context("train", arguments).params["once"]) == ("train", False)
    assert {variable["name"] for variable in container["env"]} <= {option.envvar for option in train.params}
    assert {"name": "EXPLORANK_TRAIN", "value": "false"} in CONTAINER["env"]
