"""The whole service in processes of its own, on loopback, for benchmarks and tests to send requests to."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from vl_serve.local.cluster import LOOPBACK_ENVIRONMENT

VL_SERVE = (sys.executable, "-m", "vl_serve")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class RunningService:
    process: subprocess.Popen[bytes]
    log: Path
    url: str = ""

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path, timeout=30) as response:
            return response.read().decode()

    def wait_for(self, condition: Callable[[], Any], seconds: float = 240) -> Any:
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The service ended, or took over {seconds} s:\n{self.output()}")
            time.sleep(0.1)
        return result


@contextlib.contextmanager
def started(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[RunningService]:
    """Runs a command in an empty folder. On leaving, it and all that it started are gone."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        service = RunningService(process, Path(log.name))
        try:
            yield service
        finally:
            if process.poll() is None:
                processes = service.processes()
                process.send_signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                for leftover in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        leftover.kill()
                process.wait()


@contextlib.contextmanager
def launched(
    *arguments: str, command: Sequence[str] = (*VL_SERVE, "serve"), environment: Mapping[str, str] | None = None
) -> Iterator[RunningService]:
    """`vl-serve serve` on a free port, once it is ready."""
    with started([*command, *arguments, "--port", "0"], environment) as service:
        service.url = service.wait_for(lambda: re.search(r"vl-serve is ready at (http\S+)\n", service.output()))[1]
        yield service


@contextlib.contextmanager
def serve_run(config: dict[str, Any], environment: Mapping[str, str] | None = None) -> Iterator[RunningService]:
    """Ray's own `serve run` of a config, on a free port of loopback, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="vl-") as home:
        # Unless it finds this file in the home folder, Ray asks the cloud metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        path = Path(home, "config.yaml")
        path.write_text(yaml.safe_dump(config | {"http_options": {"host": "127.0.0.1", "port": port}}))
        command = [str(Path(sys.executable).with_name("serve")), "run", "--address", "local", str(path)]
        with started(
            command, {**LOOPBACK_ENVIRONMENT, "HOME": home, "RAY_TMPDIR": home, **(environment or {})}
        ) as service:
            service.url = f"http://127.0.0.1:{port}"

            def healthy() -> bool:
                with contextlib.suppress(OSError):
                    return bool(service.get("/health"))
                return False

            service.wait_for(healthy)
            yield service
