"""The scores of the standard recommenders. Each counts all users' choices before the event that it scores."""

from collections.abc import Mapping
from functools import cached_property
from typing import Protocol

import numpy as np

from explorank.data.logs.ragged import concatenate_ranges
from explorank.models.arrays import Floats, Ints
from explorank.training.replay.decayed_counts import DecayedCountIndex
from explorank.training.replay.trials import Trials

type Settings = Mapping[str, float]

_MIN_QUERY_WEIGHT = 0.01

# These bound the work of one item-kNN query, however long the log is.
_MAX_HISTORIES_PER_ITEM = 2000
_MAX_NEIGHBOURS = 2000
_MAX_ITEMS_PER_NEIGHBOUR = 500


class Recommender(Protocol):
    def __call__(self, stream: ChoiceStream, event: int, items: Ints, settings: Settings) -> Floats:
        """Return a non-negative score for each of `items`, from the choices before `event`."""


class _GroupIndex:
    """Events sorted by group and then by time, to look up the part of a group that precedes an event."""

    def __init__(self, events: Ints, groups: Ints, time_rank: Ints) -> None:
        self._stride = len(time_rank)
        keys = groups[events].astype(np.int64) * self._stride + time_rank[events]
        order = keys.argsort()
        self._keys = keys[order]
        self.events = events[order]
        self._starts = self._keys.searchsorted(np.arange(groups.max() + 3) * self._stride)

    def find_earlier(self, groups: Ints, rank: int) -> tuple[Ints, Ints]:
        """Return the end in `events`, and the number, of each group's events before the time rank `rank`."""
        groups = np.minimum(groups, len(self._starts) - 2).astype(np.int64)
        ends = self._starts[groups]
        (nonempty,) = (self._starts[groups + 1] > ends).nonzero()
        ends[nonempty] = self._keys.searchsorted(groups[nonempty] * self._stride + rank)
        return ends, ends - self._starts[groups]

    def list_latest(self, groups: Ints, rank: int, limit: int) -> tuple[Ints, Ints]:
        """Return up to `limit` of each group's latest events before `rank`, flattened, and their counts."""
        ends, counts = self.find_earlier(groups, rank)
        counts = np.minimum(counts, limit)
        return self.events[concatenate_ranges(ends - counts, counts)], counts


class ChoiceStream:
    """Indexes of all users' unforced choices, which take memory in proportion to the events and the items.

    A query's event and items are those of `trials.log`. The indexes hold those of `trials.choice_sample`.
    """

    def __init__(self, trials: Trials) -> None:
        self.log = trials.log
        self.sample = sample = trials.choice_sample
        self.time_rank = sample.time_order.argsort()
        self.history: Ints = np.cumsum(sample.position == 0) - 1
        # An item that nobody chose has the index after the last.
        self.sample_items: Ints = sample.find_items(self.log) % (len(sample.item_ids) + 1)
        self._count_indexes: dict[float, DecayedCountIndex] = {}

    @cached_property
    def first_choices(self) -> tuple[_GroupIndex, _GroupIndex]:
        """Each history's first choice of each item, grouped by item and grouped by history."""
        events = np.flatnonzero(self.sample.explored & ~self.sample.forced)
        by_item = _GroupIndex(events, self.sample.item, self.time_rank)
        return by_item, _GroupIndex(events, self.history, self.time_rank)

    def find_rank(self, event: int) -> int:
        """Return the number of sampled events before `event`."""
        return int(self.sample.sorted_keys.searchsorted(complex(self.log.time[event], self.log.row[event])))

    def compute_decayed_counts(self, event: int, items: Ints, half_life: float) -> Floats:
        """Return each item's number of choices before `event`. A choice halves every `half_life` events."""
        if half_life not in self._count_indexes:
            positions = np.arange(len(self.time_rank) + 1, dtype=np.int32)
            self._count_indexes[half_life] = DecayedCountIndex(self.sample, np.full(1, half_life), positions)
        items = self.sample_items[items]
        (chosen,) = (items < len(self.sample.item_ids)).nonzero()
        ranks = np.full(1, self.find_rank(event))
        decayed = np.zeros(len(items))
        decayed[chosen] = self._count_indexes[half_life].compute_counts(items[chosen], ranks)[0]
        return decayed

    def list_recent_items(self, event: int, decay: float, min_weight: float) -> tuple[Ints, Floats]:
        """Return the history's items before `event`, latest first, and their weights `decay` ** age."""
        weights = decay ** np.arange(self.log.position[event], dtype=np.float64)
        weights = weights[weights >= min_weight]
        return self.log.item[event - 1 - np.arange(len(weights))], weights


def score_recent_popularity(stream: ChoiceStream, event: int, items: Ints, settings: Settings) -> Floats:
    """All users' choices of the item, with a `half_life` in events."""
    return stream.compute_decayed_counts(event, items, settings["half_life"])


def score_personal_frequency(stream: ChoiceStream, event: int, items: Ints, settings: Settings) -> Floats:
    """The history's own choices of the item, each weighted by `decay` to the power of its age in steps."""
    return _sum_by_item(*stream.list_recent_items(event, settings["decay"], 1e-6), items)


def score_item_knn(stream: ChoiceStream, event: int, items: Ints, settings: Settings) -> Floats:
    """Σᵢ decay^age(i) · co-occurrences(i, j) / (√(1 + nᵢ) · (3 + nⱼ)^alpha), over the history's items i.

    n counts the histories that have chosen an item, so `alpha` 0.5 is a shrunk cosine. With a `recency_rate`
    above 0, a co-occurrence halves with each 1 / `recency_rate` events since j was chosen. The item-item
    matrix is never built: the sum goes through the histories that share an item with this one.
    """
    by_item, by_history = stream.first_choices
    rank = stream.find_rank(event)
    recent_items, weights = stream.list_recent_items(event, settings["decay"], _MIN_QUERY_WEIGHT)
    recent_items = stream.sample_items[recent_items]
    items = stream.sample_items[items]
    weights = weights / np.sqrt(1 + by_item.find_earlier(recent_items, rank)[1])

    shared, counts = by_item.list_latest(recent_items, rank, _MAX_HISTORIES_PER_ITEM)
    neighbours, inverse = np.unique(stream.history[shared], return_inverse=True)
    similarities = np.bincount(inverse, np.repeat(weights, counts), len(neighbours))
    nearest = np.sort(np.argsort(-similarities, kind="stable")[:_MAX_NEIGHBOURS])

    choices, counts = by_history.list_latest(neighbours[nearest], rank, _MAX_ITEMS_PER_NEIGHBOUR)
    votes = np.repeat(similarities[nearest], counts)
    if rate := settings["recency_rate"]:
        votes = votes * np.exp2((stream.time_rank[choices] - rank) * (rate * stream.sample.weight))
    scores = _sum_by_item(stream.sample.item[choices], votes, items)
    if alpha := settings["alpha"]:
        (positive,) = scores.nonzero()
        scores[positive] /= (3 + by_item.find_earlier(items[positive], rank)[1]) ** alpha
    return scores


def _sum_by_item(keys: Ints, values: Floats, items: Ints) -> Floats:
    """For each of `items`, the sum of the `values` whose key is that item."""
    return np.asarray(np.bincount(keys, values, items.max() + 1)[items], np.float64)
