"""The `Store` contract, on SQLite, standalone Redis, Sentinel, an idle Cluster and a resharding Cluster."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from redis.crc import key_slot

from explorank.data.records import (
    AMENDMENT,
    CheckpointKey,
    Document,
    Event,
    SequenceEntry,
    encode_event_id,
    encode_record,
    replace_key_kind,
)
from explorank.data.times import get_current_time
from explorank.service.errors import UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.stores import open_store
from explorank.service.stores.interface import AppendRequest, DecisionRecord, advance_revision_token
from tests.servers import migrate_slot, run_redis_sentinel, wait_until


def encode_event(event_id, rating=5):
    return encode_record(Event(encode_event_id(str(event_id)), "item", 0, rating))


@contextmanager
def keep_resharding(nodes):
    """Keeps migrating the slots of the user `u` and of the shared keys."""
    stop = threading.Event()

    def migrate_slots():
        for tag in itertools.cycle((b"u", b"%")):
            migrate_slot(nodes, key_slot(tag))
            if stop.wait(0.02):
                return

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(migrate_slots)
        try:
            yield
        finally:
            stop.set()
        future.result()


@pytest.fixture(scope="module")
def sentinel_after_failover(tmp_path_factory):
    """A Sentinel's URL, and the replica that became the primary when the first one was killed."""
    with run_redis_sentinel(tmp_path_factory.mktemp("sentinel")) as (url, primary, replicas, _):
        primary.kill()
        yield url, wait_until(lambda: next((r for r in replicas if r.client.role()[0] == b"master"), None))


@pytest.fixture(params=["sqlite", "redis", "sentinel", "cluster", "resharding"])
def backend_settings(request, tmp_path):
    url = None
    if request.param == "redis":
        url = request.getfixturevalue("redis_url")
    elif request.param == "sentinel":
        url, primary = request.getfixturevalue("sentinel_after_failover")
        primary.client.flushall()
    elif request.param != "sqlite":
        url = request.getfixturevalue("cluster")[0].url
    backend_settings = StoreSettings(url, tmp_path, timeout=20)
    if request.param == "resharding":
        with keep_resharding(request.getfixturevalue("cluster")):
            yield backend_settings
    else:
        yield backend_settings


@pytest.fixture
def store(backend_settings):
    with closing(open_store(backend_settings)) as store:
        yield store


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 150), st.integers(1, 5)), min_size=1, max_size=90), max_size=5)
)
def test_log_keeps_first_record_of_each_key_in_arrival_order(store, writes):
    store.erase_user("u")
    expected = {}
    for write in writes:
        records = [encode_event("long" * 70 * (key % 2) + str(key), rating) for key, rating in write]
        (result,) = store.append_events([AppendRequest("u", records)])
        for (key, _), record in zip(write, records, strict=True):
            expected.setdefault(key, record)
        assert result.version == len(expected)
        assert result.positions == [list(expected).index(key) + 1 for key, _ in write]
        stored = [
            existing or record for existing, record in zip(result.existing_records, records, strict=True)
        ]
        assert stored == [expected[key] for key, _ in write]
    assert list(store.read_logs(["u"])[0].records) == list(expected.values())


def test_concurrent_writers_store_each_event_once(backend_settings, store):
    def append_all_events(start):
        with closing(open_store(backend_settings)) as writer_store:
            for n in range(100):
                writer_store.append_events([AppendRequest("u", [encode_event((start + n) % 100)])])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(append_all_events, (0, 0, 30, 60)))
    assert sorted(store.read_logs(["u"])[0].records) == sorted(map(encode_event, range(100)))


def test_conditional_read_returns_none_until_log_changes(store):
    assert store.read_logs(["u"]) == [(b"", ())]
    store.append_events([AppendRequest("u", [encode_event(1)])])
    (log,) = store.read_logs(["u"])
    assert store.read_log_if_changed("u", revision_token=log.revision_token) is None
    store.append_events([AppendRequest("u", [encode_event(2)])])
    assert list(store.read_log_if_changed("u", revision_token=log.revision_token).records) == [
        encode_event(1),
        encode_event(2),
    ]
    store.erase_user("u")
    assert store.read_log_if_changed("u", revision_token=log.revision_token) == (b"", ())


def test_revision_token_proves_that_a_log_was_only_appended_to(store):
    store.append_events([AppendRequest("u", [*map(encode_event, range(3))])])
    (log,) = store.read_logs(["u"])
    store.append_events([AppendRequest("u", [*map(encode_event, range(2, 80))])])
    tail = store.read_log_if_changed("u", log.revision_token, offset=3)
    assert list(tail.records) == [*map(encode_event, range(3, 80))]
    assert advance_revision_token(log.revision_token, tail.records) == tail.revision_token
    assert store.amend_log("u", tail.revision_token, {1: encode_event(0, 1)}, encode_event(80))
    amended = store.read_log_if_changed("u", tail.revision_token, offset=80)
    assert advance_revision_token(tail.revision_token, amended.records) != amended.revision_token


def test_amendment_requires_current_revision_token(store):
    store.append_events([AppendRequest("u", [*map(encode_event, range(70))])])
    (log,), amendment = (
        store.read_logs(["u"]),
        encode_record(Event(replace_key_kind(encode_event_id(None), AMENDMENT), "", 0, None)),
    )
    assert [
        store.amend_log("u", log.revision_token, {2: encode_event(1, rating)}, amendment) for rating in (1, 2)
    ] == [
        True,
        False,
    ]
    assert store.append_events([AppendRequest("u", [encode_event(1)])])[0][:3] == (
        71,
        [2],
        [encode_event(1, 1)],
    )


def test_users_are_scanned_once_and_erased_completely(store, request):
    def assert_scan_returns(expected_user_ids, **options):
        """While slots move, the scan may fail instead."""
        is_resharding = request.node.callspec.params["backend_settings"] == "resharding"
        with suppress(UnavailableError) if is_resharding else nullcontext():
            assert sorted(itertools.chain(*store.scan_users(**options))) == sorted(expected_user_ids)

    user_ids = ["{a}", "}", "%", "a", "a}:index", "用户", *(f"n{n}" for n in range(1200))]
    decision_time = get_current_time()
    store.add_decisions([DecisionRecord(name, decision_time, b"d") for name in ("}", "decisions only")])
    store.append_events([AppendRequest(name, [encode_event(name)]) for name in user_ids])
    assert_scan_returns(user_ids)
    with suppress(UnavailableError) if "resharding" in request.node.name else nullcontext():
        keys = {key for page in store.scan_user_keys() for key in zip(*page, strict=True)}
        assert keys == {("}", True), ("decisions only", True), *((name, False) for name in user_ids)}
    assert [list(log.records) for log in store.read_logs(user_ids)] == [
        [encode_event(name)] for name in user_ids
    ]
    store.append_events([AppendRequest("}", [*map(encode_event, range(70))], [decision_time])])
    store.erase_user("}")
    assert store.read_decisions(["}"]) == [[]]
    assert_scan_returns({*user_ids, "decisions only"} - {"}"}, with_decisions=True)
    assert store.append_events([AppendRequest("}", [encode_event(69)])])[0].existing_records == [None]


def test_decision_expires_unless_cited(backend_settings, store):
    start = get_current_time()
    day = 86_400 * 10**6
    cited, uncited, restored = (
        DecisionRecord("u", start - 2 * day, b"a"),
        DecisionRecord("u", start - 3 * day, b"b"),
        DecisionRecord("u", 5, b"c", True),
    )
    assert store.add_decisions([cited, uncited, restored]) == [True] * 3
    assert [
        store.add_decisions([duplicate])[0] for duplicate in (cited, cited._replace(record=b"other"))
    ] == [
        True,
        False,
    ]
    assert store.append_events([AppendRequest("u", [encode_event(1)], [cited.time, 7])])[0].decisions == [
        b"a",
        None,
    ]
    with closing(open_store(replace(backend_settings, decision_days=1))) as short_ttl_store:
        assert short_ttl_store.append_events(
            [AppendRequest("u", [encode_event(2)], [cited.time, uncited.time])]
        )[0].decisions == [
            b"a",
            None,
        ]
        short_ttl_store.delete_expired()
        assert sorted(short_ttl_store.read_decisions(["u"])[0]) == [b"a", b"c"]


def test_documents_keep_every_version_and_changes_return_latest(store):
    assert store.get_head() == (0, 0)
    assert store.put_documents([Document("a", b"1", 10), Document("用", b"2", -11)]) == [1, 2]
    assert store.put_documents([Document("用", b"2", 12), Document("a", b"", 13)]) == [2, 3]
    assert store.get_head() == (3, 13)
    assert store.read_changes(0, 10) == [("用", b"2", -11, 2), ("a", b"", 13, 3)]
    assert (store.read_changes(0, 1), store.read_changes(3, 10)) == ([("用", b"2", -11, 2)], [])
    assert store.read_documents([1, 9]) == [("a", b"1", 10, 1), None]


def test_large_put_assigns_consecutive_versions_to_changes(store):
    store.put_documents([Document("a", b"1", 0)])
    others = [Document(f"other{n}", b"", 1) for n in range(4500)]
    changes = [Document("a", body, 2) for body in (b"2", b"2", b"1")]
    assert store.put_documents([*changes, *others, *changes]) == [2, 2, *range(3, 4505), 4504, 4505]
    assert store.read_changes(4503, 10) == [("a", b"1", 2, 4505)]


def test_put_with_stale_expected_version_stores_nothing(store):
    assert store.put_documents([Document("a", b"1", 0)], {"a": 0}) == [1]
    assert store.put_documents([Document("a", b"2", 0), Document("b", b"2", 0)], {"a": 0}) is None
    assert store.put_documents([Document("a", b"2", 0)], {"a": 1}) == [2]


def test_rewrite_replaces_and_deletes_versions_unless_expected_version_is_stale(store):
    store.put_documents([Document("a", body, 0) for body in (b"1", b"2", b"3")])
    replacement = Document("a", b"", 7, 2)
    assert not store.rewrite_documents([replacement], [1], {"a": 2})
    assert store.read_documents([1, 2]) == [("a", b"1", 0, 1), ("a", b"2", 0, 2)]
    assert store.rewrite_documents([replacement], [1], {"a": 3})
    assert store.read_documents([1, 2, 3]) == [None, replacement, ("a", b"3", 0, 3)]


def test_log_pages_are_slices_of_the_log(store):
    records = [*map(encode_event, range(5))]
    store.append_events([AppendRequest("u", records)])
    assert store.read_log_pages(["u", "unknown"], 0, 2) == [records[:2], []]
    assert store.read_log_pages(["u"], 3, 10) == [records[3:]]


def test_rating_count_accumulates_and_lease_is_exclusive_until_expiry(store):
    assert [store.increment_rating_count(increment) for increment in (0, 3, 4, 0)] == [0, 3, 7, 7]
    assert [store.acquire_lease("long", holder, 60) for holder in "aba"] == [True, False, True]
    assert store.acquire_lease("short", "a", 0.01)
    time.sleep(0.02)
    assert store.read_leases() == {"long": "a"}
    assert store.acquire_lease("short", "b", 60)
    assert [store.acquire_lease("long", holder, 0) for holder in "ba"] == [False, True]
    assert store.read_leases() == {"short": "b"}
    assert store.check_health().errors == []


def test_sequence_positions_count_choices_and_survive_deletion(store):
    assert store.get_sequence_head() == 0
    assert [store.append_to_sequence(body, count) for body, count in [(b"a", 2), (b"b", 1), (b"c", 5)]] == [
        2,
        3,
        8,
    ]
    assert store.read_sequence(2, 8, 10) == [(3, b"b"), (8, b"c")]
    assert store.read_sequence(0, 7, 1) == [(2, b"a")]
    store.delete_from_sequence(3, 8)
    assert (store.read_sequence(0, 8, 10), store.get_sequence_head()) == ([(2, b"a")], 8)
    store.restore_sequence([SequenceEntry(2, b"x"), SequenceEntry(5, b"y")], 5)
    assert (store.read_sequence(0, 8, 10), store.get_sequence_head()) == ([(2, b"x"), (5, b"y")], 8)
    store.restore_sequence([], 20)
    assert store.append_to_sequence(b"d", 1) == 21


def test_checkpoints_are_stored_and_deleted_by_key(store):
    permanent = CheckpointKey("id", 7)
    temporary = CheckpointKey("id", 7, is_temporary=True)
    store.write_checkpoint(permanent, b"a")
    store.write_checkpoint(temporary, b"b")
    assert sorted(store.list_checkpoints()) == [permanent, temporary]
    store.write_checkpoint(temporary, b"")
    assert [*map(store.read_checkpoint, [permanent, temporary])] == [b"a", None]
