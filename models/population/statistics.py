"""Population statistics that start from a model file's snapshot, and advance by one delta for each choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np

from explorank.models.arrays import Floats, Ints
from explorank.models.keys import hash_id
from explorank.models.population.snapshot import PopulationSnapshot, SlotIndex, pad_slots
from explorank.models.population.transitions import MAX_RECENT_ENTRIES, TRANSITION_WINDOW, build_entries

_NO_ENTRIES = np.empty(0, np.uint32)


class PopulationView(Protocol):
    """The population statistics at the time of each of B choices. Serving is the case B = 1."""

    @property
    def slot_count(self) -> int:
        """An upper bound on all slots."""

    @property
    def choice_counts(self) -> Ints:
        """The number of choices that the statistics have counted, shape (B,)."""

    def get_counts(self, slots: Ints) -> Floats:
        """Return the decayed counts (half-lives, B, n) of `slots` (B or 1, n)."""

    def get_item_statistics(self, slots: Ints) -> Floats:
        """Return `PopulationSnapshot.compute_item_statistics` of `slots` (B or 1, n), shape (·, B, n)."""

    def list_transition_rows(self, choices: Ints | int, sources: Ints) -> list[Ints]:
        """Return the snapshot entries and then the recent entries of each of `sources`, at its choice."""


def encode_delta(item_id: str, previous_item_ids: Sequence[str]) -> bytes:
    """Return the delta of one choice, given the user's earlier choices, oldest first.

    A delta holds item keys only: the number of earlier items, the chosen item, then the earlier items, newest
    first. A concatenation of deltas is a delta.
    """
    previous = previous_item_ids[-TRANSITION_WINDOW:]
    return np.array([len(previous), hash_id(item_id), *map(hash_id, reversed(previous))], "<u8").tobytes()


def encode_deltas(item_keys: Ints, indices: Ints, previous_counts: Ints) -> bytes:
    """Return the concatenated deltas of the choices at `indices` of `item_keys`, which holds histories."""
    distances = np.arange(TRANSITION_WINDOW + 1)
    words: Ints = np.empty((len(indices), TRANSITION_WINDOW + 2), "<u8")
    words[:, 0] = previous_counts
    words[:, 1:] = item_keys.take(indices[:, None] - distances, mode="clip")
    is_used = np.arange(TRANSITION_WINDOW + 2) < previous_counts[:, None] + 2
    return words[is_used].tobytes()


@dataclass(frozen=True, eq=False)
class PopulationStatistics:
    """The `PopulationView` after `position` choices since `snapshot`. Immutable, so threads share it."""

    snapshot: PopulationSnapshot
    position: int
    new_items: SlotIndex  # the items that the snapshot lacks
    counts: Floats  # (half-lives, slots)
    first_positions: Floats
    recent_entries: Sequence[Ints]  # by source slot, oldest first

    @classmethod
    def from_file(cls, population: Mapping[str, Any]) -> Self:
        """Return the statistics at the `population` entry of a valid model file."""
        snapshot = PopulationSnapshot.from_file(population)
        return cls(
            snapshot=snapshot,
            position=0,
            new_items=SlotIndex(np.empty(0, np.uint64), snapshot.slot_index.end_slot),
            counts=snapshot.counts,
            first_positions=snapshot.first_positions,
            recent_entries=[_NO_ENTRIES] * snapshot.slot_index.end_slot,
        )

    @property
    def slot_count(self) -> int:
        return self.new_items.end_slot

    @property
    def choice_counts(self) -> Ints:
        return np.array([self.snapshot.choice_count + self.position])

    def apply_delta(self, delta: bytes) -> Self:
        """Return the statistics after the choices in `delta`, however those were grouped into calls."""
        if not delta:
            return self
        keys, lags = _decode_delta(delta)
        slots = self.snapshot.slot_index.find_slots(keys)
        new_items = self.new_items.add_keys(keys[slots == 0])
        slots += new_items.find_slots(keys)
        is_choice = lags < 0
        chosen = slots[is_choice]
        offsets = np.arange(len(chosen))

        counts = pad_slots(self.counts, new_items.end_slot)
        counts *= self.snapshot.compute_decay(len(chosen))[:, None]
        counts[counts < 1e-30] = 0  # avoids slow subnormal numbers
        np.add.at(counts, (slice(None), chosen), self.snapshot.compute_decay(offsets[::-1]) * (chosen > 0))
        first_positions = pad_slots(self.first_positions, new_items.end_slot, np.inf)
        np.minimum.at(first_positions, chosen, np.where(chosen > 0, self.position + offsets, np.inf))

        pair_choices = chosen[is_choice.cumsum() - 1]
        is_pair = ~is_choice & (slots > 0) & (pair_choices > 0)
        recent_entries = [*self.recent_entries, *[_NO_ENTRIES] * (new_items.end_slot - self.slot_count)]
        _append_entries(recent_entries, *build_entries(pair_choices[is_pair], slots[is_pair], lags[is_pair]))
        return replace(
            self,
            position=self.position + len(chosen),
            new_items=new_items,
            counts=counts,
            first_positions=first_positions,
            recent_entries=recent_entries,
        )

    def to_checkpoint(self) -> bytes:
        """Serialise everything that has changed since the snapshot."""
        buffer = BytesIO()
        np.savez(
            buffer,
            position=self.position,
            keys=self.new_items.keys,
            counts=self.counts,
            first_positions=self.first_positions,
            ends=np.cumsum(list(map(len, self.recent_entries))),
            entries=np.concatenate(self.recent_entries),
        )
        return buffer.getvalue()

    def restore_checkpoint(self, checkpoint: bytes) -> Self:
        """Return the statistics that `to_checkpoint` serialised. They must have had the same snapshot."""
        with np.load(BytesIO(checkpoint)) as arrays:
            return replace(
                self,
                position=int(arrays["position"]),
                new_items=SlotIndex(arrays["keys"], self.new_items.first_slot),
                counts=arrays["counts"],
                first_positions=arrays["first_positions"],
                recent_entries=np.split(arrays["entries"], arrays["ends"][:-1]),
            )

    def resolve_slots(self, snapshot_slots: Ints, keys: Ints) -> Ints:
        """Return the slots of the items with these `keys`, given their slots in the snapshot."""
        if not len(self.new_items.keys) or snapshot_slots.all():
            return snapshot_slots
        slots: Ints = snapshot_slots + self.new_items.find_slots(keys)  # no item is in both
        return slots

    def get_counts(self, slots: Ints) -> Floats:
        return self.counts.take(slots, axis=1)

    def get_item_statistics(self, slots: Ints) -> Floats:
        return self._item_statistics.take(slots, axis=1)

    def list_transition_rows(self, choices: Ints | int, sources: Ints) -> list[Ints]:
        get_row = self.snapshot.transitions.get_row
        return [row for slot in sources.tolist() for row in (get_row(slot), self.recent_entries[slot])]

    @cached_property
    def _item_statistics(self) -> Floats:
        repeat_rates = pad_slots(self.snapshot.repeat_rates, self.slot_count)
        ages = self.position - self.first_positions
        return self.snapshot.compute_item_statistics(self.counts, ages, repeat_rates)


def _decode_delta(delta: bytes) -> tuple[Ints, Ints]:
    """Return every key in `delta`, and its lag: −1 for a chosen item, 0 for the one before it, and so on."""
    words = np.frombuffer(delta, "<u8")
    lags: list[int] = []  # −2 marks a length
    while len(lags) < len(words):
        previous_count = int(words[len(lags)])
        if previous_count > min(TRANSITION_WINDOW, len(words) - len(lags) - 2):
            raise ValueError(f"delta is malformed at byte {8 * len(lags)}; expected `encode_delta` results")
        lags += range(-2, previous_count)
    lag_array = np.array(lags)
    return words[lag_array > -2], lag_array[lag_array > -2]


def _append_entries(rows: list[Ints], sources: Ints, entries: Ints) -> None:
    """Replace each source's array in `rows` by one that ends with its new `entries`."""
    order = sources.ravel().argsort(kind="stable")
    distinct, starts = np.unique(sources.ravel()[order], return_index=True)
    entries = entries.ravel()[order]
    bounds = pairwise([*starts.tolist(), len(entries)])
    for source, (start, end) in zip(distinct.tolist(), bounds, strict=True):
        start = max(start, end - MAX_RECENT_ENTRIES)
        dropped_count = max(len(rows[source]) + end - start - MAX_RECENT_ENTRIES, 0)
        rows[source] = np.concatenate([rows[source][dropped_count:], entries[start:end]])
