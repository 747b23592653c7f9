"""Reads an event log of any length in bounded memory, as a DuckDB table that spills to disk.

It accepts and rejects the same files as `read_log`. Formats are inferred and cells are validated in SQL. The
catalogue and the checks across columns depend on few rows, which are selected and read as an `EventLog`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from explorank.data.duplicates import merge_duplicate_rows
from explorank.data.logs.diagnostics import IdentifierColumns, RepeatedEventIds
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.event_reader import create_repeat_error, inspect_unused_columns, list_inline_features
from explorank.data.logs.long_format import remove_choice_set_rows
from explorank.data.logs.ratings import build_rating_sql
from explorank.data.logs.reader import LogTables, build_log, open_log_tables
from explorank.data.logs.signals import has_signal_columns, read_signal_columns
from explorank.data.logs.sources import Source
from explorank.data.logs.table import SourceTable
from explorank.models.arrays import Ints, Mask

_TEXT_COLUMNS = (
    "user_id",
    "item_id",
    "episode",
    "market",
    "event_id",
    "decision_id",
    "event_type",
    "category",
)
_MAX_ROW_COUNT = 2**40
_BATCH_ROW_COUNT = 100_000


@dataclass(frozen=True)
class DiskLog:
    """The table `events` of `database`, in no particular order, with repeats of an `event_id` merged.

    It has `row`, `user_id`, `item_id`, `time` and `rating` as in `EventLog`, with null for NaN, and
    `feature0` and so on for the `inline_feature_names`. It has `rated_at`, `context`, `user_features` and the
    other `_TEXT_COLUMNS` only if the source has them.

    `outline` has the whole log's catalogue, markets and warnings, but only some of its events: those with the
    extreme times, and one each that is forced, has an episode or has a choice set.
    """

    database: duckdb.DuckDBPyConnection
    outline: EventLog


def read_disk_log(
    events: Source,
    *,
    temp_directory: Path,
    missing_rating: float | None = None,
    rating_range: tuple[float, float] | None = None,
    **table_options: Any,
) -> DiskLog:
    """Read a log with its dislikes and constant ratings. `table_options` are those of `open_log_tables`.

    A log in long format is read in memory first.
    """
    tables = open_log_tables(events, temp_directory=temp_directory, **table_options)
    table = tables.events
    if tables.alternatives:
        log = build_log(tables, missing_rating=missing_rating, rating_range=rating_range)
        _create_events_from_log(table.database, log)
        return DiskLog(table.database, remove_choice_set_rows(log) if log.choice_set_rows else log)

    table.validate_ids("user_id")
    columns = {name: table.build_text_sql(name) for name in _TEXT_COLUMNS if name in table}
    times = {name: table.build_time_sql(name)[0] for name in ("timestamp", "rated_at") if name in table}
    features = [*map(table.build_number_sql, list_inline_features(table, tables.features.names))]
    table.validate_ids("item_id")
    columns |= {name: f"signals.{name}" for name in _create_signals(table)}
    outline = _read_outline(tables, times=times, features=features)
    columns["rating"] = build_rating_sql(table, missing_rating=missing_rating, rating_range=rating_range)
    outline = inspect_unused_columns(outline, table)

    columns |= {f"feature{index}": feature for index, feature in enumerate(features)}
    columns |= {"row": "cells.rowid", "time": "cells.rowid::DOUBLE"}
    if outline.time_kind != "rows":
        columns["time"] = times["timestamp"]
    if "rated_at" in times:
        columns["rated_at"] = times["rated_at"]
    table.database.execute(
        f"""CREATE TABLE events AS SELECT {", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())}
        FROM cells {"POSITIONAL JOIN signals" * has_signal_columns(table)};
        DROP TABLE cells; DROP TABLE IF EXISTS signals"""
    )
    warnings = list(outline.warnings)
    if "event_id" in table and (repeat_count := _merge_duplicate_events(table)):
        warnings.append(RepeatedEventIds(repeat_count))
    if tables.features.identifiers:
        warnings.append(IdentifierColumns(tables.features.identifiers))
    return DiskLog(table.database, replace(outline, warnings=tuple(warnings)))


def iter_groups(batches: Iterable[pa.RecordBatch], keys: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the rows of `batches`, divided so that consecutive rows with equal `keys` stay together."""
    pending: list[pa.RecordBatch] = []
    for batch in batches:
        (starts,) = find_group_starts(batch, keys)[1:].nonzero()
        end = int(starts[-1]) + 1 if len(starts) else 0
        if end or (pending and any(pending[-1][key][-1] != batch[key][0] for key in keys)):
            yield pa.Table.from_batches([*pending, batch.slice(0, end)]).combine_chunks()
            pending = []
        pending.append(batch.slice(end))
    if pending:
        yield pa.Table.from_batches(pending).combine_chunks()


def find_group_starts(table: pa.Table | pa.RecordBatch, keys: Sequence[str]) -> Mask:
    """Return whether each row is the first, or differs from the previous one in the non-null `keys`."""
    is_start: Mask = np.zeros(table.num_rows, bool)
    is_start[0] = True
    for key in keys:
        is_start[1:] |= np.asarray(pc.not_equal(table[key][1:], table[key][:-1]), bool)
    return is_start


def _create_signals(table: SourceTable) -> list[str]:
    """Create the table `signals` with the result of `read_signal_columns`, and return its column names."""
    names: list[str] = []
    for rows in table.iter_row_ranges(_BATCH_ROW_COUNT) if has_signal_columns(table) else ():
        columns = {name: pa.array(texts, pa.string()) for name, texts in read_signal_columns(rows).items()}
        table.database.register("batch", pa.table(columns))
        table.database.execute(f"{'INSERT INTO signals' if names else 'CREATE TABLE signals AS'} FROM batch")
        names = list(columns)
    return names


def _read_outline(tables: LogTables, *, times: dict[str, str], features: list[str]) -> EventLog:
    """Read the rows that decide the catalogue, and the first that fails each check of `read_events`."""
    table = tables.events
    conditions = [f"{time} IS {state}" for time in times.values() for state in ("NULL", "NOT NULL")]
    if len(times) == 2:
        conditions.append(f"{times['rated_at']} < {times['timestamp']}")
    if "forced" in table:
        conditions.append(table.build_boolean_sql("forced"))
    if "episode" in table:
        conditions.append(f"{table.build_text_sql('episode')} IS NOT NULL")
    aggregates = ["min(rowid)", *(f"min(rowid) FILTER ({condition})" for condition in conditions)]
    aggregates += [
        f"arg_{end}(rowid, nullif({time}, 0))" for time in times.values() for end in ("min", "max")
    ]
    aggregates += [str(row) for time in times.values() for row, _ in table.list_time_unit_rows(time)]
    item = table.build_text_sql("item_id")
    market = table.build_text_sql("market") if "market" in table else "NULL::VARCHAR"
    queries = [
        f"SELECT min(rowid) AS first_row, count(*) AS row_count FROM cells GROUP BY {item}, {market}",
        f"SELECT unnest(rows), 0 FROM (SELECT [{', '.join(aggregates)}] AS rows FROM cells)",
    ]
    if features:
        # One integer orders the rows by time and then by row. A FILTER for each feature would need gigabytes.
        time = f"least(greatest(coalesce({times.get('timestamp', 'NULL')}, 0), -1e20), 1e20)"
        keys = f"SELECT *, ({time} * 1e6)::HUGEINT * {_MAX_ROW_COUNT} + rowid AS order_key FROM cells"
        first_keys = ", ".join(
            f"min(CASE WHEN {feature} NOT NULL THEN order_key END)" for feature in features
        )
        queries.append(
            f"""SELECT (unnest(first_keys) & {_MAX_ROW_COUNT - 1})::BIGINT, 0
            FROM (SELECT [{first_keys}] AS first_keys FROM ({keys}) GROUP BY {item})"""
        )
    if "choice_set" in table:
        members = (
            f"SELECT rowid AS source_row, unnest({table.build_list_sql('choice_set')}) AS member FROM cells"
        )
        queries.append(f"SELECT min(source_row), 0 FROM ({members}) GROUP BY member")
    selected = table.database.execute(
        f"""SELECT first_row, sum(row_count)::BIGINT AS row_count FROM ({" UNION ALL ".join(queries)})
        WHERE first_row NOT NULL GROUP BY first_row ORDER BY first_row"""
    ).fetchnumpy()
    rows: Ints = np.asarray(selected["first_row"])
    return tables.read_rows(table.select_rows(rows), row_counts=np.asarray(selected["row_count"]))


def _merge_duplicate_events(table: SourceTable) -> int:
    """Like `merge_duplicate_events`. Return the number of rows that were removed from `events`."""
    database = table.database
    names = database.table("events").columns
    database.execute(
        """CREATE TABLE repeated AS SELECT hash(user_id, event_id) AS key FROM events WHERE event_id NOT NULL
        GROUP BY key HAVING count(*) > 1"""
    )
    if not database.execute("FROM repeated LIMIT 1").fetchall():
        return 0
    database.execute("CREATE TABLE merges (row BIGINT, is_first BOOLEAN, rating DOUBLE, rated_at DOUBLE)")
    rated_at = "events.rated_at" if "rated_at" in names else "NULL::DOUBLE"
    event_type = "event_type" if "event_type" in names else "NULL::VARCHAR"
    repeats = database.cursor().sql(
        f"""SELECT user_id, event_id, row, item_id, rating, time, {rated_at} AS rated_at,
            {event_type} AS event_type
        FROM events SEMI JOIN repeated ON hash(user_id, event_id) = key WHERE event_id NOT NULL
        ORDER BY user_id, event_id, {"episode NULLS FIRST, " * ("episode" in names)} time, row"""
    )
    conflict_rows: list[int] = []
    repeat_count = 0
    for batch in iter_groups(repeats.to_arrow_reader(_BATCH_ROW_COUNT), ["user_id", "event_id"]):
        event_index: Ints = np.cumsum(find_group_starts(batch, ["user_id", "event_id"])) - 1
        rows: Ints = batch["row"].to_numpy()
        merged = merge_duplicate_rows(
            event_index,
            items=pd.factorize(batch["item_id"].to_numpy())[0],
            ratings=batch["rating"].to_numpy(),
            times=batch["time"].to_numpy(),
            rated_at=batch["rated_at"].to_numpy(),
            event_types=pd.factorize(batch["event_type"].to_numpy())[0],
        )
        conflict_rows += np.sort(rows[merged.conflicts])[:1].tolist()
        repeat_count += len(rows) - len(merged.first_rows)
        columns = {
            "row": rows,
            "is_first": merged.first_rows[event_index] == np.arange(len(rows)),
            "rating": merged.ratings[event_index],
            "rated_at": merged.rated_at[event_index],
        }
        database.register("batch", _build_table(columns))
        database.execute("INSERT INTO merges FROM batch")
    if conflict_rows:
        raise create_repeat_error(table, min(conflict_rows))
    others = ", ".join(f'events."{name}"' for name in names if name not in ("rating", "rated_at"))
    database.execute(
        f"""CREATE OR REPLACE TABLE events AS SELECT {others},
            coalesce(merges.rating, events.rating) AS rating,
            CASE WHEN is_first THEN merges.rated_at ELSE {rated_at} END AS rated_at
        FROM events LEFT JOIN merges USING (row) WHERE is_first IS NOT false;
        DROP TABLE merges; DROP TABLE repeated"""
    )
    return repeat_count


def _create_events_from_log(database: duckdb.DuckDBPyConnection, log: EventLog) -> None:
    labels = {
        "user_id": (log.user, log.users),
        "item_id": (log.item, log.items.ids),
        "episode": (log.episode, log.episodes),
        "market": (log.market, log.markets),
    }
    columns = {
        name: pa.array(ids.tolist(), pa.string()).take(pa.array(codes, mask=codes < 0))
        for name, (codes, ids) in labels.items()
    }
    for name in (*_TEXT_COLUMNS, "context", "user_features"):
        if name in log.extra_columns:
            columns[name] = pa.array(log.extra_columns[name].to_numpy(object), pa.string(), from_pandas=True)
    columns |= {"row": log.row, "time": log.time, "rating": log.rating, "rated_at": log.rated_at}
    columns |= {f"feature{index}": values for index, values in enumerate(log.inline_features.T)}
    database.register("batch", _build_table(columns))
    database.execute("DROP TABLE cells; CREATE TABLE events AS FROM batch")
    database.unregister("batch")


def _build_table(columns: dict[str, Any]) -> pa.Table:
    """NaN becomes null."""
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
