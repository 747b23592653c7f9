"""Converts an `EventLog` to the store's terms: ids as strings, and times as microseconds since 1970."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from explorank.data.database import normalize_column_name
from explorank.data.diagnostics import Diagnostic
from explorank.data.logs.diagnostics import (
    DuplicateRows,
    IdentifierColumns,
    NoRatingColumn,
    RepeatedEventIds,
    UnansweredChoices,
)
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.list_cells import detect_lists
from explorank.data.records import Labels
from explorank.models.arrays import Floats, Mask
from explorank.models.errors import InputError
from explorank.models.labels import list_strings
from explorank.service import limits

type Strings = NDArray[np.object_]  # None where empty

_MICROSECONDS_PER_UNIT = {"seconds": 1e6, "milliseconds": 1e3, "microseconds": 1.0, "nanoseconds": 1e-3}
_SPREADSHEET_UNIT = "days"
_SPREADSHEET_DAYS = (34_700, 51_136)  # 1995 to 2040, counted from 1899-12-30
_SPREADSHEET_EPOCH = 25_569  # 1970-01-01
_MAX_MICROSECONDS = 1e17  # after the year 5000


class TimestampsDefaulted(Diagnostic):
    def __str__(self) -> str:
        return "There are no timestamps: the events keep their order, and are dated 1970."


@dataclass(frozen=True)
class TimestampUnitInferred(Diagnostic):
    unit: str

    def __str__(self) -> str:
        if self.unit == _SPREADSHEET_UNIT:
            return "Timestamps are numbers, and are read as a spreadsheet's dates, in UTC."
        return f"Timestamps are numbers, and are read as {self.unit} since 1970."


class EpisodesStoredAsUsers(Diagnostic):
    def __str__(self) -> str:
        return "The posterior restarts in each episode, so each is stored as the user USER/EPISODE."


class ForcedFlagDropped(Diagnostic):
    def __str__(self) -> str:
        return "Forced choices are stored like any other."


class ChoiceSetsDropped(Diagnostic):
    def __str__(self) -> str:
        return (
            "Choice sets are not stored. Each choice keeps its chosen item's features; the other "
            "alternatives and their features are dropped. "
            "To fit a model to them, run `explorank fit` on this file."
        )


@dataclass(frozen=True)
class StringColumnsDropped(Diagnostic):
    names: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"These columns of the items are not stored: {', '.join(self.names)}. A column of strings is "
            f"stored if its name has no '=' and its values have at most {limits.MAX_ID_LENGTH} characters. "
            "With --features, pass it to --categorical."
        )


class ItemColumns:
    """A log's item versions, sorted by item and then by `valid_from`, within the HTTP API's limits.

    With `has_all_strings`, every column of strings that is within those limits becomes a label.
    """

    def __init__(self, log: EventLog, *, has_items_file: bool, has_all_strings: bool) -> None:
        items = log.items
        unit = infer_time_unit(log)
        if (items.episode >= 0).any():
            raise InputError(
                "the items differ by episode, and the service has one catalogue; give each its own id"
            )
        market_names = log.markets.to_numpy(object)[items.markets.values].tolist()
        self.item_id: Strings = items.ids.to_numpy(object)[items.item]
        self.feature_names = items.feature_names
        self.features = items.features  # (rows, features), NaN where missing
        self.markets: list[tuple[str, ...]] = [
            tuple(sorted(set(market_names[start:end])))
            for start, end in pairwise(items.markets.starts.tolist())
        ]
        self.category = _get_strings(items.labels, "category")
        self.text = _get_strings(items.labels, "text")
        self.prior_mean = items.prior_mean
        self.valid_from: Floats = convert_times(items.valid_from, unit)  # −inf if unbounded
        self.valid_to: Floats = convert_times(items.valid_to, unit)  # inf if unbounded
        self.listed: Mask = items.listed & has_items_file  # False for an item that only the events name
        self.warnings: list[Diagnostic] = [
            warning for warning in log.warnings if isinstance(warning, IdentifierColumns)
        ]
        # By name: each row's string, list of strings, or None.
        self.labels = {
            name.removesuffix("="): _get_strings(items.labels, name)
            for name in items.labels.columns
            if name.endswith("=")
        }
        feature_labels = [name.partition("=")[0] for name in self.feature_names]
        used_keys = set(map(normalize_column_name, ("category", "text", *self.labels, *feature_labels)))
        dropped = []
        for name in items.labels.columns:
            if normalize_column_name(name.removesuffix("=")) in used_keys or items.labels[name].isna().all():
                continue
            if has_all_strings and (values := _read_label(name, items.labels[name])) is not None:
                self.labels[name] = values
            else:
                dropped.append(name)
        if dropped:
            self.warnings.append(StringColumnsDropped(tuple(dropped)))

        validate_lengths("item_id", self.item_id)
        validate_lengths("category", self.category)
        validate_lengths("feature name", [*self.feature_names, *self.labels])
        for name, values in self.labels.items():
            _validate_label_values(name, values)
        validate_lengths("market", chain.from_iterable(self.markets))
        validate_lengths("text", self.text, limits.MAX_TEXT_LENGTH)
        if (market_count := max(map(len, self.markets))) > limits.MAX_MARKETS_PER_ITEM:
            raise InputError(
                f"an item is in {market_count:,} markets, and the limit is {limits.MAX_MARKETS_PER_ITEM:,}; "
                "an item with no market is in all of them"
            )

    def get_labels(self, row: int) -> Labels | None:
        """Returns the `Item.labels` of a row."""
        return {
            name: values[row] for name, values in sorted(self.labels.items()) if values[row] is not None
        } or None


def to_nullable_list(values: Floats) -> list[Any]:
    """Returns `values` as Python floats, with None for NaN."""
    return np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload,no-any-return]


def collect_event_warnings(log: EventLog, time_unit: str, duplicates: DuplicateRows) -> list[Diagnostic]:
    """Returns the warnings about the events of the log that has the outline `log`."""
    warnings: list[Diagnostic] = [
        warning for warning in log.warnings if isinstance(warning, RepeatedEventIds | UnansweredChoices)
    ]
    if log.rating_column_candidates is not None:
        warnings.append(NoRatingColumn(log.rating_column_candidates))
    if duplicates.count:
        warnings.append(duplicates)
    if log.time_kind == "rows":
        warnings.append(TimestampsDefaulted())
    if log.time_kind == "numbers":
        warnings.append(TimestampUnitInferred(time_unit))
    if len(log.episodes):
        warnings.append(EpisodesStoredAsUsers())
    if log.forced.any():
        warnings.append(ForcedFlagDropped())
    if log.choice_sets is not None and len(log.choice_sets.values):
        warnings.append(ChoiceSetsDropped())
    return warnings


def infer_time_unit(log: EventLog) -> str:
    """Returns a spreadsheet's days, or the largest unit in which all times are below `_MAX_MICROSECONDS`."""
    times = np.concatenate([log.time, log.items.change_times, log.rated_at[np.isfinite(log.rated_at)]])
    times = times[times != 0]  # the time of the placeholder event, if there are only items
    if log.time_kind == "numbers" and len(times) and (times.clip(*_SPREADSHEET_DAYS) == times).all():
        return _SPREADSHEET_UNIT
    max_time = np.abs(times).max(initial=0)
    for unit, scale in _MICROSECONDS_PER_UNIT.items():
        if log.time_kind == "dates" or max_time * scale < _MAX_MICROSECONDS:
            return unit
    raise InputError(f"the time {max_time:g} is too large; write times like 2024-03-01T18:30:00Z")


def convert_times(times: Floats, unit: str) -> Floats:
    """Returns whole microseconds since 1970."""
    if unit == _SPREADSHEET_UNIT:  # a spreadsheet resolves milliseconds
        return np.rint((times - _SPREADSHEET_EPOCH) * 86_400_000) * 1000
    return np.rint(times * _MICROSECONDS_PER_UNIT[unit])


def _get_strings(frame: pd.DataFrame, name: str) -> Strings:
    values = np.full(len(frame), None)
    if name in frame:
        np.copyto(values, frame[name].to_numpy(object), where=frame[name].notna().to_numpy())
    return values


def _read_label(name: str, column: pd.Series[str]) -> NDArray[Any] | None:
    """Returns each row's string, list of strings or None. Returns None if the API would reject the label."""
    codes, distinct = pd.factorize(column)
    cells: list[str] = distinct.tolist()
    values = np.fromiter((each or None for each in (*(detect_lists(cells) or cells), None)), object)
    try:
        _validate_label_values(name, values)
    except InputError:
        return None
    return None if "=" in name or len(name) > limits.MAX_ID_LENGTH else values[codes]


def _validate_label_values(name: str, values: NDArray[Any]) -> None:
    validate_lengths(f"value of {name}", chain.from_iterable(map(list_strings, values)))
    longest = max((value for value in values if isinstance(value, list)), key=len, default=())
    if len(longest) > limits.MAX_VALUES_PER_LABEL:
        raise InputError(
            f"a cell of {name} has {len(longest):,} values, expected at most {limits.MAX_VALUES_PER_LABEL}"
        )


def validate_lengths(name: str, values: Iterable[str | None], max_length: int = limits.MAX_ID_LENGTH) -> None:
    """Raises `InputError` if one of `values` has over `max_length` characters."""
    longest = max(filter(None, values), key=len, default="")
    if len(longest) > max_length:
        raise InputError(f"the {name} {longest[:40]!r}… is over {max_length:,} characters long; shorten it")
