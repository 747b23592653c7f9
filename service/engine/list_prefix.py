"""Immutable sequences that share one list, so that extending a long one does not copy it."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

_MIN_SHARED_LENGTH = 500  # a shorter sequence is faster as a plain list


class _ListPrefix[T](Sequence[T]):
    """The present elements of a list that only grows."""

    def __init__(self, elements: list[T]) -> None:
        self.elements = elements
        self._length = len(elements)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return islice(self.elements, self._length)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.elements[: self._length][index]
        return self.elements[range(self._length)[index]]


def extend_sequence[T](earlier: Sequence[T], later: Sequence[T]) -> Sequence[T]:
    """Return the concatenation. It copies `earlier` unless that is a result which was not extended yet."""
    if isinstance(earlier, _ListPrefix) and len(earlier) == len(earlier.elements):
        earlier.elements.extend(later)
        return _ListPrefix(earlier.elements)
    elements = [*earlier, *later]
    return elements if len(elements) < _MIN_SHARED_LENGTH else _ListPrefix(elements)
