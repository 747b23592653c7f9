"""The `Store` interface. A store holds encoded records, and decodes only an event's key.

Each user has an event log, decisions and an exposure. Shared state (items, models, feature names) is in named
documents; each change takes the next number of one version sequence, and is kept until compaction removes it.
The choice sequence has all users' choices without their ids. Every method raises `UnavailableError` when the
store cannot respond, and is then safe to call again.
"""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from explorank.data.records import FORMAT_VERSION, CheckpointKey, Document, Exposure, SequenceEntry
from explorank.models.errors import ExplorankError

JOBS_LEASE = "jobs"  # held by the background process that runs the deployment's jobs


class AppendRequest(NamedTuple):
    """Encoded events for one user's log, and the times of the decisions that they cite."""

    user_id: str
    records: Sequence[bytes]
    decisions: Sequence[int] = ()


class AppendResult(NamedTuple):
    """The result of an `AppendRequest`."""

    version: int  # the length of the log afterwards
    positions: list[int]  # of each record's key in the log, from 1
    existing_records: list[bytes | None]  # for each record, the stored one with its key, which is unchanged
    decisions: list[bytes | None]  # each cited decision, which no longer expires; None if unknown or expired


class UserLog(NamedTuple):
    """A user's encoded events in arrival order."""

    revision_token: bytes  # changes with the log, see `advance_revision_token`; empty if there is no log
    records: Sequence[bytes]


class DecisionRecord(NamedTuple):
    """An encoded decision. It expires unless it is `cited`."""

    user_id: str
    time: int
    record: bytes
    cited: bool = False
    user_version: int = 0  # the length of the log from which the decision was computed


class StoreHealth(NamedTuple):
    """`errors` fail the readiness probe. `warnings` are risks that the operator may accept."""

    errors: list[str]
    warnings: list[str]


class Store(Protocol):
    """The persistent state of the service."""

    def append_events(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        """Appends each record whose key is new. Each request is atomic, and must be for a different user."""

    def read_log_if_changed(self, user_id: str, revision_token: bytes, offset: int = 0) -> UserLog | None:
        """Returns the log after its first `offset` records, or None if it still has `revision_token`."""

    def read_logs(self, user_ids: Sequence[str]) -> list[UserLog]:
        """Returns the log of each user."""

    def read_log_pages(self, user_ids: Sequence[str], offset: int, limit: int) -> list[Sequence[bytes]]:
        """Returns up to `limit` records of each user's log, after the first `offset`."""

    def amend_log(
        self, user_id: str, revision_token: bytes, replacements: Mapping[int, bytes], amendment: bytes
    ) -> bool:
        """Replaces records by position and appends `amendment`. Returns False if the token is stale."""

    def erase_user(self, user_id: str) -> None:
        """Deletes the user's log, decisions and exposure."""

    def scan_users(self, with_decisions: bool = False) -> Iterator[list[str]]:
        """Yields unordered pages of users with a log and, if `with_decisions`, of all who have any data."""

    def scan_user_keys(self) -> Iterator[tuple[list[str], list[bool]]]:
        """Yields pages of user ids, each with False for a log or True for decisions or an exposure.

        Unlike in `scan_users`, a user may occur many times, so memory does not grow with the store.
        """

    def add_decisions(self, decisions: Sequence[DecisionRecord]) -> list[bool]:
        """Stores each decision. Its result is False if a different decision of that user has its time.

        A decision is discarded if the log is shorter than its `user_version`, because the user was erased.
        """

    def delete_decision(self, user_id: str, time: int) -> None:
        """Deletes a decision that no event cites."""

    def read_decisions(self, user_ids: Sequence[str]) -> list[list[bytes]]:
        """Returns each user's cited and unexpired decisions."""

    def add_exposures(self, exposures: Sequence[Exposure], batch_token: bytes) -> None:
        """Adds to each user's exposure, or replaces one of an earlier experiment. The users must differ.

        An exposure whose last write had the same `batch_token` is unchanged, so a retry counts once.
        """

    def read_exposures(self, user_ids: Sequence[str]) -> list[Exposure]:
        """Returns the exposures of those users who have one."""

    def get_head(self) -> tuple[int, int]:
        """Returns the version and time of the latest document, or (0, 0)."""

    def put_documents(
        self, documents: Sequence[Document], expected_versions: Mapping[str, int] | None = None
    ) -> list[int] | None:
        """Atomically stores the documents whose bodies changed, and returns the version of every document.

        Stores nothing and returns None unless each name in `expected_versions` has that version (0: absent).
        """

    def read_changes(self, after_version: int, limit: int) -> list[Document]:
        """Returns the latest version of each document that changed after `after_version`, oldest first."""

    def read_documents(self, versions: Sequence[int]) -> list[Document | None]:
        """Returns the document with each version, current or superseded, or None if there is none."""

    def read_deleted_versions(self, names: Sequence[str]) -> list[int]:
        """Returns the version that each document's latest deletion replaced, or 0 if it was never deleted."""

    def rewrite_documents(
        self,
        replacements: Sequence[Document] = (),
        deleted_versions: Sequence[int] = (),
        expected_versions: Mapping[str, int] | None = None,
    ) -> bool:
        """Atomically stores each replacement under its own version, and deletes superseded versions.

        Changes nothing and returns False unless each name in `expected_versions` has that version.
        """

    def get_sequence_head(self) -> int:
        """Returns the latest position of the choice sequence, which is the number of choices appended."""

    def append_to_sequence(self, body: bytes, choice_count: int) -> int:
        """Appends an entry, and returns its position. `body` must be unique, which identifies a retry."""

    def read_sequence(self, after_position: int, last_position: int, limit: int) -> list[SequenceEntry]:
        """Returns the first `limit` stored entries after `after_position` and up to `last_position`."""

    def restore_sequence(self, entries: Sequence[SequenceEntry], head: int) -> None:
        """Stores each entry at its own position, and raises the sequence's head to `head`."""

    def delete_from_sequence(self, first_position: int, last_position: int) -> None:
        """Deletes the entries in an inclusive range of positions. The head does not change."""

    def list_checkpoints(self) -> list[CheckpointKey]:
        """Returns the key of every checkpoint of the sequence."""

    def read_checkpoint(self, key: CheckpointKey) -> bytes | None:
        """Returns a checkpoint, or None if there is none."""

    def write_checkpoint(self, key: CheckpointKey, body: bytes) -> None:
        """Stores a checkpoint. An empty `body` deletes it."""

    def reclaim_space(self) -> list[str]:
        """Removes deleted data from the store's files. Returns a warning for each step that is denied."""

    def increment_rating_count(self, increment: int) -> int:
        """Adds to the approximate count of all ratings, and returns the new count."""

    def read_activity(self, slots: Sequence[str]) -> list[bytes]:
        """Returns the body of each slot of the activity history, which is empty if it was never written."""

    def replace_activity(self, slot: str, expected_body: bytes, body: bytes) -> bool:
        """Replaces a slot's body, or returns False if the slot does not have `expected_body`."""

    def acquire_lease(self, name: str, holder: str, duration_seconds: float) -> bool:
        """Takes or renews a lease, or returns False if it has another holder. A duration of 0 releases it."""

    def read_leases(self) -> dict[str, str]:
        """Returns the holder of each unexpired lease, by name."""

    def delete_expired(self) -> None:
        """Deletes expired decisions and users, unless the store does that itself."""

    def check_health(self) -> StoreHealth:
        """Checks that the store accepts writes and will keep them."""

    def close(self) -> None:
        """Closes the connections."""


def generate_revision_token() -> bytes:
    """Returns the format version followed by 8 random bytes."""
    return bytes([FORMAT_VERSION]) + secrets.token_bytes(8)


def advance_revision_token(revision_token: bytes, records: Iterable[bytes]) -> bytes:
    """Returns a log's token after `records` are appended, as `append_events.lua` computes it.

    A new or amended log gets a random token. So a reader whose earlier token advances to the current one
    knows that the records it already has are unchanged, even across an erasure or a failover.
    """
    for record in records:
        digest = hashlib.sha1(revision_token + record, usedforsecurity=False).digest()
        revision_token = bytes([FORMAT_VERSION]) + digest[:8]
    return revision_token


def validate_format(format_version: int) -> None:
    """Raises `ExplorankError` if a later release wrote the store."""
    if format_version > FORMAT_VERSION:
        raise ExplorankError(
            f"the store has format {format_version} and this release reads up to {FORMAT_VERSION}; "
            "upgrade explorank"
        )
