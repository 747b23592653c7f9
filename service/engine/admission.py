"""Admission control: bounds a worker's concurrent heavy work by its estimated memory."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from explorank.models.predictor import Predictor
from explorank.models.window import MAX_POINTS
from explorank.service import limits
from explorank.service.errors import UnavailableError

LARGE_WORK_COST = 2 * 10**10  # multiplications: about half a second

_BYTES_PER_EVENT = 1500  # decoded, and described in a response
_BYTES_PER_FEATURE_VALUE = 32  # four float64 copies
_BYTES_PER_POINT_PAIR = 32  # the Gram matrix, LAPACK's copy, the Cholesky factor and temporary products


class MemoryBudget:
    """Admits at most `max_active` requests, in arrival order, whose estimates total at most `capacity` bytes.

    A request whose estimate exceeds `capacity` runs alone. Do not use it in a `run_in_thread` function.
    """

    def __init__(self, capacity: int, *, max_active: int, max_queued: int, timeout: float) -> None:
        self._capacity = capacity
        self._min_size = capacity // max_active
        self._max_queued = max_queued
        self._timeout = timeout
        self._available = capacity
        self._queue: deque[object] = deque()
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, estimated_bytes: int) -> Iterator[None]:
        """Hold memory during the block. Raise UnavailableError if the queue is full or the wait times out."""
        size = min(max(estimated_bytes, self._min_size), self._capacity)
        with self._condition:
            if len(self._queue) >= self._max_queued or not self._wait_in_queue(size):
                raise UnavailableError("the worker is at its limit of concurrent large requests; retry later")
            self._available -= size
        try:
            yield
        finally:
            with self._condition:
                self._available += size
                self._condition.notify_all()

    def _wait_in_queue(self, size: int) -> bool:
        """Return whether `size` bytes became available to this request before the timeout."""
        ticket = object()
        self._queue.append(ticket)
        try:
            return self._condition.wait_for(
                lambda: self._queue[0] is ticket and size <= self._available, self._timeout
            )
        finally:
            self._queue.remove(ticket)
            self._condition.notify_all()


# Two budgets, so that an ordinary ranking of a large catalogue never waits behind the largest computations.
_medium_budget = MemoryBudget(
    limits.MEDIUM_WORK_BYTES, max_active=2, max_queued=256, timeout=limits.QUEUE_TIMEOUT_SECONDS
)
_large_budget = MemoryBudget(
    limits.LARGE_WORK_BYTES, max_active=3, max_queued=16, timeout=limits.QUEUE_TIMEOUT_SECONDS
)
_has_reservation = ContextVar("has_reservation", default=False)


@contextmanager
def reserve_memory(estimated_bytes: int, cost: int = 0) -> Iterator[None]:
    """Admit heavy work of `cost` multiplications, or raise UnavailableError.

    A nested call reserves nothing, so the outermost estimate must cover the whole block.
    """
    if _has_reservation.get():
        yield
        return
    is_large = estimated_bytes > limits.MEDIUM_WORK_BYTES // 2 or cost > LARGE_WORK_COST
    budget = _large_budget if is_large else _medium_budget
    with budget.reserve(estimated_bytes), _has_reservation.set(True):
        yield


def count_history_points(predictor: Predictor, event_count: int) -> int:
    """Return the maximum size of the matrix that a posterior of `event_count` events factorises."""
    return min(event_count, MAX_POINTS) if predictor.learner.uses_features else 0


def estimate_history_bytes(predictor: Predictor, event_count: int) -> int:
    """Return the peak memory of computing a user's state from `event_count` events."""
    event_bytes = _BYTES_PER_EVENT + _BYTES_PER_FEATURE_VALUE * len(predictor.model.features)
    return (
        event_count * event_bytes + _BYTES_PER_POINT_PAIR * count_history_points(predictor, event_count) ** 2
    )
