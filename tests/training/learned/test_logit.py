import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import logsumexp, softmax
from sklearn.linear_model import LogisticRegression

from explorank.models.learned.hidden_layer import HiddenLayer
from explorank.training.learned.design import Design
from explorank.training.learned.hidden_layer import compute_derivatives, fit_hidden_layer
from explorank.training.learned.latent_classes import (
    MixtureWeights,
    compute_mixture_derivatives,
    fit_latent_classes,
)
from explorank.training.learned.logit import Estimate, fit_logit, select_inputs


def simulate_design(
    compute_weights, count=4000, terms=5, options=8, modify_terms=lambda values: None, seed=0
):
    """Choices by softmax, with the weights (count, terms) that `compute_weights` makes of three contexts."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, terms, options))
    contexts = rng.normal(size=(count, 3))
    contexts[:, 0] = 1
    modify_terms(values)
    utility = np.einsum("bj,bjn->bn", compute_weights(contexts, rng), values)
    chosen = np.argmax(utility + rng.gumbel(size=utility.shape), axis=1)
    chosen_terms = values[np.arange(count), :, chosen]
    values -= chosen_terms[..., None]
    return Design(
        values.astype(np.float32),
        contexts.astype(np.float32),
        np.zeros(utility.shape, np.float32),
        chosen,
        chosen_terms.astype(np.float32),
        np.arange(count),
    )


def test_a_logit_with_two_candidates_matches_logistic_regression():
    true_weights = np.random.default_rng(1).normal(0, 0.5, (5, 3))
    design = simulate_design(lambda contexts, rng: contexts @ true_weights.T, options=2)
    rows = -(design.terms.sum(axis=2)[:, :, None] * design.contexts[:, None]).reshape(len(design), -1)
    signs = np.resize([1, -1], len(design))
    oracle = LogisticRegression(alpha=2.0, fit_intercept=False, tol=1e-8).fit(rows * signs[:, None], signs)
    actual = fit_logit(design, Estimate(np.zeros((5, 3)), np.full((5, 3), 2.0)), max_steps=20)
    np.testing.assert_allclose(actual.weights.ravel(), oracle.coef_[0], atol=3e-3)


def test_only_terms_and_contexts_with_an_effect_are_kept():
    true_weights = np.zeros((5, 3))
    true_weights[1, 0] = 1.0
    true_weights[3, 2] = 0.6
    terms, contexts, fit = select_inputs(
        simulate_design(lambda contexts, rng: contexts @ true_weights.T), np.ones(5)
    )
    assert (terms.tolist(), contexts.tolist()) == ([0, 1, 3], [0, 2])
    np.testing.assert_allclose(fit.weights, true_weights[np.ix_(terms, contexts)], atol=0.06)


def test_an_expensive_term_needs_a_larger_gain():
    design = simulate_design(lambda contexts, rng: np.tile([0, 0.1, 0.1, 0, 0], (len(contexts), 1)))
    assert select_inputs(design, np.array([1, 1, 20, 1, 1]))[0].tolist() == [0, 1]


def test_a_term_with_perfect_separation_is_kept():
    def mark_half(values):
        values[:, 2] = np.arange(values.shape[2]) % 2

    design = simulate_design(
        lambda contexts, rng: np.tile([0, 1, -99, 0, 0], (len(contexts), 1)), modify_terms=mark_half
    )
    terms, _, fit = select_inputs(design, np.ones(5))
    assert terms.tolist() == [0, 1, 2]
    assert fit.weights[2, 0] < -4


def test_the_mixture_has_the_likelihood_and_gradient_of_its_formula():
    design = simulate_design(lambda contexts, rng: np.ones((len(contexts), 5)), count=50)
    rng = np.random.default_rng(0)

    def unpack_weights(point):
        return MixtureWeights(point[:15].reshape(5, 3), point[15:25].reshape(2, 5), point[25:].reshape(2, 3))

    def compute_log_likelihood(point):
        weights = unpack_weights(point)
        total = 0.0
        for terms, contexts in zip(design.terms, design.contexts, strict=True):
            utilities = (weights.shared_weights @ contexts + weights.class_weights) @ terms
            total += np.log(
                softmax(weights.membership_weights @ contexts) @ np.exp(-logsumexp(utilities, axis=1))
            )
        return total

    point = rng.normal(0, 0.3, 31)
    value, gradient = compute_mixture_derivatives(design, unpack_weights(point))
    assert value == pytest.approx(compute_log_likelihood(point), abs=1e-3)
    flat = np.concatenate([part.ravel() for part in gradient])
    np.testing.assert_allclose(flat, approx_fprime(point, compute_log_likelihood), atol=1e-3)


def fit_mixture(design, class_count):
    fit = fit_logit(design, Estimate(np.zeros((5, 3)), np.full((5, 3), [1.0, 1e4, 1e4])), max_steps=10)
    return fit_latent_classes(
        design, fit, class_contexts=np.array([True, True, False]), class_count=class_count
    )


def test_two_simulated_classes_are_recovered():
    true_weights = np.array([[2.0, 0, 1, 0, 0], [-1.0, 1.5, 1, 0, 0]])

    def compute_weights(contexts, rng):
        return true_weights[(rng.logistic(size=len(contexts)) < 2 * contexts[:, 1] - 1).astype(int)]

    actual = fit_mixture(simulate_design(compute_weights), 2)
    np.testing.assert_allclose(actual.shared_weights[:, 0] + actual.class_weights, true_weights, atol=0.2)
    np.testing.assert_allclose(np.diff(actual.membership_weights, axis=0)[0], [-1, 2, 0], atol=0.3)


def test_homogeneous_users_give_one_class():
    assert (
        len(fit_mixture(simulate_design(lambda contexts, rng: np.ones((len(contexts), 5))), 4).class_weights)
        == 1
    )


def test_the_hidden_layer_has_the_likelihood_and_gradient_of_its_formula():
    design = simulate_design(lambda contexts, rng: np.ones((len(contexts), 5)), count=20)
    term_means = design.chosen_terms.mean(axis=0)

    def unpack_weights(point):
        layer = HiddenLayer(point[15:25].reshape(2, 5), point[25:31].reshape(2, 3), point[31:])
        return point[:15].reshape(5, 3), layer

    def compute_log_likelihood(point):
        weights, layer = unpack_weights(point)
        total = 0.0
        for row, contexts in enumerate(design.contexts):
            terms = design.terms[row] + (design.chosen_terms[row] - term_means)[:, None]
            units = np.maximum(layer.term_weights @ terms + (layer.context_weights @ contexts)[:, None], 0)
            utilities = weights @ contexts @ terms + layer.output_weights @ units
            total += utilities[design.chosen[row]] - logsumexp(utilities)
        return total

    point = np.random.default_rng(0).normal(0, 0.5, 33)
    values, gradients = compute_derivatives(design, np.arange(20), *unpack_weights(point), term_means)
    assert values.sum() == pytest.approx(compute_log_likelihood(point), abs=1e-3)
    expected = approx_fprime(point, compute_log_likelihood)
    np.testing.assert_allclose(np.concatenate(gradients, axis=None), expected, atol=1e-3)


def test_a_hidden_layer_is_kept_only_if_the_utility_is_nonlinear():
    def fit_layer(design):
        start = Estimate(np.zeros((2, 3)), np.ones((2, 3)))
        return fit_hidden_layer(design, fit_logit(design, start, max_steps=10), 8)

    def append_absolute_value(values):
        values[:, 2] = np.abs(values[:, 0] - values[:, 1])

    def simulate_choices(weights):
        design = simulate_design(
            lambda contexts, _: np.tile(weights, (len(contexts), 1)),
            terms=3,
            modify_terms=append_absolute_value,
        )
        return design.compact_terms(np.arange(2))

    assert fit_layer(simulate_choices([1.0, -1.0, 0.0])) is None
    layer, weights = fit_layer(simulate_choices([0.0, 0.0, -2.0]))
    terms = np.array([[[0, 1, 1, 0], [0, 1, 0, 1]]], np.float32)
    utilities = weights[:, 0] @ terms[0] + layer.compute_utilities(terms, np.array([[1.0, 0, 0]]))[0]
    np.testing.assert_allclose(utilities - utilities[0], [0, 0, -2, -2], atol=0.35)
