"""Appends the events of an `EventTable` that the store lacks, and counts the outcomes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import repeat

from explorank.data.records import LATE_RATING, Event, decode_events, encode_record
from explorank.models.arrays import Floats, Ints
from explorank.service.stores.interface import Store
from explorank.service.stores.log_snapshot import DiskLogSnapshot, iter_short_logs
from explorank.service.transfer.bulk_append import EVENT_BATCH_SIZE, append_logs
from explorank.service.transfer.event_import import (
    EventBuilder,
    EventSelection,
    index_stored_choices,
    select_new_events,
)
from explorank.service.transfer.event_table import EventColumns, EventTable
from explorank.service.transfer.sequence_import import ImportedChoices


class EventWriter:
    """Memory holds one batch. A user with many events, in the file or in the store, is compared on disk."""

    def __init__(
        self, store: Store, events: EventTable, *, builder: EventBuilder, choices: ImportedChoices
    ) -> None:
        self.user_count = 0
        self.new_event_count = 0
        self.late_rating_count = 0
        self.conflict_count = 0
        self.first_conflict: tuple[int, str] | None = None  # the row and the user
        self._store = store
        self._events = events
        self._builder = builder
        self._choices = choices
        self._has_stored_users = next(store.scan_users(), None) is not None
        if not self._has_stored_users:
            choices.expect_choices(events.event_count)

    def store_events(self, advance: Callable[[int], None]) -> None:
        """Appends each user's new events in time order."""
        for batch in self._events.iter_small_users(EVENT_BATCH_SIZE):
            self._append_logs(self._iter_new_events(batch, advance))
            advance(len(batch))
        for user_id, batches in self._events.iter_large_users(EVENT_BATCH_SIZE):
            self.user_count += 1
            advance(self._store_long_log(user_id, batches, advance))

    def _iter_new_events(
        self, batch: EventColumns, advance: Callable[[int], None]
    ) -> Iterator[tuple[str, list[Event]]]:
        events = self._builder.build_events(batch)
        rows = batch.row.tolist()
        users = batch.list_users()
        self.user_count += len(users)
        stored_logs: Iterable[Sequence[bytes] | None] = repeat((), len(users))
        if self._has_stored_users:
            stored_logs = iter_short_logs(self._store, [user_id for user_id, _, _ in users])
        for (user_id, start, end), records in zip(users, stored_logs, strict=True):
            if records is None:
                self._store_long_log(user_id, [batch.select_span(start, end)], advance)
                continue
            selection = select_new_events(user_id, events[start:end], index_stored_choices(records))
            if new_rows := self._count_selection(user_id, selection, rows[start:end]):
                self._choices.add_short_log([*decode_events(records), *selection.events], new_rows)
            yield user_id, selection.events

    def _store_long_log(
        self, user_id: str, batches: Iterable[EventColumns], advance: Callable[[int], None]
    ) -> int:
        """Returns the number of events in `batches`. `advance(0)` renews the import's hold."""
        event_count = 0
        new_rows: dict[bytes, int] = {}

        def iter_new_records() -> Iterator[tuple[Floats, Ints, list[bytes]]]:
            nonlocal event_count
            with closing(DiskLogSnapshot(self._store, user_id)) as stored:
                stored.update_copy()
                for batch in batches:
                    selection = select_new_events(user_id, self._builder.build_events(batch), stored)
                    new_rows.update(self._count_selection(user_id, selection, batch.row.tolist()))
                    indices = list(selection.indices)
                    yield (
                        batch.file_time[indices],
                        batch.row[indices],
                        [*map(encode_record, selection.events)],
                    )
                    event_count += len(batch)
                    advance(0)

        for records in self._events.sort_records(iter_new_records()):
            self._append_logs([(user_id, decode_events(records))])
            advance(0)
        self._choices.add_long_log(user_id, new_rows)
        return event_count

    def _count_selection(self, user_id: str, selection: EventSelection, rows: list[int]) -> dict[bytes, int]:
        """Returns the row of each new choice by its key, if the choices are still being collected."""
        if selection.conflict_indices:
            self.conflict_count += len(selection.conflict_indices)
            conflict = min(map(rows.__getitem__, selection.conflict_indices)), user_id
            self.first_conflict = min(conflict, self.first_conflict or conflict)
        if not self._choices.count_choices(len(selection.events) - selection.late_rating_count):
            return {}
        pairs = zip(selection.events, selection.indices, strict=True)
        return {event.key: rows[index] for event, index in pairs if not event.key[0] & LATE_RATING}

    def _append_logs(self, logs: Iterable[tuple[str, list[Event]]]) -> None:
        new_events = list(append_logs(self._store, logs))
        late_rating_count = len([event for event in new_events if event.key[0] & LATE_RATING])
        self.new_event_count += len(new_events) - late_rating_count
        self.late_rating_count += late_rating_count
        self._store.increment_rating_count(len([event for event in new_events if event.rating is not None]))
