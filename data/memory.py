"""Named buffers, and growable columns in them. The service's workers share one `Memory`."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from explorank.models.arrays import Ints

type Bytes = NDArray[np.uint8]

_MIN_CAPACITY = 1 << 16  # bytes
_MAX_SPAN_FACTOR = 3  # decoding a range of rows is faster than gathering more than a third of them

_encode_value = msgspec.msgpack.Encoder().encode


class Memory:
    """Buffers by name, and one root record that describes them. This class is private to a process.

    A buffer exists while an array refers to it, or while the root record retains it.
    """

    def __init__(self) -> None:
        self._buffers: WeakValueDictionary[str, Bytes] = WeakValueDictionary()
        self._root: tuple[bytes, list[Bytes]] = b"", []

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other processes. The block must not yield to another greenlet."""
        yield

    def get_buffer(self, name: str, size: int) -> Bytes:
        """Return the buffer `name`, or a new one of `size` zeros. Only the pages in use take memory."""
        buffer = self._buffers.get(name)
        return self._buffers.setdefault(name, np.zeros(size, np.uint8)) if buffer is None else buffer

    def read_root(self) -> bytes:
        """Return the root record, which is empty at first."""
        return self._root[0]

    def write_root(self, record: bytes, retained_names: Collection[str]) -> None:
        """Atomically replace the root record."""
        self._root = record, [self._buffers[name] for name in retained_names]

    def release_buffers(self) -> None:
        """Free the buffers that are no longer used, unless that happens by itself."""


class Extent(NamedTuple):
    """The location of a column: the first `size` bytes of a buffer."""

    buffer_name: str
    capacity: int
    size: int


class RecordColumn:
    """Values of any size as consecutive MessagePack records. Indexing decodes them to an object array."""

    def __init__(self, offsets: Ints, content: Bytes, decoder: msgspec.msgpack.Decoder[Any]) -> None:
        self._starts = offsets[:-1]
        self._ends = offsets[1:]
        self._content = content.data
        self._decoder = decoder  # of a list of values

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return self._decode_records([self._content[self._starts[rows] : self._ends[rows]]], 1)[0]
        starts = self._starts[rows]
        ends = self._ends[rows]
        if not len(starts):
            return np.empty(0, object)
        if isinstance(rows, slice) and rows.step is None:
            return self._decode_records([self._content[starts[0] : ends[-1]]], len(starts))
        if len(starts) > 1000 and (indices := np.asarray(rows)).dtype.kind == "i":
            first, last = int(indices.min()), int(indices.max())
            if first >= 0 and last - first < _MAX_SPAN_FACTOR * len(starts):
                return self[first : last + 1][indices - first]
        content = self._content
        records = [content[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return self._decode_records(records, len(starts))

    def tolist(self) -> list[Any]:
        """Return all values."""
        values: list[Any] = self[:].tolist()
        return values

    def _decode_records(self, parts: Sequence[memoryview], count: int) -> NDArray[Any]:
        values = self._decoder.decode(b"".join([b"\xdd" + count.to_bytes(4), *parts]))
        return np.fromiter(values, object, count)


class ColumnSet:
    """Append-only columns by name. Appending changes no byte that an earlier `extents` covers."""

    def __init__(self, memory: Memory, extents: Mapping[str, Extent]) -> None:
        self.extents = dict(extents)
        self._memory = memory
        self._buffers = {
            name: memory.get_buffer(extent.buffer_name, extent.capacity) for name, extent in extents.items()
        }

    def read_array(self, name: str, dtype: DTypeLike) -> NDArray[Any]:
        """Return a read-only view of a column, which is empty if the column does not exist."""
        if name not in self.extents:
            return np.empty(0, dtype)
        array = self._buffers[name][: self.extents[name].size].view(dtype)
        array.flags.writeable = False
        return array

    def append_array(self, name: str, array: NDArray[Any]) -> None:
        """Append the elements of `array`. A column that outgrows its buffer moves to a larger one."""
        if not array.size:
            return
        buffer_name, capacity, start = self.extents.get(name) or Extent("", 0, 0)
        size = start + array.nbytes
        if size > capacity:
            buffer_name = secrets.token_hex(8)
            capacity = max(2 * size, _MIN_CAPACITY)
            buffer = self._memory.get_buffer(buffer_name, capacity)
            buffer[:start] = self.read_array(name, np.uint8)
            self._buffers[name] = buffer
        self._buffers[name][start:size].view(array.dtype)[:] = array.ravel()
        self.extents[name] = Extent(buffer_name, capacity, size)

    def read_records(self, name: str, decoder: msgspec.msgpack.Decoder[Any]) -> RecordColumn:
        """Return a column that `append_records` wrote. `decoder` decodes a list of its values."""
        offsets = self.read_array(f"{name}.offsets", np.int64)
        return RecordColumn(offsets, self.read_array(name, np.uint8), decoder)

    def append_records(self, name: str, values: Sequence[Any]) -> None:
        """Append values that MessagePack can encode."""
        if not values:
            return
        is_constant = not values[0] and values.count(values[0]) == len(values)  # as in an unused column
        records = [_encode_value(values[0])] * len(values) if is_constant else [*map(_encode_value, values)]
        start = len(self.read_array(name, np.uint8))
        sizes: Ints = np.fromiter(chain([start], map(len, records)), np.int64, len(records) + 1)
        self.append_array(f"{name}.offsets", sizes.cumsum()[1 if start else 0 :])
        self.append_array(name, np.frombuffer(b"".join(records), np.uint8))

    def remove_column(self, name: str) -> None:
        """Remove a column of either kind, if it exists."""
        self.extents.pop(name, None)
        self.extents.pop(f"{name}.offsets", None)
