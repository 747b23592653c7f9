"""Integer lists of unequal length, stored as offsets and values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from explorank.models.arrays import Ints


@dataclass(frozen=True)
class RaggedArray:
    """List `i` is `values[starts[i] : starts[i + 1]]`."""

    starts: Ints
    values: Ints

    @classmethod
    def from_lengths(cls, lengths: Ints, values: Ints) -> Self:
        """Split `values` into consecutive lists of the given `lengths`."""
        return cls(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), values)

    @classmethod
    def create_empty(cls, count: int) -> Self:
        """Return `count` empty lists."""
        return cls(np.zeros(count + 1, np.int64), np.empty(0, np.int32))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Ints:
        return self.values[self.starts[index] : self.starts[index + 1]]

    @property
    def lengths(self) -> Ints:
        """The length of each list."""
        return np.diff(self.starts)

    @property
    def list_indices(self) -> Ints:
        """For each of `values`, the index of the list that contains it."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def select_lists(self, indices: Ints) -> Self:
        """Return the lists at `indices`, in that order."""
        starts = self.starts[indices]
        lengths = self.starts[indices + 1] - starts
        return self.from_lengths(lengths, self.values[concatenate_ranges(starts, lengths)])

    def to_padded(self, indices: Ints, fill: int = -1) -> Ints:
        """Return the lists at `indices` as matrix rows, padded with `fill` to at least one column."""
        selected = self.select_lists(indices)
        matrix = np.full((len(selected), selected.lengths.max(initial=1)), fill, np.intp)
        matrix[np.arange(matrix.shape[1]) < selected.lengths[:, None]] = selected.values
        return matrix


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return the concatenation of `arange(start, start + length)` over all pairs."""
    indices: Ints = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    indices += np.arange(len(indices))
    return indices
