"""API keys under Ray's own `serve run`, on a cluster that was running before it, and so lacks its environment."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from benchmarks.service import started
from testbed.clusters import free_port, read_config
from vl_serve.api.serve_run_keys import is_serve_run

SERVE = str(Path(sys.executable).with_name("serve"))
CLUSTER = """
import os, signal
from vl_serve.local.cluster import local_cluster
with local_cluster(num_cpus=4, num_gpus=0) as node:
    import ray
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Ray:", ray.get_runtime_context().gcs_address, node.logs_folder, flush=True)
    signal.pause()
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("run configs/prod.yaml", True),
        ("run --address head:6379 config", True),
        ("run other.app:build --name other", False),
        ("status", False),
    ],
)
def test_only_a_run_of_a_config_decides_the_keys(arguments, expected):
    assert is_serve_run(subprocess.list2cmdline(["python", "/my tools/serve", *arguments.split()])) == expected


def test_the_key_of_serve_run_takes_effect_outlasts_it_gives_way_to_the_next_and_is_in_no_log(tmp_path):
    config, port = read_config("demo.yaml"), free_port()
    config["http_options"]["port"] = port
    config["applications"][0]["deployments"][1]["num_replicas"] = 1
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    # Unless it finds this file in the home folder, Ray asks the cloud metadata addresses which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    environment = {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": os.urandom(16).hex(), "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(tmp_path)}

    def status(key, path="/v1/models"):
        with contextlib.suppress(httpx.TransportError):
            headers = {"authorization": f"Bearer {key}"}
            return httpx.get(f"http://127.0.0.1:{port}{path}", headers=headers, trust_env=False, timeout=30).status_code

    with started([sys.executable, "-c", CLUSTER], environment) as cluster:
        address, logs = cluster.wait_for(lambda: cluster.output().partition("Ray: ")[2].split()[:2])
        command, outputs = [SERVE, "run", "--address", address, str(tmp_path / "config.yaml")], []
        with started(command, environment | {"VL_SERVE_API_KEY": "first-sesame"}) as first:
            first.wait_for(lambda: status("none", "/health") == 200)
            assert (status("none"), status("first-sesame")) == (401, 200)
            outputs.append(first.output())
            first.process.kill()  # a signal that it could catch would shut Serve down
        connections = [each for process in cluster.processes() for each in process.net_connections()]
        hosts = {each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == psutil.CONN_LISTEN}
        assert hosts == {"127.0.0.1"}

        [ingress] = [process for process in cluster.processes() if ":ingress" in " ".join(process.cmdline())]
        ingress.kill()
        cluster.wait_for(lambda: status("first-sesame") == 200)
        assert status("none") == 401

        with started(command, environment | {"VL_SERVE_API_KEY": "second-sesame"}) as second:
            second.wait_for(lambda: status("second-sesame") == 200)
            assert status("first-sesame") == 401
            outputs += [second.output(), cluster.output()]
            second.process.kill()
        files = [path.read_text(errors="replace") for path in Path(logs).rglob("*") if path.is_file()]
        assert files and "sesame" not in "".join([*outputs, *files])
