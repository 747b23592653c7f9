import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from explorank.models.learned.terms import TERM_NAMES
from explorank.service.engine.training import TRAINER_LEASE, start_run
from explorank.service.settings import StoreSettings
from explorank.service.trainer import challenge, run
from explorank.service.trainer.supervisor import Trainer
from explorank.training.learned.estimator import LearnedEstimator
from tests.sequential_log import START_TIME, load_log, make_ratings
from tests.servers import find_free_port

distributed = pytest.importorskip("distributed")

USER_COUNT = 2400  # so that the training events also have over 2,000 users, and stay on the workers


@pytest.fixture
def store_settings(tmp_path):
    return StoreSettings(data_dir=tmp_path / "store", timeout=10)


def train_on_cluster(api, directory, scheduler):
    api.service.choice_buffer.flush_choices()
    run.execute_run(
        api.service, start_run(api.service.get_shared_state(), "request", 0), directory, scheduler
    )
    return api.request_json("GET", "/v1/training")["runs"][0]


def test_run_counts_every_event_and_is_repeated_if_a_worker_with_uploads_dies(
    api, dask_cluster, tmp_path, monkeypatch
):
    ratings = [rating for index, rating in enumerate(make_ratings(USER_COUNT)) if index % 8 < 2]
    load_log(api, ratings=ratings)
    terms = {"tried", "follows_last", "count_2"}
    estimator = LearnedEstimator(excluded=set(TERM_NAMES) - terms, class_count=1, unit_count=0)
    monkeypatch.setattr(challenge, "LearnedEstimator", lambda: estimator)
    monkeypatch.setattr("explorank.service.trainer.cluster.DEFAULT_PARTITION_SIZE", 1700)
    monkeypatch.setattr("explorank.service.trainer.cluster.DEFAULT_SAMPLE_SIZE", 3000)
    monkeypatch.setattr("explorank.training.cluster.log.SAMPLE_BUDGET", 2000)
    local_event_counts = []

    def kill_worker_once(partitions, *arguments, run_challenge=run.run_challenge, **keywords):
        if not local_event_counts:
            client = distributed.Client.current()
            worker, _ = max(client.has_what().items(), key=lambda entry: len(entry[1]))
            os.kill(client.run(os.getpid)[worker], signal.SIGKILL)
        local_event_counts.append(len(partitions.trials.log))
        return run_challenge(partitions, *arguments, **keywords)

    monkeypatch.setattr(run, "run_challenge", kill_worker_once)
    result = train_on_cluster(api, tmp_path, dask_cluster.scheduler_address)
    assert (result["outcome"], result["event_count"]) == ("promoted", len(ratings))
    assert len(local_event_counts) == 2
    assert local_event_counts[-1] < 0.7 * len(ratings)
    assert api.request_json("GET", "/v1/models/auto")["population"]["choice_count"] == len(ratings)
    api.post_rating("i7", 4, user_id="new", timestamp=START_TIME + 250_000)
    assert api.post_rank("new", top_k=1, timestamp=START_TIME + 250_251)["options"][0]["item_id"] == "i8"


def test_unreachable_scheduler_fails_the_run_and_changes_no_model(api, tmp_path, monkeypatch):
    load_log(api, ratings=make_ratings(user_count=5))
    monkeypatch.setattr("explorank.training.cluster.connection._CONNECT_TIMEOUT_SECONDS", 0.2)
    scheduler = f"tcp://127.0.0.1:{find_free_port()}"
    result = train_on_cluster(api, tmp_path, scheduler)
    assert result["outcome"] == "failed"
    assert result["reason"].startswith(f"cannot reach a Dask scheduler at {scheduler}")
    assert not api.post_rank()["model"]["fitted"]


def test_command_without_the_extra_says_how_to_install_it(tmp_path):
    program = "import sys; sys.modules['dask'] = None; from explorank.cli.main import main; main()"
    arguments = ["train", "--scheduler", f"tcp://127.0.0.1:{find_free_port()}", "--data-dir", str(tmp_path)]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: a cluster requires Dask")


def test_trainer_without_a_cluster_yields_to_one_with_a_cluster_and_then_resumes(api):
    def get_lease_holder():
        return api.service.store.read_leases().get(TRAINER_LEASE)

    with closing(Trainer(api.service)) as local_trainer:
        local_trainer.renew_leases()
        local_holder = get_lease_holder()
        with closing(Trainer(api.service, scheduler="unused")) as cluster_trainer:
            cluster_trainer.renew_leases()
            assert cluster_trainer.is_taking_over
            for trainer in (local_trainer, cluster_trainer, local_trainer):
                trainer.renew_leases()
            assert not cluster_trainer.is_taking_over
            assert get_lease_holder() not in (None, local_holder)
        local_trainer.renew_leases()
        assert get_lease_holder() == local_holder
