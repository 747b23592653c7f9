"""Collaborative item embeddings: items that the same users choose get vectors with a positive dot product."""

import numpy as np
from scipy.sparse import csr_array

from explorank.models.arrays import Floats, Ints
from explorank.models.learned.schema import MAX_EMBEDDED_ITEMS

EMBEDDING_SIZE = 16
MAX_EMBEDDED_CHOICES = 500_000  # the latest choices that a fit should read

_MIN_CHOICES = 1000
_POWER_ITERATIONS = 6


def fit_item_embeddings(users: Ints, items: Ints) -> tuple[Ints, Floats]:
    """Return items and their vectors (·, EMBEDDING_SIZE), of norm below 1, from choices.

    The vectors are the leading right singular vectors of the users × items matrix, normalised so that
    neither an active user nor a popular item dominates. The first one encodes popularity, and is dropped.
    """
    if len(items) < _MIN_CHOICES:
        return np.empty(0, np.intp), np.empty((0, EMBEDDING_SIZE), np.float32)
    distinct_items, column, counts = np.unique(items, return_inverse=True, return_counts=True)
    row = np.unique(users, return_inverse=True)[1]
    matrix = csr_array((np.ones(len(row), np.float32), (row, column)))
    kept = np.sort(np.argsort(-counts, kind="stable")[:MAX_EMBEDDED_ITEMS])
    matrix = (matrix[:, kept] > 0).astype(np.float32)
    user_degrees = matrix.sum(axis=1)
    item_degrees = matrix.sum(axis=0)
    user_weights = (user_degrees > 1) / np.sqrt(user_degrees + 5)
    matrix = csr_array(matrix * user_weights[:, None] / np.sqrt(item_degrees + 10))
    matrix.eliminate_zeros()

    # Subspace iteration takes a fixed time, and needs no gap between singular values.
    basis = np.random.default_rng(0).standard_normal((len(kept), EMBEDDING_SIZE + 9), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis)).Q
    projected = matrix @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(projected.T @ projected)
    factors = (basis @ eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))[:, -2 : -EMBEDDING_SIZE - 2 : -1]
    squared_norms = np.vecdot(factors, factors)
    (embedded,) = (squared_norms > 1e-12).nonzero()
    vectors = np.zeros((len(embedded), EMBEDDING_SIZE), np.float32)
    if len(embedded):
        divisors = np.sqrt(squared_norms[embedded] + 2 * np.median(squared_norms[embedded]))
        vectors[:, : factors.shape[1]] = factors[embedded] / divisors[:, None]
    return distinct_items[kept[embedded]], vectors.round(3)
