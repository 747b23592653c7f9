import numpy as np
import pytest

from explorank.models.keys import KeySet, find_key_indices


@pytest.mark.parametrize("bit_count", [14, 64])
@pytest.mark.parametrize(("known_count", "query_count"), [(0, 5000), (50, 100), (50, 5000), (4500, 5000)])
def test_lookups_match_a_dictionary(bit_count, known_count, query_count):
    rng = np.random.default_rng(0)
    universe = np.unique(rng.integers(2**bit_count, size=9000, dtype=np.uint64))
    universe = np.concatenate([universe, universe[:500] ^ np.uint64(1 << 63)])  # equal low bits
    known = np.sort(rng.choice(universe, known_count, replace=False))
    keys = rng.choice(universe, query_count)
    index_by_key = {key: index for index, key in enumerate(known.tolist())}
    expected = [index_by_key.get(key, known_count) for key in keys.tolist()]
    assert find_key_indices(known, keys).tolist() == expected
    union = KeySet(rng.permutation(known[: known_count * 2 // 3])).union(KeySet(known[known_count // 3 :]))
    assert union.find_members(keys).tolist() == [index < known_count for index in expected]
