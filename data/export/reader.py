"""Reads an export back as the store's records, for restores, decision replay and off-policy estimates."""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter, methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from explorank.data.export.manifest import compute_checksums, read_manifest
from explorank.data.export.parquet import Row, TableSchema, open_database, read_parts
from explorank.data.export.sequence import SEQUENCE, parse_sequence_row
from explorank.data.export.tables import (
    DECISIONS,
    ENTRIES,
    EXPOSURES,
    ITEMS,
    SETTINGS,
    parse_decision_row,
    parse_entry_rows,
    parse_item_row,
    parse_setting_row,
)
from explorank.data.records import CheckpointKey, Decision, Document, Event, Exposure, SequenceEntry
from explorank.models.errors import InputError

_BATCH_ROW_COUNT = 10_000


class ExportedDecision(NamedTuple):
    """A decision of one user. A `cited` one never expires."""

    user_id: str
    decision: Decision
    cited: bool


class ExportReader:
    """Streams the tables under `store/`, one part at a time. Document versions are those of the export.

    The constructor and every method raise `InputError` for an incomplete or corrupt export.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.manifest = read_manifest(self.directory)

    def verify_checksums(self) -> None:
        """Checks that the files under `store/` are exactly those that were exported."""
        if mismatches := compute_checksums(self.directory).items() ^ self.manifest.checksums.items():
            path = self.directory / min(mismatches)[0]
            raise InputError(f"{path} does not match the checksums in the manifest; copy the export again")

    def count_rows(self, table: TableSchema) -> int:
        """Returns the manifest's row count of a table."""
        return self.manifest.rows[table.path]

    def iter_documents(self) -> Iterator[Document]:
        """Yields every version of every item, model and setting, in version order."""
        items = map(parse_item_row, self._iter_rows(ITEMS))
        settings = map(parse_setting_row, self._iter_rows(SETTINGS))
        return heapq.merge(items, settings, key=attrgetter("version"))

    def iter_sequence(self) -> Iterator[SequenceEntry | tuple[CheckpointKey, bytes]]:
        """Yields the entries of the choice sequence in order, then each checkpoint with its key."""
        return map(parse_sequence_row, self._iter_rows(SEQUENCE))

    def iter_logs(self, *, with_decisions_only: bool = False) -> Iterator[tuple[str, list[Event]]]:
        """Yields each user's id and events in arrival order, by user id."""
        for user_id, parts in groupby(self.iter_log_parts(with_decisions_only), itemgetter(0)):
            yield user_id, [event for _, events in parts for event in events]

    def iter_log_parts(self, with_decisions_only: bool = False) -> Iterator[tuple[str, list[Event]]]:
        """Like `iter_logs`, but a log may come in several consecutive parts, each of a bounded length."""
        for rows in self._query_parts(
            ENTRIES, with_decisions_only, methodcaller("to_arrow_reader", _BATCH_ROW_COUNT)
        ):
            events = parse_entry_rows(rows)
            runs = pc.run_end_encode(rows["user_id"])
            spans = pairwise([0, *runs.run_ends.to_pylist()])
            for user_id, (start, end) in zip(runs.values.to_pylist(), spans, strict=True):
                yield user_id, events[start:end]

    def iter_decisions(self) -> Iterator[ExportedDecision]:
        """Yields every decision, by user id and then by time."""
        for row in self._iter_rows(DECISIONS):
            yield ExportedDecision(row.user_id, parse_decision_row(row), row.cited)

    def iter_exposures(self) -> Iterator[Exposure]:
        """Yields every user's exposure, by user id."""
        for row in self._iter_rows(EXPOSURES):
            yield Exposure._make(getattr(row, name) for name in Exposure._fields)

    def iter_users_with_decisions(self) -> Iterator[tuple[str, list[Event], list[Decision]]]:
        """Yields (user id, events in arrival order, decisions by time) for each user who has decisions."""
        logs = self.iter_logs(with_decisions_only=True)
        log = next(logs, None)
        for user_id, group in groupby(self.iter_decisions(), itemgetter(0)):
            events: list[Event] = []
            if log and log[0] == user_id:
                events = log[1]
                log = next(logs, None)
            yield user_id, events, [exported.decision for exported in group]

    def _iter_rows(self, table: TableSchema) -> Iterator[Row]:
        for values in self._query_parts(table, False, methodcaller("fetchall")):
            yield table.row_type(*values)

    def _query_parts[T](
        self, table: TableSchema, with_decisions_only: bool, fetch: Callable[[Any], Iterable[T]]
    ) -> Iterator[T]:
        query = f"SELECT {table.build_select_list('epoch_us')} FROM part"
        with open_database() as database:
            try:
                if with_decisions_only:
                    decisions = read_parts(database, self._list_parts(DECISIONS))
                    decisions.select("user_id").distinct().create("decision_users")
                    query += " WHERE user_id IN (FROM decision_users) ORDER BY user_id, position"
                for part in self._list_parts(table):
                    rows = read_parts(database, [part])
                    # An export of an earlier release lacks the columns that were added since.
                    added = [
                        f"NULL::{sql_type} AS {name}"
                        for name, sql_type in table.columns.items()
                        if name not in rows.columns
                    ]
                    yield from fetch(rows.select(", ".join(["*", *added])).query("part", query))
            except duckdb.Error, pa.ArrowException, OSError:
                raise InputError(
                    f"a file under {self.directory / 'store'} is missing or damaged; copy the export again"
                ) from None

    def _list_parts(self, table: TableSchema) -> list[Path]:
        names = sorted(name for name in self.manifest.checksums if name.startswith(f"{table.path}/"))
        return [self.directory / name for name in names]
