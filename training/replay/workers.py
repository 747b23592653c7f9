"""Runs independent tasks on a thread pool, and reports progress."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import scipy.linalg  # noqa: F401  # a controller limits only the BLAS libraries that are already loaded
from threadpoolctl import ThreadpoolController

from explorank.data.progress import Progress, ignore_progress


@dataclass(frozen=True)
class Workers:
    """A thread pool for fits and replays. numpy releases the GIL, so the threads run in parallel.

    Parameters
    ----------
    jobs : int, optional
        The number of threads. By default, one for each CPU that the process may use. Results do not
        depend on it.
    progress : callable, optional
        Called with a label and a task count. Returns a context manager whose value is called with the
        number of newly completed tasks. By default, progress is not reported.
    """

    jobs: int | None = None
    progress: Progress = ignore_progress

    def map[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], label: str
    ) -> Iterator[Result]:
        """Apply `function` to each task, with BLAS limited to one thread.

        Parameters
        ----------
        function : callable
            Takes one task. Must be thread-safe.
        tasks : sequence
            The arguments of `function`.
        label : str
            The name of this step in the progress report.

        Yields
        ------
        object
            The results in the order of `tasks`, so that floating-point sums do not depend on timing.
        """
        thread_count = min(self.jobs or os.process_cpu_count() or 1, len(tasks))
        pool = ThreadPoolExecutor(max(thread_count, 1))
        with self.progress(label, len(tasks)) as advance, _get_blas_controller().limit(limits=1):

            def run_task(task: Task) -> Result:
                result = function(task)
                advance(1)
                return result

            try:
                yield from pool.map(run_task, tasks) if thread_count > 1 else map(run_task, tasks)
            finally:
                pool.shutdown(cancel_futures=True)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController()
