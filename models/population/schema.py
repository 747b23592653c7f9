"""The schema of a model file's `population` entry."""

from typing import Any

from marshmallow import Schema, ValidationError, fields, validate, validates_schema

from explorank.models.fields import MAX_MAGNITUDE, ItemIds, Matrix, Number, Vector, validate_shape
from explorank.models.population.snapshot import HALF_LIFE_COUNT, decode_entries
from explorank.models.population.transitions import get_targets

MAX_SNAPSHOT_ITEMS = 100_000
MAX_ROW_ENTRIES = 256

_MAX_COUNT = 10**15


class PopulationSchema(Schema):
    """A snapshot of all users' choices. Later choices update it as they arrive."""

    half_lives = fields.List(
        Number(validate=validate.Range(1, _MAX_COUNT)),
        required=True,
        validate=validate.Length(equal=HALF_LIFE_COUNT),
        metadata={"description": "The number of later choices after which a choice has half its weight."},
    )
    until = Number(required=True, metadata={"description": "The Unix time of the last choice counted."})
    choice_count = fields.Integer(required=True, strict=True, validate=validate.Range(0, _MAX_COUNT))
    items = ItemIds(MAX_SNAPSHOT_ITEMS)
    counts = Matrix(0, MAX_MAGNITUDE, "For each item, its count under each half-life.")
    ages = Vector(0, _MAX_COUNT, "For each item, the number of choices since its first.")
    repeat_rates = Vector(0, 1, "For each item, the fraction of its choices that were repeats.")
    transition_counts = Vector(0, MAX_ROW_ENTRIES, "For each item, its number of entries in `transitions`.")
    transitions = fields.String(
        required=True, metadata={"description": "Little-endian 32-bit entries in base64, item by item."}
    )

    @validates_schema
    def _validate_consistency(self, data: dict[str, Any], **_: Any) -> None:
        item_count = len(data["items"])
        validate_shape(data, "counts", item_count, HALF_LIFE_COUNT)
        for name in ("ages", "repeat_rates", "transition_counts"):
            if len(data[name]) != item_count:
                raise ValidationError(f"must have {item_count} numbers, got {len(data[name])}", name)
        try:
            targets = get_targets(decode_entries(data["transitions"]))
        except ValueError as error:
            raise ValidationError(f"must be 32-bit entries in base64: {error}", "transitions") from None
        if len(targets) != (expected := sum(map(int, data["transition_counts"]))):
            raise ValidationError(f"must have {expected} entries, got {len(targets)}", "transitions")
        if len(invalid := targets[(targets < 1) | (targets > item_count)]):
            raise ValidationError(f"must refer to items 1 to {item_count}, got {invalid[0]}", "transitions")
