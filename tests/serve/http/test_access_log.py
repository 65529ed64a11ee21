"""Every request leaves one line in the log, but for probes and scrapes that are answered."""

import contextlib
import json
import logging

import pytest

from testbed.clusters import wait_until
from tests.serve.servers import CHAT, HELLO, serving
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ADAPTERS = DEMO_FOLDER.parent


@pytest.fixture
def logged(caplog, monkeypatch):
    @contextlib.contextmanager
    def logged(*expected):
        """The block logs exactly these lines, each with at least these fields."""

        def lines():
            records = dict.fromkeys(record for record in caplog.records if record.name == "vl_serve.requests")
            return [json.loads(record.message) for record in records]

        monkeypatch.setattr(logging.getLogger("vl_serve.requests"), "propagate", True)
        caplog.clear()
        yield
        wait_until(lambda: len(lines()) >= len(expected), 10)
        assert [{name: line.get(name) for name in each} for line, each in zip(lines(), expected, strict=True)] == [
            *expected
        ]
        assert "secret" not in json.dumps(lines())

    return logged


def test_missing_routes_refused_keys_and_routes_that_do_not_generate_are_logged_once(demo_engine, logged):
    wrong = {"authorization": "Bearer wrong-secret"}
    with (
        serving(demo_engine, keys=["secret"]) as api,
        logged(
            {"method": "GET", "path": "/v1/no\nroute", "status": 404, "key_name": "key-1", "request_id": "job-7"},
            {"path": CHAT, "status": 405},
            {"path": CHAT, "status": 401, "error": "invalid_api_key", "client": "127.0.0.1", "key_name": None},
            {"path": "/metrics", "status": 401},
            {"path": "/tokenize", "status": 400, "param": "prompt"},
            {"operation": "chat", "status": 200},
            {"path": "/v1/models", "status": 200},
        ),
    ):
        api.get("/v1/no%0Aroute?key=secret", headers={"x-request-id": "job-7"})
        api.get(CHAT)
        api.post(CHAT, json={"messages": HELLO}, headers=wrong)
        api.get("/metrics", headers=wrong)
        api.post("/tokenize", json={})
        api.get("/health")
        api.get("/metrics")
        api.chat(max_tokens=1)
        api.get("/v1/models")


def test_changes_of_adapters_and_attempts_at_them_are_logged(demo_engine, logged):
    admin, spanish = {"authorization": "Bearer admin-secret"}, {"lora_name": "es", "lora_path": "spanish"}
    with (
        serving(demo_engine, keys=["secret"], admin_keys=["admin-secret"], allowed_lora_sources=str(ADAPTERS)) as api,
        logged(
            {"path": LOAD, "status": 401},
            {"path": LOAD, "status": 403, "error": "admin_key_required"},
            {"path": LOAD, "status": 400, "source": "s3://bucket/es"},
            {"path": LOAD, "status": 200, "adapter": "es", "source": "spanish"},
            {"path": UNLOAD, "status": 200, "adapter": "es"},
        ),
    ):
        api.post(LOAD, json=spanish, headers={"authorization": "Bearer wrong-secret"})
        api.post(LOAD, json=spanish)
        api.post(LOAD, json=spanish | {"lora_path": "s3://id:secret@bucket/es"}, headers=admin)
        api.post(LOAD, json=spanish, headers=admin)
        api.post(UNLOAD, json={"lora_name": "es"}, headers=admin)
