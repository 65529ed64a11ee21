"""The port of `vl-serve serve`: TLS, and the end of open requests at a shutdown."""

import asyncio
import contextlib
import json
from pathlib import Path

import httpx
import pytest
from starlette.applications import Starlette

from testbed.clusters import free_port
from tests.serve.certificates import Authority
from tests.serve.servers import CHAT, HELLO
from vl_engine.errors import StartupError
from vl_serve.api.service import Service
from vl_serve.fleet.backend import LocalBackend
from vl_serve.http.app import http_app
from vl_serve.http.keys import ApiKeys
from vl_serve.http.listener import HttpListener
from vl_serve.http.shutdown import OpenRequests
from vl_serve.http.tls import tls_context
from vl_serve.settings import LaunchSettings, Settings


@contextlib.asynccontextmanager
async def listening(app=None, **settings):
    if app is None:
        app = Starlette()
        app.state.open_requests = OpenRequests()
    launch = LaunchSettings(port=free_port(), **settings)
    listener = HttpListener(app, launch)
    try:
        yield listener, launch.port
    finally:
        await listener.shut_down(0)


async def certificate_of(port, context):
    """The serial number of the server's certificate, or None if it does not answer a request."""
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
        with contextlib.closing(writer):
            serial = writer.get_extra_info("peercert")["serialNumber"]
            writer.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            return serial if (await reader.readline()).startswith(b"HTTP/1.1 404") else None


@pytest.fixture
def authority(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = Authority(tmp_path)
    authority.issue("server")
    return authority


SERVER = {"ssl_certfile": "server.pem", "ssl_keyfile": "server.key"}


@pytest.mark.parametrize("refresh", [False, True])
def test_a_required_client_certificate_must_come_from_the_named_authority(authority, tmp_path, refresh):
    (tmp_path / "other").mkdir()
    stranger = Authority(tmp_path / "other").client("stranger")
    stranger.load_verify_locations(authority.path)

    async def answered():
        checks = {"ssl_ca_certs": authority.path, "ssl_cert_reqs": 2, "enable_ssl_refresh": refresh}
        async with listening(**SERVER, **checks) as (_, port):
            authority.issue("server")
            clients = (authority.client("client"), authority.client(), stranger)
            return [bool(await certificate_of(port, client)) for client in clients]

    assert asyncio.run(answered()) == [True, False, False]


def test_a_renewed_certificate_is_served_once_its_key_has_come_too(authority):
    async def serials():
        async with listening(**SERVER, enable_ssl_refresh=True) as (_, port):
            seen = [await certificate_of(port, authority.client())]
            authority.issue("renewed")
            for suffix in ("pem", "key"):
                Path(f"renewed.{suffix}").replace(f"server.{suffix}")
                seen.append(await certificate_of(port, authority.client()))
            return seen

    first, halfway, renewed = asyncio.run(serials())
    assert first and renewed and first == halfway != renewed


def test_one_file_may_hold_the_certificate_and_its_key(authority):
    Path("both.pem").write_text(Path("server.key").read_text() + Path("server.pem").read_text(), newline="\r\n")
    assert tls_context(LaunchSettings(ssl_certfile="both.pem"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ssl_keyfile": "server.key"}, "need --ssl-certfile"),
        ({"ssl_certfile": "absent.pem"}, "Cannot read --ssl-certfile absent.pem: No such file"),
        ({"ssl_certfile": "server.pem"}, "a certificate and its own private key"),
        (SERVER | {"ssl_keyfile": "authority.key"}, "a certificate and its own private key"),
        ({"ssl_certfile": "locked.pem", "ssl_keyfile": "locked.key"}, "key is encrypted"),
        (SERVER | {"ssl_cert_reqs": "required"}, "needs --ssl-ca-certs"),
        (SERVER | {"ssl_ca_certs": "server.key"}, "--ssl-ca-certs must hold certificates"),
        (SERVER | {"ssl_ciphers": "ROT13"}, "--ssl-ciphers must name"),
    ],
)
def test_tls_settings_that_cannot_work_are_refused_by_name(authority, settings, message):
    authority.issue("locked", b"secret")
    with pytest.raises(StartupError, match=message):
        tls_context(LaunchSettings(**settings))


def test_at_the_timeout_a_stream_gets_an_error_event_and_a_request_with_no_answer_yet_a_503(demo_engine):
    engine = demo_engine

    class Stalling(LocalBackend):
        """No request gets further than its first token."""

        stalled = 0

        async def stream(self, *arguments, **options):
            async with contextlib.aclosing(super().stream(*arguments, **options)) as updates:
                yield (await anext(updates))[:1]
                self.stalled += 1
                await asyncio.Event().wait()

    async def answers():
        backend = Stalling(engine)
        service = Service(Settings.from_mapping({"model": "demo"}), engine.checkpoint, engine.tokenizer, backend)
        async with (
            asyncio.timeout(60),
            listening(http_app(service, ApiKeys())) as (listener, port),
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
        ):
            body = {"messages": HELLO, "max_tokens": 50, "ignore_eos": True}
            sent = asyncio.gather(*(client.post(CHAT, json=body | {"stream": stream}) for stream in (True, False)))
            while backend.stalled < 2:
                await asyncio.sleep(0.01)
            assert await listener.shut_down(0.1) == 2
            with pytest.raises(httpx.ConnectError):
                await client.get("/health")
            return *await sent, backend.telemetry.counts.statuses["503"]

    stream, whole, counted = asyncio.run(answers())
    event = json.loads([line for line in stream.text.splitlines() if line.startswith("data: {")][-1][len("data: ") :])
    assert (stream.status_code, whole.status_code, counted) == (200, 503, 2)
    assert event["error"]["code"] == whole.json()["error"]["code"] == "shutting_down"
