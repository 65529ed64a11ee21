"""The Serve application: an ingress deployment in front of an engine deployment, and a catalog of their adapters."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from vl_engine.checkpoints.checkpoint import Checkpoint, is_remote
from vl_engine.checkpoints.remote.hub import is_offline
from vl_engine.errors import StartupError
from vl_engine.lora.store import with_adapter_defaults
from vl_serve.adapters.catalog import CatalogSettings
from vl_serve.adapters.deployment import CatalogReplica
from vl_serve.fleet.autoscaler import HEADROOM_KEY, HOLD_KEY, TARGET_DELAY_KEY
from vl_serve.fleet.replica.actor import EngineReplica
from vl_serve.fleet.router import CacheAwareRouter
from vl_serve.http.keys import ApiKeys
from vl_serve.http.serve_run_keys import serve_run_keys
from vl_serve.ingress import Ingress
from vl_serve.ray_internals import HEAD_NODE_RESOURCE, is_ray_worker
from vl_serve.settings import LaunchSettings, Settings

_REPORT_PERIOD_S = 0.5
# Serve gives up on a deployment for good after three failed starts, so a start has to outlast an outage of the hub.
_DOWNLOAD_RETRY_S = 24 * 3600.0
# In an update, this share of further replicas, and at least one, starts before any old one stops.
_SURGE_PERCENT = 25


def build(args: Mapping[str, Any]) -> serve.Application:
    """The builder that Serve configs name. `args` holds the settings of docs/configuration.md."""
    settings = Settings.from_mapping(args)
    keys = _deployers_keys()
    engine = settings.engine.replace(download_retry_s=settings.engine.download_retry_s or _DOWNLOAD_RETRY_S)
    # Serve keeps what is built here, so the ingress and every replica, however late, open the same revision.
    if is_remote(engine.model):
        try:
            engine = engine.replace(revision=Checkpoint.from_settings(engine).revision)
        except StartupError:
            if not is_offline():  # offline, the workers may have a cache that this node lacks
                raise
    settings = with_slots_decided(dataclasses.replace(settings, engine=engine))
    catalog = catalog_deployment(settings)
    return ingress_deployment(engine_deployment(settings, catalog), settings, catalog=catalog, keys=keys)


def _deployers_keys() -> ApiKeys | None:
    """Those of this process, if it is the one that deploys. A config is built in a task of Serve's instead."""
    if not is_ray_worker():
        return ApiKeys.from_environment()
    serve_run_keys()  # saves them now, since the command may have ended by the time that an ingress starts
    return None


def with_slots_decided(settings: Settings) -> Settings:
    """Decides the slots' number and rank for every replica, however late it starts and whatever its node can read."""
    if not settings.engine.serves_adapters:
        return settings
    needs = [with_adapter_defaults(settings.engine)]
    if settings.fleet.allowed_lora_sources:  # listing a few leaves no less room for those that are loaded later
        needs.append(with_adapter_defaults(settings.engine.replace(lora_modules={})))
    names = ("max_loras", "max_lora_rank", "max_cpu_loras")
    sizes = {name: max(getattr(each, name) for each in needs) for name in names}
    return dataclasses.replace(settings, engine=settings.engine.replace(enable_lora=True, **sizes))


def ingress_deployment(
    engine: serve.Application,
    settings: Settings,
    launch: LaunchSettings | None = None,
    catalog: serve.Application | None = None,
    keys: ApiKeys | None = None,
    **options: Any,
) -> serve.Application:
    """The deployment named "ingress". Given `launch`, it listens on that port itself. `options` are Serve's."""
    defaults: dict[str, Any] = {
        "name": "ingress",
        # The dispatcher decides what to refuse. Serve's own limit of 5 would queue requests where it cannot see them.
        "max_ongoing_requests": 100_000,
        "logging_config": {"enable_access_log": False},  # our own telemetry logs each request
        "ray_actor_options": {"num_cpus": 0},
        "max_surge_percent": _SURGE_PERCENT,
    }
    deployment = serve.deployment(serve.ingress()(Ingress)).options(**defaults | options)
    return deployment.bind(engine, settings, launch, catalog, keys)


def engine_deployment(
    settings: Settings, catalog: serve.Application | None = None, **options: Any
) -> serve.Application:
    """The deployment named "engine". `options` are Serve's deployment options, as in a config file's block."""
    engine = settings.engine.replace(lora_modules={})  # they come from the catalog
    router: dict[str, Any] = {
        "request_router_class": CacheAwareRouter,
        "request_routing_stats_period_s": _REPORT_PERIOD_S,
    }
    defaults: dict[str, Any] = {
        "name": "engine",
        "ray_actor_options": {"num_cpus": 1, "num_gpus": 0 if engine.device == "cpu" else engine.tensor_parallel_size},
        # The router and admission bound the work in seconds, so this count is set too high to matter.
        "max_ongoing_requests": 16 * max(engine.max_num_seqs, 256),
        "request_router_config": RequestRouterConfig(**router),
        "max_surge_percent": _SURGE_PERCENT,
        "health_check_period_s": 2.0,
        "graceful_shutdown_timeout_s": 30.0,
        "graceful_shutdown_wait_loop_s": 0.5,
        "logging_config": {"enable_access_log": False},  # the ingress logs each request
    }
    scaling = {name: getattr(settings.fleet, name) for name in (TARGET_DELAY_KEY, HEADROOM_KEY, HOLD_KEY)}
    return serve.deployment(EngineReplica, **defaults | options).bind(
        engine, scaling, settings.fleet.hang_timeout_s, catalog
    )


def catalog_deployment(settings: Settings, **options: Any) -> serve.Application | None:
    """The deployment named "adapters", if the fleet serves any."""
    if not settings.engine.serves_adapters:
        return None
    defaults: dict[str, Any] = {
        "name": "adapters",
        # Its snapshots are on its node's disk, and the head is the one node that lasts as long as the cluster.
        "ray_actor_options": {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}},
        "max_ongoing_requests": 100_000,
        "health_check_period_s": 2.0,
        "graceful_shutdown_wait_loop_s": 0.5,
        "logging_config": {"enable_access_log": False},
    }
    allowed = settings.fleet.allowed_lora_sources
    catalog = CatalogSettings(settings.engine, allowed, settings.base_names, deployment=secrets.token_hex(8))
    return serve.deployment(CatalogReplica, **defaults | options).bind(catalog)
