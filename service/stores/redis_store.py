"""The Redis store. One user's keys share a Cluster slot, as do the keys of the shared state."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, chain
from typing import Any
from urllib.parse import unquote

import msgspec

from explorank.data.records import (
    COMPACTION_DOCUMENT,
    COMPACTION_REQUESTS_DOCUMENT,
    ERASURE_PREFIX,
    FORMAT_VERSION,
    CheckpointKey,
    Document,
    Exposure,
    SequenceEntry,
)
from explorank.data.times import get_current_time
from explorank.service.errors import UnavailableError
from explorank.service.settings import SECONDS_PER_DAY, StoreSettings
from explorank.service.stores.interface import (
    AppendRequest,
    AppendResult,
    DecisionRecord,
    StoreHealth,
    UserLog,
    generate_revision_token,
    validate_format,
)
from explorank.service.stores.redis_commands import Command, load_script
from explorank.service.stores.redis_connection import RedisConnection
from explorank.service.stores.redis_files import rewrite_files
from explorank.service.stores.redis_health import check_redis_health, validate_durability

_ACQUIRE_LEASE = load_script("acquire_lease")
_ADD_DECISION = load_script("add_decision")
_ADD_EXPOSURE = load_script("add_exposure")
_AMEND_LOG = load_script("amend_log")
_APPEND_EVENTS = load_script("append_events")
_APPEND_TO_SEQUENCE = load_script("append_to_sequence")
_PUT_DOCUMENTS = load_script("put_documents")
_PUT_DOCUMENTS_IF_FULL = load_script("put_documents", allow_oom=True)
_READ_LEASES = load_script("read_leases")
_READ_LOG = load_script("read_log")
_REPLACE_ACTIVITY = load_script("replace_activity")
_RESTORE_SEQUENCE = load_script("restore_sequence")
_REWRITE_DOCUMENTS = load_script("rewrite_documents")

# The hash tag of the shared keys is "%", which no escaped user id equals.
_META_KEY = "xr:{%}:meta"
_LATEST_KEY = "xr:{%}:latest"
_VERSIONS_KEY = "xr:{%}:versions"
_DELETED_KEY = "xr:{%}:deleted"
_LEASES_KEY = "xr:{%}:leases"
_ACTIVITY_KEY = "xr:{%}:activity"
_SEQUENCE_KEY = "xr:{%}:sequence"
_CHECKPOINTS_KEY = "xr:{%}:checkpoints"  # a hash whose fields are `CheckpointKey`s in JSON
_CLEANUP_PREFIXES = (COMPACTION_DOCUMENT, COMPACTION_REQUESTS_DOCUMENT, ERASURE_PREFIX)
_RECENT_TAG_COUNT = 100_000
_DOCUMENT_HEADER = struct.Struct(">qH")  # the time, and the length of the name


class RedisStore:
    """A `Store` on standalone Redis, Sentinel or Cluster."""

    def __init__(self, settings: StoreSettings) -> None:
        self._settings = settings
        self._redis = RedisConnection(settings)
        self._retention_ms = int((settings.retention_days or 0) * SECONDS_PER_DAY * 1000)
        self._decision_ttl_ms = max(int(settings.decision_days * SECONDS_PER_DAY * 1000), 1)

    def append_events(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        times = (self._retention_ms, self._get_decision_cutoff(), self._decision_ttl_ms)
        common = (generate_revision_token(), *(b"%d" % value for value in times))  # formatted once
        commands = [
            Command(_APPEND_EVENTS, _list_user_keys(user_id), (*common, len(records), *records, *decisions))
            for user_id, records, decisions in requests
        ]
        return [AppendResult(*reply) for reply in self._redis.execute_writes(commands)]

    def read_log_if_changed(self, user_id: str, revision_token: bytes, offset: int = 0) -> UserLog | None:
        command = Command(_READ_LOG, [_get_log_key(user_id)], (revision_token, offset + 1))
        entries = self._redis.execute_command(command)
        return None if entries is None else _parse_user_log(entries)

    def read_logs(self, user_ids: Sequence[str]) -> list[UserLog]:
        commands = [Command("LRANGE", [_get_log_key(user_id)], (0, -1)) for user_id in user_ids]
        return [*map(_parse_user_log, self._redis.execute_batch(commands))]

    def read_log_pages(self, user_ids: Sequence[str], offset: int, limit: int) -> list[Sequence[bytes]]:
        indices = (offset + 1, offset + limit)  # index 0 is the revision token
        return self._redis.execute_batch(
            [Command("LRANGE", [_get_log_key(user_id)], indices) for user_id in user_ids]
        )

    def amend_log(
        self, user_id: str, revision_token: bytes, replacements: Mapping[int, bytes], amendment: bytes
    ) -> bool:
        arguments = (revision_token, generate_revision_token(), amendment, *chain(*replacements.items()))
        return bool(self._execute_write(Command(_AMEND_LOG, [_get_log_key(user_id)], arguments)))

    def erase_user(self, user_id: str) -> None:
        self._execute_write(Command("UNLINK", _list_user_keys(user_id)))

    def scan_users(self, with_decisions: bool = False) -> Iterator[list[str]]:
        seen_tags = {"%"}
        earlier_tags: set[str] = set()
        for keys in self._scan_keys("xr:{*}*" if with_decisions else "xr:{*}"):
            if new_tags := {*map(_get_hash_tag, keys)} - seen_tags - earlier_tags:
                seen_tags |= new_tags
                yield [unquote(tag) for tag in new_tags]
            # SCAN repeats a key only when a shrinking table merges the buckets next to its cursor. In
            # contrast, the several keys of one user are anywhere.
            if not with_decisions and len(seen_tags) > _RECENT_TAG_COUNT:
                earlier_tags = seen_tags
                seen_tags = {"%"}

    def scan_user_keys(self) -> Iterator[tuple[list[str], list[bool]]]:
        for page in self._scan_keys("xr:{*}*"):
            keys = [key for key in page if not (key.startswith(b"xr:{%}") or key.endswith(b"}:index"))]
            yield [unquote(_get_hash_tag(key)) for key in keys], [not key.endswith(b"}") for key in keys]

    def _scan_keys(self, pattern: str) -> Iterator[list[bytes]]:
        initial_version, _ = self.get_head()
        yield from self._redis.scan_keys(pattern)
        if self.get_head()[0] < initial_version:
            raise UnavailableError("Redis was flushed during the scan of its keys")

    def add_decisions(self, decisions: Sequence[DecisionRecord]) -> list[bool]:
        common = (self._get_decision_cutoff(), self._decision_ttl_ms, self._retention_ms)
        commands = [
            Command(
                _ADD_DECISION,
                (_get_log_key(user_id), *_list_decision_keys(user_id)),
                (time, record, int(cited), user_version, *common),
            )
            for user_id, time, record, cited, user_version in decisions
        ]
        return [*map(bool, self._redis.execute_writes(commands))]

    def delete_decision(self, user_id: str, time: int) -> None:
        pending_key, _ = _list_decision_keys(user_id)
        self._execute_write(Command("ZREMRANGEBYSCORE", [pending_key], (time, time)))

    def read_decisions(self, user_ids: Sequence[str]) -> list[list[bytes]]:
        keys = [*map(_list_decision_keys, user_ids)]
        unexpired_range = (self._get_decision_cutoff(), "+inf")
        # Pending decisions are read first, so that one cited between the reads is seen twice and not missed.
        pending = self._redis.execute_batch(
            [Command("ZRANGEBYSCORE", [key], unexpired_range) for key, _ in keys]
        )
        cited = self._redis.execute_batch([Command("HVALS", [key]) for _, key in keys])
        return [list(dict.fromkeys(chain(*records))) for records in zip(cited, pending, strict=True)]

    def add_exposures(self, exposures: Sequence[Exposure], batch_token: bytes) -> None:
        commands = [
            Command(
                _ADD_EXPOSURE,
                (_get_log_key(exposure.user_id), _get_exposure_key(exposure.user_id)),
                (batch_token, self._retention_ms, *exposure[1:]),
            )
            for exposure in exposures
        ]
        self._redis.execute_writes(commands)

    def read_exposures(self, user_ids: Sequence[str]) -> list[Exposure]:
        fields = ("experiment", "time", "logged", "unlogged")
        replies = self._redis.execute_batch(
            [Command("HMGET", [_get_exposure_key(user_id)], fields) for user_id in user_ids]
        )
        return [
            Exposure(user_id, *map(int, values))
            for user_id, values in zip(user_ids, replies, strict=True)
            if values[0]
        ]

    def get_head(self) -> tuple[int, int]:
        version, time, format_version = self._execute_command("HMGET", _META_KEY, "head", "time", "format")
        validate_format(int(format_version or 0))
        return int(version or 0), int.from_bytes(time or b"", signed=True)

    def put_documents(
        self, documents: Sequence[Document], expected_versions: Mapping[str, int] | None = None
    ) -> list[int] | None:
        expected_versions = expected_versions or {}
        arguments: list[Any] = [FORMAT_VERSION, len(expected_versions), *chain(*expected_versions.items())]
        for document in documents:
            arguments += document.name, _encode_document(document)
        keys = (_META_KEY, _LATEST_KEY, _VERSIONS_KEY, _DELETED_KEY)
        # Compaction and erasure free memory, so their small documents must be stored on a full Redis too.
        frees_memory = all(document.name.startswith(_CLEANUP_PREFIXES) for document in documents)
        script = _PUT_DOCUMENTS_IF_FULL if frees_memory else _PUT_DOCUMENTS
        versions: list[int] | None = self._execute_write(Command(script, keys, arguments))
        return versions

    def read_changes(self, after_version: int, limit: int) -> list[Document]:
        listed_versions = None
        while True:  # until no version is superseded and removed between the two reads
            names_and_versions = self._execute_command(
                "ZRANGEBYSCORE", _LATEST_KEY, f"({after_version}", "+inf", "WITHSCORES", "LIMIT", 0, limit
            )
            versions = [*map(int, names_and_versions[1::2])]
            documents = [document for document in self.read_documents(versions) if document]
            if len(documents) == len(versions) or versions == listed_versions:
                return documents
            listed_versions = versions

    def read_documents(self, versions: Sequence[int]) -> list[Document | None]:
        values = self._execute_command("HMGET", _VERSIONS_KEY, *versions) if versions else []
        return [
            value and _parse_document(value, version) for value, version in zip(values, versions, strict=True)
        ]

    def read_deleted_versions(self, names: Sequence[str]) -> list[int]:
        versions = self._execute_command("HMGET", _DELETED_KEY, *names) if names else []
        return [int(version or 0) for version in versions]

    def rewrite_documents(
        self,
        replacements: Sequence[Document] = (),
        deleted_versions: Sequence[int] = (),
        expected_versions: Mapping[str, int] | None = None,
    ) -> bool:
        expected_versions = expected_versions or {}
        arguments: list[Any] = [len(expected_versions), *chain(*expected_versions.items())]
        for document in replacements:
            arguments += document.version, _encode_document(document)
        for version in deleted_versions:
            arguments += version, b""
        return bool(self._execute_write(Command(_REWRITE_DOCUMENTS, (_LATEST_KEY, _VERSIONS_KEY), arguments)))

    def get_sequence_head(self) -> int:
        return int(self._execute_command("HGET", _META_KEY, "sequence") or 0)

    def append_to_sequence(self, body: bytes, choice_count: int) -> int:
        command = Command(_APPEND_TO_SEQUENCE, (_META_KEY, _SEQUENCE_KEY), (body, choice_count))
        return int(self._execute_write(command))

    def read_sequence(self, after_position: int, last_position: int, limit: int) -> list[SequenceEntry]:
        reply = self._execute_command(
            "ZRANGEBYSCORE",
            _SEQUENCE_KEY,
            f"({after_position}",
            last_position,
            "WITHSCORES",
            "LIMIT",
            0,
            limit,
        )
        return [SequenceEntry(int(position), body) for body, position in batched(reply, 2, strict=True)]

    def restore_sequence(self, entries: Sequence[SequenceEntry], head: int) -> None:
        self._execute_write(Command(_RESTORE_SEQUENCE, (_META_KEY, _SEQUENCE_KEY), (head, *chain(*entries))))

    def delete_from_sequence(self, first_position: int, last_position: int) -> None:
        self._execute_write(Command("ZREMRANGEBYSCORE", [_SEQUENCE_KEY], (first_position, last_position)))

    def list_checkpoints(self) -> list[CheckpointKey]:
        fields = self._execute_command("HKEYS", _CHECKPOINTS_KEY)
        return [msgspec.json.decode(field, type=CheckpointKey) for field in fields]

    def read_checkpoint(self, key: CheckpointKey) -> bytes | None:
        body: bytes | None = self._execute_command("HGET", _CHECKPOINTS_KEY, msgspec.json.encode(key))
        return body

    def write_checkpoint(self, key: CheckpointKey, body: bytes) -> None:
        field = msgspec.json.encode(key)
        name, arguments = ("HSET", [field, body]) if body else ("HDEL", [field])
        self._execute_write(Command(name, [_CHECKPOINTS_KEY], arguments))

    def reclaim_space(self) -> list[str]:
        return [warning for node in self._redis.list_nodes() for warning in rewrite_files(node)]

    def increment_rating_count(self, increment: int) -> int:
        if increment:
            return int(self._execute_command("HINCRBY", _META_KEY, "ratings", increment))
        return int(self._execute_command("HGET", _META_KEY, "ratings") or 0)

    def read_activity(self, slots: Sequence[str]) -> list[bytes]:
        return [body or b"" for body in self._execute_command("HMGET", _ACTIVITY_KEY, *slots)]

    def replace_activity(self, slot: str, expected_body: bytes, body: bytes) -> bool:
        command = Command(_REPLACE_ACTIVITY, [_ACTIVITY_KEY], (slot, expected_body, body))
        return bool(self._redis.execute_command(command))

    def acquire_lease(self, name: str, holder: str, duration_seconds: float) -> bool:
        arguments = (name, holder, int(duration_seconds * 1000))
        return bool(self._execute_write(Command(_ACQUIRE_LEASE, [_LEASES_KEY], arguments)))

    def read_leases(self) -> dict[str, str]:
        leases = self._redis.execute_command(Command(_READ_LEASES, [_LEASES_KEY]))
        return {name.decode(): holder.decode() for name, holder in leases}

    def delete_expired(self) -> None:
        """Does nothing, because Redis expires keys itself."""

    def check_health(self) -> StoreHealth:
        return check_redis_health(self._redis, self._settings)

    def validate_durability(self, replica_timeout: float) -> None:
        """See `redis_health.validate_durability`."""
        if self._settings.durability == "full":
            validate_durability(self._redis, replica_timeout)

    def close(self) -> None:
        self._redis.close()

    def _execute_command(self, name: str, key: str, *arguments: Any) -> Any:
        return self._redis.execute_command(Command(name, [key], arguments))

    def _execute_write(self, command: Command) -> Any:
        return self._redis.execute_writes([command])[0]

    def _get_decision_cutoff(self) -> int:
        """Returns the time before which uncited decisions have expired."""
        return get_current_time() - self._decision_ttl_ms * 1000


def _get_log_key(user_id: str) -> str:
    return "xr:{" + user_id.replace("%", "%25").replace("{", "%7B").replace("}", "%7D") + "}"


def _get_hash_tag(key: bytes) -> str:
    return key[len("xr:{") : key.index(b"}")].decode()


def _list_decision_keys(user_id: str) -> tuple[str, str]:
    _, _, pending_key, cited_key, _ = _list_user_keys(user_id)
    return pending_key, cited_key


def _get_exposure_key(user_id: str) -> str:
    return _list_user_keys(user_id)[-1]


def _list_user_keys(user_id: str) -> tuple[str, ...]:
    log_key = _get_log_key(user_id)
    return log_key, f"{log_key}:index", f"{log_key}:pending", f"{log_key}:cited", f"{log_key}:exposure"


def _parse_user_log(entries: list[bytes]) -> UserLog:
    if not entries:
        return UserLog(b"", ())
    revision_token = entries[0]
    validate_format(revision_token[0])
    return UserLog(revision_token, entries[1:])


def _encode_document(document: Document) -> bytes:
    name = document.name.encode()
    return _DOCUMENT_HEADER.pack(document.time, len(name)) + name + document.body


def _parse_document(value: bytes, version: int) -> Document:
    time, name_length = _DOCUMENT_HEADER.unpack_from(value)
    body_offset = _DOCUMENT_HEADER.size + name_length
    return Document(value[_DOCUMENT_HEADER.size : body_offset].decode(), value[body_offset:], time, version)
