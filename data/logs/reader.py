"""Reads events, items and users into an `EventLog`. `docs/log-files.md` describes the file formats."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from explorank.data.constant_ratings import find_constant_rating
from explorank.data.logs.catalogue import LogCatalogue
from explorank.data.logs.diagnostics import (
    ConstantRatings,
    IdentifierColumns,
    UnansweredChoices,
    UsersWithoutTraits,
)
from explorank.data.logs.encoding import Encoding
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.event_reader import (
    inspect_unused_columns,
    list_unused_columns,
    merge_duplicate_events,
    read_events,
)
from explorank.data.logs.feature_selection import FeatureSelection, select_available_features, select_features
from explorank.data.logs.identifiers import reject_float_ids
from explorank.data.logs.long_format import LONG_FORMAT_COLUMNS, Alternatives, reject_unmapped_long_format
from explorank.data.logs.ratings import build_rating_sql
from explorank.data.logs.signals import (
    add_user_features,
    select_choices,
)
from explorank.data.logs.source_file import FileFormat
from explorank.data.logs.sources import Source
from explorank.data.logs.table import SourceTable
from explorank.data.logs.value_formats import Spelling
from explorank.models.arrays import Ints
from explorank.models.errors import InputError

_REQUIRED_COLUMNS = ("user_id", "item_id")


@dataclass(frozen=True)
class LogTables:
    """The sources of a log, before their cells are parsed. Only long format has `alternatives`."""

    events: SourceTable
    items: SourceTable | None
    users: SourceTable | None
    alternatives: Alternatives | None
    features: FeatureSelection
    encoding: Encoding

    def read_rows(
        self, table: SourceTable, *, keep: Sequence[str] = (), row_counts: Ints | None = None
    ) -> EventLog:
        """Apply `read_events` to `events`, or to a selection of its rows."""
        return read_events(
            table,
            self.items,
            alternatives=self.alternatives,
            feature_names=self.features.names,
            encoded_features=self.features.encoded,
            string_columns=self.encoding.read_strings(self.items),
            keep=keep,
            row_counts=row_counts,
        )


def read_log(
    events: Source,
    items: Source | None = None,
    users: Source | None = None,
    *,
    features: Sequence[str] | None = None,
    also_features: Sequence[str] = (),
    optional_features: Sequence[str] = (),
    keep: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    spelling: Spelling | None = None,
    file_format: FileFormat | None = None,
    items_format: FileFormat | None = None,
    users_format: FileFormat | None = None,
    missing_rating: float | None = None,
    rating_range: tuple[float, float] | None = None,
    encoding: Encoding | None = None,
    keep_constant_ratings: bool = False,
    target_event: str | None = None,
    keep_dislikes: bool = False,
) -> EventLog:
    """Read an event log from delimited text, JSON Lines, workbooks, Parquet files or data frames.

    Parameters
    ----------
    events : path or pandas.DataFrame
        One row for each choice, with at least `user_id` and `item_id`; or, with `choice_id` and `chosen`,
        one row for each alternative. A directory that contains `events.csv` or `events.parquet` stands for
        that file and for the `items` file in it.
    items : path or pandas.DataFrame, optional
        One row for each item version. By default, the catalogue is the items that occur in the events.
    users : path or pandas.DataFrame, optional
        One row for each user, with `user_id` and any traits. `learned` uses them as the user's features.
    features : sequence of str, optional
        The columns of the items or the events to use as features. By default, the items' numeric columns
        that are not identifiers and, in long format, those that differ between a choice's alternatives.
    also_features : sequence of str
        Features to read in addition, such as those that a model file names.
    optional_features : sequence of str
        Like `also_features`, but read only if the sources have them.
    keep : sequence of str
        Columns of the events to store in `EventLog.extra_columns`, where present.
    columns : mapping of str to str, optional
        Maps standard column names to those of the sources, as in `{"user_id": "customer"}`.
    spelling : Spelling, optional
        The number and date formats, where the values are ambiguous, and the time zone.
    file_format, items_format, users_format : FileFormat, optional
        The header, sheet, delimiter and text encoding of the events, the items and the users.
    missing_rating : float, optional
        The number in the column `rating` that means "not rated".
    rating_range : tuple of (float, float), optional
        The lowest and the highest valid rating. Without it or `missing_rating`, ratings that are 0 far more
        often than their scale suggests are rejected as ambiguous.
    encoding : Encoding, optional
        The text and categorical item columns to encode as features.
    keep_constant_ratings : bool, default False
        By default, ten or more ratings that are all equal, from at least two users, are read as unrated
        choices.
    target_event : str, optional
        The `event_type` to predict. Events of other types are then only history.
    keep_dislikes : bool, default False
        Whether to keep the events of the type "dislike", which are not choices, for an import.

    Returns
    -------
    EventLog
        The events, sorted by user, episode and time.

    Raises
    ------
    InputError
        If a source cannot be read, a required column is missing, or a cell is invalid or ambiguous. The
        message gives the file, the row and the column.
    """
    tables = open_log_tables(
        events,
        items,
        users,
        features=features,
        also_features=also_features,
        optional_features=optional_features,
        columns=columns,
        spelling=spelling,
        file_format=file_format,
        items_format=items_format,
        users_format=users_format,
        encoding=encoding,
    )
    log = build_log(tables, keep=keep, missing_rating=missing_rating, rating_range=rating_range)
    if not keep_dislikes:
        log = select_choices(log, target_event)
    if not keep_constant_ratings:
        log = _drop_constant_ratings(log)
    return log if tables.users is None else _add_traits(log, tables.users)


def open_log_tables(
    events: Source,
    items: Source | None = None,
    users: Source | None = None,
    *,
    features: Sequence[str] | None = None,
    also_features: Sequence[str] = (),
    optional_features: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    spelling: Spelling | None = None,
    file_format: FileFormat | None = None,
    items_format: FileFormat | None = None,
    users_format: FileFormat | None = None,
    encoding: Encoding | None = None,
    temp_directory: Path | None = None,
) -> LogTables:
    """Load the sources of `read_log` and select the features. The events may spill to `temp_directory`."""
    open_table = partial(SourceTable, columns=columns, spelling=spelling)
    events, items = find_files(events, items)
    event_table = open_table(
        events,
        expected=_REQUIRED_COLUMNS,
        label="events",
        file_format=file_format,
        temp_directory=temp_directory,
    )
    is_long = all(name in event_table for name in LONG_FORMAT_COLUMNS)
    if not is_long:
        reject_unmapped_long_format(event_table, list_unused_columns(event_table))
    event_table.require_columns(_REQUIRED_COLUMNS)
    item_table = (
        None if items is None else open_table(items, ["item_id"], label="items", file_format=items_format)
    )
    user_table = (
        None if users is None else open_table(users, ["user_id"], label="users", file_format=users_format)
    )
    tables = [table for table in (event_table, item_table, user_table) if table is not None]
    for name, source_name in (columns or {}).items():
        if not any(name in table.renamed_columns for table in tables):
            raise InputError(f"no file has the column {source_name!r} that is to be read as {name}")
    if not len(event_table):
        raise InputError(f"{event_table.label} has a header and no events")

    encoding = encoding or Encoding()
    alternatives = Alternatives.from_table(event_table) if is_long else None
    selection = select_features(
        event_table,
        item_table,
        alternatives=alternatives,
        encoding=encoding,
        requested=None if features is None else _wrap_string(features),
        required=[
            *_wrap_string(also_features),
            *select_available_features(optional_features, event_table, item_table),
        ],
    )
    return LogTables(event_table, item_table, user_table, alternatives, selection, encoding)


def build_log(
    tables: LogTables,
    *,
    keep: Sequence[str] = (),
    missing_rating: float | None,
    rating_range: tuple[float, float] | None,
) -> EventLog:
    """Read all events of `tables` into memory, dislikes and constant ratings included."""
    alternatives = tables.alternatives
    table = tables.events.select_rows(alternatives.chosen_rows) if alternatives else tables.events
    log = tables.read_rows(table, keep=_wrap_string(keep))
    ratings = table.fetch_floats(
        build_rating_sql(table, missing_rating=missing_rating, rating_range=rating_range)
    )
    log = inspect_unused_columns(replace(log, rating=ratings[log.row]), table)
    if "event_id" in log.extra_columns:
        log = merge_duplicate_events(log, table)
    if identifiers := tables.features.identifiers:
        log = replace(log, warnings=(*log.warnings, IdentifierColumns(identifiers)))
    if alternatives:
        skipped = [UnansweredChoices(alternatives.unanswered_count)] if alternatives.unanswered_count else []
        log = replace(log, row=alternatives.chosen_rows[log.row], warnings=(*log.warnings, *skipped))
    return log


def read_items(items: Source, **reader_options: Any) -> LogCatalogue:
    """Read a catalogue without events.

    Parameters
    ----------
    items : path or pandas.DataFrame
        One row for each item version, with at least `item_id`.
    **reader_options
        The keyword arguments of `read_log`.

    Returns
    -------
    LogCatalogue

    Raises
    ------
    InputError
        If the source cannot be read, has no rows, or has an invalid or ambiguous cell.
    """
    return read_items_as_log(items, **reader_options).items


def read_items_as_log(items: Source, **reader_options: Any) -> EventLog:
    """Return a log with the catalogue `items` and one placeholder event."""
    table_options: dict[str, Any] = {name: reader_options.get(name) for name in ("columns", "spelling")}
    table = SourceTable(
        items, ["item_id"], label="items", file_format=reader_options.get("items_format"), **table_options
    )
    if not len(table):
        raise InputError(f"{table.label} has a header and no items")
    has_dates = any(table.read_times(name)[1] for name in ("valid_from", "valid_to") if name in table)
    event = {
        "user_id": "placeholder",
        "item_id": table.read_labels("item_id", required=True)[1][0],
        "timestamp": pd.Timestamp(0) if has_dates else 0,
        "episode": "1" if "episode" in table else None,
    }
    return read_log(pd.DataFrame([event]), items, **reader_options)


def find_files(events: Source, items: Source | None) -> tuple[Source, Source | None]:
    """Resolve a directory that contains an `events` file to that file and, by default, its `items` file."""
    if not isinstance(events, str | os.PathLike):
        return events, items

    def find_table_file(stem: str) -> Path | None:
        paths = [path for suffix in (".parquet", ".csv") if (path := Path(events, stem + suffix)).exists()]
        if len(paths) > 1:
            raise InputError(f"{events} contains both {paths[0].name} and {paths[1].name}; pass one file")
        return paths[0] if paths else None

    if (events_file := find_table_file("events")) is None:
        return events, items
    return events_file, find_table_file("items") if items is None else items


def _wrap_string(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _drop_constant_ratings(log: EventLog) -> EventLog:
    if (rating := find_constant_rating(log.rating, len(log.users))) is None:
        return log
    absent = np.full(len(log), np.nan)
    return replace(log, rating=absent, rated_at=absent, warnings=(*log.warnings, ConstantRatings(rating)))


def _add_traits(log: EventLog, table: SourceTable) -> EventLog:
    log = add_user_features(log, table)
    _, ids = table.read_labels("user_id")
    reject_float_ids(table, "user_id", ids, known_ids=log.users, label="the events")
    missing_count = len(log.users.difference(ids))
    if missing_count == len(log.users):
        raise InputError(f"{table.label} lists none of the users in the events, such as {log.users[0]!r}")
    warnings = (UsersWithoutTraits(missing_count, table.label),) if missing_count else ()
    traits = table.read_frame(text=["user_id"]).set_index("user_id").reindex(log.users)
    return replace(log, traits=traits, warnings=log.warnings + warnings)
