"""Classifies redis-py's errors, and describes them without quoting a password, a key or a value."""

import re
import ssl
from collections.abc import Iterator

from redis import exceptions

from explorank.service.errors import UnavailableError

REDIS_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

# A timeout is not transient: it has already used up the deadline.
_TRANSIENT_ERRORS = (
    exceptions.AskError,  # includes MovedError
    exceptions.ClusterError,
    exceptions.ConnectionError,
    exceptions.NoScriptError,
    exceptions.ReadOnlyError,
    exceptions.RedisClusterException,
    exceptions.TryAgainError,
)
_DESCRIPTIONS = {
    exceptions.OutOfMemoryError: "is full; raise its maxmemory",
    exceptions.ReadOnlyError: "is read-only",
    exceptions.TimeoutError: "did not respond in time",
    exceptions.BusyLoadingError: "is loading its data",
    exceptions.MaxClientsReachedError: "has too many clients; raise its maxclients",
    exceptions.ConnectionError: "cannot be reached",
    exceptions.RedisClusterUnreachableError: "cannot be reached",
}
# Inside a script, a denial has the generic error code. The wording is that of Redis 7.0, then of 7.2.
_SCRIPT_DENIAL = re.compile("The user executing the script|ACL failure in script")
_DENIED_COMMAND = re.compile(r"to run the '([a-z|_-]+)' command")


class PersistenceError(UnavailableError):
    """Redis would not keep an acknowledged write if its process were killed."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Redis may lose acknowledged writes, because {cause}; set `appendonly yes` and "
            "`appendfsync always` in Redis, or accept the risk with --durability none"
        )


class ReplicationError(UnavailableError):
    """A replica that may be promoted has not confirmed a write."""


class DataLossError(UnavailableError):
    """Redis no longer has data that it had while the service was running."""


def is_transient(error: BaseException) -> bool:
    """Returns whether the same command may succeed after a reconnection or a topology refresh."""
    return isinstance(error, _TRANSIENT_ERRORS) and not _describe_configuration_error(error)


def convert_error(error: BaseException, server_name: str = "Redis") -> UnavailableError:
    """Describes an error by its type or code, because Redis's own message may quote a command's arguments."""
    description = _describe_configuration_error(error) or next(
        (text for error_type, text in _DESCRIPTIONS.items() if isinstance(error, error_type)),
        f"failed with {getattr(error, 'status_code', None) or type(error).__name__}",
    )
    return UnavailableError(f"{server_name} {description}")


def _describe_configuration_error(error: BaseException) -> str | None:
    for cause in _iterate_causes(error):
        if isinstance(cause, exceptions.AuthenticationError):
            return "rejected the user name or password; check the credentials in --redis-url"
        if isinstance(cause, exceptions.NoPermissionError) or (
            isinstance(cause, exceptions.ResponseError) and _SCRIPT_DENIAL.search(str(cause))
        ):
            command = _DENIED_COMMAND.search(str(cause))
            target = f"the command {command[1]}" if command else "a command or key that the service uses"
            return f"denies this user the ACL permission for {target}; docs/deployment.md lists the ACL"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"presented a TLS certificate that failed verification ({cause.verify_message}); "
                "check the host name and ssl_ca_certs in --redis-url"
            )
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            return (
                f"failed the TLS handshake ({getattr(cause, 'reason', None)}); check the port, and the "
                "client certificate in ssl_certfile and ssl_keyfile, in --redis-url"
            )
    return None


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error` and the errors that redis-py has wrapped in it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
