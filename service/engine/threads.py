"""Runs long computations on a thread, so that they do not block the worker's event loop."""

from collections.abc import Callable

import gevent


def run_in_thread[T](is_expensive: bool, function: Callable[[], T]) -> T:
    """Call `function`, on a thread if `is_expensive`. It must not use the store."""
    if not is_expensive:
        return function()

    # gevent prints an exception that escapes a thread, and its message may contain request data.
    def capture_result() -> tuple[T] | Exception:
        try:
            return (function(),)
        except Exception as error:
            return error

    result: tuple[T] | Exception = gevent.get_hub().threadpool.apply(capture_result)
    if isinstance(result, Exception):
        raise result
    return result[0]
