import contextlib
import logging

import pytest

from tests.serve.servers import HELLO, Api, serving
from vl_engine.demo.drawings import example
from vl_engine.errors import StartupError
from vl_serve.fleet.tenants import Tenant
from vl_serve.http.keys import (
    ADMIN_KEY_VARIABLE,
    KEY_VARIABLES,
    METRICS_KEY_VARIABLE,
    NAMED_KEYS_VARIABLE,
    ApiKeys,
    keys_in_environment,
)
from vl_serve.http.routes import ROUTES

KEYS = ("first-secret", "second-secret")


@pytest.mark.parametrize(
    "authorization", ["", "Bearer", "Bearer wrong", "Bearer first-secre", "Basic first-secret", "é"]
)
def test_every_route_but_health_and_the_page_needs_a_key(demo_engine, authorization):
    with serving(demo_engine, keys=KEYS) as api:
        headers = {"authorization": authorization.encode()}
        for method in ("GET", "POST"):
            statuses = {path: api.request(method, path, headers=headers).status_code for path in (*ROUTES, "/other")}
            assert {path for path, status in statuses.items() if status != 401} == {"/health", "/"}
        assert api.get("/v1/models", headers=headers).json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize("shared", [False, True])
def test_keys_share_no_cache_entry_unless_the_operator_says_so(demo_engine, shared):
    messages = example(900 + shared).messages()
    with serving(demo_engine, keys=KEYS, share_cache_between_keys=shared) as first:
        first.chat(messages)
        assert first.chat(messages)["media"][0]["cached"]
        with contextlib.closing(Api(first.url, KEYS[1])) as second:
            answer = second.chat(messages)
    assert answer["media"][0]["cached"] == shared
    assert (answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == shared


def test_no_key_reaches_a_log_or_a_response(demo_engine, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "vl_serve")
    with serving(demo_engine, keys=KEYS) as api:
        monkeypatch.setattr(logging.getLogger("vl_serve.requests"), "propagate", True)
        id = api.chat()["id"]
        seen = api.get("/metrics").text + api.get("/metrics", headers={"authorization": "Bearer third-secret"}).text
    assert id in caplog.text
    assert "secret" not in seen + caplog.text


@pytest.mark.parametrize("variable", KEY_VARIABLES)
def test_keys_come_from_the_environment_and_an_empty_one_does_not_open_the_server(monkeypatch, variable):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert keys_in_environment() == []
    monkeypatch.setenv(variable, "a, b\r\n")
    assert keys_in_environment() == ["a", "b"]
    monkeypatch.setenv(variable, "")
    with pytest.raises(StartupError, match="empty"):
        keys_in_environment()


@pytest.mark.parametrize(
    "text",
    [
        "- key: 00123\r\n  name: chat\r\n  priority: -1\r\n  tokens_per_minute: 90k\r\n- {key: b}\r\n",
        '\ufeff[{"key": "00123", "name": "chat", "priority": -1, "tokens_per_minute": 90000},'
        ' {"key": "b", "name": null}]',
    ],
)
def test_named_keys_are_read_from_yaml_or_json_beside_the_plain_ones(monkeypatch, text):
    monkeypatch.setenv(NAMED_KEYS_VARIABLE, text)
    monkeypatch.setenv(KEY_VARIABLES[0], "c")
    keys = ApiKeys.from_environment()
    tenants = [keys.caller(f"Bearer {key}").tenant for key in ("00123", "b", "c")]
    assert tenants == [Tenant("chat", -1, None, 90_000), Tenant("key-2"), Tenant("key-3", metrics=True)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "list of objects"),
        ("secret", "Plain keys go in VL_SERVE_API_KEY"),
        ("- key: [secret\n- b", "cannot be parsed at line"),
        ("- secret: chat", "Entry 1 has no key"),
        ("- {key: ' ', name: secret}", "Entry 1 has no key"),
        ("- {key: a, secret: 1}", "Entry 1 has another field"),
        ("- {key: secret, name: secret}", "repeats a key"),
        ("- {key: a, priority: secret}", "priority of entry 1 must be a whole number"),
        ("- {key: secret, name: x}\n- {key: b, name: x, priority: 1}", "named 'x' share their limits"),
    ],
)
def test_a_fault_in_the_named_keys_is_named_without_quoting_them(monkeypatch, text, cause):
    monkeypatch.setenv(NAMED_KEYS_VARIABLE, text)
    with pytest.raises(StartupError, match=cause) as error:
        ApiKeys.from_environment()
    assert "secret" not in str(error.value)


def test_a_key_has_its_priority_its_limit_and_its_usage_under_its_name(demo_engine, monkeypatch):
    submitted, submit = [], demo_engine.submit
    monkeypatch.setattr(
        demo_engine, "submit", lambda request, *rest: submitted.append(request) or submit(request, *rest)
    )
    with serving(demo_engine, keys=("first-secret", ("second-secret", Tenant("batch", 7, None, 60)))) as first:
        with contextlib.closing(Api(first.url, "second-secret")) as batch:
            usages = [
                batch.chat(max_tokens=2)["usage"],
                batch.chat(priority=9, max_tokens=99, ignore_eos=True)["usage"],
            ]
            assert batch.refusal({"messages": HELLO}, status=429)["code"] == "rate_limit_exceeded"
        first.chat(priority=-3)
        assert first.refusal({"messages": HELLO, "priority": 0.5})["param"] == "priority"
        metrics = first.get("/metrics").text
    assert [request.scheduling for request in submitted] == [("batch", 7, 7), ("batch", 9, 7), ("key-1", -3, 0)]
    expected = {
        "requests": 3,
        "refusals": 1,
        "prompt_tokens": sum(usage["prompt_tokens"] for usage in usages),
        "output_tokens": sum(usage["completion_tokens"] for usage in usages),
    }
    for name, value in expected.items():
        assert f'vl_key_{name}_total{{ingress="local",key_name="batch"}} {value}.0' in metrics


def test_only_the_operators_keys_read_the_usage_of_the_others(demo_engine):
    keys = (*KEYS, ("customer", Tenant("customer")), ("scraper", Tenant("scraper", metrics=True)))
    with serving(demo_engine, keys=keys) as api:
        asked = [
            api.get("/metrics", headers={"authorization": f"Bearer {key}"}) for key in (*KEYS, "customer", "scraper")
        ]
    assert [answer.status_code for answer in asked] == [200, 403, 403, 200]


def test_the_metrics_key_opens_the_metrics_and_nothing_else(demo_engine):
    with serving(demo_engine, keys=KEYS, metrics_keys=["scraper"]) as api:
        headers = {"authorization": "Bearer scraper"}
        answers = {path: api.request(route.method, path, headers=headers) for path, route in ROUTES.items()}
        assert api.get("/metrics").status_code == 200
    assert {path for path, answer in answers.items() if answer.status_code != 401} == {"/health", "/", "/metrics"}
    assert "vl_running_sequences" in answers["/metrics"].text


def test_a_metrics_key_alone_guards_the_metrics_and_opens_the_server_to_no_other_machine(demo_engine):
    remote = {"x-forwarded-for": "203.0.113.7", "authorization": "Bearer scraper"}
    with serving(demo_engine, metrics_keys=["scraper"]) as api:
        assert METRICS_KEY_VARIABLE in api.get("/metrics").json()["error"]["message"]
        assert api.get("/v1/models").status_code == 200
        assert [api.get(path, headers=remote).status_code for path in ("/metrics", "/v1/models")] == [200, 403]


def test_the_metrics_keys_follow_the_environment_and_are_no_other_kind_of_key():
    node = ApiKeys.from_environment({METRICS_KEY_VARIABLE: "old, new\n"})
    keys = ApiKeys()
    keys.replace_with(ApiKeys(["user"]).or_else(node))
    assert [keys.accepts_metrics_key(f"Bearer {key}") for key in ("old", "new", "user", "")] == [1, 1, 0, 0]
    for variable in (KEY_VARIABLES[0], ADMIN_KEY_VARIABLE):
        with pytest.raises(StartupError, match=f"{METRICS_KEY_VARIABLE} must differ"):
            ApiKeys.from_environment({variable: "new"}).or_else(node)


def test_other_origins_may_call_only_if_listed(api, demo_engine):
    def allowed(api, origin):
        headers = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        return api.options("/v1/chat/completions", headers=headers).headers.get("access-control-allow-origin")

    assert allowed(api, "https://app.test") is None
    with serving(demo_engine, keys=KEYS, allowed_origins='["https://app.test"]') as open_api:
        assert allowed(open_api, "https://app.test") == "https://app.test"
        assert allowed(open_api, "https://other.test") is None
