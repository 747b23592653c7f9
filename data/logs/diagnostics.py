"""Warnings about a log, and checks for likely mistakes: unused columns, duplicate rows, missing items."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from explorank.data.database import normalize_column_name, split_column_name
from explorank.data.diagnostics import CountedDiagnostic, Diagnostic
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.table import SourceTable
from explorank.models.arrays import Mask

# Does not match `reaction_time` or `delivery_time`, which are durations.
_TIMESTAMP_COLUMN = re.compile(
    r"(event|order|choice|purchase|review|rating|created?|unix)*(time|date|datetime|ts)(utc|ms)?"
    r"|.*timestamp.*|(created|ordered|occurred|chosen|purchased|logged)(at|on)?"
)
_RATING_COLUMN = re.compile(
    r"(.* )?(\w*(rating|score|reward|outcome|payoff)|star|grade|liking|enjoy\w*|satisfaction|overall)s?"
    r"( (value|given|\d+))?|rate|vote"
)


class NoItemsTable(Diagnostic):
    def __str__(self) -> str:
        return "With no items file, the catalogue consists of the items that occur in the events."


class NoTimestamps(Diagnostic):
    def __str__(self) -> str:
        return "The events have no timestamp, so each user's rows are taken in file order, oldest first."


@dataclass(frozen=True)
class NoRatingColumn(Diagnostic):
    candidate_columns: tuple[str, ...]

    def __str__(self) -> str:
        return f"The events have no rating column; {_format_rating_hint(self.candidate_columns)}."


@dataclass(frozen=True)
class ConstantRatings(Diagnostic):
    rating: float

    def __str__(self) -> str:
        return f"Every rating is {self.rating:g}, so the events are read as choices without ratings."


@dataclass(frozen=True)
class IdentifierColumns(Diagnostic):
    names: tuple[str, ...]

    def __str__(self) -> str:
        return (
            "These columns of the items are identifiers, and no features unless --features names them: "
            f"{', '.join(self.names)}."
        )


class UnansweredChoices(CountedDiagnostic):
    def __str__(self) -> str:
        return f"{self.count:,} values of choice_id have no chosen row, and are skipped."


class TiedTimestamps(CountedDiagnostic):
    def __str__(self) -> str:
        return f"{self.count:,} events have the timestamp of the user's previous one, and stay in file order."


class DuplicateRows(CountedDiagnostic):
    def __str__(self) -> str:
        return (
            f"{self.count:,} rows repeat another's user, item, rating and timestamp. Remove them if they "
            "are duplicates, or give the events an event_id."
        )


class RepeatedEventIds(CountedDiagnostic):
    def __str__(self) -> str:
        return f"{self.count:,} rows repeat an event_id, and count once."


@dataclass(frozen=True)
class UnlistedItemEvents(CountedDiagnostic):
    items_label: str

    def __str__(self) -> str:
        return f"{self.count:,} events are of items that are not in {self.items_label}."


@dataclass(frozen=True)
class UsersWithoutTraits(CountedDiagnostic):
    users_label: str

    def __str__(self) -> str:
        return f"{self.count:,} users are not in {self.users_label}, and have no traits."


def collect_log_warnings(log: EventLog) -> list[Diagnostic]:
    """Return all warnings that an analysis reports about how its log was read."""
    warnings: list[Diagnostic] = []
    if log.time_kind == "rows":
        warnings.append(NoTimestamps())
    elif tie_count := int(_find_ties(log).sum()):
        warnings.append(TiedTimestamps(tie_count))
    if log.rating_column_candidates is not None:
        warnings.append(NoRatingColumn(log.rating_column_candidates))
    if duplicate_count := _count_duplicate_rows(log):
        warnings.append(DuplicateRows(duplicate_count))
    return [*warnings, *log.warnings]


def validate_file_order(table: SourceTable, unused_columns: Sequence[str]) -> None:
    """Reject a log without timestamps if an unused column of times decreases within a history."""
    history = ", ".join(table.build_text_sql(name) for name in ("user_id", "episode") if name in table)
    for name in unused_columns:
        parsers = table.list_date_parsers(name)
        if not parsers and _TIMESTAMP_COLUMN.fullmatch(normalize_column_name(name)):
            parsers = [f"try_cast({table.build_text_sql(name)} AS DOUBLE)"]
        decreasing_rows = [
            table.fetch_scalar(
                "min(source_row)",
                f"""FROM (SELECT rowid AS source_row FROM cells WHERE isfinite({time})
                QUALIFY {time} < lag({time}) OVER (PARTITION BY {history} ORDER BY rowid))""",
            )
            for time in parsers
        ]
        if decreasing_rows and None not in decreasing_rows:
            raise table.create_cell_error(
                decreasing_rows[0],
                name,
                "is earlier than in this user's previous row, and with no column timestamp the file's order "
                f"would be used; pass {format_column_flag('timestamp', name)}, or remove the column if the "
                "rows are in order",
            )


def find_rating_columns(table: SourceTable, unused_columns: Sequence[str]) -> tuple[str, ...]:
    """Return the unused numeric columns that are named like a rating."""
    return tuple(
        name
        for name in unused_columns
        if _RATING_COLUMN.fullmatch(" ".join(split_column_name(name))) and table.is_numeric(name)
    )


def format_rating_hint(log: EventLog) -> str:
    """Return the hint for an error about a log with no ratings."""
    return _format_rating_hint(log.rating_column_candidates or ())


def format_column_flag(name: str, source_name: str) -> str:
    """Return the flag that reads the column `source_name` as `name`, quoted for a shell if it has a space."""
    return f'--column "{name}={source_name}"' if " " in source_name else f"--column {name}={source_name}"


def _format_rating_hint(candidate_columns: Sequence[str]) -> str:
    if not candidate_columns:
        return "if a column holds ratings, pass --column rating=NAME"
    name = candidate_columns[0]
    return f"if {name!r} holds the ratings, pass {format_column_flag('rating', name)}"


def _find_ties(log: EventLog) -> Mask:
    """Return whether each event has the same time as its predecessor in the history."""
    return np.asarray((np.diff(log.time, prepend=np.nan) == 0) & (log.position > 0))


def _count_duplicate_rows(log: EventLog) -> int:
    tied = _find_ties(log)
    in_tie = tied | np.roll(tied, -1)
    if "event_id" in log.extra_columns:
        in_tie &= log.extra_columns["event_id"].isna().to_numpy()
    columns = (log.history, log.time, log.item, log.rating)
    return int(pd.DataFrame(np.column_stack([column[in_tie] for column in columns])).duplicated().sum())
