"""Fits a hidden layer, together with the weights of the logit, by Adam."""

from collections.abc import Sequence

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.learned.hidden_layer import HiddenLayer
from explorank.training.learned.design import Design
from explorank.training.learned.logit import Logit

DEFAULT_UNIT_COUNT = 16

_MIN_CHOICES = 4000  # fewer cannot validate a layer
_VALIDATION_FRACTION = 0.1
_MIN_GAIN_IN_STANDARD_ERRORS = 1.0
_EPOCH_COUNT = 14
_MINIBATCH_SIZE = 64
_LEARNING_RATE = 0.02
_PRECISION = 3.0  # of the normal prior on each weight of the layer
_CONTEXT_SCALE = 0.5


def fit_hidden_layer(design: Design, fit: Logit, unit_count: int) -> tuple[HiddenLayer, Floats] | None:
    """Return a layer and the logit's new weights, or None unless they beat `fit` on held-out choices.

    `fit` has seen those choices, so the comparison favours it. The layer takes scaled terms and contexts.
    """
    if len(design) < _MIN_CHOICES or not unit_count:
        return None
    rng = np.random.default_rng(0)
    validation, train = np.split(rng.permutation(len(design)), [int(_VALIDATION_FRACTION * len(design))])
    term_count, context_count = fit.weights.shape
    # The layer reads centred terms. Context 0 is the constant, so its weights are the biases.
    term_means = design.chosen_terms.mean(axis=0)
    layer = HiddenLayer(
        rng.normal(0, term_count**-0.5, (unit_count, term_count)).astype(np.float32),
        rng.normal(0, _CONTEXT_SCALE * context_count**-0.5, (unit_count, context_count)).astype(np.float32),
        np.zeros(unit_count, np.float32),
    )
    initial = [fit.weights, *layer]
    # Adam updates one flat vector, of which the weights and the layer's arrays are views.
    values = _flatten_values(initial, initial)
    views = np.split(values, np.cumsum([each.size for each in initial[:-1]]))
    weights, *layer_views = (view.reshape(each.shape) for view, each in zip(views, initial, strict=True))
    layer = HiddenLayer._make(layer_views)
    decay = _flatten_values([fit.precision, *[_PRECISION] * len(layer)], initial) / len(train)
    rates = _flatten_values([np.where(np.arange(context_count), 0.3, 1), 1.0, _CONTEXT_SCALE, 1.0], initial)
    mean = np.zeros_like(values)
    square = np.zeros_like(values)

    def score_validation() -> Floats:
        blocks = np.array_split(validation, len(validation) // _MINIBATCH_SIZE)
        return np.concatenate(
            [compute_derivatives(design, rows, weights, layer, term_means)[0] for rows in blocks]
        )

    baseline = score_validation()
    minibatches = [
        rows
        for _ in range(_EPOCH_COUNT)
        for rows in np.array_split(rng.permutation(train), len(train) // _MINIBATCH_SIZE)
    ]
    for step, rows in enumerate(minibatches, 1):
        step_size = _LEARNING_RATE * (1 - (step - 1) / len(minibatches))
        gradients = compute_derivatives(design, rows, weights, layer, term_means)[1]
        ascent: Floats = np.concatenate(gradients, axis=None) / len(rows) - decay * values
        mean += 0.1 * (ascent - mean)
        square += 0.01 * (ascent * ascent - square)
        values += step_size * rates * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-6)
    gains = score_validation() - baseline
    if gains.mean() <= _MIN_GAIN_IN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)):
        return None
    layer.context_weights[:, 0] -= layer.term_weights @ term_means
    return layer, weights.astype(np.float64)


def compute_derivatives(
    design: Design, rows: Ints, weights: Floats, layer: HiddenLayer, term_means: Floats
) -> tuple[Floats, list[Floats]]:
    """Return log p(chosen) of `rows`, and the gradient of its sum by `weights` and `layer`'s arrays."""
    terms = design.terms.take(rows, axis=0)
    # The layer reads `terms` plus these offsets, which are the same for all candidates and so join the bias.
    offsets: Floats = design.chosen_terms.take(rows, axis=0) - term_means
    contexts = design.contexts.take(rows, axis=0)
    chosen = np.arange(len(rows)), design.chosen[rows]
    activations: Floats = layer.term_weights @ terms
    activations += (offsets @ layer.term_weights.T + contexts @ layer.context_weights.T)[..., None]
    is_active: Floats = (activations > 0).astype(np.float32)
    activations *= is_active
    utilities: Floats = np.vecmat(contexts @ weights.T, terms) + layer.output_weights @ activations
    utilities += design.log_weight.take(rows, axis=0)
    utilities -= utilities.max(axis=1, keepdims=True)
    residuals = np.exp(np.maximum(utilities, -30))
    totals = residuals.sum(axis=1, keepdims=True)
    log_probabilities = utilities[chosen] - np.log(totals[:, 0])
    residuals /= -totals
    residuals[chosen] += 1
    bias_gradients: Floats = np.matvec(is_active, residuals).T  # (H, B)
    unit_residuals: Floats = np.multiply(is_active, residuals[:, None], out=is_active)
    term_gradient: Floats = (unit_residuals @ terms.mT).sum(axis=0) + bias_gradients @ offsets
    output_weights = layer.output_weights[:, None]
    return log_probabilities, [
        np.matvec(terms, residuals).T @ contexts,
        term_gradient * output_weights,
        bias_gradients @ contexts * output_weights,
        np.matvec(activations, residuals).sum(axis=0),
    ]


def _flatten_values(values: Sequence[Floats | float], templates: Sequence[Floats]) -> Floats:
    """Broadcast each of `values` to the shape of its template, and join them in one float32 vector."""
    arrays = [np.broadcast_to(each, template.shape) for each, template in zip(values, templates, strict=True)]
    return np.concatenate(arrays, axis=None, dtype=np.float32)


def add_layer_utilities(design: Design, layer: HiddenLayer) -> None:
    """Add the layer's output, relative to the chosen item's, to `design.log_weight` as a fixed offset."""
    for block in design.iter_blocks():
        terms = design.terms[block] + design.chosen_terms[block, :, None]
        utilities = layer.compute_utilities(terms, design.contexts[block])
        design.log_weight[block] += utilities - np.take_along_axis(
            utilities, design.chosen[block, None], axis=1
        )
