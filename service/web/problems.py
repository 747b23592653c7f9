"""Converts exceptions to RFC 9457 problem details."""

import logging
import traceback
from http import HTTPStatus

from werkzeug.exceptions import HTTPException, MethodNotAllowed

from explorank.models.errors import InputError
from explorank.service.errors import get_http_status
from explorank.service.responses import Problem

PROBLEM_MEDIA_TYPE = "application/problem+json"

_HEADERS_BY_STATUS = {401: [("WWW-Authenticate", "Bearer")], 503: [("Retry-After", "1")]}

_logger = logging.getLogger("explorank")


def build_problem(error: Exception) -> Problem:
    """Return the problem details for any exception, and log an unexpected one."""
    status = get_http_status(error)
    detail = str(error)
    if isinstance(error, HTTPException):
        status = error.code or 500
        detail = f"{error.name.lower()}; /docs lists the endpoints"
    elif status == 500:
        # Log the traceback without the message, which may contain a rating or an id.
        _logger.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        detail = "internal error; the service's log has the traceback"
    return Problem(
        type="about:blank",
        title=HTTPStatus(status).phrase,
        status=status,
        detail=detail,
        field=(error.field or None) if isinstance(error, InputError) else None,
    )


def get_error_headers(error: Exception, status: int) -> list[tuple[str, str]]:
    """Return the additional headers of an error response."""
    if isinstance(error, MethodNotAllowed) and error.valid_methods:
        return [("Allow", ", ".join(error.valid_methods))]
    return _HEADERS_BY_STATUS.get(status, [])
