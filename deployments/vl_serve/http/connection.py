"""A client's HTTP connection: reading its body within the limits, noticing that it has left, and answering it."""

import asyncio
import contextlib
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from vl_serve.api.body import count_values, read_object, too_large
from vl_serve.api.encoding import to_json
from vl_serve.api.errors import ApiError
from vl_serve.api.parsing_turn import ParsingTurn, parsing_turn
from vl_serve.fleet.backend import OverloadedError
from vl_serve.fleet.byte_semaphore import ByteSemaphore
from vl_serve.fleet.fairness import has_room
from vl_serve.http.uploads import Upload, UploadRoom
from vl_serve.settings import Settings
from vl_serve.telemetry.metrics import IngressMetrics

_BODIES_AT_ONCE = 4  # times max_body_bytes: the bytes of all the bodies that are being parsed and prepared
_MOST_BODIES = 128  # of those; more would only take memory
_BYTES_A_KEPT_VALUE = 128  # of a parsed value, while its request's files are fetched
_BYTES_A_VALUE = 4096  # well above its memory: values are read under the GIL, so few such bodies may go at once
_SMALL_BYTES = 2**16  # a smaller body never waits for others
_SPOOLED_ROOMS = 4  # times max_held_media_bytes: the bodies that may wait on disk
_SPOOL_CHUNK = 2**20


class BodyReader:
    """Reads JSON bodies under max_body_bytes each, and under a budget of bytes that all of them share.

    Parsing a body and building its prompt takes several times its size, so bodies wait for that as plain bytes.
    `proxied` says that they come through Serve's proxy.
    """

    def __init__(self, settings: Settings, metrics: IngressMetrics, proxied: bool = False) -> None:
        self._settings, self._fleet, self._metrics, self._proxied = settings.service, settings.fleet, metrics, proxied
        self._parsing = ByteSemaphore(_BODIES_AT_ONCE * self._settings.max_body_bytes)
        limit = max(self._fleet.max_held_media_bytes, self._parsing.limit)
        self.room = UploadRoom(limit, lambda: metrics.held_media_bytes)
        self._spooled: Counter[str] = Counter()  # bytes, by tenant

    @contextlib.asynccontextmanager
    async def read(self, request: HttpRequest, upload: Upload | None = None) -> AsyncIterator[dict[str, Any]]:
        """The body counts against the budget until the block ends, or for as long as the caller keeps `upload`."""
        with contextlib.nullcontext(upload) if upload else self.room.open(request.user.tenant.name) as upload:
            data, values = await self._receive(request, upload), 0
            async with contextlib.AsyncExitStack() as turn:
                if len(data) >= _SMALL_BYTES:
                    with while_connected(request):
                        values, budget = await asyncio.to_thread(count_values, data), self._parsing.limit
                        weight = max(len(data), budget // _MOST_BODIES, min(_BYTES_A_VALUE * values, budget // 2))
                        await turn.enter_async_context(self._parsing.hold(upload.tenant, weight))
                body = await read_object(data, self._settings)
                del data

                async def charge_to_upload_room() -> None:
                    if self.room.fits(upload.tenant, _BYTES_A_KEPT_VALUE * values):
                        self.room.add(upload, _BYTES_A_KEPT_VALUE * values)
                        await turn.aclose()

                token = parsing_turn.set(ParsingTurn(upload.tenant, charge_to_upload_room))
                try:
                    yield body
                finally:
                    parsing_turn.reset(token)

    async def _receive(self, request: HttpRequest, upload: Upload) -> bytearray:
        length = request.headers.get("content-length", "")
        if (
            most := int(length) if length.isdecimal() else self._settings.max_body_bytes
        ) > self._settings.max_body_bytes:
            raise too_large(self._settings)
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "Send the body without a Content-Encoding.")
        data = bytearray()
        async with contextlib.aclosing(self._parts(request)) as parts:
            async for part in parts:
                data += part
                if len(data) < _SMALL_BYTES:
                    continue
                size, rest = len(data) - upload.held, max(most, len(data)) - upload.held
                if self.room.take(upload, size, rest):
                    continue
                if self._proxied:
                    await self._wait_on_disk(upload, parts, data)
                else:
                    await self._wait(upload, size, rest)  # and so does the client, whose bytes are not read
        self.room.finish(upload)
        return data

    async def _parts(self, request: HttpRequest) -> AsyncGenerator[bytes, None]:
        size = 0
        async with contextlib.aclosing(request.stream()) as parts:
            async for part in parts:
                if (size := size + len(part)) > self._settings.max_body_bytes:
                    raise too_large(self._settings)
                if part:
                    yield part

    async def _wait(self, upload: Upload, size: int, rest: int) -> None:
        own, total = self.room.waiting(upload.tenant)
        if not has_room(upload.tenant, own + 1, total + 1, self._fleet.max_waiting_requests):
            raise self._refusal("As many uploads wait for room as may (max_waiting_requests).")
        try:
            async with asyncio.timeout(self._fleet.max_queue_delay_s):
                await self.room.wait_and_take(upload, size, rest)
        except TimeoutError:
            raise self._refusal("The upload found no room in time (max_queue_delay_s).") from None

    async def _wait_on_disk(self, upload: Upload, parts: AsyncIterator[bytes], data: bytearray) -> None:
        """Adds the rest of a body to `data`. Serve's proxy takes all of it at once, and would keep it in memory."""
        size, spooled, tenant = 0, self._spooled, upload.tenant
        try:
            with tempfile.TemporaryFile() as file:
                async for part in parts:
                    size += len(part)
                    spooled[tenant] += len(part)
                    if not has_room(tenant, spooled[tenant], spooled.total(), _SPOOLED_ROOMS * self.room.limit):
                        raise self._refusal("The server holds as many uploads as it may (max_held_media_bytes).")
                    await asyncio.to_thread(file.write, part)
                rest = len(data) - upload.held + size
                await self._wait(upload, rest, rest)
                file.seek(0)
                while part := await asyncio.to_thread(file.read, _SPOOL_CHUNK):
                    data += part
        except OSError:
            raise self._refusal("The server has no disk space for a further upload to wait in.") from None
        finally:
            spooled[tenant] -= size

    def _refusal(self, message: str) -> OverloadedError:
        self._metrics.refusals += 1
        return OverloadedError(5, message)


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
