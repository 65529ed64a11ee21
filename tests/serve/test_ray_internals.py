"""Private interfaces of Ray stay in one module, and still exist. Those that need a cluster are tested in cluster/."""

import ast
import asyncio
import functools
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private import ray_constants
from ray.serve._private import replica
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, RequestRouter

import vl_engine
import vl_kernels
import vl_serve
from vl_serve import ray_internals
from vl_serve.local.cluster import LOG_ENVIRONMENT, LOOPBACK_ENVIRONMENT, SERVE_ENVIRONMENT

SOURCES = [path for package in (vl_serve, vl_engine, vl_kernels) for path in Path(package.__path__[0]).rglob("*.py")]
DOCUMENTED_MODULES = {"ray", "ray.data", "ray.exceptions", "ray.serve"} | {
    f"ray.serve.{name}" for name in ("config", "context", "exceptions", "handle", "request_router")
}
UNDOCUMENTED_ATTRIBUTES = {"routing_context"}
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_replace"}


def imports(tree):
    """Pairs of a module and a name imported from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module or "", alias.name) for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def private_uses(source):
    """In a module that imports Ray, every private name that the module does not define itself is taken to be Ray's."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    found = [text for text in texts if re.fullmatch(r"ray(\.\w+)*\._[\w.:]+|RAY_[a-z]\w+", text)]
    from_ray = [(module, name) for module, name in imports(tree) if module.partition(".")[0] == "ray"]
    if not from_ray:
        return found
    found += [f"{module}.{name}" for module, name in from_ray if module not in DOCUMENTED_MODULES or is_private(name)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    stored = [node for node in attributes if isinstance(node.ctx, ast.Store)]
    own = {node.attr for node in stored if ast.unparse(node.value) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    found += [
        a.attr for a in attributes if a.attr in UNDOCUMENTED_ATTRIBUTES or (is_private(a.attr) and a.attr not in own)
    ]
    found += [node.arg for node in nodes if isinstance(node, ast.keyword) and is_private(node.arg or "")]
    ray_names = {name or "ray" for _, name in from_ray}
    return found + [ast.unparse(node) for node in stored if ast.unparse(node).partition(".")[0] in ray_names]


def test_no_other_module_uses_a_private_interface_of_ray():
    assert [path.name for path in SOURCES if private_uses(path.read_text())] == ["ray_internals.py"]


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import services",
        "import ray.serve._private.replica",
        "from ray.serve.context import _get_global_client",
        "from ray.serve.autoscaling_policy import default_autoscaling_policy",
        "import ray; ray._private.worker",
        "import ray; handle._init()",
        "import ray; ray.init(_temp_dir='a')",
        "import ray; request.routing_context",
        "from ray import serve; serve.run = print",
        "from ray.serve.request_router import RequestRouter\nclass A(RequestRouter):\n def f(self): self._replicas",
        "importlib.import_module('ray._raylet')",
        "environment['RAY_event_stats'] = '0'",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert private_uses(source)


def test_no_product_module_imports_a_mocking_library():
    modules = {module for path in SOURCES for module, _ in imports(ast.parse(path.read_text()))}
    assert not {module.partition(".")[0] for module in modules} & {"unittest", "mock"}


@functools.cache
def ray_code():
    root = Path(ray.__file__).parent
    files = [
        "_raylet.so",
        "_private/node.py",
        "_private/ray_constants.py",
        "_common/usage/usage_constants.py",
        "serve/_private/constants.py",
    ]
    return b"".join((root / file).read_bytes() for file in files)


def test_ray_reads_every_variable_that_a_local_cluster_sets():
    ours = ray_internals.LOCAL_NODE_ENVIRONMENT | ray_internals.FIXED_FLEET_ENVIRONMENT
    names = [
        name for name in ours | SERVE_ENVIRONMENT | LOG_ENVIRONMENT | LOOPBACK_ENVIRONMENT if name.startswith("RAY_")
    ]
    # Ray's C++ settings are in lower case, and it adds their prefix when it reads them.
    patterns = {name: f'"{name}"' if name.isupper() else name.removeprefix("RAY_") + "\0" for name in names}
    assert [name for name, pattern in patterns.items() if pattern.encode() not in ray_code()] == []


def test_the_log_markers_are_those_that_ray_writes():
    markers = ("JOB_ID", "ACTOR_NAME", "TASK_NAME", "INFO_MESSAGE")
    log = "".join(f"{getattr(ray_constants, f'LOG_PREFIX_{marker}')}x\n" for marker in markers) + "ours\n"
    assert ray_internals.WORKER_LOG_MARKERS.sub(b"", log.encode()) == b"ours\n"


@pytest.mark.parametrize("backs_off", [True, False])
def test_serve_sleeps_between_choices_only_if_it_is_told_to(backs_off):
    class Undecided(RequestRouter):
        choices = sleeps = 0

        async def choose_replicas(self, candidate_replicas, pending_request=None):
            self.choices += 1
            if backs_off:
                ray_internals.back_off_between_choices(pending_request)
            return [["a replica"]] if self.choices == 5 else []

        async def _backoff(self, attempt):
            self.sleeps += 1

    async def sleeps():
        router = Undecided(DeploymentID("engine"), DeploymentHandleSource.REPLICA)
        router.curr_replicas["a"] = "a replica"
        await anext(router._choose_replicas_with_backoff(PendingRequest([], {}, RequestMetadata("1", "1"))))
        return router.sleeps

    assert asyncio.run(sleeps()) == (3 if backs_off else 0)


def test_a_replicas_port_is_opened_on_its_nodes_address_alone(monkeypatch):
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)  # to restore it
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    ray_internals.bind_replica_port_to_node_address()
    opened = []
    replica.add_port_to_grpc_server(SimpleNamespace(add_insecure_port=opened.append), "[::]:0")
    assert opened == ["127.0.0.1:0"]
