"""The Starlette application: the routes, behind API keys, with every error in its API's shape."""

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from vl_serve.api import unknown_fields
from vl_serve.api.caller import Caller
from vl_serve.api.errors import CLIENT_LEFT, ApiError, as_api_error
from vl_serve.api.service import Service
from vl_serve.http import missing_routes
from vl_serve.http.access_log import AccessLogMiddleware, log_entry
from vl_serve.http.connection import BodyReader, bytes_response, json_response
from vl_serve.http.generation import GenerationEndpoint, StreamPacer
from vl_serve.http.keys import UNREAD_KEYS, ApiKeys, authorization_of
from vl_serve.http.local_access import KeylessPolicy
from vl_serve.http.request_id import HEADER as REQUEST_ID
from vl_serve.http.request_id import RequestIdMiddleware
from vl_serve.http.routes import ROUTES
from vl_serve.http.shutdown import OpenRequests
from vl_serve.settings import Settings

_HEALTH, _METRICS = "/health", "/metrics"


def http_app(service: Service, keys: ApiKeys, proxied: bool = False) -> Starlette:
    """`proxied` says that requests come through Serve's proxy."""
    settings = service.settings.service
    middleware = [Middleware(_ErrorMiddleware), Middleware(_KeyMiddleware, keys, service.settings)]
    if settings.root_path:
        middleware.insert(0, Middleware(_RootPathMiddleware, settings.root_path))
    if origins := settings.allowed_origins:
        exposed = ["retry-after", REQUEST_ID, unknown_fields.HEADER]
        cors = Middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)
        middleware.insert(0, cors)
    middleware.insert(0, Middleware(AccessLogMiddleware, service.backend.telemetry))
    if not proxied:
        middleware.insert(0, Middleware(RequestIdMiddleware))
    # A model's name may hold slashes.
    routes = [Route(path.replace("}", ":path}"), spec.endpoint, methods=[spec.method]) for path, spec in ROUTES.items()]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers={404: _no_route, 405: _wrong_method})
    app.router.redirect_slashes = False
    app.state.service, app.state.keys = service, keys
    app.state.bodies = BodyReader(service.settings, service.backend.telemetry.counts, proxied)
    app.state.pacer = StreamPacer(proxied)
    app.state.open_requests = OpenRequests()
    return app


class _ErrorMiddleware:
    """Answers any exception. A Starlette handler for `Exception` would raise it again, and so drop the connection."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            await bytes_response(b"", {}, CLIENT_LEFT)(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http":
                raise
            failure = as_api_error(error)
            log_entry(scope).fields.update(error=failure.code or type(error).__name__, param=failure.param)
            await _error_response(scope, failure)(scope, receive, send)


class _RootPathMiddleware:
    """Takes root_path off a request's path, unless the proxy in front has done so."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (path := _route_path(scope)) not in ROUTES:
            if path == self._prefix and not scope["path"].endswith("/"):  # the playground's links are relative
                return await RedirectResponse(f"{scope['path']}/")(scope, receive, send)
            if f"{path}/".startswith(f"{self._prefix}/"):
                scope = {**scope, "root_path": scope.get("root_path", "") + self._prefix}
        await self._app(scope, receive, send)


class _KeyMiddleware:
    """Asks for an API key on every path but the public routes', unknown paths included. An admin route that is
    on needs the admin key instead, and /metrics also takes the metrics key. A server without keys answers whom
    `KeylessPolicy` allows, and any health probe.

    It passes on the `Caller` as `request.user`, and the path as it was judged: without trailing slashes.
    """

    def __init__(self, app: ASGIApp, keys: ApiKeys, settings: Settings) -> None:
        self._app, self._keys = app, keys
        self._share_cache = settings.service.share_cache_between_keys
        self._admin_routes_on = bool(settings.fleet.allowed_lora_sources)
        self._keyless = KeylessPolicy(settings.service.allow_unauthenticated, settings.service.allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path, caller = _route_path(scope), Caller()
            route, authorization = ROUTES.get(path), authorization_of(Headers(scope=scope))
            entry = log_entry(scope)
            entry.polled = path in (_HEALTH, _METRICS)
            if route and route.admin and self._admin_routes_on:
                self._keys.check_admin(authorization)
            elif path == _METRICS and self._keys.accepts_metrics_key(authorization):
                pass
            elif not self._keys and path != _HEALTH:
                if self._keys.unread and not self._keyless.open:
                    raise ApiError(403, UNREAD_KEYS, code="api_key_unread")
                self._keyless.check(scope)
            elif not (route and route.public):
                caller = self._keys.caller(authorization)
            entry.fields["key_name"] = caller.tenant.name or None
            if route and scope["method"] == route.method:
                entry.recorded = isinstance(route.endpoint, GenerationEndpoint)
            user = caller._replace(cache_scope="") if self._share_cache else caller
            scope = {**scope, "path": scope.get("root_path", "") + path, "user": user}
        await self._app(scope, receive, send)


def _route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/") or "/"


def _error_response(scope: Scope, error: ApiError) -> Response:
    route = ROUTES.get(_route_path(scope))
    body = route.errors.body(error) if route else error.body()
    return json_response(body, error.status, error.headers)


async def _no_route(request: HttpRequest, _: Exception) -> Response:
    path = _route_path(request.scope)
    hint = "The base URL must end in /v1." if f"/v1{path}" in ROUTES else missing_routes.advice(path)
    return _error_response(
        request.scope, ApiError(404, f"There is no such route; GET /openapi.json lists them. {hint}".rstrip())
    )


async def _wrong_method(request: HttpRequest, _: Exception) -> Response:
    route = request.scope["route"]
    methods = sorted(route.methods)
    message = f"{route.path_format} takes {methods[0]}."
    return _error_response(request.scope, ApiError(405, message, headers={"allow": ", ".join(methods)}))
