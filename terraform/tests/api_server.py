"""A Kubernetes control plane on loopback. It has no node, so pods are admitted and never run."""

import contextlib
import json
import secrets
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from testbed.clusters import free_port, wait_until

CONTROLLERS = "namespace,garbagecollector,serviceaccount,deployment,replicaset"


@dataclass(frozen=True)
class ApiServer:
    url: str
    token: str
    folder: Path

    @property
    def certificate(self):
        return self.folder / "apiserver.crt"

    @property
    def kubeconfig(self):
        return self.folder / "kubeconfig"

    def client(self):
        headers = {"authorization": f"Bearer {self.token}"}
        verify = ssl.create_default_context(cafile=self.certificate)
        return httpx.Client(base_url=self.url, headers=headers, verify=verify, timeout=30, trust_env=False)

    def kubectl(self, *arguments, text=None, check=True):
        """Any warning, such as Pod Security's, is an error."""
        options = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache", "--warnings-as-errors"]
        command = ["kubectl", *options, *map(str, arguments)]
        result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0 or not check, result.stderr
        return result

    def create(self, *manifests):
        self.kubectl("create", "-f", "-", text=yaml.dump_all(manifests, Dumper=yaml.CSafeDumper))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json").stdout)

    def refusal(self, *manifests, namespace="default"):
        """Why the server would not take these, or "". An unknown field is a reason."""
        arguments = ["create", f"--namespace={namespace}", "--dry-run=server", "--validate=strict", "-f", "-"]
        result = self.kubectl(*arguments, text=yaml.safe_dump_all(manifests), check=False)
        return result.stderr if result.returncode else ""


@contextlib.contextmanager
def api_server(folder, definitions):
    """`definitions` are its CustomResourceDefinitions."""
    server = ApiServer(f"https://127.0.0.1:{free_port()}", secrets.token_hex(16), folder)
    _write_credentials(server)
    store = f"http://127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:

        def start(program, **options):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([program, *flags], cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        peers = f"http://127.0.0.1:{free_port()}"
        start(
            "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            unsafe_no_fsync="true",
        )
        process = start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # the default refuses a loopback address
            secure_port=httpx.URL(server.url).port,
            cert_dir=folder,
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=server.url,
            service_account_key_file="accounts.key",
            service_account_signing_key_file="accounts.key",
            service_cluster_ip_range="10.96.0.0/24",
        )

        def is_ready():
            assert process.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
            with contextlib.suppress(OSError, httpx.TransportError), server.client() as client:
                return client.get("/readyz").is_success

        wait_until(is_ready)
        server.create(*definitions)  # before the controllers start, since they look for new kinds only twice a minute
        kinds = ",".join(each["metadata"]["name"] for each in definitions)
        wait_until(lambda: server.kubectl("get", kinds, check=False).returncode == 0)
        start(
            "kube-controller-manager",
            kubeconfig=server.kubeconfig,
            controllers=CONTROLLERS,
            leader_elect="false",
            secure_port=0,
            kube_api_qps=500,
            kube_api_burst=500,
        )
        yield server


def _write_credentials(server):
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (server.folder / "accounts.key").write_bytes(key.private_bytes(*form))
    (server.folder / "tokens.csv").write_text(f"{server.token},admin,admin,system:masters\n")
    cluster = {"server": server.url, "certificate-authority": str(server.certificate)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": server.token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        "current-context": "local",
    }
    server.kubeconfig.write_text(json.dumps(config))
