import os
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from explorank.data.logs.diagnostics import DuplicateRows, NoRatingColumn, TiedTimestamps
from explorank.evaluation import (
    CitySettings,
    Workers,
    evaluate,
    fit_model,
    fit_users,
    read_log,
    simulate_city,
)
from explorank.evaluation.comparison.diagnostics import SampledPopulation
from explorank.models import ExplorankError, InputError
from explorank.models.learned.terms import TERM_NAMES
from explorank.training.estimators.interface import Training
from explorank.training.estimators.ucb_optimizer import UcbOptimizer
from explorank.training.holdout import compare_on_holdout
from explorank.training.learned.estimator import LearnedEstimator
from explorank.training.learned.population import build_population_entry, was_fitted_to
from explorank.training.replay.partitions import partition_log
from explorank.training.time_split import TimeSplit
from tests import learned_fixtures, sequential_log

distributed = pytest.importorskip("distributed")

from explorank.evaluation.cluster import read_log_on  # noqa: E402
from explorank.training.cluster.connection import connect_cluster  # noqa: E402

MODELS = ["random", "popularity", "nearest-to-last", "bmt-ucb"]
# Few terms make the fit fast. Each but `tried` reads other users' choices.
SMALL_LEARNED = LearnedEstimator(
    excluded=set(TERM_NAMES) - {"tried", "follows_last", "count_2", "age", "taste_of_last"},
    class_count=1,
    unit_count=0,
)


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    """A log split by time, so that a user's events are in several files."""
    log_directory = tmp_path_factory.mktemp("city")
    city = simulate_city(CitySettings(users=2100, orders=3, items=12, markets=2, choice_set=6, unrated=0.1))
    (log_directory / "orders").mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(city.events)), 3)):
        city.events.iloc[rows].to_parquet(log_directory / "orders" / f"{index}.parquet", row_group_size=1000)
    city.items.to_parquet(log_directory / "items.parquet")
    return log_directory


@pytest.fixture
def logs(dask_cluster, log_directory):
    files = log_directory / "orders", log_directory / "items.parquet"
    with read_log_on(dask_cluster.scheduler_address, *files, partition_size=2500) as remote:
        yield read_log(*files), remote


@pytest.fixture(scope="module")
def stream_logs(dask_cluster, tmp_path_factory):
    """A log in which each item leads to the next, with times that tie between users, in four partitions."""
    directory = tmp_path_factory.mktemp("stream")
    files = directory / "events.parquet", directory / "items.parquet"
    events = pd.DataFrame(sequential_log.make_ratings(2100, is_rated=False)).groupby("user_id").head(3)
    events["item_id"] = [f"i{int(item_id[1:]) % 30:03}" for item_id in events["item_id"]]
    events["timestamp"] = events["timestamp"] // 200 * 200 + 200
    events.drop(columns="rating").to_parquet(files[0], row_group_size=2000)
    learned_fixtures.make_catalogue().to_parquet(files[1])
    with read_log_on(dask_cluster.scheduler_address, *files, partition_size=2000) as remote:
        yield read_log(*files), remote


def flatten_values(value):
    if isinstance(value, dict):
        return [leaf for pair in value.items() for leaf in flatten_values(pair)]
    return (
        [leaf for each in value for leaf in flatten_values(each)]
        if isinstance(value, list | tuple)
        else [value]
    )


def assert_results_equal(local, remote, tolerance=1e-6):
    for expected, actual in zip(flatten_values(local), flatten_values(remote), strict=True):
        assert actual == (
            pytest.approx(expected, rel=tolerance, abs=tolerance / 1000)
            if isinstance(expected, float)
            else expected
        )


def test_a_comparison_equals_the_local_one_even_if_a_worker_dies(dask_cluster, logs):
    local, remote = logs
    with distributed.Client(dask_cluster, set_as_default=False) as client:
        worker_pid = next(iter(client.run(os.getpid).values()))

        def kill_worker_when_busy():
            while not any(client.has_what().values()):
                time.sleep(0.01)
            os.kill(worker_pid, signal.SIGKILL)

        killer = threading.Thread(target=kill_worker_when_busy)
        killer.start()
        actual = evaluate(remote, MODELS, folds=2, by="market")
        killer.join()
        assert worker_pid not in client.run(os.getpid).values()
    assert_results_equal(evaluate(local, MODELS, folds=2, by="market").to_json(), actual.to_json())


def test_fits_equal_the_local_ones(logs):
    local, remote = (fit_model(log, "gp-ucb") for log in logs)
    assert_results_equal(local.model.to_file(), remote.model.to_file())
    assert remote.log_likelihood == pytest.approx(local.log_likelihood)
    local, remote = (fit_users(log, "bmt-mean", shrink=True) for log in logs)
    pd.testing.assert_frame_equal(remote, local, rtol=1e-4)


def test_fits_to_a_sample_of_users_equal_the_local_ones(logs, monkeypatch):
    budget = 5000
    monkeypatch.setattr("explorank.training.cluster.log.SAMPLE_BUDGET", budget)
    for method in (Training.sample, Training.fits_budget, UcbOptimizer.sample_batches):
        monkeypatch.setattr(method, "__defaults__", (budget,))
    partitions = partition_log(logs[1], None, 0, Workers(), uses_population=False)
    assert partitions.trials.log.users.size < 0.7 * len(logs[0].users)
    assert_results_equal(*(evaluate(log, MODELS, folds=2).to_json() for log in logs))
    assert_results_equal(*(fit_model(log, "bmt-ucb").model.to_file() for log in logs))


def test_warning_counts_are_summed_over_partitions(dask_cluster, tmp_path):
    files = tmp_path / "events.parquet", tmp_path / "items.parquet"
    pd.DataFrame({"user_id": np.repeat(range(2100), 2), "item_id": "a", "timestamp": 1}).to_parquet(files[0])
    pd.DataFrame({"item_id": ["a", "b"]}).to_parquet(files[1])
    with read_log_on(dask_cluster.scheduler_address, *files, partition_size=2500) as log:
        warnings = evaluate(log, ["random"]).notes
    assert warnings[:3] == [TiedTimestamps(2100), NoRatingColumn(()), DuplicateRows(2100)]


def test_trials_and_presets_are_rejected(logs):
    for arguments in ({"trials": True}, {"preset": "gong2024"}):
        with pytest.raises(InputError, match="remove --scheduler"):
            evaluate(logs[1], **arguments)


def test_a_model_file_with_periodic_popularity_is_rejected(stream_logs):
    with pytest.raises(InputError, match=r"learned\.popularity cannot run on a cluster"):
        evaluate(stream_logs[1], {"custom": learned_fixtures.make_model_file()})


def test_learned_and_a_learned_file_are_cross_validated_as_on_one_machine(stream_logs):
    file = learned_fixtures.make_streaming_model_file(("count_2", "follows_last"), ("constant",))
    models = {"learned": SMALL_LEARNED, "file": file, "bias": "bias"}
    local, remote = (evaluate(log, models, folds=2) for log in stream_logs)
    assert local["learned"].pseudo_r2 > 0.3
    assert_results_equal(local.to_json(), remote.to_json(), tolerance=1e-4)


def test_a_time_split_equals_the_local_one(stream_logs, monkeypatch):
    monkeypatch.setattr("explorank.training.recommender_baselines._VALIDATION_CHOICES", 20)
    models = {"learned": SMALL_LEARNED, "recent-popularity": "recent-popularity"}
    splits = [TimeSplit.from_log(log, max_choices=100) for log in stream_logs]
    local, remote = (compare_on_holdout(split, models) for split in splits)
    assert splits[1].training_partitions.is_distributed
    assert local.metrics["learned"]["ndcg_10"].value > 0.5
    for name, outcomes in local.outcomes.items():
        np.testing.assert_allclose(remote.outcomes[name].log_probability, outcomes.log_probability, atol=1e-4)


def test_a_time_split_of_samples_reports_the_whole_log(stream_logs, monkeypatch):
    monkeypatch.setattr("explorank.training.cluster.log.SAMPLE_BUDGET", 1000)
    log, remote = stream_logs
    result = evaluate(replace(remote, sample_size=len(log) // 10), ["random"], split="time")
    assert (result.events, result.users) == (len(log), len(log.users))
    assert result.time_split.training_events == pytest.approx(0.8 * len(log), rel=0.08)
    assert SampledPopulation(pytest.approx(0.1, rel=0.2), 1.0) in result.notes


def test_a_fit_to_samples_matches_the_local_one_and_counts_every_choice(stream_logs, monkeypatch):
    monkeypatch.setattr("explorank.training.cluster.log.SAMPLE_BUDGET", 5000)
    log = stream_logs[0]
    local = fit_model(log, SMALL_LEARNED)
    remote = fit_model(replace(stream_logs[1], sample_size=len(log) // 2), SMALL_LEARNED)
    assert remote.choices < 0.6 * local.choices
    assert was_fitted_to(remote.model, partition_log(log, None, 0, Workers()).trials)
    result = evaluate(log, {"local": local.model, "remote": remote.model})
    low, high = result["local"].interval
    assert low < result["remote"].pseudo_r2 < high
    expected, actual = local.model.population, remote.model.population
    for key in ("items", "choice_count", "until", "half_lives", "repeat_rates"):
        assert actual[key] == expected[key]
    np.testing.assert_allclose(
        np.array(actual["counts"])[:, -1], np.array(expected["counts"])[:, -1], rtol=0.01
    )


def test_a_log_without_timestamps_is_ordered_by_row_across_partitions(dask_cluster, tmp_path):
    files = tmp_path / "events.parquet", tmp_path / "items.parquet"
    events = pd.DataFrame({"user_id": np.arange(4200) % 2100, "item_id": np.arange(4200) // 100})
    events.assign(event_type=["purchase"] + ["click"] * 4198 + ["purchase"]).to_parquet(files[0])
    pd.DataFrame({"item_id": range(42)}).to_parquet(files[1])
    with read_log_on(
        dask_cluster.scheduler_address, *files, partition_size=1500, target_event="purchase"
    ) as log:
        population = build_population_entry(partition_log(log, None, 0, Workers()), with_transitions=False)
        with pytest.raises(InputError, match="no event has the type 'sale'"):
            evaluate(replace(log, reader_options=log.reader_options | {"target_event": "sale"}), ["random"])
    assert population["ages"] == [4200 - 100 * int(item_id) for item_id in population["items"]]


def test_a_file_that_a_worker_cannot_see_is_named(dask_cluster, tmp_path):
    with (
        pytest.raises(ExplorankError, match=r"worker tcp://.* cannot see .*absent\.parquet"),
        connect_cluster(dask_cluster.scheduler_address, [tmp_path / "absent.parquet"]),
    ):
        pass


def test_an_invalid_cell_error_gives_the_original_file_and_row(dask_cluster, log_directory, tmp_path):
    for index, rating in enumerate(["4", "five"]):
        rows = {"user_id": ["u", "v"], "item_id": "r0", "timestamp": "2024-01-02", "rating": ["3", rating]}
        pd.DataFrame(rows).to_parquet(tmp_path / f"{index}.parquet")
    with (
        pytest.raises(ExplorankError, match=r"1\.parquet, row 2, column rating: 'five'"),
        read_log_on(dask_cluster.scheduler_address, tmp_path, log_directory / "items.parquet") as log,
    ):
        evaluate(log, ["random"], alternatives="all")
