"""`/v1/rank`."""

from typing import Any

from flask import Blueprint, Response

from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.service import Service
from explorank.service.responses import Ranking
from explorank.service.web import metrics
from explorank.service.web.auth import Role
from explorank.service.web.endpoints import api_endpoint, build_json_response, get_service
from explorank.service.web.schemas import RankSchema

RANK_PATH = "/v1/rank"

blueprint = Blueprint("rankings", __name__)

_EXAMPLE_INLINE_ITEMS = [
    {"item_id": "pho-house", "features": {"price": 11, "minutes": 25, "stars": 4.5, "reviews": 80}},
    {"item_id": "steak-room", "features": {"price": 32, "minutes": 45, "stars": 4.7, "reviews": 410}},
]


@blueprint.post(RANK_PATH, endpoint="rank")
@api_endpoint(
    Role.CLIENT,
    {200: Ranking},
    body=RankSchema,
    request_examples={
        "the top ten of a market": {"user_id": "u1", "market": "leeds", "top_k": 10},
        "given candidates, with explanations": {
            "user_id": "u1",
            "candidates": ["noodle-bar", "taqueria"],
            "explain": True,
        },
        "inline items": {"user_id": "u1", "candidates": _EXAMPLE_INLINE_ITEMS},
        "a varied slate, with one position for exploration": {
            "user_id": "u1",
            "market": "leeds",
            "top_k": 10,
            "max_per_category": 3,
            "explore_slots": 1,
        },
        "one sampled item, logged": {
            "user_id": "u1",
            "market": "leeds",
            "policy": "softmax",
            "top_k": 1,
            "log": True,
        },
    },
    response_example={
        "options": [
            {
                "item_id": "noodle-bar",
                "mean": 4.0,
                "sd": 0.5,
                "score": 4.5,
                "probability": 0.79,
                "tried": True,
            }
        ],
        "explore_probability": 0.21,
        "version": 1,
        "model": {"name": "gp-ucb", "version": 2, "fitted": False},
        "ratings_used": 1,
        "history_truncated": False,
    },
)
def post_rank(body: dict[str, Any]) -> Response:
    """Rank candidates for a user.

    Nothing is stored unless `log` is true.
    """
    return build_json_response(*compute_ranking(get_service(), body))


def compute_ranking(service: Service, body: dict[str, Any]) -> tuple[Ranking, int]:
    """Rank and count a validated request, and return the response and its status."""
    request = RankRequest(**{name: value for name, value in body.items() if value is not None})
    ranking = rank_candidates(service, request)
    metrics.count_ranking(ranking.model.name)
    service.activity_buffer.count_request("rankings", request.user_id)
    return ranking, 200
