from datetime import UTC, datetime, timedelta

import pytest

from explorank.service.engine.training import TrainingState
from explorank.service.responses import TrainingRun
from explorank.service.trainer.schedule import is_run_due

FINISHED_AT = datetime(2025, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("outcomes", "event_count", "new_count", "elapsed_minutes", "expected"),
    [
        ([], None, 0, 0, True),
        (["promoted"], 10_000, 2499, 60, False),
        (["promoted"], 10_000, 2500, 60, True),
        (["promoted"], 10_000, 2500, 1, False),  # the run took two minutes
        (["rejected"], 10_000, 500, 24 * 60, True),
        (["rejected"], 10_000, 499, 10**5, False),
        (["skipped"], 400, 99, 60, False),
        (["skipped"], 400, 100, 0, True),
        (["interrupted"], None, 0, 0, True),
        (["failed"], None, 10**6, 0.9, False),
        (["failed", "promoted", "failed"], None, 0, 1, True),
        (["failed"] * 3, None, 10**6, 15, False),
        (["failed"] * 3, None, 0, 16, True),
        (["failed"] * 20, None, 0, 6 * 60, True),
    ],
)
def test_run_is_due_after_growth_or_a_retry_delay(
    outcomes, event_count, new_count, elapsed_minutes, expected
):
    started_at = FINISHED_AT - timedelta(minutes=2)
    runs = [TrainingRun(1, "schedule", each, started_at, FINISHED_AT, None, event_count) for each in outcomes]
    now = FINISHED_AT + timedelta(minutes=elapsed_minutes)
    assert is_run_due(TrainingState(runs, arrival_count=7), 7 + new_count, now) is expected
