"""The keys in the environment of the `serve run` command that deployed a config.

That command runs none of our code, and passes no environment to a Ray that was running already. But Ray lists it as a
job, with its node and its process. So a task on that node reads its key variables, and returns their digests.
With `--non-blocking` the process ends as soon as it has sent the config, and Ray keeps nothing of its environment.
"""

import asyncio
import logging
import pickle
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil
import ray
import yaml
from ray.exceptions import RayError

from vl_engine.errors import StartupError
from vl_serve import ray_internals
from vl_serve.http.keys import UNREAD_KEYS, ApiKeys
from vl_serve.ray_internals import Driver

logger = logging.getLogger("ray.serve")

_PERIOD_S = 2.0
_READ_TIMEOUT_S = 60.0
_SERVE_RUN = re.compile(r'(?:^|[\s/])serve"? run\s(.*)', re.DOTALL)
_WORD = re.compile(r'"((?:\\.|[^"\\])*)"|(\S+)')  # as `subprocess.list2cmdline` writes one
_SWITCHES = ("--blocking", "--non-blocking", "--reload", "-r", "--")  # every other option takes a value
_IMPORT_PATH = re.compile(r"[^/]+:[^/]+|[^/]+\.(?!(?:ya?ml|json)$)\w+")


class ConfigRun(NamedTuple):
    """A `serve run` of a config."""

    applications: dict[str, str]  # each one's import path, by its name
    keys: ApiKeys | StartupError | None  # None: the command could not be read


_UNREAD = ConfigRun({}, None)


def serve_run_keys(application: str | None = None) -> ApiKeys:
    """It blocks. The digests are saved until Serve shuts down, so that they outlast the command."""
    commands = [driver for driver in ray_internals.drivers() if _SERVE_RUN.search(driver.command_line)]
    if not commands:
        return ApiKeys()
    slot = f"keys/{ray_internals.serve_instance_id()}"
    saved = ray_internals.saved_in_cluster(slot)
    runs: dict[str, ConfigRun | None] = pickle.loads(saved) if saved else {}
    if new := [driver for driver in commands if driver.job_id not in runs]:
        runs |= {driver.job_id: _read_on_its_node(driver) for driver in new}
        ray_internals.save_in_cluster(slot, pickle.dumps(runs))
        if runs[commands[-1].job_id] == _UNREAD:
            logger.warning(UNREAD_KEYS)
    return latest_keys(filter(None, runs.values()), application)


def latest_keys(runs: Iterable[ConfigRun], application: str | None = None) -> ApiKeys:
    """Those of the last run whose config names vl-serve, or the `application` that another builder made of it."""
    keys: ApiKeys | StartupError = ApiKeys()
    unread = False
    for run in runs:
        if run.keys is None:
            unread = True
        elif application in run.applications or any(each.startswith("vl_serve.") for each in run.applications.values()):
            keys, unread = run.keys, False
    if isinstance(keys, StartupError):
        raise keys
    return keys.or_else(ApiKeys(unread=unread))


async def follow_serve_run(keys: ApiKeys, own: ApiKeys, application: str) -> None:
    """Keeps `keys` to those of the latest `serve run`, or else `own`. Serve restarts nothing for an equal config."""
    reported = ""
    while True:
        await asyncio.sleep(_PERIOD_S)
        try:
            keys.replace_with((await asyncio.to_thread(serve_run_keys, application)).or_else(own))
        except Exception as error:  # a faulty key, or a head that is restarting
            if str(error) != reported:
                logger.warning("The API keys stay as they were: %s", reported := str(error))


def _read_on_its_node(driver: Driver) -> ConfigRun | None:
    if not driver.running:  # one that blocks has shut Serve down as it ended
        return _guess(driver) if "--non-blocking" in _arguments(driver) else None
    task = ray.remote(num_cpus=0, resources={f"node:{driver.address}": 0.001})(read_run).remote(driver)
    try:
        return ray.get(task, timeout=_READ_TIMEOUT_S)
    except RayError:
        ray.cancel(task)
        return _guess(driver)


def read_run(driver: Driver) -> ConfigRun | None:
    """Call it on the command's node. None if it runs no config: for Ray, one is any argument that names a file."""
    try:
        process = psutil.Process(driver.pid)
        environment, path = process.environ(), Path(process.cwd(), _target(driver))
        if subprocess.list2cmdline(process.cmdline()) != driver.command_line:  # that is how Ray joins it
            return _guess(driver)
        listed = yaml.safe_load(path.read_bytes())["applications"]
        applications = {each.get("name", "default"): str(each["import_path"]) for each in listed}
    except (psutil.Error, OSError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        return _guess(driver)
    try:
        return ConfigRun(applications, ApiKeys.from_environment(environment))
    except StartupError as error:
        return ConfigRun(applications, error)


def _guess(driver: Driver) -> ConfigRun | None:
    """For a command that has ended, belongs to another user or container, or names no config that is there now."""
    return None if _IMPORT_PATH.fullmatch(_target(driver)) else _UNREAD


def _arguments(driver: Driver) -> list[str]:
    match = _SERVE_RUN.search(driver.command_line)
    return [(quoted or bare).replace('\\"', '"') for quoted, bare in _WORD.findall(match[1] if match else "")]


def _target(driver: Driver) -> str:
    """The config file or the import path."""
    words = iter(_arguments(driver))
    for word in words:
        if not word.startswith("-"):
            return word
        if word not in _SWITCHES and "=" not in word and (word.startswith("--") or len(word) == 2):
            next(words, None)
    return ""
