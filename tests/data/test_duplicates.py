import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from explorank.data.duplicates import (
    DuplicateKind,
    build_late_rating,
    classify_duplicate,
    merge_duplicate_rows,
)
from explorank.data.records import Event, decode_event_id, encode_event_id

KEY = encode_event_id("order")


@pytest.mark.parametrize(
    ("item_id", "rating", "stored", "expected"),
    [
        ("a", 5, Event(KEY, "a", 0, 5.0), DuplicateKind.REPEAT),
        ("a", None, Event(KEY, "a", 0, 5), DuplicateKind.REPEAT),
        ("a", None, Event(KEY, "a", 0, None), DuplicateKind.REPEAT),
        ("a", 0, Event(KEY, "a", 0, None), DuplicateKind.LATE_RATING),
        ("a", 4, Event(KEY, "a", 0, 0), DuplicateKind.RATING_CONFLICT),
        ("b", 5, Event(KEY, "a", 0, None), DuplicateKind.ITEM_CONFLICT),
        ("a", 5, Event(KEY, "", 0, None), DuplicateKind.DELETED),
        ("a", 5, None, DuplicateKind.DELETED),
    ],
)
def test_duplicate_is_classified_by_item_and_rating(item_id, rating, stored, expected):
    assert classify_duplicate(Event(KEY, item_id, 9, rating), stored) is expected


@pytest.mark.parametrize(
    ("time", "rated_at", "expected"), [(200, 300, 300), (200, None, 200), (100, None, 999)]
)
def test_late_rating_time_is_rated_at_then_timestamp_then_default(time, rated_at, expected):
    choice = Event(KEY, "a", 100, None, item_version=7, decision=3)
    late = build_late_rating(Event(KEY, "a", time, 5, rated_at=rated_at), choice, default_time=999)
    assert late == Event(late.key, "a", 100, 5, item_version=7, decision=3, rated_at=expected)
    assert late.key != KEY
    assert decode_event_id(late.key) == "order"


ROWS = st.tuples(
    st.integers(0, 3),
    st.sampled_from([0, 0, 0, 1]),
    st.sampled_from([None, 1, 2]),
    st.integers(0, 2),
    st.sampled_from([None, 5]),
)


@given(st.lists(ROWS, min_size=1, max_size=12))
def test_vectorised_rule_matches_the_rule_for_single_events(rows):
    rows = [(*row[:4], None if row[2] is None else row[4]) for row in rows]
    choices = {}
    conflicts = []
    for event_id, item, rating, time, rated_at in rows:
        event = Event(KEY, str(item), time, rating, rated_at=rated_at)
        choice = choices.setdefault(event_id, event)
        kind = classify_duplicate(event, choice)
        conflicts.append(kind not in (DuplicateKind.REPEAT, DuplicateKind.LATE_RATING))
        if kind is DuplicateKind.LATE_RATING:
            choices[event_id] = build_late_rating(event, choice, default_time=choice.time)

    _, items, ratings, times, rated_at = np.array(rows, np.float64).T
    event_index = np.array([list(choices).index(row[0]) for row in rows])
    merged = merge_duplicate_rows(event_index, items=items, ratings=ratings, times=times, rated_at=rated_at)
    assert merged.conflicts.any() == any(conflicts)
    if any(conflicts):
        assert merged.conflicts.argmax() == conflicts.index(True)
    else:
        expected = np.array([(c.time, c.rating, c.rated_at) for c in choices.values()], np.float64)
        np.testing.assert_array_equal(
            np.c_[times[merged.first_rows], merged.ratings, merged.rated_at], expected
        )
