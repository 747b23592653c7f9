"""The two errors with which an analysis can end without a result."""

from collections.abc import Callable

from explorank.models.errors import ExplorankError, InputError


class Unsupported(InputError):
    """The data do not meet a requirement of the analysis.

    Attributes
    ----------
    requirement : str
        A noun phrase that completes "This analysis requires …".
    flag : str or None
        The flag of `explorank report` that supplies the missing data, if there is one.
    """

    def __init__(self, requirement: str, flag: str | None = None) -> None:
        super().__init__(f"this analysis requires {requirement}" + (f" ({flag})" if flag else ""))
        self.requirement = requirement
        self.flag = flag


class NotConverged(ExplorankError):
    """The optimiser of a regression did not reach a finite optimum."""


def require_data(condition: object, requirement: str, flag: str | None = None) -> None:
    """Raise `Unsupported` unless `condition` is true."""
    if not condition:
        raise Unsupported(requirement, flag)


def run_if_supported[**P, Result](
    function: Callable[P, Result], *args: P.args, **kwargs: P.kwargs
) -> Result | None:
    """Call an optional part of an analysis, and return None if it raises `Unsupported`."""
    try:
        return function(*args, **kwargs)
    except Unsupported:
        return None
