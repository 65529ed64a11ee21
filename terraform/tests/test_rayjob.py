"""The example of a batch job suits KubeRay, the command line, and the cluster that Terraform makes."""

import json
import shlex

import pytest
import ray
import yaml

from terraform.tests.rendering import ROOT, applied, may_use_kms, selects
from vl_serve.cli import parse

ACCOUNT, POLICY, JOB = yaml.safe_load_all((ROOT / "terraform/examples/rayjob.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]
[ENGINES] = CLUSTER["workerGroupSpecs"]
TEMPLATES = [JOB["spec"]["submitterPodTemplate"], CLUSTER["headGroupSpec"]["template"], ENGINES["template"]]


@pytest.fixture(scope="module")
def rendered(folder):
    return applied(folder, "7b", "-var=batch_bucket=my-documents")


def test_it_has_the_images_ray_and_holds_no_gpu_without_end():
    spec = JOB["spec"]
    assert CLUSTER["rayVersion"] == ray.__version__
    assert spec["shutdownAfterJobFinishes"]
    assert (spec["backoffLimit"] + 1) * spec["preRunningDeadlineSeconds"] < spec["activeDeadlineSeconds"]


def test_its_command_asks_for_an_engine_on_each_gpu():
    args = parse(shlex.split(JOB["spec"]["entrypoint"])[1:])
    assert args.data_parallel_size == ENGINES["replicas"] * int(ENGINES["rayStartParams"]["num-gpus"])


def test_its_pods_have_nodes_and_reach_each_other(rendered):
    groups = rendered.resources("aws_eks_node_group")
    for template in TEMPLATES:
        assert any(selects(template["spec"]["nodeSelector"], group["labels"]) for group in groups)
        assert selects(
            POLICY["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"], template["metadata"]["labels"]
        )
    node = yaml.safe_load((ROOT / "terraform/modules/cluster/instance_types.yaml").read_text())["g6e.2xlarge"]
    asked = ENGINES["template"]["spec"]["containers"][0]["resources"]["requests"]
    assert int(asked["cpu"]) < node["cpus"] and int(asked["memory"].removesuffix("Gi")) < 0.85 * node["memory_gib"] - 1


def test_its_account_may_write_the_records_and_nothing_else(rendered):
    associations = rendered.resources("aws_eks_pod_identity_association")
    own = ACCOUNT["metadata"]["namespace"], ACCOUNT["metadata"]["name"]
    assert own in [(each["namespace"], each["service_account"]) for each in associations]
    policies = [json.loads(each["policy"]) for each in rendered.resources("aws_iam_role_policy")]
    [writes] = [each for policy in policies for each in policy["Statement"] if "s3:PutObject" in each["Action"]]
    assert writes["Resource"] == ["arn:aws:s3:::my-documents/records/*"]
    assert parse(shlex.split(JOB["spec"]["entrypoint"])[1:]).output_file.startswith("s3://my-documents/records/")


@pytest.mark.parametrize(
    ("action", "service", "context", "allowed"),
    [
        ("kms:Decrypt", "s3.eu-west-1", "my-documents/scans/a.pdf", True),
        ("kms:Decrypt", "s3.us-west-2", "my-documents", True),  # with an S3 Bucket Key
        ("kms:GenerateDataKey", "s3.us-west-2", "my-documents/records/a.parquet", True),
        ("kms:GenerateDataKey", "s3.us-west-2", "my-documents", True),
        ("kms:Decrypt", "s3.us-west-2", "my-documents-2/a.pdf", False),
        ("kms:Decrypt", "secretsmanager.us-west-2", "my-documents", False),
    ],
)
def test_its_role_may_use_its_buckets_kms_key_through_s3_alone(rendered, action, service, context, allowed):
    assert may_use_kms(rendered, "read-documents-write-records", action, service, context) == allowed
