"""The console at `/`: static files that contain no data and call the API like any other client."""

from pathlib import Path

from flask import Blueprint, Response

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)

blueprint = Blueprint(
    "console",
    __name__,
    root_path=str(Path(__file__).parent),
    static_folder="static",
    static_url_path="/console",
)


@blueprint.get("/")
def get_console_page() -> Response:
    """Return the console's single page."""
    return blueprint.send_static_file("index.html")


@blueprint.after_request
def _add_security_headers(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response
