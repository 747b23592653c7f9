"""A worker's cache of the shared state: the catalogue, the models, the feature names and some settings.

A worker uses its cache without revalidation for `LEASE_SECONDS`, and a writer waits that long before it
acknowledges a change. A request on any machine therefore sees every change acknowledged before it began,
and a busy worker reads the shared key only a few dozen times a second. The changes reach it through the
`ChangeLog`, which holds the items once for all workers of an instance.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from explorank.data.catalogue import Catalogue
from explorank.data.item_filter import ItemFilter, match_filter
from explorank.data.item_log import ItemLog
from explorank.data.item_table import ItemScaler, ItemSelection
from explorank.data.memory import Memory
from explorank.data.records import (
    AUTO_MODEL_NAME,
    DEFAULT_MODEL_NAME,
    ERASURE_PREFIX,
    FALLBACK_MODEL_NAME,
    FEATURES_DOCUMENT,
    LABELS_DOCUMENT,
    MODEL_PREFIX,
    Document,
    Item,
    resolve_default_name,
)
from explorank.data.times import get_current_time
from explorank.models.arrays import Mask
from explorank.models.errors import InputError
from explorank.models.keys import hash_id
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.change_log import ChangeLog, LogPosition
from explorank.service.engine.item_versions import ItemVersionCache
from explorank.service.engine.threads import run_in_thread
from explorank.service.errors import UnavailableError
from explorank.service.stores.interface import Store

LEASE_SECONDS = 0.025

_PAGE_SIZE = 2000
_WRITE_REPLY_TIMEOUT_SECONDS = 0.01  # about as long as reading a page
_LONG_LOAD_SIZE = 20 * _PAGE_SIZE  # of more versions, only one process at a time reads pages
_FOLLOWER_POLL_SECONDS = 0.1  # several times as long as loading a page
_MANY_FILTERED_VALUES = 1_000_000  # about 5 ms
_ERASURE_GROUP_COUNT = 256


class SharedStateCache:
    """The latest version of every document.

    `on_erasure` is called with the name of each changed erasure document, or with None after a store reset.
    """

    def __init__(self, store: Store, memory: Memory, on_erasure: Callable[[str | None], None]) -> None:
        self._store = store
        self._change_log = ChangeLog(memory)
        self._on_erasure = on_erasure
        self._lock = threading.RLock()
        self._lease_expiry = 0.0
        self._changed_at = 0.0  # when the latest change was detected, which is after it was stored
        self._failed_at = 0.0
        self._failure_message = ""
        self._item_versions = ItemVersionCache(store)
        self.catalogue = Catalogue(self._item_versions.load_versions)
        self.catalogue_version = 0
        self.erased_at = 0  # when a user was last erased, or an event deleted or corrected
        self.models: dict[str, ActiveModel] = {}  # includes deleted models, whose numbering may continue
        self.values: dict[str, Any] = {}  # the decoded value documents
        self.value_versions: dict[str, int] = {}
        self.feature_columns: dict[str, int] = {}
        self._position = LogPosition()
        self._pending_write: Future[Sequence[Document]] | None = None  # the latest one in this process
        self._document_versions: dict[str, int] = {}  # of the applied documents other than items

    @property
    def store(self) -> Store:
        """The store that this cache reads."""
        return self._store

    @property
    def label_names(self) -> Sequence[str]:
        """The names under which items have had strings."""
        names: Sequence[str] = self.values.get(LABELS_DOCUMENT, ())
        return names

    def refresh_state(self, force: bool = False, written: Sequence[Document] = ()) -> None:
        """Read the store's changes if the lease has expired. Documents just `written` are not read back."""
        requested_at = time.monotonic()
        if requested_at < self._lease_expiry and not force:
            return
        with self._lock:
            if requested_at + force * LEASE_SECONDS < self._lease_expiry:
                return  # a concurrent request has refreshed the cache
            if requested_at < self._failed_at:
                # A concurrent request has failed. Retrying one after another would add up the timeouts.
                raise UnavailableError(self._failure_message)
            try:
                started_at = time.monotonic()
                head = self._store.get_head()
                if head != self._position.head:
                    self._changed_at = time.monotonic()
                    self._load_changes(head, written or self._wait_for_write())
            except UnavailableError as error:
                self._failed_at = time.monotonic()
                self._failure_message = str(error)
                raise
            self._lease_expiry = started_at + LEASE_SECONDS
            self._change_log.memory.release_buffers()

    def publish_documents(
        self, bodies: Mapping[str, bytes], expected_versions: Mapping[str, int] | None = None
    ) -> bool:
        """Store documents by name, and return False if one is not at its version in `expected_versions`.

        Call `wait_for_lease` before acknowledging the change.
        """
        stored_at = get_current_time()
        documents = [Document(name, body, stored_at) for name, body in bodies.items()]
        write: Future[Sequence[Document]] = Future()
        self._pending_write = write
        try:
            versions = self._store.put_documents(documents, expected_versions)
            written = [
                Document(name, body, stored_at, version)
                for (name, body), version in zip(bodies.items(), versions or (), strict=False)
            ]
            write.set_result(written)
            self.refresh_state(force=True, written=written)
        finally:
            if self._pending_write is write:
                self._pending_write = None
        return versions is not None

    def confirm_documents(self) -> None:
        """Wait until the stored documents are durable, and read them.

        Call this before skipping a change that is already applied: its first attempt may have returned 503.
        """
        self.publish_documents({})

    def publish_value(self, name: str, value: object, expected_version: int | None = None) -> bool:
        """Store one value document, as `publish_documents` does."""
        expected_versions = None if expected_version is None else {name: expected_version}
        return self.publish_documents({name: msgspec.msgpack.encode(value)}, expected_versions)

    def publish_erasure(self, user_id: str) -> None:
        """Make every worker evict the user from its cache."""
        self.publish_value(get_erasure_document_name(user_id), get_current_time())

    def wait_for_lease(self) -> None:
        """Wait until every worker's next request will see the published changes."""
        time.sleep(max(self._changed_at + LEASE_SECONDS - time.monotonic(), 0))

    def find_model(self, name: str) -> ActiveModel | None:
        """Return the model that is served under `name`, or None."""
        active_model = self.models.get(name)
        if name == DEFAULT_MODEL_NAME:
            auto = self.models.get(AUTO_MODEL_NAME)
            name = resolve_default_name(
                active_model.record if active_model else None, auto.record if auto else None
            )
            active_model = self.models.get(name)
        return active_model if active_model and active_model.record.file else None

    def get_model(self, name: str = DEFAULT_MODEL_NAME) -> ActiveModel:
        """Return the model that is served under `name`, or raise InputError."""
        if active_model := self.find_model(name):
            return active_model
        names = ", ".join(self.list_model_names())
        raise InputError(f"there is no model {name!r}; expected one of {names}", "model")

    def get_schema_model(self, active_model: ActiveModel | None = None) -> ActiveModel:
        """Return the model whose features and rating range validate input, by default for `default`.

        `auto` defers to a derived model, so that training never changes which requests are valid.
        """
        active_model = active_model or self.get_model()
        return self.get_model(FALLBACK_MODEL_NAME) if active_model.record.is_automatic else active_model

    def list_model_names(self) -> list[str]:
        """Return the sorted names under which a model is served."""
        return sorted(filter(self.find_model, {DEFAULT_MODEL_NAME, *self.models}))

    def get_scaler(self, active_model: ActiveModel) -> ItemScaler:
        """Return the model's item scaler. Its columns stay valid, because feature names are only appended."""
        if active_model.scaler is None:
            active_model.scaler = ItemScaler(active_model.model, self.feature_columns, active_model.digest)
        return active_model.scaler

    def match_filter(
        self, item_filter: ItemFilter, selection: ItemSelection, inline_items: Sequence[Item] = ()
    ) -> Mask:
        """Apply `match_filter` with the service's field names."""
        match_items = partial(
            match_filter,
            item_filter,
            selection,
            feature_columns=self.feature_columns,
            label_names=self.label_names,
            inline_items=inline_items,
        )
        return run_in_thread(len(item_filter) * len(selection.rows) > _MANY_FILTERED_VALUES, match_items)

    def load_item_versions(self, versions: Sequence[int]) -> list[Item]:
        """Return any versions of items, without their text. A version that is no item gives `Item("")`."""
        return self._item_versions.load_versions(versions)

    def _load_changes(self, head: tuple[int, int], written: Sequence[Document]) -> None:
        """Follow the change log, and extend it with the store's changes, until it has reached `head`."""
        page: Sequence[Document] = ()
        known_heads = {head, (0, 0)}
        is_follower = False  # whether another process is loading pages
        while True:
            position, log = self._change_log.read_position(self.catalogue.log)
            if position.head not in known_heads and not self._is_stored(*position.head):
                # The store was emptied, restored or compacted, or it failed over to a lagging replica.
                self._change_log.reset_log(position)
                continue
            if position.epoch != self._position.epoch:
                self._reload_state(head, position.epoch)
                return
            has_advanced = position.head != self._position.head
            has_all_documents = self._apply_position(position, log, page)
            # A document that is replaced between two pages moves past `head`, so a full page is not the last.
            if position.is_complete and has_all_documents and position.head[0] >= head[0]:
                return
            if is_follower and has_advanced and head[0] - position.head[0] > _LONG_LOAD_SIZE:
                time.sleep(_FOLLOWER_POLL_SECONDS)
                continue
            if _is_complete_range(written, position.head[0], head):
                page = written
                is_complete = True
            else:
                if page:
                    time.sleep(0.001)  # serves other requests; `sleep(0)` does not poll sockets
                page = self._store.read_changes(position.head[0], _PAGE_SIZE)
                is_complete = not page or (len(page) < _PAGE_SIZE and page[-1].version >= head[0])
            is_follower = not self._change_log.append_page(
                position, self.catalogue, page, is_complete=is_complete
            )
            if not page:
                return
            known_heads.add((page[-1].version, page[-1].time))

    def _wait_for_write(self) -> Sequence[Document]:
        """Return what a concurrent request has just written, which is faster than reading it back."""
        with suppress(TimeoutError):
            return self._pending_write.result(_WRITE_REPLY_TIMEOUT_SECONDS) if self._pending_write else ()
        return ()

    def _is_stored(self, version: int, stored_at: int) -> bool:
        (document,) = self._store.read_documents([version])
        return document is not None and document.time == stored_at

    def _reload_state(self, head: tuple[int, int], epoch: int) -> None:
        """Load the store into a new cache, and then take its content, so that no request sees a part."""
        loaded = SharedStateCache(self._store, self._change_log.memory, on_erasure=lambda _: None)
        loaded._position = LogPosition(epoch)
        loaded._load_changes(head, ())
        self.catalogue = loaded.catalogue
        self.catalogue_version = loaded.catalogue_version
        self.erased_at = loaded.erased_at
        self.models = loaded.models
        self.values = loaded.values
        self.value_versions = loaded.value_versions
        self.feature_columns = loaded.feature_columns
        self._position = loaded._position
        self._document_versions = loaded._document_versions
        self._item_versions = loaded._item_versions
        self._on_erasure(None)

    def _apply_position(self, position: LogPosition, log: ItemLog, page: Sequence[Document]) -> bool:
        """Advance to `position`. Return False if one of its documents has been replaced and compacted."""
        # Reading the store yields to other requests, so all reads precede the first mutation.
        versions = {*position.document_versions.values()}.difference(self._document_versions.values())
        documents = [document for document in page if document.version in versions]
        if unread_versions := versions.difference(document.version for document in documents):
            documents += filter(None, self._store.read_documents(list(unread_versions)))
        models = {
            document.name.removeprefix(MODEL_PREFIX): ActiveModel.from_document(self._store, document)
            for document in documents
            if document.name.startswith(MODEL_PREFIX)
        }
        table = self.catalogue.table
        if log.layout.generation != self.catalogue.log.layout.generation:
            self.catalogue = Catalogue(self._item_versions.load_versions)
        self.catalogue.follow_log(log)
        self.catalogue_version = log.layout.version
        for name, active_model in self.models.items():
            if name in models or self.catalogue.table is not table:
                active_model.scaler = None  # its cache would keep memory in use
        self.models |= models
        for document in documents:
            self._apply_document(document)
        self.catalogue.feature_columns = self.feature_columns
        self._position = position
        return len(documents) == len(versions)

    def _apply_document(self, document: Document) -> None:
        name, body, _, version = document
        self._document_versions[name] = version
        if name.startswith(ERASURE_PREFIX):
            self.erased_at = max(self.erased_at, msgspec.msgpack.decode(body))
            self._on_erasure(name)
        elif not name.startswith(MODEL_PREFIX):
            self.values[name] = msgspec.msgpack.decode(body)
            self.value_versions[name] = version
            if name == FEATURES_DOCUMENT:
                self.feature_columns = {feature: i for i, feature in enumerate(self.values[name])}
                for active_model in self.models.values():
                    if active_model.scaler and active_model.scaler.encoder.has_labels:
                        active_model.scaler = None  # a new name may be that of a label's feature


def get_erasure_document_name(user_id: str) -> str:
    """Return the document that signals the user's erasure. Many users share it, so it identifies none."""
    return f"{ERASURE_PREFIX}{hash_id(user_id) % _ERASURE_GROUP_COUNT}"


def _is_complete_range(documents: Sequence[Document], version: int, head: tuple[int, int]) -> bool:
    """Return whether `documents` are exactly the changes from `version` to the store's `head`."""
    return (
        bool(documents)
        and (documents[-1].version, documents[-1].time) == head
        and all(document.version == expected for expected, document in enumerate(documents, version + 1))
    )
