"""A user-supplied table: its columns, its cells as text, and errors that name a cell."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from explorank.data.database import normalize_column_name, quote_string
from explorank.data.logs import value_formats as formats
from explorank.data.logs.header_detection import is_number_or_date
from explorank.data.logs.ragged import RaggedArray
from explorank.data.logs.source_file import FileFormat, format_flag
from explorank.data.logs.sources import Source, load_source
from explorank.data.logs.value_formats import Spelling
from explorank.models.arrays import Ints
from explorank.models.errors import InputError

SAMPLE_ROW_COUNT = 200
_ROUNDED_ID = r"\d[.,]\d+[eE]\+[1-9]\d"  # a spreadsheet rounds numbers of over 11 digits
_UNNAMED_COLUMN = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


class TextTable:
    """A file, a directory or a data frame. Column names ignore case, spaces, hyphens and underscores.

    `columns` maps standard column names to those of the source. An invalid or ambiguous cell raises an
    `InputError` that gives the file, the row, the column and a hint. The header is the row that has the
    `required` columns; the caller may pass them as `expected` instead, and call `require_columns` later.

    The `build_*_sql` methods return expressions on the table `cells` of `database`. They hold no column in
    memory, nor does the table itself if it has a `temp_directory`.
    """

    def __init__(
        self,
        source: Source,
        required: Sequence[str] = (),
        *,
        expected: Sequence[str] = (),
        label: str = "the table",
        columns: Mapping[str, str] | None = None,
        spelling: Spelling | None = None,
        file_format: FileFormat | None = None,
        temp_directory: Path | None = None,
    ) -> None:
        columns = columns or {}
        expected = [*required, *expected]
        aliases = [columns[name] for name in expected if name in columns]
        self._source = load_source(
            source,
            label,
            expected_columns=[*expected, *aliases],
            file_format=file_format or FileFormat(),
            temp_directory=temp_directory,
        )
        self.label = self._source.label
        self._header_flag = format_flag(label, "header") if self._source.has_header_row else None
        self.database = self._source.database
        self._spelling = spelling or Spelling()
        self._types = list(map(str, self.database.table("cells").types))
        self._rows = range(self._run_scalar_query("SELECT count(*) FROM cells"))
        self._from_clause = "FROM cells"  # of `_rows`
        # By query. A selection inherits them, so it reads a column in the format of the whole table.
        self._results: dict[str, Any] = {}
        self._reject_data_as_header(expected, aliases)
        self._column_indices: dict[str, int] = {}
        for index, name in enumerate(self._source.header):
            if not _UNNAMED_COLUMN.fullmatch(name) and self._column_indices.setdefault(name, index) != index:
                raise InputError(f"{self.label} has two columns named {name!r}; rename or remove one")
        self.renamed_columns = self._rename_columns(columns)
        self.require_columns(required)

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, name: str) -> bool:
        return self.find_column(name) is not None

    @property
    def column_names(self) -> list[str]:
        """The column names, from left to right."""
        return sorted(self._column_indices, key=self._column_indices.__getitem__)

    def find_column(self, name: str) -> str | None:
        """Return the name of the column that matches `name`, or None."""
        if name in self._column_indices:
            return name
        matches = self._names_by_key.get(normalize_column_name(name), [])
        if len(matches) > 1:
            raise InputError(f"{self.label} has the columns {matches[0]!r} and {matches[1]!r}; rename one")
        return matches[0] if matches else None

    def require_columns(self, names: Sequence[str]) -> None:
        """Raise `InputError` if one of `names` is not a column."""
        missing = [name for name in names if name not in self]
        if missing:
            hint = f"rename one, or pass --column {missing[0]}=NAME"
            if self._header_flag and len(missing) == len(names):
                hint = f"if that row is data, name the columns with {self._header_flag}; otherwise {hint}"
            raise InputError(f"{self._describe_missing_column(missing[0])}; {hint}")

    def select_rows(self, rows: Ints) -> Self:
        """Return the table of the distinct `rows`, in that order. Its errors name the rows of the source."""
        table = copy(self)
        table.__dict__.pop("_sample_columns", None)
        table.database = self.database.cursor()  # a connection, whose temporary table hides `cells`
        table._rows = range(len(rows))
        table._results = self._results.copy()
        table.database.register("selection", pd.DataFrame({"source_row": rows, "position": table._rows}))
        table.database.execute(
            """SET enable_progress_bar = false; CREATE TEMP TABLE cells AS SELECT source.*
            FROM memory.cells AS source JOIN selection ON source.rowid = source_row ORDER BY position"""
        )
        table._source = replace(self._source, locate_row=lambda row: self._source.locate_row(int(rows[row])))
        return table

    def iter_row_ranges(self, row_count: int) -> Iterator[Self]:
        """Yield views of consecutive rows. Formats are inferred, and cells validated, in the whole table."""
        for start in range(0, len(self), row_count):
            table = copy(self)
            table._rows = self._rows[start : start + row_count]
            table._from_clause = f"FROM cells WHERE rowid >= {start} AND rowid < {start + row_count}"
            yield table

    def create_cell_error(self, row: int | np.integer[Any], name: str, problem: str) -> InputError:
        """Return the error for one cell. `row` is a zero-based data row; the message has the file's line."""
        column = self._source.header[self._get_index(name)] if name in self else name
        return InputError(
            f"{self._source.locate_row(self._rows.start + int(row))}, column {column}: {problem}"
        )

    def read_text(self, name: str) -> NDArray[np.object_]:
        """Return the cells as strings, with None for an empty cell."""
        values = self._fetch_column(self.build_text_sql(name))
        return np.where(np.ma.getmaskarray(values), None, np.ma.getdata(values))  # type: ignore[call-overload,no-any-return]

    def read_sample(self, name: str) -> pd.Series[str]:
        """Return the first cells as strings, with NaN for an empty cell."""
        return pd.Series(self._sample_columns[self._get_index(name)], dtype="str")

    def read_json(self, name: str) -> NDArray[np.object_]:
        """Like `read_text`, with a Parquet struct or map as a JSON object."""
        if not self._get_type(name).startswith(("STRUCT", "MAP")):
            return self.read_text(name)
        values = self._fetch_column(f"coalesce(to_json(c{self._get_index(name)})::VARCHAR, '{{}}')")
        return np.asarray(values, object)

    def read_labels(self, name: str, required: bool = False) -> tuple[Ints, pd.Index]:
        """Return each cell's code (−1 if empty), and the sorted distinct strings that the codes index."""
        if required:
            self.validate_ids(name)
        return self._encode_labels(f"SELECT {self.build_text_sql(name)} AS label {self._from_clause}")

    def read_hashes(self, names: Sequence[str]) -> Ints:
        """Return a 64-bit hash of each row's cells in `names`, to group rows by them."""
        cells = ", ".join(f"coalesce({self.build_text_sql(name)}, '')" for name in names)
        return np.asarray(self._fetch_column(f"hash(concat_ws(chr(31), {cells}))"))

    def require_cells(self, name: str) -> None:
        """Raise `InputError` if a cell of the column is empty."""
        condition = f"{self.build_text_sql(name)} IS NULL"
        self.reject_cells(name, condition, "is empty; fill it in, or remove the row")

    def read_lists(self, name: str, allow_scalar: bool = False) -> tuple[RaggedArray, pd.Index]:
        """Like `read_labels`, for JSON arrays or Parquet lists. `allow_scalar` wraps other text in a list."""
        values = self.build_list_sql(name, allow_scalar)
        codes, labels = self._encode_labels(f"SELECT unnest({values}) AS label {self._from_clause}")
        return RaggedArray.from_lengths(self._fetch_column(f"coalesce(len({values}), 0)"), codes), labels

    def build_list_sql(self, name: str, allow_scalar: bool = False) -> str:
        """Return the expression of the lists that `read_lists` encodes."""
        cell = self.build_text_sql(name)
        if self.has_list_type(name):
            values = f"c{self._get_index(name)}::VARCHAR[]"
        else:
            values = f"""CASE WHEN {cell} LIKE '[%' THEN try(from_json({cell}, '["VARCHAR"]')) END"""
            if allow_scalar:
                values = f"coalesce({values}, list_filter([{cell}], lambda v: v IS NOT NULL))"
            problem = 'is not a JSON array; write it like ["a", "b"]'
            self.reject_cells(name, f"NOT {formats.is_missing(cell)} AND {values} IS NULL", problem)
        self.reject_cells(name, f"list_count({values}) < len({values})", "contains a null; remove it")
        return values

    def has_list_type(self, name: str) -> bool:
        """Whether the column is a typed list, as in Parquet."""
        return self._get_type(name).endswith("]")

    def validate_ids(self, name: str) -> None:
        """Reject an empty id, one that lost digits and may equal another, and a repeat of the header row."""
        self.require_cells(name)
        cell = self.build_text_sql(name)
        problem = (
            "has lost digits, because a spreadsheet or a data frame turned the ids into floats; "
            "export them again as text"
        )
        self.reject_cells(
            name, f"contains({cell}, '+') AND regexp_full_match({cell}, '{_ROUNDED_ID}')", problem
        )
        header = self._source.header
        if self._source.has_header_row:
            # The first cell of a concatenated file may start with a byte order mark.
            conditions = [
                f"ltrim(c{index}::VARCHAR, chr(65279)) = {quote_string(header[index])}"
                for index in self._column_indices.values()
            ]
            is_name = f"{cell} = {quote_string(header[self._get_index(name)])}"
            self.reject_cells(
                name,
                f"CASE WHEN {is_name} THEN {' AND '.join(conditions)} END",
                "is in a repeat of the header; remove the row",
            )

    def _reject_data_as_header(self, expected: Sequence[str], aliases: Sequence[str]) -> None:
        """Reject a header row with numbers and without the expected names: reading on would lose that row."""
        header = self._source.header
        keys = set(map(normalize_column_name, header))
        names = [name for name in (*expected, *aliases) if not is_number_or_date(name)]
        numbers = list(filter(is_number_or_date, header))
        if not (self._header_flag and expected and numbers) or keys.intersection(
            map(normalize_column_name, names)
        ):
            return
        if aliases and numbers == list(map(str, range(len(numbers)))):  # the default names of pandas
            return
        names = [*expected, "rating", "timestamp"] if len(expected) > 1 else list(expected)
        example = ",".join(names[: len(header)]) + ",…" * (len(header) > len(names))
        raise InputError(
            f"{self.label} has no header: its first row is {', '.join(header[:12])[:200]}; name its "
            f"{len(header)} columns with {self._header_flag}, as in {self._header_flag} {example}"
        )

    def _rename_columns(self, columns: Mapping[str, str]) -> set[str]:
        """Apply the mapping `columns`, and return the standard names whose source column exists."""
        renames = {name: match for name, alias in columns.items() if (match := self.find_column(alias))}
        replaced = {*renames.values(), *map(self.find_column, renames)}
        indices = self._column_indices
        self._column_indices = {name: index for name, index in indices.items() if name not in replaced}
        self._column_indices |= {name: indices[alias] for name, alias in renames.items()}
        self.__dict__.pop("_names_by_key", None)
        return set(renames)

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self._column_indices:
            names.setdefault(normalize_column_name(name), []).append(name)
        return names

    @cached_property
    def _sample_columns(self) -> list[list[str | None]]:
        cells = ", ".join(map(self._build_cell_sql, range(len(self._types))))
        rows = self.database.execute(f"SELECT {cells} FROM cells LIMIT {SAMPLE_ROW_COUNT}").fetchall()
        return [[row[index] for row in rows] for index in range(len(self._types))]

    def _describe_missing_column(self, name: str) -> str:
        return f"{self.label} has no column {name!r}, only {', '.join(self.column_names[:12])[:200]}"

    def _get_index(self, name: str) -> int:
        column = self.find_column(name)
        if column is None:
            raise InputError(self._describe_missing_column(name))
        return self._column_indices[column]

    def _get_type(self, name: str) -> str:
        return self._types[self._get_index(name)]

    def build_text_sql(self, name: str) -> str:
        """Return the expression of a column's strings, which is null for an empty cell."""
        return self._build_cell_sql(self._get_index(name))

    def _build_cell_sql(self, index: int) -> str:
        if self._types[index] in ("DOUBLE", "FLOAT"):  # pandas stores integers with missing values as floats
            return rf"nullif(regexp_replace(c{index}::VARCHAR, '\.0$', ''), 'nan')"
        return f"nullif(c{index}::VARCHAR, '')"

    def reject_cells(self, name: str, condition: str, problem: str) -> None:
        """Raise the error for the first cell that satisfies the SQL `condition`, if any does."""
        cell = self.build_text_sql(name)
        query = f"SELECT rowid, {cell} FROM cells WHERE {condition} ORDER BY rowid LIMIT 1"
        if query not in self._results:
            self._results[query] = self.database.execute(query).fetchone()
        if match := self._results[query]:
            row, text = match
            raise self.create_cell_error(
                row - self._rows.start, name, f"{text[:60]!r} {problem}" if text else problem
            )

    def _encode_labels(self, query: str) -> tuple[Ints, pd.Index]:
        distinct = f"SELECT DISTINCT label FROM ({query}) WHERE label NOT NULL ORDER BY 1"
        self.database.execute(f"DROP TYPE IF EXISTS labels; CREATE TYPE labels AS ENUM ({distinct})")
        codes = self._fetch_column("coalesce(enum_code(label::labels)::INT, -1)", f"FROM ({query})")
        labels = self._run_scalar_query("SELECT enum_range(NULL::labels)")
        return np.asarray(codes), pd.Index(labels or [], dtype=object)

    def _fetch_column(self, expression: str, from_clause: str | None = None) -> Any:
        query = f"SELECT {expression} AS value {from_clause or self._from_clause}"
        return self.database.execute(query).fetchnumpy()["value"]

    def fetch_scalar(self, expression: str, from_clause: str = "FROM cells") -> Any:
        """Return the value of an aggregate over the whole table."""
        query = f"SELECT {expression} {from_clause}"
        if query not in self._results:
            self._results[query] = self._run_scalar_query(query)
        return self._results[query]

    def _run_scalar_query(self, query: str) -> Any:
        return self.database.execute(query).fetchall()[0][0]
