"""Extends one logit to a mixture of latent classes, whose probabilities depend on the user's behaviour."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp, softmax

from explorank.models.arrays import Floats, Mask
from explorank.training.learned.design import Design
from explorank.training.learned.logit import Logit, compute_log_likelihood, compute_whitener

DEFAULT_CLASS_COUNT = 4

_CLASS_PRECISION = 4.0
_MEMBERSHIP_PRECISION = 10.0
_MAX_EVALUATIONS = 50


class MixtureWeights(NamedTuple):
    """The weights of a `Mixture`, for scaled terms and contexts."""

    shared_weights: Floats  # W (J, C)
    class_weights: Floats  # v (K, J)
    membership_weights: Floats  # G (K, C)


def fit_latent_classes(
    design: Design, fit: Logit, *, class_contexts: Mask, class_count: int
) -> MixtureWeights:
    """Return the posterior mode for `class_count` classes, largest first, or one class if AIC prefers it.

    Class membership depends only on the contexts in the mask `class_contexts` (C,). L-BFGS runs in
    coordinates whitened by the posterior of `fit`, where it converges in a few dozen evaluations.
    """
    term_count, context_count = fit.weights.shape
    single_class = MixtureWeights(fit.weights, np.zeros((1, term_count)), np.zeros((1, context_count)))
    if class_count == 1:
        return single_class
    covariates = design.contexts[:, class_contexts].astype(np.float64)
    covariate_count = covariates.shape[1]
    class_curvature = fit.curvature[::context_count, ::context_count] / (2 * class_count)
    membership_curvature = covariates.T @ covariates / (4 * class_count)
    whiteners = (
        compute_whitener(fit.posterior_precision),
        compute_whitener(class_curvature + _CLASS_PRECISION * np.eye(term_count)),
        compute_whitener(membership_curvature + _MEMBERSHIP_PRECISION * np.eye(covariate_count))
        @ np.eye(context_count)[class_contexts],
    )
    offsets = np.cumsum([fit.weights.size, class_count * term_count, class_count * covariate_count])
    precisions: tuple[Floats | float, ...] = (fit.precision, _CLASS_PRECISION, _MEMBERSHIP_PRECISION)

    def unpack_weights(point: Floats) -> MixtureWeights:
        shift, class_weights, membership_weights = (
            values.reshape(-1, len(whitener)) @ whitener
            for values, whitener in zip(np.split(point, offsets[:2]), whiteners, strict=True)
        )
        return MixtureWeights(
            fit.weights + shift.reshape(fit.weights.shape), class_weights, membership_weights
        )

    def compute_loss(point: Floats) -> tuple[float, Floats]:
        weights = unpack_weights(point)
        log_likelihood, gradients = compute_mixture_derivatives(design, weights)
        penalty = 0.0
        loss_gradients = []
        for values, precision, gradient, whitener in zip(
            weights, precisions, gradients, whiteners, strict=True
        ):
            penalty += 0.5 * float(np.sum(precision * values**2))
            loss_gradient = (precision * values - gradient).reshape(-1, whitener.shape[1]) @ whitener.T
            loss_gradients.append(loss_gradient.ravel())
        return penalty - log_likelihood, np.concatenate(loss_gradients)

    start = np.zeros(offsets[-1])
    initial_sd = 0.2 * np.sqrt(len(design) / (class_count * term_count))  # breaks the classes' symmetry
    start[offsets[0] : offsets[1]] = np.random.default_rng(0).normal(0, initial_sd, class_count * term_count)
    options = {"maxfun": _MAX_EVALUATIONS, "maxcor": 25}
    weights = unpack_weights(minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options).x)
    gain = compute_mixture_derivatives(design, weights)[0] - compute_log_likelihood(design, fit.weights)
    if gain < (class_count - 1) * (term_count + covariate_count):
        return single_class
    order = np.argsort(-softmax(design.contexts @ weights.membership_weights.T, axis=1).sum(axis=0))
    return MixtureWeights(
        weights.shared_weights, weights.class_weights[order], weights.membership_weights[order]
    )


def compute_mixture_derivatives(design: Design, weights: MixtureWeights) -> tuple[float, MixtureWeights]:
    """Return the log-likelihood of the mixture and its gradient."""
    contexts = design.contexts
    term_weights = design.compute_term_weights(weights.shared_weights) + weights.class_weights.astype(
        np.float32
    )
    log_prior = log_softmax(contexts @ weights.membership_weights.T, axis=1)
    log_joint = log_prior.copy()
    mean_terms = np.empty_like(term_weights)
    for block in design.iter_blocks():
        probabilities, log_chosen = design.compute_probabilities(block, term_weights[block])
        log_joint[block] += log_chosen
        mean_terms[block] = probabilities @ design.terms[block].mT
    log_marginal = logsumexp(log_joint, axis=1, keepdims=True)
    posterior = np.exp(log_joint - log_marginal)
    mean_terms *= np.maximum(posterior, 1e-12).astype(np.float32)[..., None]
    gradient = MixtureWeights(
        -(mean_terms.sum(axis=1).T @ contexts),
        -mean_terms.sum(axis=0, dtype=float),
        (posterior - np.exp(log_prior)).T @ contexts,
    )
    return float(log_marginal.sum()), gradient
