"""Default fits on simulated users whose true parameters are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.stats import mannwhitneyu

from explorank.evaluation import evaluate, fit_hierarchical, fit_model, fit_users, read_log, replay_log
from explorank.models import InputError
from explorank.training.diagnostics import RepeatsAvoidedWarning
from explorank.training.estimators import ucb_optimizer
from explorank.training.estimators.interface import Training
from explorank.training.estimators.ucb import NoBetterThanRandomWarning, UcbEstimator
from explorank.training.estimators.ucb_likelihood import sum_random_log_likelihoods
from explorank.training.replay.trials import Trials
from explorank.training.replay.workers import Workers
from tests.reference import textbook
from tests.reference.agents import ITEMS, POINTS, UNSCALED, simulate_agents

TRUE_FILE = UNSCALED | {"prior_mean": 50, "prior_variance": 400, "noise_variance": 40, "length_scale": 1.5}
BONUSES = np.array([0.0, 5.0, 10.0, 20.0])


@pytest.fixture(scope="module")
def log():
    return read_log(simulate_agents(0, users=20, choices=15), ITEMS)


def simulate_random_choices(*, user_count, choice_count, repeats):
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.choice(64, choice_count, replace=repeats) for _ in range(user_count)])
    users = np.repeat(np.arange(user_count), choice_count)
    return pd.DataFrame({"user_id": users, "item_id": items, "rating": rng.normal(5, 2, len(users))})


def is_covered(estimate, value):
    return estimate.interval[0] <= value <= estimate.interval[1]


def test_exploration_bonus_rises_with_the_truth_and_its_interval_covers_it():
    truth = BONUSES.repeat(3)
    events = simulate_agents(0, users=len(truth), choices=15, episodes=8, exploration_bonus=truth)
    fits = fit_users(read_log(events, ITEMS), UNSCALED)
    assert np.corrcoef(fits["exploration_bonus"], truth)[0, 1] > 0.5
    assert ((fits["exploration_bonus_low"] <= truth) & (truth <= fits["exploration_bonus_high"])).sum() >= 10


def test_pooled_fit_recovers_the_bonus_and_the_priors():
    log = read_log(simulate_agents(1, users=60, choices=20), ITEMS)
    fit = fit_model(log, UNSCALED)
    assert np.nanmean(log.rating) > 60  # the prior mean that would be derived
    truth = {"exploration_bonus": 10, "prior_mean": 50, "noise_ratio": 0.1, "tau": 5, "length_scale": 1.5}
    assert all(is_covered(fit.estimates[name], value) for name, value in truth.items())
    assert fit.estimates["exploration_bonus"].interval[0] > 0
    assert fit.estimates["exploration_bonus"].value == pytest.approx(fit.model.beta * fit.model.prior_sd)


@pytest.mark.parametrize("name", ["gp-ucb", "bmt-mean"])
def test_an_approximate_fit_is_within_a_thousandth_of_the_best_pseudo_r2(log, name, monkeypatch):
    training = Training.from_all_users(Trials(log), Workers(jobs=1))
    optimizer = UcbEstimator.from_model(name).build_optimizer(training)
    batches = optimizer.sample_batches(training)
    expected = optimizer.fit_pooled(batches).value[0]
    pair_count = sum(np.prod(batch.shape) for batch in batches)
    monkeypatch.setattr(ucb_optimizer, "_SUBSET_PAIRS", pair_count // 2)
    monkeypatch.delattr(ucb_optimizer.UcbOptimizer, "fit")  # the exhaustive search must not be the fallback
    tolerance = -1e-3 * sum_random_log_likelihoods(batches)
    actual = optimizer.fit_approximately(batches, is_sample=True).value[0]
    assert actual == pytest.approx(expected, abs=tolerance)


def test_a_bonus_that_cannot_be_separated_from_the_prior_mean_has_an_unbounded_interval(log):
    # Without noise, the tracker's sd and the weight of its prior mean are both 1 if untried, and else 0.
    file = {"learner": "bmt", "prior_variance": 400, "noise_variance": 1e-9}
    bonus = fit_model(log, file).estimates["exploration_bonus"]
    known_mean_bonus = fit_model(log, file | {"prior_mean": 20}).estimates["exploration_bonus"]
    assert bonus.interval[0] == 0
    assert bonus.interval[1] > 100 > 5 * np.ptp(known_mean_bonus.interval)


def test_groups_that_differ_only_in_rewards_have_the_same_parameters():
    events = simulate_agents(2, users=40, choices=25, reward_mean=np.repeat([50, 80], 20))
    fits = fit_users(read_log(events, ITEMS), UNSCALED)
    for name in ("tau", "exploration_bonus"):
        assert mannwhitneyu(fits[name][:20], fits[name][20:]).pvalue > 0.05


def test_random_choices_without_repeats_score_zero_and_have_no_bonus():
    log = read_log(simulate_random_choices(user_count=100, choice_count=15, repeats=False), ITEMS)
    result = evaluate(log, ["bmt-ucb", "gp-ucb"], folds=2)
    assert result.alternatives == "unrated"
    assert RepeatsAvoidedWarning() in result.notes
    assert all(abs(model.pseudo_r2) < 0.003 for model in result.models)
    fit = fit_model(log)
    assert NoBetterThanRandomWarning() in fit.notes
    assert fit.estimates["exploration_bonus"].value == fit.model.beta == 0
    assert evaluate(log, ["bmt-ucb"], folds=2, alternatives="all").models[0].pseudo_r2 > 0.02
    assert evaluate(log, ["bmt-ucb"], split="time").models[0].parameters[0]["exploration_bonus"] == 0


def test_a_fit_to_random_choices_keeps_the_derived_priors_and_identifies_no_parameter():
    log = read_log(simulate_random_choices(user_count=40, choice_count=15, repeats=True), ITEMS)
    fit = fit_model(log, free=["stickiness"])
    assert fit.model.prior_mean == pytest.approx(log.rating.mean())
    assert fit.model.noise_variance == pytest.approx(fit.model.prior_variance)
    identified = [name for name, estimate in fit.estimates.items() if estimate.standard_error is not None]
    assert identified == ["stickiness"]
    assert evaluate(log, ["gp-ucb"], folds=2).table["rating_rmse"].item() < 1.2 * log.rating.std()


@pytest.mark.parametrize("is_random", [True, False])
def test_per_user_and_hierarchical_fits_report_random_choice(is_random):
    random_events = simulate_random_choices(user_count=12, choice_count=15, repeats=True)
    log = read_log(random_events if is_random else simulate_agents(0, users=12, choices=15), ITEMS)
    fix = {"length_scale": None, "noise_ratio": 1}
    assert (str(NoBetterThanRandomWarning()) in fit_users(log, fix=fix).attrs["notes"]) == is_random
    assert (NoBetterThanRandomWarning() in fit_hierarchical(log, fix=fix).notes) == is_random


@pytest.mark.parametrize("fit", [fit_model, fit_users, fit_hierarchical])
@pytest.mark.parametrize(("alternatives", "expected"), [(5, "all"), ("unrated:5", "unrated")])
def test_a_lapse_rate_is_not_fitted_to_sampled_alternatives(log, fit, alternatives, expected):
    with pytest.raises(InputError, match=f"lapse_rate .* {alternatives}; pass --alternatives {expected}$"):
        fit(log, free=["lapse_rate"], alternatives=alternatives)


@pytest.mark.parametrize(("repeat_count", "expected"), [(0, "unrated"), (10, "unrated"), (100, "all")])
def test_default_alternatives_exclude_tried_items_if_repeats_are_far_below_chance(repeat_count, expected):
    events = simulate_random_choices(user_count=100, choice_count=15, repeats=False)  # chance gives 164
    events.loc[15 * np.arange(repeat_count) + 14, "item_id"] = events["item_id"][::15][
        :repeat_count
    ].to_numpy()
    assert Trials(read_log(events, ITEMS), detect_avoided_repeats=True).alternatives == expected


def test_a_large_log_without_repeats_samples_unrated_items(monkeypatch):
    monkeypatch.setattr("explorank.training.replay.trials._MANY_OPTIONS", 0)
    monkeypatch.setattr("explorank.training.replay.trials._MANY_PAIRS", 0)
    monkeypatch.setattr("explorank.training.replay.trials._DEFAULT_SAMPLE_SIZE", 20)
    log = read_log(simulate_random_choices(user_count=50, choice_count=15, repeats=False), ITEMS)
    result = evaluate(log, [{"learner": "bmt", "beta": 100}])
    assert result.alternatives == "unrated:20"
    assert result.models[0].pseudo_r2 == pytest.approx(0, abs=1e-9)


def test_a_drifting_feature_of_the_events_does_not_leak_later_choices():
    rng = np.random.default_rng(0)
    time = np.arange(600)
    columns = {"user_id": time // 10, "item_id": rng.integers(300, size=600), "timestamp": time}
    events = pd.DataFrame(columns).assign(rating=rng.normal(size=600), price=time + rng.normal(size=600))
    log = read_log(events, pd.DataFrame({"item_id": range(300)}), features=["price"])
    result = evaluate(log, ["nearest-to-last", "gp-mean"], folds=1, fix={"noise_ratio": 1})
    assert all(abs(model.pseudo_r2) < 0.003 for model in result.models)


def test_standard_error_is_clustered_by_user():
    rng = np.random.default_rng(0)
    stay_probability = rng.uniform(0.3, 1, 30)  # users differ, so their choices are not independent
    stays = rng.random((30, 20)) < stay_probability[:, None]
    users = np.arange(30).repeat(20)
    events = pd.DataFrame({"user_id": users, "item_id": np.cumsum(~stays, axis=1).ravel() % 2})
    log = read_log(events.assign(rating=rng.normal(size=600)))
    fix = {"beta": 0, "tau": 1e9, "prior_mean": None, "noise_ratio": None}
    actual = fit_model(log, "bmt-mean", fix=fix, free=["stickiness"]).estimates["stickiness"]
    expected = sm.Logit(stays[:, 1:].ravel(), np.ones(570)).fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": np.arange(30).repeat(19)}, use_t=True
    )
    assert actual.value == pytest.approx(expected.params[0], 1e-4)
    assert actual.standard_error == pytest.approx(expected.bse[0], 1e-3)
    assert actual.interval == pytest.approx(expected.conf_int()[0].tolist(), abs=1e-3)


def test_free_terms_and_lapses_are_recovered_and_scored_by_the_written_model():
    events = simulate_agents(0, users=60, choices=20, tau=2, stickiness=1.5, lapse_rate=0.15)
    log = read_log(events, ITEMS)
    fit = fit_model(log, TRUE_FILE, fix={"length_scale": None}, free=["stickiness", "lapse_rate"])
    truth = {"stickiness": 1.5, "lapse_rate": 0.15, "tau": 2, "exploration_bonus": 10}
    assert all(is_covered(fit.estimates[name], value) for name, value in truth.items())
    for name in ("stickiness", "lapse_rate", "tau"):
        for factor in (0.95, 1.05):
            moved = replace(fit.model, **{name: factor * getattr(fit.model, name)})
            assert np.nansum(replay_log(log, moved)) < fit.log_likelihood
    # Values that the file gives are held, and the optimum of the others is then the same.
    refit = fit_model(log, fit.model, fix={"length_scale": None})
    assert (refit.model.stickiness, refit.model.lapse_rate) == (fit.model.stickiness, fit.model.lapse_rate)
    assert refit.model.tau == pytest.approx(fit.model.tau, 1e-3)


def test_per_user_fit_has_the_log_likelihood_of_the_textbook_model(log):
    fits = fit_users(
        log.select_users(np.arange(20) < 3), UNSCALED, fix={"prior_variance": 400}, alternatives="all"
    )
    for user, fit in fits.iterrows():
        parameters = fit[["beta", "tau", "length_scale", "prior_mean", "noise_variance", "prior_variance"]]
        chosen = log.items.ids[log.item[log.user == user]].astype(int)
        expected = textbook.replay_history(chosen, log.rating[log.user == user], POINTS, **parameters)
        assert fit["log_likelihood"] == pytest.approx(expected, abs=1e-5)


def test_a_given_noise_variance_is_kept_and_the_ratio_is_still_fitted(log):
    default = fit_model(log, "bmt-ucb")
    fit = fit_model(log, "bmt-ucb", fix={"noise_variance": 3})
    assert fit.model.noise_variance == 3
    assert fit.log_likelihood == pytest.approx(default.log_likelihood, abs=1e-6)
    assert fit.estimates["exploration_bonus"].value == pytest.approx(
        default.estimates["exploration_bonus"].value
    )


def test_fixed_values_hold_in_pooled_and_per_user_fits(log):
    fix = {"exploration_bonus": 4, "noise_ratio": 0.5, "prior_mean": 45, "length_scale": 2}
    model = fit_model(log, fix=fix).model
    assert (model.beta * model.prior_sd, model.noise_variance / model.prior_variance) == pytest.approx(
        (4, 0.5)
    )
    assert (model.prior_mean, model.length_scale) == (45, 2)
    fits = fit_users(log, fix=fix)
    np.testing.assert_allclose(fits[list(fix)], np.tile(list(fix.values()), (20, 1)))
    assert fits["tau"].nunique() > 1


def test_a_model_with_every_parameter_fixed_is_scored_as_written(log):
    file = TRUE_FILE | {"beta": 0.5, "tau": 5}
    fix = dict.fromkeys(["length_scale", "beta", "tau"])
    expected = evaluate(log, [file]).models[0].log_likelihood
    assert fit_model(log, file, fix=fix).log_likelihood == pytest.approx(expected)
    assert fit_users(log, file, fix=fix)["log_likelihood"].sum() == pytest.approx(expected)
    assert evaluate(log, [file], fix=fix, fit="per-user").models[0].log_likelihood == pytest.approx(expected)


def test_evaluate_fits_a_file_only_with_free(log):
    file = {
        "learner": "bmt",
        "prior_mean": 50,
        "prior_variance": 400,
        "noise_variance": 1,
        "beta": 1,
        "tau": 500,
    }
    written, _ = evaluate(log, [file, "popularity"], fix={"beta": 0}, folds=2).models
    assert (written.fit, written.parameters[0]["beta"], written.parameters[0]["tau"]) == ("none", 0, 500)
    (fitted,) = evaluate(log, [file], free=["noise_variance"], folds=2).models
    assert (fitted.fit, fitted.held_out) == ("pooled", True)
    assert len({fold["noise_ratio"] for fold in fitted.parameters} | {1 / 400}) == 3
    assert fitted.log_likelihood > written.log_likelihood


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fix": {"gamma": 1}}, "fix: must name one of .* got 'gamma'"),
        ({"fix": {"tau": 0}}, "fix.tau: must be above 0"),
        ({"fix": {"beta": float("nan")}}, "fix.beta"),
        ({"fix": {"beta": "0"}}, "fix.beta: must be a number"),
        ({"fix": ["beta"]}, "fix: must map names to values"),
        ({"fix": {"lapse_rate": 1}}, "fix.lapse_rate: must be at least 0 and below 1"),
        ({"fix": {"beta": 0}, "free": ["exploration_bonus"]}, "set the same parameter"),
        ({"free": ["noise_variance", "prior_variance"]}, "only the ratio"),
        ({"free": ["length_scale"]}, "--free length_scale applies to none"),
    ],
)
@pytest.mark.parametrize("function", [evaluate, fit_model, fit_users])
def test_invalid_constraints_are_rejected(log, function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(log, "bmt-ucb", **arguments)
