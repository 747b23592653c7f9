"""The service's persistent state: the `Store` interface, on Redis or on SQLite."""

from contextlib import closing, suppress
from dataclasses import replace

from explorank.service.errors import UnavailableError
from explorank.service.settings import StoreSettings
from explorank.service.stores.interface import Store
from explorank.service.stores.redis_errors import PersistenceError
from explorank.service.stores.redis_store import RedisStore
from explorank.service.stores.sqlite_store import SqliteStore

_MARKER_TIMEOUT_SECONDS = 0.25


def open_store(settings: StoreSettings) -> Store:
    """Opens Redis if `settings.redis_url` is set, and otherwise SQLite."""
    return RedisStore(settings) if settings.redis_url else SqliteStore(settings)


def validate_store(store: Store, replica_timeout: float = 0.0) -> None:
    """Raises `UnavailableError` unless the store can give the configured durability."""
    if isinstance(store, RedisStore):
        store.validate_durability(replica_timeout)


def validate_store_settings(settings: StoreSettings) -> None:
    """Raises the errors of a misconfigured store. Redis need not be reachable yet."""
    with closing(open_store(settings)) as store:
        try:
            validate_store(store)
        except PersistenceError:
            raise
        except UnavailableError:
            pass


def load_missing_markers(settings: StoreSettings) -> None:
    """Fills `settings.redis_markers` if Redis was unavailable at start-up and is available now."""
    if settings.redis_url and settings.durability == "full" and not settings.redis_markers:
        brief_settings = replace(settings, timeout=_MARKER_TIMEOUT_SECONDS)
        with suppress(UnavailableError):
            validate_store_settings(brief_settings)
        settings.redis_markers.update(brief_settings.redis_markers)
