"""Partitions the items into cells of similar points, by k-means.

An item's cell is derived when a ranking first needs it, and cached like its point. The centroids depend only
on the table's leading rows, which never change, so every process computes the same ones. Points are in the
augmented form of `linalg.py`.
"""

from weakref import WeakKeyDictionary

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.candidates import Candidates, ItemCache
from explorank.models.linalg import augment_float32, to_dual_form

CELL_COUNT = 256

_TRAINING_SIZE = 4096
_SIGNIFICANT_BITS = 3  # of the number of leading rows, so that it changes whenever the table grows by a fifth

_centroids: WeakKeyDictionary[ItemCache, dict[int, Floats]] = WeakKeyDictionary()


def find_cells(candidates: Candidates, indices: Ints | slice) -> Ints:
    """Return the cell of the `candidates` at `indices`. The candidates' rows must ascend."""
    cache = candidates.cache
    assert candidates.rows is not None
    end = int(candidates.rows[-1]) + 1
    shift = max(end.bit_length() - _SIGNIFICANT_BITS, 0)
    row_count = end >> shift << shift

    def derive_cells(items: Candidates) -> list[Ints]:
        assert items.rows is not None
        by_row_count = _centroids.setdefault(cache, {})
        if row_count not in by_row_count:
            by_row_count[row_count] = _fit_centroids(cache, row_count)
        points, rows = items.get_cached_points()
        exponents: Floats = points.take(rows, axis=0) @ by_row_count[row_count].T
        return [exponents.argmax(axis=1).astype(np.uint8)]

    rows = candidates.rows[indices]
    cells: Ints = cache.get_columns(f"cells_{row_count}", derive_cells, rows)[0].take(rows)
    return cells


def _fit_centroids(cache: ItemCache, row_count: int) -> Floats:
    """Return dual points (CELL_COUNT, d + 2): k-means++ seeds, after one step of Lloyd's algorithm."""
    rng = np.random.default_rng(0)
    rows: Ints = np.sort(rng.choice(row_count, min(_TRAINING_SIZE, row_count), replace=False))
    points = augment_float32(Candidates(cache, rows).points)
    dual = to_dual_form(points)
    cells: Ints = np.zeros(len(rows), np.intp)
    distances: Floats = -(points @ dual[0])
    for cell in range(1, CELL_COUNT):
        ends: Floats = distances.clip(0).cumsum(dtype=np.float64)
        to_seed: Floats = -(points @ dual[ends.searchsorted(rng.random() * ends[-1])])
        cells[to_seed < distances] = cell
        np.minimum(distances, to_seed, out=distances)
    members: Floats = (cells == np.arange(CELL_COUNT)[:, None]).astype(np.float32)
    centroids: Floats = members @ points[:, :-2] / members.sum(axis=1, keepdims=True).clip(1)
    return to_dual_form(augment_float32(centroids))
