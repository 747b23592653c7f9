"""Strict marshmallow fields, shared by model files and API requests."""

import reprlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

from marshmallow import ValidationError, fields, validate

# Far above any real rating or feature, and low enough that sums of squares stay finite.
MAX_MAGNITUDE = 1e30


class Number(fields.Float):
    """A finite JSON number. Booleans and numeric strings are rejected."""

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValidationError(f"must be a number, without quotes, got {reprlib.repr(value)}")
        if not abs(value) <= MAX_MAGNITUDE:
            raise ValidationError(
                f"must be a finite number between -{MAX_MAGNITUDE:g} and {MAX_MAGNITUDE:g}, "
                f"got {reprlib.repr(value)}"
            )
        return float(value)


class Flag(fields.Boolean):
    """A JSON `true` or `false`."""

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> bool:
        if not isinstance(value, bool):
            raise ValidationError(f"must be true or false, got {reprlib.repr(value)}")
        return value


class NumberOrCollection(fields.Field[Any]):
    """A number, or a list or object of numbers."""

    def __init__(self, number: Number, collection: fields.Field[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.number = number
        self.collection = collection

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> Any:
        return (self.collection if isinstance(value, list | dict) else self.number).deserialize(value)


class Matrix(fields.List[Any]):
    """Rows of numbers, all of equal length. They are validated in bulk, because there may be 100,000."""

    def __init__(self, minimum: float, maximum: float, description: str) -> None:
        super().__init__(fields.List(Number()), required=True, metadata={"description": description})
        self.minimum = minimum
        self.maximum = maximum

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> list[Any]:
        if not isinstance(value, list) or set(map(type, value)) - {list} or len(set(map(len, value))) > 1:
            raise ValidationError("must be a list of lists of equal length")
        _validate_numbers(chain.from_iterable(value), self.minimum, self.maximum)
        return value


class Vector(fields.List[Any]):
    """Numbers that are validated in bulk."""

    def __init__(self, minimum: float, maximum: float, description: str) -> None:
        super().__init__(Number(), required=True, metadata={"description": description})
        self.minimum = minimum
        self.maximum = maximum

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> list[Any]:
        if not isinstance(value, list):
            raise ValidationError(f"must be a list of numbers, got {reprlib.repr(value)}")
        _validate_numbers(value, self.minimum, self.maximum)
        return value


class ItemIds(fields.List[Any]):
    """Distinct item ids."""

    def __init__(self, max_count: int) -> None:
        super().__init__(fields.String(), required=True, validate=validate.Length(max=max_count))

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> list[Any]:
        if not isinstance(value, list) or set(map(type, value)) - {str} or len(set(value)) < len(value):
            raise ValidationError("must be a list of distinct item ids, each a string")
        return value


def validate_shape(data: dict[str, Any], name: str, row_count: int, column_count: int) -> None:
    """Raise a `ValidationError` unless the matrix `data[name]` has this shape."""
    matrix = data[name]
    shape = len(matrix), len(matrix[0]) if matrix else column_count
    if shape != (row_count, column_count):
        raise ValidationError(
            f"must have {row_count} rows of {column_count} numbers, got shape {shape}", name
        )


def _validate_numbers(values: Iterable[Any], minimum: float, maximum: float) -> None:
    for value in values:
        if type(value) not in (int, float):
            raise ValidationError(f"must contain only numbers, got {type(value).__name__}")
        if not minimum <= value <= maximum:
            limits = f"from {minimum:g} to {maximum:g}"
            raise ValidationError(f"must contain numbers {limits}, got {reprlib.repr(value)}")
