from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from explorank.evaluation import read_log
from explorank.training.learned.alternatives import add_likely_items
from explorank.training.learned.population import PopulationReplay
from explorank.training.replay.trials import Trials

ITEM_COUNT = 500


@pytest.fixture(scope="module")
def log():
    """Zipf-distributed choices, so item 0 is the most popular."""
    rng = np.random.default_rng(0)
    columns = {"user_id": np.arange(3000) % 300, "item_id": (rng.zipf(1.3, 3000) - 1) % ITEM_COUNT}
    events = pd.DataFrame(columns).assign(timestamp=1.7e9 + np.arange(3000))
    return read_log(events, pd.DataFrame({"item_id": range(ITEM_COUNT)}))


def extend_batch(trials, batch):
    return add_likely_items(trials, PopulationReplay.from_trials(trials), batch, count=12)


def test_the_weights_are_the_inverse_inclusion_probabilities(log):
    """By Horvitz and Thompson, each item's mean weight over the choices of other items is then 1."""
    trials = Trials(log, 20)
    (batch,) = trials.iter_batches()
    extended, log_weight = extend_batch(trials, batch)
    items = np.where(extended.options < 0, -1, log.items.item[extended.options])
    chosen = log.item[batch.trials]
    popular_items = np.bincount(log.item).argsort()[::-1][:10]
    assert (items == popular_items[0]).any(axis=2).mean() > 0.9
    for item in popular_items:
        weights = np.exp(log_weight) * (items == item)
        assert weights.sum(axis=2)[chosen != item].mean() == pytest.approx(1, abs=0.15)
    other_weights = np.exp(log_weight) * ((items >= 0) & (items != chosen[..., None]))
    assert other_weights.sum(axis=2).mean() == pytest.approx(ITEM_COUNT - 1, rel=0.01)


def test_a_draw_does_not_depend_on_the_other_choices_of_its_batch(log):
    def list_candidates(trials, batch):
        extended, log_weight = extend_batch(trials, batch)
        is_candidate = extended.options[-1] >= 0
        return extended.options[-1][is_candidate].tolist(), log_weight[-1][is_candidate].tolist()

    trials = Trials(log, 20)
    (batch,) = trials.iter_batches()
    last_history = batch.select_histories(np.array([len(batch.events) - 1]))
    expected = list_candidates(Trials(replace(log), 20), last_history)
    assert list_candidates(trials, batch) == expected
    assert list_candidates(trials, last_history) == expected  # from the cache
