"""One training run: read the store, challenge the serving version of `auto`, and promote the winner."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from explorank.data.choice_sequence import StreamedChoices
from explorank.data.records import AUTO_MODEL_NAME, ModelVersion
from explorank.models.errors import ExplorankError
from explorank.models.model_file import COLD_START_MODEL, ModelFile, validate_model_file
from explorank.service.engine import registry
from explorank.service.engine.sequence.positions import read_at_position
from explorank.service.engine.service import Service
from explorank.service.engine.training import finish_run
from explorank.service.trainer.challenge import Challenge, recount_population, run_challenge
from explorank.service.trainer.sample import exclude_streamed, read_sample, write_log_files
from explorank.service.trainer.schedule import MIN_EVENTS
from explorank.training.replay.partitions import Partitions, partition_log
from explorank.training.replay.workers import Workers

type _RunFields = dict[str, Any]  # of a `TrainingRun`

_logger = logging.getLogger("explorank")


class _RunResult(NamedTuple):
    fields: _RunFields  # of a run that promotes nothing
    file: ModelFile | None = None  # the winner with new counts, unless that is the cold-start model
    winner: Challenge | None = None  # None if the serving model stays


def execute_run(
    service: Service, run_number: int, temp_directory: Path, scheduler: str | None = None
) -> None:
    """Train, and record the outcome. Serving changes in one atomic write, or not at all."""
    try:
        fields = _train_auto_model(service, temp_directory, scheduler)
    except Exception as error:
        _logger.exception("training run %d raised an exception", run_number)
        reason = str(error) if isinstance(error, ExplorankError | OSError) else type(error).__name__
        fields = {"outcome": "failed", "reason": reason}
    finish_run(service.get_shared_state(), run_number, **fields)


def _train_auto_model(service: Service, temp_directory: Path, scheduler: str | None) -> _RunFields:
    shared_state = service.get_shared_state()
    serving = shared_state.get_model(AUTO_MODEL_NAME).record
    if not serving.is_automatic:
        return {"outcome": "skipped", "reason": "a stored model has the name `auto`; delete it to train"}
    if not len(shared_state.catalogue):
        return {"outcome": "skipped", "reason": "the catalogue is empty; add items with PUT /v1/items"}
    derived = registry.derive_auto_version(shared_state, COLD_START_MODEL)
    features = list(dict.fromkeys([*derived.values.get("features", ()), *serving.values.get("features", ())]))
    # Features of labels that only the serving model has, such as indicators that have given way to hashes.
    stale_features = set(features).difference(
        derived.values.get("features", ()), shared_state.feature_columns
    )
    compare_models = partial(_compare_models, serving=serving, stale_features=stale_features)
    if scheduler is None:
        read_log = partial(read_sample, service, features=features, temp_directory=temp_directory)
        with read_at_position(service.store, read_log) as (log, position, streamed):
            partitions = partition_log(log, "all", 0, Workers(jobs=1), require_choices=False) if log else None
            return _store_result(service, compare_models(partitions, streamed), serving, position)

    from explorank.service.trainer.cluster import run_on_cluster, validate_cluster

    validate_cluster(scheduler)  # before the read, which may take long
    write_files = partial(write_log_files, service, features=features, directory=temp_directory / "log")
    with read_at_position(service.store, write_files) as (files, position, streamed):
        compare = partial(compare_models, streamed=streamed)
        result = run_on_cluster(scheduler, files, compare) if files else compare(None)
        return _store_result(service, result, serving, position)


def _store_result(service: Service, result: _RunResult, serving: ModelVersion, position: int) -> _RunFields:
    """Store the new version of `auto`, whose counts continue at `position` of the choice sequence."""
    shared_state = service.get_shared_state()
    if result.file is None:
        if serving.counted_at < shared_state.erased_at:
            registry.recount_statistics(shared_state, shared_state.get_model(AUTO_MODEL_NAME))
        return result.fields
    record = replace(
        registry.derive_auto_version(shared_state, result.file),
        trained_until=(result.winner or serving).trained_until,
        deployed=0 if result.winner else serving.deployed,
    )
    version = registry.replace_deployment(
        service.get_shared_state(), record, serving.deployed, sequence_start=position
    )
    if not result.winner:
        return result.fields
    if not version:
        return result.fields | {"reason": "the serving model was rolled back during the run"}
    return result.fields | {"outcome": "promoted", "model_version": version}


def _compare_models(
    partitions: Partitions | None,
    streamed: StreamedChoices,
    *,
    serving: ModelVersion,
    stale_features: set[str],
) -> _RunResult:
    fields, challenge = _evaluate_challenger(partitions, serving, stale_features)
    winner = challenge if challenge and challenge.is_won else None
    if not partitions or not (winner or serving.trained_until):
        return _RunResult(fields)
    # If the serving model stays, its counts lose the choices that have been deleted.
    counted = partitions.transform_logs(partial(exclude_streamed, streamed=streamed))
    file = recount_population((winner or serving).file, counted)
    return _RunResult(fields, validate_model_file(file), winner)


def _evaluate_challenger(
    partitions: Partitions | None, serving: ModelVersion, stale_features: set[str]
) -> tuple[_RunFields, Challenge | None]:
    """Return the fields of a run that promotes nothing, and the comparison if there are enough events."""
    event_count = partitions.summary.event_count if partitions else 0
    if not partitions or event_count < MIN_EVENTS:
        reason = f"training needs at least {MIN_EVENTS} events, got {event_count}"
        return {"outcome": "skipped", "reason": reason, "event_count": event_count}, None
    log = partitions.trials.log
    if (target_count := log.is_target.sum()) < MIN_EVENTS:
        reason = (
            f"training needs at least {MIN_EVENTS} events of type {log.target_event!r}, got {target_count}"
        )
        return {"outcome": "skipped", "reason": reason, "event_count": event_count}, None
    challenge = run_challenge(
        partitions, serving.values, serving.trained_until, stale_features=stale_features
    )
    challenger = challenge.holdout.challenger
    incumbent = challenge.holdout.serving
    fields = {
        "outcome": "rejected",
        "reason": f"NDCG@10 is {challenger.ndcg_10:.4f} against the serving model's {incumbent.ndcg_10:.4f}, "
        f"and pseudo-R² is {challenger.pseudo_r2:.4f} against {incumbent.pseudo_r2:.4f}",
        "event_count": event_count,
        "holdout": challenge.holdout,
        "baselines": challenge.baselines,
    }
    return fields, challenge
