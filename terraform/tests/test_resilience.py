"""What keeps the service up through the loss of a node, starts a replica quickly, and tells the operator."""

import base64
import email
import json
import shutil

import pytest
import yaml

from terraform.tests.rendering import ROOT, applied, environment, may_use_kms, selects
from testbed.alerts import check_rules

PROD = (ROOT / "configs/prod.yaml").read_text()


def two_engines(config):
    assert "min_replicas: 1" in config
    return config.replace("min_replicas: 1", "min_replicas: 2")


def gpu_groups(rendered):
    return [group for group in rendered.resources("aws_eks_node_group") if group["taint"]]


def budgets(rendered):
    """The pods of each role that an eviction must leave."""
    labels = {role: group["template"]["metadata"]["labels"] for role, group in rendered.groups.items()}
    specs = [each["spec"] for each in rendered.manifests("PodDisruptionBudget")]
    return {r: s["minAvailable"] for s in specs for r in labels if selects(s["selector"]["matchLabels"], labels[r])}


@pytest.fixture(scope="module")
def spot_from_s3(folder, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "config.yaml"
    config.write_text(two_engines(PROD).replace("model: Qwen/", "model: s3://our-weights/v1/"))
    groups = '[{instance_type="g6e.2xlarge",spot=true},{instance_type="g6e.2xlarge"}]'
    variables = (f"serve_config={config}", f"gpu_node_groups={groups}", "weights_bucket=our-weights")
    return applied(folder, "7b", *(f"-var={each}" for each in variables))


def test_an_example_has_no_spot_node_and_two_ingresses_that_are_spread_and_evicted_in_turn(example):
    assert {group["capacity_type"] for group in gpu_groups(example)} == {"ON_DEMAND"}
    assert example.chart_values("aws-node-termination-handler") is None
    assert example.deployments["ingress"]["autoscaling_config"]["min_replicas"] == 2
    assert budgets(example) == {"ingress": 1}
    for role, keys in {"ingress": {"hostname", "zone"}, "engine": {"zone"}}.items():
        template = example.groups[role]["template"]
        spreads = template["spec"]["topologySpreadConstraints"]
        assert {each["topologyKey"].partition("/")[2] for each in spreads} == keys
        assert all(each["labelSelector"]["matchLabels"] == template["metadata"]["labels"] for each in spreads)


def test_nodes_are_repaired_and_updated_one_at_a_time(example):
    for group in example.resources("aws_eks_node_group"):
        assert group["node_repair_config"][0]["enabled"] and group["update_config"][0]["max_unavailable"] == 1
    (agent,) = (each for each in example.resources("aws_eks_addon") if "monitoring" in each["addon_name"])
    exporter = example.chart_values("dcgm-exporter")
    for group in gpu_groups(example):
        assert selects(exporter["nodeSelector"], group["labels"])
        for values in (json.loads(agent["configuration_values"])["dcgmAgent"], exporter):
            assert [each["key"] for each in values["tolerations"]] == [each["key"] for each in group["taint"]]
    assert exporter["serviceMonitor"]["enabled"] == bool(example.manifests("PrometheusRule"))


def test_weights_and_kernels_are_cached_on_the_nodes_nvme(example):
    for template in example.resources("aws_launch_template"):
        if "-cpu-" not in template["name_prefix"]:
            (part,) = email.message_from_bytes(base64.b64decode(template["user_data"])).get_payload()
            assert part.get_content_type() == "application/node.eks.aws"
            assert yaml.safe_load(part.get_payload())["spec"] == {"instance": {"localStorage": {"strategy": "RAID0"}}}
    engine = example.groups["engine"]
    (cache,) = (each for each in engine["template"]["spec"]["volumes"] if each["name"] == "cache")
    assert cache["hostPath"]["path"].startswith("/mnt/k8s-disks/0/")
    for name in ("HF_HOME", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        assert environment(engine)[name]["value"].split("/")[1] == "cache"


def test_a_reservation_has_a_launch_template_of_its_own(example, example_name):
    specifications = [each["capacity_reservation_specification"] for each in example.resources("aws_launch_template")]
    reserved = [each[0]["capacity_reservation_target"][0]["capacity_reservation_id"] for each in specifications if each]
    groups = [group["node_group_name"] for group in gpu_groups(example) if "-cr-" in group["node_group_name"]]
    assert reserved == {"7b": [], "72b": ["cr-00000000000000000"]}[example_name]
    assert groups == [f"p5-48xlarge-{id}-us-west-2a" for id in reserved]


def test_every_process_logs_to_its_container_and_files_are_rotated(example):
    for group in example.groups.values():
        assert environment(group)["RAY_LOG_TO_STDERR"]["value"] == "1"
        assert 0 < int(environment(group)["RAY_ROTATION_MAX_BYTES"]["value"]) <= 2**26


def test_a_spot_notice_evicts_the_engine_and_no_budget_holds_it(spot_from_s3):
    handler = spot_from_s3.chart_values("aws-node-termination-handler")
    assert handler["enableSpotInterruptionDraining"]
    assert handler["daemonsetNodeSelector"] == {"eks.amazonaws.com/capacityType": "SPOT"}
    assert [each["key"] for each in handler["daemonsetTolerations"]] == ["nvidia.com/gpu"]
    assert budgets(spot_from_s3) == {"ingress": 1}


def s3_rights(rendered):
    policies = [json.loads(each["policy"]) for each in rendered.resources("aws_iam_role_policy")]
    statements = [each for policy in policies for each in policy["Statement"]]
    return {action: each["Resource"] for each in statements for action in each["Action"] if action.startswith("s3:")}


def test_every_ray_pod_may_read_the_private_bucket_and_do_nothing_else(spot_from_s3):
    (bucket,), (block,) = map(spot_from_s3.resources, ("aws_s3_bucket", "aws_s3_bucket_public_access_block"))
    assert bucket["bucket"] == "our-weights" and block["block_public_policy"] and block["restrict_public_buckets"]
    arn = "arn:aws:s3:::our-weights"
    assert s3_rights(spot_from_s3) == {"s3:ListBucket": arn, "s3:GetObject": f"{arn}/*"}
    for action, path, allowed in [
        ("kms:Decrypt", "our-weights/v1/config.json", True),
        ("kms:Decrypt", "other/config.json", False),
        ("kms:GenerateDataKey", "our-weights", False),
    ]:
        assert may_use_kms(spot_from_s3, "read-our-weights", action, "s3.us-west-2", path) == allowed
    account = spot_from_s3.manifest("ServiceAccount")["metadata"]["name"]
    (namespace,) = (each["metadata"][0]["name"] for each in spot_from_s3.resources("kubernetes_namespace_v1"))
    associations = spot_from_s3.resources("aws_eks_pod_identity_association")
    assert (namespace, account) in {(each["namespace"], each["service_account"]) for each in associations}
    assert {group["template"]["spec"]["serviceAccountName"] for group in spot_from_s3.groups.values()} == {account}


def test_a_model_on_the_hub_brings_no_bucket_and_no_right(example):
    assert example.resources("aws_s3_bucket") == [] and s3_rights(example) == {}


def test_the_installed_rules_see_this_services_faults_beside_a_healthy_one(plan_service, tmp_path):
    rule = plan_service(PROD, monitor_labels={"release": "prometheus"}).manifest("PrometheusRule")
    assert rule["metadata"]["labels"] == {"release": "prometheus"}
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on PATH")
    check_rules(rule["spec"], tmp_path, 'job="vl-serve",namespace="models"', 'job="other",namespace="models"')


def test_the_engines_budget_and_the_alert_follow_min_replicas(plan_service):
    rendered = plan_service(two_engines(PROD), monitor_labels={})
    assert budgets(rendered) == {"ingress": 1, "engine": 1}
    rules = {each["alert"]: each["expr"] for each in rendered.manifest("PrometheusRule")["spec"]["groups"][0]["rules"]}
    assert rules["VlServeBelowMinimum"].endswith("< 2")


def test_the_pods_may_read_the_buckets_of_adapters(folder, tmp_path):
    adapters = "lora_modules: {a: s3://tuned/a}\n      allowed_lora_sources: [s3://uploads/new, hf://us]"
    (tmp_path / "config.yaml").write_text(PROD.replace("dtype: bfloat16", adapters))
    rendered = applied(folder, "7b", f"-var=serve_config={tmp_path}/config.yaml")
    names = {each["name"] for each in rendered.resources("aws_iam_role_policy")}
    assert {name for name in names if name.startswith("read-")} == {"read-tuned", "read-uploads"}
