"""A lone replica is replaced under load, for an edit of `args` and for a node that is about to go.

Every request is for an adapter that was loaded at run time, and whose files have been removed since.
"""

import contextlib
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

from testbed.clusters import serve_details, wait_until
from testbed.deployed import NAME, paused
from tests.serve.cluster import admin
from tests.serve.servers import Api, joined
from vl_serve.fleet.replica.messages import ReplicaReport
from vl_serve.ray_internals import LocalNode

ONLY_HERE = {"replaceable": 1}  # a resource that keeps the engines on this module's nodes
QUESTION = {"model": "tuned", "seed": 1, "temperature": 1.0, "ignore_eos": True}


def add_node(replicas):
    address, options = ray.get_runtime_context().gcs_address, {"num_cpus": 0, "object_store_memory": 80 * 2**20}
    resources = dict.fromkeys(ONLY_HERE, replicas)
    return LocalNode(head=False, gcs_address=address, node_ip_address="127.0.0.1", resources=resources, **options)


@pytest.fixture(scope="module")
def api(fleet, tiny_checkpoint, tmp_path_factory):
    add_node(replicas=2)
    began = time.monotonic()
    # A request that had to wait for a replica to start would fail.
    engine = {"num_replicas": 1, "ray_actor_options": {"num_cpus": 0, "resources": ONLY_HERE}}
    engine["graceful_shutdown_timeout_s"] = 600  # so no stream moves merely because its replica was killed
    sources = tmp_path_factory.mktemp("sources")
    fleet.deploy(engine, 1, admin.ENVIRONMENT, replica_timeout_s=2, allowed_lora_sources=str(sources))
    fleet.wait_for(1)
    assert 0.5 < fleet.metric("vl_start_seconds") < time.monotonic() - began
    admin.load(fleet, sources / "tuned", tiny_checkpoint, seed=0)
    shutil.rmtree(sources / "tuned")
    with contextlib.closing(Api(fleet.url)) as api:
        yield api


def test_an_edit_of_args_replaces_the_ingress_and_the_only_replica_and_fails_no_request(fleet, api):
    def replicas():
        deployments = serve_details()["applications"][NAME]["deployments"].values()  # none, while Serve builds
        return {each["replica_id"]: each["state"] for deployment in deployments for each in deployment["replicas"]}

    def ask():
        return joined(api.completion_chunks("Hi", max_tokens=24, **QUESTION))

    def keep_asking():
        texts = []
        while not done.wait(0.05):
            texts.append(ask())
        return texts

    old, expected, done = replicas(), ask(), threading.Event()
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            fleet.change(max_model_len=3000)
            wait_until(lambda: (now := replicas()).keys().isdisjoint(old) and [*now.values()] == ["RUNNING"] * 3, 240)
        finally:
            done.set()
    texts = [text for client in clients for text in client.result()]
    print(f"{len(texts)} streams during the update")
    assert len(texts) > 8 and set(texts) == {expected}
    assert api.get("/v1/models").json()["data"][0]["max_model_len"] == 3000


def test_a_node_drain_asks_for_a_replacement_at_once_and_the_stream_moves_to_it(fleet, api):
    def ask():
        return joined(api.completion_chunks("Hi", max_tokens=200, **QUESTION))

    [(name, old)], expected = fleet.wait_for(1).items(), ask()
    with ThreadPoolExecutor(1) as pool, paused(old.ranks):  # so the stream can end nowhere else
        asked = pool.submit(ask)
        wait_until(lambda: fleet.replicas()[name].report.load.sequences, 30)
        # What `ray start` does on SIGTERM.
        reason, deadline_ms = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, int(time.time() + 3600) * 1000
        ray._private.worker.global_worker.gcs_client.drain_node(old.node, reason, "a notice", deadline_ms)
        wait_until(lambda: sorted(fleet.states().values()) == ["PENDING_MIGRATION", "STARTING"], 30)
        [actor] = (each["actor_name"] for each in fleet.details()["replicas"] if each["replica_id"] == name)
        stats = ray.get_actor(actor, namespace="serve").record_routing_stats
        wait_until(lambda: ReplicaReport.from_routing_stats(ray.get(stats.remote())).leaving, 30)
        assert fleet.get("/health").json() == {"status": "ready", "replicas": 1}  # it serves until there is another

        node = add_node(replicas=1)
        assert asked.result(120) == expected
    [new] = fleet.wait_for(1).values()
    assert new.node == node.id and not new.report.leaving
    assert (fleet.metric("vl_failovers_total", cause="drain"), fleet.metric("vl_failovers_total")) == (1, 1)
