"""The population statistics at each position of the stream of all users' choices."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property
from threading import Lock, RLock
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.keys import hash_ids
from explorank.models.population.snapshot import (
    EMPTY_POPULATION,
    PopulationSnapshot,
    TransitionTable,
    pad_slots,
)
from explorank.training.learned.item_embeddings import (
    EMBEDDING_SIZE,
    MAX_EMBEDDED_CHOICES,
    fit_item_embeddings,
)
from explorank.training.learned.transition_index import TransitionIndex
from explorank.training.replay.choice_sample import ChoiceSample, TimeKeys
from explorank.training.replay.decayed_counts import DecayedCountIndex

_HALF_LIVES = np.array([1 / 3000, 1 / 300, 1 / 30, 1 / 3, 3])  # as fractions of the fitted log's length
_FIRST_CHECKPOINT = 1000
_CHECKPOINT_GROWTH = 1.2
_PRIOR_FIRST_CHOICES = 3  # shrinks the repeat rate of a rare item toward 0

_cache: WeakKeyDictionary[ChoiceSample, dict[int, PopulationStream]] = WeakKeyDictionary()
_cache_lock = Lock()


class PopulationStream:
    """A snapshot, plus the later choices of `sample` in time order. A position counts sampled choices.

    Transition tables, repeat rates and embeddings are those of the latest *checkpoint*, a position at which a
    refit would have recomputed them. The `population` of a model file has the single checkpoint 0. Without
    one, the stream starts empty, and has the half-lives and the checkpoints of a fit.
    """

    def __init__(self, sample: ChoiceSample, population: Mapping[str, Any] | None = None) -> None:
        self.sample = sample
        self.weight = sample.weight
        start = population or {**EMPTY_POPULATION, "half_lives": derive_half_lives(sample)}
        self.snapshot = PopulationSnapshot.from_file(start)
        self._until: float = start["until"]
        is_streamed: Mask = ((sample.time > self._until) & ~sample.forced)[sample.time_order]
        self.events: Ints = sample.time_order[is_streamed].astype(np.int32)
        self._positions_by_rank: Ints = np.append(np.int32(0), is_streamed.cumsum(dtype=np.int32))
        item_keys = hash_ids(list(sample.item_ids))
        self.slot_index = self.snapshot.slot_index.add_keys(item_keys)
        self.slot_count = self.slot_index.end_slot
        self.item_slots = self.slot_index.find_slots(item_keys)
        self.slots: Ints = self.item_slots.astype(np.int32)[sample.item[self.events]]
        self._slot_items: Ints = np.full(self.slot_count, len(item_keys))  # by default, an item of no choice
        self._slot_items[self.item_slots] = np.arange(len(item_keys))
        self._slot_items[0] = len(item_keys)
        self.checkpoints: Ints = np.zeros(1, np.intp)
        if not population:
            growth = max(sample.unforced_count / _FIRST_CHECKPOINT, 1)
            count = int(np.log(growth) / np.log(_CHECKPOINT_GROWTH)) + 1
            positions: Floats = _FIRST_CHECKPOINT * _CHECKPOINT_GROWTH ** np.arange(count) / self.weight
            self.checkpoints = np.append(0, positions.astype(np.intp))
        self._results: dict[tuple[str, int], Any] = {}
        self._lock = RLock()

    def find_positions(self, keys: TimeKeys) -> Ints:
        """Return the number of streamed choices before each of the time `keys`."""
        return self._positions_by_rank[self.sample.sorted_keys.searchsorted(keys)].astype(np.intp)

    def compute_counts(self, slots: Ints, positions: Ints) -> Floats:
        """Return the decayed counts (half-lives, ...) of `slots` at `positions`. The arguments broadcast."""
        index = self._get_result("counts", 0, self._build_count_index)
        ranks = self._positions_by_rank.searchsorted(positions.astype(np.int32))
        streamed = index.compute_counts(self._slot_items[slots], ranks)
        if not len(self.snapshot.slot_index.keys):
            return streamed
        initial = self.snapshot.counts.take(slots * (slots < self.snapshot.slot_index.end_slot), axis=1)
        elapsed: Floats = positions * self.weight
        streamed += np.multiply(initial, self.snapshot.compute_decay(elapsed))
        return streamed

    @cached_property
    def first_positions(self) -> Floats:
        """The position of each slot's first choice by any user, or infinity."""
        positions = pad_slots(self.snapshot.first_positions / self.weight, self.slot_count, np.inf)
        np.minimum.at(positions, self.slots, np.arange(len(self.slots), dtype=np.float64))
        keys = self.sample.first_unforced_keys
        is_streamed: Mask = (keys.real > self._until) & np.isfinite(keys)
        np.minimum.at(positions, self.item_slots[is_streamed], self.find_positions(keys[is_streamed]))
        positions[0] = np.inf
        return positions

    @property
    def transitions(self) -> TransitionIndex:
        """The transition entries of the stream."""
        return self._get_result(
            "index", 0, lambda: TransitionIndex(self.sample, self.events, self.item_slots)
        )

    def get_table(self, checkpoint: int) -> TransitionTable:
        """Return the summed transitions at a checkpoint."""
        if not checkpoint:
            return self.snapshot.transitions
        return self._get_result("table", checkpoint, lambda: self.transitions.build_table(checkpoint))

    def get_repeat_rates(self, checkpoint: int) -> Floats:
        """Return the fraction of each slot's choices before a checkpoint that were repeats."""

        def compute_rates() -> Floats:
            if not checkpoint:
                return pad_slots(self.snapshot.repeat_rates, self.slot_count)
            slots = self.slots[:checkpoint]
            is_repeat: Mask = ~self.sample.explored[self.events[:checkpoint]]
            repeat_counts: Floats = np.bincount(slots, is_repeat, self.slot_count) * self.weight
            repeat_counts[0] = 0
            counts: Floats = np.bincount(slots, minlength=self.slot_count) * self.weight
            return compute_repeat_rates(repeat_counts, counts)

        return self._get_result("repeat_rates", checkpoint, compute_rates)

    def get_embeddings(self, checkpoint: int) -> tuple[Ints, Floats]:
        """Return the row of each item of `sample` in the embeddings at a checkpoint, and those.

        The row −1 has zeros. It is that of an item without an embedding, and that of the item −1.
        """

        def fit_embeddings() -> tuple[Ints, Floats]:
            events = self.events[max(checkpoint - MAX_EMBEDDED_CHOICES, 0) : checkpoint]
            # By key, because the order of the users depends on the partitions, and rounding depends on it.
            users: Ints = self.sample.user_keys[self.sample.user[events]]
            items, vectors = fit_item_embeddings(users, self.sample.item[events])
            rows = np.full(len(self.item_slots) + 1, -1, np.int32)
            rows[items] = np.arange(len(items))
            return rows, np.concatenate([vectors, np.zeros((1, EMBEDDING_SIZE), np.float32)])

        return self._get_result("embeddings", checkpoint, fit_embeddings)

    def _build_count_index(self) -> DecayedCountIndex:
        first_rank = int(np.count_nonzero(self.sample.time <= self._until))
        return DecayedCountIndex(self.sample, self.snapshot.half_lives, self._positions_by_rank, first_rank)

    def _get_result[Result](self, name: str, checkpoint: int, compute: Callable[[], Result]) -> Result:
        """Compute a result once, however many folds need it at the same time."""
        if (name, checkpoint) not in self._results:
            with self._lock:
                if (name, checkpoint) not in self._results:
                    self._results[name, checkpoint] = compute()
        result: Result = self._results[name, checkpoint]
        return result


def get_stream(sample: ChoiceSample, population: Mapping[str, Any] | None = None) -> PopulationStream:
    """Return the cached `PopulationStream`, which all folds and all partitions of one process share."""
    key = hash(msgspec.json.encode(population))
    with _cache_lock:
        streams = _cache.setdefault(sample, {})
        if key not in streams:
            # A reference to `sample` itself would keep the cache entry alive.
            streams[key] = PopulationStream(copy(sample), population)
        return streams[key]


def derive_half_lives(sample: ChoiceSample) -> list[float]:
    """Return the half-lives, in choices, of a model that is fitted to the log of `sample`."""
    half_lives: Floats = np.maximum(_HALF_LIVES * sample.event_count, 1)
    return list(half_lives.round().tolist())


def compute_repeat_rates(repeat_counts: Floats, choice_counts: Floats) -> Floats:
    """Return the shrunk fraction of each item's choices that were repeats."""
    return repeat_counts / (choice_counts + _PRIOR_FIRST_CHOICES)
