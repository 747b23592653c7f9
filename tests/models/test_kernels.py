"""Every kernel against scikit-learn, in serving and in batched replay."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as reference

from explorank.models import Model, Options, complete, predict
from explorank.models.batches import ItemPool
from explorank.models.candidates import Candidates, History
from explorank.models.kernels import KERNELS, RBF
from explorank.models.model_file import validate_model_file
from explorank.models.predictor import Predictor

MODEL_FILE = {"prior_mean": 3, "prior_variance": 0.8, "noise_variance": 0.9, "offset_variance": 0.1, "tau": 1}
SMOOTHNESS = {"rbf": np.inf, "matern12": 0.5, "matern32": 1.5, "matern52": 2.5}


def fit_scikit_learn(kernel, chosen, ratings, *, length_scale, noise_variance=0.9):
    if kernel == "linear":
        correlation = reference.DotProduct(0, "fixed") * length_scale**-2
    else:
        correlation = reference.Matern(length_scale, nu=SMOOTHNESS[kernel])
    regressor = GaussianProcessRegressor(0.8 * correlation + 0.1, alpha=noise_variance, optimizer=None)
    return regressor.fit(chosen, ratings - 3) if len(ratings) else regressor


def predict_with_scikit_learn(kernel, chosen, ratings, options, **parameters):
    mean, sd = fit_scikit_learn(kernel, chosen, ratings, **parameters).predict(options, return_std=True)
    return np.array([mean + 3, sd])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("feature_count", "rating_count"), [(3, 0), (3, 40), (40, 40), (40, 150)])
def test_kernel_predicts_like_scikit_learn_in_both_precisions(kernel, feature_count, rating_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, feature_count)) / feature_count**0.5
    chosen = features[rng.integers(100, size=rating_count)]
    ratings = rng.normal(3, 1, rating_count)
    model = Model(**MODEL_FILE, kernel=kernel, length_scale=1.5)
    expected = predict_with_scikit_learn(kernel, chosen, ratings, features, length_scale=1.5)

    def measure_error(options):
        prediction = predict(model, chosen, ratings, options)
        return np.abs([prediction.mean, prediction.sd] - expected).max()

    assert measure_error(features) < 1e-10
    error = measure_error(Options(model, features))
    assert error < (1e-10 if kernel in ("linear", "matern12") else 5e-5)
    if rating_count == 40 and kernel not in ("linear", "matern12"):
        assert error > 1e-10  # float32 was used


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("feature_count", "rating_count"), [(3, 0), (3, 12), (40, 12), (3, 520)])
def test_kernel_replays_like_scikit_learn(kernel, feature_count, rating_count):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, feature_count)) / feature_count**0.5
    chosen = rng.integers(30, size=(2, rating_count))
    ratings = rng.normal(3, 1, chosen.shape)
    offered = rng.integers(30, size=(2, 8))
    overrides = {"length_scale": np.array([0.5, 3]), "noise_variance": np.array([0.3, 2])}
    if kernel == "linear":
        overrides["length_scale"] = np.ones(2)
    moments = Predictor(Model(**MODEL_FILE, kernel=kernel)).predict_next(
        ItemPool(points, 3.0), chosen=chosen, ratings=ratings, offered=offered, overrides=overrides
    )
    for user in range(2):
        parameters = {name: values[user] for name, values in overrides.items()}
        expected = predict_with_scikit_learn(
            kernel, points[chosen[user]], ratings[user], points[offered[user]], **parameters
        )
        np.testing.assert_allclose(np.array(moments)[:, user], expected, atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
def test_extended_posterior_has_the_joint_covariance_of_scikit_learn(kernel):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 3))
    ratings = rng.normal(3, 1, 80)
    model = Model(**MODEL_FILE, kernel=kernel)
    predictor = Predictor(model)
    state = None
    for count in (70, 80):
        history = History(Candidates.from_features(model, features[:count]), ratings[:count])
        state = predictor.build_user_state(history, state)
    regressor = fit_scikit_learn(kernel, features[:80], ratings, length_scale=1)
    expected = regressor.predict(features[75:], return_cov=True)[1]
    np.testing.assert_allclose(state.posterior.compute_covariance(features[75:]), expected, atol=1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "matern32", "matern52"])
def test_max_slope_bounds_the_slope_of_the_correlation(kernel):
    squared_distances = np.geomspace(1e-7, 50, 500)
    slopes = -2 * np.diff(KERNELS[kernel].compute_correlation(squared_distances)) / np.diff(squared_distances)
    assert 0.99 < slopes.max() / KERNELS[kernel].max_slope < 1 + 1e-6


def test_model_file_names_the_kernel_unless_it_is_the_default():
    assert complete(validate_model_file({"kernel": "matern52"})).to_file()["kernel"] == "matern52"
    assert "kernel" not in complete({"kernel": "rbf"}).to_file()


def test_rbf_overrides_match_its_formula():
    squared_distances = np.linspace(0, 400, 200)
    expected = np.exp(-squared_distances / 2)
    np.testing.assert_allclose(RBF.compute_correlation(squared_distances), expected)
    np.testing.assert_allclose(RBF.transform_exponents(squared_distances / -2, -200), expected, atol=1e-30)
    exponents = np.float32(squared_distances / -2)
    np.testing.assert_allclose(RBF.transform_exponents(exponents, -200), expected, atol=1e-7)
