"""The feature values of an item table, in memory that is proportional to the values that exist.

Shapes: N rows, W dense columns, V values. A column is an index into the service's feature names.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from explorank.data.records import Item, count_packed_features, resolve_extra_features, unpack_features
from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.candidates import ObjectColumn
from explorank.models.model_file import MAX_FEATURES

_ENTRY_DTYPE = np.dtype([("column", "<u2"), ("value", "<f8")])
_MAX_CELLS_PER_VALUE = 4  # a column is stored densely if at least a quarter of the rows have a value
_BLOCK_ROWS = 1 << 14


class _Entries(NamedTuple):
    """Values in coordinate form. Each array has shape (V,)."""

    rows: Ints
    columns: Ints
    values: Floats


@dataclass(eq=False)
class FeatureMatrix:
    """A matrix whose first W columns are an array, and whose other values are listed for each row."""

    dense: Floats  # (N, W), with NaN for a missing value
    sparse: ObjectColumn | None = None  # (N,): the bytes of `_ENTRY_DTYPE` entries, with columns from W on

    @classmethod
    def from_items(cls, items: Sequence[Item], feature_columns: Mapping[str, int]) -> Self:
        """Read the features of records. A value whose name is not in `feature_columns` is omitted."""
        packed = [item.features for item in items]
        extra_rows = [row for row, item in enumerate(items) if item.extra_features]
        if not extra_rows and len(set(map(len, packed))) == 1:
            matrix = cls(unpack_features(packed))
            if matrix.dense.size <= _MAX_CELLS_PER_VALUE * np.count_nonzero(matrix.dense == matrix.dense):
                return matrix
        rows_by_count: dict[int, list[int]] = {}
        for row, blob in enumerate(packed):
            rows_by_count.setdefault(count_packed_features(blob), []).append(row)
        parts = [
            _list_dense_entries(unpack_features([packed[row] for row in rows]), np.array(rows))
            for rows in rows_by_count.values()
        ]
        extras = [resolve_extra_features(items[row], feature_columns) for row in extra_rows]
        parts.append(
            _Entries(
                np.repeat(np.array(extra_rows, np.intp), [len(extra) for extra in extras]),
                np.array([column for extra in extras for column in extra], np.intp),
                np.array([value for extra in extras for value in extra.values()], np.float64),
            )
        )
        return cls._from_entries(len(items), _concatenate_entries(parts))

    @classmethod
    def _from_entries(cls, row_count: int, entries: _Entries, width: int | None = None) -> Self:
        if width is None:
            width = select_dense_width(np.bincount(entries.columns), row_count)
        matrix = cls(np.full((row_count, width), np.nan))
        is_dense = entries.columns < width
        matrix.dense[entries.rows[is_dense], entries.columns[is_dense]] = entries.values[is_dense]
        if not is_dense.all():
            (indices,) = (~is_dense).nonzero()
            indices = indices[np.argsort(entries.rows[indices], kind="stable")]
            packed = np.empty(len(indices), _ENTRY_DTYPE)
            packed["column"] = entries.columns[indices]
            packed["value"] = entries.values[indices]
            rows, starts = np.unique(entries.rows[indices], return_index=True)
            matrix.sparse = sparse = np.full(row_count, b"", object)
            for row, (start, end) in zip(rows.tolist(), pairwise([*starts, len(packed)]), strict=True):
                sparse[row] = packed[start:end].tobytes()
        return matrix

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Ints | slice) -> FeatureMatrix:
        return FeatureMatrix(self.dense[rows], None if self.sparse is None else self.sparse[rows])

    def read_columns(self, rows: Ints | None, columns: Ints | slice) -> Floats:
        """Return the `columns` (a slice must start at 0) of `rows` or of all rows, with NaN where missing."""
        width = self.dense.shape[1]
        if isinstance(columns, slice):
            if columns.stop <= width <= _MAX_CELLS_PER_VALUE * columns.stop:
                return (self.dense if rows is None else self.dense.take(rows, axis=0))[:, columns]
            columns = np.arange(columns.stop)
        if rows is None:
            rows = np.arange(len(self))
        is_dense = columns < width
        if is_dense.all() and width <= _MAX_CELLS_PER_VALUE * len(columns):
            return self.dense.take(rows, axis=0)[:, columns]
        result = np.full((len(rows), len(columns)), np.nan)
        result[:, is_dense] = self.dense[np.ix_(rows, columns[is_dense])]
        if self.sparse is not None and not is_dense.all():
            entries = _list_sparse_entries(self.sparse[rows])
            result_columns = np.full(MAX_FEATURES, -1)
            result_columns[columns] = np.arange(len(columns))
            targets = result_columns[entries.columns]
            is_selected = targets >= 0
            result[entries.rows[is_selected], targets[is_selected]] = entries.values[is_selected]
        return result

    def read_column(self, rows: Ints, column: int) -> Floats:
        """Return one column of `rows`, with NaN where missing."""
        if column < self.dense.shape[1]:
            return self.dense[:, column][rows]
        return self.read_columns(rows, np.array([column]))[:, 0]

    def list_values(self) -> list[dict[int, float]]:
        """Return each row's values by column."""
        values: list[dict[int, float]] = [{} for _ in range(len(self))]
        for row, column, value in zip(*(array.tolist() for array in self._list_entries()), strict=True):
            values[row][column] = value
        return values

    def count_values(self) -> Ints:
        """Return the number of rows that have a value in each column, shape (MAX_FEATURES,)."""
        counts = np.zeros(MAX_FEATURES, np.int64)
        for start in range(0, len(self), _BLOCK_ROWS):
            block = self[start : start + _BLOCK_ROWS]
            counts[: self.dense.shape[1]] += np.count_nonzero(block.dense == block.dense, axis=0)
            if block.sparse is not None:
                counts += np.bincount(_list_sparse_entries(block.sparse).columns, minlength=MAX_FEATURES)
        return counts

    def find_empty_rows(self) -> Mask:
        """Return whether each row has no value."""
        is_empty: Mask = np.asarray(np.isnan(self.dense).all(axis=1))
        return is_empty if self.sparse is None else is_empty & ~self.sparse[:].astype(bool)

    def with_dense_width(self, width: int) -> FeatureMatrix:
        """Return the same values with `width` dense columns. The result may be this matrix."""
        if width == self.dense.shape[1]:
            return self
        shared_width = min(width, self.dense.shape[1])
        matrix = self._from_entries(len(self), self._list_entries(first_column=shared_width), width)
        matrix.dense[:, :shared_width] = self.dense[:, :shared_width]
        return matrix

    def fill_missing(self, rows: Ints, source: FeatureMatrix) -> FeatureMatrix:
        """Return a copy in which the rows of `source` supply the missing values of `rows`."""
        width = max(self.dense.shape[1], source.dense.shape[1])
        is_small = len(self) * width <= _MAX_CELLS_PER_VALUE * (self.dense.size + source.dense.size)
        if is_small and self.sparse is None and source.sparse is None:
            dense = np.full((len(self), width), np.nan)
            dense[rows, : source.dense.shape[1]] = source.dense
            np.copyto(dense[:, : self.dense.shape[1]], self.dense, where=self.dense == self.dense)
            return FeatureMatrix(dense)
        fallback = source._list_entries()
        entries = _concatenate_entries([self._list_entries(), fallback._replace(rows=rows[fallback.rows])])
        _, first_indices = np.unique(entries.rows * MAX_FEATURES + entries.columns, return_index=True)
        return self._from_entries(len(self), _Entries._make(array[first_indices] for array in entries))

    def _list_entries(self, first_column: int = 0) -> _Entries:
        """Return the dense values from `first_column` on, and all sparse values."""
        entries = _list_dense_entries(self.dense[:, first_column:], np.arange(len(self)))
        entries = entries._replace(columns=entries.columns + first_column)
        if self.sparse is None:
            return entries
        return _concatenate_entries([entries, _list_sparse_entries(self.sparse)])


def select_dense_width(value_counts: Ints, row_count: int) -> int:
    """Return the number of leading columns to store densely, given the values in each column."""
    savings = np.cumsum(_MAX_CELLS_PER_VALUE * value_counts - row_count)
    return int(np.r_[0, savings].argmax())


def _list_dense_entries(block: Floats, rows: Ints) -> _Entries:
    indices, columns = (block == block).nonzero()
    return _Entries(rows[indices], columns, block[indices, columns])


def _list_sparse_entries(sparse: ObjectColumn) -> _Entries:
    blobs = sparse.tolist()
    counts = np.fromiter(map(len, blobs), np.intp, len(blobs)) // _ENTRY_DTYPE.itemsize
    packed = np.frombuffer(b"".join(blobs), _ENTRY_DTYPE)
    return _Entries(np.arange(len(blobs)).repeat(counts), packed["column"].astype(np.intp), packed["value"])


def _concatenate_entries(parts: Sequence[_Entries]) -> _Entries:
    return _Entries(*map(np.concatenate, zip(*parts, strict=True)))
