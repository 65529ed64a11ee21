"""The HTTP layer on a loopback port in this process, over a real engine and without Ray."""

import asyncio
import contextlib
import functools
import json
import tempfile
import threading
from pathlib import Path

import httpx
import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter

from testbed.clusters import wait_until
from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_serve.adapters.catalog import AdapterCatalog, CatalogSettings
from vl_serve.adapters.served import ServedAdapters
from vl_serve.api import shapes
from vl_serve.api.service import Service
from vl_serve.fleet.backend import LocalBackend
from vl_serve.http.app import http_app
from vl_serve.http.keys import ApiKeys
from vl_serve.http.listener import http_server, listen
from vl_serve.settings import Settings

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]


def post_scope(path):
    """For a test that calls the application itself, as a client on loopback."""
    ends = {"client": ("127.0.0.1", 50000), "server": ("127.0.0.1", 8000)}
    return {"type": "http", "method": "POST", "path": path, "headers": [], **ends}


def start_engine(model, **settings):
    return EngineClient(EngineSettings(model=str(model), device="cpu", kv_cache_memory_bytes="128MiB", **settings))


class Api(httpx.Client):
    """A client that checks each answer, strictly, against the `openai` package's types and against our own."""

    def __init__(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.url = url
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def close(self):
        self.openai.close()
        super().close()

    def chat(self, messages=HELLO, **fields):
        return self._whole(CHAT, {"messages": messages, **fields}, ChatCompletion, shapes.ChatCompletion)

    def complete(self, prompt, **fields):
        return self._whole(COMPLETIONS, {"prompt": prompt, **fields}, Completion, shapes.Completion)

    def text(self, messages=HELLO, **fields):
        return self.chat(messages, **fields)["choices"][0]["message"]["content"]

    def chat_chunks(self, messages=HELLO, **fields):
        chunks = self.events(CHAT, {"messages": messages, **fields})
        for chunk in chunks:
            validate(chunk, ChatCompletionChunk, shapes.ChatCompletionChunk)
        return chunks

    def completion_chunks(self, prompt, **fields):
        chunks = self.events(COMPLETIONS, {"prompt": prompt, **fields})
        for chunk in chunks:
            validate(chunk, shapes.Completion)
            # The package has no type for a chunk of a completion, and that of a whole one needs a finish_reason.
            ended = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in chunk["choices"]]
            validate(chunk | {"choices": ended}, Completion)
        return chunks

    def events(self, path, body):
        response = self.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def refusal(self, body, path=CHAT, status=400):
        """The error object of a request that must fail."""
        response = self.post(path, content=json.dumps(body) if isinstance(body, dict) else body)
        assert response.status_code == status, response.text
        validate(response.json(), shapes.ErrorResponse)
        assert "Traceback" not in response.text and ".py" not in response.text
        return response.json()["error"]

    def _whole(self, path, body, *kinds):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        validate(response.json(), *kinds)
        return response.json()


def validate(payload, *kinds):
    for kind in kinds:
        ours = kind.__module__.startswith("vl_serve.")
        _adapter(kind).validate_python(payload, strict=True, extra="forbid" if ours else None)


_adapter = functools.cache(TypeAdapter)


@contextlib.contextmanager
def serving(engine, model="demo", keys=(), backend=None, admin_keys=(), metrics_keys=(), **settings):
    """Yields an `Api` that brings the first key. With `allowed_lora_sources`, a catalog runs beside the server."""
    settings = Settings.from_mapping({"model": str(model), **settings})
    backend, allowed = backend or LocalBackend(engine), settings.fleet.allowed_lora_sources
    adapters = ServedAdapters(backend.telemetry.counts.adapters) if allowed else None
    service = Service(settings, engine.checkpoint, engine.tokenizer, backend, adapters)
    server = http_server(http_app(service, ApiKeys(keys, admin_keys, metrics_keys)))
    listener = listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def serve_with_catalog():
        with tempfile.TemporaryDirectory() as folder:
            own = CatalogSettings(settings.engine, allowed, settings.base_names, "only")
            await adapters.follow(AdapterCatalog(own, Path(folder), None, save=lambda state: None))
            await server.serve([listener])

    run = (lambda: asyncio.run(serve_with_catalog())) if allowed else (lambda: server.run([listener]))
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started, 30)
        with contextlib.closing(Api(url, *keys[:1])) as api:
            yield api
    finally:
        server.should_exit = server.force_exit = True
        thread.join(30)


def joined(chunks, index=0):
    """The text of one choice of a stream."""
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(choice["text"] if "text" in choice else choice["delta"].get("content", "") for choice in choices)
