"""A real S3 store, SeaweedFS, on loopback, and a proxy before it that fails on request."""

import contextlib
import http.client
import json
import socket
import tempfile
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

from benchmarks.service import started
from testbed.stores import LoopbackStore
from tests.serve.batch.object_store import read_body

_KEYS = {"fake": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}  # each has the secret "fake"
_OWN_HEADERS = ("connection", "content-length", "date", "server", "transfer-encoding")
_SERVICES = ("master", "volume", "filer", "s3")


class SeaweedProxy(LoopbackStore):
    """`client` goes past it, to the bucket "data"."""

    def __init__(self, port):
        super().__init__()
        self._port = port
        keys = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake", "region_name": "us-west-2"}
        config = botocore.config.Config(proxies={}, retries={"total_max_attempts": 1}, defaults_mode="legacy")
        self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys)
        handler = self._server.RequestHandlerClass
        handler.do_PUT = handler.do_DELETE = handler.do_GET

    def answer(self, request, path, query):
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        is_chunked = request.headers.get("Transfer-Encoding") == "chunked"
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request(request.command, request.path, read_body(request), headers, encode_chunked=is_chunked)
            response = connection.getresponse()
            kept = {name: value for name, value in response.getheaders() if name.lower() not in _OWN_HEADERS}
            # The length of a response is that of its body, which for HEAD is not sent.
            body = bytes(int(response.getheader("Content-Length", 0))) if request.command == "HEAD" else response.read()
            return response.status, kept, body

    def is_ready(self):
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="data")
            return self.client.put_object(Bucket="data", Key="ready", Body=b"yes")


@contextlib.contextmanager
def seaweedfs():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": "fake"}], "actions": actions}
            for key, actions in _KEYS.items()
        ]
        (folder / "keys.json").write_text(json.dumps({"identities": identities}))
        ports = _free_ports([f"{service}.{kind}" for service in _SERVICES for kind in ("port", "port.grpc")])
        flags = ports | {
            **dict.fromkeys(("ip", "ip.bind"), "127.0.0.1"),
            **{f"{service}.localSocket": folder / f"{service}.sock" for service in ("filer", "s3")},
            "dir": folder,
            "s3": "true",
            "s3.config": folder / "keys.json",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 16,
            "master.raftHashicorp": "true",
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "volume.preStopSeconds": 0,
        }
        server = stack.enter_context(started(["weed", "server", *(f"-{name}={flags[name]}" for name in flags)]))
        stack.callback(server.process.wait)
        stack.callback(server.process.kill)  # its data is not worth an orderly end
        proxy = stack.enter_context(SeaweedProxy(ports["s3.port"]))
        server.wait_for(proxy.is_ready, 120)
        sockets = server.processes()[0].net_connections()
        assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}
        yield proxy


def _free_ports(names):
    with contextlib.ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
