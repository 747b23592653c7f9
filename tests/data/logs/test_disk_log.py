"""`read_disk_log` reads and rejects files as `read_log` does."""

import numpy as np
import pandas as pd
import pytest

from explorank.data.logs import disk_log
from explorank.data.logs.disk_log import read_disk_log
from explorank.data.logs.reader import read_log
from explorank.models.errors import InputError

ROW_COUNT = 300
ITEMS = pd.DataFrame({"item_id": list("abcd"), "size": [1.0, 2, 3, 4]})


def generate_events(seed=0):
    rng = np.random.default_rng(seed)
    event = rng.integers(0, 400, ROW_COUNT)  # the rows of one event have its id, user, item and rating
    return pd.DataFrame(
        {
            "user_id": [f"u{each % 7}" for each in event],
            "item_id": np.array(list("abcde"))[event % 5],
            "rating": np.where(rng.random(ROW_COUNT) < 0.4, np.nan, 1 + event % 4),
            "timestamp": 1_700_000_000 + rng.integers(0, 50, ROW_COUNT),
            "event_id": [f"e{each}" if each % 3 else None for each in event],
            "market": rng.choice(["north", "south", None], ROW_COUNT),
            "price": np.where(rng.random(ROW_COUNT) < 0.5, np.nan, rng.random(ROW_COUNT)),
            # Most ranges of rows have only numbers, but the column as a whole has strings.
            "context.zone": ["centre"] * 160 + [str(zone) for zone in rng.integers(0, 9, ROW_COUNT - 160)],
        }
    )


@pytest.mark.parametrize(("seed", "items"), [(0, ITEMS), (1, None)])
def test_events_and_catalogue_equal_those_in_memory(tmp_path, monkeypatch, seed, items):
    monkeypatch.setattr(disk_log, "_BATCH_ROW_COUNT", 40)
    generate_events(seed).to_csv(tmp_path / "events.csv", index=False)
    options = {"items": items, "also_features": ["price"]}
    expected = read_log(tmp_path / "events.csv", **options)
    log = read_disk_log(tmp_path / "events.csv", temp_directory=tmp_path, **options)
    events = log.database.sql("FROM events ORDER BY user_id, time, row").df()
    for name in ("row", "rating", "time", "rated_at"):
        np.testing.assert_equal(events[name].to_numpy(), getattr(expected, name))
    np.testing.assert_equal(events["feature0"].to_numpy(), expected.inline_features[:, 0])
    assert events["context"].tolist() == expected.extra_columns["context"].tolist()
    assert len(log.outline) < ROW_COUNT / 5
    assert log.outline.warnings == expected.warnings
    np.testing.assert_equal(log.outline.items.features, expected.items.features)
    np.testing.assert_equal(log.outline.items.markets.values, expected.items.markets.values)


@pytest.mark.parametrize(
    ("column", "usual", "unusual", "message"),
    [
        ("user_id", "u", None, "is empty"),
        ("item_id", "a", "z", "2 such rows"),
        ("item_id", "a", "1.2E+15", "lost digits"),
        ("rating", "4", "four", "not a number"),
        ("timestamp", "1700000000", None, "is empty"),
        ("timestamp", "1700000000", "1700000000000", "one unit"),
        ("timestamp", "01/01/2024", "01/02/2024", "day or its month"),
        ("timestamp", "2024-07-01 18:30 UTC", "2024-07-01 18:30 XYZ", "time zone"),
        ("rated_at", None, "1600000000", "before the timestamp"),
        ("forced", "0", "perhaps", "neither true nor false"),
        ("choice_set", '["a"]', '["a", "z"]', "'z' is not in"),
        ("context", "{}", "{mobile", "not a JSON object"),
        ("event_id", None, "repeated", "repeats an earlier event"),
    ],
)
def test_error_names_the_first_invalid_row(tmp_path, monkeypatch, column, usual, unusual, message):
    monkeypatch.setattr(disk_log, "_BATCH_ROW_COUNT", 100)
    rows = np.arange(ROW_COUNT)
    events = pd.DataFrame(
        {"user_id": "u", "item_id": "a", "rating": 1 + rows % 4, "timestamp": 1_700_000_000}
    )
    events[column] = [unusual if row in (250, 281) else usual for row in rows]
    with pytest.raises(
        InputError, match=f"row {282 if column == 'event_id' else 251}.*{message}"
    ) as expected:
        read_log(events, ITEMS)
    with pytest.raises(InputError) as raised:
        read_disk_log(events, items=ITEMS, temp_directory=tmp_path)
    assert str(raised.value) == str(expected.value)
