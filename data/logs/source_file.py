"""What the loaders of all file formats share: a file with its options, and the result of loading it."""

import gzip
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

import duckdb

from explorank.models.errors import InputError

BLOCK_BYTES = 1 << 20

_FLAG_PREFIXES = {"events": "--", "items": "--items-", "users": "--users-"}
_UNSUPPORTED_SIGNATURES = {
    b"BZh": "bzip2",
    b"\xfd7zX": "xz",
    b"7z\xbc\xaf": "7z",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"ARRO": "Feather",
    b"<sta": "Stata",
    b"$FL": "SPSS",
    b"MATL": "MATLAB",
    b"\x89HDF": "HDF5",
    b"SQLi": "SQLite",
}


@dataclass(frozen=True)
class FileFormat:
    """How one file is laid out, where its content does not say.

    Parameters
    ----------
    header : sequence of str, optional
        The column names of a file that has no header row. A column with an empty name is ignored.
    sheet : str, optional
        The name of a workbook's sheet. By default, the sheet that has the required columns.
    delimiter : str, optional
        The text between cells, of any length, or "whitespace" for aligned columns. It is detected if this
        is None or does not occur in the file.
    encoding : str, optional
        The name of a Python codec, such as "cp1252" or "utf-16". By default, UTF-8.
    """

    header: Sequence[str] | None = None
    sheet: str | None = None
    delimiter: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.header, str):
            object.__setattr__(self, "header", self.header.split(","))
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & set('"\r\n')):
            raise InputError(f"delimiter must be text with no quote or line break, got {self.delimiter!r}")
        try:
            "text".encode(self.encoding or "utf-8")
        except LookupError, ValueError:
            problem = f"must be the name of a text encoding, such as cp1252 or utf-16, got {self.encoding!r}"
            raise InputError(f"encoding {problem}") from None


@dataclass(frozen=True)
class LoadedSource:
    """A source as the DuckDB table `cells`, with the columns c0, c1, … that `header` names.

    Errors name the source by `label`, and a zero-based data row by `locate_row`.
    """

    database: duckdb.DuckDBPyConnection
    label: str
    header: list[str]
    locate_row: Callable[[int], str]
    delimiter: str | None = None  # of a text file
    has_header_row: bool = False  # whether `header` is a row of the file, which might be data instead


@dataclass(frozen=True)
class SourceFile:
    """The file of the table `role`, such as "items". `expected_columns` identify its header row."""

    path: Path
    file_format: FileFormat
    role: str
    expected_columns: Collection[str]

    def read_signature(self) -> bytes:
        """Return the first four bytes."""
        with self.path.open("rb") as file:
            return file.read(4)

    def open_text(self) -> TextIO:
        """Open the file as decompressed text with LF line endings and no byte order mark."""
        encoding = self.file_format.encoding or "utf-8"
        file = (gzip.open if self._is_compressed() else open)(self.path, "rt", encoding=encoding)
        try:
            if file.read(1) != "\ufeff":
                file.seek(0)
        except BaseException:
            file.close()
            raise
        return file

    @contextmanager
    def normalize_text(self, skipped_lines: int = 0) -> Iterator[Path]:
        """Yield the path of `open_text`'s content after `skipped_lines`, in UTF-8: a copy, if it differs."""
        if not (skipped_lines or self.file_format.encoding or self._is_compressed()):
            with self.path.open("rb") as file:  # DuckDB rejects mixed line endings
                has_carriage_return = any(
                    b"\r" in block for block in iter(partial(file.read, BLOCK_BYTES), b"")
                )
            if not has_carriage_return:
                yield self.path
                return
        with TemporaryDirectory() as directory:
            copy = Path(directory, "table")
            with self.open_text() as source, copy.open("w", encoding="utf-8", newline="") as target:
                list(islice(source, skipped_lines))
                shutil.copyfileobj(source, target)
            yield copy

    def create_encoding_error(self) -> InputError:
        """Return the error for a file that does not decode."""
        for signature, name in _UNSUPPORTED_SIGNATURES.items():
            if self.read_signature().startswith(signature):
                return InputError(f"{self.path} is in the {name} format; convert it to CSV or Parquet")
        encoding = self.file_format.encoding or "UTF-8"
        hint = "save it as “CSV UTF-8”"
        if flag := format_flag(self.role, "encoding"):
            examples = [name for name in ("utf-8", "cp1252", "utf-16") if name != encoding.lower()]
            hint += f", or pass its encoding, as in {flag} {examples[0]} or {flag} {examples[1]}"
            hint += " (--encoding applies to all files)" * (self.role == "items")
        return InputError(f"{self.path} is not {encoding} text; {hint}")

    def _is_compressed(self) -> bool:
        return self.read_signature().startswith(b"\x1f\x8b")


def format_flag(role: str, option: str) -> str | None:
    """Return the flag that sets the `FileFormat` field `option` of the table `role`, if there is one."""
    if option == "encoding" and role in ("users", "answers", "distances"):
        return "--encoding"
    return _FLAG_PREFIXES[role] + option if role in _FLAG_PREFIXES else None
