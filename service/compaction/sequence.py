"""Removes the entries and checkpoints of the choice sequence that no current model or decision needs."""

import time
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import batched

from explorank.data.choice_sequence import iter_entry_pages
from explorank.data.records import CheckpointKey, ModelVersion, decode_decision
from explorank.service.compaction.version_index import VersionIndex
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.sequence.cache import create_loader
from explorank.service.engine.threads import run_in_thread
from explorank.service.stores.interface import Store

_USER_BATCH_SIZE = 200


def compact_sequence(store: Store, index: VersionIndex, last_position: int) -> int:
    """Compact up to `last_position`, read before the announcement. Return the bytes of entries removed.

    Each current model gets a checkpoint there. A decision keeps the latest checkpoint before it, and the
    entries from there. A rollback needs neither, because it reads the users' logs.
    """
    if not last_position:
        return 0
    for entries in index.values():
        latest = entries[-1] if entries else None
        if latest and latest.model and latest.model.statistics_id:
            _write_checkpoint(store, latest.version, CheckpointKey(latest.model.statistics_id, last_position))

    records = {
        (entry.model.name, entry.model.version): entry.model
        for entries in index.values()
        for entry in entries
        if entry.model and entry.model.statistics_id
    }
    checkpoints = store.list_checkpoints()
    needed_ranges = _find_decision_ranges(store, records, checkpoints)
    byte_count = 0
    position = 0
    for start, end in sorted(
        [(key.position, end) for key, end in needed_ranges.items()] + [(last_position, 0)]
    ):
        for page in iter_entry_pages(store, position, min(start, last_position)):
            store.delete_from_sequence(page[0].position, page[-1].position)
            byte_count += sum(len(entry.body) for entry in page)
            time.sleep(0.001)  # lets requests take SQLite's write lock
        position = max(position, end)
    for key in checkpoints:
        if key.position < last_position and key not in needed_ranges:
            store.write_checkpoint(key, b"")
    return byte_count


def _write_checkpoint(store: Store, document_version: int, key: CheckpointKey) -> None:
    (document,) = store.read_documents([document_version])
    if document and key not in store.list_checkpoints():
        active_model = ActiveModel.from_document(store, document)
        if active_model.record.sequence_start < key.position:
            state = create_loader(store, active_model).load_statistics(key.position)
            store.write_checkpoint(key, run_in_thread(True, state.statistics.to_checkpoint))


def _find_decision_ranges(
    store: Store, records: Mapping[tuple[str, int], ModelVersion], checkpoints: list[CheckpointKey]
) -> dict[CheckpointKey, int]:
    """Return the last decision's position for each checkpoint or `sequence_start` that decisions use."""
    starts = {record.statistics_id: [record.sequence_start] for record in records.values()}
    for key in sorted(checkpoints):
        if key.statistics_id in starts and not key.is_temporary:
            starts[key.statistics_id].append(key.position)
    ranges: dict[CheckpointKey, int] = {}
    for decision in map(decode_decision, _iter_decision_records(store) if records else ()):
        if record := records.get((decision.model, decision.model_version)):
            positions = starts[record.statistics_id]
            start = positions[bisect_right(positions, decision.sequence_position, 1) - 1]
            key = CheckpointKey(record.statistics_id, start)
            ranges[key] = max(ranges.get(key, 0), decision.sequence_position)
    return ranges


def _iter_decision_records(store: Store) -> Iterator[bytes]:
    for page in store.scan_users(with_decisions=True):
        for user_ids in batched(page, _USER_BATCH_SIZE, strict=False):
            for records in store.read_decisions(user_ids):
                yield from records
            time.sleep(0.001)  # yields to the lease renewal and the other jobs
