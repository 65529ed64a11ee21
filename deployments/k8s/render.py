"""Prints what Terraform's service module would install, for `kubectl apply`. It needs no provider and no cluster.

    python deployments/k8s/render.py > deployments/k8s/rayservice.yaml

Its arguments are Terraform's -var and -var-file, for the variables of terraform/modules/service.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
MODULE = "terraform/modules/service"
DEFAULTS = {
    "namespace": "vl-serve",
    "serve_config": str(ROOT / "configs/prod.yaml"),
    "image": "images.example.com/vl-serve:0.2.0",
    "image_pull_secrets": ["vl-serve-pull"],
    "secret": {"name": "vl-serve"},
    "node_cache_path": None,
}
HEADER = """\
# vl-serve on KubeRay 1.7 or later: see docs/deploying.md. deployments/k8s/render.py writes this from Terraform's
# service module. Run it again for another model or number of GPUs, since the pods follow from the Serve config.
"""
RUNTIME_CLASS_HINT = "# runtimeClassName: nvidia # where a GPU node's default runtime gives containers no GPU"


def manifests(arguments: list[str]) -> list[dict[str, Any]]:
    terraform = shutil.which("terraform") or shutil.which("tofu") or sys.exit("This needs terraform or tofu on PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        # The module finds the alert rules by a relative path.
        module = shutil.copytree(ROOT / MODULE, Path(scratch, MODULE), ignore=shutil.ignore_patterns("main.tf", ".*"))
        Path(scratch, "deployments").symlink_to(ROOT / "deployments")
        (module / "terraform.tfvars.json").write_text(json.dumps(DEFAULTS))
        command = [terraform, f"-chdir={module}", "apply", "-auto-approve", "-input=false", *map(_absolute, arguments)]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            sys.exit(1)
        outputs = json.loads((module / "terraform.tfstate").read_text())["outputs"]
    return [yaml.safe_load(text) for text in outputs["manifests"]["value"]]


def _absolute(argument: str) -> str:
    """Terraform runs in another folder."""
    for prefix in ("-var-file=", "-var=serve_config=", "serve_config="):
        if argument.startswith(prefix):
            return prefix + str(Path(argument.removeprefix(prefix)).absolute())
    return argument


class _Dumper(yaml.SafeDumper):
    """Writes the Serve config as a block, with its comments."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def render(arguments: list[str]) -> str:
    text = yaml.dump_all(manifests(arguments), Dumper=_Dumper, default_flow_style=None, width=120, allow_unicode=True)
    if "runtimeClassName:" not in text:  # a pod that names a class which the cluster lacks is refused
        before, field, after = text.rpartition("          serviceAccountName:")  # the engines' is the last
        text = f"{before}          {RUNTIME_CLASS_HINT}\n{field}{after}"
    return HEADER + text


if __name__ == "__main__":
    print(render(sys.argv[1:]), end="")
