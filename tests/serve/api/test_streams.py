import asyncio
import contextlib
import http.client
import json

import openai
import pytest

from testbed.clusters import wait_until
from tests.serve.servers import CHAT, COMPLETIONS, HELLO, joined, post_scope, serving
from vl_engine.errors import EngineDeadError, EngineError
from vl_serve.api.service import Service
from vl_serve.fleet.backend import LocalBackend, OverloadedError, UnavailableError
from vl_serve.http.app import http_app
from vl_serve.http.generation import proxy_pause_s
from vl_serve.http.keys import ApiKeys
from vl_serve.settings import Settings


class Failing(LocalBackend):
    """Raises an error after a number of the real engine's messages."""

    def __init__(self, engine, error, after):
        super().__init__(engine)
        self.error, self.after = error, after

    async def stream(self, request, record=None):
        async with contextlib.aclosing(super().stream(request, record)) as stream:
            for _ in range(self.after):
                yield await anext(stream)
        raise self.error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, {"messages": HELLO, "n": 64}), (COMPLETIONS, {"prompt": ["a"] * 64})]
)
def test_a_disconnect_frees_the_requests_pages(demo_engine, path, body, stream):
    backend = LocalBackend(demo_engine)
    with serving(demo_engine, backend=backend) as api:
        before = demo_engine.stats.counters.output_tokens
        connection = http.client.HTTPConnection(api.base_url.host, api.base_url.port)
        connection.request("POST", path, json.dumps(body | {"stream": stream, "ignore_eos": True, "max_tokens": 900}))
        wait_until(lambda: demo_engine.stats.kv_used_tokens and demo_engine.stats.counters.output_tokens > before + 64)
        connection.close()
        wait_until(lambda: +backend.telemetry.counts.statuses and not demo_engine.stats.kv_used_tokens)
    assert +backend.telemetry.counts.statuses == {"499": 1}
    assert demo_engine.stats.counters.output_tokens - before < 64 * 900 / 2


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OverloadedError(7), 429, "Try again in 7 s"),
        (UnavailableError("No replica came."), 503, "No replica came."),
        (EngineError("The logits are not finite."), 500, "The logits are not finite."),
        (EngineDeadError('File "/srv/model.py", line 1'), 503, "The engine has stopped."),
        (KeyError("/srv/model.py"), 500, "failed unexpectedly"),
    ],
)
def test_a_failure_before_the_first_token_has_a_status_even_for_a_stream(demo_engine, error, status, message):
    with serving(demo_engine, backend=Failing(demo_engine, error, 0)) as api:
        assert message in api.refusal({"messages": HELLO, "stream": True}, status=status)["message"]
        response = api.post(COMPLETIONS, json={"prompt": ["a", "b"]})
    assert (response.status_code, response.headers.get("retry-after")) == (status, "7" if status == 429 else None)


def test_a_failure_after_it_ends_the_stream_with_an_error_event(demo_engine):
    backend = Failing(demo_engine, UnavailableError("No replica is left."), 1)
    with serving(demo_engine, backend=backend) as api:
        stream = api.openai.chat.completions.create(
            model="demo", messages=HELLO, stream=True, max_tokens=500, extra_body={"ignore_eos": True}
        )
        assert next(stream).choices[0].delta.role == "assistant"
        with pytest.raises(openai.APIError, match="No replica is left"):
            next(stream)
    assert +backend.telemetry.counts.statuses == {"503": 1}


def test_only_many_streams_gather_their_tokens_for_the_proxy_and_never_for_long():
    assert [proxy_pause_s(streams) for streams in (1, 8, 10, 50, 10_000)] == [0, 0, 0.02, 0.1, 0.1]


def test_what_piles_up_behind_a_blocked_write_goes_out_as_one_chunk(demo_engine):
    service = Service(
        Settings.from_mapping({"model": "demo"}),
        demo_engine.checkpoint,
        demo_engine.tokenizer,
        LocalBackend(demo_engine),
    )
    text = "It is a red circle. " * 20
    body = json.dumps({"messages": HELLO, "guided_choice": [text], "stream": True}).encode()
    writes = []

    async def exchange():
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        before = demo_engine.stats.counters.output_tokens

        async def send(message):
            if message.get("body"):
                writes.append(message["body"])
                stats = lambda: demo_engine.stats  # noqa: E731
                await asyncio.to_thread(
                    wait_until, lambda: stats().counters.output_tokens > before and not stats().running
                )

        await http_app(service, ApiKeys())(post_scope(CHAT), inbox.get, send)

    asyncio.run(exchange())
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in b"".join(writes).split(b"\n\n")[:-2]]
    assert len(writes) == len(chunks) <= 2  # for over a hundred tokens
    assert joined(chunks) == text
