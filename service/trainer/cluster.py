"""Sends all of the store's choices to a Dask cluster, whose workers reach neither the store nor this disk."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from explorank.service.trainer.sample import LogFiles
from explorank.training.cluster.connection import ClusterFailureError, connect_cluster
from explorank.training.cluster.log import DEFAULT_PARTITION_SIZE, DEFAULT_SAMPLE_SIZE, ClusterLog
from explorank.training.cluster.parquet_dataset import ParquetDataset
from explorank.training.replay.partitions import Partitions, partition_log
from explorank.training.replay.workers import Workers

_ATTEMPT_COUNT = 3
_TYPICAL_COLUMN_COUNT = 40  # events with more columns, as with inline features, get smaller partitions

_logger = logging.getLogger("explorank")


def validate_cluster(scheduler: str) -> None:
    """Raise `ExplorankError` unless `scheduler` is reachable, and has workers with explorank."""
    with connect_cluster(scheduler):
        pass


def run_on_cluster[Result](
    scheduler: str, files: LogFiles, function: Callable[[Partitions], Result]
) -> Result:
    """Upload `files`, and apply `function`. Dask cannot recompute an upload, so a failure repeats both."""
    for attempt in range(1, _ATTEMPT_COUNT):
        try:
            return _run_attempt(scheduler, files, function)
        except ClusterFailureError as error:
            _logger.warning("attempt %d of %d failed: %s", attempt, _ATTEMPT_COUNT, error)
    return _run_attempt(scheduler, files, function)


def _run_attempt[Result](scheduler: str, files: LogFiles, function: Callable[[Partitions], Result]) -> Result:
    dataset = ParquetDataset.from_files([files.directory / "events.parquet"], "user_id")
    scale = min(_TYPICAL_COLUMN_COUNT / len(dataset.column_types), 1)
    with connect_cluster(scheduler) as client:
        log = ClusterLog.from_dataset(
            client,
            dataset,
            {"items": (files.directory / "items.parquet").read_bytes(), "features": files.features},
            partition_size=int(scale * DEFAULT_PARTITION_SIZE),
            sample_size=int(scale * DEFAULT_SAMPLE_SIZE),
            upload=True,
        )
        partitions = partition_log(log, "all", 0, Workers(jobs=1), require_choices=False)
        if files.target_event:  # not a reader option, because no event of the type is not an error here
            partitions = partitions.transform_logs(partial(replace, target_event=files.target_event))
        return function(partitions)
