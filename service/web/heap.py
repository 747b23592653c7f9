"""Returns the memory of finished large requests to the system. glibc would keep it for the worker's life."""

import ctypes
import mmap
import time
from pathlib import Path

import gevent

TRIM_INTERVAL_SECONDS = 2

_MAX_GROWTH_BYTES = 40 << 20  # more than a ranking of a million items from a shortlist leaves
_MIN_RELEASED_BYTES = 4 << 20
_M_ARENA_MAX = -8
_STATISTICS_PATH = Path("/proc/self/statm")

_libc = ctypes.CDLL(None)
_is_supported = hasattr(_libc, "malloc_trim") and _STATISTICS_PATH.exists()


def use_single_arena() -> None:
    """Make threads allocate from the main heap, the only one that `malloc_trim` can shrink."""
    if _is_supported:
        _libc.mallopt(_M_ARENA_MAX, 1)


def maintain_heap() -> None:
    """Release the heap's free pages whenever the process has grown, until it exits."""
    if not _is_supported:
        return
    baseline = _read_anonymous_bytes()
    while True:
        time.sleep(TRIM_INTERVAL_SECONDS)
        size = _read_anonymous_bytes()
        if size > baseline + _MAX_GROWTH_BYTES:
            _libc.malloc_trim(ctypes.c_size_t(0))
            # Otherwise large requests are in progress, and the size includes their memory.
            if size - _read_anonymous_bytes() < _MIN_RELEASED_BYTES and not len(gevent.get_hub().threadpool):
                baseline = size
        baseline = min(baseline, size)


def _read_anonymous_bytes() -> int:
    _, resident_pages, shared_pages, *_ = _STATISTICS_PATH.read_text().split()
    return (int(resident_pages) - int(shared_pages)) * mmap.PAGESIZE
