"""An ingress replica: the HTTP application in front of the fleet's dispatcher. It imports no torch."""

import asyncio

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.core.heap import map_large_buffers
from vl_engine.protocol.stats import EngineInfo
from vl_serve.adapters.deployment import CatalogClient
from vl_serve.adapters.served import ServedAdapters
from vl_serve.api.service import Service
from vl_serve.fleet.replica.messages import checkpoint_name
from vl_serve.fleet.serve_backend import ServeBackend
from vl_serve.fleet.tenants import TenantLimiter
from vl_serve.http.app import http_app
from vl_serve.http.keys import ApiKeys
from vl_serve.http.listener import HttpListener
from vl_serve.http.serve_run_keys import follow_serve_run, serve_run_keys
from vl_serve.ray_internals import bind_replica_port_to_node_address
from vl_serve.settings import LaunchSettings, Settings
from vl_serve.telemetry.metrics import IngressMetrics

_USAGE_PERIOD_S = 1.0


class Ingress:
    """The class of the ingress deployment. Requests come through Serve's proxies, or to the port of `launch`."""

    async def __init__(  # type: ignore[misc]
        self,
        engine: DeploymentHandle,
        settings: Settings,
        launch: LaunchSettings | None,
        catalog: DeploymentHandle | None = None,
        given_keys: ApiKeys | None = None,
    ) -> None:
        """`given_keys` are those of the program that deployed it. A config has those of its `serve run` instead."""
        bind_replica_port_to_node_address()
        map_large_buffers()
        own_keys, application = ApiKeys.from_environment(), serve.get_replica_context().app_name
        keys = await asyncio.to_thread(serve_run_keys, application) if given_keys is None else given_keys
        keys = keys.or_else(own_keys)
        keys.check_enough_for(settings.fleet)
        checkpoint = await asyncio.to_thread(Checkpoint.from_settings, settings.engine)
        tokenizer = await asyncio.to_thread(Tokenizer, checkpoint)
        self._backend = await ServeBackend.start(engine, settings.fleet, checkpoint_name(settings.engine))
        adapters = ServedAdapters(self._backend.telemetry.counts.adapters)
        if catalog:
            await adapters.follow(CatalogClient(catalog))
        service = Service(settings, checkpoint, tokenizer, self._backend, adapters)
        self._http = http_app(service, keys, proxied=launch is None)
        if given_keys is None:
            self._following = asyncio.create_task(follow_serve_run(keys, own_keys, application))
        if launch:
            self._listener = HttpListener(self._http, launch)
        else:
            self._sharing = asyncio.create_task(self._share_usage(service.limiter, keys))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """The hook through which `serve.ingress()` takes an application that the constructor built."""
        return self._http

    async def ingress_metrics(self) -> IngressMetrics:
        """Called by whichever ingress replica is scraped, so that it can report them all."""
        return self._backend.telemetry.counts

    async def engine_infos(self) -> list[EngineInfo]:
        """For the launcher: what each replica that has reported decided at start-up."""
        return self._backend.engine_infos()

    async def shut_down(self, timeout_s: float) -> int:
        """For the launcher: see `HttpListener.shut_down`."""
        return await self._listener.shut_down(timeout_s)

    async def _share_usage(self, limiter: TenantLimiter, keys: ApiKeys) -> None:
        """Makes a key's limits hold for the whole fleet, by counting what it has used at the other ingresses."""
        while True:
            await asyncio.sleep(_USAGE_PERIOD_S)
            if tenants := keys.limited_tenants:
                limiter.set_peers(await self._backend.ingress_metrics(), tenants)

    async def __del__(self) -> None:
        if hasattr(self, "_backend"):
            await self._backend.close()
