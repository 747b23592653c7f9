"""Stores, deletes and reads the items of the catalogue."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched

import msgspec

from explorank.data.item_filter import ItemFilter
from explorank.data.records import ITEM_PREFIX, decode_item, encode_record
from explorank.models.errors import InputError
from explorank.models.keys import hash_ids
from explorank.models.labels import is_embedding_feature
from explorank.models.population.snapshot import LONGEST_COUNT_ROW
from explorank.service.engine.features import (
    FeatureSchema,
    ItemInput,
    describe_item,
    list_feature_names,
    list_label_names,
    publish_with_features,
    register_label_names,
)
from explorank.service.engine.item_search import match_query
from explorank.service.engine.registry import CHANGED_FRACTION, rederive_models
from explorank.service.engine.service import Service
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.threads import run_in_thread
from explorank.service.errors import NotFoundError, UnavailableError
from explorank.service.responses import ItemList, StoredItem, StoredItems

WRITE_BATCH_SIZE = 2000  # Redis blocks its other clients while it stores one batch
MANY_ITEMS = 1000


def put_items(service: Service, items: Sequence[ItemInput]) -> StoredItems:
    """Add or replace items. If one is invalid, none is stored."""
    shared_state = service.get_shared_state()
    default_model = shared_state.get_schema_model()
    is_large = len(items) > MANY_ITEMS
    given_names = run_in_thread(is_large, lambda: list_feature_names(items))
    positional_names = shared_state.get_scaler(default_model).encoder.numeric_names
    required_names = default_model.required_numbers
    if not positional_names:  # the first items define the features
        list_length = max(
            (len(item.features) for item in items if isinstance(item.features, list)), default=0
        )
        generated_names = [f"f{column}" for column in range(list_length)]
        positional_names = list(shared_state.feature_columns) or given_names or generated_names
        if default_model.model.uses_features:
            required_names = given_names or positional_names[:list_length]
    schema = FeatureSchema(
        shared_state,
        positional_names=positional_names,
        required_names=required_names,
        is_derived=not default_model.record.file.get("features"),
    )
    run_in_thread(is_large, lambda: _validate_items(schema, items))
    numeric_names = [*shared_state.feature_columns, *given_names]
    register_label_names(
        shared_state, run_in_thread(is_large, lambda: list_label_names(items, numeric_names))
    )

    def encode_items(batch: Sequence[ItemInput], feature_columns: Mapping[str, int]) -> dict[str, bytes]:
        build_record = schema.create_encoder(feature_columns).build_record
        return run_in_thread(
            is_large,
            lambda: {ITEM_PREFIX + item.item_id: encode_record(build_record(item)) for item in batch},
        )

    for batch in batched(items, WRITE_BATCH_SIZE, strict=False):
        embedded = _keep_embeddings(service, shared_state, batch, positional_names)
        publish_with_features(
            shared_state, [*positional_names, *given_names], partial(encode_items, embedded)
        )
    propagate_catalogue_change(service, shared_state)
    return StoredItems(stored=len(items), catalogue_version=shared_state.catalogue_version)


def delete_item(service: Service, item_id: str) -> None:
    """Make an item unavailable. The ratings of it stay in the users' histories."""
    shared_state = service.get_shared_state()
    shared_state.confirm_documents()
    _get_existing_version(shared_state, item_id)
    shared_state.publish_documents({ITEM_PREFIX + item_id: b""})
    propagate_catalogue_change(service, shared_state)


def propagate_catalogue_change(
    service: Service, shared_state: SharedStateCache, changed_fraction: float = CHANGED_FRACTION
) -> None:
    """Update the models that are derived from the catalogue, and wait until every worker sees the change."""
    has_histories = bool(service.uncounted_ratings or service.store.increment_rating_count(0))
    rederive_models(shared_state, has_histories=has_histories, changed_fraction=changed_fraction)
    shared_state.wait_for_lease()


def get_item(service: Service, item_id: str) -> StoredItem:
    """Return an available item, or raise NotFoundError."""
    shared_state = service.get_shared_state()
    return _read_items(service, shared_state, [_get_existing_version(shared_state, item_id)])[0]


def list_items(
    service: Service,
    market: str | None = None,
    after: int = 0,
    limit: int = 1000,
    *,
    filter: ItemFilter | None = None,
    q: str | None = None,
) -> ItemList:
    """Return up to `limit` matching items whose version is greater than `after`, in version order."""
    shared_state = service.get_shared_state()
    catalogue = shared_state.catalogue
    selection = catalogue.select_rows(catalogue.get_available_rows(market))
    rows = selection.rows
    if filter:
        rows = rows[shared_state.match_filter(filter, selection)]
    if q:
        rows = rows[
            run_in_thread(len(rows) > MANY_ITEMS, partial(match_query, q, catalogue.log.search_texts, rows))
        ]
    versions = selection.table.versions[rows]
    start = int(versions.searchsorted(after, "right"))
    page = versions[start : start + limit].tolist()
    items = _read_items(service, shared_state, page)
    return ItemList(
        items=items,
        total=len(versions),
        next=page[-1] if start + limit < len(versions) else None,
        markets=catalogue.list_markets(),
        popularity=_count_choices(service, [item.item_id for item in items]),
    )


def _count_choices(service: Service, item_ids: Sequence[str]) -> dict[str, float]:
    """Return the positive decayed choice counts among `item_ids`."""
    if not (item_ids and (population := service.get_choice_statistics())):
        return {}
    keys = hash_ids(item_ids)
    slots = population.resolve_slots(population.snapshot.slot_index.find_slots(keys), keys)
    counts = population.counts[LONGEST_COUNT_ROW].take(slots).tolist()
    return {item_id: round(count, 2) for item_id, count in zip(item_ids, counts, strict=True) if count}


def _validate_items(schema: FeatureSchema, items: Sequence[ItemInput]) -> None:
    seen_ids = set()
    for index, item in enumerate(items):
        try:
            if item.item_id in seen_ids:
                raise InputError(f"{item.item_id!r} is listed twice", "item_id")
            schema.validate_item(item, require_all=True)
        except InputError as error:
            raise error.with_parent_field(f"items[{index}]") from None
        seen_ids.add(item.item_id)


def _keep_embeddings(
    service: Service,
    shared_state: SharedStateCache,
    items: Sequence[ItemInput],
    positional_names: Sequence[str],
) -> Sequence[ItemInput]:
    """Add the stored embedding to each item whose text is unchanged, unless the item has its own."""
    if "text:0" not in shared_state.feature_columns:
        return items
    versions = shared_state.catalogue.get_versions([item.item_id for item in items if item.text])
    documents = service.store.read_documents(versions[versions > 0].tolist())
    stored_items = {
        each.item_id: each for each in (decode_item(document.body) for document in documents if document)
    }

    def add_embedding(item: ItemInput) -> ItemInput:
        if not (stored := stored_items.get(item.item_id)) or stored.text != item.text:
            return item
        stored_features = describe_item(shared_state, stored).features
        features = {name: value for name, value in stored_features.items() if is_embedding_feature(name)}
        given = item.features or {}
        features |= given if isinstance(given, dict) else zip(positional_names, given, strict=False)
        return msgspec.structs.replace(item, features=features)

    return run_in_thread(len(items) > MANY_ITEMS, lambda: [*map(add_embedding, items)])


def _get_existing_version(shared_state: SharedStateCache, item_id: str) -> int:
    if version := shared_state.catalogue.get_version(item_id):
        return version
    raise NotFoundError(f"{item_id!r} is not in the catalogue", "item_id")


def _read_items(
    service: Service, shared_state: SharedStateCache, versions: Sequence[int]
) -> list[StoredItem]:
    documents = service.store.read_documents(versions)
    if None in documents:
        raise UnavailableError("an item was replaced and compacted during this request; retry it")
    return [describe_item(shared_state, decode_item(document.body)) for document in documents if document]
