"""The job that deletes expired users and decisions."""

from explorank.service.engine.service import Service
from explorank.service.settings import SECONDS_PER_DAY

_MAX_INTERVAL_SECONDS = 60


def delete_expired_records(service: Service) -> float:
    """Delete what has expired, every minute or ten times in a retention period."""
    service.store.delete_expired()
    retention_seconds = (service.settings.store.retention_days or 1) * SECONDS_PER_DAY
    return min(_MAX_INTERVAL_SECONDS, retention_seconds / 10)
