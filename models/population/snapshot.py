"""The `population` entry of a model file as arrays, and the item statistics that terms read."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.keys import find_key_indices, hash_ids
from explorank.models.population.transitions import MAX_SLOTS

DEFAULT_HALF_LIVES = (30.0, 300.0, 3_000.0, 30_000.0, 300_000.0)  # in choices
HALF_LIFE_COUNT = len(DEFAULT_HALF_LIVES)

# The rows of `compute_item_statistics`: a log count for each half-life, the log age, and the repeat rate.
LONGEST_COUNT_ROW = HALF_LIFE_COUNT - 1
AGE_ROW = HALF_LIFE_COUNT
REPEAT_RATE_ROW = HALF_LIFE_COUNT + 1

EMPTY_POPULATION: Mapping[str, Any] = {
    "half_lives": DEFAULT_HALF_LIVES,
    "until": -np.inf,
    "choice_count": 0,
    "items": [],
    "counts": [],
    "ages": [],
    "repeat_rates": [],
    "transition_counts": [],
    "transitions": "",
}

_PSEUDO_COUNTS = (0.02, 0.05, 0.1, 0.3, 1.0)


class SlotIndex:
    """Maps item keys to consecutive slots that start at `first_slot`, and any other key to 0."""

    def __init__(self, keys: Ints, first_slot: int = 1) -> None:
        self.keys = keys[: MAX_SLOTS - first_slot]
        self.first_slot = first_slot
        order = self.keys.argsort()
        self._sorted_keys = self.keys[order]
        self._slots = np.append(order + first_slot, 0)

    @property
    def end_slot(self) -> int:
        """The first unused slot."""
        return self.first_slot + len(self.keys)

    def find_slots(self, keys: Ints) -> Ints:
        """Return the slot of each key."""
        slots: Ints = self._slots.take(find_key_indices(self._sorted_keys, keys))
        return slots

    def add_keys(self, keys: Ints) -> SlotIndex:
        """Return an index that also has the new `keys`, in the order of their first occurrence."""
        distinct, first_indices = np.unique(keys[self.find_slots(keys) == 0], return_index=True)
        if not len(distinct):
            return self
        return SlotIndex(np.append(self.keys, distinct[first_indices.argsort()]), self.first_slot)


class TransitionTable(NamedTuple):
    """The entries of source slot s are `entries[starts[s] : starts[s + 1]]`."""

    starts: Ints
    entries: Ints

    def get_row(self, slot: int) -> Ints:
        """Return the entries of one source, which are none for a slot beyond the table."""
        if slot + 1 >= len(self.starts):
            return self.entries[:0]
        return self.entries[self.starts[slot] : self.starts[slot + 1]]


class PopulationSnapshot(NamedTuple):
    """The statistics at stream position 0. Arrays have one column for each slot."""

    half_lives: Floats
    choice_count: int
    slot_index: SlotIndex
    counts: Floats  # (HALF_LIFE_COUNT, slots)
    first_positions: Floats  # the stream position of the item's first choice, or infinity
    repeat_rates: Floats
    transitions: TransitionTable

    @classmethod
    def from_file(cls, population: Mapping[str, Any]) -> Self:
        """Decode the `population` entry of a valid model file."""
        counts = np.reshape(population["counts"], (-1, HALF_LIFE_COUNT))
        return cls(
            half_lives=np.array(population["half_lives"], np.float64),
            choice_count=population["choice_count"],
            slot_index=SlotIndex(hash_ids(population["items"])),
            counts=np.concatenate([np.zeros((1, HALF_LIFE_COUNT)), counts]).T.copy(),
            first_positions=-np.array([-np.inf, *population["ages"]]),
            repeat_rates=np.array([0, *population["repeat_rates"]], np.float32),
            transitions=TransitionTable(
                starts=np.cumsum([0, 0, *population["transition_counts"]], dtype=np.intp),
                entries=decode_entries(population["transitions"]),
            ),
        )

    def compute_decay(self, elapsed: Ints | Floats | int) -> Floats:
        """Return the weight of a choice after `elapsed` later choices, shape (HALF_LIFE_COUNT, ...)."""
        exponents = np.multiply.outer(-np.log(2) / self.half_lives, elapsed)
        return np.asarray(np.exp(np.maximum(exponents, -80)))  # avoids slow subnormal numbers

    def compute_item_statistics(self, counts: Floats, ages: Floats, repeat_rates: Floats) -> Floats:
        """Stack `counts` (HALF_LIFE_COUNT, ...), `ages` in choices and `repeat_rates` on the terms' scale.

        Every statistic is 0 for an item that was never chosen, whose age is negative.
        """
        statistics = np.empty((REPEAT_RATE_ROW + 1, *ages.shape), np.float32)
        for row, pseudo_count in enumerate(_PSEUDO_COUNTS):
            statistics[row] = counts[row] / pseudo_count
        statistics[AGE_ROW] = ages.clip(0, self.half_lives[-1] / 3) / (3 * self.half_lives[0])
        logarithms = statistics[:REPEAT_RATE_ROW]
        logarithms += 1
        np.log(logarithms, out=logarithms)
        statistics[REPEAT_RATE_ROW] = repeat_rates
        return statistics


def decode_entries(text: str) -> Ints:
    """Decode transition entries from base64. Raises ValueError if `text` is malformed."""
    return np.frombuffer(b64decode(text, validate=True), "<u4")


def pad_slots(values: Floats, slot_count: int, fill: float = 0.0) -> Floats:
    """Return a copy of `values` (..., slots) with `slot_count` columns."""
    padded = np.full((*values.shape[:-1], slot_count), fill, values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded
