"""A log whose rows are shuffled once into partitions of whole users, which stay on the workers.

The client receives only sums and two structures of bounded size: the users that a fit reads, and the
`ChoiceSample`, from which each partition computes the population statistics at its events.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.sizeof import sizeof
from distributed import Client, Future

from explorank.data.logs.event_log import EventLog
from explorank.data.logs.signals import select_choices
from explorank.models.arrays import Ints
from explorank.models.errors import InputError
from explorank.training.cluster.connection import gather_results, map_futures
from explorank.training.cluster.parquet_dataset import PARTITION_COLUMN, Chunk, ParquetDataset
from explorank.training.estimators.interface import SAMPLE_BUDGET, compute_sample_costs
from explorank.training.replay.choice_sample import ChoiceSample
from explorank.training.replay.partitions import LocalPartitions, LogFunction, LogSummary, Partitions
from explorank.training.replay.trials import Alternatives, LogSize, Trials
from explorank.training.replay.workers import Workers

DEFAULT_PARTITION_SIZE = 400_000  # events
# In four of five folds, this is the number of events to which one machine fits the rating prior.
DEFAULT_SAMPLE_SIZE = 2_500_000

# The users fetched for fitting cost this many sample budgets. The most restrictive fit, `popularity` in two
# folds, samples from an eighth of them, and that eighth must still fill one budget.
_OVERSAMPLING_FACTOR = 16
_COUNTED_SAMPLES = 16  # popularity counts up to this many times `sample_size` choices, of 8 bytes each


@dataclass(frozen=True, kw_only=True)
class ClusterLog:
    """The rows of a log on a Dask cluster, partitioned by user, as `read_log_on` yields them."""

    client: Client
    dataset: ParquetDataset
    reader_options: dict[str, Any]
    frames: Sequence[Future[Any]]
    sample_size: int

    @classmethod
    def from_dataset(
        cls,
        client: Client,
        dataset: ParquetDataset,
        reader_options: dict[str, Any],
        *,
        partition_size: int = DEFAULT_PARTITION_SIZE,
        sample_size: int = DEFAULT_SAMPLE_SIZE,
        upload: bool = False,
    ) -> Self:
        """Partition the rows. With `upload`, this process reads the files, and sends one chunk at a time."""
        chunks = dataset.plan_chunks(partition_size)
        partition_count = -(-dataset.row_count // partition_size)
        read_chunk = partial(dataset.read_chunk, partition_count=partition_count)
        empty_frame = read_chunk(Chunk(file_index=0, row_groups=range(0), first_row=0))
        if upload:
            uploaded = [client.scatter(read_chunk(chunk), hash=False) for chunk in chunks]
            frames = dd.from_delayed(uploaded, meta=empty_frame, verify_meta=False)
        else:
            frames = dd.from_map(read_chunk, chunks, meta=empty_frame, enforce_metadata=False)
        # Each value of PARTITION_COLUMN goes to the partition with that index.
        shuffled = frames.set_index(
            PARTITION_COLUMN, drop=False, divisions=list(range(partition_count + 1)), shuffle_method="p2p"
        )
        return cls(
            client=client,
            dataset=dataset,
            reader_options=reader_options,
            frames=client.compute(shuffled.to_delayed()),
            sample_size=sample_size,
        )

    def build_partitions(
        self,
        alternatives: Alternatives | None,
        seed: int,
        workers: Workers,
        *,
        detect_avoided_repeats: bool,
        uses_population: bool = True,
    ) -> Partitions:
        """Parse each partition, and fetch the users that a fit may sample."""
        build_log = partial(self.dataset.build_log, reader_options=self.reader_options)
        logs = _PartitionLogs(self.client, map_futures(self.client, build_log, self.frames), workers)
        has_default_alternatives = alternatives is None
        if alternatives is None:
            sizes = logs.run_task(_PartitionTask(_get_log_size, "all", seed), "Reading")
            alternatives = LogSize.from_partitions(sizes).select_alternatives(
                detect_avoided_repeats=detect_avoided_repeats
            )
        results = logs.run_task(_PartitionTask(_summarize_partition, alternatives, seed), "Summarising")
        summaries, costs = zip(*results, strict=True)
        summary = LogSummary.from_partitions(summaries)
        sample_size = self.sample_size if uses_population else 0
        fraction = 1.0
        if summary.has_many_users:
            budget_fraction = _OVERSAMPLING_FACTOR * SAMPLE_BUDGET / max(sum(costs), 1)
            fraction = max(budget_fraction, sample_size / summary.event_count)
        samples = map_futures(
            self.client, partial(self.dataset.sample_users, share=fraction, seed=seed), self.frames
        )
        sample = build_log(pd.concat(gather_results(self.client, samples), ignore_index=True))
        if sample is None:
            raise InputError("the histories are too long for a cluster to sample; remove --scheduler")
        select_choices(sample, sample.target_event)  # raises if no event has that type
        trials = Trials(sample, alternatives, seed)
        trials.has_default_alternatives = has_default_alternatives
        if summary.has_many_users:
            return _ClusterPartitions.from_logs(logs, trials, summary, sample_size=sample_size)
        return LocalPartitions(trials, workers)


@dataclass(frozen=True)
class _PartitionTask:
    """Builds the trials of one partition's log, and applies `function` to them."""

    function: Callable[[Trials, Workers], Any]
    alternatives: Alternatives
    seed: int
    randomized: bool = False

    def __call__(self, log: EventLog | None, choice_sample: ChoiceSample | None) -> list[Any]:
        if log is None:
            return []
        # The copy keeps cached properties out of the log that the worker stores.
        trials = Trials(replace(log), self.alternatives, self.seed)
        if choice_sample:
            trials.choice_sample = choice_sample
        return [self.function(trials.randomize_choices() if self.randomized else trials, Workers(jobs=1))]


@dataclass(frozen=True)
class _PartitionLogs:
    client: Client
    futures: Sequence[Future[Any]]  # each is a log, or None for an empty partition
    workers: Workers
    choice_sample: Future[Any] | None = None

    def run_task(self, task: _PartitionTask, label: str) -> list[Any]:
        """Return the result of `task` for each non-empty partition, in order."""
        futures = map_futures(self.client, task, self.futures, [self.choice_sample] * len(self.futures))
        parts = gather_results(self.client, futures, label, self.workers.progress)
        return [result for results in parts for result in results]

    def map_logs(self, function: Callable[[EventLog], Any]) -> list[Future[Any]]:
        """Apply `function` to each non-empty partition, and leave the results on the workers."""
        return map_futures(self.client, lambda log: function(replace(log)) if log else None, self.futures)


@dataclass(frozen=True)
class _ClusterPartitions:
    trials: Trials
    summary: LogSummary
    logs: _PartitionLogs
    sample_size: int
    randomized: bool = False
    is_distributed = True

    @classmethod
    def from_logs(
        cls, logs: _PartitionLogs, trials: Trials, summary: LogSummary, *, sample_size: int
    ) -> Self:
        """Compute the `ChoiceSample` on the workers, and give it to `trials` and to every later task."""
        client = logs.client
        fraction = sample_size / summary.event_count
        parts = logs.map_logs(partial(ChoiceSample.from_log, fraction=fraction))
        choice_sample = client.submit(_merge_choice_samples, parts, pure=False)
        if 0 < fraction < 1:
            encode_choices = partial(_encode_choices, fraction=_COUNTED_SAMPLES * fraction)
            keys = map_futures(client, encode_choices, logs.futures, [choice_sample] * len(parts))
            choice_sample = client.submit(ChoiceSample.merge_choices, choice_sample, keys, pure=False)
        (trials.choice_sample,) = gather_results(client, [choice_sample])
        return cls(trials, summary, replace(logs, choice_sample=choice_sample), sample_size)

    def map_partitions[Result](
        self, function: Callable[[Trials, Workers], Result], label: str
    ) -> list[Result]:
        task = _PartitionTask(
            function, self.trials.alternatives, self.trials.seed, randomized=self.randomized
        )
        return self.logs.run_task(task, label)

    def transform_logs(self, function: LogFunction) -> Partitions:
        futures = self.logs.map_logs(lambda log: function(log) or None)
        logs = replace(self.logs, futures=futures, choice_sample=None)
        task = _PartitionTask(_get_log_summary, self.trials.alternatives, self.trials.seed)
        summary = LogSummary.from_partitions(logs.run_task(task, "Summarising"))
        return self.from_logs(
            logs, self.trials.transform_log(function), summary, sample_size=self.sample_size
        )

    def randomize_choices(self) -> Partitions:
        return replace(self, trials=self.trials.randomize_choices(), randomized=True)


def _get_log_size(trials: Trials, _: Workers) -> LogSize:
    return trials.log_size


def _get_log_summary(trials: Trials, _: Workers) -> LogSummary:
    return LogSummary.from_trials(trials)


def _summarize_partition(trials: Trials, _: Workers) -> tuple[LogSummary, float]:
    return LogSummary.from_trials(trials), float(compute_sample_costs(trials, SAMPLE_BUDGET).sum())


def _merge_choice_samples(parts: Sequence[ChoiceSample | None]) -> ChoiceSample:
    return ChoiceSample.from_partitions([part for part in parts if part])


def _encode_choices(log: EventLog | None, sample: ChoiceSample, *, fraction: float) -> Ints:
    return sample.encode_choices(replace(log), fraction) if log else np.empty(0, np.int64)


@sizeof.register(EventLog)  # type: ignore[untyped-decorator]
def _estimate_log_bytes(log: EventLog) -> int:
    """Tell Dask how much memory it frees by spilling a partition to disk."""
    choice_set_bytes = 0 if log.choice_sets is None else log.choice_sets.values.nbytes
    optional_bytes = log.inline_features.nbytes + choice_set_bytes + int(sizeof(log.extra_columns))
    return 64 * len(log) + 100 * len(log.users) + log.items.features.nbytes + optional_bytes
