"""Receives request bodies within the limits on their size, their duration and their total memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from wsgiref.types import WSGIEnvironment

import gevent

from explorank.service import limits
from explorank.service.errors import (
    BodyTimeoutError,
    BodyTooLargeError,
    MalformedRequestError,
    MediaTypeError,
    UnavailableError,
)

CHUNK_BYTES = 1 << 16

_STALL_SECONDS = 1.0  # without a new chunk; the body's memory may then be given to another
_TOO_LARGE_MESSAGE = f"the body exceeds {limits.MAX_BODY_BYTES >> 20} MB; split it into several requests"
_BUFFERS_FULL_MESSAGE = "the worker is at its limit of memory for request bodies; retry later"


@dataclass(eq=False, slots=True)
class _Buffer:
    content: bytearray
    last_read_time: float = field(default_factory=time.monotonic)
    is_complete: bool = False


_buffers: set[_Buffer] = set()


def read_first_chunk(environ: WSGIEnvironment) -> bytes:
    """Check the headers, and read up to `CHUNK_BYTES` of the body."""
    content_length = int(environ.get("CONTENT_LENGTH") or 0)
    if content_length > limits.MAX_BODY_BYTES:
        raise BodyTooLargeError(_TOO_LARGE_MESSAGE)
    if not content_length and "HTTP_TRANSFER_ENCODING" not in environ:
        return b""
    if environ.get("CONTENT_TYPE", "").partition(";")[0].strip().lower() != "application/json":
        raise MediaTypeError("send the body as JSON, with the header `Content-Type: application/json`")
    return _read_input(environ, min(content_length or CHUNK_BYTES, CHUNK_BYTES), limits.BODY_TIMEOUT_SECONDS)


@contextmanager
def read_whole_body(environ: WSGIEnvironment, first_chunk: bytes) -> Iterator[bytearray]:
    """Yield the body. Only the bytes that have arrived count towards `MAX_BUFFERED_BODY_BYTES`."""
    total_size = int(environ.get("CONTENT_LENGTH") or limits.MAX_BODY_BYTES + 1)
    deadline = time.monotonic() + 2 * limits.BODY_TIMEOUT_SECONDS
    buffer = _Buffer(bytearray(first_chunk))
    _buffers.add(buffer)
    try:
        remaining_size = total_size - len(first_chunk)
        while remaining_size and (
            chunk := _read_input(environ, min(remaining_size, CHUNK_BYTES), deadline - time.monotonic())
        ):
            _append_chunk(buffer, chunk)
            remaining_size -= len(chunk)
        if buffer not in _buffers:
            raise UnavailableError(_BUFFERS_FULL_MESSAGE)
        if len(buffer.content) > limits.MAX_BODY_BYTES:
            raise BodyTooLargeError(_TOO_LARGE_MESSAGE)
        buffer.is_complete = True
        yield buffer.content
    finally:
        _release_buffer(buffer)


def _append_chunk(buffer: _Buffer, chunk: bytes) -> None:
    """Append `chunk`, evicting stalled bodies if memory is short. Raise if `buffer` itself was evicted."""
    if buffer not in _buffers:
        raise UnavailableError(_BUFFERS_FULL_MESSAGE)
    buffer.last_read_time = time.monotonic()
    buffer.content += chunk
    while sum(len(other.content) for other in list(_buffers)) > limits.MAX_BUFFERED_BODY_BYTES:
        incomplete = (other for other in list(_buffers) if not other.is_complete)
        oldest = min(incomplete, key=lambda other: other.last_read_time)
        if buffer.last_read_time - oldest.last_read_time < _STALL_SECONDS:
            raise UnavailableError(_BUFFERS_FULL_MESSAGE)
        _release_buffer(oldest)


def _release_buffer(buffer: _Buffer) -> None:
    _buffers.discard(buffer)
    buffer.content = bytearray()


def _read_input(environ: WSGIEnvironment, size: int, timeout: float) -> bytes:
    with gevent.Timeout(max(timeout, 0), False):
        try:
            return bytes(environ["wsgi.input"].read(size))
        except OSError:
            raise MalformedRequestError("the body is incomplete") from None
    raise BodyTimeoutError(
        "the body did not arrive within its timeout; send it faster, or in smaller requests"
    )
