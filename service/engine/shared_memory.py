"""The memory that an instance's processes share: one anonymous, sparse file, which they inherit.

The file has no name and is on no file system. It therefore needs no space in `/tmp` or `/dev/shm`, no other
user can open it, and the kernel frees it when the last process exits. The kernel also releases the locks of a
process that is killed: one on the first byte guards the directory, and a shared one marks a buffer as in use.
"""

import ctypes
import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
from gevent.monkey import get_original

from explorank.data.memory import Bytes, Memory

_FILE_SIZE = 1 << 60  # an offset is never used twice
# The directory alternates between two areas, and the pointer to it is written last.
_DIRECTORY_AREA_SIZE = 1 << 30
_POINTER = struct.Struct("<QQ")  # offset and size
_MFD_CLOEXEC = 1
_MIN_DESCRIPTOR = 10  # not that of a standard stream, even if one is closed


class _Directory(msgspec.Struct):
    root: bytes = b""
    retained_names: list[str] = []
    buffers: dict[str, tuple[int, int]] = {}  # offset and size
    next_offset: int = 3 * _DIRECTORY_AREA_SIZE


class SharedMemory(Memory):
    """A `Memory` in the file `descriptor`. Each process creates its own, and only one for a file."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._thread_lock = get_original("_thread", "RLock")()  # a file lock is common to all threads
        self._directory: _Directory | None = None  # set while the lock is held
        self._mappings: dict[int, weakref.ref[mmap.mmap]] = {}  # by offset; each has a shared lock

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        with self._open_directory():
            yield

    def get_buffer(self, name: str, size: int) -> Bytes:
        with self._open_directory() as directory:
            if name not in directory.buffers:
                directory.buffers[name] = directory.next_offset, size
                directory.next_offset += size + -size % mmap.ALLOCATIONGRANULARITY
                self._write_directory(directory)
            offset, size = directory.buffers[name]
            reference = self._mappings.get(offset)
            mapping = reference() if reference else None
            if mapping is None:
                fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, offset)
                mapping = self._map_range(offset, size)
                self._mappings[offset] = weakref.ref(mapping)
            return np.frombuffer(mapping, np.uint8)

    def read_root(self) -> bytes:
        with self._open_directory() as directory:
            return directory.root

    def write_root(self, record: bytes, retained_names: Collection[str]) -> None:
        with self._open_directory() as directory:
            directory.root = record
            directory.retained_names = list(retained_names)
            self._write_directory(directory)

    def release_buffers(self) -> None:
        """If this process has stopped using a buffer, free those that no process uses."""
        if all(reference() is not None for reference in [*self._mappings.values()]):
            return
        with self._open_directory() as directory:
            for offset, reference in [*self._mappings.items()]:
                if reference() is None:
                    del self._mappings[offset]
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, offset)
            for name in directory.buffers.keys() - directory.retained_names:
                offset, size = directory.buffers[name]
                if offset not in self._mappings and not self._is_used_elsewhere(offset):
                    del directory.buffers[name]
                    self._write_directory(directory)  # first, so that no process finds a part of the buffer
                    with self._map_range(offset, size) as mapping:
                        mapping.madvise(mmap.MADV_REMOVE)

    @contextmanager
    def _open_directory(self) -> Iterator[_Directory]:
        with self._thread_lock:
            if self._directory:
                yield self._directory
                return
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1)
            try:
                offset, size = self._read_pointer()
                content = os.pread(self._descriptor, size, offset)
                self._directory = msgspec.msgpack.decode(content, type=_Directory) if size else _Directory()
                yield self._directory
            finally:
                self._directory = None
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1)

    def _read_pointer(self) -> tuple[int, int]:
        offset, size = _POINTER.unpack(os.pread(self._descriptor, _POINTER.size, 0))
        return offset, size

    def _write_directory(self, directory: _Directory) -> None:
        content = msgspec.msgpack.encode(directory)
        offset = _DIRECTORY_AREA_SIZE * (2 if self._read_pointer()[0] == _DIRECTORY_AREA_SIZE else 1)
        if os.pwrite(self._descriptor, content, offset) < len(content):
            raise MemoryError(f"cannot write {len(content)} bytes to the shared memory")
        os.pwrite(self._descriptor, _POINTER.pack(offset, len(content)), 0)

    def _is_used_elsewhere(self, offset: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except BlockingIOError, PermissionError:
            return True
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, offset)
        return False

    def _map_range(self, offset: int, size: int) -> mmap.mmap:
        # Closing a duplicate of the descriptor would release all locks of this process.
        return mmap.mmap(self._descriptor, size, offset=offset, trackfd=False)


def create_memory_file() -> int | None:
    """Return the descriptor of a new file for `SharedMemory`, or None if the system has no such files."""
    # Python has `os.memfd_create` only if the C library that it was built with had the function.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if not (memfd_create and hasattr(mmap, "MADV_REMOVE")):
        return None
    descriptor: int = memfd_create(b"explorank-catalogue", _MFD_CLOEXEC)
    if descriptor < 0:
        return None
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _FILE_SIZE)
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _MIN_DESCRIPTOR)
    except OSError:  # `ulimit -f` applies to the file
        return None
    finally:
        os.close(descriptor)


def open_memory(descriptor: int | None) -> Memory:
    """Return the memory in a result of `create_memory_file`."""
    return Memory() if descriptor is None else SharedMemory(descriptor)
