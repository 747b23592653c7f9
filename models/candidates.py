"""Items as a model reads them: the candidates of a ranking, and the choices of a history.

Shapes: N items, T choices, d features.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.keys import KeySet, find_key_indices, hash_ids
from explorank.models.labels import FeatureValues
from explorank.models.linalg import augment_float32
from explorank.models.model import Model
from explorank.models.priors import PriorTable, build_prior_table

_BLOCK_ROWS = 8192  # rows whose features are copied at a time, which bounds the memory of a request
_BLOCK_VALUES = 1 << 21  # rows × features, which makes the blocks of a wide model shorter
# Up to both limits, the overhead of scaling features exceeds its arithmetic, so float64 points are cached.
_MAX_CACHED_FEATURES = 8
_MAX_CACHED_ROWS = 1000

# Computes arrays with one row for each candidate. The result must not depend on the market.
type DeriveColumns = Callable[[Candidates], Sequence[NDArray[Any]]]
# Returns arrays for a name, zero at first, with rows like those of the given arrays and room for every row.
type AllocateColumns = Callable[[str, Sequence[NDArray[Any]]], list[NDArray[Any]]]


class ObjectColumn(Protocol):
    """An array of objects, or a column that decodes the indexed rows to one."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Any: ...

    def tolist(self) -> Any:
        """Return all values as a list."""


class FeatureReader(Protocol):
    """Features that are not stored as one array."""

    def read_columns(self, rows: Ints | None, columns: Ints | slice) -> Floats:
        """Return the `columns` of `rows`, or of all rows, with NaN for a missing value."""


class ItemColumns(Protocol):
    """A table with one row for each item. Columns are read on demand, so rows may be appended meanwhile."""

    @property
    def ids(self) -> ObjectColumn: ...

    @property
    def keys(self) -> NDArray[Any]:
        """Sortable values that are equal for the same item, usually `hash_id` of each id."""

    @property
    def features(self) -> Floats | FeatureReader:
        """NaN marks a missing value. Columns beyond the array's width are missing too."""

    @property
    def prior_means(self) -> Floats | None:
        """Each item's own prior mean, or NaN."""

    @property
    def markets(self) -> ObjectColumn | None:
        """Each item's sequence of market names, or None."""

    @property
    def categories(self) -> ObjectColumn | None:
        """Each item's category, or None."""


class ItemArrays(NamedTuple):
    """`ItemColumns` from plain arrays."""

    ids: NDArray[Any]
    keys: NDArray[Any]
    features: Floats
    prior_means: Floats | None = None
    markets: NDArray[Any] | None = None
    categories: NDArray[Any] | None = None


class SampleWeights(NamedTuple):
    """Marks candidates as a sample of `total_count`. A weighted sum over them estimates the sum over all."""

    weights: Floats  # (N,), positive
    total_count: int


class ItemCache:
    """Values that one model derives from a table's rows. A row is computed on first use.

    `columns` are the indices of the model's features in `table.features`; None means all columns of an array.
    Without `cache_points`, no array of rows × features is kept, and predictions use float64.
    `read_features` replaces the method of that name, for features that are computed from other columns.
    With `allocate_columns`, other processes may fill the same arrays, which may be longer than the table.
    """

    def __init__(
        self,
        model: Model,
        table: ItemColumns,
        columns: Ints | None = None,
        *,
        cache_points: bool = True,
        read_features: Callable[[Ints | None], Floats] | None = None,
        allocate_columns: AllocateColumns | None = None,
    ) -> None:
        self.model = model
        self.table = table
        self.block_rows = min(_BLOCK_ROWS, _BLOCK_VALUES // max(len(model.features), 1))
        self._cache_points = cache_points
        self._read_features = read_features
        self._allocate_columns = allocate_columns
        self._columns: Ints | slice = slice(None)
        self._min_column_count = 0
        if columns is not None:
            is_prefix = (columns == np.arange(len(columns))).all()
            self._columns = slice(len(columns)) if is_prefix else columns
            self._min_column_count = int(columns.max(initial=-1)) + 1
        self._entries: dict[str, tuple[Mask, list[NDArray[Any]]]] = {}

    def select(self, rows: Ints, market: str | None = None) -> Candidates:
        """Return `rows` as candidates in `market`, or else in their own markets."""
        return Candidates(self, rows, market, allow_float32=self._cache_points)

    def read_features(self, rows: Ints | None) -> Floats:
        """Return the model's features (N, d) of `rows`, or of all rows, with NaN for a missing value."""
        if self._read_features:
            return self._read_features(rows)
        features = self.table.features
        if not isinstance(features, np.ndarray):
            return features.read_columns(rows, self._columns)
        if rows is not None:
            features = features.take(rows, axis=0)
        if (missing_count := self._min_column_count - features.shape[1]) > 0:
            features = np.concatenate([features, np.full((len(features), missing_count), np.nan)], axis=1)
        return features[:, self._columns]

    def get_columns(self, name: str, derive: DeriveColumns, rows: Ints) -> Sequence[NDArray[Any]]:
        """Return the whole-table arrays cached as `name`, after deriving any of `rows` that they lack."""
        entry = self._entries.get(name)
        if len(rows) > _BLOCK_ROWS:
            # A complete column is much faster to check, so a request for most rows derives all.
            row_count = len(self.table.ids)
            if entry is not None and entry[0][:row_count].all():
                return entry[1]
            if 2 * len(rows) > row_count:
                rows = np.arange(row_count)
        if entry is not None and b"\0" not in entry[0].take(rows).tobytes():  # `all`, without its overhead
            return entry[1]
        missing = rows if entry is None else rows[~entry[0][rows]]
        for start in range(0, max(len(missing), 1), self.block_rows):
            block = missing[start : start + self.block_rows]
            if entry is not None and entry[0][block].all():
                continue  # another thread or process has derived it
            derived = derive(Candidates(self, block))
            if entry is None:
                is_derived, *columns = self._create_columns(name, [np.zeros(0, bool), *derived])
                # Another thread may have created the entry in the meantime.
                entry = self._entries.setdefault(name, (is_derived, columns))
            for column, values in zip(entry[1], derived, strict=True):
                column[block] = values
            entry[0][block] = True
        return self._entries[name][1]

    def _create_columns(self, name: str, samples: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if self._allocate_columns:
            return self._allocate_columns(name, samples)
        return [np.zeros((len(self.table.ids), *sample.shape[1:]), sample.dtype) for sample in samples]


class Candidates:
    """Rows of an item table under one model. Each attribute is computed on first access.

    If `rows` is None, the candidates are the whole table and the row cache is bypassed.
    """

    sample_weights: SampleWeights | None = None

    def __init__(
        self, cache: ItemCache, rows: Ints | None, market: str | None = None, *, allow_float32: bool = False
    ) -> None:
        self.cache = cache
        self.rows = rows
        self.market = market
        self.allow_float32 = allow_float32
        self._derived_columns: dict[str, Sequence[NDArray[Any]]] = {}

    @classmethod
    def from_table(
        cls, model: Model, table: ItemColumns, columns: Ints | None = None, market: str | None = None
    ) -> Self:
        """Return all rows of `table`, to be scored in float64."""
        return cls(ItemCache(model, table, columns), None, market)

    @classmethod
    def from_features(cls, model: Model, features: Floats) -> Self:
        """Return one item for each row of `features` (N, d), with the row's index as its id and key."""
        indices = np.arange(len(features), dtype=np.uint64)
        return cls.from_table(model, ItemArrays(indices, indices, features))

    def __len__(self) -> int:
        return len(self.cache.table.ids if self.rows is None else self.rows)

    @property
    def ids(self) -> NDArray[Any]:
        """The item ids, shape (N,)."""
        return self._take_rows(self.cache.table.ids)

    @cached_property
    def keys(self) -> NDArray[Any]:
        """The item keys, shape (N,)."""
        return self._take_rows(self.cache.table.keys)

    @property
    def categories(self) -> list[str | None]:
        """Each item's category, or None."""
        categories = self.cache.table.categories
        return [None] * len(self) if categories is None else self._take_rows(categories).tolist()

    @property
    def category_keys(self) -> Ints:
        """The key of each item's category, or `NO_CATEGORY`."""
        return self.derive_columns("category_keys", lambda items: [hash_ids(items.categories)])[0]

    @property
    def weights(self) -> Floats | None:
        """How many candidates each one represents, or None if they are not a sample."""
        return self.sample_weights.weights if self.sample_weights else None

    @cached_property
    def features(self) -> Floats:
        """The model's features, shape (N, d), with NaN for a missing value."""
        return self.cache.read_features(self.rows)

    @property
    def has_features(self) -> Mask:
        """Whether each item has a value for at least one of the model's features."""
        return self.derive_columns("has_features", _find_items_with_features)[0]

    @cached_property
    def points(self) -> Floats:
        """The scaled features, shape (N, d)."""
        is_narrow = 0 < len(self.cache.model.features) <= _MAX_CACHED_FEATURES
        if self.allow_float32 and is_narrow and self.rows is not None and len(self.rows) <= _MAX_CACHED_ROWS:
            (table_points,) = self.cache.get_columns("points", _scale_points, self.rows)
            return np.asarray(table_points.take(self.rows, axis=0))
        return self.cache.model.scale_features(self.features)

    @cached_property
    def augmented_points(self) -> Floats | None:
        """The cached `augment_float32(points)`, or None if predictions must use float64."""
        return self.derive_columns("augmented_points", _augment_points)[0] if self.allow_float32 else None

    @cached_property
    def prior_means(self) -> Floats:
        """m₀ under the model, shape (N,)."""
        return self.compute_prior_means("prior_means", self.cache.model)

    def find_members(self, keys: KeySet) -> Ints:
        """Return the indices of the candidates that have one of `keys`. The rows must ascend."""
        return find_member_rows(
            self.cache.table, np.arange(len(self)) if self.rows is None else self.rows, keys
        )

    def get_cached_points(self) -> tuple[Floats, Ints]:
        """Return the whole table's `augmented_points` without a copy, and the candidates' rows in it."""
        rows = np.arange(len(self)) if self.rows is None else self.rows
        return self.cache.get_columns("augmented_points", _augment_points, rows)[0], rows

    def compute_prior_means(self, name: str, model: Model) -> Floats:
        """Return m₀ (N,) under `model`, with the market-independent part cached as `name`."""
        market_mean = None if self.market is None else model.get_market_mean(self.market)
        if self.rows is None:
            return _build_priors(model, self).select(slice(None), market_mean)
        columns = self.cache.get_columns(name, partial(_build_priors, model), self.rows)
        if market_mean is None:
            return np.asarray(columns[0].take(self.rows))
        return PriorTable(*columns).select(self.rows, market_mean)

    def derive_columns(self, name: str, derive: DeriveColumns) -> Sequence[NDArray[Any]]:
        """Return `derive(self)`, with each row cached as `name` for later requests."""
        if self.rows is None:
            return derive(self)
        if name not in self._derived_columns:
            columns = self.cache.get_columns(name, derive, self.rows)
            self._derived_columns[name] = [column.take(self.rows, axis=0) for column in columns]
        return self._derived_columns[name]

    def take(self, indices: Ints | slice) -> Candidates:
        """Return the candidates at `indices`."""
        rows = np.arange(len(self)) if self.rows is None else self.rows
        return Candidates(self.cache, rows[indices], self.market, allow_float32=self.allow_float32)

    def split_blocks(self) -> Iterable[Candidates]:
        """Return the candidates in order, in blocks whose features are small enough to copy."""
        if self.rows is None or len(self.rows) <= self.cache.block_rows:
            return (self,)
        blocks = np.array_split(self.rows, len(self.rows) // self.cache.block_rows + 1)
        return (
            Candidates(self.cache, rows, self.market, allow_float32=self.allow_float32) for rows in blocks
        )

    def _take_rows(self, column: ObjectColumn) -> NDArray[Any]:
        values: NDArray[Any] = column[slice(None) if self.rows is None else self.rows]
        return values


def find_member_rows(table: ItemColumns, rows: Ints, keys: KeySet) -> Ints:
    """Return the indices of those of the ascending `rows` whose items have one of `keys`."""
    if not len(rows) or rows[-1] - rows[0] > 2 * len(rows):
        return keys.find_members(table.keys[rows]).nonzero()[0]
    # Testing the rows in between too is faster than copying the keys.
    members: Ints = rows[0] + keys.find_members(table.keys[rows[0] : rows[-1] + 1]).nonzero()[0]
    indices = find_key_indices(rows, members)
    return indices[indices < len(rows)]


def _find_items_with_features(candidates: Candidates) -> list[Mask]:
    return [np.asarray(~np.isnan(candidates.features).all(axis=1))]


def _scale_points(candidates: Candidates) -> list[Floats]:
    return [candidates.points]


def _augment_points(candidates: Candidates) -> list[Floats]:
    return [augment_float32(candidates.points)]


def _build_priors(model: Model, candidates: Candidates) -> PriorTable:
    table = candidates.cache.table
    own_means = None if table.prior_means is None else candidates._take_rows(table.prior_means)
    markets = None if table.markets is None else candidates._take_rows(table.markets)
    return build_prior_table(model, candidates.ids, own_means, markets)


class History:
    """One user's `choices` (T,), oldest first, and their `ratings` (T,), with NaN for an unrated choice.

    `rating_order` lists the indices of the rated choices in the order in which the ratings became known. By
    default that is the order of the choices. `times` (T,) are in seconds since 1970, if they are known.

    `event_types` has each choice's type, if any has one. `is_target` (T,) marks the choices that make their
    item tried; by default all do. `dislikes` are the disliked items, oldest first.
    """

    event_types: Sequence[str | None] | None = None
    is_target: Mask | None = None
    dislikes: Candidates | None = None
    user_features: FeatureValues | None = None

    def __init__(
        self,
        choices: Candidates,
        ratings: Floats,
        rating_order: Ints | None = None,
        times: Floats | None = None,
    ) -> None:
        self.choices = choices
        self.times = times
        self.ratings = ratings
        self.rating_order = (ratings == ratings).nonzero()[0] if rating_order is None else rating_order

    @property
    def tried_keys(self) -> KeySet:
        """The keys of all chosen items, rated or not."""
        return KeySet(self.choices.keys)

    @property
    def target_keys(self) -> KeySet | None:
        """The keys of the choices in `is_target`, or None if all are."""
        return None if self.is_target is None else KeySet(self.choices.keys[self.is_target])

    @property
    def rated_keys(self) -> NDArray[Any]:
        """The keys of the rated choices, in `rating_order`."""
        return self.choices.keys[self.rating_order]

    @property
    def rated_points(self) -> Floats:
        """The scaled features of the rated choices, in `rating_order`."""
        return self.choices.points.take(self.rating_order, axis=0)

    @property
    def residuals(self) -> Floats:
        """y − m₀ of the rated choices, in `rating_order`."""
        return (self.ratings - self.choices.prior_means)[self.rating_order]
