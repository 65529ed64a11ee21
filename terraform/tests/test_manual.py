"""The commands of docs/deploying.md that need no Docker and no AWS. test_lifecycle.py runs those for Terraform."""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from terraform.tests.rendering import MANUAL, ROOT, code_blocks
from vl_serve.cli import flags, parse
from vl_serve.settings import LaunchSettings

COMMANDS = [line for block in code_blocks("bash") for line in block.replace("\\\n", "").splitlines()]
IMAGE = "registry.test/team/vl-serve:7"


@pytest.mark.parametrize("source", ["deployment.yaml", "rayservice.yaml", "render.py"])
def test_a_manifest_is_applied_with_the_readers_image_and_key(server, restricted, source):
    (secret,) = (each for each in COMMANDS if "create secret" in each)
    (apply,) = (each for each in COMMANDS if f"deployments/k8s/{source}" in each)
    script = f"{secret}\n{apply}".replace("-n vl-serve", f"-n {restricted}").replace("python ", f"{sys.executable} ")
    environment = os.environ | {"IMAGE": IMAGE, "VL_SERVE_API_KEY": "not-a-real-api-key"}
    environment |= {"KUBECONFIG": str(server.kubeconfig), "KUBECACHEDIR": str(server.folder / "cache")}
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=ROOT, env=environment, check=True, timeout=120)

    made = server.kubectl("get", "deployments,rayservices", "-n", restricted, "--output=yaml").stdout
    assert set(re.findall(r"(?m)^[ -]+image: (\S+)", made)) == {IMAGE}
    assert list(server.get("secret", "vl-serve", "-n", restricted)["data"]) == ["api-key"]
    assert [each["port"] for each in server.get("service", "vl-serve", "-n", restricted)["spec"]["ports"]] == [8000]


def test_docker_runs_the_built_image_on_the_published_port_with_its_cache():
    (run,) = (shlex.split(each) for each in COMMANDS if each.startswith("docker run"))
    (tag,) = set(re.findall(r"docker build --tag (\S+)", MANUAL))
    launch = LaunchSettings.from_mapping(flags.given(parse(run[run.index(tag) + 1 :]), LaunchSettings))
    assert (launch.host, str(launch.port)) == ("0.0.0.0", run[run.index("-p") + 1].split(":")[1])
    assert f"XDG_CACHE_HOME={run[run.index('-v') + 1].split(':')[1]} " in (ROOT / "Dockerfile").read_text()


def test_every_image_has_the_projects_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    files = [*ROOT.glob("deployments/k8s/*.yaml"), *ROOT.glob("terraform/examples/*")]
    text = MANUAL + "".join(path.read_text() for path in files)
    assert set(re.findall(r"vl-serve:(\d[\d.]*\d)", text)) == {version}


def test_the_variables_that_it_explains_exist():
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", MANUAL[MANUAL.index("\n## Terraform") : MANUAL.index("### Buckets")])
    declared = re.findall(r'(?m)^variable "(\w+)"', (ROOT / "terraform/variables.tf").read_text())
    explained = re.findall(r"`(\w+)`", " ".join(first_cells))
    assert explained and set(explained) <= set(declared)
