"""Keeps compaction away from the versions that a long operation, such as an import, is about to refer to."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from explorank.data.progress import Progress, ignore_progress
from explorank.service.errors import UnavailableError
from explorank.service.stores.interface import Store

_LEASE_PREFIX = "hold:"
_LEASE_SECONDS = 600
_RENEWAL_SECONDS = 30


@contextmanager
def hold_versions(store: Store, progress: Progress = ignore_progress) -> Iterator[Progress]:
    """Keep every version that is current now or later. Read the shared state only inside the block.

    Yields a wrapper of `progress` that renews the hold, so an import that was killed holds nothing for long.
    """
    name = _LEASE_PREFIX + secrets.token_hex(8)
    holder = str(store.get_head()[0])
    renewed_at = time.monotonic()
    store.acquire_lease(name, holder, _LEASE_SECONDS)

    def renew_hold() -> None:
        nonlocal renewed_at
        if time.monotonic() < renewed_at + _RENEWAL_SECONDS:
            return
        if name not in store.read_leases():
            raise UnavailableError(
                f"the import made no progress for {_LEASE_SECONDS} seconds, so a compaction may have removed "
                "its item versions; run it again"
            )
        renewed_at = time.monotonic()
        store.acquire_lease(name, holder, _LEASE_SECONDS)

    @contextmanager
    def track_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
        with progress(label, total) as advance:

            def advance_and_renew(count: int) -> None:
                advance(count)
                renew_hold()

            renew_hold()
            yield advance_and_renew

    try:
        yield track_progress
    finally:
        with suppress(UnavailableError):
            store.acquire_lease(name, holder, 0)


def list_held_versions(store: Store) -> list[int]:
    """Return the store's head at the start of each hold."""
    return [int(holder) for name, holder in store.read_leases().items() if name.startswith(_LEASE_PREFIX)]
