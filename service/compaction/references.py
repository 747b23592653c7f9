"""Finds the document versions that events and decisions refer to, by reading every user."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import batched
from operator import attrgetter

from explorank.data.decisions import unpack_versions
from explorank.data.records import ITEM_PREFIX, decode_decision, decode_events
from explorank.service.compaction.version_index import VersionIndex
from explorank.service.stores.interface import Store
from explorank.service.stores.scans import LOG_PAGE_SIZE, iter_log_pages

_USER_BATCH_SIZE = 200


def find_referenced_versions(store: Store, index: VersionIndex) -> set[int]:
    """Return the versions that a ranking or a replay may read. The scan is complete, or it raises."""
    collector = _ReferenceCollector(index)
    for page in store.scan_users(with_decisions=True):
        for user_ids in batched(page, _USER_BATCH_SIZE, strict=False):
            first_pages = store.read_log_pages(user_ids, 0, LOG_PAGE_SIZE)
            decisions = store.read_decisions(user_ids)
            for user_id, first_page, decision_records in zip(user_ids, first_pages, decisions, strict=True):
                collector.add_user(iter_log_pages(store, user_id, first_page), decision_records)
            time.sleep(0.001)  # yields to the lease renewal and the other jobs
    return collector.versions


class _ReferenceCollector:
    def __init__(self, index: VersionIndex) -> None:
        self.versions: set[int] = set()
        self._index = index
        self._model_documents = {
            (entry.model.name, entry.model.version): entry.version
            for entries in index.values()
            for entry in entries
            if entry.model
        }
        self._items_with_changed_feature_set = {
            name.removeprefix(ITEM_PREFIX)
            for name, entries in index.items()
            if len({entry.feature_set_hash for entry in entries if not entry.is_deletion}) > 1
        }

    def add_user(self, log_pages: Iterable[Sequence[bytes]], decision_records: Sequence[bytes]) -> None:
        # A replay fills the features that an event lacks from the item's version at the time of the decision.
        filled_item_ids = set()
        for records in log_pages:
            for event in decode_events(records):
                if event.item_id:  # an amendment's `item_version` is a position in the log
                    self.versions.add(event.item_version)
                    if not event.item_version or event.item_id in self._items_with_changed_feature_set:
                        filled_item_ids.add(event.item_id)

        catalogue_versions = set()
        for decision in map(decode_decision, decision_records):
            self.versions.update(unpack_versions(decision.candidates).tolist())
            self.versions.add(self._model_documents.get((decision.model, decision.model_version), 0))
            catalogue_versions.add(decision.catalogue_version)

        for item_id in filled_item_ids:
            entries = self._index.get(ITEM_PREFIX + item_id, [])
            for catalogue_version in catalogue_versions if len(entries) > 1 else ():
                if count := bisect_right(entries, catalogue_version, key=attrgetter("version")):
                    self.versions.add(entries[count - 1].version)
