import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from explorank.data.decisions import pack_versions, unpack_versions
from explorank.data.records import (
    Event,
    Item,
    decode_event_id,
    decode_events,
    decode_item,
    encode_event_id,
    encode_record,
    pack_features,
    read_event_key,
    unpack_features,
)

_values = st.floats(-1e30, 1e30) | st.integers(-(10**9), 10**9).map(lambda n: n / 100) | st.just(math.nan)


def test_format_1_has_these_bytes():
    """The expected bytes follow the MessagePack specification and `docs/storage.md`."""
    event = bytes.fromhex("96 c402 0065 a161 cd03e8 05 07 c405 983a0000 00")
    assert decode_events([event]) == [Event(b"\x00e", "a", 1000, 5, 7, pack_features([1.5], compact=True))]
    assert encode_record(decode_events([event])[0]) == event
    item = bytes.fromhex("93 a161 c408 000000000000f83f 91 a16d")
    assert decode_item(item) == Item("a", pack_features([1.5]), ("m",))


@given(st.text(min_size=1, max_size=512) | st.uuids().map(str) | st.uuids().map(lambda id: id.hex.upper()))
def test_event_id_round_trips(event_id):
    assert (
        decode_event_id(read_event_key(encode_record(Event(encode_event_id(event_id), "a", 0, None))))
        == event_id
    )


@given(st.lists(st.tuples(st.lists(_values, max_size=5), st.booleans()), min_size=1))
def test_features_round_trip_exactly(rows):
    features = unpack_features([pack_features(*row) for row in rows], feature_count=5)
    np.testing.assert_array_equal(features, [values + [math.nan] * (5 - len(values)) for values, _ in rows])


@given(st.lists(st.integers(0, 2**53)))
def test_candidate_versions_round_trip(versions):
    assert unpack_versions(pack_versions(np.array(versions, np.int64))).tolist() == versions


def test_consecutive_versions_compress_to_a_few_kilobytes():
    assert len(pack_versions(np.arange(100_000) + 10**9)) < 8000
