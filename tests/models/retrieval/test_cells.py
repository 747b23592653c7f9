import numpy as np

from explorank.models.candidates import ItemArrays, ItemCache
from explorank.models.model import Model
from explorank.models.retrieval.cells import find_cells


def test_cells_separate_clusters_and_do_not_depend_on_the_process_or_on_appended_rows():
    rng = np.random.default_rng(0)
    clusters = rng.integers(20, size=8500)
    features = rng.normal(size=(20, 16))[clusters] + 0.1 * rng.normal(size=(8500, 16))

    def compute_cells(row_count):
        keys = np.arange(row_count, dtype=np.uint64)
        cache = ItemCache(Model(), ItemArrays(keys, keys, features[:row_count]))
        return find_cells(cache.select(np.arange(row_count)), slice(None))

    cells = compute_cells(8500)
    assert len(set(zip(cells, clusters, strict=True))) == len(set(cells))
    assert compute_cells(8200).tolist() == cells[:8200].tolist()
