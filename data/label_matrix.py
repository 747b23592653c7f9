"""The labels of an item table in flat arrays, and the features that a derived model takes from them.

Shapes: N rows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from explorank.data.records import Item, Labels
from explorank.models.arrays import Ints, Mask
from explorank.models.candidates import ObjectColumn
from explorank.models.labels import (
    CATEGORY_LABEL,
    DEFAULT_MAX_INDICATORS,
    FeatureValue,
    LabelEntries,
    format_indicator,
    hash_label,
    is_identifier,
    list_hashed_features,
    list_strings,
)

MARKET_LABEL = "=market"  # has the entries of an item's markets; no label can have this name

_MAX_INDICATORS = 256  # for one label
_INDICATOR_CELLS = 1 << 16  # items × indicators that one label may have beyond the default number

_encode_labels = msgspec.msgpack.Encoder().encode
_decode_labels = msgspec.msgpack.Decoder(Labels).decode


@dataclass(eq=False)
class LabelMatrix:
    """The keys of each row's strings, including its category and markets, and the record of its labels."""

    entries: LabelEntries
    records: ObjectColumn  # (N,): the `Item.labels` in MessagePack, or no bytes

    @classmethod
    def from_items(cls, items: Sequence[Item]) -> Self:
        """Read the labels, the categories and the markets of records."""
        values = [_add_category(item.labels, item.category) for item in items]
        for row, item in enumerate(items):
            if item.markets:
                values[row] = {**(values[row] or {}), MARKET_LABEL: list(item.markets)}
        records = (_encode_labels(item.labels) if item.labels else b"" for item in items)
        return cls(LabelEntries.from_values(values), np.fromiter(records, object, len(items)))

    def take_rows(self, rows: Ints) -> LabelMatrix:
        """Return a copy of `rows`."""
        return LabelMatrix(self.entries.take_rows(rows), self.records[rows])

    def fill_missing(self, rows: Ints, source: LabelMatrix) -> LabelMatrix:
        """Return a copy in which `source` supplies the entries, but not the records, that `rows` lack."""
        return LabelMatrix(self.entries.fill_missing(rows, source.entries), self.records)

    def read_labels(self, row: int) -> Labels | None:
        """Return the row's `Item.labels`."""
        record = self.records[row]
        return _decode_labels(record) if record else None

    def find_empty_records(self, rows: Ints) -> Mask:
        """Return whether each of `rows` has no `Item.labels`."""
        is_empty: Mask = ~self.records[rows].astype(bool)
        return is_empty

    def find_value(self, name: str) -> FeatureValue:
        """Return the value of the label `name` in the last row that has it, or None."""
        entries = self.entries
        rows = entries.rows[entries.label_keys == hash_label(name)]
        return (self.read_labels(rows[-1]) or {}).get(name) if len(rows) else None

    def list_features(
        self, label_names: Iterable[str], *, rows: Ints, categories: ObjectColumn
    ) -> list[tuple[int, list[str]]]:
        """Return each label's number of values in `rows`, and its features. `categories` has shape (N,)."""
        max_indicators = np.clip(
            _INDICATOR_CELLS // max(len(rows), 1), DEFAULT_MAX_INDICATORS, _MAX_INDICATORS
        )
        entries = self.entries.take_rows(rows)
        order = entries.label_keys.argsort()
        sorted_keys = entries.label_keys[order]
        result = []
        for name in sorted({*label_names, CATEGORY_LABEL}):
            key = np.uint32(hash_label(name))
            indices = order[sorted_keys.searchsorted(key) : sorted_keys.searchsorted(key, "right")]
            value_keys = entries.value_keys[indices]
            distinct_keys = np.unique(value_keys)
            if is_identifier(distinct_count=len(distinct_keys), value_count=len(indices)):
                continue
            if len(distinct_keys) > max_indicators:
                result.append((len(indices), list_hashed_features(name)))
                continue
            example_rows = np.empty(len(distinct_keys), np.intp)
            example_rows[distinct_keys.searchsorted(value_keys)] = rows[entries.rows[indices]]
            examples = [
                _add_category(self.read_labels(row), categories[row]) for row in example_rows.tolist()
            ]
            values = {value for labels in examples if labels for value in list_strings(labels.get(name))}
            result.append((len(indices), [format_indicator(name, value) for value in sorted(values)]))
        return result


def _add_category(labels: Labels | None, category: str | None) -> Labels | None:
    """A label named `category` takes precedence over the field."""
    if category is None or (labels and isinstance(labels.get(CATEGORY_LABEL), str | list)):
        return labels
    return {**(labels or {}), CATEGORY_LABEL: category}
