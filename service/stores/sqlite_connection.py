"""Connections to one SQLite file in WAL mode: reads never wait for a writer, and a write has one deadline.

SQLite 3.7.0 to 3.51.2, except the backports 3.44.6 and 3.50.7, can corrupt a database if one connection
starts a checkpoint while another commits (https://sqlite.org/wal.html#walresetbug). Debian and many Python
builds ship those versions. Every commit and checkpoint therefore runs under an exclusive `flock` of the
file's directory. The lock is taken on all versions, because processes with different ones may share a file.
"""

import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

from explorank.models.errors import ExplorankError
from explorank.service.errors import UnavailableError
from explorank.service.stores.sqlite_pages import PageFile

_MIN_VERSION = (3, 35, 0)  # for RETURNING, and for ON CONFLICT without a target
_PAGE_BATCH_SIZE = 2000
_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",  # on macOS, `fsync` does not flush the drive's cache
    "secure_delete = ON",
    "cache_size = -16000",
    "journal_size_limit = 16777216",
)


class LockTimeoutError(UnavailableError):
    """Another connection held a lock until the deadline."""

    def __init__(self) -> None:
        super().__init__("SQLite is locked by another connection")


class SqliteConnection:
    """One connection for reads and one for writes, shared by all threads. It raises `UnavailableError`."""

    def __init__(self, path: Path, lock_timeout: float) -> None:
        if sqlite3.sqlite_version_info < _MIN_VERSION:
            raise ExplorankError(
                f"this Python has SQLite {sqlite3.sqlite_version}; expected "
                f"{'.'.join(map(str, _MIN_VERSION))} or later, or pass --redis-url"
            )
        self._lock_timeout = lock_timeout
        self._read_lock = threading.Lock()
        self._write_lock = threading.Lock()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        self._directory_descriptor = os.open(path.parent, os.O_RDONLY)
        self._wal_path = path.with_name(f"{path.name}-wal")
        self._page_file = PageFile(path)
        self._writer = self._open_connection(path)
        if _execute_statement(self._writer, "PRAGMA journal_mode", (), self.compute_deadline()) != [("wal",)]:
            self.run_exclusively("PRAGMA auto_vacuum = INCREMENTAL")  # applies only to a new file
            self.run_exclusively("PRAGMA journal_mode = WAL")
        self._reader = self._open_connection(path)
        self.run_query("PRAGMA query_only = ON")

    def compute_deadline(self) -> float:
        """Returns the `time.monotonic` deadline of an operation that starts now."""
        return time.monotonic() + self._lock_timeout

    def run_query(self, statement: str, *parameters: Any) -> list[Any]:
        """Returns the rows of a read-only statement, from one snapshot of the committed data."""
        with self._read_lock:
            return _execute_statement(self._reader, statement, parameters, self.compute_deadline())

    @contextmanager
    def begin_transaction(self, deadline: float | None = None) -> Iterator[sqlite3.Connection]:
        """Yields the write connection, and commits at the end. All waits for locks share `deadline`."""
        deadline = deadline or self.compute_deadline()
        with self._hold_write_lock(deadline):
            _execute_statement(self._writer, "BEGIN IMMEDIATE", (), deadline)
            try:
                with self._writer:
                    yield self._writer
            except sqlite3.DatabaseError as error:
                raise UnavailableError(f"SQLite failed: {error}") from None

    def run_exclusively(self, statement: str, deadline: float | None = None) -> list[Any]:
        """Returns the rows of a statement that writes and cannot run inside a transaction."""
        deadline = deadline or self.compute_deadline()
        with self._hold_write_lock(deadline):
            return _execute_statement(self._writer, statement, (), deadline)

    def truncate_wal(self, deadline: float | None = None) -> None:
        """Empties the write-ahead log, which holds deleted data. It must wait for all readers of that log."""
        deadline = deadline or self.compute_deadline()
        while self.run_exclusively("PRAGMA wal_checkpoint(TRUNCATE)", deadline)[0][0]:
            _sleep_before_retry(deadline)

    def purge_deleted_data(self, deadline: float | None = None) -> None:
        """Removes every copy of the deleted rows from the files. `deadline` is for the locks only."""
        deadline = deadline or self.compute_deadline()
        self.truncate_wal(deadline)
        remaining_seconds = deadline - time.monotonic()
        for page_numbers in batched(self._page_file.find_stale_pages(), _PAGE_BATCH_SIZE, strict=False):
            deadline = time.monotonic() + remaining_seconds
            while not self._zero_stale_bytes(page_numbers, deadline):
                _sleep_before_retry(deadline)
            time.sleep(0.002)  # lets requests take the write lock

    def _zero_stale_bytes(self, page_numbers: tuple[int, ...], deadline: float) -> bool:
        """Returns False, and changes nothing, if the write-ahead log may hold newer versions of the pages."""
        with self._hold_write_lock(deadline):
            # Restarting the log also makes the other connections drop their cached pages.
            _execute_statement(self._writer, "PRAGMA wal_checkpoint(TRUNCATE)", (), deadline)
            _execute_statement(self._writer, "BEGIN IMMEDIATE", (), deadline)
            try:
                if self._wal_path.stat().st_size:
                    return False
                self._page_file.zero_stale_bytes(page_numbers)
                return True
            except OSError as error:
                raise UnavailableError(f"SQLite's file cannot be written: {error.strerror}") from None
            finally:
                self._writer.rollback()
                _execute_statement(self._writer, "PRAGMA shrink_memory", (), deadline)

    def close(self) -> None:
        """Closes the connections. It may be called again."""
        self._reader.close()
        self._writer.close()
        if self._directory_descriptor >= 0:
            self._page_file.close()
            os.close(self._directory_descriptor)
            self._directory_descriptor = -1

    def _open_connection(self, path: Path) -> sqlite3.Connection:
        # SQLite's busy timeout would block every request of a worker, whereas `sleep` yields to the others.
        connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        for pragma in _PRAGMAS:
            _execute_statement(connection, f"PRAGMA {pragma}", (), self.compute_deadline())
        return connection

    @contextmanager
    def _hold_write_lock(self, deadline: float) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._write_lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                raise LockTimeoutError
            stack.callback(self._write_lock.release)
            while True:
                try:
                    fcntl.flock(self._directory_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    _sleep_before_retry(deadline)
            stack.callback(fcntl.flock, self._directory_descriptor, fcntl.LOCK_UN)
            yield


def _execute_statement(
    connection: sqlite3.Connection, statement: str, parameters: tuple[Any, ...], deadline: float
) -> list[Any]:
    while True:
        try:
            return connection.execute(statement, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                raise UnavailableError(f"SQLite failed: {error}") from None
        _sleep_before_retry(deadline)


def _sleep_before_retry(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise LockTimeoutError
    time.sleep(0.001)
