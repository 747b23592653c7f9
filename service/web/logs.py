"""JSON Lines logging to standard error. No line contains a key, a rating, a user id or an item id."""

import itertools
import os
import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import msgspec

_VALID_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)

_request_counter = itertools.count(1)


def resolve_request_id(header: str | None) -> str:
    """Return the `X-Request-ID` header if it is a valid token, and otherwise a new id."""
    if header and _VALID_REQUEST_ID.fullmatch(header):
        return header
    return f"{_get_process_prefix(os.getpid())}-{next(_request_counter)}"


def write_access_log(status: int, **fields: Any) -> None:
    """Write one line. This bypasses `logging`, which would add about 10% to the time of a ranking."""
    line = {
        "time": datetime.now(UTC),
        "level": "error" if status >= 500 else "info",
        "status": status,
        **fields,
    }
    with suppress(OSError):  # a stored rating must be acknowledged even if the log's disk is full
        os.write(2, msgspec.json.encode(line) + b"\n")


@cache
def _get_process_prefix(process_id: int) -> str:
    """Return a random prefix. It is cached by `process_id`, so that each forked worker has its own."""
    return secrets.token_hex(6)
