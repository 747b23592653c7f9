"""The client's exception classes, and the conversion of problem details to exceptions."""

from collections.abc import Sequence
from typing import Any

from explorank.models.errors import ExplorankError, InputError
from explorank.service.client.requests import Rating
from explorank.service.errors import ERROR_CLASSES, UnavailableError
from explorank.service.responses import Receipt

RETRYABLE_STATUSES = frozenset({408, 429, 502, 503, 504})


class UnconfirmedError(UnavailableError):
    """Every attempt to send ratings failed, so they may or may not be stored.

    Attributes
    ----------
    ratings : sequence of Rating
        The ratings that were not acknowledged. Each has an `event_id`, so passing them to
        `Client.rate_many` later cannot store one twice.
    """

    ratings: Sequence[Rating] = ()


class RefusedError(InputError):
    """`Client.rate_many` stored the valid ratings, and the service rejected the others.

    Attributes
    ----------
    outcomes : sequence of Receipt or InputError
        One entry for each rating, in input order.
    """

    outcomes: Sequence[Receipt | InputError] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return (*super().__reduce__(), self.__dict__)


def build_error(status: int, detail: str, field: str | None) -> ExplorankError:
    """Return the exception that corresponds to an error response."""
    if status in RETRYABLE_STATUSES:
        return UnavailableError(detail)
    error_class = ERROR_CLASSES.get(status, ExplorankError)
    if issubclass(error_class, InputError):
        return error_class(detail.removeprefix(f"{field}: "), field)  # InputError adds the prefix again
    return error_class(detail)


def offset_field_index(error: InputError, offset: int) -> InputError:
    """Convert an error about `name[i]` of one batch to an error about `name[i + offset]` of the input."""
    name, _, rest = (error.field or "").partition("[")
    index, _, rest = rest.partition("]")
    if not index.isdigit():
        return error
    return type(error)(error.message, f"{name}[{int(index) + offset}]{rest}")
