"""Selects items by the values of their fields.

Shapes: N selected rows.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from math import nan
from typing import Annotated, Any

import msgspec
import numpy as np

from explorank.data.item_table import ItemSelection
from explorank.data.label_matrix import MARKET_LABEL
from explorank.data.records import Item
from explorank.models.arrays import Floats, Ints, Mask
from explorank.models.errors import InputError
from explorank.models.fields import MAX_MAGNITUDE
from explorank.models.keys import KeySet, hash_id
from explorank.models.labels import CATEGORY_LABEL, hash_label, hash_value

MAX_FILTER_FIELDS = 64
MAX_FILTER_VALUES = 10_000  # in one `in` or `not_in`

_COMPARISONS: dict[str, Callable[[Any, Any], Mask]] = {
    "lt": operator.lt,
    "lte": operator.le,
    "gt": operator.gt,
    "gte": operator.ge,
}
_ITEM_FIELDS = ("item_id", CATEGORY_LABEL, "market", "prior_mean")
_MAX_FIELDS_IN_ERROR = 20
_FEW_KEYS = 8  # up to this many, one comparison for each is faster than a set
_SCAN_FACTOR = 16  # scanning all entries is faster than searching for more than this fraction of the rows

_Number = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Operand = _Number | bool | str | None
_Operands = Annotated[list[Operand], msgspec.Meta(max_length=MAX_FILTER_VALUES)]


class Operators(msgspec.Struct, forbid_unknown_fields=True, rename={"in_": "in"}):
    """Conditions on one field, which must all hold. `not_in` selects exactly the items that `in` does not."""

    lt: _Number | msgspec.UnsetType = msgspec.UNSET
    lte: _Number | msgspec.UnsetType = msgspec.UNSET
    gt: _Number | msgspec.UnsetType = msgspec.UNSET
    gte: _Number | msgspec.UnsetType = msgspec.UNSET
    in_: _Operands | msgspec.UnsetType = msgspec.UNSET
    not_in: _Operands | msgspec.UnsetType = msgspec.UNSET


# A plain value is equality, and null equals a missing value.
ItemFilter = Annotated[dict[str, Operand | Operators], msgspec.Meta(max_length=MAX_FILTER_FIELDS)]


def match_filter(
    item_filter: ItemFilter,
    selection: ItemSelection,
    *,
    feature_columns: Mapping[str, int],
    label_names: Collection[str],
    inline_items: Sequence[Item] = (),
) -> Mask:
    """Return whether each selected item satisfies every condition, shape (N,).

    `inline_items` has the record of each table row, if a request gave any. Raises InputError for a field that
    no item has, and for an operand of a type that the field does not have.
    """
    is_match = np.ones(len(selection.rows), bool)
    for name, condition in item_filter.items():
        numbers = _read_numbers(name, selection, feature_columns.get(name), inline_items)
        is_label = name in label_names or any(name in (item.labels or ()) for item in inline_items)
        if numbers is None and not is_label and name not in _ITEM_FIELDS:
            known = ", ".join(
                [*dict.fromkeys([*_ITEM_FIELDS, *label_names, *feature_columns])][:_MAX_FIELDS_IN_ERROR]
            )
            raise InputError(f"no item has the field {name[:100]!r}; expected one such as {known}", "filter")
        field = _Field(name, selection, numbers, has_strings=is_label or name in _ITEM_FIELDS[:-1])
        operators = condition if isinstance(condition, Operators) else Operators(in_=[condition])
        for operator_name, compare in _COMPARISONS.items():
            if (bound := getattr(operators, operator_name)) is not msgspec.UNSET:
                is_match &= compare(field.get_numbers(bound), bound)
        if operators.in_ is not msgspec.UNSET:
            is_match &= field.match_values(operators.in_)
        if operators.not_in is not msgspec.UNSET:
            is_match &= ~field.match_values(operators.not_in)
    return is_match


class _Field:
    """The values of the selected items under one name, which may be numbers in some and strings in others."""

    def __init__(
        self, name: str, selection: ItemSelection, numbers: Floats | None, *, has_strings: bool
    ) -> None:
        self._name = name
        self._table = selection.table
        self._rows = selection.rows
        self._numbers = numbers
        self._has_strings = has_strings

    def get_numbers(self, operand: float) -> Floats:
        """Return the numbers (N,), with NaN where missing, to be compared with `operand`."""
        if self._numbers is not None:
            return self._numbers
        if (
            self._name in _ITEM_FIELDS
            or (self._table.labels.entries.label_keys == hash_label(self._name)).any()
        ):
            raise InputError(
                f"{self._name!r} has strings, so it takes a string, `in` or `not_in`, got {operand!r}",
                "filter",
            )
        return np.full(len(self._rows), nan)  # the field is null in every item

    def match_values(self, operands: Sequence[Operand]) -> Mask:
        """Return whether each item has any of `operands`."""
        is_match = np.zeros(len(self._rows), bool)
        if numbers := [operand for operand in operands if isinstance(operand, float | int)]:
            is_match |= np.isin(self.get_numbers(numbers[0]), np.array(numbers, np.float64))
        if strings := [operand for operand in operands if isinstance(operand, str)]:
            if not self._has_strings:
                raise InputError(
                    f"{self._name!r} has numbers or booleans, got the string {strings[0][:100]!r}", "filter"
                )
            is_match |= self._match_strings(strings)
        if None in operands:
            is_missing = ~self._match_strings(None)
            is_match |= is_missing if self._numbers is None else is_missing & np.isnan(self._numbers)
        return is_match

    def _match_strings(self, strings: Sequence[str] | None) -> Mask:
        """Return whether each item has one of `strings` or, if that is None, any string."""
        if self._name == "item_id":
            if strings is None:
                return np.ones(len(self._rows), bool)
            return _find_keys(self._table.keys[self._rows], [*map(hash_id, strings)])
        if self._name != "market":
            return self._match_label(self._name, strings)
        has_market = self._match_label(MARKET_LABEL, None)
        # An item with no market is in all.
        return has_market if strings is None else self._match_label(MARKET_LABEL, strings) | ~has_market

    def _match_label(self, name: str, strings: Sequence[str] | None) -> Mask:
        table = self._table
        rows = self._rows
        entries = table.labels.entries
        is_scan = _SCAN_FACTOR * len(rows) > len(table)
        if not is_scan:
            entries = entries.take_rows(rows)
        if strings is None:
            is_found = entries.label_keys == hash_label(name)
        else:
            is_found = _find_keys(entries.value_keys, [hash_value(name, string) for string in strings])
        is_match = np.zeros(len(table) if is_scan else len(rows), bool)
        is_match[entries.rows.compress(is_found)] = True
        return is_match[rows] if is_scan else is_match


def _read_numbers(
    name: str, selection: ItemSelection, column: int | None, inline_items: Sequence[Item]
) -> Floats | None:
    """Return the field's numbers (N,), or None if no item has a number under `name`."""
    table, rows, _ = selection
    if column is not None:
        return table.features.read_column(rows, column)
    if name == "prior_mean":
        return table.prior_means[rows]
    values = np.array([(item.extra_features or {}).get(name, nan) for item in inline_items], np.float64)
    return None if np.isnan(values).all() else values[rows]


def _find_keys(keys: Ints, members: Sequence[int]) -> Mask:
    member_keys = np.array(members, np.uint64)
    if len(members) > _FEW_KEYS:
        return KeySet(member_keys).find_members(keys)
    is_found: Mask = np.logical_or.reduce([keys == member for member in member_keys])
    return is_found
