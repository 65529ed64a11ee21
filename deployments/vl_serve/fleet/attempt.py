"""One attempt to run a request on one replica: its buffered output, its timeout and its failure."""

import asyncio
from collections.abc import Callable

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
        self.failure: Exception | None = None
        self._timeout: asyncio.TimerHandle | None = None
        self._updates: dict[int, Update] = {}  # by choice
        self._waiter: asyncio.Future[None] | None = None

    @property
    def replica(self) -> str | None:
        """The one that accepted it."""
        return self.connection.replica if self.connection else None

    def add(self, update: Update) -> None:
        """Buffers an update, merged with any unread one of the same choice."""
        if self.record:  # now, since a client may never read it
            self.record.charge_output(len(update.token_ids))
        earlier = self._updates.setdefault(update.index, update)
        if earlier is not update:
            earlier.extend(update)
        self._wake()

    def fail(self, failure: Exception) -> None:
        """Only the first failure counts."""
        self.failure = self.failure or failure
        self._wake()

    def set_timeout(self, seconds: float, expire: Callable[["Attempt"], None]) -> None:
        """It replaces any earlier timeout."""
        self.clear_timeout()
        self._timeout = asyncio.get_running_loop().call_later(seconds, expire, self)

    def clear_timeout(self) -> None:
        if self._timeout:
            self._timeout.cancel()
            self._timeout = None

    async def read(self) -> list[Update]:
        """Waits for output and returns all of it. A failure is raised once the output before it has been read."""
        while not self._updates:
            if self.failure:
                raise self.failure
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        updates, self._updates = self._updates, {}
        return list(updates.values())

    def close(self) -> None:
        self.clear_timeout()
        self.request = self.failure = None  # a traceback would keep the request, files and all, until a full collection

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
