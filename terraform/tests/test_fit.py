"""Replicas fit their pods, pods fit their nodes, and the model fits its GPUs."""

import re

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.kuberay.utils import parse_quantity
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LabelSelectorOperator
from ray.serve._private.build_app import build_app

from terraform.tests.rendering import ROOT, diagnostics, run_example, selects
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.planning.limits import DeviceMemory
from vl_engine.planning.memory import plan_memory
from vl_engine.protocol.prefix import pages_for
from vl_serve.app import build
from vl_serve.settings import Settings

INSTANCE_TYPES = yaml.safe_load((ROOT / "terraform/modules/cluster/instance_types.yaml").read_text())
MIB, GIB = 2**20, 2**30


def replica_requests(example):
    """What Serve asks Ray for: one request for each deployment, as the code makes it and the config overrides it."""
    built = build_app(build(example.application["args"]), name="vl-serve", make_deployment_handle=lambda *_: None)
    requests = {}
    for deployment in built.deployments:
        override = example.deployments[deployment.name]
        replica = deployment.options(ray_actor_options=override["ray_actor_options"])._replica_config
        # A replica is one actor, so its placement is one bundle.
        assert replica.placement_group_bundles is None and "placement_group_bundles" not in override
        constraints = [
            (
                key,
                LabelSelectorOperator.Value(f"LABEL_OPERATOR_{'NOT_IN' if value[0] == '!' else 'IN'}"),
                [value.lstrip("!")],
            )
            for key, value in replica.ray_actor_options.get("label_selector", {}).items()
        ]
        resources = {name: amount for name, amount in replica.resource_dict.items() if amount}
        requests[deployment.name] = ResourceRequestUtil.make(resources, label_selectors=[constraints])
    return requests


def launched(example, requests, only=None):
    """The pods that Ray's own autoscaler starts for some requests, and how many requests it cannot place."""
    config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "a"}, "spec": example.cluster}
    )
    types = AutoscalingConfig(config, skip_content_hash=True).get_node_type_configs()
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs={name: each for name, each in types.items() if only in (None, name)},
            resource_requests=ResourceRequestUtil.group_by_count(requests),
        )
    )
    return {each.instance_type: each.count for each in reply.to_launch}, len(reply.infeasible_resource_requests)


def test_rays_autoscaler_gives_every_replica_a_pod_of_its_own_group(example):
    requests = replica_requests(example)
    most = {name: each["autoscaling_config"]["max_replicas"] for name, each in example.deployments.items()}
    most = {name: 2 * count for name, count in most.items()}  # with a surge, and replacements for draining replicas
    assert launched(example, [requests[name] for name in requests for _ in range(most[name])]) == (most, 0)


def test_no_replica_fits_a_pod_of_another_group(example):
    requests = replica_requests(example)
    assert launched(example, [requests["ingress"]], only="engine")[1] == 1
    assert launched(example, [requests["engine"]], only="ingress")[1] == 1
    assert example.groups["head"]["rayStartParams"]["num-cpus"] == "0"


def pod_requests(example, role):
    resources = [each["resources"] for each in example.groups[role]["template"]["spec"]["containers"]]
    if role == "head":
        resources.append(example.cluster["autoscalerOptions"]["resources"])
    units = ("cpu", "memory", "nvidia.com/gpu")
    return {unit: float(sum(parse_quantity(each["requests"].get(unit, "0")) for each in resources)) for unit in units}


def test_pods_hold_what_they_promise_ray(example):
    for role, group in example.groups.items():
        requests, promised = pod_requests(example, role), group["rayStartParams"]
        (shared,) = (each["emptyDir"] for each in group["template"]["spec"]["volumes"] if each["name"] == "shared-mem")
        gpus = example.application["args"].get("tensor_parallel_size", 1) if role == "engine" else 0
        assert int(promised["num-gpus"]) == requests["nvidia.com/gpu"] == gpus
        assert int(promised["num-cpus"]) < requests["cpu"]
        assert shared["medium"] == "Memory"
        assert int(promised["object-store-memory"]) + gpus * GIB < parse_quantity(shared["sizeLimit"])
        assert parse_quantity(shared["sizeLimit"]) < requests["memory"] / 2


def allocatable(instance_type):
    """By the rules of EKS's node image, less 7.5% of the memory for the kernel, and half a CPU and GiB for daemons."""
    size = INSTANCE_TYPES[instance_type]
    most_pods = min(737, 16 * size["cpus"])
    return {
        "cpu": size["cpus"] - 0.08 - 0.0025 * (size["cpus"] - 4) - 0.5,
        "memory": 0.925 * size["memory_gib"] * GIB - (11 * most_pods + 255 + 100 + 512) * MIB,
        "nvidia.com/gpu": size["gpus"],
    }


def admits(node_group, pod):
    tolerated = {toleration["key"] for toleration in pod["tolerations"]}
    return (
        selects(pod["nodeSelector"], node_group["labels"])
        and {each["key"] for each in node_group["taint"]} <= tolerated
    )


@pytest.mark.parametrize("roles", [["head", "ingress"], ["engine"]], ids="-".join)
def test_pods_fit_their_nodes_twice_over_for_an_upgrade(example, roles):
    homes = [each for each in example.resources("aws_eks_node_group") if bool(each["taint"]) == (roles == ["engine"])]
    assert homes
    for role in roles:
        pod = example.groups[role]["template"]["spec"]
        assert [each for each in example.resources("aws_eks_node_group") if admits(each, pod)] == homes
    for home in homes:
        room, nodes = allocatable(home["instance_types"][0]), 0
        for role in roles:
            on_a_node = min(room[unit] // amount for unit, amount in pod_requests(example, role).items() if amount)
            assert on_a_node >= 1
            pods = 1 if role == "head" else example.deployments[role]["autoscaling_config"]["max_replicas"]
            nodes += 2 * pods / on_a_node
        assert home["scaling_config"][0]["max_size"] >= nodes


def test_gpu_groups_start_from_zero_in_order_of_preference(example, example_name):
    priorities = yaml.safe_load(example.chart_values("cluster-autoscaler")["expanderPriorities"])
    ranks = {}
    for group in filter(lambda each: each["taint"], example.resources("aws_eks_node_group")):
        assert group["scaling_config"][0]["min_size"] == group["scaling_config"][0]["desired_size"] == 0
        name = f"eks-{group['node_group_name']}-0"
        kind = group["node_group_name"].partition("-us-west")[0]
        ranks[kind] = max(rank for rank, (pattern,) in priorities.items() if re.match(pattern, name))
    first, second = {
        "7b": ("g6e-2xlarge-on-demand", "g6e-4xlarge-on-demand"),
        "72b": ("p5-48xlarge-cr-00000000000000000", "p5-48xlarge-on-demand"),
    }[example_name]
    assert len(ranks) == 2 and ranks[first] > ranks[second] > min(priorities)


@pytest.fixture(scope="session")
def refusal(folder, example_name):
    """What Terraform says when an example is put on a small node with one GPU."""
    code, messages = run_example(folder, example_name, '-var=gpu_node_groups=[{instance_type="g6.xlarge"}]')
    assert code == 1
    return diagnostics(messages)


def test_a_type_that_is_too_small_fails_the_plan_and_says_why(refusal, example_name):
    reasons = {
        "7b": r"7B-Instruct: a replica's pod needs 3 CPUs and 24 GiB of host memory, and this type has room for 3 and",
        "72b": r"72B-Instruct: a replica needs \d GPUs on one node \(tensor_parallel_size\), and this type has 1",
    }
    assert re.search(rf"g6.xlarge cannot run \S+{reasons[example_name]}", refusal)


def test_terraform_accepts_the_gpus_on_which_the_engine_starts(example, refusal, reference_files):
    settings = Settings.from_mapping(example.application["args"]).engine
    checkpoint = Checkpoint(str(reference_files / "checkpoints" / settings.model.split("/")[-1]))

    def starts(size):
        memory = size["gpu_memory_mib"] * MIB
        found = plan_memory(checkpoint, settings, DeviceMemory(on_gpu=True, total=memory, free=memory))
        return found.pages >= pages_for(settings.max_model_len)

    def cards(sizes):
        return {(size["gpu"], size["gpu_memory_mib"]) for size in sizes}

    accepted = re.search(r"Types that can: (.*)\.", refusal)[1].split(", ")
    candidates = [size for size in INSTANCE_TYPES.values() if size["gpus"] >= settings.tensor_parallel_size]
    assert cards(INSTANCE_TYPES[name] for name in accepted) == cards(filter(starts, candidates))
