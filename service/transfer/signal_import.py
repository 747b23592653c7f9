"""Converts a log's event types, contexts and user features to the store's terms, and stores the features."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import batched, groupby
from operator import itemgetter

import msgspec
from xxhash import xxh3_64_hexdigest

from explorank.data.history import build_feature_entry, list_feature_entries
from explorank.data.logs.signals import parse_attributes, read_user_features
from explorank.data.logs.table import SourceTable
from explorank.data.records import USER_FEATURES, Event, decode_events, encode_event_id, replace_key_kind
from explorank.data.signals import encode_attributes
from explorank.models.errors import InputError
from explorank.service import limits
from explorank.service.engine.features import Attributes, validate_label_names
from explorank.service.stores.interface import Store
from explorank.service.stores.scans import LOG_PAGE_SIZE, iter_log_pages
from explorank.service.transfer.bulk_append import append_logs

_USER_BATCH_SIZE = 200


class _AttributesHolder(msgspec.Struct, array_like=True):
    """msgspec caches its analysis of a struct type, but analyses any other type on every call."""

    attributes: Attributes


def encode_user_table(table: SourceTable) -> dict[str, str | None]:
    """Return the features of each user in a table of users, as the API would store them."""
    encode_text = cache(encode_attribute_text)
    features = {}
    for row, (user_id, text) in enumerate(read_user_features(table).items()):
        try:
            if len(user_id) > limits.MAX_ID_LENGTH:
                raise InputError(f"must have at most {limits.MAX_ID_LENGTH} characters, got {len(user_id)}")
            features[user_id] = encode_text(text, "features") if text else None
        except InputError as error:
            raise table.create_cell_error(row, "user_id", f"this user is invalid: {error}") from None
    return features


def store_user_table(store: Store, features: Mapping[str, str | None]) -> int:
    """Replace the features of each user as `PUT /v1/users/{id}` does, and return how many have changed."""

    def iter_entries() -> Iterator[tuple[str, list[Event]]]:
        for user_ids in batched(features, _USER_BATCH_SIZE, strict=False):
            first_pages = store.read_log_pages(user_ids, 0, LOG_PAGE_SIZE)
            for user_id, first_page in zip(user_ids, first_pages, strict=True):
                stored: list[Event] = []
                for records in iter_log_pages(store, user_id, first_page):
                    stored = list_feature_entries([*stored[-1:], *decode_events(records)])
                if entry := build_feature_entry(stored, features[user_id]):
                    yield user_id, [entry]

    return sum(1 for _ in append_logs(store, iter_entries()))


def store_feature_changes(store: Store, changes: Iterable[tuple[str, int, str | None]]) -> None:
    """Store each change of (user id, time, features). Those of one user are consecutive."""

    def build_entry(time: int, features: str | None) -> Event:
        # The key is a hash of the content, so that a repeated import stores nothing.
        key = encode_event_id("auto-" + xxh3_64_hexdigest(f"{time}\0{features}".encode()))
        return Event(replace_key_kind(key, USER_FEATURES), "", time, None, context=features)

    logs = (
        (user_id, [build_entry(time, features) for _, time, features in page])
        for user_id, user_changes in groupby(changes, itemgetter(0))
        for page in batched(user_changes, LOG_PAGE_SIZE, strict=False)
    )
    deque(append_logs(store, logs), 0)


def encode_attribute_text(text: str, name: str) -> str | None:
    """Return a cell of the column `name`, such as `context`, as the API would store it."""
    try:
        attributes = msgspec.convert((parse_attributes(text, name),), _AttributesHolder).attributes
    except msgspec.ValidationError as error:
        raise InputError(f"exceeds a limit of the API ({error})", name) from None
    validate_label_names(attributes, name)
    return encode_attributes(attributes, name)
