"""Combines the commands of concurrent requests, so that they share one round trip to the store."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import gevent
from gevent.monkey import is_module_patched

from explorank.service.errors import UnavailableError


class _Group[Command, Reply]:
    """Commands that are sent together. The caller that creates the group sends it."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.outcome: list[Reply] | Exception | None = None
        self.pending_lock = threading.Lock()  # held until `outcome` is set
        self.pending_lock.acquire()


class CommandCoalescer[Command, Reply]:
    """Calls `send` once for all the commands that are submitted in one iteration of the event loop.

    With `is_serial`, one group is sent at a time, and the commands that arrive meanwhile form the next.
    Writes then also share one disk sync and one wait for replicas.
    """

    def __init__(self, send: Callable[[Sequence[Command]], list[Reply]], *, is_serial: bool) -> None:
        self._send = send
        self._send_lock = threading.Lock() if is_serial else nullcontext()
        self._group_lock = threading.Lock()
        self._open_group: _Group[Command, Reply] | None = None
        self._last_error: Exception | None = None

    def submit_commands(self, commands: Sequence[Command]) -> list[Reply]:
        """Returns each command's reply, or raises the error of its group or of the one that it waited for."""
        previous_error = self._last_error
        with self._group_lock:
            is_sender = self._open_group is None
            group = self._open_group = self._open_group or _Group()
            start = len(group.commands)
            group.commands += commands
        if is_sender:
            self._send_group(group, previous_error)
        else:
            with group.pending_lock:
                pass
        if isinstance(group.outcome, list):
            return group.outcome[start : start + len(commands)]
        raise group.outcome or UnavailableError("the request to the store was interrupted")

    def _send_group(self, group: _Group[Command, Reply], previous_error: Exception | None) -> None:
        try:
            with self._send_lock:
                if self._last_error is not previous_error:  # sending would wait for a second timeout
                    group.outcome = self._last_error
                    return
                _run_ready_requests()
                self._close_group()
                try:
                    group.outcome = self._send(group.commands)
                except Exception as error:
                    group.outcome = self._last_error = error
        finally:
            if self._open_group is group:
                self._close_group()
            group.pending_lock.release()

    def _close_group(self) -> None:
        with self._group_lock:
            self._open_group = None


def _run_ready_requests() -> None:
    """In a worker, runs every request that has arrived until it blocks. This does not wait for any.

    `gevent.sleep(0)` would not poll the sockets, so one busy connection could starve the others.
    """
    if is_module_patched("socket"):
        hub: Any = gevent.get_hub()
        with hub.loop.timer(0, priority=hub.loop.MINPRI) as timer:
            hub.wait(timer)
