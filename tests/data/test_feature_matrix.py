"""The oracle is a list with one dictionary of values for each row."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from explorank.data.catalogue import Catalogue
from explorank.data.feature_matrix import FeatureMatrix
from explorank.data.item_table import ItemTable
from explorank.data.model_versions import select_model_columns
from explorank.data.records import Item, encode_record, pack_features, split_features

COLUMNS = [0, 1, 2, 3, 9, 40, 4095]

row_values = st.dictionaries(st.sampled_from(COLUMNS), st.floats(-1e30, 1e30))


def build_item(values, item_id="a"):
    features, extra_features = split_features(values)
    return Item(item_id, features, extra_features=extra_features)


def build_matrix(rows):
    return FeatureMatrix.from_items([*map(build_item, rows)], {})


def assert_has_rows(matrix, rows):
    assert matrix.list_values() == rows
    assert matrix.find_empty_rows().tolist() == [not row for row in rows]
    for selection, columns in ((np.array(COLUMNS[::-1]), COLUMNS[::-1]), (slice(2), [0, 1])):
        expected = np.reshape([[row.get(c, math.nan) for c in columns] for row in rows], (-1, len(columns)))
        np.testing.assert_array_equal(matrix.read_columns(None, selection), expected)


@given(st.lists(st.tuples(row_values, st.none() | row_values)), st.sampled_from([0, 2, 41]))
def test_fill_missing_prefers_the_rows_own_values(pairs, width):
    matrix = build_matrix([own for own, _ in pairs]).with_dense_width(width)
    rows = np.flatnonzero([fallback is not None for _, fallback in pairs])
    filled = matrix.fill_missing(rows, build_matrix([pairs[row][1] for row in rows]))
    assert_has_rows(filled, [(fallback or {}) | own for own, fallback in pairs])
    assert_has_rows(matrix, [own for own, _ in pairs])


@given(st.lists(st.dictionaries(st.sampled_from("abcdefghijkl"), st.none() | row_values), max_size=12))
def test_catalogue_keeps_every_version_and_counts_the_available_values(batches):
    catalogue = Catalogue()
    stored = []
    current = {}
    for batch in batches:
        items = [build_item(values, item_id) for item_id, values in batch.items() if values is not None]
        table = ItemTable.from_items(items, range(len(stored) + 1, len(stored) + len(items) + 1))
        catalogue.add_items(table, [item_id for item_id, values in batch.items() if values is None])
        stored += items
        current |= batch
        expected_counts = [sum(column in (row or ()) for row in current.values()) for column in COLUMNS]
        assert catalogue.count_feature_values()[COLUMNS].tolist() == expected_counts
    assert catalogue.get_items(range(1, len(stored) + 2)) == [*stored, Item("")]


def test_wide_first_item_does_not_widen_later_rows():
    catalogue = Catalogue()
    catalogue.add_items(ItemTable.from_items([Item("wide", pack_features([1.0] * 4000))], [1]))
    items = [build_item({0: 1.0, 4001: 2.0}, str(index)) for index in range(1000)]
    catalogue.add_items(ItemTable.from_items(items, range(2, 1002)))
    assert catalogue.table.features.dense.shape[1] == 1
    assert len(encode_record(items[-1])) < 40


def test_model_omits_rare_features_only_if_they_would_dominate_its_memory():
    assert len(select_model_columns(np.array([50] * 5 + [2] * 3000), item_count=50)) == 3005
    assert len(select_model_columns(np.array([20_000] * 5 + [2] * 20), item_count=20_000)) == 25
    value_counts = np.array([2] * 3000 + [0, 20_000, 300])
    assert select_model_columns(value_counts, item_count=20_000).tolist() == [3001, 3002]
