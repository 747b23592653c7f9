"""Converts the events of many users to the columns of `ENTRIES`, an array at a time."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from explorank.data.decisions import format_decision_id
from explorank.data.export.tables import ENTRIES, KIND_NAMES, format_extra_features, format_labels
from explorank.data.history import list_feature_entries, merge_events
from explorank.data.records import AMENDMENT, USER_FEATURES, Event, decode_event_id, unpack_features
from explorank.models.arrays import Floats, Ints, Mask

_KIND_NAMES = [KIND_NAMES.get(kind << 4) for kind in range(16)]
_FLOATS = pa.list_(pa.float64())


class EventBatch:
    """Consecutive events of each of `user_ids`. They start at `first_position` of that user's log."""

    def __init__(
        self,
        user_ids: Sequence[str],
        lengths: Sequence[int],
        events: list[Event],
        first_position: int = 1,
    ) -> None:
        self.user_ids = user_ids
        self.events = events
        self.starts: Ints = np.cumsum([0, *lengths])
        self.user: Ints = np.repeat(np.arange(len(user_ids)), lengths)  # indices into `user_ids`
        self._first_position = first_position

    @classmethod
    def from_logs(cls, user_ids: Sequence[str], logs: Sequence[Sequence[Event]]) -> Self:
        """Returns the batch of one list of events for each user."""
        return cls(user_ids, [*map(len, logs)], [*chain.from_iterable(logs)])

    @cached_property
    def times(self) -> Ints:
        """Each event's `time`."""
        return np.array([event.time for event in self.events], np.int64)

    @cached_property
    def item_versions(self) -> Ints:
        """Each event's `item_version`."""
        return np.array([event.item_version for event in self.events], np.int64)

    @cached_property
    def decisions(self) -> Ints:
        """Each event's `decision`."""
        return np.array([event.decision for event in self.events], np.int64)

    @cached_property
    def has_item(self) -> Mask:
        """False for a deleted event, an amendment and user features."""
        return _get_lengths(self._item_ids) > 0

    @cached_property
    def table(self) -> pa.Table:
        """The rows of `ENTRIES`. A deleted event keeps its id and has no item."""
        events = self.events
        versions = self.item_versions
        is_amendment: Mask = self._kinds == AMENDMENT
        has_time: Mask = self.has_item | is_amendment | (self._kinds == USER_FEATURES)
        decision_ids = self.map_events(lambda event: format_decision_id(event.decision), self.decisions != 0)
        return ENTRIES.build_table(
            user_id=pa.array(self.user_ids, pa.string()).take(self.user),
            position=np.arange(len(events)) - self.starts[self.user] + self._first_position,
            kind=pa.array(_KIND_NAMES).take(self._kinds >> 4),
            event_id=_decode_event_ids(self._keys, self._key_headers & 0x0F),
            timestamp=pa.array(self.times, mask=~has_time),
            rating=[event.rating for event in events],
            rated_at=[event.rated_at for event in events],
            decision_id=decision_ids,
            item_version=pa.array(versions, mask=is_amendment | (versions == 0)),
            amends=pa.array(versions, mask=~is_amendment),
            event_type=[event.event_type for event in events],
            context=[event.context for event in events],
            item_id=self._item_ids
            if self.has_item.all()
            else pc.if_else(self.has_item, self._item_ids, None),
            features=_unpack_feature_lists([event.features for event in events]),
            markets=[event.markets or None for event in events],
            category=[event.category for event in events],
            prior_mean=[event.prior_mean for event in events],
            text=[event.text for event in events],
            extra_features=[
                format_extra_features(event) if event.extra_features else None for event in events
            ],
            labels=[format_labels(event) if event.labels else None for event in events],
        )

    def get_log(self, user: int) -> list[Event]:
        """Returns the events of `user_ids[user]`."""
        return self.events[self.starts[user] : self.starts[user + 1]]

    def list_users(self, is_selected: Mask) -> list[int]:
        """Returns the users who have a selected event, as indices into `user_ids`."""
        users: list[int] = np.unique(self.user[is_selected]).tolist()
        return users

    def map_events(self, function: Callable[[Event], Any], is_selected: Mask) -> list[Any]:
        """Returns the result of `function` for each selected event, and None for the others."""
        values: list[Any] = [None] * len(self.events)
        for index in np.flatnonzero(is_selected).tolist():
            values[index] = function(self.events[index])
        return values

    def list_feature_entries(self) -> dict[str, list[Event]]:
        """Returns the result of `list_feature_entries` for each user who has any."""
        users = self.list_users(self._kinds == USER_FEATURES)
        return {self.user_ids[user]: list_feature_entries(self.get_log(user)) for user in users}

    def merge_events(self) -> Self:
        """Returns the result of `merge_events` for each user: this batch, if it changes no log."""
        needs_merge: Mask = ~self.has_item | (self._kinds != 0)
        needs_merge[1:] |= (np.diff(self.times) < 0) & (np.diff(self.user) == 0)
        if not needs_merge.any():
            return self
        logs = [*map(self.get_log, range(len(self.user_ids)))]
        for user in self.list_users(needs_merge):
            logs[user] = merge_events(logs[user])
        return self.from_logs(self.user_ids, logs)

    @cached_property
    def _item_ids(self) -> pa.Array:
        return pa.array([event.item_id for event in self.events], pa.string())

    @cached_property
    def _keys(self) -> pa.Array:
        return pa.array([event.key for event in self.events], pa.binary())

    @cached_property
    def _key_headers(self) -> Ints:
        """The first byte of each key."""
        return _get_bytes(pc.binary_slice(self._keys, 0, 1), len(self.events))

    @cached_property
    def _kinds(self) -> Ints:
        return self._key_headers & 0xF0


def _get_lengths(values: pa.Array) -> Ints:
    return np.asarray(pc.binary_length(values))


def _get_bytes(values: pa.Array, byte_count: int) -> Ints:
    """Returns the concatenation of a binary array that is not a slice of another."""
    return np.frombuffer(values.buffers()[2] or b"", np.uint8, byte_count)


def _decode_event_ids(keys: pa.Array, encodings: Ints) -> pa.Array:
    """Applies `decode_event_id`. All ids of one binary encoding differ only in their hexadecimal digits."""
    parts = []
    for encoding in np.flatnonzero(np.bincount(encodings)).tolist():
        bodies = pc.binary_slice(keys.filter(encodings == encoding), 1, 1 << 30)
        if not encoding:
            parts.append(bodies.cast(pa.string()))
            continue
        body_size = len(bodies[0].as_py())
        template = np.frombuffer(decode_event_id(bytes([encoding]) + bytes(body_size)).encode(), np.uint8)
        digits = _get_bytes(bodies, len(bodies) * body_size).tobytes().hex().encode()
        characters = np.tile(template, (len(bodies), 1))
        characters[:, template == ord("0")] = np.frombuffer(digits, np.uint8).reshape(len(bodies), -1)
        ids = pa.Array.from_buffers(pa.binary(len(template)), len(bodies), [None, pa.py_buffer(characters)])
        parts.append(ids.cast(pa.string()))
    return _concatenate_groups(parts, encodings)


def _unpack_feature_lists(packed: list[bytes]) -> pa.Array | None:
    """Returns each record's own features, unpadded, with null for NaN."""
    if not any(packed):
        return None
    sizes: Ints = np.fromiter(map(len, packed), np.int64, len(packed))
    parts = []
    for size in np.unique(sizes).tolist():
        indices = np.flatnonzero(sizes == size).tolist()
        matrix: Floats = unpack_features([packed[index] for index in indices])
        values = pa.array(matrix.ravel(), from_pandas=True)
        offsets = np.arange(len(indices) + 1, dtype=np.int32) * matrix.shape[1]
        parts.append(pa.ListArray.from_arrays(offsets, values) if size else pa.nulls(len(indices), _FLOATS))
    return _concatenate_groups(parts, sizes)


def _concatenate_groups(parts: list[pa.Array], groups: Ints) -> pa.Array | None:
    """Restores the order of values that were split into one part for each of `groups`, in ascending order."""
    if len(parts) <= 1:
        return parts[0] if parts else None
    order = np.argsort(groups, kind="stable")
    return pa.concat_arrays(parts).take(np.argsort(order))
