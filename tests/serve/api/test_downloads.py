"""Files count against max_held_media_bytes while they are still arriving."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.clusters import wait_until
from tests.engine.inputs.media.conftest import site  # noqa: F401
from tests.engine.inputs.media.files import quadrants, saved
from tests.engine.inputs.shorthand import image_part, user
from tests.serve.servers import CHAT, serving
from vl_serve.fleet.admission import AdmissionController
from vl_serve.fleet.backend import LocalBackend
from vl_serve.fleet.settings import FleetSettings

MIB = 2**20
PICTURE = saved(quadrants()).ljust(3 * MIB, b"\0")


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_an_unfinished_download_counts_as_held(demo_engine, site, path):  # noqa: F811
    backend, go_on = LocalBackend(demo_engine), threading.Event()
    counts = backend.telemetry.counts
    backend.reading_files = AdmissionController(FleetSettings(max_held_media_bytes=4 * MIB), counts).reading_files

    def stalled(handler):
        handler.answer(PICTURE[: 2 * MIB])
        go_on.wait(60)
        handler.wfile.write(PICTURE[2 * MIB :])

    site.files |= {"/stalled": stalled, "/whole": PICTURE}
    with serving(demo_engine, backend=backend, allow_private_media_urls=True) as api, ThreadPoolExecutor() as threads:

        def ask(name):
            return api.post(path, json={"messages": user(image_part(f"{site.url}/{name}")), "max_tokens": 1})

        first = threads.submit(ask, "stalled")
        try:
            wait_until(lambda: counts.held_media_bytes == 2 * MIB, 15)
            refusal = ask("whole")
        finally:
            go_on.set()
        assert refusal.status_code == 429 and "max_held_media_bytes" in refusal.text
        assert (first.result().status_code, ask("whole").status_code, counts.held_media_bytes) == (200, 200, 0)
