"""Reads the store into an event log, with each item as it was at the time of each choice.

It goes through the log files of an export, without the decisions: a model that ranks the whole catalogue is
fitted to the whole catalogue, and not to the slates that were shown.
"""

import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from explorank.data.choice_sequence import StreamedChoices
from explorank.data.export.event_batch import EventBatch
from explorank.data.export.log_files import FeatureColumnOmitted, ItemVersionIndex, LogFileWriter
from explorank.data.export.parquet import TableWriter, open_database
from explorank.data.export.tables import ENTRIES, ITEMS, build_item_row
from explorank.data.history import list_feature_entries, merge_choices
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.reader import read_log
from explorank.data.records import ITEM_PREFIX, TARGET_EVENT_DOCUMENT, Event, decode_decision, decode_events
from explorank.models.keys import hash_id
from explorank.models.population import TRANSITION_WINDOW, encode_delta
from explorank.service.engine.service import Service
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.stores.interface import Store
from explorank.service.stores.scans import LOG_PAGE_SIZE, iter_documents, iter_log_pages

MAX_EVENTS = 500_000

_MAX_EVENTS_PER_USER = 10_000
_MAX_FEATURE_VALUES = 20_000_000  # of the events, and again of the superseded item versions
_ITEM_ROW_COST = 50  # the memory of an item version without features, in feature values
_USER_BATCH_SIZE = 20
_EVENT_BATCH_SIZE = 10_000
_ITEM_CACHE_SIZE = 20_000


class LogFiles(NamedTuple):
    """A directory with `events.parquet` and `items.parquet`, and how to read them."""

    directory: Path
    features: list[str]
    target_event: str | None


def read_sample(
    service: Service,
    cutoff_time: int,
    *,
    features: Sequence[str],
    temp_directory: Path,
    max_events: int = MAX_EVENTS,
) -> EventLog | None:
    """Read about `max_events` choices at most, up to `cutoff_time` in microseconds, with `features`.

    A large store gives a random sample of its users. Returns None if there is no choice.
    """
    max_events = min(max_events, _MAX_FEATURE_VALUES // max(len(features), 1))
    with tempfile.TemporaryDirectory(dir=temp_directory) as directory:
        files = write_log_files(
            service, cutoff_time, features=features, directory=Path(directory, "log"), max_events=max_events
        )
        if files is None:
            return None
        return replace(read_log(files.directory, features=files.features), target_event=files.target_event)


def write_log_files(
    service: Service,
    cutoff_time: int,
    *,
    features: Sequence[str],
    directory: Path,
    max_events: int = sys.maxsize,
) -> LogFiles | None:
    """Write the choices that `read_sample` describes, by default those of all users. Replaces `directory`."""
    store = service.store
    shared_state = service.get_shared_state()
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    with open_database(directory / "sorting") as database, ThreadPoolExecutor(1) as executor:
        create_table = partial(TableWriter, database, executor, directory)
        items = create_table(ITEMS)
        entries = create_table(ENTRIES)
        versions = ItemVersionIndex()
        _add_item_versions(store, shared_state, table=items, versions=versions)
        writer = LogFileWriter(
            database,
            create_temp_table=create_table,
            versions=versions,
            load_item_version=lru_cache(_ITEM_CACHE_SIZE)(
                lambda version: shared_state.load_item_versions([version])[0]
            ),
        )
        for batch, feature_entries in _iter_choice_batches(store, cutoff_time, max_events):
            writer.add_choices(batch, {}, feature_entries)
            entries.add_table(batch.table)
        if not writer.event_count:
            return None
        warnings = writer.write_files(
            directory,
            feature_names=list(shared_state.feature_columns),
            items=items.finish_table(),
            entries=entries.finish_table(),
            model_features=features,
        )
    omitted = {each.feature_name for each in warnings if isinstance(each, FeatureColumnOmitted)}
    target_event = shared_state.values.get(TARGET_EVENT_DOCUMENT) or None
    return LogFiles(directory, [name for name in features if name not in omitted], target_event)


def exclude_streamed(log: EventLog, streamed: StreamedChoices) -> EventLog:
    """Return `log` with the choices among `streamed` marked as forced, so that a population omits them."""

    def encode_choice(event: int) -> bytes:
        start = event - min(int(log.position[event]), TRANSITION_WINDOW)
        *previous_ids, item_id = log.items.ids[log.item[start : event + 1]]
        return encode_delta(item_id, previous_ids)

    microseconds = np.rint(log.time * 1e6).astype(np.int64)
    return replace(log, forced=log.forced | streamed.find_matches(microseconds, encode_choice))


def _iter_choice_batches(
    store: Store, cutoff_time: int, max_events: int
) -> Iterator[tuple[EventBatch, dict[str, list[Event]]]]:
    """Yield whole users' choices, with their feature entries, until there are `max_events` choices."""
    logs = _iter_logs(store)
    while max_events > 0:
        choices: dict[str, list[Event]] = {}
        feature_entries = {}
        batch_end = max(max_events - _EVENT_BATCH_SIZE, 0)
        for user_id, events in logs:
            choices[user_id] = [choice for choice in merge_choices(events) if choice.time <= cutoff_time]
            _inherit_contexts(store, user_id, choices[user_id])
            feature_entries[user_id] = list_feature_entries(events)
            max_events -= len(choices[user_id])
            if max_events <= batch_end:
                break
        if not choices:
            return
        yield EventBatch.from_logs(list(choices), list(choices.values())), feature_entries


def _inherit_contexts(store: Store, user_id: str, choices: Sequence[Event]) -> None:
    """Give each choice without a context that of the decision that it cites, as an export does."""
    if citing := [choice for choice in choices if choice.decision and not choice.context]:
        decisions = map(decode_decision, store.read_decisions([user_id])[0])
        contexts = {decision.time: decision.context for decision in decisions}
        for choice in citing:
            choice.context = contexts.get(choice.decision)


def _iter_logs(store: Store) -> Iterator[tuple[str, list[Event]]]:
    """Yield each user's latest events. Both stores scan their users in the order of a hash."""
    for page in store.scan_users():
        for user_ids in batched(page, _USER_BATCH_SIZE, strict=False):
            first_pages = store.read_log_pages(user_ids, 0, LOG_PAGE_SIZE)
            for user_id, first_page in zip(user_ids, first_pages, strict=True):
                records = deque(
                    chain.from_iterable(iter_log_pages(store, user_id, first_page)), _MAX_EVENTS_PER_USER
                )
                yield user_id, decode_events(records)


def _add_item_versions(
    store: Store, shared_state: SharedStateCache, *, table: TableWriter, versions: ItemVersionIndex
) -> None:
    """Add the item versions to `table` and `versions`.

    If there are too many, only a random sample of the intermediate ones is added. It does not depend on the
    choices, because a chosen item would otherwise have more recent features than its alternatives.
    """
    max_count = _MAX_FEATURE_VALUES // (_ITEM_ROW_COST + len(shared_state.feature_columns))
    stride = 1
    if store.get_head()[0] > max_count:
        stride += (
            sum(document.name.startswith(ITEM_PREFIX) for document in iter_documents(store, 0)) // max_count
        )
    available_names = set()
    for document in iter_documents(store, 0):
        name = document.name
        if not name.startswith(ITEM_PREFIX):
            continue
        is_current = shared_state.catalogue.get_version(name.removeprefix(ITEM_PREFIX)) == document.version
        is_intermediate = bool(document.body) and name in available_names and not is_current
        if is_intermediate and hash_id(str(document.version)) % stride:
            continue
        if document.body:
            available_names.add(name)
        else:
            available_names.discard(name)
        row = build_item_row(document)
        table.add_rows(row)
        versions.add_row(row)
