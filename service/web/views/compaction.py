"""`/v1/compaction`."""

from typing import Any

from flask import Blueprint, Response

from explorank.service.compaction.requests import request_compaction
from explorank.service.responses import Compaction
from explorank.service.web.auth import Role
from explorank.service.web.endpoints import api_endpoint, build_json_response, get_service
from explorank.service.web.schemas import CompactionRequestSchema

blueprint = Blueprint("compaction", __name__)


@blueprint.post("/v1/compaction")
@api_endpoint(
    Role.ADMIN,
    {200: Compaction},
    body=CompactionRequestSchema,
    request_examples={"every unused version": {"older_than_seconds": 0}},
)
def compact_store(body: dict[str, Any]) -> Response:
    """Remove unused item and model versions.

    A version stays if it is current, if a rating or a stored decision refers to it, or if it is a recent
    rollback target. The response is sent when the compaction has finished. One also runs every day.
    """
    return build_json_response(request_compaction(get_service(), body.get("older_than_seconds")))
