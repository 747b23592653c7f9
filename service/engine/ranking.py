"""Ranks candidates for a user."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Literal

import numpy as np
from msgspec.structs import replace

from explorank.data.decisions import REPLAY_TOLERANCE, encode_slate, format_decision_id, pack_versions
from explorank.data.item_filter import ItemFilter
from explorank.data.item_table import ItemTable
from explorank.data.records import Decision, Exposure, encode_record
from explorank.data.signals import decode_attributes
from explorank.data.times import get_current_time
from explorank.models.candidates import Candidates
from explorank.models.errors import InputError
from explorank.models.keys import KeySet, hash_id
from explorank.models.policies import POLICIES, Slate, SlateOptions
from explorank.models.population import PopulationStatistics
from explorank.models.predictor import Prediction
from explorank.models.retrieval import RetrievalQuery, is_retrievable, predict_shortlist
from explorank.service import limits
from explorank.service.engine.admission import count_history_points, reserve_memory
from explorank.service.engine.candidates import select_candidates
from explorank.service.engine.explanation import describe_terms, explain_options
from explorank.service.engine.exposures import get_experiment
from explorank.service.engine.features import ItemInput
from explorank.service.engine.registry import require_ready, select_model
from explorank.service.engine.sequence.positions import hold_sequence
from explorank.service.engine.service import Service
from explorank.service.engine.threads import run_in_thread
from explorank.service.engine.user_state import VersionedUserState
from explorank.service.engine.version_guard import VersionGuard
from explorank.service.engine.version_holds import hold_versions
from explorank.service.responses import Option, Ranking
from explorank.service.stores.interface import DecisionRecord, Store

# Costs are in multiplications.
_THREAD_COST = 2 * 10**8  # about 5 ms
_COST_PER_OPTION = 50_000

_WORKSPACE_BYTES = 32 << 20  # predictions and explanations are computed in blocks
_BYTES_PER_CANDIDATE = 100  # times the choice rule's `cost_factor`
_BYTES_PER_OPTION = 600
_BYTES_PER_EXPLANATION = 3000
_BYTES_PER_COVARIANCE = 24  # the matrix, LAPACK's copy and the Cholesky factor

type _Selection = tuple[Prediction, Slate, list[Option]]


@dataclass(slots=True)
class RankRequest:
    """The body of `POST /v1/rank`."""

    user_id: str
    candidates: Sequence[str | ItemInput] | None = None
    market: str | None = None
    filter: ItemFilter | None = None
    exclude: Sequence[str] | None = None
    exclude_tried: bool = False
    top_k: int | None = None
    model: str | None = None
    explain: bool = False
    policy: Literal["ucb", "softmax", "thompson"] = "ucb"
    seed: int | None = None
    order_by: Literal["score", "probability", "value"] = "value"
    max_per_category: int | None = None
    explore_slots: int = 0
    exact: bool = False
    log: bool = False
    timestamp: int | None = None  # in microseconds since 1970
    context: str | None = None  # see `encode_attributes`


def rank_candidates(service: Service, request: RankRequest, *, holds_versions: bool = False) -> Ranking:
    """Load the user's history, select the candidates, predict, apply the policy, and log the decision."""
    if request.explore_slots:
        _validate_explore_slots(request)
    now = get_current_time()
    time = now if request.timestamp is None else request.timestamp
    shared_state = service.get_shared_state()
    guard = VersionGuard(service.store, shared_state) if request.log and not holds_versions else None
    active_model = select_model(shared_state, request.user_id, request.model)
    experiment = get_experiment(shared_state) if request.model is None else None
    experiment_id = experiment.started_at if experiment and not experiment.ended_at else None
    if request.candidates or len(shared_state.catalogue):
        require_ready(active_model)
    user = service.user_cache.load_state(shared_state, request.user_id, active_model)
    if request.log:
        service.population_cache.refresh_after_compaction(shared_state)
    population, sequence_position = service.population_cache.get_statistics(active_model) or (None, 0)
    catalogue_version = shared_state.catalogue_version

    candidate_set = select_candidates(
        shared_state, active_model, requested=request.candidates, market=request.market
    )
    if request.filter:
        is_match = shared_state.match_filter(
            request.filter, candidate_set.selection, candidate_set.inline_items
        )
        candidate_set.keep_items(is_match)
    if request.exclude:
        excluded_keys = np.fromiter(map(hash_id, request.exclude), np.uint64, len(request.exclude))
        candidate_set.exclude_keys(KeySet(excluded_keys))
    if user.state.dislikes:
        candidate_set.exclude_keys(user.state.dislikes.keys)
    if request.exclude_tried:
        candidate_set.exclude_keys(user.state.target_keys or user.state.tried_keys)
    candidates = shared_state.get_scaler(active_model).reuse_candidates(
        candidate_set.selection, request.market
    )

    prediction, slate, options = _compute_selection(
        request, user, candidates, time=time, population=population
    )
    is_approximate = prediction.candidates is not candidates

    decision_id = None
    if request.log:
        table, rows, _ = candidate_set.selection
        inline_items = candidate_set.inline_items
        decision = Decision(
            time=now,
            user_version=user.version,
            model=active_model.record.name,
            model_version=active_model.record.version,
            catalogue_version=catalogue_version,
            policy=request.policy,
            candidates=pack_versions(table.versions[rows]),
            shown=encode_slate(
                prediction, slate.indices, slate.propensities, rows if is_approximate else None
            ),
            market=request.market,
            inline_items=tuple(replace(inline_items[row], text=None) for row in rows) if inline_items else (),
            sequence_position=sequence_position,
            timestamp=time,
            max_per_category=request.max_per_category,
            explore_slots=slate.draw_count if request.explore_slots else 0,
            experiment=experiment_id,
            context=request.context,
        )
        decision_id = _log_decision(service.store, request.user_id, decision)
        if guard and not guard.is_decision_safe(active_model):
            service.store.delete_decision(request.user_id, decision.time)
            with hold_versions(service.store), hold_sequence(service.store):
                shared_state.refresh_state(force=True)
                service.population_cache.refresh_statistics(shared_state)
                return rank_candidates(service, request, holds_versions=True)

    if experiment_id is not None:
        service.exposure_buffer.add_exposure(
            Exposure(request.user_id, experiment_id, time, int(request.log), int(not request.log))
        )
    return Ranking(
        options=options,
        explore_probability=prediction.explore_probability,
        decision_id=decision_id,
        skipped=list(candidate_set.skipped_ids),
        term_descriptions=describe_terms(active_model.model, options) if request.explain else {},
        approximate=is_approximate,
        version=user.version,
        model=active_model.label,
        ratings_used=len(user.rated_choices),
        history_truncated=user.is_truncated,
    )


def _validate_explore_slots(request: RankRequest) -> None:
    if request.policy != "ucb":
        raise InputError(
            f"requires the policy 'ucb', got {request.policy!r}, which samples every position",
            "explore_slots",
        )
    if request.top_k is None:
        raise InputError("requires `top_k`, the number of options that the user will see", "explore_slots")
    if request.explore_slots > request.top_k:
        raise InputError(
            f"must be at most `top_k`, which is {request.top_k}, got {request.explore_slots}", "explore_slots"
        )


def _compute_selection(
    request: RankRequest,
    user: VersionedUserState,
    candidates: Candidates,
    *,
    time: int,
    population: PopulationStatistics | None,
) -> _Selection:
    """Run the predictor and the policy. This is the CPU-bound part, and it does not use the store."""
    predictor = user.active_model.predictor
    predict = partial(
        predictor.predict,
        user.state,
        time=time / 1e6,
        population=population,
        context=decode_attributes(request.context),
    )
    if (
        not request.exact
        and request.policy != "thompson"
        and is_retrievable(user.state, candidates, request.top_k)
    ):
        cost = predictor.estimate_cost(user.state, len(candidates))
        share = min(0.5, limits.MAX_RANK_COST / cost)  # beyond half of the candidates, retrieval saves little
        query = RetrievalQuery(
            state=user.state,
            population=population or predictor.population,
            predict=predict,
            options=_build_slate_options(request),
            is_softmax=request.policy == "softmax",
            max_scored_count=int(share * len(candidates)),
            max_probability_error=REPLAY_TOLERANCE if request.log else 1,
        )

        def select_from_shortlist() -> _Selection | None:
            _require_features(user, candidates)
            prediction = predict_shortlist(query, candidates)
            return _select_options(request, user, prediction) if prediction else None

        with reserve_memory(_estimate_bytes(request, user, len(candidates)), cost):
            if selection := run_in_thread(True, select_from_shortlist):
                return selection

    def select_from_all() -> _Selection:
        _require_features(user, candidates)
        return _select_options(request, user, predict(candidates))

    cost = _estimate_cost(request, user, len(candidates))
    if cost <= _THREAD_COST:
        return select_from_all()
    with reserve_memory(_estimate_bytes(request, user, len(candidates)), cost):
        return run_in_thread(True, select_from_all)


def _build_slate_options(request: RankRequest) -> SlateOptions:
    user_key = hash_id(request.user_id)
    return SlateOptions(
        size=request.top_k,
        seed=None if request.seed is None else [request.seed, user_key],  # one seed, a draw for each user
        user_key=user_key,
        order_by=request.order_by,
        max_per_category=request.max_per_category,
        explore_slots=request.explore_slots,
    )


def _select_options(request: RankRequest, user: VersionedUserState, prediction: Prediction) -> _Selection:
    slate = POLICIES[request.policy].select_slate(prediction, **_build_slate_options(request))
    indices = slate.indices
    # A deterministic policy's propensities are all 1, and are reported only for a logged decision.
    propensities = slate.propensities if request.log or request.explore_slots or slate.draws else None
    options = map(
        Option,
        prediction.candidates.take(indices).ids.tolist(),
        prediction.mean[indices].tolist(),
        prediction.sd[indices].tolist(),
        prediction.score[indices].tolist(),
        prediction.probability[indices].tolist(),
        prediction.tried[indices].tolist(),
        repeat(None) if propensities is None else propensities.tolist(),
        explain_options(prediction, indices, user.rated_choices) if request.explain else repeat(None),
        strict=False,
    )
    return prediction, slate, list(options)


def _require_features(user: VersionedUserState, candidates: Candidates) -> None:
    """Reject a candidate that has none of the model's features: it would be ranked as the average item."""
    model = user.active_model.model
    if not model.uses_features or user.active_model.record.is_automatic:
        return  # `auto` ranks it by other users' choices
    if len(user.active_model.required_numbers) < len(model.features):
        return  # labels and text are optional
    if np.count_nonzero(has_features := candidates.has_features) == len(candidates):
        return
    invalid = candidates.take((~has_features).nonzero()[0])
    table = invalid.cache.table
    if isinstance(table, ItemTable) and invalid.rows is not None:
        is_invalid = table.labels.find_empty_records(invalid.rows)  # a feature may be null
        if not user.active_model.record.file.get("features"):
            # A model that takes its features from the catalogue omits those that are too rare to use.
            is_invalid &= table.features[invalid.rows].find_empty_rows()
        invalid = invalid.take(is_invalid.nonzero()[0])
    if len(invalid):
        raise InputError(
            f"item {invalid.ids[0]!r} has none of the model's features, such as "
            f"{model.features[0]!r}; store the item with them, or store a model that uses its features",
            "model",
        )


def _estimate_cost(request: RankRequest, user: VersionedUserState, candidate_count: int) -> int:
    """Return the multiplications that a request needs, or raise InputError if it exceeds a limit."""
    option_count = min(request.top_k or candidate_count, candidate_count)
    max_options = limits.MAX_EXPLAINED_OPTIONS if request.explain else limits.MAX_OPTIONS
    if option_count > max_options:
        raise InputError(
            f"the response would have {option_count} options, and the limit is {max_options}; set `top_k`",
            "top_k",
        )
    policy_cost = POLICIES[request.policy].estimate_cost(user.state, candidate_count)
    if policy_cost and candidate_count > limits.MAX_THOMPSON_CANDIDATES:
        raise InputError(
            f"`{request.policy}` takes at most {limits.MAX_THOMPSON_CANDIDATES} candidates, "
            f"got {candidate_count}",
            "policy",
        )
    predictor = user.active_model.predictor
    rating_count = user.state.rating_count
    cost = (
        predictor.estimate_cost(user.state, candidate_count) + policy_cost + option_count * _COST_PER_OPTION
    )
    if request.explain:
        cost += 100 * option_count * rating_count + 4 * predictor.estimate_cost(user.state, option_count)
    if cost > limits.MAX_RANK_COST:
        raise InputError(
            f"{candidate_count} candidates for a user with {rating_count} ratings exceed the computation "
            "limit of one request; pass fewer `candidates`, or a `market`",
            "candidates",
        )
    return cost


def _estimate_bytes(request: RankRequest, user: VersionedUserState, candidate_count: int) -> int:
    """Return the peak memory of `_compute_selection`."""
    predictor = user.active_model.predictor
    option_count = min(request.top_k or candidate_count, candidate_count)
    size = (
        _WORKSPACE_BYTES
        + candidate_count * _BYTES_PER_CANDIDATE * predictor.choice_rule.cost_factor
        + option_count * (_BYTES_PER_EXPLANATION if request.explain else _BYTES_PER_OPTION)
    )
    if POLICIES[request.policy].estimate_cost(user.state, candidate_count):  # a joint sample
        point_count = count_history_points(predictor, user.state.rating_count)
        size += _BYTES_PER_COVARIANCE * candidate_count * (candidate_count + point_count)
    return size


def _log_decision(store: Store, user_id: str, decision: Decision) -> str:
    """Store `decision` under the first time that is unused for this user, and return its id."""
    while True:
        record = DecisionRecord(
            user_id, decision.time, encode_record(decision), user_version=decision.user_version
        )
        if store.add_decisions([record])[0]:
            return format_decision_id(decision.time)
        decision.time += 1
