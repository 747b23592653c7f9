import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import to_builtins

from explorank.data.logs.encoding import Encoding
from explorank.data.records import decode_events
from explorank.evaluation.simulation.city import CitySettings, simulate_city
from explorank.models.errors import InputError
from explorank.service.engine.features import ItemInput
from explorank.service.engine.items import get_item, list_items, put_items
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.ratings import amend_rating
from explorank.service.engine.users import get_user
from explorank.service.errors import UnavailableError
from explorank.service.transfer import bulk_append, event_writer
from explorank.service.transfer.export import export_store
from explorank.service.transfer.import_columns import StringColumnsDropped
from explorank.service.transfer.log_import import ConflictingEvents, import_log
from explorank.service.transfer.restore import restore_export
from tests.reference import textbook
from tests.servers import ExplorankServer, wait_until
from tests.traffic import open_service, record_rating, run_command, shrink_log_limits

ITEMS = pd.DataFrame({"item_id": ["a", "b", "c"], "price": [1.0, 2.0, 4.0]})


def build_events(*rows, columns=("user_id", "item_id", "rating", "timestamp")):
    return pd.DataFrame(rows, columns=list(columns)[: len(rows[0])])


def run_import(service, log, items=ITEMS, **options):
    return import_log(service, log, items, **options)


def get_history(service, user_id="u"):
    return [(each.item_id, each.rating) for each in get_user(service, user_id, None).ratings]


@pytest.fixture
def service(tmp_path):
    with open_service(tmp_path / "store") as service:
        yield service


def test_imported_city_matches_reference_gp(store_settings):
    city = simulate_city(CitySettings(users=40, markets=2, items=15, unrated=0.2))
    model = city.model
    feature_names = list(city.model.features)
    available_items = city.items[city.items["valid_to"].isna()].set_index("item_id")
    with open_service(store_settings, model=model.to_file()) as service:
        summary = run_import(
            service, city.events.drop(columns=feature_names).sample(frac=1, random_state=0), city.items
        )
        assert (summary.new_event_count, summary.available_item_count) == (
            len(city.events),
            len(available_items),
        )
        for user_id, user_events in city.events.dropna(subset="rating").groupby("user_id"):
            market = user_events["market"].iloc[0]
            options = pd.DataFrame(
                to_builtins(rank_candidates(service, RankRequest(user_id, market=market)).options)
            )
            expected = textbook.predict_gp(
                user_events[feature_names].to_numpy() / model.feature_scale,
                user_events["rating"],
                available_items.loc[options["item_id"], feature_names].to_numpy() / model.feature_scale,
                prior_mean=model.get_market_mean(market),
                length_scale=model.length_scale,
                prior_variance=model.prior_variance,
                noise_variance=model.noise_variance,
            )
            np.testing.assert_allclose(options[["mean", "sd"]].T, expected, atol=1e-6)
        head = service.store.get_head()
        repeat_summary = run_import(service, city.events, city.items)
        assert (repeat_summary.new_event_count, repeat_summary.repeat_count, service.store.get_head()) == (
            0,
            len(city.events),
            head,
        )


def test_running_service_sees_import_and_its_rating_scale_immediately(tmp_path, store_options):
    rows = [(f"u{n % 20}", "abc"[n % 3], 20 + n % 7 * 10, n) for n in range(200)]
    build_events(*rows).to_csv(tmp_path / "events.csv", index=False)
    ITEMS.to_csv(tmp_path / "items.csv", index=False)
    with ExplorankServer(tmp_path, *store_options, workers=1) as server:
        assert server.http.post("/v1/rank", json={"user_id": "u1"}).json()["options"] == []
        assert "3 available" in run_command("import", "--items", tmp_path / "items.csv", *store_options)
        assert "200 stored" in run_command("import", tmp_path / "events.csv", *store_options)
        assert server.http.post("/v1/rank", json={"user_id": "u1"}).json()["ratings_used"] == 10
        (option, *_) = server.http.post("/v1/rank", json={"user_id": "new"}).json()["options"]
        assert option["mean"] == pytest.approx(np.mean([row[2] for row in rows]))
        assert server.http.post(
            "/v1/ratings", json={"user_id": "u1", "item_id": "a", "rating": 99}
        ).is_success


ROWS = st.lists(
    st.tuples(st.sampled_from("uv"), st.sampled_from("ab"), st.sampled_from([None, 1, 5]), st.integers(0, 1)),
    min_size=1,
)


@settings(max_examples=10)
@given(ROWS, st.randoms(), st.booleans())
def test_shuffled_and_extended_file_adds_only_new_rows(rows, random, has_timestamps):
    rows = [row[: 3 + has_timestamps] for row in rows]
    shuffled = random.sample(rows, len(rows))
    with tempfile.TemporaryDirectory() as directory, open_service(Path(directory)) as service:
        first = run_import(service, build_events(*rows[: len(rows) // 2 + 1]))
        second = run_import(service, build_events(*shuffled))
        assert (
            first.new_event_count + second.new_event_count,
            second.conflict_count,
            second.late_rating_count,
        ) == (len(rows), 0, 0)
        for user_id in {row[0] for row in rows}:
            expected = [row[1:3] for row in rows if row[0] == user_id]
            assert sorted(get_history(service, user_id), key=str) == sorted(expected, key=str)


def test_log_without_timestamps_keeps_order_and_precedes_live_ratings(service):
    rows = [("u", "c", 1), ("u", "a", 2), ("u", "c", 1), ("u", "b", 3)]
    run_import(service, build_events(*rows[:2]))
    record_rating(service, "u", "a", 5.0)
    run_import(service, build_events(*rows))
    assert get_history(service) == [*(row[1:] for row in rows), ("a", 5)]


def test_added_rating_becomes_late_rating_of_its_choice(service):
    run_import(service, build_events(("u", "a", None, 1), ("u", "b", 2, 2)))
    later = build_events(("u", "a", 4, 1), ("u", "b", 2, 2))
    assert [run_import(service, later).late_rating_count for _ in range(2)] == [1, 0]
    assert get_history(service) == [("a", 4), ("b", 2)]


def test_corrections_and_deletions_survive_repeated_import(service):
    log = build_events(("u", "a", 1, 1), ("u", "b", 2, 2), ("u", "c", 3, 3))
    run_import(service, log)
    first, second, _ = (each.event_id for each in get_user(service, "u", None).ratings)
    amend_rating(service, "u", first, None)
    amend_rating(service, "u", second, 5)
    summary = run_import(service, log)
    assert (summary.new_event_count, summary.conflict_count, summary.repeat_count) == (0, 2, 1)
    assert summary.warnings[-1] == ConflictingEvents(2, first_row=1, user_id="u")
    assert "data row 1, of user 'u'" in str(summary.warnings[-1])
    assert get_history(service) == [("b", 5), ("c", 3)]


def test_event_sent_over_http_is_matched_by_event_id(service):
    run_import(service, None)
    record_rating(service, "u", "a", 4.0, event_id="order 1")
    summary = run_import(
        service, build_events(("u", "a", 4, "order 1"), columns=["user_id", "item_id", "rating", "event_id"])
    )
    assert (summary.repeat_count, summary.conflict_count, get_history(service)) == (1, 0, [("a", 4)])


def test_interrupted_import_resumes(store_settings, monkeypatch):
    monkeypatch.setattr(event_writer, "EVENT_BATCH_SIZE", 4)
    monkeypatch.setattr(bulk_append, "_MAX_EVENTS_PER_REQUEST", 3)
    rows = [(user_id, "abc"[n % 3], 1 + n % 5) for user_id in "uvw" for n in range(8)]
    with open_service(store_settings) as service:
        append_events = service.store.append_events
        remaining_calls = iter(range(4))

        def append_or_fail(requests):
            if next(remaining_calls, None) is None:
                raise UnavailableError("unreachable")
            return append_events(requests)

        with monkeypatch.context() as patch, pytest.raises(UnavailableError):  # noqa: PT012
            patch.setattr(service.store, "append_events", append_or_fail)
            run_import(service, build_events(*rows))
        summary = run_import(service, build_events(*rows))
        assert (summary.repeat_count, summary.new_event_count) == (11, 13)
        assert [(user_id, *each) for user_id in "uvw" for each in get_history(service, user_id)] == rows


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_large_users_and_small_batches_store_the_same_logs(tmp_path, monkeypatch, has_timestamps):
    rng = np.random.default_rng(0)
    events = pd.DataFrame(
        {
            "user_id": rng.choice(["large", "large", "large", "medium", *"stuvw"], 120),
            "item_id": rng.choice(ITEMS["item_id"], 120),
            "rating": rng.choice([1, 5, np.nan], 120),
            "event_id": [f"e{row}" if row % 3 == 0 else None for row in range(120)],
            "event_type": rng.choice(["click", "purchase", None], 120),
            "user_features": rng.choice(['{"age": 1}', '{"age": 1.0}', None], 120),
        }
        | ({"timestamp": rng.integers(0, 4, 120)} if has_timestamps else {})
    )
    revised = events.assign(rating=events["rating"].fillna(3).mask(events.index % 7 == 0, 2))

    def import_files(name):
        with open_service(tmp_path / name) as service:
            summaries = [run_import(service, each) for each in (events[:60], revised, revised[-9:])]
            user_ids = sorted(set(events["user_id"]))
            return summaries, [log.records for log in service.store.read_logs(user_ids)]

    summaries, logs = import_files("in memory")
    assert min(summaries[1].late_rating_count, summaries[1].conflict_count, summaries[1].repeat_count) > 0
    shrink_log_limits(monkeypatch)
    assert import_files("on disk") == (summaries, logs)


def test_temporary_files_are_private_and_removed_on_failure(service, tmp_path, monkeypatch):
    def fail_append(_):
        modes.extend(path.stat().st_mode & 0o777 for path in temp_directory.iterdir())
        raise UnavailableError("unreachable")

    modes = []
    temp_directory = tmp_path / "temp"
    temp_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp_directory))
    monkeypatch.setattr(service.store, "append_events", fail_append)
    with pytest.raises(UnavailableError):
        run_import(service, build_events(("u", "a", 4)))
    with pytest.raises(InputError):
        run_import(service, build_events(("u", "a", "five")))
    assert (modes, list(temp_directory.iterdir())) == ([0o700], [])


def test_terminated_command_removes_its_temporary_files(tmp_path):
    rows = "".join(f"u{row},a,{1 + row % 5}\n" for row in range(200_000))
    (tmp_path / "events.csv").write_text("user_id,item_id,rating\n" + rows)
    command = [sys.executable, "-m", "explorank.cli", "import", "events.csv"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        wait_until(lambda: any(tmp_path.glob("explorank-import-*")))
        process.terminate()
    assert (process.returncode, list(tmp_path.glob("explorank-import-*"))) == (1, [])


def test_event_stores_only_values_that_differ_from_catalogue(service):
    items = ITEMS.assign(market="north", category="thai", size=7.0)
    columns = ["user_id", "item_id", "price", "size", "market", "category"]
    run_import(
        service,
        build_events(("u", "a", 1, 7, "north", "thai"), ("u", "b", 2.5, 7, "south", "pho"), columns=columns),
        items,
    )
    same, _ = decode_events(service.store.read_logs(["u"])[0].records)
    assert (same.features, same.markets, same.category) == (b"", (), None)
    other = get_user(service, "u", None).ratings[1]
    assert (other.features, other.market, other.category) == ({"price": 2.5}, "south", "pho")


def test_events_without_items_file_use_catalogue_and_its_feature_names(service):
    put_items(service, [ItemInput("a", {"price": 1.0})])
    columns = ["user_id", "item_id", "price", "reaction_time"]
    run_import(
        service,
        build_events(("u", "a", 3, 9), ("u", "a", None, 9), ("u", "new", 5, 9), columns=columns),
        None,
    )
    assert [each.features or None for each in get_user(service, "u", None).ratings] == [
        {"price": 3},
        None,
        {"price": 5},
    ]
    assert list_items(service).total == 1


def test_directory_supplies_events_and_items(service, tmp_path):
    build_events(("u", "a", 4)).to_csv(tmp_path / "events.csv", index=False)
    ITEMS.to_csv(tmp_path / "items.csv", index=False)
    assert [run_import(service, tmp_path, None).available_item_count for _ in range(2)] == [3, 3]


def test_log_without_features_adds_its_items_to_catalogue(service):
    run_import(service, build_events(("u", "a", 5), ("v", "b", 1)), None)
    assert [
        option.item_id for option in rank_candidates(service, RankRequest("u", model="bmt-mean")).options
    ] == [
        "a",
        "b",
    ]


def test_unlisted_item_is_in_history_but_not_in_catalogue(service):
    run_import(service, build_events(("u", "a", 5), ("u", "closed", 1)), ITEMS[["item_id"]])
    assert (list_items(service).total, get_history(service)) == (3, [("a", 5), ("closed", 1)])


def test_long_format_stores_each_chosen_row_with_its_features(service):
    rows = [
        ("u", 1, "a", 0, 5),
        ("u", 1, "b", 1, 6),
        ("u", 2, "a", 1, 7),
        ("u", 2, "c", 0, 8),
        ("v", 1, "a", 0, 9),
    ]
    summary = run_import(
        service, build_events(*rows, columns=["user_id", "choice_id", "item_id", "chosen", "price"])
    )
    stored = [(each.item_id, each.features) for each in get_user(service, "u", None).ratings]
    assert (summary.user_count, stored) == (1, [("b", {"price": 6}), ("a", {"price": 7})])


def test_each_episode_is_stored_as_separate_user(service):
    run_import(
        service,
        build_events(("u", "a", 1, 1), ("u", "b", 5, 2), columns=["user_id", "item_id", "rating", "episode"]),
    )
    assert (get_history(service, "u/1"), get_history(service, "u/2")) == ([("a", 1)], [("b", 5)])


@pytest.mark.parametrize(
    "timestamp", ["2024-03-01T18:30:00Z", 1709317800, 1709317800 * 10**3, 1709317800 * 10**9]
)
def test_timestamp_unit_is_inferred(service, timestamp):
    run_import(service, build_events(("u", "a", 1, timestamp)))
    assert get_user(service, "u", None).ratings[0].timestamp.isoformat() == "2024-03-01T18:30:00+00:00"


def test_few_ratings_outside_default_range_set_scale(service):
    run_import(service, build_events(("u", "a", 20), ("u", "b", 80)))
    assert rank_candidates(service, RankRequest("new")).options[0].mean == 50
    record_rating(service, "u", "c", 100.0)


def test_catalogue_has_item_versions_valid_now(service):
    items = pd.DataFrame(
        [
            ("both", 1, "north", "2020-01-01", None),
            ("both", 1, "south", "2021-01-01", None),
            ("closed", 2, "north", "2020-01-01", "2021-01-01"),
            ("rising", 3, "north", "2020-01-01", "2200-01-01"),
            ("rising", 4, "north", "2200-01-01", None),
        ],
        columns=["item_id", "price", "market", "valid_from", "valid_to"],
    )
    assert [run_import(service, None, items).item_version_count for _ in range(2)] == [5, 0]
    assert to_builtins(list_items(service).items) == [
        {"item_id": "both", "features": {"price": 1}, "market": ["north", "south"]},
        {"item_id": "rising", "features": {"price": 3}, "market": "north"},
    ]


def test_rating_column_under_another_name_gets_a_warning(service):
    summary = run_import(service, build_events(("u", "a", 4), columns=["user_id", "item_id", "score"]))
    assert any("--column rating=score" in str(warning) for warning in summary.warnings)


def test_known_categorical_features_are_encoded_without_option(service):
    items = ITEMS.assign(cuisine=["thai", "pho", "thai"])
    run_import(service, None, items, encoding=Encoding(categorical=["cuisine"]))
    run_import(service, None, items[:1].assign(item_id="d"))
    assert get_item(service, "d").features == {"price": 1, "cuisine": "thai"}


def test_categorical_columns_are_stored_as_strings_and_lists(service):
    items = ITEMS.assign(tags=["hot|cheap", "hot", None], zone=[7, 7, 8], title="A title")
    summary = run_import(
        service, None, items, encoding=Encoding(categorical=["tags", "zone"]), features=["price"]
    )
    assert summary.warnings == [StringColumnsDropped(("title",))]
    assert get_item(service, "a").features == {"price": 1, "tags": ["hot", "cheap"], "zone": "7"}
    assert "tags=hot" in service.get_shared_state().get_model().model.features
    assert run_import(service, None, items, features=["price"]).item_version_count == 0


def test_string_columns_are_stored_by_default(service):
    items = ITEMS.assign(
        brand=["Acme, Inc.", None, "Zenith"],
        genres=["Drama|War", "War", "Drama"],
        title=["Good; Bad; Ugly", "Heat", "Ran"],
        sizes=[["S, tall"], [], ["M", "L"]],
        review="long " * 200,
    )
    assert run_import(service, None, items).warnings == [StringColumnsDropped(("review",))]
    assert get_item(service, "a").features == {
        "price": 1,
        "brand": "Acme, Inc.",
        "genres": ["Drama", "War"],
        "title": "Good; Bad; Ugly",
        "sizes": ["S, tall"],
    }
    assert get_item(service, "b").features == {"price": 2, "genres": ["War"], "title": "Heat"}
    assert run_import(service, None, items).item_version_count == 0


@pytest.mark.parametrize(
    ("log", "items", "rating_range", "message"),
    [
        (
            build_events(("u", "a", "4"), ("u", "b", "five"), ("u", "b", "3")),
            ITEMS,
            None,
            "row 2, column rating",
        ),
        (build_events(("u", "old", 4), ("u", "z", 4)), None, None, "'z' is not in the catalogue"),
        (build_events(("u", "a", 4), ("u", "b", 11)), ITEMS, (0, 10), "such as 11, lie outside 0 to 10"),
        (build_events(("u", "a", 7)), ITEMS, None, "--rating-range"),
        (build_events(("u", "a", 4)), ITEMS, (5, 1), "lowest rating, then the highest"),
        (build_events(("u" * 513, "a", 4)), ITEMS, None, "over 512 characters"),
        (build_events(("u", "a", 4, 1e25)), ITEMS, None, "too large"),
        (None, ITEMS.rename(columns={"price": "cost"}), None, "lack the feature 'price'"),
        (None, ITEMS.assign(item_id="a", market=list("xyz")), None, "differs between markets"),
        (
            build_events(("u/1", "a", None), ("u", "a", "1"), columns=["user_id", "item_id", "episode"]),
            ITEMS,
            None,
            "both be stored as 'u/1'",
        ),
        (None, ITEMS.assign(episode=1), None, "differ by episode"),
    ],
)
def test_invalid_input_stores_nothing(service, log, items, rating_range, message):
    put_items(service, [ItemInput("old", {"price": 1.0})])
    head = service.store.get_head()
    with pytest.raises(InputError, match=message):
        run_import(service, log, items, rating_range=rating_range)
    assert (service.store.get_head(), list(service.store.scan_users())) == (head, [])


def test_command_prints_input_error_as_one_line(tmp_path):
    (tmp_path / "events.csv").write_text("user_id,item_id,rating\nu,a,4\n,b,4\n")
    command = [sys.executable, "-m", "explorank.cli", "import", "events.csv"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        result.stderr == "Error: events.csv, row 3, column user_id: is empty; fill it in, or remove the row\n"
    )


@pytest.mark.parametrize("field", ["timestamp", "rated_at"])
def test_future_time_is_rejected_and_nothing_is_stored(service, field):
    events = build_events(("v", "a", 5, "2024-01-01"), ("u", "b", 4, "2024-01-01"))
    events = events.assign(**{field: ["2024-01-02", "2099-01-01"]})
    service.get_shared_state()
    head = service.store.get_head()
    with pytest.raises(InputError, match=f"{field} in data row 2: .* got 2099-01-01"):
        run_import(service, events)
    assert (service.store.get_head(), list(service.store.scan_users())) == (head, [])


def test_stored_future_rating_is_exported_and_restored(service, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # the first release had no limit
        patch.setattr("explorank.service.engine.ratings._MAX_CLOCK_SKEW", 10**17)
        run_import(service, build_events(("u", "a", 5, "2099-01-01")))
    export_store(service, tmp_path / "export")
    with open_service(tmp_path / "restored") as restored:
        restore_export(restored, tmp_path / "export")
        assert get_user(restored, "u", None).ratings[0].timestamp.year == 2099
