"""Runs the jobs while this process holds the deployment's lease, and otherwise waits for that lease."""

import logging
import os
import signal
import time
from contextlib import suppress

import gevent
from gevent.event import Event

from explorank.service.engine.service import Service
from explorank.service.engine.shared_memory import open_memory
from explorank.service.errors import UnavailableError
from explorank.service.jobs.process import JobProcessConfig
from explorank.service.jobs.registry import JOBS, Job
from explorank.service.stores.interface import JOBS_LEASE

_LEASE_SECONDS = 10
_RENEWAL_SECONDS = 2
_MIN_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 60

_logger = logging.getLogger("explorank")


def run_scheduler(config: JobProcessConfig) -> None:
    """Run until a signal arrives, the server has exited, or another process has taken the lease.

    A standby process loads no shared state. One that loses the lease exits, and is restarted as a standby.
    """
    stop_event = Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        gevent.signal_handler(signal_number, stop_event.set)
    service = Service(config.settings, open_memory(config.memory_descriptor))
    greenlets: list[gevent.Greenlet[..., None]] = []
    while not stop_event.is_set() and os.getppid() == config.server_process_id:
        with suppress(UnavailableError):  # requests and the readiness check report it
            is_leader = service.store.acquire_lease(JOBS_LEASE, config.lease_holder, _LEASE_SECONDS)
            if is_leader and not greenlets:
                _logger.info("the background process (pid %d) runs this deployment's jobs", os.getpid())
                greenlets = [gevent.spawn(_repeat_job, job, service) for job in JOBS]
            elif greenlets and not is_leader:
                break
        stop_event.wait(_RENEWAL_SECONDS)
    if greenlets:
        gevent.killall(greenlets)
        with suppress(UnavailableError):
            service.store.acquire_lease(JOBS_LEASE, config.lease_holder, 0)
    service.store.close()


def _repeat_job(job: Job, service: Service) -> None:
    delay_seconds = job.initial_delay_seconds
    while True:
        time.sleep(delay_seconds)
        try:
            delay_seconds = job.run(service)
        except UnavailableError:
            delay_seconds = max(delay_seconds, _MIN_RETRY_SECONDS)
        except Exception:
            _logger.exception("the job %s failed", job.run.__name__)
            delay_seconds = min(max(2 * delay_seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
