"""What a model may know about other users' choices, in a size that does not grow with a distributed log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Ints, Mask
from explorank.training.replay.hashed_random import hash_to_uniform

# time + 1j · source row. Complex numbers compare lexicographically, so these keys give the time order.
type TimeKeys = NDArray[np.complex128]

RANK_BITS = 32

_EVENT_ARRAYS = ("time", "row", "position", "explored", "forced")


@dataclass(frozen=True, eq=False, kw_only=True)
class ChoiceSample:
    """Exact totals of a log, and the events of a sample of its users. One machine samples every user.

    The *rank* of any event of the log is the number of sampled events before it.

    Attributes
    ----------
    event_count, unforced_count : int
        Of the whole log.
    end_time : float
        The time of its last event.
    item_ids : pandas.Index
        The sorted ids of the items that any user chose.
    history_counts : ndarray of int, shape (items,)
        The number of histories that chose each.
    first_keys, first_unforced_keys : ndarray of complex, shape (items,)
        The time key of its first choice, and of its first unforced choice or else infinity.
    user_keys, user, item, time, row, position, explored, forced : ndarray
        As in `EventLog`, for the sampled users. `item` indexes `item_ids`.
    merged_keys : ndarray of int, optional
        The `choice_keys`, if they are those of more users than the sampled ones.
    """

    event_count: int
    unforced_count: int
    end_time: float
    item_ids: pd.Index
    history_counts: Ints
    first_keys: TimeKeys
    first_unforced_keys: TimeKeys
    user_keys: Ints
    user: Ints
    item: Ints
    time: Floats
    row: Ints
    position: Ints
    explored: Mask
    forced: Mask
    merged_keys: Ints | None = None

    @classmethod
    def from_log(cls, log: EventLog, fraction: float = 1.0) -> Self:
        """Sample `fraction` of the users of `log`."""
        history_counts: Ints = np.bincount(log.item[log.explored], minlength=len(log.items.ids))
        is_chosen: Mask = history_counts > 0
        item: Ints = (is_chosen.cumsum(dtype=np.int32) - 1)[log.item]
        item_count = int(is_chosen.sum())
        keys = get_time_keys(log)
        is_sampled: Mask = compute_stream_priorities(log.user_keys) < fraction
        events: Mask | slice = slice(None) if fraction >= 1 else is_sampled[log.user]
        user_indices: Ints = is_sampled.cumsum(dtype=np.int32) - 1
        return cls(
            event_count=len(log),
            unforced_count=len(log) - int(log.forced.sum()),
            end_time=float(log.time.max()),
            item_ids=log.items.ids[is_chosen],
            history_counts=history_counts[is_chosen],
            first_keys=_find_first_keys(item, keys, item_count),
            first_unforced_keys=_find_first_keys(item, np.where(log.forced, np.inf, keys), item_count),
            user_keys=log.user_keys[is_sampled],
            user=user_indices[log.user[events]],
            item=item[events],
            **{name: getattr(log, name)[events] for name in _EVENT_ARRAYS},
        )

    @classmethod
    def from_partitions(cls, parts: Sequence[ChoiceSample]) -> Self:
        """Combine the samples of disjoint sets of users."""

        def concatenate_arrays(name: str) -> NDArray[Any]:
            return np.concatenate([getattr(part, name) for part in parts])

        all_ids = parts[0].item_ids.append([part.item_ids for part in parts[1:]])
        codes, item_ids = pd.factorize(all_ids, sort=True)
        item_offsets: Ints = np.cumsum([0, *(len(part.item_ids) for part in parts)])
        user_offsets: Ints = np.cumsum([0, *(len(part.user_keys) for part in parts)])
        lengths = [len(part.user) for part in parts]
        part_items: Ints = concatenate_arrays("item") + item_offsets[:-1].repeat(lengths)
        return cls(
            event_count=sum(part.event_count for part in parts),
            unforced_count=sum(part.unforced_count for part in parts),
            end_time=max(part.end_time for part in parts),
            item_ids=item_ids,
            history_counts=np.bincount(codes, concatenate_arrays("history_counts")).astype(np.intp),
            user=concatenate_arrays("user") + user_offsets[:-1].repeat(lengths),
            item=codes[part_items],
            first_keys=_find_first_keys(codes, concatenate_arrays("first_keys"), len(item_ids)),
            first_unforced_keys=_find_first_keys(
                codes, concatenate_arrays("first_unforced_keys"), len(item_ids)
            ),
            **{name: concatenate_arrays(name) for name in ("user_keys", *_EVENT_ARRAYS)},
        )

    @property
    def weight(self) -> float:
        """The number of the log's events that each sampled event represents."""
        return self.event_count / max(len(self.user), 1)

    @property
    def count_weight(self) -> float:
        """The number of the log's unforced choices that each of `choice_keys` represents."""
        return self.unforced_count / max(len(self.choice_keys) - 1, 1)

    @cached_property
    def time_order(self) -> Ints:
        """The sampled events in time order, with ties in the order of the source rows."""
        return np.lexsort((self.row, self.time))

    @cached_property
    def sorted_keys(self) -> TimeKeys:
        """The time keys of `time_order`."""
        return get_time_keys(self, self.time_order)

    @cached_property
    def choice_keys(self) -> Ints:
        """The sorted keys of the unforced choices, after a sentinel of −1: the item, and then the rank."""
        if self.merged_keys is not None:
            return self.merged_keys
        (ranks,) = (~self.forced[self.time_order]).nonzero()
        items: Ints = self.item[self.time_order[ranks]].astype(np.int64)
        return _sort_keys([items << RANK_BITS | ranks])

    def encode_choices(self, log: EventLog, fraction: float) -> Ints:
        """Return the unsorted `choice_keys` of `fraction` of the users of a partition."""
        is_counted: Mask = compute_stream_priorities(log.user_keys) < fraction
        (events,) = (is_counted[log.user] & ~log.forced).nonzero()
        items: Ints = self.find_items(log)[log.item[events]].astype(np.int64)
        return items << RANK_BITS | self.sorted_keys.searchsorted(get_time_keys(log, events))

    def merge_choices(self, parts: Sequence[Ints]) -> Self:
        """Return this sample with the `choice_keys` of all partitions, from `encode_choices`."""
        return replace(self, merged_keys=_sort_keys(parts))

    def find_items(self, log: EventLog) -> Ints:
        """Return the index in `item_ids` of each item of `log`, or −1 if no user chose it."""
        return self.item_ids.get_indexer(log.items.ids)


def get_time_keys(log: EventLog | ChoiceSample, events: Ints | slice = slice(None)) -> TimeKeys:
    """Return the time keys of `events`."""
    return np.asarray(log.time[events] + 1j * log.row[events], np.complex128)


def compute_stream_priorities(user_keys: Ints) -> Floats:
    """Return a uniform value in [0, 1) for each user. A sample of the stream has the lowest ones.

    They are independent of `compute_sample_priorities`, so that the users of a fit are no more likely to be
    counted in the population statistics than those whom it scores.
    """
    return hash_to_uniform(user_keys, 0)


def _sort_keys(parts: Sequence[Ints]) -> Ints:
    keys: Ints = np.concatenate([np.full(1, -1), *parts])
    keys.sort()
    return keys


def _find_first_keys(items: Ints, keys: TimeKeys, item_count: int) -> TimeKeys:
    first_keys = np.full(item_count, np.inf, np.complex128)
    np.minimum.at(first_keys, items, keys)
    return first_keys
