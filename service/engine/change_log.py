"""The store's changes as far as any process of this instance has read them, in the memory that they share.

Whichever process first needs a change reads it from the store and appends it. Items are kept whole. For any
other document only its latest version number is kept, and each process reads the document itself.
"""

from collections.abc import Sequence

import msgspec

from explorank.data.catalogue import Catalogue
from explorank.data.item_log import ItemLog, LogLayout
from explorank.data.item_table import ItemTable
from explorank.data.memory import Memory
from explorank.data.records import ITEM_PREFIX, Document, decode_item
from explorank.service.engine.item_search import build_search_text


class LogPosition(msgspec.Struct, frozen=True):
    """One state of a `ChangeLog`."""

    epoch: int = 0  # the number of resets
    head: tuple[int, int] = (0, 0)  # the version and the time of the last document
    is_complete: bool = True  # whether that was the store's last document when it was read
    document_versions: dict[str, int] = {}  # by name, without the items
    layout: LogLayout = LogLayout(generation="")


_decode_position = msgspec.msgpack.Decoder(LogPosition).decode


class ChangeLog:
    """Each change is one atomic step, which does nothing unless the log is still at the expected position."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def read_position(self, log: ItemLog) -> tuple[LogPosition, ItemLog]:
        """Return the current position and its items, which are `log` if they have not changed."""
        with self.memory.acquire_lock():
            position = self._decode_root()
            return position, log if position.layout == log.layout else ItemLog(self.memory, position.layout)

    def append_page(
        self, expected: LogPosition, catalogue: Catalogue, page: Sequence[Document], *, is_complete: bool
    ) -> bool:
        """Append the changes after `expected`, the position of `catalogue`, and return whether it did."""
        if self._decode_root() != expected:
            return False
        item_documents = [document for document in page if document.name.startswith(ITEM_PREFIX)]
        stored = [document for document in item_documents if document.body]
        records = [decode_item(document.body) for document in stored]
        items = ItemTable.from_items(records, [document.version for document in stored])
        search_texts = [*map(build_search_text, records)]
        deleted_ids = [name.removeprefix(ITEM_PREFIX) for name, body, _, _ in item_documents if not body]
        removed_rows = catalogue.find_superseded_rows(items, deleted_ids)
        document_versions = expected.document_versions | {
            name: version for name, _, _, version in page if not name.startswith(ITEM_PREFIX)
        }
        head = (page[-1].version, page[-1].time) if page else expected.head
        with self.memory.acquire_lock():
            if self._decode_root() != expected:
                return False
            log = catalogue.log
            if item_documents:
                version = item_documents[-1].version
                log = log.append_changes(items, removed_rows, version=version, search_texts=search_texts)
            if is_complete:
                log = log.drop_removed_rows()
            self._write_root(LogPosition(expected.epoch, head, is_complete, document_versions, log.layout))
        return True

    def reset_log(self, expected: LogPosition) -> None:
        """Discard all changes, because the store no longer has the last one."""
        with self.memory.acquire_lock():
            if self._decode_root() == expected:
                self._write_root(LogPosition(epoch=expected.epoch + 1, layout=LogLayout()))

    def _decode_root(self) -> LogPosition:
        root = self.memory.read_root()
        return _decode_position(root) if root else LogPosition()

    def _write_root(self, position: LogPosition) -> None:
        buffer_names = [extent.buffer_name for extent in position.layout.extents.values()]
        self.memory.write_root(msgspec.msgpack.encode(position), buffer_names)
