"""Terraform's real Helm and Kubernetes providers install, upgrade and destroy the service on a real API server.

A module of fixed outputs stands in for the AWS cluster. The operator and its chart are the stand-ins of kuberay.py.
"""

import base64
import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from terraform.tests import kuberay
from terraform.tests.rendering import MANUAL, ROOT, code_blocks, terraform
from vl_serve.http.keys import ApiKeys

KEY = "not-a-real-api-key"
JOB_FILE = ROOT / "terraform/examples/rayjob.yaml"
RELEASES = ["14b9100", "ab69c18"]
OLD_OPERATOR = "module.service.module.operator[0].helm_release.this"
VARIABLES = {"region": "us-west-2", "image": "vl-serve:0.1.0", "api_key": KEY, "monitor_labels": {"a": "b"}}
VARIABLES |= {"admin_cidrs": [], "gpu_node_groups": []}
FOLDERS = ["terraform", "configs", "deployments"]


def extract(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, *FOLDERS], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit {commit}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


class Installation:
    """A folder of Terraform whose state outlasts a change of its source."""

    def __init__(self, root, folder, server):
        self._root, self._folder, self._server = root, folder, server
        self.source = root / "source"
        # The root's providers ask the AWS CLI for their token.
        credential = {"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential"}
        (root / "aws").write_text(f"#!/bin/sh\necho '{json.dumps(credential | {'status': {'token': server.token}})}'\n")
        (root / "aws").chmod(0o700)
        self._environment = os.environ | {"PATH": f"{root}:{os.environ['PATH']}", "HOME": str(root)}

    def check_out(self, commit=None):
        shutil.rmtree(self.source, ignore_errors=True)
        if commit:
            extract(commit, self.source)
        else:
            for name in FOLDERS:
                shutil.copytree(self._folder.parent / name, self.source / name, ignore=shutil.ignore_patterns(".*"))
        for path in self.source.glob("terraform/modules/*/main.tf"):
            stand_in = f'chart = "{ROOT}/terraform/tests/stand_ins/kuberay-operator"'
            path.write_text(re.sub(r'repository *= .*\n *chart *= "kuberay-operator"', stand_in, path.read_text()))
        self._replace_cluster_module()
        providers = self.source / "terraform/providers.tf"  # AWS's would only take seconds to load
        providers.write_text(re.sub(r'(?ms)^ +aws += [^\n]*|^provider "aws" \{.*?^\}', "", providers.read_text()))

    def _replace_cluster_module(self):
        module = self.source / "terraform/modules/cluster"
        variables = re.findall(r'(?m)^variable "(\w+)"', (module / "variables.tf").read_text())
        outputs = {
            "api": {
                "cluster_name": "a",
                "host": self._server.url,
                "ca_certificate": self._server.certificate.read_text(),
            },
            "url": "http://lb.test",
            "load_balancer": {"dns_name": "lb.test", "target_group_arn": "arn:mock", "idle_timeout_s": 60},
            "node_selectors": {"cpu": {"vl-serve/node": "cpu"}, "gpu": {"vl-serve/node": "gpu"}},
            "node_cache_path": "/mnt/cache",
            "redis": None,
            "vpc_id": "vpc-0",
        }
        shutil.rmtree(module)
        module.mkdir()
        config = {
            "variable": {name: {"default": None} for name in variables},
            "output": {name: {"value": value} for name, value in outputs.items()},
        }
        (module / "main.tf.json").write_text(json.dumps(config))

    def run(self, command, within, variables, **environment):
        folder = self.source / within
        (folder / "terraform.tfvars.json").write_text(json.dumps(variables))
        if not (folder / ".terraform").exists():
            result = terraform(folder, "init", f"-plugin-dir={os.environ['VL_SERVE_TERRAFORM_PLUGINS']}")
            assert result.returncode == 0, result.stderr
        arguments = [command, "-auto-approve", "-no-color", f"-state={self._root}/state.json"]
        result = terraform(folder, *arguments, env=self._environment | environment)
        assert result.returncode == 0, result.stderr
        return result.stdout


@pytest.fixture
def installation(folder, server, tmp_path):
    with kuberay.operator(server):
        yield Installation(tmp_path, folder, server)


def uid(server, kind, namespace, name="vl-serve"):
    return server.get(kind, name, "-n", namespace)["metadata"]["uid"]


def run_batch_job(server):
    """As the manual does it."""
    command = re.search(r"#\s+kubectl (.*) examples/rayjob.yaml", JOB_FILE.read_text())[1]
    assert f"kubectl {command} examples/rayjob.yaml" in MANUAL
    server.kubectl(*command.split(), JOB_FILE)
    patch = json.dumps({"metadata": {"finalizers": [kuberay.FINALIZER]}})
    server.kubectl("patch", "rayjob/read-pages", "-n", "vl-serve", "--type=merge", "--patch", patch)
    return uid(server, "rayjob", "vl-serve", "read-pages")


def keys_of_a_pod(server):
    """Those that an ingress pod would read from its environment, and the one that Prometheus would send."""
    data = server.get("secret", "vl-serve", "-n", "vl-serve")["data"]
    secret = {name: base64.b64decode(value).decode() for name, value in data.items()}
    cluster = server.get("rayservice", "vl-serve", "-n", "vl-serve")["spec"]["rayClusterConfig"]
    variables = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["env"]
    entries = {each["name"]: each["valueFrom"]["secretKeyRef"]["key"] for each in variables if "valueFrom" in each}
    (endpoint,) = server.get("servicemonitor", "vl-serve", "-n", "vl-serve")["spec"]["endpoints"]
    keys = ApiKeys.from_environment({name: secret[entry] for name, entry in entries.items() if entry in secret})
    return keys, secret[endpoint["authorization"]["credentials"]["key"]]


@pytest.mark.parametrize("release", [None, *RELEASES], ids=lambda release: f"from {release or 'nothing'}")
def test_the_root_is_applied_runs_a_batch_job_twice_and_is_destroyed(installation, server, release):
    if release:
        installation.check_out(release)
        installation.run("apply", "terraform", VARIABLES)
        before = uid(server, "rayservice", "vl-serve")

    installation.check_out()
    changes = installation.run("apply", "terraform", VARIABLES)
    if release:
        assert uid(server, "rayservice", "vl-serve") == before
        assert re.findall(r"(?m)^(\S+): Destroying", changes) == [OLD_OPERATOR]
        # Two operators would each start a new Ray cluster.
        assert changes.index(f"{OLD_OPERATOR}: Destruction complete") < changes.index("helm_release.service: Modifying")

    keys, scrapers_key = keys_of_a_pod(server)
    assert keys.accepts_metrics_key(f"Bearer {scrapers_key}") and keys.caller(f"Bearer {KEY}") and len(keys) == 1
    assert run_batch_job(server) != run_batch_job(server)
    (peers,) = list(yaml.safe_load_all(JOB_FILE.read_text()))[1]["spec"]["ingress"]
    (operator,) = server.get("serviceaccounts", "-A", "--field-selector=metadata.name=kuberay-operator")["items"]
    home = server.get("namespace", operator["metadata"]["namespace"])["metadata"]["labels"]
    assert peers["from"][1]["namespaceSelector"]["matchLabels"].items() <= home.items()

    installation.run("destroy", "terraform", VARIABLES)
    assert "vl-serve" not in server.kubectl("get", "namespaces").stdout
    assert "kuberay" not in server.kubectl("get", "clusterroles,serviceaccounts", "-A").stdout


@pytest.mark.parametrize("release", RELEASES)
def test_the_cluster_module_keeps_every_released_address(tmp_path, release):
    """The stand-in for that module hides them from the other tests here."""

    def addresses(root):
        text = "".join(path.read_text() for path in root.glob("terraform/modules/cluster/*.tf"))
        return set(re.findall(r'(?m)^resource "(\w+)" "(\w+)"', text))

    extract(release, tmp_path)
    assert set() < addresses(tmp_path) <= addresses(ROOT)


def test_a_released_state_is_destroyed_without_an_upgrade(installation, server):
    installation.check_out(RELEASES[-1])
    installation.run("apply", "terraform", VARIABLES)
    installation.check_out()
    installation.run("destroy", "terraform", VARIABLES)
    assert "vl-serve" not in server.kubectl("get", "namespaces").stdout


def test_the_service_module_is_upgraded_in_a_restricted_namespace_and_destroyed(installation, server, restricted):
    server.create({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "gpu"}, "handler": "a"})
    (block,) = code_blocks("hcl")
    block = re.sub(r'(namespace *= )"vl-serve"', rf'\1"{restricted}"', block).replace("./vl-serve/", "./")

    def run(command, *more_lines):
        (installation.source / "main.tf").write_text("\n".join([block.removesuffix("}\n"), *more_lines, "}"]))
        return installation.run(command, ".", {}, KUBE_CONFIG_PATH=str(server.kubeconfig))

    def pods():
        return kuberay.pods(server.get("rayservice", "vl-serve", "-n", restricted)["spec"]["rayClusterConfig"])

    installation.check_out(RELEASES[-1])
    run("apply")
    assert "hostPath" in server.refusal(*pods(), namespace=restricted)

    options = ['runtime_class = "gpu"', 'image_pull_secrets = ["registry"]']
    options.append('tolerations = [{ key = "team", value = "vision" }, { key = "spot", operator = "Exists" }]')
    installation.check_out()
    assert "0 added, 2 changed, 0 destroyed" in run("apply", *options)
    assert server.refusal(*pods(), namespace=restricted) == ""
    specs = [pod["spec"] for pod in pods()]
    assert [spec.get("runtimeClassName") for spec in specs] == [None, None, "gpu"]
    for spec in specs:
        assert spec["imagePullSecrets"] == [{"name": "registry"}]
        assert [each["key"] for each in spec["tolerations"]][-2:] == ["team", "spot"]

    run("destroy", *options)
    assert server.get("rayservices,services,networkpolicies,secrets", "-n", restricted)["items"] == []
