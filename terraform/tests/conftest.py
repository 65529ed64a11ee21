import json
import os
import secrets
from pathlib import Path

import pytest

from terraform.tests import kuberay
from terraform.tests.api_server import api_server
from terraform.tests.rendering import ROOT, Rendered, applied, terraform
from tests.conftest import reference_files  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all the tests of an example, and one the other tests of a file, so no fixture is made twice."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "installation" not in item.fixturenames:  # those are long and share nothing
            item.add_marker(pytest.mark.xdist_group(parameters.get("example_name", item.path.stem)))


@pytest.fixture(scope="session")
def folder():
    """An initialised copy of terraform/."""
    if "VL_SERVE_TERRAFORM_FOLDER" not in os.environ:
        pytest.skip("terraform/check runs these tests")
    return Path(os.environ["VL_SERVE_TERRAFORM_FOLDER"])


@pytest.fixture(scope="session", params=sorted(path.stem for path in ROOT.glob("terraform/examples/*.tfvars")))
def example_name(request):
    return request.param


@pytest.fixture(scope="session")
def example(folder, example_name):
    return applied(folder, example_name)


@pytest.fixture(scope="session")
def server(folder, tmp_path_factory):
    """An API server, with KubeRay's schema if VL_SERVE_REFERENCE_FILES holds it."""
    files = os.environ.get("VL_SERVE_REFERENCE_FILES")
    definitions = kuberay.definitions(files and Path(files, "kuberay/ray.io_rayservices.yaml"))
    with api_server(tmp_path_factory.mktemp("kubernetes"), definitions) as server:
        yield server


@pytest.fixture
def restricted(server):
    """A new namespace at Pod Security's restricted level."""
    name = f"restricted-{secrets.token_hex(4)}"
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    server.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    return name


@pytest.fixture
def plan_service(folder, tmp_path):
    """Plans the service module by itself, with the real Helm provider and no cluster."""

    def plan(config_text, **variables):
        (tmp_path / "config.yaml").write_bytes(config_text.encode())
        variables |= {"namespace": "models", "image": "vl-serve:0.1.0", "secret": {"name": "keys"}}
        variables |= {"serve_config": str(tmp_path / "config.yaml"), "install_operator": False}
        (tmp_path / "plan.tfvars.json").write_text(json.dumps(variables))
        module = folder / "modules/service"
        options = ["-lock=false", f"-var-file={tmp_path}/plan.tfvars.json", f"-out={tmp_path}/plan"]
        result = terraform(module, "plan", *options)
        assert result.returncode == 0, result.stderr
        values = json.loads(terraform(module, "show", "-json", f"{tmp_path}/plan").stdout)["planned_values"]
        return Rendered(values["root_module"])

    return plan
