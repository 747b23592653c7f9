"""Restores an export into a store that holds no other data. Every step is idempotent."""

from array import array
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched
from pathlib import Path

import numpy as np

from explorank.data.choice_sequence import ENTRY_PAGE_SIZE
from explorank.data.decisions import pack_versions, unpack_versions
from explorank.data.diagnostics import Diagnostic
from explorank.data.export.reader import ExportedDecision, ExportReader
from explorank.data.export.tables import DECISIONS, ENTRIES, ITEMS, SETTINGS
from explorank.data.progress import Progress, ignore_progress
from explorank.data.records import (
    AMENDMENT,
    ITEM_PREFIX,
    MODEL_PREFIX,
    Document,
    Event,
    SequenceEntry,
    decode_model,
    encode_record,
)
from explorank.models.errors import InputError
from explorank.service.engine.features import list_registered_features, register_features
from explorank.service.engine.items import propagate_catalogue_change
from explorank.service.engine.service import Service
from explorank.service.engine.version_holds import hold_versions
from explorank.service.stores.interface import DecisionRecord, Store
from explorank.service.stores.scans import iter_documents
from explorank.service.transfer.bulk_append import append_logs

_BATCH_SIZE = 1000  # documents or decisions


@dataclass(frozen=True)
class ModelNotInExport(Diagnostic):
    """A model that the store had before the restore."""

    model_name: str

    def __str__(self) -> str:
        return f"The model {self.model_name!r} is not in the export, and is kept."


@dataclass(frozen=True)
class RestoreSummary:
    """What the store now holds of an export."""

    item_version_count: int
    entry_count: int
    new_entry_count: int
    decision_count: int
    warnings: list[Diagnostic]


def restore_export(
    service: Service, export_directory: Path, progress: Progress = ignore_progress
) -> RestoreSummary:
    """Stores the export's documents in version order, then its decisions, then its users' logs."""
    reader = ExportReader(export_directory)
    reader.verify_checksums()
    with hold_versions(service.store, progress) as tracked_progress:
        return _restore_records(service, reader, tracked_progress)


def _restore_records(service: Service, reader: ExportReader, progress: Progress) -> RestoreSummary:
    store = service.store
    restorer = _Restorer(store, reader)
    with progress(
        "Restoring items and models", reader.count_rows(ITEMS) + reader.count_rows(SETTINGS)
    ) as advance:
        restorer.restore_documents(advance)
    with progress("Restoring decisions", reader.count_rows(DECISIONS)) as advance:
        for batch in batched(reader.iter_decisions(), _BATCH_SIZE, strict=False):
            store.add_decisions([*map(restorer.remap_decision, batch)])
            advance(len(batch))
    with progress("Restoring users", reader.count_rows(ENTRIES)) as advance:
        new_entry_count = sum(1 for _ in append_logs(store, restorer.iter_remapped_logs(advance)))
    for exposures in batched(reader.iter_exposures(), _BATCH_SIZE, strict=False):
        # Only the missing ones are added, so that a second restore does not double the counts.
        stored = {each[:2] for each in store.read_exposures([each.user_id for each in exposures])}
        store.add_exposures([each for each in exposures if each[:2] not in stored], b"restore")
    store.increment_rating_count(max(reader.manifest.rating_count - store.increment_rating_count(0), 0))

    shared_state = service.get_shared_state()
    shared_state.refresh_state(force=True)
    kept_models = [
        model
        for name, model in shared_state.models.items()
        if MODEL_PREFIX + name not in restorer.setting_names
    ]
    if kept_models:
        register_features(
            shared_state, [name for model in kept_models for name in list_registered_features(model.record)]
        )
        propagate_catalogue_change(service, shared_state)
    shared_state.wait_for_lease()
    return RestoreSummary(
        item_version_count=reader.count_rows(ITEMS),
        entry_count=reader.count_rows(ENTRIES),
        new_entry_count=new_entry_count,
        decision_count=reader.count_rows(DECISIONS),
        warnings=[
            ModelNotInExport(model.record.name) for model in kept_models if not model.record.is_automatic
        ],
    )


def _restore_sequence(store: Store, reader: ExportReader) -> None:
    """Positions stay as they are. The head is raised last, so that a running worker skips no entry."""
    entries = []
    for part in reader.iter_sequence():
        if isinstance(part, SequenceEntry):
            entries.append(part)
        else:
            store.write_checkpoint(*part)
        if len(entries) == ENTRY_PAGE_SIZE:
            store.restore_sequence(entries, 0)
            entries.clear()
    store.restore_sequence(entries, reader.manifest.sequence_head)


class _Restorer:
    """Stores an export's documents, and maps their versions to the store's in the records that cite them.

    The versions differ if a service has started on the store, because it stores its built-in models, and if
    compaction has left gaps in the export's versions.
    """

    def __init__(self, store: Store, reader: ExportReader) -> None:
        self.setting_names: set[str] = set()  # of the export's documents other than items
        self._store = store
        self._reader = reader
        self._export_versions = array("q", [0])  # ascending
        self._store_versions = array("q", [0])  # of each of `_export_versions`
        self._item_versions = array("q", [0])  # the export's, ascending
        self._latest_model_versions: dict[str, int] = {}  # the export's, by document name
        self._new_setting_names: set[str] = set()  # of which this restore has stored a version
        self._pending_documents: list[Document] = []
        self._is_store_validated = False
        self._restore_sequence_once = cache(partial(_restore_sequence, store, reader))
        self._versions_by_time: dict[tuple[str, int, int], deque[int]] = defaultdict(deque)
        self._versions_by_body: dict[tuple[str, int], int] = {}  # by (name, hash of the body)
        for document in iter_documents(store, 0):
            name, body, _, version = document
            self._versions_by_time[_identify_document(document)].append(version)
            if not name.startswith(ITEM_PREFIX):
                self._versions_by_body.setdefault((name, hash(body)), version)

    def restore_documents(self, advance: Callable[[int], None]) -> None:
        """Stores the choice sequence and the documents that the store lacks. Call it first."""
        for document in self._reader.iter_documents():
            is_model = document.name.startswith(MODEL_PREFIX)
            if is_model or len(self._pending_documents) >= _BATCH_SIZE:
                self._flush_documents()  # a model refers to earlier versions
            if is_model:
                document = document._replace(body=self._remap_model(document))
            elif document.name.startswith(ITEM_PREFIX):
                self._item_versions.append(document.version)
            self._export_versions.append(document.version)
            self._store_versions.append(self._find_stored_version(document))
            if not self._store_versions[-1]:
                self._validate_store_is_unused()
                self._pending_documents.append(document)
                if not document.name.startswith(ITEM_PREFIX):
                    self._new_setting_names.add(document.name)
            advance(1)
        self._flush_documents()
        self._restore_sequence_once()

    def remap_decision(self, exported: ExportedDecision) -> DecisionRecord:
        """Encodes a decision with the store's versions."""
        user_id, decision, cited = exported
        candidates = map(self._remap_version, unpack_versions(decision.candidates).tolist())
        decision.candidates = pack_versions(np.fromiter(candidates, np.int64))
        decision.catalogue_version = self._remap_catalogue_version(decision.catalogue_version)
        return DecisionRecord(user_id, decision.time, encode_record(decision), cited)

    def iter_remapped_logs(self, advance: Callable[[int], None]) -> Iterator[tuple[str, list[Event]]]:
        """Yields each user's id and events, with the store's item versions."""
        remap_version = cache(self._remap_version)
        for user_id, events in self._reader.iter_log_parts():
            for event in events:
                if not event.key[0] & AMENDMENT:  # an amendment's `item_version` is a position in the log
                    event.item_version = remap_version(event.item_version)
            advance(len(events))
            yield user_id, events

    def _remap_version(self, version: int) -> int:
        index = bisect_right(self._export_versions, version) - 1
        return self._store_versions[index] if self._export_versions[index] == version else 0

    def _remap_catalogue_version(self, version: int) -> int:
        """Maps the latest item version up to `version`, which compaction may have removed."""
        return self._remap_version(self._item_versions[bisect_right(self._item_versions, version) - 1])

    def _remap_model(self, document: Document) -> bytes:
        model = decode_model(document.body)
        # A compaction during the export may have removed the version that `previous` names.
        model.previous = self._remap_version(self._latest_model_versions.get(document.name, 0))
        self._latest_model_versions[document.name] = document.version
        model.catalogue_version = self._remap_catalogue_version(model.catalogue_version)
        model.builds_on = tuple(map(self._remap_version, model.builds_on))
        return encode_record(model)

    def _find_stored_version(self, document: Document) -> int:
        """Returns the version under which an earlier restore or the service stored `document`, or 0."""
        name = document.name
        is_first_version = name not in self.setting_names
        if not name.startswith(ITEM_PREFIX):
            self.setting_names.add(name)
        if name in self._new_setting_names:
            return 0  # an earlier version was stored just now, and must not become the latest
        if versions := self._versions_by_time.get(_identify_document(document)):
            return versions.popleft()
        return self._versions_by_body.get((name, hash(document.body)), 0) if is_first_version else 0

    def _validate_store_is_unused(self) -> None:
        if self._is_store_validated:
            return
        has_other_items = any(
            versions and name.startswith(ITEM_PREFIX)
            for (name, *_), versions in self._versions_by_time.items()
        )
        if has_other_items or next(self._store.scan_users(with_decisions=True), None):
            events_path = self._reader.directory / "events.parquet"
            items_path = self._reader.directory / "items.parquet"
            raise InputError(
                "the store already holds other data; restore into an empty one, or add only the ratings and "
                f"items with `explorank import {events_path} --items {items_path}`"
            )
        self._is_store_validated = True
        self._restore_sequence_once()  # before any model, which a running worker loads at once

    def _flush_documents(self) -> None:
        versions = self._store.put_documents(self._pending_documents) if self._pending_documents else None
        for document, version in zip(self._pending_documents, versions or (), strict=True):
            self._store_versions[bisect_right(self._export_versions, document.version) - 1] = version
        self._pending_documents.clear()


def _identify_document(document: Document) -> tuple[str, int, int]:
    """An item's key includes its body, because compaction may give a version the time of an earlier one."""
    is_item = document.name.startswith(ITEM_PREFIX)
    return document.name, document.time, hash(document.body) if is_item else 0
