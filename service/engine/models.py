"""The operations behind `/v1/models` and `/v1/split`. Each one that returns a model returns its file."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

import msgspec
from msgspec.structs import asdict, replace

from explorank.data.records import (
    DEFAULT_MODEL_NAME,
    EXPERIMENT_DOCUMENT,
    SPLIT_DOCUMENT,
    Document,
    ModelVersion,
    decode_model,
)
from explorank.data.times import get_current_time, to_datetime
from explorank.models.defaults import needs_ratings
from explorank.models.errors import InputError
from explorank.models.model_file import BUILT_IN_MODELS, ModelFile
from explorank.models.predictor import get_choice_rule_name
from explorank.service.engine import registry
from explorank.service.engine.active_model import ActiveModel
from explorank.service.engine.exposures import Experiment, get_experiment
from explorank.service.engine.service import Service
from explorank.service.engine.shared_state import SharedStateCache
from explorank.service.engine.statistics import update_rating_summary
from explorank.service.engine.training import pause_training
from explorank.service.errors import ConflictError, NotFoundError, UnavailableError
from explorank.service.responses import ModelDetails, ModelLabel, ModelList, PastVersion, VersionList
from explorank.service.stores.interface import Store

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MAX_LISTED_VERSIONS = 100


def list_models(service: Service) -> ModelList:
    """List the current version of each model, under each name that serves it."""
    shared_state = service.get_shared_state()
    served = {name: shared_state.get_model(name) for name in shared_state.list_model_names()}
    return ModelList(
        models=[ModelLabel(name, each.label.version, each.label.fitted) for name, each in served.items()],
        details={
            name: ModelDetails(each.record.name, each.model.learner, get_choice_rule_name(each.model))
            for name, each in served.items()
        },
    )


def put_model(service: Service, name: str, file: ModelFile) -> ModelFile:
    """Store a valid `file` as the model's next version, with the values that it omits derived from data."""
    if not _NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"expected 1 to 64 letters, digits, dots, hyphens and underscores, got {name[:100]!r}", "name"
        )
    shared_state = service.get_shared_state()
    if _is_auto_model(shared_state, name):
        raise ConflictError(
            f"{name!r} belongs to the trainer; store `default`, or choose another name", "name"
        )
    if needs_ratings(file):
        update_rating_summary(service, shared_state)
    return _to_model_file(registry.store_model(shared_state, name, file))


def get_model(service: Service, name: str, version: int | None = None) -> ModelFile:
    """Return one version of a model, by default the current one."""
    if version is None:
        return _to_model_file(_get_named_model(service.get_shared_state(), name))
    return _to_model_file(_load_model_version(service, name, version))


def delete_model(service: Service, name: str) -> None:
    """Stop serving a model. The versions that made its decisions stay, so that they can be replayed.

    Deleting `default` makes that name resolve to `auto` again.
    """
    shared_state = service.get_shared_state()
    shared_state.confirm_documents()
    record = _get_named_model(shared_state, name).record
    if record.name != name:
        return  # `default` is not stored
    in_split = name in shared_state.values.get(SPLIT_DOCUMENT, {})
    if record.is_automatic or name in BUILT_IN_MODELS or (in_split and name != DEFAULT_MODEL_NAME):
        raise ConflictError(f"{name!r} is built in or part of the split, and cannot be deleted", "name")
    registry.deploy_version(shared_state, replace(record, file={}))
    registry.install_auto_model(shared_state)  # a user's model may have had that name
    shared_state.wait_for_lease()


def list_model_versions(service: Service, name: str) -> VersionList:
    """List a model's latest versions, newest first."""
    latest = _get_named_model(service.get_shared_state(), name)
    versions = [
        PastVersion(
            name=record.name,
            version=record.version,
            fitted=bool(record.builds_on or record.values["fitted"]),
            stored_at=to_datetime(document.time),
            derived=record.deployed != record.version,
        )
        for record, document in islice(iter_model_versions(service.store, latest), _MAX_LISTED_VERSIONS)
    ]
    return VersionList(versions)


def roll_back_model(service: Service, name: str, version: int | None = None) -> ModelFile:
    """Store a copy of `version` as the next version. None selects the version before the last deployment."""
    shared_state = service.get_shared_state()
    latest = _get_named_model(shared_state, name)
    current = latest.record
    if version is None and current.name == DEFAULT_MODEL_NAME and _is_first_deployment(service.store, latest):
        delete_model(service, name)
        return get_model(service, name)
    if version is None and current.deployed == 1:
        raise ConflictError(f"{name!r} was stored only once; pass the `version` to restore", "version")
    target = _load_model_version(service, name, version or current.deployed - 1).record
    if current.is_automatic:
        name = current.name
        pause_training(shared_state)
    if target.is_automatic and not target.values["fitted"]:
        target = registry.derive_auto_version(shared_state, target.file)  # the data may have changed since
    record = replace(target, name=name, catalogue_version=shared_state.catalogue_version)
    return _to_model_file(registry.deploy_version(shared_state, record))


def get_split(service: Service) -> dict[str, float]:
    """Return the weight of each model in the split."""
    return dict(service.get_shared_state().values.get(SPLIT_DOCUMENT, {}))


def set_split(service: Service, weights: Mapping[str, float]) -> None:
    """Split the rankings that name no model among models, by user. Empty `weights` end the split.

    A change of the weights starts a new experiment, because it moves users between the arms.
    """
    shared_state = service.get_shared_state()
    for name in weights:
        try:
            registry.require_ready(shared_state.get_model(name))
        except InputError as error:
            raise InputError(error.message, f"weights.{name}") from None
    shared_state.confirm_documents()
    if weights != shared_state.values.get(SPLIT_DOCUMENT, {}):
        previous = get_experiment(shared_state)
        now = max(get_current_time(), previous.started_at + 1 if previous else 0)  # ids must increase
        experiment = (
            previous._replace(ended_at=now) if previous and not weights else Experiment(now, dict(weights))
        )
        values = {SPLIT_DOCUMENT: dict(weights), EXPERIMENT_DOCUMENT: experiment._asdict()}
        shared_state.publish_documents(
            {name: msgspec.msgpack.encode(value) for name, value in values.items()}
        )
    shared_state.wait_for_lease()


def iter_model_versions(store: Store, latest: ActiveModel) -> Iterator[tuple[ModelVersion, Document]]:
    """Yield each stored version of a model, newest first, without deletions."""
    return ((record, document) for record, document in _iter_model_documents(store, latest) if record.file)


def _iter_model_documents(store: Store, latest: ActiveModel) -> Iterator[tuple[ModelVersion, Document]]:
    document_version = latest.document_version
    while document_version:
        (document,) = store.read_documents([document_version])
        if not document:  # compaction changes the link to a version before it removes that version
            raise UnavailableError(
                f"a compaction removed a version of {latest.record.name!r} during the read"
            )
        record = decode_model(document.body)
        yield record, document
        document_version = record.previous


def _load_model_version(service: Service, name: str, version: int) -> ActiveModel:
    """Read one version of a model or, if that version is a deletion, the version before it."""
    shared_state = service.get_shared_state()
    latest = (
        shared_state.find_model(name) or shared_state.models.get(name) or _get_named_model(shared_state, name)
    )
    if version > latest.record.version:
        raise NotFoundError(f"{name!r} has versions 1 to {latest.record.version}, got {version}", "version")
    expected_version = version
    for record, document in _iter_model_documents(service.store, latest):
        if record.version < expected_version:
            break
        if record.version == expected_version:
            if record.file:
                return ActiveModel.from_document(service.store, document)
            expected_version -= 1
    raise NotFoundError(
        f"compaction has removed version {version} of {name!r}; "
        f"expected one that GET /v1/models/{name}/versions lists",
        "version",
    )


def _is_first_deployment(store: Store, latest: ActiveModel) -> bool:
    """Return whether the model did not exist, or was deleted, before its last deployment."""
    earlier = (
        record
        for record, _ in _iter_model_documents(store, latest)
        if record.version < latest.record.deployed
    )
    return latest.record.deployed == 1 or any(not record.file for record in islice(earlier, 1))


def _is_auto_model(shared_state: SharedStateCache, name: str) -> bool:
    return name in shared_state.models and shared_state.models[name].record.is_automatic


def _get_named_model(shared_state: SharedStateCache, name: str) -> ActiveModel:
    """Return the model that a URL path names, or raise NotFoundError."""
    try:
        return shared_state.get_model(name)
    except InputError as error:
        raise NotFoundError(error.message, "name") from None


def _to_model_file(active_model: ActiveModel) -> ModelFile:
    return asdict(active_model.label) | active_model.record.values
