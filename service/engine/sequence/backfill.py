"""Gives a model version its start in the sequence, and counts the stored choices that its file lacks."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched
from math import inf

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64

from explorank.data.choice_sequence import ChoiceCollector, get_snapshot_time
from explorank.data.history import decode_choices
from explorank.data.records import CheckpointKey, Event, ModelVersion
from explorank.data.times import get_current_time
from explorank.models.defaults import complete
from explorank.models.population import TRANSITION_WINDOW, PopulationStatistics
from explorank.models.predictor import Predictor
from explorank.service.engine.sequence.positions import hold_sequence, try_read_at_position
from explorank.service.engine.threads import run_in_thread
from explorank.service.stores.interface import Store
from explorank.service.stores.log_snapshot import iter_history_pages, iter_short_logs

_MAX_REQUEST_EVENTS = 300_000  # a larger store is read by a job
_MAX_COUNTED_CHOICES = 2_000_000  # the latest; earlier ones have decayed
_MAX_COLLECTED_CHOICES = 3_000_000
_USER_BATCH_SIZE = 200


def copy_sequence_start(record: ModelVersion, source: ModelVersion) -> ModelVersion:
    """Return `record` with the statistics of `source`, which has the same `population`."""
    return replace(
        record,
        statistics_id=source.statistics_id,
        sequence_start=source.sequence_start,
        counted_until=source.counted_until,
        counted_at=source.counted_at,
        needs_backfill=source.needs_backfill,
    )


@contextmanager
def assign_sequence_start(
    store: Store, record: ModelVersion, sequence_start: int | None = None, *, is_request: bool = True
) -> Iterator[ModelVersion]:
    """Yield `record` with its start in the sequence. Store it inside the block.

    With `sequence_start`, the file counts exactly the choices up to that position. Otherwise it counts those
    up to its `until`, and the later ones in the users' logs become the version's first checkpoint. The result
    has `needs_backfill` if an import prevents that, or if `is_request` and the store is large.
    """
    snapshot = run_in_thread(
        "population" in record.values, lambda: Predictor(complete(record.values)).population
    )
    if snapshot is None or not record.file:
        yield replace(record, statistics_id="", sequence_start=0, counted_until=None, needs_backfill=False)
        return
    record = replace(record, counted_at=get_current_time())
    if sequence_start is not None:
        record = replace(record, sequence_start=sequence_start, counted_until=None, needs_backfill=False)
        yield _assign_statistics_id(record)
        return
    with hold_sequence(store) as head:
        counted_until = get_snapshot_time(record.values.get("population"))
        record = replace(record, sequence_start=head, counted_until=counted_until, needs_backfill=False)
        if next(store.scan_users(), None) is None:
            yield _assign_statistics_id(record)
        else:
            yield _backfill_statistics(store, record, snapshot, is_request=is_request)


def _backfill_statistics(
    store: Store, record: ModelVersion, snapshot: PopulationStatistics, *, is_request: bool
) -> ModelVersion:
    collect = partial(_collect_choices, store, after_time=record.counted_until, is_request=is_request)
    read = try_read_at_position(store, collect)
    if read is None or (collector := read.result) is None:
        return _assign_statistics_id(replace(record, needs_backfill=True))
    position = read.position
    record = replace(record, sequence_start=position)
    if not len(collector):
        return _assign_statistics_id(record)

    def build_checkpoint() -> bytes:
        choices = collector.sort_choices()[-_MAX_COUNTED_CHOICES:]
        choices = choices[~collector.find_streamed(read.streamed)[choices]]
        return collector.apply_choices(snapshot, choices).to_checkpoint()

    checkpoint = run_in_thread(True, build_checkpoint)
    record = _assign_statistics_id(record, checkpoint)
    store.write_checkpoint(CheckpointKey(record.statistics_id, position), checkpoint)
    return record


def _collect_choices(
    store: Store, cutoff_time: int, *, after_time: int | None, is_request: bool
) -> ChoiceCollector | None:
    """Return all users' latest choices after `after_time`, or None if a request would read too many."""
    collector = ChoiceCollector()
    event_count = 0
    min_time = -inf if after_time is None else after_time + 1
    for page in store.scan_users():
        for user_ids in batched(page, _USER_BATCH_SIZE, strict=False):
            for user_id, records in zip(user_ids, iter_short_logs(store, user_ids), strict=True):
                pages: Iterable[tuple[list[Event], int]]
                if records is not None:
                    pages = [(decode_choices(records), 0)]
                    event_count += len(records)
                elif is_request and store.read_log_pages([user_id], _MAX_REQUEST_EVENTS - event_count, 1)[0]:
                    return None
                else:
                    pages = iter_history_pages(store, user_id, TRANSITION_WINDOW)
                for history, start in pages:
                    if records is None:
                        event_count += len(history) - start
                    if is_request and event_count > _MAX_REQUEST_EVENTS:
                        return None
                    read_time = get_current_time()
                    indices = [
                        index
                        for index, choice in enumerate(history[start:], start)
                        if choice.time >= min_time and not cutoff_time < choice.time <= read_time
                    ]
                    collector.add_choices(history, indices)
                    if len(collector) > _MAX_COLLECTED_CHOICES:
                        min_time = collector.keep_latest(_MAX_COUNTED_CHOICES)
            time.sleep(0.001)  # yields to requests
    return collector


def _assign_statistics_id(record: ModelVersion, checkpoint: bytes = b"") -> ModelVersion:
    """Versions with equal statistics at every position share an id, and therefore their checkpoints."""
    inputs = record.values.get("population"), record.sequence_start, record.counted_until, checkpoint
    return replace(record, statistics_id=xxh3_64(msgspec.msgpack.encode(inputs)).hexdigest())
