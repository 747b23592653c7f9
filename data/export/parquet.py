"""Tables stored as directories of Parquet files ("parts"), so that memory holds one part at a time."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from explorank.data.database import connect_duckdb, escape_glob, quote_identifier

type Row = Any  # an instance of a `TableSchema.row_type`

TIMESTAMP = "TIMESTAMPTZ"  # in Python, an integer of microseconds since 1970

_PART_BYTES = 16 << 20  # of Arrow data, or of JSON, the encoding in which single rows reach DuckDB
_ARROW_TYPES = {
    "BIGINT": pa.int64(),
    "BOOLEAN": pa.bool_(),
    "DOUBLE": pa.float64(),
    "DOUBLE[]": pa.list_(pa.float64()),
    "FLOAT": pa.float32(),
    "MAP(VARCHAR, DOUBLE)": pa.map_(pa.string(), pa.float64()),
    TIMESTAMP: pa.timestamp("us", "UTC"),
    "VARCHAR": pa.string(),
    "VARCHAR[]": pa.list_(pa.string()),
}


def open_database(temp_directory: Path | None = None) -> duckdb.DuckDBPyConnection:
    """Opens a single-threaded database that sorts in `temp_directory` beyond its memory limit."""
    return connect_duckdb(temp_directory, threads=1, memory_limit="1GB")


def read_parts(database: duckdb.DuckDBPyConnection, parts: Sequence[Path]) -> duckdb.DuckDBPyRelation:
    """Returns the concatenation of Parquet files as a lazy relation."""
    return database.read_parquet([escape_glob(part) for part in parts], hive_partitioning=False)


def open_parquet_writer(path: Path, schema: pa.Schema, compression: str = "zstd") -> pq.ParquetWriter:
    """Opens a file to which each `write_table` adds a row group."""
    # Dictionaries would take a third of the time, and the files are no smaller with them.
    return pq.ParquetWriter(
        path,
        schema,
        compression=compression,
        use_dictionary=False,
        write_statistics=["user_id"],
        store_schema=False,
    )


class TableSchema:
    """A table's relative path and the SQL type of each column. Fields of `row_type` default to None."""

    def __init__(self, path: str, columns: Mapping[str, str], compression: str = "zstd") -> None:
        self.path = path
        self.compression = compression  # of the parts that `TableWriter.add_table` fills
        self.columns = columns
        fields = [(name, Any, None) for name in columns]
        self.row_type: Any = msgspec.defstruct("Row", fields, omit_defaults=True, gc=False)

    def build_table(self, **columns: Any) -> pa.Table:
        """Returns the table of some Arrow arrays, numpy arrays or lists. Any other column is null."""
        row_count = len(next(iter(columns.values())))
        arrays = {}
        for name, sql_type in self.columns.items():
            values = columns.get(name)
            arrow_type = _ARROW_TYPES[sql_type]
            if values is None or (isinstance(values, list) and _has_only_nulls(values)):
                arrays[name] = pa.nulls(row_count, arrow_type)
            elif isinstance(values, pa.Array | pa.ChunkedArray):
                arrays[name] = values if values.type == arrow_type else values.cast(arrow_type)
            else:
                arrays[name] = pa.array(values, arrow_type)
        return pa.table(arrays)

    def build_select_list(self, time_function: str) -> str:
        """Returns SQL that selects every column, with timestamps converted by `time_function`."""
        return ", ".join(
            f"{time_function}({column}) AS {column}" if sql_type == TIMESTAMP else column
            for column, sql_type in zip(
                map(quote_identifier, self.columns), self.columns.values(), strict=True
            )
        )


def _has_only_nulls(values: list[Any]) -> bool:
    return not values or (values[0] is None and values.count(None) == len(values))


class TableWriter:
    """`executor` writes one part while the next fills.

    The rows of `add_rows` keep their order, as do those of `add_table`.
    """

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        executor: Executor,
        root_directory: Path,
        schema: TableSchema,
    ) -> None:
        self.row_count = 0
        self.byte_count = 0  # of the flushed rows, as JSON or Arrow data
        self.parts: list[Path] = []
        self._database = database
        self._executor = executor
        self._schema = schema
        self._pending_write: Future[None] | None = None
        self._buffer = bytearray()
        self._tables: list[pa.Table] = []
        self._table_bytes = 0
        self._encoder = msgspec.json.Encoder()
        self._directory = root_directory.absolute() / schema.path
        self._directory.mkdir(parents=True)

    def add_rows(self, *rows: Row) -> None:
        """Appends instances of the schema's `row_type`. None and NaN become null."""
        self._buffer += self._encoder.encode_lines(rows)
        self.row_count += len(rows)
        if len(self._buffer) > _PART_BYTES:
            self._flush_buffer()

    def add_table(self, table: pa.Table) -> None:
        """Appends a result of the schema's `build_table`."""
        if not table.num_rows:
            return
        self.row_count += table.num_rows
        row_bytes = table.nbytes // table.num_rows + 1
        max_rows = _PART_BYTES // row_bytes + 1
        for start in range(0, table.num_rows, max_rows):
            self._tables.append(table.slice(start, max_rows))
            self._table_bytes += row_bytes * self._tables[-1].num_rows
            if self._table_bytes > _PART_BYTES:
                self._flush_tables()

    def finish_table(self) -> duckdb.DuckDBPyRelation:
        """Writes the remaining rows and returns the table. An empty table gets one part, for its columns."""
        if self._tables:
            self._flush_tables()
        if self._buffer or not self.parts:
            self._flush_buffer()
        self._wait_for_write()
        return read_parts(self._database, self.parts)

    def _flush_buffer(self) -> None:
        self._submit_part(self._write_json_part, self._buffer, len(self._buffer))
        self._buffer = bytearray()

    def _flush_tables(self) -> None:
        self._submit_part(self._write_arrow_part, pa.concat_tables(self._tables), self._table_bytes)
        self._tables = []
        self._table_bytes = 0

    def _submit_part[T](self, write_part: Callable[[T, Path], None], rows: T, byte_count: int) -> None:
        self._wait_for_write()
        self.parts.append(self._directory / f"{len(self.parts):06}.parquet")
        self._pending_write = self._executor.submit(write_part, rows, self.parts[-1])
        self.byte_count += byte_count

    def _wait_for_write(self) -> None:
        if self._pending_write:
            self._pending_write.result()

    def _write_arrow_part(self, table: pa.Table, path: Path) -> None:
        with open_parquet_writer(path, table.schema, self._schema.compression) as writer:
            writer.write_table(table)

    def _write_json_part(self, json_lines: bytearray, path: Path) -> None:
        json_path = self._directory / "rows.json"
        json_path.write_bytes(json_lines)
        columns = self._schema.columns
        json_types = {name: "BIGINT" if columns[name] == TIMESTAMP else columns[name] for name in columns}
        with self._database.cursor() as cursor:
            rows = cursor.read_json(
                escape_glob(json_path),
                columns=json_types,
                format="newline_delimited",
                maximum_object_size=max(len(json_lines), _PART_BYTES),
                hive_partitioning=False,
            )
            rows = rows.select(self._schema.build_select_list("make_timestamptz"))
            rows.write_parquet(str(path), compression="zstd")
        json_path.unlink()
