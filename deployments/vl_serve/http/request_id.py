"""The header X-Request-Id, by which a caller finds its request in the log."""

import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADER = "x-request-id"


class RequestIdMiddleware:
    """Gives an id to a request that has none, and echoes it in the response. Serve's proxy does both by itself."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        name = HEADER.encode()
        header = next((pair for pair in scope["headers"] if pair[0] == name and pair[1]), None)
        if header is None:
            header = name, str(uuid.uuid4()).encode()
            scope = {**scope, "headers": [header, *scope["headers"]]}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], header]}
            await send(message)

        await self._app(scope, receive, send_with_id)
