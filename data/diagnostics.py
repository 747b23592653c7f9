"""Warnings as typed values, which are rendered as text only where they are shown."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, repr=False)
class Diagnostic(ABC):
    """A warning about an input or a result.

    A subclass is a frozen dataclass whose fields hold the facts and whose `__str__` renders them. Code
    selects warnings by type and reads their fields; it never inspects the text.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # `dataclass` keeps a `__repr__` that the class itself has, so a list of warnings prints as text.
        cls.__repr__ = Diagnostic.__repr__  # type: ignore[method-assign]

    @abstractmethod
    def __str__(self) -> str:
        """Return the warning as one or more full sentences."""

    def __repr__(self) -> str:
        return repr(str(self))


@dataclass(frozen=True)
class CountedDiagnostic(Diagnostic):
    """A warning about `count` rows, events or users. Counts add up across the partitions of a log."""

    count: int


def render_warnings(warnings: Iterable[Diagnostic]) -> list[str]:
    """Return the text of each warning, as in the `notes` of JSON output."""
    return [str(warning) for warning in warnings]


def merge_warnings(warnings: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Drop repeated warnings, and sum those that differ only in `count`. First occurrences set the order."""
    merged: dict[Diagnostic, Diagnostic] = {}
    for warning in warnings:
        if isinstance(warning, CountedDiagnostic):
            key = replace(warning, count=0)
            previous = merged.get(key, key)
            assert isinstance(previous, CountedDiagnostic)
            merged[key] = replace(warning, count=previous.count + warning.count)
        else:
            merged[warning] = warning
    return list(merged.values())
