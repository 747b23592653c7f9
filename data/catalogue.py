"""The in-memory catalogue: the current items for a worker, and every item version for decision replay."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import batched, chain
from math import isnan
from operator import itemgetter
from typing import Any

import numpy as np

from explorank.data.id_index import IdIndex
from explorank.data.item_log import ItemLog, LogLayout, split_range
from explorank.data.item_table import ItemSelection, ItemTable
from explorank.data.memory import Memory
from explorank.data.records import ITEM_PREFIX, Document, Item, decode_item, split_features
from explorank.models.arrays import Ints, Mask
from explorank.models.model_file import MAX_FEATURES

# Returns the item of each version, or `Item("")` for a version that does not exist.
type VersionLoader = Callable[[Sequence[int]], list[Item]]

_DOCUMENT_BATCH_SIZE = 10_000
_MAX_DECODED_ROWS = 20_000  # up to this size, a process keeps the strings decoded


class Catalogue:
    """Item versions in ascending order: one generation of an `ItemLog`, and this process's indices of it.

    Rows are immutable, so a ranking can run while rows are added. The row of a replaced or deleted item
    stays, for the events that refer to it, until the next generation. Then `load_versions` supplies it.
    """

    def __init__(self, load_versions: VersionLoader | None = None) -> None:
        self.log = ItemLog(Memory(), LogLayout())
        self.table = ItemTable.from_items([Item("")])  # has a row even while `size` is 0
        self.size = 0
        self.feature_columns: Mapping[str, int] = {}  # the index of each of the service's feature names
        self._load_versions = load_versions
        self._index = IdIndex(self.log.capacity)  # of the available rows
        self._is_available: Mask = np.zeros(self.log.capacity, bool)
        self._available_count = 0
        self._available_counts = np.zeros(MAX_FEATURES, np.int64)  # by column, in the available rows
        self._rows_by_market: dict[str | None, array[int]] = defaultdict(lambda: array("i"))
        self._market_sizes: Counter[str] = Counter()  # of the available rows
        self._available_rows_cache: dict[str | None, Ints] = {}
        self._markets_cache: list[str] | None = None

    def __len__(self) -> int:
        return self._available_count

    def __contains__(self, item_id: object) -> bool:
        return isinstance(item_id, str) and self._index.find_row(item_id) >= 0

    def add_items(self, items: ItemTable, deleted_ids: Sequence[str] = ()) -> None:
        """Delete items, and add or replace `items`, in a log that no other catalogue follows."""
        self.follow_log(self.log.append_changes(items, self.find_superseded_rows(items, deleted_ids)))

    def find_superseded_rows(self, items: ItemTable, deleted_ids: Sequence[str]) -> Ints:
        """Return the rows that become unavailable if `deleted_ids` are deleted and `items` are appended."""
        item_ids = items.ids.tolist()
        last_rows = dict(zip(item_ids, range(self.size, self.size + len(items)), strict=True))
        rows = self.find_current_rows([*last_rows, *{*deleted_ids}.difference(last_rows)])
        if len(last_rows) < len(item_ids):
            repeated = np.setdiff1d(np.arange(self.size, self.size + len(items)), [*last_rows.values()])
            rows = np.concatenate([rows, repeated])
        return rows[rows >= 0]

    def follow_log(self, log: ItemLog) -> None:
        """Advance to a later state of the log or, if `size` is 0, to any log."""
        start = self.size
        removed_rows = log.removed_rows[len(self.log.removed_rows) :]
        self.log = log
        if len(log.table) == start and not len(removed_rows):
            return
        if log.capacity > self._index.capacity:
            self._index = self._index.copy_rows(self.get_available_rows(), log.capacity)
            self._is_available = np.pad(self._is_available, (0, log.capacity - len(self._is_available)))
        self._extend_table(log.table)
        self.size = len(log.table)
        self._is_available[start : self.size] = True
        self._is_available[removed_rows] = False
        counts = self._available_counts.copy()
        for block in split_range(start, self.size):
            (indices,) = self._is_available[block].nonzero()
            self._index.add_rows(block.start + indices, self.table.ids[block][indices].tolist())
            self._add_market_rows(block)
            counts += self.table.features[block].count_values()
        for block in split_range(0, len(removed_rows)):
            rows = removed_rows[block]
            self._index.remove_rows(rows)
            self._market_sizes.subtract(chain.from_iterable(filter(None, self.table.markets[rows].tolist())))
            counts -= self.table.features[rows].count_values()
        self._available_count = self.size - len(log.removed_rows)
        self._available_counts = counts
        self._available_rows_cache = {}
        self._markets_cache = None

    def get_available_rows(self, market: str | None = None) -> Ints:
        """Return the sorted rows available in `market`, or in any. An item with no market is in all."""
        if market is not None and market not in self._rows_by_market:
            market = ""  # not a valid name, so one cache entry serves all unknown markets
        if (rows := self._available_rows_cache.get(market)) is None:
            if market is None:
                rows = self._is_available.nonzero()[0]
            else:
                rows = np.sort(np.r_[self._get_market_rows(market), self._get_market_rows(None)])
            self._available_rows_cache[market] = rows
        return rows

    def list_markets(self) -> list[str]:
        """Return the sorted names of the markets that have an available item."""
        if self._markets_cache is None:
            self._markets_cache = sorted(market for market, size in self._market_sizes.items() if size)
        return self._markets_cache

    def has_market(self, market: str) -> bool:
        """Return whether `market` is in `list_markets`."""
        markets = self.list_markets()
        index = bisect_right(markets, market)
        return index > 0 and markets[index - 1] == market

    def count_feature_values(self) -> Ints:
        """Return the number of available items that have each feature, by column."""
        return self._available_counts  # replaced, never modified, so a thread may keep it

    def find_item_rows(self, item_ids: Sequence[Any]) -> Ints | None:
        """Return the row of each id, or None unless every element is the id of an available item."""
        try:
            return self._index.find_rows(item_ids, strict=True)
        except KeyError, TypeError:
            return None

    def find_current_rows(self, item_ids: Sequence[str]) -> Ints:
        """Return the row of each id, or -1 if the item is not available."""
        return self._index.find_rows(item_ids)

    def get_markets(self, item_id: str) -> Sequence[str]:
        """Return the markets of an item, and none if it is not available."""
        row = self._index.find_row(item_id)
        return () if row < 0 else self.table.markets[row] or ()

    def find_version_rows(self, versions: Ints) -> Ints:
        """Return the row of each version. The caller must check it: an absent version gives another row."""
        return self.table.versions[: max(self.size - 1, 0)].searchsorted(versions)

    def get_versions(self, item_ids: Sequence[str]) -> Ints:
        """Return each item's current version, or 0 if the item is not available."""
        rows = self.find_current_rows(item_ids)
        return np.where(rows < 0, 0, self.table.versions[rows])

    def get_version(self, item_id: str) -> int:
        """Return the item's current version, or 0 if it is not available."""
        row = self._index.find_row(item_id)
        return 0 if row < 0 else int(self.table.versions.item(row))

    def get_items(self, versions: Sequence[int]) -> list[Item]:
        """Return each version's record without its text, or `Item("")` if it is not in memory."""
        table = self.table.take_rows(self.find_version_rows(np.array(versions, np.int64)))
        items = []
        for row, (version, values) in enumerate(zip(versions, table.features.list_values(), strict=True)):
            features, extra_features = split_features(values)
            prior_mean = float(table.prior_means[row])
            item = Item(
                item_id=table.ids[row],
                features=features,
                markets=table.markets[row] or (),
                category=table.categories[row],
                prior_mean=None if isnan(prior_mean) else prior_mean,
                extra_features=extra_features,
                labels=table.labels.read_labels(row),
            )
            items.append(item if table.versions[row] == version else Item(""))
        return items

    def select_rows(self, rows: Ints) -> ItemSelection:
        """Select rows of the catalogue's table without copying them."""
        return ItemSelection(self.table, rows, True)

    def resolve_inline_items(self, items: Sequence[Item], versions: Ints) -> ItemSelection:
        """Fill the missing fields of each inline item from its catalogue version (0: it has none)."""
        table = ItemTable.from_items(items, feature_columns=self.feature_columns)
        rows = self.find_version_rows(versions)
        in_memory = (self.table.versions[rows] == versions) & (self.table.keys[rows] == table.keys)
        if in_memory.any():
            table.fill_missing(in_memory.nonzero()[0], self.table.take_rows(rows[in_memory]))
        (dropped,) = (~in_memory & (versions > 0)).nonzero()
        if len(dropped) and self._load_versions:
            loaded = ItemTable.from_items(self._load_versions(versions[dropped].tolist()))
            loaded.versions = versions[dropped]
            # After a failover that lost writes, a version number may belong to another item.
            (matching,) = (loaded.keys == table.keys[dropped]).nonzero()
            table.fill_missing(dropped[matching], loaded.take_rows(matching))
        return ItemSelection.from_table(table)

    def _extend_table(self, table: ItemTable) -> None:
        """Take the columns of `table`. Caches belong to the object, so it stays while its capacity does."""
        if len(table) <= _MAX_DECODED_ROWS:
            decoded: dict[str, Any] = {
                name: np.concatenate(
                    [getattr(self.table, name)[: self.size], getattr(table, name)[self.size :]]
                )
                for name in ("ids", "markets", "categories")
            }
            table = replace(table, **decoded)
        if table.storage == self.table.storage:
            vars(self.table).update(vars(table))  # in one step, because threads read the table
        else:
            self.table = replace(table)

    def _add_market_rows(self, block: slice) -> None:
        markets = self.table.markets[block]
        has_market: Mask = markets.astype(bool)
        rows = np.arange(block.start, block.stop, dtype=np.intc)
        self._rows_by_market[None].frombytes(rows[~has_market].tobytes())
        name_tuples = markets[has_market].tolist()
        self._market_sizes.update(chain.from_iterable(name_tuples))
        for row, names in zip(rows[has_market].tolist(), name_tuples, strict=True):
            for name in names:
                self._rows_by_market[name].append(row)

    def _get_market_rows(self, market: str | None) -> Ints:
        rows = np.array(self._rows_by_market.get(market, ()), np.intp)
        return rows.compress(self._is_available[rows])


class VersionedCatalogue(Catalogue):
    """A catalogue of all item `documents`, in version order, that can be queried at any earlier version."""

    def __init__(
        self, documents: Iterable[Document], feature_columns: Mapping[str, int] | None = None
    ) -> None:
        super().__init__()
        self.feature_columns = feature_columns or {}
        # For each item, (version, row) of every change. A deletion has the row -1.
        self._changes: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for batch in batched(documents, _DOCUMENT_BATCH_SIZE, strict=False):
            items: list[Item] = []
            versions = []
            for document in batch:
                row = self.size + len(items) if document.body else -1
                self._changes[document.name.removeprefix(ITEM_PREFIX)].append((document.version, row))
                if document.body:
                    items.append(decode_item(document.body))
                    versions.append(document.version)
            self.add_items(ItemTable.from_items(items, versions))
        deleted_ids = [item_id for item_id, changes in self._changes.items() if changes[-1][1] < 0]
        self.add_items(ItemTable.from_items([]), deleted_ids)

    def find_past_rows(self, item_ids: Sequence[str], catalogue_version: int) -> Ints:
        """Return what `find_current_rows` returned at `catalogue_version`."""
        rows = np.full(len(item_ids), -1, np.intp)
        for index, item_id in enumerate(item_ids):
            changes = self._changes.get(item_id, [])
            if change_count := bisect_right(changes, catalogue_version, key=itemgetter(0)):
                rows[index] = changes[change_count - 1][1]
        return rows
