"""Runs a request to any API that generates, and answers it whole or as server-sent events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from vl_serve.api import unknown_fields
from vl_serve.api.errors import as_api_error
from vl_serve.api.formatter import Formatter
from vl_serve.api.service import RequestContext, Service
from vl_serve.http.connection import while_connected
from vl_serve.http.writer import ResponseWriter


def proxy_pause_s(streams: int) -> float:
    """How long a stream gathers tokens after a write, each of which costs half a millisecond through Serve's proxy."""
    return min(streams * 0.002, 0.1) if streams > 8 else 0.0


class StreamPacer:
    """Counts an application's open streams. Behind Serve's proxy, the more there are the less often each writes."""

    def __init__(self, proxied: bool) -> None:
        self._proxied, self._streams = proxied, 0

    @contextlib.contextmanager
    def open_stream(self) -> Iterator[None]:
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def pause_s(self) -> float:
        return proxy_pause_s(self._streams) if self._proxied else 0.0


@dataclass(frozen=True)
class GenerationEndpoint:
    """The ASGI endpoint of one API.

    It does not return a StreamingResponse, which sends its headers at once. Here they wait for the first token, so
    that a failure before it has a status.
    """

    operation: str  # as telemetry names it
    id_prefix: str
    # Parses a body and prepares its generation. Nothing reaches an engine until that is run.
    accept: Callable[[Service, RequestContext, Mapping[str, Any]], Awaitable[Formatter]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, writer = HttpRequest(scope, receive), None
        state = request.app.state
        service: Service = state.service
        try:
            with (
                service.request_context(self.operation, self.id_prefix, request.headers, request.user) as context,
                state.open_requests.track(),
                state.bodies.room.open(request.user.tenant.name) as upload,
            ):
                async with state.bodies.read(request, upload) as body:
                    with while_connected(request):
                        formatter = await self.accept(service, service.admit(context, body), body)
                del body  # its base64 would otherwise live as long as the stream
                state.bodies.room.keep_files(
                    upload, sum(each.prompt.file_bytes for each in formatter.generation.requests)
                )
                writer = ResponseWriter(send, formatter.streamed, unknown_fields.headers(formatter.ignored_fields))
                with while_connected(request):
                    if formatter.streamed:
                        await _stream(formatter, writer, state.pacer)
                    else:
                        await writer.write(formatter.answer(await formatter.generation.collect()))
        except Exception as error:
            if not writer or not writer.started:
                raise
            if not isinstance(error, ClientDisconnect):
                failure = as_api_error(error)
                if writer.interrupted:
                    return  # the server then drops the connection, so the client cannot take the part for the whole
                await writer.write(formatter.stream_error(failure))
        # The last bytes follow the request's record, since a client may hang up the moment that it has them.
        await writer.close()


async def _stream(formatter: Formatter, writer: ResponseWriter, pacer: StreamPacer) -> None:
    """Sends all of a stream but its last block.

    A slow client blocks the write, and the tokens that arrive meanwhile go out as one chunk.
    """
    generation = formatter.generation
    with pacer.open_stream():
        async with contextlib.aclosing(generation.events()) as batches:
            async for events in batches:
                await writer.write(formatter.stream(events))
                if generation.unfinished and await writer.flush() and (pause_s := pacer.pause_s()):
                    await asyncio.sleep(pause_s)
    await writer.write(formatter.stream_end())
