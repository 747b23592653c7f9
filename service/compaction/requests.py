"""The queue, in one document, through which a worker asks the background process for a compaction."""

import secrets
import time

import msgspec

from explorank.data.records import COMPACTION_REQUESTS_DOCUMENT
from explorank.data.times import get_current_time
from explorank.service.engine.service import Service
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.errors import UnavailableError
from explorank.service.responses import Compaction
from explorank.service.stores.interface import JOBS_LEASE

DEFAULT_AGE_SECONDS = 86_400

_POLL_SECONDS = 0.1
_LEADER_TIMEOUT_SECONDS = 30
_RESULT_TTL_US = 60 * 10**6


class CompactionRequest(msgspec.Struct):
    """A requested compaction and, once it has finished, its result or error."""

    cutoff_time: int | None
    finished_at: int | None = None
    result: Compaction | None = None
    error: str = ""


def request_compaction(service: Service, older_than_seconds: float | None) -> Compaction:
    """Queue a compaction, and wait for its result."""
    if older_than_seconds is None:
        older_than_seconds = DEFAULT_AGE_SECONDS
    request_id = secrets.token_hex(8)
    request = CompactionRequest(compute_cutoff_time(older_than_seconds))
    store_request(service.get_shared_state(), request_id, request)
    deadline = time.monotonic() + _LEADER_TIMEOUT_SECONDS
    while not request.finished_at:
        if JOBS_LEASE in service.store.read_leases():
            deadline = time.monotonic() + _LEADER_TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            raise UnavailableError(f"no background process has run for {_LEADER_TIMEOUT_SECONDS} seconds")
        time.sleep(_POLL_SECONDS)
        if not (stored := read_requests(service.get_shared_state()).get(request_id)):
            raise UnavailableError("the store no longer has the compaction request")
        request = stored
    if request.result is None:
        raise UnavailableError(f"the compaction failed: {request.error}")
    return request.result


def compute_cutoff_time(older_than_seconds: float) -> int | None:
    """Return None for 0, so that the result then depends on no machine's clock."""
    return get_current_time() - int(older_than_seconds * 1e6) if older_than_seconds else None


def read_requests(shared_state: SharedStateCache) -> dict[str, CompactionRequest]:
    """Return the queued and the recently finished requests by id, oldest first."""
    return msgspec.convert(
        shared_state.values.get(COMPACTION_REQUESTS_DOCUMENT, {}), dict[str, CompactionRequest]
    )


def store_request(shared_state: SharedStateCache, request_id: str, request: CompactionRequest) -> None:
    """Add or replace a request, and drop the expired results."""
    while True:  # until no other process has changed the queue meanwhile
        now = get_current_time()
        requests = {
            other_id: other
            for other_id, other in read_requests(shared_state).items()
            if not other.finished_at or now < other.finished_at + _RESULT_TTL_US
        }
        expected_version = shared_state.value_versions.get(COMPACTION_REQUESTS_DOCUMENT, 0)
        requests[request_id] = request
        if shared_state.publish_value(COMPACTION_REQUESTS_DOCUMENT, requests, expected_version):
            return
