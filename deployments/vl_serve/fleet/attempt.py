"""One attempt to run a request on one replica: its buffered output, its timeout and its failure."""

import asyncio
from collections.abc import Callable

from vl_engine.client.unread import UnreadUpdates
from vl_engine.protocol.request import Request, Update
from vl_serve.fleet.replica.channel import ReplicaConnection
from vl_serve.fleet.replica.messages import EngineLost
from vl_serve.telemetry.requests import PromptRecord


class ReplicaLostError(Exception):
    """An attempt failed because of its replica, so another replica may succeed."""


class Attempt:
    """The dispatcher writes to it as messages arrive, and the request's stream reads from it."""

    def __init__(self, id: int, request: Request, record: PromptRecord | None, timeout_s: float, now: float) -> None:
        self.id, self.record = id, record
        self.request: Request | None = request  # with its files
        self.timeout_s, self.deadline = timeout_s, now + timeout_s  # for a replica to accept it
        self.had_turn = False  # it has been sent to a replica
        self.booked: str | None = None  # the replica that it was last sent to
        self.connection: ReplicaConnection | None = None  # of the replica that accepted it
        self.accepted_at = 0.0
        self.drained = False  # that replica was left for a planned shutdown or a hang, not lost to a crash
        self.passed_on = False  # that replica could not get its adapter
        self.engine_lost: EngineLost | None = None
        self._timeout: asyncio.TimerHandle | None = None
        self._unread = UnreadUpdates()

    @property
    def failure(self) -> Exception | None:
        return self._unread.failure

    @property
    def replica(self) -> str | None:
        """The one that accepted it."""
        return self.connection.replica if self.connection else None

    def add(self, update: Update) -> None:
        """Buffers an update, merged with any unread one of the same choice."""
        if self.record:  # now, since a client may never read it
            self.record.charge_output(len(update.token_ids))
        self._unread.add(update)

    def fail(self, failure: Exception) -> None:
        self._unread.add(failure)

    def set_timeout(self, seconds: float, expire: Callable[["Attempt"], None]) -> None:
        """It replaces any earlier timeout."""
        self.clear_timeout()
        self._timeout = asyncio.get_running_loop().call_later(seconds, expire, self)

    def clear_timeout(self) -> None:
        if self._timeout:
            self._timeout.cancel()
            self._timeout = None

    async def read(self) -> list[Update]:
        return await self._unread.read()

    def close(self) -> None:
        self.clear_timeout()
        # A traceback would keep the request, files and all, until a full collection.
        self.request = self._unread.failure = None
