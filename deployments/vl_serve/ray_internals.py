"""Every use of a private or undocumented interface of Ray, each with its reason. The product has no other.

After changing Ray's version, run tests/serve/test_ray_internals.py and tests/serve/cluster/test_ray_internals.py.

Ray is imported inside the functions. A local cluster must set its variables before that import, and a change in what
only the local launcher uses should not break `serve run`.
"""

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle
    from ray.serve.request_router import PendingRequest

# Used by every ingress


def route_on_current_loop(handle: "DeploymentHandle") -> None:
    """Makes an unused handle run its request router on the calling event loop, not in a thread of Serve's.

    The router can then call the dispatcher with no lock and no hop between threads. The public switch is an environment
    variable, which a user's config could leave out.
    """
    handle._init(_run_router_in_separate_loop=False)


async def request_router(handle: "DeploymentHandle") -> Any:
    """The `RequestRouter` of a handle that routes on this loop, once Serve has built it.

    Serve builds it from the deployment's config, with arguments that must be JSON, and offers no way to reach it. The
    router and the dispatcher could otherwise meet only in a global.
    """
    router = handle._router._asyncio_router  # type: ignore[union-attr]
    await router._request_router_initialized.wait()
    return router.request_router


def unchecked_handle(deployment: str, application: str) -> "DeploymentHandle":
    """A handle to a deployment known to exist. Serve's check would block the event loop on a call to its controller."""
    from ray import serve

    return serve.get_deployment_handle(deployment, application, _check_exists=False)


def back_off_between_choices(pending_request: "PendingRequest") -> None:
    """Makes Serve sleep before it asks a router about this request again.

    By default it asks again at once, so that a choice of no replica, or of one that does not answer, spins the loop.
    """
    pending_request.routing_context.should_backoff = True


# For a router's `max_num_routing_tasks`. By default Serve asks about two requests for each replica at a time, oldest
# first, so an urgent request would wait unseen behind those that are held.
UNLIMITED_ROUTING_TASKS = 2**31


# Used by every replica

_QUERY_TIMEOUT_S = 5


def replica_requested_at() -> float:
    """The Unix time at which Serve asked for this replica. The public source is the REST API of Ray's dashboard."""
    import ray
    from ray import serve
    from ray.serve import context

    own = serve.get_replica_context()
    client: Any = context._get_global_client()
    asked = client._controller.get_deployment_details.remote(own.app_name, own.deployment)
    replicas = ray.get(asked, timeout=_QUERY_TIMEOUT_S).replicas
    return {each.replica_id: each.start_time_s for each in replicas}[own.replica_id.unique_id]


def is_node_draining() -> bool:
    """It blocks. Serve does not tell a replica on a draining node anything until it stops that replica."""
    import ray

    worker: Any = ray._private.worker.global_worker
    draining = worker.gcs_client.get_draining_nodes(timeout=_QUERY_TIMEOUT_S)
    return ray.get_runtime_context().get_node_id() in draining


def bind_replica_port_to_node_address() -> None:
    """Makes this Serve replica open its gRPC port on the node's address alone. Call it in the constructor.

    Serve opens that port on every interface once the constructor returns, and has no option for the address. So the
    function that it opens the port with is replaced.
    """
    import ray
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


# Used to find the keys of `serve run`


class Driver(NamedTuple):
    """A program that has connected to the cluster."""

    job_id: str
    command_line: str
    address: str  # of its node
    pid: int
    running: bool


def drivers() -> list[Driver]:
    """It blocks. Oldest first. The public source is the REST API of Ray's dashboard."""
    import ray

    worker: Any = ray._private.worker.global_worker
    jobs = worker.gcs_client.get_all_job_info(
        skip_submission_job_info_field=True, skip_is_running_tasks_field=True, timeout=_QUERY_TIMEOUT_S
    )
    return [
        Driver(job.job_id.hex(), job.entrypoint, job.driver_address.ip_address, job.driver_pid, not job.is_dead)
        for job in sorted(jobs.values(), key=lambda job: job.start_time)
    ]


def is_ray_worker() -> bool:
    """Whether this process runs tasks or an actor. Ray's public test logs a warning in any other."""
    import ray

    return ray._private.worker.global_worker.mode == ray.WORKER_MODE


def serve_instance_id() -> str:
    """It changes when Serve is shut down and started again, and not when its controller restarts."""
    from ray.serve import context

    client: Any = context._get_global_client()
    return client._controller._actor_id.hex()


# Used with adapters, and for those keys

# A resource that only the head has. Serve places its own controller with it.
HEAD_NODE_RESOURCE = "node:__internal_head__"
_STORE_NAMESPACE = "vl-serve"


def save_in_cluster(key: str, value: bytes) -> None:
    """It blocks. This is the store of Serve's own checkpoints, which Redis keeps for a fault-tolerant head.

    Ray's public places for state are actors and objects, and both end with a process.
    """
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value, namespace=_STORE_NAMESPACE)


def saved_in_cluster(key: str) -> bytes | None:
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key, namespace=_STORE_NAMESPACE)


def route_in_thread(handle: "DeploymentHandle") -> "DeploymentHandle":
    """Lets code with no event loop call an unused handle, which Serve's fastest mode otherwise refuses."""
    handle._init(_run_router_in_separate_loop=True)
    return handle


# Used only on a local cluster

# Ray's own tuning variables, which it does not document.
LOCAL_NODE_ENVIRONMENT = {
    # Serve starts the few workers that it needs, so idle ones would only cost memory and start-up time.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray's own metrics and task events have no reader without its dashboard.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # for the stand-in agent of `LocalNode`
}
# With a fixed number of replicas, Ray and Serve can poll less often and leave the cores to the engine.
FIXED_FLEET_ENVIRONMENT = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    # A process that shares its cores with an engine can miss the default of 0.1 s, and Serve would warn and ask again.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "3",
    "RAY_raylet_report_resources_period_milliseconds": "500",
}
# The files that take workers' output, and the lines that Ray adds to them for its log monitor. Reading them ourselves
# saves that process.
WORKER_LOG_GLOB = "worker-*.[oe][ur][tr]*"
WORKER_LOG_MARKERS = re.compile(rb"^:(job_id|actor_name|task_name|info_message):.*\n", re.MULTILINE)
# What Serve's controller prints before it reads its log level: a banner, and a warning about Ray's own code.
CONTROLLER_BANNERS = re.compile(
    rb"^INFO .* -- Throughput optimized Ray Serve .*\n(  .*\n)*\n?"
    rb"|^.*/ray/runtime_context.py:\d+: RayDeprecationWarning: .*\nUse get_actor_id.*\n(  .*\n)?",
    re.MULTILINE,
)


class LocalNode:
    """A Ray node on loopback, without the dashboard's two processes or the log monitor.

    `ray.init` starts the dashboard's processes whatever its options, and one of them queries the cloud metadata
    addresses even with usage stats off. So the node is started through Ray's own `Node` class. It needs
    `LOCAL_NODE_ENVIRONMENT`, and its processes are the caller's to end.
    """

    def __init__(self, head: bool, **options: Any) -> None:
        """`options` are those of Ray's `RayParams`, such as `temp_dir`, `num_cpus` or the head's `gcs_address`."""
        from ray._private import ray_constants
        from ray._private.parameter import RayParams

        ray_constants.ENABLE_RAY_CLUSTER = False  # selects 127.0.0.1, even if Ray was imported before its variable
        defaults: dict[str, Any] = {"no_monitor": True, "include_dashboard": False, "include_log_monitor": False}
        parameters = RayParams(**defaults | options)
        self._node = _headless_node_class()(parameters, head=head, shutdown_at_exit=False, ray_init_cluster=head)
        self.id: str = self._node.node_id
        self.logs_folder = Path(self._node.get_logs_dir_path())

    def connect_driver(self) -> None:
        """Connects this process. Without `_temp_dir`, Ray would use the folder that all of a machine's users share."""
        import ray
        from ray._private import ray_constants

        # Ray's crash handler takes over SIGTERM, and `ray.shutdown` then leaves that signal fatal.
        ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
        ray.init(self._node.gcs_address, namespace="serve", log_to_driver=False, _temp_dir=self._node.temp_dir)

    def dead_processes(self) -> list[str]:
        """Ray's names for those of the node's own processes that have ended, such as "raylet"."""
        return [name for name, _ in self._node.dead_processes()]


def _headless_node_class() -> Any:
    from ray._private import ray_constants, services
    from ray._private.node import Node

    raylet = importlib.import_module("ray._raylet")  # its type stub lacks the names used here
    python_command = services._build_python_executable_command_memory_profileable

    def command_without_agent(component: str, *args: Any, **kwargs: Any) -> list[str]:
        if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return ["sh", "-c", "exec cat >/dev/null"]  # it reads a pipe from the raylet, and so ends with the raylet
        return python_command(component, *args, **kwargs)

    class HeadlessNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Leaves out the dashboard's server."""

        def start_raylet(self, *args: Any, **kwargs: Any) -> None:
            """The raylet waits for its dashboard agent's ports and dies with that agent, so `cat` stands in for it."""
            for port in ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME"):
                raylet.persist_port(self._session_dir, self._node_id, getattr(raylet, port), -1)  # not in use
            services._build_python_executable_command_memory_profileable = command_without_agent
            try:
                super().start_raylet(*args, **kwargs)
            finally:
                services._build_python_executable_command_memory_profileable = python_command

    return HeadlessNode
