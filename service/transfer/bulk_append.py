"""Appends many users' events in batches small enough for a live service's requests to interleave."""

from collections.abc import Iterable, Iterator

from explorank.data.records import Event, encode_record
from explorank.service.stores.interface import AppendRequest, Store

EVENT_BATCH_SIZE = 5000
_MAX_EVENTS_PER_REQUEST = 1000  # Redis blocks all other clients while it runs one request's script


def append_logs(store: Store, logs: Iterable[tuple[str, list[Event]]]) -> Iterator[Event]:
    """Appends each user's events in order, and yields those that were new. A user's parts are consecutive."""
    requests: list[AppendRequest] = []
    batch: list[Event] = []

    def flush_batch() -> list[Event]:
        results = store.append_events(requests) if requests else []
        existing_records = [record for result in results for record in result.existing_records]
        new_events = [event for event, record in zip(batch, existing_records, strict=True) if record is None]
        requests.clear()
        batch.clear()
        return new_events

    for user_id, events in logs:
        for start in range(0, len(events), _MAX_EVENTS_PER_REQUEST):
            # A batch may have only one request for each user.
            if len(batch) >= EVENT_BATCH_SIZE or (requests and requests[-1].user_id == user_id):
                yield from flush_batch()
            chunk = events[start : start + _MAX_EVENTS_PER_REQUEST]
            decisions = [event.decision for event in chunk if event.decision]
            requests.append(AppendRequest(user_id, [*map(encode_record, chunk)], decisions))
            batch += chunk
    yield from flush_batch()
