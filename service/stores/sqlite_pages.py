"""Finds and zeroes stale bytes in the unallocated space of a SQLite file's b-tree pages.

`secure_delete` zeroes a deleted row, but not the copies that SQLite left behind when it moved the row between
pages. They lie between a page's cell pointers and its cells, which SQLite never reads. Only `VACUUM` would
remove them, and it blocks all writers. The format is at https://sqlite.org/fileformat2.html.
"""

import os
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

_HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}  # of a b-tree page, by its first byte
_CHUNK_PAGE_COUNT = 256
# Overflow and freelist pages begin with a page number. From this one on, its first byte may be a page type.
_MAX_PAGE_COUNT = 2**25

# Closing any descriptor of a file releases all POSIX locks of the process on it, including SQLite's. The
# stores of one process therefore share a descriptor for each (device, inode), and the last one closes it.
_descriptors: dict[tuple[int, int], int] = {}
_reference_counts: Counter[tuple[int, int]] = Counter()
_descriptors_lock = threading.Lock()


class PageFile:
    """A database file. Close it only after this process's connections to that file."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self._file_id = status.st_dev, status.st_ino
        with _descriptors_lock:
            if self._file_id not in _descriptors:
                _descriptors[self._file_id] = os.open(path, os.O_RDWR)
            _reference_counts[self._file_id] += 1
            self._descriptor = _descriptors[self._file_id]

    def find_stale_pages(self) -> list[int]:
        """Returns the numbers of the pages with stale bytes. It needs no lock, and reads the whole file."""
        page_numbers = []
        for first_page in range(1, self._read_layout()[1] + 1, _CHUNK_PAGE_COUNT):
            page_numbers += [
                number for number, _, _ in self._iter_stale_ranges(first_page, _CHUNK_PAGE_COUNT)
            ]
            time.sleep(0.0001)  # yields to other requests
        return page_numbers

    def zero_stale_bytes(self, page_numbers: Iterable[int]) -> None:
        """The caller must hold SQLite's write lock, with an empty write-ahead log."""
        for page_number in page_numbers:
            for _, offset, size in self._iter_stale_ranges(page_number, 1):
                os.pwrite(self._descriptor, bytes(size), offset)
        os.fsync(self._descriptor)

    def close(self) -> None:
        """Releases the descriptor."""
        with _descriptors_lock:
            _reference_counts[self._file_id] -= 1
            if not _reference_counts[self._file_id]:
                del _reference_counts[self._file_id]
                os.close(_descriptors.pop(self._file_id))

    def _read_layout(self) -> tuple[int, int, int]:
        """Returns the page size, the page count, and the distance between pointer map pages or 0."""
        header = os.pread(self._descriptor, 100, 0)
        page_size = int.from_bytes(header[16:18])
        page_size = 65536 if page_size == 1 else page_size
        page_count = os.fstat(self._descriptor).st_size // page_size
        has_pointer_maps = any(header[52:56])
        return page_size, page_count, (page_size - header[20]) // 5 + 1 if has_pointer_maps else 0

    def _iter_stale_ranges(self, first_page: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Yields (page number, file offset, size) of each unallocated range that is not all zeros."""
        page_size, page_count, pointer_map_distance = self._read_layout()
        if page_count >= _MAX_PAGE_COUNT:
            return
        chunk_offset = (first_page - 1) * page_size
        chunk = os.pread(self._descriptor, count * page_size, chunk_offset)
        for page_number, offset in enumerate(range(0, len(chunk) - page_size + 1, page_size), first_page):
            page_type, _, cell_count, cells_offset = struct.unpack_from(">BHHH", chunk, offset)
            if page_type not in _HEADER_SIZES or _is_pointer_map(
                page_number, pointer_map_distance, page_size
            ):
                continue  # includes page 1, which begins with the file's header and holds only the schema
            start = offset + _HEADER_SIZES[page_type] + 2 * cell_count
            size = offset + min(cells_offset or 65536, page_size) - start
            if size > 0 and chunk[start : start + size] != bytes(size):
                yield page_number, chunk_offset + start, size


def _is_pointer_map(page_number: int, distance: int, page_size: int) -> bool:
    """A pointer map that would be the lock-byte page, at 1 GiB, is the page after it."""
    if not distance:
        return False
    map_page_number = (page_number - 2) // distance * distance + 2
    return page_number == map_page_number + (map_page_number == 2**30 // page_size + 1)
