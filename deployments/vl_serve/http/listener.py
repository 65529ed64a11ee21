"""A uvicorn server, for an ingress that takes requests directly rather than through Serve's proxy."""

import asyncio
import resource
import socket
import ssl

import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp

from vl_engine.errors import StartupError
from vl_serve.http.shutdown import OpenRequests
from vl_serve.http.tls import tls_context
from vl_serve.settings import LaunchSettings

_KEEP_ALIVE_S = 90  # longer than clients keep an idle connection, so that they never write to one as it closes
_BACKLOG = 4096
_OPEN_FILES = 10240  # macOS allows no more
LAST_WRITE_S = 1.0  # for the errors of the requests that a shutdown ends


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def http_server(app: ASGIApp, tls: ssl.SSLContext | None = None) -> uvicorn.Server:
    """Run it with `await server.serve([listen(host, port)])`."""
    return uvicorn.Server(
        uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="error",
            timeout_keep_alive=_KEEP_ALIVE_S,
            backlog=_BACKLOG,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
    )


class HttpListener:
    """Serves an application made by `http_app`, on the running event loop, until `shut_down`."""

    def __init__(self, app: Starlette, launch: LaunchSettings) -> None:
        # Each waiting request has a socket, and many shells allow only 1,024.
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _OPEN_FILES)), most))
        self._requests: OpenRequests = app.state.open_requests
        self._server = http_server(app, tls_context(launch))
        self._serving = asyncio.create_task(self._server.serve([listen(launch.host, launch.port)]))

    async def shut_down(self, timeout_s: float) -> int:
        """Closes the port and lets open requests finish. Returns how many it had to end, after `timeout_s`."""
        self._server.should_exit = True
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while self._server.server_state.tasks and loop.time() < deadline:
            await asyncio.sleep(0.05)
        unfinished = len(self._requests)
        self._requests.end_all()
        await asyncio.wait([self._serving], timeout=LAST_WRITE_S)  # it ends once the connections have closed
        return unfinished
