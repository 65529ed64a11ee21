"""The application on a real cluster, with what a test or a benchmark needs to look inside it."""

import contextlib
from typing import NamedTuple

import httpx
import openai
import psutil
import ray
from prometheus_client.parser import text_string_to_metric_families

from testbed.clusters import apply_config, deploy, read_config, serve_details, wait_until
from vl_serve.fleet.replica.messages import ReplicaReport
from vl_serve.ray_internals import HEAD_NODE_RESOURCE

NAME = "vl-serve"
MODEL = "tiny"


class Replica(NamedTuple):
    pid: int
    node: str
    report: ReplicaReport

    @property
    def ranks(self):
        return [psutil.Process(pid) for pid in self.report.info.pids]


class Deployed:
    def __init__(self, url, checkpoint):
        self.url, self._checkpoint = url, checkpoint

    def deploy(self, engine, ingresses=1, environment=(), **args):
        """`engine` goes into that deployment's block of configs/demo.yaml."""
        self._config = read_config("demo.yaml")
        application = self._config["applications"][0]
        application["args"]["hang_timeout_s"] = 600  # tests pause the engines to keep streams open
        application["args"] |= {"model": str(self._checkpoint), "served_model_name": MODEL, **args}
        application["runtime_env"]["env_vars"] |= dict(environment)
        self._ingress, self._engine = application["deployments"]
        # Beside the only proxy, which would send nothing to an ingress on another node while it has one on its own.
        self._ingress["ray_actor_options"]["resources"] = {HEAD_NODE_RESOURCE: 0.001}
        self._ingress["num_replicas"] = ingresses
        del self._engine["num_replicas"]
        self._engine |= engine
        deploy(self._config)
        wait_until(lambda: self.get("/health").status_code == 200)

    def resize(self, replicas):
        self._engine["num_replicas"] = replicas
        apply_config(self._config)

    def change(self, **args):
        """Applies an edit of `args`, and does not wait."""
        self._config["applications"][0]["args"] |= args
        apply_config(self._config)

    def restart_ingresses(self):
        """A rolling restart, which Serve makes for any change in an actor's options."""

        def ingresses():
            return {each["replica_id"]: each["state"] for each in self.details("ingress")["replicas"]}

        old = ingresses()
        self._ingress["ray_actor_options"]["num_cpus"] += 0.01
        apply_config(self._config)
        wait_until(lambda: (now := ingresses()).keys().isdisjoint(old) and [*now.values()] == [*old.values()])

    def client(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def get(self, path):
        return httpx.get(self.url + path, trust_env=False, timeout=30)

    def samples(self, name):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def details(self, deployment="engine"):
        return serve_details()["applications"][NAME]["deployments"][deployment]

    def states(self):
        return {replica["replica_id"]: replica["state"] for replica in self.details()["replicas"]}

    def replicas(self):
        """The healthy replicas by id, each with a report made just now."""
        result = {}
        for replica in self.details()["replicas"]:
            with contextlib.suppress(ValueError, ray.exceptions.RayActorError):
                if replica["state"] == "RUNNING":
                    actor = ray.get_actor(replica["actor_name"], namespace="serve")
                    report = ReplicaReport.from_routing_stats(ray.get(actor.record_routing_stats.remote(), timeout=30))
                    if report.healthy:
                        result[replica["replica_id"]] = Replica(replica["pid"], replica["node_id"], report)
        return result

    def wait_for(self, count):
        """Returns the replicas once there are `count`, and the ingress knows it."""

        def settled():
            replicas = self.replicas()
            known = {sample.labels["replica"] for sample in self.samples("vl_backlog_seconds")}
            return replicas if len(replicas) == count and known == set(replicas) else None

        return wait_until(settled)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def paused(processes):
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
