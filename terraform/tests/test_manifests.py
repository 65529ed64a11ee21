"""A real API server takes the files for `kubectl apply`, and admits their pods at Pod Security's restricted level."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
from ray.dashboard.http_server_agent import PUBLIC_EXACT_PATHS

from terraform.tests import kuberay
from terraform.tests.rendering import ROOT, selects
from testbed.clusters import wait_until
from vl_serve.cli import flags, parse
from vl_serve.http import keys
from vl_serve.http.routes import ROUTES
from vl_serve.settings import LaunchSettings

FILES = ROOT / "deployments/k8s"
DEPLOYMENT, SERVICE = yaml.safe_load_all((FILES / "deployment.yaml").read_text())
RAY_CLUSTER = next(yaml.safe_load_all((FILES / "rayservice.yaml").read_text()))["spec"]["rayClusterConfig"]
KEY_VARIABLES = {keys.KEY_VARIABLES[0], keys.NAMED_KEYS_VARIABLE, keys.ADMIN_KEY_VARIABLE, keys.METRICS_KEY_VARIABLE}


def render(*arguments):
    command = [sys.executable, FILES / "render.py", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_the_rayservice_is_what_terraform_renders(folder):
    stale = "Run: python deployments/k8s/render.py > deployments/k8s/rayservice.yaml"
    assert render().stdout == (FILES / "rayservice.yaml").read_text(), stale


def test_another_config_is_rendered_with_its_own_pods_or_refused(folder):
    text = render("-var", "serve_config=configs/prod-72b.yaml", "-var=runtime_class=gpu").stdout
    spec = next(yaml.safe_load_all(text))["spec"]
    engine = spec["rayClusterConfig"]["workerGroupSpecs"][1]["template"]["spec"]
    assert spec["serveConfigV2"] == (ROOT / "configs/prod-72b.yaml").read_text()
    assert (engine["runtimeClassName"], engine["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) == (
        "gpu",
        "4",
    )
    refused = render("-var=serve_config=terraform/tests/refused/no-cpus.yaml")
    assert (refused.returncode, refused.stdout) == (1, "") and "num_cpus" in refused.stderr


@pytest.fixture(scope="module")
def nvidia_class(server):
    server.create(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "a"}
    )


def text_of(name, runtime_class):
    text = (FILES / name).read_text()
    return text.replace("# runtimeClassName:", "runtimeClassName:") if runtime_class else text


def check_gpu_pod(spec, runtime_class):
    (container,) = spec["containers"]
    assert {"livenessProbe", "readinessProbe"} <= container.keys()
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert "nvidia.com/gpu" in [each["key"] for each in spec["tolerations"]]
    assert spec["imagePullSecrets"] and spec.get("runtimeClassName") == runtime_class
    assert KEY_VARIABLES.issubset(each["name"] for each in container["env"])
    assert f"USER {spec['securityContext']['runAsUser']}" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("runtime_class", [None, "nvidia"])
def test_the_rayservice_is_applied_and_its_pods_are_admitted(server, restricted, nvidia_class, runtime_class):
    server.kubectl("apply", "-n", restricted, "-f", "-", text=text_of("rayservice.yaml", runtime_class))
    pods = kuberay.pods(server.get("rayservice", "vl-serve", "-n", restricted)["spec"]["rayClusterConfig"])
    assert server.refusal(*pods, namespace=restricted) == ""
    check_gpu_pod(pods[-1]["spec"], runtime_class)


@pytest.mark.parametrize("runtime_class", [None, "nvidia"])
def test_the_deployment_is_applied_and_makes_a_pod_behind_its_service(server, restricted, nvidia_class, runtime_class):
    server.kubectl("apply", "-n", restricted, "-f", "-", text=text_of("deployment.yaml", runtime_class))
    (pod,) = wait_until(lambda: server.get("pods", "-n", restricted)["items"], 60)
    assert selects(SERVICE["spec"]["selector"], pod["metadata"]["labels"])
    check_gpu_pod(pod["spec"], runtime_class)


def test_the_batch_job_and_its_pods_are_admitted(server, restricted):
    text = (ROOT / "terraform/examples/rayjob.yaml").read_text().replace("  namespace: vl-serve\n", "")
    server.kubectl("apply", "-n", restricted, "-f", "-", text=text)
    job = server.get("rayjob", "read-pages", "-n", restricted)["spec"]
    assert server.refusal(*kuberay.pods(job["rayClusterSpec"], job["submitterPodTemplate"]), namespace=restricted) == ""


def test_the_deployments_command_listens_where_it_is_probed_and_stops_in_time():
    pod = DEPLOYMENT["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1]) == ["vl-serve"]
    launch = LaunchSettings.from_mapping(flags.given(parse(container["args"]), LaunchSettings))
    assert (launch.host, container["ports"]) == ("0.0.0.0", [{"name": "serve", "containerPort": launch.port}])
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert ROUTES[container[probe]["httpGet"]["path"]].public
    drain_s = container["lifecycle"]["preStop"]["sleep"]["seconds"] + launch.shutdown_timeout_s
    assert drain_s < pod["terminationGracePeriodSeconds"]


def test_ray_answers_the_liveness_probes_without_a_token():
    for pod in kuberay.pods(RAY_CLUSTER):
        probe = pod["spec"]["containers"][0]["livenessProbe"]["httpGet"]
        assert probe["path"] in PUBLIC_EXACT_PATHS and probe["port"] == DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
