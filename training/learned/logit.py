"""One conditional logit for all users, utility = (Wz) · x, and the selection of its terms and contexts.

The log-likelihood is concave in W, so Newton's method maximises it. Each weight has a zero-mean normal prior,
whose precision is estimated for each term and each context by MacKay's evidence updates.
"""

from dataclasses import dataclass, replace
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky

from explorank.models.arrays import Floats, Ints
from explorank.models.linalg import invert_lower
from explorank.training.learned.design import Design

MAX_TERMS = 28
MAX_CONTEXTS = 20

# A first pass with a few contexts limits the terms that are fitted with all contexts.
_SCREENED_TERMS = 44
_SCREENING_CONTEXTS = 8

# A term or a context must add this much log-likelihood per choice, plus the margin for sampling noise.
_MIN_GAIN_PER_CHOICE = 3e-4
_NOISE_MARGIN = 3.0
_MAIN_PRECISION = 1.0
_INTERACTION_PRECISION = 100.0
# Where a term separates the choices perfectly (no user reads a book twice), its curvature vanishes and it
# would be pruned. The curvature is therefore computed as if this fraction of the choices were random.
_LAPSE_RATE = 0.002
_BLOCKS_PER_PRODUCT = 8  # enough for an efficient matrix product; all covariances at once would take 200 MB


class Estimate(NamedTuple):
    """Weights W (J, C), and the prior precision of each."""

    weights: Floats
    precision: Floats


@dataclass(frozen=True)
class Logit:
    """Weights W (J, C), with the curvature of the log-likelihood near them."""

    weights: Floats
    precision: Floats  # (J, C), of the prior
    curvature: Floats  # (J · C, J · C), the negative Hessian

    @property
    def posterior_precision(self) -> Floats:
        """(J · C, J · C)."""
        precision = self.curvature.copy()
        precision.flat[:: len(precision) + 1] += self.precision.ravel()
        return precision


def select_inputs(design: Design, term_costs: Floats) -> tuple[Ints, Ints, Estimate]:
    """Return the indices of the terms and of the contexts to keep, and initial weights for them.

    `term_costs` (J,) is the serving cost of each term, relative to a typical term. Overwrites `design`.
    """
    terms: Ints = np.arange(design.terms.shape[1])
    context_count = design.contexts.shape[1]
    precision = np.full((len(terms), context_count), _INTERACTION_PRECISION)
    precision[:, 0] = _MAIN_PRECISION
    weights: Floats = np.zeros(precision.shape)
    fit = fit_logit(design.select_contexts([0]), Estimate(weights[:, :1], precision[:, :1]), max_steps=20)
    weights[:, :1] = fit.weights
    if weights.size > len(design):  # too few choices to detect a term that has only interaction effects
        terms, _, weights[:, :1] = _prune_inputs(fit, -_NOISE_MARGIN / 2, np.ones(len(terms)), len(terms))
        design = design.compact_terms(terms)
    if len(terms) > _SCREENED_TERMS:
        contexts = _find_strongest_contexts(design, weights[terms])
        screened = np.ix_(terms, contexts)
        start = Estimate(weights[screened], precision[screened])
        fit = fit_logit(design.select_contexts(contexts), start, max_steps=2)
        kept_terms, _, weights[screened] = _prune_inputs(fit, -np.inf, term_costs[terms], _SCREENED_TERMS)
        terms = terms[kept_terms]
        design = design.compact_terms(kept_terms)
    fit = fit_logit(
        design,
        Estimate(weights[terms], precision[terms]),
        max_steps=2,
        adapt_prior=True,
    )
    min_gain = _MIN_GAIN_PER_CHOICE * len(design)
    kept_terms, kept_contexts, weights = _prune_inputs(fit, min_gain, term_costs[terms], MAX_TERMS)
    kept = np.ix_(kept_terms, kept_contexts)
    return terms[kept_terms], kept_contexts, Estimate(weights[kept], fit.precision[kept])


def fit_logit(design: Design, start: Estimate, *, max_steps: int, adapt_prior: bool = False) -> Logit:
    """Take Newton steps toward the posterior mode. With `adapt_prior`, each also updates the precisions."""
    weights, precision = start
    for _ in range(max_steps):
        log_likelihood, gradient, curvature = _compute_derivatives(design, weights)
        fit = Logit(weights, precision, curvature)
        information = gradient.ravel() + curvature @ weights.ravel()  # the posterior precision · its mode
        if adapt_prior:
            fit = _update_prior(_update_prior(fit, information), information)
        precision = fit.precision
        mode: Floats = cho_solve(cho_factor(fit.posterior_precision.T, overwrite_a=True), information)
        step = mode.reshape(weights.shape) - weights
        log_posterior = log_likelihood - 0.5 * np.sum(precision * weights**2)
        for halving_count in range(12):  # backtracking line search
            proposal = weights + step / 2**halving_count
            gain = (
                compute_log_likelihood(design, proposal)
                - 0.5 * np.sum(precision * proposal**2)
                - log_posterior
            )
            if gain > 0:
                weights = proposal
                break
        if gain < 1e-4 * len(design):
            break
    return replace(fit, weights=weights)


def compute_log_likelihood(design: Design, weights: Floats) -> float:
    """Return the log-likelihood of the choices under `weights` (J, C)."""
    term_weights = design.compute_term_weights(weights)
    return sum(
        float(design.compute_probabilities(block, term_weights[block])[1].sum(dtype=float))
        for block in design.iter_blocks()
    )


def compute_term_gradients(design: Design, weights: Floats) -> Floats:
    """Return the gradient (B, J) of each choice's log-probability by its term weights."""
    term_weights = design.compute_term_weights(weights)
    gradients = np.empty(design.chosen_terms.shape, np.float32)
    for block in design.iter_blocks():
        probabilities, _ = design.compute_probabilities(block, term_weights[block])
        gradients[block] = -(design.terms[block] @ probabilities.mT)[..., 0]
    return gradients


def compute_whitener(precision: Floats) -> Floats:
    """Return R with RᵀR = `precision`⁻¹, so that p @ R has that precision if p is standard normal.

    It overwrites `precision`.
    """
    upper: Floats = cholesky(precision.T, overwrite_a=True, check_finite=False)
    return invert_lower(upper.T)


def _find_strongest_contexts(design: Design, weights: Floats) -> Ints:
    """The constant, and the contexts that a greedy search finds to explain most of the choices' gradients."""
    gradients = compute_term_gradients(design, weights)
    gradients /= gradients.std(axis=0) + 1e-3
    contexts = design.contexts.astype(np.float64)
    selected = [0]
    for _ in range(min(_SCREENING_CONTEXTS, contexts.shape[1]) - 1):
        last = contexts[:, selected[-1]].copy()
        contexts -= np.outer(last, last @ contexts / (last @ last + 1e-9))
        explained = np.square(gradients.T @ contexts).sum(axis=0) / (np.square(contexts).sum(axis=0) + 1)
        explained[selected] = -1
        selected.append(int(explained.argmax()))
    return np.sort(selected)


def _compute_derivatives(design: Design, weights: Floats) -> tuple[float, Floats, Floats]:
    """The log-likelihood, its gradient (J, C), and its negative Hessian Σ Cov(x) ⊗ zzᵀ."""
    term_count, context_count = weights.shape
    term_weights = design.compute_term_weights(weights)
    term_pairs = np.triu_indices(term_count)
    context_pairs = np.triu_indices(context_count)
    flat_pairs = np.ravel_multi_index(term_pairs, (term_count, term_count))
    means = np.empty((len(design), term_count), np.float32)
    packed = np.zeros((len(flat_pairs), len(context_pairs[0])))
    log_likelihood = 0.0

    def compute_deviations(block: slice) -> Floats:
        """(B, J, N): each candidate's terms minus their mean, times the root of its probability."""
        nonlocal log_likelihood
        terms = design.terms[block]
        probabilities, log_chosen = design.compute_probabilities(block, term_weights[block])
        log_likelihood += float(log_chosen.sum(dtype=float))
        mean = terms @ probabilities.mT
        means[block] = mean[..., 0]
        probabilities += np.float32(_LAPSE_RATE / terms.shape[2]) * np.isfinite(
            design.log_weight[block, None]
        )
        deviations: Floats = terms - mean
        deviations *= np.sqrt(probabilities)
        return deviations

    def compute_covariances(block: slice) -> Floats:
        deviations = compute_deviations(block)
        if context_count == 1:  # the constant: only the sum is needed, which is one symmetric product
            columns: Floats = deviations.swapaxes(0, 1).reshape(term_count, -1)
            return np.asarray(columns @ columns.T).reshape(1, -1).take(flat_pairs, axis=1)
        covariances: Floats = deviations @ deviations.copy().mT
        return covariances.reshape(len(covariances), -1).take(flat_pairs, axis=1)

    contexts = design.contexts
    for blocks in batched(design.iter_blocks(), _BLOCKS_PER_PRODUCT, strict=False):
        covariances: Floats = np.concatenate([*map(compute_covariances, blocks)])
        rows = contexts[blocks[0].start :][: len(covariances)]
        packed += covariances.T @ (rows[:, context_pairs[0]] * rows[:, context_pairs[1]])
    term_indices = _index_upper_triangle(term_pairs)[:, None, :, None]
    context_indices = _index_upper_triangle(context_pairs)[None, :, None, :]
    curvature = packed[term_indices, context_indices].reshape(weights.size, weights.size)
    curvature.flat[:: weights.size + 1] *= 1 + 1e-4  # keeps collinear terms positive definite in float32
    return log_likelihood, -(means.T @ contexts).astype(np.float64), curvature


def _index_upper_triangle(pairs: tuple[Ints, ...]) -> Ints:
    """For each entry of a symmetric matrix, its index among the upper triangle's `pairs`."""
    indices = np.empty((pairs[0][-1] + 1,) * 2, np.intp)
    indices[pairs] = np.arange(len(pairs[0]))
    indices[pairs[::-1]] = indices[pairs]
    return indices


def _update_prior(fit: Logit, information: Floats) -> Logit:
    """Move each term's and each context's precision toward (effective parameter count) / (squared norm)."""
    root = compute_whitener(fit.posterior_precision)
    mode = (root @ information @ root).reshape(fit.weights.shape)[:, 1:]
    variance = np.einsum("ij,ij->j", root, root).reshape(fit.weights.shape)
    effective_count = 1 - (fit.precision * variance)[:, 1:]
    precision = fit.precision.copy()
    for axis in (1, 0):
        norm = np.sum(precision[:, 1:] * mode**2, axis=axis, keepdims=True)
        precision[:, 1:] *= ((effective_count.sum(axis=axis, keepdims=True) + 0.1) / (norm + 0.1)) ** 0.85
    return replace(fit, precision=np.maximum(precision, _MAIN_PRECISION))


def _prune_inputs(
    fit: Logit, min_gain: float, term_costs: Floats, max_terms: int
) -> tuple[Ints, Ints, Floats]:
    """Backward elimination of terms and contexts, until each gains at least `min_gain` per unit of cost.

    Under the Laplace approximation, zeroing a group g of weights and refitting the others loses
    wᵍ · (Σᵍᵍ)⁻¹wᵍ / 2, of which noise explains half the effective parameter count. The first term and the
    first context are always kept. Returns the kept terms, the kept contexts and the refitted weights.
    """
    root = compute_whitener(fit.posterior_precision)
    covariance = root.T @ root
    del root
    mode = fit.weights.ravel().copy()
    prior_precision = fit.precision.ravel()
    indices = np.arange(mode.size).reshape(fit.weights.shape)
    kept: list[Ints] = [np.arange(count) for count in indices.shape]  # by axis: terms, contexts
    # Given the removed weights, the covariance is `covariance` − FᵀF. Only its groups' blocks are updated.
    factors: Floats = np.empty(covariance.shape)  # F, with one row for each removed weight
    removed_count = 0
    blocks: list[Floats] = [covariance[each[:, :, None], each[:, None]] for each in (indices, indices.T)]

    def compute_gains(groups: Ints, group_covariance: Floats) -> Floats:
        wald = np.vecdot(mode[groups], np.linalg.solve(group_covariance, mode[groups][..., None])[..., 0])
        variances: Floats = group_covariance.diagonal(axis1=1, axis2=2)
        effective_count = np.sum(1 - prior_precision[groups] * variances, axis=1)
        return np.append(np.inf, ((wald - effective_count) / 2 - _NOISE_MARGIN)[1:])

    while True:
        groups = indices[np.ix_(*kept)]
        gains = [compute_gains(groups, blocks[0]) / term_costs[kept[0]], compute_gains(groups.T, blocks[1])]
        is_over_limit = [
            len(kept[0]) > max_terms,
            len(kept[1]) > MAX_CONTEXTS,
        ]
        prunable_axes = [axis for axis in (0, 1) if is_over_limit[axis] or gains[axis].min() < min_gain]
        if not prunable_axes:
            return kept[0], kept[1], mode.reshape(indices.shape)
        axis = min(prunable_axes, key=lambda axis: gains[axis].min())
        weakest = int(gains[axis].argmin())
        removed = groups.take(weakest, axis)
        earlier: Floats = factors[:removed_count]
        cross_covariance: Floats = covariance[removed] - earlier[:, removed].T @ earlier
        whitener = compute_whitener(cross_covariance[:, removed])
        factor: Floats = whitener @ cross_covariance
        mode -= whitener @ mode[removed] @ factor
        factors[removed_count : removed_count + len(removed)] = factor
        removed_count += len(removed)
        kept[axis] = np.delete(kept[axis], weakest)
        blocks[axis] = np.delete(blocks[axis], weakest, 0)
        blocks[1 - axis] = np.delete(np.delete(blocks[1 - axis], weakest, 1), weakest, 2)
        groups = indices[np.ix_(*kept)]
        for block, each in zip(blocks, (groups, groups.T), strict=True):
            columns: Floats = factor.T[each]
            block -= columns @ columns.mT
