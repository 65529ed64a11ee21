import dataclasses

import pytest

from vl_engine.protocol.stats import Counters, EngineStats, Rates
from vl_serve.fleet.replica.cost import AdapterProfile, MediaProfile, RequestProfile
from vl_serve.fleet.replica.meter import LoadMeter

IDLE = EngineStats(Rates(step_s=0.01, patch_s=1e-4, prefill_token_s=1e-3, decode_token_s=1e-3), kv_tokens=100_000)
IMAGE = RequestProfile(
    tokens=1100, max_output=10, prefix_hashes=((16, 1), (1024, 2)), media=(MediaProfile(7, 4000, 1016),)
)  # 1.5 s


def snapshot(requests, **fields):
    return dataclasses.replace(IDLE, counters=Counters(requests=requests), **fields)


def test_a_request_counts_once_from_its_arrival_to_its_first_token():
    meter = LoadMeter(8)
    meter.add("a", IMAGE, IDLE)
    assert meter.load(IDLE, 0).backlog_s == pytest.approx(1.5)
    half_done = snapshot(1, pending_prefill_tokens=600)
    assert meter.load(half_done, 0).backlog_s == pytest.approx(0.6)
    meter.add("b", IMAGE, half_done)
    assert meter.load(half_done, 0).backlog_s == pytest.approx(2.1)
    meter.first_token("a")
    assert meter.load(half_done, 0).backlog_s == pytest.approx(1.5)
    meter.remove("b")
    assert meter.load(half_done, 0).backlog_s == 0


@pytest.mark.parametrize(
    ("prefix_hashes", "media", "seconds"), [({1}, set(), 1.484), (set(), {7}, 1.1), ({1, 2}, set(), 0.076)]
)
def test_what_is_cached_adds_nothing_to_the_backlog(prefix_hashes, media, seconds):
    stats, meter = snapshot(0, cached_prefixes=prefix_hashes, cached_media=media), LoadMeter(8)
    meter.add("a", IMAGE, stats)
    assert meter.load(stats, 0).backlog_s == pytest.approx(seconds)


def test_work_that_waits_for_an_adapters_slot_holds_no_other_request_but_asks_for_more_replicas():
    meter, stats = (
        LoadMeter(8, adapter_slots=1),
        snapshot(2, pending_prefill_tokens=600, held_back_tokens=1100, held_back_patches=4000),
    )
    for name in ("running", "waiting"):
        meter.add(name, IMAGE._replace(adapter=AdapterProfile.of(name.encode())), stats)
    load = meter.load(stats, 0)
    assert (load.backlog_s, load.open_adapters, meter.demand(load, 1, stats).queued_s) == pytest.approx((0.6, 2, 2.1))
    meter.remove("running")
    assert meter.load(stats, 0).open_adapters == 1


def test_sequences_beyond_the_batch_wait_for_answers_of_the_length_seen_so_far():
    meter = LoadMeter(4)
    meter.add("first", RequestProfile(1, max_output=1000), IDLE)
    meter.remove("first", output_tokens=100)
    meter.add("a", RequestProfile(1, choices=12, max_output=1000), IDLE)
    demand = meter.demand(meter.load(IDLE, 0), 1.0)
    assert demand.occupancy == 3
    assert demand.queued_s == pytest.approx(2 * 100 * 0.014)


def test_a_burst_sets_the_cost_of_a_typical_request_whatever_came_before():
    meter = LoadMeter(8)
    for number in range(100):
        meter.add(str(number), RequestProfile(10), IDLE)
        meter.remove(str(number), 1)
    meter.demand(meter.load(IDLE, 0), 1.0)
    meter.add("heavy", IMAGE, IDLE)
    demand = meter.demand(meter.load(IDLE, 0), 2.0)
    assert (demand.request_s, demand.utilization) == pytest.approx((1.5, (1.5 + 1e-3) / 2))


def test_only_a_backlog_that_routers_could_not_predict_is_broadcast():
    meter = LoadMeter(8)
    meter.add("a", IMAGE, IDLE)
    assert meter.should_broadcast(meter.load(IDLE, 10.0))
    assert not meter.should_broadcast(meter.load(snapshot(1, pending_prefill_tokens=1000), 10.5))
    meter.first_token("a")
    assert meter.should_broadcast(meter.load(snapshot(1), 10.6))
