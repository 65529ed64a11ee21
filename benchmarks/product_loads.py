"""Requests whose parts each keep within a limit, and whose product is large. `benchmarks.responsiveness` sends them."""

import base64
import contextlib
import io
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from PIL import Image

from vl_engine.demo.drawings import pdf_file

VOCAB_SIZE = 152_064  # Qwen's
DOWNLOAD_BYTES = 100 * 2**20


def multiplying_schema() -> dict[str, Any]:
    """3,000 branches that each extend one object of 10,000 properties. Few enough in a row are optional."""
    names = [f"{number:x}" for number in range(10_000)]
    large = {"properties": {name: {} for name in names}, "required": names[::500]}
    return {"anyOf": [{"$ref": "#/$defs/a", "allOf": [{}]}] * 3000, "$defs": {"a": large}}


def strict_format() -> dict[str, Any]:
    schema = {"name": "form", "strict": True, "schema": multiplying_schema()}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def strict_tool() -> dict[str, Any]:
    function = {"name": "form", "strict": True, "parameters": multiplying_schema()}
    return {"tools": [{"type": "function", "function": function}]}


def biased_prompts(prompts: int) -> dict[str, Any]:
    bias = dict.fromkeys(range(150_000), 0.5)
    return {"prompt": [f"Go on from {number}" for number in range(prompts)], "max_tokens": 4, "logit_bias": bias}


def ambiguous_grammar() -> dict[str, Any]:
    grammar = "start: x\nx: x x x | x x | C\nC: /(?s:.)/"
    return {"structured_outputs": {"grammar": grammar}, "n": 128, "min_tokens": 400, "max_tokens": 400}


def pdf_part(mark: int, pages: int = 1, depth: int = 0) -> dict[str, Any]:
    """Each page draws a square 10 ** `depth` times, through forms that draw each other. `mark` makes the file new."""

    def form(content: bytes, inner: int) -> bytes:
        entries = b"/Subtype/Form/BBox[0 0 112 56]/Resources<</XObject<</F %d 0 R>>>>" % inner
        return b"<<%s/Length %d>>\nstream\n%s\nendstream" % (entries, len(content), content)

    forms = [*(form(b"/F Do " * 10, 4 + level) for level in range(depth)), form(b"0 0 9 9 re f", 3)]
    first = 4 + len(forms)
    kids = b" ".join(b"%d 0 R" % (first + number) for number in range(pages))
    page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 112 56]/Resources<</XObject<</F 3 0 R>>>>/Contents %d 0 R>>"
    objects = [b"<</Type/Catalog/Pages 2 0 R/Mark %d>>" % mark, b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, pages)]
    file = pdf_file([*objects, *forms, b"<</Length 5>>\nstream\n/F Do\nendstream", *[page % (first - 1)] * pages])
    data = f"data:application/pdf;base64,{base64.b64encode(file).decode()}"
    return {"type": "file", "file": {"filename": "report.pdf", "file_data": data}, "max_pixels": 16 * 784}


@contextlib.contextmanager
def large_downloads() -> Iterator[str]:
    """A loopback server's URL. Every path is a small PNG with `DOWNLOAD_BYTES` after its end."""
    Image.new("RGB", (56, 56), "red").save(png := io.BytesIO(), "png")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(png.getvalue() + self.path.encode())
                for _ in range(DOWNLOAD_BYTES // 2**20):
                    self.wfile.write(bytes(2**20))

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
