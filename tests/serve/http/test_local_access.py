"""Whom a server without API keys answers. Other machines are ASGI scopes: nothing here leaves loopback."""

import asyncio

import httpx
import pytest

from testbed.clusters import CONFIGS, read_config
from tests.serve.servers import CHAT, HELLO, serving
from vl_serve.api.errors import ApiError
from vl_serve.api.service import Service
from vl_serve.fleet.backend import LocalBackend
from vl_serve.http.app import http_app
from vl_serve.http.keys import ApiKeys
from vl_serve.http.local_access import KeylessPolicy
from vl_serve.http.routes import ROUTES
from vl_serve.settings import Settings

ELSEWHERE, DEFAULT = "192.0.2.7", KeylessPolicy()


def refusal(policy=DEFAULT, client="127.0.0.1", server="127.0.0.1", **headers):
    headers = {"host": "127.0.0.1:8000"} | headers
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    try:
        policy.check({"type": "http", "client": client and (client, 50000), "server": (server, 8000), "headers": pairs})
    except ApiError as error:
        assert error.status == 403
        return error.code
    return None


@pytest.mark.parametrize(
    "sent",
    [
        {"client": "::1", "server": "::1", "host": "[::1]:8000"},
        {"client": "::ffff:127.0.0.1", "server": "::ffff:127.0.0.2"},
        *({"host": host} for host in ("LocalHost:9000", "localhost.", "a.localhost", "0.0.0.0:8000")),
        {"origin": "http://127.0.0.1:8000"},
        {"x_forwarded_for": "127.0.0.1, ::1", "forwarded": 'for="[::1]:4711";proto=http'},
        {"origin": "http://localhost:3000", "x_forwarded_host": "localhost:3000"},
    ],
    ids=str,
)
def test_this_machines_programs_and_the_servers_own_page_are_answered(sent):
    assert refusal(**sent) is None


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        ({"client": ELSEWHERE}, "loopback_only"),
        ({"client": None}, "loopback_only"),
        ({"client": f"::ffff:{ELSEWHERE}"}, "loopback_only"),
        ({"client": ELSEWHERE, "x_forwarded_for": "127.0.0.1"}, "loopback_only"),
        ({"server": ELSEWHERE, "x_forwarded_for": "127.0.0.1"}, "loopback_only"),  # a proxy that believed the header
        ({"x_forwarded_for": f"{ELSEWHERE}, 127.0.0.1"}, "loopback_only"),
        ({"x_real_ip": ELSEWHERE}, "loopback_only"),
        ({"forwarded": f"proto=https;For={ELSEWHERE}"}, "loopback_only"),
        ({"host": "site.test:8000", "origin": "http://site.test:8000"}, "host_not_allowed"),
        *(({"host": host}, "host_not_allowed") for host in ("127.0.0.1.site.test", "localhost.site.test", "")),
        *(({"origin": each}, "origin_not_allowed") for each in ("https://site.test", "null", "http://127.0.0.1:3000")),
    ],
    ids=str,
)
def test_other_machines_names_and_pages_are_refused(sent, code):
    assert refusal(**sent) == code


def test_an_open_server_answers_any_machine_and_name_but_only_its_own_pages_and_the_listed():
    sent = {"client": ELSEWHERE, "host": "models.test"}
    policy = KeylessPolicy(True, ["https://app.test"])
    for origin, code in (("models", None), ("app", None), ("site", "origin_not_allowed")):
        assert refusal(policy, **sent, origin=f"https://{origin}.test") == code
    assert refusal(policy, **sent, origin="https://gateway.test", sec_fetch_site="same-origin") is None
    assert refusal(KeylessPolicy(allowed_origins=["*"]), origin="https://site.test") is None


def from_elsewhere(engine, keys=(), **settings):
    """The answer to a GET of each route."""
    settings = Settings.from_mapping({"model": "demo", **settings})
    app = http_app(Service(settings, engine.checkpoint, engine.tokenizer, LocalBackend(engine)), ApiKeys(keys), True)

    async def get_all():
        transport = httpx.ASGITransport(app, client=(ELSEWHERE, 50000))
        headers = {"authorization": "Bearer secret", "x-forwarded-for": ELSEWHERE}
        async with httpx.AsyncClient(transport=transport, base_url="http://models.test", headers=headers) as client:
            return {path: await client.get(path) for path in ROUTES}

    return asyncio.run(get_all())


def test_another_machine_gets_only_health_and_advice_until_there_is_a_key_or_the_config_is_open(demo_engine):
    answers = from_elsewhere(demo_engine)
    assert answers.pop("/health").status_code == 200
    assert all(answer.status_code == 403 and "VL_SERVE_API_KEY" in answer.text for answer in answers.values())
    for settings in ({"keys": ["secret"]}, {"allow_unauthenticated": True}):
        assert from_elsewhere(demo_engine, **settings)["/v1/models"].status_code == 200


def test_no_config_is_open():
    configs = [read_config(path.name)["applications"][0]["args"] for path in CONFIGS.glob("*.yaml")]
    assert {Settings.from_mapping(args).service.allow_unauthenticated for args in configs} == {False}


def test_a_page_of_another_site_cannot_make_a_local_server_generate(demo_engine):
    with serving(demo_engine) as api:
        cases = ({}, {"origin": api.url}, {"origin": "https://site.test"}, {"host": "site.test"})
        answers = [api.post(CHAT, json={"messages": HELLO, "max_tokens": 1}, headers=each) for each in cases]
    assert [answer.status_code for answer in answers] == [200, 200, 403, 403]


@pytest.mark.parametrize(("is_open", "status"), [(False, 403), (True, 200)])
def test_a_server_whose_keys_could_not_be_read_refuses_even_its_own_machine(demo_engine, monkeypatch, is_open, status):
    monkeypatch.setattr("tests.serve.servers.ApiKeys", lambda *_: ApiKeys(unread=True))
    with serving(demo_engine, allow_unauthenticated=is_open) as api:
        answer = api.get("/v1/models")
        assert (answer.status_code, "--non-blocking" in answer.text) == (status, not is_open)
        assert api.get("/health").status_code == 200
