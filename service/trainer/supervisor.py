"""Holds the trainer's lease, starts a process for each run, and records the runs whose process dies."""

import logging
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from explorank.service.engine.service import Service
from explorank.service.engine.training import TRAINER_LEASE, finish_run, read_training_state, start_run
from explorank.service.errors import UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.trainer.schedule import Schedule

POLL_SECONDS = 0.25

_MODULE_NAME = "explorank.service.trainer"
_CLUSTER_LEASE = "trainer:cluster"  # held by a trainer with a cluster, to which one without yields
_LEASE_SECONDS = 10
_RENEWAL_SECONDS = 2
_RUN_TIMEOUT_SECONDS = 6 * 3600

_logger = logging.getLogger("explorank")


class RunConfig(NamedTuple):
    """What a run's process reads from its standard input. It exits when that pipe is closed."""

    store: StoreSettings
    run_number: int
    temp_directory: Path
    scheduler: str | None


class _RunProcess:
    """The process of one run, and its temporary directory."""

    def __init__(self, store: StoreSettings, run_number: int, scheduler: str | None) -> None:
        self.run_number = run_number
        self.deadline = time.monotonic() + _RUN_TIMEOUT_SECONDS
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="explorank-training-"))
            command = [sys.executable, "-P", "-m", _MODULE_NAME]
            self.process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0))
            stack.callback(self.process.kill)
            assert self.process.stdin
            self.process.stdin.write(pickle.dumps(RunConfig(store, run_number, Path(directory), scheduler)))
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Kill the process if it is running, and delete its files."""
        self._resources.close()


class Trainer:
    """Starts the requested runs and, if `is_scheduled`, the due ones. One instance at a time is active.

    With `scheduler`, runs use that Dask cluster. Such an instance takes over from one without, between runs.
    """

    def __init__(self, service: Service, *, is_scheduled: bool = True, scheduler: str | None = None) -> None:
        self._scheduler = scheduler
        self._has_priority = False
        self._service = service
        self._schedule = Schedule(service.store) if is_scheduled else None
        self._lease_holder = secrets.token_hex(8)
        self._is_leader = False
        self._next_renewal_time = 0.0
        self._run: _RunProcess | None = None

    @property
    def is_taking_over(self) -> bool:
        """Whether this instance has a cluster, and is waiting for the lease of an instance without one."""
        return self._has_priority and not self._is_leader

    def run_forever(self) -> None:
        """Poll until an exception, such as that of a signal, ends the loop."""
        try:
            while True:
                with suppress(UnavailableError):  # the readiness check reports it
                    self.supervise_runs()
                time.sleep(POLL_SECONDS)
        finally:
            self.close()

    def supervise_runs(self) -> None:
        """Renew the lease, and then check the running process or start one."""
        if time.monotonic() >= self._next_renewal_time:
            self.renew_leases()
        if not self._is_leader:
            self._end_run("interrupted", "another trainer took over")
        elif not self._run:
            self._start_due_run()
        elif (exit_code := self._run.process.poll()) is not None:
            self._end_run(*_describe_exit(exit_code))
        elif time.monotonic() > self._run.deadline:
            self._end_run("failed", f"the run exceeded its timeout of {_RUN_TIMEOUT_SECONDS} seconds")

    def close(self) -> None:
        """Stop the current run, and release the lease."""
        with suppress(UnavailableError):
            self._end_run("interrupted", "the trainer was stopped")
            self._service.store.acquire_lease(TRAINER_LEASE, self._lease_holder, 0)
            if self._scheduler:
                self._service.store.acquire_lease(_CLUSTER_LEASE, self._lease_holder, 0)

    def renew_leases(self) -> None:
        """Take or renew the lease, or release it between runs if a trainer with a cluster has priority."""
        store = self._service.store
        if self._scheduler:
            self._has_priority = store.acquire_lease(_CLUSTER_LEASE, self._lease_holder, _LEASE_SECONDS)
            is_yielding = not self._has_priority and not self._run
        else:
            is_yielding = not self._run and _CLUSTER_LEASE in store.read_leases()
        duration = 0 if is_yielding else _LEASE_SECONDS
        self._is_leader = store.acquire_lease(TRAINER_LEASE, self._lease_holder, duration) and not is_yielding
        self._next_renewal_time = time.monotonic() + _RENEWAL_SECONDS

    def _start_due_run(self) -> None:
        shared_state = self._service.get_shared_state()
        state = read_training_state(shared_state)
        if state.active_run:
            self._record_end(state.active_run.number, "failed", "the trainer was killed during the run")
        elif state.is_requested or (self._schedule and self._schedule.check_due(shared_state, state)):
            trigger = "request" if state.is_requested else "schedule"
            number = start_run(shared_state, trigger, self._service.store.get_sequence_head())
            try:
                self._run = _RunProcess(self._service.settings.store, number, self._scheduler)
            except OSError as error:
                self._record_end(number, "failed", f"cannot start the training process: {error}")
            else:
                _logger.info("training run %d started (pid %d)", number, self._run.process.pid)

    def _end_run(self, outcome: str, reason: str) -> None:
        if self._run:
            self._run.close()
            self._record_end(self._run.run_number, outcome, reason)
            self._run = None

    def _record_end(self, number: int, outcome: str, reason: str) -> None:
        """Record the outcome, unless the run's process has recorded one, and log it."""
        shared_state = self._service.get_shared_state()
        finish_run(shared_state, number, outcome=outcome, reason=reason)
        for run in read_training_state(shared_state).runs:
            if run.number == number:
                level = logging.ERROR if run.outcome == "failed" else logging.INFO
                _logger.log(level, "training run %d %s: %s", number, run.outcome, run.reason)


def _describe_exit(exit_code: int) -> tuple[str, str]:
    """Return the outcome and the reason of a run whose process recorded none."""
    if -exit_code in (signal.SIGINT, signal.SIGTERM):
        return "interrupted", "the training process was stopped"
    if -exit_code == signal.SIGKILL:
        return "failed", "the training process was killed, possibly because it ran out of memory"
    return "failed", f"the training process exited with code {exit_code}"
