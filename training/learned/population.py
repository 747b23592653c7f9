"""The population statistics at the time of each event of a log, from all users' earlier choices."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from explorank.data.logs.event_log import EventLog
from explorank.models.arrays import Floats, Ints
from explorank.models.keys import hash_ids
from explorank.models.learned.item_lookup import build_item_lookups
from explorank.models.model import Model
from explorank.models.population.schema import MAX_SNAPSHOT_ITEMS
from explorank.models.population.snapshot import DEFAULT_HALF_LIVES, EMPTY_POPULATION, HALF_LIFE_COUNT
from explorank.models.population.transitions import get_targets, get_weights, pack_entries
from explorank.training.learned.population_stream import (
    PopulationStream,
    compute_repeat_rates,
    derive_half_lives,
    get_stream,
)
from explorank.training.replay.choice_sample import get_time_keys
from explorank.training.replay.partitions import Partitions
from explorank.training.replay.trials import Trials
from explorank.training.replay.workers import Workers


class PopulationReplay:
    """`PopulationStatistics` at any event of `log`, which may be one partition of the log of `stream`."""

    def __init__(self, stream: PopulationStream, log: EventLog, model: Model | None = None) -> None:
        self.stream = stream
        self.log = log
        item_keys = hash_ids(list(log.items.ids))
        self.item_slots = stream.slot_index.find_slots(item_keys)
        self.slot_items = np.zeros(stream.slot_count, np.intp)  # the inverse of `item_slots`
        self.slot_items[self.item_slots] = np.arange(len(self.item_slots))
        self._sample_items = stream.sample.find_items(log)
        self._model_embeddings: Floats | None = None
        if model:
            self._model_embeddings = build_item_lookups(model.learned or {})[1][item_keys].astype(np.float32)

    @classmethod
    def from_model(cls, model: Model, trials: Trials) -> Self:
        """Reproduce a service that serves `model` and receives the log's choices after its snapshot."""
        return cls(get_stream(trials.choice_sample, model.population or EMPTY_POPULATION), trials.log, model)

    @classmethod
    def from_trials(cls, trials: Trials) -> Self:
        """Use only the log's earlier choices, from all users."""
        return cls(get_stream(trials.choice_sample), trials.log)

    def select_events(self, events: Ints) -> EventPopulations:
        """Return the `PopulationView` at `events` (B,)."""
        positions = self.stream.find_positions(get_time_keys(self.log, events))
        checkpoints = self.stream.checkpoints
        return EventPopulations(
            self, positions, checkpoints[checkpoints.searchsorted(positions, "right") - 1]
        )

    def get_embeddings(self, checkpoint: int, items: Ints) -> Floats:
        """Return the embeddings of the log's `items` at a checkpoint. A missing item has zeros."""
        if self._model_embeddings is not None:
            return self._model_embeddings.take(items, axis=0)
        rows, vectors = self.stream.get_embeddings(checkpoint)
        return vectors.take(rows[self._sample_items[items]], axis=0)


@dataclass(frozen=True)
class EventPopulations:
    """The `PopulationView` at B events, given their stream `positions` and `checkpoints`."""

    replay: PopulationReplay
    positions: Ints
    checkpoints: Ints

    @property
    def slot_count(self) -> int:
        return self.replay.stream.slot_count

    @property
    def choice_counts(self) -> Ints:
        stream = self.replay.stream
        return stream.snapshot.choice_count + (self.positions * stream.weight).astype(np.intp)

    def get_counts(self, slots: Ints) -> Floats:
        return self.replay.stream.compute_counts(slots, self.positions[:, None])

    def get_item_statistics(self, slots: Ints) -> Floats:
        stream = self.replay.stream
        rates = self._gather_by_checkpoint(
            slots, lambda checkpoint, rows: stream.get_repeat_rates(checkpoint)[rows]
        )
        ages = (self.positions[:, None] - stream.first_positions[slots]) * stream.weight
        return stream.snapshot.compute_item_statistics(self.get_counts(slots), ages, rates)

    def list_transition_rows(self, choices: Ints | int, sources: Ints) -> list[Ints]:
        stream = self.replay.stream
        choices = np.broadcast_to(choices, sources.shape)
        checkpoints: Ints = self.checkpoints[choices]
        rows = [sources] * (2 * len(sources))
        rows[1::2] = stream.transitions.list_recent_rows(sources, checkpoints, self.positions[choices])
        for checkpoint in set(checkpoints.tolist()):
            starts, entries = stream.get_table(checkpoint)
            (indices,) = (checkpoints == checkpoint).nonzero()
            begins, ends = starts.take(sources[indices] + [[0], [1]], mode="clip").tolist()
            for index, begin, end in zip(indices.tolist(), begins, ends, strict=True):
                rows[2 * index] = entries[begin:end]
        return rows

    def get_embeddings(self, items: Ints) -> Floats:
        """Return `EncodedItems.embeddings` of the log's `items` (B or 1, n)."""
        return self._gather_by_checkpoint(items, self.replay.get_embeddings)

    def _gather_by_checkpoint(self, indices: Ints, look_up: Callable[[int, Ints], Floats]) -> Floats:
        """Apply `look_up` to each event's row of `indices` (B or 1, n), with the event's checkpoint."""
        checkpoints, groups = np.unique(self.checkpoints, return_inverse=True)
        if len(checkpoints) == 1:
            return look_up(int(checkpoints[0]), indices)
        indices = np.broadcast_to(indices, (len(groups), indices.shape[1]))
        parts = [
            look_up(checkpoint, indices[groups == group])
            for group, checkpoint in enumerate(checkpoints.tolist())
        ]
        order = groups.argsort(kind="stable").argsort()
        ordered: Floats = np.concatenate(parts)[order]
        return ordered


def build_embedding_entry(stream: PopulationStream) -> dict[str, Any]:
    """Return the entry `learned.tastes` of a model file, as of the end of `stream`."""
    rows, vectors = stream.get_embeddings(len(stream.events))
    (items,) = (rows >= 0).nonzero()
    embedded = vectors[rows[items]].astype(np.float64).round(3)
    return {"items": stream.sample.item_ids[items].tolist(), "vectors": embedded.tolist()}


def build_population_entry(
    partitions: Partitions, *, with_transitions: bool, half_lives: Sequence[float] = DEFAULT_HALF_LIVES
) -> dict[str, Any]:
    """Return the entry `population` of a model file. It counts every choice of every partition."""
    sample = partitions.trials.choice_sample
    stream = get_stream(sample)
    end = len(stream.events)
    tables = partitions.map_partitions(partial(_count_choices, half_lives), "Counting")
    totals: Floats = (
        pd.concat(tables).groupby(level=0).sum().reindex(sample.item_ids, fill_value=0).to_numpy()
    )
    counts: Floats = totals[:, :HALF_LIFE_COUNT]
    repeat_rates = compute_repeat_rates(totals[:, -2], totals[:, -1])
    longest_counts: Floats = counts[:, -1] * (stream.item_slots > 0)
    kept_count = min(np.count_nonzero(longest_counts), MAX_SNAPSHOT_ITEMS)
    items = np.sort(np.argsort(-longest_counts, kind="stable")[:kept_count])
    slots = stream.item_slots[items]
    ages: Floats = (end - stream.first_positions[slots]) * stream.weight
    file_slots = np.zeros(stream.slot_count, np.intp)
    file_slots[slots] = np.arange(1, len(slots) + 1)
    table = stream.get_table(end if with_transitions else 0)
    sources = file_slots[: len(table.starts) - 1].repeat(np.diff(table.starts))
    targets = file_slots[get_targets(table.entries)]
    (kept,) = ((sources > 0) & (targets > 0)).nonzero()
    kept = kept[sources[kept].argsort(kind="stable")]
    weights = (get_weights(table.entries[kept], is_near=is_near) for is_near in (False, True))
    return {
        "half_lives": list(map(float, half_lives)),
        "until": sample.end_time,
        "choice_count": sample.unforced_count,
        "items": sample.item_ids[items].tolist(),
        "counts": counts[items].round(6).tolist(),
        "ages": ages.clip(1, sample.unforced_count).astype(int).tolist(),
        "repeat_rates": repeat_rates[items].round(3).tolist(),
        "transition_counts": np.bincount(sources[kept], minlength=len(slots) + 1)[1:].tolist(),
        "transitions": b64encode(pack_entries(targets[kept], *weights).astype("<u4").tobytes()).decode(),
    }


def was_fitted_to(model: Model, trials: Trials) -> bool:
    """Return whether the model's `population` is one that a fit to the whole log of `trials` writes."""
    sample = trials.choice_sample
    population = model.population or EMPTY_POPULATION
    return bool(
        (population["until"], population["choice_count"]) == (sample.end_time, sample.unforced_count)
        and list(population["half_lives"]) == derive_half_lives(sample)
        and pd.Index(population["items"]).isin(sample.item_ids).all()
    )


def _count_choices(half_lives: Sequence[float], trials: Trials, _: Workers) -> pd.DataFrame:
    """By item id: the final count under each half-life, the number of repeats, and the number of choices."""
    log = trials.log
    stream = get_stream(trials.choice_sample)
    (events,) = (~log.forced).nonzero()
    # Half a row later, so that a choice is not counted among those that follow it.
    positions = stream.find_positions(get_time_keys(log, events) + 0.5j)
    elapsed: Floats = (len(stream.events) - positions) * stream.weight
    count_by_item = partial(np.bincount, log.item[events], minlength=len(log.items.ids))
    columns = [count_by_item(np.exp2(-elapsed / half_life)) for half_life in half_lives]
    columns += [count_by_item(~log.explored[events]), count_by_item()]
    return pd.DataFrame(np.column_stack(columns), log.items.ids)[columns[-1] > 0]
