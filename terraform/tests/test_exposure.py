"""Clients reach the ingress and nothing else, and nothing in the cluster holds more rights than it needs."""

import json

import yaml

from terraform.tests.rendering import environment, selects
from vl_serve.settings import Settings


def serve_port(example):
    return yaml.safe_load(example.config_text)["http_options"]["port"]


def test_the_load_balancer_leads_only_to_the_ingress_pods_http_port(example):
    binding, service = example.manifest("TargetGroupBinding")["spec"], example.manifest("Service")
    assert binding["targetGroupARN"] == example.resources("aws_lb_target_group")[0]["arn"]
    assert binding["serviceRef"]["name"] == service["metadata"]["name"]
    assert service["spec"]["ports"] == [{"name": binding["serviceRef"]["port"], "port": serve_port(example)}]
    labels = {role: group["template"]["metadata"]["labels"] for role, group in example.groups.items()}
    assert [role for role in labels if selects(service["spec"]["selector"], labels[role])] == ["ingress"]
    (egress,) = example.resources("aws_vpc_security_group_egress_rule")
    assert egress["from_port"] == egress["to_port"] == serve_port(example)


def test_rays_own_ports_are_closed_to_other_pods(example):
    policy = example.manifest("NetworkPolicy")["spec"]
    for group in example.groups.values():
        assert selects(policy["podSelector"]["matchLabels"], group["template"]["metadata"]["labels"])
    open_ports = {port["port"] for rule in policy["ingress"] if "from" not in rule for port in rule["ports"]}
    head_ports = example.groups["head"]["template"]["spec"]["containers"][0]["ports"]
    assert {port["name"] for port in head_ports if port["containerPort"] in open_ports} == {"serve", "metrics"}
    assert example.cluster["authOptions"] == {"mode": "token"}


def test_kubernetes_makes_no_load_balancer_that_could_outlive_a_destroy(example):
    assert example.manifest("Service")["spec"]["type"] == example.groups["head"]["serviceType"] == "ClusterIP"
    assert "serveService" not in example.manifest("RayService")["spec"]
    assert not any("Create" in policy["policy"] for policy in example.resources("aws_iam_role_policy"))


def test_an_examples_load_balancer_has_tls_and_admits_only_the_listed_clients(example, example_name):
    (balancer,), (listener,) = example.resources("aws_lb"), example.resources("aws_lb_listener")
    rules = [rule for rule in example.resources("aws_vpc_security_group_ingress_rule") if rule["cidr_ipv4"]]
    assert (balancer["internal"], listener["protocol"], [(rule["cidr_ipv4"], rule["to_port"]) for rule in rules]) == {
        "7b": (True, "HTTPS", [("10.0.0.0/16", 443)]),
        "72b": (False, "HTTPS", [("198.51.100.0/24", 443)]),
    }[example_name]


def test_the_load_balancer_waits_longer_than_the_fleet_and_less_than_the_proxy(example):
    fleet = Settings.from_mapping(example.application["args"]).fleet
    keep_alive = int(environment(example.groups["ingress"])["RAY_SERVE_HTTP_KEEP_ALIVE_TIMEOUT_S"]["value"])
    assert fleet.replica_timeout_s < example.resources("aws_lb")[0]["idle_timeout"] < keep_alive


def test_nodes_are_private_and_encrypted_and_lend_pods_no_role(example):
    private = {each["id"] for each in example.resources("aws_subnet") if "private" in each["tags"]["Name"]}
    assert {subnet for group in example.resources("aws_eks_node_group") for subnet in group["subnet_ids"]} <= private
    for template in example.resources("aws_launch_template"):
        (metadata,) = template["metadata_options"]
        assert (metadata["http_tokens"], metadata["http_put_response_hop_limit"]) == ("required", 1)
        assert template["block_device_mappings"][0]["ebs"][0]["encrypted"] == "true"


def test_our_policies_change_only_this_clusters_resources(example):
    policies = [json.loads(each["policy"]) for each in example.resources("aws_iam_role_policy")]
    statements = [statement for policy in policies for statement in policy["Statement"]]
    unscoped = [each for each in statements if each["Resource"] == "*" and "Condition" not in each]
    assert all(action.split(":")[1].startswith(("Describe", "Get")) for each in unscoped for action in each["Action"])
    assert not any("*" in action for each in statements for action in each["Action"])
