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
from vl_serve import ray_internals
from vl_serve.http import serve_run_keys as runs
from vl_serve.http.keys import ApiKeys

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


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Starts a process with the command line of `serve run`, and gives the keys afterwards. A list stands for Ray."""
    (tmp_path / "serve").write_text("print(flush=True); input()")
    for name, path in {"our config": "vl_serve.app:build", "other.yaml": "other:app", "wrapped": "mine:build"}.items():
        (tmp_path / name).write_text(yaml.safe_dump({"applications": [{"name": name, "import_path": path}]}))
    drivers, store, on_its_node = [], {}, runs._read_on_its_node
    monkeypatch.setattr(ray_internals, "drivers", lambda: drivers)
    monkeypatch.setattr(ray_internals, "serve_instance_id", lambda: "serve")
    monkeypatch.setattr(ray_internals, "saved_in_cluster", store.get)
    monkeypatch.setattr(ray_internals, "save_in_cluster", store.__setitem__)
    monkeypatch.setattr(runs, "_read_on_its_node", lambda each: (runs.read_run if each.running else on_its_node)(each))

    def run(*arguments, key=None, running=True):
        command, environment = [sys.executable, "serve", "run", *arguments], {"VL_SERVE_API_KEY": key} if key else {}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, stdin=-1, stdout=-1) as process:
            process.stdout.readline()
            line = subprocess.list2cmdline(command)
            drivers.append(ray_internals.Driver(str(len(drivers)), line, "127.0.0.1", process.pid, running))
            try:
                return runs.serve_run_keys("wrapped")
            finally:
                process.kill()

    return run


@pytest.mark.parametrize("key", [None, "other", " "])
@pytest.mark.parametrize("arguments", ["other.app --name b", "my-app:app", "other.app:build", "-a auto other.yaml"])
def test_an_unrelated_command_leaves_the_keys_alone(run, arguments, key):
    run("--address", "head:6379", "our config", key="ours")
    assert run(*arguments.split(), key=key).caller("Bearer ours").tenant.name == "key-1"


def test_a_config_with_a_builder_of_its_own_is_known_by_its_applications_name(run):
    run("our config", key="first")
    assert run("wrapped", key="second").caller("Bearer second").tenant.name == "key-1"


def test_a_run_that_ended_unread_is_logged_and_closes_a_server_that_has_no_other_key(run, monkeypatch):
    lines = []
    monkeypatch.setattr(runs.logger, "warning", lines.append)
    assert not run("--non-blocking", "other.app", running=False).unread
    assert not run("stopped.yaml", running=False).unread
    keys = run("--non-blocking", "configs/prod.yaml", running=False)
    assert keys.or_else(ApiKeys()).unread and not keys.or_else(ApiKeys(["the node's"])).unread
    assert len(lines) == 1 and "--non-blocking" in lines[0]
    assert not run("our config").unread
    run("our config", key="ours")
    assert len(run("--non-blocking", "prod.yaml", running=False)) == 1


@pytest.mark.slow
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
