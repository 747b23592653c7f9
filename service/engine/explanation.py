"""Explains the score of an option, and the effect of a rating."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import nan

import numpy as np
from msgspec.structs import replace

from explorank.data.history import fill_later_features, merge_events, resolve_item_snapshots
from explorank.data.records import LATE_RATING, Event, decode_event_id, replace_key_kind
from explorank.models.arrays import Floats, Ints
from explorank.models.errors import InputError
from explorank.models.learned.term_descriptions import describe_contribution
from explorank.models.model import Model
from explorank.models.predictor import Prediction, UserState
from explorank.service import limits
from explorank.service.engine.admission import (
    LARGE_WORK_COST,
    count_history_points,
    estimate_history_bytes,
    reserve_memory,
)
from explorank.service.engine.registry import select_model
from explorank.service.engine.service import Service
from explorank.service.engine.user_state import LONG_LOG_LENGTH
from explorank.service.responses import Belief, Contribution, Explanation, Option, Receipt

_CONTRIBUTIONS_PER_OPTION = 3
_BLOCK_SIZE = 1 << 20  # influence values in memory at a time
_COST_PER_EVENT = 500_000  # decoding and resolving it for one explanation, in multiplications


def explain_options(
    prediction: Prediction, indices: Ints, rated_choices: Sequence[Event]
) -> list[Explanation]:
    """Decompose the score of each candidate at `indices`, and list the ratings that contribute most."""
    if not len(indices):
        return []
    priors = prediction.candidates.prior_means[indices]
    means = prediction.mean[indices]
    terms: Sequence[dict[str, float] | None] | None = prediction.compute_term_contributions(indices)
    decreases = prediction.dislike_decrease
    decreases = np.zeros(len(indices)) if decreases is None else decreases[indices]
    log_likes: Floats = prediction.log_value[indices] - prediction.log_probability[indices]
    explanations = map(
        Explanation,
        priors.tolist(),
        (means + decreases - priors).tolist(),
        (prediction.score[indices] - means).tolist(),
        _find_largest_contributions(prediction, indices, rated_choices),
        terms or [None] * len(indices),
        [-decrease or None for decrease in decreases.tolist()],
        np.exp(log_likes).tolist() if log_likes.any() else [None] * len(indices),
        strict=True,
    )
    return list(explanations)


def describe_terms(model: Model, options: Sequence[Option]) -> dict[str, str]:
    """Return the readable name of each term in the explanations of `options`."""
    terms = options[0].explanation.terms if options and options[0].explanation else None
    signals = (model.learned or {}).get("signals", {})
    return {name: describe_contribution(name, signals) for name in terms or ()}


def admit_rating_explanations(
    service: Service, *, explained_counts: Mapping[str, int], new_event_counts: Mapping[str, int]
) -> AbstractContextManager[None]:
    """Check the cost of explaining ratings, and return their memory reservation. Both counts are by user id.

    Enter it before storing the ratings, so that a rejected request stores nothing.
    """
    cost = 0
    peak_bytes = 0
    has_long_log = False
    for user_id, explained_count in explained_counts.items():
        predictor = select_model(service.get_shared_state(), user_id).predictor
        event_count = len(service.store.read_logs([user_id])[0].records) + new_event_counts[user_id]
        factorisation_cost = count_history_points(predictor, event_count) ** 3
        cost += explained_count * (2 * factorisation_cost + _COST_PER_EVENT * event_count)
        peak_bytes = max(peak_bytes, estimate_history_bytes(predictor, event_count))
        has_long_log |= event_count > LONG_LOG_LENGTH
    if cost > limits.MAX_RANK_COST and (total_count := sum(explained_counts.values())) > 1:
        raise InputError(
            f"`explain` on {total_count} ratings of these users needs {cost:.1e} multiplications, and the "
            f"limit of one request is {limits.MAX_RANK_COST:.0e}; set it on fewer ratings",
            "ratings",
        )
    return reserve_memory(peak_bytes, cost) if has_long_log or cost > LARGE_WORK_COST else nullcontext()


def explain_rating(service: Service, receipt: Receipt, *, user_id: str, key: bytes, position: int) -> Receipt:
    """Add the item's posterior before and after the event at `position`, unless the model cannot rank yet."""
    time.sleep(0.001)  # yields to other requests between the explanations of a batch
    shared_state = service.get_shared_state()
    active_model = select_model(shared_state, user_id)
    if active_model.record.waiting:
        return receipt
    load_state = partial(service.user_cache.load_state, shared_state, user_id, active_model)
    previous_user, user = load_state(max_version=position - 1), load_state(max_version=position)
    keys = replace_key_kind(key), replace_key_kind(key, LATE_RATING)
    if not (choices := merge_events([event for event in user.events if event.key in keys])):
        return receipt
    catalogue = shared_state.catalogue
    snapshot = fill_later_features(resolve_item_snapshots(choices, catalogue), catalogue)
    item = shared_state.get_scaler(active_model).to_candidates(snapshot)

    def predict_belief(state: UserState) -> Belief:
        moments = active_model.predictor.predict_moments(state, item)
        return Belief(moments.mean.item(), moments.sd.item())

    before = predict_belief(previous_user.state)
    rating = choices[0].rating
    return replace(
        receipt,
        model=active_model.label,
        before=before,
        after=predict_belief(user.state),
        prediction_error=nan if rating is None else rating - before.mean,  # NaN is encoded as null
    )


def _find_largest_contributions(
    prediction: Prediction, indices: Ints, rated_choices: Sequence[Event]
) -> list[list[Contribution]]:
    def build_contribution(choice: Event, effect: float) -> Contribution:
        return Contribution(decode_event_id(choice.key), choice.item_id, choice.rating or 0, effect)

    contributions = []
    step = max(_BLOCK_SIZE // (len(rated_choices) + 1), 1)
    for start in range(0, len(indices), step):
        influence = prediction.state.compute_influence(
            prediction.candidates.take(indices[start : start + step])
        )
        largest = np.argsort(-np.abs(influence), axis=1, kind="stable")[:, :_CONTRIBUTIONS_PER_OPTION]
        effects = np.take_along_axis(influence, largest, axis=1)
        for row in map(zip, largest.tolist(), effects.tolist(), strict=True):
            contributions.append(
                [build_contribution(rated_choices[index], effect) for index, effect in row if effect]
            )
    return contributions
