"""Connects to a Dask scheduler, runs tasks on its workers, and reports their failures as one error type."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Future, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm.core import CommClosedError

from explorank.data.progress import Progress, ignore_progress
from explorank.models.errors import ExplorankError

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 120  # for a replacement, after all workers were lost
_POLL_SECONDS = 0.02
_WORKER_POLL_SECONDS = 1.0
_DASK_CONFIG = {
    "dataframe.convert-string": False,
    "distributed.admin.large-graph-warning-threshold": "1GB",  # a task may hold fitted models
}


class ClusterFailureError(ExplorankError):
    """The cluster lost data or a connection that Dask cannot restore. A new attempt may succeed."""


@contextmanager
def connect_cluster(scheduler: str, required_paths: Sequence[Path] = ()) -> Iterator[Client]:
    """Yield a client of `scheduler`, whose workers have explorank and can see `required_paths`."""
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ExplorankError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
    try:
        with client, client.as_current(), dask.config.set(_DASK_CONFIG):
            _validate_workers(client, scheduler, required_paths)
            yield client
    except KilledWorker:
        raise ClusterFailureError(
            f"several workers of the Dask scheduler at {scheduler} died during the same task; "
            "check their logs, and give each more memory or fewer threads"
        ) from None
    except (CancelledError, ClosedClientError, CommClosedError) as error:
        raise ClusterFailureError(
            f"lost the Dask scheduler at {scheduler}, or a worker that held data: {error}"
        ) from None


def map_futures(client: Client, function: Callable[..., Any], *futures: Sequence[Any]) -> list[Future[Any]]:
    """Like `client.map`, but `function`, which may be large, is sent to each worker only once."""
    # Dask unpickles it in the worker's event loop. In a task's thread, its imports could deadlock with those.
    shared = client.submit(_get_function, function, pure=False)
    return list(client.map(_call_function, [shared] * len(futures[0]), *futures, pure=False))


def gather_results(
    client: Client, futures: Sequence[Future[Any]], label: str = "", progress: Progress = ignore_progress
) -> list[Any]:
    """Return the results in order, or raise the first exception. Dask reruns the tasks of a lost worker."""
    pending = list(futures)
    next_check_time = time.monotonic() + _WORKER_POLL_SECONDS
    with progress(label, len(futures)) as advance:
        while pending:
            time.sleep(_POLL_SECONDS)
            done = {future for future in pending if future.done()}
            for future in done:
                if future.status != "finished":
                    future.result()  # raises
            advance(len(done))
            pending = [future for future in pending if future not in done]
            if time.monotonic() > next_check_time:
                if not _wait_for_worker(client, _WORKER_TIMEOUT_SECONDS):
                    raise ClusterFailureError(
                        f"all Dask workers were lost, and none connected within {_WORKER_TIMEOUT_SECONDS} s"
                    )
                next_check_time = time.monotonic() + _WORKER_POLL_SECONDS
    return list(client.gather(futures))


def _validate_workers(client: Client, scheduler: str, required_paths: Sequence[Path]) -> None:
    if not _wait_for_worker(client, _CONNECT_TIMEOUT_SECONDS):
        raise ExplorankError(
            f"the Dask scheduler at {scheduler} has no workers; start some with `dask worker`"
        )
    for worker, result in client.run(_find_missing_path, required_paths, on_error="return").items():
        # An `OSError` is that of a lost worker. An `ImportError` arrives as a plain `Exception`.
        if isinstance(result, Exception) and not isinstance(result, OSError):
            raise ExplorankError(
                f"the Dask worker {worker} cannot run explorank: {result}; install this version there"
            )
        if isinstance(result, Path):
            raise ExplorankError(
                f"the Dask worker {worker} cannot see {result}; mount the files at the same path on each"
            )


def _wait_for_worker(client: Client, timeout: float) -> bool:
    try:
        client.wait_for_workers(1, timeout=timeout)
    except TimeoutError:
        return False
    return True


def _find_missing_path(paths: Sequence[Path]) -> Path | None:
    return next((path for path in paths if not path.exists()), None)


def _get_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _call_function(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
