from contextlib import closing
from itertools import chain

import pytest

from explorank.data.history import decode_choices
from explorank.data.records import decode_events
from explorank.service.engine.ratings import amend_rating
from explorank.service.stores import log_snapshot
from explorank.service.stores.log_snapshot import DiskLogSnapshot
from tests.traffic import run_before_call


@pytest.mark.parametrize("concurrent_write", ["none", "correction", "deletion", "erasure"])
def test_paged_copy_equals_the_log_after_a_write_between_pages(
    line_api, tmp_path, monkeypatch, concurrent_write
):
    def post_events(prefix):
        ratings = [
            {
                "user_id": "u",
                "item_id": "a",
                "rating": rating,
                "event_id": f"{prefix}{n}",
                "timestamp": n * 7 % 5,
            }
            for rating, count in ((None, 3), (4, 9))
            for n in range(count)
        ]
        line_api.request_json("POST", "/v1/ratings/batch", {"ratings": ratings[:3]})
        line_api.request_json("POST", "/v1/ratings/batch", {"ratings": ratings[3:]})

    def write_concurrently():
        if concurrent_write == "erasure":
            store.erase_user("u")
            post_events("new")
        elif concurrent_write != "none":
            amend_rating(line_api.service, "u", "e0", 2 if concurrent_write == "correction" else None)

    post_events("e")
    store = line_api.service.store
    monkeypatch.setattr(log_snapshot, "LOG_PAGE_SIZE", 4)
    run_before_call(monkeypatch, store, "read_log_pages", write_concurrently, call_index=2)
    with closing(DiskLogSnapshot(store, "u", tmp_path / "log.sqlite")) as snapshot:
        snapshot.update_copy()
        (log,) = store.read_logs(["u"])
        assert [*chain(*snapshot.iter_event_pages())] == decode_events(log.records)
        assert [*chain(*snapshot.iter_choice_pages())] == decode_choices(log.records)
