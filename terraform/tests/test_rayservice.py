"""The rendered RayService is one that KubeRay, Ray Serve and vl-serve all accept."""

import copy
import re

import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from terraform.tests import kuberay
from terraform.tests.rendering import ROOT, environment
from vl_serve.http.keys import KEY_VARIABLES, NAMED_KEYS_VARIABLE
from vl_serve.settings import Settings

PROD = (ROOT / "configs/prod.yaml").read_text()


def test_the_api_server_takes_every_object_and_every_pod(example, server):
    manifests = list(map(yaml.safe_load, example.chart_values("/chart")["manifests"]))
    pods = kuberay.pods(example.cluster)
    for pod in pods:
        del pod["spec"]["serviceAccountName"]  # a dry run does not make it
    assert server.refusal(*manifests, *pods) == ""


def test_a_misspelt_field_fails_kuberays_schema(example, server, reference_files):
    manifest = example.manifest("RayService")
    worker = ["spec", "rayClusterConfig", "workerGroupSpecs", 1]
    for *path, field in (
        ["spec", "serveConfigV2"],
        [*worker, "maxReplicas"],
        [*worker, "template", "spec", "containers", 0, "volumeMounts"],
    ):
        parent = broken = copy.deepcopy(manifest)
        for key in path:
            parent = parent[key]
        parent[field[:-1]] = parent.pop(field)
        assert re.search(rf'unknown field "\S*{field[:-1]}"', server.refusal(broken))


def test_the_serve_config_is_the_examples_file_and_is_valid(example, example_name):
    path = re.search(r'serve_config *= "(.*)"', (ROOT / f"terraform/examples/{example_name}.tfvars").read_text())[1]
    assert example.config_text == (ROOT / "terraform" / path).read_text()
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(example.config_text)).applications
    assert Settings.from_mapping(application.args).engine.model == application.args["model"]


def test_the_manifest_and_the_image_have_one_ray_and_one_user(example):
    assert example.cluster["rayVersion"] == ray.__version__
    assert f"ray=={ray.__version__}" in (ROOT / "constraints.txt").read_text().split()
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert "-c constraints.txt" in dockerfile
    (user,) = re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE)
    assert {group["template"]["spec"]["securityContext"]["runAsUser"] for group in example.groups.values()} == {
        int(user)
    }


def test_pods_outlast_every_drain(example):
    longest = max(deployment["graceful_shutdown_timeout_s"] for deployment in example.deployments.values())
    for group in example.groups.values():
        node_drain = float(environment(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
        assert longest < node_drain < group["template"]["spec"]["terminationGracePeriodSeconds"]
    assert int(example.resources("aws_lb_target_group")[0]["deregistration_delay"]) > longest


def test_keys_come_from_the_secret_and_stay_out_of_the_state(example):
    (secret,) = example.resources("kubernetes_secret_v1")
    for group in example.groups.values():
        for name in (KEY_VARIABLES[0], NAMED_KEYS_VARIABLE, "HF_TOKEN"):
            assert environment(group)[name]["valueFrom"]["secretKeyRef"]["name"] == secret["metadata"][0]["name"]
    assert "not-a-real" not in str(example.root_module)


def test_the_head_uses_redis_exactly_when_there_is_one(example):
    addresses = [each["primary_endpoint_address"] for each in example.resources("aws_elasticache_replication_group")]
    expected = {"redisAddress": f"rediss://{addresses[0]}:6379"} if addresses else None
    assert example.cluster.get("gcsFaultToleranceOptions") == expected


def test_the_module_plans_alone_with_every_option(plan_service, server):
    rendered = plan_service(
        PROD,
        weights_claim="weights",
        redis={"address": "redis:6379", "password": True},
        monitor_labels={"release": "prometheus"},
        env={"NOTE": "$(HF_TOKEN)"},
    )
    assert server.refusal(rendered.manifest("RayService")) == ""
    assert rendered.cluster["gcsFaultToleranceOptions"]["redisPassword"]["valueFrom"]["secretKeyRef"]["name"] == "keys"
    for group in rendered.groups.values():
        pod = group["template"]["spec"]
        assert {"name": "cache", "persistentVolumeClaim": {"claimName": "weights"}} in pod["volumes"]
        assert pod["initContainers"] == []
        assert environment(group)["NOTE"]["value"] == "$$(HF_TOKEN)"
    service, monitor = rendered.manifest("Service"), rendered.manifest("ServiceMonitor")["spec"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_workers_follow_a_config_as_someone_edits_and_saves_it(plan_service):
    config = yaml.safe_load(PROD)
    config["http_options"]["port"] = 9000
    application = config["applications"][0]
    application["args"]["tensor-parallel-size"] = "2"
    application["deployments"][1] = {"name": "engine", "num_replicas": 7, "ray_actor_options": {"num_cpus": 2.5}}
    after = plan_service("\ufeff" + yaml.safe_dump(config).replace("\n", "\r\n"))

    engine = after.groups["engine"]
    assert engine["replicas"] == 7
    assert engine["rayStartParams"]["num-cpus"] == "3"
    assert engine["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert after.manifest("Service")["spec"]["ports"][0]["port"] == 9000
    assert yaml.safe_load(after.config_text) == config


def test_new_bounds_and_settings_stay_in_the_ray_cluster_and_a_new_model_replaces_it(plan_service):
    def cluster(config):
        """KubeRay replaces the cluster if this changes, and applies no other change of its spec."""
        spec = plan_service(config).cluster
        return spec | {"workerGroupSpecs": [group | {"replicas": None} for group in spec["workerGroupSpecs"]]}

    edited = re.sub(r"(m\w+_replicas): (\d)", r"\1: 1\2", PROD).replace("max_model_len: 32768", "max_model_len: 8192")
    before = cluster(PROD)
    assert "max_replicas: 14" in edited and cluster(edited) == before
    assert all(group["minReplicas"] == 0 and group["maxReplicas"] > 1024 for group in before["workerGroupSpecs"])
    assert cluster(PROD.replace("dtype: bfloat16", "revision: v2")) != before
