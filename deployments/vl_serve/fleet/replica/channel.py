"""The token connection: a TCP stream on which a replica sends one ingress the output of all its requests.

A message on a Serve stream costs about a millisecond of CPU, which is more than a GPU spends on a token. So Serve only
delivers each request and counts it until it ends, and the tokens come back here, a whole step's in one frame. The
other way go aborts, and the media files that the engine asks for.

The ingress listens. A replica connects and sends the secret that came with the request; nothing is unpickled before
that. The rest is frames: `PROTOCOL`, a length, and a pickled list of (attempt id, message). Each end sends an empty
one every second, since TCP takes minutes to notice a node that has vanished, and never notices a frozen process.
"""

import asyncio
import contextlib
import enum
import hmac
import logging
import pickle
import secrets
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol, Self

from vl_engine.protocol.messages import MediaFile
from vl_serve.fleet.replica.messages import NO_ATTEMPT, PROTOCOL, ListenerAddress, ReplicaMessage

logger = logging.getLogger("ray.serve")

HEARTBEAT_S = 1.0
# Silence is counted in the listener's own heartbeats, so that a pause of its own is not taken for the other end's.
SILENT_BEATS = 5  # an ingress then moves a replica's streams
_INGRESS_GONE_BEATS = 10  # a replica then drops an ingress's requests
_REPLICA_GONE_BEATS = 120
_SECRET_BYTES = 32
_CONNECT_TIMEOUT_S = 10.0
_HEADER = struct.Struct("!IQ")
_READ_BYTES = 2**20


class ConnectionEvent(enum.Enum):
    SILENT = "it has stopped answering"  # repeated while that lasts
    HEARD = "it answers again"  # also the first event of every connection
    CLOSED = "its token connection has closed"


class ReplicaConnection(Protocol):
    """What an ingress can do with a token connection."""

    replica: str

    def abort(self, attempt_id: int) -> None: ...

    def send_file(self, file: MediaFile) -> None: ...


def _frame(messages: list[tuple[int, Any]]) -> list[bytes | memoryview]:
    """In parts. A pickler hands large `bytes` and arrays to `write` as they are, and a copy would stall streams."""
    written: list[bytes | pickle.PickleBuffer] = []
    pickle.dump(messages, SimpleNamespace(write=written.append), pickle.HIGHEST_PROTOCOL)
    parts = [part.raw() if isinstance(part, pickle.PickleBuffer) else part for part in written]
    return [_HEADER.pack(PROTOCOL, sum(map(len, parts))), *parts]


class _FrameStream:
    """One end of a connection. What is posted within one turn of the event loop leaves as one frame."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._outbox: list[tuple[int, Any]] = []
        self._silent_beats = 0

    def post(self, attempt_id: int, message: Any) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append((attempt_id, message))

    def close(self) -> None:
        self._writer.transport.abort()  # `close` would wait for a frozen peer to take what is buffered

    async def _run(self, receive: Callable[[int, Any], None]) -> None:
        """Reads and beats until the connection ends."""
        beating = asyncio.create_task(self._send_heartbeats())
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                while True:
                    await self._read_frame(receive)
        finally:
            beating.cancel()
            self.close()

    async def _read_frame(self, receive: Callable[[int, Any], None]) -> None:
        protocol, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
        if protocol != PROTOCOL:
            logger.warning("A token connection was closed, because its other end runs another release of vl-serve.")
            raise ConnectionError
        frame = bytearray()
        while len(frame) < size:  # in parts, so that a large file on a slow link does not look like silence
            frame += await self._reader.readexactly(min(size - len(frame), _READ_BYTES))
            self._on_heard()
        for attempt_id, message in pickle.loads(frame):
            receive(attempt_id, message)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._write([])
            self._on_silence(self._silent_beats)
            self._silent_beats += 1

    def _on_heard(self) -> None:
        self._silent_beats = 0

    def _on_silence(self, beats: int) -> None:
        if beats >= _INGRESS_GONE_BEATS:
            self.close()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, []
        self._write(outbox)

    def _write(self, messages: list[tuple[int, Any]]) -> None:
        self._write_frame(_frame(messages))

    def _write_frame(self, parts: list[bytes | memoryview]) -> None:
        if not self._writer.is_closing():
            self._writer.writelines(parts)


class TokenSender(_FrameStream):
    """A replica's end."""

    @classmethod
    async def connect(cls, address: ListenerAddress, replica: str) -> Self:
        opening = asyncio.open_connection(address.host, address.port, limit=_READ_BYTES)
        reader, writer = await asyncio.wait_for(opening, _CONNECT_TIMEOUT_S)
        writer.write(address.secret)
        sender = cls(reader, writer)
        sender._write([(NO_ATTEMPT, replica)])
        return sender

    async def listen(self, abort: Callable[[int], None], take_file: Callable[[MediaFile], None]) -> None:
        """Passes on what the ingress sends, and returns when the connection has ended or the ingress is silent."""
        await self._run(lambda attempt_id, file: take_file(file) if file else abort(attempt_id))


Receive = Callable[[int, ReplicaMessage | ConnectionEvent, ReplicaConnection], None]


class _TokenReceiver(_FrameStream):
    """An ingress's end. It is the `ReplicaConnection`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, receive: Receive) -> None:
        super().__init__(reader, writer)
        self.replica = ""  # its first message
        self._receive = receive
        self._files: asyncio.Queue[MediaFile] = asyncio.Queue()

    def abort(self, attempt_id: int) -> None:
        self.post(attempt_id, None)

    def send_file(self, file: MediaFile) -> None:
        self._files.put_nowait(file)

    async def serve(self) -> None:
        sending = asyncio.create_task(self._send_files())
        try:
            await self._run(self._on_message)
        finally:
            sending.cancel()
            self._report(ConnectionEvent.CLOSED)

    async def _send_files(self) -> None:
        """One at a time, so that the socket's buffer holds only one. Pickling may read the file from disk."""
        try:
            while True:
                self._write_frame(await asyncio.to_thread(_frame, [(NO_ATTEMPT, await self._files.get())]))
                await self._writer.drain()
        except ConnectionError:
            pass  # the reader reports a replica that has gone
        except Exception:
            logger.exception("A token connection was closed, because a media file could not be sent on it.")
            self.close()  # so that its requests fail over, and none waits for a file that will never come

    def _on_message(self, attempt_id: int, message: Any) -> None:
        if self.replica:
            self._receive(attempt_id, message, self)
        else:
            self.replica = message
            self._report(ConnectionEvent.HEARD)

    def _on_heard(self) -> None:
        if self._silent_beats > SILENT_BEATS:
            self._report(ConnectionEvent.HEARD)
        self._silent_beats = 0

    def _on_silence(self, beats: int) -> None:
        if beats >= _REPLICA_GONE_BEATS:
            self.close()
        elif beats and not beats % SILENT_BEATS:
            self._report(ConnectionEvent.SILENT)

    def _report(self, event: ConnectionEvent) -> None:
        if self.replica:
            self._receive(NO_ATTEMPT, event, self)


class TokenListener:
    """Accepts an ingress's token connections. `receive` is called with an attempt id, a message and its connection."""

    address: ListenerAddress

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._connections: set[_TokenReceiver] = set()

    async def start(self, host: str) -> None:
        self._server = await asyncio.start_server(self._serve, host, 0)
        self.address = ListenerAddress(
            host, self._server.sockets[0].getsockname()[1], secrets.token_bytes(_SECRET_BYTES)
        )

    def close(self) -> None:
        self._server.close()
        for connection in self._connections:
            connection.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _TokenReceiver(reader, writer, self._receive)
        self._connections.add(connection)
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                secret = await asyncio.wait_for(reader.readexactly(_SECRET_BYTES), _CONNECT_TIMEOUT_S)
                if hmac.compare_digest(secret, self.address.secret):
                    await connection.serve()
        finally:
            self._connections.discard(connection)
            connection.close()
