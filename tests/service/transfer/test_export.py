import json
import shutil
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pyarrow.parquet as pq
import pytest

from explorank.data.export import parquet
from explorank.data.export.log_files import FeatureColumnOmitted
from explorank.data.logs.reader import read_log
from explorank.data.times import get_current_time
from explorank.models import read_model_file
from explorank.models.errors import InputError
from explorank.service.engine import registry
from explorank.service.engine.features import ItemInput
from explorank.service.engine.items import delete_item, list_items, put_items
from explorank.service.engine.models import delete_model, iter_model_versions
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.ratings import RatingRequest, record_ratings
from explorank.service.engine.users import get_user
from explorank.service.errors import ConflictError, UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.transfer.export import export_store, iter_documents
from explorank.service.transfer.restore import ModelNotInExport, restore_export
from tests.traffic import (
    MARKETS,
    USERS,
    TrafficGenerator,
    open_service,
    record_rating,
    run_before_call,
    run_command,
    shrink_log_limits,
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A SQLite store with every kind of record, and its export in many small parts."""
    directory = tmp_path_factory.mktemp("source")
    with open_service(directory / "store") as service, pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "_PART_BYTES", 30_000)
        TrafficGenerator(service, seed=0).run_steps(260)
        export_store(service, directory / "it's [an] export")
    return SimpleNamespace(store=directory / "store", export=directory / "it's [an] export")


def collect_responses(service):
    """Returns everything that the API exposes."""
    shared_state = service.get_shared_state()
    models = [None, *shared_state.list_model_names()]
    return (
        [get_user(service, user_id, None) for user_id in USERS],
        [
            rank_candidates(service, RankRequest(u, market=m, model=name))
            for u in USERS
            for m in MARKETS
            for name in models
        ],
        list_items(service).items,
        [
            (each.version, each.values)
            for each, _ in iter_model_versions(service.store, shared_state.get_model())
        ],
    )


def dump_store(service):
    store = service.store
    users = sorted(user_id for page in store.scan_users(with_decisions=True) for user_id in page)
    logs = [list(log.records) for log in store.read_logs(users)]
    return users, logs, [*map(sorted, store.read_decisions(users))], list(iter_documents(store, 0))


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*.*")
        if path.name != "export.json"
    }


def test_round_trip_through_redis_preserves_every_byte(source, redis_url, tmp_path):
    run_command("import", source.export, "--redis-url", redis_url, "--store-timeout", 10)
    run_command("export", "-o", tmp_path / "second", "--redis-url", redis_url, "--store-timeout", 10)
    run_command("import", tmp_path / "second", "--data-dir", tmp_path / "back")
    run_command("export", "-o", tmp_path / "third", "--data-dir", tmp_path / "back")
    assert read_files(tmp_path / "second") == read_files(tmp_path / "third")
    assert pd.read_parquet(source.export / "events.parquet").equals(
        pd.read_parquet(tmp_path / "third/events.parquet")
    )
    with open_service(source.store) as original:
        for store in (StoreSettings(redis_url, timeout=10), tmp_path / "back"):
            with open_service(store) as restored:
                assert dump_store(restored) == dump_store(original)
                assert collect_responses(restored) == collect_responses(original)


def test_long_logs_and_small_batches_change_no_table(source, tmp_path, monkeypatch):
    shrink_log_limits(monkeypatch)
    with open_service(source.store) as original, open_service(tmp_path / "store") as restored:
        export_store(original, tmp_path / "out")
        restore_export(restored, tmp_path / "out")
        assert dump_store(restored) == dump_store(original)
    for name in ("events.parquet", "items.parquet", "store/entries", "store/decisions"):
        assert (
            pq.read_table(tmp_path / "out" / name).to_pylist()
            == pq.read_table(source.export / name).to_pylist()
        )


def test_decision_that_is_logged_and_cited_after_the_scan_is_exported(tmp_path, monkeypatch):
    def cite_new_decision():
        response = rank_candidates(service, RankRequest("u", log=True))
        record_rating(service, "u", "a", 4.0, decision_id=int(response.decision_id, 16))

    with open_service(tmp_path / "store") as service:
        put_items(service, [ItemInput("a", {"x": 1.0})])
        record_rating(service, "u", "a", 3.0)
        run_before_call(monkeypatch, service.store, "read_log_pages", cite_new_decision)
        summary = export_store(service, tmp_path / "out")
    assert (summary.event_count, summary.decision_count) == (2, 1)


def test_event_ids_of_every_encoding_are_exported_unchanged(tmp_path):
    event_ids = [
        "0",
        str(uuid.uuid4()),
        "né",
        uuid.uuid4().hex,
        "auto-00ff00ff00ff00f0",
        str(uuid.UUID(int=0)),
    ]
    with open_service(tmp_path / "store") as service:
        put_items(service, [ItemInput("a", {"x": 1.0})])
        for event_id in event_ids:
            record_rating(service, "u", "a", 3.0, event_id=event_id)
        export_store(service, tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out/events.parquet")["event_id"].tolist() == event_ids


def test_restore_into_started_service_is_idempotent(source, store_settings):
    model_file = {"features": ["other"], "feature_scale": 1.0}
    with (
        open_service(source.store) as original,
        open_service(store_settings) as running,
        open_service(store_settings) as importer,
    ):
        registry.store_model(running.get_shared_state(), "own", model_file)
        assert restore_export(importer, source.export).warnings == [ModelNotInExport("own")]
        first_dump = dump_store(importer)
        assert restore_export(importer, source.export).new_entry_count == 0
        assert dump_store(importer) == first_dump
        response = rank_candidates(running, RankRequest("z", [ItemInput("new", {"other": 1.0})], model="own"))
        assert response.ratings_used > 0
        delete_model(running, "own")
        assert collect_responses(running) == collect_responses(original)


@pytest.mark.parametrize(("method", "successful_calls"), [("put_documents", 7), ("append_events", 0)])
def test_interrupted_restore_resumes(source, tmp_path, monkeypatch, method, successful_calls):
    with open_service(tmp_path) as service, open_service(source.store) as original:
        original_method = getattr(service.store, method)
        remaining_calls = iter(range(successful_calls))

        def call_then_fail(*arguments):
            reply = original_method(*arguments)
            if next(remaining_calls, None) is None:
                raise UnavailableError("the reply was lost")
            return reply

        with monkeypatch.context() as patch, pytest.raises(UnavailableError):  # noqa: PT012
            patch.setattr(service.store, method, call_then_fail)
            restore_export(service, source.export)
        restore_export(service, source.export)
        assert dump_store(service) == dump_store(original)


def test_deleted_event_stays_deleted_after_restore(source, tmp_path):
    with open_service(tmp_path) as service:
        restore_export(service, source.export)
        item_id = list_items(service).items[0].item_id
        (result,) = record_ratings(service, [RatingRequest(USERS[1], ItemInput(item_id), 5.0, "mistake")])
        assert isinstance(result, ConflictError)


def test_only_cited_decisions_outlive_ttl_after_restore(source, store_settings):
    with open_service(store_settings) as service:
        restore_export(service, source.export)
    with open_service(replace(store_settings, decision_days=1e-9)) as short_ttl_service:
        decision_count = sum(map(len, short_ttl_service.store.read_decisions(USERS)))
    entries, decisions = (
        pd.read_parquet(source.export / "store" / name) for name in ("entries", "decisions")
    )
    assert decision_count == entries["decision_id"].nunique() < len(decisions)


def test_restore_rejects_store_with_other_data(source, tmp_path):
    with open_service(tmp_path) as service:
        put_items(service, [ItemInput("mine", {"x": 1.0})])
        before = dump_store(service)
        with pytest.raises(InputError, match="already holds other data"):
            restore_export(service, source.export)
        assert dump_store(service) == before
    assert "stored" in run_command(
        "import",
        source.export / "events.parquet",
        "--items",
        source.export / "items.parquet",
        "--data-dir",
        tmp_path,
    )


@pytest.mark.parametrize("missing_file", ["store/entries/000001.parquet", "export.json"])
def test_incomplete_export_stores_nothing(source, tmp_path, missing_file):
    shutil.copytree(source.export, tmp_path / "copy")
    (tmp_path / "copy" / missing_file).unlink()
    with open_service(tmp_path / "store") as service:
        with pytest.raises(InputError, match=missing_file):
            restore_export(service, tmp_path / "copy")
        assert service.store.get_head() == (0, 0)


def test_failed_export_overwrites_nothing_and_leaves_no_files(source, tmp_path, monkeypatch):
    with open_service(source.store) as service:
        with pytest.raises(InputError, match="is not empty"):
            export_store(service, source.export)
        monkeypatch.setattr(service.store, "read_log_pages", None)
        with pytest.raises(TypeError):
            export_store(service, tmp_path)
    assert not list(tmp_path.iterdir())
    assert "no store" in run_command(
        "export", "-o", tmp_path / "out", "--data-dir", tmp_path / "typo", exit_code=2
    )


def test_log_files_match_served_histories_and_models(source):
    log = read_log(source.export / "events.parquet", source.export / "items.parquet")
    assert log.items.feature_names == ("x", "y", "added later")
    with open_service(source.store) as service:
        for user, user_id in enumerate(log.users):
            served = get_user(service, user_id, None).ratings
            assert log.extra_columns["event_id"][log.user == user].tolist() == [
                each.event_id for each in served
            ]
            ratings = [None if pd.isna(rating) else rating for rating in log.rating[log.user == user]]
            assert ratings == [each.rating for each in served]
        assert (
            read_model_file(source.export / "models/default.json")
            == service.get_shared_state().get_model().record.values
        )
    assert set(log.users) == set(USERS)


def test_choice_set_is_slate_or_else_candidates(tmp_path):
    with open_service(tmp_path / "store") as service:
        put_items(
            service,
            [ItemInput(name, {"x": 1.0}, prior_mean=5.0 - index) for index, name in enumerate("abcde")],
        )
        for user_id, top_k, chosen in [
            ("in slate", 2, "b"),
            ("single", 1, "a"),
            ("in candidates", 2, "d"),
            ("in neither", 2, "e"),
        ]:
            response = rank_candidates(service, RankRequest(user_id, list("abcd"), top_k=top_k, log=True))
            record_rating(service, user_id, chosen, 4.0, decision_id=int(response.decision_id, 16))
        response = rank_candidates(
            service, RankRequest("sampled", list("abcd"), top_k=2, policy="softmax", log=True)
        )
        propensities = {option.item_id: option.propensity for option in response.options}
        record_rating(service, "sampled", min(propensities), None, event_id="e")
        record_rating(
            service,
            "sampled",
            min(propensities),
            3.0,
            event_id="e",
            decision_id=int(response.decision_id, 16),
        )
        export_store(service, tmp_path / "out")
    events = pd.read_parquet(tmp_path / "out/events.parquet").set_index("user_id")
    choice_sets = {user_id: "".join(items) for user_id, items in events["choice_set"].dropna().items()}
    assert choice_sets == {
        "in slate": "ab",
        "single": "a",
        "in candidates": "abcd",
        "sampled": "".join(propensities),
    }
    assert events.index[events["forced"].eq(True)].tolist() == ["single"]
    assert events["propensity"].dropna().to_dict() == pytest.approx(
        {"in slate": 1, "single": 1, "sampled": propensities[min(propensities)]}
    )


def test_events_have_features_of_their_item_version_regardless_of_timestamp(tmp_path):
    with open_service(tmp_path / "store") as service:
        put_items(service, [ItemInput("a", {"price": 1.0}), ItemInput("deleted", {"price": 7.0})])
        record_rating(service, "1 backdated", "a", 3.0, timestamp=0)
        record_rating(service, "2 then", "a", 3.0)
        put_items(service, [ItemInput("a", {"price": 2.0}), ItemInput("new", {"price": 9.0})])
        delete_item(service, "deleted")
        record_rating(service, "3 now", "a", 3.0)
        record_rating(service, "4 sent late", "a", 3.0, timestamp=get_current_time() - 10**10)
        record_rating(service, "5 described", ItemInput("a", {"price": 2.5}), 3.0)
        record_rating(service, "6 unlisted", ItemInput("b", {"price": 4.0}), 3.0)
        export_store(service, tmp_path / "out")
    log = read_log(tmp_path / "out/events.parquet", tmp_path / "out/items.parquet")
    assert log.get_features().ravel().tolist() == [1, 1, 2, 2, 2.5, 4]
    items = log.items.ids.get_indexer(["a", "deleted", "new"])
    _, available = log.items.find_versions(items, log.time[:3, None], -1, -1)
    assert available.tolist() == [[True, True, False], [True, True, False], [True, False, True]]


def test_inline_items_are_exported_and_can_be_evaluated(tmp_path):
    model = {"features": ["price"], "feature_scale": 1.0, "length_scale": 1.0}
    with open_service(tmp_path / "store", model=model) as service:
        for price in (1.0, 1.0, 2.0):
            candidates = [ItemInput("a", [price]), ItemInput("never chosen", [10 * price])]
            for user_id in "uvw":
                response = rank_candidates(service, RankRequest(user_id, candidates, log=True))
                record_rating(service, user_id, candidates[0], 4.0, decision_id=int(response.decision_id, 16))
        export_store(service, tmp_path / "out")
    items = pd.read_parquet(tmp_path / "out/items.parquet")
    assert items["price"].tolist() == [1, 2, 10, 20]
    files = (tmp_path / "out/events.parquet", "--items", tmp_path / "out/items.parquet")
    model = tmp_path / "out/models/default.json"
    output = run_command("evaluate", *files, "--model", model, "--alternatives", "logged", "--json")
    assert {"choices": 6, "alternatives": "logged"}.items() <= json.loads(output).items()


def test_colliding_feature_names_survive_round_trip(tmp_path):
    features = {"rating": 1.0, "market": 2.0, "Price": 3.0, "price": 4.0, 'a"; DROP': 5.0, "features": 6.0}
    with open_service(tmp_path / "store") as service, open_service(tmp_path / "moved") as restored:
        put_items(service, [ItemInput("a", features)])
        record_rating(service, "u", ItemInput("a", dict.fromkeys(features, 9.0)), 3.0)
        warnings = export_store(service, tmp_path / "out").warnings
        restore_export(restored, tmp_path / "out")
        assert dump_store(restored) == dump_store(service)
    assert FeatureColumnOmitted("market", "items.parquet") in warnings
    log = read_log(tmp_path / "out/events.parquet", tmp_path / "out/items.parquet")
    assert log.rating.tolist() == [3]
    assert log.items.feature_names == ("rating", "Price", 'a"; DROP', "features")
