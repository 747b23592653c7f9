"""Builds an `EventLog` from the table of events."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from explorank.data.database import normalize_column_name
from explorank.data.duplicates import merge_duplicate_rows
from explorank.data.logs.catalogue_reader import (
    EventColumns,
    LabelColumn,
    read_catalogue,
)
from explorank.data.logs.diagnostics import (
    RepeatedEventIds,
    find_rating_columns,
    validate_file_order,
)
from explorank.data.logs.event_log import EventLog, TimeKind
from explorank.data.logs.long_format import Alternatives
from explorank.data.logs.ragged import RaggedArray
from explorank.data.logs.signals import (
    SIGNAL_COLUMNS,
    get_event_types,
    read_signal_columns,
)
from explorank.data.logs.table import SourceTable
from explorank.data.logs.time_units import have_different_units
from explorank.models.arrays import Floats, Ints
from explorank.models.errors import InputError

_EXTRA_COLUMNS = ("event_id", "decision_id", "category", "prior_mean", "propensity", "shown", *SIGNAL_COLUMNS)
_CORE_COLUMNS = ("user_id", "item_id", "rating", "timestamp", "rated_at", "forced", "choice_set")
RESERVED_KEYS = frozenset(map(normalize_column_name, _CORE_COLUMNS + _EXTRA_COLUMNS))


def read_events(
    table: SourceTable,
    items: SourceTable | None,
    *,
    alternatives: Alternatives | None,
    feature_names: tuple[str, ...],
    encoded_features: Mapping[str, Floats],
    string_columns: Mapping[str, NDArray[Any]],
    keep: Sequence[str],
    row_counts: Ints | None = None,
) -> EventLog:
    """Read `table`, with one row for each event, except its ratings. All `alternatives` describe items.

    `row_counts` has the number of events that each row stands for in messages, if that is not 1.
    """
    row_count = len(table)
    all_rows = alternatives.table if alternatives else table
    chosen = alternatives.chosen_rows if alternatives else slice(None)
    user, users = table.read_labels("user_id", required=True)
    time, rated_at, time_kind = _read_event_times(table)
    inline_names = list_inline_features(table, feature_names)
    inline_features = np.empty((len(all_rows), len(inline_names)))
    for column, name in enumerate(inline_names):
        inline_features[:, column] = all_rows.read_numbers(name)
    choice_sets, choice_set_ids = (
        table.read_lists("choice_set")
        if "choice_set" in table and not alternatives
        else (None, pd.Index([], dtype=object))
    )
    events = EventColumns(
        table=all_rows,
        item=alternatives.item if alternatives else LabelColumn.from_table(table, "item_id", required=True),
        market=LabelColumn.from_table(all_rows, "market"),
        episode=LabelColumn.from_table(all_rows, "episode"),
        time=alternatives.expand_to_rows(time) if alternatives else time,
        time_kind=time_kind,
        inline_features=dict(zip(inline_names, inline_features.T, strict=True)),
        choice_sets=choice_sets,
        choice_set_ids=choice_set_ids,
        row_counts=np.broadcast_to(1, len(all_rows)) if row_counts is None else row_counts,
    )
    catalogue, markets, episodes, warnings = read_catalogue(
        items,
        events,
        feature_names=feature_names,
        encoded_features=encoded_features,
        string_columns=string_columns,
    )
    if choice_sets is not None:
        members = LabelColumn(choice_sets.values, choice_set_ids)
        choice_sets = RaggedArray(choice_sets.starts, members.recode_to(catalogue.ids))
    extra_names = [name for name in (*_EXTRA_COLUMNS, *keep) if name in table]
    item = events.item.recode_to(catalogue.ids)
    log = EventLog(
        users=users,
        markets=markets,
        episodes=episodes,
        items=catalogue,
        user=user,
        item=item[chosen],
        rating=np.full(row_count, np.nan),
        time=time,
        rated_at=rated_at,
        market=events.market.recode_to(markets)[chosen],
        episode=events.episode.recode_to(episodes)[chosen],
        forced=table.read_booleans("forced") if "forced" in table else np.zeros(row_count, bool),
        row=np.arange(row_count),
        inline_feature_names=inline_names,
        inline_features=inline_features[chosen],
        choice_sets=choice_sets,
        extra_columns=pd.DataFrame(
            {name: table.read_text(name) for name in extra_names} | read_signal_columns(table),
            pd.RangeIndex(row_count),
        ),
        traits=pd.DataFrame(index=users),
        time_kind=time_kind,
        warnings=warnings,
    )
    if alternatives:
        log = alternatives.attach_choice_sets(log, item=item, inline_features=inline_features)
    return log.select_events(np.lexsort((log.time, log.episode, log.user)))


def list_inline_features(table: SourceTable, feature_names: Sequence[str]) -> tuple[str, ...]:
    """Return the features, and `prior_mean`, that are columns of the events."""
    names = [name for name in feature_names if normalize_column_name(name) not in RESERVED_KEYS]
    return tuple(name for name in (*names, "prior_mean") if name in table)


def list_unused_columns(table: SourceTable, used: Sequence[str] = ()) -> list[str]:
    """Return the columns of the events that have no standard meaning and are not among `used`."""
    keys = RESERVED_KEYS | set(map(normalize_column_name, ("market", "episode", *used)))
    return [name for name in table.column_names if normalize_column_name(name) not in keys]


def inspect_unused_columns(log: EventLog, table: SourceTable) -> EventLog:
    """Look for missing timestamps or ratings under other column names."""
    unused = list_unused_columns(table, log.inline_feature_names)
    if log.time_kind == "rows":
        validate_file_order(table, unused)
    if "rating" in table:
        return log
    return replace(log, rating_column_candidates=find_rating_columns(table, unused))


def merge_duplicate_events(log: EventLog, table: SourceTable) -> EventLog:
    """Merge the rows of one user that share an `event_id`. A later row may supply the rating."""
    ids, _ = pd.factorize(log.extra_columns["event_id"])
    event_index, distinct = pd.factorize(np.where(ids < 0, -1 - log.row, ids * len(log.users) + log.user))
    if len(distinct) == len(log):
        return log
    merged = merge_duplicate_rows(
        event_index,
        items=log.item,
        ratings=log.rating,
        times=log.time,
        rated_at=log.rated_at,
        event_types=get_event_types(log)[0] - 1,
    )
    if merged.conflicts.any():
        raise create_repeat_error(table, int(log.row[merged.conflicts].min()))
    return replace(
        log.select_events(merged.first_rows),
        rating=merged.ratings,
        rated_at=merged.rated_at,
        warnings=(*log.warnings, RepeatedEventIds(len(log) - len(distinct))),
    )


def create_repeat_error(table: SourceTable, row: int) -> InputError:
    """Return the error for a row that conflicts with an earlier one that has its `event_id`."""
    problem = "repeats an earlier event of this user with another item, rating or type; give each its own id"
    return table.create_cell_error(row, "event_id", problem)


def _read_event_times(table: SourceTable) -> tuple[Floats, Floats, TimeKind]:
    """Return `time`, `rated_at` and `time_kind`."""
    absent = np.full(len(table), np.nan), False
    time, time_is_date = table.read_times("timestamp") if "timestamp" in table else absent
    rated_at, rated_at_is_date = table.read_times("rated_at") if "rated_at" in table else absent
    (late_rows,) = np.isfinite(rated_at).nonzero()
    if np.isnan(time).all():
        if len(late_rows):
            raise table.create_cell_error(late_rows[0], "rated_at", "requires a timestamp; add that column")
        return np.arange(len(time), dtype=np.float64), rated_at, "rows"
    if (missing := np.isnan(time)).any():
        raise table.create_cell_error(
            missing.argmax(), "timestamp", "is empty, unlike in other rows; fill it in"
        )
    if len(late_rows) and time_is_date != rated_at_is_date:
        raise table.create_cell_error(
            late_rows[0], "rated_at", "must be like timestamp: both dates, or both numbers"
        )
    if len(late_rows) and not time_is_date and have_different_units(time, rated_at):
        problem = "must have the unit of timestamp, such as seconds or milliseconds"
        raise table.create_cell_error(late_rows[0], "rated_at", problem)
    if (inverted := rated_at < time).any():
        raise table.create_cell_error(inverted.argmax(), "rated_at", "is before the timestamp; correct it")
    return time, rated_at, "dates" if time_is_date else "numbers"
