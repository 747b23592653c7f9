"""Builds stored events from a log's rows, and selects the new ones, so that an import is idempotent."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from explorank.data.duplicates import DuplicateKind, build_late_rating, classify_duplicate
from explorank.data.history import merge_events
from explorank.data.records import (
    Event,
    ExtraFeatures,
    compact_rating,
    decode_events,
    encode_event_id,
    replace_key_kind,
)
from explorank.models.arrays import Floats, Ints
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.stores.log_snapshot import DiskLogSnapshot
from explorank.service.transfer.event_table import EventColumns
from explorank.service.transfer.import_columns import ItemColumns, to_nullable_list
from explorank.service.transfer.item_import import encode_features, find_feature_columns

# By key, with None for a deleted choice.
type StoredChoices = Mapping[bytes, Event | None] | DiskLogSnapshot

_DECISION_ID = re.compile("[0-9a-f]{14}")
_GENERATED_KEY_PREFIX = encode_event_id(None)[:1]


class EventBuilder:
    """Builds events that hold only the item values that differ from their item version in the catalogue.

    `item_versions` has the version that holds each row of `items`. A row with 0 uses the current version.
    """

    def __init__(self, shared_state: SharedStateCache, *, items: ItemColumns, item_versions: Ints) -> None:
        self._items = items
        self._file_features = items.features
        self._columns = find_feature_columns(shared_state, items)

        # The values of the catalogue version that the events of each row refer to.
        is_stored = item_versions > 0
        self._versions = item_versions.copy()
        self._stored_features = np.where(is_stored[:, None], self._file_features, np.nan)
        self._stored_prior_mean = np.where(is_stored, items.prior_mean, np.nan)
        self._stored_category = np.where(is_stored, items.category, None)  # type: ignore[call-overload]
        self._stored_markets = [
            markets if stored else ()
            for markets, stored in zip(items.markets, is_stored.tolist(), strict=True)
        ]

        catalogue = shared_state.catalogue
        (rows,) = (~is_stored).nonzero()
        self._versions[rows] = catalogue.get_versions(items.item_id[rows].tolist())
        rows = rows[self._versions[rows] > 0]
        current = catalogue.table.take_rows(catalogue.find_version_rows(self._versions[rows]))
        self._stored_features[rows] = current.features.read_columns(None, np.array(self._columns, np.intp))
        self._stored_prior_mean[rows] = current.prior_means
        self._stored_category[rows] = current.categories
        for row, markets in zip(rows.tolist(), current.markets.tolist(), strict=True):
            self._stored_markets[row] = markets or ()

        # An unlisted row's features are only those of its first event, so the catalogue's take precedence.
        self._uses_file_features = items.listed | (self._versions == 0)

    def build_events(self, events: EventColumns) -> list[Event]:
        """Returns the records of `events`. One with no `event_id` has an empty key."""
        items = self._items
        rows = events.item_row
        prior_means = np.where(np.isnan(events.prior_mean), items.prior_mean[rows], events.prior_mean)
        own_categories = np.array(events.list_strings("category"), object)
        categories = np.where(own_categories.astype(bool), own_categories, items.category[rows])
        rated_at = np.where(np.isnan(events.rating), np.nan, events.rated_at)
        distinct_ratings, rating_indices = np.unique(events.rating, return_inverse=True)
        ratings = np.array([*map(compact_rating, to_nullable_list(distinct_ratings))], object)
        features, extra_features = self._encode_inline_features(events)
        columns = (  # in the order of the fields of `Event`
            [encode_event_id(event_id) if event_id else b"" for event_id in events.list_strings("event_id")],
            items.item_id[rows].tolist(),
            events.time.tolist(),
            ratings[rating_indices].tolist(),
            self._versions[rows].tolist(),
            features,
            [
                () if market is None or self._stored_markets[row] == (market,) else (market,)
                for market, row in zip(events.list_strings("market"), rows.tolist(), strict=True)
            ],
            np.where(categories == self._stored_category[rows], None, categories).tolist(),  # type: ignore[call-overload]
            to_nullable_list(np.where(prior_means == self._stored_prior_mean[rows], np.nan, prior_means)),
            [None] * len(rows),
            [
                int(text, 16) if text and _DECISION_ID.fullmatch(text) else 0
                for text in events.list_strings("decision_id")
            ],
            [None if time is None else int(time) for time in to_nullable_list(rated_at)],
            extra_features,
            events.list_strings("event_type"),
            events.list_strings("context"),
        )
        return [*map(Event, *columns, strict=True)]

    def _encode_inline_features(self, events: EventColumns) -> tuple[list[bytes], list[ExtraFeatures | None]]:
        """Encodes each event's features, up to the last one that differs from its item version's."""
        rows = events.item_row
        stored_features = self._stored_features[rows]
        features: Floats = np.where(
            self._uses_file_features[rows, None], self._file_features[rows], stored_features
        )
        for name, values in events.inline_features.items():
            np.copyto(features[:, self._items.feature_names.index(name)], values, where=~np.isnan(values))
        differs = (features != stored_features) & ~np.isnan(features)
        columns = np.array(self._columns, np.intp)
        (indices,) = differs.any(axis=1).nonzero()
        last_columns = (differs[indices] * columns).max(axis=1, initial=0)
        overrides = np.where(columns <= last_columns[:, None], features[indices], np.nan)
        packed = [b""] * len(rows)
        extra: list[ExtraFeatures | None] = [None] * len(rows)
        for index, values in zip(indices.tolist(), overrides, strict=True):
            packed[index], extra[index] = encode_features(values.tolist(), self._columns, compact=True)
        return packed, extra


class EventSelection(NamedTuple):
    """The events to append with their indices among the file's, and those that conflict with the store."""

    events: list[Event]
    indices: Sequence[int]
    late_rating_count: int = 0
    conflict_indices: Sequence[int] = ()


def index_stored_choices(records: Sequence[bytes]) -> StoredChoices:
    """Returns the choices of a short log."""
    if not records:
        return {}
    events = decode_events(records)
    return dict.fromkeys([event.key for event in events]) | {
        replace_key_kind(choice.key): choice for choice in merge_events(events)
    }


def select_new_events(user_id: str, events: list[Event], stored_choices: StoredChoices) -> EventSelection:
    """Generates the missing keys of one user's `events` in place, and compares them with the stored log."""
    _generate_missing_keys(user_id, events, stored_choices)
    if not stored_choices:
        return EventSelection(events, range(len(events)))

    new_events: dict[int, Event] = {}
    late_rating_count = 0
    conflict_indices = []
    for index, event in enumerate(events):
        choice = stored_choices.get(event.key)
        if not choice and event.key not in stored_choices:
            new_events[index] = event
            continue
        kind = classify_duplicate(event, choice)
        if choice and kind is DuplicateKind.LATE_RATING:
            new_events[index] = build_late_rating(event, choice, default_time=choice.time)
            late_rating_count += 1
        elif kind is not DuplicateKind.REPEAT:
            conflict_indices.append(index)
    return EventSelection(list(new_events.values()), list(new_events), late_rating_count, conflict_indices)


def _generate_missing_keys(user_id: str, events: list[Event], stored_choices: StoredChoices) -> None:
    """A generated key is a hash of the user, the item, the time, the type and their occurrence number.

    The rating is not hashed, so a file in which a rating was since added or corrected adds no second choice.
    """
    groups = defaultdict(list)
    for event in events:
        if not event.key:
            groups[f"{user_id}\0{event.item_id}\0{event.time}\0"].append(event)
    for prefix, group in groups.items():
        if len(group) == 1 and not group[0].event_type:
            group[0].key = _generate_key(prefix, 0)
            continue
        for typed_prefix, typed_group in _split_by_type(prefix, group, stored_choices):
            if len(typed_group) == 1:
                typed_group[0].key = _generate_key(typed_prefix, 0)
            else:
                _assign_group_keys(typed_prefix, typed_group, stored_choices)


def _split_by_type(
    prefix: str, group: list[Event], stored_choices: StoredChoices
) -> Iterator[tuple[str, list[Event]]]:
    """Events that were imported without their types keep the keys that they got then."""
    event_types = dict.fromkeys([event.event_type for event in group])
    if None not in event_types and _generate_key(prefix, 0) in stored_choices:
        yield prefix, group
        return
    for event_type in event_types:
        typed_prefix = f"{prefix}{event_type}\0" if event_type else prefix
        yield typed_prefix, [event for event in group if event.event_type == event_type]


def _generate_key(prefix: str, occurrence: int) -> bytes:
    return _GENERATED_KEY_PREFIX + xxh3_64_digest(f"{prefix}{occurrence}".encode())


def _assign_group_keys(prefix: str, events: list[Event], stored_choices: StoredChoices) -> None:
    """Events of one item and time take the keys of stored choices with their rating, in any row order."""
    unmatched_counts = Counter(event.rating for event in events)
    matched_keys: dict[float | None, list[bytes]] = defaultdict(list)
    unmatched_keys: list[bytes] = []
    for key in (_generate_key(prefix, occurrence) for occurrence in count()):
        if key not in stored_choices and len(unmatched_keys) >= unmatched_counts.total():
            break
        if (choice := stored_choices.get(key)) and unmatched_counts[choice.rating]:
            unmatched_counts[choice.rating] -= 1
            matched_keys[choice.rating].append(key)
        else:
            unmatched_keys.append(key)
    free_keys = iter(unmatched_keys)
    keys_by_rating = {rating: iter(keys) for rating, keys in matched_keys.items()}
    for event in events:
        event.key = next(keys_by_rating.get(event.rating, free_keys), None) or next(free_keys)
