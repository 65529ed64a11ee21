"""An S3 bucket and a model hub on loopback, which fail on request."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


def files_in(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


class LoopbackStore(contextlib.AbstractContextManager):
    """`fault(request)` may return a status to answer with, "hang up", or "cut" to send half of the body."""

    def __init__(self):
        self.fault, self.requests = lambda request: None, []
        store = self

        class StoreHandler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                store.requests.append(self)
                self.close_connection = True  # so that each request has a handler of its own
                if (fault := store.fault(self)) == "hang up":
                    return
                url = urlsplit(self.path)
                failed = isinstance(fault, int)
                status, headers, body = (fault, {}, b"") if failed else store.answer(self, unquote(url.path), url.query)
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in (headers | {"Content-Length": len(body), "Connection": "close"}).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    if self.command != "HEAD":
                        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

            do_HEAD = do_POST = do_GET

            def log_message(self, *_):
                pass

        class StoreServer(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = StoreServer(("127.0.0.1", 0), StoreHandler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def environment(self):
        """Keeps an AWS client to this store, and away from the machine's credentials and the metadata service."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": "fake",
            "AWS_SECRET_ACCESS_KEY": "fake",
            "AWS_DEFAULT_REGION": "us-west-2",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "no_proxy": "127.0.0.1",
        }

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class LoopbackBucket(LoopbackStore):
    """The bucket "models". It lists three keys a page."""

    def __init__(self, objects):
        self.objects = objects
        super().__init__()

    def answer(self, request, path, query):
        bucket, _, key = path[1:].partition("/")
        if "Credential=fake/" not in request.headers.get("Authorization", ""):
            return self._error(403, "AccessDenied")
        if bucket != "models":
            return self._error(404, "NoSuchBucket")
        if not key:
            return self._list(parse_qs(query))
        if key not in self.objects:
            return self._error(404, "NoSuchKey")
        if request.headers.get("If-Match", self._etag(key)) != self._etag(key):
            return self._error(412, "PreconditionFailed")
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"]).groups()
        data = self.objects[key]
        first, last = int(first), int(last or len(data) - 1)
        return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]

    def _list(self, query):
        [prefix], start = query.get("prefix", [""]), int(query.get("continuation-token", [0])[0])
        keys = sorted(key for key in self.objects if key.startswith(prefix) and "/" not in key.removeprefix(prefix))
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.objects[key])}</Size>"
            f"<ETag>{self._etag(key)}</ETag></Contents>"
            for key in keys[start : start + 3]
        )
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{start + 3}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{entries}{more * (start + 3 < len(keys))}</ListBucketResult>".encode()

    def _etag(self, key):
        return f'"{hash(self.objects[key]):x}"'

    def _error(self, status, code):
        return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


class LoopbackHub(LoopbackStore):
    """The repository "someone/model". Its branch `main` is the last that was published."""

    def __init__(self):
        self.commits, self._xet_store, self._xet_hashes = {}, None, {}
        super().__init__()

    def serve_through_xet(self, content, folder):
        """Clients then get the file with this content from hf_xet, as they get the real hub's weights."""
        import hf_xet

        self._xet_store = f"local://{folder}"
        with hf_xet.XetSession().new_upload_commit(endpoint=self._xet_store) as commit:
            upload = commit.start_upload_bytes(content)
        self._xet_hashes[content] = upload.result().xet_info.hash

    def publish(self, files):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def answer(self, request, path, query):
        if path == "/xet-token":
            token = {"X-Xet-Access-Token": "fake", "X-Xet-Token-Expiration": 2**40}
            return 200, {"X-Xet-Cas-Url": self._xet_store, **token}, b""
        found = re.fullmatch(r"(?:/api/models)?/someone/model(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not found:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = found.groups()
        commit = list(self.commits)[-1] if revision in (None, "main") else revision
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}
            if xet_hash := self._xet_hashes.get(files[name]):
                headers |= {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": f"{self.url}/xet-token"}
            return 200, headers, files[name]
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
        return 200, {}, json.dumps(tree if kind == "tree" else {"id": "someone/model", "sha": commit}).encode()
