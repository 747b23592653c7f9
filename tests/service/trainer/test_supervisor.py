import os
import re
import signal

from explorank.service.client import Client
from tests.sequential_log import load_log
from tests.servers import ExplorankServer, ManagedProcess, wait_until


def wait_for_run_process(process, run_number):
    pattern = rf"training run {run_number} started \(pid (\d+)\)"
    return int(wait_until(lambda: re.search(pattern, process.log_path.read_text()))[1])


def test_server_trains_by_itself_and_survives_a_killed_run(tmp_path, redis_url):
    options = ("--redis-url", redis_url, "--store-timeout", 10)
    with ExplorankServer(tmp_path, *options, workers=1, train=True) as server, Client(server.url) as client:
        assert client.get_training().state == "idle"
        load_log(server.http)
        process_id = wait_for_run_process(server, 1)
        os.kill(process_id, signal.SIGSTOP)
        assert client.get_training().state == "running"
        client.compact_store()  # another job, while the run makes no progress
        os.kill(process_id, signal.SIGKILL)
        wait_until(lambda: client.get_training().state == "failed")
        assert not client.rank("u1").model.fitted
        assert not list(tmp_path.glob("explorank-training-*"))

        assert client.start_training().state == "running"
        wait_until(lambda: client.get_training().state != "running", timeout=300)
        runs = client.get_training().runs
        assert [(run.trigger, run.outcome) for run in runs] == [
            ("request", "promoted"),
            ("schedule", "failed"),
        ]
        assert client.rank("u1").model.fitted


def test_train_command_trains_for_a_server_with_no_train(tmp_path):
    with (
        ExplorankServer(tmp_path, "--no-train", workers=1, train=True) as server,
        Client(server.url) as client,
    ):
        load_log(server.http)
        assert client.get_training().state == "disabled"
        assert server.http.post("/v1/training", json={}).status_code == 409
        command = [*server.command[: server.command.index("serve")], "train"]

        with ManagedProcess([*command, "--continuous"], tmp_path / "continuous.log") as trainer:
            wait_for_run_process(trainer, 1)
            assert client.get_training().state == "running"
            trainer.process.terminate()
            assert trainer.process.wait(60) == 0
        status = client.get_training()
        assert (status.state, status.runs[0].outcome) == ("disabled", "interrupted")

        with ManagedProcess(command, tmp_path / "once.log") as trainer:
            assert trainer.process.wait(300) == 0
        label = client.rank("u1").model
        assert label.fitted
        assert f"version {label.version} of the model auto" in trainer.log_path.read_text()
