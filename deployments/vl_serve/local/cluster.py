"""A private Ray cluster of one node, on loopback, with only the processes that Serve and Ray Data need."""

import contextlib
import ctypes
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from vl_serve.local.logs import forward_worker_output
from vl_serve.ray_internals import LOCAL_NODE_ENVIRONMENT, LocalNode
from vl_serve.scratch import scratch_folder

# For the process that starts a cluster on loopback. Ray's workers inherit it.
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes 127.0.0.1 the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

# Serve's fastest mode that opens no further port. The files in configs/ set the same variables.
SERVE_ENVIRONMENT = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_LOG_TO_STDERR": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
}

# Ray's folder holds a copy of every log line. Without these, workers' output is never rotated.
LOG_ENVIRONMENT = {
    "RAY_LOGGER_LEVEL": "warning",
    "RAY_ROTATION_MAX_BYTES": str(2**24),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}

_PR_SET_CHILD_SUBREAPER = 36
# Ray's authentication token keeps this machine's other users out. Ray's default would write one to the home folder.
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray keeps the first that it reads


@contextlib.contextmanager
def local_cluster(**node_options: Any) -> Iterator[LocalNode]:
    """Starts a node, connects this process to it and yields it. On leaving, none of its processes remains.

    `node_options` are Ray's, such as `num_cpus` and `num_gpus`. Ray reads its variables on import, so enter this
    before importing it.
    """
    defaults = LOCAL_NODE_ENVIRONMENT | SERVE_ENVIRONMENT | LOG_ENVIRONMENT | {"RAY_AUTH_TOKEN": _TOKEN}
    environment = defaults | dict(os.environ) | LOOPBACK_ENVIRONMENT
    environment.pop("RAY_ADDRESS", None)
    with _replaced_environment(environment), scratch_folder() as folder:
        os.environ["TMPDIR"] = folder  # so that what a killed worker leaves behind goes too
        os.environ["SPT_NOENV"] = "1"  # or a process's title would overwrite that variable, by which it is found
        import ray

        _adopt_orphans()
        others = set(psutil.Process().children(recursive=True))
        try:
            node = LocalNode(head=True, temp_dir=folder, **node_options)
            node.connect_driver()
            with forward_worker_output(node.logs_folder):
                yield node
        finally:
            ray.shutdown()
            _kill_descendants(spare=others)


@contextlib.contextmanager
def _replaced_environment(environment: Mapping[str, str]) -> Iterator[None]:
    original = dict(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


def _adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent dies, so that none is left behind."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_descendants(spare: set[psutil.Process]) -> None:
    for _ in range(10):  # a process may fork between the listing and its death
        processes = set(psutil.Process().children(recursive=True)) - spare
        if not processes:
            return
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=3)
