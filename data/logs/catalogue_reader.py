"""Builds the catalogue from the items table, and from the events for whatever that table omits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from explorank.data.diagnostics import Diagnostic
from explorank.data.logs.catalogue import LogCatalogue
from explorank.data.logs.diagnostics import NoItemsTable, UnlistedItemEvents
from explorank.data.logs.event_log import TimeKind
from explorank.data.logs.identifiers import is_identifier, reject_float_ids
from explorank.data.logs.ragged import RaggedArray
from explorank.data.logs.table import SourceTable
from explorank.data.logs.time_units import have_different_units
from explorank.models.arrays import Floats, Ints
from explorank.models.errors import InputError
from explorank.models.model_file import MAX_FEATURES

_LABEL_COLUMNS = ("category", "text")
_RESERVED_COLUMNS = ("item_id", "market", "prior_mean", "valid_from", "valid_to", "episode", *_LABEL_COLUMNS)
_SUMMARY_ROW_ID = re.compile(r"(grand )?totals?:?|sum|average|mean", re.IGNORECASE)
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,]\d+[eE]\+\d+")


class LabelColumn(NamedTuple):
    """A column of strings, encoded as indices into `labels`, with −1 for an empty cell."""

    codes: Ints
    labels: pd.Index

    @classmethod
    def from_table(cls, table: SourceTable | None, column: str, required: bool = False) -> Self:
        """Read a column. All of its cells are empty if `table` lacks it."""
        if table is not None and column in table:
            return cls(*table.read_labels(column, required))
        return cls(np.full(0 if table is None else len(table), -1, np.int32), pd.Index([], dtype=object))

    def recode_to(self, labels: pd.Index) -> Ints:
        """Return the codes as indices into `labels`, a superset of this column's. −1 is preserved."""
        return np.append(labels.get_indexer(self.labels), -1).astype(np.int32)[self.codes]


@dataclass(frozen=True)
class EventColumns:
    """The columns of the events that describe items, in file order."""

    table: SourceTable
    item: LabelColumn
    market: LabelColumn
    episode: LabelColumn
    time: Floats
    time_kind: TimeKind
    inline_features: Mapping[str, Floats]
    choice_sets: RaggedArray | None
    choice_set_ids: pd.Index
    row_counts: Ints  # the number of events that each row stands for


class CatalogueResult(NamedTuple):
    """A catalogue, with the markets and the episodes of both the items and the events."""

    catalogue: LogCatalogue
    markets: pd.Index
    episodes: pd.Index
    warnings: tuple[Diagnostic, ...]


def list_default_features(table: SourceTable | None) -> tuple[list[str], list[str]]:
    """Return the item columns that are features by default, and the identifiers that would otherwise be."""
    if table is None:
        return [], []
    reserved = set(map(table.find_column, _RESERVED_COLUMNS))
    names = [name for name in table.column_names if name not in reserved]
    if len(names) > MAX_FEATURES:
        raise InputError(f"{table.label} has over {MAX_FEATURES} features; select some with --features")
    names = [name for name in names if table.is_numeric(name) or table.has_units(name)]
    identifiers = [name for name in names if is_identifier(table, name)]
    return [name for name in names if name not in identifiers], identifiers


def read_catalogue(
    table: SourceTable | None,
    events: EventColumns,
    *,
    feature_names: tuple[str, ...],
    encoded_features: Mapping[str, Floats],
    string_columns: Mapping[str, NDArray[Any]],
) -> CatalogueResult:
    """Build the catalogue: the rows of `table`, plus one row for each item that only the events name."""
    listed = _read_item_ids(table, events)
    ids = listed.labels.union(events.item.labels).union(events.choice_set_ids).sort_values()
    unlisted = np.flatnonzero(~ids.isin(listed.labels))
    item = np.concatenate([listed.recode_to(ids), unlisted])

    def has_column(name: str) -> bool:
        return table is not None and name in table

    def pad_rows(values: NDArray[Any] | None, fill: Any) -> NDArray[Any]:
        listed_values = np.full(len(listed.codes), fill) if values is None else values
        return np.concatenate([listed_values, np.full(len(unlisted), fill)])

    features = np.empty((len(item), len(feature_names)))
    for column, name in enumerate(feature_names):
        values = encoded_features[name] if name in encoded_features else _read_numbers(table, name)
        features[:, column] = pad_rows(values, np.nan)
        if name in events.inline_features:
            unknown = slice(len(listed.codes) if has_column(name) else 0, None)
            features[unknown, column] = _find_first_observed(events, name, ids)[item[unknown]]
    warnings = _validate_unlisted_items(table, events, listed.labels, has_features=bool(feature_names))
    item_markets, markets = _read_markets(table, events, ids, unlisted_count=len(unlisted))
    episode = LabelColumn.from_table(table, "episode")
    if len(episode.labels) and not len(events.episode.labels):
        raise InputError(f"the items have episodes, and {events.table.label} has none; add that column")
    if table is not None:
        reject_float_ids(
            events.table, "episode", events.episode.labels, known_ids=episode.labels, label=table.label
        )
    episodes = episode.labels.union(events.episode.labels).sort_values()
    valid_from = pad_rows(_read_validity_times(table, "valid_from", events), np.nan)
    valid_to = pad_rows(_read_validity_times(table, "valid_to", events), np.nan)
    valid_from[np.isnan(valid_from)] = -np.inf
    order = np.lexsort((valid_from, item))
    label_columns = {**_read_labels(table, feature_names), **string_columns}
    labels = {name: pad_rows(values, None)[order] for name, values in label_columns.items()}
    catalogue = LogCatalogue(
        ids=ids,
        item=item[order],
        feature_names=feature_names,
        features=features[order],
        prior_mean=pad_rows(_read_numbers(table, "prior_mean"), np.nan)[order],
        valid_from=valid_from[order],
        valid_to=np.where(np.isnan(valid_to), np.inf, valid_to)[order]
        if has_column("valid_to")
        else _infer_valid_to(item[order], valid_from[order]),
        episode=pad_rows(episode.recode_to(episodes), -1)[order],
        markets=item_markets.select_lists(order),
        listed=(order < len(listed.codes)) | (table is None),
        labels=pd.DataFrame(labels, pd.RangeIndex(len(item))),
        event_only_features=tuple(
            name for name in feature_names if name not in encoded_features and not has_column(name)
        ),
    )
    if table is not None:
        if (inverted := valid_to < valid_from).any():
            raise table.create_cell_error(inverted.argmax(), "valid_to", "is before valid_from; correct it")
        if (row := catalogue.find_overlap()) is not None:
            problem = "is listed twice; keep one row, or distinguish them with valid_from and valid_to"
            raise table.create_cell_error(order[row], "item_id", f"{ids[catalogue.item[row]]!r} {problem}")
    return CatalogueResult(catalogue, markets=markets, episodes=episodes, warnings=warnings)


def _read_item_ids(table: SourceTable | None, events: EventColumns) -> LabelColumn:
    if table is not None and not len(table):
        raise InputError(f"{table.label} has a header and no items")
    ids = LabelColumn.from_table(table, "item_id", required=True)
    if table is not None:
        last_id = ids.labels[ids.codes[-1]]
        if _SUMMARY_ROW_ID.fullmatch(last_id) and last_id not in events.item.labels:
            problem = f"{last_id!r} looks like a total, not an item; remove the row"
            raise table.create_cell_error(len(table) - 1, "item_id", problem)
    return ids


def _read_numbers(table: SourceTable | None, name: str) -> Floats | None:
    """Read a numeric column, if present. A non-numeric column gets a different hint than a single typo."""
    if table is None or name not in table:
        return None
    try:
        return table.read_numbers(name)
    except InputError:
        if name == "prior_mean" or table.is_numeric(name):
            raise
    cells = table.read_text(name)
    row = pd.notna(cells).argmax()
    hint = f"to one-hot encode the column, pass --categorical {name}"
    if table.has_units(name):
        hint = "write the column without units, or exclude it with --features"
    raise table.create_cell_error(row, name, f"{cells[row][:60]!r} is not a number; {hint}")


def _find_first_observed(events: EventColumns, feature: str, ids: pd.Index) -> Floats:
    order = np.argsort(events.time, kind="stable")
    values = pd.Series(events.inline_features[feature][order])
    first_values = values.groupby(events.item.recode_to(ids)[order]).first()
    return first_values.reindex(range(len(ids))).to_numpy(np.float64)


def _validate_unlisted_items(
    table: SourceTable | None, events: EventColumns, listed_ids: pd.Index, *, has_features: bool
) -> tuple[Diagnostic, ...]:
    """Reject items whose features are in neither table, and return a warning about other unlisted items."""
    if table is None:
        return (NoItemsTable(),)
    codes, ids = events.item
    for name, labels in (("item_id", ids), ("choice_set", events.choice_set_ids)):
        reject_float_ids(events.table, name, labels, known_ids=listed_ids, label=table.label)
    unlisted = ~ids.isin(listed_ids)[codes]
    has_inline_features = np.zeros(len(ids), bool)
    for name in events.inline_features.keys() - {"prior_mean"}:
        has_inline_features[codes[np.isfinite(events.inline_features[name])]] = True
    unknown = unlisted & ~has_inline_features[codes] & (has_features or unlisted.all())
    if unknown.any():
        item_id = ids[codes[unknown.argmax()]]
        hint = _format_unknown_id_hint(item_id, listed_ids, is_disjoint=bool(unlisted.all()))
        problem = (
            f"{item_id!r} is not in {table.label} ({events.row_counts[unknown].sum():,} such rows); {hint}"
        )
        raise events.table.create_cell_error(unknown.argmax(), "item_id", problem)
    unknown_in_sets = ~events.choice_set_ids.isin(listed_ids.union(ids))
    if events.choice_sets is not None and has_features and unknown_in_sets.any():
        index = unknown_in_sets[events.choice_sets.values].argmax()
        item_id = events.choice_set_ids[events.choice_sets.values[index]]
        problem = f"{item_id!r} is not in {table.label}; {_format_unknown_id_hint(item_id, listed_ids)}"
        raise events.table.create_cell_error(events.choice_sets.list_indices[index], "choice_set", problem)
    unlisted_count = int(events.row_counts[unlisted].sum())
    return (UnlistedItemEvents(unlisted_count, table.label),) if unlisted_count else ()


def _format_unknown_id_hint(unknown_id: str, listed_ids: pd.Index, *, is_disjoint: bool = False) -> str:
    """Ids are compared exactly. Show a listed id that differs only in case, normal form or leading zeros."""
    key = normalize("NFKC", unknown_id).casefold().lstrip("0")
    if _SCIENTIFIC_NOTATION.fullmatch(unknown_id):
        return "a spreadsheet turned the ids into floats, so export them again as text"
    for listed_id in listed_ids:
        if normalize("NFKC", listed_id).casefold().lstrip("0") == key:
            return f"it is written {unknown_id!a} here and {listed_id!a} there, so make them the same"
    recoded_ids = [
        unknown_id.encode(source, "replace").decode(target, "replace")
        for source, target in (("utf-8", "cp1252"), ("cp1252", "utf-8"))
    ]
    if listed_ids.isin(recoded_ids).any():
        return "the files have different encodings, so pass both --encoding and --items-encoding"
    if is_disjoint and len(listed_ids):
        return f"no id matches, and the first there is {listed_ids[0][:60]!r}, so check its column item_id"
    return "add it there"


def _read_markets(
    table: SourceTable | None, events: EventColumns, ids: pd.Index, *, unlisted_count: int
) -> tuple[RaggedArray, pd.Index]:
    """Return the markets of each catalogue row, and all market ids."""
    if table is None:  # an item is in the markets where it was chosen
        codes, markets = events.market
        has_market = codes >= 0
        pairs = events.item.recode_to(ids)[has_market].astype(np.int64) * len(markets) + codes[has_market]
        item, market = np.divmod(np.unique(pairs), max(len(markets), 1))
        return RaggedArray.from_lengths(np.bincount(item, minlength=len(ids)), market), markets
    if "market" not in table:
        return RaggedArray.create_empty(len(table) + unlisted_count), events.market.labels
    lists, labels = table.read_lists("market", allow_scalar=True)
    reject_float_ids(events.table, "market", events.market.labels, known_ids=labels, label=table.label)
    markets = labels.union(events.market.labels).sort_values()
    lengths = np.append(lists.lengths, np.zeros(unlisted_count, int))
    return RaggedArray.from_lengths(lengths, LabelColumn(lists.values, labels).recode_to(markets)), markets


def _read_validity_times(table: SourceTable | None, column: str, events: EventColumns) -> Floats | None:
    if table is None or column not in table:
        return None
    times, are_dates = table.read_times(column)
    if np.isfinite(times).any() and events.time_kind != ("dates" if are_dates else "numbers"):
        problem = f"must be like the timestamp in {events.table.label}: both dates, or both numbers"
        raise table.create_cell_error(np.isfinite(times).argmax(), column, problem)
    if not are_dates and have_different_units(times, events.time):
        problem = (
            f"must have the unit of the timestamp in {events.table.label}, such as seconds or milliseconds"
        )
        raise table.create_cell_error(np.isfinite(times).argmax(), column, problem)
    return times


def _infer_valid_to(item: Ints, valid_from: Floats) -> Floats:
    """End each sorted row at the item's next later `valid_from`, or never."""
    starts_run = np.append(True, (item[1:] != item[:-1]) | (valid_from[1:] != valid_from[:-1]))
    next_row = np.append(np.flatnonzero(starts_run)[1:], -1)[np.cumsum(starts_run) - 1]
    valid_to: Floats = np.where((next_row >= 0) & (item[next_row] == item), valid_from[next_row], np.inf)
    return valid_to


def _read_labels(table: SourceTable | None, feature_names: tuple[str, ...]) -> dict[str, NDArray[np.object_]]:
    if table is None:
        return {}
    used = set(map(table.find_column, (*_RESERVED_COLUMNS, *feature_names)))
    others = [name for name in table.column_names if name not in used and not table.is_numeric(name)]
    return {name: table.read_text(name) for name in (*_LABEL_COLUMNS, *others) if name in table}
