"""The SQLite store: one file, which any number of processes on one machine may share."""

import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import batched, islice, repeat

from explorank.data.records import (
    FORMAT_VERSION,
    CheckpointKey,
    Document,
    Exposure,
    SequenceEntry,
    read_event_key,
)
from explorank.data.times import get_current_time
from explorank.service.settings import SECONDS_PER_DAY, StoreSettings
from explorank.service.stores.interface import (
    AppendRequest,
    AppendResult,
    DecisionRecord,
    StoreHealth,
    UserLog,
    advance_revision_token,
    generate_revision_token,
    validate_format,
)
from explorank.service.stores.sqlite_connection import LockTimeoutError, SqliteConnection

FILE_NAME = "explorank.sqlite"
_PAGE_SIZE = 1000  # rows
_LOCK_TIMEOUT_FACTOR = 5  # times the store timeout, because another process may be in a bulk write
_MAX_VACUUM_BYTES = 16 << 20  # a larger database is not rebuilt, because that blocks all writers
_INCREMENTAL_AUTO_VACUUM = 2
_HAS_NO_LOG = "user_id NOT IN (SELECT user_id FROM users)"
_CHECKPOINT_CONDITION = "statistics_id = ? AND position = ? AND is_temporary = ?"


class SqliteStore:
    """A `Store` in `<data_dir>/explorank.sqlite`. A write returns once it is on disk."""

    def __init__(self, settings: StoreSettings) -> None:
        self._retention_us = settings.retention_days and int(settings.retention_days * SECONDS_PER_DAY * 1e6)
        self._decision_ttl_us = int(settings.decision_days * SECONDS_PER_DAY * 1e6)
        self._path = settings.data_dir / FILE_NAME
        self._sqlite = SqliteConnection(self._path, _LOCK_TIMEOUT_FACTOR * settings.timeout)
        ((format_version,),) = self._sqlite.run_query("PRAGMA user_version")
        validate_format(format_version)
        if not self._sqlite.run_query(
            "SELECT 1 FROM sqlite_master WHERE name = 'activity'"
        ):  # the newest table
            schema = files("explorank.service.stores").joinpath("schema.sql").read_text()
            with self._sqlite.begin_transaction() as db:
                for statement in schema.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def append_events(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        expiry_time = self._retention_us and get_current_time() + self._retention_us
        with self._sqlite.begin_transaction() as db:
            return [self._append_to_log(db, request, expiry_time) for request in requests]

    def _append_to_log(
        self, db: sqlite3.Connection, request: AppendRequest, expiry_time: float | None
    ) -> AppendResult:
        user_id = request.user_id
        row = db.execute("SELECT stamp, version FROM users WHERE user_id = ?", (user_id,)).fetchone()
        revision_token, version = row or (generate_revision_token(), 0)
        insert_event = "INSERT OR IGNORE INTO events (user_id, key, position, record) VALUES (?, ?, ?, ?)"
        select_event = "SELECT position, record FROM events WHERE user_id = ? AND key = ?"
        positions: list[int] = []
        existing_records: list[bytes | None] = []
        keys = [*map(read_event_key, request.records)]
        if row is None and len(set(keys)) == len(keys):  # the token of a new log is random anyway
            version = len(keys)
            positions += range(1, version + 1)
            existing_records += [None] * version
            db.executemany(insert_event, zip(repeat(user_id), keys, positions, request.records))
        for key, record in islice(zip(keys, request.records, strict=True), len(positions), None):
            if db.execute(insert_event, (user_id, key, version + 1, record)).rowcount:
                version += 1
                revision_token = advance_revision_token(revision_token, [record])
                positions.append(version)
                existing_records.append(None)
            else:
                position, existing_record = db.execute(select_event, (user_id, key)).fetchone()
                positions.append(position)
                existing_records.append(existing_record)
        db.execute(
            "INSERT INTO users VALUES (?1, ?2, ?3, ?4, ?5) "
            "ON CONFLICT (user_id) DO UPDATE SET stamp = ?3, version = ?4, expires = ?5",
            (secrets.randbits(63), user_id, revision_token, version, expiry_time),
        )
        cite_decision = (
            "UPDATE decisions SET cited = 1 "
            "WHERE user_id = ? AND time = ? AND (cited OR time >= ?) RETURNING record"
        )
        decisions = []
        for decision_time in request.decisions:
            rows = db.execute(cite_decision, (user_id, decision_time, self._get_decision_cutoff())).fetchall()
            decisions.append(rows[0][0] if rows else None)
        return AppendResult(version, positions, existing_records, decisions)

    def read_log_if_changed(self, user_id: str, revision_token: bytes, offset: int = 0) -> UserLog | None:
        if self._sqlite.run_query("SELECT stamp FROM users WHERE user_id = ?", user_id) == [
            (revision_token,)
        ]:
            return None
        return self._read_log(user_id, offset)

    def read_logs(self, user_ids: Sequence[str]) -> list[UserLog]:
        return [self._read_log(user_id, 0) for user_id in user_ids]

    def _read_log(self, user_id: str, offset: int) -> UserLog:
        # One statement, so that the token and the records come from the same snapshot.
        query = (
            "SELECT stamp, 0 AS position FROM users WHERE user_id = ?1 UNION ALL "
            "SELECT record, position FROM events WHERE user_id = ?1 AND position > ?2 ORDER BY position"
        )
        entries = [row[0] for row in self._sqlite.run_query(query, user_id, offset)] or [b""]
        return UserLog(entries[0], tuple(entries[1:]))

    def read_log_pages(self, user_ids: Sequence[str], offset: int, limit: int) -> list[Sequence[bytes]]:
        query = "SELECT record FROM events WHERE user_id = ? AND position > ? ORDER BY position LIMIT ?"
        return [
            [row[0] for row in self._sqlite.run_query(query, user_id, offset, limit)] for user_id in user_ids
        ]

    def amend_log(
        self, user_id: str, revision_token: bytes, replacements: Mapping[int, bytes], amendment: bytes
    ) -> bool:
        deadline = self._sqlite.compute_deadline()
        with self._sqlite.begin_transaction(deadline) as db:
            versions = db.execute(
                "UPDATE users SET stamp = ?, version = version + 1 "
                "WHERE user_id = ? AND stamp = ? RETURNING version",
                (generate_revision_token(), user_id, revision_token),
            ).fetchall()
            if not versions:
                return False
            db.execute(
                "INSERT INTO events VALUES (?, ?, ?, ?)",
                (user_id, versions[0][0], read_event_key(amendment), amendment),
            )
            db.executemany(
                "UPDATE events SET record = ? WHERE user_id = ? AND position = ?",
                [(record, user_id, position) for position, record in replacements.items()],
            )
        with suppress(LockTimeoutError):  # the amendment is stored; expiry truncates the log later
            self._sqlite.truncate_wal(deadline)
        return True

    def erase_user(self, user_id: str) -> None:
        deadline = self._sqlite.compute_deadline()
        with self._sqlite.begin_transaction(deadline) as db:
            _delete_users(db, [(user_id,)])
        self._sqlite.purge_deleted_data(deadline)

    def scan_users(self, with_decisions: bool = False) -> Iterator[list[str]]:
        query = "SELECT lot, user_id FROM users WHERE lot > ? ORDER BY lot LIMIT ?"
        last_key = -1
        while page := self._sqlite.run_query(query, last_key, _PAGE_SIZE):
            last_key = page[-1][0]
            yield [user_id for _, user_id in page]
        query = (
            f"SELECT user_id FROM decisions WHERE user_id > ?1 AND {_HAS_NO_LOG} UNION "
            f"SELECT user_id FROM exposures WHERE user_id > ?1 AND {_HAS_NO_LOG} ORDER BY user_id LIMIT ?2"
        )
        last_user_id = ""
        while with_decisions and (page := self._sqlite.run_query(query, last_user_id, _PAGE_SIZE)):
            last_user_id = page[-1][0]
            yield [user_id for (user_id,) in page]

    def scan_user_keys(self) -> Iterator[tuple[list[str], list[bool]]]:
        for table in ("users", "decisions", "exposures"):
            query = f"SELECT DISTINCT user_id FROM {table} WHERE user_id > ? ORDER BY user_id LIMIT ?"
            last_user_id = ""
            while page := self._sqlite.run_query(query, last_user_id, _PAGE_SIZE):
                last_user_id = page[-1][0]
                yield [user_id for (user_id,) in page], [table != "users"] * len(page)

    def add_decisions(self, decisions: Sequence[DecisionRecord]) -> list[bool]:
        query = (
            "INSERT INTO decisions (user_id, time, record, cited) VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET cited = cited OR ?4 WHERE record = ?3 RETURNING 1"
        )
        with self._sqlite.begin_transaction() as db:
            return [
                decision.user_version > _get_log_length(db, decision.user_id)
                or bool(db.execute(query, decision[:4]).fetchall())
                for decision in decisions
            ]

    def delete_decision(self, user_id: str, time: int) -> None:
        with self._sqlite.begin_transaction() as db:
            db.execute("DELETE FROM decisions WHERE user_id = ? AND time = ? AND NOT cited", (user_id, time))

    def read_decisions(self, user_ids: Sequence[str]) -> list[list[bytes]]:
        query = "SELECT record FROM decisions WHERE user_id = ? AND (cited OR time >= ?)"
        cutoff = self._get_decision_cutoff()
        return [
            [record for (record,) in self._sqlite.run_query(query, user_id, cutoff)] for user_id in user_ids
        ]

    def add_exposures(self, exposures: Sequence[Exposure], batch_token: bytes) -> None:
        now = get_current_time()
        with self._sqlite.begin_transaction() as db:
            db.executemany(
                "DELETE FROM exposures WHERE user_id = ? AND experiment < ?",
                [(exposure.user_id, exposure.experiment) for exposure in exposures],
            )
            db.executemany(
                "INSERT INTO exposures VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE SET "
                "first_time = min(first_time, ?3), logged_count = logged_count + ?4, "
                "unlogged_count = unlogged_count + ?5, batch_token = ?6, written = ?7 "
                "WHERE experiment = ?2 AND batch_token != ?6",
                [(*exposure, batch_token, now) for exposure in exposures],
            )

    def read_exposures(self, user_ids: Sequence[str]) -> list[Exposure]:
        query = f"SELECT {', '.join(Exposure._fields)} FROM exposures WHERE user_id = ?"
        return [Exposure(*row) for user_id in user_ids for row in self._sqlite.run_query(query, user_id)]

    def get_head(self) -> tuple[int, int]:
        rows = self._sqlite.run_query("SELECT version, time FROM documents ORDER BY version DESC LIMIT 1")
        return rows[0] if rows else (0, 0)

    def put_documents(
        self, documents: Sequence[Document], expected_versions: Mapping[str, int] | None = None
    ) -> list[int] | None:
        select_latest = (
            "SELECT version, body FROM latest JOIN documents USING (version) WHERE latest.name = ?"
        )
        insert_document = "INSERT INTO documents (name, body, time) VALUES (?, ?, ?)"
        with self._sqlite.begin_transaction() as db:
            if not _has_expected_versions(db, expected_versions):
                return None
            versions = []
            for document in documents:
                version, body = db.execute(select_latest, (document.name,)).fetchone() or (0, None)
                if body != document.body:
                    if version and not document.body:
                        db.execute("REPLACE INTO deleted_documents VALUES (?, ?)", (document.name, version))
                    version = db.execute(insert_document, document[:3]).lastrowid
                    db.execute("REPLACE INTO latest VALUES (?, ?)", (version, document.name))
                versions.append(version)
            return versions

    def read_changes(self, after_version: int, limit: int) -> list[Document]:
        query = (
            "SELECT latest.name, body, time, version FROM latest JOIN documents USING (version) "
            "WHERE latest.version > ? ORDER BY latest.version LIMIT ?"
        )
        return [Document(*row) for row in self._sqlite.run_query(query, after_version, limit)]

    def read_documents(self, versions: Sequence[int]) -> list[Document | None]:
        documents: dict[int, Document] = {}
        for page in batched(map(int, versions), _PAGE_SIZE, strict=False):
            placeholders = ", ".join("?" * len(page))
            query = f"SELECT name, body, time, version FROM documents WHERE version IN ({placeholders})"
            documents |= {row[3]: Document(*row) for row in self._sqlite.run_query(query, *page)}
        return [documents.get(version) for version in versions]

    def read_deleted_versions(self, names: Sequence[str]) -> list[int]:
        query = "SELECT name, version FROM deleted_documents WHERE name IN ({})"
        versions: dict[str, int] = {}
        for page in batched(names, _PAGE_SIZE, strict=False):
            versions.update(self._sqlite.run_query(query.format(", ".join("?" * len(page))), *page))
        return [versions.get(name, 0) for name in names]

    def rewrite_documents(
        self,
        replacements: Sequence[Document] = (),
        deleted_versions: Sequence[int] = (),
        expected_versions: Mapping[str, int] | None = None,
    ) -> bool:
        with self._sqlite.begin_transaction() as db:
            if not _has_expected_versions(db, expected_versions):
                return False
            db.executemany(
                "REPLACE INTO documents (name, body, time, version) VALUES (?, ?, ?, ?)", replacements
            )
            db.executemany("DELETE FROM documents WHERE version = ?", zip(deleted_versions, strict=True))
            return True

    def get_sequence_head(self) -> int:
        rows = self._sqlite.run_query("SELECT value FROM counters WHERE name = 'sequence'")
        return int(rows[0][0]) if rows else 0

    def append_to_sequence(self, body: bytes, choice_count: int) -> int:
        # A failed transaction is rolled back, so a retry never finds its entry.
        with self._sqlite.begin_transaction() as db:
            ((position,),) = db.execute(
                "INSERT INTO counters VALUES ('sequence', ?1) "
                "ON CONFLICT DO UPDATE SET value = value + ?1 RETURNING value",
                (choice_count,),
            ).fetchall()
            db.execute("INSERT INTO sequence VALUES (?, ?)", (position, body))
            return int(position)

    def read_sequence(self, after_position: int, last_position: int, limit: int) -> list[SequenceEntry]:
        query = "SELECT * FROM sequence WHERE position > ? AND position <= ? ORDER BY position LIMIT ?"
        return [
            SequenceEntry(*row) for row in self._sqlite.run_query(query, after_position, last_position, limit)
        ]

    def restore_sequence(self, entries: Sequence[SequenceEntry], head: int) -> None:
        with self._sqlite.begin_transaction() as db:
            db.executemany("REPLACE INTO sequence VALUES (?, ?)", entries)
            db.execute(
                "INSERT INTO counters VALUES ('sequence', ?1) "
                "ON CONFLICT DO UPDATE SET value = max(value, ?1)",
                (head,),
            )

    def delete_from_sequence(self, first_position: int, last_position: int) -> None:
        with self._sqlite.begin_transaction() as db:
            db.execute("DELETE FROM sequence WHERE position BETWEEN ? AND ?", (first_position, last_position))

    def list_checkpoints(self) -> list[CheckpointKey]:
        rows = self._sqlite.run_query("SELECT statistics_id, position, is_temporary FROM checkpoints")
        return [CheckpointKey(name, position, bool(is_temporary)) for name, position, is_temporary in rows]

    def read_checkpoint(self, key: CheckpointKey) -> bytes | None:
        rows = self._sqlite.run_query(f"SELECT body FROM checkpoints WHERE {_CHECKPOINT_CONDITION}", *key)
        return bytes(rows[0][0]) if rows else None

    def write_checkpoint(self, key: CheckpointKey, body: bytes) -> None:
        with self._sqlite.begin_transaction() as db:
            if body:
                db.execute("REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", (*key, body))
            else:
                db.execute(f"DELETE FROM checkpoints WHERE {_CHECKPOINT_CONDITION}", key)

    def reclaim_space(self) -> list[str]:
        ((page_bytes, page_count, free_count, auto_vacuum),) = self._sqlite.run_query(
            "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count, pragma_auto_vacuum"
        )
        is_incremental = auto_vacuum == _INCREMENTAL_AUTO_VACUUM
        used_count = page_count - free_count
        if used_count * page_bytes <= _MAX_VACUUM_BYTES or (not is_incremental and free_count > used_count):
            self._sqlite.run_exclusively("PRAGMA auto_vacuum = INCREMENTAL")
            self._sqlite.run_exclusively("VACUUM")
        elif is_incremental:
            for _ in range(0, free_count, _PAGE_SIZE):
                self._sqlite.run_exclusively(f"PRAGMA incremental_vacuum({_PAGE_SIZE})")
                time.sleep(0.01)  # lets requests take the write lock
        try:
            self._sqlite.purge_deleted_data()
        except LockTimeoutError:
            return ["SQLite's files may still hold deleted data, because another connection holds a lock"]
        return []

    def increment_rating_count(self, increment: int) -> int:
        if increment:
            with self._sqlite.begin_transaction() as db:
                db.execute(
                    "INSERT INTO counters VALUES ('ratings', ?1) "
                    "ON CONFLICT DO UPDATE SET value = value + ?1",
                    (increment,),
                )
        return int(self._sqlite.run_query("SELECT total(value) FROM counters WHERE name = 'ratings'")[0][0])

    def read_activity(self, slots: Sequence[str]) -> list[bytes]:
        query = f"SELECT slot, body FROM activity WHERE slot IN ({', '.join('?' * len(slots))})"
        bodies = dict(self._sqlite.run_query(query, *slots))
        return [bodies.get(slot, b"") for slot in slots]

    def replace_activity(self, slot: str, expected_body: bytes, body: bytes) -> bool:
        query = "INSERT INTO activity VALUES (?1, ?3) ON CONFLICT DO UPDATE SET body = ?3 WHERE body = ?2"
        with self._sqlite.begin_transaction() as db:
            return bool(db.execute(query, (slot, expected_body, body)).rowcount)

    def acquire_lease(self, name: str, holder: str, duration_seconds: float) -> bool:
        query = (
            "INSERT INTO leases VALUES (?1, ?2, ?3) "
            "ON CONFLICT DO UPDATE SET expires = ?3 WHERE holder = ?2 RETURNING 1"
        )
        with self._sqlite.begin_transaction() as db:
            now = get_current_time()
            db.execute("DELETE FROM leases WHERE expires <= ?", (now,))
            return bool(db.execute(query, (name, holder, now + int(duration_seconds * 1e6))).fetchall())

    def read_leases(self) -> dict[str, str]:
        return dict(
            self._sqlite.run_query("SELECT name, holder FROM leases WHERE expires > ?", get_current_time())
        )

    def delete_expired(self) -> None:
        select_users = "SELECT user_id FROM users WHERE expires <= ? LIMIT ?"
        # The retention period of a user who has no log starts with each decision.
        select_decisions = (
            "SELECT rowid FROM decisions WHERE NOT cited AND time < max(?1, ?2) "
            f"AND (time < ?1 OR {_HAS_NO_LOG}) LIMIT ?3"
        )
        select_exposures = f"SELECT user_id FROM exposures WHERE written < ? AND {_HAS_NO_LOG} LIMIT ?"
        retention_cutoff = get_current_time() - self._retention_us if self._retention_us else 0
        has_deleted_rows = False
        while True:
            # This scans the table, so it precedes the write lock.
            idle_users = (
                self._sqlite.run_query(select_exposures, retention_cutoff, _PAGE_SIZE)
                if retention_cutoff
                else []
            )
            with self._sqlite.begin_transaction() as db:
                db.executemany(
                    f"DELETE FROM exposures WHERE user_id = ? AND written < ? AND {_HAS_NO_LOG}",
                    [(user_id, retention_cutoff) for (user_id,) in idle_users],
                )
                users = db.execute(select_users, (get_current_time(), _PAGE_SIZE)).fetchall()
                _delete_users(db, users)
                decision_count = db.execute(
                    f"DELETE FROM decisions WHERE rowid IN ({select_decisions})",
                    (self._get_decision_cutoff(), retention_cutoff, _PAGE_SIZE),
                ).rowcount
            if not (users or idle_users or decision_count):
                break
            has_deleted_rows = True
            time.sleep(0.01)  # lets requests take the write lock between pages
        if has_deleted_rows and self._retention_us:
            self._sqlite.purge_deleted_data()
        else:
            self._sqlite.truncate_wal()

    def check_health(self) -> StoreHealth:
        # Rankings do not need the write lock, so the probe does not wait for it.
        with suppress(LockTimeoutError), self._sqlite.begin_transaction(deadline=time.monotonic()) as db:
            db.execute("REPLACE INTO counters VALUES ('probe', ?)", (get_current_time(),))
        return StoreHealth([] if self._path.exists() else ["the SQLite file was removed while in use"], [])

    def close(self) -> None:
        self._sqlite.close()

    def _get_decision_cutoff(self) -> int:
        """Returns the time before which uncited decisions have expired."""
        return get_current_time() - self._decision_ttl_us


def _get_log_length(db: sqlite3.Connection, user_id: str) -> int:
    row = db.execute("SELECT version FROM users WHERE user_id = ?", (user_id,)).fetchone()
    return int(row[0]) if row else 0


def _has_expected_versions(db: sqlite3.Connection, expected_versions: Mapping[str, int] | None) -> bool:
    return all(
        (db.execute("SELECT version FROM latest WHERE name = ?", (name,)).fetchone() or (0,))[0] == version
        for name, version in (expected_versions or {}).items()
    )


def _delete_users(db: sqlite3.Connection, user_ids: Sequence[tuple[str]]) -> None:
    for table in ("users", "events", "decisions", "exposures"):
        db.executemany(f"DELETE FROM {table} WHERE user_id = ?", user_ids)
