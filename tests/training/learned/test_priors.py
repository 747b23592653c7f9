import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from explorank.evaluation import Workers, evaluate, read_log
from explorank.training.estimators.interface import Training
from explorank.training.learned.item_effects import estimate_item_effects
from explorank.training.learned.marginal_likelihood import RatingSegments, compute_negative_log_evidence
from explorank.training.learned.priors import fit_priors
from explorank.training.registry import build_scorer
from explorank.training.replay.trials import Trials


def simulate_ratings(user_count=400, ratings_per_user=12):
    """10 + an item's quality + a user's offset (variance 1) + their own GP over x (2) + noise (0.5)."""
    rng = np.random.default_rng(0)
    features = rng.uniform(0, 10, (60, 2))
    quality = rng.normal(0, 1, 60)
    user_values = rng.multivariate_normal(
        np.zeros(60), 1 + 2 * RBF(1.5)(features[:, :1]), user_count, method="eigh"
    )
    user = np.repeat(np.arange(user_count), ratings_per_user)
    item = rng.integers(0, 60, user_count * ratings_per_user)
    rating = 10 + quality[item] + user_values[user, item] + rng.normal(0, 0.5**0.5, len(user))
    items = pd.DataFrame({"item_id": np.arange(60), "x": features[:, 0], "noise": features[:, 1]})
    return read_log(pd.DataFrame({"user_id": user, "item_id": item, "rating": rating}), items), quality


def fit_gp_priors(training):
    return fit_priors(training, training.model({}))


def test_marginal_likelihood_and_gradient_match_scikit_learn():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(9, 2))
    residuals = rng.normal(size=9)
    kernel = ConstantKernel(0.7) * RBF([0.8, 2.0]) + ConstantKernel(0.3) + WhiteKernel(0.2)
    oracle = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(points, residuals)
    expected, expected_gradient = oracle.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    value, gradient = compute_negative_log_evidence(
        RatingSegments(points[None], residuals[None]), np.log([0.7, 0.3, 0.2]), np.log([0.8, 2])
    )
    assert value + 4.5 * np.log(2 * np.pi) == pytest.approx(-expected)
    np.testing.assert_allclose(gradient, -expected_gradient[[0, 3, 4, 1, 2]])


def test_the_prior_of_simulated_ratings_is_recovered():
    log, quality = simulate_ratings()
    all_users = np.ones(len(log.users), bool)
    model = fit_gp_priors(Training(Trials(log), all_users, all_users))
    variances = model.prior_variance, model.offset_variance, model.noise_variance
    np.testing.assert_allclose(variances, [2, 1, 0.5], rtol=0.25)
    x_scale, noise_scale = np.multiply(model.feature_scale, model.length_scale)
    assert x_scale == pytest.approx(1.5, rel=0.15)
    assert noise_scale > 20
    assert (
        np.std([model.item_means.get(str(item), model.get_market_mean()) for item in range(60)] - quality)
        < 0.3
    )


def test_fitted_priors_beat_the_bias_baseline_and_both_are_calibrated():
    models = {"bias": "bias", "gp": lambda training: build_scorer(fit_gp_priors(training), training)}
    result = evaluate(simulate_ratings()[0], models, folds=2)
    assert result["gp"].rating_rmse < 0.85 * result["bias"].rating_rmse
    assert 3.5**0.5 > result["bias"].rating_rmse > 2.5**0.5 * 0.9  # without the offset, and without the GP
    for model in result.models:
        assert 0.88 < model.rating_coverage < 0.92


def test_identical_items_get_negligible_effects():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(300), 10)
    item = rng.integers(0, 500, 3000)
    effects, _ = estimate_item_effects(
        user,
        item,
        residual=rng.normal(size=3000) + rng.normal(size=300)[user],
        features=rng.normal(size=(500, 3)),
    )
    assert effects.std() < 0.1  # the items' mean ratings have an sd of 0.6


def test_the_effect_of_an_unrated_item_is_predicted_from_its_features():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 2))
    user = np.repeat(np.arange(300), 10)
    item = rng.integers(0, 150, 3000)
    effects, _ = estimate_item_effects(
        user, item, residual=features[item, 0] + rng.normal(size=3000), features=features
    )
    np.testing.assert_allclose(effects[150:], features[150:, 0], atol=0.25)


def test_the_prior_mean_of_an_unrated_item_with_an_extreme_feature_is_not_extrapolated():
    rng = np.random.default_rng(0)
    years = np.append(rng.integers(1980, 2014, 200), 1898)
    item = rng.integers(0, 200, 3000)
    rating = (7 - (years[item] - 1997) / 8 + rng.normal(size=len(item))).clip(0, 10)
    events = pd.DataFrame({"user_id": rng.integers(0, 300, len(item)), "item_id": item, "rating": rating})
    log = read_log(events, pd.DataFrame({"item_id": np.arange(201), "year": years}))
    means = fit_gp_priors(Training.from_all_users(Trials(log), Workers(jobs=1))).item_means
    extreme_mean = means.pop("200")
    assert 8 < extreme_mean <= max(means.values()) <= 10
