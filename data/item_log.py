"""The catalogue's rows and their removals, in append-only columns that several processes can read."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from explorank.data.feature_matrix import FeatureMatrix, select_dense_width
from explorank.data.item_table import ItemTable, TableStorage
from explorank.data.label_matrix import LabelMatrix
from explorank.data.memory import ColumnSet, Extent, Memory
from explorank.models.arrays import Ints, Mask
from explorank.models.labels import LabelEntries

_BLOCK_ROWS = 1 << 14
_MIN_ROW_CAPACITY = 1024
_MIN_ROWS_TO_COMPACT = 1024
_EMPTY_RECORD_SIZE = len(msgspec.msgpack.encode(b""))

_STRINGS = msgspec.msgpack.Decoder(list[str | None])
_STRING_TUPLES = msgspec.msgpack.Decoder(list[tuple[str, ...] | None])
_BLOBS = msgspec.msgpack.Decoder(list[bytes])


class LogLayout(msgspec.Struct, frozen=True):
    """One state of an `ItemLog`. Within a generation, each state extends the earlier ones."""

    generation: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    version: int = 0  # of the latest change
    extents: dict[str, Extent] = {}
    dense_width: int = 0
    width_expiry: int = 0  # the row count beyond which `dense_width` is selected again


class ItemLog:
    """An immutable view of the columns that `layout` describes.

    Use the lock of `memory` to open a log or to derive one, and append only to the latest state.
    """

    def __init__(self, memory: Memory, layout: LogLayout) -> None:
        self.memory = memory
        self.layout = layout
        self._columns = columns = ColumnSet(memory, layout.extents)
        self.removed_rows: Ints = columns.read_array("removed_rows", np.int64)  # replaced or deleted
        self.search_texts = columns.read_records("search_texts", _STRINGS)
        keys = columns.read_array("keys", np.uint64)
        self.capacity = max(1 << len(keys).bit_length(), _MIN_ROW_CAPACITY)
        has_sparse = len(columns.read_array("sparse", np.uint8)) > _EMPTY_RECORD_SIZE * len(keys)
        self.table = ItemTable(
            ids=columns.read_records("ids", _STRINGS),
            keys=keys,
            versions=columns.read_array("versions", np.int64),
            features=FeatureMatrix(
                columns.read_array("dense", np.float64).reshape(len(keys), layout.dense_width),
                columns.read_records("sparse", _BLOBS) if has_sparse else None,
            ),
            prior_means=columns.read_array("prior_means", np.float64),
            markets=columns.read_records("markets", _STRING_TUPLES),
            categories=columns.read_records("categories", _STRINGS),
            labels=LabelMatrix(
                LabelEntries(
                    columns.read_array("label_rows", np.int32),
                    columns.read_array("label_keys", np.uint32),
                    columns.read_array("value_keys", np.uint64),
                ),
                columns.read_records("labels", _BLOBS),
            ),
            storage=TableStorage(memory, layout.generation, self.capacity),
        )

    def append_changes(
        self, items: ItemTable, removed_rows: Ints, *, version: int = 0, search_texts: Sequence[str] = ()
    ) -> ItemLog:
        """Return the log with the rows of `items`, and with `removed_rows`, which may be among those."""
        columns = ColumnSet(self.memory, self.layout.extents)
        start = len(self.table)
        row_count = start + len(items)
        width = self.layout.dense_width
        width_expiry = self.layout.width_expiry
        if row_count > width_expiry:
            value_counts = self.table.features.count_values() + items.features.count_values()
            width = select_dense_width(value_counts, row_count)
            width_expiry = row_count + row_count // 4 + 16
        if width != self.layout.dense_width:
            columns.remove_column("dense")
            columns.remove_column("sparse")
            for block in split_range(0, start):
                _append_features(columns, self.table.features[block], width)
        _append_features(columns, items.features, width)
        entries = items.labels.entries
        arrays: dict[str, NDArray[Any]] = {
            "removed_rows": removed_rows.astype(np.int64),
            "keys": items.keys,
            "versions": items.versions,
            "prior_means": items.prior_means,
            "label_rows": entries.rows + start,
            "label_keys": entries.label_keys,
            "value_keys": entries.value_keys,
        }
        for name, array in arrays.items():
            columns.append_array(name, array)
        for name, column in {
            "ids": items.ids,
            "markets": items.markets,
            "categories": items.categories,
            "labels": items.labels.records,
        }.items():
            columns.append_records(name, column.tolist())
        columns.append_records("search_texts", search_texts or [""] * len(items))
        layout = LogLayout(self.layout.generation, version, columns.extents, width, width_expiry)
        return ItemLog(self.memory, layout)

    def drop_removed_rows(self) -> ItemLog:
        """Return a new generation without the removed rows if they are most rows, and otherwise this log."""
        if 2 * len(self.removed_rows) < len(self.table) + _MIN_ROWS_TO_COMPACT:
            return self
        is_kept: Mask = np.ones(len(self.table), bool)
        is_kept[self.removed_rows] = False
        (rows,) = is_kept.nonzero()
        version = self.layout.version
        log = ItemLog(self.memory, LogLayout(version=version))
        for block in split_range(0, len(rows)):
            items = self.table.take_rows(rows[block])
            search_texts = self.search_texts[rows[block]].tolist()
            log = log.append_changes(items, rows[:0], version=version, search_texts=search_texts)
        return log


def split_range(start: int, end: int) -> Iterator[slice]:
    """Yield a range of rows in blocks that are small enough to decode or to copy."""
    for first in range(start, end, _BLOCK_ROWS):
        yield slice(first, min(first + _BLOCK_ROWS, end))


def _append_features(columns: ColumnSet, features: FeatureMatrix, width: int) -> None:
    features = features.with_dense_width(width)
    columns.append_array("dense", features.dense)
    sparse = [b""] * len(features) if features.sparse is None else features.sparse.tolist()
    columns.append_records("sparse", sparse)
