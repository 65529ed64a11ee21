"""The catalog as a Serve deployment of one replica, and the client through which ingresses and replicas call it."""

import asyncio
import contextlib
import fcntl
import functools
import hashlib
import math
import os
import shutil
from collections.abc import AsyncIterator, Set
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from vl_engine.errors import EngineError, RequestError
from vl_engine.retry import Retry
from vl_serve import ray_internals
from vl_serve.adapters.catalog import AdapterCatalog, CatalogSettings
from vl_serve.adapters.listing import Listing
from vl_serve.ray_internals import bind_replica_port_to_node_address

_CALL_TIMEOUT_S = 60.0  # long enough for Serve to start the catalog again
_CHANGE_TIMEOUT_S = 900.0  # a load may download gigabytes
_RETRY = Retry("reach the adapter catalog", lambda error: isinstance(error, RayActorError), math.inf, 1.0)


def _session_folder(*parts: str) -> Path:
    """A folder on this node that outlives a process, and goes with Ray's other files."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "adapters", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def folder_for_copies() -> Path:
    """An empty one for this replica. Those of replicas that have ended on this node are removed."""
    own = str(os.getpid())
    for folder in _session_folder("copies").iterdir():
        if folder.name == own or not psutil.pid_exists(int(folder.name)):
            shutil.rmtree(folder, ignore_errors=True)  # another replica may be removing it too
    return _session_folder("copies", own)


class CatalogReplica:
    """The class of the adapters deployment. Its list is saved in the cluster's store, and its snapshots on its node."""

    def __init__(self, settings: CatalogSettings) -> None:
        bind_replica_port_to_node_address()
        # Another base model under the same application's name starts with no adapters.
        owner = f"{serve.get_replica_context().app_name}\n{settings.engine.model}"
        key = hashlib.sha256(owner.encode()).hexdigest()[:16]
        folder = _session_folder("snapshots", key)
        # In an update, the catalog before this one may still be finishing a load. The lock ends with its process.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        save = functools.partial(ray_internals.save_in_cluster, key)
        self._catalog = AdapterCatalog(settings, folder, ray_internals.saved_in_cluster(key), save)

    async def call(self, method: str, *args: Any) -> AsyncIterator[Any]:
        """Yields the result, or the refusal: Ray would put a traceback into the message of one that is raised.

        It is a stream because, over gRPC, Serve sends a unary call again to each successor of a replica that died.
        """
        try:
            # A change that has begun is finished, even if its caller leaves.
            answer = await asyncio.shield(getattr(self._catalog, method)(*args))
        except (RequestError, EngineError) as error:
            answer = error
        yield answer


class CatalogClient:
    """It implements `Catalog`. Every failure is a RequestError or an EngineError."""

    def __init__(self, handle: DeploymentHandle) -> None:
        """`handle` has not been used yet. It is routed in a thread, which keeps a file's chunks off the event loop."""
        self._handle = ray_internals.route_in_thread(handle).options(method_name="call", stream=True)

    async def load(self, name: str, source: str, replace: bool) -> None:
        await self._change("load", name, source, replace)

    async def unload(self, name: str) -> None:
        await self._change("unload", name)

    async def watch(self, ingress: str, version: str, held: Set[str]) -> Listing | None:
        # An ingress that is starting waits for as long as the catalog takes to read the listed adapters.
        return await self._call("watch", ingress, version, held, timeout_s=_CALL_TIMEOUT_S if version else None)

    async def read(self, snapshot: str, offset: int) -> bytes:
        return await self._call("read", snapshot, offset)

    async def snapshots(self) -> Set[str]:
        return await self._call("snapshots")

    async def _change(self, method: str, *args: Any) -> None:
        """It is sent only once, since it may be what kills the catalog, or may have been saved before that."""
        await self.snapshots()  # which waits out a restart
        async with _answered_within(_CHANGE_TIMEOUT_S):
            await self._ask(method, *args)

    async def _call(self, method: str, *args: Any, timeout_s: float | None = _CALL_TIMEOUT_S) -> Any:
        """A call that meets the catalog's death is made again, and then waits for its successor."""
        async with _answered_within(timeout_s):
            return await _RETRY.call_async(lambda: self._ask(method, *args))

    async def _ask(self, method: str, *args: Any) -> Any:
        response: Any = self._handle.remote(method, *args)
        try:
            [answer] = [each async for each in response]
        except asyncio.CancelledError:
            response.cancel()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer


@contextlib.asynccontextmanager
async def _answered_within(seconds: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except (TimeoutError, RayError, RayServeException) as error:
        raise EngineError(f"The catalog of adapters did not answer ({type(error).__name__}).") from error
