"""Runs `evaluate` and the fits on a Dask cluster, over Parquet files that no process loads in full."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from explorank.data.logs.parquet_files import list_parquet_files
from explorank.data.logs.reader import find_files
from explorank.data.signals import validate_target_event
from explorank.models.errors import InputError
from explorank.training.cluster.connection import connect_cluster
from explorank.training.cluster.log import DEFAULT_PARTITION_SIZE, DEFAULT_SAMPLE_SIZE, ClusterLog
from explorank.training.cluster.parquet_dataset import ParquetDataset

__all__ = ["ClusterLog", "read_log_on"]


@contextmanager
def read_log_on(
    scheduler: str,
    events: str | Path,
    items: str | Path | None = None,
    *,
    partition_size: int = DEFAULT_PARTITION_SIZE,
    sample_size: int = DEFAULT_SAMPLE_SIZE,
    **reader_options: Any,
) -> Iterator[ClusterLog]:
    """Read an event log on a Dask cluster, as a context manager.

    Parameters
    ----------
    scheduler : str
        The address of the Dask scheduler, such as `tcp://scheduler:8786`.
    events : path
        A Parquet file, or a directory of them. The workers must see every file at the same path.
    items : path, optional
        The items. Required unless `events` is a directory with `events.parquet` and an `items` file.
    partition_size : int
        The approximate number of events in a partition.
    sample_size : int
        The approximate number of events in each of two samples of users: the one that a fit reads, and the
        one that gives co-occurrences. Popularity at past events is counted from 16 times as many.
    **reader_options
        The other arguments of `read_log`, including `users`.

    Yields
    ------
    ClusterLog
        A log for `evaluate`, `fit_model` and `fit_users`, valid until the context exits.

    Raises
    ------
    InputError
        If the events are empty or not Parquet, or there are no items.
    ExplorankError
        If the scheduler is unreachable or has no workers, a worker cannot see the files, or the cluster
        fails in a way that Dask cannot recover from.
    """
    for name, size in (("partition_size", partition_size), ("sample_size", sample_size)):
        if size < 1:
            raise InputError(f"{name} must be at least 1, got {size}")
    validate_target_event(reader_options.get("target_event"))
    events_source, items_source = find_files(events, items)
    files = [file.absolute() for file in list_parquet_files(Path(str(events_source)))]
    if not files or items_source is None:
        raise InputError("on a cluster, the events must be Parquet files, and --items is required")
    user_column = (reader_options.get("columns") or {}).get("user_id", "user_id")
    dataset = ParquetDataset.from_files(files, user_column)
    if not dataset.row_count:
        raise InputError(f"{events} has no events")
    paths = {
        name: Path(str(path)).absolute()
        for name, path in (("items", items_source), ("users", reader_options.get("users")))
        if path
    }
    with connect_cluster(scheduler, [files[0], *filter(Path.exists, paths.values())]) as client:
        yield ClusterLog.from_dataset(
            client, dataset, reader_options | paths, partition_size=partition_size, sample_size=sample_size
        )
