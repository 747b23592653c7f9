import numpy as np
import pandas as pd
import pytest

from explorank.data.logs.reader import read_log
from explorank.models.population.snapshot import AGE_ROW, EMPTY_POPULATION
from explorank.training.learned.population import PopulationReplay
from explorank.training.learned.population_stream import PopulationStream
from explorank.training.replay.choice_sample import ChoiceSample

EVENT_COUNT = 1500
ITEM_COUNT = 40
HALF_LIVES = np.array([20, 60, 200, 1000, 9000])


@pytest.fixture(scope="module")
def log():
    """Row i is the ith event in time order. Times tie in pairs."""
    rng = np.random.default_rng(0)
    columns = {
        "user_id": rng.integers(500, size=EVENT_COUNT),
        "item_id": rng.zipf(1.5, EVENT_COUNT) % ITEM_COUNT,
        "timestamp": np.arange(EVENT_COUNT) // 2,
        "forced": rng.random(EVENT_COUNT) < 0.1,
    }
    return read_log(pd.DataFrame(columns), pd.DataFrame({"item_id": range(ITEM_COUNT + 1)}))


def replay_from_partitions(log, *, fraction, counted_fraction=1.0, until=-np.inf):
    """Return the counts (half-lives, rows, items) and the log ages (rows, items) before each row."""
    partitions = [log.select_users(np.arange(len(log.users)) % 3 == index) for index in range(3)]
    sample = ChoiceSample.from_partitions([ChoiceSample.from_log(each, fraction) for each in partitions])
    sample = sample.merge_choices([sample.encode_choices(each, counted_fraction) for each in partitions])
    stream = PopulationStream(sample, {**EMPTY_POPULATION, "half_lives": HALF_LIVES.tolist(), "until": until})
    replay = PopulationReplay(stream, log)
    view = replay.select_events(log.row.argsort())
    return view.get_counts(replay.item_slots[None]), view.get_item_statistics(replay.item_slots[None])[
        AGE_ROW
    ]


def count_directly(log, until=-np.inf):
    counts = np.zeros((len(HALF_LIVES), EVENT_COUNT + 1, ITEM_COUNT + 1))
    for row, event in enumerate(log.row.argsort()):
        counts[:, row + 1] = counts[:, row]
        if log.time[event] > until and not log.forced[event]:
            counts[:, row + 1] *= 0.5 ** (1 / HALF_LIVES[:, None])
            counts[:, row + 1, log.item[event]] += 1
    return counts[:, :-1]


@pytest.mark.parametrize("until", [-np.inf, 300])
def test_counts_from_all_users_of_all_partitions_are_exact(log, until, monkeypatch):
    monkeypatch.setattr("explorank.training.replay.decayed_counts._BLOCK_CHOICES", 100)
    counts, _ = replay_from_partitions(log, fraction=1.0, until=until)
    np.testing.assert_allclose(counts, count_directly(log, until), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("until", [-np.inf, 300])
def test_counts_under_sampled_ranks_lag_slightly_and_include_no_later_choice(log, until, monkeypatch):
    monkeypatch.setattr("explorank.training.replay.decayed_counts._BLOCK_CHOICES", 100)
    counts, ages = replay_from_partitions(log, fraction=0.3, until=until)
    expected = count_directly(log, until)
    assert np.abs(counts[-1] - expected[-1]).sum() < 0.02 * expected[-1].sum()
    np.testing.assert_allclose(counts.sum(axis=(1, 2)), expected.sum(axis=(1, 2)), rtol=0.05)
    is_unchosen = count_directly(log)[-1] == 0
    assert not counts[:, is_unchosen].any()
    assert not ages[is_unchosen].any()


def test_counts_from_a_fraction_of_the_users_keep_their_total(log):
    counts, _ = replay_from_partitions(log, fraction=0.2, counted_fraction=0.5)
    np.testing.assert_allclose(counts.sum(axis=(1, 2)), count_directly(log).sum(axis=(1, 2)), rtol=0.05)
