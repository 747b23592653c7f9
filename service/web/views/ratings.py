"""`/v1/ratings`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from flask import Blueprint, Response
from msgspec.structs import asdict

from explorank.models.errors import InputError
from explorank.service import limits
from explorank.service.engine.explanation import admit_rating_explanations
from explorank.service.engine.features import ItemInput
from explorank.service.engine.ratings import (
    RatingRequest,
    RecordedEvent,
    amend_rating,
    build_receipt,
    record_ratings,
)
from explorank.service.engine.service import Service
from explorank.service.engine.threads import run_in_thread
from explorank.service.responses import BatchEntry, BatchResponse, Receipt
from explorank.service.web import metrics
from explorank.service.web.auth import Role
from explorank.service.web.endpoints import api_endpoint, build_json_response, get_service
from explorank.service.web.parsing import load_schema
from explorank.service.web.problems import build_problem
from explorank.service.web.schemas import BatchSchema, CorrectionSchema, EventSchema, RatingSchema

RATINGS_PATH = "/v1/ratings"

blueprint = Blueprint("ratings", __name__)

_MAX_INLINE_BATCH_SIZE = 300  # a larger batch is validated on a thread
_EXAMPLE_RATING = {"user_id": "u1", "item_id": "noodle-bar", "rating": 5, "event_id": "order-1"}
_EXAMPLE_CHOICE = {"user_id": "u1", "item_id": "taqueria", "rating": None, "event_id": "order-2"}
_EXAMPLE_VIEW = {
    "user_id": "u1",
    "item_id": "taqueria",
    "event_type": "view",
    "context": {"device": "mobile"},
}


@blueprint.post(RATINGS_PATH, endpoint="rate")
@api_endpoint(
    Role.CLIENT,
    {201: Receipt, 200: Receipt},
    body=RatingSchema,
    error_statuses=(409,),
    request_examples={
        "a rating": _EXAMPLE_RATING,
        "a choice, to be rated later": _EXAMPLE_CHOICE,
        "an event with a type and a context": _EXAMPLE_VIEW,
        "a price that overrides the catalogue's": _EXAMPLE_RATING
        | {"event_id": "order-3", "features": {"price": 9.5}},
    },
    response_example={"event_id": "order-1", "version": 1},
)
def post_rating(body: dict[str, Any]) -> Response:
    """Record a rating.

    Returns 201 once it is stored, 200 for a duplicate `event_id`, and 409 if the duplicate's content differs.
    """
    return build_json_response(*store_rating(get_service(), body))


def store_rating(service: Service, body: dict[str, Any]) -> tuple[Receipt, int]:
    """Store and count a validated rating, and return the response and its status."""
    rating = _build_rating_request(body)
    with _admit_explanations(service, [rating]):
        (outcome,) = record_ratings(service, [rating])
        if isinstance(outcome, InputError):
            raise outcome
        return _acknowledge_rating(service, rating, outcome), _get_status(outcome)


@blueprint.post("/v1/ratings/batch", endpoint="rate_many")
@api_endpoint(
    Role.CLIENT,
    {200: BatchResponse},
    body=BatchSchema,
    request_examples={
        "two events": {"ratings": [_EXAMPLE_RATING | {"event_id": "order-4"}, _EXAMPLE_CHOICE]}
    },
    response_example={
        "results": [{"status": 201, "event_id": f"order-{n}", "version": n} for n in (4, 2)],
        "refused": 0,
    },
)
def post_rating_batch(body: dict[str, Any]) -> Response:
    """Record a batch of ratings.

    The valid ratings are stored even if others are rejected, so check `refused` and each result's `status`.
    """
    service = get_service()
    entries = _parse_batch(body["ratings"])
    with _admit_explanations(service, [entry for entry in entries if isinstance(entry, RatingRequest)]):
        return build_json_response(_record_batch(service, entries))


@blueprint.patch(RATINGS_PATH)
@api_endpoint(
    Role.ADMIN,
    {200: Receipt},
    body=CorrectionSchema,
    error_statuses=(404,),
    request_examples={"change a rating to 4": {"user_id": "u1", "event_id": "order-1", "rating": 4}},
)
def correct_rating(body: dict[str, Any]) -> Response:
    """Correct one rating.

    The previous value is permanently overwritten.
    """
    return build_json_response(amend_rating(get_service(), **body))


@blueprint.delete(RATINGS_PATH)
@api_endpoint(Role.ADMIN, {200: Receipt}, query=EventSchema, error_statuses=(404,))
def delete_rating(query: dict[str, Any]) -> Response:
    """Delete one choice and its rating.

    Its `event_id` is kept as a tombstone, so that a late retry cannot restore the event.
    """
    return build_json_response(amend_rating(get_service(), **query, rating=None))


def _build_rating_request(body: dict[str, Any]) -> RatingRequest:
    if "rating" not in body and not body.get("event_type"):
        raise InputError("is required", "rating")
    body.setdefault("rating", None)
    item = ItemInput(**{name: body.pop(name) for name in ItemInput.__struct_fields__ if name in body})
    return RatingRequest(item=item, **body)


def _parse_batch_entry(content: Any) -> RatingRequest | InputError:
    try:
        return _build_rating_request(load_schema(RatingSchema, content))
    except InputError as error:
        return error


def _parse_batch(contents: list[Any]) -> list[RatingRequest | InputError]:
    is_large = len(contents) > _MAX_INLINE_BATCH_SIZE
    entries = run_in_thread(is_large, lambda: [_parse_batch_entry(content) for content in contents])
    explain_count = sum(isinstance(entry, RatingRequest) and bool(entry.explain) for entry in entries)
    if explain_count > limits.MAX_EXPLAINED_RATINGS:
        raise InputError(
            f"at most {limits.MAX_EXPLAINED_RATINGS} ratings in a batch may set `explain`, "
            f"got {explain_count}",
            "ratings",
        )
    return entries


def _admit_explanations(service: Service, ratings: Sequence[RatingRequest]) -> AbstractContextManager[None]:
    explained_user_ids = [rating.user_id for rating in ratings if rating.explain]
    if not explained_user_ids:
        return nullcontext()
    return admit_rating_explanations(
        service,
        explained_counts=Counter(explained_user_ids),
        new_event_counts=Counter(rating.user_id for rating in ratings),
    )


def _record_batch(service: Service, entries: list[RatingRequest | InputError]) -> BatchResponse:
    outcomes = iter(record_ratings(service, [entry for entry in entries if isinstance(entry, RatingRequest)]))
    results = []
    for index, entry in enumerate(entries):
        outcome = next(outcomes) if isinstance(entry, RatingRequest) else entry
        if isinstance(outcome, InputError):
            problem = build_problem(outcome.with_parent_field(f"ratings[{index}]"))
            results.append(BatchEntry(problem.status, error=problem))
        elif isinstance(entry, RatingRequest):
            receipt = _acknowledge_rating(service, entry, outcome)
            results.append(BatchEntry(_get_status(outcome), **asdict(receipt)))
    return BatchResponse(results, refused=sum(result.error is not None for result in results))


def _get_status(recorded: RecordedEvent) -> int:
    return 201 if recorded.created else 200


def _acknowledge_rating(service: Service, rating: RatingRequest, recorded: RecordedEvent) -> Receipt:
    """Update the metrics for a recorded event, and return its receipt."""
    metrics.count_rating(service.activity_buffer, rating.user_id, recorded)
    return build_receipt(service, rating, recorded)
