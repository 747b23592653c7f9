"""Makes Redis rewrite its append-only file and snapshot, which hold deleted data until then."""

import time
from collections.abc import Callable

from redis import exceptions

from explorank.service.stores.redis_commands import build_command, parse_info
from explorank.service.stores.redis_errors import REDIS_ERRORS, convert_error
from explorank.service.stores.redis_node import RedisNode

_TIMEOUT_SECONDS = 600.0
_POLL_SECONDS = 0.05
_BUSY_FIELDS = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")


def rewrite_files(node: RedisNode) -> list[str]:
    """Rewrites the files that `node` has, and returns a warning for each that it could not rewrite."""
    steps: list[tuple[str, str, str, Callable[[RedisNode], bool]]] = [
        ("append-only file", "BGREWRITEAOF", "aof_last_bgrewrite_status", _has_append_only_file),
        ("snapshot", "BGSAVE", "rdb_last_bgsave_status", _has_snapshot),
    ]
    warnings = []
    for file_name, command_name, status_field, has_file in steps:
        try:
            if has_file(node) and _run_in_background(node, command_name).get(status_field) == "err":
                raise exceptions.ResponseError("the child process failed")
        except REDIS_ERRORS as error:
            host, port = node.address
            warnings.append(
                f"the {file_name} at {host}:{port} may still hold deleted data, because {command_name} did "
                f"not complete: {convert_error(error)}"
            )
    return warnings


def _has_append_only_file(node: RedisNode) -> bool:
    return parse_info(node.execute_command("INFO", "persistence")).get("aof_enabled") == "1"


def _has_snapshot(node: RedisNode) -> bool:
    """A snapshot is written on a schedule, on demand, or for a replica's synchronization."""
    (schedule,) = node.execute_pipeline([build_command("CONFIG", "GET", "save")])
    info = parse_info(node.execute_command("INFO", "persistence", "replication"))
    return (
        schedule != [b"save", b""]
        or info.get("rdb_saves") != "0"
        or info.get("master_repl_offset") != "0"
        or (info.get("aof_enabled") == "0" and info.get("rdb_last_load_keys_loaded") != "0")
    )


def _run_in_background(node: RedisNode, command_name: str) -> dict[str, str]:
    """Returns the `INFO` after the command's child process has ended."""
    _wait_until_idle(node)  # a running child has a copy of the data from before the deletion
    node.execute_command(command_name)
    return _wait_until_idle(node)


def _wait_until_idle(node: RedisNode) -> dict[str, str]:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        info = parse_info(node.execute_command("INFO", "persistence"))
        if not any(info.get(name) == "1" for name in _BUSY_FIELDS):
            return info
        time.sleep(_POLL_SECONDS)
    raise exceptions.TimeoutError("a child process is still running")
