"""The tables under `store/`, which hold a whole store, and the conversions between records and rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from math import nan
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from explorank.data.decisions import (
    SLATE_DTYPE,
    decode_slate,
    format_decision_id,
    pack_versions,
    unpack_versions,
)
from explorank.data.export.parquet import TIMESTAMP, Row, TableSchema
from explorank.data.records import (
    AMENDMENT,
    ITEM_PREFIX,
    LATE_RATING,
    MODEL_PREFIX,
    USER_FEATURES,
    Decision,
    Document,
    Event,
    ExtraFeatures,
    Item,
    Labels,
    ModelVersion,
    compact_rating,
    decode_item,
    decode_model,
    encode_event_id,
    encode_record,
    pack_features,
    replace_key_kind,
    unpack_features,
)
from explorank.models.keys import hash_id

SNAPSHOT_COLUMNS = {
    "item_id": "VARCHAR",
    "features": "DOUBLE[]",
    "markets": "VARCHAR[]",
    "category": "VARCHAR",
    "prior_mean": "DOUBLE",
    "text": "VARCHAR",
}
# A record's `extra_features`. A key is `#` and an index into the feature names, or `:` and a name.
EXTRA_FEATURES_TYPE = "MAP(VARCHAR, DOUBLE)"
_SNAPSHOT_STRUCT = f"STRUCT({', '.join(f'{name} {sql_type}' for name, sql_type in SNAPSHOT_COLUMNS.items())})"

ITEMS = TableSchema(
    "store/items",
    {
        "version": "BIGINT",
        "time": TIMESTAMP,
        "removed": "BOOLEAN",
        **SNAPSHOT_COLUMNS,
        "extra_features": EXTRA_FEATURES_TYPE,
        "labels": "VARCHAR",  # a JSON object
    },
)
SETTINGS = TableSchema(
    "store/settings", {"version": "BIGINT", "time": TIMESTAMP, "name": "VARCHAR", "value": "VARCHAR"}
)
ENTRIES = TableSchema(
    "store/entries",
    {
        "user_id": "VARCHAR",
        "position": "BIGINT",
        "kind": "VARCHAR",
        "event_id": "VARCHAR",
        "timestamp": TIMESTAMP,
        "rating": "DOUBLE",
        "rated_at": TIMESTAMP,
        "decision_id": "VARCHAR",
        "item_version": "BIGINT",
        "amends": "BIGINT",
        "event_type": "VARCHAR",
        "context": "VARCHAR",  # JSON; in an entry of the kind "user features", those features
        **SNAPSHOT_COLUMNS,
        "extra_features": EXTRA_FEATURES_TYPE,
        "labels": "VARCHAR",
    },
)
DECISIONS = TableSchema(
    "store/decisions",
    {
        "user_id": "VARCHAR",
        "decision_id": "VARCHAR",
        "time": TIMESTAMP,
        "cited": "BOOLEAN",
        "user_version": "BIGINT",
        "model": "VARCHAR",
        "model_version": "BIGINT",
        "catalogue_version": "BIGINT",
        "policy": "VARCHAR",
        "market": "VARCHAR",
        "candidates": "BIGINT[]",
        "described": f"{_SNAPSHOT_STRUCT}[]",
        "shown": "VARCHAR[]",
        "positions": "BIGINT[]",
        "log_probabilities": "FLOAT[]",
        "means": "FLOAT[]",
        "propensities": "FLOAT[]",
        "tried": "BOOLEAN[]",
        "described_extra_features": f"{EXTRA_FEATURES_TYPE}[]",
        "sequence_position": "BIGINT",
        "timestamp": TIMESTAMP,
        "context": "VARCHAR",
        "described_labels": "VARCHAR[]",
        "max_per_category": "BIGINT",
        "explore_slots": "BIGINT",
        "experiment": "BIGINT",
    },
)
EXPOSURES = TableSchema(
    "store/exposures",
    {
        "user_id": "VARCHAR",
        "experiment": "BIGINT",
        "first_time": TIMESTAMP,
        "logged_count": "BIGINT",
        "unlogged_count": "BIGINT",
    },
)

KIND_NAMES = {
    0: "choice",
    LATE_RATING: "late rating",
    AMENDMENT: "amendment",
    USER_FEATURES: "user features",
}
_KIND_BITS = {name: bits for bits, name in KIND_NAMES.items()}


def list_features(records: Sequence[Item | Event]) -> list[list[float] | None]:
    """Returns each record's own features, unpadded, in the order of the service's feature names."""
    features: list[list[float] | None] = [None] * len(records)
    indices_by_size = defaultdict(list)
    for index, record in enumerate(records):
        if record.features:
            indices_by_size[len(record.features)].append(index)
    for indices in indices_by_size.values():
        matrix = unpack_features([records[index].features for index in indices])
        for index, values in zip(indices, matrix.tolist(), strict=True):
            features[index] = values
    return features


def format_feature_key(key: int | str) -> str:
    """Returns a key of `ExtraFeatures` as a key of `EXTRA_FEATURES_TYPE`."""
    return f"#{key}" if isinstance(key, int) else f":{key}"


def format_extra_features(record: Item | Event) -> dict[str, float] | None:
    """Returns the record's `extra_features` as a value of `EXTRA_FEATURES_TYPE`."""
    if not record.extra_features:
        return None
    return {format_feature_key(key): value for key, value in record.extra_features.items()}


def format_labels(record: Item | Event) -> str | None:
    """Returns the record's `labels` as JSON."""
    return msgspec.json.encode(record.labels).decode() if record.labels else None


def build_snapshots(records: Sequence[Item | Event]) -> list[tuple[Any, ...]]:
    """Returns each record's values of `SNAPSHOT_COLUMNS`."""
    return [
        (item.item_id or None, features, item.markets or None, item.category, item.prior_mean, item.text)
        for item, features in zip(records, list_features(records), strict=True)
    ]


def build_item_row(document: Document) -> Row:
    """Returns the row of `ITEMS` for an item's document."""
    item = decode_item(document.body) if document.body else Item(document.name.removeprefix(ITEM_PREFIX))
    return ITEMS.row_type(
        document.version,
        document.time,
        not document.body,
        *build_snapshots([item])[0],
        format_extra_features(item),
        format_labels(item),
    )


def parse_item_row(row: Row) -> Document:
    """Returns the document in a row of `ITEMS`."""
    body = b"" if row.removed else encode_record(_parse_snapshot(row))
    return Document(ITEM_PREFIX + row.item_id, body, row.time, row.version)


def build_setting_row(document: Document) -> Row:
    """Returns the row of `SETTINGS` for the document of a model or of a plain value."""
    if document.name.startswith(MODEL_PREFIX):
        record = decode_model(document.body)
        # The fields after those of format 1 are omitted where they have their defaults.
        value = {
            field.name: getattr(record, field.name)
            for index, field in enumerate(msgspec.structs.fields(record))
            if getattr(record, field.name) != field.default
            or index <= ModelVersion.__struct_fields__.index("builds_on")
        }
    else:
        value = msgspec.msgpack.decode(document.body)
    return SETTINGS.row_type(
        document.version, document.time, document.name, msgspec.json.encode(value).decode()
    )


def parse_setting_row(row: Row) -> Document:
    """Returns the document in a row of `SETTINGS`."""
    value = msgspec.json.decode(row.value)
    if row.name.startswith(MODEL_PREFIX):
        body = encode_record(ModelVersion(**value | {"builds_on": tuple(value["builds_on"])}))
    else:
        body = msgspec.msgpack.encode(value)
    return Document(row.name, body, row.time, row.version)


def parse_entry_rows(rows: pa.RecordBatch) -> list[Event]:
    """Returns the events in some rows of `ENTRIES`."""

    def read_column(name: str, convert: Callable[[Any], Any] | None = None, default: Any = None) -> list[Any]:
        if rows[name].null_count == len(rows):
            return [default] * len(rows)
        values = rows[name].to_pylist(maps_as_pydicts="strict" if name == "extra_features" else None)
        if convert:
            return [default if value is None else convert(value) for value in values]
        return [default if value is None else value for value in values]

    keys = [
        key if kind == KIND_NAMES[0] else replace_key_kind(key, _KIND_BITS[kind])
        for key, kind in zip(read_column("event_id", encode_event_id), read_column("kind"), strict=True)
    ]
    versions = zip(read_column("amends"), read_column("item_version", default=0), strict=True)
    columns = (  # in the order of the fields of `Event`
        keys,
        read_column("item_id", default=""),
        read_column("timestamp", default=0),
        read_column("rating", compact_rating),
        [position or version for position, version in versions],
        read_column("features", partial(_pack_nullable_features, compact=True), b""),
        read_column("markets", tuple, ()),
        read_column("category"),
        read_column("prior_mean"),
        read_column("text"),
        read_column("decision_id", partial(int, base=16), 0),
        read_column("rated_at"),
        read_column("extra_features", _parse_extra_features),
        read_column("event_type"),
        read_column("context"),
        read_column("labels", _parse_labels),
    )
    return [*map(Event, *columns, strict=True)]


def build_decision_row(
    user_id: str, decision: Decision, *, cited: bool, get_item_id: Callable[[int], str]
) -> Row:
    """Returns a row of `DECISIONS`. `get_item_id` takes an item version."""
    slate = decode_slate(decision)
    versions = unpack_versions(decision.candidates).tolist()
    positions = slate["position"].tolist()
    inline_items = decision.inline_items
    extra_features = [*map(format_extra_features, inline_items)]
    labels = [*map(format_labels, inline_items)]
    return DECISIONS.row_type(
        user_id=user_id,
        decision_id=format_decision_id(decision.time),
        time=decision.time,
        cited=cited,
        user_version=decision.user_version,
        model=decision.model,
        model_version=decision.model_version,
        catalogue_version=decision.catalogue_version,
        policy=decision.policy,
        market=decision.market,
        candidates=versions,
        described=[dict(zip(SNAPSHOT_COLUMNS, each, strict=True)) for each in build_snapshots(inline_items)]
        or None,
        shown=[
            inline_items[index].item_id if inline_items else get_item_id(versions[index])
            for index in positions
        ],
        positions=positions,
        log_probabilities=slate["log_probability"].tolist(),
        means=slate["mean"].tolist(),
        propensities=slate["propensity"].tolist(),
        tried=slate["tried"].tolist(),
        described_extra_features=extra_features if any(extra_features) else None,
        described_labels=labels if any(labels) else None,
        sequence_position=decision.sequence_position or None,
        timestamp=decision.timestamp,
        max_per_category=decision.max_per_category,
        explore_slots=decision.explore_slots or None,
        experiment=decision.experiment,
        context=decision.context,
    )


def parse_decision_row(row: Row) -> Decision:
    """Returns the decision in a row of `DECISIONS`."""
    slate = np.empty(len(row.shown), SLATE_DTYPE)
    slate["position"] = row.positions
    slate["key"] = [hash_id(item_id) & 0xFFFFFFFF for item_id in row.shown]
    slate["log_probability"] = row.log_probabilities
    slate["mean"] = row.means
    slate["propensity"] = np.array(row.propensities, np.float64)  # null becomes NaN
    slate["tried"] = row.tried
    return Decision(
        time=row.time,
        user_version=row.user_version,
        model=row.model,
        model_version=row.model_version,
        catalogue_version=row.catalogue_version,
        policy=row.policy,
        candidates=pack_versions(np.array(row.candidates, np.int64)),
        shown=slate.tobytes(),
        market=row.market,
        inline_items=tuple(
            _parse_snapshot(ITEMS.row_type(**snapshot)) for snapshot in list_described_items(row)
        ),
        sequence_position=row.sequence_position or 0,
        timestamp=row.timestamp,
        max_per_category=row.max_per_category,
        explore_slots=row.explore_slots or 0,
        experiment=row.experiment,
        context=row.context,
    )


def list_described_items(row: Row) -> list[dict[str, Any]]:
    """Returns the inline items in a row of `DECISIONS`, each with its columns of `ITEMS`."""
    columns = zip_longest(row.described or (), row.described_extra_features or (), row.described_labels or ())
    return [snapshot | {"extra_features": extra, "labels": labels} for snapshot, extra, labels in columns]


def _parse_labels(text: str | None) -> Labels | None:
    return msgspec.json.decode(text, type=Labels) if text else None


def _parse_extra_features(values: Mapping[str, float] | None) -> ExtraFeatures | None:
    if not values:
        return None
    return {int(key[1:]) if key[0] == "#" else key[1:]: value for key, value in values.items()}


def _parse_snapshot(row: Row) -> Item:
    return Item(
        item_id=row.item_id,
        features=_pack_nullable_features(row.features),
        markets=tuple(row.markets or ()),
        category=row.category,
        prior_mean=row.prior_mean,
        text=row.text,
        extra_features=_parse_extra_features(row.extra_features),
        labels=_parse_labels(row.labels),
    )


def _pack_nullable_features(features: list[float | None] | None, compact: bool = False) -> bytes:
    return (
        pack_features([nan if value is None else value for value in features], compact) if features else b""
    )
