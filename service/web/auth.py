"""Authentication and authorisation: bearer keys or, if none is configured, local callers only."""

import hashlib
import hmac
import ipaddress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit
from wsgiref.types import WSGIEnvironment

from explorank.models.errors import InputError
from explorank.service.errors import ForbiddenError, UnauthorizedError
from explorank.service.settings import Settings


class Role(IntEnum):
    """A permission level. Each role includes the lower ones."""

    ANONYMOUS = 0
    CLIENT = 1
    ADMIN = 2


class Authorizer:
    """The API keys of one instance. Raises `InputError` if there is none and the host is not loopback."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.load_keys()

    def load_keys(self) -> None:
        """Read the keys from the settings and the key file. After an error, the previous keys still apply."""
        settings = self._settings
        keys = [(key, Role.ADMIN) for key in settings.admin_keys]
        keys += [(key, Role.CLIENT) for key in settings.client_keys]
        if settings.key_file:
            keys += _read_key_file(settings.key_file)
        if not all(key.isascii() and key.isprintable() and key.split() == [key] for key, _ in keys):
            raise InputError("an API key must be ASCII with no spaces; `openssl rand -hex 24` generates one")
        if not keys and not _is_loopback(settings.host):
            raise InputError(
                f"cannot listen on {settings.host} with no API key; set EXPLORANK_ADMIN_KEY "
                "(`openssl rand -hex 24` generates one), or listen on 127.0.0.1"
            )
        self._key_digests = [(_hash_key(key), role) for key, role in keys]

    def require_role(self, environ: WSGIEnvironment, required_role: Role) -> None:
        """Raise `UnauthorizedError` or `ForbiddenError` unless the request has `required_role`."""
        if required_role is Role.ANONYMOUS:
            return
        if not self._key_digests:
            _require_local_origin(environ)
            return
        scheme, _, key = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        # All digests have the same length and all are compared, so the timing reveals nothing about a key.
        request_digest = _hash_key(key.strip())
        roles = [role for digest, role in self._key_digests if hmac.compare_digest(digest, request_digest)]
        if not roles or scheme.lower() != "bearer":
            raise UnauthorizedError(
                "this endpoint requires a valid API key; send the header `Authorization: Bearer KEY`"
            )
        if max(roles) < required_role:
            raise ForbiddenError("this endpoint requires an admin key, got a client key")


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _require_local_origin(environ: WSGIEnvironment) -> None:
    """Reject cross-site requests from the operator's browser, including those that use DNS rebinding."""
    host = environ.get("HTTP_HOST", "localhost")
    if not _is_loopback_host_header(host):
        raise ForbiddenError(
            "with no API key, the `Host` header must be localhost or 127.0.0.1; use one, or configure a key"
        )
    is_cross_site = environ.get("HTTP_SEC_FETCH_SITE", "none") not in ("none", "same-origin")
    if is_cross_site or environ.get("HTTP_ORIGIN") not in (None, f"http://{host}"):
        raise ForbiddenError("with no API key, the service rejects cross-origin requests")


@lru_cache(16)
def _is_loopback_host_header(host: str) -> bool:
    try:
        return _is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _read_key_file(path: Path) -> list[tuple[str, Role]]:
    """Parse the key file. An error never quotes a line, because it may contain a key."""
    keys = []
    for line_number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        match line.split():
            case [role, key] if role.lower() in ("admin", "client"):
                keys.append((key, Role[role.upper()]))
            case [first_word, *_] if not first_word.startswith("#"):
                raise InputError(f"{path}, line {line_number}: expected `admin KEY` or `client KEY`")
    if not keys:
        raise InputError(f"{path} contains no key; add a line `admin KEY` or `client KEY`")
    return keys
