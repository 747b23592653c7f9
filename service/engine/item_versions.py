"""Reads the past versions of items that events refer to."""

from collections.abc import Sequence

import msgspec
from cachetools import LRUCache

from explorank.data.records import (
    ITEM_PREFIX,
    Item,
    decode_item,
    estimate_feature_bytes,
)
from explorank.service.stores.interface import Store

_CACHE_BYTES = 32 << 20


class ItemVersionCache:
    """Item versions that the catalogue no longer has."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._items: LRUCache[int, Item] = LRUCache(
            _CACHE_BYTES, lambda item: 400 + estimate_feature_bytes(item)
        )

    def load_versions(self, versions: Sequence[int]) -> list[Item]:
        """Return any versions of items, without their text. A version that is no item gives `Item("")`."""
        items = {version: self._items.get(version) for version in versions}
        missing = [version for version, item in items.items() if item is None]
        for document in self._store.read_documents(missing) if missing else ():
            if document and document.name.startswith(ITEM_PREFIX) and document.body:
                item = msgspec.structs.replace(decode_item(document.body), text=None)
                items[document.version] = item
                self._items[document.version] = item
        return [items[version] or Item("") for version in versions]
