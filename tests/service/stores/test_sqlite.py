"""What is specific to SQLite: locks, the library's version, and the bytes in its files."""

import fcntl
import os
import random
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from explorank.data.records import Document, Event, encode_event_id, encode_record
from explorank.data.times import get_current_time
from explorank.models.errors import ExplorankError
from explorank.service.errors import UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.stores import open_store, sqlite_store
from explorank.service.stores.interface import AppendRequest, DecisionRecord
from explorank.service.stores.sqlite_store import FILE_NAME


def append_event(store, user_id):
    store.append_events([AppendRequest(user_id, [encode_record(Event(encode_event_id(None), "a", 0, 5))])])


def read_files(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


def test_reads_succeed_while_a_write_waits_for_another_connection(tmp_path):
    with (
        closing(open_store(StoreSettings(data_dir=tmp_path, timeout=60))) as store,
        closing(sqlite3.connect(tmp_path / FILE_NAME, isolation_level=None)) as other,
        ThreadPoolExecutor(1) as executor,
    ):
        append_event(store, "u")
        other.execute("BEGIN IMMEDIATE")
        waiting_write = executor.submit(append_event, store, "u")
        for _ in range(200):
            assert len(store.read_logs(["u"])[0].records) == 1
            assert not any(store.check_health().errors)
        assert not waiting_write.done()
        other.execute("ROLLBACK")
        waiting_write.result()


def test_no_commit_or_checkpoint_runs_without_the_directory_lock(tmp_path):
    with closing(open_store(StoreSettings(data_dir=tmp_path, timeout=0.01))) as store:
        descriptor = os.open(tmp_path, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        for operation in (lambda: append_event(store, "u"), store.reclaim_space):
            with pytest.raises(UnavailableError, match="locked"):
                operation()
        os.close(descriptor)
        append_event(store, "u")


def test_library_without_returning_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ExplorankError, match=r"expected 3\.35\.0 or later"):
        open_store(StoreSettings(data_dir=tmp_path))


def test_erasure_fails_until_the_write_ahead_log_can_be_emptied(tmp_path):
    with (
        closing(open_store(StoreSettings(data_dir=tmp_path, timeout=0.05))) as store,
        closing(sqlite3.connect(tmp_path / FILE_NAME, isolation_level=None)) as reader,
    ):
        append_event(store, "erased-user")
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM users").fetchall()
        with pytest.raises(UnavailableError):
            store.erase_user("erased-user")
        reader.execute("ROLLBACK")
        store.erase_user("erased-user")
        assert b"erased-user" not in read_files(tmp_path)


def test_no_file_holds_an_erased_user_after_pages_were_rebalanced(tmp_path):
    def list_readable_users():
        return sorted(
            {*map(bytes.decode, re.findall(rb"user-[0-9a-f]{16}", read_files(tmp_path)))} & {*user_ids[:1000]}
        )

    rng = random.Random(0)
    user_ids = [f"user-{rng.getrandbits(64):016x}" for _ in range(1500)]
    with closing(open_store(StoreSettings(data_dir=tmp_path, timeout=60))) as store:
        for _ in range(6):
            store.append_events(
                [
                    AppendRequest(
                        user_id, [encode_record(Event(rng.randbytes(9), "a" * rng.randrange(60), 0, 5))]
                    )
                    for user_id in rng.sample(user_ids, 1000)
                ]
            )
            store.add_decisions([DecisionRecord(each, get_current_time(), b"d") for each in user_ids[::3]])
        store.put_documents([Document("overflow pages", rng.randbytes(5_000_000), 0)])
        expected = store.read_logs(user_ids[1000:]), store.read_documents([1])
        # One transaction stands in for most of the erasures, each of which would sync the file several times.
        with closing(sqlite3.connect(tmp_path / FILE_NAME)) as other:
            other.execute("PRAGMA secure_delete = ON")
            for table in ("users", "events", "decisions"):
                other.executemany(
                    f"DELETE FROM {table} WHERE user_id = ?", zip(user_ids[1:1000], strict=True)
                )
            other.commit()
            other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            assert len(list_readable_users()) > 1
            store.erase_user(user_ids[0])
            assert list_readable_users() == []
            assert other.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert (store.read_logs(user_ids[1000:]), store.read_documents([1])) == expected


def test_large_file_shrinks_without_being_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_store, "_MAX_VACUUM_BYTES", 0)
    with closing(open_store(StoreSettings(data_dir=tmp_path, timeout=60))) as store:
        versions = store.put_documents([Document("a", bytes([n % 256]) * 4000, 0) for n in range(1500)])
        store.rewrite_documents(deleted_versions=versions[:-1])
        assert store.reclaim_space() == []
        assert len(read_files(tmp_path)) < 200_000
