import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from explorank.models import Model, Options, predict
from explorank.models.learners.gp import GaussianProcessPosterior
from explorank.models.linalg import compute_cholesky
from explorank.models.window import MAX_POINTS, RETAINED_POINTS, compute_window_starts
from tests.reference import textbook


def measure_float32_error(model, chosen, ratings, features):
    """Return the largest difference between an `Options` and a plain array. It is 0 if both use float64."""
    prepared = predict(model, chosen, ratings, Options(model, features))
    exact = predict(model, chosen, ratings, features)
    return np.abs([prepared.mean - exact.mean, prepared.sd - exact.sd]).max()


def test_float32_is_used_only_where_it_is_accurate(monkeypatch):
    rng = np.random.default_rng(0)
    cases = []
    for _ in range(200):
        feature_count = rng.choice([2, 32])
        rating_count = rng.integers(25, 300)
        features = rng.normal(rng.uniform(0, 3), 10 ** rng.uniform(-2, 1), (400, feature_count))
        features /= feature_count**0.5
        model = Model(prior_variance=10 ** rng.uniform(-2, 2))
        cases.append((model, features[:rating_count], rng.normal(0, 1.5, rating_count), features))
    tolerances = np.array([1e-4 * min(model.prior_sd, 1) for model, *_ in cases])  # the documented limit

    errors = np.array([measure_float32_error(*case) for case in cases])
    assert (errors < tolerances).all()
    assert (errors > 0).sum() >= 30, "float32 is rarely or never used"

    monkeypatch.setattr("explorank.models.learners.gp._FLOAT32_TOLERANCE", np.inf)
    unguarded_errors = np.array([measure_float32_error(*case) for case in cases])
    assert (unguarded_errors >= tolerances).sum() >= 10, "too few cases need the error bound"


@pytest.mark.parametrize("offset_variance", [0.3, 3, 30])
def test_float32_is_accurate_with_a_user_offset(offset_variance):
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(60):
        features = (rng.random((400, 24)) < 0.1) * 10 ** rng.uniform(-0.5, 1)
        model = Model(offset_variance=offset_variance, noise_variance=10 ** rng.uniform(-1, 1))
        errors.append(measure_float32_error(model, features[:50], rng.normal(2, 1.5, 50), features))
    assert max(errors) < 1e-4
    assert max(errors) > 0 or offset_variance == 30


def test_float32_is_used_for_a_typical_model_and_not_for_a_nearly_noiseless_one():
    points = np.random.default_rng(0).normal(size=(200, 32)) / 32**0.5
    ratings = np.resize([2.0, -2.0, 0.0], 200)
    assert 0 < measure_float32_error(Model(), points, ratings, points) < 5e-5
    assert measure_float32_error(Model(prior_variance=1e4), points, ratings, points) == 0


@settings(max_examples=25)
@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 2, 32]),
    st.floats(-5, 1).map(lambda power: 10**power),
    st.sampled_from([100, 10_000]),
)
def test_incremental_posterior_matches_scikit_learn(seed, feature_count, noise_variance, item_count):
    rng = np.random.default_rng(seed)
    points, residuals = (
        rng.normal(size=(item_count, feature_count))[rng.integers(item_count, size=240)],
        rng.normal(size=240),
    )
    model, gp, count = Model(noise_variance=noise_variance), None, 60
    while count < 240:
        count = min(count + rng.integers(1, 4), 240)
        if rng.random() < 0.05:  # an event was deleted, or one arrived late
            points[rng.integers(count)] = rng.normal(size=feature_count)
        gp = GaussianProcessPosterior(model, points[:count].copy(), residuals[:count], gp)
    values = {"prior_mean": 0, "prior_variance": 1, "noise_variance": noise_variance, "length_scale": 1}
    np.testing.assert_allclose(
        gp.predict_points(points), textbook.predict_gp(points, residuals, points, **values), atol=1e-6
    )


def test_only_the_new_point_is_factorised(monkeypatch):
    points, model, sizes = np.random.default_rng(0).normal(size=(101, 3)), Model(), []
    previous = GaussianProcessPosterior(model, points[:100], np.ones(100))
    monkeypatch.setattr(
        "explorank.models.learners.gp.compute_cholesky",
        lambda gram: sizes.append(len(gram)) or compute_cholesky(gram),
    )
    GaussianProcessPosterior(model, points, np.ones(101), previous)
    assert sizes == [1]
    previous.extend_points(points[:1], np.ones(1))  # a point that is already rated
    assert sizes == [1, 1]


@pytest.mark.parametrize("point_count", [20, 300, 3000])
def test_extension_by_repeated_points_matches_the_textbook(point_count):
    rng = np.random.default_rng(point_count)
    points = rng.normal(size=(point_count, 3))[rng.integers(point_count, size=500)]
    residuals = rng.normal(size=500)
    gp = GaussianProcessPosterior(Model(), points[:350], residuals[:350])
    for start in range(350, 500, 3):
        gp = gp.extend_points(points[start : start + 3], residuals[start : start + 3])
    values = {"prior_mean": 0, "prior_variance": 1, "noise_variance": 1, "length_scale": 1}
    np.testing.assert_allclose(
        gp.predict_points(points), textbook.predict_gp(points, residuals, points, **values), atol=1e-9
    )


def test_joint_covariance_matches_the_formula():
    points, options = np.array([[0.0], [1.0]]), np.array([[0.5], [2.0], [0.0]])

    def compute_kernel(a, b):
        return 2 * np.exp(-((a - b.T) ** 2) / 2)

    expected = compute_kernel(options, options) - compute_kernel(options, points) @ np.linalg.solve(
        compute_kernel(points, points) + np.eye(2), compute_kernel(points, options)
    )
    assert GaussianProcessPosterior(Model(prior_variance=2), points, np.ones(2)).compute_covariance(
        options
    ) == approx(expected)


def test_window_size_stays_within_its_limits():
    labels = np.random.default_rng(0).integers(6000, size=9000)
    starts = compute_window_starts(labels)
    assert starts[-1] > 0
    for known in range(0, 9001, 50):
        used = len(set(labels[starts[known] : known]))
        assert (
            RETAINED_POINTS <= used <= MAX_POINTS
            if starts[known]
            else used == len(set(labels[:known])) <= MAX_POINTS
        )
    assert not compute_window_starts(np.arange(50_000) % MAX_POINTS).any()


@pytest.mark.parametrize("kernel", ["rbf", "matern12"])
def test_long_history_beyond_the_float32_bound_keeps_exact_means_and_accurate_sds(kernel):
    rng = np.random.default_rng(0)
    sd_errors = []
    for _ in range(25):
        feature_count = rng.choice([2, 32])
        features = rng.normal(30, 10 ** rng.uniform(-1, 0.5), (600, feature_count)) / feature_count**0.5
        noise_variance = 10 ** rng.uniform(-2, 0.5)
        model = Model(kernel=kernel, noise_variance=noise_variance, offset_variance=rng.choice([0, 2]))
        chosen = features[rng.integers(400, size=700)]
        ratings = rng.normal(0, 1.5, 700)
        prepared = predict(model, chosen, ratings, Options(model, features))
        exact = predict(model, chosen, ratings, features)
        assert prepared.mean == approx(exact.mean, abs=1e-8)
        sd_errors.append(np.abs(prepared.sd - exact.sd).max())
    assert max(sd_errors) < 3e-5
    assert np.count_nonzero(sd_errors) >= 10, "float32 is rarely or never used"
