"""The choice sequence: every new choice as a delta without a user id, in one order that all workers share.

An *entry* holds the deltas of one flush. Its *position* is the number of choices up to its end. A model
version's population statistics at a position are its file's snapshot, advanced by the entries after its
`sequence_start`. A *checkpoint* stores such statistics, so that the earlier entries need not be read.
"""

import secrets
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, compress
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from explorank.data.records import CheckpointKey, Event, ModelVersion, SequenceEntry
from explorank.models.arrays import Ints, Mask
from explorank.models.keys import hash_id
from explorank.models.population import TRANSITION_WINDOW, PopulationStatistics, encode_delta
from explorank.models.population.statistics import encode_deltas

ENTRY_PAGE_SIZE = 100
_MAX_ENTRY_CHOICES = 500
_MAX_CHOICES_PER_ADVANCE = 20_000  # bounds the temporary arrays

# Calls a computation on the given number of bytes. A worker moves a large one to a thread.
type Runner = Callable[[int, Callable[[], PopulationStatistics]], PopulationStatistics]


class DeltaBatch(msgspec.Struct, array_like=True, gc=False):
    """Choices in time order. `token` is random, so that a store recognises a retried append."""

    token: bytes
    times: list[int]
    deltas: list[bytes]


class SequenceReader(Protocol):
    """The sequence in a store or in an export."""

    def read_sequence(self, after_position: int, last_position: int, limit: int) -> list[SequenceEntry]:
        """Returns the first `limit` stored entries after `after_position` and up to `last_position`."""

    def list_checkpoints(self) -> list[CheckpointKey]:
        """Returns the key of every checkpoint."""

    def read_checkpoint(self, key: CheckpointKey) -> bytes | None:
        """Returns a checkpoint, or None if it was deleted."""


class PositionedStatistics(NamedTuple):
    """A model version's population statistics at one position of the sequence."""

    statistics: PopulationStatistics
    position: int


_decode_batch = msgspec.msgpack.Decoder(DeltaBatch).decode


def encode_batch(times: list[int], deltas: list[bytes]) -> bytes:
    """Return the body of a new entry."""
    return msgspec.msgpack.encode(DeltaBatch(secrets.token_bytes(8), times, deltas))


class StreamedChoices:
    """The choices of some entries. A concurrent read of the users' logs may or may not include each."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, bytes]] = Counter()

    def add_entries(self, entries: Sequence[SequenceEntry], skipped_times: range) -> None:
        """Add the choices of `entries`, except those whose time is in `skipped_times`."""
        for entry in entries:
            batch = _decode_batch(entry.body)
            choices = zip(batch.times, batch.deltas, strict=True)
            self._counts.update(choice for choice in choices if choice[0] not in skipped_times)

    def find_matches(self, times: Ints, encode_choice: Callable[[int], bytes]) -> Mask:
        """Return which of the choices at `times` are among these. `encode_choice` gives an index's delta."""
        unmatched = self._counts.copy()
        is_match = np.isin(times, [time for time, _ in unmatched])
        for index in np.flatnonzero(is_match).tolist():
            key = int(times[index]), encode_choice(index)
            is_match[index] = unmatched[key] > 0
            unmatched[key] -= 1
        return is_match


class ChoiceCollector:
    """Collects choices user by user, and encodes them in time order."""

    def __init__(self) -> None:
        self._item_ids: list[str] = []  # the users' choices, concatenated
        self._indices = array("q")  # of each collected choice in `_item_ids`
        self._previous_counts = array("b")
        self._times = array("q")
        self._tie_breakers = array("q")

    def __len__(self) -> int:
        return len(self._indices)

    def add_choices(
        self, history: Sequence[Event], indices: Sequence[int], tie_breakers: Sequence[int] | None = None
    ) -> None:
        """Collect the choices at the ascending `indices` of one user's time-ordered `history`."""
        if not indices:
            return
        start = max(indices[0] - TRANSITION_WINDOW, 0)
        offset = len(self._item_ids) - start
        self._item_ids += [sys.intern(choice.item_id) for choice in history[start : indices[-1] + 1]]
        self._indices.extend([offset + index for index in indices])
        self._previous_counts.extend([min(index, TRANSITION_WINDOW) for index in indices])
        self._times.extend([history[index].time for index in indices])
        self._tie_breakers.extend(tie_breakers or [0] * len(indices))

    def sort_choices(self) -> Ints:
        """Return the collected choices' numbers in time order."""
        return np.lexsort((np.asarray(self._tie_breakers), np.asarray(self._times)))

    def keep_latest(self, count: int) -> int:
        """Discard all but the last `count` results of `sort_choices`, and return the earliest kept time."""
        choices: Ints = np.sort(self.sort_choices()[-count:])
        indices: Ints = np.asarray(self._indices)[choices]
        previous_counts: Ints = np.asarray(self._previous_counts)[choices]
        is_kept: Mask = np.zeros(len(self._item_ids), bool)
        for distance in range(TRANSITION_WINDOW + 1):
            is_kept[indices[previous_counts >= distance] - distance] = True
        new_indices: Ints = np.cumsum(is_kept)[indices] - 1
        self._item_ids = list(compress(self._item_ids, is_kept.tobytes()))
        self._indices = array("q", new_indices.tobytes())
        self._previous_counts = array("b", previous_counts.tobytes())
        times = self.get_times(choices)
        self._times = array("q", times.tobytes())
        self._tie_breakers = array("q", np.asarray(self._tie_breakers)[choices].tobytes())
        return int(times.min())

    def find_streamed(self, streamed: StreamedChoices) -> Mask:
        """Return which of the collected choices, by number, are among `streamed`."""
        return streamed.find_matches(np.asarray(self._times), self._encode_choice)

    def get_times(self, choices: Ints) -> Ints:
        """Return the times of some results of `sort_choices`."""
        times: Ints = np.asarray(self._times)[choices]
        return times

    def apply_choices(self, statistics: PopulationStatistics, choices: Ints) -> PopulationStatistics:
        """Return `statistics` advanced by some results of `sort_choices`."""
        item_keys: Ints = np.fromiter(map(hash_id, self._item_ids), np.uint64, len(self._item_ids))
        indices: Ints = np.asarray(self._indices)
        previous_counts: Ints = np.asarray(self._previous_counts)
        for start in range(0, len(choices), _MAX_CHOICES_PER_ADVANCE):
            batch = choices[start : start + _MAX_CHOICES_PER_ADVANCE]
            statistics = statistics.apply_delta(
                encode_deltas(item_keys, indices[batch], previous_counts[batch])
            )
        return statistics

    def iter_batches(self) -> Iterator[tuple[bytes, int]]:
        """Yield all collected choices as the bodies of entries, each with its number of choices."""
        for batch in batched(self.sort_choices().tolist(), _MAX_ENTRY_CHOICES, strict=False):
            times = [self._times[choice] for choice in batch]
            yield encode_batch(times, [*map(self._encode_choice, batch)]), len(batch)

    def _encode_choice(self, choice: int) -> bytes:
        index = self._indices[choice]
        return encode_delta(
            self._item_ids[index], self._item_ids[index - self._previous_counts[choice] : index]
        )


def _run_directly(_: int, compute: Callable[[], PopulationStatistics]) -> PopulationStatistics:
    return compute()


class StatisticsLoader:
    """Computes one model version's statistics at any position. `snapshot` has those of its file."""

    def __init__(
        self,
        reader: SequenceReader,
        record: ModelVersion,
        snapshot: PopulationStatistics,
        run: Runner = _run_directly,
    ) -> None:
        self._reader = reader
        self._statistics_id = record.statistics_id
        self._sequence_start = record.sequence_start
        self._counted_until = record.counted_until
        self._snapshot = snapshot
        self._run = run

    def load_statistics(
        self, position: int, earlier: PositionedStatistics | None = None
    ) -> PositionedStatistics:
        """Return the statistics at `position`. `earlier`, a result at or before it, only saves work."""
        state = (
            earlier
            or self._restore_checkpoint(self._sequence_start - 1, max(position, self._sequence_start))
            or PositionedStatistics(self._snapshot, self._sequence_start)
        )
        while state.position < position:
            entries = self._reader.read_sequence(state.position, position, ENTRY_PAGE_SIZE)
            batches = [_decode_batch(entry.body) for entry in entries]
            is_complete = sum(len(batch.times) for batch in batches) == position - state.position
            # Either many entries remain, or compaction has replaced some by a checkpoint.
            if not is_complete and (restored := self._restore_checkpoint(state.position, position)):
                state = restored
                continue
            byte_count = sum(len(entry.body) for entry in entries)
            state = PositionedStatistics(
                statistics=self._run(byte_count, partial(self._apply_batches, state.statistics, batches)),
                position=entries[-1].position if len(entries) == ENTRY_PAGE_SIZE else position,
            )
        return state

    def _apply_batches(
        self, statistics: PopulationStatistics, batches: list[DeltaBatch]
    ) -> PopulationStatistics:
        deltas = [
            delta
            for batch in batches
            for time, delta in zip(batch.times, batch.deltas, strict=True)
            if self._counted_until is None or time > self._counted_until
        ]
        return statistics.apply_delta(b"".join(deltas))

    def _restore_checkpoint(self, after_position: int, last_position: int) -> PositionedStatistics | None:
        """Return the latest checkpoint in a range of positions."""
        while True:  # until no checkpoint is replaced between the two reads
            keys = [
                key
                for key in self._reader.list_checkpoints()
                if key.statistics_id == self._statistics_id and after_position < key.position <= last_position
            ]
            if not keys:
                return None
            if checkpoint := self._reader.read_checkpoint(max(keys)):
                restore = partial(self._snapshot.restore_checkpoint, checkpoint)
                return PositionedStatistics(self._run(len(checkpoint), restore), max(keys).position)


def iter_entry_pages(
    reader: SequenceReader, after_position: int, last_position: int
) -> Iterator[list[SequenceEntry]]:
    """Yield the stored entries in a range of positions."""
    while entries := reader.read_sequence(after_position, last_position, ENTRY_PAGE_SIZE):
        yield entries
        after_position = entries[-1].position


def get_snapshot_time(population: Mapping[str, Any] | None) -> int | None:
    """Return the time of the last choice that a model file's `population` counts, or None if it has none."""
    return round(max(min(population["until"] * 1e6, 2**62), -(2**62))) if population else None
