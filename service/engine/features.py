"""The service's list of feature names, and the conversion of items between requests and stored records."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from math import isnan
from operator import eq
from typing import Annotated, Any, Self

import msgspec

from explorank.data.records import (
    FEATURES_DOCUMENT,
    LABELS_DOCUMENT,
    ExtraFeatures,
    Item,
    Labels,
    ModelVersion,
    pack_features,
    split_features,
    unpack_features,
)
from explorank.data.signals import MAX_ATTRIBUTE_COUNT
from explorank.models.errors import InputError
from explorank.models.fields import MAX_MAGNITUDE
from explorank.models.labels import (
    CATEGORY_LABEL,
    FeatureValue,
    FeatureValues,
    is_embedding_feature,
    parse_label_feature,
)
from explorank.models.model_file import MAX_FEATURES
from explorank.service import limits
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.responses import StoredItem

type Id = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.MAX_ID_LENGTH)]
type Value = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
type Text = Annotated[str, msgspec.Meta(max_length=limits.MAX_TEXT_LENGTH)]
# Not `type` statements, because msgspec.inspect does not flatten such an alias inside another union.
LabelValue = Annotated[str, msgspec.Meta(max_length=limits.MAX_ID_LENGTH)]
LabelValues = Annotated[list[LabelValue], msgspec.Meta(max_length=limits.MAX_VALUES_PER_LABEL)]
TypedValue = Value | bool | LabelValue | LabelValues | None
NamedFeatures = Annotated[dict[Id, TypedValue], msgspec.Meta(max_length=MAX_FEATURES)]
Features = Annotated[list[Value], msgspec.Meta(max_length=MAX_FEATURES)] | NamedFeatures
Attributes = Annotated[dict[Id, TypedValue], msgspec.Meta(max_length=MAX_ATTRIBUTE_COUNT)]
Markets = Id | Annotated[list[Id], msgspec.Meta(max_length=limits.MAX_MARKETS_PER_ITEM)]

_NUMBER_TYPES = frozenset({float, int})
_QUOTED_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false", re.IGNORECASE)


class ItemInput(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """An item. `features` is an object by name, or a list in the order of the default model's `features`."""

    item_id: Id
    features: Features | None = None
    market: Markets | None = None
    category: Id | None = None
    prior_mean: Value | None = None
    text: Text | None = None

    def has_only_id(self) -> bool:
        """Return whether every field but `item_id` is absent."""
        return (self.features, self.market, self.category, self.prior_mean, self.text) == (None,) * 5


class FeatureSchema:
    """Validates the items in a request, and converts them to records.

    Features given as a list are in the order of `positional_names`. A complete item has all `required_names`.
    `is_derived` says that the model took its feature names from the catalogue.
    """

    def __init__(
        self,
        shared_state: SharedStateCache,
        *,
        positional_names: Sequence[str],
        required_names: Sequence[str],
        is_derived: bool,
    ) -> None:
        self._shared_state = shared_state
        self._positional_names = positional_names
        self._required_names = required_names
        self._is_derived = is_derived

    @classmethod
    def for_model(cls, shared_state: SharedStateCache, active_model: ActiveModel) -> Self:
        """Return the schema in which a complete item has all the features that `active_model` requires."""
        active_model = shared_state.get_schema_model(active_model)
        return cls(
            shared_state,
            positional_names=shared_state.get_scaler(shared_state.get_schema_model()).encoder.numeric_names,
            required_names=active_model.required_numbers,
            is_derived=not active_model.record.file.get("features"),
        )

    def validate_item(self, item: ItemInput, *, require_all: bool) -> None:
        """Reject a list of the wrong length, a likely typo and, with `require_all`, a missing feature."""
        features = item.features
        positional_names = self._positional_names
        if isinstance(features, dict):
            validate_label_names(features, "features")
            reject_quoted_scalars(features, self._shared_state.feature_columns)
        expected_names = self._mandatory_names if require_all and not isinstance(features, list) else []
        if isinstance(features, list):
            if len(features) == len(positional_names) and (not require_all or self._list_is_complete):
                return
            if len(features) > len(positional_names):
                raise InputError(
                    f"item {item.item_id!r} lists {len(features)} features and the default model has "
                    f"{len(positional_names)}; pass them as an object by name, or store a default model that "
                    "names them",
                    "features",
                )
            expected_names = self._mandatory_list_names if features or require_all else []
            features = dict(zip(positional_names, features, strict=False))
        elif features and not require_all and not all(name in features for name in self._required_names):
            # An unknown name is a new feature if all required names are present, and otherwise a typo.
            for name in features:
                if (
                    name not in self._shared_state.feature_columns
                    and name not in self._shared_state.label_names
                ):
                    raise InputError(
                        f"no item or model has the feature {name!r}; check its spelling", "features"
                    )
        if require_all and not features:
            expected_names = [*expected_names, *self._required_names[:1]]
        for name in expected_names:
            if not features or name not in features:
                raise InputError(
                    f"item {item.item_id!r} lacks the feature {name!r}; add it, with null if it is missing, "
                    "or store a model without it",
                    "features",
                )

    @cached_property
    def _list_is_complete(self) -> bool:
        return {*self._required_names} <= {*self._positional_names}

    @cached_property
    def _mandatory_names(self) -> list[str]:
        return self._exclude_sparse_names(self._required_names)

    @cached_property
    def _mandatory_list_names(self) -> list[str]:
        names = [name for name in self._positional_names if not is_embedding_feature(name)]
        return self._exclude_sparse_names([*names, *self._required_names])

    def _exclude_sparse_names(self, names: Sequence[str]) -> list[str]:
        """Omit the features that the model took from the catalogue although some items there lack them."""
        if not self._is_derived:
            return list(names)
        catalogue = self._shared_state.catalogue
        columns = self._shared_state.feature_columns
        is_sparse = catalogue.count_feature_values() < len(catalogue)
        return [name for name in names if name not in columns or not is_sparse[columns[name]]]

    def create_encoder(self, feature_columns: Mapping[str, int] | None = None) -> ItemEncoder:
        """Return an encoder of validated items, by default for the service's current feature names."""
        if feature_columns is None:
            feature_columns = self._shared_state.feature_columns
        return ItemEncoder(feature_columns, self._positional_names)


class ItemEncoder:
    """Converts validated items to records. A feature that is not in `feature_columns` is stored by name."""

    def __init__(self, feature_columns: Mapping[str, int], positional_names: Sequence[str]) -> None:
        self._feature_columns = feature_columns
        self._positional_names = positional_names

    def build_record(self, item: ItemInput, compact: bool = False) -> Item:
        """Return the record of `item`. `compact` is as for `pack_features`."""
        market = item.market
        numbers, labels = _split_values(item.features)
        features, extra_features = self._encode_features(numbers, compact)
        return Item(
            item_id=item.item_id,
            features=features,
            markets=(market,) if isinstance(market, str) else tuple(sorted(set(market or ()))),
            category=item.category,
            prior_mean=item.prior_mean,
            text=item.text,
            extra_features=extra_features,
            labels=labels,
        )

    @cached_property
    def _list_is_in_stored_order(self) -> bool:
        return all(map(eq, self._positional_names, chain(self._feature_columns, [None]), strict=False))

    def _encode_features(
        self, features: Mapping[str, float] | list[float] | None, compact: bool
    ) -> tuple[bytes, ExtraFeatures | None]:
        if not features:
            return b"", None
        columns = self._feature_columns
        if isinstance(features, list):
            if self._list_is_in_stored_order:
                return pack_features(features, compact), None
            features = dict(zip(self._positional_names, features, strict=False))
        elif len(features) <= len(columns) and all(map(eq, features, columns, strict=False)):
            return pack_features([*features.values()], compact), None
        indexed = {columns[name]: value for name, value in features.items() if name in columns}
        packed, extra = split_features(indexed, compact)
        if len(indexed) < len(features):
            extra = extra or {}
            extra.update((name, float(features[name])) for name in sorted(features) if name not in columns)
        return packed, extra


def validate_label_names(values: FeatureValues, field: str) -> None:
    """Reject a label whose name would make the names of its features, such as `brand=Acme`, ambiguous."""
    for name, value in values.items():
        if "=" in name and isinstance(value, str | list):
            raise InputError(f"the name of a string feature cannot contain '=', got {name!r}", field)


def reject_quoted_scalars(values: FeatureValues, numeric_names: Container[str]) -> None:
    """Reject a string such as "9.99" for a numeric feature: filters and models would see no number."""
    for name, value in values.items():
        if isinstance(value, str) and name in numeric_names and _QUOTED_SCALAR.fullmatch(value):
            raise InputError(
                f"{name!r} has numbers or booleans, got the string {value!r}; send it without quotes",
                "features",
            )


def publish_with_features(
    shared_state: SharedStateCache,
    names: Iterable[str],
    build_bodies: Callable[[Mapping[str, int]], Mapping[str, bytes]],
    expected_versions: Mapping[str, int] | None = None,
) -> bool:
    """Append the new ones among `names` to the service's feature names, atomically with other documents.

    `build_bodies` receives the resulting index of every name, and returns those documents. Returns False,
    and stores nothing, unless each document in `expected_versions` has that version.
    """
    names = list(dict.fromkeys(names))
    while True:  # until no concurrent request has added names
        columns = shared_state.feature_columns
        features_version = shared_state.value_versions.get(FEATURES_DOCUMENT, 0)
        new_names = [name for name in names if name not in columns]
        if not new_names:
            bodies = build_bodies(columns)
            return not bodies or shared_state.publish_documents(bodies, expected_versions)
        all_names = [*columns, *new_names]
        if len(all_names) > MAX_FEATURES:
            raise InputError(
                f"the service holds at most {MAX_FEATURES} feature names, got {len(all_names)}", "features"
            )
        bodies = build_bodies({name: column for column, name in enumerate(all_names)})
        is_stored = shared_state.publish_documents(
            {FEATURES_DOCUMENT: msgspec.msgpack.encode(all_names), **bodies},
            {FEATURES_DOCUMENT: features_version, **(expected_versions or {})},
        )
        if is_stored or shared_state.value_versions.get(FEATURES_DOCUMENT, 0) == features_version:
            return is_stored


def register_features(shared_state: SharedStateCache, names: Iterable[str]) -> None:
    """Append the new ones among `names` to the service's feature names."""
    publish_with_features(shared_state, names, lambda _: {})


def list_registered_features(record: ModelVersion) -> list[str]:
    """Return the model's features for which items may have numbers: not those that it took from labels."""
    names: list[str] = record.values.get("features", [])
    if record.file.get("features") and not record.is_automatic:
        return names
    return [name for name in names if not parse_label_feature(name)]


def list_label_names(items: Iterable[ItemInput], numeric_names: Iterable[str]) -> set[str]:
    """Return the names under which `items` have strings, or null unless they are among `numeric_names`."""
    names = set()
    null_names = set()
    for item in items:
        if item.category is not None:
            names.add(CATEGORY_LABEL)
        for name, value in (_split_values(item.features)[1] or {}).items():
            if isinstance(value, str | list):
                names.add(name)
            elif value is None:
                null_names.add(name)
    return names | null_names.difference(numeric_names)


def register_label_names(shared_state: SharedStateCache, names: Iterable[str]) -> None:
    """Append the new ones among `names` to the service's label names."""
    name_set = set(names)
    while new_names := sorted(name_set.difference(shared_state.label_names)):
        all_names = [*shared_state.label_names, *new_names]
        if len(all_names) > MAX_FEATURES:
            raise InputError(
                f"the service holds at most {MAX_FEATURES} names of string features, got {len(all_names)}",
                "features",
            )
        shared_state.publish_value(
            LABELS_DOCUMENT, all_names, shared_state.value_versions.get(LABELS_DOCUMENT, 0)
        )


def list_feature_names(items: Iterable[ItemInput]) -> list[str]:
    """Return the names under which `items` have numbers or booleans, in order of first appearance."""
    names: dict[str, Any] = {}
    for item in items:
        numbers, _ = _split_values(item.features)
        if isinstance(numbers, dict):
            names |= numbers
    return list(names)


def _split_values(features: Any) -> tuple[dict[str, float] | list[float] | None, Labels | None]:
    """Return the numbers and the `Item.labels` of an item's `features`."""
    if not isinstance(features, dict) or _NUMBER_TYPES.issuperset(map(type, features.values())):
        return features, None
    numbers = {name: float(value) for name, value in features.items() if isinstance(value, float | int)}
    return numbers, {
        name: features[name] for name in sorted(features) if type(features[name]) not in _NUMBER_TYPES
    }


def describe_item(shared_state: SharedStateCache, item: Item) -> StoredItem:
    """Convert a record to its form in a response."""
    names = shared_state.values.get(FEATURES_DOCUMENT, ())
    values = unpack_features([item.features])[0].tolist() if item.features else []
    features: dict[str, FeatureValue] = {
        name: value for name, value in zip(names, values, strict=False) if not isnan(value)
    }
    for key, value in (item.extra_features or {}).items():
        if isinstance(key, str) or key < len(names):  # a failover may have lost the latest names
            features[key if isinstance(key, str) else names[key]] = value
    return StoredItem(
        item_id=item.item_id,
        features=features | (item.labels or {}),
        market=item.markets[0] if len(item.markets) == 1 else list(item.markets) or None,
        category=item.category,
        prior_mean=item.prior_mean,
        text=item.text,
    )


def build_unknown_item_error(item_id: str) -> InputError:
    """Return the error for an id that is neither in the catalogue nor given with item fields."""
    return InputError(
        f"{item_id!r} is not in the catalogue; add it with PUT /v1/items, or give its fields in this request"
    )
