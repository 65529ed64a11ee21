"""KubeRay for an API server with no node: its definitions, and stand-ins for its chart and for its operator."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import yaml

FINALIZER = "ray.io/rayjob-finalizer"
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
OTHER_KINDS = [
    ("elbv2.k8s.aws/v1beta1", "TargetGroupBinding"),
    *(("monitoring.coreos.com/v1", kind) for kind in ("ServiceMonitor", "PodMonitor", "PrometheusRule")),
]


def definition(api_version, kind, spec=ANYTHING):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def definitions(rayservices_file):
    """Of every custom kind that is installed. Without KubeRay's file, a RayService and a RayJob may hold any field."""
    others = [definition(*each) for each in OTHER_KINDS]
    if not rayservices_file:
        return [definition("ray.io/v1", "RayService"), definition("ray.io/v1", "RayJob"), *others]
    services = yaml.load(rayservices_file.read_text(), yaml.CSafeLoader)
    (schema,) = (each["schema"]["openAPIV3Schema"] for each in services["spec"]["versions"] if each["name"] == "v1")
    # A RayJob's cluster and pod have the types that a RayService's have. The other fields are some of its RayJobSpec.
    cluster = schema["properties"]["spec"]["properties"]["rayClusterConfig"]
    numbers = ("activeDeadlineSeconds", "backoffLimit", "preRunningDeadlineSeconds", "ttlSecondsAfterFinished")
    fields = {name: {"type": "integer"} for name in numbers} | {
        "entrypoint": {"type": "string"},
        "shutdownAfterJobFinishes": {"type": "boolean"},
        "rayClusterSpec": cluster,
        "submitterPodTemplate": cluster["properties"]["headGroupSpec"]["properties"]["template"],
    }
    return [services, definition("ray.io/v1", "RayJob", {"type": "object", "properties": fields}), *others]


def pods(cluster, *other_templates):
    """A Ray cluster's pods, with the containers that KubeRay adds, as far as admission looks at them."""
    head, *workers = copy.deepcopy(
        [each["template"] for each in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    )

    def added(name, template, source):
        image = template["spec"]["containers"][0]["image"]
        return {"name": name, "image": image, "securityContext": source.get("securityContext")}

    if cluster.get("enableInTreeAutoscaling"):
        head["spec"]["containers"].append(added("autoscaler", head, cluster["autoscalerOptions"]))
    for worker in workers:
        waiter = added("wait-gcs-ready", worker, worker["spec"]["containers"][0])
        worker["spec"].setdefault("initContainers", []).append(waiter)
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": each["metadata"] | {"generateName": "ray-"},
            "spec": each["spec"],
        }
        for each in (head, *workers, *other_templates)
    ]


@contextlib.contextmanager
def operator(server):
    """Takes the finalizer off each RayJob that is being deleted, as KubeRay does.

    It acts only while the chart in stand_ins/ is installed, for the namespaces that it watches, and with its rights.
    """
    stop = threading.Event()

    def reconcile(client):
        installed = client.get("/api/v1/serviceaccounts", params={"fieldSelector": "metadata.name=kuberay-operator"})
        for account in (each["metadata"] for each in installed.json()["items"]):
            headers = {"impersonate-user": f"system:serviceaccount:{account['namespace']}:{account['name']}"}
            jobs = f"/apis/ray.io/v1/namespaces/{account['annotations']['watches']}/rayjobs"
            for job in client.get(jobs, headers=headers).json().get("items", []):
                if "deletionTimestamp" in job["metadata"] and FINALIZER in job["metadata"].get("finalizers", []):
                    job["metadata"]["finalizers"].remove(FINALIZER)
                    client.put(f"{jobs}/{job['metadata']['name']}", headers=headers, json=job)

    def run():
        with server.client() as client:
            while not stop.wait(0.3):
                reconcile(client)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield
        finally:
            stop.set()
            running.result()
