import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import softmax

from explorank.models import Beliefs, InputError, Model, Options, complete, predict
from tests.reference import textbook

seeds = st.integers(0, 2**32)
variances = st.floats(0.01, 100)


@given(seeds, st.integers(0, 150), st.sampled_from([1, 3, 40]), variances, variances, st.floats(0.3, 10))
def test_gp_matches_scikit_learn(seed, count, feature_count, prior_variance, noise_variance, length_scale):
    rng = np.random.default_rng(seed)
    options = rng.normal(1e6, 1, (80, feature_count))
    chosen, ratings = rng.integers(80, size=count), rng.normal(3, 2, count)
    values = {
        "prior_mean": 3,
        "prior_variance": prior_variance,
        "noise_variance": noise_variance,
        "length_scale": length_scale,
    }
    mean, sd = textbook.predict_gp(options[chosen] - 1e6, ratings, options - 1e6, **values)
    prediction = predict(Model(**values, beta=0.5, tau=2), options[chosen], ratings, options)
    assert (prediction.mean, prediction.sd) == (approx(mean, abs=1e-5), approx(sd, abs=1e-5))
    assert prediction.explore_probability == approx(
        np.delete(softmax((mean + 0.5 * sd) / 2), chosen).sum(), abs=1e-5
    )


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.floats(-100, 100))), variances, variances)
def test_bmt_matches_sequential_updates(history, prior_variance, noise_variance):
    chosen, ratings = [item for item, _ in history], [rating for _, rating in history]
    values = {"prior_mean": 3, "prior_variance": prior_variance, "noise_variance": noise_variance}
    mean, sd = textbook.predict_bmt(chosen, ratings, list("edcba"), **values)
    prediction = predict(Model("bmt", **values), chosen, ratings, list("edcba"))
    assert (prediction.mean, prediction.sd) == (approx(mean, abs=1e-9), approx(sd))
    assert prediction.tried.tolist() == [item in chosen for item in "edcba"]


@given(seeds, st.integers(0, 150), st.sampled_from([1, 3, 40]), variances)
def test_options_shared_by_several_users_match_scikit_learn(seed, count, feature_count, prior_variance):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(500, feature_count))
    values = {
        "prior_mean": 3,
        "prior_variance": prior_variance,
        "noise_variance": 1,
        "length_scale": feature_count**0.5,
    }
    model = Model(**values)
    options = Options(model, features)
    for chosen in rng.integers(500, size=(2, count)):
        ratings = rng.normal(3, 1, count)
        mean, sd = textbook.predict_gp(features[chosen], ratings, features, **values)
        prediction = Beliefs(model, features[chosen], ratings).predict(options)
        np.testing.assert_allclose([prediction.mean, prediction.sd], [mean, sd], atol=1e-4 * model.prior_sd)
        assert set(np.flatnonzero(prediction.tried)) == set(chosen)


def test_options_of_another_model_are_rejected():
    with pytest.raises(InputError, match="another model"):
        predict(Model(), [[0]], [1], Options(Model(length_scale=2), [[0]]))


def test_input_arrays_are_copied():
    features = np.array([[np.nan, 1], [np.nan, 2], [0, 1]])
    prediction = predict(Model(), features[:1], [1], features)
    features[:] = 0
    assert prediction.tried.tolist() == [True, False, False]


@pytest.mark.parametrize("noise_variance", [1e-10, 1e-30])
@pytest.mark.parametrize("count", [2, 300])
def test_nearly_singular_covariance_gives_finite_predictions(noise_variance, count):
    points = np.arange(count)[:, None] * 1e-9
    prediction = predict(
        Model(noise_variance=noise_variance), points, [5, 3] * (count // 2), [[0], [1e-9], [9]]
    )
    assert prediction.mean == approx([4, 4, 0], abs=0.02)
    assert prediction.sd == approx([0, 0, 1], abs=1e-4)


def test_tiny_temperature_does_not_overflow():
    prediction = predict(Model("bmt", beta=0, tau=0.001), ["a"], [8], ["b", "a"])
    assert (prediction.probability.tolist(), prediction.order.tolist()) == ([0, 1], [1, 0])


def test_user_offset_applies_to_distant_items():
    prediction = predict(Model(offset_variance=2), [[0]], [4], [[0], [100]])
    # The rating's variance is 2 + 1 + 1, and its covariances with the options are 3 and 2.
    assert (prediction.mean, prediction.sd**2) == (approx([3, 2]), approx([3 - 9 / 4, 3 - 4 / 4]))


def test_unrated_choice_is_tried_and_leaves_the_posterior_unchanged():
    prediction = predict(Model(prior_mean=3), [[0, 1]], [np.nan], [[0, 1], [0, 2]])
    assert (prediction.mean.tolist(), prediction.tried.tolist()) == ([3, 3], [True, False])
    assert prediction.sd.tolist() == [1, 1]


def test_tried_compares_feature_values_across_dtypes():
    assert predict(Model(), [[0, 1]], [1], [[-0.0, 1.0], [1.0, 0.0]]).tried.tolist() == [True, False]


@pytest.mark.parametrize(("model", "chosen"), [(Model(), [[0, 1]]), (Model("bmt"), ["a"])])
def test_empty_options_give_an_empty_prediction(model, chosen):
    prediction = predict(model, chosen, [1], [])
    assert (prediction.probability.shape, prediction.explore_probability) == ((0,), 0)


def test_data_frame_is_read_by_column_name():
    chosen = pd.DataFrame({"name": ["pho"], "b": [1], "a": [0]})
    prediction = predict(Model(features=["a", "b"]), chosen, [4], [[0, 1], [1, 0]])
    assert prediction.mean == approx([2, 2 / np.e])


def test_bmt_uses_item_means():
    model = Model("bmt", prior_mean=1, item_means={"a": 3, "7": 2})
    assert predict(model, ["a"], [5], ["a", "7", "c"]).mean == approx([4, 2, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Options({"beta": 1}, [[0]]), "`complete` builds one"),
        (lambda: Options(Model(item_means={"a": 1}), [[0]]), "need the items' ids"),
        (lambda: Options(Model("bmt"), [[0, 0]]), "item ids"),
        (lambda: Options(Model(), [[np.inf]]), "finite"),
        (lambda: Options(Model(features=["a", "b", "c"]), [[0, 0]]), r"\(rows, 3\)"),
        (lambda: Options(Model(features=["a"]), pd.DataFrame({"b": [0]})), "no column 'a'"),
        (lambda: predict(Model(), pd.DataFrame({"a": [0]}), [1], pd.DataFrame({"b": [0]})), "the columns"),
        (lambda: complete({}, ["a"], [[1, 2], [3, 4]]), "each of the 1 names"),
        (lambda: complete({}, ["a"], [[1]], [1, 2]), "summarise_ratings"),
    ],
)
def test_invalid_argument_error_names_the_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("chosen", "ratings", "options", "field"),
    [
        ([[0]], [1, 2], [[0]], "ratings"),
        ([0, 1], [1, 1], [[0]], "chosen"),
        ([[0, 1]], [1], [[0]], "options"),
        ([[0]], [1], ["a"], "options"),
    ],
)
def test_mismatched_array_is_named_in_the_error(chosen, ratings, options, field):
    with pytest.raises(InputError) as raised:
        predict(Model(), chosen, ratings, options)
    assert raised.value.field == field


@pytest.mark.parametrize(
    "values",
    [
        {"tau": 0},
        {"length_scale": -1},
        {"noise_variance": np.nan},
        {"learner": "GP"},
        {"learner": None},
        {"kernel": "unknown"},
        {"beta": np.nan},
        {"prior_mean": {"york": np.inf}},
        {"feature_scale": 3},
    ],
)
def test_invalid_model_parameter_is_rejected(values):
    with pytest.raises(InputError, match=next(iter(values))):
        Model(**values)
