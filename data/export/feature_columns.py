"""Expands the columns `features`, `extra_features` and `labels` of a table to one column for each feature."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import duckdb
import numpy as np

from explorank.data.database import fetch_rows, normalize_column_name, quote_string
from explorank.data.export.tables import format_feature_key
from explorank.data.item_table import compute_cell_budget
from explorank.data.model_versions import select_model_columns
from explorank.models.labels import CATEGORY_LABEL, ITEM_ID_LABEL, format_indicator, parse_label_feature
from explorank.models.model_file import MAX_FEATURES

LABEL_MAP = """from_json(labels, '"MAP(VARCHAR, JSON)"')"""

_MAX_LABEL_COLUMNS = 256
_COUNT_LABELS = f"""
    SELECT entry.key FROM (SELECT unnest(map_entries({LABEL_MAP})) AS entry FROM counted)
    WHERE json_type(entry.value) IN ('VARCHAR', 'ARRAY')
    GROUP BY ALL ORDER BY count(*) DESC, entry.key LIMIT {MAX_FEATURES}
"""
_COUNT_PACKED_VALUES = """
    SELECT position - 1, count(value)
    FROM (SELECT generate_subscripts(features, 1) AS position, unnest(features) AS value FROM counted)
    GROUP BY position
"""
# Clients can send any number of names, so only the most frequent ones are read.
_COUNT_EXTRA_VALUES = f"""
    SELECT key, count(*) FROM (SELECT unnest(map_keys(extra_features)) AS key FROM counted)
    GROUP BY key ORDER BY key[1] = ':', count(*) DESC, key LIMIT {3 * MAX_FEATURES}
"""


class FeatureColumns(NamedTuple):
    """The SQL expression of each selected feature by name, and the number of features that were omitted."""

    expressions: dict[str, str]
    omitted_count: int


def select_feature_columns(
    table: duckdb.DuckDBPyRelation,
    feature_names: Sequence[str],
    *,
    required_names: Collection[str],
    include_absent: bool,
) -> FeatureColumns:
    """Selects the service's `feature_names`, then the names that only inline items have.

    If nearly all cells would be empty, the rarest features are omitted, except for `required_names`.
    Otherwise `include_absent` selects even those of `feature_names` that no row has.
    """
    packed_counts = dict(fetch_rows(table, "counted", _COUNT_PACKED_VALUES))
    extra_counts = dict(fetch_rows(table, "counted", _COUNT_EXTRA_VALUES))
    indices = {name: index for index, name in enumerate(feature_names)}
    inline_names = [key[1:] for key in extra_counts if key[0] == ":" and key[1:] not in indices]
    expressions = {}
    value_counts = []
    for name in (*feature_names, *inline_names):
        index = indices.get(name, MAX_FEATURES)
        keys = [key for key in map(format_feature_key, (name, index)) if key in extra_counts]
        # An event's own value comes first, before one that was filled in from its item version.
        sources = [f"extra_features[{quote_string(key)}]" for key in keys]
        if index in packed_counts or (include_absent and name in indices and not parse_label_feature(name)):
            sources.append(f"features[{index + 1}]")
        if sources:
            expressions[name] = f"coalesce({', '.join(sources)})"
            value_counts.append(packed_counts.get(index, 0) + sum(extra_counts[key] for key in keys))

    names = list(expressions)
    (row_count,) = table.aggregate("count(*)").fetchall()[0]
    if row_count * len(names) > compute_cell_budget(sum(value_counts)):
        counts = np.array(value_counts)
        columns = select_model_columns(counts, row_count, allow_empty=True)
        frequent_names = {names[column] for column in columns}
        names = [name for name in names if name in frequent_names or name in required_names]
    selected = {name: expressions[name] for name in names[:MAX_FEATURES]}
    return FeatureColumns(selected, len(expressions) - len(selected))


def select_label_columns(
    table: duckdb.DuckDBPyRelation, *, model_features: Collection[str], other_columns: Collection[str]
) -> FeatureColumns:
    """Selects the most frequent labels and those of the model, as lists from the column `LABEL_MAP`.

    A label whose name is one of `other_columns` has the column `NAME=`, which a log reader prefers.
    """
    present = [name for (name,) in fetch_rows(table, "counted", _COUNT_LABELS) if "\0" not in name]
    required = {feature.label for feature in map(parse_label_feature, model_features) if feature}
    required -= {CATEGORY_LABEL, ITEM_ID_LABEL}.difference(present)  # they have reserved columns
    names = sorted(required.union(present[:_MAX_LABEL_COLUMNS]))
    taken_keys = set(map(normalize_column_name, other_columns))
    expressions = {}
    for name in names:
        value = f"labels[{quote_string(name)}]"
        expression = (
            f"CASE json_type({value}) WHEN 'VARCHAR' THEN [{value} ->> '$'] "
            f"""WHEN 'ARRAY' THEN from_json({value}, '["VARCHAR"]')"""
        )
        if name == CATEGORY_LABEL:
            expression += " ELSE list_filter([category], lambda each: each IS NOT NULL)"
        key = normalize_column_name(name)
        expressions[format_indicator(name, "") if key in taken_keys else name] = f"{expression} END"
        taken_keys.add(key)
    return FeatureColumns(expressions, len(set(present).difference(names)))
