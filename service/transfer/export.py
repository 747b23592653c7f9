"""Exports the whole store to a directory, a page of users at a time, while the service may be running."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from itertools import batched, chain, compress, groupby, starmap
from operator import attrgetter
from pathlib import Path

import duckdb
import msgspec
import numpy as np

from explorank.data.decisions import unpack_versions
from explorank.data.diagnostics import Diagnostic
from explorank.data.export.event_batch import EventBatch
from explorank.data.export.log_files import ItemVersionIndex, LogFileWriter
from explorank.data.export.manifest import EXPORT_FORMAT_VERSION, Manifest, compute_checksums, write_manifest
from explorank.data.export.parquet import Row, TableSchema, TableWriter, open_database, read_parts
from explorank.data.export.sequence import SEQUENCE, build_sequence_rows
from explorank.data.export.tables import (
    DECISIONS,
    ENTRIES,
    EXPOSURES,
    ITEMS,
    SETTINGS,
    build_decision_row,
    build_item_row,
    build_setting_row,
)
from explorank.data.history import list_feature_entries
from explorank.data.model_versions import assemble_model_version
from explorank.data.progress import Progress, ignore_progress
from explorank.data.records import (
    AUTO_MODEL_NAME,
    COMPACTION_DOCUMENT,
    COMPACTION_REQUESTS_DOCUMENT,
    DEFAULT_MODEL_NAME,
    EXPERIMENT_RESULTS_DOCUMENT,
    FEATURES_DOCUMENT,
    ITEM_PREFIX,
    MODEL_PREFIX,
    TRAINING_DOCUMENT,
    Decision,
    Document,
    Event,
    Item,
    decode_decision,
    decode_events,
    decode_item,
    decode_model,
    resolve_default_name,
)
from explorank.models.errors import ExplorankError, InputError
from explorank.service.engine.service import Service
from explorank.service.errors import UnavailableError
from explorank.service.stores.log_snapshot import DiskLogSnapshot, iter_short_logs
from explorank.service.stores.scans import iter_documents

_USERS = TableSchema("users", {"user_id": "VARCHAR", "has_decisions": "BOOLEAN"})
_USER_PAGE_SIZE = 200
_BATCH_BYTES = 1 << 20  # of the records that are converted at once
_CHANGE_PAGE_SIZE = 200
_ITEM_CACHE_SIZE = 20_000


@dataclass(frozen=True)
class ExportSummary:
    """What an export contains."""

    user_count: int
    event_count: int
    item_version_count: int
    decision_count: int
    warnings: list[Diagnostic]


def export_store(
    service: Service, output_directory: Path, progress: Progress = ignore_progress
) -> ExportSummary:
    """Exports to a new or empty directory, which is left empty if the export fails."""
    if not service.store.get_head()[0]:
        raise InputError("the store is empty; check --redis-url or --data-dir")
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty; expected a new or empty directory")
    temp_directory = output_directory / "scratch"
    try:
        with open_database(temp_directory / "sorting") as database, ThreadPoolExecutor(1) as executor:
            exporter = _Exporter(
                service,
                database,
                executor=executor,
                directory=output_directory,
                temp_directory=temp_directory,
            )
            return exporter.write_export(progress)
    except BaseException as error:
        for path in output_directory.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if isinstance(error, duckdb.IOException):
            raise ExplorankError(f"cannot write {output_directory}: {str(error).splitlines()[0]}") from None
        raise
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)


class _Exporter:
    def __init__(
        self,
        service: Service,
        database: duckdb.DuckDBPyConnection,
        *,
        executor: Executor,
        directory: Path,
        temp_directory: Path,
    ) -> None:
        self._store = service.store
        self._database = database
        self._directory = directory
        self._temp_directory = temp_directory
        create_table = partial(TableWriter, database, executor)
        self._users = create_table(temp_directory, _USERS)
        self._tables = {
            table: create_table(directory, table)
            for table in (ITEMS, SETTINGS, ENTRIES, DECISIONS, EXPOSURES, SEQUENCE)
        }
        self._versions = ItemVersionIndex()
        self._log_files = LogFileWriter(
            database,
            create_temp_table=partial(create_table, temp_directory),
            versions=self._versions,
            load_item_version=lru_cache(_ITEM_CACHE_SIZE)(self._load_item_version),
        )
        self._pending_logs: dict[str, Sequence[bytes]] = {}
        self._pending_bytes = 0
        self._users_with_decisions: set[str] = set()  # among `_pending_logs`, according to the scan
        self._feature_names: list[str] = []
        # By model name: the bodies of its latest document and of those that it builds on, by version.
        self._model_parts: dict[str, dict[int, bytes]] = {}
        self._model_versions: set[tuple[str, int]] = set()
        self._last_document_version = 0
        self._start_time = datetime.now(UTC)
        self._decision_ttl = timedelta(days=service.settings.store.decision_days)

    def write_export(self, progress: Progress) -> ExportSummary:
        for user_ids, has_decisions in self._store.scan_user_keys():
            self._users.add_table(_USERS.build_table(user_id=user_ids, has_decisions=has_decisions))
        self._users.finish_table()
        self._add_new_documents()
        with self._database.cursor() as cursor:
            # Sorted, so that the same state always gives the same files.
            read_parts(cursor, self._users.parts).create_view("keys")
            cursor.execute(
                "CREATE TEMP TABLE users AS SELECT user_id, bool_or(has_decisions) FROM keys GROUP BY 1"
            )
            ((user_count,),) = cursor.execute("SELECT count(*) FROM users").fetchall()
            cursor.execute("FROM users ORDER BY user_id")
            with progress("Exporting users", user_count) as advance:
                while rows := cursor.fetchmany(_USER_PAGE_SIZE):
                    self._add_users(dict(rows))
                    advance(len(rows))
            cursor.execute("DROP TABLE users")
        self._flush_logs()
        self._add_new_documents()
        while self._has_compaction_started():  # it may have removed a version whose successor is not exported
            self._add_new_documents()
        sequence_head = self._add_sequence()
        relations = {table: writer.finish_table() for table, writer in self._tables.items()}
        model_features = self._write_model_files()
        warnings = self._log_files.write_files(
            self._directory,
            feature_names=self._feature_names,
            items=relations[ITEMS],
            entries=relations[ENTRIES],
            model_features=model_features,
        )
        row_counts = {table.path: writer.row_count for table, writer in self._tables.items()}
        manifest = Manifest(
            format=EXPORT_FORMAT_VERSION,
            exported_at=self._start_time,
            uncited_since=datetime.now(UTC) - self._decision_ttl,
            features=self._feature_names,
            rating_count=self._store.increment_rating_count(0),
            rows=row_counts,
            checksums=compute_checksums(self._directory),
            sequence_head=sequence_head,
        )
        write_manifest(manifest, self._directory)
        return ExportSummary(
            user_count=user_count,
            event_count=self._log_files.event_count,
            item_version_count=row_counts[ITEMS.path],
            decision_count=row_counts[DECISIONS.path],
            warnings=warnings,
        )

    def _add_sequence(self) -> int:
        """Adds the choice sequence, and returns its head. Call it after all decisions and documents."""
        head = self._store.get_sequence_head()
        for row in build_sequence_rows(self._store, head):
            self._tables[SEQUENCE].add_rows(row)
            head = max(head, row.position)
        return head

    def _add_users(self, has_decisions: Mapping[str, bool]) -> None:
        user_ids = list(has_decisions)
        self._users_with_decisions.update(compress(user_ids, has_decisions.values()))
        for user_id, records in zip(user_ids, iter_short_logs(self._store, user_ids), strict=True):
            if records is None:
                self._flush_logs()
                self._add_busy_user(user_id)
                continue
            self._pending_logs[user_id] = records
            byte_count = len(b"".join(records)) + len(user_id)
            if has_decisions[user_id]:  # a decision lists every candidate, so such batches are smaller
                byte_count = 10 * byte_count + _BATCH_BYTES // _USER_PAGE_SIZE
            self._pending_bytes += byte_count
            if self._pending_bytes >= _BATCH_BYTES:
                self._flush_logs()

    def _flush_logs(self) -> None:
        # Logs, then decisions, then documents: each read includes everything that the previous one refers to.
        logs = self._pending_logs
        self._pending_logs = {}
        self._pending_bytes = 0
        batch = _decode_logs(logs)
        # The scan misses a decision that was stored or cited while it ran. A deletion removes a citation.
        citing_users = {
            batch.user_ids[user] for user in batch.list_users((batch.decisions != 0) | ~batch.has_item)
        }
        user_ids = sorted(citing_users | (self._users_with_decisions & logs.keys()))
        self._users_with_decisions -= logs.keys()
        decisions: dict[str, list[Decision]] = {}
        for page in batched(user_ids, _USER_PAGE_SIZE, strict=False):
            decisions |= self._read_decisions(page)
        self._add_new_documents()
        grown_users = {
            user_id
            for user_id, user_decisions in decisions.items()
            if any(decision.user_version > len(logs[user_id]) for decision in user_decisions)
        }
        for has_grown, group in groupby(logs, grown_users.__contains__):
            if has_grown:
                for user_id in group:
                    self._add_busy_user(user_id)
            else:
                part = _decode_logs({user_id: logs[user_id] for user_id in group}) if grown_users else batch
                self._add_logs(part, {each: decisions[each] for each in part.user_ids if each in decisions})

    def _add_logs(self, batch: EventBatch, decisions: Mapping[str, list[Decision]]) -> None:
        self._add_entries(batch)
        (rows,) = batch.decisions.nonzero()
        citing_ids = [batch.user_ids[user] for user in batch.user[rows].tolist()]
        cited_keys = set(zip(citing_ids, batch.decisions[rows].tolist(), strict=True))
        decision_rows = self._add_decisions(decisions, cited_keys)
        self._log_files.add_choices(batch.merge_events(), decision_rows, batch.list_feature_entries())

    def _add_busy_user(self, user_id: str) -> None:
        """Adds a user whose log is very long, or has grown since it was read."""
        self._users_with_decisions.discard(user_id)
        with closing(DiskLogSnapshot(self._store, user_id, self._temp_directory / "log.sqlite")) as log:
            log.update_copy()
            decisions = self._read_decisions([user_id])
            if any(decision.user_version > len(log) for decision in decisions[user_id]):
                log.update_copy()
            self._add_new_documents()
            stored_times = {decision.time for decision in decisions[user_id]}
            cited_times: set[int] = set()
            feature_entries: list[Event] = []
            position = 1
            for events in log.iter_event_pages():
                batch = EventBatch([user_id], [len(events)], events, position)
                self._add_entries(batch)
                cited_times |= stored_times.intersection(batch.decisions.tolist())
                feature_entries += batch.list_feature_entries().get(user_id, ())
                position += len(events)
            decision_rows = self._add_decisions(decisions, {(user_id, time) for time in cited_times})
            entries = {user_id: list_feature_entries(feature_entries)}
            for choices in log.iter_choice_pages():
                self._log_files.add_choices(
                    EventBatch.from_logs([user_id], [choices]), decision_rows, entries
                )

    def _read_decisions(self, user_ids: Sequence[str]) -> dict[str, list[Decision]]:
        records = self._store.read_decisions(user_ids)
        return {
            user_id: [*map(decode_decision, encoded)]
            for user_id, encoded in zip(user_ids, records, strict=True)
        }

    def _add_decisions(
        self, decisions: Mapping[str, list[Decision]], cited_keys: Collection[tuple[str, int]]
    ) -> dict[tuple[str, int], Callable[[], Row]]:
        """Adds the users' decisions and exposures. Returns a row builder for each cited (user id, time)."""
        for page in batched(decisions, _USER_PAGE_SIZE, strict=False):
            self._tables[EXPOSURES].add_rows(*starmap(EXPOSURES.row_type, self._store.read_exposures(page)))
        # A decision that has outlived its TTL was cited by an event that has since been deleted.
        cutoff_time = (self._start_time - self._decision_ttl).timestamp() * 1e6
        row_builders: dict[tuple[str, int], Callable[[], Row]] = {}
        for user_id, user_decisions in decisions.items():
            for decision in sorted(user_decisions, key=attrgetter("time")):
                key = user_id, decision.time
                cited = key in cited_keys or decision.time < cutoff_time
                if cited or self._has_exported_versions(decision):
                    build_row = partial(
                        build_decision_row,
                        user_id,
                        decision,
                        cited=cited,
                        get_item_id=self._versions.get_item_id,
                    )
                    self._tables[DECISIONS].add_rows(build_row())
                    if key in cited_keys:
                        row_builders[key] = build_row
        return row_builders

    def _has_exported_versions(self, decision: Decision) -> bool:
        """False for a decision that raced a compaction. Its worker deletes it, and never returns its id."""
        has_model = (decision.model, decision.model_version) in self._model_versions
        return has_model and self._versions.has_versions(unpack_versions(decision.candidates))

    def _add_entries(self, batch: EventBatch) -> None:
        """Raises if a late write has put back an item version that was absent when the export reached it."""
        versions = batch.item_versions[batch.has_item & (batch.item_versions > 0)]
        missing_versions = np.unique(versions[self._versions.find_indices(versions) == 0]).tolist()
        if missing_versions and any(
            document and document.name.startswith(ITEM_PREFIX)
            for document in self._store.read_documents(missing_versions)
        ):
            raise UnavailableError("a compacted item version was restored during the export; run it again")
        self._tables[ENTRIES].add_table(batch.table)

    def _has_compaction_started(self) -> bool:
        """Returns whether a compaction began after the last exported document."""
        version = self._last_document_version
        while page := self._store.read_changes(version, _CHANGE_PAGE_SIZE):
            if any(document.name == COMPACTION_DOCUMENT for document in page):
                return True
            version = page[-1].version
        return False

    def _add_new_documents(self) -> None:
        for document in iter_documents(self._store, self._last_document_version):
            self._last_document_version = document.version
            if document.name in (COMPACTION_DOCUMENT, COMPACTION_REQUESTS_DOCUMENT, TRAINING_DOCUMENT):
                continue  # they describe this store, not its data
            if document.name == EXPERIMENT_RESULTS_DOCUMENT:
                continue  # a job computes them again
            if document.name.startswith(ITEM_PREFIX):
                row = build_item_row(document)
                self._tables[ITEMS].add_rows(row)
                self._versions.add_row(row)
                continue
            self._tables[SETTINGS].add_rows(build_setting_row(document))
            if document.name == FEATURES_DOCUMENT:
                self._feature_names = msgspec.msgpack.decode(document.body)
            elif document.name.startswith(MODEL_PREFIX):
                self._add_model_version(document)

    def _add_model_version(self, document: Document) -> None:
        record = decode_model(document.body)
        self._model_versions.add((record.name, record.version))
        parts = self._model_parts.get(record.name, {})
        self._model_parts[record.name] = {version: parts[version] for version in record.builds_on} | {
            document.version: document.body
        }

    def _load_item_version(self, version: int) -> Item:
        (document,) = self._store.read_documents([version])
        if not (document and document.body):
            return Item("")
        return msgspec.structs.replace(decode_item(document.body), text=None)

    def _write_model_files(self) -> set[str]:
        """Writes the file of each model that can rank, and returns the features that they use."""
        features: set[str] = set()
        models = {
            name: assemble_model_version([*map(decode_model, parts.values())])
            for name, parts in self._model_parts.items()
        }
        default_name = resolve_default_name(models.get(DEFAULT_MODEL_NAME), models.get(AUTO_MODEL_NAME))
        if default_name in models:
            models[DEFAULT_MODEL_NAME] = models[default_name]
        model_directory = self._directory / "models"
        model_directory.mkdir()
        for name, model in models.items():
            if model.file and not model.waiting:
                model_file = {"name": model.name, "version": model.version, **model.values}
                if (
                    "learned" in model.file
                ):  # updated popularity counts would leak later choices into a replay
                    model_file["learned"] = model.file["learned"]
                (model_directory / f"{name}.json").write_bytes(msgspec.json.encode(model_file) + b"\n")
                features.update(model.values.get("features", ()))
        return features


def _decode_logs(logs: Mapping[str, Sequence[bytes]]) -> EventBatch:
    events = decode_events([*chain.from_iterable(logs.values())])
    return EventBatch(list(logs), [*map(len, logs.values())], events)
