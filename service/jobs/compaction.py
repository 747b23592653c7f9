"""The jobs that compact the store: once a day, and on request."""

import logging
import threading

from explorank.data.times import get_current_time
from explorank.service.compaction.compactor import compact_store
from explorank.service.compaction.requests import (
    DEFAULT_AGE_SECONDS,
    compute_cutoff_time,
    read_requests,
    store_request,
)
from explorank.service.engine.service import Service
from explorank.service.errors import UnavailableError
from explorank.service.responses import Compaction
from explorank.service.settings import SECONDS_PER_DAY

_REQUEST_POLL_SECONDS = 0.25
_SCHEDULE_POLL_SECONDS = 600
_SCHEDULE_LEASE = "compacted"  # it expires when the next compaction is due

_logger = logging.getLogger("explorank")
_compaction_lock = threading.Lock()  # a second compaction would abort the first


def run_requested_compactions(service: Service) -> float:
    """Run each queued request of `POST /v1/compaction`, and store its result."""
    for request_id, request in read_requests(service.get_shared_state()).items():
        if request.finished_at:
            continue
        try:
            request.result = _run_compaction(service, request.cutoff_time)
        except UnavailableError as error:
            request.error = str(error)
        except Exception as error:
            _logger.exception("the compaction failed")
            request.error = type(error).__name__
        request.finished_at = get_current_time()
        store_request(service.get_shared_state(), request_id, request)
    return _REQUEST_POLL_SECONDS


def run_scheduled_compaction(service: Service) -> float:
    """Compact the store if the last scheduled compaction finished more than a day ago."""
    if _SCHEDULE_LEASE not in service.store.read_leases():
        _run_compaction(service, compute_cutoff_time(DEFAULT_AGE_SECONDS))
        service.store.acquire_lease(_SCHEDULE_LEASE, "done", SECONDS_PER_DAY)
    return _SCHEDULE_POLL_SECONDS


def _run_compaction(service: Service, cutoff_time: int | None) -> Compaction:
    with _compaction_lock:
        result = compact_store(service, cutoff_time)
    _logger.info(
        "compaction removed %d item versions and %d model versions",
        result.item_versions_removed,
        result.model_versions_removed,
    )
    for warning in result.warnings:
        _logger.warning("%s", warning)
    return result
