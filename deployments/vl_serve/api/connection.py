"""A client's HTTP connection: reading its body within the limits, noticing that it has left, and answering it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from vl_serve.api.body import count_values, read_object, too_large
from vl_serve.api.encoding import to_json
from vl_serve.api.errors import ApiError
from vl_serve.routing.backend import OverloadedError
from vl_serve.routing.byte_semaphore import ByteSemaphore
from vl_serve.routing.fairness import has_room
from vl_serve.settings import Settings
from vl_serve.telemetry.metrics import IngressMetrics

_BODIES_AT_ONCE = 4  # times max_body_bytes: the bytes of all the bodies that are being parsed and prepared
_MOST_BODIES = 128  # of those; more would only take memory
_BYTES_A_VALUE = 1024  # a parsed value is copied several times before its request is ready
_SMALL_BYTES = 2**16  # a smaller body never waits for others


class BodyReader:
    """Reads JSON bodies under max_body_bytes each, and under a budget of bytes that all of them share.

    Parsing a body and building its prompt takes several times its size, so bodies wait for that as plain bytes.
    """

    def __init__(self, settings: Settings, metrics: IngressMetrics) -> None:
        self._settings, self._metrics = settings.service, metrics
        self._max_held_bytes = settings.fleet.max_held_media_bytes
        self._held_bytes: Counter[str] = Counter()  # by tenant
        self._parsing = ByteSemaphore(_BODIES_AT_ONCE * self._settings.max_body_bytes)

    @contextlib.asynccontextmanager
    async def read(self, request: HttpRequest) -> AsyncIterator[dict[str, Any]]:
        """The body counts against the budget until the block ends."""
        limit = self._settings.max_body_bytes
        if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > limit:
            raise too_large(self._settings)
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "Send the body without a Content-Encoding.")
        data, size, held, tenant = bytearray(), 0, self._held_bytes, request.user.tenant.name
        try:
            async with contextlib.aclosing(request.stream()) as parts:
                async for part in parts:
                    size += len(part)
                    held[tenant] += len(part)
                    if size > limit:
                        raise too_large(self._settings)
                    if part and not has_room(tenant, held[tenant], held.total(), self._budget()):
                        self._metrics.refusals += 1
                        raise OverloadedError(1, "The server holds as many uploads as it may (max_held_media_bytes).")
                    data += part
            async with contextlib.AsyncExitStack() as turn:
                if size >= _SMALL_BYTES:
                    with while_connected(request):
                        values_bytes = _BYTES_A_VALUE * await asyncio.to_thread(count_values, data)
                        budget = self._parsing.limit
                        weight = max(size, budget // _MOST_BODIES, min(values_bytes, budget // 2))
                        await turn.enter_async_context(self._parsing.hold(tenant, weight))
                body = await read_object(data, self._settings)
                del data
                yield body
        finally:
            held[tenant] -= size

    def _budget(self) -> int:
        """The room that open requests' files leave, and always enough for text to get through."""
        return max(self._max_held_bytes - self._metrics.held_media_bytes, self._parsing.limit)


@contextlib.contextmanager
def while_connected(request: HttpRequest) -> Iterator[None]:
    """Cancels the block and raises ClientDisconnect if the client leaves. The body must have been read."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if watcher.done() and not task.uncancel():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


def bytes_response(data: bytes, headers: Mapping[str, str], status: int = 200) -> Response:
    return Response(data, status, {**headers, "x-content-type-options": "nosniff"})


def json_response(payload: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return bytes_response(to_json(payload).encode(), {"content-type": "application/json", **(headers or {})}, status)


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers)
