"""Reads a request's JSON body within the limits, and validates it against a schema."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any
from urllib.parse import parse_qsl
from wsgiref.types import WSGIEnvironment

import msgspec
import numpy as np
from marshmallow import Schema, ValidationError, fields, missing

from explorank.models.errors import InputError
from explorank.service import limits
from explorank.service.engine.admission import MemoryBudget
from explorank.service.engine.threads import run_in_thread
from explorank.service.errors import BodyTooLargeError, MalformedRequestError
from explorank.service.web.bodies import CHUNK_BYTES, read_first_chunk, read_whole_body
from explorank.service.web.fields import TypedField, describe_value
from explorank.service.web.schemas import FlatSchema

_LARGE_BODY_BYTES = 1 << 20
_PARSED_SIZE_FACTOR = 10  # the typical memory of decoded and validated values, relative to their JSON text
_ARRAYS_DECODER = msgspec.json.Decoder(dict[str, list[msgspec.Raw]])
_VALUE_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder()
_FIELD_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ELEMENT_DECODER = msgspec.json.Decoder(list[msgspec.Raw])

_parsing_budget = MemoryBudget(
    limits.PARSED_BODY_BYTES, max_active=7, max_queued=128, timeout=limits.BODY_TIMEOUT_SECONDS
)


@contextmanager
def parse_body(environ: WSGIEnvironment, schema: type[Schema]) -> Iterator[dict[str, Any]]:
    """Yield the validated body. The memory of a large one stays reserved until the block ends."""
    first_chunk = read_first_chunk(environ)
    if len(first_chunk) < CHUNK_BYTES:
        yield load_schema(schema, _decode_json(first_chunk, schema))
        return
    with read_whole_body(environ, first_chunk) as content:
        is_large = len(content) >= _LARGE_BODY_BYTES
        with _parsing_budget.reserve(_PARSED_SIZE_FACTOR * len(content)) if is_large else nullcontext():
            yield run_in_thread(is_large, lambda: load_schema(schema, _decode_json(content, schema)))


def parse_query(query_string: bytes, schema: type[Schema]) -> dict[str, Any]:
    """Return the validated query parameters. Unlike `request.args`, this replaces invalid UTF-8."""
    return load_schema(schema, dict(parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True)))


def load_schema(schema: type[Schema], content: Any) -> dict[str, Any]:
    """Load `content` with `schema`, or raise an `InputError` for its first invalid field."""
    if not isinstance(content, dict):
        raise InputError(f"expected a JSON object, got {describe_value(content)}")
    declared_fields = get_schema_fields(schema)
    for name in content:
        if name not in declared_fields:
            raise InputError(f"unknown field; expected one of {', '.join(declared_fields)}", name[:100])
    try:
        if issubclass(schema, FlatSchema):
            return _load_fields(declared_fields, content)
        loaded: dict[str, Any] = schema().load(content)
    except ValidationError as error:
        error.__traceback__ = None  # breaks a reference cycle with marshmallow's frame, which holds the body
        raise InputError.from_messages(error.messages) from None
    return loaded


@cache
def get_schema_fields(schema: type[Schema]) -> Mapping[str, fields.Field[Any]]:
    """Return the schema's fields by name."""
    return schema().fields


def _load_fields(declared_fields: Mapping[str, fields.Field[Any]], content: dict[str, Any]) -> dict[str, Any]:
    loaded = {}
    for name, field in declared_fields.items():
        if name in content or field.required:
            try:
                loaded[name] = field.deserialize(content.get(name, missing))
            except ValidationError as error:
                raise ValidationError({name: error.messages}) from None
    return loaded


def _decode_json(content: bytes | bytearray, schema: type[Schema]) -> Any:
    """Decode the body. An empty body is an empty object."""
    if len(content) > limits.MAX_BODY_CONTAINERS and (
        _count_bytes(content, b",") > limits.MAX_BODY_VALUES
        or _count_bytes(content, b"{[") > limits.MAX_BODY_CONTAINERS
    ):
        raise BodyTooLargeError(
            f"the body has more than {limits.MAX_BODY_VALUES} values or {limits.MAX_BODY_CONTAINERS} arrays "
            "and objects; split it into several requests"
        )
    try:
        if len(content) >= _LARGE_BODY_BYTES:
            return _decode_incrementally(content, schema)
        return msgspec.json.decode(content or b"{}")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise MalformedRequestError(
            f"the body is not valid JSON: {cause} (JSON has no NaN or infinity)"
        ) from None


def _count_bytes(content: bytes | bytearray, characters: bytes) -> int:
    """Count the occurrences of any of `characters`, without holding the GIL."""
    codes = np.frombuffer(content, np.uint8)
    return sum(int(np.count_nonzero(codes == byte)) for byte in characters)


def _decode_incrementally(content: bytes | bytearray, schema: type[Schema]) -> Any:
    """Decode an object's arrays one element at a time, because msgspec holds the GIL throughout a call."""
    with suppress(msgspec.ValidationError):  # a body of valid arrays, such as an upload, needs fewer passes
        arrays = _ARRAYS_DECODER.decode(content)
        return {
            name: _decode_elements(elements, get_schema_fields(schema).get(name))
            for name, elements in arrays.items()
        }
    try:
        raw_fields = _FIELD_DECODER.decode(content)
        return {name: _decode_field(raw_value) for name, raw_value in raw_fields.items()}
    except msgspec.ValidationError:  # not an object, or a number is out of range
        return msgspec.json.decode(content)


def _decode_field(raw_value: msgspec.Raw) -> Any:
    if memoryview(raw_value)[0] != ord("["):
        return msgspec.json.decode(raw_value)
    return _decode_elements(_ELEMENT_DECODER.decode(raw_value))


def _decode_elements(elements: list[msgspec.Raw], field: fields.Field[Any] | None = None) -> list[Any]:
    decoder = (field.element_decoder if isinstance(field, TypedField) else None) or _VALUE_DECODER
    return [decoder.decode(element) for element in elements]
