"""A worker's population statistics, which follow the sequence between requests."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from explorank.data.choice_sequence import PositionedStatistics, StatisticsLoader
from explorank.data.records import SequenceEntry
from explorank.models.population import PopulationStatistics
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.threads import run_in_thread
from explorank.service.engine.version_guard import get_compaction_head
from explorank.service.stores.interface import Store

_MANY_BYTES = 20_000  # about 100 choices


@dataclass(slots=True)
class _Follower:
    loader: StatisticsLoader
    state: PositionedStatistics


class PopulationCache:
    """The statistics of each current model that this worker has used, by `statistics_id`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._followers: dict[str, _Follower] = {}
        self._head_entry = SequenceEntry(0, b"")
        self._compaction_head = 0  # as known before the last refresh
        self._lock = threading.Lock()

    def get_statistics(self, active_model: ActiveModel) -> PositionedStatistics | None:
        """Return the model's statistics, or None if it reads none. Only the first call reads the store."""
        statistics_id = active_model.record.statistics_id
        if not statistics_id:
            return None
        if follower := self._followers.get(statistics_id):
            return follower.state
        with self._lock:
            if statistics_id not in self._followers:
                self._advance_followers()
                loader = create_loader(self._store, active_model)
                state = loader.load_statistics(self._head_entry.position)
                self._followers[statistics_id] = _Follower(loader, state)
            return self._followers[statistics_id].state

    def refresh_statistics(self, shared_state: SharedStateCache) -> None:
        """Apply the new entries, and evict the statistics of replaced models."""
        with self._lock:
            compaction_head = get_compaction_head(shared_state)
            current_ids = {model.record.statistics_id for model in shared_state.models.values()}
            for statistics_id in self._followers.keys() - current_ids:
                del self._followers[statistics_id]
            if self._followers:
                self._advance_followers()
            self._compaction_head = compaction_head

    def refresh_after_compaction(self, shared_state: SharedStateCache) -> None:
        """Move past the entries that an announced compaction may remove, before a decision refers to them."""
        if get_compaction_head(shared_state) != self._compaction_head:
            self.refresh_statistics(shared_state)

    def _advance_followers(self) -> None:
        head = self._store.get_sequence_head()
        if head == self._head_entry.position:
            return
        # The entry differs if the store was emptied, or failed over to a lagging replica.
        previous = self._head_entry
        is_continued = head > previous.position and self._read_entry(previous.position) == previous
        head_entry = self._read_entry(head)
        for follower in self._followers.values():
            follower.state = follower.loader.load_statistics(head, follower.state if is_continued else None)
        self._head_entry = head_entry

    def _read_entry(self, position: int) -> SequenceEntry:
        return next(iter(self._store.read_sequence(position - 1, position, 1)), SequenceEntry(position, b""))


def create_loader(store: Store, active_model: ActiveModel) -> StatisticsLoader:
    """Return the loader of a model version that has a `statistics_id`."""
    snapshot = run_in_thread(True, lambda: active_model.predictor.population)
    assert snapshot is not None
    return StatisticsLoader(store, active_model.record, snapshot, _run_computation)


def _run_computation(byte_count: int, compute: Callable[[], PopulationStatistics]) -> PopulationStatistics:
    return run_in_thread(byte_count > _MANY_BYTES, compute)
