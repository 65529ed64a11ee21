"""Each limit of the HTTP layer at its default: what is just inside passes, and ten times it is refused cheaply."""

import contextlib
import http.client
import json
import select
import time
import tracemalloc

import pytest

from tests.serve.servers import CHAT, COMPLETIONS, HELLO, serving
from vl_engine.errors import RequestError
from vl_serve.api.body import parse_object
from vl_serve.settings import ServiceSettings

LIMITS = ServiceSettings()
MIB = 2**20


@contextlib.contextmanager
def capped(memory, seconds=20):
    """The seconds are a cap against hanging, far above what the work takes. The server runs in this process."""
    began = time.process_time()
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < memory
        assert time.process_time() - began < seconds
    finally:
        tracemalloc.stop()


def upload(api, header, value):
    connection = http.client.HTTPConnection(api.base_url.host, api.base_url.port, timeout=30)
    connection.putrequest("POST", CHAT)
    connection.putheader(header, value)
    connection.endheaders()
    return connection


def nested(depth):
    return b'{"messages": %s, "max_tokens": 1, "metadata": %s}' % (
        json.dumps(HELLO).encode(),
        b"[" * (depth - 1) + b"]" * (depth - 1),
    )


def test_a_declared_length_past_the_limit_is_refused_before_any_of_the_body_is_sent(api):
    with capped(MIB), contextlib.closing(upload(api, "Content-Length", 10 * LIMITS.max_body_bytes)) as connection:
        response = connection.getresponse()
        assert response.status == 413
        assert f"max_body_bytes ({LIMITS.max_body_bytes})" in json.load(response)["error"]["message"]


def test_a_body_of_undeclared_length_is_refused_while_it_is_read(api):
    chunk, sent = b"100000\r\n" + b" " * MIB + b"\r\n", 0
    with capped(1.25 * LIMITS.max_body_bytes), contextlib.closing(upload(api, "Transfer-Encoding", "chunked")) as link:
        while sent < 10 * LIMITS.max_body_bytes and not select.select([link.sock], [], [], 0)[0]:
            link.send(chunk)
            sent += MIB
        assert link.getresponse().status == 413
    assert LIMITS.max_body_bytes < sent < 1.25 * LIMITS.max_body_bytes


def test_the_body_limit_is_exact(demo_engine):
    body = json.dumps({"messages": HELLO, "max_tokens": 1}).encode()
    with serving(demo_engine, max_body_bytes=1000) as api:
        assert api.post(CHAT, content=body.ljust(1000)).status_code == 200
        api.refusal(body.ljust(1001), status=413)


@pytest.mark.parametrize("depth", [LIMITS.max_json_depth + 1, 10 * LIMITS.max_json_depth, 1_000_000])
def test_nesting_past_the_limit_is_refused(api, depth):
    assert api.post(CHAT, content=nested(LIMITS.max_json_depth)).status_code == 200
    with capped(16 * MIB):
        assert f"max_json_depth ({LIMITS.max_json_depth})" in api.refusal(nested(depth))["message"]


def test_too_many_values_are_refused_before_any_is_built(api):
    body = b'{"metadata": [%s{}]}' % (b"{}," * 10 * LIMITS.max_json_items)
    with capped(2.5 * len(body)):  # as objects they would take 24 times that length
        assert f"max_json_items ({LIMITS.max_json_items})" in api.refusal(body)["message"]


def test_a_long_list_of_wrong_values_makes_one_short_error(api):
    with capped(16 * MIB):
        error = api.refusal({"prompt": [0.5] * 100_000, "stop": [1] * 100_000, "x" * 100_000: None}, COMPLETIONS)
    assert len(error["message"]) < 200


@pytest.mark.parametrize(("prompts", "n"), [(10 * LIMITS.max_prompts, 1), (LIMITS.max_prompts // 2 + 1, 2)])
def test_too_many_prompts_are_refused(api, prompts, n):
    with capped(8 * MIB):
        error = api.refusal({"prompt": ["a"] * prompts, "n": n}, COMPLETIONS)
    assert f"max_prompts ({LIMITS.max_prompts})" in error["message"]


def test_below_the_limits_parsing_takes_memory_in_proportion_to_the_body():
    def peak(count):
        body = json.dumps({"messages": [{"role": "user", "content": "é" * 100}] * count, "n": float("nan")}).encode()
        tracemalloc.start()
        with pytest.raises(RequestError, match="n must be a finite number"):  # found after all the rest was checked
            parse_object(body, LIMITS)
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(2000) < 12 * peak(200)
