"""The interface through which the HTTP layer and batch jobs run requests, and its implementation for one engine."""

import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from vl_engine.errors import EngineDeadError, EngineError
from vl_engine.protocol.request import Request, SchedulingClass, Update
from vl_serve.fleet.replica.messages import ReplicaReport
from vl_serve.fleet.replica.meter import LoadMeter
from vl_serve.telemetry.metrics import exposition
from vl_serve.telemetry.requests import RequestRecord, Telemetry

if TYPE_CHECKING:
    from vl_engine.client.engine import EngineClient


class OverloadedError(EngineError):
    """Too much work is waiting: a 429."""

    code = "overloaded"

    def __init__(self, retry_after_s: int, reason: str = "The server has more work waiting than it accepts.") -> None:
        super().__init__(f"{reason} Try again in {retry_after_s} s.")
        self.retry_after_s = retry_after_s


class UnavailableError(EngineError):
    """No replica could answer: a 503."""


@dataclass(frozen=True)
class Health:
    status: Literal["ready", "idle", "starting", "unavailable"]  # idle is scaled to zero, and starting is leaving it
    replicas: int

    @property
    def ok(self) -> bool:
        """Whether a request would be served. A load balancer must go on sending them, or nothing would scale up."""
        return self.status != "unavailable"


class Backend(Protocol):
    """Runs requests: `ServeBackend` on a fleet of replicas, `LocalBackend` on one engine in this process."""

    telemetry: Telemetry

    @property
    def max_model_len(self) -> int | None:
        """The context that the engines took, or None until one has reported."""

    def admit(self, scheduling: SchedulingClass) -> None:
        """Raises OverloadedError if a request would be refused now. Call it before fetching its media."""

    def reading_files(self, tenant: str, uploaded: bool = False) -> contextlib.AbstractContextManager[None]:
        """Build a prompt in this block. It raises OverloadedError once there is no room for the prompt's files.

        Files that were `uploaded` have waited for their room as a body, and are never refused.
        """

    def stream(self, request: Request, record: RequestRecord | None = None) -> AsyncGenerator[list[Update], None]:
        """Yields the output since the last yield, as one update for each choice. Closing it aborts the request.

        The prompts that share a `record` are admitted or refused together.
        """

    async def health(self) -> Health: ...

    async def metrics(self) -> bytes:
        """Prometheus' text format."""

    async def close(self) -> None: ...


class LocalBackend:
    """Runs requests on one engine, and admits them all. The caller closes the engine."""

    def __init__(self, engine: "EngineClient", log_requests: bool = True) -> None:
        self._engine = engine
        self.telemetry = Telemetry("local", log_requests)

    @property
    def max_model_len(self) -> int | None:
        return self._engine.info.max_model_len

    def admit(self, scheduling: SchedulingClass) -> None:
        pass

    def reading_files(self, tenant: str, uploaded: bool = False) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    async def stream(self, request: Request, record: RequestRecord | None = None) -> AsyncGenerator[list[Update], None]:
        prompt_record = record.add_prompt(request) if record else None
        if prompt_record:
            prompt_record.placed("local")
        async with contextlib.aclosing(self._engine.generate(request)) as stream:
            async for updates in stream:
                if prompt_record:
                    prompt_record.charge_output(sum(len(update.token_ids) for update in updates))
                    prompt_record.observe(updates, time.monotonic())
                yield updates

    async def health(self) -> Health:
        return Health("ready", 1) if self._healthy() else Health("unavailable", 0)

    async def metrics(self) -> bytes:
        info, stats = self._engine.info, self._engine.stats
        load = LoadMeter(info.max_num_seqs).load(stats, time.time())
        report = ReplicaReport.of(info, stats, load, self._healthy())
        return exposition([self.telemetry.counts], {"local": report.metrics()})

    async def close(self) -> None:
        await self.telemetry.close()

    def _healthy(self) -> bool:
        try:
            self._engine.check_health()
        except EngineDeadError:
            return False
        return True
