"""The stored records, which are the same in both stores. `docs/storage.md` specifies the format.

A record is a MessagePack array. A later format version may only append fields that have defaults.
"""

import re
import secrets
import struct
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import nan
from typing import Any, NamedTuple

import msgspec
import numpy as np

from explorank.models.arrays import Floats
from explorank.models.labels import FeatureValue

FORMAT_VERSION = 1

# Prefixes of document names.
ITEM_PREFIX = "item:"
MODEL_PREFIX = "model:"
ERASURE_PREFIX = "erased:"

# Names of the documents that hold one MessagePack value.
FEATURES_DOCUMENT = "features"
LABELS_DOCUMENT = "labels"
TEXT_MODEL_DOCUMENT = "text-model"
SPLIT_DOCUMENT = "split"
EXPERIMENT_DOCUMENT = "experiment"
EXPERIMENT_RESULTS_DOCUMENT = "experiment-results"
RATINGS_DOCUMENT = "ratings"
RATING_RANGE_DOCUMENT = "rating-range"
STARTUP_MODEL_DOCUMENT = "startup-model"
COMPACTION_DOCUMENT = "compaction"
COMPACTION_REQUESTS_DOCUMENT = "compaction-requests"
TRAINING_DOCUMENT = "training"
IMPORT_DOCUMENT = "import"
TARGET_EVENT_DOCUMENT = "target-event"

DEFAULT_MODEL_NAME = "default"
AUTO_MODEL_NAME = "auto"  # the trainer's model, which serves as the default model until one is stored
FALLBACK_MODEL_NAME = "gp-ucb"  # replaces it in a store where that name belongs to a user's model

# The kind of an event is the high four bits of its key's first byte. A choice has 0.
LATE_RATING = 0x10
AMENDMENT = 0x20
USER_FEATURES = 0x40

# The low four bits give the encoding of the id. An id is most of an event's bytes, so the common formats
# are stored in binary.
_TEXT_ID, _UUID_ID, _HEX_ID, _AUTO_ID = range(4)
_BINARY_ID = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})|([0-9a-f]{32})|auto-([0-9a-f]{16})")

_FIXED_POINT_SCALE = 10_000
_MAX_FREE_GAPS = 8  # missing values that `split_features` accepts in addition to one for each value

# Feature values that are not in a record's packed `features`. A key is an index into the service's feature
# names or, in an inline item, a name that the service did not have when the record was written.
ExtraFeatures = dict[int | str, float]
# The features that are not numbers, sorted by name. A boolean is also among the numbers, as 0 or 1.
Labels = dict[str, FeatureValue]


class Document(NamedTuple):
    """One version of a shared item, model or setting. An empty `body` marks a deletion."""

    name: str
    body: bytes
    time: int
    version: int = 0


class SequenceEntry(NamedTuple):
    """One entry of the choice sequence, which `choice_sequence.py` describes."""

    position: int  # the number of choices up to the entry's end
    body: bytes


class Exposure(NamedTuple):
    """The rankings that the split served to one user in one experiment. It outlasts uncited decisions."""

    user_id: str
    experiment: int  # the experiment's id
    first_time: int  # the earliest moment that one of the rankings predicted for
    logged_count: int
    unlogged_count: int


class CheckpointKey(NamedTuple):
    """Identifies a checkpoint of the sequence. No decision depends on a temporary one."""

    statistics_id: str
    position: int
    is_temporary: bool = False


class Item(msgspec.Struct, array_like=True, gc=False):
    """One version of an item, or the fields of an item that a request gave inline."""

    item_id: str
    features: bytes = b""  # see `pack_features`
    markets: tuple[str, ...] = ()
    category: str | None = None
    prior_mean: float | None = None
    text: str | None = None
    extra_features: ExtraFeatures | None = None
    labels: Labels | None = None


class Event(msgspec.Struct, array_like=True, gc=False):
    """One entry of a user's log. The first byte of `key` gives its kind:

    - a choice, rated or not; a deleted choice keeps its key and has an empty `item_id`;
    - `LATE_RATING`: the rating of the earlier choice that has the same event id;
    - `AMENDMENT`: the entry at position `item_version` was corrected or deleted at `time`;
    - `USER_FEATURES`: `context` is the user's features from `time` on, and `item_id` is empty.
    """

    key: bytes
    item_id: str
    time: int
    rating: int | float | None
    item_version: int = 0  # the item's version in the catalogue when the event arrived; 0 if it had none
    features: bytes = (
        b""  # this field and the next four are the inline item, with `extra_features` and `labels`
    )
    markets: tuple[str, ...] = ()
    category: str | None = None
    prior_mean: float | None = None
    text: str | None = None
    decision: int = 0  # the time of the cited decision; 0 for none
    rated_at: int | None = None
    extra_features: ExtraFeatures | None = None
    event_type: str | None = None
    context: str | None = None  # see `signals.encode_attributes`
    labels: Labels | None = None

    def get_inline_item(self) -> Item:
        """Return the item fields that the request gave inline."""
        return Item(
            self.item_id,
            self.features,
            self.markets,
            self.category,
            self.prior_mean,
            self.text,
            self.extra_features,
            self.labels,
        )


class Decision(msgspec.Struct, array_like=True, gc=False):
    """A logged ranking: the inputs needed to compute it again, and the slate that was shown."""

    time: int  # unique for the user, and the decision's id
    user_version: int
    model: str
    model_version: int
    catalogue_version: int
    policy: str
    candidates: bytes  # each candidate's item version, or 0; see `decisions.pack_versions`
    shown: bytes  # an array of `decisions.SLATE_DTYPE`
    market: str | None = None
    inline_items: tuple[Item, ...] = ()  # one for each candidate, if any candidate was given inline
    sequence_position: int = 0  # of the model's population statistics in the choice sequence
    timestamp: int | None = None  # the moment that was predicted for; None in format 1, where it is `time`
    context: str | None = None  # see `signals.encode_attributes`
    max_per_category: int | None = None
    explore_slots: int = 0  # the last options of a greedy slate, which were drawn
    experiment: int | None = None  # the id of the experiment, if the split selected the model

    @property
    def prediction_time(self) -> int:
        """The moment that was predicted for."""
        return self.time if self.timestamp is None else self.timestamp


class ModelVersion(msgspec.Struct, array_like=True):
    """One numbered version of a named model. The field names are JSON keys in an export."""

    name: str
    version: int
    file: dict[str, Any]  # the model file as it was given; empty if the model is deleted
    values: dict[str, Any]  # the model file with all derived values
    previous: int  # the document version of the preceding model version; 0 for none
    deployed: int  # the latest model version that was stored explicitly and not derived
    catalogue_version: int  # of the catalogue from which `values` were derived
    waiting: str | None = None  # the reason why the model cannot rank yet
    # If set, `values` is only a popularity update. These document versions hold the model and prior updates.
    builds_on: tuple[int, ...] = ()
    is_automatic: bool = False  # whether the service stored this version of `auto`, and not a user
    trained_until: float = 0.0  # in seconds: the time of the last event to which the trainer fitted it
    statistics_id: str = ""  # names the checkpoints of its population statistics; empty if it reads none
    sequence_start: int = 0  # the position in the choice sequence after which deltas apply
    counted_until: int | None = None  # if set, the deltas of choices up to this time are skipped
    needs_backfill: bool = False  # whether a job has yet to count the choices up to `sequence_start`
    counted_at: int = 0  # when its statistics were last counted from the users' logs


decode_item = msgspec.msgpack.Decoder(Item).decode
decode_event = msgspec.msgpack.Decoder(Event).decode
decode_decision = msgspec.msgpack.Decoder(Decision).decode
decode_model = msgspec.msgpack.Decoder(ModelVersion).decode
_decode_event_array = msgspec.msgpack.Decoder(list[Event]).decode
_encode_msgpack = msgspec.msgpack.Encoder().encode


def encode_record(record: msgspec.Struct) -> bytes:
    """Encode `record`, omitting the trailing fields that have their default values."""
    values = msgspec.structs.astuple(record)
    defaults = record.__struct_defaults__
    if values[1 - len(defaults) :] == defaults[1:] != ():  # as for most items
        values = values[: 1 - len(defaults)]
        defaults = defaults[:1]
    count = len(values)
    for default in reversed(defaults):
        if values[count - 1] != default:
            break
        count -= 1
    return _encode_msgpack(values[:count])


def resolve_default_name(default: ModelVersion | None, auto: ModelVersion | None) -> str:
    """Return the name of the model that serves as `default`, given the latest versions of those two names."""
    if default and default.file:
        return DEFAULT_MODEL_NAME
    return AUTO_MODEL_NAME if auto and auto.is_automatic else FALLBACK_MODEL_NAME


def decode_events(records: Sequence[bytes]) -> list[Event]:
    """Decode a whole log in one call, as a single MessagePack array."""
    return _decode_event_array(b"".join([b"\xdd" + len(records).to_bytes(4), *records]))


def read_event_key(record: bytes) -> bytes:
    """Return the first field of an encoded `Event`, a bin 8 or a bin 16, as `append_events.lua` does."""
    if record[0] == 0xDC:  # the header of an array of more than 15 fields has two more bytes
        record = record[2:]
    if record[1] == 0xC4:
        return record[3 : 3 + record[2]]
    return record[4 : 4 + int.from_bytes(record[2:4])]


def encode_event_id(event_id: str | None) -> bytes:
    """Return the key of a choice. None gives a random key, which makes retries of the write idempotent."""
    if event_id is None:
        return bytes([_AUTO_ID]) + secrets.token_bytes(8)
    if (match := _BINARY_ID.fullmatch(event_id)) and (encoding := match.lastindex):
        return bytes([encoding]) + bytes.fromhex(match[encoding].replace("-", ""))
    return bytes([_TEXT_ID]) + event_id.encode()


def decode_event_id(key: bytes) -> str:
    """Return the event id in a key of any kind. The inverse of `encode_event_id`."""
    encoding = key[0] & 0x0F
    if encoding == _TEXT_ID:
        return key[1:].decode()
    if encoding == _UUID_ID:
        return str(uuid.UUID(bytes=key[1:]))
    return ("auto-" if encoding == _AUTO_ID else "") + key[1:].hex()


def replace_key_kind(key: bytes, kind: int = 0) -> bytes:
    """Return `key` with its kind set to `LATE_RATING`, `AMENDMENT` or, by default, a choice."""
    return bytes([key[0] & 0x0F | kind]) + key[1:]


def compact_rating(rating: float | None) -> int | float | None:
    """Convert a whole-number rating to an int, which MessagePack stores in one byte instead of nine."""
    if rating is not None and float(rating).is_integer() and abs(rating) < 2**31:
        return int(rating)
    return rating


def pack_features(values: Sequence[float], compact: bool = False) -> bytes:
    """Pack features as little-endian float64, in the order of the service's feature names (NaN: missing).

    With `compact`, if no value has more than four decimals, they are packed as int32 ten-thousandths followed
    by a zero byte. The odd length identifies that encoding.
    """
    scale = _FIXED_POINT_SCALE
    if compact and values and all(abs(x) < 200_000 and round(x * scale) / scale == x for x in values):
        return struct.pack(f"<{len(values)}ix", *(round(x * scale) for x in values))
    return _create_float_struct(len(values)).pack(*values)


@lru_cache(256)
def _create_float_struct(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}d")


def split_features(values: Mapping[int, float], compact: bool = False) -> tuple[bytes, ExtraFeatures | None]:
    """Return a record's `features` and `extra_features` for `values`, which are by index.

    The packed part is the longest prefix of the indices in which about half of the values exist.
    """
    indices = sorted(values)
    packed_count = len(indices)
    while packed_count and indices[packed_count - 1] >= 2 * packed_count + _MAX_FREE_GAPS:
        packed_count -= 1
    length = indices[packed_count - 1] + 1 if packed_count else 0
    extra: ExtraFeatures = {index: float(values[index]) for index in indices[packed_count:]}
    return pack_features([values.get(index, nan) for index in range(length)], compact), extra or None


def count_packed_features(packed: bytes) -> int:
    """Return the number of values in the result of `pack_features`, including NaN."""
    return len(packed) // (4 if len(packed) % 2 else 8)


def resolve_extra_features(item: Item, feature_columns: Mapping[str, int]) -> dict[int, float]:
    """Return the item's `extra_features` by index, without the names that are not in `feature_columns`."""
    return {
        key if isinstance(key, int) else feature_columns[key]: value
        for key, value in (item.extra_features or {}).items()
        if isinstance(key, int) or key in feature_columns
    }


def estimate_feature_bytes(record: Item | Event) -> int:
    """Return the approximate memory that a decoded record's features use."""
    label_bytes = 10 * len(_encode_msgpack(record.labels)) if record.labels else 0
    return len(record.features) + 100 * len(record.extra_features or ()) + label_bytes


def unpack_features(packed: Sequence[bytes], feature_count: int = 0) -> Floats:
    """Unpack features to shape (len(packed), at least `feature_count`), padded with NaN."""
    sizes = set(map(len, packed))
    if len(sizes) == 1:
        block = np.frombuffer(b"".join(packed), np.uint8).reshape(len(packed), sizes.pop())
        is_compact = block.shape[1] % 2
        values = block[:, :-1].copy().view("<i4") / _FIXED_POINT_SCALE if is_compact else block.view("<f8")
        features = np.full((len(packed), max(feature_count, values.shape[1])), np.nan)
        features[:, : values.shape[1]] = values
        return features
    feature_count = max([feature_count, *map(count_packed_features, packed)])
    features = np.empty((len(packed), feature_count))
    rows_by_size = defaultdict(list)
    for row, blob in enumerate(packed):
        rows_by_size[len(blob)].append(row)
    for rows in rows_by_size.values():
        features[rows] = unpack_features([packed[row] for row in rows], feature_count)
    return features
