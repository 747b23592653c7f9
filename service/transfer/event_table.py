"""A log's events on disk, in the store's terms and within the HTTP API's limits, read a batch at a time."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from explorank.data.diagnostics import Diagnostic
from explorank.data.logs.diagnostics import DuplicateRows
from explorank.data.logs.disk_log import DiskLog, find_group_starts, iter_groups
from explorank.data.signals import MAX_EVENT_TYPE_LENGTH
from explorank.models.arrays import Floats, Ints
from explorank.models.errors import InputError
from explorank.service import limits
from explorank.service.engine.ratings import validate_event_time
from explorank.service.transfer.import_columns import (
    collect_event_warnings,
    convert_times,
    infer_time_unit,
    validate_lengths,
)
from explorank.service.transfer.signal_import import encode_attribute_text

_MAX_LENGTHS = {
    **dict.fromkeys(("user_id", "market", "category", "event_id"), limits.MAX_ID_LENGTH),
    "event_type": MAX_EVENT_TYPE_LENGTH,
}
_MAX_SMALL_USER_EVENTS = 20_000
_PAGE_SIZE = 5000
_ATTRIBUTE_CACHE_SIZE = 10_000


class RatingStatistics(NamedTuple):
    """Of the events that have a rating. Only `rating_count` is set if there are none."""

    rating_count: int
    low: float
    high: float
    mean: float
    variance: float


class EventColumns:
    """Some events of an `EventTable`. Those of one user are consecutive."""

    def __init__(self, table: pa.Table, source: EventTable) -> None:
        self._table = table
        self._source = source
        self.row: Ints = table["row"].to_numpy()
        self.time: Ints = table["stored_time"].to_numpy()
        self.file_time = self._get_floats("time")  # orders the events that have no timestamps too
        self.rating = self._get_floats("rating")
        self.rated_at = convert_times(self._get_floats("rated_at"), source.time_unit)  # NaN unless it is late
        outline = source.outline
        self.inline_features = {
            name: self._get_floats(f"feature{index}")
            for index, name in enumerate(outline.inline_feature_names)
        }
        self.prior_mean = self.inline_features.pop("prior_mean", np.full(len(table), np.nan))
        self.item_row = outline.items.find_rows(
            table["item"].to_numpy(),
            time=self.file_time,
            episode=np.full(len(table), -1),
            market=table["market_code"].to_numpy(),
        )

    def __len__(self) -> int:
        return len(self._table)

    def list_users(self) -> list[tuple[str, int, int]]:
        """Returns each user's id, and the start and the end of their events."""
        (starts,) = find_group_starts(self._table, ["user_id"]).nonzero()
        user_ids = self._table["user_id"].take(starts).to_pylist()
        bounds = [*starts.tolist(), len(self)]
        return [(user_id, *span) for user_id, span in zip(user_ids, pairwise(bounds), strict=True)]

    def select_span(self, start: int, end: int) -> EventColumns:
        """Returns the events from `start` up to `end`."""
        return EventColumns(self._table[start:end], self._source)

    def list_strings(self, name: str) -> list[Any]:
        """Returns a text column of `DiskLog`, with None where it is empty or absent."""
        if name not in self._table.column_names:
            return [None] * len(self)
        strings: list[Any] = self._table[name].to_numpy().tolist()
        if name == "context":
            return [text and self._source.encode_attributes(text, name) for text in strings]
        return strings

    def _get_floats(self, name: str) -> Floats:
        if name not in self._table.column_names:
            return np.full(len(self), np.nan)
        return np.asarray(self._table[name].to_numpy(), np.float64)


class EventTable:
    """The constructor validates the events. A history is stored as the user `USER/EPISODE`."""

    def __init__(self, log: DiskLog) -> None:
        self.outline = log.outline
        self.time_unit = infer_time_unit(log.outline)
        self.encode_attributes = lru_cache(_ATTRIBUTE_CACHE_SIZE)(encode_attribute_text)
        self._database = log.database
        self._column_names = log.database.table("events").columns
        self._create_views()
        self._validate_events()
        self.event_count, first_time = self._fetch_row("SELECT count(*), min(time) FROM events")
        self.first_time = int(self._convert_times(np.array([first_time]))[0])
        self.ratings = RatingStatistics._make(
            self._fetch_row(
                "SELECT count(rating), min(rating), max(rating), avg(rating), var_pop(rating) FROM events"
            )
        )
        self.warnings: list[Diagnostic] = collect_event_warnings(
            log.outline, self.time_unit, duplicates=DuplicateRows(self._count_duplicate_rows())
        )

    def find_ratings_outside(self, low: float, high: float) -> tuple[int, float]:
        """Returns the number of ratings outside a range, and the first of them."""
        if not self.ratings.rating_count or low <= self.ratings.low <= self.ratings.high <= high:
            return 0, np.nan
        query = "SELECT count(*), arg_min(rating, row) FROM events WHERE rating NOT BETWEEN ? AND ?"
        count, first = self._fetch_row(query, low, high)
        return count, first

    def list_chosen_items(self) -> Ints:
        """Returns the items of the events, as indices into the catalogue's ids."""
        return np.asarray(
            self._database.execute("SELECT DISTINCT item FROM coded_events").fetchnumpy()["item"]
        )

    def find_similar_users(self, user_ids: pd.Index) -> pd.Index:
        """Returns the users of the events whose ids equal one of `user_ids`, except for a suffix `.0`."""
        self._database.register("listed_users", pa.table({"user_id": user_ids.tolist()}))
        integer = "regexp_replace(user_id, '[.,]0+$', '')"
        query = f"SELECT DISTINCT user_id FROM events WHERE {integer} IN (SELECT {integer} FROM listed_users)"
        return pd.Index(self._database.execute(query).fetchnumpy()["user_id"], dtype=object)

    def iter_small_users(self, event_count: int) -> Iterator[EventColumns]:
        """Yields batches of about `event_count` events of whole users, each user's in time order."""
        rows = self._query_rows(
            "FROM coded_events ANTI JOIN large_users USING (user_id) ORDER BY user_id, time, row"
        )
        for table in iter_groups(self._iter_batches(rows, event_count), ["user_id"]):
            yield EventColumns(table, self)

    def iter_large_users(self, event_count: int) -> Iterator[tuple[str, Iterator[EventColumns]]]:
        """Yields the other users, each with batches that have all events of an item at one stored time."""
        rows = self._query_rows(
            "FROM coded_events SEMI JOIN large_users USING (user_id) ORDER BY user_id, item, time, row"
        )
        tables = iter_groups(self._iter_batches(rows, event_count), ["user_id", "item", "stored_time"])
        batches = (EventColumns(table, self) for table in tables)
        spans = (
            (user_id, batch.select_span(start, end))
            for batch in batches
            for user_id, start, end in batch.list_users()
        )
        for user_id, group in groupby(spans, itemgetter(0)):
            yield user_id, map(itemgetter(1), group)

    def sort_records(self, pages: Iterable[tuple[Floats, Ints, list[bytes]]]) -> Iterator[list[bytes]]:
        """Takes pages of (`file_time`, `row`, records), and yields all records in that order."""
        with self._database.cursor() as cursor:
            cursor.execute("CREATE TEMP TABLE records (time DOUBLE, row BIGINT, record BLOB)")
            for times, rows, records in pages:
                cursor.register(
                    "page", pa.table([times, rows, pa.array(records, pa.binary())], ["t", "r", "b"])
                )
                cursor.execute("INSERT INTO records FROM page")
            for batch in cursor.sql("SELECT record FROM records ORDER BY time, row").to_arrow_reader(
                _PAGE_SIZE
            ):
                yield batch["record"].to_pylist()

    def iter_user_features(self) -> Iterator[tuple[str, int, str | None]]:
        """Yields the user, the time and the `user_features` of each event at which those change."""
        if "user_features" not in self._column_names:
            return
        rows = self._query_rows(
            """SELECT user_id, time, user_features FROM stored_events
            QUALIFY user_features IS DISTINCT FROM
                lag(user_features) OVER (PARTITION BY user_id ORDER BY time, row)
            ORDER BY user_id, time, row"""
        )
        previous_user_id = ""
        previous_features: str | None = None
        for batch in self._iter_batches(rows, _PAGE_SIZE):
            columns = batch.select(["user_id", "stored_time", "user_features"]).to_pydict().values()
            for user_id, time, text in zip(*columns, strict=True):
                features = text and self.encode_attributes(text, "user_features")
                if features != (previous_features if user_id == previous_user_id else None):
                    yield user_id, time, features
                previous_user_id = user_id
                previous_features = features

    def _create_views(self) -> None:
        for name, ids in (("item_codes", self.outline.items.ids), ("market_codes", self.outline.markets)):
            codes = np.arange(len(ids), dtype=np.int32)
            self._database.register(
                "codes", pa.table({"id": pa.array(ids.tolist(), pa.string()), "code": codes})
            )
            self._database.execute(f"CREATE TABLE {name} AS FROM codes")
        user_id = "concat_ws('/', user_id, episode)" if "episode" in self._column_names else "user_id"
        market = "market" if "market" in self._column_names else "NULL::VARCHAR"
        self._database.execute(
            f"""CREATE VIEW stored_events AS SELECT * REPLACE ({user_id} AS user_id) FROM events;
            CREATE VIEW coded_events AS SELECT stored_events.* EXCLUDE (item_id), items.code AS item,
                coalesce(markets.code, -1) AS market_code
            FROM stored_events JOIN item_codes AS items ON item_id = items.id
            LEFT JOIN market_codes AS markets ON {market} = markets.id;
            CREATE TABLE large_users AS SELECT user_id FROM stored_events
            GROUP BY user_id HAVING count(*) > {_MAX_SMALL_USER_EVENTS}"""
        )

    def _validate_events(self) -> None:
        names = self._column_names
        if "episode" in names:
            (shared_id,) = self._fetch_row(
                """SELECT min(id) FROM (SELECT concat_ws('/', user_id, episode) AS id FROM events
                GROUP BY id HAVING min(strlen(user_id)) < max(strlen(user_id)))"""
            )
            if shared_id is not None:
                raise InputError(f"two histories would both be stored as {shared_id!r}; rename one user")
        for name in filter(names.__contains__, ("context", "user_features")):
            query = f"SELECT {name}, min(row) FROM events WHERE {name} NOT NULL GROUP BY 1 ORDER BY 2"
            for batch in self._query_rows(query).to_arrow_reader(_PAGE_SIZE):
                for text, row in zip(*batch.to_pydict().values(), strict=True):
                    try:
                        self.encode_attributes(text, name)
                    except InputError as error:
                        raise InputError(error.message, f"{name} in data row {row + 1}") from None
        for name, column in (("timestamp", "time"), ("rated_at", "rated_at")):
            if column in names and self.outline.time_kind != "rows":
                time, row = self._fetch_row(f"SELECT max({column}), arg_max(row, {column}) FROM events")
                if time is not None:
                    (stored_time,) = self._convert_times(np.array([time])).tolist()
                    validate_event_time(stored_time, f"{name} in data row {row + 1}")
        for name in filter(names.__contains__, _MAX_LENGTHS):
            query = f"SELECT arg_max({name}, length({name})) FROM stored_events WHERE strlen({name}) > ?"
            validate_lengths(name, self._fetch_row(query, _MAX_LENGTHS[name]), _MAX_LENGTHS[name])

    def _count_duplicate_rows(self) -> int:
        if self.outline.time_kind == "rows":
            return 0
        (count,) = self._fetch_row(
            f"""SELECT sum(repeat_count) FROM (SELECT count(*) - 1 AS repeat_count FROM stored_events
            {"WHERE event_id IS NULL" * ("event_id" in self._column_names)}
            GROUP BY user_id, time, item_id, rating)"""
        )
        return int(count or 0)

    def _iter_batches(self, rows: duckdb.DuckDBPyRelation, row_count: int) -> Iterator[pa.RecordBatch]:
        for batch in rows.to_arrow_reader(row_count):
            yield batch.append_column("stored_time", pa.array(self._convert_times(batch["time"].to_numpy())))

    def _convert_times(self, times: Floats) -> Ints:
        if self.outline.time_kind == "rows":
            return np.zeros(len(times), np.int64)
        return convert_times(times, self.time_unit).astype(np.int64)

    def _query_rows(self, query: str) -> duckdb.DuckDBPyRelation:
        """Uses a connection of its own, because another query would end the stream of the result."""
        return self._database.cursor().sql(query)

    def _fetch_row(self, query: str, *parameters: Any) -> tuple[Any, ...]:
        return self._database.execute(query, parameters).fetchall()[0]
