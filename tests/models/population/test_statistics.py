"""Population statistics against a direct count of the same stream."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorank.models import InputError
from explorank.models.keys import hash_ids
from explorank.models.model_file import validate_model_file
from explorank.models.population import PopulationStatistics, encode_delta
from explorank.models.population.snapshot import EMPTY_POPULATION
from explorank.models.population.transitions import MAX_RECENT_ENTRIES, get_targets, get_weights
from tests import learned_fixtures

ITEM_IDS = list("abcdefg")
EMPTY = PopulationStatistics.from_file({**EMPTY_POPULATION, "half_lives": [2, 5, 20, 100, 900]})


def simulate_stream(length):
    """Return the item and the user's earlier items of each choice."""
    rng = np.random.default_rng(0)
    histories = [[], [], []]
    stream = []
    for user, item in zip(rng.integers(3, size=length), rng.choice(ITEM_IDS, length).tolist(), strict=True):
        stream.append((item, list(histories[user])))
        histories[user].append(item)
    return stream


def advance_stream(statistics, stream):
    return statistics.apply_delta(b"".join(encode_delta(*choice) for choice in stream))


def find_slots(statistics):
    return statistics.resolve_slots(np.zeros(len(ITEM_IDS), int), hash_ids(ITEM_IDS))


def assert_statistics_equal(first, second):
    slots = find_slots(first)
    np.testing.assert_array_equal(slots, find_slots(second))
    np.testing.assert_allclose(first.get_item_statistics(slots), second.get_item_statistics(slots), rtol=1e-6)
    for rows in zip(first.list_transition_rows(0, slots), second.list_transition_rows(0, slots), strict=True):
        np.testing.assert_array_equal(*rows)


def test_counts_and_transitions_match_a_direct_count():
    stream = simulate_stream(75)
    statistics = advance_stream(EMPTY, stream)
    slots = find_slots(statistics)
    counts = np.zeros((5, len(ITEM_IDS)))
    after, near = np.zeros((2, len(ITEM_IDS), len(ITEM_IDS)))
    for item, earlier in stream:
        target = ITEM_IDS.index(item)
        counts *= 0.5 ** (1 / np.array([[2], [5], [20], [100], [900]]))
        counts[:, target] += 1
        for lag, source in enumerate(map(ITEM_IDS.index, earlier[::-1][:20])):
            after[source, target] += 1 / (1 + lag)
            near[source, target] += 0.9**lag
    np.testing.assert_allclose(statistics.get_counts(slots), counts)
    rows = statistics.list_transition_rows(0, slots)[1::2]
    for is_near, expected in ((False, after), (True, near + near.T)):
        actual = [np.bincount(get_targets(row), get_weights(row, is_near=is_near))[slots] for row in rows]
        np.testing.assert_allclose(actual, expected, rtol=0.1)  # the quantisation error


@settings(max_examples=20)
@given(st.lists(st.integers(0, 300), max_size=8))
def test_statistics_are_bounded_and_independent_of_grouping_and_checkpoints(boundaries):
    stream = simulate_stream(300)
    grouped = EMPTY
    for start, end in pairwise([0, *sorted(boundaries), 300]):
        grouped = advance_stream(EMPTY.restore_checkpoint(grouped.to_checkpoint()), stream[start:end])
    assert_statistics_equal(grouped, advance_stream(EMPTY, stream))
    assert grouped.position == 300
    assert max(map(len, grouped.recent_entries)) == MAX_RECENT_ENTRIES


def test_advancing_does_not_change_the_earlier_statistics():
    stream = simulate_stream(60)
    earlier = advance_stream(EMPTY, stream[:30])
    advance_stream(earlier, stream[30:])
    assert_statistics_equal(earlier, advance_stream(EMPTY, stream[:30]))


def test_a_truncated_delta_is_rejected():
    with pytest.raises(ValueError, match="malformed at byte 0"):
        EMPTY.apply_delta(encode_delta("a", ["b", "c"])[:-8])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": "not base64"}, "base64"),
        ({"transitions": "AAAAAA=="}, "entries, got 1"),
        ({"ages": [1]}, "numbers, got 1"),
        ({"repeat_rates": [2]}, "from 0 to 1"),
    ],
)
def test_an_inconsistent_snapshot_is_rejected(change, message):
    file = learned_fixtures.make_streaming_model_file()
    with pytest.raises(InputError, match=message):
        validate_model_file(file | {"population": file["population"] | change})
