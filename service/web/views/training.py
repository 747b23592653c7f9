"""`/v1/training`."""

from typing import Any

from flask import Blueprint, Response

from explorank.service.engine.training import get_training_status, request_training
from explorank.service.responses import TrainingStatus
from explorank.service.web.auth import Role
from explorank.service.web.endpoints import api_endpoint, build_json_response, get_service
from explorank.service.web.schemas import TrainingRequestSchema

blueprint = Blueprint("training", __name__)


@blueprint.get("/v1/training")
@api_endpoint(Role.ADMIN, {200: TrainingStatus})
def get_training() -> Response:
    """Get the trainer's state and its recent runs."""
    return build_json_response(get_training_status(get_service()))


@blueprint.post("/v1/training")
@api_endpoint(
    Role.ADMIN,
    {202: TrainingStatus},
    body=TrainingRequestSchema,
    error_statuses=(409,),
    request_examples={"start a run": {}},
)
def start_training(_: dict[str, Any]) -> Response:
    """Start a training run of the model `auto`.

    The response does not wait for the run: `state` is `running` until it has finished. If a run is in
    progress, one more follows it. Returns 409 if training is disabled.
    """
    return build_json_response(request_training(get_service()), 202)
