"""An S3 bucket on loopback that takes writes too, as far as pyarrow needs."""

import io
import re
import time
import zlib
from urllib.parse import parse_qs
from xml.sax.saxutils import escape

from testbed.stores import LoopbackStore


class WritableBucket(LoopbackStore):
    def __init__(self, objects):
        super().__init__()
        self.objects, self._uploads = objects, {}
        handler = self._server.RequestHandlerClass
        handler.do_PUT = handler.do_DELETE = handler.do_GET

    def answer(self, request, path, query):
        key, query, body = path[1:].partition("/")[2], parse_qs(query, keep_blank_values=True), _body(request)
        if "uploads" in query:
            self._uploads[key] = b""
            return 200, {}, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        if "partNumber" in query:
            self._uploads[key] += body
            return 200, {"ETag": '"1"'}, b""
        if request.command == "POST":
            self.objects[key] = self._uploads.pop(key)
            return 200, {}, b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"
        if request.command == "PUT":
            self.objects[key] = body
            return 200, {"ETag": '"1"'}, b""
        if request.command == "DELETE":
            del self.objects[key]
            return 204, {}, b""
        if not key:
            return 200, {}, self._list(query.get("prefix", [""])[0], "delimiter" in query)
        if key not in self.objects:
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        data = self.objects[key]
        headers = {"Last-Modified": _modified("%a, %d %b %Y %H:%M:%S GMT", data)}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            first, last = map(int, asked.groups())
            return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        return 200, headers, data

    def _list(self, prefix, is_shallow):
        found = {key: data for key, data in sorted(self.objects.items()) if key.startswith(prefix)}
        folders = {key: key[: end + 1] for key in found if is_shallow and (end := key.find("/", len(prefix))) >= 0}
        entries = [f"<CommonPrefixes><Prefix>{escape(each)}</Prefix></CommonPrefixes>" for each in {*folders.values()}]
        entries += [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>"
            f"<LastModified>{_modified('%Y-%m-%dT%H:%M:%SZ', data)}</LastModified></Contents>"
            for key, data in found.items()
            if key not in folders
        ]
        return f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>".encode()


def _modified(form, data):
    """A time in the past that changes with the content."""
    return time.strftime(form, time.gmtime(zlib.crc32(data) // 4))


def read_body(request):
    if request.headers.get("Transfer-Encoding") == "chunked":
        return _unchunked(request.rfile)
    return request.rfile.read(int(request.headers.get("Content-Length", 0)))


def _body(request):
    body = read_body(request)
    return _unchunked(io.BytesIO(body)) if "aws-chunked" in request.headers.get("Content-Encoding", "") else body


def _unchunked(stream):
    chunks = []
    while size := int(stream.readline().partition(b";")[0], 16):
        chunks.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():  # the trailers
        pass
    return b"".join(chunks)
