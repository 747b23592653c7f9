"""DuckDB connections, quoting and column names, shared by the log readers and the export format."""

import glob
import re
from pathlib import Path
from typing import Any, cast

import duckdb


def connect_duckdb(temp_directory: Path | None = None, **config: Any) -> duckdb.DuckDBPyConnection:
    """Opens an in-memory database in UTC that downloads no extension and spills only to `temp_directory`."""
    config |= {"autoinstall_known_extensions": False, "temp_directory": str(temp_directory or "")}
    # This optimiser turns `IN (…)` into a join, which returns the rows of a large table in any order.
    database = duckdb.connect(config=config | {"disabled_optimizers": "in_clause"})
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return database


def fetch_rows(table: duckdb.DuckDBPyRelation, name: str, query: str) -> list[Any]:
    """Returns the rows of a SELECT `query`, in which `table` is called `name`."""
    return cast(duckdb.DuckDBPyRelation, table.query(name, query)).fetchall()


def escape_glob(path: Path) -> str:
    """Returns a pattern that matches only `path`, because DuckDB treats every path as a glob."""
    return glob.escape(str(path.absolute()))


def quote_identifier(name: str) -> str:
    """Returns `name` as an SQL identifier."""
    return '"{}"'.format(name.replace('"', '""'))


def quote_string(text: str) -> str:
    """Returns `text` as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def split_column_name(name: str) -> list[str]:
    """Returns the lower-case words and numbers of a name such as `imdbId`, `work_id` or `ISBN13`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def normalize_column_name(name: str) -> str:
    """Returns the key by which log readers match a column: `name` without case, spaces, `_` or `-`."""
    return re.sub(r"[\s_-]+", "", name).casefold()
