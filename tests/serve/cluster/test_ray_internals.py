"""The private interfaces of Ray that take a cluster to test, on a deployment that has none of our other code."""

import asyncio
import threading
from pathlib import Path

import psutil
import pytest
import ray
from ray import serve
from ray.serve.request_router import RequestRouter

from testbed.clusters import serve_details, wait_until
from vl_serve import ray_internals


@pytest.fixture(scope="module")
def replica(cluster):
    """The process of the one replica of "Probe"."""

    @serve.deployment
    class Probe:
        def __init__(self):
            ray_internals.bind_replica_port_to_node_address()
            print("The probe has started.", flush=True)

        def __call__(self):
            return psutil.Process().pid

    serve.run(Probe.bind(), name="probe", route_prefix=None)
    [details] = serve_details()["applications"]["probe"]["deployments"]["Probe"]["replicas"]
    yield psutil.Process(details["pid"])
    serve.delete("probe")


def test_a_handles_router_is_asked_about_all_waiting_requests_in_the_callers_thread(replica, monkeypatch):
    async def call():
        handle = serve.get_deployment_handle("Probe", "probe")
        ray_internals.route_on_current_loop(handle)
        router = await ray_internals.request_router(handle)
        assert isinstance(router, RequestRouter)
        monkeypatch.setattr(type(router), "max_num_routing_tasks", ray_internals.UNLIMITED_ROUTING_TASKS)
        threads, asked, all_asked, choose = set(), set(), asyncio.Event(), router.choose_replicas

        async def choose_replicas(**arguments):
            threads.add(threading.current_thread())
            asked.add(id(arguments["pending_request"]))
            if len(asked) == 4:
                all_asked.set()
            await all_asked.wait()
            return await choose(**arguments)

        router.choose_replicas = choose_replicas
        calls = [handle.options(method_name="__call__").remote() for _ in range(4)]
        assert await asyncio.gather(*calls) == [replica.pid] * 4
        return threads

    assert asyncio.run(asyncio.wait_for(call(), 60)) == {threading.current_thread()}


def test_an_unchecked_handle_is_made_without_asking_the_controller(replica):
    with pytest.raises(KeyError):
        serve.get_deployment_handle("absent", "probe")
    assert ray_internals.unchecked_handle("absent", "probe").deployment_name == "absent"


def test_the_replica_and_the_node_listen_on_loopback_alone(replica):
    def hosts(processes):
        sockets = [connection for process in processes for connection in process.net_connections()]
        return [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN]

    assert hosts([replica]) == ["127.0.0.1"] * 2  # Ray's own port, and Serve's gRPC port
    assert set(hosts([replica.parent()])) == {"127.0.0.1"}
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}


def test_the_node_runs_no_dashboard_and_no_monitor(replica):
    processes = [process for process in psutil.Process().children(recursive=True) if process.status() != "zombie"]
    programs = {word for process in processes for word in process.cmdline()[:3]}
    assert {"raylet", "gcs_server", "cat"} <= {Path(program).name for program in programs}
    assert [program for program in programs if "dashboard" in program or "monitor" in program] == []


def test_what_a_worker_prints_is_in_the_files_that_we_follow(replica):
    [logs] = {Path(file.path).parent for file in replica.open_files() if Path(file.path).name.startswith("worker-")}
    output = b"".join(path.read_bytes() for path in logs.glob(ray_internals.WORKER_LOG_GLOB))
    assert b"The probe has started." in output


def test_a_node_names_its_process_that_died(cluster):
    others = set(psutil.Process().children())
    address = ray.get_runtime_context().gcs_address
    options = {"node_ip_address": "127.0.0.1", "num_cpus": 0, "object_store_memory": 80 * 2**20}
    node = ray_internals.LocalNode(head=False, gcs_address=address, **options)
    assert node.dead_processes() == []
    [raylet] = [process for process in set(psutil.Process().children()) - others if process.name() == "raylet"]
    raylet.terminate()
    assert wait_until(node.dead_processes, 60) == ["raylet"]
