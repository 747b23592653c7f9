import random

import pytest

from explorank.service.engine.list_prefix import extend_sequence


def test_extensions_of_any_earlier_result_leave_all_results_unchanged():
    rng = random.Random(0)
    results = [([], [])]
    for _ in range(60):
        earlier, expected = rng.choice(results[-2:])
        later = [rng.random() for _ in range(rng.randrange(100))]
        results.append((extend_sequence(earlier, later), expected + later))
    assert len(results[-1][1]) > 1000
    for actual, expected in results[2:]:
        assert (len(actual), [*actual], actual[5:]) == (len(expected), expected, expected[5:])
        assert actual[-1] == expected[-1]
        with pytest.raises(IndexError):
            actual[len(expected)]
