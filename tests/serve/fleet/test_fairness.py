"""Priorities, tenants and their limits in the ingress, with a fake clock."""

import asyncio
import copy
from asyncio import sleep

import pytest

from tests.serve.fleet.fake_fleet import CLOCK, HOP_S, FakeFleet, answer, in_fake_time, request
from vl_engine.protocol.request import AGEING_S, SchedulingClass
from vl_serve.fleet.backend import OverloadedError
from vl_serve.fleet.fairness import share_ahead
from vl_serve.fleet.tenants import RateLimitError, Tenant, TenantLimiter
from vl_serve.telemetry.metrics import IngressMetrics


def busy_fleet(backlog_s, tenant="", priority=0, **settings):
    fleet = FakeFleet({"a": backlog_s}, **settings)
    fleet["a"].waiting_work = {SchedulingClass(tenant, priority): backlog_s}
    fleet["a"].post(0, fleet["a"].load_update())
    return fleet


@pytest.mark.parametrize(
    ("own", "ahead_s"),
    [
        (SchedulingClass("a"), 8 + 1),
        (SchedulingClass("a", -5), 0),
        (SchedulingClass("b"), 1 + 1),
        (SchedulingClass("new"), 0),
        (SchedulingClass("new", -5, 3), 8 + 1),
        (SchedulingClass("b", 9), 10),
    ],
)
def test_a_request_waits_for_the_more_urgent_for_its_own_tenant_and_for_equal_turns_of_the_others(own, ahead_s):
    work = {SchedulingClass("a"): 8.0, SchedulingClass("b"): 1.0, SchedulingClass("c", 5): 1.0}
    assert share_ahead(own, work) == pytest.approx(ahead_s / 10)


@in_fake_time
async def test_held_requests_leave_by_priority_and_then_by_arrival():
    fleet, streams = FakeFleet({}), []
    for seed, priority in enumerate((5, 0, -2, 0, 5)):
        streams.append(fleet.start(request(seed, priority=priority)))
        await sleep(0.1)
    fleet.add("a")
    await asyncio.gather(*streams)
    assert [received.id for received in fleet["a"].received] == ["r2", "r1", "r3", "r0", "r4"]


@in_fake_time
async def test_tenants_take_turns_by_seconds_of_work_and_none_outranks_its_keys_priority():
    fleet = FakeFleet({"gone": 0.0}, max_queue_delay_s=1000)
    fleet.remove("gone")
    streams = [fleet.start(request(seed, 2000, tenant="large", priority=-9)) for seed in range(10)]
    streams += [fleet.start(request(seed, 200, tenant="small")) for seed in range(10, 110)]
    await sleep(1)
    fleet.add("a")
    await asyncio.gather(*streams)
    lead = 0  # in prompt tokens, which are the work here
    for sent in fleet["a"].received:
        lead += len(sent.prompt.token_ids) * (1 if sent.scheduling.tenant == "large" else -1)
        assert abs(lead) <= 2200


@pytest.mark.parametrize("light", [{"tenant": "light"}, {"tenant": "flood", "priority": -1}])
@in_fake_time
async def test_the_flood_gets_the_429s_while_a_light_or_urgent_request_is_neither_refused_nor_held(light):
    fleet = busy_fleet(8.0, "flood", max_queue_delay_s=10)
    flood = [fleet.start(request(seed, 1000, tenant="flood")) for seed in range(10)]
    await sleep(HOP_S)
    assert [type(stream.exception()) for stream in flood if stream.done()] == [OverloadedError] * 7
    assert await fleet.ask(request(99, **light)) == answer(request(99))
    assert [received.id for received in fleet["a"].received] == ["r99"]


@in_fake_time
async def test_a_request_that_urgent_work_keeps_holding_goes_by_ageing():
    fleet = busy_fleet(10.0)
    assert await fleet.ask(request(priority=10**9)) == answer(request())
    assert CLOCK.monotonic() == pytest.approx(AGEING_S, abs=1)


@in_fake_time
async def test_a_list_of_prompts_is_admitted_whole_or_refused_whole():
    fleet = FakeFleet({"a": 0.0}, max_queue_delay_s=1)

    async def send_list(first):
        record = fleet.telemetry.begin("list", "text_completion", "model", {})
        streams = [fleet.start(request(first + seed, 2000), record) for seed in range(5)]
        return {type(outcome) for outcome in await asyncio.gather(*streams, return_exceptions=True)}

    lists = [asyncio.create_task(send_list(0))]
    await sleep(HOP_S / 2)
    assert await asyncio.gather(*lists, send_list(10)) == [{dict}, {OverloadedError}]


@pytest.mark.parametrize(
    ("real_wait_s", "backlog_s", "admitted"), [(2.0, 4.0, True), (5.0, 4.0, False), (1, 8.0, True)]
)
@in_fake_time
async def test_admission_learns_how_the_real_waits_compare_with_the_modelled_ones(real_wait_s, backlog_s, admitted):
    fleet = FakeFleet({"a": 2.0}, max_queue_delay_s=5)
    fleet["a"].queue_s = real_wait_s
    for seed in range(30):
        fleet.publish()
        await fleet.ask(request(seed, max_tokens=1))
    fleet["a"].backlog_s = backlog_s
    fleet.publish()
    if admitted:
        fleet.dispatcher.admit()
    else:
        with pytest.raises(OverloadedError):
            fleet.dispatcher.admit()


@in_fake_time
async def test_a_keys_limits_count_what_it_uses_at_every_ingress():
    tenant = Tenant("team", max_concurrent_requests=2, tokens_per_minute=600)
    here, there = IngressMetrics("here"), IngressMetrics("there")
    limiter = TenantLimiter(here, CLOCK)
    limiter.set_peers([here, copy.deepcopy(there)], [tenant])
    there.keys["team"].open_requests, there.keys["team"].output_tokens = 1, 500
    limiter.set_peers([here, there], [tenant])
    with limiter.open_request(tenant):
        with pytest.raises(RateLimitError, match="max_concurrent_requests"), limiter.open_request(tenant):
            pass
        here.keys["team"].prompt_tokens += 195
    limiter.set_peers([here], [tenant])  # what a departed ingress charged still counts
    with pytest.raises(RateLimitError, match="tokens_per_minute") as refusal:
        limiter.check_tokens(tenant)
    assert refusal.value.retry_after_s == 10
    await sleep(10)
    with limiter.open_request(tenant), limiter.open_request(tenant), limiter.open_request(Tenant("other")):
        assert here.keys["team"].open_requests == 2


@in_fake_time
async def test_what_a_key_used_at_another_ingress_is_charged_when_it_was_used():
    steady, greedy = Tenant("steady", tokens_per_minute=600), Tenant("greedy", tokens_per_minute=600)
    here, there = IngressMetrics("here"), IngressMetrics("there")
    limiter = TenantLimiter(here, CLOCK)
    for second in range(300):
        there.keys["steady"].output_tokens += 5
        there.keys["greedy"].output_tokens += 700 * (second == 299)
        await sleep(1)
        limiter.set_peers([copy.deepcopy(there)], [steady, greedy])
    limiter.check_tokens(steady)
    with pytest.raises(RateLimitError):
        limiter.check_tokens(greedy)


@in_fake_time
async def test_a_key_is_served_by_an_ingress_that_holds_only_one_request():
    fleet = FakeFleet({"a": 0.0}, max_waiting_requests=1)
    assert await fleet.ask(request(tenant="team")) == answer(request())
