"""The service's exception classes, and the mapping between exceptions and HTTP status codes."""

from explorank.models.errors import ExplorankError, InputError


class MalformedRequestError(InputError):
    """The request is not valid HTTP, or its body is not valid JSON."""


class MediaTypeError(InputError):
    """The request's `Content-Type` is not `application/json`."""


class BodyTooLargeError(InputError):
    """The request body exceeds a size limit."""


class BodyTimeoutError(InputError):
    """The request body did not arrive within the timeout."""


class NotFoundError(InputError):
    """The user, item, event or model does not exist."""


class ConflictError(InputError):
    """The request conflicts with stored data."""


class UnauthorizedError(ExplorankError):
    """The API key is missing or unknown."""


class ForbiddenError(ExplorankError):
    """The caller is not permitted to use the endpoint."""


class UnavailableError(ExplorankError):
    """The service or its store is temporarily unavailable. The request is safe to retry."""


# The server reads this table in one direction, and the client in the other. Subclasses come first.
ERROR_CLASSES: dict[int, type[ExplorankError]] = {
    400: MalformedRequestError,
    401: UnauthorizedError,
    403: ForbiddenError,
    404: NotFoundError,
    408: BodyTimeoutError,
    409: ConflictError,
    413: BodyTooLargeError,
    415: MediaTypeError,
    422: InputError,
    503: ExplorankError,
}


def get_http_status(error: Exception) -> int:
    """Return the HTTP status code for `error`: 500 unless it is an `ExplorankError`."""
    return next((status for status, cls in ERROR_CLASSES.items() if isinstance(error, cls)), 500)
