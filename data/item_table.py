"""Items in columnar form, and their conversion to the `Candidates` of a model."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from explorank.data.feature_matrix import FeatureMatrix
from explorank.data.label_matrix import LabelMatrix
from explorank.data.memory import Memory
from explorank.data.records import Item
from explorank.models.arrays import Floats, Ints
from explorank.models.candidates import Candidates, ItemCache, ObjectColumn
from explorank.models.errors import InputError
from explorank.models.keys import hash_id
from explorank.models.labels import FeatureEncoder, parse_label_feature
from explorank.models.model import Model

LABEL_VALUE_WEIGHT = 4  # in a cell budget, a label's value counts as this many numbers

_MAX_RETAINED_VALUES = 100_000  # feature values, for each model
_MAX_FREE_CELLS = 1 << 18
_MAX_CELLS_PER_VALUE = 16


class TableStorage(NamedTuple):
    """The memory for values that models derive from a table, which may grow to `capacity` rows."""

    memory: Memory
    generation: str  # tables with the same one have the same rows
    capacity: int  # a multiple of 64, which aligns the columns

    def allocate_columns(self, owner: str, name: str, samples: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Return columns whose rows are like those of `samples`. They are zero until any process writes."""
        sizes = [self.capacity * sample.itemsize * prod(sample.shape[1:]) for sample in samples]
        buffer = self.memory.get_buffer(f"{self.generation}/{sum(sizes)}/{owner}/{name}", sum(sizes))
        return [
            buffer[end - size : end].view(sample.dtype).reshape(self.capacity, *sample.shape[1:])
            for sample, size, end in zip(samples, sizes, accumulate(sizes), strict=True)
        ]


@dataclass(eq=False)
class ItemTable:
    """One row for each item version. A missing value is NaN or None."""

    ids: ObjectColumn
    keys: Ints
    versions: Ints  # 0 for an item that was not in the catalogue
    features: FeatureMatrix
    prior_means: Floats
    markets: ObjectColumn  # tuples of names
    categories: ObjectColumn
    labels: LabelMatrix
    storage: TableStorage | None = None  # of a catalogue's table

    @classmethod
    def from_items(
        cls,
        items: Sequence[Item],
        versions: Sequence[int] | None = None,
        feature_columns: Mapping[str, int] = MappingProxyType({}),
    ) -> Self:
        """Convert records to columns. `feature_columns` resolves the names in inline items."""
        ids = [item.item_id for item in items]
        row_count = len(items)
        return cls(
            ids=_to_object_array(ids, row_count),
            keys=np.fromiter(map(hash_id, ids), np.uint64, row_count),
            versions=np.zeros(row_count, np.int64) if versions is None else np.array(versions, np.int64),
            features=FeatureMatrix.from_items(items, feature_columns),
            prior_means=np.array([item.prior_mean for item in items], np.float64),
            markets=_to_object_array((item.markets or None for item in items), row_count),
            categories=_to_object_array((item.category for item in items), row_count),
            labels=LabelMatrix.from_items(items),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def take_rows(self, rows: Ints) -> ItemTable:
        """Return a copy of `rows`."""
        return ItemTable(
            ids=self.ids[rows],
            keys=self.keys[rows],
            versions=self.versions[rows],
            features=self.features[rows],
            prior_means=self.prior_means[rows],
            markets=self.markets[rows],
            categories=self.categories[rows],
            labels=self.labels.take_rows(rows),
        )

    def fill_missing(self, rows: Ints, source: ItemTable) -> None:
        """Fill the missing values of `rows` from the rows of `source`, and copy its versions."""
        self.features = self.features.fill_missing(rows, source.features)
        self.labels = self.labels.fill_missing(rows, source.labels)
        self.versions[rows] = source.versions
        prior_means = self.prior_means[rows]
        self.prior_means[rows] = np.where(np.isnan(prior_means), source.prior_means, prior_means)
        self.markets = _fill_missing_objects(self.markets[:], rows, source.markets[:])
        self.categories = _fill_missing_objects(self.categories[:], rows, source.categories[:])


class ItemSelection(NamedTuple):
    """Rows of a catalogue's table, or of a temporary table that was built for one request."""

    table: ItemTable
    rows: Ints
    is_catalogue: bool = False

    @classmethod
    def from_table(cls, table: ItemTable) -> Self:
        """Select all rows of a temporary table."""
        return cls(table, np.arange(len(table)))


class TableEncoder:
    """Reads the features `names` from item tables. A stored number overrides a label's feature."""

    def __init__(self, names: Sequence[str], feature_columns: Mapping[str, int]) -> None:
        if unknown := [
            name for name in names if name not in feature_columns and not parse_label_feature(name)
        ]:
            raise InputError(f"the model has the feature {unknown[0]!r}, which is not a feature of any item")
        self.numeric_names = [name for name in names if name in feature_columns]
        self.columns: Ints = np.array([feature_columns[name] for name in self.numeric_names], np.intp)
        self._is_numeric = np.array([name in feature_columns for name in names], bool)
        self._encoder = FeatureEncoder(names)

    @property
    def has_labels(self) -> bool:
        """Whether any feature encodes a label."""
        return bool(len(self._encoder.label_columns))

    def read_features(self, table: ItemTable, rows: Ints | None) -> Floats:
        """Return the features (N, len(names)) of `rows` or of all rows, with NaN for a missing value."""
        numbers = table.features.read_columns(rows, self.columns)
        if not self.has_labels:
            return numbers
        entries = table.labels.entries if rows is None else table.labels.entries.take_rows(rows)
        features = np.full((len(numbers), len(self._is_numeric)), np.nan)
        features[:, self._encoder.label_columns] = self._encoder.encode_labels(entries, len(numbers))
        self._encoder.fill_id_features(features, table.keys if rows is None else table.keys[rows])
        features[:, self._is_numeric] = np.where(np.isnan(numbers), features[:, self._is_numeric], numbers)
        return features


class ItemScaler:
    """Converts selected items to the `Candidates` of one model, and caches the result for catalogue rows.

    `feature_columns` maps each of the service's feature names to its column in an `ItemTable`. Scalers with
    the same `model_key` must have equal models, and share their cache through the table's memory.
    """

    def __init__(self, model: Model, feature_columns: Mapping[str, int], model_key: str = "") -> None:
        self._model = model
        self.encoder = TableEncoder(model.features, feature_columns)
        columns_key = hash_id(repr([feature_columns.get(name) for name in model.features]))
        self._cache_key = f"{model_key or secrets.token_hex(8)}/{columns_key:x}"
        self._catalogue_cache: ItemCache | None = None
        self._retained: Candidates | None = None

    def to_candidates(self, selection: ItemSelection, market: str | None = None) -> Candidates:
        """Return the selected items, with their prior means in `market` or else in their own markets."""
        cache = self._catalogue_cache
        if cache is None or cache.table is not selection.table:
            encoder = self.encoder
            storage = selection.table.storage
            cache = ItemCache(
                self._model,
                selection.table,
                encoder.columns,
                cache_points=self._can_cache_points(selection),
                read_features=partial(encoder.read_features, selection.table) if encoder.has_labels else None,
                allocate_columns=partial(storage.allocate_columns, self._cache_key) if storage else None,
            )
            if selection.is_catalogue:
                self._catalogue_cache = cache
        return cache.select(selection.rows, market)

    def reuse_candidates(self, selection: ItemSelection, market: str | None) -> Candidates:
        """Like `to_candidates`, but return the previous result if `selection` has the same `rows` array.

        The catalogue returns one array for a market until it changes, so successive rankings of that market
        share the arrays that `Candidates` computes.
        """
        retained = self._retained
        if retained is not None and retained.rows is selection.rows and retained.market == market:
            return retained
        candidates = self.to_candidates(selection, market)
        if selection.is_catalogue and len(selection.rows) * len(self._model.features) <= _MAX_RETAINED_VALUES:
            self._retained = candidates
        return candidates

    def _can_cache_points(self, selection: ItemSelection) -> bool:
        """Return False if the table's rows lack most of the model's features."""
        table = selection.table
        cell_count = len(table) * len(self._model.features)
        label_value_count = LABEL_VALUE_WEIGHT * len(table.labels.entries.rows)
        return (
            cell_count <= compute_cell_budget(label_value_count)
            or cell_count <= table.features.dense.size
            or cell_count <= compute_cell_budget(int(table.features.count_values().sum()) + label_value_count)
        )


def compute_cell_budget[Count: (int, Ints)](value_count: Count) -> Count:
    """Return the largest size, rows × features, of a dense array that may represent `value_count` values."""
    return _MAX_FREE_CELLS + _MAX_CELLS_PER_VALUE * value_count


def _fill_missing_objects(column: NDArray[Any], rows: Ints, fallback: NDArray[Any]) -> NDArray[Any]:
    own: NDArray[Any] = column[rows]
    merged: NDArray[Any] = np.where(own.astype(bool), own, fallback)
    column[rows] = merged
    return column


def _to_object_array(values: Iterable[object], count: int) -> NDArray[Any]:
    return np.fromiter(values, object, count)
