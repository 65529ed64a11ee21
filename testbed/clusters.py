"""Real Ray clusters on loopback, for the tests of the service."""

import contextlib
import socket
import time
from pathlib import Path

import httpx
import yaml

from vl_serve.local.cluster import local_cluster

CONFIGS = Path(__file__).parents[1] / "configs"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_config(name):
    return yaml.safe_load((CONFIGS / name).read_text())


def wait_until(condition, seconds=120):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return result


def is_healthy(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).status_code == 200
    return False


@contextlib.contextmanager
def serve_cluster(num_cpus=16, **node_options):
    """A cluster with Serve's proxy running and no application. Yields the proxy's URL. One at a time in a process.

    Only the head has a proxy. Nodes added later share its address, so their proxies would share its port, and the
    kernel would give connections to one that Serve is about to stop.
    """
    with local_cluster(num_cpus=num_cpus, **node_options):
        from ray import serve
        from ray.serve import context

        port = free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            context._set_global_client(None)


def apply_config(config):
    """Applies a Serve config as `serve run` does, but for its HTTP options. Serve has no public call for this."""
    from ray.serve import context
    from ray.serve.schema import ServeDeploySchema

    context._get_global_client().deploy_apps(ServeDeploySchema.model_validate(config), _blocking=False)


def serve_details():
    """What Serve's REST API would report. That API is part of the dashboard, which these clusters lack."""
    from ray.serve import context

    return context._get_global_client().get_serve_details()


def deploy(config, seconds=180):
    """Applies a Serve config, and waits until its application runs."""
    from ray import serve

    apply_config(config)

    def running():
        application = serve.status().applications[config["applications"][0]["name"]]
        assert application.status != "DEPLOY_FAILED", application
        return application.status == "RUNNING"

    wait_until(running, seconds)
