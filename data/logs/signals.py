"""The event types, contexts and user features of a log, which `EventLog.extra_columns` holds as text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from math import isnan
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from explorank.data.diagnostics import CountedDiagnostic
from explorank.data.logs.event_log import EventLog
from explorank.data.logs.table import SourceTable
from explorank.data.signals import DISLIKE, validate_target_event
from explorank.models.arrays import Ints, Mask
from explorank.models.errors import InputError
from explorank.models.fields import MAX_MAGNITUDE
from explorank.models.labels import FeatureValue

SIGNAL_COLUMNS = ("event_type", "context", "user_features")

_CONTEXT_PREFIX = "context."
_MAX_TYPES_IN_ERROR = 10


class DislikesSkipped(CountedDiagnostic):
    def __str__(self) -> str:
        return f"{self.count:,} events are dislikes, which are not choices, and are skipped."


class EventAttributes(NamedTuple):
    """The contexts or the user features of a log's events."""

    codes: Ints  # (events,): indices into `texts`, or −1 for none
    texts: Sequence[str]
    name: str = ""  # of the one attribute in a text that is not a JSON object

    @classmethod
    def from_log(cls, log: EventLog, name: str) -> EventAttributes:
        """Read the column `context` or `user_features`."""
        return cls(*_factorize_column(log, name), name)

    def decode_rows(self, events: Ints) -> list[dict[str, FeatureValue]]:
        """Return the attributes of each of `events`."""
        codes = self.codes[events].tolist()
        return [parse_attributes(self.texts[code], self.name) if code >= 0 else {} for code in codes]


def get_event_types(log: EventLog) -> tuple[Ints, list[str]]:
    """Return each event's index into the distinct types, and those. An untyped event has the type ""."""
    codes, names = _factorize_column(log, "event_type")
    return codes + 1, ["", *names]


def parse_attributes(text: str, name: str) -> dict[str, FeatureValue]:
    """Parse a JSON object, and name a nested value like `device.type`. Other text is the value of `name`."""
    return _flatten_object(msgspec.json.decode(text)) if text.startswith("{") else {name: text}


def has_signal_columns(table: SourceTable) -> bool:
    """Whether `read_signal_columns` returns any column."""
    return "context" in table or "user_features" in table or any(map(_is_context_column, table.column_names))


def read_signal_columns(table: SourceTable) -> dict[str, NDArray[np.object_]]:
    """Return the events' `context` and `user_features`. The columns `context.NAME` are added to `context`."""
    columns = {name: table.read_json(name) for name in ("context", "user_features") if name in table}
    for name, texts in columns.items():
        codes, distinct = pd.factorize(texts)
        for code, text in enumerate(distinct):
            try:
                parse_attributes(text, name)
            except ValueError, RecursionError:
                problem = f'{text[:60]!r} is not a JSON object; write it like {{"device": "mobile"}}'
                raise table.create_cell_error((codes == code).argmax(), name, problem) from None
    names = {name[len(_CONTEXT_PREFIX) :]: name for name in table.column_names if _is_context_column(name)}
    if names:
        rows = _read_attribute_rows(table, names)
        for row, text in zip(rows, columns.get("context", ()), strict=False):
            row |= parse_attributes(text, "context") if text else {}
        columns["context"] = np.array([_encode_row(row) for row in rows], object)
    return columns


def read_user_features(table: SourceTable) -> dict[str, str | None]:
    """Return all other columns of a table of users as one JSON object for each `user_id`."""
    codes, ids = table.read_labels("user_id", required=True)
    if len(ids) < len(codes):
        row = pd.Index(codes).duplicated().argmax()
        raise table.create_cell_error(row, "user_id", "is listed twice; keep one row")
    names = {name: name for name in table.column_names if name != table.find_column("user_id")}
    rows = map(_encode_row, _read_attribute_rows(table, names))
    return dict(zip(ids[codes], rows, strict=True))


def add_user_features(log: EventLog, table: SourceTable) -> EventLog:
    """Return `log` with the features in a table of users, for each event that has no `user_features`."""
    by_user = np.array([*map(read_user_features(table).get, log.users)], object)
    features = by_user[log.user]
    if "user_features" in log.extra_columns:
        own = log.extra_columns["user_features"].to_numpy(object)
        features = np.where(pd.isna(own), features, own)
    return replace(log, extra_columns=log.extra_columns.assign(user_features=features))


def select_choices(log: EventLog, target_event: str | None) -> EventLog:
    """Return `log` without its dislikes, and with `target_event` as the type to score."""
    validate_target_event(target_event)
    codes, names = get_event_types(log)
    if DISLIKE in names:
        is_choice: Mask = codes != names.index(DISLIKE)
        if not is_choice.any():
            raise InputError(f"all {len(log):,} events are dislikes; expected at least one choice")
        log = log.select_events(np.flatnonzero(is_choice))
        log = log.select_users(np.bincount(log.user, minlength=len(log.users)) > 0)
        log = replace(log, warnings=(*log.warnings, DislikesSkipped(int((~is_choice).sum()))))
    if not target_event:
        return log
    if target_event not in names:
        hint = "add the column event_type, or pass --column event_type=NAME"
        if len(names) > 1:
            hint = f"expected one of {', '.join(sorted(names[1:])[:_MAX_TYPES_IN_ERROR])}"
        raise InputError(f"no event has the type {target_event!r}; {hint}", "--target-event")
    return replace(log, target_event=target_event)


def _is_context_column(name: str) -> bool:
    return name.lower().startswith(_CONTEXT_PREFIX) and len(name) > len(_CONTEXT_PREFIX)


def _factorize_column(log: EventLog, name: str) -> tuple[Ints, list[str]]:
    if name not in log.extra_columns:
        return np.full(len(log), -1, np.int8), []
    codes, distinct = pd.factorize(log.extra_columns[name])
    return codes, distinct.tolist()


def _flatten_object(values: Mapping[str, Any], prefix: str = "") -> dict[str, FeatureValue]:
    flat: dict[str, FeatureValue] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten_object(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            flat[prefix + name] = [str(each) for each in value if isinstance(each, str | float | int)]
        elif isinstance(value, str | bool):
            flat[prefix + name] = value
        elif value is not None:
            if abs(value) > MAX_MAGNITUDE:
                raise ValueError(f"{name} must have a magnitude of at most {MAX_MAGNITUDE:g}")
            flat[prefix + name] = float(value)
    return flat


def _encode_row(row: Mapping[str, FeatureValue]) -> str | None:
    return msgspec.json.encode(row).decode() if row else None


def _read_attribute_rows(table: SourceTable, columns: Mapping[str, str]) -> list[dict[str, FeatureValue]]:
    """`columns` maps each attribute's name to that of its column."""
    rows: list[dict[str, FeatureValue]] = [{} for _ in range(len(table))]
    for name, column in columns.items():
        for row, value in zip(rows, _read_typed_cells(table, column), strict=True):
            if value is not None:
                row[name] = value
    return rows


def _read_typed_cells(table: SourceTable, column: str) -> list[FeatureValue]:
    if table.is_numeric(column):
        numbers: list[float] = table.read_numbers(column).tolist()
        is_boolean = table.read_sample(column).dropna().str.lower().isin(["true", "false"]).any()
        return [None if isnan(number) else bool(number) if is_boolean else number for number in numbers]
    lists, labels = table.read_lists(column, allow_scalar=True)
    strings: list[str] = labels.to_numpy(object)[lists.values].tolist()
    cells = [strings[start:end] for start, end in pairwise(lists.starts.tolist())]
    return [cell[0] if len(cell) == 1 else cell or None for cell in cells]
