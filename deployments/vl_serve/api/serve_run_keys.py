"""The keys in the environment of the `serve run` command that deployed a config.

That command runs none of our code, and passes no environment to a Ray that was running already. But Ray lists it as a
job, with its node and its process. So a task on that node reads its key variables, and returns their digests.
"""

import asyncio
import logging
import pickle
import re
import subprocess

import psutil
import ray
from ray.exceptions import RayError

from vl_engine.errors import StartupError
from vl_serve import ray_internals
from vl_serve.api.keys import ApiKeys
from vl_serve.ray_internals import Driver

logger = logging.getLogger("ray.serve")

_PERIOD_S = 2.0
_READ_TIMEOUT_S = 60.0
# A config replaces all the applications of earlier configs, so the latest such command is the one that deployed ours.
_SERVE_RUN = re.compile(r'(^|[\s/])serve"? run\s')
_IMPORT_PATH = re.compile(r"\s[\w.]+:[A-Za-z_]\w*(\s|$)")


def is_serve_run(command_line: str) -> bool:
    """Whether it is `serve run` of a config file."""
    return bool(_SERVE_RUN.search(command_line)) and not _IMPORT_PATH.search(command_line)


def serve_run_keys() -> ApiKeys:
    """It blocks. The digests are saved until Serve shuts down, so that they outlast the command."""
    commands = [driver for driver in ray_internals.drivers() if is_serve_run(driver.command_line)]
    if not commands:
        return ApiKeys()
    latest, slot = commands[-1], f"keys/{ray_internals.serve_instance_id()}"
    saved = ray_internals.saved_in_cluster(slot)
    read_from, keys = pickle.loads(saved) if saved else (None, ApiKeys())
    if latest.running and read_from != latest.job_id:
        task = ray.remote(num_cpus=0, resources={f"node:{latest.address}": 0.001})(_read_keys).remote(latest)
        try:
            found = ray.get(task, timeout=_READ_TIMEOUT_S)
        except StartupError as error:
            raise getattr(error, "cause", error) from None
        except RayError:
            ray.cancel(task)
            found = None
        if found is None:
            logger.warning("The environment of `serve run` cannot be read, so any API key in it is not used.")
        keys = keys if found is None else found
        ray_internals.save_in_cluster(slot, pickle.dumps((latest.job_id, keys)))
    return keys


async def follow_serve_run(keys: ApiKeys, own: ApiKeys) -> None:
    """Keeps `keys` to those of the latest `serve run`, or else `own`. Serve restarts nothing for an equal config."""
    reported = ""
    while True:
        await asyncio.sleep(_PERIOD_S)
        try:
            keys.replace_with((await asyncio.to_thread(serve_run_keys)).or_else(own))
        except Exception as error:  # a faulty key, or a head that is restarting
            if str(error) != reported:
                logger.warning("The API keys stay as they were: %s", reported := str(error))


def _read_keys(driver: Driver) -> ApiKeys | None:
    """None if the command has ended, or belongs to another user or container."""
    try:
        process = psutil.Process(driver.pid)
        environment = process.environ()
        if subprocess.list2cmdline(process.cmdline()) != driver.command_line:  # that is how Ray joins it
            return None
    except psutil.Error:
        return None
    return ApiKeys.from_environment(environment)
