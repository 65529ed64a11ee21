"""Sends a response in blocks, and lets the event loop's other tasks run between them."""

import asyncio
from collections.abc import Iterable, Mapping

from starlette.types import Send

BLOCK_BYTES = 2**16  # about a millisecond of encoding logprobs

_JSON_HEADERS = {"content-type": "application/json", "x-content-type-options": "nosniff"}
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold tokens back
}


class ResponseWriter:
    """Writes a 200 with ASCII JSON, or with server-sent events. Its headers go out with the first block.

    A client that does not read blocks the write, so no more is encoded than the connection can take.
    """

    def __init__(self, send: Send, streamed: bool, headers: Mapping[str, str]) -> None:
        self.started = False
        self.interrupted = False  # a write was cut off, perhaps within an event, so nothing can follow it
        self._send, self._streamed = send, streamed
        self._headers = {**(_STREAM_HEADERS if streamed else _JSON_HEADERS), **headers}
        self._pieces: list[str] = []
        self._size = 0

    async def write(self, pieces: Iterable[str]) -> None:
        """Sends each block that fills. The last piece always waits for `flush` or `close`."""
        self.interrupted = True
        for piece in pieces:
            if self._size >= BLOCK_BYTES:
                await self._send_block(more=True)
                await asyncio.sleep(0)
            self._pieces.append(piece)
            self._size += len(piece)
        self.interrupted = False

    async def flush(self) -> bool:
        """Returns False if there was nothing to send."""
        if not self._size:
            return False
        self.interrupted = True
        await self._send_block(more=True)
        self.interrupted = False
        return True

    async def close(self) -> None:
        if not self.started and not self._streamed:
            self._headers["content-length"] = str(self._size)
        await self._send_block(more=False)

    async def _send_block(self, more: bool) -> None:
        block, self._pieces, self._size = "".join(self._pieces).encode("ascii"), [], 0
        if not self.started:
            self.started = True
            headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": block, "more_body": more})
