"""Checks Redis's configuration and state, at start-up and for the readiness probe."""

import time
from contextlib import suppress

from explorank.service.settings import StoreSettings
from explorank.service.stores.interface import StoreHealth
from explorank.service.stores.redis_connection import RedisConnection
from explorank.service.stores.redis_errors import PersistenceError, ReplicationError

_MIN_VERSION = (7, 0)
_WAITAOF_VERSION = (7, 2)


def check_redis_health(redis: RedisConnection, settings: StoreSettings) -> StoreHealth:
    """Returns Redis's problems. One that stops only writes is a warning, so that rankings continue."""
    health = StoreHealth([], [])
    infos = redis.read_server_info()
    for info in infos:
        if _parse_version(info) < _MIN_VERSION:
            health.errors.append(f"Redis {info['redis_version']} is too old; use 7 or later")
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            health.errors.append(f"Redis may evict ratings ({policy}); set maxmemory-policy to noeviction")
        if info.get("role") == "slave":
            health.errors.append("Redis is read-only")
        if 0 < int(info.get("maxmemory", 0)) < int(info.get("used_memory", 0)):
            health.warnings.append("Redis is full, so writes return 503; raise its maxmemory")
        if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
            health.warnings.append("Redis cannot write to its disk, so writes may return 503")
        if settings.durability == "none" and info.get("aof_enabled") == "0":
            health.warnings.append(
                "Redis loses ratings if it crashes; set appendonly yes, appendfsync always"
            )
    if settings.durability == "full" and not health.errors:
        try:
            health.warnings.extend(_validate_persistence(redis, infos))
            redis.verify_markers()
        except ReplicationError as error:
            health.warnings.append(str(error))
    return health


def validate_durability(redis: RedisConnection, replica_timeout: float) -> None:
    """Raises `PersistenceError` if Redis cannot keep acknowledged writes.

    A write is tried as well, because `CONFIG` may be disabled. It waits for missing replicas for up to
    `replica_timeout` seconds, and makes every earlier write durable.
    """
    deadline = time.monotonic() + replica_timeout
    _validate_persistence(redis, redis.read_server_info())
    while time.monotonic() < deadline:
        with suppress(ReplicationError):
            redis.confirm_empty_write()
            return
    redis.confirm_empty_write()


def _validate_persistence(redis: RedisConnection, infos: list[dict[str, str]]) -> list[str]:
    """Raises `PersistenceError` for settings that lose writes, and returns warnings about slow ones."""
    if any(info.get("aof_enabled") == "0" for info in infos):
        raise PersistenceError("appendonly is no")
    replies = redis.execute_on_primaries("CONFIG", "GET", "appendfsync")
    policies = {reply[1].decode() for reply in replies if reply and not isinstance(reply, Exception)}
    if "no" in policies:
        raise PersistenceError("appendfsync is no")
    if "everysec" not in policies:
        return []
    if min(map(_parse_version, infos)) < _WAITAOF_VERSION:
        raise PersistenceError("appendfsync is everysec and Redis before 7.2 has no WAITAOF")
    return ["each write waits up to 2 s for Redis to sync; set appendfsync always"]


def _parse_version(info: dict[str, str]) -> tuple[int, ...]:
    return tuple(map(int, info["redis_version"].split(".")[:2]))
