"""Loads CSV, and text with a longer delimiter or with aligned columns."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from explorank.data.database import escape_glob
from explorank.data.logs.header_detection import (
    HEADER_SEARCH_ROWS,
    Header,
    Row,
    find_header,
    validate_given_header,
)
from explorank.data.logs.source_file import BLOCK_BYTES, LoadedSource, SourceFile
from explorank.models.errors import InputError

type _NumberedCells = tuple[int, Sequence[str]]  # a `Row`, without the cost of constructing one

_GAP = re.compile(r"\S[ \t]+\S")
# Aligned cells are separated by any whitespace or, where they contain single spaces, by wider gaps.
_ALIGNED_PATTERNS = {"whitespace": r"\s+", "wide whitespace": r"\s{2,}|\t"}
_DELIMITER_ALIASES = {
    "\\t": ["\t"],
    "tab": ["\t"],
    " ": [*_ALIGNED_PATTERNS],
    "whitespace": [*_ALIGNED_PATTERNS],
}
_LONG_DELIMITER = re.compile(r"[:|~^#@!*<>=]{2,}")
_MAX_LINE_BYTES = 1 << 23

csv.field_size_limit(1 << 26)  # a choice set may list a whole catalogue


def load_delimited_text(database: duckdb.DuckDBPyConnection, file: SourceFile) -> LoadedSource:
    """Load a text file. DuckDB splits it if it can."""
    delimiter, header = _detect_layout(file)
    if _is_csv_delimiter(delimiter):
        loaded = _load_csv(database, file, delimiter=delimiter, header=header)
    else:
        with file.open_text() as lines:
            rows = _split_lines(lines, delimiter, skipped_lines=header.line)
            loaded = load_rows(database, rows, header=header, label=str(file.path), delimiter=delimiter)
    return replace(loaded, delimiter=delimiter, has_header_row=file.file_format.header is None)


def load_rows(
    database: duckdb.DuckDBPyConnection,
    rows: Iterable[_NumberedCells],
    *,
    header: Header,
    label: str,
    delimiter: str = "",
) -> LoadedSource:
    """Load rows that are already split, through a temporary file so that they are not all in memory."""
    column_count = len(header.names)
    lines = array("q")

    def iter_data_rows() -> Iterator[Sequence[str]]:
        for line, cells in rows:
            if not "".join(cells).strip():
                continue
            if len(cells) != column_count:
                error_type = "MISSING COLUMNS" if len(cells) < column_count else "TOO MANY COLUMNS"
                raise InputError(f"{label}, row {line}: {_describe_reject(error_type, header, delimiter)}")
            lines.append(line)
            yield cells

    with TemporaryDirectory() as directory:
        path = Path(directory, "table")
        with path.open("w", encoding="utf-8", newline="") as target:
            csv.writer(target, lineterminator="\n").writerows(iter_data_rows())
        if reject := _create_cells_table(database, path, delimiter=",", column_count=column_count):
            raise InputError(f"{label}: a row {_describe_reject(reject[1], header, delimiter)}")
    return LoadedSource(database, label, header.names, locate_row=lambda row: f"{label}, row {lines[row]}")


def _detect_layout(file: SourceFile) -> tuple[str, Header]:
    """Return the delimiter under which the header has the most expected columns and consistent rows."""
    with file.open_text() as text:
        lines = list(islice(text, HEADER_SEARCH_ROWS))
    if lines and "\0" in lines[0]:
        raise file.create_encoding_error()
    layouts = []
    for delimiter in _list_delimiters("".join(lines), file.file_format.delimiter):
        rows = list(map(Row._make, _split_lines(lines, delimiter)))
        if header := find_header(file, rows):
            score = (
                header.match_count,
                header.consistent_row_count,
                delimiter not in _ALIGNED_PATTERNS,
                sum(map(bool, header.names)),
                len(delimiter) * (len(rows[-1].cells) > 1) if delimiter not in _ALIGNED_PATTERNS else 0,
            )
            layouts.append((score, delimiter, header, rows))
    if not layouts:
        raise InputError(f"{file.path} is empty; expected a header row and data")
    _, delimiter, header, rows = max(layouts, key=lambda layout: layout[0])
    validate_given_header(file, header, rows)
    return delimiter, header


def _list_delimiters(text: str, given: str | None) -> list[str]:
    """A given delimiter applies to all of a command's files, so it is ignored in one that lacks it."""
    if given is not None:
        delimiters = _DELIMITER_ALIASES.get(given, [given])
        if _GAP.search(text) if delimiters[0] in _ALIGNED_PATTERNS else delimiters[0] in text:
            return delimiters
    delimiters = [",", *(delimiter for delimiter in ";\t|" if delimiter in text)]
    delimiters += [delimiter for delimiter, _ in Counter(_LONG_DELIMITER.findall(text)).most_common(3)]
    return [*delimiters, *_ALIGNED_PATTERNS] if _GAP.search(text) else delimiters


def _is_csv_delimiter(delimiter: str) -> bool:
    return len(delimiter.encode()) == 1


def _split_lines(lines: Iterable[str], delimiter: str, skipped_lines: int = 0) -> Iterator[_NumberedCells]:
    """Yield each row's last line number and cells. Only CSV may have a line break in a cell."""
    lines = islice(lines, skipped_lines, None)
    if _is_csv_delimiter(delimiter):
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        yield from ((skipped_lines + reader.line_num, cells) for cells in reader)
        return
    is_aligned = delimiter in _ALIGNED_PATTERNS
    pattern = _ALIGNED_PATTERNS.get(delimiter) or re.escape(delimiter)
    split_wide = re.compile(pattern).split
    cell = re.compile(rf'(?:^|{pattern})(?: *"((?:[^"]|"")*)" *?|(.*?))(?={pattern}|$)')
    for number, line in enumerate(lines, skipped_lines + 1):
        line = line.strip() if is_aligned else line.rstrip("\n")
        if '"' in line:
            start = [""] if not is_aligned and line.startswith(delimiter) else []
            cells = cell.findall(line.removeprefix(delimiter) if start else line)
            yield number, start + [quoted.replace('""', '"') or plain for quoted, plain in cells]
        elif is_aligned:
            yield number, line.split() if delimiter == "whitespace" else split_wide(line)
        else:
            yield number, line.split(delimiter)


def _load_csv(
    database: duckdb.DuckDBPyConnection, file: SourceFile, *, delimiter: str, header: Header
) -> LoadedSource:
    # DuckDB's `skip` counts rows, so it is used only for a header that is the first line.
    removed_lines = header.line if header.line > 1 else 0
    with file.normalize_text(removed_lines) as path:
        load = partial(
            _create_cells_table,
            database,
            path,
            delimiter=delimiter,
            column_count=len(header.names),
            has_header=header.line == 1,
        )
        reject = load()
        # R and MySQL write a quote as \", and most tab-separated dumps quote nothing.
        may_be_unquoted = delimiter in "\t|" and '"' not in _read_first_line(path)
        if reject and reject[1] == "UNQUOTED VALUE":
            dialects = [('"', "\\")] + [("", "")] * may_be_unquoted
            if any(load(quote=quote, escape=escape) is None for quote, escape in dialects):
                reject = None
        elif may_be_unquoted and _has_merged_rows(database, delimiter):
            reject = load(quote="", escape="") and load()
        if reject:
            offset, error_type = reject
            if error_type in ("INVALID ENCODING", "INVALID UNICODE"):
                raise file.create_encoding_error()
            with path.open("rb") as content:
                blocks = (
                    content.read(min(BLOCK_BYTES, offset - start)) for start in range(0, offset, BLOCK_BYTES)
                )
                line = removed_lines + sum(block.count(b"\n") for block in blocks) + 1
            raise InputError(f"{file.path}, row {line}: {_describe_reject(error_type, header, delimiter)}")

    def locate_row(row: int) -> str:
        """Return the file and the line on which the zero-based, non-empty data row `row` starts."""
        line = header.line
        with file.open_text() as lines:
            for last_line, cells in _split_lines(lines, delimiter, header.line):
                row -= bool("".join(cells).strip())
                if row < 0:
                    break
                line = last_line
        return f"{file.path}, row {line + 1}"

    return LoadedSource(database, str(file.path), header.names, locate_row)


def _has_merged_rows(database: duckdb.DuckDBPyConnection, delimiter: str) -> bool:
    """Whether a cell spans lines and delimiters, as when the quotes in `"Heroes` and `12"` pair up."""
    query = """SELECT 1 FROM (SELECT unnest(list_value(*COLUMNS(*))) AS cell FROM cells)
        WHERE contains(cell, chr(10)) AND contains(cell, $delimiter) LIMIT 1"""
    return database.execute(query, {"delimiter": delimiter}).fetchone() is not None


def _read_first_line(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline()


def _create_cells_table(
    database: duckdb.DuckDBPyConnection,
    path: Path,
    *,
    delimiter: str,
    column_count: int,
    has_header: bool = False,
    quote: str = '"',
    escape: str = '"',
) -> tuple[int, str] | None:
    """Load the non-empty rows. Return the byte offset and error type of the first malformed one, if any."""
    names = [f"c{index}" for index in range(column_count)]
    trimmed = ", ".join(f"nullif(trim({name}), '') AS {name}" for name in names)
    database.execute("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
    database.execute(
        f"""CREATE OR REPLACE TABLE cells AS FROM (
            SELECT {trimmed} FROM read_csv(
                $path, columns = $columns, delim = $delimiter, skip = $skip, header = false,
                auto_detect = false, quote = $quote, escape = $escape, max_line_size = {_MAX_LINE_BYTES},
                buffer_size = {2 * _MAX_LINE_BYTES}, store_rejects = true, hive_partitioning = false,
                compression = 'none')
        ) WHERE coalesce({", ".join(names)}) IS NOT NULL""",
        {
            "path": escape_glob(path),
            "columns": dict.fromkeys(names, "VARCHAR"),
            "delimiter": delimiter,
            "quote": quote,
            "escape": escape,
            "skip": int(has_header),
        },
    )
    reject = database.execute(
        r"""SELECT line_byte_position + length(regexp_extract(csv_line, '^\n*')), error_type
        FROM reject_errors WHERE regexp_matches(csv_line, '[^\s,;|]') ORDER BY line"""
    ).fetchone()
    return (reject[0], reject[1]) if reject else None


def _describe_reject(error_type: str, header: Header, delimiter: str) -> str:
    """`error_type` is a value of that enum column of DuckDB's `reject_errors` table."""
    cells = f"cells than the header's {len(header.names)}"
    is_aligned = delimiter in _ALIGNED_PATTERNS
    completion = "write NA in an empty cell" if is_aligned else "complete the row"
    separator = "a space" if is_aligned else repr(delimiter)
    correction = f"put quotes around a value that contains {separator}"
    if header.line and header.consistent_row_count == 1:  # no data row fits the header
        correction += ", or name the first column if it has R's row names"
    return "has " + {
        "MISSING COLUMNS": f"fewer {cells}; {completion}, or remove it if it is a comment or a total",
        "TOO MANY COLUMNS": f"more {cells}; {correction}",
        "LINE SIZE OVER MAXIMUM": f"over {_MAX_LINE_BYTES:,} bytes; close any open quote, or use Parquet",
    }.get(error_type, 'an unclosed quote; inside a quoted value, write " twice')
