"""Stores model versions, keeps their derived values up to date, and selects a user's model."""

from collections.abc import Mapping, Sequence
from math import log
from typing import Any

import numpy as np
from msgspec.structs import replace

from explorank.data.item_table import TableEncoder, compute_cell_budget
from explorank.data.model_versions import DerivationInputs, select_model_columns
from explorank.data.records import (
    AUTO_MODEL_NAME,
    DEFAULT_MODEL_NAME,
    FALLBACK_MODEL_NAME,
    LABELS_DOCUMENT,
    MODEL_PREFIX,
    RATING_RANGE_DOCUMENT,
    SPLIT_DOCUMENT,
    STARTUP_MODEL_DOCUMENT,
    TARGET_EVENT_DOCUMENT,
    ModelVersion,
    encode_record,
)
from explorank.models.defaults import needs_ratings
from explorank.models.errors import InputError
from explorank.models.keys import hash_id
from explorank.models.learned.popularity import build_replacement_update, compute_popularity_update
from explorank.models.learners import DEFAULT_LEARNER
from explorank.models.model_file import BUILT_IN_MODELS, COLD_START_MODEL, ModelFile
from explorank.service import limits
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.features import list_registered_features, publish_with_features
from explorank.service.engine.sequence.backfill import assign_sequence_start, copy_sequence_start
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.threads import run_in_thread
from explorank.service.settings import Settings

CHANGED_FRACTION = 0.1

_MAX_POPULARITY_UPDATES = 336  # two weeks of hourly updates
_MANY_ITEMS = 100
_NO_FEATURES_REASON = (
    "it has no features to generalise over; add items with `features`, store a model that sets `features` "
    "and `feature_scale`, or rank with the model `bmt-ucb`"
)


def install_models(shared_state: SharedStateCache, settings: Settings) -> None:
    """Add the built-in models, and apply the options that changed since the service last started.

    A restart with the same `--model` therefore keeps a default model that was stored over HTTP since.
    """
    if settings.rating_range and list(settings.rating_range) != shared_state.values.get(
        RATING_RANGE_DOCUMENT
    ):
        shared_state.publish_value(RATING_RANGE_DOCUMENT, settings.rating_range)
        rederive_models(shared_state, from_ratings=True)
    if settings.target_event not in (None, shared_state.values.get(TARGET_EVENT_DOCUMENT)):
        shared_state.publish_value(TARGET_EVENT_DOCUMENT, settings.target_event)
    if settings.model is not None and settings.model != shared_state.values.get(STARTUP_MODEL_DOCUMENT):
        store_model(shared_state, DEFAULT_MODEL_NAME, settings.model, allow_waiting=True)
        shared_state.publish_value(STARTUP_MODEL_DOCUMENT, settings.model)
    install_auto_model(shared_state)
    # The fallback model is stored last, so its presence implies that of the others.
    for name in sorted(BUILT_IN_MODELS, key=FALLBACK_MODEL_NAME.__eq__):
        if name not in shared_state.models:
            record = _derive_version(shared_state, name, BUILT_IN_MODELS[name], allow_waiting=True)
            _append_version(shared_state, record, None)
    if any(_has_too_many_features(shared_state, model) for model in shared_state.models.values()):
        rederive_models(shared_state)


def install_auto_model(shared_state: SharedStateCache) -> None:
    """Store the cold-start model as `auto`, unless a model has that name."""
    if not shared_state.find_model(AUTO_MODEL_NAME):
        current = shared_state.models.get(AUTO_MODEL_NAME)
        _append_version(shared_state, derive_auto_version(shared_state, COLD_START_MODEL), current)


def derive_auto_version(shared_state: SharedStateCache, file: ModelFile) -> ModelVersion:
    """Complete `file` as a version of `auto`, without storing it."""
    return _derive_version(shared_state, AUTO_MODEL_NAME, file, allow_waiting=True, automatic=True)


def store_model(
    shared_state: SharedStateCache, name: str, file: ModelFile, *, allow_waiting: bool = False
) -> ActiveModel:
    """Store a valid `file` as the model's next version, unless it equals the current version.

    With `allow_waiting`, a file that the catalogue cannot complete yet is stored instead of rejected.
    """
    current = shared_state.find_model(name)
    if current and name == DEFAULT_MODEL_NAME:
        current = shared_state.get_schema_model()
    if not current and len(shared_state.list_model_names()) >= limits.MAX_MODELS:
        raise InputError(f"the service holds at most {limits.MAX_MODELS} models; delete one first", "name")
    defaults = {"learner": DEFAULT_LEARNER}
    if current and "rating_range" in current.record.file and needs_ratings(file):
        defaults["rating_range"] = current.record.file["rating_range"]  # the stored ratings keep their scale
    record = _derive_version(shared_state, name, defaults | file, allow_waiting=allow_waiting)
    return deploy_version(shared_state, record)


def rederive_models(
    shared_state: SharedStateCache,
    *,
    from_ratings: bool = False,
    has_histories: bool = False,
    changed_fraction: float = CHANGED_FRACTION,
) -> None:
    """Store a new version of each model whose derived values are out of date.

    They are once the features have changed, or `changed_fraction` of the items.
    """
    scale_cache: dict[str, ModelFile] = {}
    for name in shared_state.list_model_names():
        current = shared_state.models.get(name)
        if not (current and current.record.file):
            continue
        old = current.record
        if (from_ratings and needs_ratings(old.file)) or _is_outdated(
            shared_state, current, has_histories=has_histories, changed_fraction=changed_fraction
        ):
            new = _derive_version(
                shared_state,
                name,
                old.file,
                allow_waiting=True,
                automatic=old.is_automatic,
                scale_cache=scale_cache,
            )
            if new.waiting != old.waiting or not _are_close(new.values, old.values):
                _append_version(
                    shared_state,
                    replace(new, deployed=old.deployed, trained_until=old.trained_until),
                    current,
                )
            else:
                current.confirmed_catalogue_version = new.catalogue_version


def store_popularity(
    shared_state: SharedStateCache, current: ActiveModel, popularity: dict[str, Any], tolerance: float
) -> None:
    """Store a new version of a `learned` model if a log count has changed by more than `tolerance`.

    The version holds only the difference, until the differences are much slower to read than all counts.
    """
    old = current.record.values["learned"]["popularity"]
    update = run_in_thread(True, lambda: compute_popularity_update(old, popularity, tolerance))
    if update is None:
        return
    builds_on = (*current.builds_on, current.document_version)
    updated_item_count = current.updated_item_count + len(update["items"])
    if updated_item_count > 3 * len(old["items"]) or len(builds_on) > _MAX_POPULARITY_UPDATES:
        update = build_replacement_update(popularity)
        builds_on = builds_on[:1]
    # The file is a placeholder, because an empty one marks a deleted model.
    record = replace(current.record, file={"learner": DEFAULT_LEARNER}, values=update, builds_on=builds_on)
    _append_version(shared_state, record, current)


def recount_statistics(shared_state: SharedStateCache, current: ActiveModel) -> None:
    """Store a derived version that counts the stored choices after its file's `until`, if no import runs."""
    with assign_sequence_start(shared_state.store, current.record, is_request=False) as record:
        if not (record.needs_backfill and current.record.needs_backfill):
            _publish_version(shared_state, record, current)


def select_model(shared_state: SharedStateCache, user_id: str, name: str | None = None) -> ActiveModel:
    """Return the named model, or else the user's model under the split."""
    weights = shared_state.values.get(SPLIT_DOCUMENT)
    if name is None and weights:
        name = select_arm(weights, user_id)
    return shared_state.get_model(name or DEFAULT_MODEL_NAME)


def select_arm(weights: Mapping[str, float], user_id: str) -> str:
    """Assign a user by weighted rendezvous hashing, so raising a weight only moves users to that model."""
    return max(weights, key=lambda arm: log((hash_id(f"{arm}/{user_id}") + 1) / 2**64) / weights[arm])


def get_rating_range(shared_state: SharedStateCache) -> Sequence[float] | None:
    """Return the valid ratings: from the default model's file, `--rating-range`, or the derived range."""
    default_model = shared_state.get_schema_model()
    bounds: Sequence[float] | None = default_model.record.file.get("rating_range")
    return bounds or shared_state.values.get(RATING_RANGE_DOCUMENT) or default_model.model.rating_range


def require_ready(active_model: ActiveModel) -> None:
    """Raise InputError if the model is still waiting for a catalogue."""
    record = active_model.record
    if record.waiting:
        raise InputError(f"{record.name!r} cannot rank yet: {record.waiting}", "model")


def deploy_version(shared_state: SharedStateCache, record: ModelVersion) -> ActiveModel:
    """Make `record` the current version of its model, and wait until every worker serves it."""
    shared_state.confirm_documents()
    while True:  # until the current version equals `record`
        current = shared_state.models.get(record.name)
        if current and (current.record.file, current.record.values) == (record.file, record.values):
            shared_state.wait_for_lease()
            return current
        _append_version(shared_state, replace(record, deployed=0), current)


def replace_deployment(
    shared_state: SharedStateCache, record: ModelVersion, deployed: int, *, sequence_start: int
) -> int | None:
    """Store `record` as the next version and return its number, or None if `deployed` has been replaced."""
    while (current := shared_state.get_model(record.name)).record.deployed == deployed:
        if current.record.values != record.values:
            _append_version(shared_state, record, current, sequence_start=sequence_start)
        if (stored := shared_state.get_model(record.name).record).values == record.values:
            return stored.version
    return None


def _append_version(
    shared_state: SharedStateCache,
    record: ModelVersion,
    current: ActiveModel | None,
    *,
    sequence_start: int | None = None,
) -> None:
    """Store `record` as the version after `current`, unless another worker has stored one first.

    A derived version keeps the statistics of `current`, unless it has its own `sequence_start`.
    """
    if current and record.deployed and sequence_start is None:
        _publish_version(shared_state, copy_sequence_start(record, current.record), current)
        return
    with assign_sequence_start(shared_state.store, record, sequence_start) as positioned:
        _publish_version(shared_state, positioned, current)


def _publish_version(
    shared_state: SharedStateCache, record: ModelVersion, current: ActiveModel | None
) -> None:
    version = current.record.version + 1 if current else 1
    previous = current.document_version if current else 0
    record = replace(record, version=version, previous=previous, deployed=record.deployed or version)
    document_name = MODEL_PREFIX + record.name
    publish_with_features(
        shared_state,
        list_registered_features(record),
        lambda _: {document_name: encode_record(record)},
        {document_name: previous},
    )


def _derive_version(
    shared_state: SharedStateCache,
    name: str,
    file: ModelFile,
    *,
    allow_waiting: bool,
    automatic: bool = False,
    scale_cache: dict[str, ModelFile] | None = None,
) -> ModelVersion:
    """Complete `file` from the current data. `_append_version` sets the version numbers."""
    catalogue_version = shared_state.catalogue_version
    inputs = DerivationInputs.from_state(
        shared_state.catalogue, list(shared_state.feature_columns), shared_state.values
    )

    def build_record() -> ModelVersion:
        waiting = None
        # `auto` uses the learner that needs no features while most items have none.
        defaults = {"learner": "bmt"} if automatic and _lacks_features(inputs) else {}
        try:
            model = inputs.complete_model(defaults | file, scale_cache)
        except InputError as error:
            if not allow_waiting:
                raise
            model = inputs.complete_unscaled_model(file)
            waiting = error.message
        if model.uses_features and not model.features:
            waiting = _NO_FEATURES_REASON
        return ModelVersion(
            name=name,
            version=0,
            file=file,
            values=model.to_file(),
            previous=0,
            deployed=0,
            catalogue_version=catalogue_version,
            waiting=waiting,
            is_automatic=automatic,
        )

    return run_in_thread(len(inputs.rows) > _MANY_ITEMS, build_record)


def _lacks_features(inputs: DerivationInputs) -> bool:
    """Return whether over half of a sample of the available items have no feature."""
    rows = inputs.rows[:: 1 + len(inputs.rows) // 1000]
    label_features = TableEncoder(inputs.label_features, {}).read_features(inputs.table, rows)
    is_empty = inputs.table.features[rows].find_empty_rows() & np.isnan(label_features).all(axis=1)
    return 2 * int(is_empty.sum()) > len(rows)


def _is_outdated(
    shared_state: SharedStateCache, active_model: ActiveModel, *, has_histories: bool, changed_fraction: float
) -> bool:
    """Return whether enough items, or the set of features, changed since the values were derived."""
    record = active_model.record
    model = active_model.model
    catalogue = shared_state.catalogue
    derived_at = max(record.catalogue_version, active_model.confirmed_catalogue_version)
    change_count = shared_state.catalogue_version - derived_at
    if _has_too_many_features(shared_state, active_model):
        return True
    is_cold_start = record.is_automatic and not model.fitted
    if not (model.uses_features or is_cold_start) or change_count <= 0:
        return False
    value_counts = catalogue.count_feature_values()
    model_columns = shared_state.get_scaler(active_model).encoder.columns
    if all(record.file.get(name) for name in ("features", "feature_scale", "length_scale")):
        # Only the feature means are derived, and they matter only where a feature is missing.
        has_unknown_mean = "feature_mean" not in record.file and 0.0 in model.feature_mean
        return has_unknown_mean and (
            has_histories
            or len(model_columns) < len(model.features)
            or bool((value_counts[model_columns] < len(catalogue)).any())
        )
    has_new_feature = not record.file.get("features") and (
        shared_state.value_versions.get(LABELS_DOCUMENT, 0) > derived_at
        or not np.isin(select_model_columns(value_counts, len(catalogue)), model_columns).all()
    )
    return (
        bool(record.waiting) or has_new_feature or change_count / max(len(catalogue), 1) >= changed_fraction
    )


def _has_too_many_features(shared_state: SharedStateCache, active_model: ActiveModel) -> bool:
    """Return whether the model took features from the catalogue that are too rare for its current size."""
    record = active_model.record
    if not record.file or record.file.get("features"):
        return False
    item_count = len(shared_state.catalogue)
    feature_count = sum(name in shared_state.feature_columns for name in record.values.get("features", ()))
    value_counts = shared_state.catalogue.count_feature_values()
    is_over_budget = item_count * feature_count > compute_cell_budget(int(value_counts.sum()))
    return is_over_budget and feature_count > len(select_model_columns(value_counts, item_count))


def _are_close(new: Any, old: Any) -> bool:
    """Return whether two JSON values are equal, with a relative tolerance of 1e-3 for floats."""
    if isinstance(new, dict) and isinstance(old, dict):
        return new.keys() == old.keys() and all(_are_close(new[name], old[name]) for name in new)
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_are_close, new, old, strict=True))
    if isinstance(new, float) and isinstance(old, float):
        return abs(new - old) <= 1e-3 * abs(old)
    return bool(new == old)
