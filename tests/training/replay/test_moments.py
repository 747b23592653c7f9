from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from explorank.evaluation import read_log
from explorank.models import Model
from explorank.training.replay.moments import MomentReplay, PreparedBatch
from explorank.training.replay.trials import Trials
from tests.reference.naive_replay import make_irregular_log


@pytest.mark.parametrize("learner", ["gp", "bmt", "kalman"])
@pytest.mark.parametrize(("alternatives", "longest"), [("all", 20), ("logged", 20), (2, 300)])
def test_prior_weight_is_the_effect_of_shifting_the_prior_mean(learner, alternatives, longest, monkeypatch):
    monkeypatch.setattr("explorank.models.learners.gp_replay.SEGMENT_LENGTH", 60)
    monkeypatch.setattr("explorank.models.batches.SEGMENT_LENGTH", 60)
    trials = Trials(read_log(*make_irregular_log(3, users=4, longest=longest)), alternatives)
    model = Model(learner, prior_mean={"north": 3.0, "south": 3.5}, item_means={"i1": 2.5})
    shifted = replace(model, prior_mean={"north": 4.0, "south": 4.5}, noise_variance=0.3)
    for batch in trials.iter_batches():
        prepared = PreparedBatch(MomentReplay(model, trials.log), batch)
        overrides = {"noise_variance": np.full(batch.shape[0], 0.3)}
        mean, sd, prior_weight = prepared.compute_shiftable_moments(overrides)
        expected = MomentReplay(shifted, trials.log).compute_moments(batch)
        np.testing.assert_allclose([mean + prior_weight, sd], expected, atol=1e-9)


def make_large_market_log(history_lengths, item_count=600):
    rng = np.random.default_rng(0)
    items = pd.DataFrame(rng.normal(size=(item_count, 3)), columns=["x", "y", "z"])
    users = np.arange(len(history_lengths)).repeat(history_lengths)
    events = {"user_id": users, "item_id": rng.integers(item_count, size=len(users))}
    events["rating"] = rng.normal(size=len(users))
    return read_log(pd.DataFrame(events), items.assign(item_id=range(item_count)))


def test_shared_samples_recur_and_have_the_moments_of_the_full_set():
    log = make_large_market_log([12, 12, 70])
    replay = MomentReplay(Model(offset_variance=0.3), log)
    trials = Trials(log, 20).share_samples()
    for plan in trials.plan_batches(np.flatnonzero(trials.eligible)):
        batch = trials.build_batch(plan)
        prepared = PreparedBatch(replay, batch)
        assert prepared.point_histories.recurring_candidates.rows.shape[1] <= 4 * 21 + len(plan.steps)
        full_moments = replay.compute_moments(Trials(log, "all").build_batch(plan))
        for actual, full in zip(prepared.compute_moments(), full_moments, strict=True):
            np.testing.assert_allclose(actual, np.take_along_axis(full, batch.options, axis=2), atol=1e-10)


@pytest.mark.parametrize("kernel", ["rbf", "matern32"])
@pytest.mark.parametrize(("noise_variance", "is_rounded"), [(1.0, True), (0.01, True), (1e-6, False)])
def test_float32_is_used_only_within_its_tolerance(kernel, noise_variance, is_rounded):
    log = make_large_market_log([60])
    model = Model(kernel=kernel, noise_variance=noise_variance, prior_variance=1, length_scale=2)
    (batch,) = Trials(log, "all").iter_batches()
    expected = MomentReplay(model, log).compute_moments(batch)
    actual = MomentReplay(model, log, allows_float32=True).compute_moments(batch)
    error = np.abs(np.subtract(actual, expected)).max()
    assert error < 1e-4
    assert (error > 0) == is_rounded
