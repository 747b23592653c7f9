import numpy as np
import pytest

from explorank.models.population.transitions import pack_entries, score_sparse_transitions, score_transitions

SLOT_COUNT = 30


@pytest.mark.parametrize("seed", range(10))
def test_sparse_scores_equal_those_of_each_choice_alone(seed):
    """The inputs have empty rows, choices without sources, and repeated targets."""
    rng = np.random.default_rng(seed)
    source_counts = rng.integers(6, size=7)
    targets = rng.integers(SLOT_COUNT, size=(len(source_counts), 12))
    variants = [(False, rng.random((7, 1))), (True, rng.random((7, 3))), (False, rng.random((7, 8)))]
    rows_by_choice = [
        [
            pack_entries(rng.integers(SLOT_COUNT, size=length), *rng.exponential(size=(2, length)))
            for length in rng.choice([0, 0, 3, 40], size=2 * source_count)
        ]
        for source_count in source_counts
    ]
    actual = score_sparse_transitions(
        [row for rows in rows_by_choice for row in rows],
        variants,
        is_source=np.arange(5) < source_counts[:, None],
        targets=targets,
        slot_count=SLOT_COUNT,
    )
    assert actual.any()
    for choice, rows in enumerate(rows_by_choice):
        weights = [(is_near, values[choice]) for is_near, values in variants]
        expected = score_transitions(rows, weights, targets[choice], SLOT_COUNT) if rows else 0
        np.testing.assert_allclose(actual[choice], expected, atol=1e-5)
