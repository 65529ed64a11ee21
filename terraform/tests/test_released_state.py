"""A state made by version 0.1.0 plans without replacing anything.

The mock providers know nothing of what forces a replacement, so this plans with the real AWS provider, against a
stand-in on loopback for the few look-ups that a plan makes. released/state.json is that version's 7B example: the
values that the real provider planned for it, with those known only after an apply taken from the mock providers.
"""

import json
import os
from urllib.parse import parse_qs

import pytest

from terraform.tests.rendering import ROOT, applied, terraform
from testbed.stores import LoopbackStore

RELEASED = ROOT / "terraform/tests/released"


class LoopbackAws(LoopbackStore):
    def answer(self, request, path, query):
        if path == "/addons/supported-versions":
            version = {"addonVersion": "v1.0.0-eksbuild.1", "compatibilities": [{"defaultVersion": True}]}
            return 200, {}, json.dumps({"addons": [{"addonVersions": [version]}]}).encode()
        [action] = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())["Action"]
        zones = "".join(f"<item><zoneName>us-west-2{each}</zoneName></item>" for each in "abcd")
        offers = "".join(f"<item><location>us-west-2{each}</location></item>" for each in "acd")
        body = {
            "GetCallerIdentity": "<GetCallerIdentityResult><Account>111122223333</Account>"
            "<Arn>arn:aws:iam::111122223333:user/mock</Arn></GetCallerIdentityResult>",
            "DescribeAvailabilityZones": f"<availabilityZoneInfo>{zones}</availabilityZoneInfo>",
            "DescribeInstanceTypeOfferings": f"<instanceTypeOfferingSet>{offers}</instanceTypeOfferingSet>",
        }.get(action)
        return (200, {}, f"<{action}Response>{body}</{action}Response>".encode()) if body else (400, {}, b"")


def plan(folder, scratch, addresses, *arguments):
    """The changes to some resources of the released example."""
    with LoopbackAws() as aws:
        environment = os.environ | aws.environment | {"TF_VAR_api_key": "not-a-real-api-key"}
        options = ["-refresh=false", "-lock=false", f"-var-file={RELEASED}/7b.tfvars", f"-out={scratch}/plan"]
        options.append("-var=allow_plain_http=true")
        result = terraform(folder, "plan", *options, *arguments, *(f"-target={a}" for a in addresses), env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(terraform(folder, "show", "-json", f"{scratch}/plan").stdout)["resource_changes"]


@pytest.fixture(scope="module")
def resources():
    return json.loads((RELEASED / "state.json").read_text())["resources"]


@pytest.fixture
def actions(folder, resources, tmp_path):
    of_aws = [each for each in resources if each["type"].startswith("aws_")]
    state = json.loads((RELEASED / "state.json").read_text()) | {"resources": of_aws}
    (tmp_path / "state.json").write_text(json.dumps(state))

    def actions(*arguments):
        addresses = [f"{each['module']}.{each['type']}.{each['name']}" for each in of_aws]
        changes = plan(folder, tmp_path, addresses, f"-state={tmp_path}/state.json", *arguments)
        assert len(changes) >= sum(len(each["instances"]) for each in of_aws)
        return {each["address"].removeprefix("module.cluster."): each["change"]["actions"] for each in changes}

    return actions


def test_no_aws_resource_is_replaced_or_destroyed(actions):
    planned = actions()
    assert [address for address in planned if "delete" in planned[address]] == []
    assert planned["aws_eks_cluster.this"] == ["no-op"]
    assert {planned[address][0] for address in planned if address.startswith("aws_eks_node_group")} == {"update"}


def test_the_plan_would_show_a_replacement(actions):
    assert "delete" in actions("-var=cpu_instance_type=m6i.2xlarge")["aws_eks_node_group.cpu"]


def test_the_add_ons_the_service_and_the_namespace_keep_their_addresses_and_names(folder, resources):
    """Their providers cannot plan without the network. A change of these fields is what replaces one.

    The operator is replaced, which test_lifecycle.py applies.
    """

    def identity(values):
        named = values["metadata"][0] if "chart" not in values else values
        return named["name"], named.get("namespace")

    root = applied(folder, "7b", f"-var-file={RELEASED}/7b.tfvars").root_module
    modules = (root, *root["child_modules"])
    now = {(m.get("address"), each["type"], each["name"]): each["values"] for m in modules for each in m["resources"]}
    released = [each for each in resources if not each["type"].startswith("aws_") and each["name"] != "operator"]
    assert len(released) == 6
    for each in released:
        assert identity(now[each.get("module"), each["type"], each["name"]]) == identity(
            each["instances"][0]["attributes"]
        )
