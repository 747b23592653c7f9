"""Parses `--redis-url`, which extends redis-py's URLs with several hosts and with Sentinel."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from redis import ConnectionPool, RedisError
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from explorank.models.errors import InputError

type Address = tuple[str, int]

_REDIS_PORT = 6379
_SENTINEL_PORT = 26379


@dataclass(frozen=True)
class RedisUrl:
    """The hosts of a URL, and the redis-py connection options of its servers and of its Sentinels."""

    addresses: list[Address]
    options: dict[str, Any] = field(repr=False)
    service_name: str | None  # the primary's name, if `addresses` are Sentinels
    sentinel_options: dict[str, Any] = field(repr=False)


def parse_redis_url(url: str, timeout: float) -> RedisUrl:
    """Parses `redis[s][+sentinel]://[credentials@]host:port,...[/name][/db][?options]` or `unix://path`."""
    try:
        parsed = _parse_url(url, timeout)
    except ValueError, TypeError, RedisError:
        # redis-py's message may quote the URL, and with it the password.
        raise InputError(
            "the Redis URL is invalid; expected redis://[:password@]host:port[,host:port][/db], rediss:// "
            "for TLS, or redis+sentinel://host:port,host:port/name, with the password percent-encoded"
        ) from None
    for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if (path := parsed.options.get(name)) and not Path(path).is_file():
            raise InputError(f"{name} in the Redis URL must be a certificate or key file, got {path!r}")
    return parsed


def build_node_options(options: dict[str, Any], address: Address) -> dict[str, Any]:
    """Returns `options` for the server at `address`. A Unix socket's path is already among them."""
    return options if "path" in options else options | {"host": address[0], "port": address[1]}


def _parse_url(url: str, timeout: float) -> RedisUrl:
    parts = urlsplit(url)
    credentials, separator, hosts = parts.netloc.rpartition("@")
    scheme = parts.scheme.removesuffix("+sentinel")
    path = parts.path
    service_name = None
    if scheme != parts.scheme:
        service_name, _, database = path.strip("/").partition("/")
        path = f"/{database}"
        if not service_name:
            raise ValueError("the URL has no service name")
    default_port = _SENTINEL_PORT if service_name else _REDIS_PORT
    addresses = [
        (address.hostname or "localhost", address.port or default_port)
        for address in (urlsplit(f"//{host}") for host in hosts.split(","))
    ]
    options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    options |= parse_url(f"{scheme}://{credentials}{separator}{path}?{parts.query}")
    # The store parses RESP2 replies as bytes, whatever another client of the same URL prefers.
    # redis-py's default, 10 retries that include timeouts, would multiply the deadline.
    options |= {"protocol": 2, "decode_responses": False, "retry": Retry(NoBackoff(), 0)}
    sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    ConnectionPool(**build_node_options(options, addresses[0])).make_connection()  # rejects unknown options
    return RedisUrl(addresses, options, service_name, options | sentinel_login | {"db": 0})
