"""The playground: static files, served as one page that can load nothing else."""

import base64
import functools
import hashlib
from importlib.resources import files

# They are joined into one module.
_SCRIPTS = ("dom", "markdown", "server", "samples", "pictures", "viewer", "attachments", "details", "page")


@functools.cache
def page(takes_video: bool) -> tuple[bytes, dict[str, str]]:
    """The page and its headers."""
    folder = files(__name__)
    html, style = (folder.joinpath(f"page.{kind}").read_bytes() for kind in ("html", "css"))
    script = b"\n".join(folder.joinpath(f"{name}.js").read_bytes() for name in _SCRIPTS)
    html = html.replace(b'<link rel="stylesheet" href="page.css">', b"<style>%s</style>" % style)
    html = html.replace(b'<script type="module" src="page.js">', b'<script type="module">' + script)
    if takes_video:
        html = html.replace(b'data-takes-video="false"', b'data-takes-video="true"')
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; img-src data:; "
        "media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, {"content-type": "text/html; charset=utf-8", "content-security-policy": policy}


def _source(content: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content).digest()).decode()}'"
