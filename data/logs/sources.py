"""Loads a file of any supported format, or a data frame, into DuckDB. The content identifies the format."""

import csv
import os
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import duckdb
import pandas as pd

from explorank.data.database import connect_duckdb
from explorank.data.logs.delimited_text import load_delimited_text
from explorank.data.logs.json_lines import is_json, load_json_lines
from explorank.data.logs.parquet_files import list_parquet_files, read_parquet_files
from explorank.data.logs.source_file import FileFormat, LoadedSource, SourceFile, format_flag
from explorank.data.logs.workbook import is_workbook, load_workbook
from explorank.models.errors import InputError

_MIN_MEMORY_MEGABYTES = 300
_MAX_MEMORY_MEGABYTES = 64_000
_MEGABYTES_PER_COLUMN = 3  # DuckDB cannot spill the blocks that it is reading or filling


@dataclass(frozen=True)
class LocatedRows:
    """Rows extracted from files. `locate_row` maps a row index to its original file and row, for errors."""

    frame: pd.DataFrame
    locate_row: Callable[[int], str]


type Source = str | os.PathLike[str] | pd.DataFrame | LocatedRows


def load_source(
    source: Source,
    role: str,
    *,
    expected_columns: Collection[str],
    file_format: FileFormat,
    temp_directory: Path | None = None,
) -> LoadedSource:
    """Load `source`. `role` names a data frame in errors; `expected_columns` identify a header row.

    With `temp_directory`, the database keeps what exceeds a memory limit there. The limit depends
    only on the width of the rows.
    """
    load = partial(_load_source, source, role, expected_columns=expected_columns, file_format=file_format)
    if temp_directory is None:
        return load(connect_duckdb())
    megabytes = _MIN_MEMORY_MEGABYTES
    while True:  # until the limit suffices for the width of the rows
        database = connect_duckdb(temp_directory, threads=2, memory_limit=f"{megabytes}MB")
        try:
            loaded = load(database)
        except InputError as error:
            database.close()
            if (
                not isinstance(error.__context__, duckdb.OutOfMemoryException)
                or megabytes > _MAX_MEMORY_MEGABYTES
            ):
                raise
            megabytes *= 2
        else:
            database.execute(
                f"SET memory_limit = '{megabytes + _MEGABYTES_PER_COLUMN * len(loaded.header)}MB'"
            )
            return loaded


def _load_source(
    source: Source,
    role: str,
    database: duckdb.DuckDBPyConnection,
    *,
    expected_columns: Collection[str],
    file_format: FileFormat,
) -> LoadedSource:
    label = role
    try:
        if isinstance(source, LocatedRows):
            loaded = replace(_load_frame(database, source.frame, role), locate_row=source.locate_row)
        elif isinstance(source, pd.DataFrame):
            loaded = _load_frame(database, source, role)
        else:
            file = SourceFile(Path(source), file_format, role=role, expected_columns=expected_columns)
            label = str(file.path)
            loaded = _load_file(database, file)
    except UnicodeError:
        raise file.create_encoding_error() from None
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror or error}") from None
    except (duckdb.Error, csv.Error, zlib.error, EOFError) as error:
        raise InputError(f"cannot read {label}: {str(error).splitlines()[0]}") from None
    if file_format.header is not None and loaded.header != [name.strip() for name in file_format.header]:
        flag = format_flag(role, "header")
        raise InputError(f"{label} names its own columns; omit {flag}, and rename them with --column")
    return loaded


def _load_file(database: duckdb.DuckDBPyConnection, file: SourceFile) -> LoadedSource:
    parquet_files = list_parquet_files(file.path)
    if not parquet_files and is_workbook(file):
        return load_workbook(database, file)
    if file.file_format.sheet is not None:
        raise InputError(f"{file.path} is not a workbook; omit {format_flag(file.role, 'sheet')}")
    if parquet_files:
        read_parquet_files(database, parquet_files).create_view("source")
        return _load_view(database, str(file.path))
    return load_json_lines(database, file) if is_json(file) else load_delimited_text(database, file)


def _load_frame(database: duckdb.DuckDBPyConnection, frame: pd.DataFrame, label: str) -> LoadedSource:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    # By default, DuckDB infers the type of an object column from a sample of its rows.
    database.execute(f"SET pandas_analyze_sample = {len(frame) + 1}")
    database.register("source", frame.rename(columns=str))
    return _load_view(database, label)


def _load_view(database: duckdb.DuckDBPyConnection, label: str) -> LoadedSource:
    header = [name.strip() for name in database.table("source").columns]
    names = ", ".join(f"c{index}" for index in range(len(header)))
    database.execute(f"CREATE TABLE cells AS FROM source AS renamed({names})")
    return LoadedSource(database, label, header, locate_row=lambda row: f"{label}, row {row + 1}")
