"""Reads all documents, or a whole log, one page at a time."""

from collections.abc import Iterator, Sequence
from itertools import batched

from explorank.data.records import Document
from explorank.service.stores.interface import Store

LOG_PAGE_SIZE = 1000
_DOCUMENT_PAGE_SIZE = 200  # a model's document may be megabytes


def iter_documents(store: Store, after_version: int, last_version: int | None = None) -> Iterator[Document]:
    """Yields the stored document versions up to `last_version` or the head, superseded ones included."""
    versions = range(after_version + 1, (store.get_head()[0] if last_version is None else last_version) + 1)
    for page in batched(versions, _DOCUMENT_PAGE_SIZE, strict=False):
        yield from filter(None, store.read_documents(page))


def iter_log_pages(store: Store, user_id: str, first_page: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    """Yields `first_page`, which was read with the limit `LOG_PAGE_SIZE`, and then the rest of the log."""
    page = first_page
    offset = 0
    yield page
    while len(page) == LOG_PAGE_SIZE:
        offset += LOG_PAGE_SIZE
        (page,) = store.read_log_pages([user_id], offset, LOG_PAGE_SIZE)
        yield page
