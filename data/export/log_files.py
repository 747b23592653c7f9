"""Writes `events.parquet` and `items.parquet`, the part of an export that `evaluate` and `fit` read."""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.resources import files
from itertools import zip_longest
from math import inf, isnan, nan
from operator import attrgetter
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from explorank.data.database import normalize_column_name, quote_identifier
from explorank.data.diagnostics import Diagnostic
from explorank.data.export.event_batch import EventBatch
from explorank.data.export.feature_columns import (
    LABEL_MAP,
    FeatureColumns,
    select_feature_columns,
    select_label_columns,
)
from explorank.data.export.parquet import TIMESTAMP, Row, TableSchema, TableWriter, open_parquet_writer
from explorank.data.export.tables import (
    EXTRA_FEATURES_TYPE,
    SNAPSHOT_COLUMNS,
    list_described_items,
    list_features,
)
from explorank.data.history import find_user_features
from explorank.data.records import Event, Item, pack_features
from explorank.models.arrays import Floats, Ints, Mask

_CHOICES = TableSchema(
    "choices",
    {
        "user_id": "VARCHAR",
        "item_id": "VARCHAR",
        "rating": "DOUBLE",
        "timestamp": TIMESTAMP,
        "rated_at": TIMESTAMP,
        "event_id": "VARCHAR",
        "market": "VARCHAR",
        "category": "VARCHAR",
        "prior_mean": "DOUBLE",
        "features": "DOUBLE[]",
        "extra_features": EXTRA_FEATURES_TYPE,
        "decision_id": "VARCHAR",
        "model": "VARCHAR",
        "policy": "VARCHAR",
        "choice_set": "VARCHAR[]",
        "forced": "BOOLEAN",
        "propensity": "FLOAT",
        "event_type": "VARCHAR",
        "context": "VARCHAR",
        "user_features": "VARCHAR",
    },
    compression="none",
)
# Snapshots of items that were only ever sent inline, and were never in the catalogue.
_INLINE_SNAPSHOTS = TableSchema(
    "inline_snapshots",
    {"time": TIMESTAMP, **SNAPSHOT_COLUMNS, "extra_features": EXTRA_FEATURES_TYPE, "labels": "VARCHAR"},
)
_RESERVED_ITEM_COLUMNS = (
    "item_id",
    "market",
    "category",
    "prior_mean",
    "text",
    "valid_from",
    "valid_to",
    "episode",
)
_RESERVED_EVENT_COLUMNS = (*_CHOICES.columns, "episode", "shown")
_DECISION_COLUMNS = ("model", "policy", "context", "market", "propensity", "forced", "choice_set")
_REQUIRED_COLUMNS = frozenset(["user_id", "item_id", "timestamp", "event_id"])
_ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class FeatureColumnOmitted(Diagnostic):
    """A feature whose name a log reader could not distinguish from another column's."""

    feature_name: str
    file_name: str

    def __str__(self) -> str:
        return (
            f"The feature {self.feature_name!r} collides with another column of {self.file_name}, "
            "so it is only in store/."
        )


@dataclass(frozen=True)
class RareFeaturesOmitted(Diagnostic):
    """Features whose columns would be almost empty, or would exceed the limit of a log file."""

    feature_count: int
    file_name: str

    def __str__(self) -> str:
        return (
            f"{self.feature_count:,} features are too rare to be columns of {self.file_name}, "
            "so they are only in store/."
        )


class ItemVersionIndex:
    """Lists with one entry for each item version: its id, its only market, and when it was current.

    Entry 0 stands for any version that is absent. Compaction leaves gaps, so a version is not its own index.
    """

    def __init__(self) -> None:
        self.markets: list[str | None] = [None]
        self.start_times = array("d", [-inf])
        self.end_times = array("d", [inf])
        self.latest_indices: dict[str, int] = {}  # by item id
        self._versions = array("q", [0])
        self._item_ids = [""]

    def add_row(self, row: Row) -> None:
        """Indexes the next row of the table `ITEMS`."""
        item_id = sys.intern(row.item_id)
        start_time = -inf
        if previous_index := self.latest_indices.get(item_id):
            start_time = max(row.time, self.start_times[previous_index])
            self.end_times[previous_index] = start_time
        self.latest_indices[item_id] = len(self._versions)
        self._versions.append(row.version)
        self._item_ids.append(item_id)
        self.markets.append(sys.intern(row.markets[0]) if len(row.markets or ()) == 1 else None)
        self.start_times.append(start_time)
        self.end_times.append(inf)

    def find_indices(self, versions: Ints) -> Ints:
        """Returns the index of each of `versions` in the lists, or 0."""
        indexed = np.frombuffer(self._versions, np.int64)
        indices: Ints = indexed.searchsorted(versions, "right") - 1
        return np.where(indexed[indices] == versions, indices, 0)

    def is_current(self, indices: Ints, times: Ints) -> Mask:
        """Returns whether the version at each of `indices` was current at that one of `times`."""
        start_times: Floats = np.frombuffer(self.start_times)[indices]
        end_times: Floats = np.frombuffer(self.end_times)[indices]
        return (start_times <= times) & (times < end_times)

    def get_item_id(self, version: int) -> str:
        """Returns the id of the item that has `version`, or ""."""
        index = bisect_right(self._versions, version) - 1
        return self._item_ids[index] if self._versions[index] == version else ""

    def has_versions(self, versions: Ints) -> bool:
        """Returns whether each of `versions` is indexed, or is 0."""
        return bool(self.find_indices(versions[versions > 0]).all())


class LogFileWriter:
    """Collects choices in temporary tables, and then writes the two files."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        *,
        create_temp_table: Callable[[TableSchema], TableWriter],
        versions: ItemVersionIndex,
        load_item_version: Callable[[int], Item],
    ) -> None:
        self._database = database
        self._versions = versions
        self._load_item_version = load_item_version
        self._choices = create_temp_table(_CHOICES)
        self._inline_snapshots = create_temp_table(_INLINE_SNAPSHOTS)

    @property
    def event_count(self) -> int:
        """The number of choices added."""
        return self._choices.row_count

    def add_choices(
        self,
        batch: EventBatch,
        decision_rows: Mapping[tuple[str, int], Callable[[], Row]],
        feature_entries: Mapping[str, Sequence[Event]],
    ) -> None:
        """Adds merged events. `decision_rows` builds the row of `DECISIONS` for each user id and time."""
        if not batch.events:
            return
        indices = self._versions.find_indices(batch.item_versions)
        self._add_inline_snapshots(batch, indices)
        # A reader would join a backdated or postdated choice to another version of the item.
        needs_values = ~self._versions.is_current(indices, batch.times)
        if needs_values.any():
            filled = batch.map_events(self._fill_missing_values, needs_values)
            events = [new or old for new, old in zip(filled, batch.events, strict=True)]
            batch = EventBatch(batch.user_ids, np.diff(batch.starts).tolist(), events)
        table = batch.table
        columns = {name: table[name] for name in _CHOICES.columns if name in table.column_names}
        if table["rated_at"].null_count < table.num_rows:
            columns["rated_at"] = pc.max_element_wise(
                table["rated_at"].cast(pa.int64()), batch.times, skip_nulls=False
            )
        version_markets = self._versions.markets
        columns["market"] = [version_markets[index] for index in indices.tolist()]
        for row in np.flatnonzero(table["markets"].is_valid()).tolist():
            if len(markets := batch.events[row].markets) == 1:
                columns["market"][row] = markets[0]
        if feature_entries:
            columns["user_features"] = [
                find_user_features(feature_entries.get(user_id, ()), choice.time)
                for user, user_id in enumerate(batch.user_ids)
                for choice in batch.get_log(user)
            ]
        if decision_rows:
            columns |= self._build_decision_columns(batch, decision_rows, columns["market"])
        self._choices.add_table(_CHOICES.build_table(**columns))

    def write_files(
        self,
        directory: Path,
        *,
        feature_names: Sequence[str],
        items: duckdb.DuckDBPyRelation,
        entries: duckdb.DuckDBPyRelation,
        model_features: Collection[str],
    ) -> list[Diagnostic]:
        """Writes both files from the tables `ITEMS` and `ENTRIES`. Returns warnings of omitted features.

        `model_features` are never omitted as too rare.
        """
        items.create_view("versions")
        entries.create_view("entries")
        inline_snapshots = self._inline_snapshots.finish_table()
        inline_snapshots.create_view("inline_snapshots")
        item_columns = select_feature_columns(
            items.select("features, extra_features").union(
                inline_snapshots.select("features, extra_features")
            ),
            feature_names,
            required_names=model_features,
            include_absent=True,
        )
        label_columns = select_label_columns(
            items.select("labels").union(inline_snapshots.select("labels")),
            model_features=model_features,
            other_columns=[*_RESERVED_ITEM_COLUMNS, *item_columns.expressions],
        )
        item_rows = self._database.sql(files("explorank.data.export").joinpath("items.sql").read_text())
        warnings = _write_log_file(
            item_rows.select(f"* REPLACE ({LABEL_MAP} AS labels)"),
            directory / "items.parquet",
            feature_columns=FeatureColumns(
                item_columns.expressions | label_columns.expressions,
                item_columns.omitted_count + label_columns.omitted_count,
            ),
            reserved_columns=_RESERVED_ITEM_COLUMNS,
            row_bytes=100 + 8 * len(item_columns.expressions),
        )
        choices = self._choices.finish_table()
        return warnings + _write_log_file(
            choices,
            directory / "events.parquet",
            feature_columns=select_feature_columns(
                choices,
                feature_names,
                required_names={*model_features, *item_columns.expressions},
                include_absent=False,
            ),
            reserved_columns=_RESERVED_EVENT_COLUMNS,
            row_bytes=self._choices.byte_count // max(self.event_count, 1),
        )

    def _add_inline_snapshots(self, batch: EventBatch, indices: Ints) -> None:
        is_listed = self._versions.latest_indices.__contains__
        rows = [
            row for row in np.flatnonzero(indices == 0).tolist() if not is_listed(batch.events[row].item_id)
        ]
        if rows:
            table = batch.table.take(rows)
            columns = {name: table[name] for name in _INLINE_SNAPSHOTS.columns if name != "time"}
            # Dated just after the choice, so that an item's features never leak that it was chosen.
            times = pa.array(batch.times[rows] + 1)
            self._inline_snapshots.add_table(_INLINE_SNAPSHOTS.build_table(time=times, **columns))

    def _fill_missing_values(self, choice: Event) -> Event:
        """Returns `choice` with its item version's values where it has none of its own."""
        item = self._load_item_version(choice.item_version)
        own_features, item_features = (features or () for features in list_features([choice, item]))
        own_indices = {index for index, value in enumerate(own_features) if not isnan(value)}
        extra_features = {
            key: value for key, value in (item.extra_features or {}).items() if key not in own_indices
        }
        pairs = zip_longest(own_features, item_features, fillvalue=nan)
        return replace(
            choice,
            features=pack_features([item_value if isnan(value) else value for value, item_value in pairs]),
            extra_features=extra_features | (choice.extra_features or {}),
            category=choice.category or item.category,
            prior_mean=item.prior_mean if choice.prior_mean is None else choice.prior_mean,
        )

    def _build_decision_columns(
        self,
        batch: EventBatch,
        decision_rows: Mapping[tuple[str, int], Callable[[], Row]],
        markets: list[str | None],
    ) -> dict[str, list[Any]]:
        rows = []
        for choice, user, market in zip(batch.events, batch.user.tolist(), markets, strict=True):
            row = _CHOICES.row_type(item_id=choice.item_id, context=choice.context, market=market)
            if choice.decision and (build_row := decision_rows.get((batch.user_ids[user], choice.decision))):
                self._apply_decision(row, build_row())
            rows.append(row)
        return {name: [*map(attrgetter(name), rows)] for name in _DECISION_COLUMNS}

    def _apply_decision(self, row: Row, decision: Row) -> None:
        """The choice set is the slate if it has the chosen item, and otherwise the candidates if they do."""
        row.model = decision.model
        row.policy = decision.policy
        row.context = row.context or decision.context
        row.market = decision.market or row.market
        if row.item_id in decision.shown:
            propensity = decision.propensities[decision.shown.index(row.item_id)]
            row.propensity = None if isnan(propensity) else propensity
            row.forced = len(decision.shown) == 1
            choice_set = decision.shown
        elif decision.described:
            choice_set = [snapshot["item_id"] for snapshot in decision.described]
        else:
            choice_set = [*map(self._versions.get_item_id, decision.candidates)]
        if row.item_id in choice_set:
            row.choice_set = choice_set
        for snapshot in list_described_items(decision):
            if snapshot["item_id"] not in self._versions.latest_indices:
                self._inline_snapshots.add_rows(_INLINE_SNAPSHOTS.row_type(decision.time, **snapshot))


def _write_log_file(
    table: duckdb.DuckDBPyRelation,
    path: Path,
    *,
    feature_columns: FeatureColumns,
    reserved_columns: Collection[str],
    row_bytes: int,
) -> list[Diagnostic]:
    """Writes `table`, with `features`, `extra_features` and any `labels` expanded to one column a feature."""
    packed_columns = [name for name in ("features", "extra_features", "labels") if name in table.columns]
    reserved_keys = set(map(normalize_column_name, reserved_columns)) - {
        "features",
        normalize_column_name("extra_features"),
    }
    expressions: dict[str, str] = {}  # by lower-case name, because SQL identifiers ignore case
    warnings: list[Diagnostic] = []
    if feature_columns.omitted_count:
        warnings.append(RareFeaturesOmitted(feature_columns.omitted_count, path.name))
    for name, expression in feature_columns.expressions.items():
        if normalize_column_name(name) in reserved_keys or name.lower() in expressions or "\0" in name:
            warnings.append(FeatureColumnOmitted(name, path.name))
        else:
            expressions[name.lower()] = f"{expression} AS {quote_identifier(name)}"
    other_columns = [quote_identifier(name) for name in table.columns if name not in packed_columns]
    batches = table.select(", ".join([*other_columns, *expressions.values()])).to_arrow_reader(
        _ROW_GROUP_BYTES // (row_bytes + 8 * len(expressions) + 1) + 1
    )
    required_names = _REQUIRED_COLUMNS.intersection(table.columns)
    batches = batches.cast(
        pa.schema([each.with_nullable(each.name not in required_names) for each in batches.schema])
    )
    with open_parquet_writer(path, batches.schema) as writer, ThreadPoolExecutor(1) as executor:
        for _ in executor.map(writer.write_batch, batches, buffersize=1):
            pass
    return warnings
