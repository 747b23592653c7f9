"""The tasks of a cluster worker: read a chunk of Parquet rows, and build the log of one partition's users."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from explorank.data.database import connect_duckdb, normalize_column_name, quote_identifier
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.parquet_files import parse_partition_values, read_parquet_files
from explorank.data.logs.reader import read_log
from explorank.data.logs.sources import LocatedRows
from explorank.data.logs.table import SourceTable
from explorank.models.arrays import Ints
from explorank.models.errors import InputError
from explorank.models.keys import hash_id
from explorank.training.estimators.interface import compute_sample_priorities

ORIGIN_COLUMN = "__origin"  # the row's index among the rows of all files
PARTITION_COLUMN = "__part"


@dataclass(frozen=True)
class Chunk:
    """Consecutive row groups of one file."""

    file_index: int
    row_groups: range
    first_row: int


@dataclass(frozen=True)
class ParquetDataset:
    """The Parquet files of a log, with the union of their columns. A directory `key=value` adds a column."""

    files: Sequence[Path]
    column_types: dict[str, str]
    user_column: str
    file_starts: Ints  # the number of rows before each file, and then the total

    @classmethod
    def from_files(cls, files: Sequence[Path], user_column: str) -> Self:
        """Read the schema from the footers of `files`."""
        relation = read_parquet_files(connect_duckdb(), files)
        column_types = dict(zip(relation.columns, map(str, relation.types), strict=True))
        file_starts: Ints = np.cumsum([0, *(pq.read_metadata(file).num_rows for file in files)])
        for name in column_types:
            if normalize_column_name(name) == normalize_column_name(user_column):
                return cls(files, column_types, name, file_starts)
        raise InputError(
            f"{files[0]} has no column {user_column!r}; rename one, or pass --column user_id=NAME"
        )

    @property
    def row_count(self) -> int:
        """The number of rows of all files."""
        return int(self.file_starts[-1])

    def plan_chunks(self, target_row_count: int) -> list[Chunk]:
        """Split the files at row group boundaries into chunks of about `target_row_count` rows."""
        chunks = []
        for file_index, file in enumerate(self.files):
            metadata = pq.read_metadata(file)
            group_count = metadata.num_row_groups
            offsets = np.cumsum([0, *(metadata.row_group(index).num_rows for index in range(group_count))])
            boundaries = [*np.flatnonzero(np.diff(offsets[:-1] // target_row_count, prepend=-1)), group_count]
            chunks += [
                Chunk(file_index=file_index, row_groups=range(begin, end), first_row=int(offsets[begin]))
                for begin, end in pairwise(boundaries)
            ]
        return chunks

    def read_chunk(self, chunk: Chunk, partition_count: int) -> pd.DataFrame:
        """Return the chunk's rows, each with its origin and the partition of its user."""
        file = self.files[chunk.file_index]
        table = pq.ParquetFile(file).read_row_groups(chunk.row_groups)
        path_values = parse_partition_values(file)
        for name in self.column_types.keys() - set(table.column_names):
            value = pa.scalar(path_values.get(name), pa.string())
            table = table.append_column(name, pa.repeat(value, len(table)))
        origin = self.file_starts[chunk.file_index] + chunk.first_row + np.arange(len(table))
        columns = [  # lists are shuffled as JSON text, which a data frame stores compactly
            f"to_json({quote_identifier(name)})::VARCHAR AS {quote_identifier(name)}"
            if column_type.endswith("]")
            else f"{quote_identifier(name)}::{column_type} AS {quote_identifier(name)}"
            for name, column_type in self.column_types.items()
        ]
        user = f"{quote_identifier(self.user_column)}::{self.column_types[self.user_column]}"
        columns += [ORIGIN_COLUMN, f"(hash({user}) % {partition_count})::BIGINT AS {PARTITION_COLUMN}"]
        relation = connect_duckdb().from_arrow(table.append_column(ORIGIN_COLUMN, pa.array(origin)))
        table = relation.select(", ".join(columns)).to_arrow_table()
        frame: pd.DataFrame = table.to_pandas(types_mapper=pd.ArrowDtype)
        return frame.astype({ORIGIN_COLUMN: np.int64, PARTITION_COLUMN: np.int64})

    def sample_users(self, frame: pd.DataFrame, share: float, seed: int) -> pd.DataFrame:
        """Return the rows of the fraction `share` of the users that a training sample takes first."""
        table = SourceTable(frame[[self.user_column]].reset_index(drop=True))
        user, user_ids = table.read_labels(self.user_column)
        user_keys = np.fromiter(map(hash_id, user_ids), np.uint64, len(user_ids))
        return frame[(compute_sample_priorities(user_keys, seed) < share)[user]]

    def build_log(self, frame: pd.DataFrame, reader_options: dict[str, Any]) -> EventLog | None:
        """Return the log of the rows in `frame`, or None if it is empty.

        The option `items` may be the content of a Parquet file, for workers that cannot see the file.
        """
        if frame.empty:
            return None
        frame = frame.sort_values(ORIGIN_COLUMN, ignore_index=True)
        origins: Ints = frame[ORIGIN_COLUMN].to_numpy()
        events = LocatedRows(
            frame.drop(columns=[ORIGIN_COLUMN, PARTITION_COLUMN]),
            lambda index: self._locate_row(origins[index]),
        )
        options: dict[str, Any] = {
            **reader_options,
            "target_event": None,
        }  # one partition may lack a rare type
        with tempfile.TemporaryDirectory() as directory:
            if isinstance(content := options["items"], bytes):
                options["items"] = Path(directory, "items.parquet")
                options["items"].write_bytes(content)
            log = read_log(events, **options)
        if names := log.items.event_only_features:
            raise InputError(f"on a cluster, the items file must hold the feature {names[0]!r}")
        if log.choice_set_rows is not None:
            raise InputError("on a cluster, alternatives cannot have features of their own; drop --scheduler")
        rows: Ints = origins[log.row]  # these order the events of different partitions
        return replace(
            log,
            row=rows,
            time=rows.astype(np.float64) if log.time_kind == "rows" else log.time,
            target_event=reader_options.get("target_event") or None,
        )

    def _locate_row(self, origin: int) -> str:
        file_index = int(self.file_starts.searchsorted(origin, side="right")) - 1
        return f"{self.files[file_index]}, row {origin - self.file_starts[file_index] + 1}"
