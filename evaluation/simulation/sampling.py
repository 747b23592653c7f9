"""Samples the choices of many simulated users at once."""

import numpy as np

from explorank.models.arrays import Floats, Ints


def sample_softmax(logits: Floats, rng: np.random.Generator) -> Ints:
    """Sample one column index from softmax(`logits`) in each row, by inverting the cumulative sum."""
    cumulative = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
    return np.asarray((cumulative <= rng.random((len(logits), 1)) * cumulative[:, -1:]).sum(axis=1))
