"""A log line for each request that has no `RequestRecord`: those that do not generate, and those refused before."""

import time
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vl_serve.api.errors import CLIENT_LEFT
from vl_serve.http.request_id import HEADER as REQUEST_ID
from vl_serve.telemetry.requests import Telemetry

_SCOPE_KEY = "vl_serve.log_entry"


@dataclass
class LogEntry:
    """What the layers that handle a request add to its line."""

    fields: dict[str, Any] = field(default_factory=dict)
    recorded: bool = False  # its `RequestRecord` writes the line
    polled: bool = False  # it is a probe or a scrape, and is logged only if it is refused


def log_entry(scope: Scope) -> LogEntry:
    return scope[_SCOPE_KEY]


class AccessLogMiddleware:
    """The line has no query string and no header but the request's id, since either may hold a key."""

    def __init__(self, app: ASGIApp, telemetry: Telemetry) -> None:
        self._app, self._telemetry = app, telemetry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry, status, began = LogEntry(), CLIENT_LEFT, time.monotonic()

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app({**scope, _SCOPE_KEY: entry}, receive, send_and_note)
        finally:
            if not entry.recorded and (not entry.polled or 400 <= status < CLIENT_LEFT):
                request = {
                    "request_id": Headers(scope=scope).get(REQUEST_ID),
                    "method": scope["method"],
                    "path": scope["path"],
                    "client": (scope.get("client") or [None])[0],
                    "status": status,
                }
                self._telemetry.log({**request, **entry.fields, "duration_s": round(time.monotonic() - began, 4)})
