"""Redis commands and Lua scripts as values, and their wire encoding."""

from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

from hiredis import pack_command


class Script(NamedTuple):
    """A Lua script, and the digest by which Redis caches it."""

    source: bytes
    sha: str


class Command(NamedTuple):
    """A Redis command or a Lua script. All its `keys` must be in one Cluster slot."""

    operation: str | Script
    keys: Sequence[str] = ()
    arguments: Sequence[Any] = ()

    def encode_request(self) -> bytes:
        """Returns the command in the Redis protocol."""
        operation, keys, arguments = self
        prefix = (operation,) if isinstance(operation, str) else ("EVALSHA", operation.sha, len(keys))
        words: Any = (*prefix, *keys, *arguments)  # hiredis annotates its argument as a tuple of length 1
        encoded: bytes = pack_command(words)
        return encoded


def build_command(name: str, *arguments: Any) -> Command:
    """Returns a command for a given node, which needs no key to route it."""
    return Command(name, (), arguments)


def load_script(name: str, *, allow_oom: bool = False) -> Script:
    """Reads `lua/<name>.lua`. With `allow_oom`, a script that has no flags also runs on a full Redis."""
    source = files("explorank.service.stores").joinpath("lua", f"{name}.lua").read_bytes()
    if allow_oom:
        source = source.replace(b"#!lua\n", b"#!lua flags=allow-oom\n", 1)
    return Script(source, sha1(source, usedforsecurity=False).hexdigest())


def require_success(reply: Any) -> Any:
    """Returns `reply`, or raises it if it is an error reply."""
    if isinstance(reply, Exception):
        raise reply
    return reply


def parse_info(reply: Any) -> dict[str, str]:
    """Returns the fields of a reply to `INFO`."""
    lines = require_success(reply).decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def parse_replicas(info: dict[str, str]) -> list[dict[str, str]]:
    """Returns the fields of each connected replica in a primary's parsed `INFO`."""
    lines = (info.get(f"slave{index}") for index in range(int(info.get("connected_slaves", 0))))
    return [dict(field.split("=", 1) for field in line.split(",")) for line in lines if line]
