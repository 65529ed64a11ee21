"""New virtual environments with other versions than the pinned ones.

uv makes them, since it links packages from its cache: torch and CUDA's libraries are downloaded and stored once.
"""

import ast
import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["verify"]]
_UV = sys.executable, "-m", "uv", "--quiet", "--no-python-downloads"
_UV_VARIABLES = {"index-url": "UV_DEFAULT_INDEX", "extra-index-url": "UV_INDEX", "cert": "SSL_CERT_FILE"}


def output_of(*command: str | Path, **environment: str) -> str:
    """Runs a command that must succeed, outside the checkout and without it on Python's path."""
    environment = os.environ | {"PYTHONPATH": ""} | environment
    result = subprocess.run(command, cwd="/", env=environment, capture_output=True, text=True, timeout=1800)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def oldest_allowed(requirements: Sequence[str]) -> dict[str, str]:
    """Each requirement, by its name, pinned to its lower bound."""
    return {Requirement(each).name: each.replace(">=", "==", 1) for each in requirements}


def find_python(version: str) -> Path | None:
    """From PATH or pyenv, or else installed from conda-forge into .tools. None if that needs a missing micromamba."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    path = os.pathsep.join([*map(str, pyenv.glob(f"versions/{version}.*/bin")), os.environ["PATH"]])
    with contextlib.suppress(RuntimeError):
        return Path(output_of(*_UV, "python", "find", "--system", version, PATH=path).strip())
    folder = ROOT / ".tools" / f"python{version}"
    folder.parent.mkdir(exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python := folder / "bin" / "python").exists():
            if not shutil.which("micromamba"):
                return None
            output_of("micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", f"python={version}")
    return python


@contextlib.contextmanager
def virtual_environment(python: Path, requirements: Sequence[str | Path]) -> Iterator[Path]:
    """Yields the `bin` folder of a temporary one, with the newest wheels that the requirements allow."""
    with tempfile.TemporaryDirectory(prefix="vl-venv-") as folder:
        output_of(*_UV, "venv", "--python", python, folder)
        like_pip = "--index-strategy", "unsafe-best-match"  # the best version of all indexes, not of the first
        install = "pip", "install", "--python", folder, "--only-binary", ":all:", *like_pip
        output_of(*_UV, *install, *requirements, **_pip_indexes())
        yield Path(folder, "bin")


def _pip_indexes() -> dict[str, str]:
    """pip's indexes and certificate as uv's variables, since uv reads none of pip's configuration."""
    listing = output_of(sys.executable, "-m", "pip", "config", "list")
    configured = dict(line.split("=", 1) for line in listing.splitlines())
    return {
        variable: " ".join(ast.literal_eval(value).split())
        for section in ("global", "install", ":env:")  # the last wins
        for option, variable in _UV_VARIABLES.items()
        if (value := configured.get(f"{section}.{option}"))
    }
