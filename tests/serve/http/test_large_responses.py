"""A large response shares the event loop. Work is counted between two turns of the loop, never timed."""

import asyncio
import gc
import json
import pickle
import struct

import pytest

from tests.serve.servers import CHAT, COMPLETIONS, HELLO, RESPONSES, post_scope
from vl_engine.frontend.output_processor import OutputProcessor
from vl_engine.protocol.logprobs import Logprobs, PromptLogprobs
from vl_engine.protocol.request import Update
from vl_serve.api import logprobs
from vl_serve.api.encoding import encoded_array, json_pieces
from vl_serve.api.service import Service
from vl_serve.fleet.backend import LocalBackend
from vl_serve.http.app import http_app
from vl_serve.http.keys import ApiKeys
from vl_serve.http.writer import BLOCK_BYTES
from vl_serve.settings import Settings

TOKENS = 500
ENTRY = Logprobs.of(-0.5, 1, [(65 + rank, -0.5 - rank) for rank in range(20)])
RECORD = struct.pack("=fi", -0.5, 1) + ENTRY.packed_top


class Backlog(LocalBackend):
    """Gives every choice's whole answer at once, as a client gets it that has paused."""

    async def stream(self, request, record=None):
        count = request.params.max_tokens
        entries = None if request.params.logprobs is None else [ENTRY] * count
        updates = [Update(choice.index, [65] * count, "A" * count, entries, "length") for choice in request.choices]
        if request.params.prompt_logprobs is not None:
            updates[0].prompt_logprobs = PromptLogprobs(20, RECORD * (len(request.prompt.token_ids) - 1))
        yield updates


def exchange(engine, path, body, work, leaves_after=None, stops_after=None):
    """The blocks that were sent, and the most that `work` grew within one turn of the event loop."""
    service = Service(Settings.from_mapping({"model": "demo"}), engine.checkpoint, engine.tokenizer, Backlog(engine))
    app, blocks, inbox = http_app(service, ApiKeys()), [], asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):  # it never waits, as with a client that reads fast, or behind Serve's proxy
        if "body" in message:
            blocks.append(message["body"])
            assert message["more_body"] or not stops_after, "the response must not look complete"
            if len(blocks) == stops_after:
                app.state.open_requests.end_all()
            if len(blocks) == leaves_after:
                inbox.put_nowait({"type": "http.disconnect"})

    async def run():
        scope = post_scope(path)
        request, most = asyncio.create_task(app(scope, inbox.get, send)), 0
        while not request.done():
            before = len(work)
            await asyncio.sleep(0)
            most = max(most, len(work) - before)
        await request
        return most

    return blocks, asyncio.run(run())


@pytest.fixture
def spelled(monkeypatch):
    """It grows by one for each token that is put into a response's logprobs."""
    calls, real = [], logprobs._spelling
    monkeypatch.setattr(logprobs, "_spelling", lambda *key: calls.append(None) or real(*key))
    return calls


LOGPROBS = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "n": 4, "max_tokens": TOKENS}
LARGE = [
    (CHAT, LOGPROBS),
    (CHAT, {"messages": [{"role": "user", "content": "a " * 400}], "prompt_logprobs": 20, "max_tokens": 1}),
    (RESPONSES, {"input": "Hello", "top_logprobs": 20, "max_output_tokens": TOKENS}),
    (COMPLETIONS, {"prompt": ["a", "b"], "logprobs": 20, "n": 2, "max_tokens": TOKENS}),
    (COMPLETIONS, {"prompt": [65] * TOKENS, "logprobs": 20, "echo": True, "prompt_logprobs": 20, "n": 2}),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), LARGE)
def test_no_turn_of_the_loop_encodes_more_than_a_block(demo_engine, spelled, path, body, stream):
    blocks, most = exchange(demo_engine, path, body | {"stream": stream}, spelled)
    assert max(map(len, blocks)) < BLOCK_BYTES + 4096
    assert len(spelled) > 8000 and most < 8000
    text = b"".join(blocks).decode()
    documents = [line[6:] for line in text.splitlines() if line.startswith("data: {")] if stream else [text]
    assert all(isinstance(json.loads(document), dict) for document in documents) and documents


def test_the_blocks_add_up_to_the_right_answer(demo_engine):
    answer = json.loads(b"".join(exchange(demo_engine, CHAT, LOGPROBS, [])[0]))
    spell = lambda token: demo_engine.tokenizer.decode([token])  # noqa: E731
    top = [
        {"token": spell(token), "bytes": list(spell(token).encode()), "logprob": value} for token, value in ENTRY.top
    ]
    assert [choice["logprobs"]["content"] for choice in answer["choices"]] == [
        [top[0] | {"top_logprobs": top}] * TOKENS
    ] * 4


def test_encoding_stops_when_the_client_leaves(demo_engine, spelled):
    blocks, _ = exchange(demo_engine, CHAT, LOGPROBS, spelled, leaves_after=2)
    assert len(blocks) < 8 and len(spelled) < 4 * TOKENS * 21 / 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_shutdown_in_the_middle_of_a_document_drops_the_connection(demo_engine, stream):
    blocks, _ = exchange(demo_engine, CHAT, LOGPROBS | {"stream": stream}, [], stops_after=2)
    assert len(blocks) == 2


def test_a_backlog_is_parsed_a_choice_at_a_time(demo_engine, monkeypatch):
    calls, real = [], OutputProcessor.process
    monkeypatch.setattr(OutputProcessor, "process", lambda *arguments: calls.append(None) or real(*arguments))
    _, most = exchange(demo_engine, CHAT, {"messages": HELLO, "n": 16, "return_regions": True}, calls)
    assert (len(calls), most) == (16, 1)


def test_a_tokens_logprobs_are_one_object_to_the_collector():
    assert not any(map(gc.is_tracked, pickle.loads(pickle.dumps(ENTRY))))


def test_lazy_parts_encode_as_the_lists_that_they_stand_for():
    lazy = {"a": iter([{"b": encoded_array(["1", '"\\u00e9"'])}, 2]), "c": {"d": encoded_array([]), "e": iter([])}}
    assert json.loads("".join(json_pieces(lazy))) == {"a": [{"b": [1, "é"]}, 2], "c": {"d": [], "e": []}}
