import asyncio
import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace

import httpx
import pytest

from testbed.clusters import wait_until
from tests.engine.inputs.media.conftest import site  # noqa: F401
from tests.engine.inputs.media.files import quadrants, saved
from tests.engine.inputs.shorthand import image_part, user
from tests.serve.servers import CHAT, HELLO, serving
from vl_serve.api.service import Service
from vl_serve.fleet.admission import AdmissionController
from vl_serve.fleet.backend import LocalBackend
from vl_serve.fleet.settings import FleetSettings
from vl_serve.http.connection import BodyReader
from vl_serve.http.uploads import Upload, UploadRoom

MIB = 2**20


@pytest.mark.parametrize(("values", "at_once"), [(0, 4), (5000, 2)])
def test_uploads_past_the_budget_for_parsing_wait_for_their_turn(demo_engine, monkeypatch, values, at_once):
    size, preparing, prepare = 2**17, [0], Service.prepare
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "unread": [0] * values}).encode().ljust(size)

    async def slow_prepare(*arguments, **options):
        preparing.append(preparing[-1] + 1)
        await asyncio.sleep(0.05)
        preparing.append(preparing[-1] - 1)
        return await prepare(*arguments, **options)

    async def send_all(url):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120) as client:
            return await asyncio.gather(*(client.post(CHAT, content=body) for _ in range(32)))

    monkeypatch.setattr(Service, "prepare", slow_prepare)
    with serving(demo_engine, max_body_bytes=size) as api:
        assert {answer.status_code for answer in asyncio.run(send_all(api.url))} == {200}
    assert max(preparing) <= at_once


class BoundedBackend(LocalBackend):
    """Counts files as a fleet's backend does, and holds every request until `go` is set."""

    def __init__(self, engine, limit):
        super().__init__(engine)
        self.counts, self.go, self.held = self.telemetry.counts, threading.Event(), [0]
        self._admission = AdmissionController(FleetSettings(max_held_media_bytes=limit), self.counts)
        self.reading_files = self._admission.reading_files

    async def stream(self, request, record=None):
        with self._admission.holding_files(request):
            self.held.append(self.counts.held_media_bytes)
            while not self.go.is_set():
                await asyncio.sleep(0.01)
            async for updates in super().stream(request, record):
                yield updates


def page(size):
    url = "data:image/png;base64," + base64.b64encode(saved(quadrants()).ljust(size, b"\0")).decode()
    return json.dumps({"messages": user(image_part(url)), "max_tokens": 1}).encode()


@pytest.fixture
def readers(monkeypatch):
    """The `BodyReader` of each server that starts. Set `proxied` first."""

    def reader(settings, metrics, _):
        found.last = BodyReader(settings, metrics, found.proxied)
        return found.last

    found = SimpleNamespace(proxied=False)
    monkeypatch.setattr("vl_serve.http.app.BodyReader", reader)
    return found


@pytest.mark.parametrize(("proxied", "chunked"), [(False, False), (False, True), (True, False)])
def test_pages_of_three_times_the_room_all_wait_and_are_answered(demo_engine, readers, proxied, chunked):
    limit, body, readers.proxied = 2 * MIB, page(MIB // 4), proxied
    backend = BoundedBackend(demo_engine, limit)
    settings = {"max_body_bytes": MIB // 2, "max_held_media_bytes": limit}
    with serving(demo_engine, keys=["key"], backend=backend, **settings) as api, ThreadPoolExecutor(24) as threads:
        answers = [threads.submit(api.post, CHAT, content=iter([body]) if chunked else body) for _ in range(24)]
        try:
            wait_until(lambda: readers.last.room.waiting("")[1] + len(backend.held) - 1 == 24, 30)
            assert api.post("/tokenize", json={"prompt": "Text gets through"}).status_code == 200
        finally:
            backend.go.set()
        assert {answer.result().status_code for answer in answers} == {200}
        assert limit // 4 <= max(backend.held) <= limit
        wait_until(lambda: readers.last.room.fits("", limit), 10)


@pytest.mark.parametrize("bound", [{"max_queue_delay_s": 0.05}, {"max_waiting_requests": 1}])
def test_the_wait_for_room_has_the_queues_bounds(demo_engine, bound):
    backend, body = BoundedBackend(demo_engine, MIB), page(MIB // 6)
    settings = {"max_body_bytes": MIB // 4, "max_held_media_bytes": MIB, **bound}
    with serving(demo_engine, backend=backend, **settings) as api, ThreadPoolExecutor(10) as threads:
        try:
            refusal = next(as_completed([threads.submit(api.post, CHAT, content=body) for _ in range(10)], 30)).result()
        finally:
            backend.go.set()
    assert refusal.status_code == 429 and next(iter(bound)) in refusal.text


def test_lengths_that_are_declared_and_never_sent_keep_nobody_out():
    room = UploadRoom(4000, lambda: 0)
    assert all(room.take(Upload(""), 1, 1000) for _ in range(100))
    assert room.take(Upload(""), 1000, 1000)


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_a_slow_download_holds_no_turn_at_parsing(demo_engine, site, path):  # noqa: F811
    fetching, go_on = [], threading.Event()

    def slow(handler):
        fetching.append(handler)
        go_on.wait(60)
        handler.answer(saved(quadrants()))

    site.files["/slow"] = slow
    body = {"messages": user(image_part(f"{site.url}/slow")), "max_tokens": 1, "unread": [0] * 30_000}
    with serving(demo_engine, max_body_bytes=2**17, allow_private_media_urls=True) as api, ThreadPoolExecutor() as pool:
        answers = [pool.submit(api.post, path, json=body) for _ in range(3)]
        try:
            wait_until(lambda: len(fetching) == 3, 10)
            assert api.post(CHAT, content=page(2**16)).status_code == 200
        finally:
            go_on.set()
        assert {answer.result().status_code for answer in answers} == {200}
