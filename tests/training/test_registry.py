from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from explorank.evaluation import CitySettings, evaluate, fit_model, fit_users, simulate_city
from explorank.evaluation.fitting.training import Forecast, Scorer, Training
from explorank.models import InputError
from explorank.training.estimators.ucb import UcbEstimator
from explorank.training.registry import ESTIMATORS, list_default_models


@pytest.fixture(scope="module")
def log():
    return simulate_city(CitySettings(users=60, items=20, markets=1, change_every=0)).log()


def test_a_custom_function_reproduces_the_popularity_baseline(log):
    def build_scorer(tau, training: Training) -> Scorer:
        items = training.log.items
        counts = training.census.choices["all"].reindex(items.ids, fill_value=0).to_numpy()
        is_counted = training.events & ~training.log.forced
        assert counts.tolist() == np.bincount(training.log.item[is_counted], minlength=len(counts)).tolist()

        def forecast_batch(batch):
            assert training.tested[batch.user].all()
            assert not training.users[training.log.user[batch.trials]].any()
            logits = np.log1p(counts[items.item[batch.options]]) / tau
            return Forecast(logits, np.full(batch.wanted.shape, training.census.mean))

        return Scorer(forecast_batch, {"tau": tau}, again=partial(build_scorer, tau))

    def fit_custom(training):
        assert training.trials.alternatives == "all"
        assert training.trials.seed == 3
        assert training.model({"length_scale": 2.0}).length_scale == 2
        assert not replace(training, users=training.users & False).sample()
        assert sum(batch.scored.sum() for batch in training.sample()) > 50
        return build_scorer(ESTIMATORS["popularity"].fit(training).parameters["tau"], training)

    result = evaluate(
        log, {"custom": fit_custom, "built-in": "popularity"}, alternatives="all", folds=2, seed=3
    )
    assert abs(result["custom"].pseudo_r2) > 1e-3
    assert result["custom"].log_likelihood == pytest.approx(result["built-in"].log_likelihood)
    assert result["custom"].rating_rmse == pytest.approx(result["built-in"].rating_rmse)


def test_one_registry_entry_reaches_evaluate_fit_model_and_fit_users(log, monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "fixed-beta", UcbEstimator({}, beta=(0.25, 0.25)))
    assert evaluate(log, ["fixed-beta"], folds=2)["fixed-beta"].parameters[0]["beta"] == pytest.approx(0.25)
    assert fit_model(log, "fixed-beta").model.beta == pytest.approx(0.25)
    np.testing.assert_allclose(fit_users(log, "fixed-beta")["beta"].dropna(), 0.25)


def test_default_models_follow_the_estimators_requirements():
    names = [
        name
        for name in ESTIMATORS
        if name not in ("recent-popularity", "item-knn", "personal-frequency", "kalman-mean", "kalman-ucb")
    ]
    assert list_default_models(has_features=True) == names
    expected = ["random", "bias", "popularity", "bmt-mean", "bmt-ucb", "learned"]
    assert list_default_models(has_features=False) == expected


def test_learned_cannot_be_fitted_per_user(log):
    with pytest.raises(InputError, match="drop --per-user"):
        fit_users(log, "learned")
