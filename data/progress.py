"""The callback through which long-running work reports its progress."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

# Called with a label and a total. The context's value is called with each newly completed amount.
type Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@contextmanager
def ignore_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A `Progress` that reports nothing."""
    yield lambda completed: None
