"""Restores prometheus-client's multiprocess directory after a temp cleaner has deleted it, or files in it.

A worker continues to write to its memory-mapped files after they are unlinked. Each worker therefore holds
every file open, and publishes copies of the unlinked ones.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_COPY_SUFFIX = "-copy.db"
_RESTORE_INTERVAL_SECONDS = 1

_open_files: dict[int, tuple[str, int]] = {}  # the file stem and the descriptor, by inode


@contextmanager
def restore_metrics_directory() -> Iterator[None]:
    """Keep the directory complete, and locked against other workers, for the duration of a short block."""
    if DIRECTORY_VARIABLE not in os.environ:
        yield
        return
    directory = Path(os.environ[DIRECTORY_VARIABLE])
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if directory.lstat().st_uid != os.geteuid():
        raise PermissionError(f"the metrics directory {directory} belongs to another user")
    with (directory / "lock").open("ab") as lock_file:
        _acquire_lock(lock_file.fileno())
        _copy_unlinked_files(directory)
        yield
        _open_new_files(directory)


def maintain_metrics_directory() -> None:
    """Periodically open other workers' new files and restore deleted ones, until the worker exits."""
    while True:
        with suppress(OSError), restore_metrics_directory():  # `/metrics` reports the error
            pass
        time.sleep(_RESTORE_INTERVAL_SECONDS)


def _acquire_lock(descriptor: int) -> None:
    """Poll for the lock, because a blocking `flock` would stop the event loop."""
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.001)


def _open_new_files(directory: Path) -> None:
    for path in directory.glob("*.db"):
        with suppress(FileNotFoundError):
            if not path.name.endswith(_COPY_SUFFIX) and (inode := path.stat().st_ino) not in _open_files:
                _open_files[inode] = path.stem, os.open(path, os.O_RDONLY)


def _copy_unlinked_files(directory: Path) -> None:
    for inode, (stem, descriptor) in _open_files.items():
        status = os.fstat(descriptor)
        if not status.st_nlink:
            partial_copy = directory / "partial"  # a killed worker must not leave a truncated `.db` file
            partial_copy.write_bytes(os.pread(descriptor, status.st_size, 0))
            partial_copy.replace(directory / f"{stem}-{inode}{_COPY_SUFFIX}")
