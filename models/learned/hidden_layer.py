"""A hidden layer that adds interactions of the terms x and the contexts z to a utility: u · relu(Ax + Bz)."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from explorank.models.arrays import Floats

INTERACTIONS_NAME = "interactions"  # of the layer's output, in an explanation

_BLOCK_SIZE = 2048  # candidates at a time, so that the activations stay in the CPU cache


class HiddenLayer(NamedTuple):
    """The weights of H units. The field names are model-file keys."""

    term_weights: Floats  # A (H, J)
    context_weights: Floats  # B (H, C)
    output_weights: Floats  # u (H,)

    @classmethod
    def from_file(cls, hidden: Mapping[str, Any]) -> Self:
        """Read the entry `learned.hidden` of a valid model file."""
        return cls._make(np.array(hidden[name], np.float32) for name in cls._fields)

    def to_file(self) -> dict[str, Any]:
        """Return the entry `learned.hidden`."""
        return {name: weights.tolist() for name, weights in self._asdict().items()}

    def compute_activations(self, terms: Floats, contexts: Floats) -> Floats:
        """Return relu(Ax + Bz), shape (B, H, N), of `terms` (B, J, N) and `contexts` (B, C)."""
        activations = self.term_weights @ terms
        activations += (contexts @ self.context_weights.T).astype(np.float32)[..., None]
        return np.asarray(np.maximum(activations, 0, out=activations))

    def compute_utilities(self, terms: Floats, contexts: Floats) -> Floats:
        """Return the layer's output, shape (B, N)."""
        utilities = np.empty((len(terms), terms.shape[2]), np.float32)
        for start in range(0, terms.shape[2], _BLOCK_SIZE):
            block = np.s_[..., start : start + _BLOCK_SIZE]
            utilities[block] = self.output_weights @ self.compute_activations(terms[block], contexts)
        return utilities
