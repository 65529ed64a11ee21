"""Starts an engine as `serve` would, and prints for a bug report the versions, memory plan and self-test."""

import argparse
import platform
import shutil
import subprocess
from importlib import metadata

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.client.supervisor import Supervisor
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.planning.limits import check_split
from vl_engine.protocol.startup import StartupReport
from vl_serve.cli import flags

_DEFAULTS = {"model": "demo", "load_format": "dummy"}  # the self-test needs a model's shapes, and not its weights
_PACKAGES = ("vl-serve", "torch", "triton", "transformers", "ray")
_GPU_FIELDS = "index,name,compute_cap,driver_version,memory.total,memory.free"
_DRIVER_TIMEOUT_S = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_api_key(parser)
    flags.add_settings(parser, "engine", EngineSettings.declarations())
    parser.epilog = (
        "MODEL defaults to `demo`. Weights are random, and none are downloaded, unless --load-format is set."
    )


def run(args: argparse.Namespace) -> int:
    """1 if the engine cannot start, or a kernel fails. Lines are printed as they come, in case a later step hangs."""
    settings = EngineSettings.from_mapping(_DEFAULTS | flags.given(args, EngineSettings))
    versions = (f"{name} {package.version}" for name in _PACKAGES for package in metadata.distributions(name=name))
    print(f"{platform.platform()}, Python {platform.python_version()}", ", ".join(dict.fromkeys(versions)), sep="\n")
    print(_driver(), f"Model: {settings.model}", sep="\n", flush=True)
    try:
        check_split(Checkpoint.from_settings(settings).config, settings)
        supervisor = Supervisor(settings, _print_report)
        try:
            info = supervisor.wait_until_ready().info
        finally:
            supervisor.stop()
    except StartupError as error:
        print(f"The engine cannot start: {error}")
        return 1
    outcome = (
        f"without {len(info.kernel_fallbacks)} failed kernel(s)" if info.kernel_fallbacks else "and all checks pass"
    )
    print(f"The engine starts on {info.device} in {info.dtype} with a context of {info.max_model_len:,}, {outcome}.")
    return int(bool(info.kernel_fallbacks))


def _print_report(report: StartupReport) -> None:
    print(*report.lines, *(f"Warning: {warning}" for warning in report.warnings), sep="\n", flush=True)


def _driver() -> str:
    if not (program := shutil.which("nvidia-smi")):
        return "NVIDIA driver: nvidia-smi was not found"
    try:
        command = [program, f"--query-gpu={_GPU_FIELDS}", "--format=csv"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"NVIDIA driver: nvidia-smi did not answer in {_DRIVER_TIMEOUT_S} s"
    return f"NVIDIA driver and GPUs:\n{(done.stdout + done.stderr).strip()}"
