"""marshmallow fields that validate with msgspec, which checks a large feature array in one call."""

import re
from typing import Any

import msgspec
from marshmallow import ValidationError, fields
from msgspec import inspect

from explorank.data.times import parse_time

_DECISION_ID = re.compile(r"[0-9a-f]{14}")
_MAX_QUOTED_LENGTH = 100
_SLICE_LENGTH = 2000
_SIZED_TYPES: dict[type, type] = {inspect.StrType: str, inspect.ListType: list, inspect.DictType: dict}

# The format of `ValidationError.messages`: a message, nested under the keys and indices of its path.
type _Messages = list[str] | dict[str | int, _Messages]


class TypedField(fields.Field[Any]):
    """A value of the type `annotation`. Unless it is required, it may also be null."""

    def __init__(self, annotation: Any, description: str, *, required: bool = False, **options: Any) -> None:
        options.setdefault("allow_none", not required)
        messages: dict[str, Any] = {"required": "is required", "null": "cannot be null"}
        super().__init__(
            required=required, metadata={"description": description}, error_messages=messages, **options
        )
        self.annotation = annotation
        self._type_info = inspect.type_info(annotation)
        # msgspec caches its analysis of a struct type, but analyses any other type on every call.
        self._wrapper = msgspec.defstruct("Wrapper", [("value", annotation)], array_like=True)
        self.element_decoder: msgspec.json.Decoder[Any] | None = None  # of an array of structs
        match self._type_info:
            case inspect.ListType(item_type=inspect.StructType(cls=struct_type)):
                self.element_decoder = msgspec.json.Decoder(struct_type)

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> Any:
        try:
            if type(value) is list and len(value) > _SLICE_LENGTH and self._is_valid_array_length(value):
                # msgspec holds the GIL throughout a call, which would block the worker's other requests.
                slices = (
                    value[start : start + _SLICE_LENGTH] for start in range(0, len(value), _SLICE_LENGTH)
                )
                return [element for part in slices for element in self._convert_value(part)]
            return self._convert_value(value)
        except msgspec.ValidationError:
            # The exception has its path only inside its message, so find the invalid value by its type.
            messages: Any = _find_violation(value, self._type_info) or ["is out of range"]
            raise ValidationError(messages) from None

    def _convert_value(self, value: Any) -> Any:
        wrapper: Any = msgspec.convert((value,), self._wrapper)
        return wrapper.value

    def _is_valid_array_length(self, value: list[Any]) -> bool:
        return isinstance(self._type_info, inspect.ListType) and _matches_shallowly(value, self._type_info)


class TimeField(TypedField):
    """ISO 8601 or seconds since 1970, loaded as microseconds since 1970."""

    def __init__(self, description: str) -> None:
        super().__init__(
            str | float,
            f"{description} ISO 8601 (UTC unless it has an offset), or seconds since 1970. "
            "A number such as 20250101 is that date.",
        )

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> int:
        try:
            return parse_time(super()._deserialize(value, attr, data))
        except ValueError, OverflowError:
            raise ValidationError(
                "expected ISO 8601, such as 2026-03-01T18:30:00Z, or seconds (not milliseconds) since 1970, "
                f"got {describe_value(value)}"
            ) from None


class JsonField(TypedField):
    """A query parameter whose text is a JSON value of the type `annotation`."""

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> Any:
        try:
            decoded = msgspec.json.decode(value)
        except msgspec.DecodeError, RecursionError:
            raise ValidationError(f"expected JSON, got {describe_value(value)}") from None
        return super()._deserialize(decoded, attr, data)


class DecisionIdField(TypedField):
    """A decision id, loaded as its time. Any other string is loaded as 0, so the rating is still stored."""

    def _deserialize(self, value: Any, attr: Any, data: Any, **kwargs: Any) -> int:
        text = super()._deserialize(value, attr, data)
        return int(text, 16) if _DECISION_ID.fullmatch(text) else 0


def describe_value(value: Any) -> str:
    """Describe a decoded JSON value for an error message, in bounded length."""
    match value:
        case list():
            return f"an array of length {len(value)}"
        case dict():
            return f"an object of size {len(value)}"
        case str() if len(value) > _MAX_QUOTED_LENGTH:
            return f"a string of length {len(value)}"
    return msgspec.json.encode(value).decode()[:_MAX_QUOTED_LENGTH]


def _find_violation(value: Any, expected: inspect.Type) -> _Messages | None:
    """Return the path and message of the first part of `value` that does not match `expected`, if any."""
    alternatives = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    for alternative in alternatives:
        if _matches_shallowly(value, alternative):
            return _find_nested_violation(value, alternative)
    return [f"expected {' or '.join(map(_describe_type, alternatives))}, got {describe_value(value)}"]


def _find_nested_violation(value: Any, expected: inspect.Type) -> _Messages | None:
    match expected:
        case inspect.ListType():
            for index, element in enumerate(value):
                if messages := _find_violation(element, expected.item_type):
                    return {index: messages}
        case inspect.DictType():
            for key, element in value.items():  # a key is arbitrary text, so it is not part of the path
                if messages := _find_violation(key, expected.key_type):
                    return [f"invalid key: {messages[0]}"]
                if messages := _find_violation(element, expected.value_type):
                    return [f"invalid value for {describe_value(key)}: {_get_first_message(messages)}"]
        case inspect.StructType():
            return _find_struct_violation(value, expected)
    return None


def _get_first_message(messages: _Messages) -> str:
    return messages[0] if isinstance(messages, list) else _get_first_message(next(iter(messages.values())))


def _find_struct_violation(value: dict[str, Any], expected: inspect.StructType) -> _Messages | None:
    try:
        msgspec.convert(value, expected.cls)  # skips a valid item without visiting its features in Python
    except msgspec.ValidationError:
        field_types = {field.encode_name: field.type for field in expected.fields}
        for name, element in value.items():
            if name not in field_types:
                return [f"unknown field {describe_value(name)}; expected one of {', '.join(field_types)}"]
            if messages := _find_violation(element, field_types[name]):
                return {name: messages}
        for field in expected.fields:
            if field.required and field.encode_name not in value:
                return [f"the field `{field.encode_name}` is required"]
    return None


def _matches_shallowly(value: Any, expected: inspect.Type) -> bool:
    """Check the type, range and length of `value`, but not its elements."""
    match expected:
        case inspect.FloatType():
            return type(value) in (int, float) and _is_between(value, expected.ge, expected.le)
        case inspect.IntType():
            return type(value) is int and _is_between(value, expected.ge, expected.le)
        case inspect.StrType() | inspect.ListType() | inspect.DictType():
            has_type = isinstance(value, _SIZED_TYPES[type(expected)])
            return has_type and _is_between(len(value), expected.min_length, expected.max_length)
        case inspect.StructType():
            return isinstance(value, dict)
        case inspect.BoolType():
            return isinstance(value, bool)
        case inspect.LiteralType():
            return value in expected.values
        case inspect.NoneType():
            return value is None
    return True


def _is_between(number: float, minimum: float | None, maximum: float | None) -> bool:
    return (minimum is None or number >= minimum) and (maximum is None or number <= maximum)


def _describe_type(expected: inspect.Type) -> str:
    match expected:
        case inspect.FloatType():
            return "a number" + _describe_bounds(expected.ge, expected.le)
        case inspect.IntType():
            return "an integer" + _describe_bounds(expected.ge, expected.le)
        case inspect.StrType():
            return "a string" + _describe_length(expected.min_length, expected.max_length, "characters")
        case inspect.ListType():
            return "an array" + _describe_length(expected.min_length, expected.max_length, "elements")
        case inspect.DictType():
            return "an object" + _describe_length(expected.min_length, expected.max_length, "keys")
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, expected.values))}"
        case inspect.NoneType():
            return "null"
    return "an object"


def _describe_bounds(minimum: float | None, maximum: float | None) -> str:
    if minimum is None:
        return "" if maximum is None else f" of at most {maximum}"
    return f" of at least {minimum}" if maximum is None else f" between {minimum} and {maximum}"


def _describe_length(minimum: int | None, maximum: int | None, unit: str) -> str:
    if maximum is None:
        return f" of at least {minimum} {unit}" if minimum else ""
    return f" of {minimum} to {maximum} {unit}" if minimum else f" of at most {maximum} {unit}"
