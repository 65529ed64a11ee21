"""The `Backend` of an ingress replica: a dispatcher, wired to Serve's handle, router, status and other ingresses."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from typing import Any, Self

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import ReplicaContext
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from vl_engine.protocol.request import Request, SchedulingClass, Update
from vl_engine.protocol.stats import EngineInfo
from vl_serve import ray_internals
from vl_serve.fleet.backend import Health, UnavailableError
from vl_serve.fleet.dispatcher import Dispatcher
from vl_serve.fleet.replica.channel import TokenListener
from vl_serve.fleet.replica.cost import RequestProfile
from vl_serve.fleet.replica.messages import ReplicaRequest
from vl_serve.fleet.settings import FleetSettings
from vl_serve.fleet.state import FleetState
from vl_serve.telemetry.metrics import IngressMetrics, exposition
from vl_serve.telemetry.requests import RequestRecord, Telemetry

logger = logging.getLogger("ray.serve")

_QUERY_TIMEOUT_S = 3.0  # for Serve's status, and for the other ingresses' metrics


class ServeBackend:
    """Also its dispatcher's `ReplicaTransport`. Make it with `start`, on the event loop that will use it."""

    def __init__(self, engine: DeploymentHandle, settings: FleetSettings, checkpoint: str | None) -> None:
        ray_internals.route_on_current_loop(engine)
        self._engine = engine.options(method_name="generate", stream=True)
        try:
            self._context: ReplicaContext | None = serve.get_replica_context()
        except RayServeException:  # in a driver
            self._context = None
        self.telemetry = Telemetry(self._context.replica_id.unique_id if self._context else "driver")
        self._fleet = FleetState(checkpoint=checkpoint)
        self._dispatcher = Dispatcher(self, self._fleet, settings, self.telemetry.counts)
        self._listener = TokenListener(self._dispatcher.on_message)
        self._ingresses: DeploymentHandle | None = None

    @classmethod
    async def start(cls, engine: DeploymentHandle, settings: FleetSettings, checkpoint: str | None = None) -> Self:
        """`engine` is a handle to the engine deployment that has not been used yet. See `checkpoint_name`."""
        backend = cls(engine, settings, checkpoint)
        await backend._listener.start(ray.util.get_node_ip_address())
        router = await ray_internals.request_router(engine)
        if hasattr(router, "connect"):  # a config may name a router of its own
            router.connect(backend._dispatcher)
        else:
            logger.warning("With the router %s, admission, /health and /metrics see no replica.", type(router).__name__)
        return backend

    @property
    def max_model_len(self) -> int | None:
        return self._fleet.max_model_len

    def admit(self, scheduling: SchedulingClass) -> None:
        self._dispatcher.admit(scheduling)

    def reading_files(self, tenant: str, uploaded: bool = False) -> AbstractContextManager[None]:
        return self._dispatcher.admission.reading_files(tenant, uploaded)

    def stream(self, request: Request, record: RequestRecord | None = None) -> AsyncGenerator[list[Update], None]:
        return self._dispatcher.stream(request, record)

    async def send(self, attempt_id: int, request: Request, profile: RequestProfile, isolated: bool) -> None:
        attempt = ReplicaRequest(request, profile, self._listener.address, attempt_id, isolated, self._fleet.checkpoint)
        response: Any = self._engine.remote(attempt)
        try:
            await anext(response, None)
        except asyncio.CancelledError:
            response.cancel()
            raise
        except DeploymentUnavailableError:
            raise UnavailableError("The engine replicas failed to start.") from None

    async def health(self) -> Health:
        if replicas := len(self._fleet.table):
            return Health("ready", replicas)
        try:
            status = await asyncio.wait_for(asyncio.to_thread(serve.status), _QUERY_TIMEOUT_S)
            engine = status.applications[self._engine.app_name].deployments[self._engine.deployment_name]
        except (TimeoutError, RayError, KeyError):
            return Health("unavailable", 0)
        if replicas := len(self._fleet.table):
            return Health("ready", replicas)
        # With no replica, only Serve can tell a fleet that is scaled to zero from one that has failed.
        if self._fleet.listed or engine.status not in ("HEALTHY", "UPSCALING", "DOWNSCALING"):
            return Health("unavailable", 0)
        if engine.status == "UPSCALING":
            return Health("starting", 0)
        # For a moment after a replica is killed, the status is still HEALTHY, with its replacement starting.
        scaled_to_zero = not any(count for state, count in engine.replica_states.items() if state != "STOPPING")
        is_idle = scaled_to_zero and not self._dispatcher.health.recently_lost_a_replica
        return Health("idle" if is_idle else "unavailable", 0)

    async def metrics(self) -> bytes:
        own = self.telemetry.counts
        ingresses = {metrics.name: metrics for metrics in await self.ingress_metrics()} | {own.name: own}
        replicas = {name: report.metrics() for name, report in self._fleet.reports().items()}
        return exposition(list(ingresses.values()), replicas)

    def engine_infos(self) -> list[EngineInfo]:
        return [report.info for report in self._fleet.reports().values()]

    async def close(self) -> None:
        self._listener.close()
        await self.telemetry.close()

    async def ingress_metrics(self) -> list[IngressMetrics]:
        """Asks every replica of the ingress deployment. One that does not answer is left out of this scrape."""
        if self._context is None:
            return []
        if self._ingresses is None:
            self._ingresses = ray_internals.unchecked_handle(self._context.deployment, self._context.app_name)
            ray_internals.route_on_current_loop(self._ingresses)
        try:
            asked = self._ingresses.broadcast("ingress_metrics")
            answers = await asked.results_async(timeout_s=_QUERY_TIMEOUT_S, return_exceptions=True)
        except (TimeoutError, RayServeException) as error:
            logger.warning("The other ingress replicas did not report their metrics: %r", error)
            return []
        return [answer for answer in answers if isinstance(answer, IngressMetrics)]
