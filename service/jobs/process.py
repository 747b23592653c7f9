"""Starts, restarts and stops the background process, from the server's master process."""

import logging
import os
import pickle
import secrets
import signal
import sys
import tempfile
import time
from typing import NamedTuple

from gevent.monkey import get_original

from explorank.service.settings import Settings

_MODULE_NAME = "explorank.service.jobs"
_MEMORY_DESCRIPTOR = 3  # in the background process, which closes all higher ones
_MIN_RESTART_INTERVAL_SECONDS = 2
_STOP_TIMEOUT_SECONDS = 2

_logger = logging.getLogger("explorank")
_posix_spawn = get_original("os", "posix_spawn")
_waitpid = get_original("os", "waitpid")


class JobProcessConfig(NamedTuple):
    """What the background process reads from its standard input."""

    settings: Settings
    server_process_id: int
    lease_holder: str  # the same after a restart, which therefore need not wait for the lease to expire
    memory_descriptor: int | None = None  # see `create_memory_file`


def read_config() -> JobProcessConfig:
    """Read the configuration in the background process."""
    config: JobProcessConfig = pickle.load(sys.stdin.buffer)
    return config


class JobProcess:
    """The server's background process. It is a new interpreter, which shares only the catalogue's memory."""

    def __init__(self, settings: Settings, memory_descriptor: int | None = None) -> None:
        inherited_descriptor = None if memory_descriptor is None else _MEMORY_DESCRIPTOR
        self._config = JobProcessConfig(settings, os.getpid(), secrets.token_hex(8), inherited_descriptor)
        self._memory_descriptor = memory_descriptor
        self._process_id = 0
        self._next_start_time = 0.0

    def ensure_running(self) -> None:
        """Start the process unless it is running. A failure is logged, and does not affect the server."""
        if time.monotonic() < self._next_start_time or self._is_running():
            return
        if self._process_id:
            _logger.warning("the background process (pid %d) has exited; restarting it", self._process_id)
        self._next_start_time = time.monotonic() + _MIN_RESTART_INTERVAL_SECONDS
        try:
            with tempfile.TemporaryFile() as config_file:  # arguments would show the Redis password in `ps`
                pickle.dump(self._config, config_file)
                config_file.seek(0)
                # gevent's `subprocess` would take the SIGCHLD handler from gunicorn.
                self._process_id = _posix_spawn(
                    sys.executable,
                    [sys.executable, "-P", "-m", _MODULE_NAME],
                    os.environ,
                    file_actions=[
                        (os.POSIX_SPAWN_DUP2, config_file.fileno(), 0),
                        (os.POSIX_SPAWN_DUP2, self._memory_descriptor or 0, _MEMORY_DESCRIPTOR),
                    ],
                )
        except OSError as error:
            _logger.error("cannot start the background process: %s", error)

    def stop(self) -> None:
        """Terminate the process, and kill it after a timeout."""
        if self._is_running():
            os.kill(self._process_id, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while self._is_running():
            if time.monotonic() > deadline:
                os.kill(self._process_id, signal.SIGKILL)
                return
            time.sleep(0.02)

    def _is_running(self) -> bool:
        try:
            return bool(self._process_id) and not _waitpid(self._process_id, os.WNOHANG)[0]
        except ChildProcessError:  # gunicorn has reaped it
            return False
