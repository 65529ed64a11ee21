"""Runs the Serve application on a private cluster until a signal ends it."""

import contextlib
import dataclasses
import ipaddress
import logging
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import psutil

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineDeadError, StartupError
from vl_engine.planning.limits import check_split
from vl_engine.protocol.stats import EngineInfo
from vl_serve.http.keys import ApiKeys
from vl_serve.http.listener import LAST_WRITE_S, listen
from vl_serve.http.local_access import is_loopback
from vl_serve.http.tls import tls_context
from vl_serve.local.cluster import local_cluster
from vl_serve.ray_internals import FIXED_FLEET_ENVIRONMENT, route_in_thread
from vl_serve.settings import LaunchSettings, Settings

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPLY_TIMEOUT_S = 10.0  # for the ingress to answer this process


def serve_until_stopped(
    settings: Settings, launch: LaunchSettings, when_ready: Callable[[str], None] | None = None
) -> None:
    """Raises StartupError with the cause if the service cannot start. `when_ready` is given its URL."""
    signals = _StopSignals()
    with contextlib.suppress(KeyboardInterrupt):
        signals.install()
        # These checks need no Ray, so they come first and fail fast.
        keys = ApiKeys.from_environment()
        keys.check_enough_for(settings.fleet)
        tls_context(launch)
        with listen(launch.host, launch.port) as listener:
            host, port = listener.getsockname()[:2]
        launch = launch.replace(host=host, port=port)
        checkpoint = Checkpoint.from_settings(settings.engine)
        check_split(checkpoint.config, settings.engine)
        settings = dataclasses.replace(settings, engine=settings.engine.replace(revision=checkpoint.revision))
        if launch.ssl_cert_reqs == "required" or not is_loopback(host):
            settings = dataclasses.replace(settings, service=settings.service.replace(allow_unauthenticated=True))
        if not keys and launch.ssl_cert_reqs != "required" and not is_loopback(host):
            _say(f"Anyone who can reach port {port} can use this server. To require a key, set VL_SERVE_API_KEY.")

        _say(f"Starting {settings.engine.model}...")
        os.environ.update(FIXED_FLEET_ENVIRONMENT | dict(os.environ))
        with local_cluster() as node:
            try:
                signals.install()  # Ray has put in a handler of its own
                ingress = route_in_thread(_deploy(settings, launch, keys))
                infos = _engine_infos(ingress, launch.data_parallel_size)
                summary = describe_start(settings.engine, infos, checkpoint.config.max_positions)
                signals.interrupt = False
                print(f"{summary}\nvl-serve is ready at {_url(launch)}", flush=True)
                if when_ready:
                    when_ready(_url(launch))
                while not signals.received:
                    if dead := node.dead_processes():
                        raise EngineDeadError(f"Ray's {dead[0]} process died.")
                    time.sleep(0.2)
                _drain(ingress, launch.shutdown_timeout_s, signals)
            finally:
                signals.interrupt = False
    signals.ignore()


def describe_start(engine: EngineSettings, infos: Sequence[EngineInfo], max_positions: int = 0) -> str:
    """What the replicas decided at start-up, for the terminal. `max_positions` is the model's own context."""
    info, ranks = min(infos, key=lambda info: info.kv_tokens), engine.tensor_parallel_size
    each = " in each replica" if len(infos) > 1 else ""
    context = min(info.max_model_len for info in infos)
    shortened = engine.max_model_len is None and context < max_positions
    rows = {
        "Model": engine.model + (f" at {engine.revision}" if engine.revision else ""),
        "Device": ", ".join(sorted({info.device for info in infos}))
        + (f", {len(infos)} replicas" if len(infos) > 1 else "")
        + (f", {ranks} tensor-parallel ranks{each}" if ranks > 1 else ""),
        **({"Adapters": _first_names(list(engine.lora_modules))} if engine.lora_modules else {}),
        "Dtype": info.dtype,
        "Context": f"{context:,} tokens"
        + (f" (the most that fits; the model has {max_positions:,})" if shortened else ""),
        "KV cache": f"{info.kv_tokens:,} tokens{each}, or {info.kv_tokens / context:,.1f} full contexts",
    }
    return "\n".join(f"{name + ':':<10}{value}" for name, value in rows.items())


def _first_names(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _engine_infos(ingress: "DeploymentHandle", replicas: int) -> list[EngineInfo]:
    """Waits until the ingress has heard from every replica."""
    deadline = time.monotonic() + 6 * _REPLY_TIMEOUT_S
    while len(infos := ingress.engine_infos.remote().result()) < replicas:
        if time.monotonic() > deadline:
            raise StartupError(f"Only {len(infos)} of {replicas} replicas reported that they were ready.")
        time.sleep(0.05)
    return infos


def _drain(ingress: "DeploymentHandle", timeout_s: float, signals: "_StopSignals") -> None:
    """Lets open requests finish, until the timeout or a second signal. The rest get an error."""
    from ray.exceptions import RayError

    def shut_down(seconds: float) -> None:
        with contextlib.suppress(RayError):  # an ingress that has died has no requests
            if ended := ingress.shut_down.remote(seconds).result():
                _say(f"{ended} unfinished request(s) were ended with an error.")

    def wait(seconds: float, patience_s: float, signals_allowed: float) -> bool:
        thread = threading.Thread(target=shut_down, args=(seconds,), daemon=True)  # a frozen ingress never answers
        thread.start()
        deadline = time.monotonic() + seconds + patience_s
        while thread.is_alive() and time.monotonic() < deadline and signals.received <= signals_allowed:
            thread.join(0.05)
        return not thread.is_alive()

    _say(f"Stopping. Open requests have {timeout_s:g} s to finish; a second signal ends them now.")
    if not wait(timeout_s, _REPLY_TIMEOUT_S, signals_allowed=1):
        wait(0.0, 2 * LAST_WRITE_S, signals_allowed=math.inf)


def _deploy(settings: Settings, launch: LaunchSettings, keys: ApiKeys) -> "DeploymentHandle":
    """Returns a handle to the ingress."""
    import ray
    from ray import serve

    from vl_serve.app import catalog_deployment, engine_deployment, ingress_deployment, with_slots_decided

    logging.getLogger("ray.serve").setLevel(logging.ERROR)  # it would announce the port of a proxy that does not run
    resources, replicas = ray.cluster_resources(), launch.data_parallel_size
    gpus, ranks = int(resources.get("GPU", 0)), settings.engine.tensor_parallel_size
    on_cpu = settings.engine.device == "cpu" or (settings.engine.device == "auto" and not gpus)
    if on_cpu and settings.engine.device == "auto":
        _say("No GPU was found, so the model runs on the CPU.")
    if not on_cpu and replicas * ranks > gpus:
        raise StartupError(f"{replicas} replica(s) of {ranks} GPU(s) need {replicas * ranks} GPUs; {gpus} were found.")
    settings = dataclasses.replace(
        settings, engine=dataclasses.replace(settings.engine, device="cpu" if on_cpu else "cuda")
    )

    # An actor gets as many torch threads as it has CPUs, and a second thread on a core only slows matrix products.
    cores = min(int(resources["CPU"]), psutil.cpu_count(logical=False) or sys.maxsize)
    actor = {"num_cpus": cores // replicas, "num_gpus": 0 if on_cpu else ranks}
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    options: dict[str, Any] = {"max_constructor_retry_count": 1, "logging_config": quiet}
    settings = with_slots_decided(settings)
    catalog = catalog_deployment(settings, **options)
    engine = engine_deployment(settings, catalog, num_replicas=replicas, ray_actor_options=actor, **options)
    # With one ingress on one node a proxy has nothing to choose, and would cost a process and a hop for every token.
    # The controller's own complaints are left out because a replica's failure is reported below, without its traceback.
    serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    try:
        return serve.run(ingress_deployment(engine, settings, launch, catalog, keys, **options), name="vl-serve")
    except RuntimeError as error:
        deployments = serve.status().applications["vl-serve"].deployments.values()
        failures = [deployment.message for deployment in deployments if deployment.status == "DEPLOY_FAILED"]
        failures.sort(key=lambda message: "StartupError" not in message)  # the others only follow from that one
        raise StartupError(_cause(failures[0] if failures else str(error))) from None


def _cause(report: str) -> str:
    """The message of the StartupError in Serve's failure report, or the whole report if it has none."""
    found = re.findall(r"^vl_engine\.errors\.StartupError: (.*?)(?=\n\n|\Z)", report, re.MULTILINE | re.DOTALL)
    return (found[-1] if found else report).strip()


def _url(launch: LaunchSettings) -> str:
    address, scheme = ipaddress.ip_address(launch.host), "https" if launch.ssl_certfile else "http"
    if address.version == 6:
        return f"{scheme}://[{'::1' if address.is_unspecified else launch.host}]:{launch.port}"
    return f"{scheme}://{'127.0.0.1' if address.is_unspecified else launch.host}:{launch.port}"


class _StopSignals:
    """Counts the signals that ask for a stop. None is ever fatal, so none can cut the clean-up short."""

    def __init__(self) -> None:
        self.received = 0
        self.interrupt = True  # whether the next raises KeyboardInterrupt, as it must during start-up

    def install(self) -> None:
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
                signal.signal(number, self._handle)

    def ignore(self) -> None:
        """For the end. Python drops its handlers as it exits, and a late signal would change the exit status."""
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, *_: Any) -> None:
        self.received += 1
        if self.interrupt:
            self.interrupt = False
            raise KeyboardInterrupt


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # after SIGHUP there is no terminal
        print(message, file=sys.stderr, flush=True)
