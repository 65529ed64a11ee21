"""What a gateway in front of the server relies on: request ids, and a path prefix."""

import json

import pytest

from tests.serve.servers import CHAT, HELLO, serving
from vl_engine.errors import StartupError
from vl_serve.settings import Settings


@pytest.mark.parametrize("stream", [False, True])
def test_the_callers_request_id_is_echoed_and_logged(api, request_log, stream):
    body = {"messages": HELLO, "max_tokens": 2, "stream": stream}
    response = api.post(CHAT, json=body, headers={"X-Request-Id": 'job "7"'})
    assert response.headers.get_list("x-request-id") == ['job "7"']
    [line] = map(json.loads, request_log())
    assert line["request_id"] == 'job "7"' and line["id"] in response.text


def test_a_request_without_an_id_gets_one_and_a_refusal_logs_its_field(api, request_log):
    refused = api.post(CHAT, json={"messages": HELLO, "top_p": 7})
    [line] = map(json.loads, request_log())
    assert (line["status"], line["param"], line["request_id"]) == (400, "top_p", refused.headers["x-request-id"])
    ids = {api.get(path).headers["x-request-id"] for path in ("/health", "/nowhere", "/v1/models")}
    assert len(ids) == 3


def test_under_a_root_path_the_routes_answer_with_it_and_without_and_still_need_the_key(demo_engine):
    with serving(demo_engine, keys=("secret",), root_path="team/qwen/") as api:
        for prefix in ("", "/team/qwen"):
            assert api.post(prefix + CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 200
            assert api.get(f"{prefix}/v1/models", headers={"authorization": ""}).status_code == 401
            assert api.get(f"{prefix}/health", headers={"authorization": ""}).status_code == 200
            assert api.get(f"{prefix}/").headers["content-type"].startswith("text/html")
        assert api.get("/team/qwen").headers["location"] == "/team/qwen/"  # the page's links are relative
        assert api.get("/team/qwenx/health").status_code == 404
        assert api.get("/openapi.json").json()["servers"] == [{"url": "/team/qwen"}]


def test_a_root_path_is_no_url():
    with pytest.raises(StartupError, match="root_path"):
        Settings.from_mapping({"model": "demo", "root_path": "https://example.com/qwen"})
