"""Population statistics follow the choice sequence, in workers, imports, compaction, exports and replays."""

import numpy as np
import pandas as pd
import pytest

from explorank.data.records import CheckpointKey
from explorank.evaluation import read_log, replay_log
from explorank.evaluation.decisions.contexts import ExportedService
from explorank.evaluation.decisions.replay import replay_decisions
from explorank.models import complete
from explorank.models.population import PopulationStatistics, encode_delta
from explorank.models.population.snapshot import DEFAULT_HALF_LIVES, EMPTY_POPULATION
from explorank.service.compaction.compactor import compact_store
from explorank.service.engine import ranking
from explorank.service.engine.registry import recount_statistics
from explorank.service.engine.sequence import backfill
from explorank.service.engine.sequence.positions import read_at_position
from explorank.service.errors import UnavailableError
from explorank.service.jobs import sequence as sequence_jobs
from explorank.service.settings import StoreSettings
from explorank.service.transfer import sequence_import
from explorank.service.transfer.export import export_store
from explorank.service.transfer.log_import import import_log
from explorank.service.transfer.restore import restore_export
from tests import learned_fixtures
from tests.servers import ExplorankServer, wait_until
from tests.traffic import shrink_log_limits

ITEM_IDS = list("abcdef")
POPULAR_MODEL = {"learner": "bmt", "popularity_weight": 1.0}
START_TIME = 1_600_000_000


@pytest.fixture(autouse=True)
def skip_flush_wait(monkeypatch):
    """These tests flush explicitly."""
    monkeypatch.setattr("explorank.service.engine.sequence.positions._FLUSH_WAIT_SECONDS", 0)


@pytest.fixture
def popular_api(api):
    api.put_items({item_id: {"x": index} for index, item_id in enumerate(ITEM_IDS)})
    api.put_model(**POPULAR_MODEL)
    return api


def generate_choices(count, offset=0):
    """Return (user id, item id, time) in time order."""
    rng = np.random.default_rng(offset)
    return [
        (f"u{rng.integers(3)}", str(rng.choice(ITEM_IDS)), START_TIME + offset + index)
        for index in range(count)
    ]


def send_choices(api, choices):
    ratings = [
        {"user_id": user_id, "item_id": item_id, "rating": None, "timestamp": time, "event_id": f"e{time}"}
        for user_id, item_id, time in choices
    ]
    api.request_json("POST", "/v1/ratings/batch", {"ratings": ratings})
    api.service.choice_buffer.flush_choices()


def import_choices(api, choices):
    events = pd.DataFrame(choices[::-1], columns=["user_id", "item_id", "timestamp"])
    import_log(api.service, events.assign(event_id="e" + events["timestamp"].astype(str)))


def get_statistics(api):
    service = api.service
    service.get_shared_state().refresh_state(force=True)
    service.refresh_population()
    return service.population_cache.get_statistics(service.get_shared_state().get_model()).statistics


def assert_counts(api, choices, skipped_count=0):
    """Compare with applying, one at a time, the choices after the first `skipped_count`."""
    expected = PopulationStatistics.from_file(EMPTY_POPULATION)
    for index, (user_id, item_id, _) in list(enumerate(choices))[skipped_count:]:
        previous = [item for user, item, _ in choices[:index] if user == user_id]
        expected = expected.apply_delta(encode_delta(item_id, previous))
    actual = get_statistics(api)
    assert actual.position == len(choices) - skipped_count
    np.testing.assert_allclose(actual.counts, expected.counts)
    assert [row.tolist() for row in actual.recent_entries] == [
        row.tolist() for row in expected.recent_entries
    ]


def build_file(until):
    population = {**EMPTY_POPULATION, "half_lives": list(DEFAULT_HALF_LIVES), "until": until}
    return POPULAR_MODEL | {"population": population}


def run_compaction(api):
    return compact_store(api.service, None)


def assert_replays(api, directory, decision_count):
    export_store(api.service, directory)
    summary = replay_decisions(directory).compute_summary()
    assert (summary["decisions"], summary["agree"]) == (decision_count, decision_count)
    assert summary["largest_error"] < 1e-6


def test_imported_and_live_choices_reach_every_worker_once_in_time_order(popular_api, start_worker):
    other = start_worker()
    choices = generate_choices(330)
    assert_counts(other, [])
    import_choices(popular_api, choices[:100])
    send_choices(other, choices[90:250])
    assert_counts(other, choices[:250])
    import_choices(popular_api, choices[:280])
    for choice in choices[280:]:
        send_choices(popular_api, [choice])
    user_id, item_id, time = choices[-1]
    popular_api.post_rating(item_id, 4, user_id, event_id=f"e{time}")  # a late rating
    popular_api.service.choice_buffer.flush_choices()
    for worker in (popular_api, other, start_worker()):
        assert_counts(worker, choices)


def test_a_rating_writes_nothing_shared_and_a_failed_flush_is_retried(popular_api, monkeypatch):
    store = popular_api.service.store
    popular_api.post_rating("a", 3, "private-user")
    popular_api.post_rating("b", 3, "erased-user")
    popular_api.request_json("DELETE", "/v1/users/erased-user")
    assert store.get_sequence_head() == 0

    def fail_append(*_):
        raise UnavailableError("down")

    with monkeypatch.context() as patch:
        patch.setattr(store, "append_to_sequence", fail_append)
        with pytest.raises(UnavailableError):
            popular_api.service.choice_buffer.flush_choices()
    popular_api.service.choice_buffer.flush_choices()
    (entry,) = store.read_sequence(0, 100, 100)
    assert entry.position == 1
    assert b"private-user" not in entry.body


def test_a_stored_file_counts_exactly_the_choices_after_its_until(popular_api, start_worker):
    choices = generate_choices(90)
    import_choices(popular_api, choices[:60])
    run_compaction(popular_api)
    popular_api.put_model(**build_file(until=choices[39][2]))
    assert_counts(popular_api, choices[:60], skipped_count=40)
    send_choices(popular_api, choices[60:70])
    popular_api.put_model(learner="bmt")
    send_choices(popular_api, choices[70:80])
    run_compaction(popular_api)
    popular_api.request_json("POST", "/v1/models/default/rollback", {})
    send_choices(popular_api, choices[80:])
    assert_counts(start_worker(), choices, skipped_count=40)


def test_an_import_after_the_file_does_not_repeat_its_choices(popular_api):
    choices = generate_choices(50)
    popular_api.put_model(**build_file(until=choices[29][2]))
    import_choices(popular_api, choices)
    assert_counts(popular_api, choices, skipped_count=30)


def test_large_stores_and_imports_are_counted_from_the_logs(popular_api, monkeypatch):
    monkeypatch.setattr(backfill, "_MAX_REQUEST_EVENTS", 10)
    monkeypatch.setattr(sequence_import, "_MAX_APPENDED_CHOICES", 10)
    choices = generate_choices(50)
    import_choices(popular_api, choices)
    assert_counts(popular_api, choices)
    popular_api.put_model(**build_file(until=choices[9][2]))
    assert get_statistics(popular_api).position == 0
    sequence_jobs.backfill_statistics(popular_api.service)
    assert_counts(popular_api, choices, skipped_count=10)


@pytest.mark.parametrize("max_appended_choices", [10, 1000])
def test_long_logs_are_counted_in_pages(popular_api, monkeypatch, max_appended_choices):
    shrink_log_limits(monkeypatch)
    monkeypatch.setattr(sequence_import, "_MAX_APPENDED_CHOICES", max_appended_choices)
    choices = generate_choices(80)
    import_choices(popular_api, choices[:40])
    import_choices(popular_api, choices)
    assert_counts(popular_api, choices)


def test_a_recount_keeps_only_the_latest_choices(popular_api, monkeypatch):
    monkeypatch.setattr(sequence_import, "_MAX_APPENDED_CHOICES", 10)
    monkeypatch.setattr(backfill, "_MAX_COUNTED_CHOICES", 20)
    monkeypatch.setattr(backfill, "_MAX_COLLECTED_CHOICES", 25)
    choices = generate_choices(120)
    import_choices(popular_api, choices)
    assert_counts(popular_api, choices, skipped_count=100)


def test_a_read_is_repeated_if_an_import_ran_during_it(popular_api):
    cutoff_times = []

    def read_logs(cutoff_time):
        if not cutoff_times:
            import_choices(popular_api, generate_choices(5))
        cutoff_times.append(cutoff_time)

    with read_at_position(popular_api.service.store, read_logs) as (_, position, _):
        assert (len(cutoff_times), position) == (2, 5)
        send_choices(popular_api, generate_choices(3, offset=5))
        run_compaction(popular_api)
        assert [entry.position for entry in popular_api.service.store.read_sequence(position, 8, 10)] == [8]


@pytest.mark.parametrize("is_read", [True, False])
def test_choices_that_arrive_during_a_read_count_once(popular_api, monkeypatch, is_read):
    choices = generate_choices(50)
    send_choices(popular_api, choices[:40])

    def collect_with_arrivals(*arguments, collect=backfill._collect_choices, **options):
        earlier = collect(*arguments, **options)
        send_choices(popular_api, choices[40:])
        return collect(*arguments, **options) if is_read else earlier

    monkeypatch.setattr(backfill, "_collect_choices", collect_with_arrivals)
    shared_state = popular_api.service.get_shared_state()
    recount_statistics(shared_state, shared_state.get_model())
    assert_counts(popular_api, choices)


def test_an_erased_user_leaves_the_statistics_of_a_stored_model(popular_api):
    choices = generate_choices(50)
    send_choices(popular_api, choices)
    popular_api.request_json("DELETE", "/v1/users/u0")
    sequence_jobs.recount_after_erasure(popular_api.service)
    assert_counts(popular_api, [choice for choice in choices if choice[0] != "u0"])
    version = popular_api.post_rank()["model"]["version"]
    sequence_jobs.recount_after_erasure(popular_api.service)
    assert popular_api.post_rank()["model"]["version"] == version


def test_checkpoints_bound_the_sequence(popular_api, start_worker, monkeypatch):
    monkeypatch.setattr(sequence_jobs, "_CHECKPOINT_SPACING", 10)
    store = popular_api.service.store
    lagging = start_worker()
    assert_counts(lagging, [])
    choices = generate_choices(45)
    for start in (0, 20):
        send_choices(popular_api, choices[start : start + 20])
        sequence_jobs.write_checkpoints(popular_api.service)
    statistics_id = popular_api.service.get_shared_state().get_model().record.statistics_id
    assert store.list_checkpoints() == [CheckpointKey(statistics_id, 40, is_temporary=True)]
    send_choices(popular_api, choices[40:])
    run_compaction(popular_api)
    assert store.read_sequence(0, 45, 10) == []
    assert store.list_checkpoints() == [CheckpointKey(statistics_id, 45)]
    for worker in (lagging, start_worker()):
        assert_counts(worker, choices)


def test_decisions_replay_after_compaction_and_restore(popular_api, start_worker, tmp_path):
    choices = generate_choices(80)
    for step in range(8):
        send_choices(popular_api, choices[10 * step : 10 * step + 10])
        if step % 3:  # otherwise the decision lags behind the sequence
            get_statistics(popular_api)
        if step in (0, 1, 4, 6):
            popular_api.post_rank("u0", log=True, timestamp=START_TIME + 10 * step)
        if step == 5:
            popular_api.put_model(**build_file(until=START_TIME - 1))
        if step in (2, 3, 7):
            run_compaction(popular_api)
    positions = [entry.position for entry in popular_api.service.store.read_sequence(0, 80, 100)]
    assert positions == [10, 20, 50, 70]
    assert_replays(popular_api, tmp_path / "first", 4)
    timestamps = [
        context.decision.timestamp for context in ExportedService(tmp_path / "first").iter_contexts()
    ]
    assert timestamps == [(START_TIME + offset) * 10**6 for offset in (0, 10, 40, 60)]

    restored = start_worker(StoreSettings(data_dir=tmp_path / "restored"))
    restore_export(restored.service, tmp_path / "first")
    assert_replays(restored, tmp_path / "second", 4)
    later_choices = generate_choices(5, offset=80)
    send_choices(restored, later_choices)
    assert_counts(restored, choices + later_choices)


def test_a_streamed_log_is_served_as_it_is_scored_offline(api, tmp_path):
    file = learned_fixtures.make_streaming_model_file()
    items = learned_fixtures.make_catalogue()
    events = learned_fixtures.make_events(items, [25, 10, 5]).drop(columns="rated_at")
    events = events.sort_values("timestamp", ignore_index=True)
    api.put_model(**file)
    import_log(api.service, None, items)
    served = []
    for event in events.itertuples():
        api.service.choice_buffer.flush_choices()
        get_statistics(api)
        probabilities = api.get_option_values(
            "probability", event.user_id, timestamp=event.timestamp, log=True
        )
        served.append(probabilities[event.item_id])
        rating = None if np.isnan(event.rating) else event.rating
        api.post_rating(event.item_id, rating, event.user_id, timestamp=event.timestamp)
    log = read_log(events, items)
    expected = np.empty(len(events))
    expected[log.row] = replay_log(log, complete(file))
    is_scored = ~np.isnan(expected)
    assert is_scored.sum() > 30
    np.testing.assert_allclose(np.log(served)[is_scored], expected[is_scored], atol=1e-3)
    assert_replays(api, tmp_path / "export", len(events))


def test_a_decision_during_a_compaction_replays(popular_api, start_worker, monkeypatch, tmp_path):
    other = start_worker()
    choices = generate_choices(20)
    send_choices(popular_api, choices[:10])
    get_statistics(popular_api)
    log_decision = ranking._log_decision

    def compact_and_log(*arguments):
        monkeypatch.setattr(ranking, "_log_decision", log_decision)
        send_choices(other, choices[10:])
        run_compaction(other)
        return log_decision(*arguments)

    monkeypatch.setattr(ranking, "_log_decision", compact_and_log)
    popular_api.post_rank("new user", log=True)
    assert_replays(popular_api, tmp_path / "export", 1)


def test_a_target_model_sees_only_the_choices_before_each_decision(popular_api, tmp_path):
    for item_id in "aab":
        popular_api.post_rating(item_id, None)
        popular_api.post_rank("new user", log=True, model="bmt-ucb")
    export_store(popular_api.service, tmp_path / "export")
    export = ExportedService(tmp_path / "export")
    target = export.load_model(POPULAR_MODEL)
    assert [target.get_population(context.decision).position for context in export.iter_contexts()] == [
        1,
        2,
        3,
    ]


def test_choices_reach_all_workers_of_a_server(store_options, tmp_path):
    with ExplorankServer(tmp_path, *store_options) as server:
        items = [{"item_id": item_id} for item_id in ITEM_IDS]
        server.http.put("/v1/items", json={"items": items}).raise_for_status()
        server.http.put("/v1/models/default", json=POPULAR_MODEL).raise_for_status()

        def get_probability():
            body = {"user_id": "new user", "candidates": ["a", "b"], "order_by": "value"}
            response = server.http.post("/v1/rank", json=body, headers={"Connection": "close"})
            return {option["item_id"]: option["probability"] for option in response.json()["options"]}["b"]

        assert [get_probability() for _ in range(10)] == pytest.approx([0.5] * 10)
        server.http.post(
            "/v1/ratings", json={"user_id": "u", "item_id": "b", "rating": None}
        ).raise_for_status()
        wait_until(lambda: all(get_probability() > 0.6 for _ in range(20)))
