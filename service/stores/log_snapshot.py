"""Reads whole logs in bounded memory: a short one in one call, and a long one through a copy on disk."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path

from explorank.data.history import merge_choices, merge_events
from explorank.data.records import (
    AMENDMENT,
    USER_FEATURES,
    Event,
    decode_events,
    read_event_key,
    replace_key_kind,
)
from explorank.service.stores.interface import Store
from explorank.service.stores.scans import LOG_PAGE_SIZE

_MAX_SHORT_LOG_LENGTH = 20_000
_USER_PAGE_SIZE = 200
_OUTPUT_PAGE_SIZE = 5000
# `choice_key` is shared by a choice and its late rating, and is null for the other kinds of entries.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE events (position INTEGER PRIMARY KEY, choice_key BLOB, time INTEGER, record BLOB);
CREATE INDEX events_by_key ON events (choice_key);
CREATE INDEX events_by_time ON events (time);
"""
_SELECT_CHOICES = """
SELECT choice.record, late.record FROM events AS choice
LEFT JOIN events AS late ON late.choice_key = choice.choice_key AND late.position > choice.position
WHERE choice.position = (SELECT min(position) FROM events WHERE choice_key = choice.choice_key)
ORDER BY choice.time, choice.position
"""


def iter_short_logs(store: Store, user_ids: Sequence[str]) -> Iterator[Sequence[bytes] | None]:
    """Yields each user's log as it was at one moment, or None if it needs a `DiskLogSnapshot`."""
    for page in batched(user_ids, _USER_PAGE_SIZE, strict=False):
        for user_id, records in zip(page, store.read_log_pages(page, 0, LOG_PAGE_SIZE), strict=True):
            if len(records) < LOG_PAGE_SIZE:
                yield records
            else:
                (all_records,) = store.read_log_pages([user_id], 0, _MAX_SHORT_LOG_LENGTH + 1)
                yield all_records if len(all_records) <= _MAX_SHORT_LOG_LENGTH else None


def iter_history_pages(store: Store, user_id: str, overlap: int) -> Iterator[tuple[list[Event], int]]:
    """Yields a long log's `merge_choices` in pages, each with the number of choices that it repeats.

    A page begins with the last `overlap` choices of the earlier ones.
    """
    previous: list[Event] = []
    with closing(DiskLogSnapshot(store, user_id)) as log:
        log.update_copy()
        for events in log.iter_choice_pages():
            page = previous + merge_choices(events)
            yield page, len(previous)
            previous = page[-overlap:]


class DiskLogSnapshot:
    """A log that is copied to a temporary SQLite file a page at a time, while its user may be writing.

    Without `path`, SQLite creates a private file that has no name.
    """

    def __init__(self, store: Store, user_id: str, path: Path | None = None) -> None:
        self._length = 0
        self._store = store
        self._user_id = user_id
        self._path = path
        self._last_key = b""
        self._database = sqlite3.connect(path or "")
        self._database.executescript(_SCHEMA)

    def __len__(self) -> int:
        return self._length

    def __contains__(self, key: bytes) -> bool:
        """Whether the log has a choice with `key`, deleted or not."""
        return bool(self._database.execute("SELECT 1 FROM events WHERE choice_key = ?", (key,)).fetchone())

    def get(self, key: bytes) -> Event | None:
        """Returns the choice with `key` and its late rating merged, or None if it is absent or deleted."""
        rows = self._database.execute(
            "SELECT record FROM events WHERE choice_key = ? ORDER BY position", (key,)
        )
        return next(iter(merge_events(decode_events([record for (record,) in rows]))), None)

    def update_copy(self) -> None:
        """Copies the new records, and again those that an amendment may have changed since their copy."""
        while amended_positions := self._copy_new_records():
            for position in amended_positions:
                related_positions = self._database.execute(
                    "SELECT position FROM events "
                    "WHERE choice_key = (SELECT choice_key FROM events WHERE position = ?)",
                    (position,),
                ).fetchall()
                for (related_position,) in related_positions:
                    self._write_records(related_position - 1, self._read_records(related_position - 1, 1))

    def iter_event_pages(self) -> Iterator[list[Event]]:
        """Yields the events in arrival order."""
        cursor = self._database.execute("SELECT record FROM events ORDER BY position")
        while rows := cursor.fetchmany(_OUTPUT_PAGE_SIZE):
            yield decode_events([record for (record,) in rows])

    def iter_choice_pages(self) -> Iterator[list[Event]]:
        """Yields the result of `merge_events`."""
        cursor = self._database.execute(_SELECT_CHOICES)
        while rows := cursor.fetchmany(_OUTPUT_PAGE_SIZE):
            yield merge_events(decode_events([record for row in rows for record in row if record]))

    def close(self) -> None:
        """Deletes the file."""
        self._database.close()
        if self._path:
            self._path.unlink()

    def _copy_new_records(self) -> list[int]:
        """Returns the positions that the new amendments refer to."""
        amended_positions: list[int] = []
        while True:
            overlap = min(self._length, 1)
            records = self._read_records(self._length - overlap, LOG_PAGE_SIZE + overlap)
            if overlap and (not records or read_event_key(records[0]) != self._last_key):
                # The user was erased since the previous page.
                self._database.execute("DELETE FROM events")
                self._length = 0
                continue
            events = self._write_records(self._length, records[overlap:])
            amended_positions += [event.item_version for event in events if event.key[0] & AMENDMENT]
            self._length += len(events)
            if events:
                self._last_key = events[-1].key
            if len(events) < LOG_PAGE_SIZE:
                return amended_positions

    def _read_records(self, offset: int, limit: int) -> Sequence[bytes]:
        return self._store.read_log_pages([self._user_id], offset, limit)[0]

    def _write_records(self, offset: int, records: Sequence[bytes]) -> list[Event]:
        events = decode_events(records)
        self._database.executemany(
            "REPLACE INTO events VALUES (?, ?, ?, ?)",
            [
                (
                    position,
                    None if event.key[0] & (AMENDMENT | USER_FEATURES) else replace_key_kind(event.key),
                    event.time,
                    record,
                )
                for position, (event, record) in enumerate(zip(events, records, strict=True), offset + 1)
            ],
        )
        return events
