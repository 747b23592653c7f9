"""The Flask app factory, its request hooks, and the fast path for rankings and ratings."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec
from flask import Flask, Response, g, request
from flask_swagger_ui import get_swaggerui_blueprint
from marshmallow import Schema

from explorank.service.engine.service import Service
from explorank.service.errors import UnavailableError
from explorank.service.web import console, logs, metrics
from explorank.service.web.auth import Authorizer, Role
from explorank.service.web.endpoints import SERVICE_EXTENSION, build_json_response, get_endpoint_spec
from explorank.service.web.openapi import build_document
from explorank.service.web.parsing import parse_body
from explorank.service.web.problems import PROBLEM_MEDIA_TYPE, build_problem, get_error_headers
from explorank.service.web.views import create_api_app, format_openapi_path
from explorank.service.web.views.rankings import RANK_PATH, compute_ranking
from explorank.service.web.views.ratings import RATINGS_PATH, store_rating

type _Handler = Callable[[Service, dict[str, Any]], tuple[object, int]]

_FAST_HANDLERS: dict[str, _Handler] = {RANK_PATH: compute_ranking, RATINGS_PATH: store_rating}
_STATUS_LINES = {200: "200 OK", 201: "201 CREATED"}
_KNOWN_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_VIEWPORT_TAG = b'<meta name="viewport" content="width=device-width, initial-scale=1">'
_SWAGGER_UI_CONFIG = {
    "app_name": "explorank",
    "layout": "BaseLayout",
    "validatorUrl": None,  # by default, Swagger UI sends the document to an external validator
    "oauth2RedirectUrl": None,
}


def create_app(service: Service, authorizer: Authorizer | None = None) -> Flask:
    """Create the app. By default, `authorizer` has the keys in `service.settings`."""
    authorizer = authorizer or Authorizer(service.settings)
    app = create_api_app()
    app.extensions[SERVICE_EXTENSION] = service
    app.add_url_rule("/openapi.json", "openapi", lambda: build_json_response(build_document()))
    docs_blueprint = get_swaggerui_blueprint("/docs", "/openapi.json", _SWAGGER_UI_CONFIG)
    docs_blueprint.after_request(_add_viewport)
    app.register_blueprint(docs_blueprint)
    app.register_blueprint(console.blueprint)

    @app.before_request
    def authorize_request() -> None:
        g.start_time = perf_counter()
        spec = get_endpoint_spec(app.view_functions.get(request.endpoint or ""))
        if spec and request.url_rule and request.method != "OPTIONS":
            g.route = format_openapi_path(request.url_rule.rule)
            authorizer.require_role(request.environ, spec.role)

    @app.errorhandler(Exception)
    def handle_error(error: Exception) -> Response:
        g.error = error
        return _build_error_response(error)

    @app.after_request
    def finish_request(response: Response) -> Response:
        if "route" in g or "error" in g:  # the static pages are not counted or logged
            response.headers["X-Request-ID"] = _record_request(
                service,
                request.environ,
                route=g.get("route", "other"),
                status=response.status_code,
                start_time=g.start_time,
                error=g.get("error"),
            )
        return response

    app.wsgi_app = FastPath(app, service, authorizer)  # type: ignore[method-assign]
    return app


class FastPath:
    """WSGI middleware that serves a ranking or a rating without Flask's routing, contexts and responses.

    Those add about 50% to the CPU time of either. This calls the same functions as the views and the hooks.
    """

    def __init__(self, app: Flask, service: Service, authorizer: Authorizer) -> None:
        self.wsgi_app: WSGIApplication = app.wsgi_app
        self._service = service
        self._authorizer = authorizer
        routes = app.url_map.bind("")
        self._endpoints: dict[str, tuple[Role, type[Schema], _Handler]] = {}
        for path, handler in _FAST_HANDLERS.items():
            spec = get_endpoint_spec(app.view_functions[routes.match(path, "POST")[0]])
            assert spec is not None
            assert spec.body is not None
            self._endpoints[path] = spec.role, spec.body, handler

    def has_route(self, method: str, path: str) -> bool:
        """Return whether such a request bypasses Flask."""
        return method == "POST" and path in self._endpoints

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Serve a request to `_FAST_HANDLERS`, or pass any other to Flask."""
        route = environ["PATH_INFO"]
        if not self.has_route(environ["REQUEST_METHOD"], route):
            return self.wsgi_app(environ, start_response)
        start_time = perf_counter()
        role, schema, handler = self._endpoints[route]
        try:
            self._authorizer.require_role(environ, role)
            with parse_body(environ, schema) as body:
                result, status = handler(self._service, body)
                content = msgspec.json.encode(result)
        except Exception as error:
            response = _build_error_response(error)
            response.headers["X-Request-ID"] = _record_request(
                self._service,
                environ,
                route=route,
                status=response.status_code,
                start_time=start_time,
                error=error,
            )
            return response(environ, start_response)
        request_id = _record_request(
            self._service, environ, route=route, status=status, start_time=start_time
        )
        headers = [
            ("Content-Type", "application/json"),
            ("Content-Length", str(len(content))),
            ("X-Request-ID", request_id),
        ]
        start_response(_STATUS_LINES[status], headers)
        return [content]


def _add_viewport(response: Response) -> Response:
    """Make Swagger UI's page as wide as the screen. Its template has no viewport, and no option for one."""
    if response.mimetype == "text/html" and not response.direct_passthrough:
        response.data = response.data.replace(b"</head>", _VIEWPORT_TAG + b"</head>")
    return response


def _build_error_response(error: Exception) -> Response:
    problem = build_problem(error)
    # The frames hold the parsed body in a reference cycle, which would keep it until garbage collection.
    error.__traceback__ = None
    error.__context__ = None
    headers = get_error_headers(error, problem.status)
    return Response(msgspec.json.encode(problem), problem.status, headers, content_type=PROBLEM_MEDIA_TYPE)


def _record_request(
    service: Service,
    environ: WSGIEnvironment,
    *,
    route: str,
    status: int,
    start_time: float,
    error: Exception | None = None,
) -> str:
    """Update the metrics and the access log for a finished request, and return its request id."""
    seconds = perf_counter() - start_time
    request_id = logs.resolve_request_id(environ.get("HTTP_X_REQUEST_ID"))
    method = environ["REQUEST_METHOD"] if environ["REQUEST_METHOD"] in _KNOWN_METHODS else "other"
    metrics.observe_request(method=method, route=route, status=status, seconds=seconds)
    if status >= 500:
        service.activity_buffer.count_request("errors")
    elif status == 200 and route == RANK_PATH:
        service.activity_buffer.observe_latency(seconds)
    if service.settings.access_log or status >= 500:
        cause = {"cause": str(error)} if isinstance(error, UnavailableError) else {}
        logs.write_access_log(
            status, request_id=request_id, method=method, route=route, ms=round(seconds * 1e3, 2), **cause
        )
    return request_id
