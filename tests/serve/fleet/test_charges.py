"""What a key is charged for a request that does not run to its end; with a fake clock."""

import contextlib
from asyncio import sleep

import pytest

from tests.serve.fleet.fake_fleet import CLOCK, HOP_S, STEP_S, FakeFleet, in_fake_time, request
from vl_serve.fleet.tenants import RateLimitError, Tenant, TenantLimiter


def begin(fleet, prompt_tokens):
    record = fleet.telemetry.begin("id", "chat", "demo", {}, "key")
    record.expect_prompt_tokens(prompt_tokens)
    return record


@pytest.mark.parametrize(
    ("backlog_s", "status", "charged"),
    [
        pytest.param(0.0, 499, 1000, id="it hangs up during its prefill"),
        pytest.param(0.0, 400, 1000, id="the engine refuses its last image"),
        pytest.param(0.0, 503, 0, id="the server fails"),
        pytest.param(60.0, 499, 0, id="it hangs up while the ingress holds it"),
    ],
)
@in_fake_time
async def test_a_prompt_is_charged_once_an_engine_has_taken_it(backlog_s, status, charged):
    fleet = FakeFleet({"a": backlog_s})
    record = begin(fleet, 1000)
    stream = fleet.start(request(prompt_tokens=1000), record)
    await sleep(HOP_S + STEP_S / 2)
    stream.cancel()
    await sleep(0)
    record.end(status)
    assert (record.usage.charged_tokens, record.usage.pending_tokens) == (charged, 0)
    with pytest.raises(RateLimitError) if charged else contextlib.nullcontext():
        TenantLimiter(fleet.metrics, CLOCK).check_tokens(Tenant("key", tokens_per_minute=500))


@in_fake_time
async def test_tokens_that_a_client_never_reads_are_charged():
    fleet = FakeFleet({"a": 0.0})
    record = begin(fleet, 32)
    async with contextlib.aclosing(fleet.dispatcher.stream(request(max_tokens=50), record)) as stream:
        await anext(stream)
        await sleep(60 * STEP_S)
        assert record.usage.charged_tokens == 32 + 50
    record.end(499)
    assert record.usage.charged_tokens == 32 + 50
