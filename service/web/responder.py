"""Responds to a ranking or a rating that gunicorn has parsed, without gunicorn's general WSGI layer.

That layer builds a complete environ, validates the app's headers, formats the date, and sends the head and
the body separately. Together these take a sixth of the time of a rating.
"""

import socket
import time
from email.utils import formatdate
from functools import lru_cache
from typing import Any
from wsgiref.types import WSGIEnvironment

_UNPREFIXED_KEYS = {"CONTENT-TYPE": "CONTENT_TYPE", "CONTENT-LENGTH": "CONTENT_LENGTH"}


def build_environ(request: Any) -> WSGIEnvironment | None:
    """Return the keys that `FastPath` reads, or None if gunicorn must handle the request's headers."""
    environ = {_get_environ_key(name): value for name, value in request.headers}
    if len(environ) < len(request.headers) or "HTTP_EXPECT" in environ or request.version != (1, 1):
        return None
    return environ | {"REQUEST_METHOD": request.method, "PATH_INFO": request.path, "wsgi.input": request.body}


def send_response(app: Any, environ: WSGIEnvironment, client: socket.socket, *, closes: bool) -> None:
    """Call the WSGI `app`, which must set `Content-Length`, and send its response in one system call."""
    lines = []

    def start_response(status: str, headers: list[tuple[str, str]]) -> None:
        lines.append(f"HTTP/1.1 {status}\r\nDate: {_format_date(int(time.time()))}")
        lines.extend(map(": ".join, headers))

    body = b"".join(app(environ, start_response))
    lines.append("Connection: close\r\n\r\n" if closes else "Connection: keep-alive\r\n\r\n")
    client.sendall("\r\n".join(lines).encode("latin-1") + body)


@lru_cache(128)
def _get_environ_key(header_name: str) -> str:
    return _UNPREFIXED_KEYS.get(header_name) or f"HTTP_{header_name.replace('-', '_')}"


@lru_cache(1)
def _format_date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)
