"""Protects a write from a compaction that began after the writer read the versions that it refers to.

A compaction is announced before it scans the users, and a writer looks for an announcement after its write.
Either the scan therefore finds the write, or the writer finds the announcement, however long either pauses.
"""

from collections.abc import Iterable

from explorank.data.catalogue import Catalogue
from explorank.data.records import COMPACTION_DOCUMENT, ITEM_PREFIX, Document, Event, encode_record
from explorank.data.times import get_current_time
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.stores.interface import Store


def get_compaction_head(shared_state: SharedStateCache) -> int:
    """Return the store's head at the start of the latest compaction, which identifies it, or 0."""
    return int(shared_state.values.get(COMPACTION_DOCUMENT, {}).get("head", 0))


class VersionGuard:
    """Create it before reading any item or model version, and call one method after the write."""

    def __init__(self, store: Store, shared_state: SharedStateCache) -> None:
        self._store = store
        self._shared_state = shared_state
        self._compaction_head = get_compaction_head(shared_state)
        self._catalogue_version = shared_state.catalogue_version

    def is_decision_safe(self, active_model: ActiveModel) -> bool:
        """Return False if a compaction may remove a version from which a stored decision was computed."""
        shared_state = self._shared_state
        return not self._has_compaction_started() or (
            shared_state.catalogue_version == self._catalogue_version
            and not active_model.record.statistics_id  # its position in the choice sequence may be removed
            and shared_state.models.get(active_model.record.name) is active_model
        )

    def protect_events(self, events: Iterable[Event], catalogue: Catalogue) -> None:
        """Ensure that the store keeps the item versions of stored `events`, which came from `catalogue`."""
        if not self._has_compaction_started():
            return
        current_catalogue = self._shared_state.catalogue
        versions = sorted(
            {
                event.item_version
                for event in events
                if event.item_version not in (0, current_catalogue.get_version(event.item_id))
            }
        )
        if not versions:
            return
        self._restart_compaction()
        documents = self._store.read_documents(versions)
        removed = [version for version, document in zip(versions, documents, strict=True) if not document]
        if removed:
            self._store.rewrite_documents(
                [
                    Document(ITEM_PREFIX + item.item_id, encode_record(item), get_current_time(), version)
                    for item, version in zip(catalogue.get_items(removed), removed, strict=True)
                    if item.item_id  # this worker may never have loaded a deleted item's last version
                ]
            )

    def _has_compaction_started(self) -> bool:
        self._shared_state.refresh_state()
        return get_compaction_head(self._shared_state) != self._compaction_head

    def _restart_compaction(self) -> None:
        """Change the announcement, so that a running compaction scans again before it removes more."""
        shared_state = self._shared_state
        while announcement := shared_state.values.get(COMPACTION_DOCUMENT):
            changed = announcement | {"restart_count": announcement["restart_count"] + 1}
            expected_version = shared_state.value_versions[COMPACTION_DOCUMENT]
            if shared_state.publish_value(COMPACTION_DOCUMENT, changed, expected_version):
                return
