"""Decides when a training run is due."""

import time
from datetime import UTC, datetime, timedelta
from itertools import batched, takewhile

from explorank.data.records import AUTO_MODEL_NAME, SPLIT_DOCUMENT
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.training import TrainingState
from explorank.service.stores.interface import Store

MIN_EVENTS = 500  # to fit a model and validate it; also the fewest new events that justify another run

_GROWTH_FRACTION = 0.25  # of the events that the last run read
_MAX_INTERVAL = timedelta(days=1)
_FIRST_RETRY_DELAY = timedelta(minutes=1)
_MAX_RETRY_DELAY = timedelta(hours=6)
_BURST_SECONDS = 2
_BURST_FRACTION = 0.02  # a log that grows by more than this in `_BURST_SECONDS` is being loaded
_USER_BATCH_SIZE = 20


def is_run_due(state: TrainingState, arrival_count: int, now: datetime) -> bool:
    """Return whether a store with enough events needs a run, given the choices that have arrived so far."""
    if state.paused_until and now < state.paused_until:
        return False
    if not state.runs or state.runs[0].outcome == "interrupted":
        return True
    last_run = state.runs[0]
    elapsed = now - (last_run.finished_at or now)
    if failure_count := len(list(takewhile(lambda run: run.outcome == "failed", state.runs))):
        return elapsed >= min(_FIRST_RETRY_DELAY * (1 << 2 * (failure_count - 1)), _MAX_RETRY_DELAY)
    event_count = last_run.event_count or 0
    new_count = abs(arrival_count - state.arrival_count)
    if event_count < MIN_EVENTS:
        return new_count >= MIN_EVENTS - event_count
    has_grown = new_count >= _GROWTH_FRACTION * event_count
    # The trainer is idle for at least as long as it ran, however fast the events arrive.
    has_rested = elapsed >= (last_run.finished_at or now) - last_run.started_at
    return new_count >= MIN_EVENTS and has_rested and (has_grown or elapsed >= _MAX_INTERVAL)


class Schedule:
    """Applies `is_run_due` while `auto` serves, the store has enough events, and no bulk load is running."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._next_check_time = 0.0
        self._last_arrival_count: int | None = None
        self._has_enough_events = False

    def check_due(self, shared_state: SharedStateCache, state: TrainingState) -> bool:
        """Return whether to start a run now. Call it periodically."""
        if time.monotonic() < self._next_check_time or not _is_auto_serving(shared_state):
            return False
        arrival_count = self._store.get_sequence_head()
        last_count = self._last_arrival_count
        if arrival_count != last_count and not self._has_enough_events:
            self._has_enough_events = _has_enough_events(self._store)
        self._last_arrival_count = arrival_count
        self._next_check_time = time.monotonic() + _BURST_SECONDS
        return (
            self._has_enough_events
            and last_count is not None
            and arrival_count - last_count <= _BURST_FRACTION * arrival_count
            and len(shared_state.catalogue) > 0
            and is_run_due(state, arrival_count, datetime.now(UTC))
        )


def _is_auto_serving(shared_state: SharedStateCache) -> bool:
    is_in_split = AUTO_MODEL_NAME in shared_state.values.get(SPLIT_DOCUMENT, {})
    return (
        shared_state.get_model(AUTO_MODEL_NAME) if is_in_split else shared_state.get_model()
    ).record.is_automatic


def _has_enough_events(store: Store) -> bool:
    """Count the stored events, because the choice sequence lacks those of an earlier release."""
    event_count = 0
    for page in store.scan_users():
        for user_ids in batched(page, _USER_BATCH_SIZE, strict=False):
            event_count += sum(map(len, store.read_log_pages(user_ids, 0, MIN_EVENTS)))
            if event_count >= MIN_EVENTS:
                return True
    return False
