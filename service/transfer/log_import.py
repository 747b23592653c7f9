"""Imports a catalogue and an event log. Validation precedes the first write, and each step is idempotent."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np

from explorank.data.diagnostics import CountedDiagnostic, Diagnostic
from explorank.data.logs.disk_log import read_disk_log
from explorank.data.logs.encoding import Encoding
from explorank.data.logs.identifiers import describe_float_id, find_float_id, reject_float_ids
from explorank.data.logs.reader import find_files, read_items_as_log
from explorank.data.logs.sources import Source
from explorank.data.logs.table import SourceTable
from explorank.data.progress import Progress, ignore_progress
from explorank.data.records import (
    RATING_RANGE_DOCUMENT,
    RATINGS_DOCUMENT,
    TEXT_MODEL_DOCUMENT,
)
from explorank.data.times import get_current_time
from explorank.models.arrays import Mask
from explorank.models.defaults import RatingSummary
from explorank.models.errors import ExplorankError, InputError
from explorank.models.fields import MAX_MAGNITUDE
from explorank.models.labels import CATEGORY_LABEL, parse_label_feature
from explorank.service.engine.features import register_features, register_label_names
from explorank.service.engine.items import propagate_catalogue_change
from explorank.service.engine.registry import install_models, rederive_models
from explorank.service.engine.service import Service
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.statistics import update_rating_summary
from explorank.service.engine.version_holds import hold_versions
from explorank.service.transfer.event_import import EventBuilder
from explorank.service.transfer.event_table import EventTable
from explorank.service.transfer.event_writer import EventWriter
from explorank.service.transfer.import_columns import ItemColumns
from explorank.service.transfer.item_import import (
    add_stored_embeddings,
    build_timelines,
    find_feature_columns,
    find_stored_labels,
    store_items,
)
from explorank.service.transfer.sequence_import import ImportedChoices
from explorank.service.transfer.signal_import import (
    encode_user_table,
    store_feature_changes,
    store_user_table,
)


class FutureItemRows(CountedDiagnostic):
    def __str__(self) -> str:
        return f"{self.count:,} rows of the items are not valid yet; import the file again when they are."


class UnavailableItems(CountedDiagnostic):
    def __str__(self) -> str:
        return (
            f"{self.count:,} items are not available now, or are not in the catalogue; their ratings count."
        )


@dataclass(frozen=True)
class ConflictingEvents(CountedDiagnostic):
    first_row: int  # among the file's data rows, from 1
    user_id: str

    def __str__(self) -> str:
        return (
            f"{self.count:,} events are stored with different content or were deleted, and were skipped; "
            f"the first is data row {self.first_row}, of user {self.user_id!r}. "
            "Correct a rating with PATCH /v1/ratings, or give a new event its own event_id."
        )


@dataclass
class ImportSummary:
    """The result of an import."""

    item_count: int  # in the file
    item_version_count: int  # stored: new items, changes and removals
    available_item_count: int  # in the whole catalogue afterwards
    feature_names: Sequence[str] = ()
    user_count: int = 0
    new_event_count: int = 0
    late_rating_count: int = 0  # ratings of stored choices that had none
    repeat_count: int = 0
    conflict_count: int = 0  # events whose id is stored with different content or was deleted
    changed_user_count: int = 0  # users whose features in the table of users differed from the stored ones
    warnings: list[Diagnostic] = field(default_factory=list)


def import_log(
    service: Service,
    events: Source | None,
    items: Source | None = None,
    users: Source | None = None,
    *,
    rating_range: tuple[float, float] | None = None,
    progress: Progress = ignore_progress,
    **reader_options: Any,
) -> ImportSummary:
    """Stores the items and events that the store lacks, and updates the models derived from them.

    The three sources, of which one is required, and `reader_options` are as for `read_log`.
    """
    if rating_range and not -MAX_MAGNITUDE <= rating_range[0] < rating_range[1] <= MAX_MAGNITUDE:
        raise InputError(
            f"expected the lowest rating, then the highest, got {rating_range[0]:g} and {rating_range[1]:g}",
            "--rating-range",
        )
    user_features = {}
    if users is not None:
        table_options: dict[str, Any] = {name: reader_options.get(name) for name in ("columns", "spelling")}
        file_format = reader_options.get("users_format")
        table = SourceTable(users, ["user_id"], label="users", file_format=file_format, **table_options)
        user_features = encode_user_table(table)
    if events is not None:
        events, items = find_files(events, items)
    elif items is None:
        available_count = len(service.get_shared_state().catalogue)
        changed_count = store_user_table(service.store, user_features)
        return ImportSummary(0, 0, available_count, changed_user_count=changed_count)
    shared_state = service.get_shared_state()
    reader_options |= {
        "items": items,
        "optional_features": list(shared_state.feature_columns),
        "encoding": replace(
            reader_options.get("encoding") or Encoding(), stored_labels=find_stored_labels(shared_state)
        ),
        # A declared range settles whether 0 is a rating. `_validate_ratings` applies it.
        "rating_range": (-inf, inf) if _find_declared_range(shared_state, rating_range) else None,
    }
    choices = ImportedChoices(service.store)
    with ExitStack() as stack:
        event_table = None
        if events is None:
            log = read_items_as_log(**reader_options)
        else:
            temp_directory = Path(stack.enter_context(TemporaryDirectory(prefix="explorank-import-")))
            stack.enter_context(_report_spill_errors(temp_directory))
            disk_log = read_disk_log(events, temp_directory=temp_directory, **reader_options)
            stack.callback(disk_log.database.close)
            log = disk_log.outline
        item_columns = ItemColumns(
            log, has_items_file=items is not None, has_all_strings=reader_options.get("features") is None
        )
        if events is not None:
            event_table = EventTable(disk_log)
            if users is not None:
                _, user_ids = table.read_labels("user_id")
                known_ids = event_table.find_similar_users(user_ids)
                reject_float_ids(table, "user_id", user_ids, known_ids=known_ids, label="the events")
        summary = _store_columns(
            service,
            item_columns,
            event_table,
            choices=choices,
            rating_range=rating_range,
            progress=stack.enter_context(hold_versions(service.store, progress)),
        )
    summary.changed_user_count = store_user_table(service.store, user_features)
    choices.recount_models(service.get_shared_state())
    return summary


@contextmanager
def _report_spill_errors(temp_directory: Path) -> Iterator[None]:
    try:
        yield
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise ExplorankError(
            f"cannot sort the events in {temp_directory.parent}: {str(error).splitlines()[0]}; "
            "set TMPDIR to a directory with more free space"
        ) from None


def _store_columns(
    service: Service,
    items: ItemColumns,
    events: EventTable | None,
    *,
    choices: ImportedChoices,
    rating_range: tuple[float, float] | None,
    progress: Progress,
) -> ImportSummary:
    shared_state = service.get_shared_state()
    store = service.store
    feature_names = [*items.feature_names, *items.labels]
    if TEXT_MODEL_DOCUMENT in shared_state.values:
        add_stored_embeddings(shared_state, items)
    _validate_features(shared_state, items)
    if not items.listed.any() and (pair := find_float_id(items.item_id, shared_state.catalogue)):
        raise InputError(f"the item {describe_float_id(*pair, 'the catalogue')}")
    selected_rows = items.listed
    if events:
        if not selected_rows.any():  # there is no items file
            selected_rows = _select_id_only_items(shared_state, items, events)
        _validate_ratings(shared_state, events, rating_range)
    timelines = build_timelines(items, selected_rows)

    register_features(shared_state, items.feature_names)
    register_label_names(shared_state, [*items.labels, *([CATEGORY_LABEL] if items.category.any() else [])])
    install_models(shared_state, replace(service.settings, rating_range=rating_range))
    now = get_current_time()
    with progress("Importing items", len(timelines)) as advance:
        item_versions, stored_count = store_items(
            store,
            items,
            timelines,
            feature_columns=find_feature_columns(shared_state, items),
            default_time=min(now, events.first_time) if events else now,
            advance=advance,
        )
    shared_state.refresh_state(force=True)
    summary = ImportSummary(
        item_count=len(timelines),
        item_version_count=stored_count,
        available_item_count=len(shared_state.catalogue),
        feature_names=feature_names,
        warnings=[
            *items.warnings,
            *(events.warnings if events else ()),
            *_collect_item_warnings(shared_state, items),
        ],
    )
    propagate_catalogue_change(service, shared_state)
    if events:
        builder = EventBuilder(shared_state, items=items, item_versions=item_versions)
        writer = EventWriter(store, events, builder=builder, choices=choices)
        with progress("Importing events", events.event_count) as advance:
            writer.store_events(advance)
        _add_event_counts(summary, writer, events.event_count)
        store_feature_changes(store, events.iter_user_features())
        choices.append_choices()
        _update_rating_scale(service, shared_state, events)
        propagate_catalogue_change(service, shared_state)
    return summary


def _validate_features(shared_state: SharedStateCache, items: ItemColumns) -> None:
    feature_names = set(items.feature_names)
    required_names = shared_state.get_schema_model().model.required_features
    missing = [name for name in required_names if name not in feature_names and not parse_label_feature(name)]
    if missing and items.listed.any():
        hint = "pass --text" if missing[0].startswith("text:") else "add that column"
        raise InputError(
            f"the items lack the feature {missing[0]!r}; {hint}, or store a default model without it"
        )


def _select_id_only_items(shared_state: SharedStateCache, items: ItemColumns, events: EventTable) -> Mask:
    """Selects the chosen items that have no features and are not in the catalogue, to add them."""
    # Without an items file, each item has one row.
    selected = np.zeros(len(items.item_id), bool)
    selected[events.list_chosen_items()] = True
    selected &= ~items.listed & np.isnan(items.features).all(axis=1)
    selected[selected] = shared_state.catalogue.get_versions(items.item_id[selected].tolist()) == 0
    if selected.any() and shared_state.get_schema_model().required_numbers:
        raise InputError(
            f"the item {items.item_id[selected][0]!r} is not in the catalogue "
            f"({selected.sum():,} such items); pass --items, or give their features in the events"
        )
    return selected


def _find_declared_range(
    shared_state: SharedStateCache, rating_range: Sequence[float] | None
) -> Sequence[float] | None:
    model_range = shared_state.get_schema_model().record.file.get("rating_range")
    bounds: Sequence[float] | None = (
        model_range or rating_range or shared_state.values.get(RATING_RANGE_DOCUMENT)
    )
    return bounds


def _validate_ratings(
    shared_state: SharedStateCache, events: EventTable, rating_range: Sequence[float] | None
) -> None:
    """Rejects ratings outside an explicit range. The default range applies only if all ratings are equal."""
    default_model = shared_state.get_schema_model()
    model_range = default_model.record.file.get("rating_range")
    bounds = _find_declared_range(shared_state, rating_range)
    if not bounds and events.ratings.low == events.ratings.high:
        bounds = default_model.model.rating_range
    outside_count, rating = events.find_ratings_outside(*(bounds or (-inf, inf)))
    if bounds and outside_count:
        hint = "change the default model's `rating_range`" if model_range else "pass --rating-range"
        raise InputError(
            f"{outside_count:,} ratings, such as {rating:g}, lie outside {bounds[0]:g} to {bounds[1]:g}; "
            f'correct them, pass --missing-rating {rating:g} if it means "not rated", or {hint}'
        )


def _collect_item_warnings(shared_state: SharedStateCache, items: ItemColumns) -> list[Diagnostic]:
    future_count = int((items.valid_from > get_current_time()).sum())
    unavailable_count = sum(item_id not in shared_state.catalogue for item_id in {*items.item_id.tolist()})
    return [
        warning
        for warning in (FutureItemRows(future_count), UnavailableItems(unavailable_count))
        if warning.count
    ]


def _add_event_counts(summary: ImportSummary, writer: EventWriter, event_count: int) -> None:
    summary.user_count = writer.user_count
    summary.new_event_count = writer.new_event_count
    summary.late_rating_count = writer.late_rating_count
    summary.conflict_count = writer.conflict_count
    summary.repeat_count = (
        event_count - writer.new_event_count - writer.late_rating_count - writer.conflict_count
    )
    if writer.first_conflict:
        row, user_id = writer.first_conflict
        summary.warnings.append(ConflictingEvents(writer.conflict_count, row + 1, user_id))


def _update_rating_scale(service: Service, shared_state: SharedStateCache, events: EventTable) -> None:
    """Derives the models again. Ratings outside the default range replace it, however few they are."""
    update_rating_summary(service, shared_state)
    rating_count, low, high, mean, variance = events.ratings
    bounds = shared_state.get_schema_model().model.rating_range
    if bounds and low != high and (low < bounds[0] or high > bounds[1]):
        rating_summary = asdict(RatingSummary(mean, variance, {}))
        shared_state.publish_value(RATINGS_DOCUMENT, {"count": rating_count, "summary": rating_summary})
        rederive_models(shared_state, from_ratings=True)
