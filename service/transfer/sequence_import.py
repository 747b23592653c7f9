"""Adds an import's new choices to the choice sequence, in time order."""

from collections.abc import Mapping, Sequence

from explorank.data.choice_sequence import ChoiceCollector, encode_batch
from explorank.data.history import merge_choices
from explorank.data.records import Event
from explorank.models.population import TRANSITION_WINDOW
from explorank.service.engine.registry import recount_statistics
from explorank.service.engine.sequence.positions import record_import
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.stores.interface import Store
from explorank.service.stores.log_snapshot import iter_history_pages

_MAX_APPENDED_CHOICES = 500_000  # about 100 MB of deltas


class ImportedChoices:
    """Collects the choices while they are stored user by user.

    The deltas of a very large import are not appended. Each model counts the users' logs once instead.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._collector = ChoiceCollector()
        self._choice_count = 0
        self._is_collecting = True

    def expect_choices(self, count: int) -> None:
        """Skip the collection if `count` choices, which are certain to follow, would end it."""
        self._is_collecting &= count <= _MAX_APPENDED_CHOICES

    def count_choices(self, count: int) -> bool:
        """Count new choices, and return whether they are to be added too."""
        self._choice_count += count
        self._is_collecting &= self._choice_count <= _MAX_APPENDED_CHOICES
        return self._is_collecting

    def add_short_log(self, events: Sequence[Event], rows: Mapping[bytes, int]) -> None:
        """Collect some choices of a whole log. `rows` has the file's row of each by its key."""
        self._add_history(merge_choices(events), 0, rows)

    def add_long_log(self, user_id: str, rows: Mapping[bytes, int]) -> None:
        """Like `add_short_log`, after the choices have been stored."""
        if rows and self._is_collecting:
            for history, start in iter_history_pages(self._store, user_id, TRANSITION_WINDOW):
                self._add_history(history, start, rows)

    def _add_history(self, history: Sequence[Event], start: int, rows: Mapping[bytes, int]) -> None:
        indices = [index for index in range(start, len(history)) if history[index].key in rows]
        self._collector.add_choices(history, indices, [rows[history[index].key] for index in indices])

    def append_choices(self) -> None:
        """Append the deltas, before the import releases its hold."""
        if not self._is_collecting:
            self._store.append_to_sequence(encode_batch([], []), self._choice_count)
        else:
            for body, choice_count in self._collector.iter_batches():
                self._store.append_to_sequence(body, choice_count)
        if self._choice_count:
            record_import(self._store)

    def recount_models(self, shared_state: SharedStateCache) -> None:
        """Count the choices whose deltas were not appended, after the import has released its hold."""
        if not self._is_collecting:
            for active_model in list(shared_state.models.values()):
                if active_model.record.statistics_id:
                    recount_statistics(shared_state, active_model)
